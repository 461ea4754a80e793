"""Splits from a column. A shard has one split, so a piece of a table becomes a shard for each split that it holds."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from nra_reader.errors import DamagedShardError, UsageError
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.base import Listing, Shard, version_of
from nra_writer.sources.discovery.splits import split_order, splits_of_values
from nra_writer.sources.files import local_copy
from nra_writer.sources.table import named_media
from nra_writer.sources.table.reader import format_of, open_table
from nra_writer.sources.table.rows import Row, SplitRows, split_value
from nra_writer.sources.text.pieces import Piece

_MAX_SPLITS = 64


def split_by_column(listing: Listing, column: str, settings: SourceSettings) -> bool:
    """Replace each of the listing's shards with one for each split that its rows have in `column`, and return True.

    If the column's values are no splits, return False and change nothing. Raise instead if the manifest named the
    column, or if `train` is among its values.
    """
    values_of_shards: list[set[str]] = []
    all_values: set[str] = set()
    for shard in listing.shards:
        shard_values = set()
        for row in _rows(shard, column, settings):
            if isinstance(row, dict):
                shard_values.add(split_value(row.get(column)))
            if len(shard_values) > _MAX_SPLITS:
                break
        values_of_shards.append(shard_values)
        all_values |= shard_values
        if len(all_values) > _MAX_SPLITS:
            break
    splits = splits_of_values(all_values, settings) if len(all_values) <= _MAX_SPLITS else None
    if splits is None:
        if settings.split_column or any(value.lower() == "train" for value in all_values):
            raise UsageError(
                f'The column "{column}" cannot give splits: it has values such as {sorted(all_values)[:5]}, and there '
                f"may be up to {_MAX_SPLITS}, of letters, digits, `_`, `.` and `-`. Mend it, or set "
                "source.split_column to false.",
                settings=["split_column"],
            )
        return False
    shards = []
    for shard, shard_values in zip(listing.shards, values_of_shards, strict=True):
        shard_splits = sorted({splits.get(value) for value in shard_values} or {None}, key=split_order)
        for split in shard_splits:
            split_values = sorted(value for value in shard_values if splits.get(value) == split)
            only = msgspec.to_builtins(SplitRows(column, split_values, split == shard_splits[0]))
            changes = {"spec": shard.spec | {"only": only}, "version": version_of(shard.version, only)}
            size = shard.size // len(shard_splits)
            shard_name = f"{shard.name} ({split or 'no split'})"
            shards.append(replace(shard, name=shard_name, split=split, size=size, **changes))
    listing.shards = sorted(shards, key=lambda shard: split_order(shard.split))
    return True


def _rows(shard: Shard, column: str, settings: SourceSettings) -> Iterator[Row]:
    """Yield a shard's rows, in order to read one `column` of them. With `source.salvage`, damage just ends them."""
    if "rows" in shard.spec:
        yield from named_media.rows_of(shard)
        return
    piece = msgspec.convert(shard.spec, Piece)
    # A remote Parquet file gives one column by ranges. Any other format is downloaded whole.
    is_fetched = piece.file.remote and format_of(piece.file) != "parquet"
    try:
        path = local_copy(piece.file.downloads[0]) if is_fetched else None
        with open_table(piece.file, path, settings, piece.parts) as table:
            yield from table.rows(piece.span, {column})
    except DamagedShardError:
        if not settings.salvage:
            raise
