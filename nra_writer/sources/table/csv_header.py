"""Finds a CSV's delimiter and header from its first lines, and says so where they could be read in two ways."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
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
# Each row as the line that it ends on, counted from one, and its cells.
_Rows = list[tuple[int, list[str]]]


class NoHeaderError(SourceError):
    """A table's first row looks like the rows under it."""


class CsvHeader(Struct):
    """How a CSV is split into cells, and what its header says."""

    # Keyword arguments for `csv.reader`.
    dialect: dict[str, Any]
    # The columns' names, with "" for a column that has none, and the header's cells as they are written.
    names: list[str]
    cells: list[str]
    # The line that the header ends on, or zero where the file has no header.
    line: int
    # The first rows under the header.
    rows: list[list[str]] = []

    def is_repeated_by(self, cells: list[str]) -> bool:
        """Tell whether a row is the header again, as in files that were joined with `cat`.

        A row that equals the header is data if the names could be values, judged by the first rows.
        """
        if cells != self.cells or len(cells) < 2:
            return False
        others = [row for row in self.rows if row != cells]
        columns = [{row[column] for row in others if column < len(row)} - {""} for column in range(len(cells))]
        names_and_values = list(zip(cells, columns, strict=True))
        if any(_is_word_above_numbers(name, values) for name, values in names_and_values):
            return True
        return all(len(name) > 1 and not _is_number(name) and name not in values for name, values in names_and_values)

    def could_be_rows(self, lines: list[str]) -> bool:
        """Tell whether lines that quotes join into one row are more likely several rows, one with a stray quote."""
        rows = [line.rstrip("\r\n").split(self.dialect["delimiter"]) for line in lines if line.strip()]
        if len(self.names) < 2 or len(rows) < 2 or any(len(row) != len(self.names) for row in rows):
            return False
        if self.dialect["delimiter"] == "\t":
            return True
        # Prose has commas too, so the cells beside the quoted one must look like those of other rows.
        quoted_column = next((column for column, cell in enumerate(rows[0]) if cell.lstrip().startswith('"')), 0)
        full_rows = [row for row in self.rows if len(row) == len(self.names)]
        known_shapes = {(column, _shape(cell)) for row in full_rows for column, cell in enumerate(row)}
        familiar_rows = 0
        for row in rows:
            if all(
                (column, _shape(cell)) in known_shapes for column, cell in enumerate(row) if column != quoted_column
            ):
                familiar_rows += 1
        return familiar_rows >= max(2, len(rows) / 2)


def find_header(name: str, head: str, settings: SourceSettings) -> CsvHeader | None:
    """Work out a CSV's delimiter, quoting and header from `head`, its start. Return None if it has no rows.

    `name` is the file's, for messages. What the settings state is taken as it is. Raise SourceError if the file could
    be read in two ways, or seems to have no header.
    """
    quoting: Any = csv.QUOTE_NONE if settings.quoted is False else csv.QUOTE_MINIMAL
    # Excel reads and writes a first line such as `sep=;`.
    hint = re.match(r'"?sep=(.)"?[,;\t]*(\r\n?|\n)', head, re.IGNORECASE)
    line_after_hint = 2 if hint else 1
    first_line = settings.header_line or line_after_hint

    def parse(delimiter: str, **options: Any) -> _Rows:
        lines = islice(io.StringIO(head, newline=""), first_line - 1, None)
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, **options)
        return [(reader.line_num + first_line - 1, cells) for cells in islice(reader, _ROWS_TO_LOOK_AT)]

    if settings.delimiter:
        delimiter = settings.delimiter
    elif hint:
        delimiter = hint[1]
    else:
        delimiter = _find_delimiter(name, {mark: parse(mark) for mark in _DELIMITERS})
    if settings.quoted is None and delimiter in "\t|" and _has_stray_quotes(head, first_line, delimiter):
        quoting = csv.QUOTE_NONE
    rows = parse(delimiter)
    filled_rows = [(line, cells) for line, cells in rows if _trimmed(cells)]
    if not filled_rows:
        return None
    is_spaced = _has_spaces_after_delimiters(filled_rows)
    dialect = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": is_spaced}
    if settings.columns and not settings.header_line:
        return CsvHeader(dialect, settings.columns, [], first_line - 1, [cells for _, cells in filled_rows])
    rows = parse(delimiter, skipinitialspace=is_spaced)
    filled_rows = [(line, cells) for line, cells in rows if _trimmed(cells)]
    if not settings.header_line and _is_row_with_a_gap(filled_rows):
        raise _no_header(name, filled_rows[0][0], max(filled_rows[0][1], key=len))
    line, cells = filled_rows[0] if settings.header_line else _find_header_row(name, filled_rows, delimiter)
    body = [cells for end, cells in filled_rows if end > line]
    if not settings.header_line:
        _require_names(name, line, cells, body)
        if not (settings.delimiter or hint):
            _require_several_columns(name, filled_rows, line, delimiter, is_spaced)
    return CsvHeader(dialect, settings.columns or _column_names(name, cells, settings), cells, line, body)


