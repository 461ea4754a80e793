"""Opens an image in the same way for the build's check and for the reader, so that what packs also decodes."""

from collections.abc import Callable

from PIL import Image, ImageFile, PngImagePlugin

from nra_reader.limits import MAX_PIXELS, MiB
from nra_reader.threads import ProcessSetting

# Pillow knows more formats, but hands some to other programs (EPS), and takes almost any bytes for others (TGA).
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "QOI", "ICO")


def _set_limits() -> Callable[[], None]:
    """Set Pillow's process-wide limits to ours, and return the function that restores them."""
    before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    PngImagePlugin.MAX_TEXT_CHUNK = 64 * MiB

    def restore() -> None:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK = before

    return restore


# Training code often changes Pillow's limits for its whole process, so we set ours while we open an image.
our_limits = ProcessSetting(_set_limits)


def require_size(width: int, height: int) -> None:
    """Raise ValueError if an image of this size has more pixels than the limit."""
    if width * height > MAX_PIXELS:
        raise ValueError(f"it declares {width:,} by {height:,} pixels, over the limit of {MAX_PIXELS:,}")
