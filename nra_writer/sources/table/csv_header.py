"""Finds a CSV's delimiter and header from its first lines, and says so where they could be read in two ways."""

import csv
import io
import re
from collections import Counter
from itertools import islice, pairwise
from typing import Any

from msgspec import Struct

from nra_reader.errors import SourceError
from nra_reader.limits import MAX_FIELDS
from nra_writer.formats import MEDIA_FIELDS, field_of, inner_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.files import HEAD_BYTES

_DELIMITERS = ",;\t|"
_ROWS_TO_LOOK_AT = 200
_WORDS_OF_A_NAME = 5
# The line that a row ends on, counted from one, and its cells.
_Rows = list[tuple[int, list[str]]]


class NoHeaderError(SourceError):
    """A table's first row looks like the rows under it."""


class CsvHeader(Struct):
    # For `csv.reader`.
    dialect: dict[str, Any]
    # A column with no name has "".
    names: list[str]
    cells: list[str]
    # The line that it ends on, or zero where the file has none.
    line: int
    # The first rows under it.
    rows: list[list[str]] = []

    def is_repeated_by(self, cells: list[str]) -> bool:
        """Files that were joined repeat it. Where its names could be values, an equal row is a row."""
        if cells != self.cells or len(cells) < 2:
            return False
        others = [row for row in self.rows if row != cells]
        columns = [{row[at] for row in others if at < len(row)} - {""} for at in range(len(cells))]
        if any(
            values and not _is_number(name) and all(map(_is_number, values))
            for name, values in zip(cells, columns, strict=True)
        ):
            return True
        return all(
            len(name) > 1 and not _is_number(name) and name not in values
            for name, values in zip(cells, columns, strict=True)
        )

    def could_be_rows(self, lines: list[str]) -> bool:
        """Whether lines that quotes make one row of are more likely several rows, of which one has a stray quote."""
        rows = [line.rstrip("\r\n").split(self.dialect["delimiter"]) for line in lines if line.strip()]
        if len(self.names) < 2 or len(rows) < 2 or any(len(row) != len(self.names) for row in rows):
            return False
        if self.dialect["delimiter"] == "\t":
            return True
        # Prose has commas too, so the cells beside the quoted one must look like those of other rows.
        quoted = next((at for at, cell in enumerate(rows[0]) if cell.lstrip().startswith('"')), 0)
        whole = [row for row in self.rows if len(row) == len(self.names)]
        known = {(at, _shape(cell)) for row in whole for at, cell in enumerate(row)}
        alike = [all((at, _shape(cell)) in known for at, cell in enumerate(row) if at != quoted) for row in rows]
        return sum(alike) >= max(2, len(rows) / 2)


def find_header(name: str, head: str, settings: SourceSettings) -> CsvHeader | None:
    """None for a file with nothing in it."""
    quoting: Any = csv.QUOTE_NONE if settings.quoted is False else csv.QUOTE_MINIMAL
    # Excel reads and writes this hint.
    hint = re.match(r'"?sep=(.)"?[,;\t]*(\r\n?|\n)', head, re.IGNORECASE)
    first_line = settings.header_line or (2 if hint else 1)

    def parse(delimiter: str, **options: Any) -> _Rows:
        lines = islice(io.StringIO(head, newline=""), first_line - 1, None)
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, **options)
        return [(reader.line_num + first_line - 1, cells) for cells in islice(reader, _ROWS_TO_LOOK_AT)]

    delimiter = (
        settings.delimiter or (hint and hint[1]) or _find_delimiter(name, {mark: parse(mark) for mark in _DELIMITERS})
    )
    if settings.quoted is None and delimiter in "\t|" and _has_stray_quotes(head, first_line, delimiter):
        quoting = csv.QUOTE_NONE
    rows = parse(delimiter)
    filled = [(line, cells) for line, cells in rows if _trimmed(cells)]
    if not filled:
        return None
    # As in `a, b, c`: a space after each delimiter belongs to the delimiter. Before a quote, it is often left out.
    later = [[cell[0] == " " for cell in cells[1:] if cell] for _, cells in filled[:20] if len(_trimmed(cells)) > 1]
    spaced = bool(later) and all(later[0]) and sum(map(any, later)) > len(later) / 2
    dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": spaced}
    if settings.columns and not settings.header_line:
        return CsvHeader(dialect, settings.columns, [], first_line - 1, [cells for _, cells in filled])
    rows = parse(delimiter, skipinitialspace=spaced)
    filled = [(line, cells) for line, cells in rows if _trimmed(cells)]
    if not settings.header_line and _is_row_with_a_gap(filled):
        raise _no_header(name, filled[0][0], max(filled[0][1], key=len))
    line, cells = filled[0] if settings.header_line else _find_header_row(name, filled, delimiter)
    body = [cells for end, cells in filled if end > line]
    if not settings.header_line:
        _require_names(name, line, cells, body)
        if not (settings.delimiter or hint):
            _require_several_columns(name, filled, line, delimiter, spaced)
    return CsvHeader(dialect, settings.columns or _names(name, cells, settings), cells, line, body)


