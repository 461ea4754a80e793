"""Comparing fingerprints, many at a time: a coarse sketch for the index, and the finer check that decides."""

import numpy as np
from numpy.typing import NDArray

from nra_writer.quality.duplicates.fingerprint import BAND, HEAD, LEVELS, WEIGHTS, ZERO
from nra_writer.quality.duplicates.orientation import ORIENTATIONS, oriented
from nra_writer.quality.duplicates.stats_table import Fingerprints, Mask

Floats = NDArray[np.float32]

# Copies of a photo mostly score over 0.95. Two dishes on like plates, shot alike, reach 0.7.
SAME_PHOTO = 0.9

# An image below any of these is too plain to tell from others: blank, a gradient, a lone mark or a border.
_LEAST_CONTRAST = 6
_LEAST_FREQUENCIES = 96
_LEAST_RANK = 2
# Where both images are tinted this strongly, in grey levels, their tints must correlate this well.
_CLEAR_TINT = 12
_SAME_TINTS = 0.6
# The tints of a one-coloured image's quarters differ by at most this.
_EVEN_TINT = 2
# A drawing has this share of its cells at one brightness, or less than this contrast. 98 photos in 100 have neither.
_PLAIN_GROUND = 0.4
_FINE_MARKS = 32

# _PAIRS gives the two frequencies that each value of a byte holds. The sixteenth code is not used.
_LEVELS = np.append(LEVELS, 0)
_PAIRS = np.stack([np.repeat(_LEVELS, 16), np.tile(_LEVELS, 16)], axis=1).astype(np.float32)
_WEIGHTS = WEIGHTS.astype(np.float32)
_UNWEIGHTS = np.divide(1, _WEIGHTS, out=np.zeros_like(_WEIGHTS), where=_WEIGHTS > 0)
# The frequencies in a sketch, lowest first. The very lowest is the mean, which a fingerprint leaves out.
_SKETCHED = np.argsort(WEIGHTS, axis=None, kind="stable")[1:129]


def _cosines(places: NDArray[np.floating]) -> Floats:
    """Return a row for each frequency, with its cosine wave's values at `places`, which are fractions of a side."""
    waves = np.sqrt(2) * np.cos(np.pi * np.arange(BAND)[:, None] * places)
    waves[0] = 1
    return np.asarray(waves, np.float32)


_FINE = (np.arange(256) + 0.5) / 256
_CUTS = np.linspace(-0.05, 0.05, 9)
# What cutting so much from each end of a side, or adding it, does to the frequencies along that side.
_CROPS = np.array(
    [_cosines(_FINE) @ _cosines(a + _FINE * (1 - a - b)).T / len(_FINE) for a in _CUTS for b in _CUTS], np.float32
)
# These turn frequencies into a grid of cells. In _CELLS the outermost count for less, as a cropped copy lacks them.
_WAVES = _cosines((np.arange(BAND) + 0.5) / BAND)
_CELLS = _WAVES * np.array([0.5, *[1] * (BAND - 2), 0.5], np.float32)


def distinctive(fingerprints: Fingerprints) -> Mask:
    """Return a mask of the images that have enough detail that looking alike means being the same picture."""
    frequencies = _frequencies(fingerprints)
    overlaps = frequencies @ frequencies.mT
    # The ratio of these two is about the number of boxes that it takes to draw the image. A photo's is near 6.
    intricate = np.square(_dot(frequencies, frequencies)) >= _LEAST_RANK * _dot(overlaps, overlaps)
    varied = np.count_nonzero(frequencies, (1, 2)) >= _LEAST_FREQUENCIES
    return np.asarray((fingerprints[:, 1] >= _LEAST_CONTRAST) & varied & intricate)


def monochrome(fingerprints: Fingerprints) -> Mask:
    """Return a mask of the images that are grey, or of one tint all over as a scanned page is."""
    tints = fingerprints[:, 2:HEAD].view(np.int8).reshape(-1, 4, 2).astype(np.int16)
    return np.asarray(np.ptp(tints, axis=1).max(axis=1) <= _EVEN_TINT)


