"""The places of an edited archive's samples.

A *slot* numbers a sample among all that the archive has ever held, in the order of its layers. A slot never changes,
so a layer of values names its samples by their slots. A *position* counts only the samples that are not dropped.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from nra_reader.format.records import Span


class SlotSet:
    """Some slots, held as ascending spans. Each slot in the set has a *row*: its number among them, from 0."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self._starts = [start for start, _ in spans]
        # The row at which each span starts, and then the number of rows.
        self._rows = list(accumulate((length for _, length in spans), initial=0))
        # How many slots outside the set come before each span.
        self._others_before = [start - row for start, row in zip(self._starts, self._rows, strict=False)]

    def __len__(self) -> int:
        return self._rows[-1]

    def __iter__(self) -> Iterator[int]:
        for start, length in self.spans:
            yield from range(start, start + length)

    def is_within(self, slot_count: int) -> bool:
        """Return whether the spans ascend without overlapping, and end by `slot_count`."""
        ends = [0, *(start + length for start, length in self.spans)]
        return all(end <= start for end, start in zip(ends, [*self._starts, slot_count], strict=True))

    def find(self, slot: int) -> tuple[int, int] | None:
        """Return the slot's row and the number of its span, or None if the set lacks the slot."""
        number = bisect_right(self._starts, slot) - 1
        if number < 0:
            return None
        row = self._rows[number] + slot - self._starts[number]
        return (row, number) if row < self._rows[number + 1] else None

    def count_below(self, slot: int) -> int:
        """Return how many slots of the set are lower than this one."""
        found = self.find(slot)
        return found[0] if found else self._rows[bisect_right(self._starts, slot)]

    def other_at(self, position: int) -> int:
        """Return the slot at a position among the slots that are not in the set."""
        return position + self._rows[bisect_right(self._others_before, position)]

    def position_among_others(self, slot: int) -> int | None:
        """Return a slot's position among the slots that are not in the set, or None if it is in the set."""
        if self.find(slot):
            return None
        return slot - self._rows[bisect_right(self._starts, slot)]


def spans_of(slots: Iterable[int]) -> list[Span]:
    """Return ascending slots as the fewest spans."""
    spans: list[Span] = []
    for slot in slots:
        if spans and sum(spans[-1]) == slot:
            start, length = spans[-1]
            spans[-1] = start, length + 1
        else:
            spans.append((slot, 1))
    return spans
