"""Proposes what each level of the samples' folders means: a split, a class, a field or nothing."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct

from nra_writer.sources.detection.folder_tree import FolderTree
from nra_writer.sources.detection.survey import MANY_FAMILIES, Family, evenly_spaced, stem_of
from nra_writer.sources.detection.words import is_unlikely_class, suggests_annotations, suggests_samples
from nra_writer.sources.discovery.path_patterns import literal
from nra_writer.sources.discovery.splits import CONTAINERS, split_named

SPLIT_PART = "{split}"
_LABEL_PART = "{label}"
_LABEL_OF_TWO_LEVELS = "{label:*/*}"
# With more folders than this and one file in each, a folder is a sample and no class.
_MOST_CLASSES_OF_ONE = 20
# This matches folders such as `part_3`, and a camera's `100CANON`.
_NUMBERED_BATCH = re.compile(
    rf"({'|'.join(CONTAINERS)}|batch|fold|folder|vol|volume|disc|dir)[-_ ]?\d+|\d{{3}}[A-Z_]{{5}}", re.I
)
_DATE = re.compile(r"(19|20)\d\d([-_.]?[01]\d([-_.]?[0-3]\d)?)?")
_SPLIT_AND_CLASS = re.compile(r"(?P<split>train|test|val)(?P<separator>[-_]|(?=[A-Z]))(?P<label>\w+)")


class FolderMeanings(Struct):
    """One meaning for every name in the path of every folder of samples."""

    # Each folder's piece of a pattern for each name in its path, such as `["{split}", "{label}"]` for `train/cat`.
    # A piece is empty where the piece before it spans two names.
    pieces: dict[str, list[str]]
    doubt: str = ""
    # The split of each folder's name, where the name does not say it.
    split_values: dict[str, str] = {}

    def has_part(self, part: str, folder: str) -> bool:
        """Tell whether a folder's pattern has a named part, such as `label` or `split`."""
        return any(f"{{{part}" in piece for piece in self.pieces[folder])

    def any_has_part(self, part: str) -> bool:
        """Tell whether any folder's pattern has a named part, such as `label` or `split`."""
        return any(self.has_part(part, folder) for folder in self.pieces)

    def split_folder(self, folder: str) -> str:
        """Return the name in a folder's path that is its split, or "" if none is."""
        for piece, name in zip(self.pieces[folder], folder.split("/"), strict=False):
            if piece.startswith("{split"):
                return name
        return ""

    def add_missing(self, folders: Iterable[str]) -> None:
        """Give a pattern to each of these folders that has none yet.

        Its path is spelt out, except that its top folder means what it does for the known folders, such as a split.
        """
        top_pieces = {folder.partition("/")[0]: pieces[0] for folder, pieces in self.pieces.items() if pieces}
        tops_are_splits = SPLIT_PART in top_pieces.values()
        for folder in folders:
            if folder in self.pieces:
                continue
            path = folder.split("/") if folder else []
            pieces = list(map(literal, path))
            if path and path[0] in top_pieces:
                pieces[0] = top_pieces[path[0]]
            elif path and tops_are_splits and split_named(path[0]):
                pieces[0] = SPLIT_PART
            self.pieces[folder] = pieces

    def pattern_of(self, folder: str) -> str:
        """Return a folder's pattern with a final slash, such as `{split}/{label}/`. For the top folder it is ""."""
        return "".join(f"{piece}/" for piece in self.pieces[folder] if piece)


def propose_folder_meanings(
    families: list[Family],
    *,
    prefixed: bool = False,
    known_classes: Collection[str] = (),
    label: str | bool | None = None,
    has_companion_folders: bool = False,
    lists_name_folders: bool = False,
    stated_splits: dict[str, str] | None = None,
) -> list[FolderMeanings]:
    """Return what the folders of these families could mean, with the likeliest meaning first.

    `prefixed` says that each path starts with its source's name. `label` is source.label, which settles whether there
    are classes. `has_companion_folders` says that the samples have further files in other folders, and
    `lists_name_folders` that joined lists name whole folders.
    """
    if not prefixed and label is not False:
        combined = _split_and_class_in_one_name(families)
        if combined:
            return [combined]
    first_depth = 1 if prefixed else 0
    tree = FolderTree(families, first_depth, stated_splits or {}, has_companion_folders)
    proposals = list(_possible_meanings(tree, known_classes, label, has_companion_folders, lists_name_folders))
    for meanings in proposals:
        meanings.split_values = stated_splits or {}
    return proposals


