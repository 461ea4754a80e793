"""What every format of annotation is parsed into."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct, field

from nra_reader.media.picture_shape import Size

# A keypoint's x, y and visibility.
Keypoint = tuple[float, float, float]


class DrawnObject(Struct):
    """One object as its annotation gives it."""

    # The class's name, or its id as text.
    category: str
    # The left, top, right and bottom.
    box: list[float]
    # This function returns the run lengths of the object's mask on a picture of the given size.
    draw_mask: Callable[[Size], list[int]] | None = None
    # The keypoints, by their numbers or by their names.
    keypoints: dict[Any, Keypoint] = field(default_factory=dict)
    # Flags such as `crowd`.
    flags: dict[str, bool] = field(default_factory=dict)


class Annotation(Struct):
    """The objects of one picture. A parser raises ValueError, with the reason, if it cannot make one."""

    objects: list[DrawnObject]
    # The size that the annotation states for its picture, if it states one.
    size: Size | None = None
    # Whether boxes and keypoints are given as shares of the picture's width and height.
    is_relative: bool = False
    # The topics of notices about what was left out.
    notices: list[str] = field(default_factory=list)


def numbers_of(values: Any, what: str) -> list[float]:
    """Return a list of numbers, or of their texts, as finite floats. Raise ValueError, naming `what`, for others."""
    try:
        numbers = [float(value) for value in values] if isinstance(values, list | tuple) else None
    except (TypeError, ValueError, OverflowError):
        numbers = None
    if numbers is None or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{what} is no list of numbers: {values!r:.60}")
    return numbers


def box_around(points: Sequence[float]) -> list[float]:
    """Return the smallest box around points that are given as x, y, x, y and so on."""
    xs = points[0::2]
    ys = points[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def stated_size(width: Any, height: Any) -> Size | None:
    """Return the size that an annotation states, or None if it has none. Some tools write zeros for an unknown one."""
    try:
        size = Size(int(float(width)), int(float(height)))
    except (TypeError, ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None
