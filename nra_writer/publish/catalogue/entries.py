"""An archive's entry in the catalogue, and what a publish reports."""

from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

import nra_reader
from nra_reader.files import sha256_of
from nra_reader.format.described import Info
from nra_reader.format.keys import Key
from nra_reader.units import counted, format_size
from nra_writer.manifest import Manifest
from nra_writer.pipeline.interfaces import Built, Summary
from nra_writer.pipeline.plan import Plan
from nra_writer.publish.catalogue.copies import describe_stale, is_stale, plain_name
from nra_writer.publish.catalogue.history import recorded_receipt
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.catalogue.provenance import key_of, provenance
from nra_writer.publish.catalogue.schema import CatalogueEntry, CatalogueVolume, Counts, FieldSummary
from nra_writer.publish.catalogue.sealing import sealed, unsealed
from nra_writer.publish.targets.base import Snapshot

# The catalogue is read whole by every publisher, so it describes an archive only this far.
_MAX_FIELDS = 100
_MAX_NAMES = 1000
_MAX_LETTERS = 100
_SPLITS = "list of splits"


class Published(Struct):
    """The result of publishing one archive, or of finding that it is published already."""

    file: str
    # What `nra_writer.open` takes. On the Hub it follows the main branch.
    address: str
    commit: str | None
    # False when the target had these bytes already.
    changed: bool
    entry: CatalogueEntry
    # The samples in each split, also where the entry hides them.
    splits: dict[str, int]
    # The file name of the archive's plain copy, if that copy is out of date.
    stale_copy: str | None = None

    @property
    def summary(self) -> Summary:
        """The archive's counts in the form that a build reports, rebuilt from its catalogue entry."""
        counts = self.entry.counts
        fields: dict[str, Any] = asdict(counts) | {"splits": self.splits}
        del fields["sealed_splits"]
        fields.update(source_bytes=counts.source_bytes or counts.file_bytes, skipped=counts.skipped or 0)
        fields.update(
            added=counts.added or 0, archive_bytes=self.entry.total_size, volumes=len(self.entry.volumes) or 1
        )
        fields.update(layers=counts.layers or 0)
        return Summary(**fields)

    def __str__(self) -> str:
        what = f"{self.address} ({counted(self.entry.counts.samples, 'sample')}, {format_size(self.entry.total_size)})"
        message = f"Published {what}." if self.changed else f"{what} is up to date: nothing was uploaded."
        if self.stale_copy:
            message += f"\n{describe_stale(self.stale_copy)}"
        return message


def publish_result(
    snapshot: Snapshot, file: str, entry: CatalogueEntry, key: Key | None, *, changed: bool
) -> Published:
    """Return the result of a publish. `key` unseals the splits' names, and `changed` says that bytes were new."""
    address = f"hf://datasets/{snapshot.repo.id}/{file}" if snapshot.repo else snapshot.address(file)
    copy = plain_name(file)
    stale_copy = None
    if entry.encrypted and copy in snapshot.sizes() and is_stale(read_catalogue(snapshot), copy):
        stale_copy = copy
    splits = entry.counts.splits
    if entry.counts.sealed_splits:
        splits = msgspec.json.decode(unsealed(entry.counts.sealed_splits, key, _SPLITS))
    return Published(file, address, snapshot.commit, changed, entry, splits, stale_copy)


def counts_of(result: Summary | Info, hiding_key: Key | None) -> Counts:
    """Return the counts for a catalogue entry, from a build's summary or from an archive's info.

    Only numbers and the splits' names are taken. With `hiding_key`, the splits are sealed so that their names stay
    secret.
    """
    counts = msgspec.convert(result, Counts, from_attributes=True)
    counts = replace(counts, added=counts.added or msgspec.UNSET, layers=counts.layers or msgspec.UNSET)
    if hiding_key and counts.splits:
        return replace(counts, splits={}, sealed_splits=sealed(msgspec.json.encode(counts.splits), hiding_key, _SPLITS))
    return counts


def entry_of(plan: Plan, built: Built) -> CatalogueEntry:
    """Return the catalogue entry of the archive that a build has made."""
    archive = plan.manifest.archive
    key = key_of(plan)
    hiding_key = key if archive.hides_names else None
    entry = CatalogueEntry(
        size=built.root.stat().st_size,
        sha256=sha256_of(built.root),
        volumes=[
            CatalogueVolume(volume.name, volume.size, volume.sha256, recorded_receipt(volume.receipt, key))
            for volume in built.volumes
        ],
        encrypted=archive.encrypt,
        key_fingerprint=plan.key_fingerprint,
        opaque_names=archive.hides_names,
        counts=counts_of(built.summary, hiding_key),
        published=now(),
        listed=plan.listed or msgspec.UNSET,
        build=provenance(plan),
        edits=plan.edits or msgspec.UNSET,
    )
    return with_card_text(plan.manifest, with_features(entry, built.root))


def with_features(entry: CatalogueEntry, root: Path | str) -> CatalogueEntry:
    """Return the entry with a summary of the fields and labels of the archive at `root`, if it lacks one.

    An encrypted archive gets no summary: its fields and labels are in its encrypted index, and must stay secret.
    """
    if entry.encrypted or entry.features is not msgspec.UNSET:
        return entry
    features = {}
    with nra_reader.open(root) as archive:
        for name, feature in islice(archive.features.items(), _MAX_FIELDS):
            labels = feature.get("names") or ()
            first_labels = [str(label)[:_MAX_LETTERS] for label in labels[:_MAX_NAMES]]
            features[name[:_MAX_LETTERS]] = FieldSummary(str(feature["type"]), len(labels), first_labels)
    return replace(entry, features=features)


def with_card_text(manifest: Manifest, entry: CatalogueEntry) -> CatalogueEntry:
    """Return the entry with the manifest's description, licence and credit, which the card shows."""
    return replace(entry, description=manifest.description, license=manifest.license, credit=manifest.credit)


def now() -> str:
    """Return the current time in UTC, to the second, as the catalogue writes it."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
