"""Assembling: a worker puts one volume together from its parts, or writes the root over all the volumes."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from nra_reader.files import write_whole, written_aside
from nra_reader.format.described import Described
from nra_reader.format.names import RepeatedName
from nra_reader.format.records import Contents
from nra_reader.format.shared import Places
from nra_writer.pipeline.context import BuildContext
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.receipts import PartReceipt, ShortPart, VolumeReceipt
from nra_writer.pipeline.state.work import DEDUP_INDEX, STATS
from nra_writer.pipeline.tasks.carry_over import short_part
from nra_writer.pipeline.tasks.convert import table_of
from nra_writer.pipeline.tasks.part_blocks import blocks_of_volume
from nra_writer.pipeline.volume_plan import VolumePlan
from nra_writer.sample import GroupedRows
from nra_writer.writer.grouped_volume import GroupedVolumeWriter
from nra_writer.writer.output import Output
from nra_writer.writer.part import PartTable
from nra_writer.writer.volume import Overview, Placement, VolumeWriter, write_root


class SharedPlaces(Struct):
    """The root's table of shared blocks, as the coordinator saves it for the worker that writes the root."""

    places: Places


class RepeatedKey(NamedTuple):
    """The positions of two samples that have the same key."""

    first: int
    second: int


def assemble(context: BuildContext, number: int, signature: str) -> VolumeReceipt:
    """Write the volume whose plan is saved under `number`, with its side files, and return its receipt.

    `signature` stands for all that the volume depends on, and goes into the receipt.
    """
    from nra_writer.quality.duplicates.sample_stats import write_grouped_stats, write_stats

    work = context.work
    plan = receipts.require(work.volume_file(number, "plan"), VolumePlan)
    remarks: list[bytes] = []
    short_parts: list[ShortPart] = []
    # A later build can copy a part out of this volume only if the volume holds its samples just as they were converted.
    can_give_parts = plan.cut_by_name and context.archive.rows == "files" and context.archive.drop_duplicates == "none"

    def parts() -> Iterator[tuple[PartTable, Placement]]:
        for part in plan.parts:
            part_receipt = receipts.require(work.part_file(part.signature, "receipt"), PartReceipt)
            remarks.extend((part_receipt.remarks, part.remarks))
            table = table_of(part_receipt)
            if can_give_parts:
                short_parts.append(short_part(part.signature, part_receipt, table))
            yield table, part.placement()

    def index_samples(writer: VolumeWriter) -> Iterator[Described]:
        for table, placement in parts():
            yield from writer.add_part(table, placement)

    def index_groups(writer: VolumeWriter) -> Iterator[tuple[list[tuple[str | None, int]], GroupedRows]]:
        for table, placement in parts():
            writer.add_part(table, placement)
            yield table.split_stretches(), table.grouped_rows()

    stretches, base_file = blocks_of_volume(work, plan)
    version = _format_version(plan.cut_by_name)
    crypto = context.crypto()
    with (
        written_aside(work.volume_file(number, "nra"), over=base_file) as file,
        Output(file, stretches, crypto, plan.identity, context.threads, version, plan.segment_hashes) as output,
    ):
        # The index and the stats are written in one pass, so that only one part's table is in memory at a time.
        writer: VolumeWriter
        if context.archive.rows == "grouped":
            writer = GroupedVolumeWriter(output, number, context.naming, context.archive.hides_names)
            write_grouped_stats(work.volume_file(number, STATS), index_groups(writer))
        else:
            writer = VolumeWriter(output, number, context.naming, context.archive.hides_names)
            write_stats(work.volume_file(number, STATS), index_samples(writer))
        _, volume = writer.finish(plan.overview)

    write_whole(work.volume_file(number, "remarks"), b"".join(remarks))
    side_files = [STATS, "remarks"]
    sha256 = ""
    if plan.overview is None:
        write_whole(work.volume_file(number, "names"), writer.name_rows)
        side_files.append("names")
        with work.volume_file(number, "nra").open("rb") as volume_file:
            sha256 = hashlib.file_digest(volume_file, "sha256").hexdigest()
    else:
        work.volume_file(number, "names").unlink(missing_ok=True)
    if plan.has_dedup_index:
        side_files.append(DEDUP_INDEX)
    return VolumeReceipt(
        number=number,
        first=plan.first,
        end=plan.end,
        signature=signature,
        previous_identity=plan.previous_identity,
        is_full=plan.is_full,
        volume=volume,
        contents=writer.contents,
        counts=plan.counts,
        side_files={extension: receipts.hash_of_file(work.volume_file(number, extension)) for extension in side_files},
        sha256=sha256,
        borrowed=plan.borrowed,
        position=plan.position,
        parts=short_parts,
    )


def assemble_root(
    context: BuildContext, numbers: list[int], overview: Overview, cut_by_name: bool
) -> Contents | RepeatedKey:
    """Write the root over these volumes, and return what the archive holds. If two samples share a key, say which."""
    work = context.work
    crypto = context.crypto()
    volume_receipts = [receipts.require(work.volume_file(number, "receipt"), VolumeReceipt) for number in numbers]
    shared = receipts.require(work.shared_blocks, SharedPlaces).places if cut_by_name else {}
    volumes = [
        (receipt.volume, receipt.contents, work.volume_file(receipt.number, "names")) for receipt in volume_receipts
    ]
    digests = b"".join(receipt.volume.digest for receipt in volume_receipts)
    identity = crypto.identity(digests + ascii(overview).encode())
    version = _format_version(cut_by_name)
    try:
        with written_aside(work.root) as file, Output(file, [], crypto, identity, context.threads, version) as output:
            _, contents = write_root(output, volumes, overview, context.naming, context.archive.hides_names, shared)
    except RepeatedName as repeated:
        return RepeatedKey(*repeated.args)
    return contents


def _format_version(cut_by_name: bool) -> int:
    """Return the oldest format version that can hold the file. The root's table of shared blocks came with 2."""
    return 2 if cut_by_name else 1
