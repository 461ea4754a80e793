"""Adding a column that the user's code computes.

A value is kept by a digest of its sample's inputs and by the code's version. So the code is called once for each
distinct input that neither this archive nor the one before it has a value for.
"""

from collections.abc import Collection
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from blake3 import blake3

from nra_reader.errors import UsageError
from nra_reader.format import values
from nra_reader.format.crypto import Crypto
from nra_reader.format.records import KEY_FIELD, VALUES
from nra_reader.reading.archive_access import ArchiveAccess
from nra_reader.reading.columns import SPLIT, is_media
from nra_writer.edit_record import ColumnRecord, record_in
from nra_writer.pipeline.changes import ColumnCode
from nra_writer.pipeline.edits.stack import Stack, batches_of
from nra_writer.pipeline.edits.updates import require_field_name
from nra_writer.pipeline.signatures import signature_of
from nra_writer.pipeline.staged import Staged
from nra_writer.pipeline.tasks import layer_rows
from nra_writer.pipeline.tasks.column_calls import UndeclaredInput
from nra_writer.pipeline.tasks.layer_rows import COMPUTED, ColumnRows
from nra_writer.sources.base import Shard, version_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

_DIGEST_BYTES = 16
# A column is cut into about this many shards, so that many workers can share it, and a killed run loses little.
_SHARDS_WANTED = 32
_MOST_ROWS_A_SHARD = 2048


class Cache(NamedTuple):
    """An archive whose columns' values may be taken over."""

    staged: Staged
    # Whether they are taken even if the code has another version, as a rebuild of a release does.
    is_trusted: bool = False


class ColumnCounts(NamedTuple):
    """For how many samples the code was called, and how many have a value that was known already."""

    computed: int
    kept: int


class _Survey(NamedTuple):
    """What is known of each sample of an archive, by its position."""

    # The digest of the sample's inputs.
    digests: "NDArray[Any]"
    has_value: "NDArray[Any]"
    # Whether the sample's value lies in its file of values.
    in_shared_file: "NDArray[Any]"
    # The bytes of the sample's inputs.
    sizes: "NDArray[Any]"


def require_column_names(stack: Stack, names: Collection[str]) -> None:
    """Raise if a column would take a source's field, or if computing it would leave another column out of date."""
    for name in names:
        require_field_name(name)
        if name == stack.descriptor.naming.label_field or (name in stack.features and name not in stack.record.columns):
            raise UsageError(
                f"Nothing was changed: the column {name!r} would replace a field that no code has computed. "
                "Give it another name, or set that field with `update`."
            )
        for dependent in stack.record.computed_from([name]):
            if dependent not in list(names)[list(names).index(name) :]:
                raise UsageError(
                    f"Nothing was changed: the column {dependent!r} is computed from {name!r}. Give it too, after that."
                )


def add_column(
    stack: Stack, name: str, column: ColumnCode, cache: Cache | None, changed_columns: Collection[str]
) -> ColumnCounts:
    """Give every sample its value of the column. `changed_columns` are those that this edit has written before."""
    cached = record_in(cache.staged.descriptor.features).columns.get(name) if cache else None
    if cache and cached and (cache.is_trusted or cached.version == column.version):
        wanted = cached
    else:
        wanted = ColumnRecord(column.version, _first_inputs(stack, name, column))
    while True:
        usable_cache = cache.staged if cache and cached == wanted else None
        try:
            return _write_column(stack, name, column, wanted, usable_cache, changed_columns)
        except UndeclaredInput as asked:
            wanted = ColumnRecord(wanted.version, sorted([*wanted.inputs, asked.args[0]]))


def _first_inputs(stack: Stack, name: str, column: ColumnCode) -> list[str]:
    """Return the fields that the column names, or else the samples' content: all but the label and other columns."""
    if column.fields is None:
        left_out = {stack.descriptor.naming.label_field, *stack.record.columns}
        return sorted(stack.features.keys() - left_out)
    for field in column.fields:
        if field == name or field not in (*stack.features, KEY_FIELD, SPLIT):
            raise UsageError(
                f"Nothing was changed: the column {name!r} takes the field {field!r}, and the archive's are "
                f"{', '.join(other for other in stack.features if other != name)}. Correct its `fields`."
            )
    return column.fields


def _write_column(
    stack: Stack,
    name: str,
    column: ColumnCode,
    wanted: ColumnRecord,
    cache: Staged | None,
    changed_columns: Collection[str],
) -> ColumnCounts:
    """Add the layers that give a value to each sample that lacks a current one.

    The first sample with each distinct input goes into one layer, and its duplicates then copy its value into another.
    """
    import numpy as np

    survey = _survey(stack.staged(), stack.crypto, name, wanted.inputs)
    is_current = stack.record.columns.get(name) == wanted and set(changed_columns).isdisjoint(wanted.inputs)
    positions = np.flatnonzero(~survey.has_value) if is_current else np.arange(len(survey.digests))
    if not len(positions):
        return ColumnCounts(0, len(survey.digests))
    _, first_places, places = np.unique(survey.digests[positions], return_index=True, return_inverse=True)
    first_of_each = positions[first_places[places]]
    is_first = first_of_each == positions
    origins = _origins_in(cache, stack.crypto, name, wanted.inputs, survey.digests[positions[is_first]])
    earlier_layers = list(stack.layers)
    writer = _ColumnWriter(stack, name, column, wanted, survey)
    kind, count = writer.add_layer("column", positions[is_first], origins, cache)
    if is_current:
        stack.contents.add_field(name, kind, count)
    else:
        stack.contents.fields[name] = kind, count
    if not is_first.all():
        _, count = writer.add_layer("duplicates", positions[~is_first], first_of_each[~is_first], stack.staged())
        stack.contents.add_field(name, "null", count)
    if not is_current:
        # Every sample has a new value, so the layers that held nothing but the old values can go.
        superseded = [layer for layer in earlier_layers if layer.field_sets == [[name]]]
        stack.layers[:] = [layer for layer in stack.layers if not any(layer is other for other in superseded)]
    stack.record.columns[name] = wanted
    computed = int((origins == COMPUTED).sum())
    return ColumnCounts(computed, len(survey.digests) - computed)


