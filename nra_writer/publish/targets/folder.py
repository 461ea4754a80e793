"""A folder as a target.

Each file is staged under a hidden name beside its place, and takes that place by a rename. A commit holds a file lock,
and lists its renames in a write-ahead journal first, so that whoever comes next can replay a commit that was killed.
"""

import hashlib
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Annotated

import msgspec
from filelock import FileLock

from nra_reader.errors import PublishError, TransientError, explain_os_error
from nra_reader.files import PARTIAL_SUFFIX, move_into_place, sha256_of, sync_folder, write_whole
from nra_reader.limits import MiB
from nra_reader.storage import volume_folder
from nra_reader.storage.base import PREVIOUS
from nra_writer.publish.targets.base import (
    CATALOGUE,
    Change,
    OldCopies,
    Repo,
    Snapshot,
    Upload,
    VersionToKeep,
    Writable,
)
from nra_writer.publish.targets.subfolder import Subfolder

_STATE = ".nra-pipeline"
_STAGED = ".staged"
# As on the Hub, an upload that no commit names is collected after two days.
_STAGED_SECONDS = 2 * 86400

# Paths must have this form, so that no journal can name a file outside its folder.
_Inside = Annotated[str, msgspec.Meta(pattern=r"^(\w[\w.-]*/){0,2}\.?\w[\w.-]*\Z")]


class _Journal(msgspec.Struct):
    """The steps of one commit. Each rename is a pair of a staged path and a final path."""

    renames: list[tuple[_Inside, _Inside]]
    removals: list[_Inside]


class _Hashes:
    """A cache of files' SHA-256, whose cache key is the inode with its size and modification time.

    One publish meets a file under several names: staged, in place and under its tag. The cache lets it be read once.
    """

    def __init__(self) -> None:
        self._cache: dict[tuple[int, ...], str] = {}

    def of(self, path: Path) -> str:
        """Return the file's SHA-256, from the cache unless the file has changed."""
        status = path.stat()
        cache_key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        if cache_key not in self._cache:
            self._cache[cache_key] = sha256_of(path)
        return self._cache[cache_key]


