"""Checking a file's bytes: its digest, and each block against all that is recorded of it."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from pathlib import Path

from blake3 import blake3
from msgspec import Struct, structs
from zlib_ng.zlib_ng import crc32

from nra_reader.batching import batched_by_size
from nra_reader.errors import ArchiveError
from nra_reader.format.crypto import FailedCheck
from nra_reader.format.head import SEGMENT_BYTES, Head
from nra_reader.format.records import Extent
from nra_reader.reading.content import Content
from nra_reader.reading.opening import read_head
from nra_reader.storage import ROOT, Storage, open_storage
from nra_reader.threads import map_ahead, map_forked

# A piece of this size stays in the processor's cache for all the passes over it.
_PIECE_BYTES = 512 * 1024
_BLOCKS_WORTH_PROCESSES = 4000


class Block(Struct, gc=False):
    """What the index and the stock manifest say of one block."""

    # The extent of the chunk that reaches furthest into the block's content.
    extent: Extent
    crc: int | None
    # Each chunk's start, size and hash in hex.
    chunks: list[tuple[int, int, str]]


class Blocks(dict[int, Block]):
    """What is expected of each block of one file, by the block's offset."""

    def expect(self, extent: Extent, chunk_hash: str | None, crc: int | None = None) -> None:
        """Record that a chunk lies at `extent`, with its hash and its block's CRC where those are known.

        Raises FailedCheck if the block's size or CRC contradicts what was recorded before.
        """
        block = self.get(extent.offset)
        if block is None:
            block = self[extent.offset] = Block(extent, crc, [])
        elif extent.stored_size != block.extent.stored_size or (crc is not None and block.crc not in (None, crc)):
            raise FailedCheck(f"the block at byte {extent.offset:,} is described in two ways")
        elif extent.start + extent.size > block.extent.start + block.extent.size:
            block.extent = structs.replace(block.extent, start=extent.start, size=extent.size)
        if crc is not None:
            block.crc = crc
        chunk = (extent.start, extent.size, chunk_hash or "")
        # The index and the stock manifest both name a chunk. Skipping a recent repeat saves hashing it twice.
        if chunk_hash and chunk not in block.chunks[-2:]:
            block.chunks.append(chunk)


class Checker:
    """Reads the blocks of one file and checks them. Each failure is recorded in `failures`, and not raised.

    With no `content` to open blocks with, as when the key is missing, only their CRCs are checked. `on_bytes` is told
    the size of each part of the file that has been checked.
    """

    def __init__(
        self, storage: Storage, file: str, content: Content | None, threads: int, on_bytes: Callable[[int], object]
    ) -> None:
        # Why each bad block is bad, by offset.
        self.failures: dict[int, str] = {}
        self._storage = storage
        self._file = file
        self._content = content
        self._threads = threads
        self._on_bytes = on_bytes

    def check_all(self, head: Head, blocks: Blocks) -> bool:
        """Check every block while reading the file once, and return whether the file matches its digest."""
        offsets = sorted(blocks)
        piece_bytes = SEGMENT_BYTES if self._storage.remote else _PIECE_BYTES

        def check_segment(segment: tuple[int, int]) -> tuple[bytes, int, dict[int, str]]:
            """Check the blocks that start in a segment. Return the segment's hash, its size and those blocks' failures.

            The failures are returned since this may run in a forked process.
            """
            segment_start, size = segment
            segment_end = segment_start + size
            hasher = blake3()
            start = segment_start
            while start < segment_end:
                piece_end = min(start + piece_bytes, segment_end)
                next_block = bisect_left(offsets, piece_end)
                piece_blocks = [blocks[offset] for offset in offsets[bisect_left(offsets, start) : next_block]]
                # A block that starts in this piece is read whole, even if it ends after the piece.
                block_ends = (block.extent.offset + block.extent.stored_size for block in piece_blocks)
                read_end = max([piece_end, *block_ends])
                content = memoryview(self._storage.read([(self._file, start, min(read_end, head.size) - start)])[0])
                # All that was read of this segment is hashed, but the next piece must not skip the start of a block.
                hashed_end = min(read_end, segment_end)
                if next_block < len(offsets):
                    hashed_end = min(hashed_end, offsets[next_block])
                hasher.update(content[: hashed_end - start])
                for block in piece_blocks:
                    self._check(block, content[block.extent.offset - start :][: block.extent.stored_size])
                start = hashed_end
            segment_offsets = offsets[bisect_left(offsets, segment_start) : bisect_left(offsets, segment_end)]
            failures = {offset: self.failures[offset] for offset in segment_offsets if offset in self.failures}
            return hasher.digest(), size, failures

        # When blocks are small, threads spend much of their time handing over the GIL, and processes are faster.
        use_processes = not self._storage.remote and len(blocks) >= _BLOCKS_WORTH_PROCESSES
        parallel_map = map_forked if use_processes else map_ahead
        hashes = []
        for segment_hash, size, failures in parallel_map(check_segment, head.segments(), self._threads):
            hashes.append(segment_hash)
            self.failures |= failures
            self._on_bytes(size)
        return head.digest_with(hashes) == head.digest

    def check_some(self, blocks: Iterable[Block]) -> None:
        """Read and check only these blocks, in batches on several threads. The file's digest is not checked."""

        def check_batch(batch: list[Block]) -> int:
            """Check some blocks, and return how many bytes were read."""
            ranges = [(self._file, block.extent.offset, block.extent.stored_size) for block in batch]
            for block, stored in zip(batch, self._storage.read(ranges), strict=True):
                self._check(block, memoryview(stored))
            return sum(size for *_, size in ranges)

        batches = batched_by_size(blocks, lambda block: block.extent.stored_size, SEGMENT_BYTES)
        for size in map_ahead(check_batch, batches, self._threads):
            self._on_bytes(size)

    def _check(self, block: Block, stored: memoryview) -> None:
        """Check one block's CRC and, if it can be opened, the hash of each chunk. Record any failure."""
        extent = block.extent
        try:
            # Unsealing a plain block checks this same CRC, which then need not be computed twice.
            unseal_checks_crc = self._content and block.crc == extent.check
            if block.crc is not None and not unseal_checks_crc and crc32(stored) != block.crc:
                raise FailedCheck("fails its CRC")
            if self._content:
                content = memoryview(self._content.unseal(stored, extent))
                chunk_hash = self._content.crypto.chunk_hash
                for start, size, expected in block.chunks:
                    if chunk_hash(content[start : start + size]).hex() != expected:
                        raise FailedCheck("holds a chunk whose BLAKE3 is not the one recorded")
        except FailedCheck as failure:
            self.failures[extent.offset] = str(failure)


def has_digest(path: Path, digest: bytes, threads: int) -> bool:
    """Return whether a file is a volume or root of ours whose digest starts with `digest`, and matches its bytes."""
    storage = open_storage(path)
    try:
        head, _ = read_head(storage)
        checker = Checker(storage, ROOT, None, threads, lambda size: None)
        return isinstance(head, Head) and head.digest.startswith(digest) and checker.check_all(head, Blocks())
    except ArchiveError:
        return False
    finally:
        storage.close()
