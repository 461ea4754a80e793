"""Proposes readings in which the first axis of a few arrays counts the samples."""

import re
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from nra_reader.errors import SourceError
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.arrays.formats import StoredArray, array_format, arrays_in
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate, one_or_list
from nra_writer.sources.detection.survey import Survey, files_of, without_files
from nra_writer.sources.detection.words import folder_of
from nra_writer.sources.discovery.path_patterns import PathPattern, literal
from nra_writer.sources.discovery.splits import split_named
from nra_writer.sources.files import SourceFile

# With more files than this, each is a sample.
_MOST_FILES = 64
_MANY_ROWS = 100
_FEW_GROUPS = 4
_LABEL_WORDS = frozenset({"label", "labels", "y", "target", "targets", "class", "classes"})
_FORMAT_WORDS = frozenset({"npy", "npz", "gz", "h5", "hdf5", "hdf", "he5", "ubyte", "byte", "set"})
_TOKEN = re.compile(r"t10k|idx\d|hdf5|he?5|[^\W\d_]+|\d+", re.IGNORECASE)


class _ArrayName(NamedTuple):
    """An array's name taken apart, shown here for `x_train_2.npy`."""

    # This is `x_{split}_{id}.npy`.
    pattern: str
    # These are `train` and `2`, which the name shares with the other arrays of the same samples.
    split_and_number: tuple[str, ...]
    # This is `x`, from which the field's name is made.
    words: list[str]


def propose_arrays(survey: Survey, *, kind_is_stated: bool) -> list[Candidate]:
    """Return the readings in which each row of a source's arrays is a sample, or none if each file is one.

    Unless the user has stated the kind, arrays that the first reading leaves out get a second one, with a doubt.
    """
    first = _reading_of_arrays(survey, kind_is_stated=kind_is_stated)
    if first is None:
        return []
    if kind_is_stated:
        return [first]
    remaining = replace(survey, families=without_files(survey.families, first.samples))
    second = _reading_of_arrays(remaining, kind_is_stated=False)
    if second is None:
        return [first]
    second = second.with_left_out(UNCLAIMED, second.left_out[UNCLAIMED] + first.samples)
    return [first, second.with_doubt(f"it leaves out {first.samples[0].name}")]


def _reading_of_arrays(survey: Survey, *, kind_is_stated: bool) -> Candidate | None:
    """Return the reading that makes fields of a source's arrays, such as x_train.npy and y_train.npy.

    Return None if nothing suggests that their rows are samples. The reading has a doubt unless the user has stated the
    kind, the files are in MNIST's IDX format, or one of the arrays holds labels.
    """
    small_families = [family for family in survey.families if not family.media and len(family.files) <= _MOST_FILES]
    files = [file for file in files_of(small_families) if array_format(file.name)]
    if not files or len(files) > _MOST_FILES:
        return None
    are_all_npy = all(array_format(file.name) == "npy" for file in files)
    try:
        arrays = [array for file in files for array in arrays_in(file) if array.shape]
    except SourceError:
        if kind_is_stated or (not are_all_npy and 2 * len(files) >= len(survey.files)):
            raise
        # A loose file that is no array is a sample like any other, and is noticed when it is read.
        return None
    groups = _groups_of_same_samples(arrays)
    if not groups:
        return None
    fields = _patterns_by_field(groups)
    has_labels = len(fields) > 1 and not _LABEL_WORDS.isdisjoint(fields)
    has_splits = any("{split}" in pattern for patterns in fields.values() for pattern in patterns)

    if are_all_npy and not has_labels and not has_splits and _could_each_be_a_class(arrays):
        settings = replace(survey.settings, kind="arrays", files="**/{label}.npy")
        doubt = f"{files[0].name} could be one sample, or hold those of a class"
        return _candidate(survey, settings, files).with_doubt(doubt)

    is_surely_rows = kind_is_stated or any(array_format(file.name) == "idx" for file in files)
    has_many_rows = len(groups) <= _FEW_GROUPS and all(group[0].shape[0] >= _MANY_ROWS for group in groups)
    is_one_large_dataset = has_many_rows and (len(files) == 1 or not are_all_npy)
    if not (is_surely_rows or has_labels or has_splits or is_one_large_dataset):
        return None
    used_names = {array.file.name for group in groups for array in group}
    patterns_by_field = {field: one_or_list(patterns) for field, patterns in fields.items()}
    settings = replace(survey.settings, kind="arrays", files=patterns_by_field)
    candidate = _candidate(survey, settings, [file for file in files if file.name in used_names])
    # Many numbered groups may each be one recording, with a label for each of its frames.
    may_be_recordings = len(groups) > _FEW_GROUPS and not has_splits
    if is_surely_rows or (has_labels and not may_be_recordings):
        return candidate
    return candidate.with_doubt(f"{files[0].name} could be one sample, or hold one in each row")


