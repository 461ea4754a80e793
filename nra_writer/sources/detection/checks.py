"""The checks that every candidate reading goes through. Each gives its evidence against the reading, or nothing."""

import re
from collections import Counter
from contextlib import suppress

from nra_reader.errors import SourceError
from nra_reader.text import decode_text
from nra_reader.units import counted
from nra_writer.formats import MEDIA_FIELDS, TABLE_EXTENSIONS, field_of, inner_extension, split_extension
from nra_writer.sources.arrays.formats import array_format
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate
from nra_writer.sources.detection.joins import could_be_joined
from nra_writer.sources.detection.survey import MOST_FIGURES, MOST_STRAYS, Survey, spread, stem_of
from nra_writer.sources.detection.words import base_of, is_side_name, seems_to_describe
from nra_writer.sources.discovery.splits import splits_of_files
from nra_writer.sources.files import SourceFile
from nra_writer.sources.text.lines import head_of

# Files in these formats often hold labels or splits, and are not joined.
_OPAQUE_EXTENSIONS = frozenset({"mat", "pkl", "pickle", "p", "npy", "npz", "h5", "hdf5", "xls", "xlsx", "ods", "db"})
_NAME_OF_LABELS = re.compile("label|annot|truth|split|setid|list|meta", re.IGNORECASE)
_FORMATS_OF_RECORDS = (*TABLE_EXTENSIONS, "json", "xml", *_OPAQUE_EXTENSIONS)
_CONTAINERS = frozenset({"zip", "tar", "7z", "rar"})


def evidence_against(candidate: Candidate, survey: Survey) -> list[str]:
    """Return why a reading does not account for all of the source. What the user has stated is not questioned."""
    settings = survey.settings
    if settings.unit == "file" or settings.files:
        return candidate.doubts
    found = [_leaves_out_too_much(candidate, survey)]
    if candidate.settings.kind == "folder" and settings.join is None:
        found += [_leaves_a_description_unjoined(candidate, survey), _stores_a_table_whole(candidate, survey)]
    return [*candidate.doubts, *filter(None, found)]


