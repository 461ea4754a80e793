"""Which part of an image to take."""

import math
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

_TRIES = 10


class Box(NamedTuple):
    """A rectangle of pixels. The right and bottom edges lie just outside it."""

    left: int
    top: int
    right: int
    bottom: int

    def reduced(self, factor: int) -> "Box":
        """Return the same box in an image that is shrunk by `factor`, with each edge rounded to the nearest pixel."""
        return Box(*((2 * edge + factor) // (2 * factor) for edge in self))

    def reduction(self, size: tuple[int, int]) -> int:
        """Return the largest factor by which a JPEG can shrink in decoding, with this box still as large as `size`."""
        room = min((self.bottom - self.top) // size[0], (self.right - self.left) // size[1])
        # libjpeg has other factors too, but decodes those more slowly than the whole image.
        return next(factor for factor in (8, 4, 2, 1) if factor <= max(room, 1))


@dataclass(frozen=True)
class RandomCrop:
    """Random boxes, distributed as those of torchvision's RandomResizedCrop."""

    # The least and the most: of a box's share of the image's area, and of its width over its height.
    area: tuple[float, float]
    ratio: tuple[float, float]

    def box(self, width: int, height: int, chance: Random) -> Box:
        """Return a random box in an image of this size. If no try fits, take the centre, at an allowed ratio."""
        least_ratio, most_ratio = self.ratio
        for _ in range(_TRIES):
            area = width * height * chance.uniform(*self.area)
            ratio = math.exp(chance.uniform(math.log(least_ratio), math.log(most_ratio)))
            box_width = round(math.sqrt(area * ratio))
            box_height = round(math.sqrt(area / ratio))
            if 0 < box_width <= width and 0 < box_height <= height:
                left = int(chance.random() * (width - box_width + 1))
                top = int(chance.random() * (height - box_height + 1))
                return Box(left, top, left + box_width, top + box_height)
        nearest_ratio = min(max(width / height, least_ratio), most_ratio)
        return CentreCrop(nearest_ratio, 1).box(width, height, chance)


@dataclass(frozen=True)
class CentreCrop:
    """The largest box of this ratio of width to height, with its sides cut to `fraction`."""

    ratio: float
    fraction: float

    def box(self, width: int, height: int, chance: Random) -> Box:
        """Return the box in the centre of an image of this size. `chance` is taken only to match `RandomCrop`."""
        box_width = max(round(min(width, height * self.ratio) * self.fraction), 1)
        box_height = max(round(min(height, width / self.ratio) * self.fraction), 1)
        left = (width - box_width) // 2
        top = (height - box_height) // 2
        return Box(left, top, left + box_width, top + box_height)
