"""Drawing boxes, masks and keypoints over the small preview of a picture."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from nra_reader.media.moves import Move
from nra_reader.media.picture_shape import Size

_OPACITY = 0.45
_MOST_IDS = 256
_NAME_CHARACTERS = 20


class Canvas:
    """A picture's preview in RGB, which is drawn on in the coordinates of the full, upright picture."""

    def __init__(self, preview: Image.Image, picture_size: Size) -> None:
        self.image = preview
        self._shrinking = Move(picture_size, Size(*preview.size))

    def box(self, box: Sequence[float], number: int, name: str) -> None:
        """Outline a box in its class's colour, with the class's name in its corner."""
        left, top, right, bottom = self._places([box[:2], box[2:]]).ravel().tolist()
        draw = ImageDraw.Draw(self.image)
        draw.rectangle((left, top, right, bottom), outline=_colour(number), width=2)
        caption = " ".join(name.split())[:_NAME_CHARACTERS]
        corner = (max(left, 0) + 2, max(top, 0))
        draw.rectangle(draw.textbbox(corner, caption), fill=_colour(number))
        draw.text(corner, caption, fill="black")

    def dots(self, points: Sequence[Sequence[float]], number: int) -> None:
        draw = ImageDraw.Draw(self.image)
        for x, y in self._places(points).tolist():
            draw.ellipse((x - 2, y - 2, x + 2, y + 2), fill=_colour(number), outline="white")

    def tint(self, mask: NDArray[Any], number: int) -> None:
        """Tint the pixels inside one object's mask with its class's colour."""
        self._blend(self._shrunk(mask) != 0, _colour(number))

    def tint_ids(self, mask: NDArray[Any]) -> None:
        """Tint the pixels of each id, or of each colour, of a segmentation mask. Zero is the background."""
        pixels = self._shrunk(np.atleast_3d(mask))
        if pixels.ndim != 3 or pixels.shape[2] > 4:
            return
        values, numbers = np.unique(pixels.reshape(-1, pixels.shape[2]), axis=0, return_inverse=True)
        for number, value in enumerate(values[:_MOST_IDS]):
            if value[:3].any():
                self._blend(numbers.reshape(pixels.shape[:2]) == number, _colour(hash(tuple(value.tolist())) % 1000))

    def _places(self, points: Sequence[Sequence[float]]) -> NDArray[np.float64]:
        """Return points in the preview's pixels. One far outside is pulled in, so that Pillow can draw towards it."""
        places = self._shrinking.points(np.array(points).reshape(-1, 2))
        return np.clip(places, -4, np.array(self.image.size) + 4)

    def _shrunk(self, array: NDArray[Any]) -> NDArray[Any]:
        height, width = array.shape[:2]
        return Move(Size(width, height), self._shrinking.target).pixels(array)

    def _blend(self, is_inside: NDArray[Any], colour: tuple[int, int, int]) -> None:
        opacity = Image.fromarray((is_inside * (255 * _OPACITY)).astype(np.uint8))
        self.image.paste(colour, mask=opacity)


def _colour(number: int) -> tuple[int, int, int]:
    """Return a bright colour for a class. Steps of the golden ratio keep the hues of near numbers far apart."""
    red, green, blue = colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.75, 1)
    return round(255 * red), round(255 * green), round(255 * blue)
