"""Finds the file sets that are companions of others, as `masks/` is of `images/`, and how strong the evidence is."""

import re
from collections import defaultdict
from enum import IntEnum
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from nra_writer.formats import TABLE_EXTENSIONS, split_extension
from nra_writer.sources.detection import words
from nra_writer.sources.detection.file_sets import FileSet, NameMatch, best_name_match, folders_only_in
from nra_writer.sources.detection.likeness import Likeness, PictureComparer
from nra_writer.sources.detection.survey import MANY_FAMILIES
from nra_writer.sources.files import SourceFile

# Under a folder with more children than this, they are classes or subjects, and not the fields of a sample.
_MOST_FIELDS = 8
_MOST_COMPARED = 96
# Fewer files than this match one to one by chance.
_FEWEST_PAIRS = 3
# The names in a path that are classes or subjects, such as `("cat",)` for `images/cat`. It is empty if there are none.
_ClassPath = tuple[str, ...]


class Evidence(IntEnum):
    """How sure it is that two file sets with matching names hold the files of the same samples."""

    NONE = 0
    # The names match, but they would in two classes too.
    POSSIBLE = 1
    # Neither reading can be ruled out.
    LIKELY = 2
    CERTAIN = 3


class Pairing(NamedTuple):
    """A source's file sets, divided into main sets and their companions."""

    # The file sets that are companions of no other.
    mains: list[FileSet]
    # Each companion set, with a main set that it belongs to.
    matches: list[NameMatch]


class _Rank(NamedTuple):
    """The sort key of a file set. Of two sets that belong together, the one that sorts first holds the main files."""

    is_stated_companion: bool
    is_non_media_beside_media: bool
    is_named_as_annotations: bool
    is_not_named_as_samples: bool
    is_not_named_as_first_half: bool
    has_marker: bool
    has_rarer_extension: bool

    @property
    def is_likely_companion(self) -> bool:
        return self.is_stated_companion or self.is_non_media_beside_media or self.is_named_as_annotations


def companion_of_two_samples(matches: list[NameMatch]) -> tuple[SourceFile, SourceFile, SourceFile] | None:
    """Return a file that would belong to two different samples, and then those samples' main files, or else None."""
    owners: dict[str, SourceFile] = {}
    for match in matches:
        for main, companion in match.pairs.values():
            first_owner = owners.setdefault(companion.name, main)
            if split_extension(first_owner.name)[0] != split_extension(main.name)[0]:
                return companion, first_owner, main
    return None


