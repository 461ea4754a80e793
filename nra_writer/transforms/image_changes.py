"""Converts an image that is not what the manifest asks for."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from nra_reader.media.eight_bit import by_range
from nra_reader.media.orientation import TURNS, orientation_of
from nra_writer.manifest.normalize import ImageSettings
from nra_writer.transforms.base import BadSample

_EXTENSIONS = {"jpeg": ("jpg", "jpeg"), "png": ("png",), "webp": ("webp",)}
_GREY_MODES = ("1", "L", "LA", "La", "I", "F")


def conforms(image: Image.Image, settings: ImageSettings) -> bool:
    """Return whether an image already meets all the settings, so that its bytes can be kept."""
    allowed_formats = [settings.format, *(settings.keep_formats or ())]
    if settings.format and str(image.format).lower() not in allowed_formats:
        return False
    if settings.max_side and max(image.size) > settings.max_side:
        return False
    if settings.upright and orientation_of(image) != 1:
        return False
    if settings.srgb and (image.mode in ("CMYK", "LAB") or _foreign_profile(image) is not None):
        return False
    return not settings.modes or _has_wanted_mode(image, settings)


def converted(image: Image.Image, settings: ImageSettings) -> tuple[bytes, tuple[str, ...]]:
    """Encode an image anew as the settings ask, and return its bytes and the extensions of its format.

    The image always comes out upright, since its EXIF is not copied.
    """
    source_format = "jpeg" if image.format == "MPO" else str(image.format).lower()
    default_format = source_format if source_format in _EXTENSIONS else "png"
    format = settings.format or default_format
    # A JPEG that only needs shrinking stays one, where JPEGs are welcome.
    if source_format in (settings.keep_formats or ()) and settings.max_side and max(image.size) > settings.max_side:
        format = source_format
    size = _shrunk_size(image, settings)
    if size != image.size:
        # A JPEG decodes faster at a smaller scale. Twice the final size leaves the filter enough to work on.
        image.draft(None, (size[0] * 2, size[1] * 2))
    default_modes = ["RGB", "L"] if format == "jpeg" else ["RGB", "L", "RGBA"]
    modes = list(settings.modes or default_modes)
    if format == "jpeg" and "RGBA" in modes:
        modes = [*(mode for mode in modes if mode != "RGBA"), "RGB"]
    pixels = viewed(image, modes, srgb=settings.srgb, size=size)
    options: dict[str, Any] = {"icc_profile": pixels.info.get("icc_profile")}
    if format == "jpeg":
        subsampling = "4:4:4" if settings.quality >= 95 else "4:2:0"
        options |= {"quality": settings.quality, "subsampling": subsampling}
    elif format == "webp":
        options |= {"quality": settings.quality, "lossless": settings.quality == 100, "exact": True}
    file = io.BytesIO()
    pixels.save(file, format, **options)
    return file.getvalue(), _EXTENSIONS[format]


def converted_mask(image: Image.Image, settings: ImageSettings) -> tuple[bytes, tuple[str, ...]] | None:
    """Shrink and turn a segmentation mask, and return its bytes and its format's extensions.

    Return None if it needs neither change. The pixels are class ids, so they are never blended, and they keep their
    mode, palette and depth.
    """
    size = _shrunk_size(image, settings)
    turn = TURNS.get(orientation_of(image))
    if size == image.size and not (settings.upright and turn):
        return None
    if "16" in _raw_mode(image) and len(image.getbands()) > 1:
        raise BadSample("it is a mask with several bands of 16 bits, which cannot be resized without loss")
    pixels = image.resize(size, Image.Resampling.NEAREST)
    if turn is not None:
        pixels = pixels.transpose(turn)
    pixels.info = {name: value for name, value in image.info.items() if name == "transparency"}
    file = io.BytesIO()
    if pixels.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"):
        pixels.save(file, "PNG")
        return file.getvalue(), ("png",)
    pixels.save(file, "TIFF")
    return file.getvalue(), ("tif", "tiff")


def _shrunk_size(image: Image.Image, settings: ImageSettings) -> tuple[int, int]:
    """Return the image's size scaled down in proportion to fit `max_side`. An image is never enlarged."""
    side = min(settings.max_side or max(image.size), max(image.size))
    return max(1, round(image.width * side / max(image.size))), max(1, round(image.height * side / max(image.size)))


def viewed(image: Image.Image, modes: list[str], *, srgb: bool, size: tuple[int, int] | None = None) -> Image.Image:
    """Return an image's first frame as a viewer shows it: upright, and in the nearest of the 8-bit `modes`.

    Transparency becomes white unless the mode is RGBA. With `srgb`, the colours are converted to sRGB. `size` is the
    size to scale to, before the image is turned.
    """
    transparent_colour = _rescaled_transparent_colour(image)
    image.load()
    turn = TURNS.get(orientation_of(image))
    profile = image.info.get("icc_profile")
    foreign_profile = _foreign_profile(image)
    is_grey = image.mode in _GREY_MODES or image.mode.startswith("I;")
    pixels, alpha = _eight_bit(image, transparent_colour)
    mode = _nearest_mode(modes, is_grey=is_grey, has_alpha=alpha is not None)
    # A profile describes one colour space, and cannot go along into another.
    if srgb or pixels.mode != mode.removesuffix("A"):
        pixels = _in_srgb(pixels, foreign_profile)
        profile = None
    pixels = pixels.convert(mode.removesuffix("A"))
    if mode == "RGBA":
        opacity = 255 if alpha is None else alpha
        pixels.putalpha(opacity)
    elif alpha is not None:
        pixels = Image.composite(pixels, Image.new(mode, pixels.size, "white"), alpha)
    if size and size != pixels.size:
        pixels = pixels.resize(size, Image.Resampling.LANCZOS)
    if turn is not None:
        pixels = pixels.transpose(turn)
    pixels.info = {"icc_profile": profile} if profile else {}
    return pixels


