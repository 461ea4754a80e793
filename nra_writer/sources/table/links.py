"""Tables that name their media by path.

Such a table is small beside its media, so it is read when it is listed, and cut by the size of the files that it names.
"""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from nra_reader.batching import batched_by_size
from nra_reader.format.values import decode_values, encode_values
from nra_writer.formats import BY_EXTENSION, MEDIA_FIELDS, is_media_cell, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Notice, Record, Skip
from nra_writer.sources.base import Listing, Shard, version_of
from nra_writer.sources.changes import ListedFile, checked_afterwards, stamp_of
from nra_writer.sources.column_types import Converter
from nra_writer.sources.discovery.file_index import paths_meant
from nra_writer.sources.discovery.private import PRIVATE_MEDIA, Privacy, glob_for
from nra_writer.sources.discovery.splits import files_by_split
from nra_writer.sources.files import SHARD_BYTES, SHARD_SAMPLES, SourceFile, SourceFiles, load
from nra_writer.sources.table.reader import open_table
from nra_writer.sources.table.rows import BadRow, Columns, Row, RowConverter, RowWarning, SkippedRow, SplitRows

# These tags are hashed into a shard's version, so they never change.
_TAGS: dict[Any, str] = {BadRow: "Fault", SkippedRow: "Omission", RowWarning: "Oddity"}
_NOT_ROWS = {tag: kind for kind, tag in _TAGS.items()}


class _Media(NamedTuple):
    """A file that a table names."""

    # Its path within the source, and its real path, at the end of any links.
    name: str
    location: str
    status: os.stat_result

    @property
    def listed(self) -> ListedFile:
        return ListedFile(self.name, self.location, stamp_of(self.status))


def find_links(rows: list[dict[str, Any]], table: SourceFile, columns: Columns) -> bool:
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
            if field in MEDIA_FIELDS and _found(table, path):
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


@contextmanager
def following(table: SourceFile, settings: SourceSettings) -> Iterator[Callable[[str], bytes | Path]]:
    """Give a function that reads the file at a cell's path. Those files must not change until the block ends."""
    followed: list[ListedFile] = []
    rule_for = _privacy_rule(table, settings)

    def follow(path: str) -> bytes | Path:
        media = _locate(table, path)
        if rule_for(media):
            raise ValueError(PRIVATE_MEDIA)
        followed.append(media.listed)
        try:
            return load(media.location, media.status.st_size)
        except PermissionError as error:
            raise ValueError(f"{_shown(path)} cannot be read: {error.strerror}") from None

    with checked_afterwards(lambda: followed):
        yield follow


def add_shards(
    listing: Listing, found: SourceFiles, tables: list[SourceFile], columns: Columns, settings: SourceSettings
) -> None:
    followed: set[str] = set()
    private: dict[str, str] = {}
    numbers: dict[str | None, int] = {}
    for split, file in files_by_split(found, tables, settings):
        number = numbers[split] = numbers.get(split, -1) + 1
        with open_table(file, None, settings, found.parts.get(file.name)) as table:
            encoded, first_row = _encoded(table.rows(), file, columns, settings, private), 0
            for run in batched_by_size(
                encoded, attrgetter("size"), SHARD_BYTES, SHARD_SAMPLES, attrgetter("is_numbered")
            ):
                rows, size = [one.row for one in run], sum(one.size for one in run)
                stamps = [stamp for one in run for stamp in one.stamps]
                place = {"number": number, "first_row": first_row, "rows": rows, "features": table.features}
                place["columns"] = msgspec.to_builtins(columns)
                name = f"{file.name} (from row {first_row:,})" if first_row else file.name
                media = [listed for one in run for listed in one.media]
                followed.update(listed.location for listed in media)
                spec = place | {"file": msgspec.to_builtins(file), "media": msgspec.msgpack.encode(media)}
                listing.shards.append(Shard(name, "table", split, size, version_of(split, place, stamps), spec))
                first_row += sum(one.is_numbered for one in run)
    root = tables[0].root
    listing.remarks = [
        remark
        for remark in listing.remarks
        if not isinstance(remark, Skip) or os.path.realpath(root + remark.key) not in followed
    ]
    skipped = {remark.key for remark in listing.remarks if isinstance(remark, Skip)}
    listing.remarks += [Skip(name, rule) for name, rule in private.items() if name not in skipped]


