"""An image's local features: SIFT keypoints with binary codes, and a small grey picture to confirm a match on.

A code is two words of 64 bits. Mirroring an image leaves the first as it is and inverts the second, so one set of
codes finds mirrored copies too.
"""

import io
import math

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nra_reader.media.viewing import grey_picture
from nra_writer.quality.duplicates.thorough.partitions import Rows, ranks_among_equals

KEYPOINTS = 96
LEAST_KEYPOINTS = 8
KEYPOINT = np.dtype([("even", "<u8"), ("odd", "<u8"), ("x", "<f2"), ("y", "<f2"), ("angle", "<f2"), ("size", "<f2")])
_PIXELS = 144 * 144
# Keypoints are drawn from each cell of this grid in turn, or a caption's sharp letters would take them all.
_GRID = 4


def _projections() -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return two matrices that project a SIFT descriptor onto 64 waves each, from which a binary code is made.

    The waves run over the descriptor's 4 rows, 4 columns and 8 directions. Mirroring the image leaves the first, even
    set as it is, and negates the second, odd set.
    """
    cells = [np.cos(np.pi * k * (np.arange(4) + 0.5) / 4) for k in range(4)]
    turn = np.arange(8) * np.pi / 4
    directions = [(np.cos(k * turn), 0) for k in range(5)] + [(np.sin(k * turn), 1) for k in range(1, 4)]
    waves: tuple[list[NDArray[np.float64]], ...] = ([], [])
    for row, down in enumerate(cells):
        for across in cells:
            for around, odd in directions:
                waves[(row + odd) % 2].append(np.einsum("r,c,d->rcd", down, across, around).ravel())
    even, odd_ones = (np.array([wave / np.linalg.norm(wave) for wave in some], np.float32).T for some in waves)
    return even, odd_ones


_EVEN, _ODD = _projections()
# The median of each even wave over photos, in thousandths, so that each bit is set half of the time.
_MEDIANS = np.array([
    727, 178, 149, 42, 23, 8, -15, -2, -3, -1, -90, -118, -48, -20, -7, -1, 4, 0, 1, 0, 4, 0, 0, 46, 6, 4, -3, 1, -1,
    -9, -3, -1, -62, -13, -34, -16, -8, -1, 2, -1, 0, 0, 13, 13, 9, 4, 1, 0, -1, 1, 0, 0, -1, 0, 0, -8, 2, 1, 1, 0, 0,
    1, -5, -1,
]) / 1000  # fmt: skip


def image_features(content: bytes) -> bytes:
    """Return an image's features: a byte for the number of keypoints, the keypoints, and a small grey JPEG.

    An image with too few keypoints gives empty bytes.
    """
    picture = grey_picture(content, _PIXELS)
    points, descriptors = _sift(np.asarray(picture))
    if len(points) < LEAST_KEYPOINTS:
        return b""
    rows = np.empty(len(points), KEYPOINT)
    rows["x"], rows["y"], rows["angle"], rows["size"] = np.array([(*p.pt, p.angle, p.size) for p in points]).T
    # Taking square roots (RootSIFT) keeps a few strong gradients from deciding.
    rooted = np.sqrt(descriptors / np.maximum(descriptors.sum(axis=1, keepdims=True), 1))
    for name, bits in (("even", rooted @ _EVEN > _MEDIANS), ("odd", rooted @ _ODD > 0)):
        rows[name] = np.packbits(bits, axis=1).view("<u8").ravel()
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=80)
    return bytes([len(rows)]) + rows.tobytes() + encoded.getvalue()


def keypoints_in(features: bytes) -> Rows:
    """Return the keypoints in an image's features. The first byte gives their number."""
    return np.frombuffer(features, KEYPOINT, count=features[0], offset=1)


def picture_in(features: bytes) -> NDArray[np.float32]:
    """Decode the small grey picture that follows the keypoints in an image's features."""
    return np.asarray(Image.open(io.BytesIO(features[1 + features[0] * KEYPOINT.itemsize :])), np.float32)


def _sift(pixels: NDArray[np.uint8]) -> tuple[list[cv2.KeyPoint], NDArray[np.float32]]:
    """Return up to KEYPOINTS strong SIFT keypoints, spread over the picture, and their descriptors.

    A picture with too few gives none.
    """
    sift = cv2.SIFT.create(0, 2, 0.015, 10, 1.6, enable_precise_upscale=True)
    detected = sift.detect(pixels)
    if len(detected) < LEAST_KEYPOINTS:
        return [], np.empty((0, 128), np.float32)
    # Large keypoints count as stronger, since they outlast a change of scale.
    x, y, strength = np.array([(*point.pt, point.response * math.sqrt(point.size)) for point in detected]).T
    cells = (y * _GRID // pixels.shape[0] * _GRID + x * _GRID // pixels.shape[1]).astype(np.int64)
    # Every cell's strongest keypoint is taken first, then every cell's second strongest, and so on.
    order = np.lexsort((-strength, cells))
    chosen = order[np.lexsort((-strength[order], ranks_among_equals(cells[order])))[:KEYPOINTS]]
    points, descriptors = sift.compute(pixels, [detected[number] for number in chosen])
    return list(points), np.asarray(descriptors, np.float32)
