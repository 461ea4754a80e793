"""Rows from JSON: lines, one array, or the arrays at a path, whose rows get their parents' fields."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec import Struct, field

from nra_reader.errors import SourceError
from nra_reader.format.values import decode_json
from nra_reader.limits import MAX_FIELDS, MAX_NESTING
from nra_reader.text import BYTE_ORDER_MARK, INVALID
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.files import SourceFile, damaged
from nra_writer.sources.table.json_document import JsonDocument, JsonError
from nra_writer.sources.table.rows import BLANK, BadRow, Row, SkippedRow
from nra_writer.sources.text.lines import Span, TextFile

_DEEPEST_RECORDS = 3
# As a step of `records`, this takes each value of an object for a row.
EACH_VALUE = "*"


class JsonOutline(Struct):
    """What a file of JSON holds."""

    # Whether the file's lines, or the items of its one array, are objects.
    is_rows: bool = False
    # The number of objects in each array of them that lies under a key.
    records: dict[str, int] = field(default_factory=dict)
    # Whether the file holds many values of one kind, and no objects in a list: columns, rows by their ids, or bare
    # values.
    is_other_table: bool = False
    # The width of the rows in each array of arrays that lies under a key.
    widths: dict[str, int] = field(default_factory=dict)
    # The names under the key `columns`, where pandas puts them.
    columns: list[str] = field(default_factory=list)


def json_rows(file: SourceFile, text: TextFile, span: Span, settings: SourceSettings) -> Iterator[Row]:
    """Yield the rows in one span of a file of JSON Lines, or of one JSON document.

    `source.records` is the dotted path to the rows within the document or within each line. A document cannot be cut,
    so the span at its start gives all of its rows, and other spans give none.
    """
    records = settings.records or ""
    # Lines may be arrays too, but then the first is a whole one, and more follow it.
    is_array = text.head.lstrip().startswith("[") and not is_line_of_many(text.head)
    if is_array or (records and not is_json_lines(text.head)):
        values: Iterable[Any] = () if span[0] else _values_in_document(file, text, records)
    else:
        values = _values_in_lines(text, span, records)
    innermost = records.rpartition(".")[2]
    for value in values:
        # A row that is an array lies among its parents' fields, under the name of its own array.
        if settings.columns and "." in records and isinstance(value, dict) and type(value.get(innermost)) is list:
            row = _with_column_names(value.pop(innermost), settings.columns)
            value = with_parents(row, [("", value)]) if isinstance(row, dict) else row
        if isinstance(value, dict | BadRow | SkippedRow):
            yield value
        else:
            yield _with_column_names(value, settings.columns)


def with_parents(row: dict[str, Any], parents: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    """Return a row with the fields of the objects above it added. `parents` has each one's name and fields.

    The nearest parent is last, and is added first. A field whose name is taken gets its parent's name in front.
    """
    merged = dict(row)
    for parent, fields in reversed(parents):
        for name, value in fields.items():
            while name in merged:
                name = f"{parent or 'parent'}_{name}"
            merged[name] = value
    return merged


def _values_in_lines(text: TextFile, span: Span, records: str) -> Iterator[Any]:
    """Yield the JSON value of each line in a span, or the rows at `records` within it. A bad line gives a BadRow."""
    with text.lines(span) as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace() or not line:
                yield BLANK
                continue
            try:
                # Files that were joined with `cat` keep their byte order marks.
                value = BadRow(text.invalid) if INVALID in line else decode_json(line.removeprefix(BYTE_ORDER_MARK))
            except ValueError as error:
                value = BadRow(f"line {text.line_in_file(number)} is not JSON: {getattr(error, 'msg', error)}")
            except RecursionError:
                value = BadRow(f"line {text.line_in_file(number)} is nested more than {MAX_NESTING} deep")
            if records:
                yield from _rows_within(value, records, "", [])
            else:
                yield value


def _rows_within(value: Any, path: str, name: str, parents: list[tuple[str, dict[str, Any]]]) -> Iterator[Any]:
    """Yield the rows at the dotted `path` within `value`, each with the fields of the objects above it.

    `value` is an item of the array called `name`, and `parents` are the objects above it. Each step of the path may
    lead to a list or to a single value.
    """
    if isinstance(value, BadRow):
        yield value
    elif not path:
        yield with_parents(value, parents) if isinstance(value, dict) else value
    else:
        key = _first_step(value, path) if isinstance(value, dict) else None
        if key is None:
            yield BadRow(f'it has no "{path}"')
            return
        inner = value[key]
        rest = path[len(key) + 1 :]
        above = [*parents, (name, {field: cell for field, cell in value.items() if field != key})]
        if inner == []:
            yield SkippedRow(f'an object with nothing in "{key}"')
        items = inner if isinstance(inner, list) else [inner]
        for item in items:
            # A bare value at the path's end becomes a row of one field.
            if not rest and not isinstance(item, dict):
                item = {key: item}
            yield from _rows_within(item, rest, key, above)


def _first_step(value: dict[str, Any], path: str) -> str | None:
    """Return the object's key that a dotted path starts with, or None. A key may have dots of its own."""
    return next((key for key in value if key == path or path.startswith(f"{key}.")), None)


