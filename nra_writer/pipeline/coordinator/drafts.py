"""Buffers in memory that workers fill with parts, and the writing of a buffer to its volume's draft.

A draft is a volume's blocks at their offsets, with holes for the parts that are in files. Assembling completes it.
"""

import ctypes
import io
import mmap
import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nra_reader.files import written_aside
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.pipeline.tasks.part_blocks import BUFFER_BYTES, BufferAddress, Pieces
from nra_writer.writer.output import PIECE_BYTES, SegmentHasher

# Only Linux has files in memory. The C function is called because conda's Python lacks `os.memfd_create`.
_memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)


class Buffer:
    """A file in this process's memory, which a worker on the same machine can open. A kill frees it."""

    def __init__(self) -> None:
        descriptor = _memfd_create(b"nra-part", 0) if _memfd_create else -1
        if descriptor < 0:
            raise OSError("the system gives no file in memory")
        os.set_inheritable(descriptor, False)
        self._file = io.FileIO(descriptor, "r+")
        status = os.fstat(descriptor)
        process_folder = os.path.realpath("/proc/self")
        self.address = BufferAddress(f"{process_folder}/fd/{descriptor}", status.st_dev, status.st_ino)
        self._mapped = memoryview(b"")

    def content(self, size: int) -> memoryview:
        """Return the buffer's first `size` bytes, without copying them."""
        if size > len(self._mapped):
            self._mapped = memoryview(mmap.mmap(self._file.fileno(), size, prot=mmap.PROT_READ))
        return self._mapped[:size]

    def close(self) -> None:
        self._mapped = memoryview(b"")
        self._file.close()


class BufferPool:
    """Makes up to `count` buffers, and uses each many times, since new pages cost more than copying into old ones."""

    def __init__(self, count: int) -> None:
        # Each buffer takes two file descriptors, and each worker needs some too.
        descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._unmade = min(count, descriptor_limit // 16) if _memfd_create else 0
        self._buffers: list[Buffer] = []
        self._free: list[Buffer] = []

    def suits(self, shard_size: int) -> bool:
        """Return whether the pool has or can make buffers, and a shard of this size is likely to fit in one."""
        return bool(self._unmade or self._buffers) and shard_size < BUFFER_BYTES

    def has_free_buffer(self) -> bool:
        """Return whether `take` may be called. If no buffer is free, one more is made if that is allowed."""
        if not self._free and self._unmade:
            self._unmade -= 1
            with suppress(OSError):
                buffer = Buffer()
                self._buffers.append(buffer)
                self._free.append(buffer)
        return bool(self._free)

    def take(self) -> Buffer:
        return self._free.pop()

    def give_back(self, buffer: Buffer) -> None:
        self._free.append(buffer)

    def close(self) -> None:
        for buffer in self._buffers:
            buffer.close()


class DraftPlace(NamedTuple):
    """Where a part goes in a draft: its `stretches` follow each other there from `offset` on."""

    draft: Path
    offset: int
    stretches: list[tuple[int, int]]
    hasher: SegmentHasher


def write_out(work: WorkFolder, signature: str, content: memoryview, place: DraftPlace | None) -> None:
    """Write a buffered part to disk, with a record of where each piece of it went.

    The stretches that the volume takes go to the draft. The other blocks are duplicates, and go to a spare file,
    since after a kill the source may have changed so that they are needed. With no `place`, all blocks are spare.
    """
    spare_file = work.part_file(signature, "spare")
    pieces: list[tuple[str, int, int]] = []
    spare_blocks: list[memoryview] = []
    spare_size = 0

    def set_aside(start: int, end: int) -> None:
        nonlocal spare_size
        if end > start:
            spare_blocks.append(content[start:end])
            pieces.append((spare_file.name, spare_size, end - start))
            spare_size += end - start

    covered_until = 0
    if place and place.stretches:
        draft_offset = place.offset
        for start, size in place.stretches:
            set_aside(covered_until, start)
            pieces.append((place.draft.name, draft_offset, size))
            covered_until = start + size
            draft_offset += size
        _write_to_draft(content, place)
    set_aside(covered_until, len(content))
    if spare_blocks:
        with written_aside(spare_file) as file:
            file.writelines(spare_blocks)
    receipts.save(work.part_file(signature, "pieces"), Pieces(pieces))


def _write_to_draft(content: memoryview, place: DraftPlace) -> None:
    """Write and hash a part's stretches at their place in the draft.

    The draft is not synced until it becomes a volume, so a rerun checks every block that it takes from a draft.
    """
    try:
        with open(os.open(place.draft, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(place.offset)
            for start, size in place.stretches:
                stretch = content[start : start + size]
                for piece_start in range(0, size, PIECE_BYTES):
                    piece = stretch[piece_start : piece_start + PIECE_BYTES]
                    place.hasher.update(file.tell(), piece)
                    file.write(piece)
    except OSError as error:
        error.filename = str(place.draft)
        raise
