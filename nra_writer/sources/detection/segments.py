"""Finds out whether a reading's rows are segments of recordings, as those of NeMo's manifests and Kaldi's are."""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Any

from msgspec.structs import replace

from nra_reader.errors import DamagedShardError, UsageError
from nra_writer.formats import field_of
from nra_writer.manifest.source import JoinSettings, SegmentSettings, SourceSettings
from nra_writer.sources.discovery.path_patterns import FilePatterns
from nra_writer.sources.files import SourceFile
from nra_writer.sources.segments import NEMO
from nra_writer.sources.table.joined_tables import named_by, rows_of
from nra_writer.sources.table.named_media import find_links
from nra_writer.sources.table.reader import open_table
from nra_writer.sources.table.rows import Columns

KALDI_COLUMNS = ["utterance", "recording", "start", "end"]
_NEMO_COLUMN = "audio_filepath"
_ROWS_LOOKED_AT = 200
_MOST_TABLES = 20
# The words of a column's name that say which end of a span it gives, and the words that may go with them.
_ROLES = {
    **dict.fromkeys(("start", "begin", "onset", "offset"), "start"),
    **dict.fromkeys(("end", "stop"), "end"),
    "duration": "duration",
}
_FILLERS = ("", "time", "sec", "secs", "second", "seconds", "s", "ms", "timestamp", "sample")


def with_segments_found(settings: SourceSettings, files: list[SourceFile]) -> SourceSettings:
    """Return a reading with `segments` filled in, if its tables are NeMo's or Kaldi's.

    Raise if the stated columns are missing, or if other rows look like segments: only the user knows what they mean.
    """
    if settings.segments is False or settings.kind not in ("folder", "table"):
        return settings
    if settings.kind == "table":
        if settings.files:
            patterns = FilePatterns(settings.files)
            files = [file for file in files if patterns.match(file.name)]
        # Only a local table's paths lead to recordings.
        tables = [(file, JoinSettings(file.name)) for file in files if not (file.remote or file.member)]
        if not (settings.segments or (tables and _may_have_segments(tables[0][0], settings))):
            return settings
    elif settings.segments or any(field_of(file.name) in ("audio", "video") for file in files):
        joins = [join for join in settings.join if not join.field] if isinstance(settings.join, list) else []
        tables = [(file, join) for join in joins if join.table for file in named_by(join, files)]
    else:
        return settings
    columns: set[str] = set()
    for number, (table, join) in enumerate(tables):
        if number >= _MOST_TABLES and _NEMO_COLUMN not in columns and join.columns != KALDI_COLUMNS:
            continue
        # A damaged table fails the build when its turn comes.
        with suppress(DamagedShardError), closing(rows_of(table, join, settings)) as all_rows:  # type: ignore[type-var]
            rows = (row for row in all_rows if isinstance(row, dict))
            first_rows = list(islice(rows, _ROWS_LOOKED_AT))
            columns.update(chain.from_iterable(first_rows))
            segments = None if settings.segments else _segments_of(table, join, first_rows, rows, settings)
            if segments:
                return replace(settings, segments=segments)
    if settings.segments and (tables or settings.kind == "folder"):
        missing = [column for column in settings.segments.columns if column not in columns]
        if missing:
            raise UsageError(
                f'No table of the source has the column "{missing[0]}" (they have: '
                f"{', '.join(sorted(columns)[:50]) or 'none'}). Change source.segments.",
                settings=["segments"],
            )
    return settings


def _may_have_segments(table: SourceFile, settings: SourceSettings) -> bool:
    """Tell from a table's columns alone whether it is worth reading its rows."""
    with suppress(DamagedShardError), open_table(table, None, settings) as reader:
        names = reader.columns
        if names is None:
            rows = (row for row in islice(reader.rows(), _ROWS_LOOKED_AT) if isinstance(row, dict))
            names = list(set(chain.from_iterable(rows)))
        return _NEMO_COLUMN in names or "start" in map(_role_of, names)
    return False


def _segments_of(
    table: SourceFile,
    join: JoinSettings,
    first_rows: list[dict[str, Any]],
    later_rows: Iterator[dict[str, Any]],
    settings: SourceSettings,
) -> SegmentSettings | None:
    """Return the columns of a table's segments if it is NeMo's or Kaldi's, and None if it has no segments."""
    if join.columns == KALDI_COLUMNS:
        return SegmentSettings("start", end="end")
    roles = {_role_of(name): name for row in first_rows for name in row}
    is_nemo = any(_NEMO_COLUMN in row for row in first_rows)
    has_times = "start" in roles and ("end" in roles or "duration" in roles)
    column = _column_of_recordings(table, join, first_rows, settings) if is_nemo or has_times else None
    if column is None:
        return None
    if is_nemo and any("offset" in row for row in chain(first_rows, later_rows)):
        return NEMO
    if not has_times:
        return None
    seen = set()
    for row in chain(first_rows, later_rows):
        cell = str(row.get(column))
        if cell in seen:
            other = "end" if "end" in roles else "duration"
            raise UsageError(
                f'Several rows of {table.name} name {cell.rpartition("/")[2]}, each with "{roles["start"]}" and '
                f'"{roles[other]}". If they are segments of it, set source.segments to {{start: {roles["start"]}, '
                f"{other}: {roles[other]}}}. To give each row the whole recording, set source.segments to false.",
                settings=["segments"],
            )
        if row.get(column):
            seen.add(cell)
    return None


def _column_of_recordings(
    table: SourceFile, join: JoinSettings, rows: list[dict[str, Any]], settings: SourceSettings
) -> str | None:
    """Return the column by which a table's rows name clips or videos that are in the source, or None."""
    if settings.kind == "folder":
        return join.column if isinstance(join.column, str) and not join.folders else None
    columns = Columns(types=dict(settings.types or {}))
    find_links(rows, table, columns)
    for name in columns.links:
        if any(field_of(str(row.get(name))) in ("audio", "video") for row in rows):
            return name
    return None


def _role_of(column: str) -> str | None:
    """Return `start`, `end` or `duration` for a column that is named so, such as `start_time`, and otherwise None."""
    letters = "".join(filter(str.isalpha, column.lower()))
    for word, role in _ROLES.items():
        if word in letters and letters.replace(word, "", 1) in _FILLERS:
            return role
    return None
