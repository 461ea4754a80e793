"""The one interface through which an archive's bytes are read."""

import re
from collections.abc import Sequence
from typing import Protocol

# A file of the archive, an offset and a size. The file is ROOT, or a volume's name in `volume_folder`.
Range = tuple[str, int, int]
ROOT = ""
# The folder in which a target keeps the versions that it has replaced.
PREVIOUS = "previous"
_KEPT_PREFIX = re.compile(r"(?<![^/])kept-[0-9a-f]{32}\.(?=[^/]+\Z)")


class Storage(Protocol):
    """The bytes of an archive's root file and its volumes. It is safe in threads, after fork, and when pickled."""

    # The address for messages, which holds no credentials and no URL query.
    address: str
    remote: bool

    def head(self, size: int) -> tuple[bytes, int]:
        """Return up to `size` bytes from the start of the root file, and that file's length. Call this first."""

    def read(self, ranges: Sequence[Range]) -> Sequence[bytes | memoryview]:
        """Return exactly the bytes of each range, in order, or raise. Ranges come in any order, and none is empty."""

    def size(self, name: str) -> int:
        """Return the length of the root file or of a volume."""

    def prepare(self, names: Sequence[str]) -> None:
        """Do each file's one-time work now, such as signing its URL, so that copies in other processes inherit it."""

    def forget(self, ranges: Sequence[Range]) -> bool:
        """Drop any cached copy of ranges that failed their check. Return whether a new read could give other bytes."""

    def close(self) -> None: ...


def kept_name(root: str, identity: str) -> str:
    """Return the name under which PREVIOUS keeps the version with this identity of the root file named `root`."""
    return f"kept-{identity}.{root}"


def root_name(path: str) -> str:
    """Return the path with the name that a kept root file had while it was current. Other paths are unchanged."""
    return _KEPT_PREFIX.sub("", path)


def volume_folder(root: str) -> str:
    """Return the folder beside a root file that holds its volumes: `food.enc.nra` has `food.enc.volumes`.

    The kept versions of an archive share one such folder, so that a volume is stored once for all of them.
    """
    return root_name(root).removesuffix(".nra") + ".volumes"
