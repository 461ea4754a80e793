"""Proposes to cut text files into lines, blocks or articles, where a few files seem to hold many samples."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import islice
from statistics import median
from typing import Any

from msgspec.structs import replace

from nra_reader.errors import SourceError
from nra_writer.formats import (
    BY_EXTENSION,
    COMPRESSIONS,
    MEDIA_FIELDS,
    TABLE_EXTENSIONS,
    field_of,
    inner_extension,
    kind_by_content,
    split_extension,
)
from nra_writer.manifest.source import WHITESPACE
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate, numbered_columns, one_or_list
from nra_writer.sources.detection.subsets import patterns_of_row_files
from nra_writer.sources.detection.survey import MOST_STRAYS, Survey, evenly_spaced, stem_of, total_size
from nra_writer.sources.detection.tables import as_tables, is_tsv_in_blocks
from nra_writer.sources.detection.words import are_counters, base_name, folder_of, is_reference_file, split_hints
from nra_writer.sources.discovery.path_patterns import literal
from nra_writer.sources.discovery.splits import split_named, splits_of_files
from nra_writer.sources.files import HEAD_BYTES, SHARD_BYTES, SourceFile
from nra_writer.sources.text.lines import TextFile, head_of, lines_in
from nra_writer.sources.text.source import ARTICLE_START

_BLOCK_EXTENSIONS = ("conll", "conllu", "conllx", "iob", "iob2", "bio", "bmes")
_MOST_FILES = 200
_MOST_FIELDS = 16
_FILES_LOOKED_AT = 6
_MOST_LINES_COUNTED = 1_000_000
_FEW_FILES = 3
_MANY_LINES = 200
_NUMBER_OR_TAG = re.compile(r"[^a-z]+|[-+]?[\d.]+e[-+]?\d+|[BIES]-\S+")
_LANGUAGE = re.compile(r"[a-z]{2,3}([-_][A-Za-z]{2,4})?|source|target")
# Each of these cuts a path into what line-aligned files share, and the field in which they differ.
_FIELD_AS_EXTENSION = r"(?P<before>.+?\.)(?P<field>[^./]+)(?P<after>(\.txt)?(\.(gz|bz2|xz|zst))?)"  # train.en
_PLACES_OF_A_FIELD = (
    _FIELD_AS_EXTENSION,
    r"(?P<before>.+[-_])(?P<field>[^-_./]+)(?P<after>\.[^/]+)",  # train_en.txt
    r"(?P<before>.+/)(?P<field>[^/]+?)(?P<after>(\.txt)?(\.(gz|bz2|xz|zst))?)",  # train/en.txt
    r"(?P<before>(.+/)?)(?P<field>[^/]+)(?P<after>/[^/]+)",  # en/train.txt
    r"(?P<before>(.+/)?)(?P<field>[^-_./]+)(?P<after>[-_.][^/]+)",  # en_train.txt
    # train_en_US.txt
    r"(?P<before>.*?(train|val|test|dev)[a-z0-9]*[-_.])(?P<field>[^/]+?)(?P<after>(\.txt)?(\.(gz|bz2|xz|zst))?)",
)
# The files of each field, under the texts that stand before and after the field in their paths.
_AlignedGroups = dict[tuple[str, str], dict[str, SourceFile]]


def propose_texts(survey: Survey) -> list[Candidate]:
    """Return the readings that cut a source's text files into samples, or none if each text is plainly one sample."""
    # A name such as info.txt sets a file aside only where the source has others.
    files = [file for file in survey.files if not is_reference_file(file.name)] or survey.files
    block_files = [file for file in files if inner_extension(file.name) in _BLOCK_EXTENSIONS]
    if block_files:
        return [_cut_into(survey, block_files, "block")]
    tsv_files = [file for file in files if inner_extension(file.name) == "tsv"]
    if tsv_files and is_tsv_in_blocks(tsv_files[0], survey.settings):
        doubt = f"a sample of {tsv_files[0].name} could be a row or a run of rows"
        return [_cut_into(survey, tsv_files, "block").with_doubt(doubt)]
    texts = [file for file in files if inner_extension(file.name) not in (*TABLE_EXTENSIONS, "json", "xml")]
    has_much_media = any(family.media and len(family.files) > 10 for family in survey.families)
    if not 0 < len(texts) <= _MOST_FILES or has_much_media:
        return []
    return _readings_of_plain_texts(survey, texts)


