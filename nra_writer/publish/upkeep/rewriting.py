"""Writing one version again without some samples. Only the volumes that have to change are written."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from nra_reader.files import sha256_of
from nra_reader.format.keys import Key, reading_key
from nra_reader.progress import OnProgress
from nra_reader.storage import volume_folder
from nra_writer.pipeline.edits.erasing import without_slots
from nra_writer.pipeline.subtraction import without_samples
from nra_writer.publish.catalogue.entries import counts_of, now
from nra_writer.publish.catalogue.schema import CatalogueEntry, CatalogueVolume, Purged
from nra_writer.publish.guards import Guards
from nra_writer.publish.targets.base import Upload, Writable
from nra_writer.publish.upkeep.search import Version
from nra_writer.publish.volumes import TargetVolumes


class Rewritten(Struct):
    """A verified archive whose volumes are in place."""

    # The root file. In a folder target its volumes lie beside it, once it is committed.
    root: Path
    entry: CatalogueEntry


def key_of_version(version: Version) -> Key | None:
    """Find the version's encryption key in the environment or the key folder. A plain version gives None."""
    return reading_key(version.info.key_fingerprint, address=version.address) if version.info.encrypted else None


def rewrite(version: Version, place: Writable, work: Path, workers: int | None, on_progress: OnProgress) -> Rewritten:
    """Build a copy of the version without its purged samples, under the same encryption key.

    The volumes that need not change stay at `place` as they are. Each other goes there when it is finished, so the work
    folder never holds the whole archive. The root file stays in `work`, for the caller to commit.
    """
    store = _store(place, version.file)
    checksums = _checksums(version, place)
    if version.info.layers:
        built = without_slots(version.address, version.purged, store, work, checksums, workers, on_progress)
    else:
        _, built = without_samples(
            version.address,
            version.purged_keys,
            store,
            work,
            name=version.file,
            checksums=checksums,
            workers=workers,
            on_progress=on_progress,
        )
    info = version.info
    entry = CatalogueEntry(
        size=built.root.stat().st_size,
        sha256=sha256_of(built.root),
        volumes=[CatalogueVolume(file.name, file.size, file.sha256 or checksums[file.name]) for file in built.volumes],
        encrypted=info.encrypted,
        key_fingerprint=info.key_fingerprint,
        opaque_names=info.opaque_names,
        counts=counts_of(built.summary, key_of_version(version) if info.opaque_names else None),
        published=now(),
    )
    # A kept volume's receipt stays true, since it speaks only of that volume's own shards and bytes.
    listed_volumes = {volume.name: volume for volume in version.entry.volumes} if version.entry else {}
    volumes = [listed_volumes.get(volume.name, volume) for volume in entry.volumes]
    return Rewritten(built.root, replace(entry, volumes=volumes))


def link(rewritten: Rewritten, place: Writable, file: str) -> None:
    """Hard-link the volumes of an archive that was rewritten already into `file`'s folder of volumes at `place`.

    In a folder, versions that shared their files then go on sharing them.
    """
    source_folder = rewritten.root.with_name(volume_folder(rewritten.root.name))
    uploads = [
        Upload(f"{volume_folder(file)}/{volume.name}", source_folder / volume.name, volume.sha256, may_link=True)
        for volume in rewritten.entry.volumes
    ]
    _store(place, file).commit_uploads(uploads)


def purged_entry(old: CatalogueEntry, new: CatalogueEntry) -> CatalogueEntry:
    """Return the `old` entry with the files and counts of the rewritten archive `new`, and a note of the purge.

    The description and the record of the build stay, and so do the counts that only a build from the source knows.
    """
    counts = replace(
        new.counts, skipped=old.counts.skipped, source_bytes=old.counts.source_bytes, added=old.counts.added
    )
    if is_thorough(old):
        # The thorough search is not run again, and without it the counts would hide most of what it found.
        counts = replace(counts, quality=old.counts.quality)
    purged = purged_once_more(old.purged or None, old.sha256, old.counts.samples - new.counts.samples)
    return replace(old, size=new.size, sha256=new.sha256, volumes=new.volumes, counts=counts, purged=purged)


def is_thorough(entry: CatalogueEntry) -> bool:
    """Return whether the archive was built with `quality.thorough` set."""
    return bool(entry.build and entry.build.settings.get("quality", {}).get("thorough"))


def purged_once_more(earlier: Purged | None, sha256: str, samples: int) -> Purged:
    """Return a version's record of purges after one more, which took `samples` out of the root file with `sha256`."""
    if earlier is None:
        return Purged(now(), samples, [sha256])
    return Purged(now(), earlier.samples + samples, [*earlier.was, sha256])


def _store(place: Writable, file: str) -> TargetVolumes:
    """Return the store for a rewritten archive's volumes, with the guards lifted."""
    # Whoever can read these samples could read them before.
    return TargetVolumes(place, Guards(file, public=True, replace=True))


def _checksums(version: Version, place: Writable) -> dict[str, str]:
    """Return the SHA-256 of the version's volumes by name: as its catalogue lists them, or else as `place` has them."""
    if version.entry:
        return {volume.name: volume.sha256 for volume in version.entry.volumes}
    snapshot = place.snapshot()
    folder = volume_folder(version.file)
    return {volume.name: snapshot.sha256(f"{folder}/{volume.name}") for volume in version.info.volumes}
