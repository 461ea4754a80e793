"""The checks that every candidate reading goes through. Each returns a sentence of evidence against it, or ""."""

import re
from collections import Counter
from contextlib import suppress
from itertools import islice

from nra_reader.errors import SourceError
from nra_reader.text import decode_text
from nra_reader.units import counted
from nra_writer.formats import MEDIA_FIELDS, TABLE_EXTENSIONS, field_of, inner_extension, split_extension
from nra_writer.sources.arrays.formats import array_format
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate
from nra_writer.sources.detection.joins import could_be_joined
from nra_writer.sources.detection.survey import MOST_FIGURES, MOST_STRAYS, Survey, evenly_spaced, stem_of, total_size
from nra_writer.sources.detection.words import base_name, folder_of, is_reference_file, seems_to_describe_samples
from nra_writer.sources.discovery.splits import splits_among, splits_of_files
from nra_writer.sources.files import SourceFile
from nra_writer.sources.text.lines import head_of, lines_in

# Files in these formats often hold labels or splits, and are not joined.
_OPAQUE_EXTENSIONS = frozenset({"mat", "pkl", "pickle", "p", "npy", "npz", "h5", "hdf5", "xls", "xlsx", "ods", "db"})
_NAME_OF_LABELS = re.compile("label|annot|truth|split|setid|list|meta", re.IGNORECASE)
_NAME_OF_SPLITS = re.compile(r"(split|fold(?!er)|partition)[^/]*\.(ya?ml|toml|ini|cfg|json|txt|[ct]sv)$", re.IGNORECASE)
_FORMATS_OF_RECORDS = (*TABLE_EXTENSIONS, "json", "xml", *_OPAQUE_EXTENSIONS)
# Beside a table with over this many rows for each of them, a few documents more likely describe the table.
_ROWS_A_DOCUMENT = 20
_CONTAINER_EXTENSIONS = frozenset({"zip", "tar", "7z", "rar"})


def evidence_against(candidate: Candidate, survey: Survey) -> list[str]:
    """Return a candidate's own doubts, and after them why it does not account for all of the source.

    What the user has stated is not questioned.
    """
    settings = survey.settings
    if settings.unit == "file" or settings.files:
        return candidate.doubts
    evidence = [_check_amount_left_out(candidate, survey)]
    if candidate.settings.kind == "folder" and settings.join is None:
        evidence.append(_check_unjoined_descriptions(candidate, survey))
        evidence.append(_check_left_out_splits(candidate, survey))
        evidence.append(_check_tiny_variant_of_a_split(candidate, survey))
        evidence.append(_check_unread_tables(candidate, survey))
    return [*candidate.doubts, *filter(None, evidence)]