def _has_spaces_after_delimiters(rows: _Rows) -> bool:
    """Tell whether a space after each delimiter belongs to the delimiter, as in `a, b, c`.

    The first row must have the space everywhere. Most rows need only one, since it is often left out before a quote.
    """
    spaces_of_rows = []
    for _, cells in rows[:20]:
        if len(_trimmed(cells)) > 1:
            spaces_of_rows.append([cell[0] == " " for cell in cells[1:] if cell])
    if not spaces_of_rows or not all(spaces_of_rows[0]):
        return False
    return sum(map(any, spaces_of_rows)) > len(spaces_of_rows) / 2


def _has_stray_quotes(head: str, first_line: int, delimiter: str) -> bool:
    """Tell whether the quotes in a file's start are only text, as many programs write them with tabs and pipes.

    They are if every line has the same number of delimiters, and reading the quotes would fail or would merge lines.
    """
    lines = [line for line in list(io.StringIO(head, newline=""))[first_line - 1 :] if line.strip()]
    # A long head may end within a line.
    whole_lines = lines[:-1] if len(head) > HEAD_BYTES // 4 else lines
    if '"' not in head or len({line.count(delimiter) for line in whole_lines}) != 1 or delimiter not in whole_lines[0]:
        return False
    try:
        return sum(1 for _ in csv.reader(whole_lines, delimiter=delimiter, strict=True)) < len(whole_lines)
    except csv.Error:
        return True


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?\s*", cell, re.IGNORECASE))


def _shape(cell: str) -> str:
    """Return a cell with each string of digits as `0`, so that cells which differ only in their numbers are equal."""
    return re.sub(r"\d+", "0", cell)


def _is_word_above_numbers(cell: str, values: Collection[str]) -> bool:
    """Tell whether a first row's cell is no number, while the values under it all are."""
    return bool(values) and not _is_number(cell) and all(map(_is_number, values))


def _could_name_columns(numbers: list[str], column_count: int) -> bool:
    """Tell whether the numbers in a first row could be names of columns: years, or a count from 0 or from 1."""
    if all(re.fullmatch(r"(1[89]|20)\d\d", number) for number in numbers):
        return True
    if len(numbers) == 1 and column_count > 1:
        return False
    if numbers == [str(number) for number in range(len(numbers))]:
        return True
    # A count from 1 is accepted only beside a name, since `1,2` is as likely a row.
    return len(numbers) < column_count and numbers == [str(number + 1) for number in range(len(numbers))]


def _require_names(name: str, line: int, cells: list[str], body: list[list[str]]) -> None:
    """Raise NoHeaderError if the header's `cells` look like the rows under it, since that row would be lost.

    They do if one cell is a number above numbers, a value that its column repeats, a media file's name above others,
    a numbered name such as `clip1` above others like it, or prose above prose.
    """
    others = [row for row in body if row != cells]
    columns = [
        [row[column] for row in others if column < len(row) and row[column].strip()] for column in range(len(cells))
    ]
    numbers = [cell.strip() for cell in cells if _is_number(cell)]
    if _could_name_columns(numbers, len(cells)):
        numbers = []
    # A word above a column of numbers is a name, whatever the rest of its row looks like.
    names_numbers = any(
        cell.strip() and _is_word_above_numbers(cell, values) for cell, values in zip(cells, columns, strict=True)
    )
    least_repeats = 2 if names_numbers else 1
    for cell, values in zip(cells, columns, strict=True):
        is_value = cell.strip() in numbers and all(map(_is_number, values))
        is_word = not _is_number(cell) and len(cell) > 1
        is_class = is_word and values.count(cell) >= max(least_repeats, len(values) / 20)
        is_file = bool(values) and all(field_of(text.strip()) in MEDIA_FIELDS for text in [cell, *values])
        is_like_the_rest = _is_numbered_like_the_rest(cell, values) or _is_prose_like_the_rest(cell, values)
        if is_value or is_class or is_file or (is_like_the_rest and not names_numbers):
            raise _no_header(name, line, cell)


