"""The root's table of the blocks that volumes share.

A volume refers to another's blocks through this table, so that it stays unchanged when those blocks move.
"""

from collections.abc import Mapping

from blake3 import blake3

from nra_reader.format.records import Extent

# An extent of a shared block has this as its volume's number. Its offset is then a key of the table.
SHARED = (1 << 32) - 1
_KEYS_PER_BUCKET = 256

# By key, the number of the volume that holds the block, and its offset there.
Places = dict[int, tuple[int, int]]


def as_shared(digest: bytes, extents: list[Extent]) -> list[Extent]:
    """Return a file's extents with a key of the shared table in the place of each block's volume and offset.

    The keys come from the file's `digest`, and do not depend on where its blocks lie.
    """
    shared = []
    for number, extent in enumerate(extents):
        key_bytes = blake3(ascii((digest[:16], number, extent.stored_size, extent.check)).encode()).digest(7)
        table_key = int.from_bytes(key_bytes)
        shared.append(Extent(SHARED, table_key, extent.stored_size, extent.check, extent.start, extent.size))
    return shared


def buckets_of(places: Mapping[int, tuple[int, int]]) -> list[Places]:
    """Return the pages of the shared table. A key lies in the page `key % number of pages`."""
    buckets: list[Places] = [{} for _ in range(0, len(places), _KEYS_PER_BUCKET)]
    for key in sorted(places):
        buckets[key % len(buckets)][key] = places[key]
    return buckets
