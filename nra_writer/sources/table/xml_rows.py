"""Rows from one XML file: the elements at a path, with their attributes and what lies within them."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.parsers import expat

from nra_reader.errors import SourceError
from nra_reader.limits import MAX_NESTING
from nra_reader.text import INVALID
from nra_writer.sources.files import SourceFile, damaged
from nra_writer.sources.table.json_rows import with_parents
from nra_writer.sources.table.rows import Row
from nra_writer.sources.text.lines import MAX_LINE_BYTES, TextFile, head_of

_CHARACTERS_A_STEP = 1 << 16


def declared_encoding(file: SourceFile, path: Path | None) -> str | None:
    """Return the encoding that the file's XML declaration names, if Python knows it, and otherwise None."""
    declared = re.match(rb"<\?xml[^>]*encoding=[\"']([\w.-]+)", head_of(file, path))
    if not declared:
        return None
    name = declared[1].decode()
    with suppress(LookupError, UnicodeError):
        # The declaration was just read as ASCII, so it is wrong if it names an encoding such as UTF-16.
        if b"<?xml".decode(name) == "<?xml":
            return codecs.lookup(name).name
    return None


def repeated_elements(head: str) -> dict[str, int]:
    """Count the elements at each dotted path, up to three levels below the root, in the start of an XML file."""
    counts: Counter[str] = Counter()
    path: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        path.append(tag)
        if 1 < len(path) <= 4:
            counts[".".join(path[1:])] += 1

    parser = _new_parser()
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda tag: path.pop()
    with suppress(expat.ExpatError, ValueError):
        parser.Parse(head)
    return dict(counts)


def xml_rows(file: SourceFile, text: TextFile, records: str | None) -> Iterator[Row]:
    """Yield a row for each element at `records`, a dotted path below the root such as `images.image`.

    The file is parsed a piece at a time. Raise if it is malformed, or has no such element.
    """
    builder = _RowBuilder(records or "")
    parser = _new_parser()
    parser.StartElementHandler = builder.start
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.text
    row_count = characters_since_row = 0
    with text.stream() as stream:
        while True:
            piece = stream.read(_CHARACTERS_A_STEP)
            try:
                if INVALID in piece:
                    raise ValueError(text.invalid)
                is_last_piece = not piece
                parser.Parse(piece, is_last_piece)
                characters_since_row = 0 if builder.rows else characters_since_row + len(piece)
                if characters_since_row > MAX_LINE_BYTES:
                    raise ValueError(f"no row ends within the limit of {MAX_LINE_BYTES:,} characters")
            except (expat.ExpatError, ValueError) as error:
                raise damaged(file.name, f"at line {parser.CurrentLineNumber}", error) from None
            row_count += len(builder.rows)
            yield from builder.rows
            builder.rows.clear()
            if not piece:
                break
    if not row_count:
        known = ", ".join(list(repeated_elements(text.head))[:10]) or "none"
        raise SourceError(
            f'{file.name} has no element at "{records or ""}" (it has: {known}). Set source.records to one of them.',
            settings=["records"],
        )


def _new_parser() -> expat.XMLParserType:
    """Return an XML parser that refuses any declaration of an entity."""

    def refuse_entity(*declaration: object) -> None:
        # An entity can expand without bound, or name a file of this machine.
        raise ValueError("it declares an entity, and entities are not expanded")

    parser = expat.ParserCreate()
    parser.EntityDeclHandler = refuse_entity
    parser.buffer_text = True
    return parser


class _Element:
    """An XML element that is being parsed: its attributes and children so far, and the pieces of its text."""

    def __init__(self, tag: str, attributes: dict[str, str]) -> None:
        self.tag = tag
        self.values: dict[str, Any] = dict(attributes)
        self.texts: list[str] = []

    def add(self, child: "_Element") -> None:
        """Add a finished child to this element's values, under the child's tag. A repeated tag gives a list.

        A child that holds only text is a string. Any other child is always in a list, so that one box is like several.
        """
        value = child.row() if child.values else "".join(child.texts).strip()
        if child.tag not in self.values:
            self.values[child.tag] = [value] if child.values else value
        elif isinstance(self.values[child.tag], list):
            self.values[child.tag].append(value)
        else:
            self.values[child.tag] = [self.values[child.tag], value]

    def row(self) -> dict[str, Any]:
        """Return the element as a dict. Its own text goes under `text`, or under its tag if `text` is taken."""
        text = "".join(self.texts).strip()
        if not text:
            return self.values
        field = self.tag if "text" in self.values else "text"
        return self.values | {field: text}


class _RowBuilder:
    """Builds rows from the parser's events. Only the open elements are in memory."""

    def __init__(self, records: str) -> None:
        self.rows: list[dict[str, Any]] = []
        self._records = records
        self._open: list[_Element] = []
        # The number of elements above the row that is open, if one is.
        self._row_depth: int | None = None

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        """Open an element. It starts a row if its path is that of the records, and no row is open."""
        if len(self._open) >= MAX_NESTING // 3:
            raise ValueError(f"it nests over the limit of {MAX_NESTING // 3} elements")
        self._open.append(_Element(tag, attributes))
        if self._row_depth is None and self._records and self._path() == self._records:
            self._row_depth = len(self._open) - 1

    def text(self, text: str) -> None:
        """Add text to the open element. White space before any other text is only indentation, and is dropped."""
        if self._open[-1].texts or not text.isspace():
            self._open[-1].texts.append(text)

    def end(self, tag: str) -> None:
        """Close an element: finish a row with its parents' fields, or add the element to its parent.

        Outside a row, only an element of nothing but text is kept, as a field for the rows that follow within its
        parent.
        """
        element = self._open.pop()
        if len(self._open) == self._row_depth:
            parents = [(parent.tag, parent.values) for parent in self._open[1:]]
            self.rows.append(with_parents(element.row(), parents))
            self._row_depth = None
        elif self._row_depth is not None or (len(self._open) > 1 and not element.values and element.texts):
            self._open[-1].add(element)

    def _path(self) -> str:
        return ".".join(element.tag for element in self._open[1:])
