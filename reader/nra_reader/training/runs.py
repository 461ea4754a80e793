"""An order made of runs of neighbours, which one request can fetch. Saved states depend on it: it must not change.

In this package, a *run* is always `run_length` samples that lie side by side in the data.

The runs are shuffled into one sequence, which is cut into *rounds*. Each *reader*, a worker process or a rank that has
none, gets a stretch of each round: its *run window*. So no run is shared out among processes. A run window is gone
through in *sweeps* that take one sample from each run, and a batch is therefore as mixed as one of an exact shuffle.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nra_reader.errors import UsageError
from nra_reader.reading.chance import random_state
from nra_reader.reading.samples import Samples
from nra_reader.training.arguments import whole_number
from nra_reader.training.plans import BatchPlan, RunWindow
from nra_reader.training.run_windows import RUN_WINDOWS_AHEAD
from nra_reader.training.shuffle import ShuffleOrder

# More would mix little better, and a DataLoader tells its workers of every position that they are to read ahead.
_MOST_RUN_WINDOW_SAMPLES = 8192
# A sample's mean size is estimated from this many.
_SAMPLES_WEIGHED = 16
# The writer puts smaller samples in blocks together.
_SMALL_BYTES = 16 * 1024


class RunLayout(NamedTuple):
    """How an order's places are cut into rounds and dealt to readers, from the place `origin` on.

    The readers take a batch each in turn. A loader's state stores these fields by name.
    """

    batch_size: int
    readers: int
    # The batches in a run window.
    steps: int
    origin: int = 0
    # How many samples of the batch at `origin` lie before it.
    skew: int = 0

    def round_at(self, place: int, length: int) -> range:
        """Return the places of the round that holds `place`, in an order of `length` places.

        The last round takes in what is left over, which alone would have too few runs to mix.
        """
        size = self.batch_size * self.readers * self.steps
        last = max((length - self.origin) // size - 1, 0)
        number = min((place - self.origin) // size, last)
        start = self.origin + number * size
        stop = length if number == last else start + size
        return range(start, stop)

    def dealt(self, count: int, readers: range) -> int:
        """Return how many of a round's first `count` places go to these readers."""

        def up_to(end: int) -> int:
            """Count these readers' places among the first `end`, from the start of the round's first batch."""
            turns, rest = divmod(end, self.batch_size * self.readers)
            share = len(readers) * self.batch_size
            return turns * share + min(max(rest - readers.start * self.batch_size, 0), share)

        return up_to(self.skew + count) - up_to(self.skew)


class RunLayouts(NamedTuple):
    """The run layouts of one epoch. They differ if it was resumed with another batch size, or other readers."""

    before: RunLayout
    # It takes over at its own origin.
    after: RunLayout

    def at(self, place: int) -> RunLayout:
        """Return the run layout that governs this place."""
        return self.after if place >= self.after.origin else self.before


