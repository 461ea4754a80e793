"""Listing what a target holds. Listing needs no encryption key, and only the right to read."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from nra_reader.storage.base import kept_name, root_name
from nra_reader.units import counted, format_size
from nra_writer.publish.catalogue.copies import is_stale
from nra_writer.publish.catalogue.inventory import file_mismatches, read_catalogue
from nra_writer.publish.catalogue.schema import CatalogueEntry, Purged, ReleaseRecord
from nra_writer.publish.targets.base import Snapshot, Target
from nra_writer.publish.upkeep.versions import CURRENT, Location, untagged_locations
from nra_writer.publish.volumes import volumes_in, volumes_needed


class ListedArchive(Struct, kw_only=True):
    """One version of an archive, as `nra-pipeline list` shows it."""

    file: str
    # What `nra_reader.open` takes.
    address: str
    # The bytes of the root file and its volumes.
    size: int
    # These are None for an archive that no catalogue describes.
    samples: int | None = None
    sha256: str | None = None
    published: str | None = None
    key_fingerprint: str | None = None
    # How many samples purges took out of this version.
    purged: int = 0
    stale: bool = False
    # False when a file of it is missing or has another size.
    complete: bool = True
    # For a kept version: the first build after this moment removes it.
    until: str | None = None

    def __str__(self) -> str:
        facts = []
        if self.samples is not None:
            facts.append(counted(self.samples, "sample"))
        facts.append(format_size(self.size))
        if self.published:
            facts.append(self.published[:10])
        if self.key_fingerprint:
            facts.append(f"key {self.key_fingerprint}")
        if self.purged:
            facts.append(f"{self.purged:,} purged")
        if self.stale:
            facts.append("stale")
        if not self.complete:
            facts.append("incomplete: run the audit")
        if self.until:
            facts.append(f"kept until {self.until[:16].replace('T', ' ')} UTC")
        return f"{self.file}: {', '.join(facts)}"


class ListedRelease(Struct):
    tag: str
    name: str
    published: str
    # False when its tag was deleted, or never made.
    tagged: bool
    archives: list[ListedArchive]


class ListedErasure(Struct):
    name: str
    date: str
    samples: int
    finished: bool


class TargetContents(Struct):
    """All that a target holds, as `nra-pipeline list` shows it."""

    target: str
    archives: list[ListedArchive]
    # The versions in `previous/` that do not expire.
    previous: list[ListedArchive]
    # The versions in `previous/` that are kept for a time, newest first.
    kept: list[ListedArchive]
    # What those two lists take together, with each shared volume counted once.
    kept_bytes: int
    releases: list[ListedRelease]
    # Archives that the catalogue does not list, and tags that are not of a release.
    unlisted: list[ListedArchive]
    other_tags: list[str]
    erasures: list[ListedErasure]

    def __str__(self) -> str:
        sections: list[tuple[str, list[ListedArchive] | list[str]]] = [
            ("Archives", self.archives),
            ("Previous versions", self.previous),
            (f"Kept for their readers, {format_size(self.kept_bytes)} with the previous ones", self.kept),
            *((_heading(release), release.archives) for release in self.releases),
            ("Not in the catalogue", self.unlisted),
            ("Other tags", self.other_tags),
            ("Purges", list(map(_purge_line, self.erasures))),
        ]
        lines = []
        for title, rows in sections:
            if rows:
                lines.append(f"{title}:")
                lines += [f"  {row}" for row in rows]
        if not lines:
            return f"Nothing is published in {self.target}. Check the address, or its mount."
        return "\n".join([self.target, *lines])


def list_target(target: Target) -> TargetContents:
    """Return the target's current archives, older versions, releases, purges, and what its catalogue does not list."""
    snapshot = target.snapshot()
    tags = target.tags()
    catalogue = read_catalogue(snapshot)

    def address(location: Location, file: str) -> str:
        """Return a version's address. On the Hub a tag is a revision, and elsewhere a folder."""
        separator = "@" if snapshot.repo and location.name else "/"
        return f"{target.address}{separator}{location.path(file)}"

    def current_archive(file: str, entry: CatalogueEntry) -> ListedArchive:
        """Describe an archive that the catalogue lists, and check the sizes of its files."""
        return ListedArchive(
            file=file,
            address=address(CURRENT, file),
            size=entry.total_size,
            samples=entry.counts.samples,
            sha256=entry.sha256,
            published=entry.published,
            key_fingerprint=entry.key_fingerprint,
            purged=_purged_samples(entry.purged or None),
            stale=is_stale(catalogue, file),
            complete=not file_mismatches(snapshot, entry.files(file), hashes=False),
        )

    def listed_release(record: ReleaseRecord) -> ListedRelease:
        """Describe a release and its archives from its record alone."""
        archives = [
            ListedArchive(
                file=file,
                address=address(Location("tag", record.tag), file),
                size=archive.size,
                samples=archive.samples,
                sha256=archive.sha256,
                key_fingerprint=archive.key_fingerprint,
                purged=_purged_samples(archive.purged or None),
            )
            for file, archive in record.archives.items()
        ]
        return ListedRelease(record.tag, record.name, record.published, record.tag in tags, archives)

    def unlisted_archives(location: Location, files: Snapshot, listed_files: Collection[str]) -> list[ListedArchive]:
        """Describe the root files at a location, other than `listed_files`, by their names and sizes."""
        return [
            ListedArchive(file=file, address=address(location, file), size=size + _volume_bytes(files, file))
            for file, size in sorted(files.sizes().items())
            if file.endswith(".nra") and file not in listed_files
        ]

    old_versions = []
    old_bytes = 0
    for location in untagged_locations(snapshot):
        previous_folder = location.snapshot(target) if location.kind == "previous" else None
        if previous_folder:
            old_versions = unlisted_archives(location, previous_folder, ())
            old_bytes = _bytes_in(previous_folder)
    expiry_by_file = {}
    for file, versions in catalogue.kept.items():
        for version in versions:
            expiry_by_file[kept_name(file, version.identity)] = version.until
    kept_versions = [
        replace(archive, until=f"{expiry_by_file[archive.file]:%Y-%m-%dT%H:%M:%SZ}")
        for archive in old_versions
        if archive.file in expiry_by_file
    ]
    return TargetContents(
        target=target.address,
        archives=[current_archive(file, entry) for file, entry in catalogue.archives.items()],
        previous=[archive for archive in old_versions if archive.file not in expiry_by_file],
        kept=sorted(kept_versions, key=lambda archive: expiry_by_file[archive.file], reverse=True),
        kept_bytes=old_bytes,
        releases=[listed_release(record) for record in catalogue.releases],
        unlisted=unlisted_archives(CURRENT, snapshot, catalogue.archives),
        other_tags=sorted(tag for tag in tags if not catalogue.release(tag)),
        erasures=[
            ListedErasure(erasure.name, erasure.date, erasure.samples, erasure.finished)
            for erasure in catalogue.erasures
        ],
    )


def _volume_bytes(snapshot: Snapshot, root: str) -> int:
    """Return the total size of the volumes that a root file needs. A missing volume counts as nothing."""
    sizes = volumes_in(snapshot, root)
    return sum(sizes.get(path, 0) for path in volumes_needed(snapshot, root)) if sizes else 0


def _bytes_in(snapshot: Snapshot) -> int:
    """Return the total size of the snapshot's root files and volumes, counting a shared volume once."""
    roots = {name: size for name, size in snapshot.sizes().items() if name.endswith(".nra")}
    volumes = (volumes_in(snapshot, file) for file in set(map(root_name, roots)))
    return sum(roots.values()) + sum(sum(sizes.values()) for sizes in volumes)


def _purged_samples(purged: Purged | None) -> int:
    return purged.samples if purged else 0


def _heading(release: ListedRelease) -> str:
    heading = f"Release {release.tag} of {release.name}, {release.published[:10]}"
    return heading if release.tagged else f"{heading} (no tag)"


def _purge_line(erasure: ListedErasure) -> str:
    line = f"{erasure.name}: {counted(erasure.samples, 'sample')}, {erasure.date[:10]}"
    return line if erasure.finished else f"{line}, unfinished: run that purge again"
