"""Setting some samples' values, as one layer. Every value is checked before anything is written."""

import difflib
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3

from nra_reader.batching import batched_by_size
from nra_reader.errors import BadValue, UsageError
from nra_reader.field_types import objects, type_of
from nra_reader.field_types.maps import picture_field_among
from nra_reader.files import opened
from nra_reader.format import values
from nra_reader.format.records import KEY_FIELD, VALUES, Entry, File
from nra_reader.format.safetensors_header import read_tensors
from nra_reader.limits import MiB
from nra_reader.reading.archive_access import ArchiveAccess
from nra_reader.reading.columns import SPLIT
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.units import counted
from nra_writer.edit_record import RECORD
from nra_writer.pipeline.changes import Updates
from nra_writer.pipeline.edits.stack import Stack, batches_of, fields_with_values
from nra_writer.pipeline.edits.values import ValueChecker, is_same_value, type_of_value
from nra_writer.pipeline.marks import Matcher
from nra_writer.pipeline.staged import carried_over, plain_values
from nra_writer.pipeline.state.receipts import hash_of_file
from nra_writer.pipeline.tasks import layer_rows
from nra_writer.sample import Blob, Sample
from nra_writer.sources.base import Shard, some_of
from nra_writer.usercode.values import file_at

# A function that says whether a key may be missing from the archive.
MayBeGone = Callable[[str], bool]
_SHARD_BYTES = 8 * MiB
_SHARD_ROWS = 4096
# New bytes do not show that they are of these kinds.
_KINDS_OF_ANY_BYTES = ("binary", "weights")
_INDEX_COLUMNS = {"column_1", "Unnamed: 0", "__index_level_0__"}


class Updated(NamedTuple):
    """What an update has changed."""

    samples: int
    # For each column, how many samples lost their value because one of its inputs changed.
    cleared: dict[str, int]


class _Row(NamedTuple):
    slot: int
    sample: Sample
    replaced: list[str]


def positions_of(index: LayeredIndex, keys: Sequence[str], origin: str, may_be_gone: MayBeGone) -> dict[str, int]:
    """Return the position of each key. Raise for keys that no sample has, unless they may be gone."""
    found = dict(zip(keys, index.find_keys(keys), strict=True))
    unknown = [key for key, position in found.items() if position is None and not may_be_gone(key)]
    if unknown:
        (example,) = index.entries([0])
        raise UsageError(
            f"Nothing was changed: {origin} has {counted(len(unknown), 'key')} that no sample has: "
            f"{some_of([repr(key) for key in unknown])}. A key is a sample's {KEY_FIELD}, such as {example.key!r}."
        )
    return {key: position for key, position in found.items() if position is not None}


def as_meant(index: LayeredIndex, keys: Sequence[str]) -> list[str]:
    """Return each key once, without the white space around it unless a sample has the key just as it was typed."""
    padded = [key for key in keys if key != key.strip()]
    exact = {key for key, position in zip(padded, index.find_keys(padded), strict=True) if position is not None}
    return list(dict.fromkeys(key if key in exact else key.strip() for key in keys))


def require_field_name(name: Any) -> None:
    """Raise unless a new field can have this name."""
    if not isinstance(name, str) or not name.isprintable() or name in ("", KEY_FIELD, SPLIT, RECORD) or "/" in name:
        raise UsageError(f"{name!r:.60} cannot name a column. Choose some printable text, with no slash.")


def update(stack: Stack, step: str, updates: Updates, may_be_gone: MayBeGone, skipped: Collection[str]) -> Updated:
    """Add the layer that holds these values, unless all are as they were. The samples `skipped` are left alone."""
    with stack.opened() as index:
        positions = positions_of(index, list(updates.values), updates.origin, may_be_gone)
        maker = _RowMaker(stack, index, updates)
        wanted = sorted(position for key, position in positions.items() if key not in skipped)
        rows = [row for batch in batches_of(wanted) for row in maker.rows_at(batch)]
    if rows:
        stack.add_values(
            step, _shards_of(step, [row.sample for row in rows]), [(row.slot, row.replaced) for row in rows]
        )
        new_names = dict.fromkeys(name for name, _ in maker.gained if name not in stack.contents.fields)
        stack.record.given += new_names
        for (name, kind), count in maker.gained.items():
            stack.contents.add_field(name, kind, count)
    return Updated(len(rows), dict(maker.cleared))


