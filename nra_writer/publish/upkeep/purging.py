"""Erasing samples from every version that a target holds.

The erasure is recorded first, so that no build brings the samples back. Then each version is replaced by a commit of
its own. A repeated purge keeps no notes: it looks for what the catalogue has on record, and does what is left.
"""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from nra_reader.errors import TransientError, UsageError, explain_os_error
from nra_reader.format.keys import Key
from nra_reader.progress import OnProgress, ignore_progress
from nra_writer.net import telemetry
from nra_writer.pipeline.erased import key_hash
from nra_writer.pipeline.state.places import locked
from nra_writer.publish.builds import check_files
from nra_writer.publish.catalogue.entries import now
from nra_writer.publish.catalogue.erasures import (
    Purge,
    dataset_of,
    ids_of,
    opened,
    purged_keys_in,
    purges_of,
    sealed_for,
)
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.catalogue.schema import Catalogue, Erasure
from nra_writer.publish.catalogue.texts import texts_with
from nra_writer.publish.commit import read_back
from nra_writer.publish.targets.base import Change, Snapshot, Target, Upload, Writable, report_name
from nra_writer.publish.upkeep.marking import InDoubt, purged_content
from nra_writer.publish.upkeep.picking import pick
from nra_writer.publish.upkeep.purge_commits import (
    lacks_report,
    note_in_release,
    replace_version,
    require_fit,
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
from nra_writer.publish.volumes import sweep, unused_volumes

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
    files, entries = files_named(name), check_files(target.snapshot()).archives
    dataset = dataset_of(name, next((entries[file] for file in files if file in entries), None))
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
    archive: str
    keys: list[str]
    within: Sequence[str]
    in_doubt: InDoubt


class _Purge:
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
        self._name, self._request, self._target = name, request, target
        self._work, self._builds = work / "versions", builds
        self._workers, self._on_progress = workers, on_progress
        self._versions: list[Version] = []
        # The dataset's root files, in any place.
        self._files: set[str] = set()
        # Every purge of the dataset is carried out, and `_new` is the one that has yet to be recorded.
        self._purges: list[Purge] = []
        self._new: Purge | None = None
        # The keys of the purged samples in each archive, by its identity.
        self._held: dict[str, list[str]] = {}
        # What each archive became, by its identity, where it can be linked to.
        self._linkable: dict[str, Rewritten] = {}

    def preview(self) -> PurgeResult:
        """Whatever can be refused is refused here, before anything changes."""
        top = self._target.snapshot()
        found = [(location, *there) for location in locations(self._target) for there in self._versions_at(location)]
        self._versions = [version for *_, versions in found for version in versions]
        resumed = self._decide(read_catalogue(top))
        unused, reports, tags, replaced = [], [], [], []
        for location, snapshot, files, versions in found:
            holding = self._holding(versions)
            unused_here = [location.path(path) for file in files for path in unused_volumes(snapshot, file)]
            unused += unused_here
            if location.kind == "tag" and (unused_here or holding):
                tags.append(location.name)
            for version in holding:
                require_fit(version, snapshot)
                replaced.append(PurgedVersion(version.path, version.held, version.info.archive_bytes))
                if version.entry and version.entry.report:
                    reports.append(location.path(report_name(version.file)))
        old = self._target.old_copies(sorted(self._files))
        superseded = [f"{one.path} as it is now" for one in replaced] if old.are_kept else []
        return PurgeResult(
            name=self._name,
            target=self._target.address,
            dry_run=True,
            keys=self._request.keys,
            resumed=resumed,
            versions=replaced,
            releases=tags,
            reports=reports,
            unused_volumes=unused,
            work_files=self._work_files().listed(),
            old_copies=[*old.erasable, *superseded],
            remaining=old.remaining,
            out_of_reach=out_of_reach(self._target, top),
        )

    def run(self) -> PurgeResult:
        self._target.recover()
        result = self.preview()
        self._target.commit(self._recording)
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
        old = self._target.old_copies(files, erase=True)
        remaining += old.remaining
        self._target.commit(partial(self._finishing, bool(remaining)))
        return replace(result, dry_run=False, old_copies=old.erasable, remaining=remaining)

    def _versions_at(self, location: Location) -> Iterator[tuple[Snapshot, list[str], list[Version]]]:
        """Nothing, if the tag has gone meanwhile."""
        if snapshot := location.snapshot(self._target):
            top = self._target.snapshot()
            files = files_of(self._name, top, snapshot)
            self._files.update(files)
            yield snapshot, files, list(versions_in(location, snapshot, files, read_catalogue(top)))

    def _decide(self, catalogue: Catalogue) -> list[str]:
        """Work out the new purge, if there is one. Return the keys that belong to an unfinished one instead."""
        request = self._request
        self._purges = purges_of(catalogue, self._name)
        if not self._versions and not self._purges:
            raise no_such_archive(self._target, self._name, catalogue)
        # A build may have given such a key to another sample since.
        pending = {one for purge in self._purges if purge.is_pending for one in purge.hashes}
        resumed = [key for key in request.keys if key_hash(key) in pending]
        keys = [key for key in request.keys if key_hash(key) not in pending]
        if picked := pick(request.archive, keys, request.within, self._versions, self._purges):
            contents = purged_content(picked, self._versions, request.in_doubt)
            new = Purge(frozenset(key_hash(sample.key) for sample in picked), contents, samples=0)
            if new.id not in ids_of(self._purges):
                self._new = new
            self._purges.append(new)
        return resumed

    def _holding(self, versions: Sequence[Version]) -> list[Version]:
        for version in versions:
            if version.info.identity not in self._held:
                self._held[version.info.identity] = purged_keys_in(version.address, self._purges)
            version.held = self._held[version.info.identity]
        return [version for version in versions if version.held]

    def _work_files(self) -> WorkFiles:
        builds = (version.entry.build for version in self._versions if version.entry)
        return WorkFiles(self._builds, {self._name, *(build.manifest for build in builds if build)})

    def _recording(self, snapshot: Snapshot) -> Change:
        catalogue = read_catalogue(snapshot)
        if not self._new or self._new.id in ids_of(purges_of(catalogue, self._name)):
            return Change("")
        samples = max(len(version.held) for version in self._versions)
        blank = Erasure(name=self._name, date=now(), samples=samples, hashes={}, finished=False)
        erasure = sealed_for(blank, self._new, self._sealing_keys(samples))
        texts = texts_with(snapshot, {}, erasures=[*catalogue.erasures, erasure])
        return Change(f"Record a purge of {self._name}", texts=texts)

    def _sealing_keys(self, samples: int) -> list[Key | None]:
        """A hash lets anyone test a guess, so it is sealed unless a plain version has shown every sample already."""
        if any(not version.info.encrypted and len(version.held) == samples for version in self._versions):
            return [None]
        return [key_of_version(version) for version in self._versions if version.info.encrypted]

    def _finishing(self, copies_remain: bool, snapshot: Snapshot) -> Change:
        def finished(erasure: Erasure) -> Erasure:
            if erasure.name == self._name and opened(erasure).id in ids_of(self._purges):
                return replace(erasure, finished=True, copies_remain=copies_remain)
            return erasure

        before = read_catalogue(snapshot).erasures
        after = list(map(finished, before))
        texts = {} if after == before else texts_with(snapshot, {}, erasures=after)
        return Change(f"Finish a purge of {self._name}", texts=texts)

    def _clear(self, location: Location) -> bool:
        """Whether any version there had to be replaced."""
        for snapshot, files, versions in self._versions_at(location):
            holding = self._holding(versions)
            unreported = location == CURRENT and any(lacks_report(snapshot, file) for file in files)
            if holding or unreported or any(unused_volumes(snapshot, file) for file in files):
                with location.editing(self._target) as place:
                    for version in holding:
                        require_fit(version, snapshot)
                        self._replace(version, place)
                    for file in files:
                        sweep(place, file)
                        restore_report(place, file)
            return bool(holding)
        return False

    def _replace(self, version: Version, place: Writable) -> None:
        file, location, work = version.file, version.location, self._work / version.info.identity
        if new := self._linkable.get(version.info.identity) or self._made_earlier(version):
            link(new, place, file)
        else:
            new = rewrite(version, place, work, self._workers, self._on_progress)
        entry = purged_entry(version.entry, new.entry) if version.entry else new.entry
        root = Upload(file, new.root, entry.sha256, may_link=True)
        place.upload(root)
        if location.kind == "tag" and version.entry:
            # The record comes first: once the tag has changed, a repeated purge could not tell that it was our doing.
            self._target.commit(partial(note_in_release, version, entry))
        after = place.commit(partial(replace_version, version, entry, root))
        read_back(place, after, file, entry, key_of_version(version))
        if not self._target.remote:
            self._linkable[version.info.identity] = Rewritten(Path(after.address(file)), new.entry)
        shutil.rmtree(work, ignore_errors=True)

    def _made_earlier(self, version: Version) -> Rewritten | None:
        """What a killed run made of the same bytes, if it can be linked to."""
        if self._target.remote or not version.entry:
            return None
        for other in self._versions:
            has_the_rest = not other.held and other.info.samples == version.info.samples - len(version.held)
            if has_the_rest and (entry := other.entry) and entry.purged and version.entry.sha256 in entry.purged.was:
                return Rewritten(Path(other.address), entry)
        return None