class PairFinder:
    """Decides which file sets hold the samples' main files, and which hold their companions.

    `stated_companions` are the sets that source.join names. Unless it is None, only they and sidecars are companions.
    """

    def __init__(self, file_sets: list[FileSet], stated_companions: list[FileSet] | None) -> None:
        self._detects_companions = stated_companions is None
        self._stated_companions = set(stated_companions or ())
        self._has_media = any(file_set.family.media for file_set in file_sets)
        self._sets_by_class = _group_by_class(file_sets)
        self._outermost_names = _outermost_names(file_sets)
        self._pictures = PictureComparer()
        self._likeness_cache: dict[tuple[str, ...], Likeness] = {}
        self._match_cache: dict[tuple[FileSet, FileSet], tuple[Evidence, NameMatch | None]] = {}
        # A set that is alone in its class has nothing to be compared with, unless some lie outside the classes.
        self._nothing_to_compare = len(self._sets_by_class) == len(file_sets) and () not in self._sets_by_class
        self._file_sets = file_sets
        self._ranks: dict[FileSet, _Rank] = {}
        if not self._nothing_to_compare:
            self._ranks = {file_set: self._rank(file_set) for file_set in file_sets}
            self._file_sets = sorted(file_sets, key=lambda file_set: self._ranks[file_set])

    def pairing(self, least_evidence: Evidence) -> Pairing:
        """Make each file set a companion of the nearest main sets that it matches with at least this evidence.

        The sets are taken in order, with the likeliest main sets first. One that matches none becomes a main set.
        """
        if self._nothing_to_compare:
            return Pairing(self._file_sets, [])
        class_of = {file_set: class_path for class_path, sets in self._sets_by_class.items() for file_set in sets}
        mains_by_class: defaultdict[_ClassPath, list[FileSet]] = defaultdict(list)
        all_matches: list[NameMatch] = []
        for file_set in self._file_sets:
            mains = self._mains_to_compare(file_set, class_of[file_set], mains_by_class)
            # A match within the set's own folder saves the comparisons with any other.
            same_folder = [main for main in mains if main.path == file_set.path]
            matches = self._matches(same_folder, file_set, least_evidence)
            if not matches:
                matches = self._matches(mains, file_set, least_evidence)
            if matches:
                nearest = max(map(_nearness, matches))
                all_matches += [match for match in matches if _nearness(match) == nearest]
            else:
                mains_by_class[class_of[file_set]].append(file_set)
        return Pairing([main for mains in mains_by_class.values() for main in mains], all_matches)

    def _mains_to_compare(
        self, file_set: FileSet, class_path: _ClassPath, mains_by_class: dict[_ClassPath, list[FileSet]]
    ) -> list[FileSet]:
        """Return a bounded number of main sets that a file set could belong to: mostly those of its class and split."""
        mains = mains_by_class.get(class_path, [])[:_MOST_COMPARED]
        # Annotations may be sorted into classes where their samples are not, and the other way round.
        if self._ranks[file_set].is_likely_companion:
            if not class_path:
                for other_class in islice(filter(None, mains_by_class), MANY_FAMILIES):
                    mains += mains_by_class[other_class][:_MOST_FIELDS]
            elif not mains:
                mains = mains_by_class.get((), [])[:_MOST_FIELDS]
        return [main for main in mains if _may_share_a_split(main, file_set)]

    def _rank(self, file_set: FileSet) -> _Rank:
        """Return a file set's sort key, by which sets that look like main files come before likely companions."""
        roles = [_role_of(name) for name in [*file_set.path, file_set.marker]]
        return _Rank(
            is_stated_companion=file_set in self._stated_companions,
            is_non_media_beside_media=self._has_media and not file_set.family.media,
            is_named_as_annotations="annotations" in roles,
            is_not_named_as_samples="samples" not in roles,
            is_not_named_as_first_half="first_half" not in roles,
            has_marker=bool(file_set.marker),
            has_rarer_extension=file_set.family.extension not in ("jpg", "jpeg", "txt"),
        )

    def _matches(self, mains: list[FileSet], companion: FileSet, least_evidence: Evidence) -> list[NameMatch]:
        """Return the matches of a possible companion set with those main sets where the evidence is strong enough."""
        matches = []
        for main in mains:
            if (main, companion) not in self._match_cache:
                self._match_cache[main, companion] = self._compare(main, companion)
            evidence, match = self._match_cache[main, companion]
            if match and evidence >= least_evidence:
                matches.append(match)
        return matches

    def _compare(self, main: FileSet, companion: FileSet) -> tuple[Evidence, NameMatch | None]:
        """Return how sure it is that one file set is a companion of another, and how their names match, if they do."""
        if main in self._stated_companions or (self._has_media and not main.family.media):
            # Such a set never holds the main files.
            return Evidence.NONE, None
        match = best_name_match(main, companion)
        if match is None:
            return Evidence.NONE, None
        return self._evidence(match), match

    def _evidence(self, match: NameMatch) -> Evidence:
        """Return how sure it is that two file sets whose names match hold the files of the same samples."""
        main = match.main.family
        companion = match.companion.family
        # No pattern could tell a name with no extension from the samples beside it.
        if not companion.extension and main.folder == companion.folder:
            return Evidence.NONE
        describes_media = bool(main.media and not companion.media)
        if match.companion in self._stated_companions or (describes_media and match.is_sidecar):
            return Evidence.CERTAIN
        if not self._detects_companions or max(match.main_share, match.companion_share) < 0.5:
            return Evidence.NONE
        if describes_media:
            return Evidence.CERTAIN if _are_descriptions_of_media(match) else Evidence.NONE
        return self._evidence_for_like_files(match)

    def _evidence_for_like_files(self, match: NameMatch) -> Evidence:
        """Return how sure it is that two sets belong together, where both are media or neither is.

        Such sets could also be two classes, as `cat/1.jpg` and `dog/1.jpg` are. Their names, their extensions and, as
        the last resort, the pictures themselves decide.
        """
        main = match.main.family
        companion = match.companion.family
        extensions_differ = main.extension != companion.extension
        if _only_companions_are_named_as_annotations(match):
            cannot_be_two_classes = (
                extensions_differ
                or bool(match.companion_affixes.suffix)
                or any(map(words.suggests_samples, match.main_names))
                or not any(map(words.words_without_splits, match.main_names))
            )
            return Evidence.CERTAIN if cannot_be_two_classes or self._likeness(match) == "mask" else Evidence.LIKELY
        if _mirrors_a_folder_of_samples(match):
            return Evidence.CERTAIN
        if match.smaller_share < 0.9:
            return Evidence.NONE

        has_enough_pairs = len(match.pairs) >= _FEWEST_PAIRS
        if match.is_sidecar:
            could_be_a_copy = bool(main.media) and main.media == companion.media
            if (has_enough_pairs and not could_be_a_copy) or self._likeness(match) == "mask":
                return Evidence.CERTAIN
            return Evidence.LIKELY if has_enough_pairs else Evidence.NONE

        is_no_coincidence = extensions_differ or main.folder == companion.folder or not match.ids_are_counters
        if has_enough_pairs and is_no_coincidence:
            return Evidence.LIKELY
        if words.are_paired_words(" ".join(match.main_names), " ".join(match.companion_names)) or self._likeness(match):
            return Evidence.LIKELY
        # Of several levels of folders, only the outermost is offered as the halves of a sample.
        return Evidence.POSSIBLE if set(match.companion_folders) <= self._outermost_names else Evidence.NONE

    def _likeness(self, match: NameMatch) -> Likeness:
        """Return whether a match's companions are a `mask` or another `view` of its main pictures, or "" for neither.

        A positive answer is cached by the names that set the two sides apart, so it stands for them in every class.
        """
        main = match.main.family
        companion = match.companion.family
        cache_key = (*match.main_names, "", *match.companion_names, main.extension, companion.extension)
        if not self._likeness_cache.get(cache_key) and main.media == companion.media == "image":
            self._likeness_cache[cache_key] = self._pictures.likeness(list(match.pairs.values()))
        return self._likeness_cache.get(cache_key, "")


