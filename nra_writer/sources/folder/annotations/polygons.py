"""Filling polygons, with the very pixels that COCO's own tools give them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nra_reader.media import run_lengths
from nra_reader.media.picture_shape import Size

# COCO traces an outline on a grid that is this many times finer than the pixels.
_FINENESS = 5
_MOST_OUTLINE_PIXELS = 2_000_000


def fill(polygons: Sequence[Sequence[float]], size: Size) -> list[int]:
    """Return the run lengths of the union of polygons, each given as x, y, x, y and so on.

    Raise ValueError for an outline that is far longer than any picture has room for.
    """
    pixel_count = size.width * size.height
    edges_of_polygons = [_value_changes(np.reshape(polygon, (-1, 2)), size) for polygon in polygons]
    edges = np.concatenate([np.empty(0, np.int64), *edges_of_polygons])
    # A polygon's edges open and close it in turn, so their running sum counts the polygons that cover a pixel.
    steps = np.concatenate([np.empty(0), *(1 - 2 * (np.arange(len(own)) % 2) for own in edges_of_polygons)])
    places, place_numbers = np.unique(edges, return_inverse=True)
    is_covered = np.cumsum(np.bincount(place_numbers, steps, len(places))) > 0
    changes = places[np.diff(is_covered, prepend=False)]
    return run_lengths.counts_between(changes[changes < pixel_count], pixel_count)


def _value_changes(corners: NDArray[Any], size: Size) -> NDArray[np.int64]:
    """Return the pixels, counted down each column in turn, at which one enters or leaves a polygon, in order."""
    x, y = _outline(corners)
    # A crossing is a step of the outline past the middle of a column of pixels.
    left_x = np.minimum(x[1:], x[:-1])
    columns, offsets = np.divmod(left_x, _FINENESS)
    crosses = (x[1:] != x[:-1]) & (offsets == _FINENESS // 2) & (columns >= 0) & (columns < size.width)
    top_y = np.minimum(y[1:], y[:-1])[crosses]
    rows = np.ceil(np.clip((top_y + 0.5) / _FINENESS - 0.5, 0, size.height)).astype(np.int64)
    changes: NDArray[np.int64] = np.sort(columns[crosses] * size.height + rows)
    return changes


def _outline(corners: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the x and the y of every point of the fine grid along a closed polygon, in order."""
    starts = np.trunc(corners * _FINENESS + 0.5)
    ends = np.roll(starts, -1, axis=0)
    extents = np.abs(ends - starts)
    lengths = extents.max(axis=1)
    if not lengths.sum() <= _MOST_OUTLINE_PIXELS * _FINENESS or np.abs(starts).max() > 1 << 31:
        raise ValueError(f"a polygon's outline is over the limit of {_MOST_OUTLINE_PIXELS:,} pixels")
    # Each side is traced from its lower end along its longer axis, so that its direction changes no rounding.
    sides = np.arange(len(starts))
    long_axis = (extents[:, 1] > extents[:, 0]).astype(np.intp)
    runs_backwards = starts[sides, long_axis] > ends[sides, long_axis]
    origins = np.where(runs_backwards[:, None], ends, starts)
    slopes = (np.where(runs_backwards[:, None], starts, ends) - origins) / np.maximum(lengths, 1)[:, None]

    point_counts = lengths.astype(np.intp) + 1
    side = np.repeat(sides, point_counts)
    step = np.arange(len(side)) - np.repeat(np.cumsum(point_counts) - point_counts, point_counts)
    step = np.where(runs_backwards[side], point_counts[side] - 1 - step, step)
    points = origins[side] + slopes[side] * step[:, None]
    is_short_axis = np.arange(2) != long_axis[side, None]
    x, y = np.trunc(points + 0.5 * is_short_axis).astype(np.int64).T
    return x, y
