"""Finds the files under a local folder."""

import errno
import os
import re
import stat
from collections.abc import Callable, Collection

from nra_writer.sample import Reject, Skip
from nra_writer.sources.changes import stamp_of
from nra_writer.sources.discovery.private import HIDDEN, Privacy, is_secret
from nra_writer.sources.files import SourceFile

JUNK = "left by an operating system or a tool"
_JUNK_FILES = frozenset({".DS_Store", "Thumbs.db", "thumbs.db", "ehthumbs.db", "desktop.ini", "Desktop.ini"})
# Each of these folders is counted as one skipped entry, without a look inside.
TOOL_FOLDERS = frozenset(
    {".git", ".hg", ".svn", ".cache", ".ipynb_checkpoints", ".Trashes", ".Spotlight-V100", ".fseventsd"}
    | {"lost+found", "$RECYCLE.BIN", "System Volume Information", "@eaDir"}
)
# What `pack` leaves beside an archive.
_PACK_WORK = re.compile(r"\..+\.nra\.work")


def is_junk(name: str) -> bool:
    """Tell whether a file is one that Windows or macOS leaves behind, such as `.DS_Store`."""
    base = name[name.rfind("/") + 1 :]
    return base in _JUNK_FILES or base[:2] == "._" or "__MACOSX/" in name


def printable(name: str) -> str:
    """Return a file's name with any bytes that are not UTF-8 spelt out as escapes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


class Walk:
    """Gathers what lies under `root`, which ends in a slash. Links are followed, but never round a loop."""

    def __init__(self, root: str, build_paths: Collection[str], privacy: Privacy) -> None:
        self.files: list[SourceFile] = []
        self.remarks: list[Reject | Skip] = []
        # The folders that could not be read.
        self.closed_folders: list[Reject] = []
        # The real path of each link that leads out of the source or to a secret, by the link's location.
        self.links: dict[str, str] = {}
        self._root = root
        self._privacy = privacy
        self._real_root = os.path.join(os.path.realpath(root), "")
        # Real paths of the build's own output and work.
        self._build_paths = build_paths

    def add_file(self, name: str, status: os.stat_result) -> None:
        """Add a regular file. Reject a name that is not UTF-8, and skip a pipe, a socket or a device."""
        if not name.isascii() and printable(name) != name:
            self.remarks.append(Reject(printable(name), "its name is not UTF-8, which the format needs: rename it"))
        elif stat.S_ISREG(status.st_mode):
            self.files.append(SourceFile(name, status.st_size, stamp_of(status), self._root, name))
        else:
            self.remarks.append(Skip(name, "a pipe, a socket or a device"))

    def note_link(self, name: str) -> None:
        """Record where a link leads, if that is out of the source or to a file of keys."""
        target = os.path.realpath(self._root + name)
        if not f"{target}/".startswith(self._real_root) or is_secret(target.removeprefix(self._real_root)):
            self.links[self._root + name] = target

    def add_folder(self, start: str = "", enter: Callable[[str], bool] | None = None) -> None:
        """Add every file under the folder `start`. `enter`, if given, says which subfolders to go into."""
        waiting: list[tuple[str, tuple[str, ...]]] = [(start, ())]
        while waiting:
            folder, real_ancestors = waiting.pop()
            real_path = os.path.realpath(self._root + folder)
            if real_path in real_ancestors:
                self.remarks.append(Skip(printable(folder), "a link that loops"))
                continue
            try:
                subfolders = self._scan(folder, real_path)
            except OSError as error:
                self.closed_folders.append(Reject(printable(folder), error.strerror or "unreadable"))
                continue
            waiting += [(name, (*real_ancestors, real_path)) for name in subfolders if enter is None or enter(name)]

    def _scan(self, folder: str, real_path: str) -> list[str]:
        """Add the files that lie directly in one folder, and return the names of its subfolders."""
        prefix = f"{folder}/" if folder else ""
        build_names = {os.path.basename(path) for path in self._build_paths if os.path.dirname(path) == real_path}
        subfolders = []
        # A hidden folder may be huge. Its own entries are listed, for the summary, and nothing below them.
        is_left_out = not self._privacy.may_ask_for_files_in(folder)
        # With a descriptor, each stat looks up one name and not a whole path.
        descriptor = os.open(self._root + folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with os.scandir(descriptor) as entries:
                for entry in entries:
                    if entry.name in build_names:
                        continue
                    name = prefix + entry.name
                    if is_left_out:
                        self.remarks.append(Skip(printable(name), self._privacy.rule_for(name) or HIDDEN))
                        continue
                    try:
                        status = entry.stat()
                    except OSError as error:
                        self._add_unreachable(name, error)
                        continue
                    if entry.is_symlink():
                        self.note_link(name)
                    if not stat.S_ISDIR(status.st_mode):
                        self.add_file(name, status)
                    elif entry.name in TOOL_FOLDERS or _PACK_WORK.fullmatch(entry.name):
                        self.remarks.append(Skip(printable(name), JUNK))
                    else:
                        subfolders.append(name)
        finally:
            os.close(descriptor)
        return subfolders

    def _add_unreachable(self, name: str, error: OSError) -> None:
        """Record an entry that `stat` failed on: a looping link is skipped, and anything else is rejected."""
        if error.errno == errno.ELOOP:
            self.remarks.append(Skip(printable(name), "a link that loops"))
        elif error.errno == errno.ENOENT:
            self.remarks.append(Reject(printable(name), "it is a link to nothing, or has been removed"))
        else:
            self.remarks.append(Reject(printable(name), f"it cannot be read: {error.strerror}"))
