"""The table that finds a sample by its key or a file's id: a hash table whose buckets are pages."""

import math
import struct
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

# A name's 12-byte hash, then its sample's row in the volume, big-endian.
ROW_BYTES = 16
_ROW_NUMBER = struct.Struct(">12xI")
_NAMES_PER_BUCKET = 256
_NAMES_IN_MEMORY = 500_000

# Two more bytes of each name's hash, joined, and the position of each.
Bucket = tuple[bytes, list[int]]


class RepeatedName(Exception):
    """Its arguments are the positions of two samples, in different volumes, that have the same name."""


def is_extension(rest: str) -> bool:
    """An id that is its sample's key and then such a rest needs no place in the table."""
    return not rest or (rest[0] == "." and "/" not in rest)


def keys_that_could_own(file_id: str) -> list[str]:
    base = file_id.rfind("/") + 1
    return [file_id[:dot] for dot in range(base, len(file_id)) if file_id[dot] == "."] + [file_id]


def bucket_number(name_hash: bytes, buckets: int) -> int:
    return int.from_bytes(name_hash[:4], "big") * buckets >> 32


def positions_in(bucket: Bucket, name_hash: bytes) -> list[int]:
    """The samples that may have this name. One in 256 is a chance match, so the caller compares the names."""
    fragments, positions = bucket
    found, at = [], -1
    while (at := fragments.find(name_hash[4:6], at + 1)) >= 0:
        if at % 2 == 0:
            found += positions[at // 2 : at // 2 + 1]
    return found


def buckets_of_rows(rows: bytes) -> Iterator[Bucket]:
    """The pages for one volume, from its sorted rows, joined."""
    starts = range(0, len(rows), ROW_BYTES)
    count = _bucket_count(len(starts))

    def bucket_at(start: int) -> int:
        return bucket_number(rows[start : start + 4], count)

    for first, end in pairwise(bisect_left(starts, number, key=bucket_at) for number in range(count + 1)):
        joined = rows[first * ROW_BYTES : end * ROW_BYTES]
        yield memoryview(joined).cast("H")[2::8].tobytes(), [row for (row,) in _ROW_NUMBER.iter_unpack(joined)]


def buckets_of_volumes(files: Sequence[tuple[Path, int]]) -> Iterator[Bucket]:
    """The pages for a root, from each volume's file of sorted rows and its first position, in bounded memory."""
    import numpy as np

    layout = np.dtype([("top", ">u4"), ("rest", ">u8"), ("row", ">u4")])
    total = sum(path.stat().st_size for path, _ in files) // ROW_BYTES
    count = _bucket_count(total)
    step = _NAMES_IN_MEMORY // _NAMES_PER_BUCKET
    edges = [*range(0, count, step), count]
    cuts = [np.searchsorted(np.fromfile(path, layout)["top"].astype("i8") * count >> 32, edges) for path, _ in files]
    for number, first_bucket in enumerate(edges[:-1]):
        slices = [
            np.fromfile(path, layout, count=cut[number + 1] - cut[number], offset=cut[number] * ROW_BYTES)
            for (path, _), cut in zip(files, cuts, strict=True)
        ]
        top = np.concatenate([rows["top"] for rows in slices]).astype("i8")
        rest = np.concatenate([rows["rest"] for rows in slices]).astype("u8")
        places = np.concatenate([rows["row"].astype("i8") + at for rows, (_, at) in zip(slices, files, strict=True)])
        order = np.lexsort((places, rest, top))
        top, rest, places = top[order], rest[order], places[order]
        for at in np.flatnonzero((top[1:] == top[:-1]) & (rest[1:] == rest[:-1]))[:1]:
            raise RepeatedName(int(places[at]), int(places[at + 1]))
        fragments = (rest >> 48).astype(">u2").tobytes()
        bounds = np.searchsorted(top * count >> 32, range(first_bucket, edges[number + 1] + 1)).tolist()
        for start, end in pairwise(bounds):
            yield fragments[2 * start : 2 * end], places[start:end].tolist()


def _bucket_count(names: int) -> int:
    return math.ceil(names / _NAMES_PER_BUCKET)
