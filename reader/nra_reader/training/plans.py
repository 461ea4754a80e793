"""What an epoch's order tells the code that fetches: which positions make a batch, and how best to fetch them.

Here a *place* counts through an epoch's order, and the order gives the *position* in the data that lies there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class RunWindow(NamedTuple):
    """The batches of an order with a `run_length` that one process fetches together. `runs.py` explains the terms."""

    # The first place of its round, which tells it from the same process's other run windows.
    start: int
    # The most bytes that may be fetched together.
    max_bytes: int
    # How many of its next batches a process must know of, to read ahead.
    reach: int
    # Whether neighbours are likely to lie in one block, which is then worth unpacking just once.
    shares_blocks: bool


class BatchPlan(NamedTuple):
    """Positions that are fetched at once."""

    positions: list[int]
    # Set in an order of runs. Batches with an equal run window that one process reads are fetched together.
    run_window: RunWindow | None = None
    # The bytes of the samples, if those have been added up already.
    size: int | None = None


# A function that gives the batch for a step's number.
PlanOf = Callable[[int], BatchPlan]


class EpochOrder(Protocol):
    """An epoch's positions, each once."""

    def at(self, places: range) -> BatchPlan:
        """Return the positions at these places of the order."""


class ListedOrder:
    """An `EpochOrder` whose positions are written out, in a range or an array."""

    def __init__(self, positions: Any) -> None:
        self._positions = positions

    def at(self, places: range) -> BatchPlan:
        return BatchPlan([int(self._positions[place]) for place in places])
