"""Where an archive is edited: at a target, through its catalogue and its commits, or else where it was packed."""

import os
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

import nra_reader
from nra_reader.errors import PublishError, UsageError
from nra_reader.files import sha256_of
from nra_reader.format.keys import Key
from nra_reader.storage.addresses import is_hub, is_remote, is_s3, parse_hub_address, public_address
from nra_reader.storage.base import PREVIOUS
from nra_reader.storage.members import split_member_address
from nra_reader.units import parse_duration
from nra_writer.edit_record import record_in
from nra_writer.manifest.publish import DEFAULT_KEEP
from nra_writer.pipeline.edits.packed import PackedArchive, changed_meanwhile
from nra_writer.pipeline.interfaces import Built
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.run import output_path, work_folder_of
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.publish.builds import check_files
from nra_writer.publish.catalogue.entries import counts_of, now, with_features
from nra_writer.publish.catalogue.erasures import (
    dataset_of,
    has_unfinished_purge,
    ids_of,
    purges_of,
    without_purged,
)
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.catalogue.provenance import key_of, recorded_conversion
from nra_writer.publish.catalogue.schema import Catalogue, CatalogueEntry, CatalogueVolume
from nra_writer.publish.commit import PendingArchive, commit_archives
from nra_writer.publish.guards import Guards
from nra_writer.publish.targets.addresses import open_target
from nra_writer.publish.targets.base import CATALOGUE, Target
from nra_writer.publish.volumes import TargetVolumes


class PublishedArchive:
    """The place of an archive that a target's catalogue lists."""

    def __init__(self, target: Target, file: str) -> None:
        self.name = f"{target.address}/{file}"
        self.work = work_of_edits(target, file)
        self.own_paths: list[Path | str] = [target.address, self.work.path]
        self._target = target
        self._file = file
        # An edit means to replace the archive, and does not change who can read it.
        self._guards = Guards(file, public=True, replace=True)
        self.store = TargetVolumes(target, self._guards)
        self._catalogue = Catalogue()

    def begin(self) -> str:
        """Note which version the edit starts from, and return its address. Raise if it cannot be edited."""
        self._target.check_access(create=False)
        snapshot = self._target.snapshot()
        self._catalogue = check_files(snapshot)
        if self._file not in self._catalogue.archives:
            raise UsageError(f"{self.name} is not in its target's catalogue. `nra-pipeline list` shows what is.")
        if snapshot.sizes().get(self._file) != self._entry.size:
            raise PublishError(f"{self.name} is not what its catalogue lists. Run the audit, and mend that first.")
        if has_unfinished_purge(self._catalogue, self._dataset):
            raise PublishError(f"A purge of {self._dataset} has not finished. Run it again, and then edit.")
        return snapshot.address(self._file)

    def allow_append(self, plan: Plan) -> Plan:
        """Return the plan without the samples that were purged. Raise if the archive's build converts its samples."""
        build = self._entry.build
        if build and recorded_conversion(build) != "" and not plan.context.converts:
            raise UsageError(
                f"Nothing was changed: the manifest {build.manifest} converts the samples of {self.name}, and these "
                "would stay as they are. Add them to its source and build again, or give a `transform`."
            )
        return without_purged(plan, purges_of(self._catalogue, self._dataset, key_of(plan)))

    def commit(self, built: Built, key: Key | None, old_root_name: str) -> None:
        """Publish the new root file, unless another version has been published since `begin`.

        The old root file stays among the volumes as `old_root_name`, if the new one lists that.
        """
        old = self._entry
        entry = self._entry_of(built, key, old_root_name)
        pending = PendingArchive(
            entry,
            replace(self._guards, follows=old.sha256, must_follow=True),
            built.root,
            key,
            keep=self._seconds_kept(),
            may_link=True,
            purges=ids_of(purges_of(self._catalogue, self._dataset, key)),
            old_root_name=old_root_name if any(volume.name == old_root_name for volume in entry.volumes) else "",
            trusted=frozenset([old_root_name, *(volume.name for volume in old.volumes)]),
        )
        commit_archives(self._target, [pending], f"Edit {self._file}")

    def require_unchanged(self) -> None:
        entry = read_catalogue(self._target.snapshot()).archives.get(self._file)
        if entry is None or entry.sha256 != self._entry.sha256:
            raise changed_meanwhile(self.name)

    def tidy(self) -> None:
        """Do nothing. Another publisher may need a volume that no root lists yet, so the next commit removes ours."""

    @property
    def _entry(self) -> CatalogueEntry:
        return self._catalogue.archives[self._file]

    @property
    def _dataset(self) -> str:
        return dataset_of(self._file, self._entry)

    def _entry_of(self, built: Built, key: Key | None, old_root_name: str) -> CatalogueEntry:
        """Return the old entry with the edited archive's files and counts. The record of its build stays."""
        old = self._entry
        known = {volume.name: volume for volume in old.volumes}
        known[old_root_name] = CatalogueVolume(old_root_name, old.size, old.sha256)
        volumes = [known.get(file.name) or CatalogueVolume(file.name, file.size, file.sha256) for file in built.volumes]
        counts = counts_of(built.summary, key if old.opaque_names else None)
        counts = replace(
            counts, skipped=old.counts.skipped, source_bytes=old.counts.source_bytes, added=old.counts.added
        )
        with nra_reader.open(built.root, key=key) as archive:
            edits = record_in(archive.index.features).by_hand
        entry = replace(
            old,
            size=built.root.stat().st_size,
            sha256=sha256_of(built.root),
            volumes=volumes,
            counts=counts,
            published=now(),
            listed=UNSET,
            # The report shows the samples as they were.
            report=False,
            features=UNSET,
            edits=edits or UNSET,
        )
        return with_features(entry, built.root)

    def _seconds_kept(self) -> float:
        """Return for how long a replaced version is kept: as long as the target has kept any, or else the default."""
        kept_versions = self._catalogue.kept.get(self._file, [])
        seconds = [(version.until - version.replaced).total_seconds() for version in kept_versions]
        return max(seconds, default=parse_duration(DEFAULT_KEEP))


