"""Tells whether a value of no known type holds places in a picture, which a resize would make untrue."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from nra_reader.format.values import is_array

_COORDINATE_NAME = re.compile(
    r"(.*[_ .-])?(b?box(es)?|bndbox|bounding_?box(es)?|[xy]_?(min|max|[012])|keypoints?|landmarks?|joints|polygons?"
    r"|points|segmentation|all_points_[xy])([_ .-](\d*d|[xywh]+\d?|width|height))?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"-?\d+(\.\d*)?")
# A share of a picture's side outlasts a resize, and may pass 1 a little. A count of pixels passes it far.
_LARGEST_SHARE = 2
_LINES_LOOKED_AT = 5
_CHARACTERS_LOOKED_AT = 4096


def holds_coordinates(field: str, value: Any) -> bool:
    """Return whether a field has numbers of pixels: under a name such as `bbox`, in XML, or as lines of numbers."""
    if _COORDINATE_NAME.fullmatch(field):
        return any(number > _LARGEST_SHARE for number in _numbers_in(value))
    if isinstance(value, Mapping):
        return any(holds_coordinates(str(name), member) for name, member in value.items())
    if isinstance(value, list | tuple):
        return any(holds_coordinates("", item) for item in value if isinstance(item, Mapping))
    if not isinstance(value, str):
        return False
    start = value[:_CHARACTERS_LOOKED_AT]
    lines = [line for line in start.splitlines() if line.strip()][:_LINES_LOOKED_AT]
    return "<bndbox>" in start or any(map(_is_line_of_pixels, lines))


def _is_line_of_pixels(line: str) -> bool:
    """Return whether a line is mostly numbers, of which several are too large for shares, as in KITTI's or DOTA's."""
    cells = line.replace(",", " ").split()
    numbers = [float(cell) for cell in cells if _NUMBER.fullmatch(cell)]
    large_numbers = sum(number > _LARGEST_SHARE for number in numbers)
    return len(numbers) >= 4 and 2 * len(numbers) > len(cells) and large_numbers >= 2


def _numbers_in(value: Any) -> Iterator[float]:
    """Yield the numbers in a value at any depth, with those that a text spells."""
    if is_array(value):
        value = value.ravel().tolist()
    elif isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _numbers_in(item)
    elif isinstance(value, str):
        yield from (float(match[0]) for match in _NUMBER.finditer(value[:_CHARACTERS_LOOKED_AT]))
    elif isinstance(value, int | float):
        yield value