def _is_numbered_like_the_rest(cell: str, values: list[str]) -> bool:
    """Tell whether a first row's cell has letters and digits, and several values differ from it only in digits."""
    shape = _shape(cell)
    if "0" not in shape or _is_number(cell):
        return False
    return sum(_shape(value) == shape for value in values) >= max(2, len(values) / 10)


def _is_prose_like_the_rest(cell: str, values: list[str]) -> bool:
    """Tell whether a first row's cell is prose, and most values under it are distinct prose too.

    A questionnaire's header has sentences as well, but its answers are short, or repeat.
    """

    def is_prose(text: str) -> bool:
        has_sentence_end = bool(re.search(r"[^\W\d]{3} ?[.!?]\s*$|[\u3002\uff01\uff1f]", text))
        return has_sentence_end or len(text.split()) > _WORDS_OF_A_NAME

    return is_prose(cell) and 2 * sum(map(is_prose, set(values))) > len(values)


def _is_row_with_a_gap(rows: _Rows) -> bool:
    """Tell whether the first row is data with a missing value, which could be mistaken for a title.

    It is if it is as wide as all the rest, has an empty cell where a name would be, and has a number in a column of
    numbers.
    """
    first = rows[0][1]
    # The last row may be cut short, where the start of the file ends.
    whole_rows = [cells for _, cells in rows[:-1]]
    if (
        not whole_rows
        or any(len(cells) != len(first) for cells in whole_rows)
        or all(map(str.strip, _trimmed(first)[1:]))
    ):
        return False
    return any(all(_is_number(cells[column]) for cells in whole_rows) for column in range(len(first)))


def _no_header(name: str, line: int, cell: str) -> NoHeaderError:
    """Return the error for a table whose first row, at `line`, holds a `cell` that looks like data."""
    return NoHeaderError(
        f"{name} seems to have no header: line {line} holds {cell.strip()!r:.40}, like the rows under it. Name "
        f"the columns in source.columns, or set source.header_line to {line} if it is the header.",
        cause=f"{name} seems to have no header: line {line} holds {cell.strip()!r:.40}, like the rows under it",
        settings=["columns", "header_line"],
    )


def _require_several_columns(name: str, rows: _Rows, line: int, delimiter: str, spaced: bool) -> None:
    """Raise if the file could be one column of text, and not a table under a one-cell title.

    One column whose texts hold semicolons looks like such a table. The table is believed if a word heads a column of
    numbers. Otherwise its delimiter must not be `spaced`, no row may be short, and any delimiter but a comma must give
    three columns. `line` is the header's.
    """
    above = [row for row in rows if row[0] < line]
    has_one_cell_just_above = len(above) == 1 and above[0][0] + 1 >= line and len(above[0][1]) <= 1
    if not has_one_cell_just_above or delimiter == "\t":
        return
    header, *body = (cells for _, cells in rows[1:])
    is_even = all(len(cells) >= len(header) for cells in body)
    is_typed = is_even and any(
        not re.search(r"\d", cell) and all(re.match(r"\W*\d|\s*$", cells[column]) for cells in body)
        for column, cell in enumerate(header)
    )
    if not is_typed and (spaced or not is_even or (delimiter != "," and len(header) < 3)):
        raise SourceError(
            f"{name} could be one column under the header on line {above[0][0]}, or be split at {delimiter!r} under "
            f"the header on line {line}. For the first, set source.header_line to {above[0][0]} and source.delimiter "
            f"to a character that it lacks. For the second, set source.header_line to {line}.",
            settings=["delimiter", "header_line"],
        )


def _trimmed(cells: list[str]) -> list[str]:
    """Return a row without the blank cells at its end."""
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    return cells


