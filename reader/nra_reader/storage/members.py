"""Reading an archive whose own root file lies among the volumes of another, as each layer of an edited archive does."""

import re
from collections.abc import Sequence

from nra_reader.storage.base import ROOT, Range, Storage, volume_folder

_MEMBER = re.compile(r"(?P<stem>[^?]*)\.volumes/(?P<name>[0-9a-f]{32}\.nra)(?P<query>\?.*)?")


def member_address(root: str, name: str) -> str:
    """Return the address of the file `name` among the volumes of the root file at `root`."""
    path, mark, query = root.partition("?") if root.startswith("http") else (root, "", "")
    return f"{volume_folder(path)}/{name}{mark}{query}"


def split_member_address(address: str) -> tuple[str, str] | None:
    """Return the address of the root file and the name of the file, or None if the address is not among volumes."""
    match = _MEMBER.fullmatch(address)
    if match is None:
        return None
    return f"{match['stem']}.nra{match['query'] or ''}", match["name"]


class MemberStorage:
    """A Storage whose root file is one of the volumes of `outer`. It finds its own volumes in the same folder."""

    def __init__(self, outer: Storage, name: str) -> None:
        self.address = member_address(outer.address, name)
        self.remote = outer.remote
        self._outer = outer
        self._name = name

    def head(self, size: int) -> tuple[bytes, int]:
        length = self._outer.size(self._name)
        if not length:
            return b"", 0
        (start,) = self._outer.read([(self._name, 0, min(size, length))])
        return bytes(start), length

    def read(self, ranges: Sequence[Range]) -> Sequence[bytes | memoryview]:
        return self._outer.read(self._outer_ranges(ranges))

    def size(self, name: str) -> int:
        return self._outer.size(self._outer_name(name))

    def prepare(self, names: Sequence[str]) -> None:
        self._outer.prepare([self._outer_name(name) for name in names])

    def forget(self, ranges: Sequence[Range]) -> bool:
        return self._outer.forget(self._outer_ranges(ranges))

    def close(self) -> None:
        self._outer.close()

    def _outer_name(self, name: str) -> str:
        return self._name if name == ROOT else name

    def _outer_ranges(self, ranges: Sequence[Range]) -> list[Range]:
        return [(self._outer_name(name), offset, size) for name, offset, size in ranges]


class RootAmongVolumes(MemberStorage):
    """A Storage that shows the root file of `outer` as the volume `name` too, which an edit is about to make of it."""

    def __init__(self, outer: Storage, name: str) -> None:
        super().__init__(outer, name)
        self.address = outer.address

    def _outer_name(self, name: str) -> str:
        return ROOT if name == self._name else name
