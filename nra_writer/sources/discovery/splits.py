"""Which names are splits. A name is one as a whole, or where its siblings show which part of it is."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from nra_writer.formats import COMPRESSIONS, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.files import SourceFile, SourceFiles

# Each word's spelling and its split. `dev` beside `val` is another split, and `valid` beside `val` is not.
_WORDS = {
    **dict.fromkeys(("train", "training"), ("train", "train")),
    **dict.fromkeys(("validation", "valid", "val"), ("validation", "validation")),
    **dict.fromkeys(("test", "testing"), ("test", "test")),
    **dict.fromkeys(("eval", "evaluation"), ("eval", "test")),
    **dict.fromkeys(("dev", "devel"), ("dev", "validation")),
}
_ORDER = {"train": 0, "validation": 1, "test": 2, None: 4}
# These say where files are kept, and nothing of what they show.
CONTAINERS = frozenset(
    {"image", "images", "img", "imgs", "jpegimages", "photos", "pictures", "frames"}
    | {"audio", "wav", "wavs", "clips", "recordings", "video", "videos"}
    | {"data", "dataset", "set", "split", "part", "shard", "chunk", "files"}
)
_SHARD_NUMBERS = re.compile(r"[-_.]\d+[-_]of[-_]\d+([-_][0-9a-f]{8,})?|[-_.](?!(19|20)\d\d$)\d+$")
# As in `trainset` and `devImages`, a split's word may run into the next.
_RUN_TOGETHER = re.compile(r"(?<![a-z])(train|test|val|valid|dev)(images?|imgs?|list|set|data)(?![a-z])")
_VALID = re.compile(r"\w[\w.-]{0,99}")


class _Name(NamedTuple):
    word: str
    before: tuple[str, ...]
    after: tuple[str, ...]
    # What it would be called beside another of its split.
    own: str
    # Dots or a shard's number set its word apart, as in wiki.test.raw.
    is_set_apart: bool


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def split_named(name: str) -> str | None:
    """The split that a whole name such as `Train`, `val2017` or `test_images` is."""
    parsed = _parse(name, is_file=False)
    return _WORDS[parsed.word][1] if parsed and not parsed.before + parsed.after else None


def splits_among(names: Collection[str], *, are_files: bool = False) -> dict[str, str]:
    """The split of each of these siblings that is one."""
    parsed = {name: one for name in names if (one := _parse(name, are_files))}
    splits_by_affix = defaultdict(set)
    for one in parsed.values():
        splits_by_affix[one.before, one.after].add(_WORDS[one.word][0])
    leading = {_WORDS[one.word][1] for one in parsed.values() if not one.before}
    all_lead = len(parsed) == len(names) and not any(one.before for one in parsed.values())
    # As in_domain_train.tsv beside out_of_domain_dev.tsv, where each name ends in a split.
    ending = {_WORDS[one.word][1] for one in parsed.values() if not one.after}
    all_end = are_files and len(parsed) == len(names) and "train" in ending and len(ending) > 1
    has_whole_name = any(not one.before + one.after for one in parsed.values())

    def is_split(one: _Name) -> bool:
        # As `train`; as `seg_train` beside `seg_test`; as `test_a` beside `train`, or beside nothing but `test_b`.
        if not one.before + one.after or len(splits_by_affix[one.before, one.after]) > 1 or all_end:
            return True
        if not one.before and ((len(leading) > 1 and "train" in leading) or (all_lead and len(splits_by_affix) > 1)):
            return are_files or all_lead or (has_whole_name and len(parsed) * 2 > len(names))
        is_alone = len(splits_by_affix) == 1 and len(parsed) == len(names)
        return are_files and (one.is_set_apart or (is_alone and _WORDS[one.word][0] in ("train", "validation")))

    chosen = {name: one for name, one in parsed.items() if is_split(one)}
    # Two names of one split stay apart, under their own names.
    owns = defaultdict(set)
    for one in chosen.values():
        owns[_WORDS[one.word][1]].add(one.own)
    splits = {
        name: one.own if len(owns[_WORDS[one.word][1]]) > 1 else _WORDS[one.word][1] for name, one in chosen.items()
    }
    return splits | {name: split for name in names if (split := _of_partition(name))}


def splits_of_values(values: Collection[str], settings: SourceSettings) -> dict[str, str | None] | None:
    """Return the split of each value of a column, or None if the values are no splits."""
    stated = _stated_splits(settings)
    names = [value for value in values if value and value not in stated]
    known = splits_among(names)
    is_named = bool(settings.split_column or stated)
    if (not known and not is_named) or not all(name in known or _VALID.fullmatch(name) for name in names):
        return None
    return {name: known.get(name, name) for name in names} | stated


def splits_of_parts(values: Collection[str], settings: SourceSettings) -> dict[str, str | None]:
    """Return the split of each text that a pattern's `{split}` has matched."""
    known = splits_among(values)
    return {value: known.get(value, value) for value in values} | _stated_splits(settings)


