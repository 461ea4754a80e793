"""A disk cache in front of a remote storage. It keeps ranges as they came, so encrypted blocks stay encrypted."""

import hashlib
import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zlib_ng.zlib_ng import crc32

from nra_reader.errors import StorageError
from nra_reader.storage.addresses import is_hub, parse_hub_address
from nra_reader.storage.base import Range, Storage
from nra_reader.storage.cache.space import DISK_BLOCK, CacheSpace, cost_of
from nra_reader.storage.kept import PinnedStorage

if TYPE_CHECKING:
    from nra_reader.storage.http.remote import RemoteStorage

_CRC_BYTES = 4
# Entries share a folder with those from the same 64 MiB of their file.
_FOLDER_SHIFT = 26
_SECONDS_BETWEEN_TRIES_WHEN_FULL = 10


class CachedStorage:
    """A Storage that keeps each range that it reads in a file of its own, with a CRC at the end.

    A file that a kill or a crash left torn fails its CRC, counts as a miss, and is written again.
    """

    remote = True

    def __init__(self, source: "RemoteStorage | PinnedStorage", folder: Path, size: int) -> None:
        self.address = source.address
        self._source = source
        self._folder = folder
        self._size = size
        self._space: CacheSpace | None = None
        # No new entry is written before this time, on the monotonic clock.
        self._full_until = 0.0
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedStorage, (self._source, self._folder, self._size)

    def head(self, size: int) -> tuple[bytes, int]:
        """Return the start of the root file and its length, and open this version's share of the cache.

        The start always comes from the server, since it shows whether the cached bytes are still this archive's.
        """
        start_and_length = self._source.head(size)
        try:
            self._open_space()
        except OSError as error:
            raise StorageError(
                f"{self._folder} cannot hold the cache: {error.strerror}. Set cache_dir to a writable folder."
            ) from None
        return start_and_length

    def read(self, ranges: Sequence[Range]) -> Sequence[bytes | memoryview]:
        """Return each range from the cache, or else from the source, and cache what was fetched if there is room."""
        try:
            space = self._open_space()
        except OSError as error:
            self._pause_writing(error)
            return self._source.read(ranges)
        cached = {range_: _load(_entry_path(space, range_), range_) for range_ in ranges}
        missing = [range_ for range_, piece in cached.items() if piece is None]
        fetched = dict(zip(missing, self._source.read(missing), strict=True))
        if fetched:
            try:
                self._keep(space, fetched)
            except OSError as error:
                self._pause_writing(error)
        return [cached[range_] or fetched[range_] for range_ in ranges]

    def take_over(self, volumes: Callable[[Storage], Iterable[str]]) -> None:
        """Reuse what the cache holds of this archive's volumes from an earlier version of the archive.

        A volume is named by its hash, so the same name means the same bytes. `volumes` lists the names, given a
        storage.
        """

        def folder_prefixes() -> set[str]:
            return {_hashed_name(name) for name in volumes(self._source)}

        try:
            self._open_space().take_over(_hashed_name(_owner_of(self.address)), folder_prefixes)
        except OSError as error:
            self._pause_writing(error)

    def address_of(self, identity: str) -> str | None:
        """Return the address of another version of this archive, or None if its target does not keep that version."""
        return self._source.address_of(identity) if isinstance(self._source, PinnedStorage) else None

    def size(self, name: str) -> int:
        return self._source.size(name)

    def prepare(self, names: Sequence[str]) -> None:
        self._source.prepare(names)

    def forget(self, ranges: Sequence[Range]) -> bool:
        """Empty the entries of ranges that failed their check. Return whether a new read could give other bytes."""
        for range_ in ranges:
            with suppress(OSError):
                # The file is emptied and not removed, so that the room which was reserved for it is used again.
                os.truncate(_entry_path(self._open_space(), range_), 0)
        return self._source.forget(ranges)

    def close(self) -> None:
        self._space = None
        self._source.close()

    def _open_space(self) -> CacheSpace:
        """Return this archive's share of the cache, which is opened on first use in each copy of this object."""
        space = self._space
        if space is None:
            space = self._space = CacheSpace(self._folder, self._source.version, self._size)
        return space

    def _keep(self, space: CacheSpace, pieces: dict[Range, bytes | memoryview]) -> None:
        """Write fetched ranges to the cache. New entries are written only as far as room can be reserved for them.

        An entry whose file exists, but was torn or emptied, has its room already. Once the cache is full, no room is
        asked for during the next few seconds.
        """
        paths = {range_: _entry_path(space, range_) for range_ in pieces}
        new_ranges = [range_ for range_, path in paths.items() if not os.path.exists(path)]
        granted = 0
        if new_ranges and time.monotonic() >= self._full_until:
            counted_folders: set[str] = set()
            costs = []
            for range_ in new_ranges:
                folder = os.path.dirname(paths[range_])
                _, _, size = range_
                cost = cost_of(size + _CRC_BYTES)
                if folder not in counted_folders and not os.path.isdir(folder):
                    cost += DISK_BLOCK
                costs.append(cost)
                counted_folders.add(folder)
            granted = space.reserve(costs)
            # The refusal of a very large range does not show that the cache is too full for others.
            if granted < len(new_ranges) and costs[granted] < self._size // 8:
                self._full_until = time.monotonic() + _SECONDS_BETWEEN_TRIES_WHEN_FULL
        refused = set(new_ranges[granted:])
        for range_, piece in pieces.items():
            if range_ not in refused:
                _store(paths[range_], range_, piece)

    def _pause_writing(self, error: OSError) -> None:
        """Stop adding entries for a while, and warn once. A cache that cannot be written must not end training."""
        self._full_until = time.monotonic() + _SECONDS_BETWEEN_TRIES_WHEN_FULL
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{self._folder}: the cache cannot be written ({error.strerror}), so reads go on from the server. "
                "Free some space, or lower cache_size.",
                stacklevel=2,
            )


def _entry_path(space: CacheSpace, range_: Range) -> str:
    """Return the path of the file that caches a range."""
    name, offset, size = range_
    return f"{space.entries}/{_hashed_name(name)}-{offset >> _FOLDER_SHIFT}/{offset}-{size}"


def _hashed_name(name: str) -> str:
    """Return a short hash of a name, for use in a path. The name comes from the archive, and so is not trusted."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def _owner_of(address: str) -> str:
    """Return who serves an address: its Hub repo without the revision, its bucket, or its server."""
    if is_hub(address):
        return str(parse_hub_address(address)._replace(revision=None, path=""))
    return "/".join(address.split("/")[:3])


def _checksum(range_: Range, piece: bytes | memoryview) -> bytes:
    """Return the CRC that ends an entry. It covers the range too, so that an entry in the wrong place fails it."""
    return crc32(piece, crc32(repr(range_).encode())).to_bytes(_CRC_BYTES)


def _load(path: str, range_: Range) -> memoryview | None:
    """Return the cached bytes of a range, or None if its file is missing, torn or fails its CRC."""
    _, _, size = range_
    try:
        with open(path, "rb", buffering=0) as file:
            content = file.read(size + _CRC_BYTES)
    except OSError:
        return None
    piece = memoryview(content)[:size]
    return piece if content[size:] == _checksum(range_, piece) else None


def _store(path: str, range_: Range, piece: bytes | memoryview) -> None:
    """Write a range's bytes and their CRC to its file, and make the file's folder if that is missing."""
    # The file is not truncated, since another process may be reading or writing these very bytes.
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    with open(descriptor, "wb") as file:
        file.write(piece)
        file.write(_checksum(range_, piece))
