"""Erasing samples from every version that a target holds.

The erasure is recorded first, so that no build brings the samples back. Then each version is replaced by a commit of
its own. A repeated purge keeps no notes: it looks for what the catalogue has on record, and does what is left.
"""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from nra_reader.errors import TransientError, UsageError, explain_os_error
from nra_reader.format.keys import Key
from nra_reader.progress import OnProgress, ignore_progress
from nra_writer.net import telemetry
from nra_writer.pipeline.erased import key_hash
from nra_writer.pipeline.state.mirror import has_cache_folder
from nra_writer.pipeline.state.places import locked
from nra_writer.publish.builds import check_files
from nra_writer.publish.catalogue.entries import now
from nra_writer.publish.catalogue.erasures import (
    Purge,
    dataset_of,
    ids_of,
    purged_samples_in,
    purges_of,
    sealed_for,
    unseal_erasure,
)
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.catalogue.schema import Catalogue, Erasure
from nra_writer.publish.catalogue.texts import texts_with
from nra_writer.publish.commit import read_back
from nra_writer.publish.edited_archives import work_of_edits
from nra_writer.publish.targets.base import Change, Snapshot, Target, Upload, Writable, report_name
from nra_writer.publish.upkeep.marking import InDoubt, purged_content
from nra_writer.publish.upkeep.picking import pick
from nra_writer.publish.upkeep.purge_commits import (
    lacks_report,
    note_in_release,
    replace_version,
    require_rewritable,
    restore_report,
)
from nra_writer.publish.upkeep.purge_result import PurgedVersion, PurgeResult, out_of_reach
from nra_writer.publish.upkeep.rewriting import (
    Rewritten,
    key_of_version,
    link,
    purged_entry,
    rewrite,
)
from nra_writer.publish.upkeep.search import Version, files_of, versions_in
from nra_writer.publish.upkeep.versions import (
    CURRENT,
    Location,
    files_named,
    locations,
    no_such_archive,
)
from nra_writer.publish.upkeep.work_files import WorkFiles
from nra_writer.publish.volumes import remove_unused_volumes, unused_volumes

# A publisher that began before the purge may yet move an old version to `previous/`, or tag it.
_ROUNDS = 3


def purge_samples(
    name: str,
    keys: Sequence[str],
    target: Target,
    work: Path,
    *,
    dry_run: bool,
    within: Sequence[str] = (),
    in_doubt: InDoubt = "refuse",
    builds: Path | None = None,
    workers: int | None = None,
    on_progress: OnProgress = ignore_progress,
) -> PurgeResult:
    """Erase the samples that `keys` name in the versions `within`, or else in the current version.

    `work` is this purge's own folder. `builds` is the folder that holds the builds' work, if `work` does not lie in it.
    Encryption keys are found in the environment and the key folder.
    """
    if not keys:
        raise UsageError("No sample was named. Give each one's key with --key.")
    files = files_named(name)
    entries = check_files(target.snapshot()).archives
    entry = next((entries[file] for file in files if file in entries), None)
    dataset = dataset_of(name, entry)
    request = _Request(name, list(dict.fromkeys(keys)), within, in_doubt)
    purge = _Purge(dataset, request, target, work, builds or work.parent, workers, on_progress)
    try:
        if dry_run:
            return purge.preview()
        target.check_access(create=False)
        with telemetry.off, locked(work):
            return purge.run()
    except OSError as error:
        raise explain_os_error(error) from None


class _Request(NamedTuple):
    """What the user asked to purge: the archive's name as they gave it, the sample keys, and their options."""

    archive: str
    keys: list[str]
    within: Sequence[str]
    in_doubt: InDoubt


class _LocationContents(NamedTuple):
    """What one location holds of the dataset."""

    snapshot: Snapshot
    # The names that the dataset's root files may have there.
    files: list[str]
    versions: list[Version]