def _only_companions_are_named_as_annotations(match: NameMatch) -> bool:
    """Tell whether the companions have a folder or an affix such as `masks`, and the main files have none."""
    if any(map(words.suggests_annotations, match.main_names)):
        return False
    # A word that both sides have says nothing: beside seg_pred/, seg_test/ holds no annotations.
    main_words = {word for name in match.main_names for word in words.words_without_splits(name)}
    return any(
        words.suggests_annotations(name) and not main_words.issuperset(words.words_without_splits(name))
        for name in match.companion_names
    )


def _mirrors_a_folder_of_samples(match: NameMatch) -> bool:
    """Tell whether the main files lie in a folder such as `images`, and nearly each file of another has its stem there.

    The other folder must not be a second folder of the same samples, as `photos` would be beside `images`.
    """
    main = match.main.family
    companion = match.companion.family
    if not any(map(words.suggests_samples, match.main_names)):
        return False
    if main.media == companion.media and any(map(words.suggests_samples, match.companion_names)):
        return False
    is_sibling = main.folder != companion.folder and len(match.main.path) <= len(match.companion.path)
    return is_sibling and match.companion_share >= 0.9 and not match.companion_affixes.prefix


def _are_descriptions_of_media(match: NameMatch) -> bool:
    """Tell whether non-media files describe the media whose names they match, as `labels/1.txt` does `images/1.jpg`.

    Ids that only count, such as 1, 2 and 3, may match by chance, so they need more evidence than other ids do.
    """
    named_as_annotations = any(map(words.suggests_annotations, match.companion_names))
    has_prefix = bool(match.companion_affixes.prefix)
    is_one_pair = len(match.pairs) == 1
    # A picture at the top may be named after the dataset, as its table in a folder is.
    if is_one_pair and match.companion.path and not match.main.path and not named_as_annotations:
        return False
    if not match.ids_are_counters:
        return True
    if match.companion_share >= 0.9 and named_as_annotations and not has_prefix:
        return True
    if not match.has_affixes:
        named_as_samples = any(map(words.suggests_samples, match.main_names))
        return named_as_annotations or named_as_samples or match.smaller_share >= 0.5
    # The tables labels_1.csv and labels_2.csv are not the labels of the first two photos.
    are_few_tables = match.companion.family.extension in TABLE_EXTENSIONS and len(match.pairs) < _FEWEST_PAIRS
    if are_few_tables or (is_one_pair and has_prefix):
        return False
    needed_share = 0.5 if named_as_annotations else 0.9
    return match.smaller_share >= needed_share


