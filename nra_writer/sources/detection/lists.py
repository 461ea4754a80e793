"""Names the columns of a list that has no header, from what its cells hold."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from nra_writer.manifest.source import WHITESPACE, JoinSettings
from nra_writer.sources.detection.words import base_of

_LINES_LOOKED_AT = 200
_MANY_ROWS = 20
_LONGEST_PREAMBLE = 12
_NUMBER = re.compile(r"[-+]?[\d.]*\d(e[-+]?\d+)?", re.IGNORECASE)
# As in Flickr's captions, where 17.jpg#0 is the first caption of 17.jpg.
_NUMBERED_NAME = re.compile(r"(.+)#\d+")
_NAMED_BY_THE_LIST = (
    ("split", r"split|partition"),
    ("speaker", r"spk|speaker"),
    ("text", r"text|trans|caption|token|prompt|sentence"),
)


def lines_of(head: str) -> list[str]:
    lines = head.splitlines()
    return lines[:_LINES_LOOKED_AT] if len(lines) > _LINES_LOOKED_AT or len(lines) < 20 else lines[:-1]


def describe_list(name: str, head: str, join: JoinSettings, names_a_file: Callable[[str], bool]) -> JoinSettings | None:
    """Return the join of a list in which one of the first columns names files, or None if none does."""
    lines = lines_of(head)
    first = [line.strip() for line in lines if line.strip()][:20]
    # A name may hold spaces, unless its first word already names a file.
    whole = [
        line for line in first if names_a_file(line) and (len(line.split()) == 1 or not names_a_file(line.split()[0]))
    ]
    if 2 * len(whole) > len(first):
        return replace(join, column="file_name", columns=["file_name"], delimiter=WHITESPACE)
    for delimiter in [join.delimiter] if join.delimiter else ("\t", "|", WHITESPACE, ",", ";"):
        rows = [_cells(line, delimiter) for line in lines]
        if described := _with_columns(name, rows, replace(join, delimiter=delimiter), names_a_file):
            return described
    return None


def describe_chained(name: str, head: str, column: str, values: set[str]) -> JoinSettings | None:
    """Return the join of a list whose lines start with the values that an earlier list has in this column."""
    rows = [line.split() for line in lines_of(head) if line.strip()]
    if not rows or min(map(len, rows)) < 2 or not {row[0] for row in rows[:20]} <= values:
        return None
    if len(rows) < min(len(values), _LINES_LOOKED_AT) / 2:
        return None
    columns = [column, *_names_of_values(name, [row[1:] for row in rows], WHITESPACE)]
    # Several rows for one id, as of a bird's parts, are a list in one sample.
    are_several = len({row[0] for row in rows}) < len(rows)
    field = re.sub(r"\W+", "_", base_of(name).partition(".")[0].lower()) if are_several else None
    return JoinSettings(name, column=column, to=column, columns=columns, delimiter=WHITESPACE, field=field)


def _cells(line: str, delimiter: str) -> list[str]:
    return line.split() if delimiter == WHITESPACE else [cell.strip() for cell in line.split(delimiter)]


def _with_columns(
    name: str, rows: list[list[str]], join: JoinSettings, names_a_file: Callable[[str], bool]
) -> JoinSettings | None:
    def is_name(row: list[str], at: int) -> bool:
        if len(row) < 2 or len(row) <= at:
            return False
        # In a later column a number is a class, although numbered files would match it.
        is_number = at > 0 and bool(_NUMBER.fullmatch(row[at]))
        return not is_number and names_a_file(_NUMBERED_NAME.sub(r"\1", row[at]))

    filled = [row for row in rows if any(row)]
    naming = [at for at in range(3) if 2 * sum(is_name(row, at) for row in filled) > len(filled) - _preamble(filled)]
    first = next((number for number, row in enumerate(rows) if naming and is_name(row, naming[0])), None)
    if first is None:
        return None
    header = _header_line(rows, first)
    body = [row for row in rows[header:] if any(row)]
    if len(naming) > 1 and all(_NUMBER.fullmatch(row[0]) for row in body):
        naming = naming[1:]
    if naming != list(range(naming[0], naming[-1] + 1)):
        naming = naming[:1]
    named = ["file_name", "second_file_name", "third_file_name"][: len(naming)]
    before = ["id", "second_id"][: naming[0]]
    if before and len({row[0] for row in body}) < len(body):
        before[0] = "label"
    after = _names_of_values(name, [row[naming[-1] + 1 :] for row in body], str(join.delimiter))
    titles = [title.lower() for title in rows[header - 1]] if header else []
    width = len(body[0])
    if not before and len(named) == 1 and len(titles) in (width, width - 1) and len(set(titles)) == len(titles):
        is_title = not titles[0].startswith("#") and not any(map(_NUMBER.fullmatch, titles))
        after = titles[len(titles) - width + 1 :] if is_title else after
    columns = [*before, *named, *after]
    if len(set(columns)) < len(columns):
        columns = [*before, *named, *(f"column_{at}" for at in range(naming[-1] + 2, len(columns) + 1))]
    return replace(
        join,
        column=named[0] if len(named) == 1 else named,
        columns=columns,
        header_line=header or None,
        part="{id}#*" if _NUMBERED_NAME.fullmatch(body[0][naming[0]]) else None,
        quoted=False if join.delimiter in ("\t", "|") else None,
    )


def _preamble(rows: list[list[str]]) -> int:
    return sum(row[0].startswith("#") or len(row) == 1 for row in rows[:_LONGEST_PREAMBLE]) + 1


def _header_line(rows: list[list[str]], first: int) -> int:
    """Return the last line above the rows. A line that only names a missing file is a row."""
    shape = re.sub(r"[^\W_]+", "x", rows[first][0])
    for number in range(min(first, _LONGEST_PREAMBLE), 0, -1):
        row = rows[number - 1]
        is_row = len(row) > 1 and re.sub(r"[^\W_]+", "x", row[0]) == shape and bool(re.search(r"[\d.]", row[0]))
        if any(row) and not is_row:
            return number
    return 0


def _names_of_values(name: str, rows: list[list[str]], delimiter: str) -> list[str]:
    """Name the columns after the one that names the file."""
    widths = set(map(len, rows))
    if widths == {0}:
        return []
    base = base_of(name).lower()
    by_name = next((column for column, pattern in _NAMED_BY_THE_LIST if re.search(pattern, base)), None)
    if widths == {1}:
        is_short = all(len(row[0]) < 64 and " " not in row[0] for row in rows)
        is_split = by_name == "split" and len({row[0] for row in rows}) <= 3
        if by_name == "split" and not is_split:
            by_name = None
        return [by_name or ("label" if is_short else "text")]
    are_numbers = all(_NUMBER.fullmatch(cell) for row in rows for cell in row[1:])
    # Sentences differ in length, so many rows of one width are columns.
    are_columns = are_numbers or (len(rows) >= _MANY_ROWS and by_name != "text")
    if len(widths) > 1 or (delimiter == WHITESPACE and not are_columns):
        return ["text"] if delimiter == WHITESPACE else [f"column_{at + 2}" for at in range(max(widths))]
    stem = "_".join(word for word in re.split(r"[\W_]+", base.partition(".")[0]) if word.isalpha()) or "column"
    is_class = not any(_NUMBER.fullmatch(row[0]) or " " in row[0] for row in rows)
    columns = [f"{'column' if re.search('train|val|test', stem) else stem}_{at + 2}" for at in range(widths.pop())]
    return ["label", *columns[1:]] if is_class else columns