def place_of(archive: str | os.PathLike[str]) -> PackedArchive | PublishedArchive:
    """Return the place at which the archive at a path or an address is edited. Raise if it may never change."""
    address = os.fspath(archive).strip()
    if split_member_address(address):
        raise UsageError(f"{public_address(address)} is one volume of an archive. Name the archive's own file.")
    if is_hub(address):
        parsed = parse_hub_address(address)
        if parsed.revision not in (None, "main") or "/" in parsed.path:
            raise _never_changes(address)
        return PublishedArchive(open_target(str(parsed._replace(revision=None, path=""))), parsed.path)
    if is_remote(address) and not is_s3(address):
        raise UsageError(
            f"{public_address(address)} cannot be written to. Give its path, or its s3:// or hf:// address."
        )
    output = output_path(archive)
    output = output.resolve() if isinstance(output, Path) else output
    folder, _, file = str(output).rpartition("/")
    target = open_target(folder or "/")
    catalogue = _catalogue_in(target)
    parent, _, folder_name = folder.rpartition("/")
    is_kept_version = folder_name == PREVIOUS and file in _catalogue_in(open_target(parent or "/")).archives
    if is_kept_version or catalogue.release(folder_name):
        raise _never_changes(address)
    return PublishedArchive(target, file) if file in catalogue.archives else PackedArchive(output)


def work_of_edits(target: Target, file: str) -> WorkFolder:
    """Return the folder, in the user's cache, that holds the work of an unfinished edit of a published archive."""
    return work_folder_of(f"{target.address}/{file}")


def _catalogue_in(target: Target) -> Catalogue:
    """Return a folder's catalogue, which is empty if it is no target. Another program's file of that name is none."""
    snapshot = target.snapshot()
    is_ours = CATALOGUE in snapshot.sizes() and b'"nra-catalogue"' in snapshot.read(CATALOGUE)
    return read_catalogue(snapshot) if is_ours else Catalogue()


def _never_changes(address: str) -> UsageError:
    return UsageError(f"{address} is a release or a kept version, which never changes. Edit the current archive.")
