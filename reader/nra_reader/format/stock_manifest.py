"""The stock manifest: written in the chunked layout, and read in both layouts and both encodings."""

import base64
import os
import struct
from collections.abc import Iterator
from functools import partial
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

# The stock client ignores the version, so it can mark the archive as ours.
OUR_VERSION = "3.0.0-beta+nra-pipeline"
_MAGIC = b"NRA\x01"
_ARRAY = struct.Struct(">BI")


class Chunk(Struct, array_like=True, gc=False):
    hash: Annotated[str, Meta(min_length=64, max_length=64)]
    offset: Count
    compressed_size: StoredBytes
    original_size: BlockBytes
    inner_offset: BlockBytes
    crc32: Count


class StockFile(Struct, array_like=True, gc=False):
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
    version: str
    summary: _StockSummary
    chunk_table: list[Chunk]
    files: list[StockFile]
    dictionary: str | None = None

    def dictionary_bytes(self) -> bytes:
        try:
            return base64.b64decode(self.dictionary or "", validate=True)
        except ValueError:
            raise FailedCheck("has a dictionary that is not base64") from None


class ClassicFile(Struct, array_like=True, gc=False):
    id: str
    offset: Count
    inner_offset: BlockBytes
    compressed_size: BlockBytes
    original_size: BlockBytes
    crc32: Count
    compression: Literal["Zstd", "None"]


class Classic(Struct, array_like=True):
    version: str
    summary: tuple[str, Count]
    spaces: msgspec.Raw
    files: list[ClassicFile]


class ManifestWriter:
    """Keeps the records in two temporary files, since a volume has hundreds of thousands."""

    def __init__(self, chunks: IO[bytes], files: IO[bytes]) -> None:
        self._chunks, self._files = chunks, files
        self._chunk_count = self._file_count = self._original_bytes = 0
        self._encoder = msgspec.msgpack.Encoder()

    def add(self, chunks: list[Chunk], files: list[StockFile]) -> None:
        for records, encoded in ((chunks, self._chunks), (files, self._files)):
            # Encoded together, less the array's own header.
            header = 1 if len(records) < 16 else 3 if len(records) < 1 << 16 else 5
            encoded.write(memoryview(self._encoder.encode(records))[header:])
        self._chunk_count += len(chunks)
        self._file_count += len(files)
        self._original_bytes += sum([file.original_size for file in files])

    def pieces(self, totals: Totals, encrypted: bool) -> Iterator[bytes]:
        ratio = self._original_bytes / totals.unique_bytes if self._chunk_count else 1.0
        stored = totals.block_bytes if self._chunk_count else 0
        # The name is the same for all, so that an archive's bytes do not depend on what its file is called.
        summary = _StockSummary(
            "dataset", self._file_count, self._chunk_count, ratio, self._original_bytes, stored, encrypted
        )
        start = _MAGIC + b"\x95" + self._encoder.encode(OUR_VERSION) + self._encoder.encode(summary)
        size = len(start) + 2 * _ARRAY.size + sum(file.seek(0, os.SEEK_END) for file in (self._chunks, self._files)) + 1
        if size > MAX_STOCK_MANIFEST_BYTES:
            raise BuildError("A volume's stock manifest is past 1 GiB. Cut the source into smaller shards.")
        yield start
        for count, file in ((self._chunk_count, self._chunks), (self._file_count, self._files)):
            yield _ARRAY.pack(0xDD, count)
            file.seek(0)
            yield from iter(partial(file.read, MiB // 4), b"")
        yield b"\xc0"


def read_manifest(
    storage: Storage, file: str, offset: int, size: int, expected_hash: bytes | None = None
) -> Chunked | Classic:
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
        raise damaged(storage.address, f"the stock manifest{f' of volume {file}' if file else ''} {failure}") from None


def parse_manifest(content: bytes | memoryview) -> Chunked | Classic:
    manifest: Chunked | Classic
    try:
        if content[:4] == _MAGIC:
            body = memoryview(content)[4:]
            outer = msgspec.msgpack.decode(body, type=list[msgspec.Raw])
            chunked = len(outer) > 1 and len(msgspec.msgpack.decode(outer[1], type=list[msgspec.Raw])) > 2
            manifest = msgspec.msgpack.decode(body, type=Chunked if chunked else Classic)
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


def _from_json(named: dict[str, Any]) -> Chunked | Classic:
    def positional(record: dict[str, Any], kind: type[Struct]) -> list[Any]:
        # The oldest files lack these two.
        record = {"inner_offset": 0, "encrypted": False} | record
        return [record[name] for name in kind.__struct_fields__]

    version, summary = named["version"], named["summary"]
    if "chunk_table" not in named:
        files = msgspec.convert([positional(file, ClassicFile) for file in named["files"]], list[ClassicFile])
        return Classic(str(version), (summary["name"], summary["total_files"]), msgspec.Raw(), files)
    chunks = [positional(chunk, Chunk) for chunk in named["chunk_table"]]
    records = [positional(file, StockFile) for file in named["files"]]
    return msgspec.convert(
        [version, positional(summary, _StockSummary), chunks, records, named.get("dictionary")], Chunked
    )
