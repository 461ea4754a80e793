"""Groups of duplicate samples, and which of them cross splits or disagree on labels.

A group is known by the position of its first sample, and a set of groups is a mask over positions.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from nra_writer.quality.duplicates.matches import Components
from nra_writer.quality.duplicates.sample_stats import SampleStats
from nra_writer.quality.duplicates.stats_table import Codes, Mask, Positions, StatsTable

# About how many digests are sorted at once.
_PARTITION = 2_000_000


class Groups:
    """The samples of some stats files, grouped by equal digests and then by similar image fingerprints."""

    def __init__(self, all_stats: Sequence[SampleStats]) -> None:
        self.table = StatsTable(all_stats)
        # For each sample, the position of the first sample with the same bytes.
        self.exact_firsts = _exact_firsts(self.table)
        # For each sample, the position of the first sample with the same bytes or the same photo.
        self.firsts = self.exact_firsts
        # The images that look so alike, as filled-in forms do, that copies among them cannot be told.
        self.lookalikes: Positions = np.empty(0, np.int64)
        if self.table.fingerprinted > 1:
            from nra_writer.quality.duplicates.lookalikes import separate_lookalikes
            from nra_writer.quality.duplicates.search import near_firsts

            self.firsts = near_firsts(self.table, self.exact_firsts)
            self.lookalikes = separate_lookalikes(self.table, self.exact_firsts, self.firsts)
        # `join` replaces `firsts`, while this keeps the groups as the digests and fingerprints alone make them.
        self.fingerprint_firsts = self.firsts

    def join(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Merge the groups of each pair of positions.

        Call this before asking about the groups, as the answers are cached.
        """
        components = Components()
        for one, other in pairs:
            components.join(self.firsts.item(one), self.firsts.item(other))
        merged = list(components.parents)
        if merged:
            new_firsts = np.arange(self.table.samples, dtype=np.uint32)
            new_firsts[merged] = [components.first(first) for first in merged]
            self.firsts = new_firsts[self.firsts]

    @cached_property
    def exact(self) -> Mask:
        """A mask of the groups whose samples hold the same bytes.

        These groups go by `exact_firsts`, and those of the other masks by `firsts`.
        """
        mask = self._no_groups()
        for span, _ in self.table:
            firsts = self.exact_firsts[span]
            mask[firsts[firsts != np.arange(span.start, span.stop)]] = True
        return mask

    @cached_property
    def near(self) -> Mask:
        """A mask of the groups that hold one photo or text in more than one form."""
        mask = self._no_groups()
        for span, _ in self.table:
            firsts = self.firsts[span]
            mask[firsts[firsts != self.exact_firsts[span]]] = True
        return mask

    @cached_property
    def leaks(self) -> Mask:
        """A mask of the groups whose samples lie in more than one split."""
        return self._disagreeing(self.table.splits())

    @cached_property
    def label_conflicts(self) -> Mask:
        """A mask of the groups whose samples have different labels."""
        return self._disagreeing(self.table.labels())

    def counts(self) -> dict[str, int]:
        """Return the number of groups of each kind, of the samples that they involve, and of the images compared.

        A redundant sample is any but the first of its group. A leaked sample is any in a group that crosses splits.
        """
        redundant = leaked = 0
        for span, _ in self.table:
            redundant += int(np.count_nonzero(self.firsts[span] != np.arange(span.start, span.stop)))
            leaked += int(np.count_nonzero(self.leaks[self.firsts[span]]))
        # Counts stored by an earlier release lack these two, and so do not claim a search that it never made.
        searched = {"mirror_searched": self.table.fingerprinted, "lookalikes": len(self.lookalikes)}
        return {
            "exact_groups": int(self.exact.sum()),
            "near_groups": int(self.near.sum()),
            "leaks": int(self.leaks.sum()),
            "label_conflicts": int(self.label_conflicts.sum()),
            "redundant_samples": redundant,
            "leaked_samples": leaked,
            "fingerprinted": self.table.fingerprinted,
        } | {name: count for name, count in searched.items() if count}

    def members(self) -> dict[str, list[list[int]]]:
        """Return, for each kind of group, the positions of each group's members, in the archive's order."""
        return {
            "exact_groups": _members(self.exact, self.exact_firsts),
            "near_groups": _members(self.near, self.firsts),
            "leaks": _members(self.leaks, self.firsts),
            "label_conflicts": _members(self.label_conflicts, self.firsts),
        }

    def _disagreeing(self, column: Codes) -> Mask:
        """Return a mask of the groups whose members have different codes in a column. The code 0, none, is ignored."""
        mask = self._no_groups()
        # Each group remembers the code of one member, and every other member is compared with that.
        group_codes = np.zeros(self.table.samples, np.uint32)
        for span, all_codes in column:
            has_code = all_codes != 0
            firsts = self.firsts[span][has_code]
            codes = all_codes[has_code]
            unseen = group_codes[firsts] == 0
            group_codes[firsts[unseen]] = codes[unseen]
            mask[firsts[group_codes[firsts] != codes]] = True
        return mask

    def _no_groups(self) -> Mask:
        return np.zeros(self.table.samples, bool)


