"""The plan of a build: the shards that it will convert, and what it takes over from the archive that it replaces."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Literal

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from nra_reader.field_types import objects
from nra_reader.limits import MAX_VOLUMES
from nra_reader.reading.columns import Features
from nra_reader.units import parse_size
from nra_writer.edit_record import record_in
from nra_writer.manifest import Manifest
from nra_writer.pipeline.changes import Changes
from nra_writer.pipeline.context import BuildContext, ShardTask
from nra_writer.pipeline.erased import Erased
from nra_writer.pipeline.interfaces import VolumeFile
from nra_writer.pipeline.reuse import Reuse
from nra_writer.pipeline.signatures import signature_of
from nra_writer.pipeline.state.receipts import ShortReceipt
from nra_writer.pipeline.state.record_log import RecordLog, printable
from nra_writer.quality.duplicates import policy
from nra_writer.sources.base import Listing
from nra_writer.writer.volume import Overview

_DEFAULT_BUDGET_IN_VOLUMES = 4
_SMALLEST_DEFAULT_BUDGET = 4_000_000_000


class Previous(Struct, frozen=True):
    """What a build knows of the archive that it replaces. Every field is empty for a first build."""

    # The address of the root file, beside which the volumes lie.
    address: str = ""
    label_names: list[str] = field(default_factory=list)
    volumes: list[ShortReceipt] = field(default_factory=list)
    layout: Literal["", "unreadable", "one volume", "filled in turn", "cut by name"] = ""
    # The checksum of the root file, where a catalogue lists it.
    sha256: str = ""
    volume_digests: frozenset[bytes] = frozenset()
    # How the archive's source was read, in the form of `Listing.reading`.
    reading: bytes = b""
    # The ids of the edits that were made to it by hand.
    edits: list[str] = field(default_factory=list)


NO_PREVIOUS = Previous()


class SourceVolume(Struct, frozen=True):
    """A volume of the archive that a build copies. It becomes one volume of the copy."""

    # The number by which the copy's extents name the volume.
    number: int
    shards: range
    # The volume's file, if the copy may keep that as it is. It is kept only if the files that it borrows stay in reach.
    file: VolumeFile | None


class Plan(Struct, frozen=True):
    """Everything that is decided before a build converts its first shard."""

    manifest: Manifest
    work: Path
    listing: Listing
    # In a trial, the number of samples to take.
    limit: int | None
    key_fingerprint: str | None
    file_name: str
    # Two plans have the same recipe when their source files, settings and key are equal. Libraries do not count.
    recipe: str
    context: BuildContext
    tasks: list[ShardTask]
    reuse: Reuse
    # A source that can be read only once gives its tasks here, as the build goes on.
    later_tasks: Iterator[ShardTask] | None = None
    previous: Previous = NO_PREVIOUS
    # Whether the source was listed for volumes that are cut by name. That decides its shards and its made-up
    # sample keys too, so a rebuild must know it.
    may_cut_by_name: bool = False
    # The moment before the source was listed.
    listed: datetime | None = None
    # If the source is an archive whose volumes the build follows: those volumes, in order.
    source_volumes: list[SourceVolume] = field(default_factory=list)
    # The manifest's edits, which are laid over the archive once its source is built.
    changes: Changes | None = None

    @property
    def cuts_by_name(self) -> bool:
        """Whether the names of the source's files say where volumes end. If not, volumes are filled in turn."""
        if self.source_volumes:
            # Only volumes that are cut by name have numbers this high.
            return self.source_volumes[0].number >= MAX_VOLUMES
        return any(task.shard.starts_volume for task in self.tasks[1:])

    @property
    def label_names(self) -> list[str]:
        names: list[str] = printable(lasting_class_names(self.listing.features, self.listing.label_field))
        return names

    @property
    def edits(self) -> list[str]:
        """The ids of the edits by hand that the archive will hold. Only a source that is an archive has any."""
        return record_in(self.listing.features).by_hand

    @property
    def discards_edits(self) -> bool:
        """Whether the archive that is being replaced has edits by hand that the new one will lack."""
        return not set(self.previous.edits) <= set(self.edits)

    @property
    def volume_size(self) -> int:
        return parse_size(self.manifest.archive.volume_size)

    @property
    def disk_budget(self) -> int:
        """The most bytes that the work folder should hold."""
        if self.manifest.run.disk_budget:
            return parse_size(self.manifest.run.disk_budget)
        return max(_DEFAULT_BUDGET_IN_VOLUMES * self.volume_size, _SMALLEST_DEFAULT_BUDGET)

    @property
    def needs_first_pass(self) -> bool:
        """Whether all the samples must be fingerprinted before any is stored."""
        return policy.needs_first_pass(self.manifest.quality) or self.checks_leaks_first

    @property
    def checks_leaks_first(self) -> bool:
        """Whether leaks must fail the build before duplicates are dropped, since dropping would hide the leaks."""
        return self.manifest.quality.leaks == "fail" and self.manifest.archive.drop_duplicates != "none"

    def listing_log(self) -> RecordLog:
        """Return the remarks and the counts that listing the source gave, before any shard was read."""
        log = RecordLog("")
        for remark in self.listing.remarks:
            log.add(remark)
        log.counts.dropped = self.listing.dropped
        return log

    def overview(self) -> Overview:
        """Return what the root file records about the whole archive."""
        return Overview(printable(self.listing.features), self.listing_log().rejects, self.listing.dropped)


def lasting_class_names(features: Features, label_field: str | None) -> list[str]:
    """Return the classes whose numbers the next build keeps: those of the label, or else those of the objects."""
    label_names = features.get(label_field or "", {}).get("names")
    return list(label_names or features.get(objects.FIELD, {}).get("names", ()))


def without_erased(plan: Plan, erased: Erased) -> Plan:
    """Return the plan with these purged samples left out.

    Every task gets a new signature, so no part from before the purge is reused. The recipe stays, since a purged
    archive is still up to date with its source.
    """
    signature = signature_of(sorted(erased.hashes), erased.source_version)
    if erased.marks:
        signature = signature_of(signature, msgpack.encode(sorted(erased.marks)))
    tasks = [replace(task, erased=signature) for task in plan.tasks]
    return replace(plan, context=replace(plan.context, erased=erased), tasks=tasks)