class _RowMaker:
    """Turns the new values of some samples into the rows of a layer."""

    def __init__(self, stack: Stack, index: LayeredIndex, updates: Updates) -> None:
        self._index = index
        self._updates = updates
        self._record = stack.record
        self._features = stack.features
        self._purged = Matcher(stack.purged_marks) if stack.purged_marks else None
        names = list(dict.fromkeys(name for new in updates.values.values() for name in new))
        # pandas saves a table's index as a first column, with no name or with one of these.
        self._ignored = {KEY_FIELD, *(_INDEX_COLUMNS - self._features.keys() if updates.are_cells else ())}
        names = [name for name in names if name not in self._ignored]
        self._checkers = {name: self._checker_for(name) for name in names if name != SPLIT}
        self._old_names = [name for name in names if name == SPLIT or name in self._features]
        self._access = ArchiveAccess(index.storage, index, None, None, decode=False)
        # By field and type, how many more samples have a value than before.
        self.gained: Counter[tuple[str, str]] = Counter()
        self.cleared: Counter[str] = Counter()

    def rows_at(self, positions: Sequence[int]) -> Iterable[_Row]:
        """Yield the row of each sample at these positions that really changes."""
        index = self._index
        entries = index.entries(positions)
        old_rows = self._access.rows(positions, self._old_names, media=True)
        shared_values = plain_values(index, entries, only_shared=True)
        had_values = fields_with_values(index, entries)
        for position, entry, old, shared, had in zip(
            positions, entries, old_rows, shared_values, had_values, strict=True
        ):
            changed = self._changed_values(entry, old)
            if not changed:
                continue
            new_sample = Sample(entry.key, None, shared | changed)
            if self._purged and self._purged.verdict(new_sample, index.label_field) == "marked":
                raise UsageError(f"Nothing was changed: the new values of {entry.key!r} are those of a purged sample.")
            self._require_maps_still_fit(entry, changed, old, had)
            if objects.FIELD in changed:
                # The source's own annotation would still tell of the old boxes.
                annotations = (name for name in had if self._features[name].get("role") == "annotation")
                changed = dict.fromkeys(sorted(annotations)) | changed
            for name in self._record.computed_from(changed):
                if name in had:
                    changed[name] = None
                    self.cleared[name] += 1
            for name, value in changed.items():
                self.gained[name, type_of_value(value)] += (value is not None) - (name in had)
            replaced = sorted(changed)
            # A reader takes a row's one plain value for its one field. Any other row has all of the plain values.
            if len(changed) > 1 or not shared.keys().isdisjoint(changed):
                replaced = [VALUES, *replaced]
                changed = carried_over(shared) | changed
            yield _Row(
                index.dropped.other_at(position), Sample(entry.key, None, _with_own_ids(entry, changed)), replaced
            )

    def _checker_for(self, name: str) -> ValueChecker:
        """Return the checker of a field's new values. Raise if there is no such field, and none may be added."""
        if name not in self._features:
            if not self._updates.may_add_fields:
                near = difflib.get_close_matches(str(name), self._features, n=1)
                advice = f"Did you mean {near[0]!r}?" if near else "A new field is added with `columns`."
                raise UsageError(
                    f"Nothing was changed: {self._updates.origin} sets {name!r}, and the archive's fields are "
                    f"{', '.join(self._features)}. {advice}"
                )
            require_field_name(name)
        stored_type, _ = self._index.contents.fields.get(name, ("null", 0))
        feature = self._features.get(name, {"type": stored_type})
        return ValueChecker(name, feature, stored_type, are_cells=self._updates.are_cells)

    def _changed_values(self, entry: Entry, old: dict[str, Any]) -> dict[str, Any]:
        """Return those of a sample's new values that differ from its old ones, as a Sample holds them."""
        key = entry.key
        old_files = {file.field: file for file in entry.files}
        changed = {}
        for name, value in self._updates.values[key].items():
            refusal = f"Nothing was changed: {self._updates.origin} cannot set the {name} of {key!r}"
            if name == SPLIT and value != old[SPLIT]:
                raise UsageError(f"{refusal}, since a sample stays in its split. Drop it, and append it to the other.")
            if name == SPLIT or name in self._ignored:
                continue
            try:
                if name in old_files and old_files[name].kind in _KINDS_OF_ANY_BYTES:
                    value = _as_file_like(old_files[name], key, value)
                stored = self._checkers[name].stored(key, value, old.get(name))
            except ValueError as error:
                advice = ""
                if self._features.get(name, {}).get("names"):
                    under_field = "" if name == self._index.label_field else f", as a dict with the key {name!r}"
                    advice = f" Add a class with `new_classes`{under_field}."
                raise UsageError(f"{refusal}: {error}.{advice}") from None
            if is_same_value(stored, old.get(name)):
                continue
            if name in self._record.columns:
                raise UsageError(f"{refusal}, since that column is computed. Change its code or its inputs.")
            changed[name] = stored
        moved = [name for name in changed if name in self._record.segment_times]
        if moved and any(file.kind in ("audio", "video") and file.field not in changed for file in entry.files):
            raise UsageError(
                f"Nothing was changed: {self._updates.origin} cannot set the {moved[0]} of {key!r}, since its segment "
                "was cut by that time. Correct the source and pack it again."
            )
        return changed

    def _require_maps_still_fit(
        self, entry: Entry, changed: dict[str, Any], old: dict[str, Any], had: set[str]
    ) -> None:
        """Raise if a sample gets a picture of another size, and keeps boxes or masks that were drawn on the old one."""
        from nra_reader.media.image_check import shape_of_picture

        images = [file.field for file in entry.files if file.kind == "image"]
        picture = picture_field_among(images)
        if picture is None or type(changed.get(picture)) is not Blob:
            return
        followers = [name for name in had if type_of(self._features[name]).follows_picture or name in images]
        staying = [name for name in followers if name not in changed and name not in self._record.columns]
        try:
            is_same_size = shape_of_picture(changed[picture].content).upright == shape_of_picture(old[picture]).upright
        except BadValue:
            # The check of the layer refuses a picture that is damaged.
            return
        if staying and not is_same_size:
            raise UsageError(
                f"Nothing was changed: the new {picture} of {entry.key!r} has another size, so its "
                f"{sorted(staying)[0]!r} would no longer fit it. Set that too."
            )


