"""Pairs of samples that show the same thing, and how the two differ."""

from enum import IntFlag, auto
from typing import NamedTuple

from msgspec import Struct


class MatchKind(IntFlag):
    """What was done to a copy. The names are the words of the report."""

    EXACT = auto()
    RE_ENCODED = auto()
    # Any other slight change that a fingerprint sees through.
    RETOUCHED = auto()
    CROPPED = auto()
    BORDERED = auto()
    OVERLAID = auto()
    MIRRORED = auto()
    TURNED = auto()
    REFORMATTED = auto()
    EDITED = auto()
    # A passage of the first sample lies in the second, or one of the second in the first.
    CONTAINED = auto()
    CONTAINS = auto()
    # The two samples were not matched with each other, but each with a third.
    INDIRECT = auto()

    @property
    def words(self) -> str:
        """The flags as the report spells them, such as "re-encoded, cropped"."""
        return ", ".join(str(flag.name).lower().replace("_", "-") for flag in self)


class Pair(NamedTuple):
    """Two matching samples, by their positions in a StatsTable, and how they differ."""

    one: int
    other: int
    change: MatchKind


class ThoroughMatches(Struct, frozen=True):
    """What the thorough search found in a build's first pass."""

    # A number for the key of each matched sample. Exact copies share a number.
    keys: dict[str, int]
    # The matches, as pairs of those numbers.
    pairs: list[tuple[int, int]]
    # How many samples each search compared.
    counts: dict[str, int]


class Components:
    """A union-find structure that records which groups have been joined.

    It holds only the joined groups, so its size follows the number of matches and not of samples.
    """

    def __init__(self) -> None:
        self.parents: dict[int, int] = {}

    def first(self, member: int) -> int:
        """Return the lowest number that `member` has been joined with, or itself.

        The path to it is shortened on the way.
        """
        while (parent := self.parents.get(member, member)) != member:
            self.parents[member] = self.parents.get(parent, parent)
            member = parent
        return member

    def join(self, one: int, other: int) -> None:
        """Merge the components of two members, under the lower of their first numbers."""
        low, high = sorted((self.first(one), self.first(other)))
        if low != high:
            self.parents[high] = low
