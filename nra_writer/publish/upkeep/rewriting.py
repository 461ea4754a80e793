"""Writing one version again without some samples. It is a build whose source is that version."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from nra_reader.errors import PublishError
from nra_reader.format.keys import Key, reading_key
from nra_reader.progress import OnProgress
from nra_reader.storage import volume_folder
from nra_writer.manifest.schema import ArchiveSettings
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.pipeline.erased import Erased, key_hash
from nra_writer.pipeline.executors.local import LocalExecutor
from nra_writer.pipeline.executors.retry import retry_delays
from nra_writer.pipeline.plan import without_erased
from nra_writer.pipeline.planning import plan_build
from nra_writer.pipeline.rekey import manifest_of_copy
from nra_writer.pipeline.run import is_small
from nra_writer.publish.catalogue.entries import entry_of, now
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

    Each volume goes to `place` when it is finished, so the work folder never holds the whole archive. The root file
    stays in `work`, for the caller to commit.
    """
    manifest = manifest_of_copy(version.address, version.info)
    archive = replace(_settings(version, manifest.archive), encrypt=version.info.encrypted)
    manifest = replace(manifest, name=version.file, archive=archive, run=replace(manifest.run, workers=workers))
    key = key_of_version(version)
    plan = without_erased(plan_build(manifest, work, key), Erased(hashes=frozenset(map(key_hash, version.purged_keys))))
    with LocalExecutor(plan.manifest.run.workers, key, in_process=is_small(plan), delays=retry_delays()) as executor:
        built = run_build(plan, executor, _store(place, version.file), on_progress=on_progress)
    samples = built.summary.samples
    expected_samples = version.info.samples - len(version.purged_keys)
    if samples != expected_samples:
        raise PublishError(
            f"{version.address} came out with {samples:,} samples, not {expected_samples:,}, and is left as it was."
        )
    entry = entry_of(plan, built)
    # The volumes' receipts are dropped, since no build from the source could reuse these volumes.
    volumes = [CatalogueVolume(volume.name, volume.size, volume.sha256) for volume in entry.volumes]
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


def _settings(version: Version, settings: ArchiveSettings) -> ArchiveSettings:
    """Return `settings` with a volume size that keeps the version's volumes at about their size.

    That is the size that its build recorded, or else the size of its largest volume.
    """
    if version.entry and version.entry.build:
        recorded_size = version.entry.build.settings.get("archive", {}).get("volume_size")
        if isinstance(recorded_size, int | str):
            return replace(settings, volume_size=recorded_size)
    if version.info.volumes:
        return replace(settings, volume_size=max(volume.size for volume in version.info.volumes))
    return settings
