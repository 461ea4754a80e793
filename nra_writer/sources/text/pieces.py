"""What tables and text have in common: files cut into numbered pieces, whose rows are named by their numbers."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Record, Reject, Sample, Skip
from nra_writer.sources.base import Listing, Shard, version_of
from nra_writer.sources.cuts import FILES_A_VOLUME, rank_of
from nra_writer.sources.discovery.splits import files_by_split
from nra_writer.sources.files import SourceFile, SourceFiles
from nra_writer.sources.text.lines import WHOLE, Span

# As in train-00003-of-00010.parquet or part_7.jsonl.gz.
_NUMBERED = re.compile(r"[^0-9]*([0-9]{1,10})(-of-[0-9]+)?(\.[a-z][a-z0-9]*)*")


class Piece(Struct):
    file: SourceFile
    # The first half of its rows' keys.
    number: int
    span: Span
    # What the kind's reader needs besides.
    more: Any = None
    # The fields that the file's path gives to every row.
    parts: dict[str, str] = {}


def data_files(
    found: SourceFiles, listing: Listing, is_data: Callable[[SourceFile], bool], rule: str
) -> list[SourceFile]:
    listing.remarks += [Skip(file.name, rule) for file in found.files if not is_data(file)]
    return [file for file in found.files if is_data(file)]


def shards_of(
    kind: str,
    found: SourceFiles,
    files: list[SourceFile],
    settings: SourceSettings,
    cut: Callable[[SourceFile], list[Span]],
    more: Any = None,
    *,
    counts_from_file_start: Callable[[SourceFile], bool] = lambda file: False,
    rows_in: Callable[[SourceFile], int] = lambda file: 0,
) -> Iterator[Shard]:
    numbers: dict[str | None, int] = {}
    rows = _rows_of_each(files, rows_in) if found.room and len(files) > 1 and not settings.first_rows else {}
    by_name = bool(found.room and rows) and not (
        found.room and found.room.holds(sum(file.size for file in files), sum(rows.values()))
    )
    taken: set[tuple[str | None, int]] = set()
    for split, file in files_by_split(found, files, settings):
        spans = [WHOLE] if settings.first_rows else cut(file)
        for index, (start, end) in enumerate(spans):
            if index == 0 or not counts_from_file_start(file):
                numbers[split] = (
                    _number_by_name(split, file.name, index, taken) if by_name else numbers.get(split, -1) + 1
                )
            piece = Piece(file, numbers[split], (start, end), more, found.parts.get(file.name, {}))
            facts = [split, file.name, file.size, file.stamp, piece.number, piece.span, more]
            size = (file.size if end is None else end) - start
            yield Shard(
                name=file.name if len(spans) == 1 else f"{file.name} (part {index + 1} of {len(spans)})",
                kind=kind,
                split=split,
                size=size,
                version=version_of(*facts, piece.parts) if piece.parts else version_of(*facts),
                spec=msgspec.to_builtins(piece, builtin_types=(bytes,)),
                downloads=file.downloads,
                files=rows.get(file.name, 0) * size // max(file.size, 1),
            )


def _rows_of_each(files: list[SourceFile], rows_in: Callable[[SourceFile], int]) -> dict[str, int]:
    """Estimates, by name. Of remote files only the first is looked at."""
    if sum(file.size for file in files) < FILES_A_VOLUME:
        return {file.name: 0 for file in files}
    first = next((file for file in files if file.downloads), None)
    rows = rows_in(first) if first else 0
    # A power of two, so that an edit of that file seldom changes the estimates of the others.
    row_bytes = 1 << (first.size // rows).bit_length() if first and rows else math.inf
    return {file.name: int(file.size / row_bytes) if file.downloads else rows_in(file) for file in files}


def _number_by_name(split: str | None, name: str, index: int, taken: set[tuple[str | None, int]]) -> int:
    """Not a count of the files before it, or one more file would change the keys in all later volumes."""
    own = None if index else _NUMBERED.fullmatch(name.rpartition("/")[2])
    number = int(own[1]) if own else None
    while number is None or (split, number) in taken:
        number = 10**11 + rank_of(name, str(index), str(number)) % (9 * 10**11)
    taken.add((split, number))
    return number


def first_rows(records: Iterable[Record], count: int | None) -> Iterable[Record]:
    if count is None:
        return records

    def limited() -> Iterator[Record]:
        left = count
        for record in records:
            yield record if left > 0 else Skip(record.key, "past source.first_rows")
            left -= isinstance(record, Sample | Reject)

    return limited()