def _check_amount_left_out(candidate: Candidate, survey: Survey) -> str:
    """Return evidence if a reading leaves out too many files, or too much, with no rule to explain it, and else ""."""
    unclaimed = candidate.left_out.get(UNCLAIMED, [])
    samples = candidate.samples
    reads_folder = candidate.settings.kind == "folder"
    is_stated = survey.settings.kind or survey.found.kind or survey.settings.join is not None
    if not unclaimed or (is_stated and not reads_folder):
        return ""
    largest = max(unclaimed, key=lambda file: file.size)
    evidence = f"it leaves out {counted(len(unclaimed), 'file')}, such as {largest.name}"
    media = [file for file in unclaimed if field_of(file.name) in MEDIA_FIELDS]
    if len(media) > MOST_FIGURES or len(unclaimed) > max(MOST_STRAYS, len(samples) // 10):
        return evidence
    others = [
        file for file in unclaimed if not is_reference_file(file.name) and field_of(file.name) not in MEDIA_FIELDS
    ]
    if reads_folder:
        is_too_much = _look_like_data_beside_files(others, samples) or len(others) + len(media) > len(samples) + 2
    else:
        is_too_much = _look_like_data_beside_rows(others, samples)
    return evidence if is_too_much else ""


def _look_like_data_beside_files(left_out: list[SourceFile], samples: list[SourceFile]) -> bool:
    """Tell whether the files that a reading of loose files leaves out seem to be the real data, or its annotations."""
    record_files = [file for file in left_out if inner_extension(file.name) in _FORMATS_OF_RECORDS]
    samples_are_documents = bool(samples) and field_of(samples[0].name) not in MEDIA_FIELDS
    if samples_are_documents and total_size(record_files) > total_size(samples):
        return True
    # About as many files of one folder and format as there are samples are most likely their annotations.
    family_sizes = Counter((folder_of(file.name), inner_extension(file.name)) for file in left_out)
    return max(family_sizes.values(), default=0) >= max(4, 0.8 * len(samples))


def _look_like_data_beside_rows(left_out: list[SourceFile], row_files: list[SourceFile]) -> bool:
    """Tell whether the files that a reading of rows leaves out seem to be more of the data.

    They seem so if they are sizeable and of the same format, are a split, or are both more numerous and larger.
    """
    formats = set(map(_format_of, row_files))
    same_format = [file for file in left_out if _format_of(file) in formats]
    if 4 * total_size(same_format) > total_size(row_files):
        return True
    splits = splits_of_files([file.name for file in [*left_out, *row_files]])
    stems = {split_extension(file.name)[0] for file in row_files}
    # A split in a format of its own would be lost. But `train.json` beside the `train.csv` that is read is a copy.
    if any(splits[file.name] and split_extension(file.name)[0] not in stems for file in left_out):
        return True
    return total_size(left_out) > total_size(row_files) and len(left_out) > len(row_files) + 2


def _format_of(file: SourceFile) -> str:
    return array_format(file.name) or inner_extension(file.name)


def _check_unjoined_descriptions(candidate: Candidate, survey: Survey) -> str:
    """Return evidence if a file that the reading leaves out seems to hold the samples' labels, and else ""."""
    unclaimed = evenly_spaced(candidate.left_out.get(UNCLAIMED, []), MOST_STRAYS)
    sample_names: set[str] = set()
    if any(could_be_joined(file.name) for file in unclaimed):
        sample_names = _distinctive_names(candidate.samples)
    for file in unclaimed:
        if could_be_joined(file.name):
            evidence = _check_left_out_text(file, sample_names, candidate, survey)
        else:
            evidence = _check_left_out_binary(file, candidate)
        if evidence:
            return evidence
    return ""


def _distinctive_names(samples: list[SourceFile]) -> set[str]:
    """Return the samples' file names, and those of their stems that would not occur in a text by chance."""
    stems = {stem for stem in map(stem_of, samples) if len(stem) > 2 and not stem.isdecimal()}
    return stems | {base_name(file.name) for file in samples}


def _check_left_out_binary(file: SourceFile, candidate: Candidate) -> str:
    """Return evidence if a left-out file is a large unopened zip or tar, or is like `labels.mat`, and else ""."""
    extension = inner_extension(file.name)
    is_container = extension in _CONTAINER_EXTENSIONS and not file.member
    if is_container and file.size > 2 * total_size(candidate.samples):
        return f"it leaves out {file.name}, which is larger than all of the samples"
    if extension in _OPAQUE_EXTENSIONS and _NAME_OF_LABELS.search(file.name):
        return f"{file.name} seems to describe the samples, and its format is not joined"
    return ""


def _check_left_out_splits(candidate: Candidate, survey: Survey) -> str:
    """Return evidence if a reading has no splits, and leaves out a file of settings or rows that gives them."""
    settings = candidate.settings
    if settings.split or settings.join or "{split" in str(settings.files):
        return ""
    left_out = (file for files in candidate.left_out.values() for file in files)
    named_for_splits = (file for file in left_out if _NAME_OF_SPLITS.search(file.name))
    for file in islice(named_for_splits, MOST_STRAYS):
        if len(set(re.findall("train|test|val|dev", _head_text(file, survey).lower()))) > 1:
            return f"{file.name} seems to give the samples' splits, and is not joined"
    return ""


def _check_tiny_variant_of_a_split(candidate: Candidate, survey: Survey) -> str:
    """Return evidence if a folder such as `train-crops` would be a split of a file or two, beside a large `train`."""
    if "{split" not in str(candidate.settings.files):
        return ""
    counts: Counter[str] = Counter()
    for family in survey.families:
        counts[family.folder.partition("/")[0]] += len(family.files)
    for folder, split in splits_among(counts).items():
        if split not in ("train", "validation", "test") and counts[folder] <= min(2, counts.total() // 50):
            return f"{folder} has {counted(counts[folder], 'file')}, and may be no split"
    return ""


def _check_left_out_text(file: SourceFile, sample_names: set[str], candidate: Candidate, survey: Survey) -> str:
    """Return evidence if a left-out table or list names the samples, or is named as if it described them, else ""."""
    settings = candidate.settings
    is_empty = not file.size and not file.remote
    if is_empty and not settings.join and seems_to_describe_samples(file.name):
        return f"{file.name} seems meant to describe the samples, and is empty"
    head = _head_text(file, survey)
    if not re.search(r"\w", head):
        return ""

    mentioned: set[str] = set()
    for line in head.splitlines():
        # A line with only a name or a path says nothing about that sample.
        if re.search(r"\S[\s,;|:]+\S", line):
            mentioned |= sample_names.intersection(re.findall(r"[\w.-]+", line))
    half_of_samples = max(len(candidate.samples) // 2, 1)
    if len(mentioned) >= min(half_of_samples, 20):
        return f"{file.name} names the samples, and is not joined"

    if candidate.is_annotated or is_reference_file(file.name) or not seems_to_describe_samples(file.name):
        return ""
    is_table = inner_extension(file.name) in (*TABLE_EXTENSIONS, "json", "xml")
    if is_table or _has_a_line_for_each(head, candidate.samples):
        return f"{file.name} seems to describe the samples, but none of its columns names them"
    return ""


def _has_a_line_for_each(text: str, samples: list[SourceFile]) -> bool:
    """Tell whether a text has as many lines as there are samples, in all or in one folder.

    Line N of such a list is likely the label of file N. A list with a line for each class folder does not count.
    """
    samples_by_folder = Counter(file.name.rpartition("/")[0] for file in samples)
    line_count = len(text.strip().splitlines())
    class_count = len({base_name(folder) for folder in samples_by_folder})
    if line_count <= 2 or line_count == class_count:
        return False
    return line_count in (len(samples), *samples_by_folder.values())


def _check_unread_tables(candidate: Candidate, survey: Survey) -> str:
    """Return evidence if a reading of loose files would hide the rows of a table, and else "".

    It hides them if it stores tables whole as its samples, or leaves out a table that seems to be the real data.
    """
    if survey.settings.kind or survey.found.kind:
        return ""
    samples = candidate.samples
    unclaimed = candidate.left_out.get(UNCLAIMED, [])
    left_out_tables = [file for file in unclaimed if inner_extension(file.name) in TABLE_EXTENSIONS]
    if left_out_tables and field_of(samples[0].name) not in MEDIA_FIELDS:
        for name, split in splits_of_files([file.name for file in left_out_tables]).items():
            if split:
                return f"it leaves out the table {name}, which is a split"
        largest = max(left_out_tables, key=lambda file: file.size)
        if largest.size >= total_size(samples):
            return f"it leaves out the table {largest.name}, which is larger than all of the samples"
        if len(samples) <= MOST_STRAYS and lines_in(largest) > _ROWS_A_DOCUMENT * len(samples):
            return f"it leaves out the table {largest.name}, which has far more rows than there are samples"
    if len(samples) <= MOST_STRAYS * 100:
        stored_tables = [file for file in samples if inner_extension(file.name) in TABLE_EXTENSIONS]
        if 2 * len(stored_tables) > len(samples):
            return f"it stores {stored_tables[0].name} whole, although it is a table"
    return ""


def _head_text(file: SourceFile, survey: Survey) -> str:
    """Return the start of a file as text, or "" if it cannot be read."""
    with suppress(OSError, SourceError):
        return decode_text(head_of(file), survey.settings.encoding or "utf-8", "replace")
    return ""