def _stated_splits(settings: SourceSettings) -> dict[str, str | None]:
    return {str(value): split for value, split in (settings.split_values or {}).items()}


def splits_of_lists(names: Collection[str]) -> dict[str, str | None]:
    """Return the split of the files that each list names. By itself, `eval` is what a list is for, and no split."""
    splits = splits_of_files(names)
    if all(split is None or "eval" in words_of(name) for name, split in splits.items()):
        return dict.fromkeys(names)
    return splits


def splits_of_files(names: Collection[str]) -> dict[str, str | None]:
    """For files that each hold or list many samples: the outermost split in each one's path."""
    paths = {name: name.split("/") for name in names}
    # A folder such as `train_data` that holds all of the files gives way to several splits within it.
    tops = {parts[0] if len(parts) > 1 else "" for parts in paths.values()}
    if len(tops) == 1 and "" not in tops:
        inner = splits_of_files([name.partition("/")[2] for name in names])
        if len(set(inner.values()) - {None}) > 1 or not splits_among(tops):
            return {name: inner[name.partition("/")[2]] for name in names}
    found: dict[str, str | None] = dict.fromkeys(names)
    for depth in range(max(map(len, paths.values()), default=0)):
        for are_files in (False, True):
            here = {
                n: parts[depth]
                for n, parts in paths.items()
                if len(parts) > depth and (len(parts) == depth + 1) == are_files
            }
            splits = splits_among(set(here.values()), are_files=are_files)
            found |= {name: splits.get(part) for name, part in here.items() if found[name] is None}
    return found


def files_by_split(
    found: SourceFiles, files: Iterable[SourceFile], settings: SourceSettings
) -> list[tuple[str | None, SourceFile]]:
    files = list(files)
    splits = splits_of_files([file.name for file in files]) if found.splits is None else found.splits
    pairs = [(settings.split or splits.get(file.name), file) for file in files]
    return sorted(pairs, key=lambda pair: split_order(pair[0]))


def split_order(split: str | None) -> tuple[int, str]:
    """Training data comes first, so that it owns the files that it shares with the other splits."""
    return _ORDER.get(split, 3), split or ""


def _of_partition(name: str) -> str | None:
    column, _, value = name.partition("=")
    if column.lower() != "split" or not _VALID.fullmatch(value) or value.startswith("__"):
        return None
    return _WORDS[value.lower()][1] if value.lower() in _WORDS else value


def _parse(name: str, is_file: bool) -> _Name | None:
    # MNIST and its kin call their test set t10k.
    stem = _RUN_TOGETHER.sub(r"\1_\2", name.lower()).replace("t10k", "test")
    if is_file:
        stem, extension = split_extension(stem)
        stem = (
            split_extension(stem)[0] if extension in COMPRESSIONS and split_extension(stem)[1] not in _WORDS else stem
        )
        # As in corpus.train, whose extension is its split.
        stem = f"{stem}.{extension}" if extension in _WORDS else stem
    bare = _SHARD_NUMBERS.sub("", stem) if is_file else stem
    words = words_of(bare)
    places = [at for at, word in enumerate(words) if word in _WORDS]
    if "=" in name or len({_WORDS[words[at]][1] for at in places}) != 1:
        return None
    word = words[at := places[0]]
    before, after = (tuple(one for one in part if one not in CONTAINERS) for part in (words[:at], words[at + 1 :]))
    ending = bare[bare.rfind(word) if before and not after else bare.find(word) :]
    # Numbered files of training data are its shards. Other numbers, as in test2016 and test2017, are part of the name.
    is_numbered = bool(re.match(rf"{word}[-_ ]?\d", ending)) and not (is_file and _WORDS[word][0] == "train")
    own = re.sub(r"[^\w.-]+", "_", ending).strip("_.-")[:100] if after or is_numbered else _WORDS[word][0]
    is_set_apart = word in bare.split(".") or (bare != stem and bool(re.search(rf"(^|-){word}$", bare)))
    return _Name(word, before, after, own, is_set_apart)
