"""What an edit asks for, read and made ready: the keys to drop, the values to set, and the code of the columns."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from blake3 import blake3
from msgspec import Struct, field
from msgspec.structs import asdict

from nra_reader.errors import NraError, SourceError, UsageError
from nra_reader.format.records import KEY_FIELD
from nra_reader.reading.columns import listed
from nra_reader.text import decode_text
from nra_writer.formats import inner_extension
from nra_writer.manifest import Manifest
from nra_writer.manifest.source import JoinSettings, SourceSettings
from nra_writer.pipeline.dependencies import Dependencies, read_dependencies
from nra_writer.pipeline.signatures import signature_of
from nra_writer.sources.files import SourceFile
from nra_writer.usercode.code import UserCode, prepare
from nra_writer.usercode.snapshots import snapshot
from nra_writer.usercode.values import fields_of, key_of

DEFAULT_BATCH_SIZE = 32
_SETTINGS = ("fields", "batch_size", "workers", "gpus", "decode")
_TABLE_EXTENSIONS = ("csv", "tsv", "json", "jsonl", "ndjson", "parquet", "pq", "arrow", "feather")


class Column(Struct, frozen=True):
    """A column's function or class, with its settings. The code may also state them, as attributes of these names.

    `function` takes a list of samples, and gives a value for each. A class is made once in each worker, with `device`
    if it takes that, and is then called likewise. `fields` are the only ones that it gets, and `decode` decodes them.
    With `gpus`, the workers share out that many GPUs.
    """

    function: Any
    fields: str | Sequence[str] | None = None
    batch_size: int | None = None
    workers: int | None = None
    gpus: int | None = None
    decode: bool | None = None


class ColumnCode(Struct, frozen=True):
    """A column that is ready to be computed."""

    code: UserCode
    # A hash of all that a value depends on, besides its sample.
    version: str
    # None if the user has named no fields.
    fields: list[str] | None
    batch_size: int
    workers: int | None
    gpus: int
    decode: bool


class Updates(Struct):
    """New values, by sample key and then by field."""

    # Where they come from, for messages.
    origin: str
    values: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Whether the values are a table's cells, so that text may stand for a number or a list.
    are_cells: bool = False
    # Whether they may add a field to the archive.
    may_add_fields: bool = False


class Changes(Struct):
    """The changes to an archive's own samples."""

    updates: list[Updates] = field(default_factory=list)
    drop: list[str] = field(default_factory=list)
    columns: dict[str, ColumnCode] = field(default_factory=dict)
    # The files that the columns' code reads.
    dependencies: Dependencies | None = None

    @property
    def signature(self) -> str:
        """A hash of the changes."""
        hasher = blake3()
        for updates in self.updates:
            for key, values in updates.values.items():
                hasher.update(snapshot({KEY_FIELD: key} | values, key, as_stored=False)[0])
        versions = {name: column.version for name, column in self.columns.items()}
        return signature_of(hasher.hexdigest(16), self.drop, versions)


def changes_of(manifest: Manifest, dependencies: Dependencies | None) -> Changes | None:
    """Return the changes that a manifest asks for, or None if it asks for none."""
    if not manifest.edits:
        return None
    changes = Changes(dependencies=dependencies)
    if isinstance(manifest.update, str):
        changes.updates.append(read_updates(manifest.update))
    elif manifest.update:
        changes.updates.append(Updates("update", manifest.update, are_cells=True))
    changes.drop = keys_to_drop(Path(manifest.drop) if isinstance(manifest.drop, str) else manifest.drop or ())
    for name, settings in (manifest.columns or {}).items():
        column = Column(settings) if isinstance(settings, str) else Column(**asdict(settings))
        changes.columns[name] = prepare_column(name, column, dependencies, manifest.python_path or ())
    return changes


def changes_given(
    columns: Mapping[str, Any],
    update: Any,
    drop: "str | os.PathLike[str] | Iterable[Any] | None",
    depends_on: Sequence[str] | None,
    own_paths: Sequence[Path | str],
    defaults: Mapping[str, Any],
) -> Changes:
    """Return the changes that the arguments of `edit` ask for. `defaults` are settings for all of the columns."""
    dependencies = None if depends_on is None else read_dependencies(depends_on, own_paths)
    changes = Changes(drop=[] if drop is None else keys_to_drop(drop), dependencies=dependencies)
    if update is not None:
        changes.updates.append(read_updates(update))
    for name, column in columns.items():
        if isinstance(column, Mapping):
            rows = {_as_key(key): {name: value} for key, value in column.items()}
            changes.updates.append(Updates(f"the column {name!r}", rows, may_add_fields=True))
        else:
            stated = column if isinstance(column, Column) else Column(column)
            changes.columns[name] = prepare_column(name, stated, dependencies, defaults=defaults)
    return changes


