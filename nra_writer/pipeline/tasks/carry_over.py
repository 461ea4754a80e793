"""Making an unchanged shard's part again from the archive that is being replaced, with no download and no decoding."""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import NamedTuple

import msgspec
import zstandard
from blake3 import blake3

import nra_reader
from nra_reader.errors import ArchiveError, StorageError, TransientError
from nra_reader.format.records import Facts
from nra_reader.limits import MiB
from nra_reader.reading.archive import Archive, in_batches
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.reading.paged_index import PagedIndex
from nra_writer.pipeline.context import BuildContext, ShardTask
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.receipts import PartReceipt, ShortPart, ShortReceipt
from nra_writer.pipeline.state.record_log import RecordLog, printable
from nra_writer.pipeline.tasks.convert import Converted
from nra_writer.pipeline.tasks.part_blocks import BlockFile
from nra_writer.sample import Blob, Reject
from nra_writer.writer.part import PartTable, PartWriter
from nra_writer.writer.sample_files import Shape

_LARGEST_FILE = 256 * MiB
# The catalogue holds the shapes of every shard, so they must be small.
_MOST_SHAPE_BYTES = 1024


class PublishedPart(NamedTuple):
    """Where a shard's samples lie in a published archive, and what else is needed to make its part again."""

    address: str
    # The digest of the part's volume, and the part's first row in that volume.
    volume: bytes
    row: int
    part: ShortPart


class _CannotCopy(Exception):
    """The published archive cannot give the part again, so its shard has to be converted."""


def short_part(signature: str, receipt: PartReceipt, table: PartTable) -> ShortPart:
    """Return what the catalogue keeps of a part.

    If its shapes are too large to keep, the part cannot be carried over.
    """
    numbers = [row.shape for row in table.rows()] if len(table.shapes) > 1 else []
    shapes = zstandard.compress(msgspec.msgpack.encode((table.shapes, numbers)))
    if len(shapes) > _MOST_SHAPE_BYTES:
        shapes = b""
    return ShortPart(signature, blake3(receipt.table).digest(16), receipt.counts, shapes)


def published_parts(root_address: str, volumes: Sequence[ShortReceipt]) -> dict[str, PublishedPart]:
    """Return the parts that can be copied out of these published volumes, by signature."""
    parts = {}
    for volume in volumes:
        row = 0
        for part in volume.parts:
            if part.shapes:
                parts[part.signature] = PublishedPart(root_address, volume.digest, row, part)
            row += part.counts.samples
    return parts


def carry_over(context: BuildContext, task: ShardTask, published: PublishedPart) -> Converted | None:
    """Make a shard's part and its receipt by copying its samples out of the published archive.

    Return None unless the copy is exactly the part that converting gave. The shard is then converted like any other.
    """
    try:
        with (
            nra_reader.open(published.address, key=context.crypto().key) as archive,
            BlockFile(context.work, task.signature) as file,
        ):
            table = _copy_samples(context, task, archive, published, file)
            encoded = msgspec.msgpack.encode(table)
            if blake3(encoded).digest(16) != published.part.table_hash:
                raise _CannotCopy
    except TransientError:
        raise
    except (_CannotCopy, ArchiveError, StorageError):
        return None
    remarks = RecordLog(task.shard.name)
    for reject in table.rejects:
        remarks.add(Reject(reject.key, reject.reason))
    path = context.work.part_file(task.signature, "receipt")
    counts = published.part.counts
    receipts.save(path, PartReceipt(counts, bytes(remarks.lines), msgspec.Raw(encoded), file.start))
    return Converted(counts, sum(table.block_sizes) + path.stat().st_size)


def _copy_samples(
    context: BuildContext, task: ShardTask, archive: Archive, published: PublishedPart, file: BlockFile
) -> PartTable:
    """Write the part's samples from `archive` to `file` as new blocks, and return the part's table.

    Raise _CannotCopy if the archive lacks the part's volume, or if a file is too large to hold in memory.
    """
    # The source's own samples are the first layer of an archive with edits.
    index = archive.index.layers[0].index if isinstance(archive.index, LayeredIndex) else archive.index
    part = published.part
    if not isinstance(index, PagedIndex):
        raise _CannotCopy
    member = next((member for member in index.members if member.volume.digest == published.volume), None)
    if member is None:
        raise _CannotCopy
    shapes, numbers = msgspec.msgpack.decode(zstandard.decompress(part.shapes), type=tuple[list[Shape], list[int]])
    # A part with one shape lists no numbers.
    shape_numbers = chain(numbers, repeat(0))
    facts = index.facts(member, published.row)
    writer = PartWriter(file.write, context.crypto(), task.shard.split, context.naming, context.threads)
    first = member.first + published.row
    for batch in in_batches(index.scan(first, first + part.counts.samples)):
        if any(stored.segment or stored.size > _LARGEST_FILE for entry in batch for stored in entry.files):
            raise _CannotCopy
        for entry, contents in archive.fetch_entries(batch):
            files = [
                (stored.field, Blob(stored.kind, stored.id(entry.key), content, file_facts))
                for stored, content, file_facts in zip(entry.files, contents, _as_converted(next(facts)), strict=False)
            ]
            writer.add_files(entry.key, entry.label, files, shapes[next(shape_numbers)])
    table = writer.finish()
    name = printable(task.shard.name)
    table.rejects = [reject for reject in index.own_rejects(member) if reject.shard == name]
    table.dropped = part.counts.dropped
    return table


def _as_converted(facts: list[Facts]) -> Iterator[Facts]:
    """Yield the facts of a sample's files as converting gave them, and then None without end.

    A volume adds the digest of a file that it shares, and lists nothing after the last file that has facts.
    """
    for file_facts in chain(facts, repeat(None)):
        yield {name: fact for name, fact in (file_facts or {}).items() if name != "digest"} or None