def _candidate(survey: Survey, settings: SourceSettings, files: list[SourceFile]) -> Candidate:
    """Return the reading that takes these files, and leaves out all of the source's others."""
    names = {file.name for file in files}
    unclaimed = [file for file in survey.files if file.name not in names]
    return Candidate(settings, files, {**survey.strays, UNCLAIMED: unclaimed})


def _could_each_be_a_class(arrays: list[StoredArray]) -> bool:
    """Tell whether several arrays in one folder each have very many rows of one shape, as cat.npy and dog.npy may."""
    folders_and_row_shapes = {(folder_of(array.name), *array.shape[1:]) for array in arrays}
    if len(arrays) < 2 or len(folders_and_row_shapes) > 1:
        return False
    return all(array.shape[0] >= 10 * _MANY_ROWS and len(array.shape) > 1 for array in arrays)


def _parse_name(name: str) -> _ArrayName:
    """Take an array's name apart: its split becomes `{split}`, its first number `{id}`, and the rest are its words."""
    pattern = ""
    split_and_number: list[str] = []
    words = []
    previous_end = 0
    for token in _TOKEN.finditer(name):
        text = token[0]
        lower = text.lower()
        pattern += literal(name[previous_end : token.start()])
        previous_end = token.end()
        # A pattern may have `{split}` twice only for the same text, as in train/x_train.npy.
        if split_named(lower) and ("{split}" not in pattern or text in split_and_number):
            pattern += "{split}"
            split_and_number.append(text)
        elif lower.isdecimal() and "{id}" not in pattern:
            pattern += "{id}"
            split_and_number.append(lower)
        else:
            pattern += literal(text)
            if lower not in _FORMAT_WORDS and not lower.startswith("idx"):
                words.append(lower)
    pattern += literal(name[previous_end:])
    return _ArrayName(pattern, tuple(dict.fromkeys(split_and_number)), words)


def _groups_of_same_samples(arrays: list[StoredArray]) -> list[list[StoredArray]]:
    """Return, for each split or shard, the arrays that have as many rows as its largest one.

    Others, such as an array of class names, are dropped. So are the arrays of no split or shard, if some have one.
    """
    arrays_by_shard: defaultdict[tuple[str, ...], list[StoredArray]] = defaultdict(list)
    for array in arrays:
        arrays_by_shard[_parse_name(array.name).split_and_number].append(array)
    if len(arrays_by_shard) > 1:
        arrays_by_shard.pop((), None)
    groups = []
    for shard_arrays in arrays_by_shard.values():
        largest = max(shard_arrays, key=lambda array: array.shape[0] * array.row_bytes)
        row_count = largest.shape[0]
        if row_count:
            groups.append([array for array in shard_arrays if array.shape[0] == row_count])
    return groups


def _patterns_by_field(groups: list[list[StoredArray]]) -> dict[str, list[str]]:
    """Return the patterns of each field, with the field of the largest rows first.

    A field is named by the words in which its arrays' names differ from the others: `x` for mnist_x_train.npy.
    """
    arrays = sorted((array for group in groups for array in group), key=lambda array: -array.row_bytes)
    names = [_parse_name(array.name) for array in arrays]
    common_words = set.intersection(*(set(name.words) for name in names))
    fields: defaultdict[str, list[str]] = defaultdict(list)
    for array, name in zip(arrays, names, strict=True):
        distinctive_words = [word for word in name.words if word not in common_words]
        field = "_".join(distinctive_words or name.words[-1:]) or "tensor"
        fields[_field_that_fits(field, array, name.pattern)].append(name.pattern)
    return fields


def _field_that_fits(field: str, array: StoredArray, pattern: str) -> str:
    """Return an array's field, renamed where its name has a special meaning that does or does not fit the array.

    Only one whole number a row is the `label`, and `id` and `split` are the parts of patterns.
    """
    if field in _LABEL_WORDS:
        has_one_value_a_row = all(length == 1 for length in array.shape[1:])
        return "label" if has_one_value_a_row and array.holds_integers else field.replace("label", "target")
    if field in ("image", "images"):
        # Under the field `image`, a pattern with no extension takes only names that could be pictures.
        still_matches = PathPattern(pattern, "image").match(array.name) is not None
        return "image" if still_matches else "images"
    if field in ("id", "split"):
        return f"{field}_array"
    return field
