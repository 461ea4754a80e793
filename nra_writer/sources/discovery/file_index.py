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
    """The same for a path typed on Windows, or stored by macOS with its accents apart."""
    return posixpath.normpath(unicodedata.normalize("NFC", path.strip().replace("\\", "/")))


def paths_meant(cell: str, folder: str, root: str = "") -> Iterator[str]:
    """Give the paths that a cell may spell: from its table's folder and then from the source's, as any system does."""
    typed = cell.strip().replace("\\", "/")
    spellings = dict.fromkeys([cell, typed, *(unicodedata.normalize(form, typed) for form in ("NFC", "NFD"))])
    return (posixpath.join(start, spelling) for start in dict.fromkeys((folder, root)) for spelling in spellings)


def splits_of_folders(names: Iterable[str]) -> dict[str, str | None]:
    """By the name of each folder that holds one of these files."""
    splits = splits_of_files({f"{folder}/-" if (folder := posixpath.dirname(name)) else "-" for name in names})
    return {posixpath.dirname(name): split for name, split in splits.items()}


class FileIndex:
    def __init__(self, names: Iterable[str]) -> None:
        self._by_path = {plain_path(name): name for name in names}
        self._by_ending: defaultdict[str | int, list[str]] = defaultdict(list)
        self._by_folder: defaultdict[str, list[str]] = defaultdict(list)
        self._splits = splits_of_folders(self._by_path)
        with_media = {posixpath.dirname(path) for path in self._by_path if field_of(path) in MEDIA_FIELDS}
        self._folders = {
            "/".join(parts[:end])
            for parts in (folder.split("/") for folder in with_media or self._splits)
            for end in range(len(parts) + 1)
        }
        self._folder_names = {part for folder in self._splits for part in folder.split("/")}

    def find(self, cell: Any, table: str, split: str | None) -> list[str]:
        """Every file that the cell could mean. `split` is the table's, and settles which of two is meant."""
        if type(cell) is float and cell.is_integer():
            cell = int(cell)
        if type(cell) not in (str, int) or not (text := str(cell).strip()) or len(text) > 4096:
            return []
        path, folder = plain_path(text), plain_path(posixpath.dirname(table)).removeprefix(".")
        # A bare name beside another folder's table is not that of a file at the top.
        for meant in paths_meant(path, folder, "" if "/" in path else folder):
            if exact := self._by_path.get(plain_path(meant)):
                return [exact]
        parts = path.split("/")
        endings: list[str | int] = ["/".join(parts[-2:])]
        # A path from another machine has folders that are not here. One with a folder that is here means that folder.
        if len(parts) > 1 and parts[-2] not in self._folder_names:
            endings.append(parts[-1])
        endings += [int(path)] if path.isascii() and path.isdecimal() and len(path) < 19 else []
        found = next(filter(None, map(self._ending_in, endings)), [])
        # A table among its files speaks only of those.
        if folder and folder in self._folders and not path.startswith(".."):
            found = [one for one in found if one.startswith(f"{folder}/") or one == path]
        if len(found) > 1:
            whole = [
                one
                for one in found
                if f"/{path}" in (f"/{one}"[-len(path) - 1 :], f"/{split_extension(one)[0]}"[-len(path) - 1 :])
            ]
            found = whole or found
        if len(found) > 1:
            # A table such as `labels of site 2.csv` is about the folder that it is named after.
            stem = split_extension(posixpath.basename(table))[0]
            named = [one for one in found if _names_a_folder(stem, one)]
            found = named or found
        if len(found) > 1 and split:
            found = [one for one in found if self._splits[posixpath.dirname(one)] == split] or found
        return [self._by_path[one] for one in found]

    def find_in_folder(self, cell: Any) -> list[str]:
        """Return the files in the folder whose name, or whose path's end, is the cell."""
        if not self._by_folder:
            for path, name in self._by_path.items():
                parts = path.split("/")[:-1]
                for key in {*parts, *("/".join(parts[at : at + 2]) for at in range(len(parts)))}:
                    self._by_folder[key].append(name)
        return self._by_folder.get("/".join(plain_path(str(cell)).split("/")[-2:]), [])

    def _ending_in(self, ending: str | int) -> list[str]:
        # Most tables give exact paths, and never need this.
        if not self._by_ending:
            for path in self._by_path:
                parts = path.split("/")
                names = {parts[-1], "/".join(parts[-2:])}
                keys: set[str | int] = {*names, *(split_extension(name)[0] for name in names)}
                keys |= {name.lower() for name in names}
                if (stem := split_extension(parts[-1])[0]).isascii() and stem.isdecimal() and len(stem) < 19:
                    keys.add(int(stem))
                for key in keys:
                    self._by_ending[key].append(path)
        return self._by_ending.get(ending) or self._by_ending.get(str(ending).lower(), [])


def _names_a_folder(stem: str, path: str) -> bool:
    folder = posixpath.basename(posixpath.dirname(path))
    return len(folder) > 2 and bool(re.search(rf"(?<![^\W_]){re.escape(folder)}(?![^\W_])", stem))
