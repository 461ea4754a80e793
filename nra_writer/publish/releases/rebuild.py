"""Building a release again from its catalogue, to learn whether the bytes come out the same."""

import shutil
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

from msgspec import Struct

import nra_reader
from nra_reader.errors import PublishError
from nra_reader.files import move_into_place, sha256_of
from nra_reader.format.keys import key_path, reading_key
from nra_writer.manifest import Manifest, load_manifest
from nra_writer.manifest.load import available
from nra_writer.manifest.release import Release
from nra_writer.pipeline.edits.scheduled import cache_at
from nra_writer.pipeline.edits.stack import BuildOne
from nra_writer.pipeline.plan import Plan, Previous
from nra_writer.pipeline.planning import plan_build
from nra_writer.pipeline.state.places import locked
from nra_writer.publish.catalogue.erasures import dataset_of, purges_of, without_purged
from nra_writer.publish.catalogue.history import labels_of
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.catalogue.provenance import (
    key_of,
    library_versions,
    recorded_manifest,
    revealed,
    source_version,
)
from nra_writer.publish.catalogue.schema import Build, CatalogueEntry
from nra_writer.publish.edited_builds import build_for
from nra_writer.publish.releases.plan import check_tag, manifests_of, own_paths
from nra_writer.publish.targets.base import Target
from nra_writer.publish.targets.folder import FolderTarget


class RebuiltArchive(Struct):
    """How one rebuilt archive compares with the published one."""

    file: str
    matches: bool
    published_sha256: str
    rebuilt_sha256: str
    # If the bytes differ: what has changed since the first build.
    causes: list[str]
    # Whether a purge has rewritten the archive, so that its samples were compared instead of its bytes.
    purged: bool = False
    # The columns whose values were taken from the published archive, and not computed again.
    columns_taken: list[str] = []


class Rebuilt(Struct):
    """The result of rebuilding a release. `ok` says whether every archive matches."""

    tag: str
    ok: bool
    archives: list[RebuiltArchive]

    def __str__(self) -> str:
        unit = "sample" if any(archive.purged for archive in self.archives) else "byte"
        verdict = f"every {unit} matches" if self.ok else f"the {unit}s do not match"
        lines = [f"Rebuilt {self.tag}: {verdict}."]
        for archive in self.archives:
            causes = "; ".join(archive.causes)
            if not causes:
                causes = "the source and the libraries are the same, so a withheld setting may not be"
            name = f"{archive.file} (purged, so compared by its samples)" if archive.purged else archive.file
            outcome = "matches" if archive.matches else f"differs ({causes})"
            if archive.columns_taken:
                outcome += f". These columns were taken as they were: {', '.join(archive.columns_taken)}"
            lines.append(f"  {name}: {outcome}")
        return "\n".join(lines)


class _Discard:
    """A VolumeStore that keeps nothing. A root file holds each volume's hash, so comparing root files is enough."""

    commit_interval = 0.0

    def held(self) -> dict[str, int]:
        return {}

    def upload(self, name: str, path: Path) -> None:
        pass

    def commit(self, volumes: Mapping[str, Path]) -> None:
        pass


