"""The join, which leads from a cell of a table to the file that it names.

Every source that has both rows and files goes through `Join`. What a sample then is depends on the kind of source: a
file with its rows in `folder/joined_samples.py`, and a row with its files in `table/named_media.py`.
"""

import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from nra_writer.sample import Notice, Reject, Skip
from nra_writer.sources.changes import stamp_of
from nra_writer.sources.discovery.private import PRIVATE_MEDIA, PRIVATE_RULES, Privacy, glob_for
from nra_writer.sources.files import SourceFile
from nra_writer.sources.join.file_index import FileIndex, paths_meant, plain_path


class NoFileError(ValueError):
    """A cell leads to no file that may be taken. The message may go into an archive, so it holds no full path."""


class PrivateFileError(NoFileError):
    """A cell leads to a private file. `left_out` has the file's name and the rule that leaves it out."""

    def __init__(self, left_out: Skip) -> None:
        super().__init__(PRIVATE_MEDIA)
        self.left_out = left_out


class Join:
    """Finds the files that cells name, among the files that were listed or else on the disk around the table.

    Only a listed file is matched loosely, by its name, its stem or its number. The rest of a disk may hold any number
    of unrelated files called `1.jpg`, so a cell reaches those by a path alone, and never out of the source's folder.
    """

    def __init__(
        self,
        listed: Iterable[SourceFile] = (),
        remarks: Iterable[Reject | Skip | Notice] = (),
        *,
        reaches_disk: bool = False,
        include: Iterable[str] | None = None,
    ) -> None:
        """`remarks` tell which files the listing left out as private. `include` has the globs that ask for such."""
        self._listed = {file.name: file for file in listed}
        self._index = FileIndex(self._listed)
        skips = (remark for remark in remarks if isinstance(remark, Skip))
        self._private = {plain_path(skip.key): skip for skip in skips if skip.rule in PRIVATE_RULES}
        self._reaches_disk = reaches_disk
        self._include = tuple(include or ())

    def files_named(self, cell: Any, table: SourceFile, split: str | None = None) -> list[SourceFile]:
        """Return every file that a cell of this table could mean. Raise NoFileError if there is none.

        `split` is the table's split, which helps to choose among several files.
        """
        if self._private:
            self._refuse_listed_as_private(str(cell), table)
        names = self._index.find(cell, table.name, split) if self._listed else []
        if names:
            return [self._listed[name] for name in names]
        if not self._reaches_disk:
            raise NoFileError("its media is not among the source's files")
        return [self._on_disk(str(cell), table)]

    def files_in_folder(self, cell: Any) -> list[SourceFile]:
        """Return the listed files in the folder that a cell names."""
        return [self._listed[name] for name in self._index.find_in_folder(cell)]

    def _refuse_listed_as_private(self, cell: str, table: SourceFile) -> None:
        """Raise if a cell's path, from the table's folder or the source's, leads to a private file or folder."""
        for folder in (posixpath.dirname(table.name), ""):
            parts = plain_path(posixpath.join(folder, plain_path(cell))).split("/")
            for end in range(1, len(parts) + 1):
                left_out = self._private.get("/".join(parts[:end]))
                if left_out:
                    raise PrivateFileError(left_out)

    def _on_disk(self, path: str, table: SourceFile) -> SourceFile:
        """Return the file at a cell's path, with its real path as its location. Raise if it is missing or private.

        A table can come from anyone, so only a local table's paths are followed.
        """
        if table.remote or table.member or "://" in path:
            raise NoFileError(
                f"its media is given by a path, {shown_path(path)}, and only a local table's local paths are followed"
            )
        root = os.path.join(os.path.realpath(table.root), "")
        folder = os.path.dirname(table.location)
        leads_outside = False
        for candidate in chain(paths_meant(path, folder, table.root), _moved_here(path, folder, table.root)):
            try:
                location = os.path.realpath(candidate)
                if not location.startswith(root):
                    leads_outside = True
                    continue
                status = os.stat(location)
            except (OSError, ValueError):
                continue
            if not stat.S_ISREG(status.st_mode):
                continue
            real_name = location.removeprefix(root)
            as_written = os.path.normpath(candidate)
            name = as_written.removeprefix(table.root) if as_written.startswith(table.root) else real_name
            rule = _privacy(self._include, os.path.dirname(table.path)).rule_for(name, status.st_size, real_name)
            if rule:
                raise PrivateFileError(Skip(name, rule))
            return SourceFile(name, status.st_size, stamp_of(status), "", location)
        problem = "lies outside the source" if leads_outside else "does not exist"
        raise NoFileError(f"its media, {shown_path(path)}, {problem}")


def shown_path(path: str) -> str:
    """Return a cell's path as a reject's reason may show it. A full path or a URL is cut to its file's name.

    The reason goes into the archive, where a full path would tell of this machine, and a URL could hold a signature.
    """
    if Privacy(None).rule_for(path):
        return "a hidden file or a file of keys"
    if _is_full_path(plain_path(path)) or "://" in path:
        path = path.replace("\\", "/").partition("?")[0].rpartition("/")[2]
    return repr(path)


def _moved_here(path: str, folder: str, root: str) -> Iterator[str]:
    """Yield where a full path from another machine may lead on this one: its endings, the longest first.

    An ending keeps the file's own folder, which may be the table's. A path that exists here has not moved.
    """
    plain = plain_path(path)
    if not _is_full_path(plain) or os.path.lexists(plain):
        return
    parts = plain.split("/")
    for start in range(1, len(parts) - 1):
        yield from paths_meant("/".join(parts[start:]), folder, root)
    if parts[-2] == os.path.basename(os.path.realpath(folder)):
        yield os.path.join(folder, parts[-1])


def _is_full_path(plain: str) -> bool:
    """Tell whether a path with forward slashes starts at the top of a disk, on any system."""
    return plain.startswith("/") or (plain[1:3] == ":/" and plain[0].isalpha())


@lru_cache(16)
def _privacy(include: tuple[str, ...], table_folder: str) -> Privacy:
    """Return the rules for the files that one table names. The table's own folder counts as asked for."""
    return Privacy([*include, glob_for(table_folder)])
