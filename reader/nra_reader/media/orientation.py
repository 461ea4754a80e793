"""Which way up an image is meant to be."""

import warnings

from PIL import ExifTags, Image

# For each EXIF orientation but 1, the operation that makes the image upright.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def orientation(image: Image.Image) -> int:
    """Return an image's EXIF orientation, from 1 (upright, or not stated) to 8. Over 4, the image lies on its side."""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Malformed EXIF raises nearly anything, and the pixels are good all the same.
        return 1
    return value if isinstance(value, int) and value in TURNS else 1


def orientation_of(image: Image.Image) -> int:
    """Return an image's EXIF orientation as `orientation` does, but without ever decoding its pixels."""
    # If a PNG's header has no EXIF, Pillow decodes the pixels in search of a later chunk. `tile` is empty once it has.
    if image.format == "PNG" and image.tile and "exif" not in image.info:  # type: ignore[attr-defined]
        return 1
    return orientation(image)
