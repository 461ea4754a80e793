"""The layers of an edited archive, each open as the archive that it is, and the reader of all their blocks."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from nra_reader.format.crypto import Crypto
from nra_reader.format.head import Head, damaged, parse_head, volume_name
from nra_reader.format.records import Entry, Extent, File, Layer
from nra_reader.format.shared import SHARED
from nra_reader.limits import MiB
from nra_reader.reading.content import Content, HeldExtent
from nra_reader.reading.grouped_index import GroupedIndex
from nra_reader.reading.page_reader import PageCache
from nra_reader.reading.paged_index import PagedIndex
from nra_reader.reading.slots import SlotSet
from nra_reader.storage import Storage
from nra_reader.threads import map_ahead

T = TypeVar("T")
R = TypeVar("R")
# Each layer numbers its own volumes. In memory, the layer's number goes above those 32 bits.
_VOLUME_BITS = 32
# The blocks of the layers of values are cached up to this size, so that corrections cost no request a sample.
CACHED_VALUE_BYTES = 32 * MiB
_LARGEST_CACHED_BLOCK = 64 * 1024
_LAYERS_AT_ONCE = 32


class OpenLayer:
    """One layer. It holds either whole samples, from the slot `first` on, or values for the samples in `slots`."""

    def __init__(self, storage: Storage, crypto: Crypto, record: Layer, number: int, first: int) -> None:
        head = parse_head(record.head, record.size, storage.address)
        if not isinstance(head, Head) or head.layered:
            raise damaged(storage.address, "one of its layers is of the wrong kind")
        index_class = GroupedIndex if head.grouped else PagedIndex
        self.name = volume_name(head.digest)
        self.index = index_class(storage, head, crypto, self.name, record.descriptor)
        self.record = record
        self.number = number
        self.first = first
        self.rows = record.descriptor.contents.totals.samples
        self.slots = SlotSet(record.slots)
        self.holds_values = bool(record.slots)
        # Every field whose files some row replaces.
        self.fields = frozenset(field for fields in record.field_sets for field in fields)

    def is_sound(self, slot_count: int) -> bool:
        """Return whether a layer of values names a slot and a set of fields for each of its rows."""
        record = self.record
        names_each_set = len(record.replaced) == len(record.slots)
        names_each_set &= all(number < len(record.field_sets) for number in record.replaced)
        return names_each_set and len(self.slots) == self.rows and self.slots.is_within(slot_count)

    def row_of(self, slot: int) -> tuple[int, list[str]] | None:
        """Return the row that has values for a slot and the fields that it replaces, or None if there is none."""
        found = self.slots.find(slot)
        if found is None:
            return None
        row, span_number = found
        return row, self.record.field_sets[self.record.replaced[span_number]]

    def entries(self, rows: Sequence[int]) -> list[Entry]:
        """Return the entries of these rows, with extents that `LayeredContent` can read."""
        entries = self.index.entries(rows)
        if not self.number or self.index.head.grouped:
            return entries
        return [Entry(entry.key, entry.label, list(map(self._renumbered, entry.files))) for entry in entries]

    def files(self) -> list[tuple[bytes, int]]:
        """Return the digest and the size of each file of the layer: its volumes, and then any root file of its own."""
        members = dict.fromkeys([*self.index.members, self.index.itself])
        return [(member.volume.digest, member.volume.size) for member in members]

    def _renumbered(self, file: File) -> File:
        above = self.number << _VOLUME_BITS
        extents = [replace(extent, volume=above | extent.volume) for extent in file.extents]
        return replace(file, extents=extents)


class LayeredContent(Content):
    """The blocks of all the layers of an archive, read in one round of requests."""

    def __init__(self, storage: Storage, crypto: Crypto, layers: Sequence[OpenLayer]) -> None:
        # A layer of several volumes has to fetch its list of them.
        side_by_side(
            storage, lambda layer: layer.index.content, (layer for layer in layers if layer.index.head.volumes)
        )
        files = {
            layer.number << _VOLUME_BITS | number: name
            for layer in layers
            for number, name in layer.index.content.files.items()
        }
        super().__init__(storage, crypto, files)
        self._layers = layers
        self._value_blocks: PageCache[bytes] = PageCache(CACHED_VALUE_BYTES)

    def read(self, extents: Sequence[Extent]) -> list[bytes]:
        """Return the bytes of each extent. Those of grouped rows, which carry their bytes, may lie among the others."""
        stored = iter(super().read([extent for extent in extents if type(extent) is not HeldExtent]))
        return [extent.content if isinstance(extent, HeldExtent) else next(stored) for extent in extents]

    def open_blocks(self, extents: list[Extent]) -> list[bytes]:
        """Return the content of each extent's block, and cache the small blocks of the layers of values."""
        cached = [self._value_blocks.get((extent.volume, extent.offset)) for extent in extents]
        missing = [extent for extent, block in zip(extents, cached, strict=True) if not _reaches(block, extent)]
        fetched = iter(super().open_blocks(missing))
        blocks = []
        for extent, block in zip(extents, cached, strict=True):
            if block is None or not _reaches(block, extent):
                block = next(fetched)
                if self._layers[extent.volume >> _VOLUME_BITS].holds_values and len(block) <= _LARGEST_CACHED_BLOCK:
                    self._value_blocks.put((extent.volume, extent.offset), block, len(block))
            blocks.append(block)
        return blocks

    def located(self, extents: list[Extent]) -> list[Extent]:
        """Return the extents, with each block that a layer's volumes share looked up in that layer's own table."""
        located = list(extents)
        shared_by_layer: dict[int, list[int]] = {}
        for place, extent in enumerate(extents):
            if extent.volume & SHARED == SHARED:
                shared_by_layer.setdefault(extent.volume >> _VOLUME_BITS, []).append(place)
        for number, places in shared_by_layer.items():
            own_extents = [replace(extents[place], volume=SHARED) for place in places]
            for place, extent in zip(places, self._layers[number].index.content.located(own_extents), strict=True):
                located[place] = replace(extent, volume=number << _VOLUME_BITS | extent.volume)
        return located


def side_by_side(storage: Storage, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `work(item)` for each item. From a server they run at once, so that layers add no round trips."""
    items = list(items)
    if not storage.remote or len(items) < 2:
        return list(map(work, items))
    return list(map_ahead(work, items, min(len(items), _LAYERS_AT_ONCE), ahead=len(items)))


def _reaches(block: bytes | None, extent: Extent) -> bool:
    """Return whether a block was unpacked as far as the extent needs."""
    return block is not None and len(block) >= extent.start + extent.size
