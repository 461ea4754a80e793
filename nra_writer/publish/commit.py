"""Making archives visible at a target.

The data is uploaded first. Then one commit adds the root files, the catalogue and the card, and the archives are read
back.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from nra_reader.errors import NraError, PublishError, TransientError
from nra_reader.format.keys import Key
from nra_reader.storage import volume_folder
from nra_reader.verification.verifier import verify
from nra_writer.publish.catalogue.copies import with_stale_flags
from nra_writer.publish.catalogue.erasures import dataset_of, require_purges_honoured, resealed_with
from nra_writer.publish.catalogue.inventory import file_mismatches, has_file, read_catalogue
from nra_writer.publish.catalogue.schema import CatalogueEntry, ReleaseRecord
from nra_writer.publish.catalogue.texts import texts_with
from nra_writer.publish.guards import Guards, check_ahead
from nra_writer.publish.keeping import expire_versions, keep_replaced
from nra_writer.publish.targets.base import MAX_FILES_A_COMMIT, Change, Snapshot, Target, Upload, Writable, report_name
from nra_writer.publish.volumes import volumes_in


class PendingArchive(Struct):
    """A verified archive on its way to a target, which has its volumes already."""

    entry: CatalogueEntry
    guards: Guards
    # The local root file, or None when the target has the root file too.
    root: Path | None
    key: Key | None
    # For how many seconds the version that this archive replaces is kept.
    keep: float
    # Whether a folder target may hard-link the root file instead of copying it.
    may_link: bool = False
    # The ids of the purges whose samples the archive is known not to hold.
    purges: frozenset[str] = frozenset()
    # For an edit: the name under which the root file that it replaces stays among the volumes, if it does.
    old_root_name: str = ""
    # For an edit: the names of the files that it has not written. They are not hashed again.
    trusted: frozenset[str] = frozenset()

    @property
    def file(self) -> str:
        return self.guards.file


class CommitResult(Struct):
    """The target's files after a commit, and the catalogue entry of each archive in that commit."""

    snapshot: Snapshot
    entries: dict[str, CatalogueEntry]
    # The archives whose bytes the target did not list before.
    new: set[str]


def commit_archives(
    target: Target, batch: Sequence[PendingArchive], title: str, record: ReleaseRecord | None = None
) -> CommitResult:
    """Publish all of the archives in one commit, or none of them. It is safe to repeat after a kill.

    `record` is the release that they belong to, if any. After the commit, superseded volumes are removed, each archive
    is read back, and its expired versions are removed.
    """
    commit = _Commit(target, batch, title, record)
    # Working out the change once ahead runs the guards before any byte is sent, and lets the long uploads happen
    # outside of the commit.
    uploads = check_ahead(target, commit.change).uploads
    for upload in uploads:
        target.upload(upload)
    new = {upload.path for upload in uploads} | commit.unlisted
    snapshot = target.commit(commit.change)
    while commit.superseded:
        snapshot = target.commit(commit.remove_superseded)
        del commit.superseded[:MAX_FILES_A_COMMIT]
    for pending in batch:
        read_back(target, snapshot, pending.file, pending.entry, pending.key, pending.trusted)
        expire_versions(target, pending.file, pending.keep)
    return CommitResult(snapshot, commit.entries, new)


