"""Decides which names of files and folders are splits.

A name is a split as a whole, as `train` is, or where its siblings show which part of it is the split, as `seg_train`
does beside `seg_test`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from nra_writer.formats import COMPRESSIONS, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.files import SourceFile, SourceFiles


class _SplitWord(NamedTuple):
    """What a word such as `val` means.

    Words of one spelling are always one split, as `valid` and `val` are. Words of two spellings, such as `dev` and
    `val`, stay two splits where a source has both.
    """

    spelling: str
    split: str


_WORDS = {
    **dict.fromkeys(("train", "training"), _SplitWord("train", "train")),
    **dict.fromkeys(("validation", "valid", "val"), _SplitWord("validation", "validation")),
    **dict.fromkeys(("test", "testing"), _SplitWord("test", "test")),
    **dict.fromkeys(("eval", "evaluation"), _SplitWord("eval", "test")),
    **dict.fromkeys(("dev", "devel", "development"), _SplitWord("dev", "validation")),
}
_ORDER = {"train": 0, "validation": 1, "test": 2, None: 4}
# These words say where files are kept, and nothing of what the files show.
CONTAINERS = frozenset(
    {"image", "images", "img", "imgs", "jpegimages", "photos", "pictures", "frames"}
    | {"audio", "wav", "wavs", "clips", "recordings", "video", "videos"}
    | {"data", "dataset", "set", "split", "part", "shard", "chunk", "files"}
)
_SHARD_NUMBERS = re.compile(r"[-_.]\d+[-_]of[-_]\d+([-_][0-9a-f]{8,})?|[-_.](?!(19|20)\d\d$)\d+$")
# As in `trainset` and `devImages`, a split's word may run into the next.
_RUN_TOGETHER = re.compile(r"(?<![a-z])(train|test|val|valid|dev)(images?|imgs?|list|set|data)(?![a-z])")
_VALID = re.compile(r"\w[\w.-]{0,99}")


class _SplitName(NamedTuple):
    """A name that holds a split's word, taken apart."""

    spelling: str
    split: str
    # The name's other words, before and after the split's word, without those in CONTAINERS.
    before: tuple[str, ...]
    after: tuple[str, ...]
    # What the split is called if a sibling has the same split, as `test_a` is beside `test_b`.
    distinct_name: str
    # Whether dots or a shard's number set the split's word apart, as in wiki.test.raw.
    is_set_apart: bool

    @property
    def is_bare(self) -> bool:
        """Whether the name has no other word that matters."""
        return not self.before and not self.after


def words_of(name: str) -> list[str]:
    """Return the words of a name in lower case. Anything but a letter parts them."""
    return re.findall(r"[^\W\d_]+", name.lower())


def split_named(name: str) -> str | None:
    """Return the split that a whole name such as `Train`, `val2017` or `test_images` stands for, or None."""
    parsed = _parse(name, is_file=False)
    return parsed.split if parsed and parsed.is_bare else None


def splits_among(names: Collection[str], *, are_files: bool = False) -> dict[str, str]:
    """Return the split of each name that stands for one, among sibling folders, sibling files or a column's values."""
    parsed = {}
    for name in names:
        split_name = _parse(name, are_files)
        if split_name:
            parsed[name] = split_name
    is_split = _split_test(list(parsed.values()), len(names), are_files)
    accepted = {name: split_name for name, split_name in parsed.items() if is_split(split_name)}
    distinct_names = defaultdict(set)
    for split_name in accepted.values():
        distinct_names[split_name.split].add(split_name.distinct_name)
    splits = {}
    for name, split_name in accepted.items():
        # Two names of one split, such as `test_a` and `test_b`, stay apart under their own names.
        is_shared = len(distinct_names[split_name.split]) > 1
        splits[name] = split_name.distinct_name if is_shared else split_name.split
    for name in names:
        partition_split = _of_partition(name)
        if partition_split:
            splits[name] = partition_split
    return splits