def listed_files(shard: Shard) -> list[ListedFile]:
    return msgspec.msgpack.decode(shard.spec["media"], type=list[ListedFile])


def read(
    shard: Shard, settings: SourceSettings, converters: Callable[[str, Columns, dict[str, Any]], dict[str, Converter]]
) -> Iterator[Record]:
    spec = shard.spec
    file, columns = msgspec.convert(spec["file"], SourceFile), msgspec.convert(spec["columns"], Columns)
    only = msgspec.convert(spec.get("only"), SplitRows | None)
    with following(file, settings) as follow:
        sampler = RowConverter(columns, converters(file.name, columns, spec["features"]), settings, follow)
        yield from sampler.samples(rows_of(shard), shard.split, spec["number"], spec["first_row"], only)


def rows_of(shard: Shard) -> Iterator[Row]:
    return (decode_values(row) if isinstance(row, bytes) else _NOT_ROWS[row[0]](row[1]) for row in shard.spec["rows"])


class _Encoded(NamedTuple):
    row: Any
    is_numbered: bool
    # With the files that it names.
    size: int
    stamps: list[int | None]
    media: list[ListedFile]


def _encoded(
    rows: Iterator[Row], table: SourceFile, columns: Columns, settings: SourceSettings, private: dict[str, str]
) -> Iterator[_Encoded]:
    """`private` gets the name of each private file that a row names, with the rule that leaves it out."""
    count, most, rule_for = 0, settings.first_rows, _privacy_rule(table, settings)
    for row in rows:
        if most and count >= most:
            row = SkippedRow("past source.first_rows")
        count += (is_numbered := isinstance(row, dict | BadRow))
        size, stamps, listed = 0, list[int | None](), []
        if isinstance(row, dict):
            for path in filter(None, map(_path_in, map(row.get, columns.links))):
                media = _found(table, path)
                if media is None:
                    stamps.append(None)
                elif rule := rule_for(media):
                    stamps.append(None)
                    private[media.name] = rule
                else:
                    listed.append(media.listed)
                    stamps.append(listed[-1].stamp)
                    size += media.status.st_size
            try:
                yield _Encoded(values := encode_values(row), True, size + len(values), stamps, listed)
                continue
            except ValueError as error:
                row = BadRow(str(error))
        yield _Encoded([_TAGS[type(row)], *msgspec.structs.astuple(row)], is_numbered, size, stamps, listed)


def _path_in(value: Any) -> str | None:
    if is_media_cell(value):
        return None if value.get("bytes") is not None else value.get("path")
    return value if type(value) is str and len(value) < 4096 else None


def _privacy_rule(table: SourceFile, settings: SourceSettings) -> Callable[[_Media], str | None]:
    """Return a function that gives the rule which leaves a file out. The table's own folder has been asked for."""
    privacy = Privacy([*(settings.include or ()), glob_for(os.path.dirname(table.path))])
    root = os.path.join(os.path.realpath(table.root), "")
    return lambda media: privacy.rule_for(media.name, media.status.st_size, media.location.removeprefix(root))


def _found(table: SourceFile, path: str) -> _Media | None:
    try:
        return _locate(table, path)
    except ValueError:
        return None


def _locate(table: SourceFile, path: str) -> _Media:
    """A path counts from the table's folder, or else the source's. Tables come from anyone, so it stays inside."""
    if table.remote or table.member or "://" in path:
        raise ValueError(
            f"its media is given by a path, {_shown(path)}, and only a local table's local paths are followed"
        )
    root = os.path.join(os.path.realpath(table.root), "")
    outside = False
    for meant in paths_meant(path, os.path.dirname(table.location), table.root):
        try:
            location = os.path.realpath(meant)
            if not location.startswith(root):
                outside = True
            elif stat.S_ISREG((status := os.stat(location)).st_mode):
                spelt = os.path.normpath(meant)
                name = spelt.removeprefix(table.root) if spelt.startswith(table.root) else location[len(root) :]
                return _Media(name, location, status)
        except (OSError, ValueError):
            continue
    raise ValueError(f"its media, {_shown(path)}, {'lies outside the source' if outside else 'does not exist'}")


def _shown(path: str) -> str:
    """A reason goes into the archive, and a full path or a URL would tell of the machine or hold a signature."""
    if Privacy(None).rule_for(path):
        return "a hidden file or a file of keys"
    return repr(path.partition("?")[0].rpartition("/")[2] if path.startswith("/") or "://" in path else path)
