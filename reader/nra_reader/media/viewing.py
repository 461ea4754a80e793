"""Renders an image of any mode as a viewer shows it: upright, in 8-bit RGB, on white."""

import io
import math

from PIL import Image

from nra_reader.media.eight_bit import by_brightest
from nra_reader.media.image_check import open_image
from nra_reader.media.orientation import TURNS, orientation

_THUMBNAIL_SIDE = 224


def grey_picture(content: bytes, pixels: int) -> Image.Image:
    """Decode an image in grey, upright, and scaled to about `pixels` pixels in all.

    A small image's sides are at most doubled, since enlarging adds no detail.
    """
    with open_image(content) as image:
        scale = min(2, math.sqrt(pixels / (image.width * image.height)))
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        image.draft("L", size)
        small = shrunk(image, size).convert("L")
    small.info.clear()
    return small


def thumbnail(content: bytes, side: int | None = None) -> Image.Image:
    """Decode an image to a small picture for a page, without its metadata. Raise BadValue if it is damaged."""
    side = side or _THUMBNAIL_SIDE
    with open_image(content) as image:
        image.draft(None, (side, side))
        image.load()
        scale = min(1, side / max(image.size))
        small = shrunk(image, (max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    small.info.clear()
    return small


def as_jpeg(picture: Image.Image) -> bytes:
    """Encode a thumbnail. A picture that was too small to be shrunk gets a higher quality, since a page enlarges it."""
    quality = 92 if max(picture.size) < _THUMBNAIL_SIDE else 80
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=quality, subsampling=0)
    return encoded.getvalue()


def shrunk(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Return the image in 8-bit RGB, scaled to `size`, and then turned upright as its EXIF says."""
    image.load()
    small = _eight_bit(image).resize(size, Image.Resampling.BILINEAR, reducing_gap=3)
    turn = TURNS.get(orientation(image))
    return small if turn is None else small.transpose(turn)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Return the image in 8-bit RGB. Deeper values are scaled by the brightest, and transparency becomes white."""
    if image.mode.startswith(("I", "F")):
        return Image.fromarray(by_brightest(image)).convert("RGB")
    if image.has_transparency_data:
        # Pillow converts premultiplied grey, La, only by way of LA.
        first_mode = "LA" if image.mode == "La" else "RGBA"
        layer = image.convert(first_mode).convert("RGBA")
        background = Image.new("RGB", image.size, "white")
        background.paste(layer, mask=layer)
        return background
    return image if image.mode == "RGB" else image.convert("RGB")
