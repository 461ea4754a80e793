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
    """The spec of a shard of a table or of text: one span of one file."""

    file: SourceFile
    # The number that the rows' keys start with: `00002` in `00002-000017`.
    number: int
    span: Span
    # What the kind's reader needs besides.
    more: Any = None
    # The fields that the file's path gives to every row.
    parts: dict[str, str] = {}


def data_files(
    found: SourceFiles, listing: Listing, is_data: Callable[[SourceFile], bool], rule: str
) -> list[SourceFile]:
    """Return the files that `is_data` accepts, and count the others in the listing as skipped by `rule`."""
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
    """Yield a shard for each span that `cut` makes of each file, with the number that its rows' keys start with.

    Pieces are numbered in order within each split, or by their files' names in a source of several volumes. `more` goes
    into each Piece. `counts_from_file_start` says that a file's rows are numbered through the whole file, so its pieces
    share a number. `rows_in` estimates a file's rows, for cutting volumes.
    """
    last_number_of_split: dict[str | None, int] = {}
    row_estimates: dict[str, int] = {}
    is_numbered_by_name = False
    if found.room and len(files) > 1 and not settings.first_rows:
        row_estimates = _rows_of_each(files, rows_in)
        is_numbered_by_name = not found.room.holds(sum(file.size for file in files), sum(row_estimates.values()))
    taken_numbers: set[tuple[str | None, int]] = set()
    for split, file in files_by_split(found, files, settings):
        spans = [WHOLE] if settings.first_rows else cut(file)
        for index, (start, end) in enumerate(spans):
            if index == 0 or not counts_from_file_start(file):
                if is_numbered_by_name:
                    last_number_of_split[split] = _number_by_name(split, file.name, index, taken_numbers)
                else:
                    last_number_of_split[split] = last_number_of_split.get(split, -1) + 1
            piece = Piece(file, last_number_of_split[split], (start, end), more, found.parts.get(file.name, {}))
            facts = [split, file.name, file.size, file.stamp, piece.number, piece.span, more]
            if piece.parts:
                facts.append(piece.parts)
            size = file.size - start if end is None else end - start
            name = file.name if len(spans) == 1 else f"{file.name} (part {index + 1} of {len(spans)})"
            yield Shard(
                name=name,
                kind=kind,
                split=split,
                size=size,
                version=version_of(*facts),
                spec=msgspec.to_builtins(piece, builtin_types=(bytes,)),
                downloads=file.downloads,
                files=row_estimates.get(file.name, 0) * size // max(file.size, 1),
            )


def _rows_of_each(files: list[SourceFile], rows_in: Callable[[SourceFile], int]) -> dict[str, int]:
    """Estimate each file's number of rows, by its name. Remote files are all judged by the first of them.

    Files of too few bytes to fill a volume with rows are not looked at, and count as 0.
    """
    if sum(file.size for file in files) < FILES_A_VOLUME:
        return {file.name: 0 for file in files}
    first_remote = next((file for file in files if file.downloads), None)
    rows = rows_in(first_remote) if first_remote else 0
    # The row size is rounded to a power of two, so that an edit of that file seldom changes the others' estimates.
    row_bytes = 1 << (first_remote.size // rows).bit_length() if first_remote and rows else math.inf
    return {file.name: int(file.size / row_bytes) if file.downloads else rows_in(file) for file in files}


def _number_by_name(split: str | None, name: str, index: int, taken: set[tuple[str | None, int]]) -> int:
    """Return a number for piece `index` of a file that no other piece in its split has, and add it to `taken`.

    A first piece takes the number in its file's name, as in part_7.jsonl, and any other a 12-digit hash. A count of the
    files before it would not do, since one more file would change the keys in all later volumes.
    """
    numbered_name = None if index else _NUMBERED.fullmatch(name.rpartition("/")[2])
    number = int(numbered_name[1]) if numbered_name else None
    while number is None or (split, number) in taken:
        number = 10**11 + rank_of(name, str(index), str(number)) % (9 * 10**11)
    taken.add((split, number))
    return number


def first_rows(records: Iterable[Record], count: int | None) -> Iterable[Record]:
    """Return the records with all those after the first `count` rows turned into skips. None sets no limit."""
    if count is None:
        return records

    def limited() -> Iterator[Record]:
        rows_left = count
        for record in records:
            if rows_left <= 0:
                yield Skip(record.key, "past source.first_rows")
                continue
            yield record
            if isinstance(record, Sample | Reject):
                rows_left -= 1

    return limited()
