"""Converting: a worker turns one shard into a part."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import Struct
from zlib_ng.zlib_ng import crc32

from nra_writer.pipeline.context import BuildContext, ShardTask
from nra_writer.pipeline.erased import drop_before_converting, drop_erased
from nra_writer.pipeline.fitting import with_new_classes, with_new_keys
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.receipts import PartReceipt, RecordCounts
from nra_writer.pipeline.state.record_log import RecordLog
from nra_writer.pipeline.tasks import grouping, layer_rows
from nra_writer.pipeline.tasks.part_blocks import BlockFile, BufferAddress, read_blocks
from nra_writer.pipeline.tasks.split_order import grouped_by_split
from nra_writer.sample import RawSample, Record, Reject, Sample
from nra_writer.sources import files_unchanged, read_shard
from nra_writer.sources.base import Shard, makes_up_keys
from nra_writer.transforms import SampleRules, normalized
from nra_writer.writer.groups import GroupWriter
from nra_writer.writer.part import PartTable, PartWriter


class Converted(Struct):
    """What a worker tells the coordinator of a shard that it has finished."""

    counts: RecordCounts
    # The bytes that the result takes in the work folder.
    size: int
    # The size of the part's blocks, if they are in the buffer that the worker was given.
    buffered_size: int | None = None


def convert(context: BuildContext, task: ShardTask, buffer: BufferAddress | None = None) -> Converted:
    """Read, normalize and seal a shard's samples. The blocks go to `buffer` if they fit, and the receipt to disk."""
    log = RecordLog(task.shard.name)
    with BlockFile(context.work, task.signature, buffer) as file, files_unchanged(task.shard, context.source):
        writer: PartWriter | GroupWriter
        samples = samples_of(context, task, log)
        if context.archive.rows == "files":
            writer = PartWriter(file.write, context.crypto(), task.shard.split, context.naming, context.threads)
        else:
            writer = grouping.writer_for(file.write, context, task.shard)
            if grouping.can_batch(context, task):
                downloaded = downloaded_files(context, task.shard)
                samples = grouping.store_batches(writer, context, task.shard, downloaded, log)
        drops = task.drops
        split = task.shard.split
        follows_samples = may_change_splits(context, task.shard)
        for row, sample in enumerate(samples):
            if follows_samples and sample.split not in (None, split):
                split = sample.split
                writer.start_split(split)
            if row in drops:
                log.drop(sample.key, drops[row])
                continue
            refusal = writer.add(sample)
            if refusal:
                log.add(Reject(sample.key, refusal))
        table = writer.finish()

    counts = log.counts
    table.rejects = log.rejects
    table.dropped = counts.dropped
    counts.samples = table.samples
    counts.source_bytes = task.shard.size
    if task.take is not None and table.samples >= task.take:
        # A trial may have stopped anywhere in the shard.
        counts.source_bytes = sum(size for *_, size in table.chunks)
    path = context.work.part_file(task.signature, "receipt")
    receipts.save(path, PartReceipt(counts, bytes(log.lines), msgspec.Raw(msgspec.msgpack.encode(table)), file.start))
    buffered_size = file.size if file.in_buffer else None
    return Converted(counts, file.size + path.stat().st_size, buffered_size)


def part_files(context: BuildContext, task: ShardTask) -> list[Path]:
    return context.work.part_files([task.signature])


def check_part(context: BuildContext, task: ShardTask) -> Converted | None:
    """Return the result of an earlier run's part for this shard, or None if any block of it is missing or damaged."""
    path = context.work.part_file(task.signature, "receipt")
    receipt = receipts.load(path, PartReceipt)
    if receipt is None:
        return None
    table = table_of(receipt)
    try:
        blocks = read_blocks(context.work, task.signature, receipt.start, table.block_sizes)
        if any(crc32(block) != crc for block, crc in zip(blocks, table.block_crcs, strict=True)):
            return None
    except FileNotFoundError:
        return None
    return Converted(receipt.counts, sum(table.block_sizes) + path.stat().st_size)


def table_of(receipt: PartReceipt) -> PartTable:
    return msgspec.msgpack.decode(receipt.table, type=PartTable)


def downloaded_files(context: BuildContext, shard: Shard) -> dict[str, Path]:
    """Return the local path of each of a shard's remote files, by its address."""
    return {download.address: context.work.download_file(download) for download in shard.downloads}


def records_of(context: BuildContext, shard: Shard, downloaded: Mapping[str, Path]) -> Iterator[Record]:
    """Yield a shard's samples and remarks, transformed and normalized, without the samples that were purged."""
    if shard.kind == layer_rows.KIND:
        rows = layer_rows.read(shard, context.crypto())
        rules = SampleRules(context.features, "upright")
        yield from layer_rows.without_rejects(normalized(rows, context.normalize, fingerprints=True, rules=rules))
        return
    counts_rows = makes_up_keys(shard, context.source)
    loaded_transform = context.transform.loaded(shard.name) if context.transform else nullcontext()
    with loaded_transform as transform:
        records = read_shard(shard, context.source, downloaded, context.source_code)
        if context.fit:
            records = with_new_keys(records, context.fit, counts_rows=counts_rows)
        if context.erased and context.erased.source_marks:
            # A sample may have been purged from a version that stored it as the source gives it.
            records = drop_before_converting(records, context.erased, context.naming)
        # The masks of an archive were fitted to their pictures when it was built.
        drawn_on = context.source.drawn_on or ("upright" if shard.kind == "archive" else None)
        rules = SampleRules(context.features, drawn_on)
        records = normalized(
            records, context.normalize, fingerprints=context.fingerprints, transform=transform, rules=rules
        )
        if context.fit:
            records = with_new_classes(records, context.fit)
        if context.erased:
            records = drop_erased(records, context.erased, context.naming, counts_rows=counts_rows)
        yield from records


def samples_of(context: BuildContext, task: ShardTask, log: RecordLog) -> Iterator[Sample]:
    """Yield the shard's samples, up to a trial's limit, and add the remarks between them to `log`."""

    def all_samples() -> Iterator[Sample]:
        for record in records_of(context, task.shard, downloaded_files(context, task.shard)):
            if isinstance(record, Sample):
                yield record
            elif not isinstance(record, RawSample):
                log.add(record)

    samples = islice(all_samples(), task.take)
    return grouped_by_split(samples, task.shard.split) if may_change_splits(context, task.shard) else samples


def may_change_splits(context: BuildContext, shard: Shard) -> bool:
    """Return whether the shard's samples come from code, which may put them into other splits than the shard's."""
    return context.transform is not None or shard.kind == "python"
