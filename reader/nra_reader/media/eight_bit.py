"""Two ways to scale deep pixels to 8 bits, where Pillow would clip them. Results depend on each, so both stay."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def by_range(pixels: Any) -> NDArray[np.uint8]:
    """Scale pixels to 8 bits by the range of their type: 0 to 65,535 for integers, and 0 to 1 for floats.

    Values outside that range widen it, and NaN and infinities count as 0. This rule is for images that are converted.
    """
    full = 1.0 if np.asarray(pixels).dtype.kind == "f" else 65535.0
    values = np.nan_to_num(np.array(pixels, np.float32), posinf=0, neginf=0)
    low = min(0.0, float(values.min()))
    high = max(full, float(values.max()))
    return np.asarray(np.rint((values - low) * (255 / (high - low))), np.uint8)


def by_brightest(pixels: Any) -> NDArray[np.uint8]:
    """Scale pixels to 8 bits so that the brightest value is white, and 0 or the most negative value is black.

    This rule is for fingerprints and previews, since deep images seldom fill the range of their type.
    """
    values = np.nan_to_num(np.array(pixels, np.float32), copy=False, posinf=0, neginf=0)
    # Scaling to the range from -1 to 1 comes first, so that the subtraction cannot overflow.
    values /= max(float(values.max()), -float(values.min())) or 1
    values -= min(float(values.min()), 0)
    values *= 255 / (float(values.max()) or 1)
    return values.round().astype(np.uint8)