def _possible_meanings(
    tree: FolderTree,
    known_classes: Collection[str],
    label: str | bool | None,
    has_companion_folders: bool,
    lists_name_folders: bool,
) -> Iterator[FolderMeanings]:
    """Yield the readings of the first level at which the folders differ: as classes, or as a field called `group`.

    The likeliest comes first. If no level differs, there is one reading, which has a class only if the user asks for
    one or an earlier build knew it.
    """
    level = None if label is False else _varying_level(tree, 0, known_classes)
    if level is None:
        innermost = tree.level_count - 1
        innermost_names = set(tree.names_at(max(innermost, 0)).values())
        if label == "label" or not innermost_names.isdisjoint(known_classes):
            yield _meanings(tree, {innermost: _LABEL_PART})
        else:
            yield _meanings(tree, {})
        return

    names = tree.names_at(level)
    distinct_names = set(names.values())
    examples = " and ".join(sorted(distinct_names)[:2])
    if label or not distinct_names.isdisjoint(known_classes):
        doubt = ""
    elif lists_name_folders or (has_companion_folders and _each_lies_in_one_split(tree, names)):
        yield _meanings(tree, {level: "{group}"})
        doubt = f"no folder such as {examples} is in two splits, as a class would be"
        yield _meanings(tree, {level: _LABEL_PART}, doubt)
        return
    else:
        doubt = _evidence_against_classes(distinct_names)

    inner_level = _varying_level(tree, level + 1)
    if inner_level is not None and _subfolders_have_meaning(names, tree.names_at(inner_level)):
        yield from _meanings_of_two_levels(tree, level, inner_level)
        return
    yield _meanings(tree, {level: _LABEL_PART}, doubt)
    if doubt or len(names) <= MANY_FAMILIES:
        yield _meanings(tree, {level: "{group}"}, doubt or f"folders such as {examples} are most likely classes")


def _meanings_of_two_levels(tree: FolderTree, outer: int, inner: int) -> Iterator[FolderMeanings]:
    """Yield the readings of folders such as `alphabet/character`, where either level could be the class.

    Each has a doubt, so the user must choose.
    """
    deep_folders = {folder: depths for folder, depths in tree.level_depths.items() if len(depths) > inner}
    doubt = f"{next(iter(deep_folders))} has two levels of folders, and either could be the class"
    if _varying_level(tree, inner + 1) is not None:
        yield _innermost_folders_as_classes(tree, doubt)
    are_adjacent = all(depths[inner] == depths[outer] + 1 for depths in deep_folders.values())
    if are_adjacent:
        yield _meanings(tree, {outer: _LABEL_OF_TWO_LEVELS, inner: ""}, doubt)
    yield _meanings(tree, {outer: "{group}", inner: _LABEL_PART}, doubt)
    yield _meanings(tree, {outer: _LABEL_PART, inner: "{group}"}, doubt)
    yield _meanings(tree, {outer: "{group}", inner: "{subgroup}"}, doubt)


def _meanings(tree: FolderTree, piece_by_level: dict[int, str], doubt: str = "") -> FolderMeanings:
    """Return a pattern for every folder of the tree, with its split as `{split}` and these levels as the given pieces.

    Any other level is spelt out if it has one name. Otherwise it becomes a part such as `{_folder1}`, which only keeps
    samples apart.
    """
    level_varies = [len(set(tree.names_at(level).values())) > 1 for level in range(tree.level_count)]
    pieces_by_folder = {}
    for folder, path in tree.paths.items():
        level_depths = tree.level_depths[folder]
        split = tree.split_of(folder)
        pieces = []
        for depth, name in enumerate(path):
            if depth < tree.first_depth:
                pieces.append("{_source}")
            elif name == split and depth not in level_depths:
                pieces.append(SPLIT_PART)
            else:
                pieces.append(literal(name))
        for level, depth in enumerate(level_depths):
            if level in piece_by_level:
                pieces[depth] = piece_by_level[level]
            elif level_varies[level]:
                pieces[depth] = f"{{_folder{level + 1}}}"
        # A class with no folders below it is one level deep.
        if _LABEL_OF_TWO_LEVELS in pieces and "" not in pieces:
            pieces[pieces.index(_LABEL_OF_TWO_LEVELS)] = _LABEL_PART
        pieces_by_folder[folder] = pieces
    return FolderMeanings(pieces_by_folder, doubt)


def _innermost_folders_as_classes(tree: FolderTree, doubt: str) -> FolderMeanings:
    """Return the reading in which each sample's own folder is its class, however deep it lies, as in a taxonomy."""
    meanings = _meanings(tree, {}, doubt)
    for folder, depths in tree.level_depths.items():
        if depths:
            meanings.pieces[folder][depths[-1]] = _LABEL_PART
    return meanings


def _varying_level(tree: FolderTree, first_level: int, known_classes: Collection[str] = ()) -> int | None:
    """Return the first level, from `first_level` on, whose folders have different names that mean something, or None.

    Names that only divide a large set, as `part1` and `part2` do, mean nothing unless they are known classes.
    """
    for level in range(first_level, tree.level_count):
        names = tree.names_at(level)
        distinct_names = set(names.values())
        if len(distinct_names) < 2:
            continue
        if not distinct_names.isdisjoint(known_classes) or not _only_divide_files(tree, names):
            return level
    return None


