"""Cuts families into file sets by the affixes of their names, and finds how the names of two file sets match."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from nra_writer.formats import MEDIA_FIELDS, field_of
from nra_writer.sources.detection.survey import MANY_FAMILIES, Family, count_files, evenly_spaced, files_of, stem_of
from nra_writer.sources.detection.words import are_counters, common_prefix, suggests_annotations
from nra_writer.sources.files import SourceFile

_NAMES_LOOKED_AT = 48
_MOST_SUFFIXES = 12
_SEPARATORS = ("_", "-", ".")
_ALL_WORDS_AT_THE_END = re.compile(r"(?<=.)(?:[-_.][A-Za-z][A-Za-z0-9]*){1,4}$")
_LAST_WORD = re.compile(r"(?<=.)[-_.][A-Za-z][A-Za-z0-9]*$")
_FIRST_WORD = re.compile(r"^[A-Za-z]+[-_.]?(?=[^A-Za-z]|(?<=[-_.]).)")


class Affixes(NamedTuple):
    """What stands around the id in a file's stem: `img_` and `_mask` in `img_7_mask`."""

    prefix: str = ""
    suffix: str = ""

    def id_in(self, stem: str) -> str | None:
        """Return what a stem has between the prefix and the suffix, or None if it lacks them or has nothing there."""
        if not (stem.startswith(self.prefix) and stem.endswith(self.suffix)):
            return None
        return stem[len(self.prefix) : len(stem) - len(self.suffix)] or None

    def around(self, file_id: str) -> str:
        """Return the stem of the file with this id."""
        return self.prefix + file_id + self.suffix


class FileSet:
    """The files of one family that play one role, such as the `*_mask.png` of a folder that also has `*.png` photos.

    `affixes` set them apart from the rest of their family. `several_per_sample` says that a sample may have more than
    one of them, numbered as in `1_mask_2.png`.
    """

    def __init__(self, family: Family, affixes: Affixes | None = None, several_per_sample: bool = False) -> None:
        self.family = family
        self._affixes = affixes
        # The affixes as one text, such as `_mask`. It is empty for files that have none.
        self.marker = "".join(affixes) if affixes else ""
        self.several_per_sample = several_per_sample
        # The names of the folders that lead to the files, from the top down.
        self.path = family.folder.split("/") if family.folder else []

    @cached_property
    def files_by_stem(self) -> dict[str, SourceFile]:
        """Return each file under its stem. Stems are in Unicode's NFC form, so that accents compare equal."""
        family = self.family
        # Slicing is several times quicker than parsing each name.
        start = len(family.folder) + 1 if family.folder else 0
        end = -len(family.extension) - 1 if family.extension else None
        by_stem = {file.name[start:end]: file for file in family.files}
        if "".join(by_stem).isascii():
            return by_stem
        return {unicodedata.normalize("NFC", stem): file for stem, file in by_stem.items()}

    @cached_property
    def example_stems(self) -> list[str]:
        """Return the stems of a few evenly spaced files, which stand for all of them in comparisons."""
        return [unicodedata.normalize("NFC", stem_of(file)) for file in evenly_spaced(self.family.files, 16)]

    @cached_property
    def possible_affixes(self) -> list[Affixes]:
        """Return the affixes that may surround the ids in these files' names, with the plainest first."""
        stems = self.example_stems
        if len(stems) == 1:
            prefix = _matched_text(_FIRST_WORD, stems[0])
            suffix = _matched_text(_ALL_WORDS_AT_THE_END, stems[0])
        else:
            # Digits at the edge of what the names share belong to the id.
            prefix = common_prefix(stems).rstrip("0123456789")
            suffix = _common_suffix(stems).lstrip("0123456789")
        options = [Affixes(), self._affixes or Affixes(), Affixes("", suffix), Affixes(prefix), Affixes(prefix, suffix)]
        return list(dict.fromkeys(options))


class FilePair(NamedTuple):
    """A sample's main file, and a further file of that sample."""

    main: SourceFile
    companion: SourceFile


