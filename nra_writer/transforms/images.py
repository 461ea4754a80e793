"""Reads an image to find what it is and whether it is whole."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image, UnidentifiedImageError

from nra_reader.limits import MAX_PIXELS
from nra_reader.media.deep_images import TIFF_MARKS, is_deep, read_tiff, tiff_shape
from nra_reader.media.masks import is_mask_field
from nra_reader.media.opening import FORMATS, our_limits
from nra_reader.media.orientation import orientation_of
from nra_writer.manifest.normalize import Check, ImageSettings
from nra_writer.quality.duplicates.fingerprint import DRAFT_SIZE, fingerprint
from nra_writer.sample import Blob, Sample
from nra_writer.transforms.base import BadSample, opened, replace_content

# This limit is on all the frames of an animation together.
_MAX_ANIMATION_PIXELS = 8 * MAX_PIXELS


def normalize_image(
    check: Check, settings: ImageSettings | None, fingerprints: bool, blob: Blob, sample: Sample
) -> str | None:
    """Convert an image in place if the settings ask for it, check it, and record its facts on the Blob.

    Return a notice's topic if there is something to tell the user, and otherwise None. Raise BadSample if it is
    damaged.
    """
    with opened(blob) as file:
        start = file.read(4096)
    topic = None
    try:
        if settings:
            topic = _convert(settings, blob, sample)
        with open_image(blob) as image:
            if not settings and image.format not in ("PNG", "TIFF") and is_deep(image, start):
                topic = "an image of more than 8 bits in a format that `decode=True` refuses"
            blob.facts = _facts(image, check == "decode", fingerprints)
    except _UnknownToPillow:
        if not start.startswith(TIFF_MARKS):
            raise
        blob.facts = _facts_of_tiff(blob, check == "decode")
        return "a TIFF of many bands or rare samples, stored unconverted" if settings else None
    return topic


class _UnknownToPillow(BadSample):
    """Pillow cannot identify the file. It may still be a TIFF of a kind that only `read_tiff` decodes."""


def _convert(settings: ImageSettings, blob: Blob, sample: Sample) -> str | None:
    """Replace an image's bytes if it does not meet the settings.

    Return a notice's topic if that loses frames or depth. A segmentation mask is only shrunk and turned, since its
    pixels are class ids.
    """
    from nra_writer.transforms import image_changes

    field = next(name for name, value in sample.fields.items() if value is blob)
    has_other_image = any(
        value is not blob and type(value) is Blob and value.kind == "image" for value in sample.fields.values()
    )
    with open_image(blob) as image:
        # Colours in a palette are class ids when the image goes with a picture.
        looks_like_mask = has_other_image and image.mode == "P" and image.format != "GIF" and field != "image"
        if is_mask_field(field) or looks_like_mask:
            new_mask = image_changes.converted_mask(image, settings)
            if new_mask:
                replace_content(blob, sample, *new_mask)
            return None
        if image_changes.conforms(image, settings):
            return None
        topic = None
        if getattr(image, "is_animated", False):
            topic = "an image of several frames, of which converting keeps the first"
        if image.mode in ("I", "F") or image.mode.startswith("I;"):
            topic = "an image of more than 8 bits, which converting scales to 8"
        replace_content(blob, sample, *image_changes.converted(image, settings))
        return topic


def _facts_of_tiff(blob: Blob, decode: bool) -> dict[str, Any]:
    """Return the facts of a TIFF that Pillow cannot open.

    With `decode` it is read whole. Raise BadSample if it is damaged.
    """
    try:
        with opened(blob) as file:
            height, width, bands, kind = tiff_shape(file)
            if decode:
                file.seek(0)
                read_tiff(file)
    except MemoryError:
        raise
    except Exception as error:
        raise BadSample(f"the image cannot be decoded: {error or type(error).__name__}") from None
    return {"format": "TIFF", "width": width, "height": height, "mode": f"{bands} x {kind}"}


@contextmanager
def open_image(blob: Blob) -> Iterator[Image.Image]:
    """Open a Blob with Pillow, within our limits on size.

    Whatever goes wrong with the image in the block is raised as BadSample, which rejects the sample.
    """
    try:
        with (
            our_limits,
            opened(blob) as file,
            warnings.catch_warnings(action="ignore"),
            Image.open(file, formats=FORMATS) as image,
        ):
            _require_size(image)
            yield image
    except BadSample:
        raise
    except UnidentifiedImageError:
        reason = "it is empty" if blob.content == b"" else "it is no image in a known format"
        raise _UnknownToPillow(reason) from None
    except Image.DecompressionBombError:
        raise BadSample(f"it declares more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Damaged files make Pillow raise nearly anything.
        # Running out of memory or a failing disk says nothing about the image, so neither rejects the sample.
        is_disk_error = getattr(error, "errno", None) and not isinstance(blob.content, bytes)
        if isinstance(error, MemoryError) or is_disk_error:
            raise
        raise BadSample(f"the image cannot be decoded: {error or type(error).__name__}") from None


def _require_size(image: Image.Image) -> None:
    """Raise BadSample if the image's header declares more pixels than the limit, before any is decoded."""
    if image.width * image.height > MAX_PIXELS:
        raise BadSample(f"it declares {image.width:,} by {image.height:,} pixels, over the limit of {MAX_PIXELS:,}")


def _facts(image: Image.Image, decode: bool, fingerprints: bool) -> dict[str, Any]:
    """Return an open image's format, mode, and width and height when upright.

    With `decode`, the pixels are read too, so that damage raises. The facts then include an animation's number of
    frames and, with `fingerprints`, the fingerprint.
    """
    width, height = image.size
    # An orientation over 4 means that the image lies on its side. Pillow has already swapped the sides of a TIFF.
    if image.format != "TIFF" and orientation_of(image) > 4:
        width, height = height, width
    facts: dict[str, Any] = {"format": image.format, "width": width, "height": height, "mode": image.mode}
    if decode:
        image.draft(None, DRAFT_SIZE)
        image.load()
        if fingerprints:
            facts["fingerprint"] = fingerprint(image)
        # A camera's further frames are previews and depth maps, which editors often cut off.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            facts["frames"] = _read_other_frames(image)
    return facts


def _read_other_frames(image: Image.Image) -> int:
    """Decode an animation's frames after the first, to find any damage, and return how many it has in all."""
    frames = image.n_frames  # type: ignore[attr-defined]
    pixels = 0
    for frame in range(1, frames):
        image.seek(frame)
        _require_size(image)
        pixels += image.width * image.height
        if pixels > _MAX_ANIMATION_PIXELS:
            raise BadSample(f"its frames hold more than the limit of {_MAX_ANIMATION_PIXELS:,} pixels")
        image.load()
    return int(frames)
