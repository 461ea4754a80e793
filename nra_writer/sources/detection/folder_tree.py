"""Finds which level of the samples' folders holds the splits, and which levels are left to mean something else."""

import re
from collections import defaultdict
from typing import NamedTuple

from nra_writer.sources.detection.survey import Family
from nra_writer.sources.discovery.splits import CONTAINERS, split_named, splits_among

_NO_CLASS = re.compile(r"unknown|unlabell?ed|all|none", re.IGNORECASE)
# This quick search spares `splits_among` a look at each of very many classes.
_HINT_OF_A_SPLIT = re.compile("train|val|test|dev|t10k|split=")


class _FolderPlace(NamedTuple):
    """A folder's name, with its split and its position among the names in its path that are not the split."""

    split: str
    position: int
    name: str


class FolderTree:
    """The samples' folders, with the depth of their splits and the levels that may hold classes.

    A *depth* counts every name in a path, from 0. A *level* counts only the names that may be a class, which leaves
    out the split and wrappers such as `images`. In `train/images/cat`, `cat` has depth 2 and level 0.

    `first_depth` is 1 if each path starts with the name of its source, and else 0. `has_companion_folders` says that
    the samples have further files in other folders.
    """

    def __init__(
        self, families: list[Family], first_depth: int, stated_splits: dict[str, str], has_companion_folders: bool
    ) -> None:
        self.families: defaultdict[str, list[Family]] = defaultdict(list)
        for family in families:
            self.families[family.folder].append(family)
        self.paths: dict[str, list[str]] = {}
        for folder in self.families:
            self.paths[folder] = folder.split("/") if folder else []
        self.first_depth = first_depth
        self.split_depth = _split_depth(list(self.paths.values()), first_depth, stated_splits, has_companion_folders)
        wrappers = self._wrappers()
        # For each folder, the depth of each of its levels.
        self.level_depths = {folder: self._level_depths(folder, wrappers) for folder in self.paths}
        self.level_count = max(map(len, self.level_depths.values()))

    def split_of(self, folder: str) -> str:
        """Return the name in a folder's path that is its split, or "" if it has none."""
        path = self.paths[folder]
        if self.split_depth is None or len(path) <= self.split_depth:
            return ""
        return path[self.split_depth]

    def names_at(self, level: int) -> dict[str, str]:
        """Return, for each folder that is deep enough, the name that its path has at this level."""
        return {
            folder: self.paths[folder][depths[level]]
            for folder, depths in self.level_depths.items()
            if len(depths) > level
        }

    def _depths_without_split(self, folder: str) -> list[int]:
        """Return the depths in a folder's path, other than those of its source's name and its split."""
        return [depth for depth in range(self.first_depth, len(self.paths[folder])) if depth != self.split_depth]

    def _level_depths(self, folder: str, wrappers: set[_FolderPlace]) -> list[int]:
        """Return the depths in a folder's path that may hold a class, being neither its split nor a wrapper."""
        split = self.split_of(folder)
        path = self.paths[folder]
        depths = self._depths_without_split(folder)
        return [depth for position, depth in enumerate(depths) if (split, position, path[depth]) not in wrappers]

    def _wrappers(self) -> set[_FolderPlace]:
        """Return the folders that only wrap all of a split's files, as `images` does in `val/images/1.jpg`."""
        paths_by_split: defaultdict[str, list[list[str]]] = defaultdict(list)
        for folder, path in self.paths.items():
            paths_by_split[self.split_of(folder)].append([path[depth] for depth in self._depths_without_split(folder)])
        only_children = []
        names_with_siblings: set[str] = set()
        for split, paths in paths_by_split.items():
            for position in range(max(map(len, paths))):
                names = {path[position] for path in paths if len(path) > position}
                if len(names) > 1:
                    names_with_siblings |= names
                    break
                only_children.append(_FolderPlace(split, position, names.pop()))
        # A name that has siblings in another split is a class, also in a split that has no other.
        return {place for place in only_children if place.name not in names_with_siblings and self._says_nothing(place)}

    def _says_nothing(self, place: _FolderPlace) -> bool:
        """Tell whether a folder's name only repeats its split, or is a word such as `images` or `unknown`."""
        if place.name.lower() in CONTAINERS or _NO_CLASS.fullmatch(place.name):
            return True
        is_below_split = self.split_depth is not None and place.position + self.first_depth >= self.split_depth
        if not is_below_split:
            return False
        return place.name == place.split or (split_named(place.name) or place.name) == split_named(place.split)


def _split_depth(
    paths: list[list[str]], first_depth: int, stated_splits: dict[str, str], has_companion_folders: bool
) -> int | None:
    """Return the outermost depth, from `first_depth` on, at which the folders are splits, or None if there is none."""
    for depth in range(first_depth, max(map(len, paths), default=0)):
        subfolders: dict[str, set[str]] = {}
        for path in paths:
            if len(path) > depth:
                subfolders.setdefault(path[depth], set()).update(path[depth + 1 : depth + 2])
        if stated_splits and stated_splits.keys() <= subfolders.keys():
            return depth
        if not _are_split_folders(subfolders, has_companion_folders):
            continue
        if len(subfolders) > 1:
            return depth
        # A lone folder such as `train_data` that wraps real splits is no split itself.
        inner_depth = _split_depth(paths, depth + 1, stated_splits, has_companion_folders)
        if inner_depth is None:
            return depth
        inner_splits = {split_named(path[inner_depth]) for path in paths if len(path) > inner_depth}
        holds_several_splits = len(inner_splits - {None}) > 1
        holds_only_splits = inner_depth == depth + 1 and None not in inner_splits
        return inner_depth if holds_several_splits or holds_only_splits else depth
    return None


def _are_split_folders(subfolders: dict[str, set[str]], has_companion_folders: bool) -> bool:
    """Tell whether the folders at one depth are splits. One `train` among `bus` and `car` is a class.

    `subfolders` maps the name of each of those folders to the names of the folders within it.
    """
    if not _HINT_OF_A_SPLIT.search("/".join(subfolders).lower()):
        return False
    splits = splits_among(subfolders)
    if not splits:
        return False
    other_count = len(subfolders.keys() - splits.keys())
    are_mostly_splits = len(set(splits.values())) > 1 and len(splits) >= other_count
    # An unknown name is a split if it holds the same classes, as in train/cat beside holdout/cat.
    have_same_classes = other_count < 3 and len(set.intersection(*subfolders.values())) > 1
    # Paired files seldom have classes, so our485 beside eval15 is a split.
    is_one_more_split = has_companion_folders and other_count == 1
    return other_count == 0 or are_mostly_splits or have_same_classes or is_one_more_split