class NameMatch(NamedTuple):
    """How the names of a set of main files match those of a set of possible companions.

    `HR/baby.png` matches `LR/babyx2.png` with no affixes for the main files, and the suffix `x2` for the companions.
    """

    main: FileSet
    companion: FileSet
    main_affixes: Affixes
    companion_affixes: Affixes
    # The share of each set's files that have a partner in the other set, from 0 to 1.
    main_share: float
    companion_share: float
    # A few of the pairs, by their ids.
    pairs: dict[str, FilePair]

    @property
    def has_affixes(self) -> bool:
        return any(self.main_affixes) or any(self.companion_affixes)

    @property
    def ids_are_counters(self) -> bool:
        """Tell whether the matching ids only count, as 1, 2 and 3 do, so that they may match by chance."""
        return are_counters(self.pairs)

    @property
    def total_share(self) -> float:
        """Return how well the two sets match, from 0 to 2. At 2, every file of each has a partner."""
        return self.main_share + self.companion_share

    @property
    def smaller_share(self) -> float:
        """Return the share of files with a partner, in the set where it is lower. It is 1 for a one-to-one match."""
        return min(self.main_share, self.companion_share)

    @property
    def main_folders(self) -> list[str]:
        """Return the folders that only the main files' path has: `images` for `a/images` against `a/masks`."""
        return folders_only_in(self.main, self.companion)

    @property
    def companion_folders(self) -> list[str]:
        """Return the folders that only the companions' path has: `masks` for `a/images` against `a/masks`."""
        return folders_only_in(self.companion, self.main)

    @property
    def main_names(self) -> list[str]:
        """Return the folders and the affixes that set the main files apart from the companions."""
        return [*self.main_folders, *filter(None, self.main_affixes)]

    @property
    def companion_names(self) -> list[str]:
        """Return the folders and the affixes that set the companions apart from the main files."""
        return [*self.companion_folders, *filter(None, self.companion_affixes)]

    @property
    def is_sidecar(self) -> bool:
        """Tell whether each companion lies beside its main file under its name, as 1.txt or 1.jpg.txt beside 1.jpg."""
        main_family = self.main.family
        if main_family.folder != self.companion.family.folder or any(self.main_affixes):
            return False
        prefix, suffix = self.companion_affixes
        return not prefix and suffix.lower() in ("", f".{main_family.extension}")


def files_in_sets(file_sets: Iterable[FileSet]) -> list[SourceFile]:
    return files_of(file_set.family for file_set in file_sets)


def count_in_sets(file_sets: Iterable[FileSet]) -> int:
    """Return the number of files in these file sets."""
    return count_files(file_set.family for file_set in file_sets)


def folders_only_in(file_set: FileSet, other: FileSet) -> list[str]:
    """Return the names of the folders in one file set's path that the other's path lacks."""
    return [name for name in file_set.path if name not in other.path]


def file_sets_of(families: list[Family], stated_suffixes: Collection[str]) -> list[FileSet]:
    """Cut each family into file sets by the affixes of its names. `stated_suffixes` are those of the user's joins.

    Of very many families, none is cut if a sample of them shows no need.
    """
    if len(families) > MANY_FAMILIES:
        examples = evenly_spaced(families, 200)
        if all(len(_cut_by_affixes(family, stated_suffixes)) == 1 for family in examples):
            return list(map(FileSet, families))
    return [file_set for family in families for file_set in _cut_by_affixes(family, stated_suffixes)]


def _cut_by_affixes(family: Family, stated_suffixes: Collection[str]) -> list[FileSet]:
    """Return a file set for each role among a family's files: one for `1.png, 2.png`, one for `1_mask.png`."""
    stems = [stem_of(file) for file in family.files[:_NAMES_LOOKED_AT]]
    stated = [Affixes("", suffix) for suffix in stated_suffixes]
    options = stated or _role_suffixes(stems, family) or _role_prefixes(family.files)
    if not options:
        return [FileSet(family)]
    # The longest is tried first, since a name that ends in `_fine_mask` also ends in `_mask`.
    options.sort(key=lambda affixes: -len("".join(affixes)))
    no_affixes = Affixes()
    files_by_affixes: defaultdict[Affixes, list[SourceFile]] = defaultdict(list)
    numbered: set[Affixes] = set()
    for file in family.files:
        stem = stem_of(file)
        affixes = next((option for option in options if option.id_in(stem)), no_affixes)
        if affixes == no_affixes:
            # A number may follow the suffix, as in 1_mask_2.png, the second mask of 1.png.
            unnumbered = re.sub(r"[-_]\d+$", "", stem)
            if unnumbered != stem:
                for option in options:
                    if suggests_annotations(option.suffix) and option.id_in(unnumbered):
                        affixes = option
                        numbered.add(option)
                        break
        files_by_affixes[affixes].append(file)
    return [
        FileSet(replace(family, files=files), affixes, several_per_sample=affixes in numbered)
        for affixes, files in sorted(files_by_affixes.items())
    ]


def best_name_match(main: FileSet, companion: FileSet) -> NameMatch | None:
    """Return the match under whose affixes most files of two sets have a partner, or None if no file has one.

    Plainer affixes are tried first, and later ones must be clearly better to replace them.
    """
    best: NameMatch | None = None
    for main_affixes in main.possible_affixes:
        for companion_affixes in companion.possible_affixes:
            match = _match_with_affixes(main, companion, *_without_shared_ends(main_affixes, companion_affixes))
            if match.pairs and (best is None or match.total_share > best.total_share + 0.25):
                best = match
            if best and best.total_share > 1.75:
                # The total is 2 at most, so no later match can be clearly better.
                return best
    return best


