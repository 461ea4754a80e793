"""Building a release again from its catalogue, to learn whether the bytes come out the same."""

import shutil
from collections.abc import Mapping, Sequence
from itertools import starmap, zip_longest
from operator import eq
from pathlib import Path

from msgspec import Struct

import nra_reader
from nra_reader.errors import PublishError
from nra_reader.files import move_into_place
from nra_reader.format.keys import key_path, reading_key
from nra_writer.manifest import Manifest, load_manifest
from nra_writer.manifest.load import available
from nra_writer.manifest.release import Release
from nra_writer.pipeline.plan import Plan, Previous
from nra_writer.pipeline.planning import plan_build
from nra_writer.pipeline.state.places import locked
from nra_writer.publish.builds import volume_store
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
from nra_writer.publish.releases.plan import check_tag, manifests_of, own_paths
from nra_writer.publish.releases.release import BuildOne
from nra_writer.publish.targets.base import Target, sha256_of
from nra_writer.publish.targets.folder import FolderTarget


class RebuiltArchive(Struct):
    file: str
    matches: bool
    published_sha256: str
    rebuilt_sha256: str
    # What differs from the first build, where the bytes do.
    causes: list[str]
    # A purge laid its bytes out anew, so its samples were compared.
    purged: bool = False


class Rebuilt(Struct):
    tag: str
    ok: bool
    archives: list[RebuiltArchive]

    def __str__(self) -> str:
        unit = "sample" if any(archive.purged for archive in self.archives) else "byte"
        lines = [f"Rebuilt {self.tag}: " + (f"every {unit} matches." if self.ok else f"the {unit}s do not match.")]
        for archive in self.archives:
            causes = (
                "; ".join(archive.causes)
                or "the source and the libraries are the same, so a withheld setting may not be"
            )
            name = f"{archive.file} (purged, so compared by its samples)" if archive.purged else archive.file
            lines.append(f"  {name}: " + ("matches" if archive.matches else f"differs ({causes})"))
        return "\n".join(lines)


class _Discard:
    """A VolumeStore that keeps nothing. A root file holds the hash of each volume, so it alone is compared."""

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
    """Publishes nothing, and needs only to read the target. `release` supplies settings that were withheld."""
    check_tag(tag)
    tagged = target.tagged(tag)
    catalogue = read_catalogue(tagged) if tagged else None
    if not tagged or not catalogue or not (record := catalogue.release(tag)):
        raise PublishError(f"{target.address} has no release {tag}. Its tags: {', '.join(target.tags()) or 'none'}.")
    own = {manifest.name: manifest for manifest in reversed(manifests_of(release))} if release else {}
    # Every manifest and key is found before the first build.
    jobs = []
    for file in record.archives:
        entry, where = catalogue.archives.get(file), f"{target.address}: {file} of {tag}"
        if entry is None or entry.build is None:
            raise PublishError(f"{where} has no record of its build, so it cannot be rebuilt.")
        # Another machine may keep the key under another name, and its fingerprint finds it.
        name = entry.build.manifest
        named = _key_named_by(own.get(name) or _known(entry.build))
        key = reading_key(entry.key_fingerprint, named, address=where) if entry.encrypted else None
        recorded = revealed(entry.build, key)
        manifest = recorded_manifest(recorded, own.get(name) or _known(recorded), where)
        jobs.append((file, entry, recorded, manifest, key))

    archives, current = [], read_catalogue(target.snapshot())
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
            plan = without_purged(plan, purges_of(current, dataset_of(file, entry), key))
            if entry.purged:
                archives.append(_compared_by_samples(plan, build, entry, recorded, tagged.address(file)))
            else:
                sha256 = sha256_of(build(plan, _Discard()).root)
                archives.append(_compared(file, entry, sha256, _causes(recorded, plan)))
            # No receipt may stay: the next rebuild has to do all of the work too.
            plan.context.work.clear(plan.work)
    return Rebuilt(tag, all(archive.matches for archive in archives), archives)


def _key_named_by(manifest: Manifest | None) -> str | None:
    name = manifest.archive.key if manifest else None
    return name if name and key_path(name).exists() else None


def _known(build: Build) -> Manifest | None:
    has_code = build.transform or ":" in str(build.settings.get("source", {}).get("kind"))
    return load_manifest(build.manifest) if (build.withheld or has_code) and build.manifest in available() else None


def _compared(file: str, entry: CatalogueEntry, sha256: str, causes: list[str]) -> RebuiltArchive:
    matches = sha256 == entry.sha256
    return RebuiltArchive(file, matches, entry.sha256, sha256, [] if matches else causes)


def _compared_by_samples(
    plan: Plan, build: BuildOne, entry: CatalogueEntry, recorded: Build, address: str
) -> RebuiltArchive:
    """Both indexes have each file's hash. Reading the new one takes its volumes, so they are kept for a moment."""
    kept, file, key = plan.work / "compared", plan.file_name, key_of(plan)
    try:
        root = build(plan, volume_store(plan, FolderTarget(kept))).root
        kept.mkdir(exist_ok=True)
        move_into_place(root, kept / file)
        with nra_reader.open(kept / file, key=key) as new, nra_reader.open(address, key=key) as old:
            matches = new.features == old.features and all(starmap(eq, zip_longest(new.describe(), old.describe())))
        causes = [] if matches else _causes(recorded, plan)
        return RebuiltArchive(file, matches, entry.sha256, sha256_of(kept / file), causes, purged=True)
    finally:
        shutil.rmtree(kept, ignore_errors=True)


def _causes(recorded: Build, plan: Plan) -> list[str]:
    versions = library_versions()
    return ([] if source_version(plan) == recorded.source_version else ["the source's files have changed"]) + [
        f"{name} was {version} and is {versions.get(name, 'missing')}"
        for name, version in recorded.libraries.items()
        if versions.get(name) != version
    ]
