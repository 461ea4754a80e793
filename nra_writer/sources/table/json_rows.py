"""Rows from JSON: lines, one array, or the arrays at a path, whose rows get their parents' fields."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec import Struct, field

from nra_reader.errors import SourceError
from nra_reader.format.values import decode_json
from nra_reader.limits import MAX_FIELDS, MAX_NESTING
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.files import SourceFile, damaged
from nra_writer.sources.table.json_document import JsonDocument, JsonError
from nra_writer.sources.table.rows import BLANK, BadRow, Row, SkippedRow
from nra_writer.sources.text.lines import INVALID, Span, TextFile

_DEEPEST_RECORDS = 3
# As a step of `records`, this takes each value of an object for a row.
EACH_VALUE = "*"


class JsonOutline(Struct):
    """What a file of JSON holds."""

    # Its lines, or the items of its one array, are objects.
    is_rows: bool = False
    # The number of objects in each array of them that lies under a key.
    records: dict[str, int] = field(default_factory=dict)
    # It holds many values of one kind, and no objects in a list: columns, rows by their ids, or bare values.
    is_other_table: bool = False
    # The width of the rows in each array of arrays that lies under a key.
    widths: dict[str, int] = field(default_factory=dict)
    # The names under the key `columns`, where pandas puts them.
    columns: list[str] = field(default_factory=list)


def json_rows(file: SourceFile, text: TextFile, span: Span, settings: SourceSettings) -> Iterator[Row]:
    records = settings.records or ""
    # Lines may be arrays too, but then the first is a whole one, and more follow it.
    is_array = text.head.lstrip().startswith("[") and not is_line_of_many(text.head)
    if is_array or (records and not is_json_lines(text.head)):
        values: Iterable[Any] = () if span[0] else _of_document(file, text, records)
    else:
        values = _of_lines(text, span, records)
    innermost = records.rpartition(".")[2]
    for value in values:
        # A row that is an array lies among its parents' fields, under the name of its own array.
        if settings.columns and "." in records and isinstance(value, dict) and type(value.get(innermost)) is list:
            named = _named(value.pop(innermost), settings.columns)
            value = with_parents(named, [("", value)]) if isinstance(named, dict) else named
        yield value if isinstance(value, dict | BadRow | SkippedRow) else _named(value, settings.columns)


def with_parents(row: dict[str, Any], parents: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    """Add the fields of the objects above a row. A name that is taken gets its object's name in front."""
    merged = dict(row)
    for parent, fields in reversed(parents):
        for name, value in fields.items():
            while name in merged:
                name = f"{parent or 'parent'}_{name}"
            merged[name] = value
    return merged


def _of_lines(text: TextFile, span: Span, records: str) -> Iterator[Any]:
    with text.lines(span) as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace() or not line:
                yield BLANK
                continue
            try:
                # Files that were joined keep their byte order marks.
                value = BadRow(text.invalid) if INVALID in line else decode_json(line.removeprefix("\ufeff"))
            except ValueError as error:
                value = BadRow(f"line {text.line_in_file(number)} is not JSON: {getattr(error, 'msg', error)}")
            except RecursionError:
                value = BadRow(f"line {text.line_in_file(number)} is nested more than {MAX_NESTING} deep")
            if records:
                yield from _within(value, records, "", [])
            else:
                yield value


def _within(value: Any, path: str, name: str, parents: list[tuple[str, dict[str, Any]]]) -> Iterator[Any]:
    """Give the rows at `path` within one item of the array `name`."""
    if isinstance(value, BadRow):
        yield value
    elif not path:
        yield with_parents(value, parents) if isinstance(value, dict) else value
    elif not isinstance(value, dict) or (key := _first_step(value, path)) is None:
        yield BadRow(f'it has no "{path}"')
    else:
        inner, rest = value[key], path[len(key) + 1 :]
        above = [*parents, (name, {field: cell for field, cell in value.items() if field != key})]
        if inner == []:
            yield SkippedRow(f'an object with nothing in "{key}"')
        for item in inner if isinstance(inner, list) else [inner]:
            is_bare = not rest and not isinstance(item, dict)
            yield from _within({key: item} if is_bare else item, rest, key, above)


def _first_step(value: dict[str, Any], path: str) -> str | None:
    """A key may have dots of its own."""
    return next((key for key in value if key == path or path.startswith(f"{key}.")), None)


