"""Finds the file that a table's cell means: by its path, its name, its stem or its number."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from nra_writer.formats import MEDIA_FIELDS, field_of, split_extension
from nra_writer.sources.discovery.splits import splits_of_files


def plain_path(path: str) -> str:
    """Normalize a path for comparison, even if it was typed on Windows or stored by macOS with accents apart."""
    return posixpath.normpath(unicodedata.normalize("NFC", path.strip().replace("\\", "/")))


def paths_meant(cell: str, folder: str, root: str = "") -> Iterator[str]:
    """Return the paths that a table's cell may mean: relative to the table's `folder` first, and then to `root`.

    Each is tried as written, with forward slashes, and in both Unicode forms.
    """
    typed = cell.strip().replace("\\", "/")
    spellings = dict.fromkeys([cell, typed, *(unicodedata.normalize(form, typed) for form in ("NFC", "NFD"))])
    return (posixpath.join(start, spelling) for start in dict.fromkeys((folder, root)) for spelling in spellings)


def splits_of_folders(names: Iterable[str]) -> dict[str, str | None]:
    """Return the split of each folder that holds one of these files, judged by the folders' names alone."""
    # A file named "-" stands in for each folder's files, so that their own names give no split.
    splits = splits_of_files({posixpath.join(posixpath.dirname(name), "-") for name in names})
    return {posixpath.dirname(name): split for name, split in splits.items()}


class FileIndex:
    """The names of a source's files, indexed so that a table's cell can find the file that it means."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_path = {plain_path(name): name for name in names}
        self._by_ending: defaultdict[str | int, list[str]] = defaultdict(list)
        self._by_folder: defaultdict[str, list[str]] = defaultdict(list)
        self._splits = splits_of_folders(self._by_path)
        media_folders = {posixpath.dirname(path) for path in self._by_path if field_of(path) in MEDIA_FIELDS}
        # The folders with media in or below them. In a source with no media, any file counts.
        self._folders: set[str] = set()
        for folder in media_folders or self._splits:
            parts = folder.split("/")
            self._folders.update("/".join(parts[:end]) for end in range(len(parts) + 1))
        # Each folder, with the extension of each file in or below it.
        self._extensions: set[tuple[str, str]] = set()
        for folder, extension in {(posixpath.dirname(path), split_extension(path)[1]) for path in self._by_path}:
            parts = folder.split("/")
            self._extensions.update(("/".join(parts[:end]), extension) for end in range(len(parts) + 1))
        self._folder_names = {part for folder in self._splits for part in folder.split("/")}

    def find(self, cell: Any, table: str, split: str | None) -> list[str]:
        """Return the name of every file that a cell of the file `table` could mean.

        An exact path wins. Otherwise the cell is matched against the ends of paths, without their extensions too, and
        against numbered names. `split` is the table's split, which helps to choose among several matches.
        """
        if type(cell) is float and cell.is_integer():
            cell = int(cell)
        if type(cell) not in (str, int):
            return []
        text = str(cell).strip()
        if not text or len(text) > 4096:
            return []
        path = plain_path(text)
        folder = plain_path(posixpath.dirname(table)).removeprefix(".")
        # Only a path with a folder in it may count from the source's top. A bare name counts from the table's folder.
        root = "" if "/" in path else folder
        for candidate in paths_meant(path, folder, root):
            exact = self._by_path.get(plain_path(candidate))
            if exact:
                return [exact]
        parts = path.split("/")
        endings: list[str | int] = ["/".join(parts[-2:])]
        # A path from another machine has folders that the source lacks, so its bare name is tried too. A path whose
        # folder is in the source means that folder.
        if len(parts) > 1 and parts[-2] not in self._folder_names:
            endings.append(parts[-1])
        if path.isascii() and path.isdecimal() and len(path) < 19:
            endings.append(int(path))
        matches = next(filter(None, map(self._ending_in, endings)), [])
        # A table that lies among such files as it names means only those in its own folder and below.
        extension = split_extension(path)[1]
        has_like_files = (folder, extension) in self._extensions or field_of(path) not in MEDIA_FIELDS
        if folder and folder in self._folders and has_like_files and not path.startswith(".."):
            matches = [match for match in matches if match.startswith(f"{folder}/") or match == path]
        if len(matches) > 1:
            matches = self._likeliest(matches, path, table, split)
        return [self._by_path[match] for match in matches]

    def _likeliest(self, matches: list[str], path: str, table: str, split: str | None) -> list[str]:
        """Narrow down the files that a cell's `path` matches, by three clues in turn. A clue that fits none is ignored.

        The clues are: the file ends in the cell's whole path, the table is named after the file's folder, and the file
        is in the table's split.
        """
        matches = [match for match in matches if _ends_in_path(match, path)] or matches
        if len(matches) > 1:
            table_stem = split_extension(posixpath.basename(table))[0]
            matches = [match for match in matches if _names_a_folder(table_stem, match)] or matches
        if len(matches) > 1 and split:
            matches = [match for match in matches if self._splits[posixpath.dirname(match)] == split] or matches
        return matches

    def find_in_folder(self, cell: Any) -> list[str]:
        """Return the files in the folder whose name, or whose path's end, is the cell."""
        if not self._by_folder:
            for path, name in self._by_path.items():
                parts = path.split("/")[:-1]
                for key in {*parts, *("/".join(parts[depth : depth + 2]) for depth in range(len(parts)))}:
                    self._by_folder[key].append(name)
        return self._by_folder.get("/".join(plain_path(str(cell)).split("/")[-2:]), [])

    def _ending_in(self, ending: str | int) -> list[str]:
        """Return the paths that have this ending: a name or `folder/name`, with or without its extension.

        An int matches a stem that is that number, whatever zeros lead it. Case is ignored if nothing matches exactly.
        """
        # The index is built on first use, since most tables give exact paths and never need it.
        if not self._by_ending:
            for path in self._by_path:
                parts = path.split("/")
                names = {parts[-1], "/".join(parts[-2:])}
                keys: set[str | int] = {*names, *(split_extension(name)[0] for name in names)}
                keys |= {name.lower() for name in names}
                stem = split_extension(parts[-1])[0]
                if stem.isascii() and stem.isdecimal() and len(stem) < 19:
                    keys.add(int(stem))
                for key in keys:
                    self._by_ending[key].append(path)
        return self._by_ending.get(ending) or self._by_ending.get(str(ending).lower(), [])


def _ends_in_path(name: str, path: str) -> bool:
    """Tell whether a file's name, with or without its extension, ends in all the parts of `path`."""
    stem = split_extension(name)[0]
    return f"/{name}".endswith(f"/{path}") or f"/{stem}".endswith(f"/{path}")


def _names_a_folder(stem: str, path: str) -> bool:
    """Tell whether a table's stem has the name of a file's folder as a whole word, as `labels of site 2` does."""
    folder = posixpath.basename(posixpath.dirname(path))
    return len(folder) > 2 and bool(re.search(rf"(?<![^\W_]){re.escape(folder)}(?![^\W_])", stem))