def _usual_width(widths: list[int]) -> int:
    """Return the most common width, the larger one in a tie, or 0 if there are none."""
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _find_delimiter(name: str, rows_by_delimiter: dict[str, _Rows]) -> str:
    """Return the delimiter that gives the most rows one width, from the first rows as each delimiter splits them.

    A tab wins a tie, and any other tie raises. If nothing splits the rows, it is a comma, or a tab in a `.tsv`.
    """
    scores = {}
    for delimiter, rows in rows_by_delimiter.items():
        widths = [len(cells) for _, cells in rows if _trimmed(cells)]
        # Title lines have no delimiter, and in a short file they may outnumber the rows.
        while widths and widths[0] == 1:
            del widths[0]
        is_only_row = sum(bool(cells) for _, cells in rows) == 1
        if widths and _usual_width(widths) > 1 and (len(widths) > 1 or is_only_row):
            scores[delimiter] = float(widths.count(_usual_width(widths)))
            # Half a point breaks a tie in favour of a header that is as wide as its rows.
            if widths[0] == _usual_width(widths):
                scores[delimiter] += 0.5
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if "\t" in best or (inner_extension(name) == "tsv" and not best):
        return "\t"
    if len(best) > 1:
        raise SourceError(
            f"{name} could be split at {best[0]!r} or at {best[1]!r}. Set source.delimiter to the right one.",
            settings=["delimiter"],
        )
    return best[0] if best else ","


def _find_header_row(name: str, rows: _Rows, delimiter: str) -> tuple[int, list[str]]:
    """Return the line and the cells of the first row that names every column in use.

    The rows above it must plainly be titles. Raise if a row could be either a title or the header.
    """
    body = rows[len(rows) // 2 :]
    width = _usual_width([len(_trimmed(cells)) for _, cells in body])
    has_several_columns = _usual_width([len(cells) for _, cells in body]) > 1 and any(
        len(_trimmed(cells)) > 1 for _, cells in rows
    )
    used_columns = {index for _, cells in body for index, cell in enumerate(cells[:width]) if cell.strip()}
    is_double_spaced = len(rows) > 2 and all(_first_line(*row) > above[0] + 1 for above, row in pairwise(rows))
    for index, (line, cells) in enumerate(rows[:20]):
        named_columns = {column for column, cell in enumerate(cells) if cell.strip()}
        gap_follows = index + 1 < len(rows) and _first_line(*rows[index + 1]) > line + 1 and not is_double_spaced
        # The first column needs no name, since pandas leaves its index without one.
        if used_columns - {0} <= named_columns and (not has_several_columns or len(_trimmed(cells)) > 1):
            signs_of_a_title = r"[:\d]" if has_several_columns else r"[:\s]"
            if gap_follows and re.search(signs_of_a_title, delimiter.join(cells).strip(" ,;\t")):
                raise _unclear_header(name, line, "a title or the header")
            return line, cells
        is_one_word = len(cells) == 1 and len(cells[0].split()) == 1 and cells[0][0] != "#"
        names_most_columns = len(named_columns) > 1 and len(named_columns) * 2 > width
        if not gap_follows and (names_most_columns or (is_one_word and index == 0)):
            raise _unclear_header(name, line, "a title, or a header with fewer names than the rows have cells")
    raise _unclear_header(name, rows[0][0], "a title, and no later line names every column")


def _first_line(last: int, cells: list[str]) -> int:
    """Return the line that a row starts on, from the line that it ends on. Its quoted cells may hold line ends."""
    return last - sum(cell.count("\n") for cell in cells)


def _unclear_header(name: str, line: int, what: str) -> SourceError:
    return SourceError(
        f"{name}: line {line} could be {what}. Set source.header_line to the header's line, "
        "and source.delimiter if the cells are split wrongly.",
        settings=["header_line", "delimiter"],
    )


def _column_names(name: str, cells: list[str], settings: SourceSettings) -> list[str]:
    """Return the columns' names from a header's cells. Raise if two are equal, or if there are too many.

    Names are put in lower case, so that `Label ` is `label`. A name that the manifest mentions is spelt as the manifest
    spells it, and names that differ only in case stay as they are.
    """
    mentioned = [
        *(settings.fields or ()),
        *(settings.rename or ()),
        *(settings.types or ()),
        settings.key,
        settings.label,
    ]
    spelling = {word.lower(): word for word in mentioned if isinstance(word, str)}
    written = [" ".join(cell.split()) for cell in cells]
    counts = Counter(word.lower() for word in written)
    names = [word if counts[word.lower()] > 1 else spelling.get(word.lower(), word.lower()) for word in written]
    repeated_names = [word for word, count in Counter(names).items() if word and count > 1]
    if repeated_names:
        raise SourceError(
            f'{name} has two columns named "{repeated_names[0]}". Rename one, or name them all in source.columns.',
            settings=["columns"],
        )
    if len(names) > MAX_FIELDS:
        raise SourceError(f"{name} has {len(names):,} columns, over the limit of {MAX_FIELDS:,}. Use Parquet's lists.")
    return names
