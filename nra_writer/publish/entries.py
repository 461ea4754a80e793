"""An archive's entry in the catalogue, and what a publish reports."""

from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from nra_writer.build.interfaces import Built, Summary
from nra_writer.build.plan import Plan
from nra_writer.manifest import Manifest
from nra_writer.publish.catalogue import Counts, Entry, Volume
from nra_writer.publish.provenance import provenance
from nra_writer.publish.target import Snapshot, sha256_of
from nra_writer.units import counted, format_size


class Published(Struct):
    file: str
    # What `nra_writer.open` takes. On the Hub it follows the main branch.
    address: str
    commit: str | None
    # False when the target had these bytes already.
    changed: bool
    entry: Entry

    @property
    def summary(self) -> Summary:
        counts = self.entry.counts
        return Summary(
            samples=counts.samples,
            rejected=counts.rejected,
            skipped=counts.skipped or 0,
            dropped=counts.dropped,
            duplicates=counts.duplicates,
            files=counts.files,
            source_bytes=counts.source_bytes or counts.file_bytes,
            archive_bytes=self.entry.total_size,
            file_bytes=counts.file_bytes,
            unique_bytes=counts.unique_bytes,
            volumes=len(self.entry.volumes) or 1,
            splits=counts.splits,
            quality=counts.quality,
        )

    def __str__(self) -> str:
        what = f"{self.address} ({counted(self.entry.counts.samples, 'sample')}, {format_size(self.entry.total_size)})"
        return f"Published {what}." if self.changed else f"{what} is up to date: nothing was uploaded."


def published(snapshot: Snapshot, file: str, entry: Entry, *, changed: bool) -> Published:
    address = f"hf://datasets/{snapshot.repo.id}/{file}" if snapshot.repo else snapshot.address(file)
    return Published(file, address, snapshot.commit, changed, entry)


def entry_of(plan: Plan, built: Built) -> Entry:
    """Of a summary only numbers are taken, and the splits' names unless they are hidden."""
    summary, archive = built.summary, plan.manifest.archive
    counts = Counts(
        samples=summary.samples,
        files=summary.files,
        rejected=summary.rejected,
        dropped=summary.dropped,
        duplicates=summary.duplicates,
        file_bytes=summary.file_bytes,
        unique_bytes=summary.unique_bytes,
        skipped=summary.skipped,
        source_bytes=summary.source_bytes,
        splits={} if archive.opaque_names else summary.splits,
        quality=summary.quality,
    )
    entry = Entry(
        size=built.root.stat().st_size,
        sha256=sha256_of(built.root),
        volumes=[Volume(volume.name, volume.size, volume.sha256) for volume in built.volumes],
        encrypted=archive.encrypt,
        key_fingerprint=plan.key_fingerprint,
        opaque_names=archive.opaque_names,
        counts=counts,
        published=now(),
        build=provenance(plan),
    )
    return with_words_of(plan.manifest, entry)


def with_words_of(manifest: Manifest, entry: Entry) -> Entry:
    return replace(entry, description=manifest.description, license=manifest.license, credit=manifest.credit)


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
