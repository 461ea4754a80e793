"""Cuts families into strands by the endings of their names, and finds how two strands' names match."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from nra_writer.formats import MEDIA_FIELDS, field_of
from nra_writer.sources.detection.survey import MANY_FAMILIES, Family, spread, stem_of
from nra_writer.sources.detection.words import are_counters, names_annotations, shared_start
from nra_writer.sources.files import SourceFile

_NAMES_LOOKED_AT = 48
_MOST_ENDINGS = 12
_ALL_WORDS_AT_THE_END = re.compile(r"(?<=.)(?:[-_.][A-Za-z][A-Za-z0-9]*){1,4}$")
_LAST_WORD = re.compile(r"(?<=.)[-_.][A-Za-z][A-Za-z0-9]*$")
_FIRST_WORD = re.compile(r"^[A-Za-z]+[-_.]?(?=[^A-Za-z]|(?<=[-_.]).)")


class Affixes(NamedTuple):
    """What stands around the id in a file's stem."""

    prefix: str = ""
    suffix: str = ""

    def id_in(self, stem: str) -> str | None:
        fits = stem.startswith(self.prefix) and stem.endswith(self.suffix)
        return stem[len(self.prefix) : len(stem) - len(self.suffix)] or None if fits else None


class Strand:
    """The files of one family that play one role. `mark` is what sets them apart from the others of the family."""

    def __init__(self, family: Family, mark: str = "", affixes: Affixes | None = None) -> None:
        self.family, self.mark, self._affixes = family, mark, affixes
        # Whether a sample may have several such files, with numbers after the mark.
        self.is_numbered = False
        self.path = family.folder.split("/") if family.folder else []

    @cached_property
    def stems(self) -> dict[str, SourceFile]:
        family = self.family
        # Slicing is several times quicker than parsing each name.
        start, end = len(family.folder) + bool(family.folder), -len(family.extension) - 1 if family.extension else None
        stems = {file.name[start:end]: file for file in family.files}
        if "".join(stems).isascii():
            return stems
        return {unicodedata.normalize("NFC", stem): file for stem, file in stems.items()}

    @cached_property
    def some_stems(self) -> list[str]:
        return [_stem(file) for file in spread(self.family.files, 16)]

    @cached_property
    def possible_affixes(self) -> list[Affixes]:
        stems = self.some_stems
        if len(stems) == 1:
            prefix, suffix = _found(_FIRST_WORD, stems[0]), _found(_ALL_WORDS_AT_THE_END, stems[0])
        else:
            # Digits at the edge of what the names share belong to the id.
            prefix = shared_start(stems).rstrip("0123456789")
            suffix = shared_start([stem[::-1] for stem in stems])[::-1].lstrip("0123456789")
        own = [self._affixes] if self._affixes else []
        return list(dict.fromkeys([Affixes(), *own, Affixes("", suffix), Affixes(prefix), Affixes(prefix, suffix)]))


class NameMatch(NamedTuple):
    """How the names of a strand of samples and of another strand match."""

    main: Strand
    other: Strand
    main_affixes: Affixes
    other_affixes: Affixes
    # The share of each strand's files that has a partner in the other.
    main_share: float
    other_share: float
    # A few of the pairs, by their ids.
    pairs: dict[str, tuple[SourceFile, SourceFile]]

    @property
    def has_affixes(self) -> bool:
        return any(self.main_affixes) or any(self.other_affixes)

    @property
    def is_by_counters(self) -> bool:
        return are_counters(self.pairs)


def strands_of(families: list[Family], stated_suffixes: Collection[str]) -> list[Strand]:
    if len(families) > MANY_FAMILIES and all(len(_cut(one, stated_suffixes)) == 1 for one in spread(families, 200)):
        return list(map(Strand, families))
    return [strand for family in families for strand in _cut(family, stated_suffixes)]


def _cut(family: Family, stated_suffixes: Collection[str]) -> list[Strand]:
    files = family.files
    stems = [stem_of(file) for file in files[:_NAMES_LOOKED_AT]]
    marks = [Affixes("", suffix) for suffix in stated_suffixes] or _suffixes(stems, family) or _prefixes(stems, files)
    if not marks:
        return [Strand(family)]
    marks.sort(key=lambda mark: -len("".join(mark)))
    by_mark: defaultdict[Affixes, list[SourceFile]] = defaultdict(list)
    numbered = set()
    for file in files:
        stem = stem_of(file)
        mark = next((mark for mark in marks if mark.id_in(stem)), Affixes())
        # As 1_mask_2.png, the second mask of 1.png.
        if not any(mark) and (bare := re.sub(r"[-_]\d+$", "", stem)) != stem:
            mark = next((one for one in marks if names_annotations(one.suffix) and one.id_in(bare)), mark)
            numbered.add(mark)
        by_mark[mark].append(file)
    strands = [Strand(replace(family, files=some), "".join(mark), mark) for mark, some in sorted(by_mark.items())]
    for strand, mark in zip(strands, sorted(by_mark), strict=True):
        strand.is_numbered = any(mark) and mark in numbered
    return strands


