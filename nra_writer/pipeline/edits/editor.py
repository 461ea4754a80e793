"""One edit, from the changes that it asks for to its root file. Whoever starts it then commits that file."""

import time
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msgspec import convert, field
from msgspec.structs import asdict, replace

from nra_reader.format.described import Described
from nra_reader.format.records import Totals
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.units import counted, format_duration, format_size
from nra_writer.pipeline.changes import Changes
from nra_writer.pipeline.edits.appends import append
from nra_writer.pipeline.edits.columns import Cache, add_column, require_column_names
from nra_writer.pipeline.edits.stack import Stack
from nra_writer.pipeline.edits.updates import MayBeGone, as_meant, positions_of, update
from nra_writer.pipeline.interfaces import Built, Summary
from nra_writer.pipeline.plan import Plan
from nra_writer.quality.duplicates.counts import count_among, describe_duplicates
from nra_writer.quality.duplicates.edited import comparable


class EditSummary(Summary):
    """What an edit did. The counts of a Summary are those of the whole archive after it."""

    updated: int = 0
    # The samples that this edit dropped.
    removed: int = 0
    appended: int = 0
    # By column: the samples that its code was called for, and those whose value was known.
    computed: dict[str, int] = field(default_factory=dict)
    kept: dict[str, int] = field(default_factory=dict)
    # By column: the samples that are left with no value, because one of its inputs changed.
    cleared: dict[str, int] = field(default_factory=dict)
    # The bytes of the files that the edit wrote.
    new_bytes: int = 0
    # The summary of the appended source's own build.
    source: Summary | None = None

    @property
    def changes(self) -> list[str]:
        """A line for each thing that the edit did."""
        counts = (("Updated", self.updated), ("Dropped", self.removed), ("Appended", self.appended))
        lines = [f"{verb} {counted(count, 'sample')}" for verb, count in counts if count]
        for name, count in self.computed.items():
            lines.append(f"Column {name}: {count:,} computed, {self.kept[name]:,} known already")
        for name, count in self.cleared.items():
            lines.append(f"Column {name}: {count:,} cleared, since their inputs changed. Give it in `columns` again.")
        return lines

    def __str__(self) -> str:
        lines = [str(self.source)] if self.source else []
        lines += self.changes
        if not self.new_bytes:
            return "\n".join([*lines, "The archive is as the edit asks already, so nothing was written."])
        splits = ", ".join(f"{name} {count:,}" for name, count in self.splits.items())
        lines.append(
            f"The archive has {counted(self.samples, 'sample')}{f' ({splits})' if splits else ''} in "
            f"{counted(self.layers, 'layer')}. {format_size(self.new_bytes)} was written, "
            f"in {format_duration(self.seconds)}"
        )
        if self.missing:
            lines.append("Samples without a field: " + "; ".join(f"{name}: {n:,}" for name, n in self.missing.items()))
        return "\n".join([*lines, f"Found {describe_duplicates(self.quality)}"])


