"""Renders an image of any mode as a viewer shows it: upright, in 8-bit RGB, on white."""

from PIL import Image

from nra_reader.media.eight_bit import by_brightest
from nra_reader.media.orientation import TURNS, orientation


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
