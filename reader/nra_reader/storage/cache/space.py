"""Shares the room in a cache folder among archives. Processes agree on it through file locks.

    blocks-v1/lock           locked while any usage file changes
    blocks-v1/VERSION.used   an archive's usage file, which counts its bytes; its readers hold a shared lock on it
    blocks-v1/VERSION/       that archive's entries

Room is made by evicting whole archives that nobody has open, least recently used first. An archive never evicts
its own entries: under a shuffle, keeping what is there hits more often than any rule of replacement.
Bytes are counted before they are written and until they are gone, so a kill can only make a count too high.
"""

import errno
import fcntl
import os
import shutil
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

_COUNT_BYTES = 8
_LONGEST_WAIT = 60.0
DISK_BLOCK = 4096
# What a file's name adds to its folder, generously.
_ENTRY_OVERHEAD = 128


def cost_of(size: int) -> int:
    """Return what a file of `size` bytes counts for in the cache: whole disk blocks, and its entry in a folder."""
    return -(-size // DISK_BLOCK) * DISK_BLOCK + _ENTRY_OVERHEAD


class CacheSpace:
    """One archive's share of a cache of `size` bytes. The share cannot be evicted for as long as this object lives."""

    def __init__(self, folder: Path, version: str, size: int) -> None:
        self._root = folder / "blocks-v1"
        self._size = size
        self._usage_file = self._root / f"{version}.used"
        self.entries = str(self._root / version)
        with self._locked():
            self._usage_file.touch()
            # This may evict the archive itself, last, if the cap has been lowered.
            self._make_room(0)
            self._bar_eviction()

    def reserve(self, costs: Sequence[int]) -> int:
        """Reserve room for as many of these costs as fit, from the first on, and return how many that is."""
        with self._locked():
            if not self._usage_file.exists():  # The user has emptied the cache.
                self._bar_eviction()
            # Nothing is evicted for the sake of entries that would not fit even into an empty cache.
            running_totals = [total for total in accumulate(costs) if total <= self._size]
            if not running_totals:
                return 0
            room = self._make_room(running_totals[-1])
            granted_totals = [total for total in running_totals if total <= room]
            if granted_totals:
                _write_usage(self._usage_file, _read_usage(self._usage_file) + granted_totals[-1])
            return len(granted_totals)

    def take_over(self, owner: str, wanted: Callable[[], Collection[str]]) -> None:
        """On first use, move into this share the volumes that the cache holds for `owner`'s other archives.

        `owner` stands for a server, a bucket or a repo, and `wanted` returns the prefixes of the folders to move.
        Another owner's entries stay, since its server could have sent any bytes under the same names.
        """
        # The marker file says whose archive this is, and that the move has been done.
        marker = self._root / self._usage_file.stem / f"from-{owner}"
        if marker.exists():
            return
        other_archives = [path.parent for path in self._root.glob(f"*/{marker.name}")]
        prefixes = wanted() if other_archives else ()
        with self._locked():
            marker.parent.mkdir(exist_ok=True)
            for other_archive in filter(Path.exists, other_archives):
                self._move_from(other_archive, prefixes)
            marker.touch()

    def _move_from(self, other_archive: Path, prefixes: Collection[str]) -> None:
        """Move here another archive's folders of entries that have one of `prefixes`, and their counted bytes too."""
        other_usage_file = other_archive.with_suffix(".used")
        for folder in list(other_archive.iterdir()):
            destination = Path(self.entries, folder.name)
            if folder.name.partition("-")[0] not in prefixes or destination.exists():
                continue
            size = DISK_BLOCK + sum(cost_of(entry.stat().st_size) for entry in os.scandir(folder))
            # The bytes are added here before they are subtracted there, so that a kill never leaves them uncounted.
            _write_usage(self._usage_file, _read_usage(self._usage_file) + size)
            folder.rename(destination)
            used = _read_usage(other_usage_file)
            if used > 0:
                _write_usage(other_usage_file, max(used - size, 0))

    def _bar_eviction(self) -> None:
        """Take a shared lock on this archive's usage file, which bars its eviction until this object is collected."""
        descriptor = os.open(self._usage_file, os.O_RDWR | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)

    def _make_room(self, wanted: int) -> int:
        """Evict archives that nobody has open until `wanted` bytes are free, if they can be. Return the free bytes.

        A count below zero marks an eviction that a kill cut short, and such an eviction is always finished.
        """
        usage = {path: _read_usage(path) for path in self._root.glob("*.used")}
        room = self._size - sum(map(abs, usage.values()))
        has_unfinished_eviction = min(usage.values(), default=0) < 0
        if room >= wanted and not has_unfinished_eviction:
            return room

        def eviction_order(path: Path) -> tuple[bool, bool, float]:
            """Sort unfinished evictions first, then the least recently used archives, and this archive last."""
            return usage[path] >= 0, path == self._usage_file, path.stat().st_mtime

        for path in sorted(usage, key=eviction_order):
            should_evict = room < wanted or usage[path] < 0
            if should_evict and _evict(path, abs(usage[path])):
                room += abs(usage[path])
        return room

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock on the whole cache. Raise OSError if another process keeps it for too long."""
        self._root.mkdir(parents=True, exist_ok=True)
        with (self._root / "lock").open("ab") as lock:
            deadline = time.monotonic() + _LONGEST_WAIT
            while not _try_lock(lock.fileno()):
                if time.monotonic() > deadline:
                    raise OSError(errno.EBUSY, "another process holds its lock")
                time.sleep(0.002)
            try:
                yield
            finally:
                # Closing is not enough: a child forked meanwhile shares the descriptor.
                fcntl.flock(lock, fcntl.LOCK_UN)


def _evict(usage_file: Path, used: int) -> bool:
    """Delete an archive's entries and its usage file, and return True. Return False if a reader has the archive open.

    `used` is the archive's count of bytes. It is first stored negated, so that the next process finishes an eviction
    that a kill cuts short.
    """
    with usage_file.open("r+b") as file:
        if not _try_lock(file.fileno()):
            return False
        _write_usage(usage_file, -used)
        with suppress(FileNotFoundError):
            shutil.rmtree(usage_file.with_suffix(""))
        usage_file.unlink()
        return True


def _try_lock(file: int) -> bool:
    """Take an exclusive lock on an open file without waiting, and return whether that succeeded."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read_usage(usage_file: Path) -> int:
    """Return the count of bytes in a usage file. An empty file counts 0, and a count below 0 marks an eviction."""
    return int.from_bytes(usage_file.read_bytes()[:_COUNT_BYTES], signed=True)


def _write_usage(usage_file: Path, used: int) -> None:
    """Store a count of bytes in a usage file, in place, since readers hold their locks on that very file."""
    with usage_file.open("r+b") as file:
        file.write(used.to_bytes(_COUNT_BYTES, signed=True))
