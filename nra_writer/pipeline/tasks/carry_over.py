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
# The catalogue holds them, for every shard.
_MOST_SHAPE_BYTES = 1024


class PublishedPart(NamedTuple):
    address: str
    # The digest of its volume, and its first row there.
    volume: bytes
    row: int
    part: ShortPart


class _CannotCopy(Exception):
    pass


def short_part(signature: str, receipt: PartReceipt, table: PartTable) -> ShortPart:
    numbers = [row.shape for row in table.rows()] if len(table.shapes) > 1 else []
    shapes = zstandard.compress(msgspec.msgpack.encode((table.shapes, numbers)))
    kept = shapes if len(shapes) <= _MOST_SHAPE_BYTES else b""
    return ShortPart(signature, blake3(receipt.table).digest(16), receipt.counts, kept)


def published_parts(root_address: str, volumes: Sequence[ShortReceipt]) -> dict[str, PublishedPart]:
    """Return the parts that can be copied out of these published volumes, by signature."""
    found = {}
    for volume in volumes:
        row = 0
        for part in volume.parts:
            if part.shapes:
                found[part.signature] = PublishedPart(root_address, volume.digest, row, part)
            row += part.counts.samples
    return found


def carry_over(context: BuildContext, task: ShardTask, published: PublishedPart) -> Converted | None:
    """None unless it is the very part that converting gave. The shard is then converted like any other."""
    try:
        with (
            nra_reader.open(published.address, key=context.crypto().key) as archive,
            BlockFile(context.work, task.signature) as file,
        ):
            table = _copy(context, task, archive, published, file)
            if blake3(encoded := msgspec.msgpack.encode(table)).digest(16) != published.part.table_hash:
                raise _CannotCopy
    except TransientError:
        raise
    except (_CannotCopy, ArchiveError, StorageError):
        return None
    remarks = RecordLog(task.shard.name)
    for reject in table.rejects:
        remarks.add(Reject(reject.key, reject.reason))
    path, counts = context.work.part_file(task.signature, "receipt"), published.part.counts
    receipts.save(path, PartReceipt(counts, bytes(remarks.lines), msgspec.Raw(encoded), file.start))
    return Converted(counts, sum(table.block_sizes) + path.stat().st_size)


def _copy(
    context: BuildContext, task: ShardTask, archive: Archive, published: PublishedPart, file: BlockFile
) -> PartTable:
    index, part = archive.index, published.part
    members = index.members if isinstance(index, PagedIndex) else []
    member = next((one for one in members if one.volume.digest == published.volume), None)
    if member is None or not isinstance(index, PagedIndex):
        raise _CannotCopy
    shapes, numbers = msgspec.msgpack.decode(zstandard.decompress(part.shapes), type=tuple[list[Shape], list[int]])
    shape_numbers, facts = chain(numbers, repeat(0)), index.facts(member, published.row)
    writer = PartWriter(file.write, context.crypto(), task.shard.split, context.naming, context.threads)
    first = member.first + published.row
    for batch in in_batches(index.scan(first, first + part.counts.samples)):
        if any(one.size > _LARGEST_FILE for entry in batch for one in entry.files):
            raise _CannotCopy
        for entry, contents in archive.fetch_entries(batch):
            files = [
                (one.field, Blob(one.kind, one.id(entry.key), content, known))  # type: ignore[arg-type]
                for one, content, known in zip(entry.files, contents, _as_converted(next(facts)), strict=False)
            ]
            writer.add_files(entry.key, entry.label, files, shapes[next(shape_numbers)])
    table, name = writer.finish(), printable(task.shard.name)
    table.rejects = [reject for reject in index.own_rejects(member) if reject.shard == name]
    table.dropped = part.counts.dropped
    return table


def _as_converted(facts: list[Facts]) -> Iterator[Facts]:
    """A volume adds the digest of a file that it shares, and lists nothing after the last file with facts."""
    for known in chain(facts, repeat(None)):
        yield {name: fact for name, fact in (known or {}).items() if name != "digest"} or None
