"""Compressed files and parts of files, as plain streams of bytes."""

import bz2
import io
import lzma
import os
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO, cast

import zstandard
from msgspec.structs import replace
from zlib_ng import gzip_ng, zlib_ng

from nra_reader.errors import SourceError
from nra_reader.files import written_aside
from nra_reader.limits import MiB
from nra_reader.storage.addresses import is_remote, public_address
from nra_writer.sources.base import Download

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# A zstd frame can unpack to 30,000 times its size, so input is fed in small steps.
_PACKED_BYTES_A_READ = 2048
UNPACKING_ERRORS: tuple[Any, ...] = (
    EOFError,
    gzip_ng.BadGzipFile,
    zlib_ng.error,
    zlib.error,
    lzma.LZMAError,
    zstandard.ZstdError,
    zipfile.BadZipFile,
)


def unpacked(file: io.BufferedReader) -> BinaryIO:
    """Return a stream of the file's decompressed bytes, or the file itself if it is not compressed.

    Gzip, bzip2, xz and zstd are recognized by content, since servers and browsers unpack files without renaming them.
    """
    start = file.peek(10)[:10]
    stream: Any = file
    if start.startswith(b"\x1f\x8b\x08"):
        stream = gzip_ng.GzipFile(fileobj=file)  # type: ignore[no-untyped-call]
    elif start.startswith(b"BZh") and start[4:] in (b"1AY&SY", b"\x17rE8P\x90"):
        stream = io.BufferedReader(_ConcatenatedStreams(file, bz2.BZ2Decompressor))
    elif start.startswith(b"\xfd7zXZ\0"):
        stream = io.BufferedReader(_ConcatenatedStreams(file, partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)))
    # The second magic number is that of a skippable frame, which pzstd starts with.
    elif start.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        stream = io.BufferedReader(_ConcatenatedStreams(file, _ZstdFrame))
    return cast(BinaryIO, stream)


def unpack_download(download: Download, path: Path, fetch: Callable[[Download, Path], None]) -> None:
    """Write the decompressed bytes of a compressed tar to `path`. Raise if their size is not the listed one.

    A remote tar is first downloaded with `fetch`, and that copy is deleted afterwards.
    """
    packed = path.with_name(f"{path.name}.packed") if is_remote(download.address) else Path(download.address)
    if is_remote(download.address):
        fetch(replace(download, size=download.packed_size, packed_size=None), packed)
    with written_aside(path) as copy, packed.open("rb") as file:
        # Damage ends the copy early, and the check of its size then reports it.
        with suppress(*UNPACKING_ERRORS):
            stream = unpacked(file)
            while copy.tell() <= download.size and (piece := stream.read(MiB)):
                copy.write(piece)
        if copy.tell() != download.size:
            raise SourceError(f"{public_address(download.address)} changed during the build. Run it again.")
    if is_remote(download.address):
        packed.unlink()


class Slices(io.RawIOBase):
    """A file of `size` bytes made of stretches of another, with zeros between them.

    Each stretch is three numbers: where it starts in this file, where it starts in the other, and its length.
    """

    def __init__(self, file: IO[bytes], stretches: Sequence[tuple[int, int, int]], size: int) -> None:
        self._file = file
        self._size = size
        self._position = 0
        # An empty stretch at each end gives every position a stretch before it and one after it.
        self._stretches = [(0, 0, 0), *stretches, (size, 0, 0)]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        """Fill the buffer from the stretch at the current position, or with zeros if the position is in a gap."""
        view = memoryview(buffer)
        if self._position >= self._size:
            return 0
        next_stretch = bisect_right(self._stretches, self._position, key=lambda stretch: stretch[0])
        start, offset, length = self._stretches[next_stretch - 1]
        within_stretch = self._position - start
        if within_stretch < length:
            self._file.seek(offset + within_stretch)
            content = self._file.read(min(len(view), length - within_stretch))
            if not content:
                raise EOFError("it is cut short")
        else:
            content = bytes(min(len(view), self._stretches[next_stretch][0] - self._position))
        view[: len(content)] = content
        self._position += len(content)
        return len(content)

    def close(self) -> None:
        self._file.close()
        super().close()


class _ConcatenatedStreams(io.RawIOBase):
    """The decompressed bytes of a file that may hold several compressed streams, one after another.

    The libraries' own readers take padding, damage or truncation for the end of the file, and would lose data silently.
    """

    def __init__(self, file: BinaryIO, new_decoder: Callable[[], Any]) -> None:
        self._file = file
        self._new_decoder = new_decoder
        self._decoder = new_decoder()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        """Decompress some bytes into the buffer. Return 0 after the last stream, and raise EOFError on damage."""
        view = memoryview(buffer)
        content = b""
        while not content:
            packed = b""
            if self._decoder.eof:
                # One stream has ended. Skip any padding of zeros, and start a new decoder for the next stream.
                packed = self._decoder.unused_data.lstrip(b"\0")
                while not packed:
                    more = self._file.read(_PACKED_BYTES_A_READ)
                    if not more:
                        return 0
                    packed = more.lstrip(b"\0")
                self._decoder = self._new_decoder()
            elif self._decoder.needs_input:
                packed = self._file.read(_PACKED_BYTES_A_READ)
                if not packed:
                    raise EOFError("the compressed data ends early")
            try:
                content = self._decoder.decompress(packed, len(view))
            except OSError as error:
                # bz2 reports damage as an OSError, which would pass for a failing disk.
                raise EOFError(str(error)) from None
        view[: len(content)] = content
        return len(content)


class _ZstdFrame:
    """zstandard's decoder, with the interface of bz2's and lzma's."""

    def __init__(self) -> None:
        self._frame = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
        self._ready = memoryview(b"")
        self.eof = False
        self.needs_input = True
        self.unused_data = b""

    def decompress(self, packed: bytes, most: int) -> memoryview:
        """Return up to `most` decompressed bytes, and keep the rest for later calls with no input."""
        ready = memoryview(self._frame.decompress(packed)) if packed else self._ready
        self._ready = ready[most:]
        self.unused_data = self._frame.unused_data
        self.needs_input = not self._ready
        self.eof = self._frame.eof and self.needs_input
        return ready[:most]
