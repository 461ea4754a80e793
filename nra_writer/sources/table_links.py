"""Tables that name their media by path.

Such a table is small beside its media, so it is read when it is listed, and cut by the size of the files that it names.
"""

import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from nra_writer.archive.values import decode_values, encode_values
from nra_writer.formats import BY_EXTENSION, MEDIA_FIELDS, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Notice, Record, Skip
from nra_writer.sources.base import Listing, Shard
from nra_writer.sources.column_types import Converter
from nra_writer.sources.files import SHARD_BYTES, SHARD_SAMPLES, File, Found, stamp_of, version_of
from nra_writer.sources.folder import load
from nra_writer.sources.layout import files_by_split
from nra_writer.sources.rows import Columns, Fault, Oddity, Omission, Row, Sampler, is_media_cell
from nra_writer.sources.table_files import open_table

_NOT_ROWS = {kind.__name__: kind for kind in (Fault, Omission, Oddity)}


def find_links(rows: list[dict[str, Any]], table: File, columns: Columns) -> bool:
    """Notes the columns whose values are paths of media in the source, and tells whether there are any."""
    cells = [(name, value) for row in rows for name, value in row.items()]
    embedded = any(type(value) is bytes or (is_media_cell(value) and value.get("bytes")) for _, value in cells)
    taken = {name for name, _ in cells}
    for name, value in cells:
        if name in columns.links or not (path := _path_in(value)):
            continue
        if is_media_cell(value) or columns.types.get(name) in ("image", "audio"):
            columns.links[name] = name
        # Beside embedded media, a path only says where that came from.
        elif not embedded and name not in columns.types:
            field = BY_EXTENSION.get(split_extension(path)[1], ("", ""))[1]
            if field in MEDIA_FIELDS and _status(table, path):
                is_named_as_path = re.search("path|file|name", name, re.IGNORECASE) and field not in taken
                columns.links[name] = field if is_named_as_path else name
                taken.add(field)
    return bool(columns.links)


def not_followed(table: str, rows: list[dict[str, Any]], columns: Columns) -> list[Notice]:
    """For a table whose paths all lead nowhere, and which would become an archive with no media."""
    cells = [(name, value) for row in rows for name, value in row.items()]
    if columns.links or any(type(value) is bytes or is_media_cell(value) for _, value in cells):
        return []
    paths = [path for name, value in cells if name not in columns.types and (path := _path_in(value))]
    if any(
        "://" not in path and BY_EXTENSION.get(split_extension(path)[1], ("", ""))[1] in MEDIA_FIELDS for path in paths
    ):
        return [Notice(table, "a table that names media which is not found from its folder: only the names are stored")]
    return []


def follower(table: File) -> Callable[[str], bytes | Path]:
    def follow(path: str) -> bytes | Path:
        location, status = _locate(table, path)
        try:
            return load(location, status.st_size)
        except PermissionError as error:
            raise ValueError(f"{_shown(path)} cannot be read: {error.strerror}") from None

    return follow


def add_shards(listing: Listing, found: Found, tables: list[File], columns: Columns, settings: SourceSettings) -> None:
    followed: set[str] = set()
    numbers: dict[str | None, int] = {}
    for split, file in files_by_split(found, tables, settings):
        number = numbers[split] = numbers.get(split, -1) + 1
        with open_table(file, None, settings) as table:
            runs = _runs(table.rows(), file, columns, settings.first_rows, followed)
            for first_row, rows, size, stamps in runs:
                place = {"number": number, "first_row": first_row, "rows": rows, "features": table.features}
                place["columns"] = msgspec.to_builtins(columns)
                name = f"{file.name} (from row {first_row:,})" if first_row else file.name
                spec = place | {"file": msgspec.to_builtins(file)}
                listing.shards.append(Shard(name, "table", split, size, version_of(split, place, stamps), spec))
    locations = {file.name: file.location for file in found.files}
    listing.remarks = [
        remark
        for remark in listing.remarks
        if not isinstance(remark, Skip) or os.path.realpath(locations.get(remark.key, "/")) not in followed
    ]


def read(
    shard: Shard, settings: SourceSettings, converters: Callable[[str, Columns, dict[str, Any]], dict[str, Converter]]
) -> Iterator[Record]:
    spec = shard.spec
    file, columns = msgspec.convert(spec["file"], File), msgspec.convert(spec["columns"], Columns)
    rows = (decode_values(row) if isinstance(row, bytes) else _NOT_ROWS[row[0]](row[1]) for row in spec["rows"])
    sampler = Sampler(columns, converters(file.name, columns, spec["features"]), settings, follower(file))
    return sampler.samples(rows, shard.split, spec["number"], spec["first_row"])


def _runs(
    rows: Iterator[Row], table: File, columns: Columns, most: int | None, followed: set[str]
) -> Iterator[tuple[int, list[Any], int, list[int | None]]]:
    """The number of each run's first row, its rows encoded, its size, and the stamps of the files that it names."""
    first = count = size = 0
    run: list[Any] = []
    stamps: list[int | None] = []
    for row in rows:
        if most and count >= most:
            row = Omission("past source.first_rows")
        count += isinstance(row, dict | Fault)
        if isinstance(row, dict):
            for path in filter(None, map(_path_in, map(row.get, columns.links))):
                location, status = _status(table, path) or ("", None)
                followed.add(location)
                stamps.append(status and stamp_of(status))
                size += status.st_size if status else 0
            try:
                run.append(encode_values(row))
                size += len(run[-1])
            except ValueError as error:
                row = Fault(str(error))
        if not isinstance(row, dict):
            run.append([type(row).__name__, *msgspec.structs.astuple(row)])
        if size >= SHARD_BYTES or count - first >= SHARD_SAMPLES:
            yield first, run, size, stamps
            first, run, size, stamps = count, [], 0, []
    if run:
        yield first, run, size, stamps


def _path_in(value: Any) -> str | None:
    if is_media_cell(value):
        return None if value.get("bytes") is not None else value.get("path")
    return value if type(value) is str and len(value) < 4096 else None


def _status(table: File, path: str) -> tuple[str, os.stat_result] | None:
    try:
        return _locate(table, path)
    except ValueError:
        return None


def _locate(table: File, path: str) -> tuple[str, os.stat_result]:
    """A path counts from the table's folder, or else the source's. Tables come from anyone, so it stays inside."""
    if table.remote or "://" in path:
        raise ValueError(
            f"its media is given by a path, {_shown(path)}, and only a local table's local paths are followed"
        )
    root = os.path.join(os.path.realpath(table.root), "")
    outside = False
    for folder in (os.path.dirname(table.location), table.root):
        for spelling in dict.fromkeys((path, path.strip().replace("\\", "/"))):
            try:
                location = os.path.realpath(os.path.join(folder, spelling))
                if not location.startswith(root):
                    outside = True
                elif stat.S_ISREG((status := os.stat(location)).st_mode):
                    return location, status
            except (OSError, ValueError):
                continue
    raise ValueError(f"its media, {_shown(path)}, {'lies outside the source' if outside else 'does not exist'}")


def _shown(path: str) -> str:
    """A reason goes into the archive, and a full path or a URL would tell of the machine or hold a signature."""
    return repr(path.partition("?")[0].rpartition("/")[2] if path.startswith("/") or "://" in path else path)
