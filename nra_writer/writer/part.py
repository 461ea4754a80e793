"""A part: one shard's sealed blocks, which do not depend on where they will lie, and a table of what is in them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct, field

from nra_reader.errors import SourceError
from nra_reader.format import blocks
from nra_reader.format.crypto import Crypto
from nra_reader.format.records import Facts, Label, Naming, Rejected
from nra_reader.format.safetensors_header import read_tensors
from nra_reader.limits import MiB
from nra_reader.threads import map_ahead
from nra_writer.sample import MEDIA_KINDS, Blob, GroupedRows, Sample
from nra_writer.writer import chunking
from nra_writer.writer.sample_files import Shape, files_of

SHARED_BLOCK_BYTES = 16 * 1024
# A longer recording is cut like any large file, so that neither writer nor reader needs it in memory twice.
_LARGEST_WHOLE = {**dict.fromkeys(MEDIA_KINDS, 64 * MiB), "weights": 0}
_PIECES_A_WRITE = 64
WriteBlocks = Callable[[list[bytes]], object]


class PartFile(Struct, array_like=True, gc=False):
    field: str
    kind: str
    id: str
    digest: bytes
    chunks: list[int]
    facts: Facts


class PartSample(Struct, array_like=True, gc=False):
    key: str
    label: Label
    shape: int
    files: list[PartFile]


class PartTable(Struct):
    """Columns, since the coordinator reads every table. Nothing here depends on a time, a path or a worker."""

    split: str | None
    block_sizes: list[int] = field(default_factory=list)
    block_crcs: list[int] = field(default_factory=list)
    block_checks: list[bytes | int] = field(default_factory=list)
    # Each chunk's hash, block, start in the block, and size.
    chunks: list[tuple[bytes, int, int, int]] = field(default_factory=list)
    # The row, digest and chunks of each file that has blocks of its own. Only those are shared between shards.
    large_files: list[tuple[int, bytes, list[int]]] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    samples: int = 0
    files: int = 0
    tensors: int = 0
    dropped: int = 0
    rejects: list[Rejected] = field(default_factory=list)
    encoded_rows: msgspec.Raw = msgspec.Raw(b"\x90")
    # With grouped rows, the rows above are the groups. It is left out otherwise, since a table's bytes are hashed.
    grouped: msgspec.Raw = msgspec.UNSET  # type: ignore[assignment]

    def grouped_rows(self) -> GroupedRows:
        return msgspec.msgpack.decode(self.grouped, type=GroupedRows)

    def rows(self) -> list[PartSample]:
        return msgspec.msgpack.decode(self.encoded_rows, type=list[PartSample])


class PartWriter:
    def __init__(self, write: WriteBlocks, crypto: Crypto, split: str | None, naming: Naming, threads: int) -> None:
        self.table = PartTable(split)
        self._write, self._crypto, self._threads = write, crypto, threads
        self._naming = naming
        self._rows = bytearray()
        self._encoder = msgspec.msgpack.Encoder()
        self._shapes: dict[Shape, int] = {}
        self._keys: set[str] = set()
        self._ids: set[str] = set()
        # Chunk numbers by hash. They are kept apart because only a chunk that fills its block can be shared.
        self._own_chunks: dict[bytes, int] = {}
        self._small_chunks: dict[bytes, int] = {}
        self._open_block = bytearray()
        self._open_chunks: list[int] = []
        self._unwritten: list[bytes] = []

    def add(self, sample: Sample) -> str | None:
        """Store a sample, or give the reason why it cannot be stored."""
        try:
            label, files, shape = files_of(sample, self._naming)
        except ValueError as error:
            return str(error)
        if sample.key in self._keys:
            return "an earlier sample has the same key"
        for _, blob in files:
            if blob.id in self._ids:
                return "one of its files has the same name as an earlier one"
        self.add_files(sample.key, label, files, shape)
        return None

    def add_files(self, key: str, label: Label, files: list[tuple[str, Blob]], shape: Shape) -> None:
        """A sample as `files_of` gives it, whose names are new."""
        self._keys.add(key)
        stored: list[PartFile] = []
        small: list[tuple[PartFile, bytes]] = []
        for name, blob in files:
            self._ids.add(blob.id)
            stored.append(file := PartFile(name, blob.kind, blob.id, b"", [], blob.facts))
            content, largest_whole = blob.content, _LARGEST_WHOLE.get(blob.kind, chunking.WHOLE_BYTES)
            if not isinstance(content, bytes) and content.stat().st_size <= largest_whole:
                content = content.read_bytes()
            if not content:
                file.digest = self._crypto.file_digest([])
            elif not isinstance(content, bytes) or (size := len(content)) > largest_whole:
                self._store_in_chunks(file, blob)
            elif size >= SHARED_BLOCK_BYTES or blob.kind in MEDIA_KINDS:
                self._store_whole(file, content)
            else:
                small.append((file, content))
        if len(small) == len(files):
            self._store_small(small, self._small_chunks)
        elif small:
            self._store_beside_large(small)
        if (shape_number := self._shapes.get(shape)) is None:
            shape_number = self._shapes[shape] = len(self._shapes)
        self._encoder.encode_into(PartSample(key, label, shape_number, stored), self._rows, -1)
        self.table.samples += 1

    def add_unshared(self, key: str, field: str, kind: str, file_id: str, content: bytes) -> bool:
        """An entry of one file, in a block that nothing else refers to. False if the id is taken."""
        if file_id in self._ids:
            return False
        self._ids.add(file_id)
        file = PartFile(field, kind, file_id, self._crypto.chunk_hash(content), [len(self.table.chunks)], None)
        block = self._add_block(blocks.seal(content, blocks.level_for(kind, b""), self._crypto))
        self.table.chunks.append((file.digest, block, 0, len(content)))
        self._encoder.encode_into(PartSample(key, None, self._shapes.setdefault((), 0), [file]), self._rows, -1)
        self.table.samples += 1
        return True

    def finish(self) -> PartTable:
        self._close_open_block()
        self._flush()
        self.table.shapes, self.table.files = list(self._shapes), len(self._ids)
        self.table.encoded_rows = msgspec.Raw(b"\xdd" + self.table.samples.to_bytes(4, "big") + self._rows)
        return self.table

    def _store_whole(self, file: PartFile, content: bytes) -> None:
        file.digest = digest = self._crypto.chunk_hash(content)
        if digest not in self._own_chunks:
            sealed = blocks.seal(content, blocks.level_for(file.kind, content[:12]), self._crypto)
            self._add_own_chunk(digest, len(content), sealed)
        file.chunks = [self._own_chunks[digest]]
        self.table.large_files.append((self.table.samples, digest, file.chunks))

    def _store_in_chunks(self, file: PartFile, blob: Blob) -> None:
        def seal(chunk: memoryview) -> tuple[bytes, int, blocks.Sealed | None]:
            digest = self._crypto.chunk_hash(chunk)
            return digest, len(chunk), None if digest in self._own_chunks else blocks.seal(chunk, level, self._crypto)

        with _reading(blob) as (read, size):
            level = blocks.level_for(blob.kind, read(0, min(12, size)))
            chunks = chunking.cut(read, size, self._tensor_boundaries(blob, read, size))
            for digest, length, sealed in map_ahead(seal, chunks, self._threads, ahead=16):
                if sealed and digest not in self._own_chunks:
                    self._add_own_chunk(digest, length, sealed)
                    self._flush()
                file.chunks.append(self._own_chunks[digest])
        file.digest = self._crypto.file_digest([self.table.chunks[number][0] for number in file.chunks])
        self.table.large_files.append((self.table.samples, file.digest, file.chunks))

    def _tensor_boundaries(self, blob: Blob, read: Callable[[int, int], bytes], size: int) -> list[int]:
        try:
            tensors = read_tensors(read, size) if blob.kind == "weights" else {}
        except ValueError:
            # With no check asked for, a file that only looks like weights is stored like any other.
            return []
        self.table.tensors += len(tensors)
        return [offset for tensor in tensors.values() for offset in tensor.data_offsets]

    def _store_small(self, small: list[tuple[PartFile, bytes]], known: dict[bytes, int]) -> None:
        chunks = self.table.chunks
        for file, content in small:
            file.digest = digest = self._crypto.chunk_hash(content)
            number = known.setdefault(digest, next_number := len(chunks))
            file.chunks.append(number)
            if number == next_number:
                start, size = len(self._open_block), len(content)
                # Its block gets a number when it is closed.
                chunks.append((digest, 0, start, size))
                self._open_chunks.append(number)
                self._open_block += content
                if start + size >= SHARED_BLOCK_BYTES:
                    self._close_open_block()

    def _store_beside_large(self, small: list[tuple[PartFile, bytes]]) -> None:
        """A photo's small fields get the block right after it, and are not shared, so that one range fetches both."""
        rows_so_far = self._open_block, self._open_chunks
        self._open_block, self._open_chunks = bytearray(), []
        self._store_small(small, {})
        self._close_open_block()
        self._open_block, self._open_chunks = rows_so_far

    def _close_open_block(self) -> None:
        if self._open_chunks:
            block = self._add_block(blocks.seal(self._open_block, blocks.LEVEL_FOR_TEXT, self._crypto))
            chunks = self.table.chunks
            for number in self._open_chunks:
                digest, _, start, size = chunks[number]
                chunks[number] = digest, block, start, size
            self._open_block, self._open_chunks = bytearray(), []

    def _add_own_chunk(self, digest: bytes, size: int, sealed: blocks.Sealed) -> None:
        self._own_chunks[digest] = len(self.table.chunks)
        self.table.chunks.append((digest, self._add_block(sealed), 0, size))

    def _add_block(self, sealed: blocks.Sealed) -> int:
        self._unwritten += sealed.pieces
        if len(self._unwritten) >= _PIECES_A_WRITE or sealed.size > MiB:
            self._flush()
        self.table.block_sizes.append(sealed.size)
        self.table.block_crcs.append(sealed.crc)
        self.table.block_checks.append(sealed.check)
        return len(self.table.block_sizes) - 1

    def _flush(self) -> None:
        if self._unwritten:
            self._write(self._unwritten)
            self._unwritten = []


def has_own_blocks(kind: str, size: int) -> bool:
    """Whether `PartWriter.add` stores such a file so that other shards can share it."""
    return size >= (1 if kind in _LARGEST_WHOLE else SHARED_BLOCK_BYTES)


@contextmanager
def _reading(blob: Blob) -> Iterator[tuple[Callable[[int, int], bytes], int]]:
    content = blob.content
    if not isinstance(content, Path):
        yield (lambda offset, size: content[offset : offset + size]), len(content)
        return
    changed = SourceError(f"{content} changed while it was being read. Run the build again once it is still.")

    def read(offset: int, size: int) -> bytes:
        if len(piece := os.pread(file.fileno(), size, offset)) != size:
            raise changed
        return piece

    with content.open("rb") as file:
        before = os.fstat(file.fileno())
        yield read, before.st_size
        if os.fstat(file.fileno()).st_mtime_ns != before.st_mtime_ns:
            raise changed
