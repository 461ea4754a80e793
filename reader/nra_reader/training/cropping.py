"""From an image's stored bytes to one resized crop, with as few pixels decoded and copied as can be."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from nra_reader.media.images import open_upright
from nra_reader.media.opening import our_limits, require_size
from nra_reader.media.orientation import TURNS, orientation
from nra_reader.training import pixels
from nra_reader.training.crops import Box

try:
    import simplejpeg
except ImportError:
    simplejpeg = None

JPEG = b"\xff\xd8\xff"
# A function from an upright image's width and height to the box to take. It gives the same box each time.
Choose = Callable[[int, int], Box]


def cropped(image: Any, choose: Choose, size: pixels.Size, channels: int) -> NDArray[Any]:
    """Cut the chosen box out of an image or its bytes, and resize it. A JPEG is decoded no larger than need be.

    Return an array of (height, width, channel) of `size`, as uint8 or as float32 on a scale of 0 to 1.
    """
    if isinstance(image, bytes) and image.startswith(JPEG) and channels in (1, 3):
        part = None
        if simplejpeg and channels == 3:
            part = _by_simplejpeg(image, choose, size)
        if part is None:
            part = _by_pillow(image, choose, size, channels)
        # The slice drops the fourth channel that the decoders add for speed.
        return _resized(part, size)[..., :channels]
    if isinstance(image, bytes):
        image = open_upright(image)
    whole = pixels.image_pixels(image, channels, None)
    height, width = whole.shape[:2]
    return _resized(_cut(whole, choose(width, height)), size)


def _by_simplejpeg(content: bytes, choose: Choose, size: pixels.Size) -> NDArray[np.uint8] | None:
    """Decode a JPEG with simplejpeg, shrunk as far as `size` allows, and return the chosen box of it as RGBX.

    Return None for whatever is out of the ordinary, so that Pillow decides on it as it does for `decode=True`.
    """
    # Parsing the metadata takes ten times as long as searching for it.
    if b"Exif\0" in content or b"Orientation" in content:
        with our_limits:
            if orientation(Image.open(io.BytesIO(content))) != 1:
                return None
    with suppress(ValueError, KeyError):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
        require_size(width, height)
        if colours in ("YCbCr", "Gray"):
            box = choose(width, height)
            factor = box.reduction(size)
            small_width, small_height = _shrunk(width, height, factor)
            # PyTorch resizes four channels faster than three.
            whole = simplejpeg.decode_jpeg(content, "RGBX", min_height=small_height, min_width=small_width)
            # A side of a few pixels is the same at several scales, so it does not show which factor was used.
            if whole.shape[:2] == (small_height, small_width) and min(small_height, small_width) > 8:
                return _cut(whole, box.reduced(factor))
    return None


def _by_pillow(content: bytes, choose: Choose, size: pixels.Size, channels: int) -> NDArray[np.uint8]:
    """Decode a JPEG with Pillow, shrunk as far as `size` allows and turned upright, and return the chosen box of it.

    A colour image comes as RGBX, since PyTorch resizes four channels faster than three.
    """
    with our_limits:
        image: Image.Image = Image.open(io.BytesIO(content))
        width, height = image.size
        require_size(width, height)
        exif_orientation = orientation(image)
        is_on_its_side = exif_orientation > 4
        box = choose(height, width) if is_on_its_side else choose(width, height)
        asked_factor = box.reduction(size)
        image.draft(None, (width // asked_factor, height // asked_factor))
        image.load()
    # Pillow may have taken a larger factor than the one asked for, where a side is a few pixels.
    factor = next(factor for factor in (asked_factor, 2, 4, 8) if image.size == _shrunk(width, height, factor))
    if exif_orientation in TURNS:
        image = image.transpose(TURNS[exif_orientation])
    image = image.crop(box.reduced(factor))
    if image.mode == "RGB" and channels == 3:
        return np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint8).reshape(image.height, image.width, 4)
    return pixels.image_pixels(image, channels, None)


def _shrunk(width: int, height: int, factor: int) -> tuple[int, int]:
    """Return the width and height at which libjpeg decodes an image that it shrinks by `factor`. Both round up."""
    return -(-width // factor), -(-height // factor)


def _cut(whole: NDArray[Any], box: Box) -> NDArray[Any]:
    return whole[box.top : box.bottom, box.left : box.right]


def _resized(part: NDArray[Any], size: pixels.Size) -> NDArray[Any]:
    """Resize an array of (height, width, channel) to `size`, with PyTorch's antialiased bilinear filter."""
    planes = torch.from_numpy(np.require(part, requirements=("C", "W", "E")))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(planes, size, mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()
