"""Rows from lines that are cut at white space. The last column takes the rest of its line."""

from collections.abc import Iterator

from nra_reader.errors import UsageError
from nra_reader.limits import MAX_FIELDS
from nra_reader.text import INVALID
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.table.rows import BLANK, BadRow, Row, SkippedRow
from nra_writer.sources.text.lines import Span, TextFile


def columns_of(text: TextFile, settings: SourceSettings) -> list[str]:
    """Return the stated columns, or else the words of the header's line."""
    if settings.columns:
        return settings.columns
    lines = text.head.splitlines()
    line = settings.header_line or 1
    names = lines[line - 1].lower().split() if line <= len(lines) else []
    if not names or len(set(names)) < len(names) or len(names) > MAX_FIELDS:
        raise UsageError(
            f"Line {line} of {text.name} does not give each of up to {MAX_FIELDS:,} columns its own name. "
            "Name them in source.columns.",
            settings=["columns"],
        )
    return names


def list_rows(text: TextFile, span: Span, settings: SourceSettings) -> Iterator[Row]:
    """Yield a row for each line in the span, cut at white space. A short line gives only its first columns."""
    columns = columns_of(text, settings)
    default_header_line = 0 if settings.columns else 1
    header_line = settings.header_line or default_header_line
    is_first_piece = not span[0]
    with text.lines(span) as lines:
        for number, line in enumerate(lines, 1):
            if is_first_piece and number <= header_line:
                if number < header_line:
                    yield SkippedRow("a line above the header")
            elif INVALID in line:
                yield BadRow(text.invalid)
            else:
                cells = line.strip().split(None, len(columns) - 1)
                yield dict(zip(columns, cells, strict=False)) or BLANK
