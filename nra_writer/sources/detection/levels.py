"""Proposes what each level of the samples' folders means: a split, a class, a field or nothing."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct

from nra_writer.sources.detection.survey import MANY_FAMILIES, Family, spread, stem_of
from nra_writer.sources.detection.words import holds_samples, is_no_class, names_annotations
from nra_writer.sources.discovery.path_patterns import literal
from nra_writer.sources.discovery.splits import CONTAINERS, split_named, splits_among

SPLIT_PART, LABEL_PART, _TWO_LEVELS = "{split}", "{label}", "{label:*/*}"
# With more folders than this and one file in each, a folder is a sample and no class.
_MOST_CLASSES_OF_ONE = 20
_NO_CLASS = re.compile(r"unknown|unlabell?ed|all|none", re.IGNORECASE)
_SHELF = re.compile(
    rf"({'|'.join(CONTAINERS)}|batch|fold|folder|vol|volume|disc|dir)[-_ ]?\d+|\d{{3}}[A-Z_]{{5}}", re.I
)
_DATE = re.compile(r"(19|20)\d\d([-_.]?[01]\d([-_.]?[0-3]\d)?)?")
_SPLIT_AND_CLASS = re.compile(r"(train|test|val)([-_]|(?=[A-Z]))(\w+)")


class Levels(Struct):
    """One meaning for every level of every folder."""

    # The piece of a pattern for each name in a folder's path. It is empty where the piece before spans it.
    pieces: dict[str, list[str]]
    doubt: str = ""
    # The split of each folder's name, where the name does not say it.
    split_values: dict[str, str] = {}

    def has(self, part: str, folder: str) -> bool:
        return any(f"{{{part}" in piece for piece in self.pieces[folder])

    def split_folder(self, folder: str) -> str:
        """Return the name in a folder's path that is its split, if one is."""
        named = zip(self.pieces[folder], folder.split("/"), strict=False)
        return next((name for piece, name in named if piece.startswith("{split")), "")

    def cover(self, folders: Iterable[str]) -> None:
        """Add folders that have had no say in the levels. Each is read like a known one as far as their paths agree."""
        known = {folder.partition("/")[0]: pieces[0] for folder, pieces in self.pieces.items() if pieces}
        has_splits = SPLIT_PART in known.values()
        for folder in folders:
            if folder not in self.pieces:
                path = folder.split("/") if folder else []
                self.pieces[folder] = list(map(literal, path))
                if path and (path[0] in known or (has_splits and split_named(path[0]))):
                    self.pieces[folder][0] = known.get(path[0], SPLIT_PART)

    def pattern_of(self, folder: str) -> str:
        return "".join(f"{piece}/" for piece in self.pieces[folder] if piece)


class _Tree:
    """The samples' folders, with the level of their splits and the levels that may hold classes."""

    def __init__(self, families: list[Family], skipped: int, stated_splits: dict[str, str], has_trees: bool) -> None:
        self.families: defaultdict[str, list[Family]] = defaultdict(list)
        for family in families:
            self.families[family.folder].append(family)
        self.paths = {folder: folder.split("/") if folder else [] for folder in self.families}
        self._skipped = skipped
        self.split_depth = _split_depth(list(self.paths.values()), skipped, stated_splits, has_trees)
        wrappers = self._wrappers()
        # The depths of each folder's path that are neither its split nor a wrapper.
        self.free = {
            folder: [depth for at, depth in enumerate(self._depths(folder)) if self._place(folder, at) not in wrappers]
            for folder in self.paths
        }

    def split_of(self, folder: str) -> str:
        path = self.paths[folder]
        return path[self.split_depth] if self.split_depth is not None and len(path) > self.split_depth else ""

    def names_at(self, level: int) -> dict[str, str]:
        """Return each folder's name at one of the free levels."""
        return {folder: self.paths[folder][free[level]] for folder, free in self.free.items() if len(free) > level}

    def levels(self, meanings: dict[int, str], doubt: str = "") -> Levels:
        """A free level with no meaning is spelt out if it has one name, and else only keeps samples apart."""
        deepest = max(map(len, self.free.values()))
        varies = [len(set(self.names_at(level).values())) > 1 for level in range(deepest)]
        pieces = {}
        for folder, path in self.paths.items():
            own = ["{_source}"] * self._skipped + [literal(name) for name in path[self._skipped :]]
            for depth, name in enumerate(path):
                if name == self.split_of(folder) and depth >= self._skipped and depth not in self.free[folder]:
                    own[depth] = SPLIT_PART
            for level, depth in enumerate(self.free[folder]):
                if level in meanings:
                    own[depth] = meanings[level]
                elif varies[level]:
                    own[depth] = f"{{_folder{level + 1}}}"
            # A class with no folders below it is one level deep.
            if _TWO_LEVELS in own and "" not in own:
                own[own.index(_TWO_LEVELS)] = LABEL_PART
            pieces[folder] = own[: len(path)]
        return Levels(pieces, doubt)

    def with_innermost_classes(self, doubt: str) -> Levels:
        """In a tree of kinds within kinds, each sample's own folder is its class, however deep it lies."""
        levels = self.levels({}, doubt)
        for folder, free in self.free.items():
            if free:
                levels.pieces[folder][free[-1]] = LABEL_PART
        return levels

    def _depths(self, folder: str) -> list[int]:
        return [depth for depth in range(self._skipped, len(self.paths[folder])) if depth != self.split_depth]

    def _place(self, folder: str, at: int) -> tuple[str, int, str]:
        return self.split_of(folder), at, self.paths[folder][self._depths(folder)[at]]

    def _wrappers(self) -> set[tuple[str, int, str]]:
        """Return the split, level and name of each folder that only wraps a split's files, as in val/images."""
        by_split: defaultdict[str, list[list[str]]] = defaultdict(list)
        for folder, path in self.paths.items():
            by_split[self.split_of(folder)].append([path[depth] for depth in self._depths(folder)])
        lone, among_others = set(), set[str]()
        for split, rests in by_split.items():
            at = 0
            while len(names := {rest[at] for rest in rests if len(rest) > at}) == 1:
                lone.add((split, at, names.pop()))
                at += 1
            among_others |= names

        def wraps(split: str, at: int, name: str) -> bool:
            is_within = self.split_depth is not None and at + self._skipped >= self.split_depth
            repeats_split = is_within and (name == split or (split_named(name) or name) == split_named(split))
            return repeats_split or name.lower() in CONTAINERS or bool(_NO_CLASS.fullmatch(name))

        return {(split, at, name) for split, at, name in lone if name not in among_others and wraps(split, at, name)}