def _has_stray_quotes(head: str, first_line: int, delimiter: str) -> bool:
    """Many programs write tabs and pipes with no quoting: each line is a whole row, and its quotes do not pair up."""
    lines = [line for line in list(io.StringIO(head, newline=""))[first_line - 1 :] if line.strip()]
    whole = lines[:-1] if len(head) > HEAD_BYTES // 4 else lines
    if '"' not in head or len({line.count(delimiter) for line in whole}) != 1 or delimiter not in whole[0]:
        return False
    try:
        return sum(1 for _ in csv.reader(whole, delimiter=delimiter, strict=True)) < len(whole)
    except csv.Error:
        return True


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?\s*", cell, re.IGNORECASE))


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _require_names(name: str, line: int, cells: list[str], body: list[list[str]]) -> None:
    """A first row that looks like the others would be lost as their names."""
    others = [row for row in body if row != cells]
    columns = [[row[at] for row in others if at < len(row) and row[at].strip()] for at in range(len(cells))]
    numbers = [cell.strip() for cell in cells if _is_number(cell)]
    # Columns may be numbered, or be years.
    if all(re.fullmatch(r"(1[89]|20)\d\d", one) for one in numbers) or (
        len(numbers) > 1 - (len(cells) == 1)
        # From 1 only beside a name, since 1,2 is as likely a row.
        and numbers in ([str(n + first) for n in range(len(numbers))] for first in {0, len(numbers) < len(cells)})
    ):
        numbers = []
    # A word above a column of numbers is a name, whatever the rest of its row looks like.
    names_numbers = any(
        values and cell.strip() and not _is_number(cell) and all(map(_is_number, values))
        for cell, values in zip(cells, columns, strict=True)
    )
    for cell, values in zip(cells, columns, strict=True):
        is_value = cell.strip() in numbers and all(map(_is_number, values))
        is_word = not _is_number(cell) and len(cell) > 1
        is_class = is_word and values.count(cell) >= max(1 + names_numbers, len(values) / 20)
        is_file = bool(values) and all(field_of(one.strip()) in MEDIA_FIELDS for one in [cell, *values])
        if is_value or is_class or is_file or (not names_numbers and _is_prose_like_the_rest(cell, values)):
            raise _no_header(name, line, cell)


def _is_prose_like_the_rest(cell: str, values: list[str]) -> bool:
    """A questionnaire's header has sentences too, but its answers are short, or repeat."""

    def is_prose(text: str) -> bool:
        return len(text.split()) > _WORDS_OF_A_NAME or bool(
            re.search(r"[^\W\d]{3} ?[.!?]\s*$|[\u3002\uff01\uff1f]", text)
        )

    return is_prose(cell) and 2 * sum(map(is_prose, set(values))) > len(values)


def _is_row_with_a_gap(rows: _Rows) -> bool:
    """Tell whether the first row is as wide as all the rest, and has an empty cell where a name would be."""
    first = rows[0][1]
    # The last row may be cut short, where the start of the file ends.
    whole = [cells for _, cells in rows[:-1]]
    if not whole or any(len(cells) != len(first) for cells in whole) or all(map(str.strip, _trimmed(first)[1:])):
        return False
    return any(all(_is_number(cells[at]) for cells in whole) for at in range(len(first)))


def _no_header(name: str, line: int, cell: str) -> NoHeaderError:
    return NoHeaderError(
        f"{name} seems to have no header: line {line} holds {cell.strip()!r:.40}, like the rows under it. Name "
        f"the columns in source.columns, or set source.header_line to {line} if it is the header.",
        cause=f"{name} seems to have no header: line {line} holds {cell.strip()!r:.40}, like the rows under it",
        settings=["columns", "header_line"],
    )


