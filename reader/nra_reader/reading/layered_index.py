"""The index of an edited archive, which shows its layers as one list of samples."""

import copy
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from msgspec import structs

from nra_reader.format import names
from nra_reader.format.described import Described, Info, VolumeInfo
from nra_reader.format.head import damaged, volume_name
from nra_reader.format.records import ONE_VALUE, VALUES, Entry, Facts, File, Label, Rejected
from nra_reader.reading import overlay
from nra_reader.reading.layers import CACHED_VALUE_BYTES, LayeredContent, OpenLayer, side_by_side
from nra_reader.reading.overlay import FileFacts
from nra_reader.reading.paged_index import PagedIndex
from nra_reader.reading.slots import SlotSet
from nra_reader.units import format_size

_ENTRIES_A_READ = 8192
# Making the entry of a grouped row takes its bytes, so fewer are made at once.
_GROUPED_ENTRIES_A_READ = 1024
# Past these, compacting would save enough room or enough requests to be worth its time.
_SHARE_WORTH_COMPACTING = 0.2
_LAYERS_WORTH_COMPACTING = 30


class _Rows(NamedTuple):
    """The rows that one layer has for some slots: each row, its slot's place among those, and what it replaces."""

    layer: OpenLayer
    rows: list[int]
    places: list[int]
    replaced: list[list[str]]


