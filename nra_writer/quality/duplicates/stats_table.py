"""Many stats files as one table, whose columns are read one file at a time.

A position counts samples across all the files, and a row counts them within one.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from nra_writer.quality.duplicates.identity import FINGERPRINT_SIZE
from nra_writer.quality.duplicates.sample_stats import HeldStats, SampleStats

Positions = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Fingerprints = NDArray[np.uint8]
# A stretch of positions and a number for each, where 0 stands for none.
Codes = Iterator[tuple[slice, NDArray[np.uint32]]]

_DIGEST = np.dtype([("high", "<u8"), ("low", "<u4")])


class StatsTable:
    """The samples of several stats files, numbered in one sequence. Columns are read from disk when asked for."""

    def __init__(self, all_stats: Sequence[SampleStats]) -> None:
        self.all_stats = all_stats
        # The position of each file's first sample, and then the total.
        self.starts = [0, *accumulate(stats.samples for stats in all_stats)]
        self.samples = self.starts[-1]
        self.fingerprinted = sum(stats.fingerprinted for stats in all_stats)
        split_names = {split for stats in all_stats for split in stats.splits if split is not None}
        self.split_names = [None, *sorted(split_names)]

    def __iter__(self) -> Iterator[tuple[slice, SampleStats]]:
        """Yield each stats file that has samples, after the slice of positions that it covers."""
        for start, stats in zip(self.starts, self.all_stats, strict=False):
            if stats.samples:
                yield slice(start, start + stats.samples), stats

    def digests(self) -> Iterator[tuple[slice, NDArray[np.void]]]:
        """Yield each file's positions and its samples' content digests, each split into a high and a low part."""
        for span, stats in self:
            yield span, np.frombuffer(stats.column("digest"), _DIGEST)

    def splits(self) -> Codes:
        """Yield each file's positions and its samples' splits, as indexes into `split_names`."""
        numbers = {name: number for number, name in enumerate(self.split_names)}
        for span, stats in self:
            yield span, _looked_up(stats, "split", [numbers[name] for name in stats.splits])

    def labels(self) -> Codes:
        """Yield each file's positions and the checksums of its samples' labels, with 0 for no label."""
        for span, stats in self:
            yield span, _looked_up(stats, "label", stats.labels)

    def fingerprints(self) -> Iterator[tuple[int, Fingerprints]]:
        """Yield the first position and the fingerprints of each file that has any.

        A missing fingerprint is all zeros.
        """
        for span, stats in self:
            if stats.fingerprinted:
                yield span.start, _mapped_fingerprints(stats)

    def fingerprints_at(self, positions: Positions) -> Fingerprints:
        """Return the fingerprints of the samples at these positions, in the same order."""
        fingerprints = np.empty((len(positions), FINGERPRINT_SIZE), np.uint8)
        for stats, indexes, rows in self._located(positions):
            fingerprints[indexes] = _mapped_fingerprints(stats)[rows]
        return fingerprints

    def feature_kinds(self) -> Iterator[tuple[slice, NDArray[np.uint8]]]:
        """Yield the positions of each file that has features, and the first byte of each sample's features, or 0.

        The bytes end with the last sample that was read for features, so there may be fewer than positions.
        """
        for span, stats in self:
            if "features" in stats.places:
                yield span, np.frombuffer(stats.column("feature_kind"), np.uint8)

    def features(self, positions: Positions) -> Iterator[tuple[int, bytes]]:
        """Yield each of these positions with its sample's features.

        The positions must rise, and each must have features.
        """
        for stats, indexes, rows in self._located(positions):
            with stats.path.open("rb") as file:
                for position, row in zip(positions[indexes].tolist(), rows.tolist(), strict=True):
                    yield position, _read_features(file, stats, row)

    def features_at(self, position: int) -> bytes:
        """Read the thorough search's features of the one sample at this position."""
        number = bisect_right(self.starts, position) - 1
        with self.all_stats[number].path.open("rb", buffering=0) as file:
            return _read_features(file, self.all_stats[number], position - self.starts[number])

    def keys_at(self, positions: Positions) -> list[str]:
        """Return the keys of the samples at these positions, in the same order."""
        sample_keys = [""] * len(positions)
        for stats, indexes, rows in self._located(positions):
            keys_of_file = stats.keys()
            for index, row in zip(indexes.tolist(), rows.tolist(), strict=True):
                sample_keys[index] = keys_of_file[row]
        return sample_keys

    def _located(self, positions: Positions) -> Iterator[tuple[SampleStats, Positions, Positions]]:
        """Sort positions by the stats file that holds them, so that each file is read once.

        Yield each such file, the indexes into `positions` that fall in it, and their rows within the file.
        """
        order = np.argsort(positions)
        bounds = np.searchsorted(positions[order], self.starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            indexes = order[bounds[number] : bounds[number + 1]]
            yield self.all_stats[number], indexes, positions[indexes] - self.starts[number]


def _looked_up(stats: SampleStats, name: str, table: Sequence[int]) -> NDArray[np.uint32]:
    """Read a column of codes, of one byte or four each, and return `table[code]` for each sample."""
    column = stats.column(name)
    return np.array(table, np.uint32).take(np.frombuffer(column, f"u{len(column) // stats.samples}"))


def _read_features(file: BinaryIO, stats: SampleStats, row: int) -> bytes:
    """Read one row's features from its open stats file."""
    # The column `feature_end` holds an offset of 8 bytes for each row. A row starts where the one before it ends.
    ends_offset, _ = stats.places["feature_end"]
    if row == 0:
        file.seek(ends_offset)
        start = 0
        (end,) = array("Q", file.read(8))
    else:
        file.seek(ends_offset + 8 * (row - 1))
        start, end = array("Q", file.read(16))
    features_offset, _ = stats.places["features"]
    file.seek(features_offset + start)
    return file.read(end - start)


def _mapped_fingerprints(stats: SampleStats) -> Fingerprints:
    """Return a stats file's fingerprints as a memory-mapped array, with a row of bytes for each sample."""
    if isinstance(stats, HeldStats):
        return np.frombuffer(stats.column("fingerprint"), np.uint8).reshape(-1, FINGERPRINT_SIZE)
    start, length = stats.places["fingerprint"]
    return np.asarray(np.memmap(stats.path, np.uint8, "r", start, (length // FINGERPRINT_SIZE, FINGERPRINT_SIZE)))