def overlap_of(main: Strand, other: Strand) -> NameMatch | None:
    """Return the affixes under which most files have a partner. Of equally good ones, the plainest."""
    best: NameMatch | None = None
    for mine in main.possible_affixes:
        for theirs in other.possible_affixes:
            found = _overlap(main, other, *_without_shared_ends(mine, theirs))
            if found.pairs and (best is None or _worth(found) > _worth(best) + 0.25):
                best = found
            if best and _worth(best) > 1.75:
                return best
    return best


def _worth(overlap: NameMatch) -> float:
    return overlap.main_share + overlap.other_share


def _overlap(main: Strand, other: Strand, mine: Affixes, theirs: Affixes) -> NameMatch:
    def partnered(strand: Strand, affixes: Affixes, partner: Strand, its: Affixes) -> list[str]:
        ids = filter(None, map(affixes.id_in, strand.some_stems))
        return [one for one in ids if its.prefix + one + its.suffix in partner.stems]

    of_main, of_other = partnered(main, mine, other, theirs), partnered(other, theirs, main, mine)
    pairs = {
        one: (main.stems[mine.prefix + one + mine.suffix], other.stems[theirs.prefix + one + theirs.suffix])
        for one in [*of_other, *of_main]
    }
    shares = len(of_main) / len(main.some_stems), len(of_other) / len(other.some_stems)
    return NameMatch(main, other, mine, theirs, *shares, pairs)


def _without_shared_ends(mine: Affixes, theirs: Affixes) -> tuple[Affixes, Affixes]:
    """What both names have next to the id belongs to the id, unless it only sets an ending apart."""
    after = len(shared_start([mine.suffix, theirs.suffix]))
    before = len(shared_start([mine.prefix[::-1], theirs.prefix[::-1]]))
    if mine.suffix != theirs.suffix and mine.suffix[:1] in ("_", "-", ".") and theirs.suffix[:1] == mine.suffix[:1]:
        after = 0
    if mine.prefix != theirs.prefix and mine.prefix[-1:] in ("_", "-", ".") and theirs.prefix[-1:] == mine.prefix[-1:]:
        before = 0
    first, second = (Affixes(one.prefix[: len(one.prefix) - before], one.suffix[after:]) for one in (mine, theirs))
    return first, second


def _suffixes(stems: list[str], family: Family) -> list[Affixes]:
    """Return the endings by which several files of one family belong to one id, as `_mask` in 1_mask.png."""
    # A caption may be called 1.jpg.txt as well as 1.txt.
    inner = {f".{stem.rpartition('.')[2]}" for stem in stems if not family.media and field_of(stem) in MEDIA_FIELDS}
    if inner:
        return [Affixes("", suffix) for suffix in sorted(inner)]
    if all(stem[-1:].isdigit() and stem[-2:-1] in "0123456789_-" for stem in stems):
        return []
    for ending in (_ALL_WORDS_AT_THE_END, _LAST_WORD):
        endings = [_found(ending, stem) for stem in stems]
        cores = Counter(stem.removesuffix(suffix) for stem, suffix in zip(stems, endings, strict=True))
        shared = {suffix for stem, suffix in zip(stems, endings, strict=True) if cores[stem.removesuffix(suffix)] > 1}
        shared = {suffix for suffix in shared if suffix and "copy" not in suffix.lower()}
        is_usual = 2 * sum(count > 1 for count in cores.values()) >= len(cores)
        if 0 < len(shared) <= _MOST_ENDINGS and (is_usual or any(map(names_annotations, shared))):
            return [Affixes("", suffix) for suffix in sorted(shared)]
    return []


def _prefixes(stems: list[str], files: list[SourceFile]) -> list[Affixes]:
    """Return the first words of the names if one says that its files are annotations, as in mask_1.png."""
    prefixes = {_found(_FIRST_WORD, stem) for stem in [stems[0], *map(stem_of, spread(files, 6)), stem_of(files[-1])]}
    if 1 < len(prefixes) <= 4 and any(map(names_annotations, prefixes)):
        return [Affixes(prefix) for prefix in sorted(prefixes) if prefix]
    return []


def _found(pattern: re.Pattern[str], stem: str) -> str:
    match = pattern.search(stem)
    return match[0] if match else ""


def _stem(file: SourceFile) -> str:
    stem = stem_of(file)
    return stem if stem.isascii() else unicodedata.normalize("NFC", stem)
