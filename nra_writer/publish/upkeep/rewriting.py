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
    return reading_key(version.info.key_fingerprint, address=version.address) if version.info.encrypted else None


def rewrite(version: Version, place: Writable, work: Path, workers: int | None, on_progress: OnProgress) -> Rewritten:
    """Each volume goes to `place` when it is finished, so the work folder never holds the whole archive."""
    manifest = manifest_of_copy(version.address, version.info)
    archive = replace(_settings(version, manifest.archive), encrypt=version.info.encrypted)
    manifest = replace(manifest, name=version.file, archive=archive, run=replace(manifest.run, workers=workers))
    key = key_of_version(version)
    plan = without_erased(plan_build(manifest, work, key), Erased(hashes=frozenset(map(key_hash, version.held))))
    with LocalExecutor(plan.manifest.run.workers, key, in_process=is_small(plan), delays=retry_delays()) as executor:
        built = run_build(plan, executor, _store(place, version.file), on_progress=on_progress)
    if (found := built.summary.samples) != (wanted := version.info.samples - len(version.held)):
        raise PublishError(f"{version.address} came out with {found:,} samples, not {wanted:,}, and is left as it was.")
    entry = entry_of(plan, built)
    # Nothing but their bytes is recorded, since no build from the source could reuse them.
    volumes = [CatalogueVolume(volume.name, volume.size, volume.sha256) for volume in entry.volumes]
    return Rewritten(built.root, replace(entry, volumes=volumes))


def link(rewritten: Rewritten, place: Writable, file: str) -> None:
    """In a folder, versions that shared their files go on sharing them."""
    beside = rewritten.root.with_name(volume_folder(rewritten.root.name))
    uploads = [
        Upload(f"{volume_folder(file)}/{volume.name}", beside / volume.name, volume.sha256, may_link=True)
        for volume in rewritten.entry.volumes
    ]
    _store(place, file).keep(uploads)


def purged_entry(old: CatalogueEntry, new: CatalogueEntry) -> CatalogueEntry:
    """The new bytes, with the old entry's words and its record of the build."""
    known = {name: getattr(old.counts, name) for name in ("skipped", "source_bytes", "added")}
    # The thorough search is not run again, and without it the counts would hide most of what it found.
    known |= {"quality": old.counts.quality} if is_thorough(old) else {}
    purged = purged_once_more(old.purged or None, old.sha256, old.counts.samples - new.counts.samples)
    counts = replace(new.counts, **known)
    return replace(old, size=new.size, sha256=new.sha256, volumes=new.volumes, counts=counts, purged=purged)


def is_thorough(entry: CatalogueEntry) -> bool:
    return bool(entry.build and entry.build.settings.get("quality", {}).get("thorough"))


def purged_once_more(before: Purged | None, sha256: str, samples: int) -> Purged:
    return Purged(now(), samples + (before.samples if before else 0), [*(before.was if before else []), sha256])


def _store(place: Writable, file: str) -> TargetVolumes:
    # Whoever can read these samples could read them before.
    return TargetVolumes(place, Guards(file, public=True, replace=True))


def _settings(version: Version, copy: ArchiveSettings) -> ArchiveSettings:
    """Volumes keep about their size."""
    build, volumes = version.entry.build if version.entry else None, version.info.volumes
    if build and isinstance(size := build.settings.get("archive", {}).get("volume_size"), int | str):
        return replace(copy, volume_size=size)
    return replace(copy, volume_size=max(volume.size for volume in volumes)) if volumes else copy
