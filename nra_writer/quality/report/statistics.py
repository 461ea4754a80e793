"""Counts and distributions over an archive's samples, in memory that does not grow with their number."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from nra_reader.format.described import Described

# The edges of the histograms' bins are 0.01, 0.02, 0.05, 0.1 and so on, or for images' sides 16, 24, 32, 48 and so on.
_ROUND_NUMBERS = [float(f"{digit}e{power}") for power in range(-2, 16) for digit in (1, 2, 5)]
_SIDES = [float(step << power) for power in range(3, 28) for step in (2, 3)]


class Bin(Struct):
    """How many values are at least `low` and below `high`."""

    low: float
    high: float
    count: int


class Histogram:
    """Counts values in the bins between rising edges. The first bin starts at 0."""

    def __init__(self, edges: Sequence[float]) -> None:
        self._edges = [0.0, *edges]
        self._counts: Counter[int] = Counter()

    def add(self, value: float) -> None:
        """Count a value in its bin. A value beyond either end counts in the nearest bin."""
        self._counts[bisect_right(self._edges, value, 1, len(self._edges) - 1) - 1] += 1

    def bins(self) -> list[Bin]:
        """Return the bins from the lowest that holds a value to the highest, with the empty ones between them."""
        used = range(min(self._counts), max(self._counts) + 1) if self._counts else ()
        return [Bin(self._edges[number], self._edges[number + 1], self._counts[number]) for number in used]


class Distributions:
    """Running counts of an archive's samples by label and split, and of its files by format, size and duration."""

    def __init__(self) -> None:
        self.samples = 0
        self.labels: defaultdict[int | str, Counter[str]] = defaultdict(Counter)
        self.formats: Counter[str] = Counter()
        self.sizes = Histogram([edge for edge in _ROUND_NUMBERS if edge >= 10])
        self.longer_sides = Histogram(_SIDES)
        self.durations = Histogram(_ROUND_NUMBERS)

    def add(self, sample: Described) -> None:
        """Count one sample and each of its files."""
        self.samples += 1
        if sample.label is not None:
            self.labels[sample.label][sample.split or ""] += 1
        for file in sample.files:
            facts: dict[str, Any] = file.facts or {}
            # The size of a segment's file is that of its whole recording.
            if "start" not in facts:
                self.sizes.add(file.size)
            self.formats[str(facts.get("format") or file.kind).lower()] += 1
            if "width" in facts:
                self.longer_sides.add(max(facts["width"], facts["height"]))
            if "duration" in facts:
                self.durations.add(facts["duration"])