class _Commit:
    """Works out the change that publishes a batch of archives, anew for each snapshot that the target offers."""

    def __init__(
        self, target: Target, batch: Sequence[PendingArchive], title: str, record: ReleaseRecord | None
    ) -> None:
        self._target = target
        self._batch = batch
        self._title = title
        self._record = record
        # Each call of `change` sets the next three. They are the batch's catalogue entries, the archives whose bytes
        # the catalogue did not list, and the paths of the superseded volumes that did not fit in the commit.
        self.entries: dict[str, CatalogueEntry] = {}
        self.unlisted: set[str] = set()
        self.superseded: list[str] = []

    def change(self, snapshot: Snapshot) -> Change:
        """Return the change that publishes the batch on top of `snapshot`, or raise if a guard refuses an archive.

        The change adds the root files, rewrites the catalogue and the card, and removes as many superseded volumes as
        fit in one commit. It is empty if all of that has happened already.
        """
        tags = self._target.tags() if self._record else []
        if self._record and self._record.tag in tags:
            raise PublishError(f"{self._target.address}: {self._record.tag} was made meanwhile, and a tag never moves.")
        catalogue = read_catalogue(snapshot)
        change = Change(self._title)
        self.unlisted = set()
        erasures = catalogue.erasures
        superseded = []
        kept_versions = {}
        for pending in self._batch:
            file = pending.file
            old = catalogue.archives.get(file)
            entry = self.entries[file] = _entry_to_keep(old, pending.entry)
            root_is_in_place = has_file(snapshot, file, entry.size, entry.sha256)

            pending.guards.check_audience(snapshot)
            require_purges_honoured(catalogue, dataset_of(file, entry), pending.purges, pending.key, file)
            erasures = resealed_with(erasures, dataset_of(file, entry), pending.key)
            if old is None or old.sha256 != entry.sha256:
                self.unlisted.add(file)
                pending.guards.check_order(snapshot, old)
                # An unlisted file with these very bytes is only added to the catalogue, which replaces nothing.
                if old or not root_is_in_place:
                    pending.guards.check_succession(snapshot, old, entry.key_fingerprint, entry.build)
                    pending.guards.check_samples(snapshot, old, entry.counts.samples)
                    pending.guards.check_edits(snapshot, old, entry.edits or [])
            keeps_old_root = bool(pending.old_root_name) and not root_is_in_place
            if keeps_old_root:
                change.copies.append((file, f"{volume_folder(file)}/{pending.old_root_name}"))
            require_volumes(snapshot, file, entry, pending.trusted, [path for _, path in change.copies])

            needed_paths = entry.files(file)
            superseded += [path for path in volumes_in(snapshot, file) if path not in needed_paths]
            if not root_is_in_place:
                if pending.root is None:
                    raise TransientError(f"{snapshot.address(file)} was replaced meanwhile. Run it again.")
                change.uploads.append(Upload(file, pending.root, entry.sha256, pending.may_link))
                if file in self.unlisted and file in snapshot.sizes() and not keeps_old_root:
                    kept_versions[file] = keep_replaced(
                        change, snapshot, catalogue, file, entry.key_fingerprint, pending.keep
                    )
            if old and old.report and not entry.report and report_name(file) in snapshot.sizes():
                change.removals.append(report_name(file))

        encryption_keys = {pending.file: pending.key for pending in self._batch}
        entries = with_stale_flags(catalogue, self.entries, encryption_keys)
        self.entries = {file: entries[file] for file in self.entries}
        changed_entries = {file: entry for file, entry in entries.items() if entry != catalogue.archives.get(file)}
        change.texts = texts_with(snapshot, changed_entries, self._record, tags, erasures=erasures, kept=kept_versions)
        room = max(0, MAX_FILES_A_COMMIT - len(change))
        change.removals += superseded[:room]
        self.superseded = superseded[room:]
        return change

    def remove_superseded(self, snapshot: Snapshot) -> Change:
        """Return the change that removes the next batch of the superseded volumes that did not fit in the commit.

        A volume is left alone if it is gone already, or if a later publisher's catalogue lists it again.
        """
        listed_paths = {path for file, entry in read_catalogue(snapshot).archives.items() for path in entry.files(file)}
        paths = [path for path in self.superseded[:MAX_FILES_A_COMMIT] if path not in listed_paths]
        folders = {path.partition("/")[0] for path in paths}
        existing_paths = {f"{folder}/{name}" for folder in folders for name in snapshot.sizes(folder)}
        return Change("Remove superseded volumes", removals=[path for path in paths if path in existing_paths])


def _entry_to_keep(old: CatalogueEntry | None, new: CatalogueEntry) -> CatalogueEntry:
    """Return the entry that the catalogue should list: `new`, with parts of `old` if the bytes are the same.

    Publishing the same bytes from the same recipe then leaves the entry unchanged, and so makes no commit.
    """
    if old is None or old.sha256 != new.sha256:
        return new
    if new.build is None:
        return old
    build = old.build if old.build and old.build.recipe == new.build.recipe else new.build
    return replace(new, published=old.published, listed=old.listed, report=old.report, build=build)


def require_volumes(
    snapshot: Snapshot, file: str, entry: CatalogueEntry, trusted: Collection[str] = (), to_come: Collection[str] = ()
) -> None:
    """Raise unless the target has each of the entry's volumes but the paths `to_come`, with its size and SHA-256."""
    volumes = {path: expected for path, expected in entry.files(file).items() if path != file and path not in to_come}
    for path, mismatch in _mismatches(snapshot, volumes, trusted).items():
        if mismatch == "is missing":
            raise TransientError(f"{snapshot.address(path)} is missing, so {file} is not published. Run it again.")
        raise PublishError(
            f"{snapshot.address(path)} {mismatch}, so {file} is not published. Delete it and run it again."
        )


def _mismatches(snapshot: Snapshot, files: Mapping[str, tuple[int, str]], trusted: Collection[str]) -> dict[str, str]:
    """Return what is wrong with each of these files, by path. Those of the `trusted` names are judged by size alone."""
    to_hash = {path: expected for path, expected in files.items() if path.rpartition("/")[2] not in trusted}
    return file_mismatches(snapshot, files, hashes=False) | file_mismatches(snapshot, to_hash)


def read_back(
    target: Writable,
    snapshot: Snapshot,
    file: str,
    entry: CatalogueEntry,
    key: Key | None,
    trusted: Collection[str] = (),
) -> None:
    """Check a committed archive as a reader gets it: each file's hash, and a sample of its blocks.

    Raise PublishError if it is damaged, unless the failure comes from another publisher having replaced it since.
    """
    try:
        mismatches = _mismatches(snapshot, entry.files(file), trusted)
        problems = [f"{path} {mismatch}" for path, mismatch in mismatches.items()]
        if not problems:
            problems = verify(snapshot.address(file), "sample", key=key).problems
    except TransientError:
        raise
    except NraError as error:
        problems = [str(error)]
    if problems:
        # A snapshot of a folder or a bucket is not pinned to a commit, so it may show a later publisher's version.
        latest_entry = read_catalogue(target.snapshot()).archives.get(file)
        causes = "; ".join(problems[:3]).rstrip(".")
        if snapshot.commit or latest_entry is None or latest_entry.sha256 == entry.sha256:
            raise PublishError(
                f"{snapshot.address(file)} was committed, but does not read back: {causes}. "
                "The work is kept: run it again, then run the audit."
            )
