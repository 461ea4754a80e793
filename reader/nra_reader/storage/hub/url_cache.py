"""A small cache in memory that a process shares with the workers it starts, by fork or by spawn.

The Hub's signed URLs go here, so that a rank looks each volume up once, at the start and at each expiry,
however many workers it has. Where the system has no anonymous files, the cache stays empty.
"""

import asyncio
import errno
import fcntl
import hashlib
import os
import time
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from multiprocessing import context, reduction
from typing import Any

_ENTRY_BYTES = 1 << 14
# A process that keeps an entry locked for more seconds than this is taken to be stopped.
_LONGEST_WAIT = 30.0


class SharedUrlCache:
    """Short entries by name, in an anonymous file. Each entry can be locked against other processes."""

    def __init__(self, inherited: Any = None) -> None:
        """Make a new, empty cache, or take the file of a parent's cache from `inherited`, which `DupFd` made."""
        self._file: int | None = None
        with suppress(AttributeError, OSError):
            self._file = inherited.detach() if inherited else _anonymous_file()
            weakref.finalize(self, os.close, self._file).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the cache so that a process which is being spawned shares it.

        A descriptor can only be handed to a process as it starts. Any other copy uses its own process's cache.
        """
        # multiprocessing does not document these two calls, so test_private_calls.py watches them.
        if self._file is None or context.get_spawning_popen() is None:
            return url_cache, ()
        return SharedUrlCache, (reduction.DupFd(self._file),)

    @asynccontextmanager
    async def locked(self, name: str) -> AsyncIterator[None]:
        """Lock one entry against other processes, or go on without the lock if another keeps it too long.

        A lock ends with the process that holds it.
        """
        deadline = time.monotonic() + _LONGEST_WAIT
        while self._lock_is_refused(name, fcntl.LOCK_EX | fcntl.LOCK_NB) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        try:
            yield
        finally:
            self._lock_is_refused(name, fcntl.LOCK_UN)

    def read(self, name: str) -> bytes:
        """Return an entry's content, which is empty if nothing has been written under this name."""
        if self._file is None:
            return b""
        return os.pread(self._file, _ENTRY_BYTES, _entry_offset(name)).partition(b"\0")[0]

    def write(self, name: str, content: bytes) -> None:
        """Store an entry, which ends at its first NUL. One that is too long or cannot be written is left out."""
        if self._file is not None and len(content) < _ENTRY_BYTES:
            with suppress(OSError):
                os.pwrite(self._file, content + b"\0", _entry_offset(name))

    def _lock_is_refused(self, name: str, operation: int) -> bool:
        """Lock or unlock an entry, as `operation` says. Return True only if another process holds its lock."""
        try:
            if self._file is not None:
                fcntl.lockf(self._file, operation, 1, _entry_offset(name))
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
        return False


_in_use: weakref.WeakSet[SharedUrlCache] = weakref.WeakSet()


def url_cache() -> SharedUrlCache:
    """Return this process's cache. All open archives share one, since each cache takes a file descriptor."""
    cache = next(iter(_in_use), None)
    if cache is None:
        cache = SharedUrlCache()
        _in_use.add(cache)
    return cache


def _anonymous_file() -> int:
    """Return the descriptor of a new file in memory that has no name."""
    # Conda's Python is built without `memfd_create`, even on Linux.
    if hasattr(os, "memfd_create"):
        return os.memfd_create("nra-url-cache")
    return os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)


def _entry_offset(name: str) -> int:
    """Return where a name's entry lies, by its hash. The file is sparse, so no table of names is needed."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:5]) * _ENTRY_BYTES
