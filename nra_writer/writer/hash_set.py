"""A set of hashes that takes little more memory than their bytes. A Python set of names takes ten times more."""

_BUCKETS = 4096


class HashSet:
    """A set of hashes, each with an optional value, that are joined end to end in buckets and found by a byte search.

    A hash must have 12 bytes or more, so that a search never finds one by chance across two others.
    """

    def __init__(self) -> None:
        self._buckets = [bytearray() for _ in range(_BUCKETS)]

    def add(self, hashed: bytes, value: bytes = b"") -> bool:
        """Add a hash with its value and return True, or return False if the hash was there already."""
        # The first 12 bits choose the bucket, so the buckets are in the order of their hashes.
        bucket = self._buckets[hashed[0] << 4 | hashed[1] >> 4]
        if hashed in bucket:
            return False
        bucket += hashed + value
        return True

    def sorted_rows(self, row_bytes: int) -> bytes:
        """Return all the rows, sorted and joined. A row is a hash and its value, which take `row_bytes` together."""
        return b"".join(
            b"".join(sorted(bucket[at : at + row_bytes] for at in range(0, len(bucket), row_bytes)))
            for bucket in filter(None, self._buckets)
        )
