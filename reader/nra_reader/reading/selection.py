"""The places that a view lists, in four bytes each."""

from functools import cached_property
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from nra_reader.errors import UsageError

# NumPy's own positions take eight bytes, so long lists are worked on in pieces.
_PIECE = 1 << 18


class Selection:
    """The places that a view lists, in its order. A place may be listed more than once."""

    def __init__(self, places: Any, count: int) -> None:
        """Each of `places` is below `count`. An array is kept, and must not be changed."""
        self.places: NDArray[Any] = np.ascontiguousarray(places, dtype_for(count))
        self._count = count

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, position: int) -> int:
        return int(self.places[position])

    def __contains__(self, place: int) -> bool:
        """Look a place up in a sorted copy of the list or in a bitmap of all places, whichever takes less memory."""
        if self._count > 32 * len(self):
            index = self._sorted.searchsorted(self._sorted.dtype.type(place))
            return bool(index < len(self) and self._sorted[index] == place)
        return bool(self._bits[place >> 3] >> (place & 7) & 1)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the places alone, without the cached look-up tables."""
        return Selection, (self.places, self._count)

    def positions_of(self, place: int) -> list[int]:
        """Return every position at which this place is listed."""
        return np.flatnonzero(self.places == place).tolist() if place in self else []

    @cached_property
    def digest(self) -> str:
        """A hash of the list, by which a loader's state knows this view."""
        return blake3(self.places.view(np.uint8).data).hexdigest(16)

    @cached_property
    def _sorted(self) -> NDArray[Any]:
        return np.sort(self.places)

    @cached_property
    def _bits(self) -> NDArray[np.uint8]:
        """A bitmap with one bit for every place, set where the place is listed."""
        present = np.zeros(self._count, bool)
        for start in range(0, len(self), _PIECE):
            present[self.places[start : start + _PIECE]] = True
        return np.packbits(present, bitorder="little")


def dtype_for(count: int) -> str:
    """Return the NumPy type for numbers below `count`: four bytes where those are enough, and otherwise eight."""
    return "<u4" if count < 1 << 32 else "<i8"


def where(flags: NDArray[np.bool_]) -> NDArray[Any]:
    """Return the positions of the true flags, as `np.flatnonzero` does but in half the memory."""
    positions = np.empty(np.count_nonzero(flags), dtype_for(len(flags)))
    filled = 0
    for start in range(0, len(flags), _PIECE):
        piece = np.flatnonzero(flags[start : start + _PIECE]) + start
        positions[filled : filled + len(piece)] = piece
        filled += len(piece)
    return positions


def positions_of(which: Any, length: int, data_name: str) -> NDArray[Any] | None:
    """Return a new array of the positions that a range, numbers or booleans stand for, or None if there are keys.

    Negative numbers count from the end. Raise for a position outside `length`, or for values of another kind.
    """
    if isinstance(which, range):
        extremes = [which[0], which[-1]] if which else []
    elif isinstance(which, list) and any(isinstance(item, str) for item in which):
        return None
    else:
        which = np.asarray(which)
        holds_text = which.dtype.kind in "UOT"
        if holds_text and which.ndim == 1:
            return None
        if which.dtype == bool and which.shape == (length,):
            return where(which)
        if which.ndim != 1 or (len(which) and which.dtype.kind not in "iu"):
            raise UsageError(
                f"select got values of {which.dtype} in the shape {which.shape}. It takes a flat list of whole "
                f"numbers or keys, or one boolean for each of the {length:,} samples."
            )
        extremes = [int(which.min()), int(which.max())] if len(which) else []
    for position in extremes:
        if not -length <= position < length:
            raise IndexError(f"{data_name} has {length:,} samples, so none at {position:,}")
    positions = np.empty(len(which), dtype_for(length))
    for start in range(0, len(which), _PIECE):
        piece = which[start : start + _PIECE]
        numbers = np.arange(piece.start, piece.stop, piece.step) if isinstance(piece, range) else piece.astype(np.int64)
        positions[start : start + _PIECE] = numbers % length
    return positions
