"""The dedup index, which says where the closed volumes store each digest. It is the one table that grows with the data.

Memory holds 16 bytes an entry: the start of its digest, and where the whole entry lies in its volume's file.
"""

import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from nra_reader.files import written_aside
from nra_reader.format.records import Extent

DIGEST_BYTES = 16
# A digest, then a block's offset, stored size, content size and check. A file has a row for each of its chunks.
_ROW = struct.Struct(f"<{DIGEST_BYTES}sQII12s")
ROW_BYTES = _ROW.size
# A place is one integer: the volume's position in the list, shifted by this many bits, plus the row in its file.
_ROW_BITS = 40
_ROW_MASK = (1 << _ROW_BITS) - 1


def write_dedup_index(path: Path, entries: Iterable[tuple[bytes, Sequence[Extent]]]) -> None:
    """Write one volume's file of the dedup index: a row for each extent of each digest that the volume owns."""
    with written_aside(path) as file:
        for digest, extents in entries:
            for extent in extents:
                check = extent.check if isinstance(extent.check, bytes) else extent.check.to_bytes(4, "little")
                file.write(_ROW.pack(digest, extent.offset, extent.stored_size, extent.size, check))


def digests_in(path: Path) -> list[bytes]:
    """Return the digest of each row in a volume's file of the dedup index."""
    return [row[0] for row in _ROW.iter_unpack(path.read_bytes())]


class DedupIndex:
    """Finds by digest the content that a closed volume stores already, so that a later volume need not store it."""

    def __init__(self, encrypted: bool) -> None:
        self._encrypted = encrypted
        self._volumes: list[tuple[int, Path]] = []
        self._prefixes = np.empty(0, np.uint64)
        self._places = np.empty(0, np.uint64)

    def add_volume(self, number: int, path: Path) -> None:
        """Add the digests in a closed volume's file at `path` to the sorted table in memory."""
        rows = np.fromfile(path, [("prefix", "<u8"), ("suffix", "<u8"), ("extent", f"V{_ROW.size - DIGEST_BYTES}")])
        # The rows of one entry lie together, and only the first of them goes in the table.
        starts_entry = np.ones(len(rows), bool)
        starts_entry[1:] = (rows["prefix"][1:] != rows["prefix"][:-1]) | (rows["suffix"][1:] != rows["suffix"][:-1])
        first_rows = np.flatnonzero(starts_entry)
        first_rows = first_rows[np.argsort(rows["prefix"][first_rows])]
        insert_at = np.searchsorted(self._prefixes, rows["prefix"][first_rows])
        self._prefixes = np.insert(self._prefixes, insert_at, rows["prefix"][first_rows])
        self._places = np.insert(self._places, insert_at, first_rows + (len(self._volumes) << _ROW_BITS))
        self._volumes.append((number, path))

    def find(self, digests: Sequence[bytes]) -> dict[bytes, list[Extent]]:
        """Return the extents of each of these digests that a closed volume owns."""
        prefixes = np.frombuffer(b"".join([digest[:8] for digest in digests]), "<u8")
        starts = np.searchsorted(self._prefixes, prefixes)
        ends = np.searchsorted(self._prefixes, prefixes, "right")
        extents_by_digest = {}
        for number in np.flatnonzero(ends > starts).tolist():
            for place in self._places[starts[number] : ends[number]].tolist():
                extents = self._read(place >> _ROW_BITS, place & _ROW_MASK, digests[number])
                if extents:
                    extents_by_digest[digests[number]] = extents
        return extents_by_digest

    def _read(self, position: int, row: int, digest: bytes) -> list[Extent]:
        """Return the extents of `digest` from `row` on, in the file of the volume at `position` in the list.

        The result is empty if that row's digest only starts with the same bytes.
        """
        volume, path = self._volumes[position]
        extents = []
        with path.open("rb", buffering=8 * _ROW.size) as file:
            file.seek(row * _ROW.size)
            while (content := file.read(_ROW.size)).startswith(digest[:DIGEST_BYTES]):
                _, offset, stored_size, size, check = _ROW.unpack(content)
                check = check if self._encrypted else int.from_bytes(check, "little")
                extents.append(Extent(volume, offset, stored_size, check, 0, size))
        return extents
