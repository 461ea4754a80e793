"""Checking again what a target holds, against its catalogue and the catalogue of each of its releases."""

import copy
from contextlib import closing

from msgspec import Struct, field

from nra_reader.errors import EncryptionKeyError, NraError, PublishError, TransientError
from nra_reader.format.head import Head
from nra_reader.progress import OnProgress, ignore_progress
from nra_reader.reading.opening import read_head
from nra_reader.storage import open_storage
from nra_reader.units import counted
from nra_reader.verification.verifier import Level, verify
from nra_writer.publish.catalogue.copies import describe_stale, is_stale
from nra_writer.publish.catalogue.erasures import dataset_of, purged_samples_in, purges_of
from nra_writer.publish.catalogue.inventory import file_mismatches, read_catalogue
from nra_writer.publish.catalogue.schema import Catalogue, CatalogueEntry, ReleaseRecord
from nra_writer.publish.targets.base import CATALOGUE, Snapshot, Target

_PURGE_AGAIN = "Run that purge again"


class Audit(Struct):
    """The result of an audit: which archives were checked, and what is wrong with them."""

    target: str
    level: Level
    ok: bool = True
    # Each archive that was checked. An archive under a tag is listed as `TAG/FILE`.
    archives: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    # What could not be checked, for example because an encryption key is missing.
    unchecked: list[str] = field(default_factory=list)
    # Plain copies that are intact, but older than their encrypted archives.
    stale: list[str] = field(default_factory=list)
    # Released archives that a purge has altered, and that have not changed since that purge.
    purged: list[str] = field(default_factory=list)

    def require(self) -> None:
        """Raise PublishError, with the whole report as its message, if the audit found a problem."""
        if not self.ok:
            raise PublishError(str(self))

    def __str__(self) -> str:
        verdict = "all is well" if self.ok else counted(len(self.problems), "problem")
        if self.ok and not self.archives:
            return f"Nothing is published in {self.target}, so nothing was audited. Check the address, or its mount."
        lines = [f"Audited {counted(len(self.archives), 'archive')} in {self.target} at level {self.level}: {verdict}."]
        lines += [f"  {problem}" for problem in self.problems]
        lines += [f"  Not checked: {note}" for note in self.unchecked]
        lines += [f"  {describe_stale(file)}" for file in self.stale]
        lines += [f"  {note}" for note in self.purged]
        is_damaged = any(not problem.endswith(_PURGE_AGAIN) for problem in self.problems)
        if is_damaged:
            lines.append("Delete each damaged file, then build its archive again. Restore a tag's files from a backup.")
        return "\n".join(lines)


def audit(target: Target, level: Level = "sample", *, on_progress: OnProgress = ignore_progress) -> Audit:
    """Check every archive and release in a target against its catalogue, and return what was found.

    It compares the SHA-256 of every file, and runs `verify` at `level` once for each distinct archive. Damage is
    reported in the result, and not raised.
    """
    # A folder target caches the hashes of files that it has published. A copy starts with an empty cache.
    auditor = _Auditor(copy.copy(target), Audit(target.address, level), on_progress)
    return auditor.run()


