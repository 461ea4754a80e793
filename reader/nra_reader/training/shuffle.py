"""A permutation that is computed and never stored. Saved states depend on it: it must not change."""

import hashlib
import math
import operator
import struct
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from nra_reader.training.plans import BatchPlan

Numbers = TypeVar("Numbers", int, NDArray[np.uint64])
_MASK = (1 << 64) - 1
_ROUNDS = 8
# With smaller halves, some orders of a few samples come up far more often than others.
_SMALLEST_SIDE = 16
# Computing this many places at once with NumPy takes as long as computing one batch's worth singly.
_AT_ONCE = 1024


class Shuffle:
    """The numbers below `length`, in an order fixed by the seed and the epoch: `shuffle[i]` is the i-th.

    A Feistel network permutes a square that is just large enough, and is applied again to a result that falls outside.
    """

    def __init__(self, length: int, seed: int = 0, epoch: int = 0) -> None:
        self._length = length
        self._side = max(_SMALLEST_SIDE, math.isqrt(length) + 1)
        seed_text = f"nra shuffle {length:d} {seed:d} {epoch:d}".encode()
        self._round_keys: tuple[int, ...] = struct.unpack(f"<{_ROUNDS}Q", hashlib.sha512(seed_text).digest())

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return map(self.__getitem__, range(self._length))

    def __getitem__(self, place: int) -> int:
        """Return the number at a place of the order."""
        number = operator.index(place)
        if not 0 <= number < self._length:
            raise IndexError(f"place {place} is outside a shuffle of {self._length}")
        number = self._permuted(number)
        while number >= self._length:
            number = self._permuted(number)
        return number

    def _permuted(self, number: Numbers) -> Numbers:
        """Apply the Feistel network once, to a number or an array. A result is in the square, but may pass `length`."""
        side = self._side
        left, right = divmod(number, side)
        for round_key in self._round_keys:
            # The multipliers are SplitMix64's.
            mixed = (right ^ round_key) * 0xBF58476D1CE4E5B9 & _MASK
            mixed = (mixed ^ mixed >> 32) * 0x94D049BB133111EB & _MASK
            left, right = right, (left + (mixed >> 24)) % side
        return left * side + right


class ReversibleShuffle(Shuffle):
    """A shuffle that can also tell at which place a number comes."""

    def place_of(self, number: int) -> int:
        """Return the place that holds this number, by running the Feistel network's rounds backwards."""
        side = self._side
        while True:
            left, right = divmod(number, side)
            for round_key in reversed(self._round_keys):
                mixed = (left ^ round_key) * 0xBF58476D1CE4E5B9 & _MASK
                mixed = (mixed ^ mixed >> 32) * 0x94D049BB133111EB & _MASK
                left, right = (right - (mixed >> 24)) % side, left
            number = left * side + right
            if number < self._length:
                return number


class ShuffleOrder(Shuffle):
    """The same shuffle as an `EpochOrder`. A loader asks for consecutive places, so many are computed at once."""

    # The places that were computed last, and their positions.
    _cache: tuple[range, list[int]] = range(0), []

    def at(self, places: range) -> BatchPlan:
        """Return the positions at these places. If they are not cached, compute them and those that follow."""
        cached_places, positions = self._cache
        if places.start < cached_places.start or places.stop > cached_places.stop:
            stop = min(max(places.stop, places.start + _AT_ONCE), self._length)
            cached_places = range(places.start, stop)
            numbers = self._permuted(np.arange(places.start, stop, dtype=np.uint64))
            outside = numbers >= self._length
            while outside.any():
                numbers[outside] = self._permuted(numbers[outside])
                outside = numbers >= self._length
            positions = numbers.tolist()
            self._cache = cached_places, positions
        return BatchPlan(positions[places.start - cached_places.start : places.stop - cached_places.start])