class RunOrder:
    """One epoch's `EpochOrder` of runs. It is computed one run window at a time."""

    def __init__(
        self,
        length: int,
        run_length: int,
        seed: int,
        epoch: int,
        run_layouts: RunLayouts,
        window_bytes: int,
        shares_blocks: bool,
    ) -> None:
        self._length = length
        self._run_length = run_length
        self._run_layouts = run_layouts
        self._window_bytes = window_bytes
        self._shares_blocks = shares_blocks
        self._seed_text = f"nra runs {length:d} {run_length:d} {seed:d} {epoch:d}"
        self._shuffled_runs = ShuffleOrder(length // run_length, seed, epoch)
        # Every position is shifted by this much, so that the runs are cut elsewhere in each epoch.
        self._shift = int(random_state(self._seed_text).randint(max(length, 1), dtype=np.int64))
        # The positions of the latest run windows, by their round's first place and their reader.
        self._cache: dict[tuple[int, int], list[int]] = {}

    def at(self, places: range) -> BatchPlan:
        """Return the positions at these places, with the run window that the last of them lies in.

        After a resume with another batch size, the places may span several batches of the run layout.
        """
        positions: list[int] = []
        run_window = None
        while (place := places.start + len(positions)) < places.stop:
            run_layout = self._run_layouts.at(place)
            round_places = run_layout.round_at(place, self._length)
            # The last round may be twice as long as the others.
            reach = (RUN_WINDOWS_AHEAD + 2) * run_layout.steps
            run_window = RunWindow(round_places.start, self._window_bytes, reach, self._shares_blocks)
            batch, within_batch = divmod(place - round_places.start + run_layout.skew, run_layout.batch_size)
            reader = batch % run_layout.readers
            first = run_layout.dealt(place - round_places.start, range(reader, reader + 1))
            count = min(run_layout.batch_size - within_batch, places.stop - place)
            positions += self._run_window_positions(run_layout, round_places, reader)[first : first + count]
        return BatchPlan(positions, run_window)

    def _run_window_positions(self, run_layout: RunLayout, round_places: range, reader: int) -> list[int]:
        """Return all the positions that one reader gets in a round, in its order. The latest few are cached."""
        cache_key = round_places.start, reader
        positions = self._cache.get(cache_key)
        if positions is None:
            first = round_places.start + run_layout.dealt(len(round_places), range(reader))
            count = run_layout.dealt(len(round_places), range(reader, reader + 1))
            positions = self._swept(first, count)
            if len(self._cache) >= 4 * run_layout.readers:
                oldest = next(iter(self._cache))
                del self._cache[oldest]
            self._cache[cache_key] = positions
        return positions

    def _swept(self, first: int, count: int) -> list[int]:
        """Return the positions of `count` samples of the sequence of shuffled runs, from `first` on, sweep by sweep.

        A sweep takes one sample from each run, in a random order.
        """
        run_length = self._run_length
        chance = random_state(f"{self._seed_text} {first:d}")
        run, within_run = np.divmod(np.arange(first, first + count, dtype=np.int64), run_length)
        run_numbers = range(run[0], run[-1] + 1)
        # A last run that is short is not shuffled with the others, and stays at the end.
        whole_runs = len(self._shuffled_runs)
        whole = range(min(run_numbers.start, whole_runs), min(run_numbers.stop, whole_runs))
        shuffled = [*self._shuffled_runs.at(whole).positions, *run_numbers[len(whole) :]]
        run_starts = np.array(shuffled, np.int64) * run_length
        run -= run_numbers.start
        # Each run is entered at random and read on from there, so a part of a run window still holds neighbours.
        sweep = (within_run + chance.randint(run_length, size=len(run_numbers), dtype=np.int64)[run]) % run_length
        order = np.lexsort((chance.random_sample(count), sweep))
        positions: list[int] = ((run_starts[run] + within_run + self._shift) % self._length)[order].tolist()
        return positions


class RunShuffle:
    """A loader's `run_length` and `window_bytes`, and the run layouts of the epoch that it is in."""

    def __init__(self, data: Samples, run_length: int, window_bytes: int) -> None:
        self._data = data
        self.run_length = run_length
        self._window_bytes = window_bytes
        # An estimate of a sample's mean size, made when the first order is.
        self._sample_bytes = 0
        self._run_layouts: RunLayouts | None = None

    def order(self, seed: int, epoch: int, consumed: int, batch_size: int, readers: int) -> RunOrder:
        """Return an epoch's order, for a loop that starts at the place `consumed`.

        After a change of batch size or readers, the round that was begun ends as it was laid out, so that no sample is
        lost or repeated. The new run layout starts with the next round.
        """
        length = len(self._data)
        before = after = RunLayout(batch_size, readers, self._batches_a_run_window(batch_size))
        if consumed and self._run_layouts:
            before = self._run_layouts.at(consumed)
            origin = before.round_at(consumed, length).stop
            after = after._replace(origin=origin, skew=(origin - consumed) % batch_size)
            nothing_changed = after._replace(origin=before.origin) == before
            if nothing_changed:
                after = before
        self._run_layouts = RunLayouts(before, after)
        shares_blocks = self._sample_bytes < _SMALL_BYTES or self._data.access.has_stock_blocks()
        return RunOrder(length, self.run_length, seed, epoch, self._run_layouts, self._window_bytes, shares_blocks)

    def _batches_a_run_window(self, batch_size: int) -> int:
        """Return how many batches make a run window: enough for `batch_size` whole runs, or a multiple that fits."""
        if not self._sample_bytes:
            length = len(self._data)
            sizes = self._data.access.sizes_at(range(0, length, length // _SAMPLES_WEIGHED + 1))
            self._sample_bytes = sum(sizes) // max(len(sizes), 1) + 1
        # Some room is left, since a run window that turns out too large is fetched in parts.
        samples_that_fit = min(self._window_bytes * 3 // 4 // self._sample_bytes, _MOST_RUN_WINDOW_SAMPLES)
        return self.run_length * max(samples_that_fit // (self.run_length * batch_size), 1)

    def state(self, consumed: int) -> dict[str, Any]:
        """Return the entries that a loader's state needs to resume this order at the place `consumed`."""
        run_layout = self._run_layouts.at(consumed)._asdict() if self._run_layouts else None
        return {"run_length": self.run_length, "run_layout": run_layout}

    def load(self, saved: Any, consumed: int) -> None:
        """Check the `run_layout` of a loader's state, and take it for the epoch that is resumed at `consumed`."""
        if not isinstance(saved, Mapping) or set(saved) != set(RunLayout._fields):
            raise UsageError("This is not a loader's state: it lacks a whole run_layout. Pass what state_dict gave.")
        batch_size = whole_number("The state's batch_size", saved["batch_size"], least=1)
        run_layout = RunLayout(
            batch_size,
            whole_number("The state's readers", saved["readers"], least=1),
            whole_number("The state's steps", saved["steps"], least=1),
            whole_number("The state's origin", saved["origin"], most=consumed),
            whole_number("The state's skew", saved["skew"], most=batch_size - 1),
        )
        self._run_layouts = RunLayouts(run_layout, run_layout)