def prepare_column(
    name: str,
    column: Column,
    dependencies: Dependencies | None,
    python_path: Sequence[str] = (),
    defaults: Mapping[str, Any] | None = None,
) -> ColumnCode:
    """Return a column's code with its settings: those of `column`, else the code's attributes, else `defaults`."""
    what = f"The column {name!r}"
    code = prepare(column.function, what, python_path, os.urandom(16).hex(), attributes=_SETTINGS)
    if not code.is_callable:
        raise UsageError(f"{what} is no function, class or dict. Give a function that takes a list of samples.")
    settings: dict[str, Any] = {}
    for source in (defaults or {}, code.attributes, asdict(column)):
        settings |= {setting: value for setting, value in source.items() if value is not None}
    for setting, least in (("batch_size", 1), ("workers", 1), ("gpus", 0)):
        value = settings.get(setting, least)
        if type(value) is not int or value < least:
            raise UsageError(f"{what} has {value!r:.40} as its {setting}. Give a whole number, {least} or more.")
    fields = None if "fields" not in settings else sorted(set(listed(settings["fields"])))
    gpus = settings.get("gpus", 0)
    decode = bool(settings.get("decode"))
    return ColumnCode(
        code=code,
        version=signature_of(code.version, fields, decode, dependencies.version if dependencies else []),
        fields=fields,
        batch_size=settings.get("batch_size", DEFAULT_BATCH_SIZE),
        # A model takes much memory and has threads of its own, so a class gets one worker unless the user says more.
        workers=settings.get("workers") or gpus or (1 if code.is_class else None),
        gpus=gpus,
        decode=decode,
    )


def read_updates(update: Any) -> Updates:
    """Return the values in a dict by key, or in a table with a `__key__` column: a file, a DataFrame or some rows.

    A table's empty cell changes nothing.
    """
    if isinstance(update, Mapping):
        values = {_as_key(key): fields_of(fields, str(key)) for key, fields in update.items()}
        return Updates("update", values)
    if isinstance(update, str | os.PathLike):
        updates = Updates(os.fspath(update), are_cells=True)
        rows: Iterable[Any] = _rows_in(_file_at(updates.origin))
    else:
        from nra_writer.sources.python import as_rows

        updates = Updates("update", are_cells=True)
        rows = as_rows(update)
    for number, row in enumerate(rows, 1):
        cells = fields_of(row, f"row {number}")
        key = _key_of_row(cells, number, updates.origin)
        values = updates.values.setdefault(key, {})
        for name, cell in cells.items():
            if name == KEY_FIELD or cell is None or (isinstance(cell, str) and not cell):
                continue
            if name in values and repr(values[name]) != repr(cell):
                raise UsageError(f"{updates.origin} gives {key!r} two values of {name!r}. Keep one.")
            values[name] = cell
    return updates


def keys_to_drop(drop: "str | os.PathLike[str] | Iterable[Any]") -> list[str]:
    """Return each key once: from one key, several, or the path of a file that has a key a line or is a table."""
    if isinstance(drop, os.PathLike):
        drop = _keys_in(os.fspath(drop))
    keys = [drop] if isinstance(drop, str) else drop
    return list(dict.fromkeys(map(_as_key, keys)))


def _as_key(key: Any) -> str:
    return key_of({KEY_FIELD: key}, str(key))


def _key_of_row(cells: Mapping[str, Any], number: int, origin: str) -> str:
    """Return the key in a table's row. Raise if the row has none."""
    if cells.get(KEY_FIELD) in (None, ""):
        raise UsageError(
            f"{origin}: row {number:,} has no {KEY_FIELD} (it has: {', '.join(map(str, cells))}). "
            f"Give each row its sample's key, in a column named {KEY_FIELD}."
        )
    return _as_key(cells[KEY_FIELD])


def _keys_in(path: str) -> list[str]:
    """Return the keys that a file lists: in its `__key__` column if it is a table, and otherwise one a line."""
    file = _file_at(path)
    if inner_extension(file.name) in _TABLE_EXTENSIONS:
        return [_key_of_row(row, number, path) for number, row in enumerate(_rows_in(file), 1)]
    try:
        with file.open() as stream:
            lines = re.split(r"\r\n?|\n", decode_text(stream.read()))
    except UnicodeDecodeError as error:
        raise SourceError(f"{path}: byte {error.start} is not valid {error.encoding}. Save it as UTF-8.") from None
    return [line for line in lines if line.strip()]


def _file_at(path: str) -> SourceFile:
    """Return the one file at a path or an address."""
    from nra_writer.sources.discovery.locate import locate

    files = locate(SourceSettings(path), None, ()).files
    if len(files) != 1:
        raise UsageError(f"{path} is not one file. Name the table, or the list of keys, itself.")
    return files[0]


def _rows_in(table: SourceFile) -> Iterator[dict[str, Any]]:
    """Yield a table's rows. Raise for one that cannot be read, since an edit is made whole or not at all."""
    from nra_writer.sources.table.joined_tables import rows_of
    from nra_writer.sources.table.rows import BadRow

    if not table.size and not table.remote:
        raise SourceError(f"{table.name} is empty, as a failed export leaves a file. A table of no rows has a header.")
    try:
        for row in rows_of(table, JoinSettings(table.name), SourceSettings()):
            if isinstance(row, BadRow):
                raise SourceError(f"{table.name} has a row that cannot be read: {row.reason}.")
            if isinstance(row, dict):
                yield row
    except NraError as error:
        raise type(error)(
            f"{error}\nNothing was changed. An edit takes no settings for its table: save it as UTF-8, with a header."
        ) from None
