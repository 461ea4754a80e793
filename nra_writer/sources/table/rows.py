"""Turns a table's rows into samples: their keys, their labels and their media."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from nra_writer.formats import BY_EXTENSION, in_key, is_media_cell, media_extension, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import MEDIA_KINDS, OWN_FILE_BYTES, Blob, Kind, Notice, Record, Reject, Rows, Sample, Skip


class BadRow(Struct):
    """A row that cannot be read."""

    reason: str


class SkippedRow(Struct):
    """A line that is no row. It takes no number, so that keys are those of the clean file."""

    rule: str


class RowWarning(Struct):
    """A warning about the row that comes next. It takes no row number."""

    topic: str


Row = dict[str, Any] | BadRow | SkippedRow | RowWarning
BLANK = SkippedRow("a blank row")


class RowBatch(Struct):
    """Rows as columns, of which there is at least one. No cell holds bytes or a mapping, so none is a file."""

    columns: dict[str, list[Any]]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def rows(self) -> Iterator[dict[str, Any]]:
        return (dict(zip(self.columns, cells, strict=True)) for cells in zip(*self.columns.values(), strict=True))


class Columns(Struct):
    """What a listing settles for all the files of a table."""

    label: str | None = None
    # The classes of each column that has them.
    names: dict[str, list[str]] = field(default_factory=dict)
    types: dict[str, str] = field(default_factory=dict)
    # Columns of paths, and the field that each one's file goes in.
    links: dict[str, str] = field(default_factory=dict)
    # Whether the class names come from a dataset's card. They then say what the numbers mean, whatever each file says.
    from_card: bool = False


class SplitRows(Struct):
    """The rows of one split, in a table that has a column of splits."""

    column: str
    values: list[str]
    # Whether this is the first of a piece's shards. Only that one counts the lines that are no rows, which have no
    # split.
    is_first: bool

    def takes(self, row: Row) -> bool:
        """Tell whether a row, or a line that is no row, belongs to this split's shard."""
        return split_value(row.get(self.column)) in self.values if isinstance(row, dict) else self.is_first


def split_value(cell: Any) -> str:
    """Return a cell as text for comparison: stripped, and "" for a missing value."""
    return "" if cell is None else str(cell).strip()


