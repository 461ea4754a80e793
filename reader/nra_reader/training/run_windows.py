"""Fetching the batches of a run window together, so that the neighbours in it share their requests.

A run window that is past its byte limit is cut into *parts*. Each part is fetched in *pieces* of whole runs.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, count, repeat
from operator import ne, sub
from typing import Any, NamedTuple

from nra_reader.batching import batched_by_size
from nra_reader.limits import MiB
from nra_reader.reading.samples import Samples
from nra_reader.training.plans import BatchPlan, PlanOf, RunWindow
from nra_reader.training.read_ahead import Bounds, ReadAhead

WINDOW_BYTES = 64 * MiB
# With only one run window ahead, the link would idle while the next is looked up in the index.
RUN_WINDOWS_AHEAD = 2
# Fetching in pieces keeps a run window from being in memory twice: as stored, and unpacked.
_PIECE_BYTES = 4 * MiB
_MOST_PIECES_AHEAD = 32


class _WindowPart(NamedTuple):
    """Steps that are fetched together, each with its positions, and the numbers of the pieces that hold those."""

    batches: dict[int, list[int]]
    pieces: range


class RunWindowReader:
    """Fetches batches as `ReadAhead` does, but a whole run window at a time, in the order of the archive.

    A run window that is past its byte limit is fetched in parts: that takes more requests, and gives the same batches.
    """

    def __init__(self, data: Samples, run_window: RunWindow, reads_ahead: bool) -> None:
        self._data = data
        self._run_window = run_window
        self._parts_ahead = RUN_WINDOWS_AHEAD if reads_ahead else 0
        pieces_ahead = 0
        if reads_ahead:
            # This is a whole run window, and enough of the next to keep the link busy. More only costs memory.
            pieces_ahead = min(run_window.max_bytes // _PIECE_BYTES + 2, _MOST_PIECES_AHEAD)
        # Its steps are the numbers of our pieces.
        bounds = Bounds(pieces_ahead, RUN_WINDOWS_AHEAD * run_window.max_bytes, first_batches=pieces_ahead)
        self._piece_reader = ReadAhead(data, bounds)
        self._planned: deque[_WindowPart] = deque()
        self._pieces: dict[int, BatchPlan] = {}
        self._next_piece = 0
        # The batches that have been fetched and not yet taken, by step.
        self._ready: dict[int, list[Any]] = {}

    def take(self, step: int, later_steps: Sequence[int], plan_of: PlanOf) -> list[Any]:
        """Return what `fetch` gives for a step, fetching the whole part that it lies in unless that has been done.

        `later_steps` has the steps that will be taken next, in order. Their parts are planned and read ahead.
        """
        if step in self._ready:
            return self._ready.pop(step)
        if not self._piece_reader.storage_is_slow and not self._run_window.shares_blocks:
            # On a fast disk, the system's page cache does this job.
            return self._piece_reader.fetch_now(plan_of(step).positions)
        self._ready.clear()
        is_planned_next = self._planned and next(iter(self._planned[0].batches)) == step
        if is_planned_next:
            self._plan_ahead(later_steps, plan_of)
        else:
            self._planned.clear()
            self._pieces.clear()
            # The first batch is a part by itself, since the training loop is waiting for it.
            positions = plan_of(step).positions
            self._add_part({step: positions}, [BatchPlan(positions)])
        part = self._planned.popleft()
        self._ready = self._fetch_part(part)
        steps_after_part = later_steps[len(part.batches) - 1 :]
        if not self._planned and steps_after_part:
            self._plan_run_window(steps_after_part, plan_of)
            self._piece_reader.start(range(part.pieces.stop, self._next_piece), self._pieces.__getitem__)
        return self._ready.pop(step)

    def close(self) -> None:
        """Cancel the reads ahead, and drop what has been fetched."""
        self._piece_reader.close()
        self._ready.clear()

    def _fetch_part(self, part: _WindowPart) -> dict[int, list[Any]]:
        """Take a part's pieces from the read-ahead, and sort their samples into its batches, by step."""
        by_position: dict[int, Any] = {}
        for number in part.pieces:
            later_pieces = range(number + 1, self._next_piece)
            fetched = self._piece_reader.take(number, later_pieces, self._pieces.__getitem__)
            by_position.update(zip(self._pieces.pop(number).positions, fetched, strict=True))
        return {step: list(map(by_position.__getitem__, batch)) for step, batch in part.batches.items()}

    def _plan_ahead(self, later_steps: Sequence[int], plan_of: PlanOf) -> None:
        """Plan further run windows until enough parts are planned beyond the current one, or the steps run out."""
        while len(self._planned) <= self._parts_ahead:
            # The first planned step is the current one, which `later_steps` leaves out.
            planned_later_steps = sum(len(part.batches) for part in self._planned) - 1
            unplanned_steps = later_steps[planned_later_steps:]
            if not unplanned_steps:
                return
            self._plan_run_window(unplanned_steps, plan_of)

    def _plan_run_window(self, steps: Sequence[int], plan_of: PlanOf) -> None:
        """Plan the fetching of the steps at the start of `steps` that share a run window, in parts and pieces."""
        batches = {}
        run_window = plan_of(steps[0]).run_window
        for step in steps:
            plan = plan_of(step)
            if plan.run_window != run_window:
                break
            batches[step] = plan.positions
        all_positions = sorted(chain.from_iterable(batches.values()))
        size_at = dict(zip(all_positions, self._data.access.sizes_at(all_positions), strict=True))

        def size_of(positions: Iterable[int]) -> int:
            return sum(map(size_at.__getitem__, positions))

        for part_steps in batched_by_size(batches, lambda step: size_of(batches[step]), self._run_window.max_bytes):
            part = {step: batches[step] for step in part_steps}
            runs = _consecutive_runs(sorted(chain.from_iterable(part.values())))
            pieces = [list(chain.from_iterable(group)) for group in batched_by_size(runs, size_of, _PIECE_BYTES)]
            self._add_part(part, [BatchPlan(piece, size=size_of(piece)) for piece in pieces])

    def _add_part(self, batches: dict[int, list[int]], pieces: Sequence[BatchPlan]) -> None:
        """Number a part's pieces, and put the part at the end of the plan."""
        numbers = range(self._next_piece, self._next_piece + len(pieces))
        self._next_piece = numbers.stop
        self._pieces.update(zip(numbers, pieces, strict=True))
        self._planned.append(_WindowPart(batches, numbers))


def reader_for(data: Samples, bounds: Bounds, run_window: RunWindow | None) -> ReadAhead | RunWindowReader:
    """Return what fetches one loop's batches: by run windows if its order has them, and otherwise batch by batch."""
    if run_window is None:
        return ReadAhead(data, bounds)
    return RunWindowReader(data, run_window, reads_ahead=bounds.batches > 0)


def _consecutive_runs(positions: list[int]) -> Iterator[list[int]]:
    """Cut sorted positions wherever there is a gap: 1, 2, 3, 7, 8 gives [1, 2, 3] and [7, 8]."""
    steps = map(sub, positions[1:], positions)
    starts = [0, *compress(count(1), map(ne, steps, repeat(1))), len(positions)]
    return map(positions.__getitem__, map(slice, starts, starts[1:]))
