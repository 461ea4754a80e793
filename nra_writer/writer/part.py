"""A part: one shard's sealed blocks, which do not depend on where they will lie, and a table of what is in them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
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
# An image is always read whole. A larger one is cut all the same, so that nobody needs it in memory twice.
_LARGEST_WHOLE = {**dict.fromkeys(MEDIA_KINDS, chunking.WHOLE_BYTES), "image": 64 * MiB, "weights": 0}
_PIECES_A_WRITE = 64
# A part's table has a file's Segment under this name among its facts. The volume moves it into the entry.
SEGMENT_FACT = "segment"
# In msgpack, this byte starts an array whose length follows in four bytes.
_MSGPACK_ARRAY = b"\xdd"
WriteBlocks = Callable[[list[bytes]], object]

# The rows of a PartTable are plain tuples, since a named tuple takes longer to make and there is one for each file.
# These aliases name their positions.
Digest = bytes
BlockNumber = int
StartInBlock = int
Size = int
RowNumber = int
ChunkNumbers = list[int]
PartChunk = tuple[Digest, BlockNumber, StartInBlock, Size]
LargeFile = tuple[RowNumber, Digest, ChunkNumbers]


class PartFile(Struct, array_like=True, gc=False):
    """One file of a sample in a part. `chunks` are the numbers of its chunks in the part's table."""

    field: str
    kind: str
    id: str
    digest: bytes
    chunks: list[int]
    facts: Facts


class PartSample(Struct, array_like=True, gc=False):
    """One sample in a part. `shape` is the number of its fields' names and types in the table's `shapes`."""

    key: str
    label: Label
    shape: int
    files: list[PartFile]


class PartTable(Struct):
    """The table of a part's blocks, chunks and samples. Nothing in it depends on a time, a path or a worker.

    It is laid out in columns, which decode fast, since the coordinator reads every table.
    """

    split: str | None
    block_sizes: list[int] = field(default_factory=list)
    block_crcs: list[int] = field(default_factory=list)
    block_checks: list[bytes | int] = field(default_factory=list)
    chunks: list[PartChunk] = field(default_factory=list)
    # The files that have blocks of their own. Only those are shared between shards.
    large_files: list[LargeFile] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    samples: int = 0
    files: int = 0
    tensors: int = 0
    dropped: int = 0
    rejects: list[Rejected] = field(default_factory=list)
    # The samples stay encoded until `rows` is called. The default is an empty list in msgpack.
    encoded_rows: msgspec.Raw = msgspec.Raw(b"\x90")
    # With grouped rows, the rows above are the groups. It is left out otherwise, since a table's bytes are hashed.
    grouped: msgspec.Raw = msgspec.UNSET  # type: ignore[assignment]
    # If the user's code has put samples into other splits than `split`: each of those, and the row at which it starts.
    later_splits: list[tuple[str | None, int]] | msgspec.UnsetType = msgspec.UNSET

    def split_stretches(self) -> list[tuple[str | None, int]]:
        """Return the split and the number of samples of each stretch of the part, in order."""
        starts = [(self.split, 0), *(self.later_splits or ()), (None, self.samples)]
        return [(split, end - start) for (split, start), (_, end) in pairwise(starts)]

    def grouped_rows(self) -> GroupedRows:
        """Decode and return the keys, labels and digests of a part with grouped rows."""
        return msgspec.msgpack.decode(self.grouped, type=GroupedRows)

    def rows(self) -> list[PartSample]:
        """Decode and return the part's samples."""
        return msgspec.msgpack.decode(self.encoded_rows, type=list[PartSample])


