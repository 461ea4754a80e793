"""The first step: a worker turns one shard into a part."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import Struct
from zlib_ng.zlib_ng import crc32

from nra_reader.format.described import DIGEST_BYTES, Described, DescribedFile
from nra_writer.pipeline.erased import drop_before_converting, drop_erased
from nra_writer.pipeline.plan import BuildContext, ShardTask
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.receipts import PartReceipt, RecordCounts
from nra_writer.pipeline.state.record_log import RecordLog
from nra_writer.pipeline.tasks import grouping
from nra_writer.pipeline.tasks.part_blocks import BlockFile, BufferAddress, read_blocks
from nra_writer.quality.duplicates.thorough.features import with_features
from nra_writer.sample import RawSample, Record, Reject, Sample
from nra_writer.sources import files_unchanged, read_shard
from nra_writer.sources.base import Shard, makes_up_keys
from nra_writer.transforms import normalized
from nra_writer.transforms.user import with_numbered_labels
from nra_writer.writer.groups import GroupWriter
from nra_writer.writer.part import PartTable, PartWriter
from nra_writer.writer.sample_files import files_of


class Converted(Struct):
    tally: RecordCounts
    # What it takes in the work folder.
    size: int
    # The size of its blocks, if they are in the buffer that it was given.
    buffered: int | None = None


def convert(
    context: BuildContext, task: ShardTask, downloaded: Mapping[str, Path], buffer: BufferAddress | None = None
) -> Converted:
    remarks, drops = RecordLog(task.shard.name), task.drops
    with BlockFile(context.work, task.signature, buffer) as file, files_unchanged(task.shard, context.source):
        writer: PartWriter | GroupWriter
        samples = _samples(context, task, downloaded, remarks)
        if context.archive.rows == "files":
            writer = PartWriter(file.write, context.crypto(), task.shard.split, context.naming, context.threads)
        else:
            writer = grouping.writer_for(file.write, context, task.shard)
            if grouping.can_batch(context, task):
                samples = grouping.left_by_batches(writer, context, task.shard, downloaded, remarks)
        for row, sample in enumerate(samples):
            if row in drops:
                remarks.drop(sample.key, drops[row])
            elif reason := writer.add(sample):
                remarks.add(Reject(sample.key, reason))
        table = writer.finish()
    tally = remarks.tally
    table.rejects, table.dropped, tally.samples = remarks.rejects, tally.dropped, table.samples
    # A trial may have stopped anywhere in the shard.
    cut_short = task.take is not None and table.samples >= task.take
    tally.source_bytes = sum(size for *_, size in table.chunks) if cut_short else task.shard.size
    path = context.work.part_file(task.signature, "receipt")
    receipts.save(
        path, PartReceipt(tally, bytes(remarks.lines), msgspec.Raw(msgspec.msgpack.encode(table)), file.start)
    )
    return Converted(tally, file.size + path.stat().st_size, file.size if file.in_buffer else None)


def reuse_part(context: BuildContext, task: ShardTask) -> Converted | None:
    """The part that an earlier run made, if every block of it is still whole."""
    path = context.work.part_file(task.signature, "receipt")
    if (receipt := receipts.load(path, PartReceipt)) is None:
        return None
    table = table_of(receipt)
    try:
        blocks = read_blocks(context.work, task.signature, receipt.start, table.block_sizes)
        if any(crc32(block) != crc for block, crc in zip(blocks, table.block_crcs, strict=True)):
            return None
    except FileNotFoundError:
        return None
    return Converted(receipt.tally, sum(table.block_sizes) + path.stat().st_size)


def table_of(receipt: PartReceipt) -> PartTable:
    return msgspec.msgpack.decode(receipt.table, type=PartTable)


def stats_path(context: BuildContext, task: ShardTask) -> Path:
    return context.work.first_pass / f"{task.signature}{'-thorough' if context.thorough else ''}.survey"


def stats_files(context: BuildContext, task: ShardTask) -> list[Path]:
    return [path := stats_path(context, task), path.with_suffix(".receipt")]


def fingerprint_shard(context: BuildContext, task: ShardTask, downloaded: Mapping[str, Path]) -> Converted:
    """The first pass: hash and fingerprint a shard's samples, and store none of them."""
    from nra_writer.quality.duplicates.counts import write_stats

    remarks, crypto = RecordLog(task.shard.name), context.crypto()

    def describe(sample: Sample) -> Described:
        try:
            label, blobs, _ = files_of(sample, context.naming)
        except ValueError:
            # The second pass rejects it. Here it only holds its row.
            return Described(ascii(sample.key), task.shard.split, None, [])
        files = []
        for name, blob in blobs:
            if isinstance(blob.content, bytes):
                size, digest = len(blob.content), crypto.chunk_hash(blob.content)
            else:
                size, digest = blob.content.stat().st_size, bytes.fromhex(receipts.hash_of_file(blob.content))
            files.append(DescribedFile(name, blob.kind, size, digest[:DIGEST_BYTES], blob.facts))
        described = Described(sample.key, task.shard.split, label, files)
        if context.thorough:
            return with_features(described, lambda number: blobs[number][1].read(), context.naming.label_field)
        return described

    path = stats_path(context, task)
    path.parent.mkdir(parents=True, exist_ok=True)
    with files_unchanged(task.shard, context.source):
        write_stats(path, map(describe, _samples(context, task, downloaded, remarks)))
    receipts.save(path.with_suffix(".receipt"), _StatsReceipt(receipts.hash_of_file(path)))
    return Converted(remarks.tally, path.stat().st_size)


def reuse_stats(context: BuildContext, task: ShardTask) -> Converted | None:
    path = stats_path(context, task)
    receipt = receipts.load(path.with_suffix(".receipt"), _StatsReceipt)
    return (
        Converted(RecordCounts(), path.stat().st_size)
        if receipt and receipt.hash == receipts.hash_of_file(path)
        else None
    )


class _StatsReceipt(Struct):
    hash: str


def records_of(context: BuildContext, shard: Shard, downloaded: Mapping[str, Path]) -> Iterator[Record]:
    with context.transform.loaded(shard.name) if context.transform else nullcontext() as transform:
        records = read_shard(shard, context.source, downloaded, context.source_code)
        if context.erased and context.erased.source_marks:
            # A sample may have been purged from a version that stored it as the source gives it.
            records = drop_before_converting(records, context.erased, context.naming)
        records = normalized(records, context.normalize, fingerprints=context.fingerprints, transform=transform)
        label, names = context.naming.label_field, context.source.label_names
        is_users = transform or context.source_code or shard.kind == "python"
        records = with_numbered_labels(records, label, names) if is_users and label and names else records
        if context.erased:
            counts_rows = makes_up_keys(shard, context.source)
            records = drop_erased(records, context.erased, context.naming, counts_rows=counts_rows)
        yield from records


def _samples(
    context: BuildContext, task: ShardTask, downloaded: Mapping[str, Path], remarks: RecordLog
) -> Iterator[Sample]:
    def all_samples() -> Iterator[Sample]:
        for record in records_of(context, task.shard, downloaded):
            if isinstance(record, Sample):
                yield record
            elif not isinstance(record, RawSample):
                remarks.add(record)

    return islice(all_samples(), task.take)
