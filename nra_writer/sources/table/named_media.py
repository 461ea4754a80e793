"""Makes a sample of each row of a table that names its media by path. The join finds the files.

Such a table is small beside its media, so it is read when it is listed, and cut by the size of the files that it names.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from nra_reader.batching import batched_by_size
from nra_reader.format.values import decode_values, encode_values
from nra_writer.formats import MEDIA_FIELDS, field_of, is_media_cell
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Notice, Record, Skip
from nra_writer.sources import segments
from nra_writer.sources.base import Listing, Shard, version_of
from nra_writer.sources.changes import ListedFile, checked_afterwards
from nra_writer.sources.column_types import Converter
from nra_writer.sources.discovery.splits import files_by_split
from nra_writer.sources.files import SHARD_BYTES, SHARD_SAMPLES, SourceFile, SourceFiles, load
from nra_writer.sources.join import Join, NoFileError, PrivateFileError, shown_path
from nra_writer.sources.table.reader import open_table
from nra_writer.sources.table.rows import BadRow, Columns, Row, RowConverter, RowWarning, SkippedRow, SplitRows

# The tag under which a shard's spec stores each kind of non-row. The tags are hashed into the shard's version, so they
# must never change.
_TAGS: dict[Any, str] = {BadRow: "Fault", SkippedRow: "Omission", RowWarning: "Oddity"}
_NOT_ROWS = {tag: kind for kind, tag in _TAGS.items()}


def find_links(rows: list[dict[str, Any]], table: SourceFile, columns: Columns) -> bool:
    """Record in `columns.links` the columns whose values are paths of media, and tell whether there are any.

    `rows` are the table's first rows. A column counts if it is typed as media, or if it names a media file that exists.
    The files of a column such as `path` go in the field of their medium, such as `image`, if that is free.
    """
    cells = [(name, value) for row in rows for name, value in row.items()]
    has_embedded_media = any(
        type(value) is bytes or (is_media_cell(value) and value.get("bytes")) for _, value in cells
    )
    taken_names = {name for name, _ in cells}
    for name, value in cells:
        path = _path_in(value)
        if name in columns.links or not path:
            continue
        if is_media_cell(value) or columns.types.get(name) in MEDIA_FIELDS:
            columns.links[name] = name
        # Beside embedded media, a path only says where that came from.
        elif not has_embedded_media and name not in columns.types:
            field = field_of(path.strip())
            if field in MEDIA_FIELDS and _exists(path, table):
                is_named_as_path = re.search("path|file|name", name, re.IGNORECASE) and field not in taken_names
                columns.links[name] = field if is_named_as_path else name
                taken_names.add(field)
    return bool(columns.links)


def not_followed(table: str, rows: list[dict[str, Any]], columns: Columns) -> list[Notice]:
    """Return a notice if a table's rows name media files of which none was found, and otherwise an empty list.

    Without the notice, the table would silently become an archive with no media.
    """
    cells = [(name, value) for row in rows for name, value in row.items()]
    if columns.links or any(type(value) is bytes or is_media_cell(value) for _, value in cells):
        return []
    paths = filter(None, (_path_in(value) for name, value in cells if name not in columns.types))
    if any("://" not in path and field_of(path.strip()) in MEDIA_FIELDS for path in paths):
        return [Notice(table, "a table that names media which is not found from its folder: only the names are stored")]
    return []


@contextmanager
def following(table: SourceFile, settings: SourceSettings) -> Iterator[Callable[[str], bytes | Path]]:
    """Provide a function that loads the file at a cell's path, or raises ValueError if it is missing or private.

    When the `with` block ends, raise if a file that was loaded has changed.
    """
    followed: list[ListedFile] = []
    join = Join(reaches_disk=True, include=settings.include)

    def follow(path: str) -> bytes | Path:
        (media,) = join.files_named(path, table)
        followed.append(_as_listed(media))
        try:
            return load(media.location, media.size)
        except PermissionError as error:
            raise ValueError(f"{shown_path(path)} cannot be read: {error.strerror}") from None

    with checked_afterwards(lambda: followed):
        yield follow


def add_shards(
    listing: Listing, found: SourceFiles, tables: list[SourceFile], columns: Columns, settings: SourceSettings
) -> None:
    """Read tables that name media, and add shards to the listing that carry their rows.

    The shards are cut by the size of the media. A file that a row names stops counting as skipped, and a private file
    that a row names is counted as skipped.
    """
    media_locations: set[str] = set()
    private_rules: dict[str, str] = {}
    last_number_of_split: dict[str | None, int] = {}
    for split, file in files_by_split(found, tables, settings):
        number = last_number_of_split[split] = last_number_of_split.get(split, -1) + 1
        with open_table(file, None, settings, found.parts.get(file.name)) as table:
            encoded_rows = _encoded_rows(table.rows(), file, columns, settings, private_rules)
            first_row = 0
            for batch, size in _in_shards(encoded_rows, settings):
                stamps = [stamp for encoded in batch for stamp in encoded.stamps]
                media = [listed for encoded in batch for listed in encoded.media]
                media_locations.update(listed.location for listed in media)
                versioned_spec = {
                    "number": number,
                    "first_row": first_row,
                    "rows": [encoded.row for encoded in batch],
                    "features": table.features,
                    "columns": msgspec.to_builtins(columns),
                }
                version = version_of(split, versioned_spec, stamps)
                spec = versioned_spec | {"file": msgspec.to_builtins(file), "media": msgspec.msgpack.encode(media)}
                name = f"{file.name} (from row {first_row:,})" if first_row else file.name
                listing.shards.append(Shard(name, "table", split, size, version, spec))
                first_row += sum(encoded.is_numbered for encoded in batch)
    root = tables[0].root
    listing.remarks = [
        remark
        for remark in listing.remarks
        if not isinstance(remark, Skip) or os.path.realpath(root + remark.key) not in media_locations
    ]
    skipped = {remark.key for remark in listing.remarks if isinstance(remark, Skip)}
    listing.remarks += [Skip(name, rule) for name, rule in private_rules.items() if name not in skipped]


def _in_shards(rows: Iterator["_EncodedRow"], settings: SourceSettings) -> Iterator[tuple[list["_EncodedRow"], int]]:
    """Yield the rows of each shard, with its size. Segments are gathered by their recording, which counts once."""
    size_of = attrgetter("size")
    if not settings.segments:
        for batch in batched_by_size(rows, size_of, SHARD_BYTES, SHARD_SAMPLES, attrgetter("is_numbered")):
            yield batch, sum(map(size_of, batch))
        return
    for batch in segments.in_shards(segments.by_recording(rows, _recording_of), size_of):
        yield batch, sum({_recording_of(row): row.size for row in batch}.values())


def _recording_of(row: "_EncodedRow") -> tuple[str, ...]:
    return tuple(media.location for media in row.media if field_of(media.name) != "image")


def listed_files(shard: Shard) -> list[ListedFile]:
    """Return the media files that a shard's rows name, as the listing saw them."""
    return msgspec.msgpack.decode(shard.spec["media"], type=list[ListedFile])


