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
from nra_writer.sources.files import SourceFile, damaged
from nra_writer.sources.table.json_rows import with_parents
from nra_writer.sources.table.rows import Row
from nra_writer.sources.text.lines import INVALID, MAX_LINE_BYTES, TextFile, head_of

_CHARACTERS_A_STEP = 1 << 16


def declared_encoding(file: SourceFile, path: Path | None) -> str | None:
    """Return the encoding that the file's first line names, if Python knows it."""
    declared = re.match(rb"<\?xml[^>]*encoding=[\"']([\w.-]+)", head_of(file, path))
    with suppress(LookupError, UnicodeError):
        if declared and b"<?xml".decode(name := declared[1].decode()) == "<?xml":
            return codecs.lookup(name).name
    return None


def repeated_elements(head: str) -> dict[str, int]:
    """Count the elements at each path below the root, as far as the start of a file goes."""
    counts: Counter[str] = Counter()
    path: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        path.append(tag)
        if 1 < len(path) <= 4:
            counts[".".join(path[1:])] += 1

    parser = _new_parser()
    parser.StartElementHandler, parser.EndElementHandler = start, lambda tag: path.pop()
    with suppress(expat.ExpatError, ValueError):
        parser.Parse(head)
    return dict(counts)


def xml_rows(file: SourceFile, text: TextFile, records: str | None) -> Iterator[Row]:
    """`records` is the path of the rows' elements below the root, such as `images.image`."""
    builder, parser = _RowBuilder(records or ""), _new_parser()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler = builder.text
    count = unfinished = 0
    with text.stream() as stream:
        piece = stream.read(_CHARACTERS_A_STEP).removeprefix("\ufeff")
        while True:
            try:
                if INVALID in piece:
                    raise ValueError(text.invalid)
                parser.Parse(piece, not piece)
                unfinished = 0 if builder.rows else unfinished + len(piece)
                if unfinished > MAX_LINE_BYTES:
                    raise ValueError(f"no row ends within the limit of {MAX_LINE_BYTES:,} characters")
            except (expat.ExpatError, ValueError) as error:
                raise damaged(file.name, f"at line {parser.CurrentLineNumber}", error) from None
            count += len(builder.rows)
            yield from builder.rows
            builder.rows.clear()
            if not piece:
                break
            piece = stream.read(_CHARACTERS_A_STEP)
    if not count:
        known = ", ".join(list(repeated_elements(text.head))[:10]) or "none"
        raise SourceError(
            f'{file.name} has no element at "{records or ""}" (it has: {known}). Set source.records to one of them.',
            settings=["records"],
        )


def _new_parser() -> expat.XMLParserType:
    def refuse_entity(*declaration: object) -> None:
        # An entity can expand without bound, or name a file of this machine.
        raise ValueError("it declares an entity, and entities are not expanded")

    parser = expat.ParserCreate()
    parser.EntityDeclHandler = refuse_entity
    parser.buffer_text = True
    return parser


class _Element:
    def __init__(self, tag: str, attributes: dict[str, str]) -> None:
        self.tag = tag
        self.values: dict[str, Any] = dict(attributes)
        self.texts: list[str] = []

    def add(self, child: "_Element") -> None:
        """A child that holds only text gives a string. Any other gives a list, so that one box is like several."""
        value = child.row() if child.values else "".join(child.texts).strip()
        if child.tag not in self.values:
            self.values[child.tag] = [value] if child.values else value
        elif isinstance(self.values[child.tag], list):
            self.values[child.tag].append(value)
        else:
            self.values[child.tag] = [self.values[child.tag], value]

    def row(self) -> dict[str, Any]:
        text = "".join(self.texts).strip()
        return self.values | {"text" if "text" not in self.values else self.tag: text} if text else self.values


class _RowBuilder:
    """Builds rows from the parser's events. Only the open elements are in memory."""

    def __init__(self, records: str) -> None:
        self.rows: list[dict[str, Any]] = []
        self._records = records
        self._open: list[_Element] = []
        # The number of elements above the row that is open, if one is.
        self._row_depth: int | None = None

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if len(self._open) >= MAX_NESTING // 3:
            raise ValueError(f"it nests over the limit of {MAX_NESTING // 3} elements")
        self._open.append(_Element(tag, attributes))
        if self._row_depth is None and self._records and self._path() == self._records:
            self._row_depth = len(self._open) - 1

    def text(self, text: str) -> None:
        if self._open[-1].texts or not text.isspace():
            self._open[-1].texts.append(text)

    def end(self, tag: str) -> None:
        element = self._open.pop()
        if len(self._open) == self._row_depth:
            parents = [(parent.tag, parent.values) for parent in self._open[1:]]
            self.rows.append(with_parents(element.row(), parents))
            self._row_depth = None
        elif self._row_depth is not None or (len(self._open) > 1 and not element.values and element.texts):
            self._open[-1].add(element)

    def _path(self) -> str:
        return ".".join(element.tag for element in self._open[1:])