class _ColumnWriter:
    """Adds layers of one column's values to the stack."""

    def __init__(self, stack: Stack, name: str, column: ColumnCode, wanted: ColumnRecord, survey: _Survey) -> None:
        self._stack = stack
        self._name = name
        self._column = column
        self._wanted = wanted
        self._survey = survey

    def add_layer(
        self, verb: str, positions: "NDArray[Any]", origins: "NDArray[Any]", cache: Staged | None
    ) -> tuple[str, int]:
        """Add a layer for the samples at `positions`. Return the type of its values, and how many are not None."""
        name = self._name
        staged = self._stack.staged()
        in_shared_file = self._survey.in_shared_file
        batch_size = self._column.batch_size
        batches_a_shard = max(min(len(positions) // _SHARDS_WANTED, _MOST_ROWS_A_SHARD) // batch_size, 1)
        rows_a_shard = batches_a_shard * batch_size
        staged_version = staged.version
        shards: list[Shard] = []
        for start in range(0, len(positions), rows_a_shard):
            own = positions[start : start + rows_a_shard]
            own_origins = origins[start : start + rows_a_shard]
            spec = ColumnRows(
                name=name,
                column=self._column,
                inputs=self._wanted.inputs,
                staged=staged,
                positions=own.tolist(),
                origins=own_origins.tolist(),
                cache=cache,
                in_shared_file=own[in_shared_file[own]].tolist(),
            )
            version = version_of(staged_version, self._wanted, spec.positions)
            # The progress of a build is measured in its source's bytes.
            size = int(self._survey.sizes[own].sum())
            shards.append(Shard(f"{name}-{len(shards):05}", layer_rows.KIND, None, size, version, spec))
        with self._stack.opened() as index:
            slot_at = index.dropped.other_at
        rows = (
            (slot_at(position), [VALUES, name] if in_shared_file[position] else [name])
            for position in positions.tolist()
        )
        step = f"{verb}-{signature_of(name)[:12]}"
        return self._stack.add_values(step, shards, rows, self._column.workers).fields[name]


def _origins_in(
    cache: Staged | None, crypto: Crypto, name: str, inputs: list[str], digests: "NDArray[Any]"
) -> "NDArray[Any]":
    """Return, for each digest, the position of a sample of `cache` that has those inputs and a value, or COMPUTED."""
    import numpy as np

    origins = np.full(len(digests), COMPUTED)
    if cache is None:
        return origins
    survey = _survey(cache, crypto, name, inputs)
    positions = np.flatnonzero(survey.has_value)
    if len(positions):
        known, first_places = np.unique(survey.digests[positions], return_index=True)
        places = np.minimum(np.searchsorted(known, digests), len(known) - 1)
        is_known = known[places] == digests
        origins[is_known] = positions[first_places[places[is_known]]]
    return origins


def _survey(staged: Staged, crypto: Crypto, name: str, inputs: list[str]) -> _Survey:
    """Go through an archive's index, and through those of its plain values that are inputs. No media is fetched."""
    import numpy as np

    digests = bytearray()
    has_value = []
    in_shared_file = []
    sizes = []
    with staged.opened(crypto) as index:
        fields = [field for field in (*inputs, name) if field in index.contents.fields]
        access = ArchiveAccess(index.storage, index, None, fields, decode=False)
        described = index.describe()
        for batch in batches_of(range(index.contents.totals.samples)):
            for sample, row in zip(islice(described, len(batch)), access.rows(batch, fields, media=False), strict=True):
                files = {file.field: file for file in sample.files}
                row[SPLIT] = sample.split
                hasher = blake3()
                size = 0
                for field in inputs:
                    is_file = field in files and is_media(files[field].kind)
                    content = files[field].own_digest if is_file else values.encode_values({"": row.get(field)})
                    hasher.update(len(content).to_bytes(8) + content)
                    size += files[field].size if is_file else len(content)
                digests += hasher.digest(_DIGEST_BYTES)
                sizes.append(size)
                is_plain = row.get(name) is not None
                has_value.append(is_plain or (name in files and is_media(files[name].kind)))
                in_shared_file.append(is_plain and name not in files)
    return _Survey(
        np.frombuffer(digests, f"S{_DIGEST_BYTES}"), np.array(has_value), np.array(in_shared_file), np.array(sizes)
    )
