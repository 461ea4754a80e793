"""The stock manifest: written in the chunked layout, and read in both layouts and both encodings."""

import base64
import os
import struct
from collections.abc import Iterator
from typing import IO, Annotated, Any, Literal

import msgspec
from blake3 import blake3
from msgspec import Meta, Struct

from nra_reader.errors import BuildError
from nra_reader.format.crypto import FailedCheck
from nra_reader.format.head import damaged
from nra_reader.format.records import BlockBytes, Count, StoredBytes, Totals
from nra_reader.limits import MAX_STOCK_MANIFEST_BYTES, MiB
from nra_reader.storage import Storage

# The stock client ignores the manifest's version, so we use the version to mark an archive as ours.
OUR_VERSION = "3.0.0-beta+nra-pipeline"
_MAGIC = b"NRA\x01"
# MessagePack's header of an array with a 32-bit length, and the bytes that mark its types.
_ARRAY = struct.Struct(">BI")
_ARRAY_32 = 0xDD
_ARRAY_OF_FIVE = b"\x95"
_NIL = b"\xc0"


class Chunk(Struct, array_like=True, gc=False):
    """A chunk's hash, and its place: `offset`, `compressed_size` and `crc32` describe the block that holds it."""

    hash: Annotated[str, Meta(min_length=64, max_length=64)]
    offset: Count
    compressed_size: StoredBytes
    original_size: BlockBytes
    inner_offset: BlockBytes
    crc32: Count


class StockFile(Struct, array_like=True, gc=False):
    """A file in the chunked stock layout. `chunks` are the hashes of its chunks, in order."""

    id: str
    original_size: Count
    chunks: list[str]


class _StockSummary(Struct, array_like=True):
    name: str
    total_files: Count
    total_chunks: Count
    dedup_ratio: float | None
    total_original_bytes: Count
    total_stored_bytes: Count
    encrypted: bool = False


class Chunked(Struct, array_like=True, forbid_unknown_fields=True):
    """A stock manifest in the chunked layout, where files list chunks by hash. We write this layout."""

    version: str
    summary: _StockSummary
    chunk_table: list[Chunk]
    files: list[StockFile]
    dictionary: str | None = None

    def dictionary_bytes(self) -> bytes:
        """Return the zstd dictionary of the archive's blocks, which is empty if there is none. Raises FailedCheck."""
        try:
            return base64.b64decode(self.dictionary or "", validate=True)
        except ValueError:
            raise FailedCheck("has a dictionary that is not base64") from None


class ClassicFile(Struct, array_like=True, gc=False):
    """A file in the classic stock layout, which lies whole in one block."""

    id: str
    offset: Count
    inner_offset: BlockBytes
    compressed_size: BlockBytes
    original_size: BlockBytes
    crc32: Count
    compression: Literal["Zstd", "None"]


class Classic(Struct, array_like=True):
    """A stock manifest in the classic layout, which has no chunks. `summary` is a name and the number of files."""

    version: str
    summary: tuple[str, Count]
    spaces: msgspec.Raw
    files: list[ClassicFile]