def drawn(fingerprints: Fingerprints) -> Mask:
    """Return a mask of the one-coloured images that are marks on a plain background.

    The marks may be bold, such as a digit, or fine, such as a form's print.
    """
    cells = (_WAVES.T @ (_frequencies(fingerprints) * _UNWEIGHTS) @ _WAVES).reshape(len(fingerprints), -1)
    median = np.sort(cells, axis=1)[:, cells.shape[1] // 2, None]
    is_background = np.abs(cells - median) < cells.std(axis=1, keepdims=True) / 4
    marks = (is_background.mean(axis=1) >= _PLAIN_GROUND) | finely_marked(fingerprints)
    return np.asarray(monochrome(fingerprints) & marks)


def finely_marked(fingerprints: Fingerprints) -> Mask:
    """Return a mask of the images whose contrast byte is low, as that of a page of fine print is."""
    return np.asarray(fingerprints[:, 1] < _FINE_MARKS)


def sketches(fingerprints: Fingerprints) -> NDArray[np.uint64]:
    """Return each image's sketch: the signs of its 128 lowest frequencies, as two 64-bit words.

    The first word holds the lower frequencies, which edits disturb less.
    """
    codes = fingerprints[:, HEAD + _SKETCHED // 2] >> np.where(_SKETCHED % 2, 0, 4).astype(np.uint8) & 15
    return np.ascontiguousarray(np.packbits(codes > ZERO, axis=1)).view(np.uint64)


def same_photo(ones: Fingerprints, others: Fingerprints) -> Mask:
    """Return a mask of the pairs that show the same photo: their detail agrees, and their colours do not disagree."""
    return (similarity(ones, others) >= SAME_PHOTO) & ~_recoloured(ones, others)


def in_each_orientation(ones: Fingerprints, others: Fingerprints) -> Floats:
    """Return the similarity of each pair, in a row for each of the eight orientations of `ones`."""
    turned = np.concatenate([oriented(ones, orientation) for orientation in range(ORIENTATIONS)])
    return similarity(turned, np.tile(others, (ORIENTATIONS, 1))).reshape(ORIENTATIONS, -1)


def similarity(ones: Fingerprints, others: Fingerprints) -> Floats:
    """Return, for each pair of images, the correlation of their detail once one is cropped to fit the other.

    A similarity of 1 means the same image.
    """
    unweighted = _frequencies(ones) * _UNWEIGHTS
    target = _frequencies(others)
    weighted_target = target * _WEIGHTS
    # The best vertical and horizontal crops depend on each other a little, so the vertical one is chosen twice.
    vertical_crop = _best_crop(weighted_target @ unweighted.mT)
    horizontal_crop = _best_crop(weighted_target.mT @ (vertical_crop @ unweighted))
    narrowed = unweighted @ horizontal_crop.mT
    fitted = _best_crop(weighted_target @ narrowed.mT) @ narrowed * _WEIGHTS
    one, other = (_CELLS.T @ frequencies @ _CELLS for frequencies in (fitted, target))
    return np.asarray(_dot(one, other) / np.sqrt(np.maximum(_dot(one, one) * _dot(other, other), 1e-9)))


def _best_crop(agreement: Floats) -> Floats:
    """Return, for each pair of images, the matrix of the slight crop along one side that aligns them best.

    `agreement` holds the products of one image's frequencies along that side with the other's.
    """
    scores = agreement.reshape(len(agreement), BAND * BAND) @ _CROPS.reshape(len(_CROPS), -1).T
    return np.asarray(_CROPS[scores.argmax(axis=1)])


def _recoloured(ones: Fingerprints, others: Fingerprints) -> Mask:
    """Return a mask of the pairs that are both clearly tinted, but in different colours.

    The same shirt in red and in blue is two pictures. A grey copy has no tint to disagree with.
    """
    one, other = (fingerprints[:, 2:HEAD].view(np.int8).astype(np.float32) for fingerprints in (ones, others))
    strengths = np.linalg.norm([one, other], axis=2)
    # Over four quarters, the norm is twice the strength of a typical one.
    tinted = strengths.min(axis=0) >= 2 * _CLEAR_TINT
    return np.asarray(tinted & ((one * other).sum(axis=1) < _SAME_TINTS * strengths.prod(axis=0)))


def _frequencies(fingerprints: Fingerprints) -> Floats:
    """Unpack each fingerprint's 4-bit codes into its 16 by 16 grid of weighted frequencies."""
    return _PAIRS.take(fingerprints[:, HEAD:], axis=0).reshape(-1, BAND, BAND)


def _dot(ones: Floats, others: Floats) -> Floats:
    """Return the dot product of each pair of grids."""
    return np.asarray(np.einsum("nuv,nuv->n", ones, others))
