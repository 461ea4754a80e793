"""Looks at a few pairs of pictures, since names cannot tell `cat/1.jpg, dog/1.jpg` from `left/1.png, right/1.png`."""

import io
import warnings
from statistics import StatisticsError, correlation
from typing import Literal, NamedTuple

from nra_reader.errors import SourceError
from nra_writer.sources.detection.survey import start_of
from nra_writer.sources.files import IN_MEMORY_BYTES, SourceFile

_PAIRS_LOOKED_AT = 4
_MOST_LOOKS = 12
_MOST_PIXELS = 25_000_000
_MOST_COLOURS_OF_A_MASK = 48
_SIDE = 12
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
Likeness = Literal["mask", "view", ""]


class _Glance(NamedTuple):
    size: tuple[int, int]
    has_few_colours: bool
    # The brightness of each square of a coarse grid.
    grid: bytes


class Looks:
    """Compares pictures until its allowance is spent, so that a survey opens a bounded number of files."""

    def __init__(self) -> None:
        self._left = _MOST_LOOKS

    def likeness(self, pairs: list[tuple[SourceFile, SourceFile]]) -> Likeness:
        """Return `mask` if each second picture is a mask of the first, and `view` if both show one scene."""
        if not self._left:
            return ""
        self._left -= 1
        glances = [(_glance(one), _glance(other)) for one, other in pairs[:_PAIRS_LOOKED_AT]]
        seen = [(one, other) for one, other in glances if one and other]
        if seen and all(one.size == other.size and other.has_few_colours > one.has_few_colours for one, other in seen):
            return "mask"
        if len(seen) < 2:
            return ""
        # Pictures of one kind are all somewhat alike, so a pair must be more alike than two of different pairs.
        own = [_alike(one, other) for one, other in seen]
        crossed = [_alike(one, other) for (one, _), (_, other) in zip(seen, [*seen[1:], seen[0]], strict=True)]
        are_views = [mine > 0.6 and mine > theirs + 0.15 for mine, theirs in zip(own, crossed, strict=True)]
        return "view" if sum(are_views) >= max(2, len(seen) - 1) else ""


def _alike(one: _Glance, other: _Glance) -> float:
    try:
        return correlation(list(one.grid), list(other.grid))
    except StatisticsError:
        return 0.0


def _glance(file: SourceFile) -> _Glance | None:
    from PIL import Image

    if file.size > IN_MEMORY_BYTES:
        return None
    try:
        content = io.BytesIO(start_of(file, file.size))
        with warnings.catch_warnings(action="ignore"), Image.open(content, formats=_FORMATS) as image:
            size = image.size
            if size[0] * size[1] > _MOST_PIXELS:
                return None
            image.draft(None, (128, 128))
            small = image.resize((64, 64), Image.Resampling.NEAREST).convert("RGB")
            grid = image.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BOX).tobytes()
    except (SourceError, OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        # The build rejects a damaged picture, with its reason.
        return None
    return _Glance(size, small.getcolors(_MOST_COLOURS_OF_A_MASK) is not None, grid)
