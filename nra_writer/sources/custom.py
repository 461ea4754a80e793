"""A source of the user's own: any module, class or object with the two functions that ours have."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from nra_reader.errors import NraError, UsageError
from nra_writer.manifest.source import SourceSettings, SplitName
from nra_writer.sample import Notice, Record, Reject, Sample, Skip
from nra_writer.sources.base import Listing, Shard
from nra_writer.sources.files import SourceFiles
from nra_writer.usercode.code import UserCode, blamed
from nra_writer.usercode.values import fields_of, key_of, make_sample

_END = object()


def list_shards(code: UserCode, found: SourceFiles, settings: SourceSettings) -> Listing:
    """Call the user's `list_shards`, check the shards that it gives, and apply the split and label settings."""
    # An NraError passes unchanged, so that a source can raise a TransientError and be retried.
    with code.loaded() as source, blamed(f"{settings.kind}, in list_shards,", NraError):
        listing = _instance(source, settings).list_shards(found, settings)
        if not isinstance(listing, Listing):
            listing = Listing(list(listing), found.origin, found.commit, remarks=found.remarks)
            listing.label_in_ids = listing.split_in_ids = False
    try:
        for shard in listing.shards:
            if not isinstance(shard, Shard):
                raise TypeError(f"it gave a {type(shard).__name__}")
            msgspec.convert([shard.name, shard.size, shard.version], tuple[str, int, str])
            msgspec.convert(shard.split, SplitName | None)
    except (TypeError, msgspec.ValidationError) as error:
        raise UsageError(
            f"{settings.kind}: list_shards must give Shards, each with a name, a split, a size and a version as text "
            f"({error}). docs/writing.md has an example."
        ) from None
    repeated_names = [name for name, count in Counter(shard.name for shard in listing.shards).items() if count > 1]
    if repeated_names:
        raise UsageError(f"{settings.kind} gives two shards the name {repeated_names[0]!r}. Give each its own.")
    listing.shards = [replace(shard, split=settings.split or shard.split) for shard in listing.shards]
    if settings.label is not False and (settings.label or not listing.label_field):
        listing.label_field = settings.label or "label"
        listing.label_in_ids = False
    if settings.label_names and listing.label_field:
        listing.features[listing.label_field] = {"type": "label", "names": settings.label_names}
    listing.read_as = listing.read_as or [f"Read by {settings.kind}"]
    return listing


def read(code: UserCode, shard: Shard, settings: SourceSettings, local: Mapping[str, Path]) -> Iterator[Record]:
    """Call the user's `read`, and yield what it gives as records.

    A value that is neither a Sample nor a remark is taken for a sample's fields. Unless it holds a key, its key is the
    shard's name and its number.
    """
    with code.loaded(shard.name) as source:
        with blamed(f"{settings.kind}, at the start of the shard {shard.name!r},", NraError):
            records = iter(_instance(source, settings).read(shard, settings, local))
        number = 0
        while True:
            key = f"{shard.name}/{number:06d}"
            with blamed(f"{settings.kind}, at the sample {key!r},", NraError):
                record = next(records, _END)
            if record is _END:
                return
            if isinstance(record, Sample):
                yield make_sample(record.key, shard.split, record.fields)
            elif isinstance(record, Reject | Skip | Notice):
                yield record
            else:
                fields = fields_of(record, key)
                yield make_sample(key_of(fields, key), shard.split, fields)
            if not isinstance(record, Skip | Notice):
                number += 1


def _instance(source: Any, settings: SourceSettings) -> Any:
    """Return the user's source, instantiated if it is a class. Raise if it lacks one of the two functions."""
    for name in ("list_shards", "read"):
        if not callable(getattr(source, name, None)):
            raise UsageError(f"{settings.kind} has no function {name}. docs/writing.md says what a source needs.")
    return source() if isinstance(source, type) else source