class RowConverter:
    """Turns a table's rows into samples. `follow` loads the file that a cell's path names, or raises ValueError."""

    def __init__(
        self,
        columns: Columns,
        converters: dict[str, Callable[[Any], Any]],
        settings: SourceSettings,
        follow: Callable[[str], bytes | Path],
    ) -> None:
        self._columns = columns
        self._converters = converters
        self._follow = follow
        self._key_column = settings.key
        # The columns that have had a value, and so have shown whether they are media.
        self._seen: set[str] = set()
        self._class_folders = [in_key(name) for name in columns.names.get(columns.label or "", ())]
        self._media: dict[str, Kind] = {}
        for name, kind in columns.types.items():
            if kind in MEDIA_KINDS:
                self._media[name] = kind

    def samples(
        self, rows: Iterable[Row], split: str | None, number: int, row_number: int, only: SplitRows | None = None
    ) -> Iterator[Record]:
        """Yield a sample for each good row, and a remark for anything else.

        A key is made from the piece's `number` and the row's, counted from `row_number`. With `only`, rows of other
        splits are passed over, but keep their numbers.
        """
        rows = iter(rows)
        first_rows = list(islice(rows, 8))
        self._find_media([row for row in first_rows if type(row) is dict])
        folder = f"{split}/" if split else ""
        prefix = f"{_stem(number)}-"
        for row in chain(first_rows, rows):
            name = f"{prefix}{row_number:06d}"
            if only and not only.takes(row):
                if isinstance(row, dict | BadRow):
                    row_number += 1
                continue
            if isinstance(row, dict):
                if not self._seen.issuperset(row):
                    self._find_media([row])
                try:
                    yield self._sample(row, split, folder, name)
                except ValueError as error:
                    yield Reject(folder + name, str(error))
            elif isinstance(row, BadRow):
                yield Reject(folder + name, row.reason)
            elif isinstance(row, SkippedRow):
                yield Skip(folder + name, row.rule)
                continue
            else:
                yield Notice(folder + name, row.topic)
                continue
            row_number += 1

    def batches(
        self, batches: Iterable[RowBatch | list[Row]], split: str | None, number: int, row_number: int
    ) -> Iterator[Record | Rows]:
        """Yield what `samples` would for these rows, but a plain batch as one `Rows`. Keys must be made-up ones."""
        for batch in batches:
            columns = self._converted(batch) if isinstance(batch, RowBatch) else None
            if columns:
                label = self._columns.label if self._columns.label in columns else None
                yield Rows(
                    split, _stem(number), row_number, columns, label, lambda value: self._class_folder(value) or ""
                )
                row_number += len(batch)
                continue
            rows: list[Row] = [*batch.rows()] if isinstance(batch, RowBatch) else batch
            yield from self.samples(rows, split, number, row_number)
            row_number += sum(isinstance(row, dict | BadRow) for row in rows)

    def _converted(self, batch: RowBatch) -> dict[str, list[Any]] | None:
        """Return a batch's columns with their cells converted, or None if its rows must be handled one by one.

        They must if a row is bad, may hold media, has a `__key__`, or has a label that is no integer or string.
        """
        columns = dict(batch.columns)
        if self._media or self._columns.links or "__key__" in columns:
            return None
        if not set(map(type, columns.get(self._columns.label or "", ()))) <= {int, str, type(None)}:
            return None
        try:
            for name, convert in self._converters.items():
                cells = columns.get(name)
                if cells:
                    columns[name] = _converted_cells(cells, convert, is_label=name == self._columns.label)
                    if not {bytes, dict}.isdisjoint(map(type, columns[name])):
                        return None
        except ValueError:
            return None
        return columns

    def _find_media(self, rows: list[dict[str, Any]]) -> None:
        """Decide from these rows which new columns hold images, audio or videos, by the first bytes of their cells.

        A column is media if most of its cells look so. A cell in it that does not is then a bad sample.
        """
        votes: dict[str, Counter[Kind]] = {}
        new_columns = set()
        for row in rows:
            for name, value in row.items():
                content = value.get("bytes") if is_media_cell(value) else value
                if name in self._seen or content is None or (type(content) is bytes and not content):
                    continue
                new_columns.add(name)
                if type(content) is bytes:
                    kind = BY_EXTENSION[media_extension(content) or "bin"][0]
                    votes.setdefault(name, Counter())[kind] += 1
        self._seen |= new_columns
        for name, counts in votes.items():
            kind, count = counts.most_common(1)[0]
            if kind != "binary" or count < counts.total() / 2 + 0.5:
                self._media.setdefault(name, max(MEDIA_KINDS, key=counts.__getitem__))

    def _sample(self, row: dict[str, Any], split: str | None, folder: str, name: str) -> Sample:
        """Turn a row, in place, into a sample. Raise ValueError if its key, a cell or its media is bad.

        Without a key column, the key is the split's `folder`, the class's folder and `name`.
        """
        key = None if self._key_column is None else _key_from(row.get(self._key_column), self._key_column)
        label_column = self._columns.label or ""
        number = row.get(label_column)
        # pandas turns whole numbers into floats, and their gaps into NaN, as soon as a column has a gap.
        if type(number) is float:
            if number.is_integer():
                row[label_column] = int(number)
            elif math.isnan(number):
                row[label_column] = None
        for column, convert in self._converters.items():
            value = row.get(column)
            if value is not None:
                try:
                    row[column] = convert(value)
                except ValueError as error:
                    raise ValueError(f'column "{column}": {error}') from None
        if key is None:
            label = None if self._columns.label is None else self._class_folder(row.get(self._columns.label))
            key = f"{folder}{label}/{name}" if label else folder + name
        if self._key_column == "__key__":
            del row["__key__"]
        elif "__key__" in row:
            row["source_key"] = row.pop("__key__")
        files = [
            (column, value) for column, value in row.items() if type(value) in (bytes, dict) or column in self._media
        ]
        if files or self._columns.links:
            self._add_files(row, key, files)
        return Sample(key, split, row)

    def _class_folder(self, label: Any) -> str | None:
        """Return the folder that a label gives to its sample's key, or None if the sample has no class."""
        if type(label) is int:
            if not self._class_folders:
                return str(label)
            # `datasets` gives -1 to the rows of a split whose labels are withheld.
            return self._class_folders[label] if label >= 0 else None
        return in_key(label) if type(label) is str else None

    def _add_files(self, row: dict[str, Any], key: str, candidates: list[tuple[str, Any]]) -> None:
        """Replace the cells that hold or name files with Blobs, in place. `candidates` are (column, cell) pairs.

        A cell is a file if it is a media cell of `datasets`, bytes that are media or long, or a path in a media column.
        The sample's first file has the id `KEY.EXTENSION`, and later ones `KEY.FIELD.EXTENSION`.
        """
        links = self._columns.links
        is_first_file = True
        for column, value in (dict(candidates) | {column: row.get(column) for column in links}).items():
            kind = self._media.get(column)
            field = links.get(column, column)
            if is_media_cell(value):
                content = value.get("bytes")
                path = value.get("path")
                row[column] = None
            elif type(value) is bytes and (kind or len(value) >= OWN_FILE_BYTES):
                content = value
                path = None
            elif type(value) is str and (kind or column in links):
                content = None
                path = value
                if field == column:
                    row[column] = None
                    row.setdefault(f"{column}_path", path)
            else:
                continue
            if content is None:
                if not path:
                    continue
                content = self._follow(path)
            extension = media_extension(content) if isinstance(content, bytes) else None
            if not extension:
                path_extension = split_extension(path or "")[1]
                extension = path_extension if path_extension in BY_EXTENSION else "bin"
            if kind is None:
                usual_kind = BY_EXTENSION[extension][0]
                kind = usual_kind if path and usual_kind in MEDIA_KINDS else "binary"
            if kind == "audio" and extension == "mp4":
                extension = "m4a"
            file_id = f"{key}.{extension}" if is_first_file else f"{key}.{in_key(field)}.{extension}"
            is_first_file = False
            row[field] = Blob(kind, file_id, content)


def _stem(number: int) -> str:
    """Return a piece's number as it stands at the start of its rows' keys."""
    return f"{number:05d}"


def _converted_cells(cells: list[Any], convert: Callable[[Any], Any], is_label: bool) -> list[Any]:
    """Convert a column's cells, leaving None as it is. A label column has few values, so each is converted once."""
    if is_label:
        converted = {cell: None if cell is None else convert(cell) for cell in dict.fromkeys(cells)}
        return list(map(converted.__getitem__, cells))
    return [None if cell is None else convert(cell) for cell in cells]


def _key_from(value: Any, column: str) -> str:
    """Return the sample key in a cell of the key column. Raise ValueError unless it is a string or an integer."""
    if type(value) not in (str, int) or value == "":
        raise ValueError(f'its key, in column "{column}", is not a word or a whole number')
    return str(value)