def propose_levels(
    families: list[Family],
    *,
    prefixed: bool = False,
    known_classes: Collection[str] = (),
    label: str | bool | None = None,
    has_trees: bool = False,
    are_in_splits: bool = False,
    stated_splits: dict[str, str] | None = None,
) -> list[Levels]:
    """Return the likeliest meaning first. `label` is source.label, which settles whether there are classes.

    `has_trees` says that the samples have files in other folders, and `are_in_splits` that lists name whole folders.
    """
    if not prefixed and label is not False and (joined := _splits_joined_to_classes(families)):
        return [joined]
    tree = _Tree(families, int(prefixed), stated_splits or {}, has_trees)
    proposals = list(_meanings(tree, known_classes, label, has_trees, are_in_splits))
    for levels in proposals:
        levels.split_values = stated_splits or {}
    return proposals


def _meanings(
    tree: _Tree, known: Collection[str], label: str | bool | None, has_trees: bool, are_in_splits: bool
) -> Iterator[Levels]:
    level = None if label is False else _varying_level(tree, 0, known)
    if level is None:
        innermost = max(map(len, tree.free.values())) - 1
        is_wanted = label == "label" or not set(tree.names_at(max(innermost, 0)).values()).isdisjoint(known)
        yield tree.levels({innermost: LABEL_PART} if is_wanted else {})
        return
    names = tree.names_at(level)
    shown = " and ".join(sorted(set(names.values()))[:2])
    as_field = {level: "{group}"}
    if label or not set(names.values()).isdisjoint(known):
        doubt = ""
    elif are_in_splits or (has_trees and _differ_by_split(tree, names)):
        yield tree.levels(as_field)
        yield tree.levels({level: LABEL_PART}, f"no folder such as {shown} is in two splits, as a class would be")
        return
    else:
        doubt = _against_classes(set(names.values()))
    below = _varying_level(tree, level + 1)
    if below is not None and _are_groups(names, tree.names_at(below)):
        example = next(folder for folder in tree.paths if len(tree.free[folder]) > below)
        doubt = f"{example} has two levels of folders, and either could be the class"
        if _varying_level(tree, below + 1) is not None:
            yield tree.with_innermost_classes(doubt)
        if all(free[below] == free[level] + 1 for free in tree.free.values() if len(free) > below):
            yield tree.levels({level: _TWO_LEVELS, below: ""}, doubt)
        yield tree.levels({level: "{group}", below: LABEL_PART}, doubt)
        yield tree.levels({level: LABEL_PART, below: "{group}"}, doubt)
        yield tree.levels({level: "{group}", below: "{subgroup}"}, doubt)
        return
    yield tree.levels({level: LABEL_PART}, doubt)
    if doubt or len(names) <= MANY_FAMILIES:
        yield tree.levels(as_field, doubt or f"folders such as {shown} are most likely classes")


def _varying_level(tree: _Tree, first: int, known: Collection[str] = ()) -> int | None:
    """Return the first level whose folders differ, other than by how many files fit in one."""
    for level in range(first, max(map(len, tree.free.values()))):
        names = tree.names_at(level)
        distinct = set(names.values())
        if len(distinct) > 1 and (not distinct.isdisjoint(known) or not _are_shelves(tree, names)):
            return level
    return None


