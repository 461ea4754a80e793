"""Making a finished volume's receipt from its index, so that a build with an empty work folder can keep the volume."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain

from nra_reader.errors import ArchiveError, StorageError, TransientError
from nra_reader.files import write_whole
from nra_reader.format.described import Described
from nra_reader.format.head import HEAD_BYTES, Head, parse_head, volume_name
from nra_reader.format.records import Extent
from nra_reader.reading.paged_index import PagedIndex
from nra_reader.storage import open_storage
from nra_writer.pipeline.context import BuildContext, ShardTask
from nra_writer.pipeline.plan import SourceVolume
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.receipts import RecordCounts, ShortReceipt, VolumeReceipt
from nra_writer.pipeline.state.record_log import RecordLog
from nra_writer.pipeline.state.work import DEDUP_INDEX, STATS
from nra_writer.pipeline.tasks import grouping
from nra_writer.pipeline.tasks.convert import samples_of
from nra_writer.pipeline.volume_plan import reference_to
from nra_writer.sample import GroupedRows, Reject
from nra_writer.writer.part import has_own_blocks

SIDE_FILES = (STATS, "remarks", "names", DEDUP_INDEX)


def restore(context: BuildContext, root_address: str, short: ShortReceipt, first: int) -> VolumeReceipt | None:
    """Write a published volume's receipt and side files into the work folder, and return the receipt.

    `first` is the current number of the volume's first shard. If None is returned, the volume must be built again.
    """
    if context.archive.rows == "grouped":
        # Only the blocks of a grouped volume tell of its rows, and reading those again takes longer than making them.
        return None
    try:
        with closing(open_storage(root_address)) as storage:
            name = volume_name(short.digest)
            (head_bytes,) = storage.read([(name, 0, HEAD_BYTES)])
            head = parse_head(bytes(head_bytes), short.size, root_address)
            if not isinstance(head, Head) or head.digest != short.digest:
                return None
            index = PagedIndex(storage, head, context.crypto(), name)
            borrowed = _write_side_files(context, index)
    except TransientError:
        raise
    except (ArchiveError, StorageError):
        return None

    side_files = {}
    for extension, published_checksum in short.side_files.items():
        side_files[extension] = receipts.hash_of_file(context.work.volume_file(short.number, extension))
        # The index lists rejects alone, so the remarks may be fewer. The rest must be what the first build wrote.
        if extension != "remarks" and side_files[extension] != published_checksum:
            return None
    receipt = VolumeReceipt(
        number=short.number,
        first=first,
        end=first + short.shard_count,
        signature=short.signature,
        previous_identity=b"",
        is_full=short.is_full,
        volume=index.itself.volume,
        contents=index.contents,
        counts=short.counts,
        side_files=side_files,
        sha256=short.sha256,
        verified=short.verified,
        borrowed=borrowed,
        parts=short.parts,
    )
    receipts.save(context.work.volume_file(short.number, "receipt"), receipt)
    return receipt


def adopt(context: BuildContext, volume: SourceVolume, tasks: list[ShardTask], signature: str) -> VolumeReceipt:
    """Write a receipt and side files for a volume of the source archive, as if `tasks` had made it. Return the receipt.

    The volume counts as verified, since the build leaves it as it was.
    """
    from nra_writer.sources.archive import archive_of

    root = archive_of(tasks[0].shard, context.source).index
    assert isinstance(root, PagedIndex)
    assert volume.file
    index = root.of_volume(next(member for member in root.members if member.file == volume.file.name))
    borrowed = {}
    if context.archive.rows == "grouped":
        _write_side_files_of_groups(context, index, tasks)
    else:
        borrowed = _write_side_files(context, index)
    totals = index.contents.totals
    source_bytes = sum(task.shard.size for task in tasks)
    receipt = VolumeReceipt(
        number=volume.number,
        first=volume.shards.start,
        end=volume.shards.stop,
        signature=signature,
        previous_identity=b"",
        is_full=True,
        volume=index.itself.volume,
        contents=index.contents,
        counts=RecordCounts(totals.samples, totals.rejected, totals.dropped, source_bytes),
        side_files={name: receipts.hash_of_file(context.work.volume_file(volume.number, name)) for name in SIDE_FILES},
        sha256=volume.file.sha256,
        verified=True,
        borrowed=borrowed,
    )
    receipts.save(context.work.volume_file(volume.number, "receipt"), receipt)
    return receipt


def _write_side_files(context: BuildContext, index: PagedIndex) -> dict[bytes, list[int]]:
    """Write a volume's side files from its index. Return the files that it borrows, as `VolumeReceipt.borrowed`."""
    from nra_writer.pipeline.state.dedup_index import write_dedup_index
    from nra_writer.quality.duplicates.counts import write_stats

    work = context.work
    number = index.descriptor.number
    name_hash = index.crypto.name_hash
    names: list[bytes] = []
    owned: dict[bytes, list[Extent]] = {}
    borrowed: dict[bytes, list[int]] = {}

    def samples() -> Iterator[Described]:
        """Yield each sample's description, and fill `names`, `owned` and `borrowed` in the same pass over the index."""
        entries = index.scan(0, index.contents.totals.samples)
        for row, (entry, sample) in enumerate(zip(entries, index.describe(), strict=True)):
            ids = ("\0" + file.name for file in entry.files if not file.follows_key)
            names.extend(name_hash(name) + row.to_bytes(4) for name in chain([entry.key], ids))
            for file, described in zip(entry.files, sample.files, strict=True):
                if file.extents and file.extents[0].volume != number:
                    borrowed[described.digest] = reference_to(described.digest, file.extents)
                elif has_own_blocks(file.kind, described.size):
                    owned.setdefault(described.digest, file.extents)
            yield sample

    write_stats(work.volume_file(number, STATS), samples())
    write_whole(work.volume_file(number, "names"), b"".join(sorted(names)))
    write_dedup_index(work.volume_file(number, DEDUP_INDEX), owned.items())
    _write_remarks(context, index)
    return borrowed