def _readings_of_plain_texts(survey: Survey, texts: list[SourceFile]) -> list[Candidate]:
    """Return the ways to cut plain text files into samples, or none if nothing suggests that each holds many.

    Files such as train.en beside train.de are read line by line together. Any other way is only offered with a doubt,
    and only if the files are named for splits, look like a table, or are a few very long lists.
    """
    splits = splits_of_files([base_name(file.name) for file in texts])
    split_files = [file for file in texts if splits[base_name(file.name)] or _starts_with_a_split(file.name)]
    likely_data = split_files or texts
    largest = max(likely_data, key=lambda file: file.size)
    examples = [largest, *evenly_spaced(likely_data, _FILES_LOOKED_AT)]
    heads = {file.name: _text_head(file, survey) for file in examples}
    if not all(heads.values()) or _are_numbered_documents(split_files):
        return []
    aligned = _line_aligned_reading(survey, likely_data)
    if aligned and not aligned.doubts:
        return [aligned]
    candidates = [aligned] if aligned else []

    head = heads[largest.name]
    # The search starts at a line's last character. Starting anywhere in it would take quadratic time on a long line.
    has_paragraphs = bool(re.search(r"\S[^\S\n]*\n[^\S\n]*\n\s*\S", head))
    delimiter = _delimiter_of(head)
    same_format = [file for file in texts if inner_extension(file.name) == inner_extension(largest.name)]
    are_splits = 2 * len(split_files) >= len(texts) and any("\n" in text.strip() for text in heads.values())
    # Paragraphs make a long file a book, which is a sample.
    are_lists = not has_paragraphs and _are_long_lists(texts)
    is_table = bool(delimiter) and len(same_format) <= _FEW_FILES and len(texts) <= 3 * _FEW_FILES
    if not (are_splits or is_table or are_lists):
        return candidates

    files = same_format if is_table and not split_files else likely_data
    # A text outside the splits' folders is about them.
    splits_by_path = splits_of_files([file.name for file in files])
    files = [file for file in files if splits_by_path[file.name]] or files
    tables = _as_delimited_tables(survey, files, delimiter, head) if delimiter else []
    lines = _cut_into(survey, files, "line")
    if re.search(ARTICLE_START, head, re.MULTILINE):
        options = [*tables, lines, _cut_into(survey, files, "article")]
    elif has_paragraphs:
        options = [_cut_into(survey, files, "block"), lines, *tables]
    else:
        options = [*tables, lines]
    doubt = f"{files[0].name} seems to hold many samples, and nothing says what one is"
    return candidates + [option.with_doubt(doubt) for option in options]


def _starts_with_a_split(path: str) -> bool:
    """Tell whether the first word of a file's name is a split, as in `train_pos.txt`."""
    first_word = re.split(r"[-_.]", base_name(path))[0]
    return bool(split_named(first_word))


def _are_numbered_documents(split_files: list[SourceFile]) -> bool:
    """Tell whether files with splits in their names are many and only numbered, as `train_1.txt` to `train_50.txt`."""
    without_splits = {re.sub("train|val(id)?|test|dev", "", stem_of(file)) for file in split_files}
    return len(without_splits) > 10 and are_counters({stem.strip("-_.") for stem in without_splits})


def _text_head(file: SourceFile, survey: Survey) -> str:
    """Return the start of a text file with Unix line ends, or "" for any other file or one that cannot be read."""
    extension = inner_extension(file.name)
    if extension != "dat" and BY_EXTENSION.get(extension, ("text", ""))[0] != "text":
        return ""
    with suppress(SourceError, OSError):
        if survey.settings.encoding or extension == "txt" or kind_by_content(head_of(file))[0] == "text":
            return TextFile(file, None, survey.settings.encoding or "utf-8").head.replace("\r\n", "\n")
    return ""


def _are_long_lists(files: list[SourceFile]) -> bool:
    """Tell whether these are a few files in one folder, each named for a class with no number, of very many lines."""
    if not 1 < len(files) <= MOST_STRAYS or any(re.search(r"\d", base_name(file.name)) for file in files):
        return False
    are_in_one_folder = len({folder_of(file.name) for file in files}) == 1
    return are_in_one_folder and median(map(lines_in, evenly_spaced(files, _FILES_LOOKED_AT))) >= _MANY_LINES


def _delimiter_of(head: str) -> str:
    """Return the delimiter that cuts nearly every line of a text into the same number of cells, or "" if none does."""
    lines = [line for line in head.splitlines()[:200] if line.strip()]
    mostly_repeat = len(set(lines)) < len(lines) / 10
    if len(lines) < 5 or mostly_repeat:
        return ""
    for delimiter in ("\t", ",", ";", "|"):
        if _are_columns([line.split(delimiter) for line in lines]):
            return delimiter
    rows = [line.split() for line in lines]
    if not _are_columns(rows):
        return ""
    # Short sentences of one form are cut evenly by their spaces too, so the cells must be numbers or tags, or each line
    # must name a file of media.
    have_numbers_or_tags = all(_NUMBER_OR_TAG.fullmatch(cell) for row in rows for cell in row[1:])
    name_media = all(field_of(row[0]) in MEDIA_FIELDS for row in rows)
    return WHITESPACE if have_numbers_or_tags or name_media else ""


def _are_columns(rows: list[list[str]]) -> bool:
    """Tell whether nearly all rows have the same number of cells, and more than one."""
    width, row_count = Counter(map(len, rows)).most_common(1)[0]
    return width > 1 and row_count >= 0.95 * len(rows)


def _as_delimited_tables(survey: Survey, files: list[SourceFile], delimiter: str, head: str) -> list[Candidate]:
    """Return the readings of text files as tables. Cut at white space, they get numbered columns from `head`."""
    settings = survey.settings
    if delimiter == WHITESPACE:
        first_line = head.strip().partition("\n")[0]
        settings = replace(settings, delimiter=delimiter, columns=numbered_columns(len(first_line.split())))
    return list(as_tables(survey, Candidate(settings, files), header_is_unknown=True))