class ManifestWriter:
    """Builds a volume's stock manifest. Its hundreds of thousands of records wait in two temporary files."""

    def __init__(self, chunks: IO[bytes], files: IO[bytes]) -> None:
        self._encoded_chunks = chunks
        self._encoded_files = files
        self._chunk_count = self._file_count = self._original_bytes = 0
        self._encoder = msgspec.msgpack.Encoder()

    def add(self, chunks: list[Chunk], files: list[StockFile]) -> None:
        """Encode these records, and append them to the temporary files."""
        for records, temporary_file in ((chunks, self._encoded_chunks), (files, self._encoded_files)):
            # One call encodes the whole list. Its array header is cut off, since `pieces` writes one for all records.
            encoded = memoryview(self._encoder.encode(records))
            temporary_file.write(encoded[_array_header_bytes(len(records)) :])
        self._chunk_count += len(chunks)
        self._file_count += len(files)
        self._original_bytes += sum([file.original_size for file in files])

    def pieces(self, totals: Totals, encrypted: bool) -> Iterator[bytes]:
        """Yield the bytes of the finished manifest, a piece at a time. Raise BuildError if it is too large."""
        ratio = self._original_bytes / totals.unique_bytes if self._chunk_count else 1.0
        stored = totals.block_bytes if self._chunk_count else 0
        # Every archive is named "dataset" here, so that an archive's bytes do not depend on what its file is called.
        summary = _StockSummary(
            "dataset", self._file_count, self._chunk_count, ratio, self._original_bytes, stored, encrypted
        )
        start = _MAGIC + _ARRAY_OF_FIVE + self._encoder.encode(OUR_VERSION) + self._encoder.encode(summary)
        record_bytes = self._encoded_chunks.seek(0, os.SEEK_END) + self._encoded_files.seek(0, os.SEEK_END)
        if len(start) + 2 * _ARRAY.size + record_bytes + len(_NIL) > MAX_STOCK_MANIFEST_BYTES:
            raise BuildError("A volume's stock manifest is past 1 GiB. Cut the source into smaller shards.")
        yield start
        for count, file in ((self._chunk_count, self._encoded_chunks), (self._file_count, self._encoded_files)):
            yield _ARRAY.pack(_ARRAY_32, count)
            file.seek(0)
            while piece := file.read(MiB // 4):
                yield piece
        # The last of the five items is the dictionary, and we use none.
        yield _NIL


def _array_header_bytes(length: int) -> int:
    """Return the size of the header that MessagePack gives an array of this length."""
    if length < 16:
        return 1
    return 3 if length < 1 << 16 else 5


def read_manifest(
    storage: Storage, file: str, offset: int, size: int, expected_hash: bytes | None = None
) -> Chunked | Classic:
    """Read and parse the stock manifest at `offset` of one of the archive's files. Raises DamagedArchiveError.

    With `expected_hash`, the manifest's BLAKE3 must equal it. Bytes that fail are dropped from any cache.
    """
    place = file, offset, size
    try:
        if not 0 < size <= MAX_STOCK_MANIFEST_BYTES:
            raise FailedCheck("has an impossible size")
        (content,) = storage.read([place])
        if expected_hash is not None and blake3(content).digest() != expected_hash:
            raise FailedCheck("is not the one that the index was written with")
        return parse_manifest(content)
    except FailedCheck as failure:
        storage.forget([place])
        subject = f"the stock manifest of volume {file}" if file else "the stock manifest"
        raise damaged(storage.address, f"{subject} {failure}") from None


def parse_manifest(content: bytes | memoryview) -> Chunked | Classic:
    """Parse a stock manifest, in MessagePack or JSON and in either stock layout. Raises FailedCheck."""
    manifest: Chunked | Classic
    try:
        if content[:4] == _MAGIC:
            body = memoryview(content)[4:]
            outer = msgspec.msgpack.decode(body, type=list[msgspec.Raw])
            # The second item is the summary, which has only two fields in the classic layout.
            is_chunked = len(outer) > 1 and len(msgspec.msgpack.decode(outer[1], type=list[msgspec.Raw])) > 2
            if is_chunked:
                manifest = msgspec.msgpack.decode(body, type=Chunked)
            else:
                manifest = msgspec.msgpack.decode(body, type=Classic)
        elif content[:1] == b"{":
            manifest = _from_json(msgspec.json.decode(content))
        else:
            raise FailedCheck("is in no known encoding")
    except (msgspec.MsgspecError, ValueError, OverflowError, RecursionError, KeyError, TypeError) as error:
        raise FailedCheck(f"is malformed ({error})") from None
    total = manifest.summary.total_files if isinstance(manifest, Chunked) else manifest.summary[1]
    if total != len(manifest.files):
        raise FailedCheck(f"counts {total:,} files and lists {len(manifest.files):,}")
    return manifest


def _from_json(document: dict[str, Any]) -> Chunked | Classic:
    """Convert a stock manifest that was stored as JSON, where records have named fields, to our array records."""

    def positional(record: dict[str, Any], kind: type[Struct]) -> list[Any]:
        """Return a record's values in the order of the fields of `kind`."""
        # The oldest stock archives lack these two fields.
        record = {"inner_offset": 0, "encrypted": False} | record
        return [record[name] for name in kind.__struct_fields__]

    version = document["version"]
    summary = document["summary"]
    if "chunk_table" not in document:
        files = msgspec.convert([positional(file, ClassicFile) for file in document["files"]], list[ClassicFile])
        return Classic(str(version), (summary["name"], summary["total_files"]), msgspec.Raw(), files)
    chunks = [positional(chunk, Chunk) for chunk in document["chunk_table"]]
    records = [positional(file, StockFile) for file in document["files"]]
    return msgspec.convert(
        [version, positional(summary, _StockSummary), chunks, records, document.get("dictionary")], Chunked
    )