def _split_test(siblings: list[_SplitName], name_count: int, are_files: bool) -> Callable[[_SplitName], bool]:
    """Return a function that tells whether a name with a split's word in it really is a split, given its siblings.

    `siblings` are the names that hold such a word, out of `name_count` names in all. Their evidence is needed because
    a class may be called `train_station`.
    """
    spellings_by_affix = defaultdict(set)
    for sibling in siblings:
        spellings_by_affix[sibling.before, sibling.after].add(sibling.spelling)
    all_have_a_word = len(siblings) == name_count
    leading_splits = {sibling.split for sibling in siblings if not sibling.before}
    ending_splits = {sibling.split for sibling in siblings if not sibling.after}
    all_lead = all_have_a_word and not any(sibling.before for sibling in siblings)
    # As in_domain_train.tsv beside out_of_domain_dev.tsv, where each name ends in a split.
    all_end = are_files and all_have_a_word and "train" in ending_splits and len(ending_splits) > 1
    train_and_another_lead = "train" in leading_splits and len(leading_splits) > 1
    most_have_a_word = len(siblings) * 2 > name_count
    has_bare_name = any(sibling.is_bare for sibling in siblings)

    def is_split(name: _SplitName) -> bool:
        # As `train` by itself, or `seg_train` beside `seg_test`.
        if name.is_bare or len(spellings_by_affix[name.before, name.after]) > 1 or all_end:
            return True
        # As `test_a` beside `train`, or beside nothing but `test_b`.
        if not name.before and (train_and_another_lead or (all_lead and len(spellings_by_affix) > 1)):
            return are_files or all_lead or (has_bare_name and most_have_a_word)
        # As wiki.test.raw, or imdb_train.csv with no other file beside it.
        is_alone = all_have_a_word and len(spellings_by_affix) == 1
        return are_files and (name.is_set_apart or (is_alone and name.spelling in ("train", "validation")))

    return is_split


def splits_of_values(values: Collection[str], settings: SourceSettings) -> dict[str, str | None] | None:
    """Return the split of each value of a column, or None if the values are no splits."""
    stated = _stated_splits(settings)
    names = [value for value in values if value and value not in stated]
    known = splits_among(names)
    is_asked_for = bool(settings.split_column or stated)
    are_valid_names = all(name in known or _VALID.fullmatch(name) for name in names)
    if not (known or is_asked_for) or not are_valid_names:
        return None
    return {name: known.get(name, name) for name in names} | stated


def splits_of_parts(values: Collection[str], settings: SourceSettings) -> dict[str, str | None]:
    """Return the split of each text that a pattern's `{split}` has matched."""
    known = splits_among(values)
    return {value: known.get(value, value) for value in values} | _stated_splits(settings)


def _stated_splits(settings: SourceSettings) -> dict[str, str | None]:
    """Return `source.split_values`, with each value as text."""
    return {str(value): split for value, split in (settings.split_values or {}).items()}


def splits_of_lists(names: Collection[str]) -> dict[str, str | None]:
    """Return the split that each table's or list's own name gives to the files that it lists.

    If the only split word among the names is `eval`, it says what the list is for, and gives no split.
    """
    splits = splits_of_files(names)
    if all(split is None or "eval" in words_of(name) for name, split in splits.items()):
        return dict.fromkeys(names)
    return splits