class _Purge:
    """One run of a purge on the dataset `name`."""

    def __init__(
        self,
        name: str,
        request: _Request,
        target: Target,
        work: Path,
        builds: Path,
        workers: int | None,
        on_progress: OnProgress,
    ) -> None:
        self._name = name
        self._request = request
        self._target = target
        self._work = work / "versions"
        self._builds = builds
        self._workers = workers
        self._on_progress = on_progress
        self._versions: list[Version] = []
        # The dataset's root files, in any place.
        self._files: set[str] = set()
        # Every purge of the dataset is carried out, and `_new` is the one that has yet to be recorded.
        self._purges: list[Purge] = []
        self._new_purge: Purge | None = None
        # The purged samples in each archive, by its identity.
        self._purged: dict[str, dict[int, str]] = {}
        # In a folder: what each archive was rewritten to, by its identity, so that its other names can link to that.
        self._linkable: dict[str, Rewritten] = {}

    def preview(self) -> PurgeResult:
        """Search every version for the samples, and return what the purge would do. The target is not changed.

        Whatever can be refused is refused here. This also works out the purge that `run` records.
        """
        main_snapshot = self._target.snapshot()
        contents_by_location = {}
        for location in locations(self._target):
            contents = self._contents_at(location)
            if contents:
                contents_by_location[location] = contents
        self._versions = [version for contents in contents_by_location.values() for version in contents.versions]
        resumed_keys = self._plan_purges(read_catalogue(main_snapshot))
        unused_paths = []
        reports = []
        tags = []
        purged_versions = []
        for location, (snapshot, files, versions) in contents_by_location.items():
            affected_versions = self._with_purged_samples(versions)
            unused_here = [location.path(path) for file in files for path in unused_volumes(snapshot, file)]
            unused_paths += unused_here
            if location.kind == "tag" and (unused_here or affected_versions):
                tags.append(location.name)
            for version in affected_versions:
                require_rewritable(version, snapshot)
                purged_versions.append(PurgedVersion(version.path, version.purged_keys, version.info.archive_bytes))
                if version.entry and version.entry.report:
                    reports.append(location.path(report_name(version.file)))
        old_copies = self._target.old_copies(sorted(self._files))
        superseded = [f"{version.path} as it is now" for version in purged_versions] if old_copies.are_kept else []
        return PurgeResult(
            name=self._name,
            target=self._target.address,
            dry_run=True,
            keys=self._request.keys,
            resumed=resumed_keys,
            versions=purged_versions,
            releases=tags,
            reports=reports,
            unused_volumes=unused_paths,
            work_files=self._work_files().listed(),
            old_copies=[*old_copies.erasable, *superseded],
            remaining=old_copies.remaining,
            out_of_reach=out_of_reach(self._target, main_snapshot),
        )

    def run(self) -> PurgeResult:
        """Record the purge, rewrite each version that holds its samples, delete leftover copies, and mark it finished.

        The locations are gone through again until a round finds nothing, since a publisher may add a version meanwhile.
        """
        self._target.recover()
        result = self.preview()
        self._target.commit(self._change_recording)
        for _ in range(_ROUNDS):
            changed = [self._clear(location) for location in locations(self._target)]
            if not any(changed):
                break
        else:
            raise TransientError(f"{self._target.address} keeps gaining versions of {self._name}. Run the purge again.")
        shutil.rmtree(self._work, ignore_errors=True)
        files = sorted(self._files)
        self._target.discard_uploads(files)
        remaining = self._work_files().remove()
        old_copies = self._target.old_copies(files, erase=True)
        remaining += old_copies.remaining
        self._target.commit(partial(self._change_finishing, bool(remaining)))
        return replace(result, dry_run=False, old_copies=old_copies.erasable, remaining=remaining)

    def _contents_at(self, location: Location) -> _LocationContents | None:
        """Return the dataset's versions at a location, or None if it is a tag that has gone meanwhile.

        The names of the dataset's root files are also added to `_files`.
        """
        snapshot = location.snapshot(self._target)
        if snapshot is None:
            return None
        main_snapshot = self._target.snapshot()
        files = files_of(self._name, main_snapshot, snapshot)
        self._files.update(files)
        versions = list(versions_in(location, snapshot, files, read_catalogue(main_snapshot)))
        return _LocationContents(snapshot, files, versions)

    def _plan_purges(self, catalogue: Catalogue) -> list[str]:
        """Load the dataset's recorded purges, and add a new one for the requested keys if they name any sample.

        Return the requested keys that belong to an unfinished purge. That purge is taken up in place of a new one.
        """
        request = self._request
        self._purges = purges_of(catalogue, self._name)
        if not self._versions and not self._purges:
            raise no_such_archive(self._target, self._name, catalogue)
        # The keys of an unfinished purge are not looked up again: a build may have given them to other samples since.
        pending_hashes = {digest for purge in self._purges if purge.is_pending for digest in purge.hashes}
        resumed_keys = [key for key in request.keys if key_hash(key) in pending_hashes]
        new_keys = [key for key in request.keys if key_hash(key) not in pending_hashes]
        picked = pick(request.archive, new_keys, request.within, self._versions, self._purges)
        if picked:
            contents = purged_content(picked, self._versions, request.in_doubt)
            purge = Purge(frozenset(key_hash(sample.key) for sample in picked), contents, samples=0)
            if purge.id not in ids_of(self._purges):
                self._new_purge = purge
            self._purges.append(purge)
        return resumed_keys

    def _with_purged_samples(self, versions: Sequence[Version]) -> list[Version]:
        """Set each version's `purged`, and return the versions that hold any purged sample.

        The search is cached by the archive's identity, since the same archive may lie in several locations.
        """
        for version in versions:
            if version.info.identity not in self._purged:
                self._purged[version.info.identity] = purged_samples_in(version.address, self._purges)
            version.purged = self._purged[version.info.identity]
        return [version for version in versions if version.purged_keys]

    def _work_files(self) -> WorkFiles:
        """Return the work files of the dataset, and of each manifest that has built one of its versions."""
        builds = (version.entry.build for version in self._versions if version.entry)
        edits = [work_of_edits(self._target, file) for file in sorted(self._files)] if has_cache_folder() else []
        return WorkFiles(self._builds, {self._name, *(build.manifest for build in builds if build)}, edits)

    def _change_recording(self, snapshot: Snapshot) -> Change:
        """Return the change that adds the new purge to the catalogue as unfinished.

        It is empty if there is none to add.
        """
        catalogue = read_catalogue(snapshot)
        if not self._new_purge or self._new_purge.id in ids_of(purges_of(catalogue, self._name)):
            return Change("")
        samples = max(len(version.purged_keys) for version in self._versions)
        blank = Erasure(name=self._name, date=now(), samples=samples, hashes={}, finished=False)
        erasure = sealed_for(blank, self._new_purge, self._sealing_keys(samples))
        texts = texts_with(snapshot, {}, erasures=[*catalogue.erasures, erasure])
        return Change(f"Record a purge of {self._name}", texts=texts)

    def _sealing_keys(self, samples: int) -> list[Key | None]:
        """Return the encryption keys under which to seal the record of a purge of this many samples.

        A hash lets anyone test a guess, so the record is sealed with each encrypted version's key. If a plain version
        has shown every sample already, the result is `[None]`, for a record that anyone can read.
        """
        if any(not version.info.encrypted and len(version.purged_keys) == samples for version in self._versions):
            return [None]
        return [key_of_version(version) for version in self._versions if version.info.encrypted]

    def _change_finishing(self, copies_remain: bool, snapshot: Snapshot) -> Change:
        """Return the change that marks the purges that this run carried out as finished, and notes if copies remain."""

        def finished(erasure: Erasure) -> Erasure:
            if erasure.name == self._name and unseal_erasure(erasure).id in ids_of(self._purges):
                return replace(erasure, finished=True, copies_remain=copies_remain)
            return erasure

        before = read_catalogue(snapshot).erasures
        after = list(map(finished, before))
        texts = {} if after == before else texts_with(snapshot, {}, erasures=after)
        return Change(f"Finish a purge of {self._name}", texts=texts)

    def _clear(self, location: Location) -> bool:
        """Rewrite each version at a location that holds purged samples, and return whether there was any.

        Unused volumes, which cannot be searched, are removed, and reports that the purge took away are made again.
        """
        contents = self._contents_at(location)
        if contents is None:
            return False
        snapshot, files, versions = contents
        affected_versions = self._with_purged_samples(versions)
        needs_report = location == CURRENT and any(lacks_report(snapshot, file) for file in files)
        if affected_versions or needs_report or any(unused_volumes(snapshot, file) for file in files):
            with location.editing(self._target) as place:
                for version in affected_versions:
                    require_rewritable(version, snapshot)
                    self._replace_version(version, place)
                for file in files:
                    remove_unused_volumes(place, file)
                    restore_report(place, file)
        return bool(affected_versions)

    def _replace_version(self, version: Version, place: Writable) -> None:
        """Commit to `place` a copy of the version without its purged samples, and read it back.

        In a folder, an archive that was rewritten already under another name is hard-linked, and not written again.
        """
        file = version.file
        location = version.location
        work = self._work / version.info.identity
        rewritten = self._linkable.get(version.info.identity) or self._rewritten_earlier(version)
        if rewritten:
            link(rewritten, place, file)
        else:
            rewritten = rewrite(version, place, work, self._workers, self._on_progress)
        entry = purged_entry(version.entry, rewritten.entry) if version.entry else rewritten.entry
        root = Upload(file, rewritten.root, entry.sha256, may_link=True)
        place.upload(root)
        if location.kind == "tag" and version.entry:
            # The release's record is updated first. Once the tag has changed, a repeated purge could not tell that
            # the change was our doing.
            self._target.commit(partial(note_in_release, version, entry))
        snapshot = place.commit(partial(replace_version, version, entry, root))
        read_back(place, snapshot, file, entry, key_of_version(version))
        if not self._target.remote:
            self._linkable[version.info.identity] = Rewritten(Path(snapshot.address(file)), rewritten.entry)
        shutil.rmtree(work, ignore_errors=True)

    def _rewritten_earlier(self, version: Version) -> Rewritten | None:
        """Return another version that a killed run has rewritten from the same bytes, so that it can be hard-linked.

        Return None if there is none, or if the target is not a folder.
        """
        if self._target.remote or not version.entry:
            return None
        for other in self._versions:
            has_remaining_samples = not other.purged_keys and other.info.samples == version.info.samples - len(
                version.purged_keys
            )
            entry = other.entry
            if has_remaining_samples and entry and entry.purged and version.entry.sha256 in entry.purged.was:
                return Rewritten(Path(other.address), entry)
        return None