def _require_several_columns(name: str, rows: _Rows, line: int, delimiter: str, spaced: bool) -> None:
    """One column of text with semicolons in it looks like a title above a table."""
    above = [row for row in rows if row[0] < line]
    if len(above) != 1 or above[0][0] + 1 < line or len(above[0][1]) > 1 or delimiter == "\t":
        return
    header, *body = (cells for _, cells in rows[1:])
    is_even = all(len(cells) >= len(header) for cells in body)
    is_typed = is_even and any(
        not re.search(r"\d", cell) and all(re.match(r"\W*\d|\s*$", cells[at]) for cells in body)
        for at, cell in enumerate(header)
    )
    if not is_typed and (spaced or not is_even or (delimiter != "," and len(header) < 3)):
        raise SourceError(
            f"{name} could be one column under the header on line {above[0][0]}, or be split at {delimiter!r} under "
            f"the header on line {line}. For the first, set source.header_line to {above[0][0]} and source.delimiter "
            f"to a character that it lacks. For the second, set source.header_line to {line}.",
            settings=["delimiter", "header_line"],
        )


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    return cells


def _usual(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _find_delimiter(name: str, readings: dict[str, _Rows]) -> str:
    """The one that gives most rows the same number of cells."""
    shares = {}
    for delimiter, rows in readings.items():
        widths = [len(cells) for _, cells in rows if _trimmed(cells)]
        # Title lines have no delimiter, and in a short file they may outnumber the rows.
        while widths and widths[0] == 1:
            del widths[0]
        if widths and _usual(widths) > 1 and (len(widths) > 1 or sum(bool(cells) for _, cells in rows) == 1):
            shares[delimiter] = widths.count(_usual(widths)) + (widths[0] == _usual(widths)) / 2
    best = [delimiter for delimiter, share in shares.items() if share == max(shares.values())]
    if "\t" in best or (inner_extension(name) == "tsv" and not best):
        return "\t"
    if len(best) > 1:
        raise SourceError(
            f"{name} could be split at {best[0]!r} or at {best[1]!r}. Set source.delimiter to the right one.",
            settings=["delimiter"],
        )
    return best[0] if best else ","


def _find_header_row(name: str, rows: _Rows, delimiter: str) -> tuple[int, list[str]]:
    """The first row that names every column. What stands above it must be plainly a title."""
    body = rows[len(rows) // 2 :]
    width = _usual([len(_trimmed(cells)) for _, cells in body])
    several = _usual([len(cells) for _, cells in body]) > 1 and any(len(_trimmed(cells)) > 1 for _, cells in rows)
    used = {index for _, cells in body for index, cell in enumerate(cells[:width]) if cell.strip()}
    spaced_out = len(rows) > 2 and all(_first_line(*row) > above[0] + 1 for above, row in pairwise(rows))
    for index, (line, cells) in enumerate(rows[:20]):
        named = {column for column, cell in enumerate(cells) if cell.strip()}
        gap_follows = index + 1 < len(rows) and _first_line(*rows[index + 1]) > line + 1 and not spaced_out
        # pandas leaves its index without a name.
        if used - {0} <= named and (not several or len(_trimmed(cells)) > 1):
            if gap_follows and re.search(r"[:\d]" if several else r"[:\s]", delimiter.join(cells).strip(" ,;\t")):
                raise _unclear(name, line, "a title or the header")
            return line, cells
        one_word = len(cells) == 1 and len(cells[0].split()) == 1 and cells[0][0] != "#"
        if not gap_follows and ((len(named) > 1 and len(named) * 2 > width) or (one_word and index == 0)):
            raise _unclear(name, line, "a title, or a header with fewer names than the rows have cells")
    raise _unclear(name, rows[0][0], "a title, and no later line names every column")


def _first_line(last: int, cells: list[str]) -> int:
    return last - sum(cell.count("\n") for cell in cells)


def _unclear(name: str, line: int, what: str) -> SourceError:
    return SourceError(
        f"{name}: line {line} could be {what}. Set source.header_line to the header's line, "
        "and source.delimiter if the cells are split wrongly.",
        settings=["header_line", "delimiter"],
    )


def _names(name: str, cells: list[str], settings: SourceSettings) -> list[str]:
    """In lower case, so that `Label ` is `label`, unless the manifest spells a name in its own way."""
    mentioned = [
        *(settings.fields or ()),
        *(settings.rename or ()),
        *(settings.types or ()),
        settings.key,
        settings.label,
    ]
    spelling = {word.lower(): word for word in mentioned if isinstance(word, str)}
    written = [" ".join(cell.split()) for cell in cells]
    alike = Counter(word.lower() for word in written)
    names = [word if alike[word.lower()] > 1 else spelling.get(word.lower(), word.lower()) for word in written]
    if twice := [word for word, count in Counter(names).items() if word and count > 1]:
        raise SourceError(
            f'{name} has two columns named "{twice[0]}". Rename one, or name them all in source.columns.',
            settings=["columns"],
        )
    if len(names) > MAX_FIELDS:
        raise SourceError(f"{name} has {len(names):,} columns, over the limit of {MAX_FIELDS:,}. Use Parquet's lists.")
    return names