def _are_shelves(tree: _Tree, names: dict[str, str]) -> bool:
    """Tell whether folders only keep a large set tidy: numbered parts, the starts of hashes, or one for each file."""
    distinct = set(names.values())
    if all(_SHELF.fullmatch(name) for name in distinct):
        return True
    counts = (len(family.files) for folder in names for family in tree.families[folder])
    if len(distinct) > _MOST_CLASSES_OF_ONE and sum(counts) == len(distinct):
        return True

    def starts_its_files(folder: str) -> bool:
        name = names[folder]
        stems = [stem_of(file) for file in spread(tree.families[folder][0].files, 5)]
        if name.isdecimal() and len(name) > 3 and all(stem.isdecimal() and len(stem) < 19 for stem in stems):
            return all(stem.startswith(name) or 0 <= int(stem) - int(name) < 1000 for stem in stems)
        return len(name) <= 3 and all(re.fullmatch(rf"{re.escape(name)}[0-9a-f]{{8,}}", stem) for stem in stems)

    is_numbered_by_thousands = all(name.isdecimal() and len(name) < 19 and int(name) % 1000 == 0 for name in distinct)
    is_hash_or_shard = all(map(starts_its_files, spread(list(names), 20)))
    first = next(iter(names))
    has_long_names = len(stem_of(tree.families[first][0].files[0])) > len(names[first])
    return is_hash_or_shard and (is_numbered_by_thousands or has_long_names)


def _against_classes(names: set[str]) -> str:
    if all(_DATE.fullmatch(name) for name in names):
        return f"folders such as {min(names)} are dates, and may be no classes"
    few = sorted(names) if len(names) <= 8 else []
    holding, annotating = list(filter(holds_samples, few)), list(filter(names_annotations, few))
    if holding and annotating:
        return f"{annotating[0]} seems to describe {holding[0]}, but the names of their files do not match"
    if odd := list(filter(is_no_class, few)):
        return f"{odd[0]} seems to be a folder of a project, and no class"
    return ""


def _differ_by_split(tree: _Tree, names: dict[str, str]) -> bool:
    places = {(tree.split_of(folder), name) for folder, name in names.items()}
    return len({split for split, _ in places}) > 1 and len(places) == len(set(names.values()))


def _are_groups(classes: dict[str, str], below: dict[str, str]) -> bool:
    """Tell whether the folders within classes say something more. A number or a video's name does not."""
    inner: defaultdict[str, set[str]] = defaultdict(set)
    for folder, name in below.items():
        if not name.isdecimal() and not (classes[folder] in name and re.search(r"\d", name)):
            inner[classes[folder]].add(name)
    return 2 * sum(len(names) > 1 for names in inner.values()) >= len(set(classes.values()))


def _splits_joined_to_classes(families: list[Family]) -> Levels | None:
    """Read trainA, trainB, testA and testB as two splits of two classes."""
    folders = {family.folder for family in families}
    parents = {folder.rpartition("/")[0] for folder in folders}
    matches = [match for folder in folders if (match := _SPLIT_AND_CLASS.fullmatch(folder.rpartition("/")[2]))]
    splits, marks, classes = ({match[group] for match in matches} for group in (1, 2, 3))
    is_whole = len(matches) == len(folders) == len(splits) * len(classes) and len(parents) == len(marks) == 1
    is_role = any(holds_samples(name) or names_annotations(name) or name.isdecimal() for name in classes)
    if not is_whole or min(len(splits), len(classes)) < 2 or is_role:
        return None
    above = [literal(name) for name in parents.pop().split("/") if name]
    name = f"{{split:train,test,val}}{marks.pop()}{LABEL_PART}"
    return Levels({folder: [*above, name] for folder in folders})


def _split_depth(paths: list[list[str]], first: int, stated: dict[str, str], has_trees: bool) -> int | None:
    """Return the depth whose folders are splits. One `train` among `bus` and `car` is a class."""
    for depth in range(first, max(map(len, paths), default=0)):
        below: dict[str, set[str]] = {}
        for path in paths:
            if len(path) > depth:
                below.setdefault(path[depth], set()).update(path[depth + 1 : depth + 2])
        if stated and stated.keys() <= below.keys():
            return depth
        splits = splits_among(below) if re.search("train|val|test|dev|t10k|split=", "/".join(below).lower()) else {}
        if not splits:
            continue
        others = [name for name in below if name not in splits]
        are_several = len(set(splits.values())) > 1 and len(splits) >= len(others)
        # As in train/cat beside holdout/cat.
        have_same_classes = len(others) < 3 and len(set.intersection(*below.values())) > 1
        # Paired files seldom have classes, so our485 beside eval15 is a split.
        is_one_more = has_trees and len(others) == 1
        if not (have_same_classes or not others or are_several or is_one_more):
            continue
        if len(below) > 1:
            return depth
        # A lone folder such as `train_data` that wraps real splits is no split itself.
        deeper = _split_depth(paths, depth + 1, stated, has_trees)
        inner = {path[deeper] for path in paths if len(path) > deeper} if deeper is not None else set()
        wraps = len({split_named(name) for name in inner} - {None}) > 1 or (
            deeper == depth + 1 and all(map(split_named, inner))
        )
        return deeper if wraps else depth
    return None
