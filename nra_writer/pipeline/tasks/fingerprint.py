"""The first pass: a worker hashes and fingerprints a shard's samples, and stores none of them."""

from pathlib import Path

from msgspec import Struct

from nra_reader.format.crypto import Crypto
from nra_reader.format.described import DIGEST_BYTES, Described, DescribedFile
from nra_writer.pipeline.context import BuildContext, ShardTask
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.receipts import RecordCounts
from nra_writer.pipeline.state.record_log import RecordLog
from nra_writer.pipeline.state.work import STATS
from nra_writer.pipeline.tasks.convert import Converted, samples_of
from nra_writer.quality.duplicates.thorough.features import with_features
from nra_writer.sample import Sample
from nra_writer.sources import files_unchanged
from nra_writer.writer.sample_files import files_of


class _StatsReceipt(Struct):
    # The checksum of the stats file.
    hash: str


def stats_path(context: BuildContext, task: ShardTask) -> Path:
    """Return the path of a shard's stats file. The thorough search needs more in it, so its file has another name."""
    suffix = "-thorough" if context.thorough else ""
    return context.work.first_pass / f"{task.signature}{suffix}.{STATS}"


def stats_files(context: BuildContext, task: ShardTask) -> list[Path]:
    """Return the paths of a shard's stats file and of its receipt."""
    path = stats_path(context, task)
    return [path, path.with_suffix(".receipt")]


def fingerprint_shard(context: BuildContext, task: ShardTask) -> Converted:
    """Write the stats file of a shard, with one row for each of its samples."""
    from nra_writer.quality.duplicates.counts import write_stats

    log = RecordLog(task.shard.name)
    crypto = context.crypto()
    path, receipt_path = stats_files(context, task)
    path.parent.mkdir(parents=True, exist_ok=True)
    with files_unchanged(task.shard, context.source):
        samples = samples_of(context, task, log)
        write_stats(path, (_describe(context, crypto, sample, sample.split or task.shard.split) for sample in samples))
    receipts.save(receipt_path, _StatsReceipt(receipts.hash_of_file(path)))
    return Converted(log.counts, path.stat().st_size)


def check_stats(context: BuildContext, task: ShardTask) -> Converted | None:
    """Return the result of an earlier run's stats file for this shard, or None if the file is missing or damaged."""
    path, receipt_path = stats_files(context, task)
    receipt = receipts.load(receipt_path, _StatsReceipt)
    if receipt is None or receipt.hash != receipts.hash_of_file(path):
        return None
    return Converted(RecordCounts(), path.stat().st_size)


def _describe(context: BuildContext, crypto: Crypto, sample: Sample, split: str | None) -> Described:
    """Return what the search for duplicates needs of a sample: its label, and each file's size, digest and facts."""
    try:
        label, blobs, _ = files_of(sample, context.naming)
    except ValueError:
        # The main loop rejects this sample. Here it only holds its row, so that the later rows keep their numbers.
        return Described(ascii(sample.key), split, None, [])
    files = []
    for name, blob in blobs:
        if isinstance(blob.content, bytes):
            size = len(blob.content)
            digest = crypto.chunk_hash(blob.content)
        else:
            size = blob.content.stat().st_size
            digest = bytes.fromhex(receipts.hash_of_file(blob.content))
        files.append(DescribedFile(name, blob.kind, size, digest[:DIGEST_BYTES], blob.facts))
    described = Described(sample.key, split, label, files)
    if not context.thorough:
        return described

    def read_file(number: int) -> bytes:
        _, blob = blobs[number]
        return blob.read()

    return with_features(described, read_file, context.naming.label_field)
