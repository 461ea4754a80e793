"""One file inside a zip or a tar, opened where it lies."""

import io
import struct
import zipfile
from typing import IO, Any, cast

from msgspec import Struct

from nra_writer.sources.containers.streams import Slices

# A zip member's local header: its magic number, and the lengths of the name and the extra field that follow it.
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Member(Struct, array_like=True, gc=False):
    """Where a file lies inside a zip or a tar, and how it is stored there."""

    container_size: int
    # The offset of the member's content in a tar, and of its local header in a zip.
    offset: int
    stored_size: int
    # A zip member's compression method and CRC-32. The method is None in a tar.
    method: int | None = None
    crc: int = 0
    # For a sparse member of a tar, the start and length of each stretch that is stored.
    stretches: list[tuple[int, int]] | None = None
    # Set only in a compressed tar, where `offset` counts in the unpacked bytes.
    unpacked_container_size: int | None = None


def open_member(container: IO[bytes], member: Member, size: int) -> io.BufferedReader:
    """Open a member of a zip or a tar, whose unpacked length is `size`. Closing the result closes `container`."""
    if member.method is None:
        return open_stretches(container, member.offset, member.stretches, size)
    container.seek(member.offset)
    magic_number, *lengths = _LOCAL_HEADER.unpack(container.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
    if magic_number != b"PK\x03\x04":
        container.close()
        raise zipfile.BadZipFile("a member's header is not where the zip's directory says")
    container.seek(sum(lengths), io.SEEK_CUR)
    entry = zipfile.ZipInfo("content")
    entry.compress_type = member.method
    entry.CRC = member.crc
    entry.compress_size = member.stored_size
    entry.file_size = size
    # The public `ZipFile.open` would read the zip's whole directory again in every worker. ZipExtFile is not a
    # documented class, so tests/sources/test_plumbing.py checks that it still works this way.
    unzipped = cast(Any, zipfile.ZipExtFile)(fileobj=container, mode="r", zipinfo=entry, close_fileobj=True)
    return io.BufferedReader(unzipped)


def open_stretches(
    file: IO[bytes], offset: int, stretches: list[tuple[int, int]] | None, size: int
) -> io.BufferedReader:
    """Open `size` bytes that are stored in `file` from `offset` on, as a file of their own.

    For a sparse file, `stretches` gives the start and length of each stretch that is stored. The stretches lie end to
    end in `file`, and the gaps between them read as zeros.
    """
    if stretches is None:
        stretches = [(0, size)]
    slices = []
    for start, length in stretches:
        if length:
            slices.append((start, offset, length))
        offset += length
    return io.BufferedReader(Slices(file, slices, size), 1 << 16)
