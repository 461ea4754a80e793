"""Checking that a volume's index and its stock manifest describe the same files, and gathering what they expect."""

from collections.abc import Iterator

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
    """`index` is one volume's own. Raises FailedCheck."""
    crypto, number, totals = index.crypto, index.descriptor.number, index.contents.totals
    if manifest.version != OUR_VERSION or manifest.summary.encrypted != bool(crypto.key) or manifest.dictionary:
        raise FailedCheck("its stock manifest does not match its header")
    listed = iter(manifest.files)
    borrowed: list[Borrowed] = []
    name_rows = []
    files = 0
    for row, (entry, facts) in enumerate(zip(entries_of(index), index.facts(index.itself), strict=False)):
        position = row.to_bytes(4, "big")
        name_rows.append(crypto.name_hash(entry.key) + position)
        files += len(entry.files)
        for at, file in enumerate(entry.files):
            file_id = file.id(entry.key)
            if not file.follows_key:
                name_rows.append(crypto.name_hash("\0" + file_id) + position)
            if file.extents and file.extents[0].volume != number:
                known = facts[at] if at < len(facts) else None
                owner = file.extents[0].volume
                if not (known and isinstance(known.get("digest"), bytes) and (owner == SHARED or owner < number)):
                    raise FailedCheck(f"its index does not say what {file_id!r} holds")
                borrowed.append((entry.key, file.extents, known["digest"]))
                continue
            stock, size = next(listed, None), 0
            stock_id = crypto.opaque_id(file_id) if index.head.opaque_names else file_id
            if stock is None or stock.id != stock_id or len(stock.chunks) != len(file.extents):
                raise FailedCheck(f"its index and its stock manifest disagree on {file_id!r}")
            for extent, chunk_hash in zip(file.extents, stock.chunks, strict=True):
                blocks.expect(extent, chunk_hash or "missing")
                size += extent.size
            if size != stock.original_size:
                raise FailedCheck(f"its index and its stock manifest disagree on the size of {file_id!r}")
    if next(listed, None) or files != (0 if index.head.volumes else totals.files):
        raise FailedCheck("its index and its stock manifest disagree on the number of files")
    if isinstance(index, GroupedIndex):
        group_checks.check_layout(index)
    elif not index.head.volumes and list(index.buckets()) != list(names.buckets_of_rows(b"".join(sorted(name_rows)))):
        raise FailedCheck("its table of keys does not match its samples")
    indexed = len(blocks)
    expect_listed_chunks(manifest, blocks)
    if len(blocks) != indexed:
        raise FailedCheck("its stock manifest names a block that its index does not")
    _require_blocks_fill_their_region(blocks, index)
    return borrowed


def entries_of(index: PagedIndex) -> Iterator[Entry]:
    """A root has none of its own."""
    return iter(()) if index.head.volumes else index.stored_entries(0, index.contents.totals.samples)


def expect_listed_chunks(manifest: Chunked, blocks: Blocks) -> None:
    for one in manifest.chunk_table:
        extent = Extent(0, one.offset, one.compressed_size, one.crc32, one.inner_offset, one.original_size)
        blocks.expect(extent, one.hash, one.crc32)
    hashes = {chunk.hash for chunk in manifest.chunk_table}
    if manifest.summary.total_chunks != len(manifest.chunk_table):
        raise FailedCheck("its stock manifest miscounts its chunks")
    for file in manifest.files:
        if not hashes.issuperset(file.chunks):
            raise FailedCheck(f"its stock manifest lacks a chunk of {file.id!r}")


def _require_blocks_fill_their_region(blocks: Blocks, index: PagedIndex) -> None:
    end = HEAD_BYTES
    for offset in sorted(blocks):
        if offset != end:
            break
        end += blocks[offset].extent.stored_size
    if not index.head.volumes and (end != index.head.index_offset or max(blocks, default=0) >= end):
        raise FailedCheck(f"its index leaves a gap or an overlap among the blocks, at byte {end:,}")