class PartWriter:
    """Turns a shard's samples into sealed blocks, which go to `write`, and into the table that describes them."""

    def __init__(self, write: WriteBlocks, crypto: Crypto, split: str | None, naming: Naming, threads: int) -> None:
        self.table = PartTable(split)
        self._write = write
        self._crypto = crypto
        self._threads = threads
        self._naming = naming
        self._rows = bytearray()
        self._encoder = msgspec.msgpack.Encoder()
        self._shapes: dict[Shape, int] = {}
        self._keys: set[str] = set()
        self._ids: set[str] = set()
        # These give a chunk's number by its digest. Chunks with a block of their own are kept apart from small ones,
        # because only a chunk that fills its block can be shared.
        self._own_chunks: dict[bytes, int] = {}
        self._small_chunks: dict[bytes, int] = {}
        self._open_block = bytearray()
        self._open_chunks: list[int] = []
        self._unwritten: list[bytes] = []
        # The content of the latest segment's recording, and the first file that has it.
        self._recording: tuple[bytes | Path, PartFile] | None = None

    def add(self, sample: Sample) -> str | None:
        """Store a sample and return None, or return the reason why it cannot be stored."""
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
        """Store a sample's files, as `files_of` gives them. The caller has checked that its key and file ids are new.

        A very large file is cut into chunks, a medium or media file gets one block, and small files share a block.
        """
        self._keys.add(key)
        stored: list[PartFile] = []
        small: list[tuple[PartFile, bytes]] = []
        for name, blob in files:
            self._ids.add(blob.id)
            file = PartFile(name, blob.kind, blob.id, b"", [], blob.facts)
            stored.append(file)
            if blob.segment:
                self._store_segment(file, blob)
                continue
            content = blob.content
            largest_whole = _LARGEST_WHOLE.get(blob.kind, chunking.WHOLE_BYTES)
            if not isinstance(content, bytes) and content.stat().st_size <= largest_whole:
                content = content.read_bytes()
            if not content:
                file.digest = self._crypto.file_digest([])
            elif not isinstance(content, bytes) or len(content) > largest_whole:
                self._store_in_chunks(file, blob)
            elif len(content) >= SHARED_BLOCK_BYTES or blob.kind in MEDIA_KINDS:
                self._store_whole(file, content)
            else:
                small.append((file, content))
        if len(small) == len(files):
            self._store_small(small, self._small_chunks)
        elif small:
            self._store_beside_large(small)
        shape_number = self._shapes.get(shape)
        if shape_number is None:
            shape_number = self._shapes[shape] = len(self._shapes)
        self._encoder.encode_into(PartSample(key, label, shape_number, stored), self._rows, -1)
        self.table.samples += 1

    def add_unshared(self, key: str, field: str, kind: str, file_id: str, content: bytes) -> bool:
        """Store an entry of one file, in a block that nothing else refers to.

        Return False if the file's id is taken.
        """
        if file_id in self._ids:
            return False
        self._ids.add(file_id)
        file = PartFile(field, kind, file_id, self._crypto.chunk_hash(content), [len(self.table.chunks)], None)
        block = self._add_block(blocks.seal(content, blocks.level_for(kind, b""), self._crypto))
        self.table.chunks.append((file.digest, block, 0, len(content)))
        self._encoder.encode_into(PartSample(key, None, self._shapes.setdefault((), 0), [file]), self._rows, -1)
        self.table.samples += 1
        return True

    def start_split(self, split: str | None, first_row: int | None = None) -> None:
        """Put the samples from `first_row` on, or else those that are added from now on, into another split."""
        row = self.table.samples if first_row is None else first_row
        self.table.later_splits = [*(self.table.later_splits or ()), (split, row)]

    def finish(self) -> PartTable:
        """Write the last blocks, and return the part's table."""
        self._close_open_block()
        self._flush()
        self.table.shapes = list(self._shapes)
        self.table.files = len(self._ids)
        self.table.encoded_rows = msgspec.Raw(_MSGPACK_ARRAY + self.table.samples.to_bytes(4, "big") + self._rows)
        return self.table

    def _store_whole(self, file: PartFile, content: bytes) -> None:
        """Store a file as one chunk in a block of its own, unless this part has the same content already."""
        file.digest = digest = self._crypto.chunk_hash(content)
        if digest not in self._own_chunks:
            sealed = blocks.seal(content, blocks.level_for(file.kind, content[:12]), self._crypto)
            self._add_own_chunk(digest, len(content), sealed)
        file.chunks = [self._own_chunks[digest]]
        self.table.large_files.append((self.table.samples, digest, file.chunks))

    def _store_in_chunks(self, file: PartFile, blob: Blob) -> None:
        """Cut a large file into chunks by its content, and store each new chunk in a block of its own.

        Threads seal them.
        """

        def seal(chunk: memoryview) -> tuple[bytes, int, blocks.Sealed | None]:
            """Return a chunk's digest, its size and its sealed block.

            The block is None if the part has the chunk already.
            """
            digest = self._crypto.chunk_hash(chunk)
            if digest in self._own_chunks:
                return digest, len(chunk), None
            return digest, len(chunk), blocks.seal(chunk, level, self._crypto)

        digests = []
        with _reading(blob) as (read, size):
            level = blocks.level_for(blob.kind, read(0, min(12, size)))
            largest = chunking.largest_chunk_of(blob.kind, size)
            boundaries = [min(chunking.HEADER_BYTES, size)] if largest else self._tensor_boundaries(blob, read, size)
            chunks = chunking.cut(read, size, boundaries, largest)
            for digest, length, sealed in map_ahead(seal, chunks, self._threads, ahead=16):
                if sealed and digest not in self._own_chunks:
                    self._add_own_chunk(digest, length, sealed)
                    self._flush()
                file.chunks.append(self._own_chunks[digest])
                digests.append(digest)
        file.digest = self._crypto.file_digest(digests)
        self.table.large_files.append((self.table.samples, file.digest, file.chunks))

    def _store_segment(self, file: PartFile, blob: Blob) -> None:
        """Store a segment's recording in chunks, unless the last segment had it too. Its span goes among its facts."""
        file.facts = {**(blob.facts or {}), SEGMENT_FACT: blob.segment}
        if self._recording and self._recording[0] == blob.content:
            _, first = self._recording
            file.digest = first.digest
            file.chunks = first.chunks
            self.table.large_files.append((self.table.samples, file.digest, file.chunks))
        else:
            self._store_in_chunks(file, blob)
            self._recording = blob.content, file

    def _tensor_boundaries(self, blob: Blob, read: Callable[[int, int], bytes], size: int) -> list[int]:
        """Return the offsets at which a weights file's tensors start and end, and count them. Other files have none."""
        try:
            tensors = read_tensors(read, size) if blob.kind == "weights" else {}
        except ValueError:
            # With no check asked for, a file that only looks like weights is stored like any other.
            return []
        self.table.tensors += len(tensors)
        return [offset for tensor in tensors.values() for offset in tensor.data_offsets]

    def _store_small(self, small: list[tuple[PartFile, bytes]], chunk_numbers: dict[bytes, int]) -> None:
        """Append small files to the open block, and close it when it is full.

        `chunk_numbers` holds, by digest, the chunks that these files may share. Each new chunk is added to it.
        """
        chunks = self.table.chunks
        for file, content in small:
            file.digest = digest = self._crypto.chunk_hash(content)
            next_number = len(chunks)
            number = chunk_numbers.setdefault(digest, next_number)
            file.chunks.append(number)
            if number == next_number:
                start = len(self._open_block)
                size = len(content)
                # The block number is 0 until `_close_open_block` fills it in.
                chunks.append((digest, 0, start, size))
                self._open_chunks.append(number)
                self._open_block += content
                if start + size >= SHARED_BLOCK_BYTES:
                    self._close_open_block()

    def _store_beside_large(self, small: list[tuple[PartFile, bytes]]) -> None:
        """Store the small files that go with a large one, such as a photo's caption, in a block of their own.

        That block comes right after the large file and is not shared, so that one range request fetches both.
        """
        paused_block = self._open_block, self._open_chunks
        self._open_block, self._open_chunks = bytearray(), []
        self._store_small(small, {})
        self._close_open_block()
        self._open_block, self._open_chunks = paused_block

    def _close_open_block(self) -> None:
        """Seal the block of small files, if it has any, and give its chunks the block's number."""
        if self._open_chunks:
            block = self._add_block(blocks.seal(self._open_block, blocks.LEVEL_FOR_TEXT, self._crypto))
            chunks = self.table.chunks
            for number in self._open_chunks:
                digest, _, start, size = chunks[number]
                chunks[number] = digest, block, start, size
            self._open_block, self._open_chunks = bytearray(), []

    def _add_own_chunk(self, digest: bytes, size: int, sealed: blocks.Sealed) -> None:
        """Add a chunk that fills a block of its own."""
        self._own_chunks[digest] = len(self.table.chunks)
        self.table.chunks.append((digest, self._add_block(sealed), 0, size))

    def _add_block(self, sealed: blocks.Sealed) -> int:
        """Queue a sealed block for writing, add it to the table, and return its number."""
        self._unwritten += sealed.pieces
        if len(self._unwritten) >= _PIECES_A_WRITE or sealed.size > MiB:
            self._flush()
        self.table.block_sizes.append(sealed.size)
        self.table.block_crcs.append(sealed.crc)
        self.table.block_checks.append(sealed.check)
        return len(self.table.block_sizes) - 1

    def _flush(self) -> None:
        """Write the queued blocks."""
        if self._unwritten:
            self._write(self._unwritten)
            self._unwritten = []


def has_own_blocks(kind: str, size: int) -> bool:
    """Return whether `PartWriter.add` gives such a file blocks of its own, so that other shards can share it."""
    return size >= (1 if kind in _LARGEST_WHOLE else SHARED_BLOCK_BYTES)


@contextmanager
def _reading(blob: Blob) -> Iterator[tuple[Callable[[int, int], bytes], int]]:
    """Yield a function that reads a file's bytes by offset and size, and the file's size. Raise if the file changes."""
    content = blob.content
    if not isinstance(content, Path):
        yield (lambda offset, size: content[offset : offset + size]), len(content)
        return
    changed = SourceError(f"{content} changed while it was being read. Run the build again once it is still.")

    def read(offset: int, size: int) -> bytes:
        piece = os.pread(file.fileno(), size, offset)
        if len(piece) != size:
            raise changed
        return piece

    with content.open("rb") as file:
        before = os.fstat(file.fileno())
        yield read, before.st_size
        if os.fstat(file.fileno()).st_mtime_ns != before.st_mtime_ns:
            raise changed
