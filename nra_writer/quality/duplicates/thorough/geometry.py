"""Confirming that two images are one: their keypoints must agree on one affine map, and then their pixels too."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from nra_writer.quality.duplicates.matches import MatchKind
from nra_writer.quality.duplicates.thorough.keypoints import keypoints_in, picture_in
from nra_writer.quality.duplicates.thorough.partitions import Rows

Picture = NDArray[np.float32]
Affine = NDArray[np.float64]

# The codes of corresponding keypoints differ by at most this many bits.
_REACH = 30
# A keypoint agrees with the affine map if it misses it by at most this many pixels.
_MISS = 2.5
_LEAST_INLIERS = 5
_MOST_STRETCH = 2.0
_MOST_SCALE = 3.5
# What two images share must be this much of one of them. Less is a logo, or a neighbouring tile.
_LEAST_OVERLAP = 0.55
# The shared part is judged in square cells of this many pixels a side. Enough of them must have some detail.
_CELL = 12
_LEAST_CELLS = 9
_LEAST_DETAIL = 1.5
# A cell agrees at the correlation _SAME_CELL, and the share _SAME_CELLS of the judged cells must agree.
_SAME_CELL = 0.8
_SAME_CELLS = 0.6
# Two forms differ in a few cells, as a watermark does. So where the share _PLAIN_GROUND of both images is plain
# background, every cell must reach the correlation _SAME_MARKS.
_PLAIN_GROUND = 0.5
_SAME_MARKS = 0.9
# An image counts as uncropped if this much of it is shared.
_WHOLE = 0.93


def compare(one: bytes, other: bytes) -> MatchKind | None:
    """Return how two images differ, given their features, or None if they are not the same picture.

    Their keypoints give an affine map from one to the other. The finer image is warped onto the coarser by that map,
    and the part that they share is compared cell by cell.
    """
    affine = _fit(keypoints_in(one), keypoints_in(other))
    if affine is None:
        return None
    fine = picture_in(one)
    coarse = picture_in(other)
    if abs(np.linalg.det(affine[:, :2])) > 1:
        # The map enlarges, so the two swap places: images are compared at the coarser one's scale.
        affine = np.asarray(cv2.invertAffineTransform(affine), np.float64)
        fine, coarse = coarse, fine
    scale = math.sqrt(abs(np.linalg.det(affine[:, :2])))
    shared_in_coarse = _footprint(fine, affine, coarse)
    shared_in_fine = _footprint(coarse, np.asarray(cv2.invertAffineTransform(affine), np.float64), fine)
    if max(shared_in_coarse.mean(), shared_in_fine.mean()) < _LEAST_OVERLAP:
        return None
    blurred = cv2.GaussianBlur(fine, (0, 0), 0.1 + 0.6 * math.sqrt(max(0, 1 / scale**2 - 1)))
    warped = cv2.warpAffine(blurred, affine, coarse.shape[::-1], borderMode=cv2.BORDER_REPLICATE)
    correlations = _correlations(np.asarray(warped, np.float32), coarse, shared_in_coarse)
    if len(correlations) < _LEAST_CELLS or (correlations >= _SAME_CELL).mean() < _SAME_CELLS:
        return None
    are_forms = all(_background_share(picture[shared_in_coarse]) >= _PLAIN_GROUND for picture in (coarse, warped))
    if are_forms and correlations.min() < _SAME_MARKS:
        return None
    change = _turn(affine) | _outside(coarse, shared_in_coarse) | _outside(fine, shared_in_fine)
    if not change & (MatchKind.CROPPED | MatchKind.BORDERED) and correlations.min() < _SAME_CELL:
        change |= MatchKind.OVERLAID
    return change or MatchKind.RE_ENCODED


def _fit(ones: Rows, others: Rows) -> Affine | None:
    """Return the affine map that takes the most keypoints of one image onto the other's, or None if too few agree.

    The other image is tried both as it is and mirrored.
    """
    even, odd = (np.bitwise_count(ones[word][:, None] ^ others[word]) for word in ("even", "odd"))
    best = None
    most_inliers = _LEAST_INLIERS - 1
    # Mirroring inverts every bit of a code's odd word.
    for mirrored, distances in enumerate((even + odd, even + (64 - odd))):
        closest = distances.argmin(axis=1)
        rows = np.arange(len(ones))
        is_mutual = distances.argmin(axis=0)[closest] == rows
        rows = rows[is_mutual & (distances[rows, closest] <= _REACH)]
        if len(rows) <= most_inliers:
            continue
        # The keypoints of a copy all turn by about the same angle. Few chance matches do, and they stop here.
        sign = 1 if mirrored else -1
        turns = others["angle"][closest[rows]].astype(np.float32) + sign * ones["angle"][rows]
        alike = np.abs((turns[:, None] - turns + 180) % 360 - 180) < 20
        rows = rows[alike[alike.sum(axis=1).argmax()]]
        if len(rows) <= most_inliers:
            continue
        source, target = (np.stack([p["x"], p["y"]], 1).astype(np.float32) for p in (ones[rows], others[closest[rows]]))
        affine, inliers = cv2.estimateAffine2D(source, target, ransacReprojThreshold=_MISS, maxIters=200)
        if affine is not None and inliers.sum() > most_inliers and _is_plausible(np.asarray(affine, np.float64)):
            best, most_inliers = np.asarray(affine, np.float64), int(inliers.sum())
    return best


def _is_plausible(affine: Affine) -> bool:
    """Return whether an affine map could come from editing an image: it neither stretches nor scales too much."""
    if not np.isfinite(affine).all():
        return False
    long, short = np.linalg.svd(affine[:, :2], compute_uv=False)
    return bool(long <= _MOST_STRETCH * short and short > 1 / _MOST_SCALE and long < _MOST_SCALE)


def _footprint(picture: Picture, affine: Affine, on: Picture) -> NDArray[np.bool_]:
    """Return a mask of the pixels of `on` that `picture` covers once the affine map has moved it."""
    return np.asarray(
        cv2.warpAffine(np.ones(picture.shape, np.uint8), affine, on.shape[::-1], flags=cv2.INTER_NEAREST) > 0
    )


def _correlations(one: Picture, other: Picture, shared: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return the correlation of two aligned pictures' detail, for each `shared` cell where either has any."""
    inner = cv2.erode(shared.astype(np.uint8), np.ones((5, 5), np.uint8), borderValue=0)
    left, top, width, height = cv2.boundingRect(inner)
    if min(width, height) < _CELL:
        return np.empty(0, np.float32)

    def means(values: NDArray[np.generic]) -> NDArray[np.float32]:
        """Return the mean of `values` in each cell."""
        part = values[top : top + height, left : left + width].astype(np.float32)
        return np.asarray(cv2.resize(part, (width // _CELL, height // _CELL), interpolation=cv2.INTER_AREA), np.float32)

    # The difference of two blurs keeps the detail, and drops both noise and overall brightness.
    detail, other_detail = (
        cv2.GaussianBlur(picture, (0, 0), 0.9) - cv2.GaussianBlur(picture, (0, 0), 2.5) for picture in (one, other)
    )
    covariance = means(detail * other_detail)
    variance = means(detail * detail)
    other_variance = means(other_detail * other_detail)
    judged = (means(inner) > 0.95) & (np.maximum(variance, other_variance) >= _LEAST_DETAIL**2)
    return np.asarray((covariance / np.sqrt(variance * other_variance + 1e-3))[judged])


def _background_share(pixels: NDArray[np.generic]) -> float:
    """Return the share of the pixels that are near the median brightness, as those of a plain background are."""
    values = pixels.astype(np.float32)
    return float((np.abs(values - np.median(values)) <= 6).mean())


def _outside(picture: Picture, shared: NDArray[np.bool_]) -> MatchKind:
    """Return what a picture has beyond the part that it shares with its copy.

    That is no flag for next to nothing, BORDERED for a plain border, or CROPPED for more of the scene.
    """
    if shared.mean() >= _WHOLE:
        return MatchKind(0)
    beyond = picture[cv2.dilate(shared.astype(np.uint8), np.ones((3, 3), np.uint8)) == 0]
    return MatchKind.BORDERED if len(beyond) and _background_share(beyond) >= 0.7 else MatchKind.CROPPED


def _turn(affine: Affine) -> MatchKind:
    """Return the flags for what an affine map does to an image's orientation: MIRRORED, TURNED, both or neither."""
    (a, b), (c, d) = affine[:, :2]
    askew = abs(b) + abs(c) > 0.05 * (abs(a) + abs(d))
    # A map with a negative determinant mirrors.
    if a * d < b * c:
        return MatchKind.MIRRORED | MatchKind.TURNED if askew else MatchKind.MIRRORED
    return MatchKind.TURNED if askew or a < 0 else MatchKind(0)