class LayeredIndex:
    """An `Index` over the layers that `root` lists. Opening it reads nothing, since the root describes each layer."""

    def __init__(self, root: PagedIndex) -> None:
        self.root = root
        self.storage = root.storage
        self.contents = root.contents
        self.label_field = root.label_field
        self.features = root.features
        self.identity = root.identity
        self.naming = root.descriptor.naming
        self.dropped = SlotSet(root.descriptor.dropped or [])
        self.layers: list[OpenLayer] = []
        self.slot_count = 0
        for number, record in enumerate(root.descriptor.layers or ()):
            layer = OpenLayer(root.storage, root.crypto, record, number, self.slot_count)
            self.layers.append(layer)
            if not layer.holds_values:
                self.slot_count += layer.rows
        self.sample_layers = [layer for layer in self.layers if not layer.holds_values]
        self.value_layers = [layer for layer in self.layers if layer.holds_values]
        self._first_slots = [layer.first for layer in self.sample_layers]
        self._require_sound()
        # These two are filled on first use, and are shared with the copies that `for_fields` makes.
        self._content: list[LayeredContent] = []
        self._moved_files: list[dict[str, int]] = []

    @property
    def content(self) -> LayeredContent:
        if not self._content:
            self._content.append(LayeredContent(self.storage, self.root.crypto, self.layers))
        return self._content[0]

    def for_fields(self, fields: Collection[str]) -> "LayeredIndex":
        """Return this index without the layers of values that have nothing for these fields."""
        narrowed = copy.copy(self)
        narrowed.value_layers = [layer for layer in self.value_layers if not layer.fields.isdisjoint([VALUES, *fields])]
        return narrowed

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        """Return the entry at each position, with every later value laid over it."""
        wanted = self._rows_at(positions)
        fetched = self._entries_of(wanted)
        entries: dict[int, Entry] = {}
        first_labels: dict[int, Label] = {}
        for (layer, _, places, replaced), layer_entries in zip(wanted, fetched, strict=True):
            if not layer.holds_values:
                entries.update(zip(places, layer_entries, strict=True))
                continue
            for place, fields, row in zip(places, replaced, layer_entries, strict=True):
                entry = entries[place]
                self._require_same_sample(entry.key, row.key)
                first_labels.setdefault(place, entry.label)
                entries[place] = overlay.overlaid(entry, row, fields, self.naming)
        for place, first_label in first_labels.items():
            entry = entries[place]
            if entry.label != first_label and first_label is not None:
                entries[place] = overlay.moved_to_class(entry, self._name_of(first_label), self._name_of(entry.label))
        return [entries[place] for place in range(len(positions))]

    def scan(self, start: int, end: int) -> Iterator[Entry]:
        step = _GROUPED_ENTRIES_A_READ if self.layers[0].index.head.grouped else _ENTRIES_A_READ
        for first in range(start, end, step):
            yield from self.entries(range(first, min(first + step, end)))

    def facts_at(self, positions: Sequence[int]) -> list[list[Facts]]:
        """Return, for each position, the recorded facts of each file of the entry that `entries` gives."""

        def read(rows: _Rows) -> list[tuple[Entry, list[Facts]]]:
            return list(zip(rows.layer.entries(rows.rows), rows.layer.index.facts_at(rows.rows), strict=True))

        wanted = self._rows_at(positions)
        samples: dict[int, list[FileFacts]] = {}
        for rows, fetched in zip(wanted, side_by_side(self.storage, read, wanted), strict=True):
            for place, fields, (entry, facts) in zip(rows.places, rows.replaced, fetched, strict=True):
                padded = zip(entry.files, chain(facts, repeat(None)), strict=False)
                files = [FileFacts(file.field, file.kind, file_facts) for file, file_facts in padded]
                if rows.layer.holds_values:
                    kept, taken = overlay.split_files(samples[place], files, entry.label, fields, self.naming)
                    files = kept + taken
                samples[place] = files
        return [[file.facts for file in samples[place]] for place in range(len(positions))]

    def facts_from(self, position: int) -> Iterator[list[Facts]]:
        """Yield the recorded facts of every sample from this position to the end of the archive."""
        end = self.contents.totals.samples
        for first in range(position, end, _GROUPED_ENTRIES_A_READ):
            yield from self.facts_at(range(first, min(first + _GROUPED_ENTRIES_A_READ, end)))

    def find_keys(self, keys: Sequence[str]) -> list[int | None]:
        """Return the position of each sample key, or None where no sample has it or its sample was dropped."""
        positions: list[int | None] = [None] * len(keys)
        found = side_by_side(self.storage, lambda layer: layer.index.find_keys(keys), self.sample_layers)
        # A key comes again only after its sample was dropped, so the last layer that has it decides.
        for layer, rows in zip(self.sample_layers, found, strict=True):
            for place, row in enumerate(rows):
                if row is not None:
                    positions[place] = self.dropped.position_among_others(layer.first + row)
        return positions

    def find_file(self, file_id: str) -> tuple[int, File] | None:
        """Return the position of the sample that owns this file, and the file. Return None if there is no such file."""
        for position in self._possible_owners(file_id):
            (entry,) = self.entries([position])
            for file in entry.files:
                if file.id(entry.key) == file_id:
                    return position, file
        return None

    def describe(self) -> Iterator[Described]:
        """Yield every sample in order, with the size, digest and facts of each of its files."""
        splits = self.root.split_of_each_sample()
        stored = chain.from_iterable(layer.index.describe() for layer in self.sample_layers)
        value_rows = [(layer, layer.index.describe()) for layer in self.value_layers]
        for slot, sample in enumerate(stored):
            for layer, rows in value_rows:
                found = layer.row_of(slot)
                if found:
                    sample = self._described_with(sample, next(rows), replaced=found[1])
            if not self.dropped.find(slot):
                sample.split = next(splits)
                yield sample

    def rejects(self) -> Iterator[Rejected]:
        return chain.from_iterable(layer.index.rejects() for layer in self.sample_layers)

    def files(self) -> list[tuple[bytes, int]]:
        """Return the digest and the size of each file in the archive's folder of volumes, as the root lists them."""
        of_layers = chain.from_iterable(side_by_side(self.storage, OpenLayer.files, self.layers))
        return list(dict.fromkeys([*of_layers, *(self.root.descriptor.earlier_roots or ())]))

    def info(self) -> Info:
        """Return the archive's counts and sizes, with the reasons to compact it if there are any."""
        info = self.root.info_without_volumes()
        info.volumes = [VolumeInfo(volume_name(digest), size) for digest, size in self.files()]
        info.rows = "grouped" if self.layers[0].index.head.grouped else "files"
        info.layers = len(self.layers)
        stored_bytes = sum(layer.index.contents.totals.unique_bytes for layer in self.layers)
        info.superseded_bytes = max(stored_bytes - info.unique_bytes, 0)
        corrections = (layer for layer in self.value_layers if VALUES in layer.fields)
        if info.superseded_bytes > _SHARE_WORTH_COMPACTING * stored_bytes:
            size = format_size(info.superseded_bytes)
            info.reasons_to_compact.append(f"{size} of its content is dropped, replaced or stored twice")
        if info.layers > _LAYERS_WORTH_COMPACTING:
            info.reasons_to_compact.append(f"a reader fetches index pages from each of its {info.layers} layers")
        if sum(layer.index.contents.totals.file_bytes for layer in corrections) > CACHED_VALUE_BYTES:
            info.reasons_to_compact.append("its corrections are too many to cache, so each costs a request")
        return info

    def _require_sound(self) -> None:
        """Raise unless the root's records of the layers agree with each other and with its counts."""
        adds_up = self.slot_count - len(self.dropped) == self.contents.totals.samples
        layers_are_sound = all(layer.is_sound(self.slot_count) for layer in self.value_layers)
        if not (self.sample_layers and adds_up and layers_are_sound and self.dropped.is_within(self.slot_count)):
            raise damaged(self.storage.address, "its layers do not add up to its samples")

    def _require_same_sample(self, sample_key: str, row_key: str) -> None:
        if sample_key != row_key:
            raise damaged(self.storage.address, f"a layer has the values of {row_key!r} for {sample_key!r}")

    def _entries_of(self, wanted: list[_Rows]) -> list[list[Entry]]:
        """Return the entries of each layer's rows, in as few rounds of requests as one layer would take."""
        if self.layers[0].index.head.grouped:
            return side_by_side(self.storage, lambda rows: rows.layer.entries(rows.rows), wanted)
        if self.storage.remote:
            # Making the reader of the blocks fetches each layer's list of volumes, side by side.
            _ = self.content
            self.root.cache_pages_of((rows.layer.index, rows.rows) for rows in wanted)
        return [rows.layer.entries(rows.rows) for rows in wanted]

    def _rows_at(self, positions: Sequence[int]) -> list[_Rows]:
        """Return the rows that make the samples at these positions: first their own, and then each layer's values."""
        slots = list(map(self.dropped.other_at, positions))
        own = [_Rows(layer, [], [], []) for layer in self.sample_layers]
        for place, slot in enumerate(slots):
            rows = own[bisect_right(self._first_slots, slot) - 1]
            rows.rows.append(slot - rows.layer.first)
            rows.places.append(place)
            rows.replaced.append([])
        values = [_Rows(layer, [], [], []) for layer in self.value_layers]
        for rows in values:
            for place, found in enumerate(map(rows.layer.row_of, slots)):
                if found:
                    rows.rows.append(found[0])
                    rows.places.append(place)
                    rows.replaced.append(found[1])
        return [rows for rows in own + values if rows.rows]

    def _described_with(self, sample: Described, row: Described, replaced: list[str]) -> Described:
        """Return a sample's description with that of a row of values laid over it."""
        self._require_same_sample(sample.key, row.key)
        kept, taken = overlay.split_files(sample.files, row.files, row.label, replaced, self.naming)
        taken = [structs.replace(file, kind="json") if file.kind == ONE_VALUE else file for file in taken]
        label = row.label if self.label_field in replaced else sample.label
        return Described(sample.key, sample.split, label, kept + taken)

    def _name_of(self, label: Label) -> str:
        """Return the name of a label's class, as a file's id would spell it."""
        class_names = self.features.get(self.label_field or "", {}).get("names", ())
        if isinstance(label, int) and 0 <= label < len(class_names):
            return str(class_names[label])
        return "unlabelled" if label in (None, -1) else str(label)

    def _possible_owners(self, file_id: str) -> Iterator[int]:
        """Yield the positions of the samples that may own a file, by the cheapest ways of finding them first."""
        ids = dict.fromkeys([file_id, *(file_id.removeprefix(f"{split}/") for split in self.contents.splits)])
        keys = [key for candidate in ids for key in names.keys_that_could_own(candidate)]
        yield from (position for position in self.find_keys(keys) if position is not None)
        for layer in self.sample_layers:
            match = layer.index.find_file(file_id)
            position = self.dropped.position_among_others(layer.first + match[0]) if match else None
            if position is not None:
                yield position
        if not self._moved_files:
            self._moved_files.append(self._list_moved_files())
        if file_id in self._moved_files[0]:
            yield self._moved_files[0][file_id]

    def _list_moved_files(self) -> dict[str, int]:
        """Return the position of each file whose id an edit may have changed, and that does not follow its key."""
        base_fields = {VALUES, *self.layers[0].index.contents.fields}
        slots = {slot for layer in self.value_layers if layer.fields & base_fields for slot in layer.slots}
        all_positions = map(self.dropped.position_among_others, sorted(slots))
        positions = [position for position in all_positions if position is not None]
        return {
            file.name: position
            for position, entry in zip(positions, self.entries(positions), strict=True)
            for file in entry.files
            if not file.follows_key
        }
