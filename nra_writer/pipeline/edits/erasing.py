"""Writing an edited archive again without some samples. Only the layers that hold anything of theirs are written."""

from bisect import bisect_left
from collections.abc import Collection, Mapping
from pathlib import Path

import nra_reader
from nra_reader.progress import OnProgress
from nra_reader.reading.layers import OpenLayer
from nra_reader.reading.slots import spans_of
from nra_reader.storage.members import member_address
from nra_writer.pipeline.edits.editor import EditSummary, finish
from nra_writer.pipeline.edits.stack import LayerStore, stack_over, with_rows
from nra_writer.pipeline.interfaces import Built
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.pipeline.subtraction import without_samples


def without_slots(
    address: str,
    slots: Collection[int],
    store: LayerStore,
    work: Path,
    checksums: Mapping[str, str],
    workers: int | None,
    on_progress: OnProgress,
) -> Built:
    """Take the samples in these slots, dropped or not, out of every layer, and write the root over what is left.

    The arguments are as for `without_samples`. Of the result's volumes, only the new ones have a checksum.
    """
    erased = sorted(slots)
    with nra_reader.open(address) as archive:
        stack = stack_over(archive, address, store, WorkFolder(work), workers, on_progress)
    with stack.opened() as index:
        positions = map(index.dropped.position_among_others, erased)
        stack.drop([position for position in positions if position is not None])
        layers = []
        for layer in index.layers:
            rows = _rows_in(layer, erased)
            if len(rows) == layer.rows:
                continue
            record = layer.record
            if rows:
                _, built = without_samples(
                    member_address(address, layer.name),
                    [entry.key for entry in layer.index.entries(rows)],
                    store,
                    stack.work.edits / layer.name,
                    name=stack.manifest.name,
                    checksums=checksums,
                    workers=workers,
                    on_progress=on_progress,
                )
                record = stack.send(built)
            if layer.holds_values:
                staying = [(slot, layer.row_of(slot)) for slot in layer.slots if slot not in slots]
                record = with_rows(record, [(_moved(slot, erased), found[1]) for slot, found in staying if found])
            layers.append(record)
        stack.descriptor.dropped = spans_of(_moved(slot, erased) for slot in index.dropped if slot not in slots)
    stack.layers[:] = layers
    # The earlier roots list the layers as they were.
    stack.descriptor.earlier_roots = []
    stack.count_samples()
    return finish(stack, EditSummary(), stack.work.edited_root)


def _rows_in(layer: OpenLayer, slots: list[int]) -> list[int]:
    """Return the rows that a layer has for these slots."""
    if layer.holds_values:
        return [found[0] for found in map(layer.row_of, slots) if found]
    return [slot - layer.first for slot in slots if 0 <= slot - layer.first < layer.rows]


def _moved(slot: int, erased: list[int]) -> int:
    """Return the number that a slot has once the `erased` slots are gone."""
    return slot - bisect_left(erased, slot)
