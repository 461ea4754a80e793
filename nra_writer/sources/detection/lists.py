"""Names the columns of a list that has no header, such as one of lines like `1.jpg cat`, from what its cells hold."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from nra_writer.manifest.source import WHITESPACE, JoinSettings
from nra_writer.sources.detection.candidate import numbered_columns, one_or_list
from nra_writer.sources.detection.words import base_name

_LINES_LOOKED_AT = 200
_MANY_ROWS = 20
_LONGEST_PREAMBLE = 12
_DELIMITERS = ("\t", "|", WHITESPACE, ",", ";")
_NUMBER = re.compile(r"[-+]?[\d.]*\d(e[-+]?\d+)?", re.IGNORECASE)
# In Flickr's captions, 17.jpg#0 is the first caption of 17.jpg.
_NUMBERED_NAME = re.compile(r"(.+)#\d+")
# A list whose own name matches one of these patterns has its values in a column of that name.
_COLUMN_BY_LIST_NAME = (
    ("split", r"split|partition"),
    ("speaker", r"spk|speaker"),
    ("text", r"text|trans|caption|token|prompt|sentence"),
)


def _first_lines(head: str) -> list[str]:
    """Return the first lines of a file's start. Of many, the last is dropped, since the start may end within it."""
    lines = head.splitlines()
    if len(lines) < 20:
        return lines
    return lines[:-1][:_LINES_LOOKED_AT]


def join_of_list(
    list_name: str, head: str, join: JoinSettings, names_a_file: Callable[[str], bool]
) -> JoinSettings | None:
    """Return the join of a list in which one of the first columns names files, or None if none does.

    `head` is the start of the list's text. The result is `join` with a delimiter and names for the columns.
    """
    lines = _first_lines(head)
    examples = [line.strip() for line in lines if line.strip()][:20]
    bare_name_count = 0
    for line in examples:
        # A name may hold spaces, unless its first word already names a file.
        first_word, *other_words = line.split()
        if names_a_file(line) and not (other_words and names_a_file(first_word)):
            bare_name_count += 1
    if 2 * bare_name_count > len(examples):
        return replace(join, column="file_name", columns=["file_name"], delimiter=WHITESPACE)
    delimiters = (join.delimiter,) if join.delimiter else _DELIMITERS
    for delimiter in delimiters:
        rows = [_cut_into_cells(line, delimiter) for line in lines]
        completed = _with_columns(list_name, rows, replace(join, delimiter=delimiter), names_a_file)
        if completed:
            return completed
    return None


def join_of_id_list(list_name: str, head: str, ids: set[str]) -> JoinSettings | None:
    """Return the join of a list whose lines start with the `ids` that another list gives the samples, or None.

    `head` is the start of the list's text. A list with too few lines for those ids is not joined.
    """
    rows = [line.split() for line in _first_lines(head) if line.strip()]
    if not rows or any(len(row) < 2 for row in rows) or any(row[0] not in ids for row in rows[:20]):
        return None
    if len(rows) < min(len(ids), _LINES_LOOKED_AT) / 2:
        return None
    columns = ["id", *_value_columns(list_name, [row[1:] for row in rows], WHITESPACE)]
    field = None
    if len({row[0] for row in rows}) < len(rows):
        # Several rows for one id, as of a bird's parts, are a list in one field, which is named after the file.
        field = re.sub(r"\W+", "_", base_name(list_name).partition(".")[0].lower())
    return JoinSettings(list_name, column="id", to="id", columns=columns, delimiter=WHITESPACE, field=field)


def _cut_into_cells(line: str, delimiter: str) -> list[str]:
    if delimiter == WHITESPACE:
        return line.split()
    return [cell.strip() for cell in line.split(delimiter)]


def _with_columns(
    list_name: str, rows: list[list[str]], join: JoinSettings, names_a_file: Callable[[str], bool]
) -> JoinSettings | None:
    """Return the join with a name for each column of a list's rows, or None if none of the first three names files.

    The row `7 a.jpg cat` gives the columns `id`, `file_name` and `label`.
    """
    filled_rows = [row for row in rows if any(row)]
    data_row_count = len(filled_rows) - _possible_preamble_length(filled_rows)
    file_indexes = []
    for index in range(3):
        if 2 * sum(_cell_names_a_file(row, index, names_a_file) for row in filled_rows) > data_row_count:
            file_indexes.append(index)
    if not file_indexes:
        return None
    naming_rows = [number for number, row in enumerate(rows) if _cell_names_a_file(row, file_indexes[0], names_a_file)]
    if not naming_rows:
        return None
    header_line = _header_line(rows, naming_rows[0])
    body = [row for row in rows[header_line:] if any(row)]
    if len(file_indexes) > 1 and all(_NUMBER.fullmatch(row[0]) for row in body):
        # The first column only counts the rows, although numbered files match it.
        file_indexes = file_indexes[1:]
    are_adjacent = file_indexes[-1] - file_indexes[0] == len(file_indexes) - 1
    if not are_adjacent:
        file_indexes = file_indexes[:1]

    file_columns = ["file_name", "second_file_name", "third_file_name"][: len(file_indexes)]
    id_columns = ["id", "second_id"][: file_indexes[0]]
    if id_columns and len({row[0] for row in body}) < len(body):
        # Values that repeat are no ids.
        id_columns[0] = "label"
    first_value = file_indexes[-1] + 1
    value_columns = _value_columns(list_name, [row[first_value:] for row in body], str(join.delimiter))
    if header_line and file_indexes == [0]:
        titles = _titles_of_values(rows[header_line - 1], len(body[0]))
        if titles is not None:
            value_columns = titles
    columns = id_columns + file_columns + value_columns
    if len(set(columns)) < len(columns):
        columns = id_columns + file_columns + numbered_columns(len(columns))[first_value:]

    has_numbered_names = _NUMBERED_NAME.fullmatch(body[0][file_indexes[0]])
    part = "{id}#*" if has_numbered_names else None
    quoted = False if join.delimiter in ("\t", "|") else None
    return replace(
        join,
        column=one_or_list(file_columns),
        columns=columns,
        header_line=header_line or None,
        part=part,
        quoted=quoted,
    )