def _nearest_mode(modes: list[str], *, is_grey: bool, has_alpha: bool) -> str:
    """Return the one of the allowed `modes`, among L, RGB and RGBA, that suits an image best."""
    if "L" in modes and (is_grey or modes == ["L"]):
        mode = "L"
    elif "RGB" in modes:
        mode = "RGB"
    else:
        mode = modes[-1]
    if "RGBA" in modes and has_alpha:
        return "RGBA"
    return mode


def _raw_mode(image: Image.Image) -> str:
    """Return how the pixels of an unloaded PNG or TIFF are stored, such as "RGB;16B", and for other images their mode.

    `image.mode` does not tell: Pillow opens 16-bit colour and 2-bit grey as if they had 8 bits.
    """
    tiles = getattr(image, "tile", None)
    if not tiles or image.format not in ("PNG", "TIFF"):
        return image.mode
    # The decoder's arguments are the raw mode alone, or a tuple that starts with it.
    arguments = tiles[0].args
    return arguments if isinstance(arguments, str) else str(arguments[0])


def _has_wanted_mode(image: Image.Image, settings: ImageSettings) -> bool:
    """Return whether an image is stored in one of `settings.modes` at 8 bits, with no transparent colour.

    An animation never counts, but a camera's MPO with further frames does.
    """
    return (
        image.mode in (settings.modes or ())
        and not any(map(str.isdigit, _raw_mode(image)))
        and "transparency" not in image.info
        and (image.format == "MPO" or not getattr(image, "is_animated", False))
    )


def _rescaled_transparent_colour(image: Image.Image) -> Any:
    """Return a PNG's transparent colour scaled to 8 bits, as Pillow scales its pixels. None if it needs no scaling."""
    colour = image.info.get("transparency")
    raw_mode = _raw_mode(image)
    if image.mode == "RGB" and "16" in raw_mode and isinstance(colour, tuple):
        return tuple(channel >> 8 for channel in colour)
    if raw_mode in ("L;2", "L;4") and isinstance(colour, int):
        brightest = (1 << int(raw_mode[2])) - 1
        if colour <= brightest:
            return colour * 255 // brightest
    return None


def _eight_bit(image: Image.Image, transparent_colour: Any) -> tuple[Image.Image, Image.Image | None]:
    """Split an image into its colours, in 8-bit L, RGB, CMYK or LAB, and its alpha channel, or None if it has none.

    `transparent_colour`, unless it is None, replaces the one that the image declares.
    """
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        values = np.asarray(image)
        transparent_value = image.info.get("transparency")
        alpha = None
        if transparent_value is not None:
            alpha = Image.fromarray(np.where(values == transparent_value, 0, 255).astype(np.uint8))
        return Image.fromarray(by_range(values)), alpha
    if image.has_transparency_data:
        if transparent_colour is not None:
            image.info["transparency"] = transparent_colour
        with_alpha = image.convert("LA") if image.mode == "La" else image.convert("RGBA")
        mode = "L" if image.mode in _GREY_MODES else "RGB"
        return with_alpha.convert(mode), with_alpha.getchannel("A")
    if image.mode in ("L", "RGB", "CMYK", "LAB"):
        return image, None
    mode = "L" if image.mode == "1" else "RGB"
    return image.convert(mode), None


def _foreign_profile(image: Image.Image) -> ImageCms.ImageCmsProfile | None:
    """Return the image's ICC colour profile, or None if it has none, or one that is sRGB or cannot be read."""
    content = image.info.get("icc_profile")
    return _parse_foreign(content) if content and isinstance(content, bytes) else None


@lru_cache(16)
def _parse_foreign(content: bytes) -> ImageCms.ImageCmsProfile | None:
    """Parse an ICC colour profile. Return None for sRGB, and for one that cannot be read: viewers take both as sRGB."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
        return None if "srgb" in (profile.profile.profile_description or "").lower() else profile
    except (OSError, ImageCms.PyCMSError):
        return None


def _in_srgb(pixels: Image.Image, profile: ImageCms.ImageCmsProfile | None) -> Image.Image:
    """Return the pixels converted from their colour profile to sRGB.

    Without a usable profile, grey stays as it is and other modes are simply converted to RGB.
    """
    if profile is not None:
        try:
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(pixels, profile, srgb, outputMode="RGB") or pixels
        except ImageCms.PyCMSError:
            pass  # The profile is for another colour space than the image's, and viewers pass over it too.
    return pixels if pixels.mode == "L" else pixels.convert("RGB")
