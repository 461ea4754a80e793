"""Going on reading the version that was opened, from the copy that a target keeps when it publishes a newer one."""

import posixpath
from collections.abc import Callable, Sequence
from typing import TypeVar
from urllib.parse import urlsplit

from nra_reader.errors import ArchiveError, StorageError
from nra_reader.storage.addresses import is_remote, is_s3
from nra_reader.storage.base import PREVIOUS, Range, Storage, kept_name, root_name
from nra_reader.storage.members import member_address

T = TypeVar("T")
# A function that takes a root file's start and length, and returns the archive's identity and the file's name as a
# volume. Both are "" if it has none.
Identify = Callable[[bytes, int], tuple[str, str]]


def kept_address(address: str, identity: str) -> str:
    """Return where a target keeps the version with this identity, once another has taken its place at `address`."""
    if is_remote(address) and not is_s3(address):
        url = urlsplit(address)
        return url._replace(path=_kept_path(url.path, identity)).geturl()
    return _kept_path(address, identity)


def _kept_path(path: str, identity: str) -> str:
    """Return the path in PREVIOUS of one version of the root file at `path`, which may be a kept version itself."""
    folder, name = posixpath.split(path)
    if posixpath.basename(folder) != PREVIOUS:
        folder = posixpath.join(folder, PREVIOUS)
    return posixpath.join(folder, kept_name(root_name(name), identity))


class PinnedStorage:
    """A Storage that gives the bytes of one version. If they leave their address, it moves to their kept copy."""

    def __init__(self, storage: Storage, location: str, opener: Callable[[str], Storage], identify: Identify) -> None:
        """Wrap `storage`, whose whole address with any credentials is `location`. `opener` opens other addresses."""
        self.address = storage.address
        self.remote = storage.remote
        self._storage = storage
        self._location = location
        self._opener = opener
        self._identify = identify
        self._start = b""
        self._identity = ""
        self._name_as_volume = ""
        # The cache key of this version of the archive. It is empty until `head` has been read.
        self.version = ""

    def head(self, size: int) -> tuple[bytes, int]:
        """Return the start of the pinned root file and its length. The first call decides which version is pinned."""
        start, length = self._with_fallback(lambda storage: storage.head(size))
        if not self._start:
            self._start = start
            self._identity, self._name_as_volume = self._identify(start, length)
            self.version = getattr(self._storage, "version", "")
        elif start != self._start and self._move_to_kept_copy(self._storage):
            # A copy of this object in another process has found the newer version.
            return self._storage.head(size)
        return start, length

    def read(self, ranges: Sequence[Range]) -> Sequence[bytes | memoryview]:
        return self._with_fallback(lambda storage: storage.read(ranges))

    def size(self, name: str) -> int:
        return self._with_fallback(lambda storage: storage.size(name))

    def prepare(self, names: Sequence[str]) -> None:
        self._storage.prepare(names)

    def forget(self, ranges: Sequence[Range]) -> bool:
        return self._storage.forget(ranges)

    def close(self) -> None:
        self._storage.close()

    def address_of(self, identity: str) -> str | None:
        """Return the address of another version of this archive, or None if its target does not keep that version."""
        kept = self._open_version(kept_address(self._location, identity), identity)
        if kept is None:
            return None
        kept.close()
        return kept.address

    def _with_fallback(self, operation: Callable[[Storage], T]) -> T:
        """Return `operation(storage)`. If that fails and this version has a kept copy, do it again on that copy."""
        storage = self._storage
        try:
            return operation(storage)
        except (StorageError, ArchiveError):
            if not self._move_to_kept_copy(storage):
                raise
        return operation(self._storage)

    def _move_to_kept_copy(self, failed: Storage) -> bool:
        """Switch from the storage that failed to this version's kept copy, and return whether there is such a copy.

        Another thread may have switched already, which counts as success.
        """
        if self._storage is not failed:
            return True
        if not self._identity:
            return False
        in_previous = kept_address(self._location, self._identity)
        # An edit keeps the root file that it replaces among the volumes, which a later version may move to PREVIOUS.
        among_volumes = [member_address(root, self._name_as_volume) for root in (self._location, in_previous)]
        for address in (in_previous, *among_volumes):
            kept = self._open_version(address, self._identity)
            if kept and kept.address != failed.address and kept.head(len(self._start))[0] == self._start:
                self._storage = kept
                return True
        return False

    def _open_version(self, address: str, identity: str) -> Storage | None:
        """Open a kept version, or return None if it is missing or has another identity than this one.

        A purge writes a kept version again under the same name, so the name alone proves nothing.
        """
        kept = self._opener(address)
        try:
            kept_identity, _ = self._identify(*kept.head(len(self._start)))
        except (StorageError, ArchiveError):
            return None
        return kept if kept_identity == identity else None
