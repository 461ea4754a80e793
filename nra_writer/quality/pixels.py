"""An image of any mode as a viewer shows it: upright, in 8-bit RGB, on white."""

import numpy as np
from PIL import Image

from nra_writer.archive.orientation import TURNS, orientation


def shrunk(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """The image scaled to `size`, and then turned upright."""
    image.load()
    small = _eight_bit(image).resize(size, Image.Resampling.BILINEAR, reducing_gap=3)
    turn = TURNS.get(orientation(image))
    return small if turn is None else small.transpose(turn)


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