class _Auditor:
    """One audit in progress, which collects its findings in an `Audit`."""

    def __init__(self, target: Target, result: Audit, on_progress: OnProgress) -> None:
        self._target = target
        self._result = result
        self._on_progress = on_progress
        # The file name, SHA-256, encryption flag and key fingerprint of each archive that was verified already.
        self._verified: set[tuple[str, str, bool, str | None]] = set()
        self._current_catalogue = Catalogue()

    def run(self) -> Audit:
        """Check the target's purges, its current archives and each of its releases, and return the result."""
        result = self._result
        snapshot = self._target.snapshot()
        catalogue = self._current_catalogue = self._read_catalogue(snapshot)
        self._check_purges(catalogue)
        if CATALOGUE not in snapshot.sizes() and any(name.endswith(".nra") for name in snapshot.sizes()):
            result.problems.append(f"{CATALOGUE} is missing, so the archives there cannot be checked")
        for file, entry in catalogue.archives.items():
            problems = self._check_archive(snapshot, "", file, entry)
            # A folder may be published to while it is read, and that race must not be reported as damage.
            if problems and self._was_replaced(file, entry):
                result.unchecked.append(f"{file}: it was replaced during the audit")
            else:
                result.problems += problems
        result.stale = [file for file in catalogue.archives if is_stale(catalogue, file)]
        for record in catalogue.releases:
            self._check_release(record)
        result.ok = not result.problems
        return result

    def _check_purges(self, catalogue: Catalogue) -> None:
        """Record a problem for each purge that did not finish, and then for each that left copies behind."""
        problems = self._result.problems
        for erasure in catalogue.erasures:
            if not erasure.finished:
                problems.append(f"The purge of {erasure.name} on {erasure.date} did not finish. {_PURGE_AGAIN}")
        for erasure in catalogue.erasures:
            if erasure.finished and erasure.copies_remain:
                problems.append(
                    f"The purge of {erasure.name} on {erasure.date} could not reach every copy. {_PURGE_AGAIN}"
                )

    def _was_replaced(self, file: str, entry: CatalogueEntry) -> bool:
        """Return whether the latest catalogue lists `file` with another entry than the one that was checked."""
        latest_entry = self._read_catalogue(self._target.snapshot()).archives.get(file)
        return latest_entry is not None and latest_entry != entry

    def _check_release(self, record: ReleaseRecord) -> None:
        """Check that a release's tag exists and holds the archives that the release's record lists, undamaged."""
        tag = record.tag
        problems = self._result.problems
        tagged = self._target.tagged(tag)
        if tagged is None:
            problems.append(f"The release {tag} has no tag: it was deleted or cut short. Release {record.name} again")
            return
        entries = self._read_catalogue(tagged).archives
        for file, released in record.archives.items():
            if file in entries and entries[file].sha256 == released.sha256:
                problems += self._check_archive(tagged, f"{tag}/", file, entries[file])
                purged = released.purged
                if purged:
                    erased = counted(purged.samples, "sample")
                    self._result.purged.append(f"{tag}/{file} was altered by a purge on {purged.date[:10]}: {erased}.")
            elif file in entries and released.purged and entries[file].sha256 in released.purged.was:
                problems.append(f"{tag}/{file} is still as it was before a purge. {_PURGE_AGAIN}")
            else:
                problems.append(
                    f"{tag}/{file} is not what was released: the tag has moved, or its catalogue has changed"
                )

    def _read_catalogue(self, snapshot: Snapshot) -> Catalogue:
        """Return the snapshot's catalogue. If it is unreadable, record that as a problem and return an empty one."""
        try:
            return read_catalogue(snapshot)
        except PublishError as error:
            self._result.problems.append(str(error))
            return Catalogue()

    def _check_archive(self, snapshot: Snapshot, prefix: str, file: str, entry: CatalogueEntry) -> list[str]:
        """Return the problems of one archive: wrong sizes or hashes, a wrong key, damaged blocks or purged samples.

        `prefix` is `TAG/` for an archive under a tag, and empty otherwise. A missing encryption key is no problem: the
        archive is then noted as unchecked.
        """
        self._result.archives.append(prefix + file)
        address = snapshot.address(file)
        try:
            mismatches = file_mismatches(snapshot, entry.files(file))
            if mismatches:
                return [f"{prefix}{path} {mismatch}" for path, mismatch in mismatches.items()]
            # The file's name and its entry each state whether it is encrypted, so the same bytes may pass under one
            # name or entry and fail under another. The hash alone is therefore not enough to skip an archive.
            claim = (file, entry.sha256, entry.encrypted, entry.key_fingerprint)
            if claim in self._verified:
                return []
            self._verified.add(claim)
            key_problem = _key_mismatch(address, entry)
            if key_problem:
                return [f"{prefix}{file} {key_problem}"]
            verification = verify(address, self._result.level, on_progress=self._on_progress)
            if not verification.problems:
                purged_samples = self._count_purged_samples(address, dataset_of(file, entry))
                if purged_samples:
                    return [f"{prefix}{file} holds {counted(purged_samples, 'purged sample')}. {_PURGE_AGAIN}"]
        except TransientError:
            raise
        except EncryptionKeyError as error:
            self._result.unchecked.append(f"{prefix}{file}: {error}")
            return []
        except NraError as error:
            return [f"{prefix}{file}: {error}"]
        if verification.key_missing:
            self._result.unchecked.append(f"{prefix}{file}: {verification.unchecked[0]}")
        return [f"{prefix}{file}: {problem}" for problem in verification.problems]

    def _count_purged_samples(self, address: str, dataset: str) -> int:
        """Return how many samples that were purged from the dataset are in the archive at `address`.

        An older nra-pipeline that does not know about purges builds such samples in again.
        """
        return len(purged_samples_in(address, purges_of(self._current_catalogue, dataset)))


def _key_mismatch(address: str, entry: CatalogueEntry) -> str | None:
    """Describe how the archive's encryption key differs from the one that its entry states, or return None.

    Hashes do not catch this: whoever can swap a file can put its hash in the catalogue too, and a plain archive
    verifies under any key.
    """
    with closing(open_storage(address)) as storage:
        head, _ = read_head(storage)
    fingerprint = head.key_fingerprint if isinstance(head, Head) else None
    if entry.encrypted and not fingerprint:
        return "is not encrypted, though the catalogue says so: it may have been swapped for another"
    if fingerprint and fingerprint != entry.key_fingerprint:
        return f"has the key {fingerprint}, and the catalogue says {entry.key_fingerprint or 'that it is plain'}"
    return None