def _nearness(match: NameMatch) -> tuple[bool, int]:
    """Return a key that is highest for sidecars, and then for the sets whose paths differ in the fewest folders."""
    return match.is_sidecar, -len(match.main_folders + match.companion_folders)


def _may_share_a_split(main: FileSet, companion: FileSet) -> bool:
    """Tell whether two file sets' paths allow them to be of one split, which `train/images` and `test/masks` do not.

    Where only one of the paths names a split, the companions must be annotations or of another kind of media.
    """
    main_splits = words.split_hints("/".join(folders_only_in(main, companion)))
    companion_splits = words.split_hints("/".join(folders_only_in(companion, main)))
    if main_splits == companion_splits:
        return True
    if main_splits and companion_splits:
        return False
    return any(map(words.suggests_annotations, companion.path)) or companion.family.media != main.family.media


def _outermost_names(file_sets: list[FileSet]) -> set[str]:
    """Return the folders' names at the first depth where the paths differ, other than by their splits."""
    paths = [file_set.path for file_set in file_sets[:MANY_FAMILIES]]
    for depth in range(max(map(len, paths), default=0)):
        names = {path[depth] for path in paths if len(path) > depth and _role_of(path[depth]) != "split"}
        if len(names) > 1:
            return names
    return set()


def _group_by_class(file_sets: list[FileSet]) -> dict[_ClassPath, list[FileSet]]:
    """Group file sets by the classes or subjects in their paths, so that each is compared with only a few others.

    A folder counts as a class if it has many siblings, and is not named as a split, as samples or as annotations.
    """
    children: defaultdict[str, set[str]] = defaultdict(set)
    for folder in {file_set.family.folder for file_set in file_sets}:
        while folder:
            folder, _, name = folder.rpartition("/")
            children[folder].add(name)
    names_with_many_siblings: set[str] = set()
    for names in children.values():
        if len(names) > _MOST_FIELDS:
            names_with_many_siblings |= names
    classes = {name for name in names_with_many_siblings if _role_of(name) in ("", "first_half")}
    sets_by_class: defaultdict[_ClassPath, list[FileSet]] = defaultdict(list)
    for file_set in file_sets:
        class_path = tuple(name for name in file_set.path if name in classes)
        sets_by_class[class_path].append(file_set)
    return sets_by_class


def _role_of(name: str) -> str:
    """Return what a folder's name or an affix suggests: `annotations`, `samples`, `split`, `first_half` or ""."""
    # Numbers change no role, so a million numbered folders share one entry of the cache.
    return _cached_role_of(re.sub(r"\d+", "0", name))


@lru_cache(maxsize=1 << 16)
def _cached_role_of(name: str) -> str:
    """Return the role that the words of a folder's name or of an affix suggest, or "" if they suggest none."""
    if words.suggests_annotations(name):
        return "annotations"
    if words.suggests_samples(name):
        return "samples"
    if words.split_hints(name):
        return "split"
    if words.names_first_half(name):
        return "first_half"
    return ""
