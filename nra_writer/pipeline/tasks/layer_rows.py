"""The rows of a layer of values, as a build's source: those that an update gives, and those that a column computes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from nra_reader.batching import batched_by_size
from nra_reader.errors import UsageError
from nra_reader.format.crypto import Crypto
from nra_reader.reading.archive_access import ArchiveAccess
from nra_writer.pipeline.changes import ColumnCode
from nra_writer.pipeline.staged import Staged, carried_over, plain_values
from nra_writer.pipeline.tasks.column_calls import ColumnCall
from nra_writer.sample import Record, Reject, Sample
from nra_writer.sources.base import Shard
from nra_writer.usercode.values import make_sample

KIND = "layer"
# This stands in the place of an origin for a value that has to be computed.
COMPUTED = -1
_COPIES_A_READ = 256


class GivenRows(Struct):
    """The spec of a shard that carries its rows."""

    rows: list[Sample]


class ColumnRows(Struct):
    """The spec of a shard whose rows are one column's values, for the samples of `staged` at `positions`."""

    name: str
    column: ColumnCode
    inputs: list[str]
    staged: Staged
    positions: list[int]
    # For each row, the position in `cache` of a sample that has its value already, or COMPUTED.
    origins: list[int]
    cache: Staged | None
    # The positions of the samples whose file of values has an old value of the column. Their rows replace that file.
    in_shared_file: list[int]


def read(shard: Shard, crypto: Crypto) -> Iterator[Record]:
    """Yield a shard's rows, one for each of its samples."""
    spec = shard.spec
    if isinstance(spec, GivenRows):
        # The checks change a sample in place, and a step may be repeated.
        yield from (replace(row, fields=dict(row.fields)) for row in spec.rows)
        return
    with ExitStack() as stack:
        index = stack.enter_context(spec.staged.opened(crypto))
        pairs = list(zip(spec.positions, spec.origins, strict=True))
        call = ColumnCall(spec.name, spec.column, spec.inputs, index, shard.name)
        computed = call.values([position for position, origin in pairs if origin == COMPUTED])
        copied: Iterator[Any] = iter(())
        if spec.cache:
            cache = stack.enter_context(spec.cache.opened(crypto))
            access = ArchiveAccess(cache.storage, cache, None, [spec.name], decode=False)
            copied = _values_at(access, spec.name, [origin for origin in spec.origins if origin != COMPUTED])
        keys_only = index.for_fields([])
        shared = plain_values(index, index.entries(spec.in_shared_file), only_shared=True)
        carried = dict(zip(spec.in_shared_file, map(carried_over, shared), strict=True))
        for (position, origin), entry in zip(pairs, keys_only.entries(spec.positions), strict=True):
            value = next(computed if origin == COMPUTED else copied)
            row = make_sample(entry.key, None, {spec.name: value})
            row.fields = carried.get(position, {}) | row.fields
            yield row


def column_called_by(shards: Iterable[Shard]) -> ColumnCode | None:
    """Return the column whose code some of these shards call, if any do."""
    specs = (shard.spec for shard in shards)
    return next((spec.column for spec in specs if isinstance(spec, ColumnRows) and COMPUTED in spec.origins), None)


def without_rejects(records: Iterable[Record]) -> Iterator[Record]:
    """Yield a layer's checked rows. Raise at a bad one, since an edit sets nothing aside."""
    for record in records:
        if isinstance(record, Reject):
            raise UsageError(f"The new value of {record.key!r} is not valid: {record.reason}. Nothing was changed.")
        yield record


def _values_at(access: ArchiveAccess, name: str, positions: list[int]) -> Iterator[Any]:
    """Return one field of the samples at these positions, fetched a batch at a time."""
    batches = batched_by_size(positions, lambda _: 1, _COPIES_A_READ, _COPIES_A_READ)
    return (access.parse(fetched, None)[name] for fetched in chain.from_iterable(map(access.fetch, batches)))
