"""Opens a table in any of its formats."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import unquote

from nra_reader.errors import SourceError, UsageError
from nra_writer.formats import inner_extension
from nra_writer.manifest.source import WHITESPACE, SourceSettings
from nra_writer.sources.changes import note_reading
from nra_writer.sources.files import SourceFile
from nra_writer.sources.table import csv_rows, list_rows
from nra_writer.sources.table.json_rows import is_json_lines, json_rows
from nra_writer.sources.table.rows import Row, RowBatch
from nra_writer.sources.table.xml_rows import declared_encoding, xml_rows
from nra_writer.sources.text.lines import WHOLE, Span, TextFile

if TYPE_CHECKING:
    from nra_writer.sources.table.arrow_rows import ArrowTable

_ROWS_GATHERED = 256


def format_of(file: SourceFile, text: TextFile | None = None) -> str:
    """Return `parquet`, `arrow`, `xml`, `json` or `csv`, by a table's extension. An unknown one means `csv`.

    Given the file's `text`, JSON Lines is recognized under any such name.
    """
    extension = inner_extension(file.name)
    if extension in ("parquet", "pq"):
        return "parquet"
    if extension in ("arrow", "feather"):
        return "arrow"
    if extension == "xml":
        return "xml"
    if extension in ("jsonl", "ndjson", "json") or (text and is_json_lines(text.head)):
        return "json"
    return "csv"


def partitions_of(name: str) -> dict[str, str | None]:
    """Return the columns that a file's Hive partition folders, such as `lang=en`, give to all of its rows.

    Spark and pandas take such a column out of the files, and keep its values only in the folders' names.
    """
    partitions: dict[str, str | None] = {}
    for folder in name.split("/")[:-1]:
        column, equals_sign, value = folder.partition("=")
        if column and equals_sign:
            partitions[unquote(column)] = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
    return partitions


class TableReader:
    """The rows of one open table in any format, with the columns that its path gives added to each."""

    def __init__(
        self, file: SourceFile, source: "ArrowTable | TextFile", settings: SourceSettings, parts: dict[str, str]
    ) -> None:
        self._file = file
        self._source = source
        self._settings = settings
        # The columns' names, or None for JSON and XML, whose rows need not agree.
        self.columns: list[str] | None = None
        self.features: dict[str, Any] = {}
        self.declared: dict[str, dict[str, Any]] = {}
        if not isinstance(source, TextFile):
            self.columns = source.schema.names
            self.features = source.features
            self.declared = source.declared
            if len(set(source.schema.names)) < len(source.schema.names):
                raise SourceError(f"{file.name} has two columns of one name. Rename one of them.")
        elif format_of(file, source) == "csv" and settings.delimiter == WHITESPACE:
            self.columns = list_rows.columns_of(source, settings)
        elif format_of(file, source) == "csv":
            header = csv_rows.header_of(file, source, settings)
            if header:
                self.columns = [name or f"column_{number}" for number, name in enumerate(header.names, 1)]
        # The columns that are in the file itself, and not in its path.
        self._stored = self.columns or []
        clashes = [name for name in parts if name in self._stored]
        if clashes:
            raise UsageError(
                f'{file.name} has a column "{clashes[0]}", which is also a part of its pattern. Rename the part.',
                settings=["files"],
            )
        in_path = partitions_of(file.name) | parts
        self._partitions = {name: value for name, value in in_path.items() if name not in self._stored}
        if self.columns is not None:
            self.columns = [*self.columns, *self._partitions]

    @property
    def first_row(self) -> int:
        """The number in the file of the first row that `rows` gave.

        It is 0 for text, whose pieces each count afresh.
        """
        return 0 if isinstance(self._source, TextFile) else self._source.first_row

    @property
    def label_columns(self) -> list[str] | None:
        """The columns whose type could hold a class, or None if the format states no types."""
        return None if isinstance(self._source, TextFile) else [*self._source.label_columns, *self._partitions]

    def rows(self, span: Span = WHOLE, wanted: set[str] | None = None) -> Iterator[Row]:
        """Return the rows in a span of the file's bytes. Parquet and Arrow give only the `wanted` columns, if any."""
        rows = self._stored_rows(span, wanted)
        return map(self._with_partitions, rows) if self._partitions else rows

    def batches(self, span: Span, wanted: set[str] | None) -> Iterator[RowBatch | list[Row]]:
        """Return the same rows as `rows`, many at a time: as columns where they are plain and alike, else as a list."""
        if isinstance(self._source, TextFile):
            return _gathered(self.rows(span, wanted))
        return map(self._with_partition_columns, self._source.batches(span, self._stored_columns(wanted)))

    def _with_partition_columns(self, batch: RowBatch | list[Row]) -> RowBatch | list[Row]:
        if isinstance(batch, RowBatch):
            return RowBatch(batch.columns | {name: [value] * len(batch) for name, value in self._partitions.items()})
        return list(map(self._with_partitions, batch))

    def _stored_columns(self, wanted: set[str] | None) -> list[str] | None:
        """Return the wanted columns that are in the file itself, or None, which means to read them all."""
        return [name for name in self._stored if name in (wanted or ())] or None

    def _with_partitions(self, row: Row) -> Row:
        if isinstance(row, dict):
            for name, value in self._partitions.items():
                row.setdefault(name, value)
        return row

    def _stored_rows(self, span: Span, wanted: set[str] | None) -> Iterator[Row]:
        """Return the rows in a span as the reader of the file's format gives them, without the columns of its path."""
        if not isinstance(self._source, TextFile):
            return self._source.rows(span, self._stored_columns(wanted))
        if format_of(self._file, self._source) == "json":
            return json_rows(self._file, self._source, span, self._settings)
        if format_of(self._file) == "xml":
            return xml_rows(self._file, self._source, self._settings.records)
        if self._settings.delimiter == WHITESPACE:
            return list_rows.list_rows(self._source, span, self._settings)
        return csv_rows.csv_rows(self._file, self._source, span, self._settings)


def _gathered(rows: Iterator[Row]) -> Iterator[RowBatch | list[Row]]:
    """Yield the rows in batches: as columns where `_as_columns` can make them, and otherwise as a list."""
    while batch := list(islice(rows, _ROWS_GATHERED)):
        yield _as_columns(batch) or batch


def _as_columns(batch: list[Row]) -> RowBatch | None:
    """Return rows as columns, or None unless all are dicts with the same names in one order and no dict in a cell."""
    if set(map(type, batch)) != {dict}:
        return None
    rows = cast(list[dict[str, Any]], batch)
    if not rows[0] or len(set(map(tuple, rows))) != 1:
        return None
    columns = list(map(list, zip(*map(dict.values, rows), strict=True)))
    if any(dict in set(map(type, column)) for column in columns):
        return None
    return RowBatch(dict(zip(rows[0], columns, strict=True)))


@contextmanager
def open_table(
    file: SourceFile, path: Path | None, settings: SourceSettings, parts: dict[str, str] | None = None
) -> Iterator[TableReader]:
    """Open a table of any format. `path` is a local copy, and `parts` the fields that its path gives to every row."""
    if format_of(file) in ("json", "csv", "xml"):
        encoding = settings.encoding
        if not encoding and format_of(file) == "xml":
            encoding = declared_encoding(file, path)
        yield TableReader(file, TextFile(file, path, encoding), settings, parts or {})
        return
    from nra_writer.sources.table.arrow_rows import ArrowTable

    note_reading(file.listed)
    source = ArrowTable(file, path)
    try:
        yield TableReader(file, source, settings, parts or {})
    finally:
        source.close()
