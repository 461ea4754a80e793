"""Every sample that an archive's files hold. An edited archive holds more than its readers see."""

from collections.abc import Callable, Iterator, Sequence
from itertools import tee

from nra_reader.format.records import Entry
from nra_reader.reading.archive import Archive
from nra_reader.reading.archive_access import ArchiveAccess
from nra_reader.reading.layered_index import LayeredIndex
from nra_writer.edit_record import record_in
from nra_writer.pipeline.edits.stack import batches_of
from nra_writer.sample import Sample
from nra_writer.sources.archive import samples_of

# A sample's slot, and its index entry. In an archive with no layers, a slot is a position.
_Slotted = tuple[int, Entry]


def stored_samples(archive: Archive, is_wanted: Callable[[Entry], bool]) -> Iterator[tuple[int, Sample]]:
    """Yield the slot and the sample of each wanted entry, without its computed columns.

    A sample that an edit has updated comes twice: as it is, and as its source gave it. A dropped one comes once.
    """
    for access, slotted in _views_of(archive):
        for_slots, for_samples = tee(pair for pair in slotted if is_wanted(pair[1]))
        samples = samples_of(access, (entry for _, entry in for_samples))
        yield from zip((slot for slot, _ in for_slots), samples, strict=True)


def samples_with_keys(archive: Archive, keys: Sequence[str]) -> Iterator[Sample]:
    """Yield the samples that have these keys, or that had them last before they were dropped.

    A sample that an edit has updated comes twice, as in `stored_samples`.
    """
    index = archive.index
    positions = [position for position in index.find_keys(keys) if position is not None]
    yield from samples_of(archive.access, iter(index.entries(positions)))
    if not isinstance(index, LayeredIndex):
        return
    hidden_slots = _hidden_slots(index)
    unfound = list(keys)
    for layer in reversed(index.sample_layers):
        found = dict(zip(unfound, layer.index.find_keys(unfound), strict=True))
        unfound = [key for key, row in found.items() if row is None]
        rows = [row for row in found.values() if row is not None and layer.first + row in hidden_slots]
        access = ArchiveAccess(index.storage, layer.index, None, None, decode=False)
        yield from samples_of(access, iter(layer.index.entries(rows)))


def _views_of(archive: Archive) -> Iterator[tuple[ArchiveAccess, Iterator[_Slotted]]]:
    """Yield the archive as its readers see it, and then what each of its layers of samples hides from them."""
    index = archive.index
    if not isinstance(index, LayeredIndex):
        yield archive.access, enumerate(archive.entries())
        return
    yield (
        archive.access,
        ((index.dropped.other_at(position), entry) for position, entry in enumerate(archive.entries())),
    )
    hidden_slots = sorted(_hidden_slots(index))
    for layer in index.sample_layers:
        access = ArchiveAccess(index.storage, layer.index, None, None, decode=False)
        for slots in batches_of([slot for slot in hidden_slots if 0 <= slot - layer.first < layer.rows]):
            yield access, zip(slots, layer.index.entries([slot - layer.first for slot in slots]), strict=True)


def _hidden_slots(index: LayeredIndex) -> set[int]:
    """Return the slots of the samples that were dropped, or that have new values other than computed ones."""
    columns = record_in(index.features).columns.keys()
    corrections = (layer for layer in index.value_layers if not layer.fields <= columns)
    return {*index.dropped, *(slot for layer in corrections for slot in layer.slots)}