def apply_changes(
    stack: Stack,
    changes: Changes,
    *,
    source: Plan | None = None,
    cache: Cache | None = None,
    may_be_gone: MayBeGone = lambda key: False,
) -> EditSummary:
    """Update, drop, append the planned `source` and compute the columns, in that order. Return what was done.

    `cache` has values that the columns may take over. `may_be_gone` says which keys need not be in the archive.
    """
    start_time = time.monotonic()
    summary = EditSummary()
    require_column_names(stack, changes.columns)
    with stack.opened() as index:
        to_drop = positions_of(index, as_meant(index, changes.drop), "`drop`", may_be_gone)
    cleared: Counter[str] = Counter()
    # The values that are set for new fields may be those of appended samples.
    corrections = [updates for updates in changes.updates if not updates.may_add_fields]
    new_fields = [updates for updates in changes.updates if updates.may_add_fields]
    for number, updates in enumerate(corrections):
        updated = update(stack, f"update-{number}", updates, may_be_gone, skipped=to_drop)
        summary.updated += updated.samples
        cleared.update(updated.cleared)
    if to_drop:
        stack.drop(list(to_drop.values()), may_empty=source is not None)
        summary.removed = len(to_drop)
    if source:
        summary.source = append(stack, source)
        summary.appended = summary.source.samples
    for number, updates in enumerate(new_fields):
        updated = update(stack, f"values-{number}", updates, lambda key: key in to_drop or may_be_gone(key), skipped=())
        summary.updated += updated.samples
        cleared.update(updated.cleared)
    changed_columns: list[str] = []
    for name, column in changes.columns.items():
        layers = list(stack.layers)
        summary.computed[name], summary.kept[name] = add_column(stack, name, column, cache, changed_columns)
        if stack.layers != layers:
            changed_columns.append(name)
    if changes.dependencies:
        changes.dependencies.require_unchanged()
    summary.cleared = {name: count for name, count in cleared.items() if name not in changes.columns}
    summary.seconds = time.monotonic() - start_time
    return summary


def finish(stack: Stack, summary: EditSummary, root: Path) -> Built:
    """Count the edited archive's files, duplicates and leaks, write its root file at `root`, and sum it all up."""
    start_time = time.monotonic()
    with stack.opened() as index:
        tally = _FileTally(index)
        quality = count_among(comparable(index, tally.samples()))
        stack.contents.totals = tally.totals()
    volumes = stack.write_root(root)
    contents = stack.contents
    size = root.stat().st_size
    counts = asdict(contents.totals) | {"splits": contents.splits, "missing": contents.missing}
    summary = convert(asdict(summary) | counts, EditSummary, from_attributes=True)
    summary.quality = quality
    summary.layers = len(stack.layers)
    summary.volumes = len(volumes)
    summary.archive_bytes = size + sum(volume.size for volume in volumes)
    summary.new_bytes = size + sum(file.size for file in stack.new_files.values())
    summary.seconds += time.monotonic() - start_time
    return Built(root, volumes, summary, None)


class _FileTally:
    """Counts the files of an edited archive's samples, as the search for duplicates goes through them."""

    def __init__(self, index: LayeredIndex) -> None:
        self._index = index
        self._digests = bytearray()
        self._sizes = array("Q")
        self._recordings: set[bytes] = set()

    def samples(self) -> Iterator[Described]:
        """Yield each sample, once its files are counted."""
        for sample in self._index.describe():
            for file in sample.files:
                # A recording counts once, however many segments it has.
                is_later_segment = file.digest in self._recordings
                if file.own_digest != file.digest:
                    self._recordings.add(file.digest)
                self._digests += file.digest[:8]
                self._sizes.append(0 if is_later_segment else file.size)
            yield sample

    def totals(self) -> Totals:
        """Return the archive's totals, once all of its samples have been gone through."""
        import numpy as np

        index = self._index
        stored = Totals()
        for layer in index.layers:
            for name, count in asdict(layer.index.contents.totals).items():
                setattr(stored, name, getattr(stored, name) + count)
        samples = index.contents.totals.samples
        totals = replace(stored, samples=samples, dropped=stored.dropped + len(index.dropped))
        if index.layers[0].index.head.grouped:
            # The files of grouped rows are their groups, so the dropped rows' share of those is estimated.
            return replace(totals, unique_bytes=stored.unique_bytes * samples // index.slot_count)
        sizes = np.array(self._sizes, np.int64)
        _, firsts = np.unique(np.frombuffer(self._digests, np.uint64)[sizes > 0], return_index=True)
        return replace(
            totals,
            files=len(sizes),
            file_bytes=int(sizes.sum()),
            # Files that differ may still share chunks.
            unique_bytes=min(int(sizes[sizes > 0][firsts].sum()), stored.unique_bytes),
            duplicates=int((sizes > 0).sum()) - len(firsts),
        )
