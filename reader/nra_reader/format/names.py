"""The table that finds a sample by its key or a file's id: a hash table whose buckets are pages."""

import math
import struct
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

# A name row is a name's 12-byte hash, and then its sample's position in the volume, big-endian.
ROW_BYTES = 16
_ROW_NUMBER = struct.Struct(">12xI")
_NAMES_PER_BUCKET = 256
_NAMES_IN_MEMORY = 500_000

# One page of the table: the fragments (bytes 4 and 5 of each name's hash) joined, and each name's sample position.
Bucket = tuple[bytes, list[int]]


class RepeatedName(Exception):
    """Two samples in different volumes have the same name. The arguments are their positions."""


def is_extension(rest: str) -> bool:
    """Return whether `rest`, which follows a sample's key in a file's id, is empty or an extension.

    Such an id needs no place in the table, since it is found through the sample's key.
    """
    return not rest or (rest[0] == "." and "/" not in rest)


def keys_that_could_own(file_id: str) -> list[str]:
    """Return each sample key that this id could be, alone or with an extension: `a/b.c` gives `a/b` and `a/b.c`."""
    name_start = file_id.rfind("/") + 1
    return [file_id[:dot] for dot in range(name_start, len(file_id)) if file_id[dot] == "."] + [file_id]


def bucket_number(name_hash: bytes, buckets: int) -> int:
    """Return which of `buckets` holds a name. The first 4 bytes of its hash are scaled, so buckets keep hash order."""
    return int.from_bytes(name_hash[:4], "big") * buckets >> 32


def positions_in(bucket: Bucket, name_hash: bytes) -> list[int]:
    """Return the positions of the samples in this bucket that may have the name with this hash.

    Only two bytes of the hash are compared. One look-up in 256 matches by chance, so the caller compares the names.
    """
    fragments, positions = bucket
    matches = []
    at = -1
    while (at := fragments.find(name_hash[4:6], at + 1)) >= 0:
        # A match at an odd offset straddles two fragments.
        if at % 2 == 0:
            # Unlike an index, a slice does not raise for a malformed page that has too few positions.
            matches += positions[at // 2 : at // 2 + 1]
    return matches


def buckets_of_rows(rows: bytes) -> Iterator[Bucket]:
    """Yield the pages of one volume's table of names, given its name rows, sorted and joined."""
    starts = range(0, len(rows), ROW_BYTES)
    count = _bucket_count(len(starts))

    def bucket_at(start: int) -> int:
        return bucket_number(rows[start : start + 4], count)

    first_rows = (bisect_left(starts, number, key=bucket_at) for number in range(count + 1))
    for first, end in pairwise(first_rows):
        bucket_rows = rows[first * ROW_BYTES : end * ROW_BYTES]
        # A name row is eight pairs of bytes, and its fragment is the third pair.
        fragments = memoryview(bucket_rows).cast("H")[2::8].tobytes()
        positions = [position for (position,) in _ROW_NUMBER.iter_unpack(bucket_rows)]
        yield fragments, positions


def buckets_of_volumes(files: Sequence[tuple[Path, int]]) -> Iterator[Bucket]:
    """Yield the pages of a root's table of names, by merging its volumes' name rows. Raises RepeatedName.

    `files` has, for each volume, the file of its sorted name rows and the position of its first sample in the archive.
    The buckets are merged in batches, so that memory is bounded.
    """
    import numpy as np

    # "top" is the first 4 bytes of the hash, which choose the bucket, and "rest" is the other 8.
    row_type = np.dtype([("top", ">u4"), ("rest", ">u8"), ("row", ">u4")])
    total = sum(path.stat().st_size for path, _ in files) // ROW_BYTES
    count = _bucket_count(total)
    buckets_per_batch = _NAMES_IN_MEMORY // _NAMES_PER_BUCKET
    batch_edges = [*range(0, count, buckets_per_batch), count]
    # For each file, the row at which each batch starts. `top * count >> 32` is `bucket_number` for a whole array.
    batch_starts = [
        np.searchsorted(np.fromfile(path, row_type)["top"].astype("i8") * count >> 32, batch_edges) for path, _ in files
    ]
    for batch, (first_bucket, end_bucket) in enumerate(pairwise(batch_edges)):
        slices = []
        position_slices = []
        for (path, first_position), starts in zip(files, batch_starts, strict=True):
            row_count = starts[batch + 1] - starts[batch]
            name_rows = np.fromfile(path, row_type, count=row_count, offset=starts[batch] * ROW_BYTES)
            slices.append(name_rows)
            position_slices.append(name_rows["row"].astype("i8") + first_position)
        top = np.concatenate([rows["top"] for rows in slices]).astype("i8")
        rest = np.concatenate([rows["rest"] for rows in slices]).astype("u8")
        positions = np.concatenate(position_slices)
        order = np.lexsort((positions, rest, top))
        top = top[order]
        rest = rest[order]
        positions = positions[order]
        repeats = np.flatnonzero((top[1:] == top[:-1]) & (rest[1:] == rest[:-1]))
        if len(repeats):
            raise RepeatedName(int(positions[repeats[0]]), int(positions[repeats[0] + 1]))
        fragments = (rest >> 48).astype(">u2").tobytes()
        bounds = np.searchsorted(top * count >> 32, range(first_bucket, end_bucket + 1)).tolist()
        for start, end in pairwise(bounds):
            yield fragments[2 * start : 2 * end], positions[start:end].tolist()


def _bucket_count(names: int) -> int:
    return math.ceil(names / _NAMES_PER_BUCKET)
