"""Byte ranges of one stored file, through its chunks. Seeking, segments and tensors all find their blocks here."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from nra_reader.format.records import Extent


class ChunkMap:
    """Where each chunk of a file starts in that file."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self.extents = extents
        # The offset of each chunk, and then the file's size.
        self.starts = list(accumulate((extent.size for extent in extents), initial=0))
        self.size = self.starts[-1]

    def number_at(self, offset: int) -> int:
        """Return the number of the chunk that holds the byte at `offset`."""
        return bisect_right(self.starts, offset) - 1

    def extents_of(self, start: int, end: int) -> list[Extent]:
        """Return extents whose bytes, joined, are exactly those of the file from `start` up to `end`."""
        end = min(end, self.size)
        if start >= end:
            return []
        extents = []
        for number in range(self.number_at(start), bisect_left(self.starts, end)):
            whole = self.extents[number]
            skipped = max(start - self.starts[number], 0)
            size = min(end, self.starts[number + 1]) - self.starts[number] - skipped
            extents.append(
                Extent(whole.volume, whole.offset, whole.stored_size, whole.check, whole.start + skipped, size)
            )
        return extents