def _text_candidate(survey: Survey, texts: list[SourceFile], **settings: Any) -> Candidate:
    """Return a reading of these files as text under the given settings, which leaves out all of the other files."""
    names = {file.name for file in texts}
    left_out = {**survey.strays, UNCLAIMED: [file for file in survey.files if file.name not in names]}
    return Candidate(replace(survey.settings, kind="text", **settings), texts, left_out)


def _cut_into(survey: Survey, files: list[SourceFile], unit: str) -> Candidate:
    """Return the reading in which each `unit` of these files is a sample: a line, a block or an article."""
    patterns = patterns_of_row_files(files, prefixed=survey.found.prefixed)
    return _text_candidate(survey, files, unit=unit, files=patterns)


def _line_aligned_reading(survey: Survey, files: list[SourceFile]) -> Candidate | None:
    """Return the reading in which line N of several files is one sample, as for train.en and train.de, or None.

    The files' names must differ in one place, and the smallest group of them must have equally many lines. The reading
    has a doubt unless they differ in extensions that are languages.
    """
    for place in _PLACES_OF_A_FIELD:
        groups = _aligned_groups(files, place)
        if not groups:
            continue
        smallest = min(groups.values(), key=lambda group: total_size(group.values()))
        line_counts = {_line_count(file, survey) for file in smallest.values()}
        if len(line_counts) > 1 or line_counts <= {0, 1, 2}:
            continue
        fields = sorted({field for group in groups.values() for field in group})
        patterns = {}
        for field in fields:
            field_patterns = [
                _aligned_pattern(before, field, after) for (before, after), group in groups.items() if field in group
            ]
            patterns[_field_name(field, smallest.get(field), survey)] = one_or_list(field_patterns)
        candidate = _text_candidate(survey, files, unit="line", files=patterns)
        are_languages = all(map(_LANGUAGE.fullmatch, fields)) and {"pos", "neg", "txt"}.isdisjoint(fields)
        if place == _FIELD_AS_EXTENSION and are_languages:
            return candidate
        first, second = list(smallest.values())[:2]
        return candidate.with_doubt(f"line N of {first.name} and of {second.name} could be one sample, or two")
    return None


def _aligned_groups(files: list[SourceFile], place: str) -> _AlignedGroups:
    """Group files whose paths differ only in the `field` of the expression `place`, as train.en and train.de do.

    Return no groups if any file has no partner, or if what differs is a split, a compression or a number.
    """
    groups: _AlignedGroups = defaultdict(dict)
    for file in files:
        match = re.fullmatch(place, file.name)
        if match is None:
            return {}
        groups[match["before"], match["after"]][match["field"]] = file
    if len(groups) > 3 * _MOST_FIELDS or any(len(group) < 2 for group in groups.values()):
        return {}
    fields = {field for group in groups.values() for field in group}
    has_other_meaning = any(split_named(field) or field in COMPRESSIONS for field in fields)
    if len(fields) > _MOST_FIELDS or has_other_meaning or are_counters(fields):
        return {}
    # Many groups with no split in their names are documents that happen to share names.
    if len(groups) > _FEW_FILES and not all(split_hints(base_name(f"{before}x{after}")) for before, after in groups):
        return {}
    return groups


def _field_name(name: str, file: SourceFile | None, survey: Survey) -> str:
    """Return the field for one of several line-aligned files, from the part of its name that sets it apart.

    A file of labels with one word in each line gives the class, as `label`. One with a tag for each token is `labels`.
    """
    if name.lower() not in ("label", "labels"):
        return re.sub(r"\W+", "_", name)
    lines = _text_head(file, survey).splitlines()[:100] if file else []
    return "label" if all(len(line.split()) == 1 for line in lines) else "labels"


def _aligned_pattern(before: str, field: str, after: str) -> str:
    """Return the pattern for the path `before + field + after`, with `{id}` for what line-aligned files share.

    `train.en` gives `{id:**}.en`, and `en/train.txt` gives `en/{id}.txt`.
    """
    if len(before) > 1 and not after.startswith("/"):
        separator = before[-1]
        return "{id:**}" + literal(separator + field + after)
    separator = after[0]
    name = after[1:]
    extension = name.removeprefix(split_extension(name)[0])
    return literal(before + field + separator) + "{id}" + literal(extension)


def _line_count(file: SourceFile, survey: Survey) -> int | None:
    """Return a file's number of lines without the blank ones at its end, or 0 if it cannot be read.

    A large file is not read and gives None. The build compares its length instead.
    """
    size_limit = HEAD_BYTES if file.remote else SHARD_BYTES
    if file.size > size_limit:
        return None
    with suppress(SourceError, OSError), TextFile(file, None, survey.settings.encoding or "utf-8").lines() as lines:
        numbered_lines = enumerate(islice(lines, _MOST_LINES_COUNTED), 1)
        return max((number for number, line in numbered_lines if line.strip()), default=0)
    return 0
