"""Reads an image to find what it is and whether it is whole."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image, UnidentifiedImageError

from nra_reader.errors import BadValue
from nra_reader.files import opened
from nra_reader.limits import MAX_PIXELS
from nra_reader.media.deep_images import TIFF_MARKS, is_deep, read_tiff, tiff_shape
from nra_reader.media.image_array import ImageArray
from nra_reader.media.images import open_upright
from nra_reader.media.opening import FORMATS, our_limits
from nra_reader.media.orientation import orientation_of
from nra_reader.media.picture_shape import PictureShape, Size, turned_size

Fingerprinter = Callable[[Image.Image], Any]
# A JPEG is checked and fingerprinted at the smallest scale that is no smaller than this.
DRAFT_SIZE = (32, 32)
# This limit is on all the frames of an animation together.
_MAX_ANIMATION_PIXELS = 8 * MAX_PIXELS


def check_image(
    content: bytes | Path, decode: bool, fingerprint: Fingerprinter | None
) -> tuple[dict[str, Any], str | None]:
    """Return an image's facts, and the topic of a notice about it or None. Raise BadValue if it is damaged.

    Only the header is read, unless `decode` is set.
    """
    with opened(content) as file:
        start = file.read(4096)
    try:
        with open_image(content) as image:
            notice = None
            if image.format not in ("PNG", "TIFF") and is_deep(image, start):
                notice = "an image of more than 8 bits in a format that `decode=True` refuses"
            return _facts(image, decode, fingerprint), notice
    except UnknownToPillow:
        if not start.startswith(TIFF_MARKS):
            raise
        return _facts_of_tiff(content, decode), None


def shape_of_picture(content: bytes | Path) -> PictureShape:
    """Return an image's stored size and its orientation, from its header. Raise BadValue if it has none."""
    try:
        with open_image(content) as image:
            orientation = orientation_of(image)
            size = Size(*image.size)
            # Pillow has already swapped the sides of a TIFF that lies on its side.
            stored_size = turned_size(size, orientation) if image.format == "TIFF" else size
            return PictureShape(stored_size, orientation)
    except UnknownToPillow:
        facts, _ = check_image(content, decode=False, fingerprint=None)
        return PictureShape(Size(facts["width"], facts["height"]), 1)


def decoded_image(content: bytes | Path) -> Image.Image | ImageArray:
    """Return an image as `decode=True` gives it. Raise BadValue if it cannot be decoded."""
    shape_of_picture(content)
    with opened(content) as file:
        encoded = file.read()
    try:
        with warnings.catch_warnings(action="ignore"):
            return open_upright(encoded)
    except MemoryError:
        raise
    except Exception as error:  # Damaged files make Pillow raise nearly anything.
        raise BadValue(f"the image cannot be decoded: {error or type(error).__name__}") from None


class UnknownToPillow(BadValue):
    """Pillow cannot identify the file. It may still be a TIFF of a kind that only `read_tiff` decodes."""


def _facts_of_tiff(content: bytes | Path, decode: bool) -> dict[str, Any]:
    """Return the facts of a TIFF that Pillow cannot open.

    With `decode` it is read whole. Raise BadValue if it is damaged.
    """
    try:
        with opened(content) as file:
            height, width, bands, kind = tiff_shape(file)
            if decode:
                file.seek(0)
                read_tiff(file)
    except MemoryError:
        raise
    except Exception as error:
        raise BadValue(f"the image cannot be decoded: {error or type(error).__name__}") from None
    return {"format": "TIFF", "width": width, "height": height, "mode": f"{bands} x {kind}"}


@contextmanager
def open_image(content: bytes | Path) -> Iterator[Image.Image]:
    """Open a file with Pillow, within our limits on size.

    Whatever goes wrong with the image in the block is raised as BadValue, which rejects the sample.
    """
    try:
        with (
            our_limits,
            opened(content) as file,
            warnings.catch_warnings(action="ignore"),
            Image.open(file, formats=FORMATS) as image,
        ):
            _require_size(image)
            yield image
    except BadValue:
        raise
    except UnidentifiedImageError:
        reason = "it is empty" if content == b"" else "it is no image in a known format"
        raise UnknownToPillow(reason) from None
    except Image.DecompressionBombError:
        raise BadValue(f"it declares more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Damaged files make Pillow raise nearly anything.
        # Running out of memory or a failing disk says nothing about the image, so neither rejects the sample.
        is_disk_error = getattr(error, "errno", None) and not isinstance(content, bytes)
        if isinstance(error, MemoryError) or is_disk_error:
            raise
        raise BadValue(f"the image cannot be decoded: {error or type(error).__name__}") from None


def _require_size(image: Image.Image) -> None:
    """Raise BadValue if the image's header declares more pixels than the limit, before any is decoded."""
    if image.width * image.height > MAX_PIXELS:
        raise BadValue(f"it declares {image.width:,} by {image.height:,} pixels, over the limit of {MAX_PIXELS:,}")


def _facts(image: Image.Image, decode: bool, fingerprint: Fingerprinter | None) -> dict[str, Any]:
    """Return an open image's format, mode, and width and height when upright.

    With `decode`, the pixels are read too, so that damage raises. The facts then include an animation's number of
    frames and, with a `fingerprint` function, the fingerprint.
    """
    width, height = image.size
    # An orientation over 4 means that the image lies on its side. Pillow has already swapped the sides of a TIFF.
    if image.format != "TIFF" and orientation_of(image) > 4:
        width, height = height, width
    facts: dict[str, Any] = {"format": image.format, "width": width, "height": height, "mode": image.mode}
    if decode:
        image.draft(None, DRAFT_SIZE)
        image.load()
        if fingerprint:
            facts["fingerprint"] = fingerprint(image)
        # A camera's further frames are previews and depth maps, which editors often cut off.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            facts["frames"] = _read_other_frames(image)
    return facts


def _read_other_frames(image: Image.Image) -> int:
    """Decode an animation's frames after the first, to find any damage, and return how many it has in all."""
    frames = image.n_frames  # type: ignore[attr-defined]
    pixels = 0
    for frame in range(1, frames):
        image.seek(frame)
        _require_size(image)
        pixels += image.width * image.height
        if pixels > _MAX_ANIMATION_PIXELS:
            raise BadValue(f"its frames hold more than the limit of {_MAX_ANIMATION_PIXELS:,} pixels")
        image.load()
    return int(frames)