def read(
    shard: Shard, settings: SourceSettings, converters: Callable[[str, Columns, dict[str, Any]], dict[str, Converter]]
) -> Iterator[Record]:
    """Yield the samples of the rows that a shard carries, with their media loaded.

    `converters` gives the columns' converters from the table's name, its columns and its features.
    """
    spec = shard.spec
    file = msgspec.convert(spec["file"], SourceFile)
    columns = msgspec.convert(spec["columns"], Columns)
    only = msgspec.convert(spec.get("only"), SplitRows | None)
    with following(file, settings) as follow:
        row_converter = RowConverter(columns, converters(file.name, columns, spec["features"]), settings, follow)
        yield from row_converter.samples(rows_of(shard), shard.split, spec["number"], spec["first_row"], only)


def rows_of(shard: Shard) -> Iterator[Row]:
    """Yield the rows that a shard carries in its spec, decoded."""
    for row in shard.spec["rows"]:
        if isinstance(row, bytes):
            yield decode_values(row)
        else:
            tag, text = row
            yield _NOT_ROWS[tag](text)


class _EncodedRow(NamedTuple):
    """A row as a shard's spec stores it, with what is known of the media that it names."""

    # The encoded values, or the tag and the text of a non-row.
    row: Any
    # Whether it takes a row number, as good and bad rows do.
    is_numbered: bool
    # The row's bytes and those of its media.
    size: int
    # The stamp of each file that the row names, or None for one that is missing or private.
    stamps: list[int | None]
    media: list[ListedFile]


def _encoded_rows(
    rows: Iterator[Row], table: SourceFile, columns: Columns, settings: SourceSettings, private: dict[str, str]
) -> Iterator[_EncodedRow]:
    """Yield each row encoded for a shard's spec, with the sizes and stamps of the media that it names.

    `private` gains the name of each private file that a row names, with the rule that leaves it out.
    """
    count = 0
    row_limit = settings.first_rows
    join = Join(reaches_disk=True, include=settings.include)
    for row in rows:
        if row_limit and count >= row_limit:
            row = SkippedRow("past source.first_rows")
        is_numbered = isinstance(row, dict | BadRow)
        if is_numbered:
            count += 1
        size = 0
        stamps: list[int | None] = []
        listed = []
        if isinstance(row, dict):
            for path in filter(None, map(_path_in, map(row.get, columns.links))):
                try:
                    (media,) = join.files_named(path, table)
                except NoFileError as error:
                    stamps.append(None)
                    if isinstance(error, PrivateFileError):
                        private[error.left_out.key] = error.left_out.rule
                else:
                    listed.append(_as_listed(media))
                    stamps.append(listed[-1].stamp)
                    size += media.size
            try:
                values = encode_values(row)
                yield _EncodedRow(values, True, size + len(values), stamps, listed)
                continue
            except ValueError as error:
                row = BadRow(str(error))
        yield _EncodedRow([_TAGS[type(row)], *msgspec.structs.astuple(row)], is_numbered, size, stamps, listed)


def _path_in(value: Any) -> str | None:
    """Return the path that a cell could be: a short string, or the path of a media cell with no bytes. Else None."""
    if is_media_cell(value):
        return None if value.get("bytes") is not None else value.get("path")
    return value if type(value) is str and len(value) < 4096 else None


def _exists(path: str, table: SourceFile) -> bool:
    """Tell whether a cell's path leads to a file inside the source, even a private one."""
    try:
        return bool(Join(reaches_disk=True).files_named(path, table))
    except NoFileError as error:
        return isinstance(error, PrivateFileError)


def _as_listed(media: SourceFile) -> ListedFile:
    return ListedFile(media.name, media.location, int(media.stamp))
