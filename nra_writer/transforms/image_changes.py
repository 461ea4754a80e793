"""Converts an image that is not what the manifest asks for."""

import io
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from nra_reader.media.eight_bit import by_range
from nra_reader.media.image_array import ImageArray, image_array
from nra_reader.media.image_check import decoded_image
from nra_reader.media.orientation import TURNS, orientation_of
from nra_reader.media.picture_shape import Size
from nra_writer.manifest.normalize import ImageSettings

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
    size = shrunk_size(Size(*image.size), settings)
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


def has_deep_pixels(image: Image.Image) -> bool:
    """Return whether an image that has been opened, and not loaded, has more than 8 bits in a band."""
    return image.mode[0] in "IF" or (image.format in ("PNG", "TIFF") and "16" in _raw_mode(image))


def may_keep_depth(image: Image.Image, settings: ImageSettings) -> bool:
    """Return whether the settings allow more than 8 bits: they name no mode, no colour space and no narrower format."""
    # Pillow's PNG holds 16 bits only in one band.
    fits_the_format = settings.format is None or (settings.format == "png" and image.mode.startswith("I;16"))
    return fits_the_format and not settings.modes and not settings.srgb


def converted_deep(content: bytes | Path, settings: ImageSettings) -> tuple[bytes, tuple[str, ...]]:
    """Shrink a picture of more than 8 bits and make it upright, in its own type of number and with all its bands."""
    picture = decoded_image(content)
    values = np.atleast_3d(np.asarray(picture))
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    height, width, _ = values.shape
    size = shrunk_size(Size(width, height), settings)
    if size != (width, height):
        # A bilinear filter never overshoots, so the values stay within their range.
        bands = [Image.fromarray(band.astype(np.float32)) for band in np.moveaxis(values, 2, 0)]
        resized = np.stack([np.asarray(band.resize(size, Image.Resampling.BILINEAR)) for band in bands], axis=2)
        if values.dtype.kind != "f":
            resized = np.rint(resized)
        values = resized.astype(values.dtype)
    if isinstance(picture, ImageArray):
        return encoded_losslessly(image_array(values, picture.has_alpha))
    return encoded_losslessly(Image.fromarray(values[..., 0]))


def encoded_losslessly(image: Image.Image | ImageArray) -> tuple[bytes, tuple[str, ...]]:
    """Return an image as a PNG, or as a TIFF if Pillow's PNG cannot hold it, with that format's extensions."""
    file = io.BytesIO()
    if isinstance(image, ImageArray):
        _write_tiff(file, image)
    elif image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"):
        image.save(file, "PNG")
        return file.getvalue(), ("png",)
    else:
        image.save(file, "TIFF")
    return file.getvalue(), ("tif", "tiff")


def _write_tiff(file: io.BytesIO, image: ImageArray) -> None:
    """Write an image of any number of bands, and of any type of number, as a compressed TIFF."""
    import tifffile

    values = np.asarray(image)
    bands = values.shape[2]
    if bands == 1:
        tifffile.imwrite(file, values[..., 0], compression="zlib", metadata=None)
        return
    is_colour = bands - image.has_alpha == 3
    extra_samples = ["unspecified"] * (bands - 3 if is_colour else bands - 1)
    if image.has_alpha:
        extra_samples[-1] = "unassalpha"
    tifffile.imwrite(
        file,
        values,
        photometric="rgb" if is_colour else "minisblack",
        planarconfig="contig",
        extrasamples=extra_samples,
        compression="zlib",
        metadata=None,
    )


def shrunk_size(size: Size, settings: ImageSettings) -> Size:
    """Return a size scaled down in proportion to fit `max_side`. An image is never enlarged."""
    side = min(settings.max_side or max(size), max(size))
    return Size(max(1, round(size.width * side / max(size))), max(1, round(size.height * side / max(size))))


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
        # Grey would lose the colours of an image for which only RGBA and L are allowed.
        mode = "RGBA"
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