def splits_of_files(names: Collection[str]) -> dict[str, str | None]:
    """Return the outermost split in each path, or None, for files that each hold or list many samples."""
    paths = {name: name.split("/") for name in names}
    # A folder such as `train_data` that holds all of the files gives way to several splits within it.
    top_folders = {parts[0] if len(parts) > 1 else "" for parts in paths.values()}
    if len(top_folders) == 1 and "" not in top_folders:
        inner_splits = splits_of_files([name.partition("/")[2] for name in names])
        if len(set(inner_splits.values()) - {None}) > 1 or not splits_among(top_folders):
            return {name: inner_splits[name.partition("/")[2]] for name in names}
    split_by_name: dict[str, str | None] = dict.fromkeys(names)
    for depth in range(max(map(len, paths.values()), default=0)):
        for are_files in (False, True):
            # Folders and files at one depth are judged apart, since the rules for their names differ.
            siblings = {}
            for name, parts in paths.items():
                is_file = len(parts) == depth + 1
                if len(parts) > depth and is_file == are_files:
                    siblings[name] = parts[depth]
            splits = splits_among(set(siblings.values()), are_files=are_files)
            for name, part in siblings.items():
                if split_by_name[name] is None:
                    split_by_name[name] = splits.get(part)
    return split_by_name


def files_by_split(
    found: SourceFiles, files: Iterable[SourceFile], settings: SourceSettings
) -> list[tuple[str | None, SourceFile]]:
    """Return each file with its split, in the order of the splits. `source.split` overrides what the paths say."""
    files = list(files)
    splits = splits_of_files([file.name for file in files]) if found.splits is None else found.splits
    pairs = [(settings.split or splits.get(file.name), file) for file in files]
    return sorted(pairs, key=lambda pair: split_order(pair[0]))


def split_order(split: str | None) -> tuple[int, str]:
    """Return the sort key of a split: train, validation, test, the others by name, and last no split.

    Training data comes first, so that it owns the files that it shares with the other splits.
    """
    return _ORDER.get(split, 3), split or ""


def _of_partition(name: str) -> str | None:
    """Return the split of a Hive partition folder such as `split=train`, or None for any other name."""
    column, _, value = name.partition("=")
    if column.lower() != "split" or not _VALID.fullmatch(value) or value.startswith("__"):
        return None
    return _WORDS[value.lower()].split if value.lower() in _WORDS else value


def _parse(name: str, is_file: bool) -> _SplitName | None:
    """Take a name apart round its split's word. Return None unless it has the words of exactly one split."""
    # MNIST and its kin call their test set t10k.
    stem = _RUN_TOGETHER.sub(r"\1_\2", name.lower()).replace("t10k", "test")
    if is_file:
        stem = _without_extensions(stem)
    unnumbered = _SHARD_NUMBERS.sub("", stem) if is_file else stem
    words = words_of(unnumbered)
    positions = [position for position, word in enumerate(words) if word in _WORDS]
    if "=" in name or len({_WORDS[words[position]].split for position in positions}) != 1:
        return None
    position = positions[0]
    word = words[position]
    spelling, split = _WORDS[word]
    before = tuple(other for other in words[:position] if other not in CONTAINERS)
    after = tuple(other for other in words[position + 1 :] if other not in CONTAINERS)
    word_start = unnumbered.rfind(word) if before and not after else unnumbered.find(word)
    ending = unnumbered[word_start:]
    # Numbered files of training data are its shards. Other numbers, as in test2016 and test2017, are part of the name.
    is_numbered = bool(re.match(rf"{word}[-_ ]?\d", ending)) and not (is_file and spelling == "train")
    distinct_name = spelling
    if after or is_numbered:
        distinct_name = re.sub(r"[^\w.-]+", "_", ending).strip("_.-")[:100]
    precedes_shard_number = unnumbered != stem and bool(re.search(rf"(^|-){word}$", unnumbered))
    is_set_apart = word in unnumbered.split(".") or precedes_shard_number
    return _SplitName(spelling, split, before, after, distinct_name, is_set_apart)


def _without_extensions(name: str) -> str:
    """Return a file's name without its extension and its compression's. A split's word stays, as in corpus.train."""
    stem, extension = split_extension(name)
    if extension in _WORDS:
        return f"{stem}.{extension}"
    inner_stem, inner_extension = split_extension(stem)
    if extension in COMPRESSIONS and inner_extension not in _WORDS:
        return inner_stem
    return stem