def _leaves_out_too_much(candidate: Candidate, survey: Survey) -> str:
    """A guess never leaves out more than it keeps."""
    left, kept = candidate.left_out.get(UNCLAIMED, []), candidate.samples
    is_stated = survey.settings.kind or survey.found.kind or survey.settings.join is not None
    if not left or (is_stated and candidate.settings.kind != "folder"):
        return ""
    evidence = f"it leaves out {counted(len(left), 'file')}, such as {max(left, key=lambda file: file.size).name}"
    media = [file for file in left if field_of(file.name) in MEDIA_FIELDS]
    if len(media) > MOST_FIGURES or len(left) > max(MOST_STRAYS, len(kept) // 10):
        return evidence
    others = [file for file in left if not is_side_name(file.name) and field_of(file.name) not in MEDIA_FIELDS]
    if candidate.settings.kind == "folder":
        records = [file for file in others if inner_extension(file.name) in _FORMATS_OF_RECORDS]
        are_documents = field_of(kept[0].name) not in MEDIA_FIELDS if kept else False
        if are_documents and sum(file.size for file in records) > sum(file.size for file in kept):
            return evidence
        # About as many files of one sort as there are samples are most likely their annotations.
        sorts = Counter((file.name.rpartition("/")[0], inner_extension(file.name)) for file in others)
        is_one_each = max(sorts.values(), default=0) >= max(4, 0.8 * len(kept))
        return evidence if is_one_each or len(others) + len(media) > len(kept) + 2 else ""
    formats = {array_format(file.name) or inner_extension(file.name) for file in kept}
    alike = [file for file in others if (array_format(file.name) or inner_extension(file.name)) in formats]
    if 4 * sum(file.size for file in alike) > sum(file.size for file in kept):
        return evidence
    splits = splits_of_files([file.name for file in [*others, *kept]])
    stems = {split_extension(file.name)[0] for file in kept}
    # A split in a format of its own would be lost. One that has a namesake among the samples is a copy.
    if any(splits[file.name] and split_extension(file.name)[0] not in stems for file in others):
        return evidence
    is_larger = sum(file.size for file in others) > sum(file.size for file in kept)
    return evidence if is_larger and len(others) > len(kept) + 2 else ""


def _leaves_a_description_unjoined(candidate: Candidate, survey: Survey) -> str:
    left = spread(candidate.left_out.get(UNCLAIMED, []), MOST_STRAYS)
    names = _telling_names(candidate.samples) if any(could_be_joined(file.name) for file in left) else set()
    for file in left:
        if could_be_joined(file.name):
            evidence = _of_a_text(file, names, candidate, survey)
        else:
            evidence = _of_another_format(file, candidate)
        if evidence:
            return evidence
    return ""


def _telling_names(samples: list[SourceFile]) -> set[str]:
    """Return the samples' names, and those of their stems that would not occur in a text by chance."""
    stems = {stem for stem in map(stem_of, samples) if len(stem) > 2 and not stem.isdecimal()}
    return stems | {base_of(file.name) for file in samples}


def _of_another_format(file: SourceFile, candidate: Candidate) -> str:
    extension = inner_extension(file.name)
    if extension in _CONTAINERS and not file.member and file.size > 2 * sum(one.size for one in candidate.samples):
        return f"it leaves out {file.name}, which is larger than all of the samples"
    if extension in _OPAQUE_EXTENSIONS and _NAME_OF_LABELS.search(file.name):
        return f"{file.name} seems to describe the samples, and its format is not joined"
    return ""


def _of_a_text(file: SourceFile, names: set[str], candidate: Candidate, survey: Survey) -> str:
    settings = candidate.settings
    if not file.size and not file.remote and not settings.join and seems_to_describe(file.name):
        return f"{file.name} seems meant to describe the samples, and is empty"
    head = _text_of(file, survey)
    if not re.search(r"\w", head):
        return ""
    # A list of bare names or paths says nothing of them.
    rows = [re.findall(r"[\w.-]+", line) for line in head.splitlines() if re.search(r"\S[\s,;|:]+\S", line)]
    named = {cell for row in rows for cell in row if cell in names}
    if len(named) >= min(max(len(candidate.samples) // 2, 1), 20):
        return f"{file.name} names the samples, and is not joined"
    is_described = settings.join or (isinstance(settings.files, dict) and len(settings.files) > 1)
    if is_described or is_side_name(file.name) or not seems_to_describe(file.name):
        return ""
    if inner_extension(file.name) in (*TABLE_EXTENSIONS, "json", "xml") or _has_a_line_for_each(
        head, candidate.samples
    ):
        return f"{file.name} seems to describe the samples, but none of its columns names them"
    return ""


def _has_a_line_for_each(head: str, samples: list[SourceFile]) -> bool:
    """Line N of such a list is likely the label of file N, which only the order of the names would tell."""
    counts = Counter(file.name.rpartition("/")[0] for file in samples)
    lines = len(head.strip().splitlines())
    is_one_for_each_class = lines == len({folder.rpartition("/")[2] for folder in counts})
    return not is_one_for_each_class and lines > 2 and lines in (len(samples), *counts.values())


def _stores_a_table_whole(candidate: Candidate, survey: Survey) -> str:
    """No record hides in a file: a table is neither one sample, nor left out beside a few other files."""
    if survey.settings.kind or survey.found.kind:
        return ""
    left = [file for file in candidate.left_out.get(UNCLAIMED, ()) if inner_extension(file.name) in TABLE_EXTENSIONS]
    if left and field_of(candidate.samples[0].name) not in MEDIA_FIELDS:
        splits = splits_of_files([file.name for file in left])
        if split_table := next((name for name, split in splits.items() if split), None):
            return f"it leaves out the table {split_table}, which is a split"
        largest = max(left, key=lambda file: file.size)
        if largest.size >= sum(file.size for file in candidate.samples):
            return f"it leaves out the table {largest.name}, which is larger than all of the samples"
    if len(candidate.samples) <= MOST_STRAYS * 100:
        tables = [file for file in candidate.samples if inner_extension(file.name) in TABLE_EXTENSIONS]
        if 2 * len(tables) > len(candidate.samples):
            return f"it stores {tables[0].name} whole, although it is a table"
    return ""


def _text_of(file: SourceFile, survey: Survey) -> str:
    with suppress(OSError, SourceError):
        return decode_text(head_of(file), survey.settings.encoding or "utf-8", "replace")
    return ""
