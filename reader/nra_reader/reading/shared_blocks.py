"""Finding the blocks that one volume takes from another."""

from collections.abc import Collection

from msgspec.msgpack import Decoder

from nra_reader.format import pages
from nra_reader.format.records import Count, VolumeNumber
from nra_reader.format.shared import Places
from nra_reader.limits import MiB
from nra_reader.reading.page_reader import PageCache, PagedTable, PageReader

_BUCKET = Decoder(dict[int, tuple[VolumeNumber, Count]])
# About the memory that Python takes for one block in a decoded bucket.
_BYTES_A_BLOCK = 200


class SharedBlocks:
    """A root's hash table of shared blocks, read one bucket at a time. Each bucket is a page."""

    def __init__(self, reader: PageReader, table: PagedTable) -> None:
        self._reader = reader
        self._table = table
        self._buckets: PageCache[Places] = PageCache(32 * MiB)

    def find(self, block_keys: Collection[int]) -> Places:
        """Return the volume and offset of each block, by its key. A key that the table lacks is left out."""
        bucket_count = self._table.place.pages
        if not bucket_count:
            return {}
        numbers = {key % bucket_count for key in block_keys}
        buckets = {number: self._buckets.get(number) or {} for number in numbers}
        missing = [number for number, bucket in buckets.items() if not bucket]
        if missing:
            wanted = [(self._table, number) for number in missing]
            fetched = self._reader.read(wanted, lambda page: pages.decode_page(page, _BUCKET))
            for number, bucket in zip(missing, fetched, strict=True):
                buckets[number] = bucket
                self._buckets.put(number, bucket, _BYTES_A_BLOCK * len(bucket))
        return {key: buckets[key % bucket_count][key] for key in block_keys if key in buckets[key % bucket_count]}