def _match_with_affixes(
    main: FileSet, companion: FileSet, main_affixes: Affixes, companion_affixes: Affixes
) -> NameMatch:
    """Return how well two file sets' names match if these affixes surround their ids, judged from a few of each."""
    main_ids = _ids_with_a_partner(main, main_affixes, companion, companion_affixes)
    companion_ids = _ids_with_a_partner(companion, companion_affixes, main, main_affixes)
    pairs = {}
    for file_id in [*companion_ids, *main_ids]:
        main_file = main.files_by_stem[main_affixes.around(file_id)]
        companion_file = companion.files_by_stem[companion_affixes.around(file_id)]
        pairs[file_id] = FilePair(main_file, companion_file)
    main_share = len(main_ids) / len(main.example_stems)
    companion_share = len(companion_ids) / len(companion.example_stems)
    return NameMatch(main, companion, main_affixes, companion_affixes, main_share, companion_share, pairs)


def _ids_with_a_partner(file_set: FileSet, affixes: Affixes, other: FileSet, other_affixes: Affixes) -> list[str]:
    """Return the ids of a file set's example files for which the other set has a file of the same id."""
    ids = filter(None, map(affixes.id_in, file_set.example_stems))
    prefix, suffix = other_affixes
    return [file_id for file_id in ids if prefix + file_id + suffix in other.files_by_stem]


def _without_shared_ends(first: Affixes, second: Affixes) -> tuple[Affixes, Affixes]:
    """Return two sets' affixes without the text that both have next to the id, since that belongs to the id.

    The suffixes `a` and `ax2` become "" and `x2`. Different suffixes that start with the same separator, such as `_img`
    and `_mask`, stay whole. Prefixes are treated alike, from their ends.
    """
    shared_suffix = common_prefix([first.suffix, second.suffix])
    if first.suffix != second.suffix and shared_suffix.startswith(_SEPARATORS):
        shared_suffix = ""
    shared_prefix = _common_suffix([first.prefix, second.prefix])
    if first.prefix != second.prefix and shared_prefix.endswith(_SEPARATORS):
        shared_prefix = ""
    return (
        Affixes(first.prefix.removesuffix(shared_prefix), first.suffix.removeprefix(shared_suffix)),
        Affixes(second.prefix.removesuffix(shared_prefix), second.suffix.removeprefix(shared_suffix)),
    )


def _role_suffixes(stems: list[str], family: Family) -> list[Affixes]:
    """Return the suffixes by which several files of one family belong to one id, as `_mask` in 1_mask.png."""
    if not family.media:
        # A caption may be called 1.jpg.txt as well as 1.txt.
        media_extensions = {f".{stem.rpartition('.')[2]}" for stem in stems if field_of(stem) in MEDIA_FIELDS}
        if media_extensions:
            return [Affixes("", suffix) for suffix in sorted(media_extensions)]
    all_end_in_numbers = all(stem[-1:].isdigit() and stem[-2:-1] in "0123456789_-" for stem in stems)
    if all_end_in_numbers:
        return []
    for pattern in (_ALL_WORDS_AT_THE_END, _LAST_WORD):
        suffixes = [_matched_text(pattern, stem) for stem in stems]
        ids = [stem.removesuffix(suffix) for stem, suffix in zip(stems, suffixes, strict=True)]
        files_per_id = Counter(ids)
        roles = set()
        for file_id, suffix in zip(ids, suffixes, strict=True):
            if suffix and files_per_id[file_id] > 1 and "copy" not in suffix.lower():
                roles.add(suffix)
        most_ids_recur = 2 * sum(count > 1 for count in files_per_id.values()) >= len(files_per_id)
        if 0 < len(roles) <= _MOST_SUFFIXES and (most_ids_recur or any(map(suggests_annotations, roles))):
            return [Affixes("", suffix) for suffix in sorted(roles)]
    return []


def _role_prefixes(files: list[SourceFile]) -> list[Affixes]:
    """Return the first words of the files' names if one says that its files are annotations, as in mask_1.png."""
    examples = [*evenly_spaced(files, 6), files[-1]]
    prefixes = {_matched_text(_FIRST_WORD, stem_of(file)) for file in examples}
    if 1 < len(prefixes) <= 4 and any(map(suggests_annotations, prefixes)):
        return [Affixes(prefix) for prefix in sorted(prefixes) if prefix]
    return []


def _matched_text(pattern: re.Pattern[str], stem: str) -> str:
    """Return the first text in a stem that the pattern matches, or "" if there is none."""
    match = pattern.search(stem)
    return match[0] if match else ""


def _common_suffix(texts: list[str]) -> str:
    return common_prefix([text[::-1] for text in texts])[::-1]
