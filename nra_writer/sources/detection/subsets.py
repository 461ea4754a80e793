"""Writes the patterns for files of rows. What their paths say beyond the split becomes the field `subset`.

For `train/algebra_1.csv` and `train/biology_1.csv`, the pattern is `train/{subset}_*.csv`.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from nra_writer.formats import BY_EXTENSION, COMPRESSIONS, TABLE_EXTENSIONS, split_extension
from nra_writer.sources.detection.candidate import one_or_list
from nra_writer.sources.detection.survey import evenly_spaced
from nra_writer.sources.discovery.path_patterns import ANY_FIELD, MAX_PATTERNS, FilePatterns, literal
from nra_writer.sources.discovery.splits import CONTAINERS, split_named, splits_of_files
from nra_writer.sources.files import SourceFile

_TOKEN = re.compile(r"[^\W_]+")
_MOST_PATTERNS = MAX_PATTERNS // 10
_SUBSET_FIELDS = ("subset", "subset_2", "subset_3", "subset_4")


class _CutName(NamedTuple):
    """One name in a path, cut around the words that say what its rows are about: `train_`, `algebra` and `_1`."""

    before: str
    topic: str
    after: str


# The names in a path by their positions, which count back from the file's own name at -1.
_CutPath = dict[int, _CutName]


def patterns_of_row_files(
    files: list[SourceFile], columns: Collection[str] = (), prefixed: bool = False
) -> str | dict[str, str | list[str]]:
    """Return the `source.files` for tables or texts, in which the words that tell the files apart become `{subset}`.

    `columns` are the names that the rows already use. `prefixed` says that each path starts with its source's name.
    """
    extensions = {split_extension(file.name)[1] for file in files}
    if len(extensions) > 1 and all(map(_could_be_a_class, extensions)) and "subset" not in columns:
        # The extension is the subset, as in reviews.pos beside reviews.neg.
        return "**/*.{subset}"
    paths = {file.name: _cut_path(file.name) for file in files}
    free_fields = [field for field in _SUBSET_FIELDS if field not in columns]
    fields = dict(zip(_varying_positions(paths, prefixed), free_fields, strict=False))
    patterns = _patterns_with_subsets(paths, fields) if fields else []
    if not patterns:
        patterns = [_pattern_of_extension(name) for name in paths]
    setting = one_or_list(patterns)
    return setting if isinstance(setting, str) else {ANY_FIELD: setting}


def _could_be_a_class(extension: str) -> bool:
    """Tell whether an extension is a word such as `pos`, and neither a known format nor a split."""
    is_format = extension in (*BY_EXTENSION, *TABLE_EXTENSIONS) or extension.startswith("conll")
    return extension.isalpha() and not is_format and not split_named(extension)


def _varying_positions(paths: dict[str, _CutPath], prefixed: bool) -> list[int]:
    """Return the positions in the paths at which the files of some split all have a topic, and not all the same one."""
    splits = splits_of_files(list(paths))
    topics: defaultdict[tuple[str | None, int], set[str]] = defaultdict(set)
    for file_name, path in paths.items():
        for position, name in path.items():
            is_source_name = prefixed and position == -len(path)
            if not is_source_name:
                topics[splits[file_name], position].add(name.topic)
    return sorted({position for (_, position), values in topics.items() if len(values) > 1 and "" not in values})


def _patterns_with_subsets(paths: dict[str, _CutPath], fields: dict[int, str]) -> list[str]:
    """Return a pattern for each file that captures its topics in `fields`, or no patterns if they are too many.

    `fields` has the name of the field for each position in the paths that gives one.
    """
    patterns = [_pattern_of(path, fields) + _extension_pattern(name) for name, path in paths.items()]
    if len(set(patterns)) <= _MOST_PATTERNS and not _capture_the_topics(patterns, paths, fields):
        # One file's pattern would cut another's name short, so the whole names are captured.
        patterns = [
            _pattern_of(_with_whole_names(path, fields), fields) + _extension_pattern(name)
            for name, path in paths.items()
        ]
    return patterns if len(set(patterns)) <= _MOST_PATTERNS else []


def _capture_the_topics(patterns: list[str], paths: dict[str, _CutPath], fields: dict[int, str]) -> bool:
    """Tell whether the patterns, used together, give each of a sample of the files exactly its own topics as fields."""
    matcher = FilePatterns({ANY_FIELD: list(dict.fromkeys(patterns))})
    for file_name in evenly_spaced(list(paths), 500):
        path = paths[file_name]
        expected = {
            fields[position]: name.topic for position, name in path.items() if position in fields and name.topic
        }
        match = matcher.match(file_name)
        if match is None or match.parts != expected:
            return False
    return True


def _with_whole_names(path: _CutPath, positions: Collection[int]) -> _CutPath:
    """Return a cut path in which the topic at each of these positions is the whole name."""
    return path | {position: _CutName("", "".join(path[position]), "") for position in positions if position in path}


def _without_extension(name: str) -> str:
    """Return a path without its extension and that of its compression: `a/b` for `a/b.csv.gz`."""
    stem, extension = split_extension(name)
    return split_extension(stem)[0] if extension in COMPRESSIONS else stem


def _extension_pattern(name: str) -> str:
    """Return the pattern for a name's extension with its dot, and with that of its compression: `.csv.gz`."""
    return literal(name.removeprefix(_without_extension(name)))


def _pattern_of_extension(name: str) -> str:
    """Return a pattern for all files with this file's extension, or for this file alone if it has none."""
    extension = _extension_pattern(name)
    return f"**/*{extension}" if extension else literal(name)


def _cut_path(file_name: str) -> _CutPath:
    """Cut each name in a path into what it says of the rows, and what stands before and after that."""
    names = _without_extension(file_name).split("/")
    path = {}
    for position, name in enumerate(names, -len(names)):
        topic_words = [token for token in _TOKEN.finditer(name) if _is_topic_word(token[0])]
        is_partition = "=" in name
        if is_partition or not topic_words:
            path[position] = _CutName("", "", name)
        else:
            start = topic_words[0].start()
            end = topic_words[-1].end()
            path[position] = _CutName(name[:start], name[start:end], name[end:])
    return path


def _is_topic_word(token: str) -> bool:
    """Tell whether a word of a path says what the rows are about, unlike a number, a hash, a split or `part`."""
    token = token.lower()
    letters = re.sub(r"\d+", "", token)
    is_hash = bool(re.fullmatch(r"[0-9a-f]{4,}", token)) and letters != token
    is_filler = letters in CONTAINERS or letters in ("of", "batch", "snappy", "zstd") or len(letters) < 2
    return not (is_hash or is_filler or split_named(letters))


def _pattern_of(path: _CutPath, fields: dict[int, str]) -> str:
    """Return the pattern for a cut path, without its extension. A topic at a position in `fields` becomes that part."""
    pieces = []
    for position, name in path.items():
        topic_pattern = literal(name.topic)
        if position in fields and name.topic:
            topic_pattern = f"{{{fields[position]}}}"
        pieces.append(_with_wildcards(name.before) + topic_pattern + _with_wildcards(name.after))
    return "/".join(pieces)


def _with_wildcards(text: str) -> str:
    """Return a pattern for a text with `*` for what differs from file to file: numbers, and a partition's value."""
    if "=" in text:
        column = text.partition("=")[0]
        return f"{literal(column)}=*"
    return re.sub(r"[^\W_]*\d.*\d[^\W_]*|[^\W_]*\d[^\W_]*", "*", literal(text))
