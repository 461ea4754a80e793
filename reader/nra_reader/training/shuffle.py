"""A permutation that is computed and never stored. Saved states depend on it: it must not change."""

import hashlib
import math
import operator
import struct
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Numbers = TypeVar("Numbers", int, NDArray[np.uint64])
_MASK = (1 << 64) - 1
_ROUNDS = 8
# With smaller halves, some orders of a few samples come up far more often than others.
_SMALLEST_SIDE = 16
# This many at once take as long as one batch's worth one by one.
_AT_ONCE = 1024


class Shuffle:
    """The numbers below `length`, in an order fixed by the seed and the epoch: `shuffle[i]` is the i-th.

    A Feistel network permutes a square that is just large enough, and is applied again to a result that falls outside.
    """

    def __init__(self, length: int, seed: int = 0, epoch: int = 0) -> None:
        self._length = length
        self._side = max(_SMALLEST_SIDE, math.isqrt(length) + 1)
        words = f"nra shuffle {length:d} {seed:d} {epoch:d}".encode()
        self._keys: tuple[int, ...] = struct.unpack(f"<{_ROUNDS}Q", hashlib.sha512(words).digest())

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return map(self.__getitem__, range(self._length))

    def __getitem__(self, place: int) -> int:
        number = operator.index(place)
        if not 0 <= number < self._length:
            raise IndexError(f"place {place} is outside a shuffle of {self._length}")
        while (number := self._permuted(number)) >= self._length:
            pass
        return number

    def _permuted(self, number: Numbers) -> Numbers:
        side = self._side
        left, right = divmod(number, side)
        for key in self._keys:
            # The multipliers are SplitMix64's.
            mixed = (right ^ key) * 0xBF58476D1CE4E5B9 & _MASK
            mixed = (mixed ^ mixed >> 32) * 0x94D049BB133111EB & _MASK
            left, right = right, (left + (mixed >> 24)) % side
        return left * side + right

    def _place_of(self, number: int) -> int:
        """The same rounds, backwards."""
        side = self._side
        while True:
            left, right = divmod(number, side)
            for key in reversed(self._keys):
                mixed = (left ^ key) * 0xBF58476D1CE4E5B9 & _MASK
                mixed = (mixed ^ mixed >> 32) * 0x94D049BB133111EB & _MASK
                left, right = (right - (mixed >> 24)) % side, left
            number = left * side + right
            if number < self._length:
                return number


class ShuffleOrder(Shuffle):
    """For a loader, which asks for places in runs."""

    _known: tuple[range, list[int]] = range(0), []

    def at(self, places: range) -> list[int]:
        known, positions = self._known
        if not (known.start <= places.start and places.stop <= known.stop):
            known = range(places.start, min(max(places.stop, places.start + _AT_ONCE), self._length))
            numbers = self._permuted(np.arange(known.start, known.stop, dtype=np.uint64))
            while (outside := numbers >= self._length).any():
                numbers[outside] = self._permuted(numbers[outside])
            self._known = known, (positions := numbers.tolist())
        return positions[places.start - known.start : places.stop - known.start]
