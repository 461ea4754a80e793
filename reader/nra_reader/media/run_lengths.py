"""Binary masks as run lengths, in COCO's order: down each column in turn, starting with a run of zeros."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nra_reader.media.picture_shape import Size


def encode_mask(mask: NDArray[Any]) -> list[int]:
    """Return the run lengths of an array of (height, width), in which any value but 0 is inside the object."""
    inside = (mask != 0).ravel(order="F")
    return counts_between(np.flatnonzero(np.diff(inside, prepend=False)), inside.size)


def counts_between(edges: NDArray[Any], pixel_count: int) -> list[int]:
    """Return the run lengths of a mask whose value changes at these pixels, which are given in rising order."""
    counts: list[int] = np.diff(edges, prepend=0, append=pixel_count).tolist()
    return counts


def decode_mask(counts: list[int], size: Size) -> NDArray[np.uint8]:
    """Return the mask of these run lengths as 0 and 1, in an array of (height, width)."""
    values = (np.arange(len(counts)) % 2).astype(np.uint8)
    return np.repeat(values, counts).reshape(size.width, size.height).T


def checked_counts(counts: Any, size: Size) -> list[int]:
    """Return run lengths as a list of ints. Raise ValueError unless they cover a picture of this size exactly."""
    array = np.asarray(counts)
    pixel_count = size.width * size.height
    are_lengths = array.ndim == 1 and array.dtype.kind in "iu" and ((array >= 0) & (array <= pixel_count)).all()
    if not are_lengths or array.sum() != pixel_count:
        raise ValueError(f"a mask's run lengths do not cover {size} pixels")
    checked: list[int] = array.tolist()
    return checked
