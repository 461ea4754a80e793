"""Opens stored images and clips, which may be damaged, and turns every decoder failure into UnreadableError."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, UnidentifiedImageError

from nra_reader.limits import MAX_PIXELS
from nra_writer.quality.pixels import shrunk

# Only these formats are opened, because Pillow hands some others to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "QOI")


class UnreadableError(Exception):
    """An image or a clip does not decode. The report lists it and goes on."""


def grey_picture(content: bytes, pixels: int) -> Image.Image:
    """Decode an image in grey, upright, and scaled to about `pixels` pixels in all.

    A small image's sides are at most doubled, since enlarging adds no detail.
    """
    with opened(content) as image:
        scale = min(2, math.sqrt(pixels / (image.width * image.height)))
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        image.draft("L", size)
        small = shrunk(image, size).convert("L")
    small.info.clear()
    return small


@contextmanager
def opened(content: bytes) -> Iterator[Image.Image]:
    """Open an image's bytes with Pillow. Raise UnreadableError if it is too large, or fails to decode in the block."""
    with decoding(), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width} by {image.height} is over the limit of {MAX_PIXELS:,} pixels")
        yield image


@contextmanager
def decoding() -> Iterator[None]:
    """Silence warnings within the block, and raise any exception from it as an UnreadableError with a short reason."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UnidentifiedImageError:
        raise UnreadableError("not an image in a known format") from None
    except Exception as error:  # Decoders raise nearly anything on bad bytes.
        raise UnreadableError(getattr(error, "error_string", None) or str(error) or type(error).__name__) from error
