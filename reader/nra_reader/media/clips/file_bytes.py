"""Reads parts of a file that is in memory or on disk, without holding all of one that is on disk."""

import io
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

_SEARCHED_AT_ONCE = 1 << 16
_LONGEST_MATCH = 16


class FileSlices:
    """An open file that is sliced as `bytes` are."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, io.SEEK_END)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self._size)
        self._file.seek(start)
        return self._file.read(max(0, stop - start))


Bytes = bytes | FileSlices


@contextmanager
def sliceable(content: bytes | Path) -> Iterator[Bytes]:
    """Yield a file's content in a form that can be sliced."""
    if isinstance(content, Path):
        with content.open("rb") as file:
            yield FileSlices(file)
    else:
        yield content


def positions_of(pattern: re.Pattern[bytes], data: Bytes, start: int, stop: int) -> Iterator[int]:
    """Yield each position from `start` up to `stop` at which a pattern of at most 16 bytes matches."""
    for offset in range(start, stop, _SEARCHED_AT_ONCE):
        length = min(_SEARCHED_AT_ONCE, stop - offset)
        for match in pattern.finditer(data[offset : offset + length + _LONGEST_MATCH]):
            if match.start() < length:
                yield offset + match.start()


class SplicedFile:
    """A file for a decoder to read, made of spans of another file and of bytes of our own.

    It has no name, from which a decoder would guess the format or find other files.
    """

    def __init__(self, data: Bytes, pieces: Sequence[range | bytes]) -> None:
        self._data = data
        self._pieces = pieces
        *self._starts, self.size = accumulate(map(len, pieces), initial=0)
        self._position = 0

    def read(self, size: int) -> bytes:
        stop = min(self._position + size, self.size)
        parts = []
        while self._position < stop:
            number = bisect_right(self._starts, self._position) - 1
            piece_start = self._starts[number]
            part = self._pieces[number][self._position - piece_start : stop - piece_start]
            parts.append(self._data[part.start : part.stop] if isinstance(part, range) else part)
            self._position += len(part)
        return b"".join(parts)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Seek and return the new position, or -1 on failure. Decoders call this from C, where nothing can raise."""
        position = offset + (0, self._position, self.size)[whence]
        if not 0 <= position < 1 << 62:
            return -1
        self._position = position
        return position