def _only_divide_files(tree: FolderTree, names: dict[str, str]) -> bool:
    """Tell whether folders only keep a large set tidy: numbered parts, the starts of hashes, or one for each file.

    `names` maps each folder of samples to the name that its path has at the level in question.
    """
    distinct_names = set(names.values())
    if all(_NUMBERED_BATCH.fullmatch(name) for name in distinct_names):
        return True
    if len(distinct_names) > _MOST_CLASSES_OF_ONE:
        file_count = sum(len(family.files) for folder in names for family in tree.families[folder])
        if file_count == len(distinct_names):
            return True
    examples = evenly_spaced(list(names), 20)
    if not all(_is_named_after_its_files(names[folder], tree.families[folder][0]) for folder in examples):
        return False
    are_thousands = all(_is_short_number(name) and int(name) % 1000 == 0 for name in distinct_names)
    first_folder = examples[0]
    first_stem = stem_of(tree.families[first_folder][0].files[0])
    return are_thousands or len(first_stem) > len(names[first_folder])


def _is_named_after_its_files(name: str, family: Family) -> bool:
    """Tell whether a folder is named by where its files' numbers or hashes start: `2000/2017.jpg`, `ab/ab3f...`."""
    stems = [stem_of(file) for file in evenly_spaced(family.files, 5)]
    if name.isdecimal() and len(name) > 3 and all(map(_is_short_number, stems)):
        return all(stem.startswith(name) or 0 <= int(stem) - int(name) < 1000 for stem in stems)
    return len(name) <= 3 and all(re.fullmatch(rf"{re.escape(name)}[0-9a-f]{{8,}}", stem) for stem in stems)


def _is_short_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 19


def _evidence_against_classes(names: set[str]) -> str:
    """Return a sentence on why sibling folders with these names may be no classes, or "" if they seem to be."""
    if all(_DATE.fullmatch(name) for name in names):
        return f"folders such as {min(names)} are dates, and may be no classes"
    # Among many classes, one may well be called `images` or `maps`.
    if len(names) > 8:
        return ""
    sample_folders = sorted(filter(suggests_samples, names))
    annotation_folders = sorted(filter(suggests_annotations, names))
    if sample_folders and annotation_folders:
        return (
            f"{annotation_folders[0]} seems to describe {sample_folders[0]}, but the names of their files do not match"
        )
    project_folders = sorted(filter(is_unlikely_class, names))
    if project_folders:
        return f"{project_folders[0]} seems to be a folder of a project, and no class"
    return ""


def _each_lies_in_one_split(tree: FolderTree, names: dict[str, str]) -> bool:
    """Tell whether there are several splits, and none of these folder names occurs in two of them, as a class would."""
    splits_and_names = {(tree.split_of(folder), name) for folder, name in names.items()}
    splits = {split for split, _ in splits_and_names}
    return len(splits) > 1 and len(splits_and_names) == len(set(names.values()))


def _subfolders_have_meaning(outer_names: dict[str, str], inner_names: dict[str, str]) -> bool:
    """Tell whether at least half of the outer folders hold several subfolders whose names say something more.

    A number says nothing more, nor does a video's name such as `v_run_01` within `run`. Both arguments map each folder
    of samples to its name at one level.
    """
    subfolders: defaultdict[str, set[str]] = defaultdict(set)
    for folder, inner_name in inner_names.items():
        outer_name = outer_names[folder]
        is_numbered_example = outer_name in inner_name and re.search(r"\d", inner_name)
        if not inner_name.isdecimal() and not is_numbered_example:
            subfolders[outer_name].add(inner_name)
    divided_count = sum(len(names) > 1 for names in subfolders.values())
    return 2 * divided_count >= len(set(outer_names.values()))


def _split_and_class_in_one_name(families: list[Family]) -> FolderMeanings | None:
    """Read sibling folders such as trainA, trainB, testA and testB as two splits of two classes, or return None."""
    folders = {family.folder for family in families}
    matches = []
    for folder in folders:
        match = _SPLIT_AND_CLASS.fullmatch(folder.rpartition("/")[2])
        if match is None:
            return None
        matches.append(match)
    parents = {folder.rpartition("/")[0] for folder in folders}
    splits = {match["split"] for match in matches}
    separators = {match["separator"] for match in matches}
    classes = {match["label"] for match in matches}
    if len(parents) != 1 or len(separators) != 1 or len(splits) < 2 or len(classes) < 2:
        return None
    every_split_has_every_class = len(folders) == len(splits) * len(classes)
    # `train_images`, `train_masks` and `train_2017` name no classes.
    has_other_meaning = any(
        suggests_samples(name) or suggests_annotations(name) or name.isdecimal() for name in classes
    )
    if not every_split_has_every_class or has_other_meaning:
        return None
    parent_pieces = [literal(name) for name in parents.pop().split("/") if name]
    last_piece = f"{{split:train,test,val}}{separators.pop()}{_LABEL_PART}"
    return FolderMeanings({folder: [*parent_pieces, last_piece] for folder in folders})