def rebuild_release(
    release: Release | None, tag: str, target: Target, work: Path, build: BuildOne, *, exclude: Sequence[Path] = ()
) -> Rebuilt:
    """Build each archive under `tag` again from its recorded settings, and compare it with the published one.

    This publishes nothing, and needs only the right to read the target. The manifests of `release` supply the settings
    that the catalogue withholds.
    """
    check_tag(tag)
    tagged = target.tagged(tag)
    catalogue = read_catalogue(tagged) if tagged else None
    record = catalogue.release(tag) if catalogue else None
    if not tagged or not catalogue or not record:
        raise PublishError(f"{target.address} has no release {tag}. Its tags: {', '.join(target.tags()) or 'none'}.")
    local_manifests = {}
    if release:
        # A plain copy has its original's name and comes after it, so in reverse order the original wins.
        local_manifests = {manifest.name: manifest for manifest in reversed(manifests_of(release))}
    # Every manifest and key is found before the first build, so that a missing one fails early.
    jobs = []
    for file in record.archives:
        entry = catalogue.archives.get(file)
        where = f"{target.address}: {file} of {tag}"
        if entry is None or entry.build is None:
            raise PublishError(f"{where} has no record of its build, so it cannot be rebuilt.")
        # Another machine may keep the key under another name, and its fingerprint finds it.
        name = entry.build.manifest
        key_name = _key_named_by(local_manifests.get(name) or _local_manifest_for(entry.build))
        key = reading_key(entry.key_fingerprint, key_name, address=where) if entry.encrypted else None
        recorded = revealed(entry.build, key)
        manifest = recorded_manifest(recorded, local_manifests.get(name) or _local_manifest_for(recorded), where)
        jobs.append((file, entry, recorded, manifest, key))

    archives = []
    current_catalogue = read_catalogue(target.snapshot())
    with locked(work):
        for file, entry, recorded, manifest, key in jobs:
            plan = plan_build(
                manifest,
                work / "rebuilt" / tag / file.removesuffix(".nra"),
                key,
                limit=recorded.limit,
                exclude=[*exclude, *own_paths(target, work)],
                previous=Previous(label_names=labels_of(recorded, key)),
                cut_by_name=bool(recorded.cut_by_name),
            )
            plan = without_purged(plan, purges_of(current_catalogue, dataset_of(file, entry), key))
            if entry.purged or plan.changes:
                archives.append(_compare_with_volumes(plan, build, entry, recorded, tagged.address(file)))
            else:
                sha256 = sha256_of(build(plan, _Discard()).root)
                archives.append(_compare_hashes(file, entry, sha256, _causes(recorded, plan)))
            # No receipt may stay: the next rebuild has to do all of the work too.
            plan.context.work.clear(plan.work)
    return Rebuilt(tag, all(archive.matches for archive in archives), archives)


def _key_named_by(manifest: Manifest | None) -> str | None:
    """Return the name of the manifest's encryption key, or None unless this machine has a key of that name."""
    name = manifest.archive.key if manifest else None
    return name if name and key_path(name).exists() else None


def _local_manifest_for(build: Build) -> Manifest | None:
    """Return this machine's manifest of the build's name, if there is one and the record alone is not enough.

    The record is not enough if it withholds settings, or if it names code, which only a local manifest may choose.
    """
    source_kind = str(build.settings.get("source", {}).get("kind"))
    has_code = build.transform or ":" in source_kind
    if (build.withheld or has_code) and build.manifest in available():
        return load_manifest(build.manifest)
    return None


def _compare_hashes(file: str, entry: CatalogueEntry, sha256: str, causes: list[str]) -> RebuiltArchive:
    """Compare the rebuilt root file's `sha256` with the published one. `causes` are reported only if they differ."""
    matches = sha256 == entry.sha256
    if matches:
        causes = []
    return RebuiltArchive(file, matches, entry.sha256, sha256, causes)


def _compare_with_volumes(
    plan: Plan, build: BuildOne, entry: CatalogueEntry, recorded: Build, address: str
) -> RebuiltArchive:
    """Rebuild an archive that has edits, or that a purge has rewritten, and compare it with the one at `address`.

    Both kinds of build read the new volumes, so those are kept in a scratch folder until the comparison ends. A model
    may give other values each time, so the columns take theirs from the published archive.
    """
    scratch = plan.work / "compared"
    file = plan.file_name
    key = key_of(plan)
    cache = cache_at(address, plan, is_trusted=True) if plan.changes else None
    try:
        root = build_for(plan, FolderTarget(scratch), build, cache).root
        (root,) = plan.context.work.local_copies([root])
        scratch.mkdir(exist_ok=True)
        move_into_place(root, scratch / file)
        sha256 = sha256_of(scratch / file)
        matches = sha256 == entry.sha256
        if entry.purged:
            # The two indexes are compared, since they hold each file's hash.
            with nra_reader.open(scratch / file, key=key) as new, nra_reader.open(address, key=key) as old:
                pairs = zip_longest(new.describe(), old.describe())
                matches = new.features == old.features and all(rebuilt == original for rebuilt, original in pairs)
        causes = [] if matches else _causes(recorded, plan)
        columns = list(plan.changes.columns) if plan.changes else []
        return RebuiltArchive(file, matches, entry.sha256, sha256, causes, bool(entry.purged), columns)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _causes(recorded: Build, plan: Plan) -> list[str]:
    """Return what may explain other bytes than the recorded build's: changed source files, or library versions."""
    causes = []
    if source_version(plan) != recorded.source_version:
        causes.append("the source's files have changed")
    versions = library_versions()
    for name, version in recorded.libraries.items():
        if versions.get(name) != version:
            causes.append(f"{name} was {version} and is {versions.get(name, 'missing')}")
    return causes