def is_json_lines(head: str) -> bool:
    """Tell whether a file's start is JSON Lines: an object on a line of its own, and another after that."""
    lines = [line.strip() for line in head.lstrip().split("\n", 8) if line.strip()]
    if len(lines) < 2 or not lines[1].removeprefix(BYTE_ORDER_MARK).startswith("{"):
        return False
    with suppress(ValueError, RecursionError):
        return type(decode_json(lines[0])) is dict
    # The first line may be malformed or a comment. It is JSON Lines all the same if the next look like whole objects.
    is_comment = lines[0].startswith(("#", "//")) and len(lines) > 2
    return (is_comment or lines[0].startswith('{"')) and all(line[0] + line[-1] == "{}" for line in lines[1:7])


def outline(file: SourceFile, text: TextFile) -> JsonOutline:
    """Return what a file of JSON holds, so that detection can find its rows. Raise if the file is malformed."""
    if is_json_lines(text.head) or re.match(r"\s*\[\s*\{", text.head):
        return JsonOutline(is_rows=True)
    first_character = text.head.lstrip()[:1]
    if first_character in ("", "["):
        return JsonOutline(is_other_table=bool(first_character))
    with _document(file, text) as document:
        file_outline = JsonOutline()
        if first_character != "{":
            # One plain value, or no JSON at all, such as rows under a comment.
            document.skip()
            document.require_end()
            return file_outline
        value_starts = _look_into(document, "", file_outline)
        # A second object shows that this is JSON Lines, with a first line longer than the head.
        if document.peek() == "{":
            return JsonOutline(is_rows=True)
        document.require_end()
    file_outline.is_other_table = len(value_starts) > 1 and set(value_starts) in ({"["}, {"{"})
    return file_outline


def _look_into(document: JsonDocument, prefix: str, file_outline: JsonOutline) -> list[str]:
    """Record the arrays of the next object, and of objects nested in it, in the outline under `prefix`.

    Return the first character of each of the object's values, which tells its type.
    """
    starts = []
    for key in document.keys():  # noqa: SIM118
        starts.append(document.peek())
        if starts[-1] == "[":
            _note_array(prefix + key, document.items(), file_outline)
        elif starts[-1] == "{" and prefix.count(".") < _DEEPEST_RECORDS - 1 and len(starts) <= 100:
            _look_into(document, f"{prefix}{key}.", file_outline)
        else:
            document.skip()
    return starts


def _note_array(key: str, items: Iterator[Any], file_outline: JsonOutline) -> None:
    """Record one array in the outline: its number of objects, the width of its rows, or pandas' column names."""
    for item in items:
        if type(item) is dict:
            file_outline.records[key] = file_outline.records.get(key, 0) + 1
        elif type(item) is list:
            file_outline.widths.setdefault(key, len(item))
        elif key == "columns" and len(file_outline.columns) <= MAX_FIELDS:
            # One name past the limit is kept, so that a later check can tell that there are too many.
            file_outline.columns.append(str(item))


def _values_in_document(file: SourceFile, text: TextFile, records: str) -> Iterator[Any]:
    """Yield the rows at the dotted path `records` in one JSON document, streaming it. Raise if the path is absent."""
    has_path = False

    def rows_under(path: str, name: str) -> Iterator[Any]:
        """Yield the rows at `path` within the document's next value, whose key is `name`."""
        nonlocal has_path
        if document.peek() == "[":
            has_path = True
            for item in document.items():
                yield from _rows_within(item, path, name, [])
        elif document.peek() == "{" and path.partition(".")[0] == EACH_VALUE:
            has_path = True
            for key in document.keys():  # noqa: SIM118
                value = document.value()
                row = with_parents(value, [("", {"key": key})]) if type(value) is dict else {"key": key, "value": value}
                yield from _rows_within(row, path.partition(".")[2], name, [])
        elif path and document.peek() == "{":
            for key in document.keys():  # noqa: SIM118
                if key == path or path.startswith(f"{key}."):
                    yield from rows_under(path[len(key) + 1 :], key)
                else:
                    document.skip()
        else:
            document.skip()

    with _document(file, text) as document:
        yield from rows_under(records, "")
        document.require_end()
    if not has_path:
        known = ", ".join(list(outline(file, text).records)[:10]) or "none"
        raise SourceError(
            f'{file.name} has no array under "{records}" (its arrays of objects: {known}). Change source.records.',
            settings=["records"],
        )


@contextmanager
def _document(file: SourceFile, text: TextFile) -> Iterator[JsonDocument]:
    """Open a file as a JsonDocument, and report malformed JSON as damage at its line."""
    try:
        with text.stream() as stream:
            yield JsonDocument(stream)
    except JsonError as error:
        raise damaged(file.name, f"at line {error.line}", error) from None


def _with_column_names(value: Any, columns: list[str] | None) -> Row:
    """Return a JSON array, or a bare value, as a row with the names in `columns`, or a BadRow if they do not fit."""
    if not columns:
        return BadRow("it is not a JSON object, so its values have no names")
    # With one column, a longer array is that column's value.
    cells = value if type(value) is list and (len(columns) > 1 or len(value) == 1) else [value]
    if len(cells) != len(columns):
        return BadRow(f"it has {len(cells)} values, and source.columns names {len(columns)}")
    return dict(zip(columns, cells, strict=True))


def is_line_of_many(head: str) -> bool:
    """Tell whether the array that starts a file is the first of many lines of JSON, and not one whole document."""
    first, _, rest = head.strip().partition("\n")
    return bool(rest) and first.rstrip().endswith("]") and rest.lstrip()[:1] in ("[", "{")
