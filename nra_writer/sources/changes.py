"""Stops a build whose local files are no longer those that it listed.

A remote file needs no such check, since its download is held to the listed checksum or validator.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from nra_reader.errors import SourceError


class ListedFile(NamedTuple):
    """A local file as the listing saw it."""

    name: str
    location: str
    stamp: int


_read_by_listing: ContextVar[set[ListedFile] | None] = ContextVar("read_by_listing", default=None)


def stamp_of(status: os.stat_result) -> int:
    """Return a 63-bit number that changes whenever a local file is edited."""
    # The ctime is mixed in because tools that preserve the mtime (`cp -p`, `rsync -t`) cannot preserve the ctime.
    return (status.st_mtime_ns * 31 + status.st_ctime_ns + status.st_size) & ((1 << 63) - 1)


def require_unchanged(files: Iterable[ListedFile]) -> None:
    """Raise if one of these files was edited or removed since the listing."""
    for name, location, stamp in files:
        try:
            change = None if stamp_of(os.stat(location)) == stamp else "changed"
        except (FileNotFoundError, NotADirectoryError):
            change = "was removed"
        if change:
            raise SourceError(
                f"{name} {change} during the build, so nothing was published. Run it again once the source is still."
            ) from None


@contextmanager
def checked_afterwards(files: Callable[[], Iterable[ListedFile]]) -> Iterator[None]:
    """Raise, when the `with` block ends, if a file that `files()` returns has changed since it was listed.

    The check also runs when the block fails, since a file that is half written looks damaged, and the change is the
    real cause.
    """
    try:
        yield
    except Exception:
        require_unchanged(files())
        raise
    require_unchanged(files())


@contextmanager
def checked_listing() -> Iterator[None]:
    """Raise, when the `with` block ends, if a file that the listing itself read has changed.

    Such a file, a table of labels for instance, is read by no shard, so no later check would notice. Readers report
    their files through `note_reading`.
    """
    files: set[ListedFile] = set()
    token = _read_by_listing.set(files)
    try:
        with checked_afterwards(lambda: sorted(files)):
            yield
    finally:
        _read_by_listing.reset(token)


def note_reading(files: Iterable[ListedFile]) -> None:
    """Tell the running listing, if there is one, that it reads these files."""
    files_read = _read_by_listing.get()
    if files_read is not None:
        files_read.update(files)
