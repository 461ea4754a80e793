"""Finds the strands whose files belong to those of another, and says how strong the evidence is."""

import re
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from nra_writer.formats import TABLE_EXTENSIONS, split_extension
from nra_writer.sources.detection import words
from nra_writer.sources.detection.likeness import Looks
from nra_writer.sources.detection.strands import NameMatch, Strand, overlap_of
from nra_writer.sources.detection.survey import MANY_FAMILIES
from nra_writer.sources.files import SourceFile

# Under a folder with more children than this, they are classes or subjects, and not the fields of a sample.
_MOST_FIELDS = 8
_MOST_COMPARED = 96
# Fewer files than this match one to one by chance.
_FEWEST_PAIRS = 3


class Evidence(IntEnum):
    NONE = 0
    # The names match, but they would in two classes too.
    POSSIBLE = 1
    # Neither reading can be ruled out.
    LIKELY = 2
    CERTAIN = 3


class Pairing(NamedTuple):
    mains: list[Strand]
    overlaps: list[NameMatch]


def own_names(strand: Strand, beside: Strand) -> list[str]:
    """Return the folders in a strand's path that the other's path lacks."""
    return [name for name in strand.path if name not in beside.path]


def shared_file(overlaps: list[NameMatch]) -> tuple[SourceFile, SourceFile, SourceFile] | None:
    """Return a file that would belong to two samples of different names or folders, and those samples' own files."""
    owners: dict[str, SourceFile] = {}
    for overlap in overlaps:
        for own, other in overlap.pairs.values():
            first = owners.setdefault(other.name, own)
            if split_extension(first.name)[0] != split_extension(own.name)[0]:
                return other, first, own
    return None


def is_sidecar(overlap: NameMatch) -> bool:
    """Tell whether two files lie side by side, as 1.txt or 1.jpg.txt does beside 1.jpg."""
    main, other = overlap.main.family, overlap.other.family
    ending = overlap.other_affixes.suffix.lower().removesuffix(f".{main.extension}")
    return main.folder == other.folder and not (any(overlap.main_affixes) or overlap.other_affixes.prefix or ending)


