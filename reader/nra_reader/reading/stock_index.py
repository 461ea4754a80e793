"""A stock-written archive, seen through its manifest. Each file is a sample with the one field `data`."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from blake3 import blake3
from msgspec import msgpack

from nra_reader.format.blocks import Framing
from nra_reader.format.crypto import Crypto, FailedCheck
from nra_reader.format.described import DIGEST_BYTES, Described, DescribedFile, Info
from nra_reader.format.head import StockHead, damaged
from nra_reader.format.records import Contents, Entry, Extent, Facts, File, Rejected
from nra_reader.format.stock_manifest import Chunked, Classic
from nra_reader.limits import MAX_BLOCK_BYTES
from nra_reader.reading.content import StockContent
from nra_reader.storage import Storage

FIELD = "data"
_KINDS = {
    **dict.fromkeys(("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif"), "image"),
    **dict.fromkeys(("wav", "flac", "mp3", "ogg", "opus", "aiff", "m4a", "aac"), "audio"),
    "safetensors": "weights",
}
_SPLITS = {"train": "train", "test": "test", **dict.fromkeys(("validation", "valid", "val", "dev"), "validation")}


class StockIndex:
    """An `Index` made in memory from a stock manifest."""

    label_field: str | None = None

    def __init__(
        self, storage: Storage, head: StockHead, size: int, manifest: Chunked | Classic, crypto: Crypto
    ) -> None:
        self.features: dict[str, dict[str, Any]] = {}
        self.contents = Contents()
        self.manifest = manifest
        self.head = head
        self.size = size
        self.warnings: list[str] = []
        self._entries: list[Entry] = []
        self._positions: dict[str, int] = {}
        try:
            dictionary = manifest.dictionary_bytes() if isinstance(manifest, Chunked) else b""
            self.content = StockContent(storage, crypto, dictionary)
            self.blocks: dict[int, Extent] = {}
            for file_id, extents in self._files():
                self._add(file_id, extents)
        except FailedCheck as failure:
            raise damaged(storage.address, f"the stock manifest {failure}") from None
        self.contents.totals.block_bytes = sum(block.stored_size for block in self.blocks.values())
        self.identity = blake3(msgpack.encode(manifest)).hexdigest(16)

    def for_fields(self, fields: Collection[str]) -> "StockIndex":
        return self

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        return [self._entries[position] for position in positions]

    def scan(self, start: int, end: int) -> Iterator[Entry]:
        return iter(self._entries[start:end])

    def facts_at(self, positions: Sequence[int]) -> list[list[Facts]]:
        """Return an empty list for each position, since a stock archive records no facts."""
        return [[] for _ in positions]

    def find_keys(self, keys: Sequence[str]) -> list[int | None]:
        return [self._positions.get(key) for key in keys]

    def find_file(self, file_id: str) -> tuple[int, File] | None:
        """Return the position of the file with this name and the file, or None."""
        position = self._positions.get(file_id)
        return None if position is None else (position, self._entries[position].files[0])

    def describe(self) -> Iterator[Described]:
        """Yield each file as a sample, with a digest made from the manifest's chunk hashes or else from its bytes."""
        plain = Crypto(None)
        for entry, listed in zip(self._entries, self.manifest.files, strict=True):
            (file,) = entry.files
            hashes = getattr(listed, "chunks", None)
            if hashes:
                digest = plain.chunk_hash("".join(hashes).encode())
            else:
                # The classic layout has no hashes, so these files are read.
                digest = plain.chunk_hash(b"".join(self.content.read(file.extents)))
            described = DescribedFile(FIELD, file.kind, file.size, digest[:DIGEST_BYTES], None)
            yield Described(entry.key, _split(entry.key), None, [described])

    def rejects(self) -> Iterator[Rejected]:
        return iter(())

    def info(self) -> Info:
        """Return the archive's counts and sizes, with a warning about its nonces if it is encrypted."""
        totals = self.contents.totals
        layout = "chunked" if isinstance(self.manifest, Chunked) else "classic"
        encrypted = isinstance(self.manifest, Chunked) and self.manifest.summary.encrypted
        extents = [tuple(entry.files[0].extents) for entry in self._entries if entry.files[0].extents]
        warnings = list(self.warnings)
        if encrypted:
            warnings.append(
                "The stock writer counts its nonces from zero, so two of its archives under one key give each other's "
                "contents away. `nra-pipeline rekey` writes this one again, safely, under a new key."
            )
        return Info(
            layout=layout,
            format_version=None,
            identity=self.identity,
            samples=totals.samples,
            files=totals.files,
            splits=self.contents.splits,
            label_field=None,
            encrypted=encrypted,
            key_fingerprint=None,
            opaque_names=False,
            authenticated=False,
            volumes=[],
            rejected=0,
            dropped=0,
            duplicates=len(extents) - len(set(extents)),
            shared_between_volumes=0,
            missing={},
            file_bytes=totals.file_bytes,
            unique_bytes=sum(extent.size for extent in {extent for file in extents for extent in file}),
            block_bytes=totals.block_bytes,
            index_bytes=0,
            manifest_bytes=self.head.manifest_size,
            archive_bytes=self.size,
            warnings=warnings,
        )

    def _files(self) -> Iterator[tuple[str, list[Extent]]]:
        """Yield the name and the extents of each file that the manifest lists, and note the blocks on the way."""
        if isinstance(self.manifest, Classic):
            for file in self.manifest.files:
                extent = Extent(0, file.offset, file.compressed_size, file.crc32, file.inner_offset, file.original_size)
                framing: Framing = "zstd" if file.compression == "Zstd" else "stored"
                if file.original_size:
                    self._note_block(extent, framing)
                    yield file.id, [extent]
                else:
                    yield file.id, []
            return
        extent_of = {}
        for chunk in self.manifest.chunk_table:
            extent = Extent(
                0, chunk.offset, chunk.compressed_size, chunk.crc32, chunk.inner_offset, chunk.original_size
            )
            self._note_block(extent, "tagged")
            extent_of[chunk.hash] = extent
        for listed in self.manifest.files:
            extents = [extent_of[chunk_hash] for chunk_hash in listed.chunks if chunk_hash in extent_of]
            if len(extents) != len(listed.chunks) or sum(extent.size for extent in extents) != listed.original_size:
                raise FailedCheck(f"lacks chunks of {listed.id!r}, or gives it the wrong size")
            yield listed.id, extents

    def _note_block(self, extent: Extent, framing: Framing) -> None:
        """Record the block that an extent lies in, and how far its content reaches. Raise if no block could be so."""
        first = self.blocks.setdefault(extent.offset, extent)
        _, length_so_far = self.content.framing_and_length.get(extent.offset, (framing, 0))
        length = max(length_so_far, extent.start + extent.size)
        if (first.stored_size, first.check) != (extent.stored_size, extent.check):
            raise FailedCheck(f"describes the block at byte {extent.offset:,} in two ways")
        if not 0 < extent.stored_size <= self.size - extent.offset:
            raise FailedCheck(f"names a block at byte {extent.offset:,}, past the file's end: it may be cut short")
        if length > MAX_BLOCK_BYTES:
            raise FailedCheck(f"gives the block at byte {extent.offset:,} more than the limit of 512 MiB")
        self.content.framing_and_length[extent.offset] = framing, length

    def _add(self, file_id: str, extents: list[Extent]) -> None:
        """Add a file as the next sample, with a kind guessed from its extension and a split from its folder."""
        kind = _KINDS.get(file_id.rpartition(".")[2].lower(), "binary")
        file = File(FIELD, kind, "", True, extents)
        if file_id not in self._positions:
            self._positions[file_id] = len(self._entries)
        elif len(self.warnings) < 10:
            self.warnings.append(f"It lists {file_id!r} twice. That name gives the first; positions give both.")
        self._entries.append(Entry(file_id, None, [file]))
        self.contents.add_run(_split(file_id), 1)
        self.contents.add_field(FIELD, kind, 1)
        totals = self.contents.totals
        totals.samples = totals.files = len(self._entries)
        totals.file_bytes += file.size


def _split(file_id: str) -> str | None:
    """Return the split that the name of a file's top folder stands for, or None."""
    folder, slash, _ = file_id.partition("/")
    return _SPLITS.get(folder.lower()) if slash else None
