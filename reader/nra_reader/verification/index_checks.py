"""Checking that a volume's index and its stock manifest describe the same files, and gathering what they expect."""

from collections.abc import Iterator
from contextlib import suppress

from nra_reader.format import names
from nra_reader.format.crypto import FailedCheck
from nra_reader.format.head import HEAD_BYTES
from nra_reader.format.records import Entry, Extent
from nra_reader.format.shared import SHARED
from nra_reader.format.stock_manifest import OUR_VERSION, Chunked
from nra_reader.reading.grouped_index import GroupedIndex
from nra_reader.reading.paged_index import PagedIndex
from nra_reader.verification import group_checks
from nra_reader.verification.block_checks import Blocks

# A sample's key, the extents of one of its files that an earlier volume holds, and that file's digest.
Borrowed = tuple[str, list[Extent], bytes]


def compare(index: PagedIndex, manifest: Chunked, blocks: Blocks) -> list[Borrowed]:
    """Raise FailedCheck unless the index of one volume or root agrees with its stock manifest, and with itself.

    What the two expect of each block is added to `blocks`. The result is the files whose bytes lie in earlier volumes,
    which the stock manifest omits and the caller must check.
    """
    crypto = index.crypto
    volume_number = index.descriptor.number
    is_root = bool(index.head.volumes)
    if manifest.version != OUR_VERSION or manifest.summary.encrypted != bool(crypto.key) or manifest.dictionary:
        raise FailedCheck("its stock manifest does not match its header")
    stock_files = iter(manifest.files)
    borrowed: list[Borrowed] = []
    recordings: dict[bytes, list[Extent]] = {}
    name_rows = []
    file_count = 0
    for row, (entry, facts) in enumerate(zip(entries_of(index), index.facts(index.itself), strict=False)):
        position = row.to_bytes(4, "big")
        name_rows.append(crypto.name_hash(entry.key) + position)
        file_count += len(entry.files)
        for file_number, file in enumerate(entry.files):
            file_id = file.id(entry.key)
            if not file.follows_key:
                name_rows.append(crypto.name_hash("\0" + file_id) + position)
            file_facts = facts[file_number] if file_number < len(facts) else None
            digest = file_facts.get("digest") if file_facts else None
            if file.extents and file.extents[0].volume != volume_number:
                owner = file.extents[0].volume
                if not isinstance(digest, bytes) or not (owner == SHARED or owner < volume_number):
                    raise FailedCheck(f"its index does not say what {file_id!r} holds")
                borrowed.append((entry.key, file.extents, digest))
                continue
            if file.segment and isinstance(digest, bytes):
                # The stock manifest lists a recording only for its first segment.
                if recordings.get(digest) != file.extents:
                    raise FailedCheck(f"its index gives {file_id!r} a recording that it does not hold")
                continue
            stock_file = next(stock_files, None)
            stock_id = crypto.opaque_id(file_id) if index.head.opaque_names else file_id
            if stock_file is None or stock_file.id != stock_id or len(stock_file.chunks) != len(file.extents):
                raise FailedCheck(f"its index and its stock manifest disagree on {file_id!r}")
            size = 0
            for extent, chunk_hash in zip(file.extents, stock_file.chunks, strict=True):
                # An empty hash would not be checked at all, so it is replaced by one that nothing matches.
                blocks.expect(extent, chunk_hash or "missing")
                size += extent.size
            if size != stock_file.original_size:
                raise FailedCheck(f"its index and its stock manifest disagree on the size of {file_id!r}")
            if file.segment:
                with suppress(ValueError):
                    recordings[crypto.file_digest(list(map(bytes.fromhex, stock_file.chunks)))] = file.extents
    expected_files = 0 if is_root else index.contents.totals.files
    if next(stock_files, None) or file_count != expected_files:
        raise FailedCheck("its index and its stock manifest disagree on the number of files")
    if isinstance(index, GroupedIndex):
        group_checks.check_layout(index)
    elif not is_root and list(index.buckets()) != list(names.buckets_of_rows(b"".join(sorted(name_rows)))):
        raise FailedCheck("its table of keys does not match its samples")
    indexed_blocks = len(blocks)
    expect_listed_chunks(manifest, blocks)
    if len(blocks) != indexed_blocks:
        raise FailedCheck("its stock manifest names a block that its index does not")
    _require_blocks_fill_their_region(blocks, index)
    return borrowed


def entries_of(index: PagedIndex) -> Iterator[Entry]:
    """Return the entries that one file's index stores. A root stores none, since its volumes hold them."""
    return iter(()) if index.head.volumes else index.stored_entries(0, index.contents.totals.samples)


def expect_listed_chunks(manifest: Chunked, blocks: Blocks) -> None:
    """Add a stock manifest's chunks to `blocks`. Raise FailedCheck if it miscounts them, or lacks one of a file's."""
    for chunk in manifest.chunk_table:
        extent = Extent(0, chunk.offset, chunk.compressed_size, chunk.crc32, chunk.inner_offset, chunk.original_size)
        blocks.expect(extent, chunk.hash, chunk.crc32)
    hashes = {chunk.hash for chunk in manifest.chunk_table}
    if manifest.summary.total_chunks != len(manifest.chunk_table):
        raise FailedCheck("its stock manifest miscounts its chunks")
    for file in manifest.files:
        if not hashes.issuperset(file.chunks):
            raise FailedCheck(f"its stock manifest lacks a chunk of {file.id!r}")


def _require_blocks_fill_their_region(blocks: Blocks, index: PagedIndex) -> None:
    """Raise FailedCheck unless a volume's blocks lie end to end from its head to its index. A root has no blocks."""
    end = HEAD_BYTES
    for offset in sorted(blocks):
        if offset != end:
            break
        end += blocks[offset].extent.stored_size
    if not index.head.volumes and (end != index.head.index_offset or max(blocks, default=0) >= end):
        raise FailedCheck(f"its index leaves a gap or an overlap among the blocks, at byte {end:,}")
