"""A worker's scratch folder under TMPDIR, for steps whose work folder is in a bucket."""

import fcntl
import os
import shutil
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nra_writer.pipeline.state.work import download_name
from nra_writer.sources.base import Download

_PREFIX = "nra-worker-"


class Scratch:
    """The scratch folder of one process.

    The process locks the folder while it lives, so that the next worker here can remove a killed worker's folder.
    """

    def __init__(self) -> None:
        _remove_folders_of_dead_workers()
        # The folder has a hidden name until it is locked, so that no other worker takes it for a dead one's.
        unlocked = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}"))
        self._descriptor = os.open(unlocked, os.O_RDONLY)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self._path = unlocked.rename(unlocked.with_name(unlocked.name.removeprefix(".")))
        self.downloads = self._path / "downloads"
        self.downloads.mkdir()
        # How many running steps read each download.
        self._readers: Counter[Download] = Counter()
        self._lock = threading.Lock()
        weakref.finalize(self, _remove_unless_forked, self._path, os.getpid())

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """Yield an empty folder for one step, and remove it afterwards."""
        with tempfile.TemporaryDirectory(dir=self._path) as folder:
            yield Path(folder)

    @contextmanager
    def holding(self, downloads: Collection[Download], keep: Collection[Download]) -> Iterator[dict[Download, Path]]:
        """Yield the local path for each download, and delete the files afterwards.

        The downloads in `keep`, which other shards need too, stay until a step comes that reads other downloads.
        """
        with self._lock:
            self._readers.update(downloads)
            if downloads:
                self._delete_unread(list(self._readers))
        try:
            yield {download: self._path_of(download) for download in downloads}
        finally:
            with self._lock:
                self._readers.subtract(downloads)
                self._delete_unread(set(downloads) - set(keep))

    def drop_downloads(self) -> None:
        """Delete every download that no running step reads."""
        with self._lock:
            self._delete_unread(list(self._readers))

    def _delete_unread(self, downloads: Collection[Download]) -> None:
        for download in downloads:
            if not self._readers[download]:
                del self._readers[download]
                self._path_of(download).unlink(missing_ok=True)

    def _path_of(self, download: Download) -> Path:
        return self.downloads / download_name(download)


_by_process: dict[int, Scratch] = {}


def scratch() -> Scratch:
    """Return this process's scratch folder, which is made at the first call. A forked child gets its own."""
    if os.getpid() not in _by_process:
        # If two threads get here at once, both use the folder that was stored first.
        _by_process.setdefault(os.getpid(), Scratch())
    return _by_process[os.getpid()]


def drop_downloads() -> None:
    """Delete the downloads that this process has kept for later shards, if it has any."""
    if os.getpid() in _by_process:
        scratch().drop_downloads()


def _remove_unless_forked(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        shutil.rmtree(path, ignore_errors=True)


def _remove_folders_of_dead_workers() -> None:
    """Remove each scratch folder under TMPDIR whose lock nobody holds."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
            finally:
                os.close(descriptor)
