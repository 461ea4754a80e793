"""Images and masks as arrays of one size, with no value lost on the way."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from nra_reader.media.image_array import ImageArray, image_array

# A height and a width. Pillow has them the other way round.
Size = tuple[int, int]
# The weights of red, green and blue in grey: those of ITU-R 601, as Pillow has them.
_GREY = np.array([0.299, 0.587, 0.114], np.float32)


def is_image(value: Any) -> bool:
    return isinstance(value, Image.Image | ImageArray)


def eight_bit_bands(value: Any, channels: int) -> NDArray[np.uint8] | None:
    """Return a uint8 array or tensor with so many channels as (height, width, channel), and None for anything else."""
    if isinstance(value, torch.Tensor) and value.dtype == torch.uint8 and value.ndim == 3:
        value = value.permute(1, 2, 0).numpy()
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and np.atleast_3d(value).shape[2:] == (channels,):
        return np.atleast_3d(value)
    return None


def as_image(value: Any, channels: int) -> Any:
    """Return a uint8 array or tensor with so many channels as an image, and anything else as it is."""
    bands = None if is_image(value) else eight_bit_bands(value, channels)
    if bands is None:
        return value
    if channels == 1:
        return Image.fromarray(bands[..., 0])
    return Image.fromarray(bands) if channels == 3 else image_array(bands)


def is_photo(value: Any) -> bool:
    """Return whether a value is an image with too many colours for a mask, as the `gt` of a deblurring set is."""
    return isinstance(value, Image.Image) and value.mode in ("RGB", "RGBA") and value.getcolors(256) is None


def size_of(image: Image.Image | NDArray[Any]) -> tuple[int, ...]:
    """Return an image's height and width."""
    return image.size[::-1] if isinstance(image, Image.Image) else image.shape[:2]


def image_pixels(image: Image.Image | ImageArray, channels: int, size: Size | None) -> NDArray[Any]:
    """Return an image as an array of (height, width, channel): uint8, or if deeper, float32 on a scale of 0 to 1.

    With `size`, it is scaled to cover that and cropped to the centre. It is converted to 1 or 3 `channels`, with
    transparency on white. Bands that `channels` cannot be made from are kept as they are.
    """
    if isinstance(image, Image.Image):
        # Pillow's modes for 16 and 32 bits start with I or F.
        if image.mode[0] not in "IF":
            return _eight_bit(image, channels, size)
        image = image_array(np.asarray(image))
    values = unit_scale(np.atleast_3d(np.asarray(image)))
    if values.shape[2] != channels and channels in (1, 3):
        if image.has_alpha:
            alpha = values[..., -1:]
            values = values[..., :-1] * alpha + (1 - alpha)
        if values.shape[2] == 3 and channels == 1:
            values = values @ _GREY[:, None]
    if size:
        bands = (Image.fromarray(np.ascontiguousarray(band)) for band in np.moveaxis(values, 2, 0))
        values = np.stack([np.asarray(ImageOps.fit(band, size[::-1], Image.Resampling.BILINEAR)) for band in bands], 2)
    if values.shape[2] == 1 and channels == 3:
        return values.repeat(3, 2)
    return values


def unit_scale(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Return pixels as float32. Floats keep their values. Whole numbers are divided by 255, or if wider by 65,535."""
    values = pixels.astype(np.float32)
    if pixels.dtype.kind in "iu":
        white = 255 if pixels.itemsize == 1 else 65535
        values /= white
    return values


def mask_ids(mask: Image.Image | NDArray[Any], size: Size | None) -> NDArray[Any]:
    """Return a mask's class ids as an array of (height, width), or of (channel, height, width) for a mask in colour.

    A palette's colours are not looked up. With `size`, the mask is resized by nearest neighbour, so no id is blended.
    """
    ids = np.asarray(mask)
    if ids.dtype.kind == "b":
        # Pillow's true is the byte 255, and this makes it 1.
        ids = ids != 0
    elif ids.dtype.kind == "u" and ids.itemsize > 1:
        # PyTorch does little with the wider unsigned types.
        signed_type = np.int64 if ids.itemsize > 2 else np.int32
        ids = ids.astype(signed_type)
    if size:
        ids = ids[nearest(ids.shape[:2], size)]
    if ids.ndim == 2:
        return ids
    if ids.shape[2] == 1:
        return ids[..., 0]
    return np.moveaxis(ids, 2, 0)


def nearest(shape: tuple[int, ...], size: Size) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the row and the column that each pixel comes from, when `shape` is scaled and cropped to `size`.

    It resizes an image of pixel numbers by the call that resizes the images, so that a mask stays aligned with its own.
    """
    height, width = shape
    numbers = Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(height, width))
    return np.divmod(np.asarray(ImageOps.fit(numbers, size[::-1], Image.Resampling.NEAREST)), width)


def _eight_bit(image: Image.Image, channels: int, size: Size | None) -> NDArray[np.uint8]:
    """Return an 8-bit image as an array of (height, width, channel), scaled and cropped to any `size`.

    For 1 or 3 `channels` it is converted to grey or RGB, with transparency on white. Otherwise its bands are kept.
    """
    mode = {1: "L", 3: "RGB"}.get(channels)
    if mode:
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode != mode:
            image = image.convert(mode)
    if size and not mode:
        # The bands are resized singly, or Pillow would weigh the others by a fourth that it takes for transparency.
        return np.stack([_eight_bit(band, 1, size)[..., 0] for band in image.split()], 2)
    if size:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))