def _members(group_mask: Mask, firsts: Positions) -> list[list[int]]:
    """Return the positions of the members of each group in the mask. `firsts` gives each sample's group."""
    groups: dict[int, list[int]] = {}
    positions = np.flatnonzero(group_mask[firsts])
    for position, first in zip(positions.tolist(), firsts[positions].tolist(), strict=True):
        groups.setdefault(first, []).append(position)
    return list(groups.values())


def _exact_firsts(table: StatsTable) -> Positions:
    """Return, for each sample, the position of the first sample with the same digest, which may be its own.

    The digests are sorted one partition at a time, to bound the memory.
    """
    firsts = np.arange(table.samples, dtype=np.uint32)
    partitions = -(-table.samples // _PARTITION)
    for partition in range(partitions):
        # The repeats within each stats file are removed first, so that one huge group cannot swell its partition.
        distinct = [_point_to_first(firsts, *of_one_file) for of_one_file in _partition(table, partition, partitions)]
        digests, positions = (np.concatenate(column) for column in zip(*distinct, strict=True))
        del distinct
        _point_to_first(firsts, digests, positions)
    # A repeat points to the first copy in its own file, which may in turn point to one in an earlier file.
    for span, _ in table:
        firsts[span] = firsts[firsts[span]]
    return firsts


def _partition(table: StatsTable, number: int, partitions: int) -> Iterator[tuple[NDArray[np.void], Positions]]:
    """Yield, for each stats file, the digests that fall in partition `number`, and their samples' positions."""
    for span, digests in table.digests():
        rows = np.flatnonzero(digests["low"] % partitions == number)
        # A digest of zeros is a sample with nothing in it.
        rows = rows[(digests["high"][rows] != 0) | (digests["low"][rows] != 0)]
        yield digests.take(rows), (rows + span.start).astype(np.uint32)


def _point_to_first(
    firsts: Positions, digests: NDArray[np.void], positions: Positions
) -> tuple[NDArray[np.void], Positions]:
    """Point each repeated digest's entry in `firsts` to the position of its first occurrence.

    Return the digests without the repeats, and their positions. `positions` must be in rising order.
    """
    high = digests["high"]
    low = digests["low"]
    # A quick sort of the high halves finds the few digests that may repeat. Only those get the slow, stable sort.
    order = np.argsort(high)
    tied = np.flatnonzero(np.diff(high[order]) == 0)
    suspected = np.zeros(len(digests), bool)
    suspected[order[tied]] = suspected[order[tied + 1]] = True
    order = np.flatnonzero(suspected)
    order = order[np.lexsort((low[order], high[order]))]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (np.diff(high[order]) != 0) | (np.diff(low[order]) != 0)
    firsts[positions[order]] = positions[order[is_first]][np.cumsum(is_first) - 1]
    suspected[order[is_first]] = False
    return digests[~suspected], positions[~suspected]
