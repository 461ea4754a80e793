"""Mirroring and turning a fingerprint, which only moves and negates its frequencies.

An orientation is 0 to 7. Its bits say what is done, in this order: 1 mirrors left and right, 2 top and bottom, and
4 swaps rows for columns.
"""

import random
from functools import cache

import numpy as np
from numpy.typing import NDArray

from nra_writer.quality.duplicates.fingerprint import BAND, HEAD, ZERO
from nra_writer.quality.duplicates.stats_table import Fingerprints

ORIENTATIONS = 8
# This many of the lowest frequencies along each side choose a standard orientation, since edits disturb them least.
_STEADY = 8


def _moved(grid: NDArray[np.int64], orientation: int, *, waves: bool) -> NDArray[np.int64]:
    """Return a grid of cells, or with `waves` a grid of cosine frequencies, in another orientation."""
    for bit, axis in ((1, 1), (2, 0)):
        if not orientation & bit:
            continue
        # Mirroring reverses the order of cells. It leaves frequencies in place, and negates the odd ones.
        grid = grid * (-1) ** np.indices(grid.shape)[axis] if waves else np.flip(grid, axis)
    return grid.T if orientation & 4 else grid


_NUMBERED = np.arange(1, BAND * BAND + 1).reshape(BAND, BAND)
_MOVES = np.array([_moved(_NUMBERED, number, waves=True).ravel() for number in range(ORIENTATIONS)])
# For each orientation, where each frequency and each tint comes from.
_SOURCES = np.abs(_MOVES) - 1
_SIGNS = np.sign(_MOVES).astype(np.int8)
_QUARTERS = np.array([_moved(np.arange(4).reshape(2, 2), n, waves=False).ravel() for n in range(ORIENTATIONS)])
_TINTS = 2 + (2 * _QUARTERS[:, :, None] + np.arange(2)).reshape(ORIENTATIONS, -1)
# For each value of a byte, its two codes as signed bytes, side by side in 16 bits so that one look-up gives both.
_SIGNED = (np.stack(np.divmod(np.arange(256), 16), axis=1) - ZERO).astype(np.int8).view(np.uint16).ravel()


def oriented(fingerprints: Fingerprints, orientation: int) -> Fingerprints:
    """Return the fingerprints that the images would have if they were mirrored or turned into that orientation."""
    turned = fingerprints.copy()
    turned[:, 2:HEAD] = fingerprints[:, _TINTS[orientation]]
    moved = _signed(fingerprints).take(_SOURCES[orientation], axis=1) * _SIGNS[orientation]
    # Each two neighbouring codes are read as one 16-bit number, and packed back into one byte.
    code_pairs = (moved + np.int8(ZERO)).view("<u2")
    turned[:, HEAD:] = code_pairs << 4 | code_pairs >> 8
    return turned


def standardized(fingerprints: Fingerprints, rule: int) -> Fingerprints:
    """Return each fingerprint in the orientation that best fits a fixed random pattern, which `rule` seeds.

    Most mirrored and turned copies of an image then end up the same way round. Where two orientations fit about as
    well, copies may still differ, so the search tries several rules.
    """
    # The values are small whole numbers, so the sums are exact and every machine chooses alike.
    steady = _signed(fingerprints)[:, : _STEADY * BAND].astype(np.float32)
    best = (steady @ _patterns(rule)).argmax(axis=1)
    result = fingerprints.copy()
    for orientation in range(1, ORIENTATIONS):
        rows = np.flatnonzero(best == orientation)
        result[rows] = oriented(fingerprints[rows], orientation)
    return result


def _signed(fingerprints: Fingerprints) -> NDArray[np.int8]:
    """Unpack each fingerprint's 4-bit frequency codes into a row of signed numbers, from -7 to 7."""
    return np.asarray(_SIGNED.take(fingerprints[:, HEAD:]).view(np.int8))


@cache
def _patterns(rule: int) -> NDArray[np.float32]:
    """Return a random pattern of signs, seeded by `rule`, as a matrix with a column for each orientation.

    Multiplying an image's lowest frequencies by a column scores the image as if it were in that orientation.
    """
    draw = random.Random(rule).random
    pattern = np.zeros((BAND, BAND))
    draws = np.array([draw() for _ in range(_STEADY * _STEADY)]).reshape(_STEADY, _STEADY)
    pattern[:_STEADY, :_STEADY] = np.where(draws < 0.5, 1, -1)
    columns = np.zeros((BAND * BAND, ORIENTATIONS), np.float32)
    for orientation in range(ORIENTATIONS):
        columns[_SOURCES[orientation], orientation] = pattern.ravel() * _SIGNS[orientation]
    return columns[: _STEADY * BAND]
