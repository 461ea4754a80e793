"""When a shard's rows can be grouped a batch at a time, and when their keys need not be stored."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from nra_reader.field_types.base import CheckOptions
from nra_reader.format.records import Contents
from nra_writer.manifest.normalize import NormalizeSettings
from nra_writer.pipeline.context import BuildContext, ShardTask
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.state.record_log import RecordLog
from nra_writer.sample import RawSample, Record, Rows, Sample
from nra_writer.sources import read_batches
from nra_writer.sources.base import Shard, makes_up_keys
from nra_writer.transforms import SampleRules, normalized
from nra_writer.transforms.checks import SampleChecker
from nra_writer.writer.groups import GroupWriter
from nra_writer.writer.part import WriteBlocks

_KINDS_OF_ROWS = ("table", "text")
_NOT_VALUES = frozenset(("image", "audio", "video", "weights", "json", "mixed"))
# An archive with fewer samples is too small for its size to matter.
_SAMPLES_WORTH_ADVICE = 10_000


def writer_for(write: WriteBlocks, context: BuildContext, shard: Shard) -> GroupWriter:
    """Return the writer that stores this shard's samples as grouped rows."""
    return GroupWriter(write, context.crypto(), shard.split, context.naming, shard.kind, _computes_keys(context, shard))


def can_batch(context: BuildContext, task: ShardTask) -> bool:
    """Return whether the shard's rows can be stored a batch at a time, since nothing has to look at each sample."""
    changes_samples = context.normalize != NormalizeSettings(context.normalize.check)
    leaves_rows_out = task.take is not None or task.drops or context.erased or context.source.first_rows
    # A batch that meets damage is lost whole, and salvage keeps every row before the damage.
    if changes_samples or leaves_rows_out or context.source.salvage:
        return False
    if task.shard.kind == "python":
        from nra_writer.sources.python import has_only_batches

        return has_only_batches(task.shard) and not (context.transform or context.fit)
    return task.shard.kind in _KINDS_OF_ROWS and _computes_keys(context, task.shard)


def store_batches(
    writer: GroupWriter, context: BuildContext, shard: Shard, downloaded: Mapping[str, Path], remarks: RecordLog
) -> Iterator[Sample]:
    """Store the shard's batches of rows, and yield in their turn the samples that the caller must store singly."""
    rules = SampleRules(context.features)
    checker = SampleChecker(CheckOptions(context.normalize.check, None), rules)

    def singly() -> Iterator[Record]:
        for record in read_batches(shard, context.source, downloaded):
            if not isinstance(record, Rows):
                yield record
            elif shard.kind != "python":
                if not writer.add_batch(record):
                    yield from record.samples()
            # Unlike a table's reader, a program has not checked its values.
            elif not (checker.leaves_alone(record.fields) and writer.add_batch(record)):
                yield from normalized(record.samples(), context.normalize, fingerprints=False, rules=rules)

    for record in singly():
        if isinstance(record, Sample):
            yield record
        elif not isinstance(record, RawSample):
            remarks.add(record)


def would_gain_from_groups(plan: Plan, contents: Contents, archive_bytes: int) -> bool:
    """Return whether to advise grouped rows: the archive has many samples of plain values, and is mostly index."""
    totals = contents.totals
    archive = plan.context.archive
    return (
        (archive.rows, archive.drop_duplicates) == ("files", "none")
        and all(shard.kind in (*_KINDS_OF_ROWS, "python") for shard in plan.listing.shards)
        and _NOT_VALUES.isdisjoint(kind for kind, _ in contents.fields.values())
        and totals.samples >= _SAMPLES_WORTH_ADVICE
        and archive_bytes > 2.5 * totals.block_bytes
    )


def _computes_keys(context: BuildContext, shard: Shard) -> bool:
    """Return whether the shard's keys follow from its rows' positions, so that they need not be stored.

    The answer is the same for all the shards of a source, so that a stored key can never repeat a computed one unseen.
    """
    if context.transform or context.source_code or context.normalize.tokens or context.fit:
        return False
    if shard.kind == "archive":
        return bool(shard.spec.get("computed_keys"))
    return shard.kind in _KINDS_OF_ROWS and makes_up_keys(shard, context.source) and "rows" not in shard.spec
