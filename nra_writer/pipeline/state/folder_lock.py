"""The file lock by which one build at a time holds a work folder on this machine."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nra_reader.errors import AlreadyRunningError
from nra_reader.files import make_private_folder

# The workers of a killed build hold its lock for the moment that they take to notice.
_SECONDS_TO_WAIT_FOR_LOCK = 1.5


@contextmanager
def locked_on_disk(folder: Path) -> Iterator[None]:
    """Make the folder, close it to other users, and lock it. The system frees the lock however its holder ends.

    Files inside get the ordinary mode, since an archive is linked or renamed out of the folder.
    """
    deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_LOCK
    while (descriptor := _try_to_lock(folder)) is None:
        if time.monotonic() > deadline:
            raise AlreadyRunningError(f"Another build is using {folder}. Wait for it to end, or stop it.")
        time.sleep(0.05)
    try:
        yield
    finally:
        # A forked child may still have the descriptor, so closing it would not free the lock.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _try_to_lock(folder: Path) -> int | None:
    """Return the descriptor of the folder's locked file, or None if another build has the lock."""
    lock_file = folder / "lock"
    try:
        make_private_folder(folder)
        descriptor = os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o600)
    except FileNotFoundError:
        return None
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the folder, and a lock on a removed file excludes nobody.
        if os.path.samestat(os.fstat(descriptor), lock_file.stat()):
            return descriptor
    os.close(descriptor)
    return None
