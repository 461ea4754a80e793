"""Proposes to cut text files into lines, blocks or articles, where a few files seem to hold many samples."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from statistics import median
from typing import Any

from msgspec.structs import replace

from nra_reader.errors import SourceError
from nra_writer.formats import (
    BY_EXTENSION,
    COMPRESSIONS,
    TABLE_EXTENSIONS,
    inner_extension,
    kind_by_content,
    split_extension,
)
from nra_writer.manifest.source import WHITESPACE
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate, one_or_all
from nra_writer.sources.detection.subsets import patterns_of_row_files
from nra_writer.sources.detection.survey import MOST_STRAYS, Survey, spread, stem_of
from nra_writer.sources.detection.tables import as_tables, is_in_blocks
from nra_writer.sources.detection.words import are_counters, base_of, is_side_name, split_words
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
_FEW_FILES, _MANY_LINES = 3, 200
_CELL = re.compile(r"[^a-z]+|[-+]?[\d.]+e[-+]?\d+|[BIES]-\S+")
_LANGUAGE = re.compile(r"[a-z]{2,3}([-_][A-Za-z]{2,4})?|source|target")
# Each cuts a path into what aligned files share, and the field in which they differ.
_CUTS = (
    r"(?P<before>.+?\.)(?P<field>[^./]+)(?P<after>(\.txt)?(\.(gz|bz2|xz|zst))?)",
    r"(?P<before>.+[-_])(?P<field>[^-_./]+)(?P<after>\.[^/]+)",
    r"(?P<before>.+/)(?P<field>[^/]+?)(?P<after>(\.txt)?(\.(gz|bz2|xz|zst))?)",
    r"(?P<before>(.+/)?)(?P<field>[^/]+)(?P<after>/[^/]+)",
    r"(?P<before>(.+/)?)(?P<field>[^-_./]+)(?P<after>[-_.][^/]+)",
    r"(?P<before>.*?(train|val|test|dev)[a-z0-9]*[-_.])(?P<field>[^/]+?)(?P<after>(\.txt)?(\.(gz|bz2|xz|zst))?)",
)


def propose_texts(survey: Survey) -> list[Candidate]:
    """Return nothing where each text is plainly one sample."""
    files = [file for file in survey.files if not is_side_name(file.name)]
    if blocks := [file for file in files if inner_extension(file.name) in _BLOCK_EXTENSIONS]:
        return [_cut(survey, blocks, "block")]
    tagged = [file for file in files if inner_extension(file.name) == "tsv"]
    if tagged and is_in_blocks(tagged[0], survey.settings):
        return [_cut(survey, tagged, "block").doubted(f"a sample of {tagged[0].name} could be a row or a run of rows")]
    files = [file for file in files if inner_extension(file.name) not in (*TABLE_EXTENSIONS, "json", "xml")]
    if not 0 < len(files) <= _MOST_FILES or any(family.media for family in survey.families if len(family.files) > 10):
        return []
    splits = splits_of_files([base_of(file.name) for file in files])
    in_splits = [file for file in files if splits[base_of(file.name)] or _names_a_split(file.name)]
    rests = {re.sub("train|val(id)?|test|dev", "", stem_of(file)) for file in in_splits}
    are_numbered = len(rests) > 10 and are_counters({rest.strip("-_.") for rest in rests})
    largest = max(in_splits or files, key=lambda file: file.size)
    looked_at = [largest, *spread(in_splits or files, _FILES_LOOKED_AT)]
    heads = {file.name: _head(file, survey) for file in looked_at}
    if not all(heads.values()) or are_numbered:
        return []
    aligned = list(_aligned(survey, in_splits or files))
    if aligned and not aligned[0].doubts:
        return aligned[:1]
    first = next(iter(heads.values()))
    is_split = 2 * len(in_splits) >= len(files) and any(head.strip().count("\n") for head in heads.values())
    has_blocks = bool(re.search(r"\S[^\n]*\n[^\S\n]*\n\s*\S", first))
    delimiter = _delimiter_of(first)
    # Paragraphs make a long file a book, which is a sample.
    are_lists = not has_blocks and _are_long_lists(files)
    alike = [file for file in files if inner_extension(file.name) == inner_extension(largest.name)]
    is_table = bool(delimiter) and len(alike) <= _FEW_FILES and len(files) <= 3 * _FEW_FILES
    if not (is_split or is_table or are_lists):
        return aligned
    files = in_splits or (alike if is_table else files)
    # A text outside the splits' folders is about them.
    by_folder = splits_of_files([file.name for file in files])
    files = [file for file in files if by_folder[file.name]] or files
    doubt = f"{files[0].name} seems to hold many samples, and nothing says what one is"
    tables = _as_tables(survey, files, delimiter, first) if delimiter else []
    units = ["block", "line"] if has_blocks else ["line"]
    if re.search(ARTICLE_START, first, re.MULTILINE):
        units = ["line", "article"]
    cuts = [_cut(survey, files, unit) for unit in units]
    cuts = [*cuts, *tables] if "block" in units else [*tables, *cuts]
    return [*aligned, *(candidate.doubted(doubt) for candidate in cuts)]


def _names_a_split(name: str) -> bool:
    return any(map(split_named, re.split(r"[-_.]", base_of(name))[:1]))


def _head(file: SourceFile, survey: Survey) -> str:
    """Return the start of a text, and nothing for any other file."""
    extension = inner_extension(file.name)
    if extension != "dat" and BY_EXTENSION.get(extension, ("text", ""))[0] != "text":
        return ""
    with suppress(SourceError, OSError):
        if survey.settings.encoding or extension == "txt" or kind_by_content(head_of(file))[0] == "text":
            return TextFile(file, None, survey.settings.encoding or "utf-8").head.replace("\r\n", "\n")
    return ""


def _are_long_lists(files: list[SourceFile]) -> bool:
    """Tell whether a few files in one folder, each named for a class, have very many lines."""
    names = {base_of(file.name) for file in files}
    if not 1 < len(files) <= MOST_STRAYS or any(re.search(r"\d", name) for name in names):
        return False
    is_one_folder = len({file.name.rpartition("/")[0] for file in files}) == 1
    return is_one_folder and median(map(lines_in, spread(files, _FILES_LOOKED_AT))) >= _MANY_LINES


def _delimiter_of(head: str) -> str:
    """Return what cuts nearly every line into the same number of cells, if anything does."""
    lines = [line for line in head.splitlines()[:200] if line.strip()]
    if len(lines) < 5 or len(set(lines)) < len(lines) / 10:
        return ""
    for delimiter in ("\t", ",", ";", "|", WHITESPACE):
        widths = Counter(len(line.split(None if delimiter == WHITESPACE else delimiter)) for line in lines)
        width, times = widths.most_common(1)[0]
        # Short sentences of one form are cut evenly by their spaces too, so those cells must be numbers or tags.
        is_typed = delimiter != WHITESPACE or all(_CELL.fullmatch(cell) for line in lines for cell in line.split()[1:])
        if width > 1 and times >= 0.95 * len(lines) and is_typed:
            return delimiter
    return ""


def _as_tables(survey: Survey, files: list[SourceFile], delimiter: str, head: str) -> list[Candidate]:
    settings = survey.settings
    if delimiter == WHITESPACE:
        width = len(head.strip().partition("\n")[0].split())
        settings = replace(settings, delimiter=delimiter, columns=[f"column_{number + 1}" for number in range(width)])
    return list(as_tables(survey, files, Candidate(settings), has_no_known_header=True))


def _candidate(survey: Survey, files: list[SourceFile], /, **settings: Any) -> Candidate:
    names = {file.name for file in files}
    left_out = {**survey.strays, UNCLAIMED: [file for file in survey.files if file.name not in names]}
    return Candidate(replace(survey.settings, kind="text", **settings), files, left_out)


def _cut(survey: Survey, files: list[SourceFile], unit: str) -> Candidate:
    return _candidate(survey, files, unit=unit, files=patterns_of_row_files(files, prefixed=survey.found.prefixed))


def _aligned(survey: Survey, files: list[SourceFile]) -> Iterator[Candidate]:
    """Give the reading in which line N of several files is one sample, if their lengths allow it."""
    for cut in _CUTS:
        matches = {file.name: re.fullmatch(cut, file.name) for file in files}
        groups: defaultdict[tuple[str, str], dict[str, SourceFile]] = defaultdict(dict)
        for file in files:
            if match := matches[file.name]:
                groups[match["before"], match["after"]][match["field"]] = file
        fields = sorted({field for group in groups.values() for field in group})
        are_roles = not any(split_named(field) or field in COMPRESSIONS for field in fields) and not are_counters(
            fields
        )
        is_whole = all(matches.values()) and all(len(group) > 1 for group in groups.values())
        if not (is_whole and are_roles and len(fields) <= _MOST_FIELDS and len(groups) <= 3 * _MOST_FIELDS):
            continue
        # Many groups with no split in their names are documents that happen to share names.
        if len(groups) > _FEW_FILES and not all(split_words(base_of(before + "x" + after)) for before, after in groups):
            continue
        smallest = min(groups.values(), key=lambda group: sum(file.size for file in group.values()))
        lengths = {_length(file, survey) for file in smallest.values()}
        if len(lengths) > 1 or lengths <= {0, 1, 2}:
            continue
        patterns = {
            _field_for(field, smallest.get(field), survey): one_or_all(
                [_pattern(before, field, after) for (before, after), group in groups.items() if field in group]
            )
            for field in fields
        }
        one, other = list(smallest.values())[:2]
        is_plain = cut == _CUTS[0] and all(map(_LANGUAGE.fullmatch, fields)) and not {"pos", "neg", "txt"} & set(fields)
        doubt = "" if is_plain else f"line N of {one.name} and of {other.name} could be one sample, or two"
        yield _candidate(survey, files, unit="line", files=patterns).doubted(doubt)
        return


def _field_for(name: str, file: SourceFile | None, survey: Survey) -> str:
    """A file of labels with one word in each line gives the class. One with a tag for each token does not."""
    if name.lower() not in ("label", "labels"):
        return re.sub(r"\W+", "_", name)
    lines = _head(file, survey).splitlines()[:100] if file else []
    return "label" if all(len(line.split()) == 1 for line in lines) else "labels"


def _pattern(before: str, field: str, after: str) -> str:
    if len(before) > 1 and not after.startswith("/"):
        return f"{{id:**}}{literal(before[-1] + field + after)}"
    stem, extension = split_extension(after[1:])
    return f"{literal(before + field + after[0])}{{id}}{literal(after[1 + len(stem) :]) if extension else ''}"


def _length(file: SourceFile, survey: Survey) -> int | None:
    """Count a small file's lines. A large one has no known length, and the build compares it."""
    if file.size > (HEAD_BYTES if file.remote else SHARD_BYTES):
        return None
    with suppress(SourceError, OSError), TextFile(file, None, survey.settings.encoding or "utf-8").lines() as lines:
        return max(
            (number for number, line in enumerate(islice(lines, _MOST_LINES_COUNTED), 1) if line.strip()), default=0
        )
    return 0
