"""Splits from a column. A shard has one split, so a piece of a table becomes a shard for each split that it holds."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from nra_reader.errors import DamagedShardError, UsageError
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.base import Listing, Shard, version_of
from nra_writer.sources.discovery.splits import split_order, splits_of_values
from nra_writer.sources.files import local_copy
from nra_writer.sources.table import links
from nra_writer.sources.table.reader import format_of, open_table
from nra_writer.sources.table.rows import Row, SplitRows, split_value
from nra_writer.sources.text.pieces import Piece

_MAX_SPLITS = 64


def split_by_column(listing: Listing, column: str, settings: SourceSettings) -> bool:
    """False if its values are no splits, and the manifest did not name it."""
    held: list[set[str]] = []
    values: set[str] = set()
    for shard in listing.shards:
        held.append(set())
        for row in _rows(shard, column, settings):
            held[-1].update([split_value(row.get(column))] if isinstance(row, dict) else [])
            if len(held[-1]) > _MAX_SPLITS:
                break
        if len(values := values | held[-1]) > _MAX_SPLITS:
            break
    splits = splits_of_values(values, settings) if len(values) <= _MAX_SPLITS else None
    if splits is None:
        if settings.split_column or any(value.lower() == "train" for value in values):
            raise UsageError(
                f'The column "{column}" cannot give splits: it has values such as {sorted(values)[:5]}, and there may '
                f"be up to {_MAX_SPLITS}, of letters, digits, `_`, `.` and `-`. Mend it, or set "
                "source.split_column to false.",
                settings=["split_column"],
            )
        return False
    shards = []
    for shard, own in zip(listing.shards, held, strict=True):
        names = sorted({splits.get(value) for value in own} or {None}, key=split_order)
        for name in names:
            taken = sorted(value for value in own if splits.get(value) == name)
            only = msgspec.to_builtins(SplitRows(column, taken, name == names[0]))
            changes = {"spec": shard.spec | {"only": only}, "version": version_of(shard.version, only)}
            size, shown = shard.size // len(names), f"{shard.name} ({name or 'no split'})"
            shards.append(replace(shard, name=shown, split=name, size=size, **changes))
    listing.shards = sorted(shards, key=lambda shard: split_order(shard.split))
    return True


def _rows(shard: Shard, column: str, settings: SourceSettings) -> Iterator[Row]:
    if "rows" in shard.spec:
        yield from links.rows_of(shard)
        return
    piece = msgspec.convert(shard.spec, Piece)
    is_fetched = piece.file.remote and format_of(piece.file) != "parquet"
    try:
        path = local_copy(piece.file.downloads[0]) if is_fetched else None
        with open_table(piece.file, path, settings, piece.parts) as table:
            yield from table.rows(piece.span, {column})
    except DamagedShardError:
        if not settings.salvage:
            raise
