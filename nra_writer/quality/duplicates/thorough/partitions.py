"""Grouping more rows than fit in memory, through the temporary folder."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from nra_writer.quality.duplicates.stats_table import Mask, Positions

Rows = NDArray[np.void]
# About how many rows are worked on at once.
ROWS_AT_ONCE = 2_000_000


def count_partitions(rows: int) -> int:
    """Return how many partitions it takes to hold this many rows, at ROWS_AT_ONCE each."""
    return -(-rows // ROWS_AT_ONCE)


def partitioned(batches: Iterable[Rows], expected: int, key: Callable[[Rows], Positions]) -> Iterator[Rows]:
    """Yield all the rows of `batches` again, in partitions that each fit in memory.

    Rows for which `key` gives the same number share a partition, and keep their order. If the `expected` number of rows
    needs more than one partition, the rows go through temporary files. Empty partitions are not yielded.
    """
    count = count_partitions(expected)
    if count <= 1:
        filled_batches = [rows for rows in batches if len(rows)]
        if filled_batches:
            yield np.concatenate(filled_batches)
        return
    with TemporaryDirectory(prefix="nra-search-") as folder:
        for rows in batches:
            dtype = rows.dtype
            partition_numbers = (key(rows) % count).astype(np.min_scalar_type(count))
            ordered = rows.take(np.argsort(partition_numbers, kind="stable"))
            for number, partition_rows in enumerate(np.split(ordered, np.bincount(partition_numbers).cumsum()[:-1])):
                if len(partition_rows):
                    with Path(folder, str(number)).open("ab") as file:
                        file.write(partition_rows.tobytes())
        for path in sorted(Path(folder).iterdir()):
            yield np.fromfile(path, dtype)
            path.unlink()


def differs_from_previous(ordered: Positions) -> Mask:
    """Return a mask of the values that differ from the one before. The first value counts as differing."""
    starts = np.ones(len(ordered), bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    return starts


def ranks_among_equals(ordered: Positions) -> Positions:
    """Return, for each value of a sorted array, how many equal values come before it: 5 5 7 gives 0 1 0."""
    places = np.arange(len(ordered))
    first_equal_places = np.maximum.accumulate(places * differs_from_previous(ordered))
    return np.asarray(places - first_equal_places)
