"""Proposes readings in which the first axis of a few arrays counts the samples."""

import re
from collections import defaultdict

from msgspec.structs import replace

from nra_reader.errors import SourceError
from nra_writer.sources.arrays.formats import StoredArray, array_format, arrays_in
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate, one_or_all
from nra_writer.sources.detection.survey import Survey, without
from nra_writer.sources.discovery.path_patterns import PathPattern, literal
from nra_writer.sources.discovery.splits import split_named

# With more files than this, each is a sample.
_MOST_FILES = 64
_MANY_ROWS = 100
_LABEL_WORDS = frozenset({"label", "labels", "y", "target", "targets", "class", "classes"})
_FORMAT_WORDS = frozenset({"npy", "npz", "gz", "h5", "hdf5", "hdf", "he5", "ubyte", "byte", "set"})
_TOKEN = re.compile(r"t10k|idx\d|hdf5|he?5|[^\W\d_]+|\d+", re.IGNORECASE)


def propose_arrays(survey: Survey, *, insist: bool) -> list[Candidate]:
    candidates = _of_most_arrays(survey, insist=insist)
    if not candidates or insist:
        return candidates
    # The arrays that have no place among those may be a dataset of their own.
    first = candidates[0].samples
    rest = _of_most_arrays(replace(survey, families=without(survey.families, first)), insist=False)
    return candidates + [
        replace(one, left_out={**one.left_out, UNCLAIMED: [*one.left_out[UNCLAIMED], *first]}).doubted(
            f"it leaves out {first[0].name}"
        )
        for one in rest
    ]


def _of_most_arrays(survey: Survey, *, insist: bool) -> list[Candidate]:
    families = [family for family in survey.families if not family.media and len(family.files) <= _MOST_FILES]
    files = [file for family in families for file in family.files if array_format(file.name)]
    if not files or len(files) > _MOST_FILES:
        return []
    are_plain = all(array_format(file.name) == "npy" for file in files)
    try:
        arrays = [array for file in files for array in arrays_in(file) if array.shape]
    except SourceError:
        # A loose file that is no array is a sample like any other, and is noticed when it is read.
        if insist or (not are_plain and 2 * len(files) >= len(survey.files)):
            raise
        return []
    groups = _groups(arrays)
    if not groups:
        return []
    fields = _fields(groups)
    has_labels = not _LABEL_WORDS.isdisjoint(fields) and len(fields) > 1
    has_splits = any("{split}" in pattern for patterns in fields.values() for pattern in patterns)
    has_many_rows = len(groups) <= 4 and all(group[0].shape[0] >= _MANY_ROWS for group in groups)
    # As cat.npy beside dog.npy, each of which holds a class's drawings.
    are_classes = (
        are_plain
        and not (has_labels or has_splits)
        and len(arrays) > 1
        and len({(array.name.rpartition("/")[0], *array.shape[1:]) for array in arrays}) == 1
        and all(array.shape[0] >= 10 * _MANY_ROWS and len(array.shape) > 1 for array in arrays)
    )
    if are_classes:
        rest = {**survey.strays, UNCLAIMED: [file for file in survey.files if file not in files]}
        by_class = Candidate(replace(survey.settings, kind="arrays", files="**/{label}.npy"), files, rest)
        return [by_class.doubted(f"{files[0].name} could be one sample, or hold those of a class")]
    is_idx = any(array_format(file.name) == "idx" for file in files)
    if not (insist or is_idx or has_labels or has_splits or (has_many_rows and (len(files) == 1 or not are_plain))):
        return []
    taken = {array.file.name for group in groups for array in group}
    settings = replace(survey.settings, kind="arrays", files={name: one_or_all(some) for name, some in fields.items()})
    unclaimed = [file for file in survey.files if file.name not in taken]
    candidate = Candidate(
        settings, [one for one in files if one.name in taken], {**survey.strays, UNCLAIMED: unclaimed}
    )
    are_recordings = len(groups) > 4 and not has_splits
    if insist or is_idx or (has_labels and not are_recordings):
        return [candidate]
    return [candidate.doubted(f"{files[0].name} could be one sample, or hold one in each row")]


def _pattern_of(array: StoredArray) -> tuple[str, tuple[str, ...], list[str]]:
    """Return an array's pattern, the parts that it shares with the arrays of its rows, and the rest of its words."""
    pattern, shared, words, end = "", [], [], 0
    for token in _TOKEN.finditer(array.name):
        text = token[0].lower()
        pattern += literal(array.name[end : token.start()])
        end = token.end()
        if split_named(text) and ("{split}" not in pattern or token[0] in shared):
            pattern += "{split}"
            shared.append(token[0])
        elif text.isdecimal() and "{id}" not in pattern:
            pattern += "{id}"
            shared.append(text)
        else:
            pattern += literal(token[0])
            words += [] if text in _FORMAT_WORDS or text.startswith("idx") else [text]
    return pattern + literal(array.name[end:]), tuple(dict.fromkeys(shared)), words


def _groups(arrays: list[StoredArray]) -> list[list[StoredArray]]:
    """Return the arrays of each split or shard that have its number of rows. Others, such as class names, are left."""
    by_parts: defaultdict[tuple[str, ...], list[StoredArray]] = defaultdict(list)
    for array in arrays:
        by_parts[_pattern_of(array)[1]].append(array)
    if len(by_parts) > 1:
        by_parts.pop((), None)
    groups = []
    for some in by_parts.values():
        rows = max(some, key=lambda array: array.shape[0] * array.row_bytes).shape[0]
        groups.append([array for array in some if array.shape[0] == rows])
    return [group for group in groups if group[0].shape[0]]


def _fields(groups: list[list[StoredArray]]) -> dict[str, list[str]]:
    """Return the patterns of each field, which is named by the words in which its arrays differ from the others."""
    described = [(array, *_pattern_of(array)) for group in groups for array in group]
    common = set.intersection(*(set(words) for *_, words in described))
    fields: defaultdict[str, list[str]] = defaultdict(list)
    for array, pattern, _, words in sorted(described, key=lambda one: -one[0].row_bytes):
        name = "_".join([word for word in words if word not in common] or words[-1:]) or "tensor"
        is_one_value = all(length == 1 for length in array.shape[1:])
        if name in _LABEL_WORDS:
            name = "label" if is_one_value and array.holds_integers else name.replace("label", "target")
        elif name in ("image", "images"):
            name = "image" if PathPattern(pattern, "image").match(array.name) is not None else "images"
        fields[f"{name}_array" if name in ("id", "split") else name].append(pattern)
    return fields
