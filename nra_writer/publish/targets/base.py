"""The one interface to the places where archives are published."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from msgspec import Struct, field

from nra_reader.storage.base import root_name

CATALOGUE = "catalogue.json"
# The Hub takes about 100, and a commit there may gain `.gitattributes`.
MAX_FILES_A_COMMIT = 99


class Upload(Struct, frozen=True):
    """A local `file` that is to appear at `path` in a target."""

    # Paths in a target have forward slashes, and at most one folder.
    path: str
    file: Path
    # What the file must hash to. Only a volume, whose name is a hash already, may do without.
    sha256: str | None = None
    # Nothing will write to `file` again, so a folder may link to it instead of copying it.
    may_link: bool = False


class VersionToKeep(Struct):
    """What a target without history keeps in `previous/` of a version that gives way to another."""

    # The root file's path, and the names of its volumes.
    root: str
    volumes: list[str]
    # The names that the root file gets there.
    names: list[str]


class Change(Struct):
    """What one commit does. A change with no uploads, texts or removals is false, and makes no commit."""

    title: str
    uploads: list[Upload] = field(default_factory=list)
    # The content of small files, by path. They are written after the uploads, in this order.
    texts: dict[str, bytes] = field(default_factory=dict)
    removals: list[str] = field(default_factory=list)
    # These versions are put in `previous/` before anything else changes.
    replaced: list[VersionToKeep] = field(default_factory=list)
    # Each pair is the path of a file and a second path for it. The target copies it before it is replaced.
    copies: list[tuple[str, str]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.uploads) + len(self.texts) + len(self.removals) + len(self.copies)


class OldCopies(Struct):
    """What a store keeps of files that were replaced or removed."""

    # Whether the store keeps such files at all.
    are_kept: bool = False
    # The copies that can be deleted, or that have just been.
    erasable: list[str] = field(default_factory=list)
    # The copies that cannot be deleted, each with the cause.
    remaining: list[str] = field(default_factory=list)


class Repo(Struct, frozen=True):
    """A dataset repo on the Hub."""

    id: str
    # Where its pages and files are served.
    url: str
    public: bool


class Snapshot(Protocol):
    """A read-only view of a target's files: on the Hub at one commit, and in a folder or a bucket as they are."""

    # Both are None for a folder or a bucket.
    commit: str | None
    repo: Repo | None

    def sizes(self, folder: str = "") -> Mapping[str, int]:
        """Return the size of each file directly in `folder`, by name. A missing folder has no files."""

    def sha256(self, path: str) -> str:
        """Return the SHA-256 of a file that exists, in hex."""

    def read(self, path: str) -> bytes:
        """Return the whole of a small file that exists."""

    def address(self, path: str) -> str:
        """Return the file's address, as `nra_writer.open` takes it."""

    def is_public(self, file: str) -> bool:
        """Return whether anyone could read an archive of this name here, with no credentials."""


class Writable(Protocol):
    """Files that change by commits: a target's own, or those under one of its tags."""

    # The least time between two commits of volumes, in seconds.
    commit_interval: float

    def snapshot(self) -> Snapshot:
        """Return a view of the latest files. A target that does not exist has none."""

    def upload(self, upload: Upload) -> None:
        """Send a file's bytes ahead of their commit, unseen by readers. Bytes that have arrived are not sent again."""

    def commit(self, decide: Callable[[Snapshot], Change]) -> Snapshot:
        """Make the change that `decide` works out from the latest files, and return the files after it.

        No other commit comes between the snapshot that `decide` saw and the change. After a conflict or a lost reply
        `decide` is called again, and it must then return an empty change if its change has landed.
        """


class Target(Writable, Protocol):
    """A folder, a bucket or a Hub repo. It is pickled into steps, so it holds no token."""

    address: str
    remote: bool

    def check_access(self, *, create: bool) -> None:
        """Raise unless the target can be written to. A target that does not exist is made only if `create`."""

    def tags(self) -> list[str]:
        """Return the name of every tag."""

    def tagged(self, tag: str) -> Snapshot | None:
        """Return the files under a tag, or None while the name is free."""

    def tag(self, tag: str, snapshot: Snapshot, files: Mapping[str, str], texts: Mapping[str, bytes]) -> None:
        """Give a snapshot a tag, which never moves.

        A target without history makes a folder that holds just `files`, given as SHA-256 hashes by path, and `texts`.
        """

    def editing(self, tag: str) -> AbstractContextManager[Writable]:
        """Open a tag's files for changes, which only a purge may do. On the Hub, the tag moves when the block ends."""

    def recover(self) -> None:
        """Finish or undo whatever a process that was killed during `editing` left half done."""

    def discard_uploads(self, roots: Sequence[str]) -> None:
        """Throw away whatever was sent for these archives and never committed."""

    def old_copies(self, roots: Sequence[str], *, erase: bool = False) -> OldCopies:
        """Find what the store keeps of these archives' former files, and with `erase` delete that for good."""


def report_name(root: str) -> str:
    """Return the file name of the quality report that lies beside the root file `root`."""
    return root.removesuffix(".nra") + ".report.html"


def is_file_of(path: str, roots: Sequence[str]) -> bool:
    """Return whether a path is the root file, a volume or the report of one of the archives `roots`.

    The path may be at the top of a target, or in one of its folders, such as a tag or `previous/`.
    """
    names = "|".join(re.escape(root.removesuffix(".nra")) for root in roots)
    file = rf"({names})\.(nra|report\.html|volumes/[0-9a-f]{{32}}\.nra)"
    return bool(re.fullmatch(rf"([^/]+/)?{file}", root_name(path)))
