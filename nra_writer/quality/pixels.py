"""An image of any mode as a viewer shows it: upright, in 8-bit RGB, on white."""

import warnings

import numpy as np
from PIL import ExifTags, Image

TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def shrunk(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """The image scaled to `size`, and then turned upright."""
    image.load()
    small = _eight_bit(image).resize(size, Image.Resampling.BILINEAR, reducing_gap=3)
    turn = TURNS.get(orientation(image))
    return small if turn is None else small.transpose(turn)


def orientation(image: Image.Image) -> int:
    """From 1 to 8. Over 4, the image lies on its side."""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Malformed EXIF raises nearly anything, and the pixels are good all the same.
        return 1
    return value if isinstance(value, int) and value in TURNS else 1


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return _stretched(image).convert("RGB")
    if image.has_transparency_data:
        layer = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
        ground = Image.new("RGB", image.size, "white")
        ground.paste(layer, mask=layer)
        return ground
    return image if image.mode == "RGB" else image.convert("RGB")


def _stretched(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255. Deep images seldom fill their range, so the brightest value is white."""
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    values /= max(float(values.max()), -float(values.min())) or 1
    values -= min(float(values.min()), 0)
    values *= 255 / (float(values.max()) or 1)
    return Image.fromarray(values.round().astype(np.uint8))
