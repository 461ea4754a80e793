"""What masks and maps of depth or flow share: they have a value for each pixel of a picture, and are no picture.

A map is stored as an image, an array or a file of its own format. So `map_type_of` knows one by its field's name and
by its values.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from nra_reader.field_types import all_types
from nra_reader.field_types.base import Feature, FieldType
from nra_reader.media.picture_shape import Size

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from nra_reader.media.moves import Move

Name = TypeVar("Name")
# Below this, an array has a picture's sides only by chance.
_SMALLEST_SIDE = 8
# An image with no more colours than this, in a lossless format, holds ids.
_FEW_COLOURS = 32
_MOST_COLOURS_OF_IDS = 256


class PixelMap(FieldType):
    """A map whose values are copied and never blended, so that each keeps its bits."""

    follows_picture = True
    # A field holds this type of map if a word of its name matches.
    words = re.compile("(?!)")
    # The topic of the notice that a build gives when a move changes the map's values, if it ever does.
    changed_values_topic: str | None = None

    def is_named_by(self, field: str) -> bool:
        """Return whether a word of a field's name marks this type: `mask` or `seg.png`, but not `masked_image`."""
        return any(map(self.words.fullmatch, re.findall(r"[a-z]+", field.lower())))

    def moved(self, value: Any, move: "Move", feature: Feature) -> Any:
        """Move an image or an array, and return it in the same form, mode and depth."""
        import numpy as np

        from nra_reader.media.image_array import ImageArray, image_array

        if isinstance(value, ImageArray):
            return image_array(self._moved_array(np.asarray(value), move), value.has_alpha)
        if not isinstance(value, np.ndarray):
            return _like_image(value, self._moved_array(np.asarray(value), move))
        axes = pixel_axes(value.shape, move.source) or (0, 1)
        moved = self._moved_array(np.moveaxis(value, axes, (0, 1)), move)
        return np.ascontiguousarray(np.moveaxis(moved, (0, 1), axes))

    def moved_values(self, values: "NDArray[Any]", move: "Move") -> "NDArray[Any]":
        """Return the values of a map that has been moved. Only values that count pixels have to change."""
        return values

    def for_torchvision(self, value: Any, picture_size: Size) -> Any:
        """Return the map as a Mask, which v2 transforms move by nearest neighbour and never recolour."""
        import numpy as np
        from torchvision import tv_tensors

        values = np.array(value)
        if values.dtype.kind in "bu":
            values = values.astype(np.int64)
        axes = pixel_axes(values.shape, picture_size) or (0, 1)
        return tv_tensors.Mask(np.ascontiguousarray(np.moveaxis(values, axes, (-2, -1))))

    def _moved_array(self, array: "NDArray[Any]", move: "Move") -> "NDArray[Any]":
        """Move an array whose first two axes are the height and the width."""
        height, width = array.shape[:2]
        move = move.at_resolution(Size(width, height))
        return self.moved_values(move.pixels(array), move)


_UNNAMED = PixelMap()


@lru_cache(1024)
def map_type_named(field: str) -> PixelMap | None:
    """Return the type of map that a field's name marks, or None. A mask comes first, as in `depth_mask`."""
    named = [kind for kind in all_types().values() if isinstance(kind, PixelMap) and kind.is_named_by(field)]
    mask = all_types()["mask"]
    return next((kind for kind in named if kind is mask), named[0] if named else None)


def picture_field_among(image_fields: Iterable[Name]) -> Name | None:
    """Return the field of a sample's picture: `image`, or else the first of its images whose name marks no map."""
    fields = list(image_fields)
    if len(fields) > 1:
        fields.sort(key=lambda field: field != "image")
    return next((field for field in fields if map_type_named(str(field)) is None), None)


def map_type_of(field: str, value: Any, picture_size: Size) -> PixelMap | None:
    """Return the type of a decoded value if it is a map of its sample's picture, which has this size. Else None."""
    import numpy as np

    from nra_reader.media.image_array import ImageArray

    named_type = map_type_named(field)
    if isinstance(value, ImageArray):
        return named_type
    if isinstance(value, np.ndarray):
        if named_type:
            return named_type if pixel_axes(value.shape, picture_size) else None
        axes = pixel_axes(value.shape, picture_size)
        has_pictures_sides = axes and sorted(value.shape[axis] for axis in axes) == sorted(picture_size)
        return _UNNAMED if has_pictures_sides and min(picture_size) >= _SMALLEST_SIDE else None
    if not hasattr(value, "getcolors"):
        return None
    if named_type:
        # The `gt` of a deblurring set is a photo.
        is_photo = value.mode in ("RGB", "RGBA") and value.getcolors(_MOST_COLOURS_OF_IDS) is None
        return None if is_photo and named_type is all_types()["mask"] else named_type
    if value.mode[0] in "IF":
        return _UNNAMED
    if value.mode in ("P", "1"):
        holds_ids = value.format != "GIF"
    else:
        holds_ids = value.format in ("PNG", "BMP", "TIFF") and value.getcolors(_FEW_COLOURS) is not None
    mask = all_types()["mask"]
    return mask if holds_ids and isinstance(mask, PixelMap) else None


def size_of_map(value: Any, picture_size: Size) -> Size:
    """Return the width and height of a map, which is an image or an array."""
    if not hasattr(value, "shape"):
        return Size(*value.size)
    height_axis, width_axis = pixel_axes(value.shape, picture_size) or (0, 1)
    return Size(value.shape[width_axis], value.shape[height_axis])


def pixel_axes(shape: tuple[int, ...], picture_size: Size) -> tuple[int, int] | None:
    """Return the axes of an array that run down and across a picture, which are its first two or its last two.

    The array may lie on its side, and may have another resolution. Return None if no axes have the picture's shape.
    """
    if len(shape) < 2:
        return None
    short, long = sorted(picture_size)
    candidates = [(0, 1), (len(shape) - 2, len(shape) - 1)]
    sides_of = {axes: sorted(shape[axis] for axis in axes) for axes in candidates}
    for axes, sides in sides_of.items():
        if sides == [short, long]:
            return axes
    for axes, (own_short, own_long) in sides_of.items():
        if own_short >= _SMALLEST_SIDE and abs(own_long * short / long - own_short) <= 1 + own_short / 50:
            return axes
    return None


def _like_image(original: Any, array: "NDArray[Any]") -> Any:
    """Return an array as a PIL image with the mode, the palette and the transparent value of `original`."""
    from PIL import Image

    height, width = array.shape[:2]
    if original.mode == "1":
        image = Image.fromarray(array)
    else:
        image = Image.frombytes(original.mode, (width, height), array.tobytes())
    if original.mode in ("P", "PA"):
        image.putpalette(original.palette)
    if "transparency" in original.info:
        image.info["transparency"] = original.info["transparency"]
    return image
