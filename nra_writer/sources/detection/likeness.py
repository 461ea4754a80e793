"""Looks at a few pairs of pictures, since names cannot tell `cat/1.jpg, dog/1.jpg` from `left/1.png, right/1.png`."""

import io
import warnings
from statistics import StatisticsError, correlation
from typing import Literal, NamedTuple

from nra_reader.errors import SourceError
from nra_writer.sources.detection.file_sets import FilePair
from nra_writer.sources.detection.survey import first_bytes
from nra_writer.sources.files import IN_MEMORY_BYTES, SourceFile

_PAIRS_LOOKED_AT = 4
_MOST_COMPARISONS = 12
_MOST_PIXELS = 25_000_000
_MOST_COLOURS_OF_A_MASK = 48
_GRID_SIDE = 12
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
Likeness = Literal["mask", "view", ""]


class _Thumbnail(NamedTuple):
    """What is kept of a picture to compare it with another."""

    full_size: tuple[int, int]
    has_few_colours: bool
    # The brightness of each square of a coarse grid.
    grid: bytes


class PictureComparer:
    """Compares pictures a limited number of times, so that detection opens a bounded number of files."""

    def __init__(self) -> None:
        self._comparisons_left = _MOST_COMPARISONS

    def likeness(self, pairs: list[FilePair]) -> Likeness:
        """Return `mask` if each pair's second picture is a mask of its first, and `view` if both show one scene.

        Return "" if neither holds, or once the limit of comparisons is reached. Only the first few pairs are opened.
        """
        if not self._comparisons_left:
            return ""
        self._comparisons_left -= 1
        thumbnails = []
        for pair in pairs[:_PAIRS_LOOKED_AT]:
            main = _thumbnail_of(pair.main)
            companion = _thumbnail_of(pair.companion)
            if main and companion:
                thumbnails.append((main, companion))
        if thumbnails and all(_is_mask_of(companion, main) for main, companion in thumbnails):
            return "mask"
        return "view" if _pairs_show_same_scenes(thumbnails) else ""


def _is_mask_of(mask: _Thumbnail, photo: _Thumbnail) -> bool:
    """Tell whether a picture has a photo's size and only a few colours, while the photo has many."""
    return mask.full_size == photo.full_size and mask.has_few_colours and not photo.has_few_colours


def _pairs_show_same_scenes(pairs: list[tuple[_Thumbnail, _Thumbnail]]) -> bool:
    """Tell whether the two pictures of a pair show one scene, in at least two pairs and in all but at most one."""
    same_scene_count = 0
    for index, (main, companion) in enumerate(pairs):
        # Pictures of one kind are all somewhat alike, so a pair must be more alike than two of different pairs.
        _, next_companion = pairs[(index + 1) % len(pairs)]
        similarity = _similarity(main, companion)
        if similarity > 0.6 and similarity > _similarity(main, next_companion) + 0.15:
            same_scene_count += 1
    return same_scene_count >= max(2, len(pairs) - 1)


def _similarity(first: _Thumbnail, second: _Thumbnail) -> float:
    """Return the correlation of two pictures' brightness, or 0 if one is of a single shade and so has none."""
    try:
        return correlation(list(first.grid), list(second.grid))
    except StatisticsError:
        return 0.0


def _thumbnail_of(file: SourceFile) -> _Thumbnail | None:
    """Decode a picture into what a comparison needs, or return None if it is very large or cannot be read."""
    from PIL import Image

    if file.size > IN_MEMORY_BYTES:
        return None
    try:
        content = io.BytesIO(first_bytes(file, file.size))
        with warnings.catch_warnings(action="ignore"), Image.open(content, formats=_FORMATS) as image:
            width, height = image.size
            if width * height > _MOST_PIXELS:
                return None
            image.draft(None, (128, 128))
            # The nearest pixel is taken, since blending would add colours to a mask.
            small = image.resize((64, 64), Image.Resampling.NEAREST).convert("RGB")
            grid = image.convert("L").resize((_GRID_SIDE, _GRID_SIDE), Image.Resampling.BOX).tobytes()
    except (SourceError, OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        # The build rejects a damaged picture, with its reason.
        return None
    has_few_colours = small.getcolors(_MOST_COLOURS_OF_A_MASK) is not None
    return _Thumbnail((width, height), has_few_colours, grid)
