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
from nra_reader.format.groups import GROUPS
from nra_reader.format.head import HEAD_BYTES, SEGMENT_BYTES, Head
from nra_reader.format.records import Descriptor, Table
from nra_reader.format.stock_manifest import ManifestWriter
from nra_reader.limits import MiB

# A file, an offset and a size.
Stretch = tuple[Path, int, int]
# What is read, hashed and written at once. It stays in the processor's cache for all three.
PIECE_BYTES = MiB


class SegmentHasher:
    """Puts in `hashes`, by its offset, the hash of each segment of a volume that it is shown whole and in order."""

    def __init__(self, hashes: dict[int, bytes]) -> None:
        self._hashes, self._hasher, self._next = hashes, blake3(), HEAD_BYTES

    def update(self, offset: int, content: memoryview) -> None:
        while content:
            into = (offset - HEAD_BYTES) % SEGMENT_BYTES
            if not into:
                self._hasher, self._next = blake3(), offset
            piece = content[: SEGMENT_BYTES - into]
            if offset == self._next:
                self._hasher.update(piece)
                self._next += len(piece)
                if into + len(piece) == SEGMENT_BYTES:
                    self._hashes[offset - into] = self._hasher.digest()
            offset, content = offset + len(piece), content[len(piece) :]


class Output:
    """Threads copy and hash the blocks while the caller adds the index after them."""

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
        """`segment_hashes` are known already, by offset. Such a segment is not read if it is in its place."""
        self.crypto, self.identity, self.version = crypto, identity, version
        self._descriptor, self._folder = file.fileno(), os.path.dirname(file.name)
        self._temporary_files = ExitStack()
        self._blocks, self._known = blocks, segment_hashes or {}
        self._starts = list(accumulate((size for _, _, size in blocks), initial=HEAD_BYTES))
        self._index_offset = self._end = self._starts[-1]
        self._unwritten = bytearray()
        # A file that is not empty is a second name of one that holds some stretches, each in its place.
        own = os.fstat(self._descriptor)
        self._in_place = {path for path in {path for path, _, _ in blocks} if os.path.samestat(path.stat(), own)}
        if own.st_size > self._end:
            os.ftruncate(self._descriptor, self._end)
        # Writes to one file take turns. A thread that waits for its turn in the kernel spins, and takes a core.
        self._turn = Lock()
        self._pool = ThreadPoolExecutor(threads + 1)
        self._copies: list[Future[bytes]] = [
            self._pool.submit(self._copy, start, min(SEGMENT_BYTES, self._end - start))
            for start in range(HEAD_BYTES, self._end, SEGMENT_BYTES)
        ]

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._temporary_files.close()

    def temporary_file(self) -> IO[bytes]:
        """For what must wait for its place in the index. It lasts as long as this output."""
        return self._temporary_files.enter_context(SpooledTemporaryFile(MiB // 4, dir=self._folder))

    def new_manifest(self) -> ManifestWriter:
        return ManifestWriter(self.temporary_file(), self.temporary_file())

    def append(self, content: Buffer) -> int:
        offset = self._end
        if len(self._unwritten) + len(content) > MiB:
            self._flush()
            self._write(content, offset)
        else:
            self._unwritten += content
        self._end += len(content)
        return offset

    def list_volumes(self, links: bytes) -> None:
        """A root has this where a volume has its blocks."""
        self._index_offset = self.append(links) + len(links)

    def seal(self, table: str, number: int, content: Any) -> bytes:
        return pages.seal_page(content, self.crypto, self.identity, table, number)

    def add_table(self, table: str, contents: Iterable[Any]) -> Table:
        return pages.write_table((self.seal(table, *page) for page in enumerate(contents)), self.append)

    def finish(self, descriptor: Descriptor, manifest: ManifestWriter, opaque_names: bool, volumes: int = 0) -> Head:
        key = self.crypto.key
        pieces, hasher = partial(manifest.pieces, descriptor.contents.totals, encrypted=bool(key)), blake3()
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
        if GROUPS in descriptor.tables:
            head = replace(head, format_version=2, grouped=True)
        # The last copy may end inside a segment, which the index then completes.
        hashes = [copy.result() for copy in self._copies][: (self._starts[-1] - HEAD_BYTES) // SEGMENT_BYTES]
        hashes += self._pool.map(self._hash_written, head.segments()[len(hashes) :])
        head = head.sealed(hashes, self.crypto)
        self._write(head.encode(), 0)
        return head

    def _copy(self, start: int, size: int) -> bytes:
        within = self._blocks[bisect_right(self._starts, start) - 1 : bisect_left(self._starts, start + size)]
        if start in self._known and all(path in self._in_place for path, _, _ in within):
            return self._known[start]
        buffer, hasher = memoryview(bytearray(min(PIECE_BYTES, size))), blake3()
        for offset in range(start, start + size, PIECE_BYTES):
            piece = buffer[: start + size - offset]
            if not self._fill(piece, offset) <= self._in_place:
                self._write(piece, offset)
            hasher.update(piece)
        return hasher.digest()

    def _fill(self, piece: memoryview, start: int) -> set[Path]:
        """With the blocks' bytes that belong at `start`. It gives the files that they came from."""
        filled, number, paths = 0, bisect_right(self._starts, start) - 1, set()
        while filled < len(piece):
            paths.add(path := self._blocks[number][0])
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
        hasher, (start, size) = blake3(), segment
        for offset in range(start, start + size, PIECE_BYTES):
            hasher.update(os.pread(self._descriptor, min(PIECE_BYTES, start + size - offset), offset))
        return hasher.digest()

    def _flush(self) -> None:
        self._write(self._unwritten, self._end - len(self._unwritten))
        self._unwritten = bytearray()

    def _write(self, content: Buffer, offset: int) -> None:
        view = memoryview(content)
        while view:
            with self._turn:
                written = os.pwrite(self._descriptor, view, offset)
            view, offset = view[written:], offset + written