def _cell_names_a_file(row: list[str], index: int, names_a_file: Callable[[str], bool]) -> bool:
    """Tell whether a row has several cells, and the one at this index names a file."""
    if len(row) < 2 or len(row) <= index:
        return False
    # In a later column a number is a class, although numbered files would match it.
    if index > 0 and _NUMBER.fullmatch(row[index]):
        return False
    return names_a_file(_NUMBERED_NAME.sub(r"\1", row[index]))


def _titles_of_values(header: list[str], row_width: int) -> list[str] | None:
    """Return the titles that a header gives the columns after the first, or None if the line is no header for them.

    A header may lack a title for the first column, which names the files. A comment or a line with numbers is none.
    """
    titles = [title.lower() for title in header]
    if len(titles) not in (row_width, row_width - 1) or len(set(titles)) < len(titles):
        return None
    if titles[0].startswith("#") or any(map(_NUMBER.fullmatch, titles)):
        return None
    return titles[1:] if len(titles) == row_width else titles


def _possible_preamble_length(rows: list[list[str]]) -> int:
    """Return how many of the first rows may be no data: comments, lines of one cell, and one more for a header."""
    return sum(row[0].startswith("#") or len(row) == 1 for row in rows[:_LONGEST_PREAMBLE]) + 1


def _header_line(rows: list[list[str]], first_naming_row: int) -> int:
    """Return the number, from 1, of the last line above a list's data, or 0 if the data starts at the top.

    `first_naming_row` is the index of the first row that names a file. An earlier row whose first cell has the same
    shape only names a missing file, and is data too.
    """
    data_shape = re.sub(r"[^\W_]+", "x", rows[first_naming_row][0])
    for line_number in range(min(first_naming_row, _LONGEST_PREAMBLE), 0, -1):
        row = rows[line_number - 1]
        is_data = len(row) > 1 and re.sub(r"[^\W_]+", "x", row[0]) == data_shape and re.search(r"[\d.]", row[0])
        if any(row) and not is_data:
            return line_number
    return 0


def _value_columns(list_name: str, rows: list[list[str]], delimiter: str) -> list[str]:
    """Return names for the columns after the one that names the file. `rows` hold only the cells of those columns.

    One short value is a `label`, and a sentence that white space has cut up is one `text`. Other columns are numbered.
    """
    widths = set(map(len, rows))
    if widths == {0}:
        return []
    base = base_name(list_name).lower()
    suggested = next((column for column, pattern in _COLUMN_BY_LIST_NAME if re.search(pattern, base)), None)
    if widths == {1}:
        return [_only_value_column([row[0] for row in rows], suggested)]
    if delimiter == WHITESPACE:
        are_numbers = all(_NUMBER.fullmatch(cell) for row in rows for cell in row[1:])
        # Sentences differ in length, so many rows of one width are columns.
        are_columns = len(widths) == 1 and (are_numbers or (len(rows) >= _MANY_ROWS and suggested != "text"))
        if not are_columns:
            return ["text"]
    # The column that names the file counts as the first.
    numbers = range(2, max(widths) + 2)
    if len(widths) > 1:
        return [f"column_{number}" for number in numbers]
    prefix = "_".join(word for word in re.split(r"[\W_]+", base.partition(".")[0]) if word.isalpha())
    if not prefix or re.search("train|val|test", prefix):
        # The lists of all the splits must give the same columns.
        prefix = "column"
    columns = [f"{prefix}_{number}" for number in numbers]
    first_is_a_word = not any(_NUMBER.fullmatch(row[0]) or " " in row[0] for row in rows)
    if first_is_a_word:
        columns[0] = "label"
    return columns


def _only_value_column(values: list[str], suggested: str | None) -> str:
    """Return the name of a list's one column of values: what the list's own name `suggested`, `label` or `text`.

    More than three different values are no splits, whatever the list is called.
    """
    if suggested and (suggested != "split" or len(set(values)) <= 3):
        return suggested
    are_short_words = all(len(value) < 64 and " " not in value for value in values)
    return "label" if are_short_words else "text"
