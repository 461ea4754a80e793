"""Putting an .nra file together: its blocks, its index, its stock manifest and, last, its head."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from pathlib import Path
from tempfile import SpooledTemporaryFile
from threading import Lock
from typing import IO, Any, BinaryIO

from blake3 import blake3
from msgspec.structs import replace

from nra_reader.errors import BuildError
from nra_reader.format import pages
from nra_reader.format.crypto import Buffer, Crypto
from nra_reader.format.groups import ARRAYS, GROUPS
from nra_reader.format.head import HEAD_BYTES, SEGMENT_BYTES, Head
from nra_reader.format.records import SEGMENTS, Descriptor, Table
from nra_reader.format.stock_manifest import ManifestWriter
from nra_reader.limits import MiB

# A file, an offset and a size.
Stretch = tuple[Path, int, int]
# This many bytes are read, hashed and written at once, so that they stay in the processor's cache for all three.
PIECE_BYTES = MiB


class SegmentHasher:
    """Hashes a volume's segments as their bytes are written, and puts each hash in `hashes` under the segment's offset.

    A segment gets a hash only if all its bytes arrive in order.
    """

    def __init__(self, hashes: dict[int, bytes]) -> None:
        self._hashes = hashes
        self._hasher = blake3()
        self._next_offset = HEAD_BYTES

    def update(self, offset: int, content: memoryview) -> None:
        """Hash the bytes that lie at `offset` in the volume.

        Bytes after a gap are ignored until the next segment starts.
        """
        while content:
            offset_in_segment = (offset - HEAD_BYTES) % SEGMENT_BYTES
            if offset_in_segment == 0:
                self._hasher = blake3()
                self._next_offset = offset
            piece = content[: SEGMENT_BYTES - offset_in_segment]
            if offset == self._next_offset:
                self._hasher.update(piece)
                self._next_offset += len(piece)
                if offset_in_segment + len(piece) == SEGMENT_BYTES:
                    self._hashes[offset - offset_in_segment] = self._hasher.digest()
            offset += len(piece)
            content = content[len(piece) :]


class Output:
    """An .nra file that is being written.

    Threads copy and hash its blocks while the caller adds the index after them.
    """

    def __init__(
        self,
        file: BinaryIO,
        blocks: Sequence[Stretch],
        crypto: Crypto,
        identity: bytes,
        threads: int,
        version: int = 1,
        segment_hashes: Mapping[int, bytes] | None = None,
    ) -> None:
        """Start copying `blocks` into `file`, one after another, behind the room for the head.

        `segment_hashes` are known already, by offset. Such a segment is not read if its blocks are in their place.
        """
        self.crypto = crypto
        self.identity = identity
        self.version = version
        self._file_descriptor = file.fileno()
        self._folder = os.path.dirname(file.name)
        self._temporary_files = ExitStack()
        self._blocks = blocks
        self._known_hashes = segment_hashes or {}
        # The offset of each stretch of blocks in the output, and last the offset at which they end.
        self._starts = list(accumulate((size for _, _, size in blocks), initial=HEAD_BYTES))
        self._index_offset = self._end = self._starts[-1]
        self._unwritten = bytearray()
        # An output that is not empty is a hard link to a file that holds some stretches at their final offsets. Those
        # need no copying.
        status = os.fstat(self._file_descriptor)
        block_files = {path for path, _, _ in blocks}
        self._in_place = {path for path in block_files if os.path.samestat(path.stat(), status)}
        if status.st_size > self._end:
            os.ftruncate(self._file_descriptor, self._end)
        # Writes to one file take turns. A thread that waits for its turn in the kernel spins, and takes a core.
        self._write_lock = Lock()
        self._pool = ThreadPoolExecutor(threads + 1)
        self._copies: list[Future[bytes]] = [
            self._pool.submit(self._copy_segment, start, min(SEGMENT_BYTES, self._end - start))
            for start in range(HEAD_BYTES, self._end, SEGMENT_BYTES)
        ]

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._temporary_files.close()

    def temporary_file(self) -> IO[bytes]:
        """Return a temporary file for data that must wait for its place in the index. It closes with this output."""
        return self._temporary_files.enter_context(SpooledTemporaryFile(MiB // 4, dir=self._folder))

    def new_manifest(self) -> ManifestWriter:
        """Return a writer for the stock manifest, which keeps its lists in temporary files."""
        return ManifestWriter(self.temporary_file(), self.temporary_file())

    def append(self, content: Buffer) -> int:
        """Add `content` to the end of the file, and return its offset. Small writes are buffered."""
        offset = self._end
        if len(self._unwritten) + len(content) > MiB:
            self._flush()
            self._write(content, offset)
        else:
            self._unwritten += content
        self._end += len(content)
        return offset

    def list_volumes(self, links: bytes) -> None:
        """Write a root file's links to its volumes. They lie before the index, where a volume has its blocks."""
        self._index_offset = self.append(links) + len(links)

    def seal(self, table: str, number: int, content: Any) -> bytes:
        """Return `content` encoded and sealed as page `number` of a table of this file's index."""
        return pages.seal_page(content, self.crypto, self.identity, table, number)

    def add_table(self, table: str, contents: Iterable[Any]) -> Table:
        """Append a table to the index, with one page for each item of `contents`, and return where it lies."""
        return pages.write_table((self.seal(table, *page) for page in enumerate(contents)), self.append)

    def finish(self, descriptor: Descriptor, manifest: ManifestWriter, opaque_names: bool, volumes: int = 0) -> Head:
        """Append the descriptor and the stock manifest, wait for the blocks, and write and return the head.

        The head comes last, since it seals the hashes of all the segments. `volumes` is how many volumes a root file
        lists.
        """
        key = self.crypto.key
        # The descriptor lies before the manifest and holds its hash, so the manifest is generated twice.
        pieces = partial(manifest.pieces, descriptor.contents.totals, encrypted=bool(key))
        hasher = blake3()
        for piece in pieces():
            hasher.update(piece)
        descriptor.manifest_hash = hasher.digest()
        descriptor_offset = self.append(self.seal(pages.DESCRIPTOR, 0, descriptor))
        manifest_offset = self._end
        for piece in pieces():
            self.append(piece)
        self._flush()
        offsets = self._index_offset, descriptor_offset, manifest_offset, self._end
        head = Head(
            *offsets,
            volumes,
            key.fingerprint if key else None,
            opaque_names,
            self.identity,
            format_version=self.version,
        )
        if descriptor.layers:
            head = replace(head, layered=True)
        if GROUPS in descriptor.tables:
            head = replace(head, format_version=2, grouped=True)
        if SEGMENTS in descriptor.tables or ARRAYS in descriptor.tables:
            # An older reader would give each segment its whole recording, and take a group of arrays for damage.
            head = replace(head, format_version=3)
        # The last copy may end inside a segment, which the index then completes.
        whole_segments = (self._starts[-1] - HEAD_BYTES) // SEGMENT_BYTES
        hashes = [copy.result() for copy in self._copies][:whole_segments]
        hashes += self._pool.map(self._hash_written, head.segments()[len(hashes) :])
        head = head.sealed(hashes, self.crypto)
        self._write(head.encode(), 0)
        return head

    def _copy_segment(self, start: int, size: int) -> bytes:
        """Copy the blocks of the segment at `start` into the file, unless they are in place, and return its hash."""
        within = self._blocks[bisect_right(self._starts, start) - 1 : bisect_left(self._starts, start + size)]
        if start in self._known_hashes and all(path in self._in_place for path, _, _ in within):
            return self._known_hashes[start]
        buffer = memoryview(bytearray(min(PIECE_BYTES, size)))
        hasher = blake3()
        for offset in range(start, start + size, PIECE_BYTES):
            piece = buffer[: start + size - offset]
            source_files = self._fill(piece, offset)
            if not source_files.issubset(self._in_place):
                self._write(piece, offset)
            hasher.update(piece)
        return hasher.digest()

    def _fill(self, piece: memoryview, start: int) -> set[Path]:
        """Fill `piece` with the blocks' bytes that belong at `start` in the output.

        Return the files that they came from.
        """
        number = bisect_right(self._starts, start) - 1
        filled = 0
        paths = set()
        while filled < len(piece):
            path, _, _ = self._blocks[number]
            paths.add(path)
            with path.open("rb", buffering=0) as part:
                while filled < len(piece) and self._blocks[number][0] is path:
                    _, offset, length = self._blocks[number]
                    skipped = start + filled - self._starts[number]
                    target = piece[filled : filled + length - skipped]
                    if os.preadv(part.fileno(), [target], offset + skipped) != len(target):
                        raise BuildError(f"{path} was cut short while the build ran. Run the build again.")
                    filled += len(target)
                    number += 1
        return paths

    def _hash_written(self, segment: tuple[int, int]) -> bytes:
        """Read a segment back from the file, given its offset and size, and return its hash."""
        start, size = segment
        hasher = blake3()
        for offset in range(start, start + size, PIECE_BYTES):
            hasher.update(os.pread(self._file_descriptor, min(PIECE_BYTES, start + size - offset), offset))
        return hasher.digest()

    def _flush(self) -> None:
        """Write the bytes that `append` has buffered."""
        self._write(self._unwritten, self._end - len(self._unwritten))
        self._unwritten = bytearray()

    def _write(self, content: Buffer, offset: int) -> None:
        """Write all of `content` at `offset`, even if the system takes it in several short writes."""
        view = memoryview(content)
        while view:
            with self._write_lock:
                written = os.pwrite(self._file_descriptor, view, offset)
            view = view[written:]
            offset += written
