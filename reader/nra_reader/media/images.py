"""Decoding an image file's bytes to its pixels."""

import io

from PIL import Image, UnidentifiedImageError

from nra_reader.media.deep_images import TIFF_MARKS, decode_deep, is_deep
from nra_reader.media.image_array import ImageArray
from nra_reader.media.opening import our_limits, require_size
from nra_reader.media.orientation import TURNS, orientation


def open_upright(content: bytes) -> Image.Image | ImageArray:
    """Decode an image in the mode that it was stored in, and turn it as its EXIF orientation asks.

    An image that no mode of Pillow's can hold is returned as an ImageArray.
    """
    with our_limits:
        try:
            image = Image.open(io.BytesIO(content))
        except UnidentifiedImageError:
            if content.startswith(TIFF_MARKS):
                return decode_deep(content, "TIFF")
            raise
        # Pillow hands EPS to another program to run.
        if image.format == "EPS":
            raise ValueError("it is an EPS file")
        require_size(*image.size)
        if is_deep(image, content[:4096]):
            return decode_deep(content, image.format)
        image.load()
    turn = TURNS.get(orientation(image))
    if turn is None:
        return image
    upright = image.transpose(turn)
    # The EXIF and XMP metadata are dropped, or the next code that reads them would turn the image again.
    upright.info = {name: value for name, value in image.info.items() if "exif" not in name and "xmp" not in name}
    return upright
