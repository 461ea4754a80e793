"""Sets of hashes that take little more memory than their bytes. A Python set of names takes ten times more."""

from collections.abc import Iterable

from xxhash import xxh3_128_digest

from nra_reader.errors import BrokenRuleError
from nra_reader.format.names import ROW_BYTES

UNIQUE_KEYS_ADVICE = "Rename one, or name a key column whose values are all different."
_BUCKETS = 4096


class HashSet:
    """Of 16 bytes each, which is too many for a search to find one across two others."""

    def __init__(self) -> None:
        self._buckets = [bytearray() for _ in range(_BUCKETS)]

    def add(self, hashed: bytes) -> bool:
        """False if it was there already."""
        if hashed in (bucket := self._buckets[hashed[0] << 4 | hashed[1] >> 4]):
            return False
        bucket += hashed
        return True

    def in_order(self) -> bytes:
        return b"".join(
            b"".join(sorted(bucket[at : at + ROW_BYTES] for at in range(0, len(bucket), ROW_BYTES)))
            for bucket in self._buckets
            if bucket
        )


def require_new(known: HashSet, names: Iterable[str], what: str) -> None:
    for name in names:
        if not known.add(xxh3_128_digest(name.encode())):
            raise BrokenRuleError(f"Two {what} {name!r}. {UNIQUE_KEYS_ADVICE}")
