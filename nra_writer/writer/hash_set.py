"""A set of hashes that takes little more memory than their bytes. A Python set of names takes ten times more."""

_BUCKETS = 4096


class HashSet:
    """Of 12 bytes or more, which is too many for a search to find one across two others."""

    def __init__(self) -> None:
        self._buckets = [bytearray() for _ in range(_BUCKETS)]

    def add(self, hashed: bytes, value: bytes = b"") -> bool:
        """False if it was there already."""
        if hashed in (bucket := self._buckets[hashed[0] << 4 | hashed[1] >> 4]):
            return False
        bucket += hashed + value
        return True

    def sorted_rows(self, row_bytes: int) -> bytes:
        """Each hash with its value, joined."""
        return b"".join(
            b"".join(sorted(bucket[at : at + row_bytes] for at in range(0, len(bucket), row_bytes)))
            for bucket in filter(None, self._buckets)
        )
