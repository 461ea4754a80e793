"""An image's fingerprint: its 16 by 16 lowest frequencies, in 138 bytes. It is a stored format.

    byte 0        the version
    byte 1        contrast: the root mean square of the weighted frequencies, in quarters of a grey level
    bytes 2-9     for each quarter of the image, its mean red less grey and blue less grey, as signed bytes
    bytes 10-137  the weighted frequencies over their root mean square, row by row, as 4-bit indexes into LEVELS

Every sum is of whole numbers below 2**53, so the bytes do not depend on the processor or on the order of additions.
"""

import math

import numpy as np
from PIL import Image

from nra_reader.media.viewing import shrunk
from nra_writer.quality.duplicates.identity import FINGERPRINT_VERSION

# The number of bytes before the frequencies.
HEAD = 10
# The number of frequencies along each side.
BAND = 16
_SIDE = 32

# The values that a frequency is rounded to. ZERO is the index of 0 among them.
LEVELS = np.array([-4, -2.8, -2, -1.45, -1, -0.62, -0.3, 0, 0.3, 0.62, 1, 1.45, 2, 2.8, 4])
ZERO = 7
# A photo's amplitudes fall with frequency. Weights undo that, or the outline of a plate would outvote what is on it.
WEIGHTS = np.array([[round(16 * math.hypot(u, v)) for v in range(BAND)] for u in range(BAND)], np.float64)

_STEPS = (LEVELS[1:] + LEVELS[:-1]) / 2
_COSINES = np.array(
    [
        [round(1024 * math.sqrt(2 if u else 1) * math.cos(math.pi * u * (x + 0.5) / _SIDE)) for x in range(_SIDE)]
        for u in range(BAND)
    ],
    np.float64,
)
_GREY = np.array([77.0, 150.0, 29.0])
_HALVES = np.eye(2).repeat(_SIDE // 2, axis=1)
_QUARTERS = np.kron(_HALVES, _HALVES)
# This matrix turns a quarter's sums of red, green and blue into its two tints. The divisor is a power of two, so exact.
_TINTS = (256 * np.eye(3)[:, [0, 2]] - _GREY[:, None]) / (64 * _SIDE * _SIDE)
# Dividing by this leaves the weighted frequencies in 256ths of a grey level, whose squares still add up exactly.
_UNIT = 1024 * 1024 * 16 * _SIDE * _SIDE


def fingerprint(image: Image.Image) -> bytes:
    """Return the fingerprint of an image in any mode, as it looks when upright. The image is left as it is."""
    pixels = np.frombuffer(shrunk(image, (_SIDE, _SIDE)).tobytes(), np.uint8).astype(np.float64).reshape(-1, 3)
    grey = (pixels @ _GREY).reshape(_SIDE, _SIDE)
    # A discrete cosine transform along both sides gives the lowest frequencies.
    weighted = np.rint(_COSINES @ grey @ _COSINES.T * WEIGHTS / _UNIT).ravel()
    contrast = math.sqrt(weighted @ weighted / weighted.size)
    codes = _STEPS.searchsorted(weighted / (contrast or 1)).astype(np.uint8)
    tints = [max(-127, min(127, round(tint))) % 256 for tint in (_QUARTERS @ pixels @ _TINTS).ravel().tolist()]
    head = bytes([FINGERPRINT_VERSION, min(255, round(contrast / 64)), *tints])
    # Two codes of four bits share each byte.
    return head + bytes(codes[0::2] << 4 | codes[1::2])
