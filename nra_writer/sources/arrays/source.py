"""Arrays whose first axis counts the samples. Row N of several arrays is one sample."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from nra_reader.errors import SourceError, UsageError
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Record, Skip
from nra_writer.sources.arrays.formats import StoredArray, array_format, arrays_in, rows_of_array
from nra_writer.sources.base import Listing, Shard, version_of
from nra_writer.sources.changes import ListedFile
from nra_writer.sources.column_types import label_converter
from nra_writer.sources.discovery.path_patterns import ANY_FIELD
from nra_writer.sources.discovery.row_files import Aligned, align, classes_in_paths
from nra_writer.sources.discovery.splits import split_order, splits_of_files
from nra_writer.sources.files import NO_PATTERN, SHARD_BYTES, SHARD_SAMPLES, SourceFiles
from nra_writer.sources.table.rows import Columns, RowConverter
from nra_writer.sources.text.pieces import first_rows

_MOST_SHARDS = 1_000_000


class _RowRange(Struct):
    """The rows of one shard."""

    arrays: dict[str, StoredArray]
    parts: dict[str, str]
    # The number that the rows' keys start with: `00002` in `00002-000017`.
    number: int
    first: int
    end: int
    columns: Columns


def list_shards(found: SourceFiles, settings: SourceSettings) -> Listing:
    """List files of arrays as shards, each a range of the rows of arrays that belong together."""
    listing = Listing([], found.origin, found.commit, remarks=found.remarks)
    found.leave_out((file for file in found.files if not array_format(file.name)), NO_PATTERN)
    arrays = {array.name: array for file in found.files for array in arrays_in(file)}
    groups = align(list(arrays), found, settings)
    matched = {name for group in groups for name in group.names.values()}
    listing.remarks += [Skip(name, NO_PATTERN) for name in arrays if name not in matched]
    columns = _settle_label(listing, groups, found, settings)
    splits = splits_of_files([group.first for group in groups]) if found.splits is None else found.splits
    last_number_of_split: dict[str | None, int] = {}
    for group in sorted(groups, key=lambda group: split_order(splits.get(group.first))):
        split = settings.split or splits.get(group.first)
        last_number_of_split[split] = last_number_of_split.get(split, -1) + 1
        fields = {}
        for field, name in group.names.items():
            field_name = "tensor" if field == ANY_FIELD else field
            fields[field_name] = arrays[name]
        for first, end in _ranges(list(fields.values()), is_whole=bool(settings.first_rows)):
            rows = _RowRange(fields, group.parts, last_number_of_split[split], first, end, columns)
            listing.shards.append(_shard(group.first, split, rows))
        shapes = (f"{field} {tuple(array.shape[1:]) or 'value'} from {array.name}" for field, array in fields.items())
        listing.example = listing.example or ", ".join(shapes)
    return listing


def _settle_label(listing: Listing, groups: list[Aligned], found: SourceFiles, settings: SourceSettings) -> Columns:
    """Record the label field and its class names in the listing, and return them for the shards' readers.

    Raise if the settings ask for a label that is neither an array nor a part of a path.
    """
    field = settings.label or "label"
    fields = {name for group in groups for name in [*group.names, *group.parts]}
    if field not in fields and (settings.label or settings.label_names):
        raise UsageError(
            f'{found.origin} has no field "{field}" (it has: {", ".join(sorted(fields))}). Change source.label.',
            settings=["label"],
        )
    if field not in fields or settings.label is False:
        return Columns()
    listing.label_field = field
    names = classes_in_paths(found, settings) or settings.label_names
    if not names:
        return Columns(field)
    listing.features[field] = {"type": "label", "names": names}
    return Columns(field, {field: names})


def _ranges(arrays: list[StoredArray], *, is_whole: bool) -> list[tuple[int, int]]:
    """Return the first row and the end row of each shard of these arrays, which must all have the same length.

    There is one shard for all rows if `is_whole`, or if an array can be read only from its start.
    """
    for array in arrays:
        if not array.shape or array.shape[0] != arrays[0].shape[0]:
            raise SourceError(
                f"{array.name} has the shape {tuple(array.shape)}, and {arrays[0].name} has {tuple(arrays[0].shape)}. "
                "The arrays of one sample need a first axis of one length. Change source.files.",
                settings=["files"],
            )
    count = arrays[0].shape[0]
    rows_a_shard = max(count, 1)
    if not is_whole and all(array.can_seek for array in arrays):
        row_bytes = max(sum(array.row_bytes for array in arrays), 1)
        rows_a_shard = max(1, min(SHARD_SAMPLES, SHARD_BYTES // row_bytes))
    if count > rows_a_shard * _MOST_SHARDS:
        raise SourceError(f"{arrays[0].name} claims {count:,} rows, which is over the limit for one array.")
    return [(first, min(first + rows_a_shard, count)) for first in range(0, count, rows_a_shard)]


def _shard(name: str, split: str | None, rows: _RowRange) -> Shard:
    """Return the shard for a range of rows. Its version covers the files' stamps and all that shapes its samples."""
    arrays = rows.arrays.values()
    versions = [(field, array.name, array.file.size, array.file.stamp) for field, array in rows.arrays.items()]
    if rows.first:
        name = f"{name} (from row {rows.first:,})"
    return Shard(
        name=name,
        kind="arrays",
        split=split,
        size=(rows.end - rows.first) * sum(array.row_bytes for array in arrays),
        version=version_of(split, versions, rows.parts, rows.number, rows.first, rows.end, rows.columns),
        spec=msgspec.to_builtins(rows),
        downloads=tuple(dict.fromkeys(download for array in arrays for download in array.file.downloads)),
        files=(rows.end - rows.first) * len(arrays),
    )


def listed_files(shard: Shard) -> list[ListedFile]:
    """Return the local files that a shard reads, as the listing saw them."""
    return [listed for array in msgspec.convert(shard.spec, _RowRange).arrays.values() for listed in array.file.listed]


def read(shard: Shard, settings: SourceSettings, local: Mapping[str, Path]) -> Iterator[Record]:
    """Yield a sample for each row number of the shard, with that row of each array as a field."""
    piece = msgspec.convert(shard.spec, _RowRange)
    label = piece.columns.label
    row_streams = [
        rows_of_array(array, array.file.on_disk(local), piece.first, piece.end) for array in piece.arrays.values()
    ]

    def rows() -> Iterator[dict[str, Any]]:
        for values in zip(*row_streams, strict=True):
            row = dict(zip(piece.arrays, values, strict=True), **piece.parts)
            # Labels are often saved as a column, with one value in each row.
            if label and getattr(row.get(label), "size", None) == 1:
                row[label] = row[label].item()
            yield row

    converters = {field: label_converter(names) for field, names in piece.columns.names.items()}
    row_converter = RowConverter(piece.columns, converters, settings, _follow_no_path)
    yield from first_rows(row_converter.samples(rows(), shard.split, piece.number, piece.first), settings.first_rows)


def _follow_no_path(path: str) -> bytes:
    """Refuse to load media by its path. `RowConverter` needs a loader, and only tables have one."""
    raise ValueError("its media is given by a path, and only a table's paths are followed")
