"""Rows from CSV and its relatives. Every cell is a string until the manifest says otherwise."""

import csv
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from nra_reader.errors import SourceError
from nra_reader.text import INVALID
from nra_reader.threads import ProcessSetting
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.files import SHARD_BYTES, SourceFile, damaged
from nra_writer.sources.table.csv_header import CsvHeader, find_header
from nra_writer.sources.table.json_rows import is_json_lines
from nra_writer.sources.table.rows import BLANK, BadRow, Row, RowWarning, SkippedRow
from nra_writer.sources.text.lines import MAX_LINE_BYTES, WHOLE, Span, TextFile, is_packed, pieces_of

_ROWS_A_PIECE = 100_000


def _allow_long_cells() -> Callable[[], object]:
    """Raise the csv module's limit on a cell's length, for the whole process. Return a function that restores it."""
    previous_limit = csv.field_size_limit(MAX_LINE_BYTES)
    return partial(csv.field_size_limit, previous_limit)


_long_cells = ProcessSetting(_allow_long_cells)


def header_of(file: SourceFile, text: TextFile, settings: SourceSettings) -> CsvHeader | None:
    """Return a CSV's dialect and header, or None if the file has no rows."""
    with _long_cells:
        return find_header(file.name, text.head, settings)


def cut(file: SourceFile, settings: SourceSettings) -> list[Span]:
    """Return the spans of bytes that a CSV is cut into, each starting at a row and holding one shard's worth.

    A quoted cell may hold line ends, so only parsing the file finds where rows start. A remote, small or compressed
    file stays in one piece.
    """
    if file.downloads or file.size < SHARD_BYTES // 4 or is_packed(file):
        return [WHOLE]
    text = TextFile(file, None, settings.encoding)
    if is_json_lines(text.head):
        return pieces_of([file])(file)
    header = header_of(file, text, settings)
    if header is None or not text.can_be_cut:
        return [WHOLE]
    starts = [0]
    rows = 0
    with _long_cells, file.open() as raw:
        reader = csv.reader((line.decode(text.encoding, "replace") for line in raw), **header.dialect)
        try:
            for _ in reader:
                rows += 1
                if rows % 64 == 0 and (rows >= _ROWS_A_PIECE or raw.tell() - starts[-1] >= SHARD_BYTES):
                    starts.append(raw.tell())
                    rows = 0
        except csv.Error:
            pass  # The rest is one piece, and reading it says what is wrong.
    return list(zip(starts, [*starts[1:], None], strict=True))


def csv_rows(file: SourceFile, text: TextFile, span: Span, settings: SourceSettings) -> Iterator[Row]:
    """Yield the rows in one span of a CSV as dicts of strings, and a marker for each line that is bad or skipped.

    Raise where a quote leaves it unclear how many rows there are.
    """
    header = header_of(file, text, settings)
    if header is None:
        yield SkippedRow("an empty file")
        return
    if any(INVALID in name for name in header.names):
        raise damaged(file.name, "in its header", text.invalid)
    with _long_cells, text.lines(span, newline="") as lines:
        # Only the file's first piece starts with the header and any titles above it.
        lines_above_rows = 0 if span[0] else header.line
        header_lines = 1 + sum(cell.count("\n") for cell in header.cells) if header.cells else 0
        for number, line in zip(range(lines_above_rows), lines, strict=False):
            if number < lines_above_rows - header_lines:
                is_blank = not line.strip(" ,;|\t\r\n")
                yield BLANK if is_blank else SkippedRow("a line above the header")
        lines_of_row: list[str] = []
        reader = csv.reader(_noting(lines, lines_of_row), strict=True, **header.dialect)
        names = [name or f"column_{number}" for number, name in enumerate(header.names, 1)]
        # A delimiter at the end of each line makes no column.
        while names and not header.names[len(names) - 1]:
            names.pop()
        while True:
            first_line = reader.line_num + 1
            lines_of_row.clear()
            try:
                cells = next(reader, None)
            except csv.Error as error:
                place = f"line {text.line_in_file(lines_above_rows + first_line):,}"
                advice = "if quotes are only text in this file, set source.quoted to false"
                # Over several lines, nobody can tell how many rows a stray quote has swallowed.
                if reader.line_num > first_line:
                    raise damaged(file.name, f"at {place}", f"a quote is never closed ({error}); {advice}") from None
                yield BadRow(f"{place} has a stray quote: {advice}")
                continue
            if cells is None:
                return
            if len(lines_of_row) > 1 and settings.quoted is None and header.could_be_rows(lines_of_row):
                line_number = text.line_in_file(lines_above_rows + first_line)
                raise SourceError(
                    f"{file.name}: the {len(lines_of_row):,} lines from line {line_number:,} could be one row with "
                    "line ends in a quoted cell, or be rows with stray quotes. Set source.quoted to true for the "
                    "first, or to false for the second.",
                    settings=["quoted"],
                )
            all_text = "".join(cells)
            if INVALID in all_text:
                yield BadRow(text.invalid)
            elif not all_text or all_text.isspace():
                yield BLANK
            elif header.is_repeated_by(cells):
                yield SkippedRow("the header again")
            elif len(cells) == len(names):
                yield dict(zip(names, cells, strict=True))
            else:
                yield from _uneven(cells, names, partial(text.line_in_file, lines_above_rows + first_line))


def _noting(lines: Iterator[str], lines_of_row: list[str]) -> Iterator[str]:
    """Yield the lines, and append each to `lines_of_row`, so that the caller sees which lines a row came from."""
    for line in lines:
        lines_of_row.append(line)
        yield line


def _uneven(cells: list[str], names: list[str], line: Callable[[], int]) -> Iterator[Row]:
    """Yield the outcome of a row that has more or fewer cells than the header has names.

    Extra cells that hold text make it a bad row. Missing cells are filled with "", after a warning. `line` gives the
    row's line number, which is costly to find.
    """
    if any(cell.strip() for cell in cells[len(names) :]):
        yield BadRow(f"line {line():,} has {len(cells)} cells, and the header names {len(names)}")
        return
    if len(cells) < len(names):
        yield RowWarning("a row with fewer cells than the header, filled with empty ones")
    row: dict[str, Any] = dict(zip(names, cells + [""] * len(names), strict=False))
    yield row
