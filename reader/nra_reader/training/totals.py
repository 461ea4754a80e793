"""Batches that are made by the total of their samples' lengths. Saved states depend on this order: it must not change.

Lengths are sorted into narrow bands, and a sample counts as the longest of its band. An epoch shuffles the samples
within each band, and then the batches. So every epoch has the same number of batches, as frameworks expect.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nra_reader.errors import UsageError
from nra_reader.reading.chance import random_state
from nra_reader.reading.selection import dtype_for
from nra_reader.training.schedule import BatchSchedule

# The longest sample of a band is at most this many times as long as its shortest.
_BAND_WIDTH = 1.08


class TotalBatches:
    """Cuts samples of like length into batches whose lengths add up to at most `most_length`."""

    def __init__(self, lengths: NDArray[Any], most_length: float, most_samples: int | None) -> None:
        """Raise if a length is negative, or is too much for a batch even alone."""
        # The lengths are float32, so the limit is rounded as they were, and a sample of just that length fits.
        limit = float(np.float32(most_length))
        misfits = np.flatnonzero((lengths > limit) | (lengths < 0))
        if misfits.size:
            raise UsageError(
                f"{len(misfits):,} samples have a length outside 0 to max_batch_length, {most_length:g}, such as "
                f"{lengths[misfits[0]]:g} at position {misfits[0]:,}. Filter those out, or raise max_batch_length."
            )
        self._by_length = np.argsort(lengths, kind="stable").astype(dtype_for(len(lengths)))
        ascending = lengths[self._by_length].astype(np.float64)
        self._band_starts = [0]
        while self._band_starts[-1] < len(ascending):
            shortest = ascending[self._band_starts[-1]]
            self._band_starts.append(int(np.searchsorted(ascending, shortest * _BAND_WIDTH, "right")))
        bands = [(end - start, float(ascending[end - 1])) for start, end in pairwise(self._band_starts)]
        self._sizes = np.array(_batch_sizes(bands, limit, most_samples or len(lengths)), np.int64)

    def order(self, seed_and_epoch: tuple[int, int] | None) -> NDArray[Any]:
        """Return every position once, batch after batch. Without `seed_and_epoch`, the shortest samples come first."""
        if seed_and_epoch is None or not len(self._sizes):
            return self._by_length
        seed, epoch = seed_and_epoch
        chance = random_state(f"nra bands {seed:d} {epoch:d}")
        positions = self._by_length.copy()
        for start, end in pairwise(self._band_starts):
            chance.shuffle(positions[start:end])
        batches = np.split(positions, np.cumsum(self._sizes)[:-1])
        return np.concatenate([batches[number] for number in self._batch_order(seed_and_epoch)])

    def ends(self, seed_and_epoch: tuple[int, int] | None) -> NDArray[Any]:
        """Return the place in that order at which each batch ends."""
        return np.cumsum(self._sizes[self._batch_order(seed_and_epoch)])

    def _batch_order(self, seed_and_epoch: tuple[int, int] | None) -> NDArray[Any]:
        if seed_and_epoch is None:
            return np.arange(len(self._sizes))
        seed, epoch = seed_and_epoch
        return random_state(f"nra totals {seed:d} {epoch:d}").permutation(len(self._sizes))


def _batch_sizes(bands: list[tuple[int, float]], most_length: float, most_samples: int) -> list[int]:
    """Return how many samples each batch takes in turn, given each band's number of samples and its longest length."""
    sizes = []
    size = 0
    total = 0.0
    for left, length in bands:
        while left:
            fitting = math.floor((most_length - total) / length) if length else left
            taken = max(min(left, fitting, most_samples - size), 0)
            size += taken
            total += taken * length
            left -= taken
            if left:
                sizes.append(size)
                size = 0
                total = 0.0
    return [*sizes, size] if size else sizes


@dataclass(frozen=True)
class TotalsSchedule(BatchSchedule):
    """A schedule whose batches have been cut already. Each step deals the next batch to each rank."""

    # The place at which each batch of the whole epoch ends.
    ends: NDArray[Any] = field(kw_only=True)

    def __len__(self) -> int:
        batches = len(self._edges) - 1
        return batches // self.world_size if self.drop_last else math.ceil(batches / self.world_size)

    def steps(self, rank: int) -> int:
        """Return how many steps a rank has. Without `even_steps`, it skips a last one that has nothing for it."""
        if self.even_steps or self.drop_last:
            return len(self)
        return len(range(rank, len(self._edges) - 1, self.world_size))

    def consumed(self, steps: int) -> int:
        return self._edges[min(steps * self.world_size, len(self._edges) - 1)]

    def places(self, step: int, rank: int) -> range:
        """Return the places of the order that a rank reads at a step, which are never none."""
        first = step * self.world_size
        # If too few samples are left to give each rank a batch, some ranks repeat another's.
        number = first + rank % min(self.world_size, len(self._edges) - 1 - first)
        return range(self._edges[number], self._edges[number + 1])

    @cached_property
    def _edges(self) -> list[int]:
        """The place at which each of the remaining batches starts, and then the end of the last."""
        whole_epoch = self._evened([0, *self.ends.tolist()])
        # A run that is resumed on as many ranks gets the very batches that it would have had.
        if self.start in whole_epoch[:: self.world_size]:
            return whole_epoch[whole_epoch.index(self.start) :]
        return self._evened([self.start, *self.ends[self.ends > self.start].tolist()])

    def _evened(self, edges: list[int]) -> list[int]:
        """Return the edges with the last batches split, as far as their samples allow, until each rank has as many."""
        missing = 0 if self.drop_last else -(len(edges) - 1) % self.world_size
        added: list[int] = []
        for end, start in pairwise(reversed(edges)):
            if len(added) == missing:
                break
            pieces = min(end - start, missing - len(added) + 1)
            added += [start + (end - start) * piece // pieces for piece in range(1, pieces)]
        return sorted([*edges, *added])