class PairFinder:
    """`stated` are the strands that source.join names. If the user has set it at all, no other tree is looked for."""

    def __init__(self, strands: list[Strand], stated: list[Strand] | None) -> None:
        self._stated = None if stated is None else set(stated)
        self._looks = Looks()
        self._likenesses: dict[tuple[str, ...], str] = {}
        self._has_media = any(strand.family.media for strand in strands)
        self._places = _places(strands)
        self._outermost = _outermost_names(strands)
        self._ranks: dict[Strand, tuple[bool, ...]] = {}
        # A strand that is alone in its class has nothing to be compared with, unless some lie outside the classes.
        self._is_needless = len(self._places) == len(strands) and () not in self._places
        self._strands = strands if self._is_needless else sorted(strands, key=self._rank)
        self._judged: dict[tuple[Strand, Strand], tuple[Evidence, NameMatch | None]] = {}

    def pairing(self, least: Evidence) -> Pairing:
        """Give each strand to the nearest strands of samples that it belongs to, with at least this evidence."""
        if self._is_needless:
            return Pairing(self._strands, [])
        place_of = {strand: place for place, some in self._places.items() for strand in some}
        mains: defaultdict[tuple[str, ...], list[Strand]] = defaultdict(list)
        overlaps: list[NameMatch] = []
        for strand in self._strands:
            near = [main for main in self._near(strand, place_of[strand], mains) if _may_share_a_split(main, strand)]
            # The files of one folder need no comparison with those of any other.
            beside = [main for main in near if main.path == strand.path]
            found = self._overlaps(beside, strand, least) or self._overlaps(near, strand, least)
            if found:
                nearest = max(map(_nearness, found))
                overlaps += [overlap for overlap in found if _nearness(overlap) == nearest]
            else:
                mains[place_of[strand]].append(strand)
        return Pairing([strand for some in mains.values() for strand in some], overlaps)

    def _overlaps(self, mains: list[Strand], other: Strand, least: Evidence) -> list[NameMatch]:
        return [overlap for main in mains if (overlap := self._overlap(main, other, least))]

    def _near(
        self, strand: Strand, place: tuple[str, ...], mains: dict[tuple[str, ...], list[Strand]]
    ) -> Iterator[Strand]:
        yield from mains.get(place, [])[:_MOST_COMPARED]
        # Annotations may be sorted into classes where their samples are not, and the other way round.
        if any(self._ranks[strand][:3]) and not (place and mains.get(place)):
            others = [()] if place else list(islice(filter(None, mains), MANY_FAMILIES))
            yield from (main for other in others for main in mains.get(other, [])[:_MOST_FIELDS])

    def _rank(self, strand: Strand) -> tuple[bool, ...]:
        """Of two strands that belong together, the one that sorts first holds the samples."""
        roles = [_role_of(name) for name in [*strand.path, strand.mark]]
        self._ranks[strand] = (
            strand in (self._stated or ()),
            self._has_media and not strand.family.media,
            "annotations" in roles,
            "samples" not in roles,
            "first" not in roles,
            bool(strand.mark),
            strand.family.extension not in ("jpg", "jpeg", "txt"),
        )
        return self._ranks[strand]

    def _overlap(self, main: Strand, other: Strand, least: Evidence) -> NameMatch | None:
        if (main, other) not in self._judged:
            can_be_main = bool(main.family.media or not self._has_media) and main not in (self._stated or ())
            overlap = overlap_of(main, other) if can_be_main else None
            self._judged[main, other] = self._evidence(overlap) if overlap else Evidence.NONE, overlap
        evidence, overlap = self._judged[main, other]
        return overlap if evidence >= least else None

    def _evidence(self, overlap: NameMatch) -> Evidence:
        main, other = overlap.main.family, overlap.other.family
        # No pattern could tell a bare name from the samples beside it.
        if not other.extension and main.folder == other.folder:
            return Evidence.NONE
        describes_media = bool(main.media and not other.media)
        if overlap.other in (self._stated or ()) or (describes_media and is_sidecar(overlap)):
            return Evidence.CERTAIN
        if self._stated is not None or max(overlap.main_share, overlap.other_share) < 0.5:
            return Evidence.NONE
        return _of_another_kind(overlap) if describes_media else self._of_one_kind(overlap)

    def _of_one_kind(self, overlap: NameMatch) -> Evidence:
        main, other = overlap.main.family, overlap.other.family
        mine, theirs = _own_texts(overlap)
        is_kept = any(map(words.holds_samples, mine))
        differ = main.extension != other.extension

        def likeness() -> str:
            """One look stands for the same two roles in every class."""
            roles = (*mine, "", *theirs, main.extension, other.extension)
            if not self._likenesses.get(roles) and main.media == other.media == "image":
                self._likenesses[roles] = self._looks.likeness(list(overlap.pairs.values()))
            return self._likenesses.get(roles, "")

        # Beside seg_pred/, seg_test/ is no more an annotation than it is.
        my_words = {word for name in mine for word in words.own_words(name)}
        roles = [
            name for name in theirs if words.names_annotations(name) and not my_words.issuperset(words.own_words(name))
        ]
        if roles and not any(map(words.names_annotations, mine)):
            has_own_suffix = bool(overlap.other_affixes.suffix)
            is_plain = is_kept or differ or has_own_suffix or not any(map(words.own_words, mine))
            return Evidence.CERTAIN if is_plain or likeness() == "mask" else Evidence.LIKELY
        is_other_field = main.media != other.media or not any(map(words.holds_samples, theirs))
        is_sibling = len(overlap.main.path) <= len(overlap.other.path) and main.folder != other.folder
        if (
            is_kept
            and is_other_field
            and is_sibling
            and overlap.other_share >= 0.9
            and not overlap.other_affixes.prefix
        ):
            return Evidence.CERTAIN
        if min(overlap.main_share, overlap.other_share) < 0.9:
            return Evidence.NONE
        are_many = len(overlap.pairs) >= _FEWEST_PAIRS
        if is_sidecar(overlap):
            is_other_kind = not main.media or main.media != other.media
            if (are_many and is_other_kind) or likeness() == "mask":
                return Evidence.CERTAIN
            return Evidence.LIKELY if are_many else Evidence.NONE
        is_telling = differ or main.folder == other.folder or not overlap.is_by_counters
        if (are_many and is_telling) or words.are_paired_words(" ".join(mine), " ".join(theirs)) or likeness():
            return Evidence.LIKELY
        # Of several levels of folders, only the outermost is offered as the halves of a sample.
        return Evidence.POSSIBLE if set(own_names(overlap.other, overlap.main)) <= self._outermost else Evidence.NONE


