"""Byte ranges from files on disk."""

import os
import resource
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nra_reader.errors import DamagedArchiveError, StorageError
from nra_reader.storage.base import ROOT, Range, volume_folder

# The descriptors that all archives keep open are counted together, since the limit on open files is the process's.
_kept_open: set[int] = set()
# This many bytes cover the header, which holds the archive's digest.
_START_BYTES = 256
_opening = threading.Lock()
os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)


class LocalStorage:
    """An archive on disk. Its files stay open, as far as the process's limit on open files allows."""

    remote = False

    def __init__(self, path: Path) -> None:
        self.address = str(path)
        self._path = path.absolute()
        self._descriptors: dict[str, int] = {}
        self._volumes: Path | None = None
        self._start = b""
        weakref.finalize(self, _close_all, self._descriptors)

    def head(self, size: int) -> tuple[bytes, int]:
        with self._opened(ROOT) as descriptor:
            try:
                return os.pread(descriptor, size, 0), os.fstat(descriptor).st_size
            except IsADirectoryError:
                raise StorageError(f"{self.address} is a folder. Name an .nra file.") from None

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        """Return the bytes of each range. Raise DamagedArchiveError if a file ends before a range does."""
        pieces = []
        for name, offset, size in ranges:
            descriptor = self._descriptors.get(name)
            if descriptor is not None:
                piece = os.pread(descriptor, size, offset)
            else:
                with self._opened(name) as descriptor:
                    piece = os.pread(descriptor, size, offset)
            if len(piece) != size:
                path = self._path_of(name)
                raise DamagedArchiveError(
                    f"{path} is cut short: it ends before byte {offset + size:,}. Copy or build it again."
                )
            pieces.append(piece)
        return pieces

    def size(self, name: str) -> int:
        descriptor = self._open_file(name)
        try:
            return os.fstat(descriptor).st_size
        finally:
            os.close(descriptor)

    def prepare(self, names: Sequence[str]) -> None:
        """Do nothing, since files on disk need no preparation."""

    def forget(self, ranges: Sequence[Range]) -> bool:
        """Return False, since a file on disk would give the same bytes again."""
        return False

    def close(self) -> None:
        _close_all(self._descriptors)

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalStorage, (self._path,)

    @contextmanager
    def _opened(self, name: str) -> Iterator[int]:
        """Yield a file's descriptor. The file stays open afterwards if the process can spare the descriptor."""
        with _opening:
            if name not in self._descriptors and len(_kept_open) < _most_kept_open(name):
                self._descriptors[name] = self._open_unchanged(name)
                _kept_open.add(self._descriptors[name])
            kept_descriptor = self._descriptors.get(name)
        descriptor = self._open_unchanged(name) if kept_descriptor is None else kept_descriptor
        try:
            yield descriptor
        finally:
            if kept_descriptor is None:
                os.close(descriptor)

    def _open_unchanged(self, name: str) -> int:
        """Open a file and return its descriptor. Raise if it is the root file, and starts otherwise than at first."""
        descriptor = self._open_file(name)
        # Volumes are named by their hash, so only the root file can turn into another archive.
        if name == ROOT and os.path.isfile(descriptor):
            start = os.pread(descriptor, _START_BYTES, 0)
            self._start = self._start or start
            if start != self._start:
                os.close(descriptor)
                raise StorageError(f"{self.address} was replaced after it was opened. Open it again.")
        return descriptor

    def _open_file(self, name: str) -> int:
        """Open the root file or a volume, and return its descriptor. Raise a StorageError with advice if that fails."""
        path = self._path_of(name)
        try:
            return os.open(path, os.O_RDONLY)
        except OSError as error:
            advice = "Check the path." if name == ROOT else "Keep the folder of volumes beside its root file."
            encrypted = str(path).removesuffix(".nra") + ".enc.nra"
            if name == ROOT and os.path.exists(encrypted):
                advice = f"The encrypted archive of that name is {os.path.basename(encrypted)}."
            raise StorageError(f"{path}: {error.strerror}. {advice}") from None

    def _path_of(self, name: str) -> Path:
        """Return the path of the root file or of a volume."""
        if name == ROOT:
            return self._path
        if self._volumes is None:
            # A link to a root file stands for the file, and the volumes lie beside that.
            root = self._path.resolve()
            self._volumes = root.with_name(volume_folder(root.name))
        return self._volumes / name


def _most_kept_open(name: str) -> int:
    """Return how many descriptors the process may have kept open, for this file to be kept open too.

    That is a quarter of the limit on open files, and at most 512. Volumes leave some of those to root files, since a
    root file that stays open can still be read after it is replaced.
    """
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    most = min(limit // 4, 512) if limit > 0 else 512
    return most if name == ROOT else most * 3 // 4


def _close_all(descriptors: dict[str, int]) -> None:
    """Close and forget the files that one storage keeps open."""
    while descriptors:
        descriptor = descriptors.popitem()[1]
        _kept_open.discard(descriptor)
        os.close(descriptor)
