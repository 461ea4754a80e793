"""Fetching the batches of a window together, so that the neighbours in it share their requests."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

from nra_reader.batching import batched_by_size
from nra_reader.limits import MiB
from nra_reader.reading.samples import Samples
from nra_reader.training.read_ahead import Bounds, ReadAhead, Weighed

WINDOW_BYTES = 64 * MiB
# With one, the link would idle while the next window is looked up in the index.
WINDOWS_AHEAD = 2
# A window is fetched in pieces, so that it is never held twice: as stored, and unpacked.
_PIECE_BYTES = 4 * MiB
_MOST_PIECES_AHEAD = 32


class RunWindow(NamedTuple):
    start: int
    # The bytes that may be fetched together.
    limit: int
    # How many of its next batches a process must know of, to read ahead.
    reach: int
    # Whether neighbours are likely to lie in one block, which is then worth unpacking just once.
    shares_blocks: bool


class InWindow(list[int]):
    """A batch's positions. Batches with the same `window` that one process reads are fetched together."""

    window: RunWindow


class _Part(NamedTuple):
    """Steps that are fetched together, each with its positions, and the numbers of the pieces that hold those."""

    batches: dict[int, list[int]]
    pieces: range


class WindowReader:
    """As ReadAhead. A window that is past its limit is fetched in parts: more requests, and the same order."""

    def __init__(self, data: Samples, window: RunWindow, read_ahead: bool) -> None:
        self._data, self._window, self._parts_ahead = data, window, WINDOWS_AHEAD * read_ahead
        # A whole window, and enough of the next to keep the link busy. More only costs new pages.
        pieces = min(window.limit // _PIECE_BYTES + 2, _MOST_PIECES_AHEAD)
        self._ahead = ReadAhead(data, Bounds(pieces * read_ahead, WINDOWS_AHEAD * window.limit))
        self._planned: deque[_Part] = deque()
        self._pieces: dict[int, list[int]] = {}
        self._numbered = 0
        self._ready: dict[int, list[Any]] = {}

    def take(self, step: int, later: Sequence[int], positions: Callable[[int], list[int]]) -> list[Any]:
        if step in self._ready:
            return self._ready.pop(step)
        if not self._ahead.waits and not self._window.shares_blocks:
            # The page cache is the window.
            return self._ahead.take(-1, (), lambda _: positions(step))
        self._ready.clear()
        if not self._planned or next(iter(self._planned[0].batches)) != step:
            self._planned.clear()
            self._pieces.clear()
            # The first batch goes alone: the training loop is waiting for it.
            self._add({step: positions(step)}, [positions(step)])
        else:
            self._plan(later, positions)
        part, fetched = self._planned.popleft(), dict[int, Any]()
        for number in part.pieces:
            piece = self._ahead.take(number, range(number + 1, self._numbered), self._pieces.__getitem__)
            fetched.update(zip(self._pieces.pop(number), piece, strict=True))
        self._ready = {one: [fetched[position] for position in batch] for one, batch in part.batches.items()}
        if not self._planned and later[len(part.batches) - 1 :]:
            self._plan_window(later[len(part.batches) - 1 :], positions)
            self._ahead.start(range(part.pieces.stop, self._numbered), self._pieces.__getitem__)
        return self._ready.pop(step)

    def close(self) -> None:
        self._ahead.close()
        self._ready.clear()

    def _plan(self, later: Sequence[int], positions: Callable[[int], list[int]]) -> None:
        while len(self._planned) <= self._parts_ahead:
            if not (rest := later[sum(len(part.batches) for part in self._planned) - 1 :]):
                return
            self._plan_window(rest, positions)

    def _plan_window(self, steps: Sequence[int], positions: Callable[[int], list[int]]) -> None:
        batches = dict(next(groupby(((step, positions(step)) for step in steps), lambda one: window_of(one[1])))[1])
        wanted = sorted(chain.from_iterable(batches.values()))
        sizes = dict(zip(wanted, self._data._sizes(self._data._places(wanted)), strict=True))

        def weigh(some: list[int]) -> int:
            return sum(map(sizes.__getitem__, some))

        for part in batched_by_size(batches.items(), lambda one: weigh(one[1]), self._window.limit):
            runs = _runs(sorted(chain.from_iterable(batch for _, batch in part)))
            pieces = [list(chain.from_iterable(some)) for some in batched_by_size(runs, weigh, _PIECE_BYTES)]
            self._add(dict(part), [Weighed(piece, weigh(piece)) for piece in pieces])

    def _add(self, batches: dict[int, list[int]], pieces: Sequence[list[int]]) -> None:
        numbers = range(self._numbered, self._numbered + len(pieces))
        self._numbered = numbers.stop
        self._pieces.update(zip(numbers, pieces, strict=True))
        self._planned.append(_Part(batches, numbers))


def reader_for(data: Samples, bounds: Bounds, window: RunWindow | None) -> ReadAhead | WindowReader:
    return ReadAhead(data, bounds) if window is None else WindowReader(data, window, bounds.batches > 0)


def window_of(batch: list[int]) -> RunWindow | None:
    return getattr(batch, "window", None)


def _runs(positions: list[int]) -> Iterator[list[int]]:
    return ([position for _, position in run] for _, run in groupby(enumerate(positions), lambda one: one[1] - one[0]))