def _own_texts(overlap: NameMatch) -> tuple[list[str], list[str]]:
    """Return what each side's path has and the other's lacks."""
    mine = [*own_names(overlap.main, overlap.other), *filter(None, overlap.main_affixes)]
    return mine, [*own_names(overlap.other, overlap.main), *filter(None, overlap.other_affixes)]


def _of_another_kind(overlap: NameMatch) -> Evidence:
    """Judge files that are no media, and do not lie beside the media of their stems."""
    mine, theirs = _own_texts(overlap)
    is_one_to_one = min(overlap.main_share, overlap.other_share) >= 0.5
    # A picture at the top may be named after the dataset, as its table is.
    if (
        len(overlap.pairs) == 1
        and overlap.other.path
        and not overlap.main.path
        and not any(map(words.names_annotations, theirs))
    ):
        return Evidence.NONE
    if not overlap.is_by_counters:
        return Evidence.CERTAIN
    if overlap.other_share >= 0.9 and any(map(words.names_annotations, theirs)) and not overlap.other_affixes.prefix:
        return Evidence.CERTAIN
    if overlap.has_affixes:
        # The tables labels_1.csv and labels_2.csv are not the labels of the first two photos.
        is_table = overlap.other.family.extension in TABLE_EXTENSIONS and len(overlap.pairs) < _FEWEST_PAIRS
        is_named = len(overlap.pairs) > 1 or not overlap.other_affixes.prefix
        is_whole = min(overlap.main_share, overlap.other_share) >= 0.9 or any(map(words.names_annotations, theirs))
        return Evidence.CERTAIN if is_one_to_one and is_whole and is_named and not is_table else Evidence.NONE
    is_named = any(map(words.names_annotations, theirs)) or any(map(words.holds_samples, mine))
    return Evidence.CERTAIN if is_named or is_one_to_one else Evidence.NONE


def _nearness(overlap: NameMatch) -> tuple[bool, int]:
    return is_sidecar(overlap), -len(own_names(overlap.main, overlap.other) + own_names(overlap.other, overlap.main))


def _may_share_a_split(main: Strand, other: Strand) -> bool:
    mine = words.split_words("/".join(own_names(main, other)))
    theirs = words.split_words("/".join(own_names(other, main)))
    is_role = any(map(words.names_annotations, other.path)) or other.family.media != main.family.media
    return mine == theirs or (is_role and not (mine and theirs))


def _outermost_names(strands: list[Strand]) -> set[str]:
    """Return the names at the first level where the folders differ, other than by their splits."""
    paths = [strand.path for strand in strands[:MANY_FAMILIES]]
    for depth in range(max(map(len, paths), default=0)):
        names = {path[depth] for path in paths if len(path) > depth and _role_of(path[depth]) != "split"}
        if len(names) > 1:
            return names
    return set()


def _places(strands: list[Strand]) -> dict[tuple[str, ...], list[Strand]]:
    """Sort strands by their classes or subjects, so that each is compared with a bounded number of others."""
    children: defaultdict[str, set[str]] = defaultdict(set)
    for folder in {strand.family.folder for strand in strands}:
        while folder:
            folder, _, name = folder.rpartition("/")
            children[folder].add(name)
    of_many = {name for names in children.values() if len(names) > _MOST_FIELDS for name in names}
    of_many = {name for name in of_many if _role_of(name) in ("", "first")}
    places: defaultdict[tuple[str, ...], list[Strand]] = defaultdict(list)
    for strand in strands:
        places[tuple(name for name in strand.path if name in of_many)].append(strand)
    return places


def _role_of(name: str) -> str:
    # Numbers change no role, so a million numbered folders share one answer.
    return _role_of_words(re.sub(r"\d+", "0", name))


@lru_cache(maxsize=1 << 16)
def _role_of_words(name: str) -> str:
    if words.names_annotations(name):
        return "annotations"
    if words.holds_samples(name):
        return "samples"
    if words.split_words(name):
        return "split"
    return "first" if words.leads_a_pair(name) else ""