def is_json_lines(head: str) -> bool:
    """Whether it starts with an object on a line of its own, and another after that."""
    lines = [line.strip() for line in head.lstrip().split("\n", 8) if line.strip()]
    if len(lines) < 2 or not lines[1].startswith(("{", "\ufeff{")):
        return False
    with suppress(ValueError, RecursionError):
        return type(decode_json(lines[0])) is dict
    # The first line may be the bad one.
    return lines[0].startswith('{"') and all(line[0] + line[-1] == "{}" for line in lines[1:7])


def outline(file: SourceFile, text: TextFile) -> JsonOutline:
    if is_json_lines(text.head) or re.match(r"\s*\[\s*\{", text.head):
        return JsonOutline(is_rows=True)
    if (first := text.head.lstrip()[:1]) in ("", "["):
        return JsonOutline(is_other_table=bool(first))
    with _document(file, text) as document:
        found = JsonOutline()
        if first != "{":
            # One plain value, or no JSON at all, such as rows under a comment.
            document.skip()
            document.require_end()
            return found
        starts = _look_into(document, "", found)
        # A first line longer than the head.
        if document.peek() == "{":
            return JsonOutline(is_rows=True)
        document.require_end()
    found.is_other_table = len(starts) > 1 and set(starts) in ({"["}, {"{"})
    return found


def _look_into(document: JsonDocument, prefix: str, found: JsonOutline) -> list[str]:
    """Note each array of objects or of arrays, and return the first character of each value."""
    starts = []
    for key in document.keys():  # noqa: SIM118
        starts.append(document.peek())
        if starts[-1] == "[":
            _note_array(prefix + key, document.items(), found)
        elif starts[-1] == "{" and prefix.count(".") < _DEEPEST_RECORDS - 1 and len(starts) <= 100:
            _look_into(document, f"{prefix}{key}.", found)
        else:
            document.skip()
    return starts


def _note_array(key: str, items: Iterator[Any], found: JsonOutline) -> None:
    for item in items:
        if type(item) is dict:
            found.records[key] = found.records.get(key, 0) + 1
        elif type(item) is list:
            found.widths.setdefault(key, len(item))
        elif key == "columns" and len(found.columns) <= MAX_FIELDS:
            found.columns.append(str(item))


def _of_document(file: SourceFile, text: TextFile, records: str) -> Iterator[Any]:
    def under(path: str, name: str) -> Iterator[Any]:
        if document.peek() == "[":
            found.append(True)
            for item in document.items():
                yield from _within(item, path, name, [])
        elif document.peek() == "{" and path.partition(".")[0] == EACH_VALUE:
            found.append(True)
            for key in document.keys():  # noqa: SIM118
                value = document.value()
                row = with_parents(value, [("", {"key": key})]) if type(value) is dict else {"key": key, "value": value}
                yield from _within(row, path.partition(".")[2], name, [])
        elif path and document.peek() == "{":
            for key in document.keys():  # noqa: SIM118
                if key == path or path.startswith(f"{key}."):
                    yield from under(path[len(key) + 1 :], key)
                else:
                    document.skip()
        else:
            document.skip()

    found: list[bool] = []
    with _document(file, text) as document:
        yield from under(records, "")
        document.require_end()
    if not found:
        known = ", ".join(list(outline(file, text).records)[:10]) or "none"
        raise SourceError(
            f'{file.name} has no array under "{records}" (its arrays of objects: {known}). Change source.records.',
            settings=["records"],
        )


@contextmanager
def _document(file: SourceFile, text: TextFile) -> Iterator[JsonDocument]:
    try:
        with text.stream() as stream:
            yield JsonDocument(stream)
    except JsonError as error:
        raise damaged(file.name, f"at line {error.line}", error) from None


def _named(value: Any, columns: list[str] | None) -> Row:
    """Give a row that is an array, or a bare value, the stated names."""
    if not columns:
        return BadRow("it is not a JSON object, so its values have no names")
    cells = value if type(value) is list and (len(columns) > 1 or len(value) == 1) else [value]
    if len(cells) != len(columns):
        return BadRow(f"it has {len(cells)} values, and source.columns names {len(columns)}")
    return dict(zip(columns, cells, strict=True))


def is_line_of_many(head: str) -> bool:
    first, _, rest = head.strip().partition("\n")
    return bool(rest) and first.rstrip().endswith("]") and rest.lstrip()[:1] in ("[", "{")