class FolderSnapshot:
    """The files in a folder. Nothing is frozen: each call sees the folder as it is then."""

    commit: str | None = None
    repo: Repo | None = None

    def __init__(self, folder: Path, hashes: _Hashes) -> None:
        self._folder = folder
        self._hashes = hashes

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Return the size of each file directly in `folder`, by name, leaving out hidden and vanished files."""
        sizes = {}
        with (
            _explaining_os_errors(),
            suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(self._folder / folder) as entries,
        ):
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.is_file() and not entry.name.startswith("."):
                        sizes[entry.name] = entry.stat().st_size
        return sizes

    def sha256(self, path: str) -> str:
        with _explaining_os_errors():
            return self._hashes.of(self._folder / path)

    def read(self, path: str) -> bytes:
        with _explaining_os_errors():
            return (self._folder / path).read_bytes()

    def address(self, path: str) -> str:
        return str(self._folder / path)

    def is_public(self, file: str) -> bool:
        return False


class FolderTarget:
    """A local or mounted folder as a `Target`."""

    remote = False
    commit_interval = 0.0

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._state = self._folder / _STATE
        self._journal = self._state / "journal.json"
        self._hashes = _Hashes()
        self.address = str(self._folder)

    def __reduce__(self) -> tuple[type["FolderTarget"], tuple[Path]]:
        """Pickle or copy the target as its path alone, so that the new one starts with an empty cache of hashes."""
        return FolderTarget, (self._folder,)

    def check_access(self, *, create: bool) -> None:
        """Raise unless the folder, or its nearest parent that exists, is writable.

        With `create`, make it and try a write.
        """
        nearest = next(folder for folder in (self._folder, *self._folder.parents) if os.path.lexists(folder))
        if not nearest.is_dir():
            raise PublishError(f"{nearest} is not a folder, so nothing can go to {self.address}. Name another target.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise PublishError(f"{nearest} cannot be written to. Change its permissions, or name another target.")
        if create:
            with self._locked():
                # Only a real write finds a full disk, or a share that refuses one.
                write_whole(self._state / "probe", b"probe")
                (self._state / "probe").unlink()

    def snapshot(self) -> FolderSnapshot:
        """Return a view of the files, after waiting for any commit under way or replaying one that was killed."""
        if self._journal.exists():
            # Taking the lock replays the journal.
            with self._locked():
                pass
        return FolderSnapshot(self._folder, self._hashes)

    def upload(self, upload: Upload) -> None:
        with _explaining_os_errors():
            self._stage(upload)

    def commit(self, decide: Callable[[Snapshot], Change]) -> FolderSnapshot:
        """Make the change that `decide` works out, under the commit lock, and return a view of the files.

        The new files are staged, the journal is written, and then its renames and removals are made. Once the journal
        exists, the commit survives a kill.
        """
        with self._locked():
            snapshot = self.snapshot()
            change = decide(snapshot)
            if change:
                # All that can fail for want of room comes before the journal.
                renames = [(self._stage(upload), upload.path) for upload in change.uploads]
                for path, text in change.texts.items():
                    staged = self._staged_name(path, "")
                    write_whole(self._folder / staged, text)
                    renames.append((staged, path))
                for version in change.replaced:
                    self._keep_version(version)
                for path, second_path in change.copies:
                    _link_or_copy(self._folder / path, self._folder / second_path)
                write_whole(self._journal, msgspec.json.encode(_Journal(renames, change.removals)))
                self._follow_journal()
                for folder in {(self._folder / path).parent for _, path in renames}:
                    _collect_abandoned(folder, _STAGED_SECONDS)
            return snapshot

    def tags(self) -> list[str]:
        """Return the sorted names of the subfolders that are tags, which are those with a catalogue of their own."""
        with _explaining_os_errors():
            folders = (path.parent for path in self._folder.glob(f"*/{CATALOGUE}"))
            # A target inside this one is not a tag of it.
            return sorted(folder.name for folder in folders if not (folder / _STATE).exists())

    def tagged(self, tag: str) -> FolderSnapshot | None:
        return FolderSnapshot(self._folder / tag, self._hashes) if os.path.lexists(self._folder / tag) else None

    def tag(self, tag: str, snapshot: Snapshot, files: Mapping[str, str], texts: Mapping[str, bytes]) -> None:
        """Make the tag's folder, with hard links to `files` (or copies) and with the new `texts`.

        The folder is filled aside and renamed, so it appears whole. `files` has each path's SHA-256, so that a file
        which another publisher has replaced is not tagged.
        """
        with self._locked():
            if self.tagged(tag):
                raise PublishError(f"{self._folder / tag} was made meanwhile, and a tag never moves. Choose another.")
            staged_folder = self._state / "tag"
            shutil.rmtree(staged_folder, ignore_errors=True)
            for path, sha256 in files.items():
                if not (self._folder / path).is_file() or snapshot.sha256(path) != sha256:
                    raise TransientError(f"{self._folder / path} was replaced before it was tagged. Release it again.")
                _link_or_copy(self._folder / path, staged_folder / path)
            for path, text in texts.items():
                write_whole(staged_folder / path, text)
            move_into_place(staged_folder, self._folder / tag)

    def editing(self, tag: str) -> AbstractContextManager[Writable]:
        return nullcontext(Subfolder(self, tag))

    def recover(self) -> None:
        """Replay a commit that was killed, which taking a snapshot does."""
        self.snapshot()

    def discard_uploads(self, roots: Sequence[str]) -> None:
        """Delete a half-made tag, and every staged file in the folders where these archives' files may be staged."""
        # A staged name does not tell whose file it is, so other publishers' files go too. Their commits stage them
        # again.
        with self._locked(), FileLock(self._state / "copy.lock"):
            shutil.rmtree(self._state / "tag", ignore_errors=True)
            for top in (self._folder / name for name in ("", PREVIOUS, *self.tags())):
                for folder in (top, *(top / volume_folder(root) for root in roots)):
                    _collect_abandoned(folder, seconds=-math.inf)

    def old_copies(self, roots: Sequence[str], *, erase: bool = False) -> OldCopies:
        return OldCopies()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the commit lock for the block, after replaying any journal that a killed commit left."""
        with _explaining_os_errors():
            self._state.mkdir(parents=True, exist_ok=True)
            with FileLock(self._state / "commit.lock"):
                self._follow_journal()
                yield

    def _follow_journal(self) -> None:
        """Make the renames and removals that the journal lists, if there is one, and then delete it.

        It is safe to replay from any point: a staged file that is missing has been renamed already.
        """
        try:
            journal = msgspec.json.decode(self._journal.read_bytes(), type=_Journal)
        except FileNotFoundError:
            return
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise PublishError(f"{self._journal} is damaged ({error}). Delete it, and run the audit.") from None
        for staged, path in journal.renames:
            with suppress(FileNotFoundError):
                _rename(self._folder / staged, self._folder / path)
        for path in journal.removals:
            (self._folder / path).unlink(missing_ok=True)
            # A subfolder goes with its last file. `rmdir` fails while it holds others.
            if "/" in path:
                with suppress(OSError):
                    (self._folder / path).parent.rmdir()
        self._journal.unlink()
        sync_folder(self._state)

    def _staged_name(self, path: str, sha256: str) -> str:
        """Return the hidden path, beside `path`, at which a file waits for its commit.

        The name depends only on the path and the hash, so a later run finds what a killed run has staged.
        """
        if (self._folder / path).is_dir():
            raise PublishError(f"{self._folder / path} is a folder, and a file belongs there. Move it away.")
        name = hashlib.sha256(f"{path} {sha256}".encode()).hexdigest()[:32]
        return Path(path).with_name(f".{name}{_STAGED}").as_posix()

    def _stage(self, upload: Upload) -> str:
        """Hard-link or copy the upload's file to its staged path, and return that path. A copy's hash is checked."""
        name = self._staged_name(upload.path, upload.sha256 or "")
        staged = self._folder / name
        staged.parent.mkdir(parents=True, exist_ok=True)
        if upload.may_link:
            # The link fails if the file is staged already, is on another file system, or is on one without links.
            with suppress(OSError):
                os.link(upload.file, staged)
                sync_folder(staged.parent)
        self._state.mkdir(exist_ok=True)
        # The first try may build on what a killed run left. The second starts afresh.
        for _ in range(2):
            if not staged.exists():
                with FileLock(self._state / "copy.lock"):
                    if not staged.exists():
                        _copy(upload.file, staged)
            # Another publisher of the same bytes may commit the staged file at any moment, which takes it away.
            with suppress(FileNotFoundError):
                if staged.samefile(upload.file):
                    return name
                staged_sha256 = self._hashes.of(staged)
                expected_sha256 = upload.sha256 or self._hashes.of(upload.file)
                if staged_sha256 == expected_sha256:
                    return name
                staged.unlink()
        raise PublishError(f"{upload.file} changed while it was copied to {self.address}. Publish it again.")

    def _keep_version(self, version: VersionToKeep) -> None:
        """Hard-link or copy a version that is about to be replaced into `previous/`.

        Its volumes come first, so that no root file there ever lacks a volume.
        """
        previous = self._folder / PREVIOUS
        for path in (f"{volume_folder(version.root)}/{name}" for name in version.volumes):
            if (self._folder / path).is_file() and not (previous / path).is_file():
                _link_or_copy(self._folder / path, previous / path)
        for name in version.names:
            _link_or_copy(self._folder / version.root, previous / name)
        _collect_abandoned(previous, _STAGED_SECONDS)


@contextmanager
def _explaining_os_errors() -> Iterator[None]:
    """Turn an OSError in the block into one of our errors, which says what to do about it."""
    try:
        yield
    except OSError as error:
        raise explain_os_error(error) from None


def _rename(source: Path, path: Path) -> None:
    """Move a file to `path`, and make sure that its old name is gone."""
    move_into_place(source, path)
    # Between two links to one file, a rename does nothing.
    source.unlink(missing_ok=True)


def _link_or_copy(source: Path, path: Path) -> None:
    """Put a hard link to `source` at `path`, or a copy where links fail. It replaces `path` in one rename."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{os.urandom(16).hex()}{_STAGED}")
    try:
        os.link(source.resolve(), aside)
    except OSError:
        _copy(source, aside)
    _rename(aside, path)


def _copy(source: Path, path: Path) -> None:
    """Copy a file by way of a partial file and a rename. It resumes where a killed copy to the same path stopped."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with source.open("rb") as reader, partial.open("ab") as writer:
            reader.seek(writer.tell())
            shutil.copyfileobj(reader, writer, 8 * MiB)
            writer.flush()
            os.fsync(writer.fileno())
    except OSError as error:
        partial.unlink(missing_ok=True)
        error.filename = error.filename or str(path.parent)
        raise
    move_into_place(partial, path)


def _collect_abandoned(folder: Path, seconds: float) -> None:
    """Delete the staged files in `folder`, whole or partial, that were last changed over `seconds` ago."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}{_STAGED}*"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_ctime > seconds:
                path.unlink()