def _write_side_files_of_groups(context: BuildContext, index: PagedIndex, tasks: list[ShardTask]) -> None:
    """Write the side files of a volume with grouped rows. Its index lacks their keys and digests, so they are read."""
    from nra_writer.quality.duplicates.sample_stats import write_grouped_stats

    work = context.work
    number = index.descriptor.number
    has_names = bool(index.itself.table("names").place.pages)
    names: list[bytes] = []

    def parts() -> Iterator[tuple[list[tuple[str | None, int]], GroupedRows]]:
        """Yield each shard's rows as converting describes them, and fill `names`. The blocks are thrown away."""
        first_row = 0
        for task in tasks:
            writer = grouping.writer_for(lambda blocks: None, context, task.shard)
            for sample in samples_of(context, task, RecordLog(task.shard.name)):
                writer.add(sample)
            table = writer.finish()
            rows = table.grouped_rows()
            if has_names:
                for row, key in rows.keys.items():
                    names.append(index.crypto.name_hash(key) + (first_row + row).to_bytes(4))
            first_row += table.samples
            yield table.split_stretches(), rows

    write_grouped_stats(work.volume_file(number, STATS), parts())
    write_whole(work.volume_file(number, "names"), b"".join(sorted(names)))
    # No other volume can borrow a group.
    write_whole(work.volume_file(number, DEDUP_INDEX), b"")
    _write_remarks(context, index)


def _write_remarks(context: BuildContext, index: PagedIndex) -> None:
    """Write a volume's file of remarks, which lists the rejects in its index."""
    logs: dict[str, RecordLog] = {}
    for reject in index.own_rejects():
        logs.setdefault(reject.shard, RecordLog(reject.shard)).add(Reject(reject.key, reject.reason))
    path = context.work.volume_file(index.descriptor.number, "remarks")
    write_whole(path, b"".join(log.lines for log in logs.values()))
