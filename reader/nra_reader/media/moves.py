"""A change to a picture's geometry, which whatever is drawn on the picture must follow."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nra_reader.media.picture_shape import Size, turned_size

# The EXIF orientations that, after any swap of the axes, reverse the columns and the rows.
_REVERSES_X = (2, 3, 6, 7)
_REVERSES_Y = (3, 4, 7, 8)


@dataclass(frozen=True)
class Move:
    """A picture of the size `source` is turned, cropped, scaled to `target` and perhaps mirrored, in that order.

    A point is an x and a y in pixels, from the picture's top left corner. So a pixel's centre is at one half.
    """

    source: Size
    target: Size
    # The EXIF orientation whose turn is made.
    orientation: int = 1
    # The left, top, right and bottom of the crop, in pixels of the turned picture. None takes the whole picture.
    crop: tuple[float, float, float, float] | None = None
    mirrors: bool = False

    @classmethod
    def turning(cls, source: Size, orientation: int) -> "Move":
        """Return the move that makes a picture upright, and does nothing else."""
        return cls(source, turned_size(source, orientation), orientation)

    @classmethod
    def covering(cls, source: Size, target: Size) -> "Move":
        """Return the move that scales a picture to cover `target`, and crops its centre."""
        scale = max(target.width / source.width, target.height / source.height)
        left = max((source.width - target.width / scale) / 2, 0)
        top = max((source.height - target.height / scale) / 2, 0)
        return cls(source, target, crop=(left, top, source.width - left, source.height - top))

    @property
    def changes_nothing(self) -> bool:
        return self.only_scales and self.source == self.target

    @property
    def only_scales(self) -> bool:
        """Whether each point keeps its place as a share of the picture's width and height."""
        return self.orientation == 1 and not self.mirrors and self._window == (0, 0, *self.source)

    @property
    def scale(self) -> tuple[float, float]:
        """How many new pixels an old one becomes, across and down the new picture."""
        left, top, right, bottom = self._window
        return self.target.width / (right - left), self.target.height / (bottom - top)

    def points(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """Return the new places of points, which are given as an array whose last axis is x and y."""
        turned = turned_size(self.source, self.orientation)
        x, y = self._along_turned_axes(points)
        if self.orientation in _REVERSES_X:
            x = turned.width - x
        if self.orientation in _REVERSES_Y:
            y = turned.height - y
        left, top, _, _ = self._window
        scale_x, scale_y = self.scale
        x = (x - left) * scale_x
        y = (y - top) * scale_y
        if self.mirrors:
            x = self.target.width - x
        return np.stack([x, y], axis=-1)

    def vectors(self, vectors: NDArray[Any]) -> NDArray[np.float64]:
        """Return offsets in pixels, such as those of optical flow, as they are in the new picture."""
        x, y = self._along_turned_axes(vectors)
        scale_x, scale_y = self.scale
        if (self.orientation in _REVERSES_X) != self.mirrors:
            scale_x = -scale_x
        if self.orientation in _REVERSES_Y:
            scale_y = -scale_y
        return np.stack([x * scale_x, y * scale_y], axis=-1)

    def pixels(self, array: NDArray[Any]) -> NDArray[Any]:
        """Move an array whose first two axes are the picture's height and width.

        Each new pixel is a copy of the old one under its centre, so no value is blended.
        """
        if self.orientation > 4:
            array = array.swapaxes(0, 1)
        if self.orientation in _REVERSES_X:
            array = array[:, ::-1]
        if self.orientation in _REVERSES_Y:
            array = array[::-1]
        left, top, right, bottom = self._window
        rows = _nearest(top, bottom, self.target.height, array.shape[0])
        columns = _nearest(left, right, self.target.width, array.shape[1])
        if self.mirrors:
            columns = columns[::-1]
        return np.ascontiguousarray(array[rows][:, columns])

    def at_resolution(self, size: Size) -> "Move":
        """Return the same move for a map of the picture that has another resolution, `size`."""
        if size == self.source:
            return self
        own = turned_size(size, self.orientation)
        turned = turned_size(self.source, self.orientation)
        share_x = own.width / turned.width
        share_y = own.height / turned.height
        target = Size(max(round(self.target.width * share_x), 1), max(round(self.target.height * share_y), 1))
        crop = None
        if self.crop:
            left, top, right, bottom = self.crop
            crop = (left * share_x, top * share_y, right * share_x, bottom * share_y)
        return Move(size, target, self.orientation, crop, self.mirrors)

    @property
    def _window(self) -> tuple[float, float, float, float]:
        return self.crop or (0, 0, *turned_size(self.source, self.orientation))

    def _along_turned_axes(self, pairs: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Split pairs of x and y into the two, swapped if the turn lays the picture on its side."""
        x, y = np.moveaxis(np.asarray(pairs, np.float64), -1, 0)
        return (y, x) if self.orientation > 4 else (x, y)


def _nearest(start: float, end: float, count: int, length: int) -> NDArray[np.intp]:
    """Return the index of the old pixel under each of `count` new ones, which together span `start` to `end`."""
    centres = start + (np.arange(count) + 0.5) * ((end - start) / count)
    return np.clip(centres.astype(np.intp), 0, length - 1)