def _as_file_like(old: File, key: str, value: Any) -> Any:
    """Return bytes or a path as a file of the kind and the name of the one that it replaces, whatever its size.

    Raise ValueError if the path cannot be read, or if weights are damaged.
    """
    if isinstance(value, os.PathLike):
        try:
            value = file_at(value).content
        except OSError as error:
            raise ValueError(f"{error.filename}: {error.strerror}") from None
    if not isinstance(value, bytes | Path):
        return value
    if old.kind == "weights":
        with opened(value) as file:

            def read(offset: int, size: int) -> bytes:
                file.seek(offset)
                return file.read(size)

            read_tensors(read, file.seek(0, os.SEEK_END))
    return Blob(old.kind, old.id(key), value)


def _with_own_ids(entry: Entry, fields: dict[str, Any]) -> dict[str, Any]:
    """Return a row's fields with each file named as the one that it replaces, or else after its field."""
    old_ids = {file.field: file.id(entry.key) for file in entry.files}
    for name, value in fields.items():
        if type(value) is Blob and value.id != old_ids.get(name):
            stem = old_ids[name].rpartition(".")[0] if name in old_ids else ""
            value.id = f"{stem or f'{entry.key}.{name}'}.{value.id.rpartition('.')[2]}"
    return fields


def _shards_of(step: str, rows: list[Sample]) -> list[Shard]:
    """Return shards that carry these rows. A shard's version is a hash of its rows, so a killed edit resumes."""
    shards: list[Shard] = []
    encoded = ((row, _encoded(row)) for row in rows)
    for batch in batched_by_size(encoded, lambda pair: len(pair[1]), _SHARD_BYTES, _SHARD_ROWS):
        content = b"".join(content for _, content in batch)
        spec = layer_rows.GivenRows([row for row, _ in batch])
        name = f"{step}-{len(shards):05}"
        shards.append(Shard(name, layer_rows.KIND, None, len(content), blake3(content).hexdigest(16), spec))
    return shards


def _encoded(row: Sample) -> bytes:
    """Return bytes that differ for any two rows that differ."""
    pieces = [values.encode_values({row.key: list(row.fields)})]
    for value in row.fields.values():
        if type(value) is not Blob:
            pieces.append(values.encode_array(value) if values.is_array(value) else values.encode_values({"": value}))
        elif isinstance(value.content, bytes):
            pieces += [value.id.encode(), value.content]
        else:
            pieces += [value.id.encode(), str(hash_of_file(value.content)).encode()]
    return b"".join(pieces)
