"""Rows that name a span of a recording: reading their times, and keeping a recording's rows in one shard."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from datetime import timedelta
from decimal import Decimal
from itertools import chain
from typing import Any, TypeVar

from nra_reader.batching import batched_by_size
from nra_reader.format.records import Segment
from nra_writer.manifest.source import SegmentSettings
from nra_writer.sample import Blob, Record, Reject, Sample, Skip
from nra_writer.sources.files import SHARD_BYTES, SHARD_SAMPLES

T = TypeVar("T")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:\.\d+)?)")
# Kaldi writes this for the end of the recording.
_TO_THE_END = -1
NEMO = SegmentSettings("offset", duration="duration")


def by_recording(rows: Iterable[T], recording_of: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the rows of each recording, in the order in which the recordings first appear."""
    gathered: dict[Hashable, list[T]] = {}
    for row in rows:
        gathered.setdefault(recording_of(row), []).append(row)
    return list(gathered.values())


def in_shards(recordings: Iterable[list[T]], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Cut the rows of recordings into shards, each recording whole. `size_of` its first row counts the recording."""
    row_bytes = SHARD_BYTES // SHARD_SAMPLES
    batches = batched_by_size(recordings, lambda rows: size_of(rows[0]) + row_bytes * len(rows), SHARD_BYTES)
    return (list(chain.from_iterable(batch)) for batch in batches)


def with_segments(records: Iterable[Record], settings: SegmentSettings) -> Iterator[Record]:
    """Yield the records, with each sample's clip or video marked as the span that the sample's columns give."""
    for record in records:
        if not isinstance(record, Sample):
            yield record
        elif record.fields.keys().isdisjoint(settings.columns):
            yield Skip(record.key, "a recording that no row gives a segment of")
        else:
            try:
                _recording_in(record.fields, settings).segment = _segment_in(record.fields, settings)
            except ValueError as error:
                yield Reject(record.key, str(error))
            else:
                yield record


def _recording_in(fields: dict[str, Any], settings: SegmentSettings) -> Blob:
    """Return the sample's one clip or video, or the one in `settings.field`. Raise ValueError otherwise."""
    files = {name: value for name, value in fields.items() if type(value) is Blob and value.kind in ("audio", "video")}
    recordings = [file for name, file in files.items() if settings.field in (None, name)]
    if not recordings:
        where = f' in "{settings.field}"' if settings.field else ""
        raise ValueError(f"it has no clip or video{where} to take a segment of")
    if len(recordings) > 1:
        raise ValueError(f"it has several recordings ({', '.join(files)}): name one in source.segments.field")
    return recordings[0]


def _segment_in(fields: dict[str, Any], settings: SegmentSettings) -> Segment:
    """Return the span that a row gives. One that lasts to its recording's end has an infinite end."""
    times = {column: _seconds(fields, column, settings.per_second) for column in settings.columns}
    empty_columns = [column for column, time in times.items() if time is None]
    # NeMo takes a row with no offset from the start, and one with no duration to the end.
    if empty_columns and settings != NEMO:
        raise ValueError(f'its segment has no time in "{empty_columns[0]}"')
    start = times[settings.start] or 0.0
    other = times[settings.columns[1]]
    if other is None or (settings.end and fields[settings.end] == _TO_THE_END):
        end = math.inf
    else:
        end = other if settings.end else start + other
    if not 0 <= start < end:
        raise ValueError(f"its segment, from {start:g} to {end:g} s, is empty or starts before its recording")
    return Segment(start, end)


def _seconds(fields: dict[str, Any], column: str, per_second: float) -> float | None:
    """Return a cell's time in seconds, or None if it is empty. A number that is written as text becomes a number."""
    cell = fields.get(column)
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    if isinstance(cell, str):
        text = cell.strip()
        clock = _CLOCK.fullmatch(text)
        if clock:
            hours, minutes, seconds = clock.groups(default="0")
            fields[column] = 3600 * int(hours) + 60 * int(minutes) + float(seconds)
            return float(fields[column])
        if not text or _NUMBER.fullmatch(text):
            cell = fields[column] = float(text) if text else None
    if cell is None:
        return None
    if isinstance(cell, bool) or not isinstance(cell, int | float | Decimal) or not abs(float(cell)) < 1e15:
        raise ValueError(f'column "{column}": {cell!r:.40} is no time. Write seconds as 62.5, or as 1:02.5')
    return float(cell) / per_second
