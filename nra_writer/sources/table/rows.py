"""Turns a table's rows into samples: their keys, their labels and their media."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from nra_writer.formats import BY_EXTENSION, in_key, is_media_cell, media_extension, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import OWN_FILE_BYTES, Blob, Kind, Notice, Record, Reject, Rows, Sample, Skip


class BadRow(Struct):
    """A row that cannot be read."""

    reason: str


class SkippedRow(Struct):
    """A line that is no row. It takes no number, so that keys are those of the clean file."""

    rule: str


class RowWarning(Struct):
    """About the next row."""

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
    # A dataset's card says what its numbers mean, whatever each file says.
    from_card: bool = False


class SplitRows(Struct):
    """The rows of one split, in a table that has a column of splits."""

    column: str
    values: list[str]
    # A line that is no row has no split, and only one of a piece's shards counts it.
    is_first: bool

    def takes(self, row: Row) -> bool:
        return split_value(row.get(self.column)) in self.values if isinstance(row, dict) else self.is_first


def split_value(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


class RowConverter:
    """`follow` gives the file that a path in the table names, or raises ValueError."""

    def __init__(
        self,
        columns: Columns,
        converters: dict[str, Callable[[Any], Any]],
        settings: SourceSettings,
        follow: Callable[[str], bytes | Path],
    ) -> None:
        self._columns, self._converters, self._follow = columns, converters, follow
        self._key_column = settings.key
        # The columns that have had a value, and so have shown whether they are media.
        self._seen: set[str] = set()
        self._class_folders = [in_key(name) for name in columns.names.get(columns.label or "", ())]
        self._media: dict[str, Kind] = {
            name: "image" if kind == "image" else "audio"
            for name, kind in columns.types.items()
            if kind in ("image", "audio")
        }

    def samples(
        self, rows: Iterable[Row], split: str | None, number: int, row_number: int, only: SplitRows | None = None
    ) -> Iterator[Record]:
        rows = iter(rows)
        first = list(islice(rows, 8))
        self._find_media([row for row in first if type(row) is dict])
        folder, prefix = f"{split}/" if split else "", f"{_stem(number)}-"
        for row in chain(first, rows):
            name = f"{prefix}{row_number:06d}"
            if only and not only.takes(row):
                row_number += isinstance(row, dict | BadRow)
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
            else:
                yield Skip(folder + name, row.rule) if isinstance(row, SkippedRow) else Notice(folder + name, row.topic)
                continue
            row_number += 1

    def batches(
        self, batches: Iterable[RowBatch | list[Row]], split: str | None, number: int, row_number: int
    ) -> Iterator[Record | Rows]:
        """What `samples` gives for the same rows, where keys are made up."""
        for batch in batches:
            if isinstance(batch, RowBatch) and (columns := self._converted(batch)):
                label = self._columns.label if self._columns.label in columns else None
                yield Rows(split, _stem(number), row_number, columns, label, lambda one: self._class_folder(one) or "")
                row_number += len(batch)
                continue
            rows: list[Row] = [*batch.rows()] if isinstance(batch, RowBatch) else batch
            yield from self.samples(rows, split, number, row_number)
            row_number += sum(isinstance(row, dict | BadRow) for row in rows)

    def _converted(self, batch: RowBatch) -> dict[str, list[Any]] | None:
        """None if some row is bad, or needs more than its cells' conversion."""
        columns = dict(batch.columns)
        if self._media or self._columns.links or "__key__" in columns:
            return None
        if not set(map(type, columns.get(self._columns.label or "", ()))) <= {int, str, type(None)}:
            return None
        try:
            for name, convert in self._converters.items():
                if cells := columns.get(name):
                    columns[name] = _converted_cells(cells, convert, is_label=name == self._columns.label)
                    if not {bytes, dict}.isdisjoint(map(type, columns[name])):
                        return None
        except ValueError:
            return None
        return columns

    def _find_media(self, rows: list[dict[str, Any]]) -> None:
        """A column is media if most of it looks so. A value in it that does not is then a bad sample."""
        votes: dict[str, Counter[Kind]] = {}
        seen = set()
        for row in rows:
            for name, value in row.items():
                content = value.get("bytes") if is_media_cell(value) else value
                if name in self._seen or content is None or (type(content) is bytes and not content):
                    continue
                seen.add(name)
                if type(content) is bytes:
                    kind = BY_EXTENSION[media_extension(content) or "bin"][0]
                    votes.setdefault(name, Counter())[kind] += 1
        self._seen |= seen
        for name, counts in votes.items():
            kind, count = counts.most_common(1)[0]
            if kind != "binary" or count < counts.total() / 2 + 0.5:
                self._media.setdefault(name, "image" if counts["image"] >= counts["audio"] else "audio")

    def _sample(self, row: dict[str, Any], split: str | None, folder: str, name: str) -> Sample:
        key = None if self._key_column is None else _key_from(row.get(self._key_column), self._key_column)
        if type(number := row.get(self._columns.label or "")) is float and (number.is_integer() or number != number):
            # pandas turns whole numbers into floats as soon as they have a gap.
            row[self._columns.label or ""] = int(number) if number == number else None
        for column, convert in self._converters.items():
            if (value := row.get(column)) is not None:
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
        files = [item for item in row.items() if type(item[1]) in (bytes, dict) or item[0] in self._media]
        if files or self._columns.links:
            self._add_files(row, key, files)
        return Sample(key, split, row)

    def _class_folder(self, label: Any) -> str | None:
        if type(label) is int:
            if not self._class_folders:
                return str(label)
            # `datasets` gives -1 to the rows of a split whose labels are withheld.
            return self._class_folders[label] if label >= 0 else None
        return in_key(label) if type(label) is str else None

    def _add_files(self, row: dict[str, Any], key: str, candidates: list[tuple[str, Any]]) -> None:
        links = self._columns.links
        ids: set[str] = set()
        for column, value in (dict(candidates) | {column: row.get(column) for column in links}).items():
            kind, target = self._media.get(column), links.get(column, column)
            if is_media_cell(value):
                content, path = value.get("bytes"), value.get("path")
                row[column] = None
            elif type(value) is bytes and (kind or len(value) >= OWN_FILE_BYTES):
                content, path = value, None
            elif type(value) is str and (kind or column in links):
                content, path = None, value
                if target == column:
                    row[column] = None
                    row.setdefault(f"{column}_path", path)
            else:
                continue
            if content is None:
                if not path:
                    continue
                content = self._follow(path)
            named = split_extension(path or "")[1]
            extension = (isinstance(content, bytes) and media_extension(content)) or (
                named if named in BY_EXTENSION else "bin"
            )
            if kind is None:
                found = BY_EXTENSION[extension][0]
                kind = found if path and found in ("image", "audio") else "binary"
            id = f"{key}.{in_key(target)}.{extension}" if ids else f"{key}.{extension}"
            ids.add(id)
            row[target] = Blob(kind, id, content)


def _stem(number: int) -> str:
    return f"{number:05d}"


def _converted_cells(cells: list[Any], convert: Callable[[Any], Any], is_label: bool) -> list[Any]:
    if is_label:
        converted = {cell: None if cell is None else convert(cell) for cell in dict.fromkeys(cells)}
        return list(map(converted.__getitem__, cells))
    return [None if cell is None else convert(cell) for cell in cells]


def _key_from(value: Any, column: str) -> str:
    if type(value) not in (str, int) or value == "":
        raise ValueError(f'its key, in column "{column}", is not a word or a whole number')
    return str(value)
