"""Deep images: those that Pillow would open with fewer bits or bands than they have, or not at all."""

import io
import math
from typing import IO, Any

import numpy as np
from PIL import Image

from nra_reader.extras import require
from nra_reader.limits import MAX_MEMBER_BYTES
from nra_reader.media.image_array import ImageArray, image_array
from nra_reader.media.opening import require_size
from nra_reader.media.orientation import orientation

TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# TIFF's tags, and two kinds of value that they hold.
_BITS = 258
_ORIENTATION = 274
_SAMPLES = 277
_SAMPLE_FORMAT = 339
_UNSIGNED = 1
_ALPHA_SAMPLES = (1, 2)
# PNG's colour types.
_PNG_RGB = 2
_PNG_GREY_AND_ALPHA = 4


def is_deep(image: Any, start: bytes) -> bool:
    """Return whether Pillow would lose bits or bands of this image, which has been opened and not yet loaded.

    `start` is the first kilobytes of the image's file.
    """
    if image.format == "PNG":
        # These bytes are the bit depth and the colour type: 16 bits of RGB, of grey and alpha, or of RGBA.
        return start[24:26] in (b"\x10\2", b"\x10\4", b"\x10\6")
    if image.format == "TIFF":
        tags = image.tag_v2
        bits = max(tags.get(_BITS, (1,)))
        bands = tags.get(_SAMPLES, 1)
        # Pillow's widest integers have 32 bits and a sign.
        overflows = bits > 32 or (bits == 32 and tags.get(_SAMPLE_FORMAT, (_UNSIGNED,))[0] == _UNSIGNED)
        return bool(overflows or bands > len(image.getbands()) or (bits > 8 and bands > 1))
    if image.format == "AVIF":
        # The codec's configuration has a flag for a high bit depth.
        at = start.find(b"av1C")
        return at > 0 and bool(int.from_bytes(start[at + 6 : at + 7]) & 0x40)
    if image.format == "JPEG2000":
        # The codestream's header has the first band's bit depth, less one.
        at = start.find(b"\xff\x4f\xff\x51")
        bits = (int.from_bytes(start[at + 42 : at + 43]) & 0x7F) + 1
        return at >= 0 and len(image.getbands()) > 1 and bits > 8
    if image.format == "PPM" and image.mode == "RGB":
        # Each PPM decoder of Pillow's, other than "raw", has the file's highest value as its last argument.
        decoder, _, _, arguments = image.tile[0]
        return bool(decoder != "raw" and arguments[-1] > 255)
    return False


def decode_deep(content: bytes, image_format: str | None) -> ImageArray:
    """Return all the bits and bands of a deep PNG or TIFF, upright. Raise ValueError for any other format."""
    if image_format == "PNG":
        return _read_deep_png(content)
    if image_format == "TIFF":
        return read_tiff(io.BytesIO(content))
    raise ValueError(
        f"it is a {image_format} image of more than 8 bits, of which Pillow would keep 8. Read its bytes and decode "
        "them with a library such as imagecodecs, or convert it with normalize.images"
    )


def tiff_shape(file: IO[bytes]) -> tuple[int, int, int, str]:
    """Return a TIFF's height, width, number of bands and NumPy type name, from the header of its first page.

    Raises ValueError if the image is too large, or if the file ends before its pixels do.
    """
    require("tifffile", "Decoding this TIFF")
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page: Any = tiff.pages.first
        require_size(page.imagewidth, page.imagelength)
        if math.prod(page.shape) * page.dtype.itemsize > 2 * MAX_MEMBER_BYTES:
            raise ValueError(f"its pixels take more than the limit of {2 * MAX_MEMBER_BYTES:,} bytes")
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(ends) > tiff.filehandle.size:
            raise ValueError("it is cut short")
        return page.imagelength, page.imagewidth, page.samplesperpixel, page.dtype.name


def read_tiff(file: IO[bytes]) -> ImageArray:
    """Return the first page of a TIFF as an upright array of (height, width, bands), decoded by tifffile."""
    require("tifffile", "Decoding this TIFF")
    import tifffile

    height, width, bands, _ = tiff_shape(file)
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page: Any = tiff.pages.first
        pixels = page.asarray()
        if page.axes.startswith("S"):
            # The file stores one whole band after another.
            pixels = np.moveaxis(pixels, 0, -1)
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in _ALPHA_SAMPLES
        turn = int(page.tags.valueof(_ORIENTATION, 1))
    return image_array(_upright(pixels.reshape(height, width, bands), turn), has_alpha)


def _read_deep_png(content: bytes) -> ImageArray:
    """Return a PNG that has several bands of 16 bits as an upright array of uint16.

    Pillow keeps only the high byte of each value, and has no setting for that. So its decoder is told that the bytes
    lie in another way, which makes it keep the low bytes.
    """

    def read_as(raw_mode: str) -> tuple[Any, int]:
        """Return the pixels that Pillow decodes if it takes the bytes for `raw_mode`, and the EXIF orientation."""
        image: Any = Image.open(io.BytesIO(content))
        # Plain tuples serve in every version of Pillow. Its own class for a tile is private, and Pillow 10 lacks it.
        image.tile = [(decoder, region, offset, raw_mode) for decoder, region, offset, _ in image.tile]
        return np.asarray(image).astype(np.uint16), orientation(image)

    colour_type = content[25]
    if colour_type == _PNG_GREY_AND_ALPHA:
        # Two bands of two bytes fit into four bands of one byte, so one pass gives every byte.
        all_bytes, turn = read_as("RGBA")
        high = all_bytes[..., 0::2]
        low = all_bytes[..., 1::2]
    else:
        mode = "RGB" if colour_type == _PNG_RGB else "RGBA"
        high, turn = read_as(f"{mode};16B")
        low, _ = read_as(f"{mode};16L")
    return image_array(_upright(high << 8 | low, turn), has_alpha=colour_type != _PNG_RGB)


def _upright(pixels: Any, turn: int) -> Any:
    """Return an array of pixels turned and flipped as the EXIF orientation `turn`, from 1 to 8, asks."""
    if turn in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if turn in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if turn in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return np.ascontiguousarray(pixels)
