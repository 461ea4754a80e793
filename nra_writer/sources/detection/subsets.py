"""Writes the patterns for files of rows. What their paths say beyond the split becomes the field `subset`."""

import re
from collections import defaultdict
from collections.abc import Collection

from nra_writer.formats import BY_EXTENSION, COMPRESSIONS, TABLE_EXTENSIONS, split_extension
from nra_writer.sources.detection.candidate import one_or_all
from nra_writer.sources.detection.survey import spread
from nra_writer.sources.discovery.path_patterns import ANY_FIELD, MAX_PATTERNS, FilePatterns, literal
from nra_writer.sources.discovery.splits import CONTAINERS, split_named, splits_of_files
from nra_writer.sources.files import SourceFile

_TOKEN = re.compile(r"[^\W_]+")
_MOST_PATTERNS = MAX_PATTERNS // 10
# For each name in a path: what stands before its telling words, those words, and what follows.
_Levels = list[tuple[str, str, str]]


def patterns_of_row_files(
    files: list[SourceFile], columns: Collection[str] = (), prefixed: bool = False
) -> str | dict[str, str | list[str]]:
    # As in reviews.pos beside reviews.neg.
    extensions = {split_extension(file.name)[1] for file in files}
    if len(extensions) > 1 and all(_is_a_class(extension) for extension in extensions) and "subset" not in columns:
        return "**/*.{subset}"
    splits = splits_of_files([file.name for file in files])
    paths = {file.name: _levels_of(file.name) for file in files}
    # Levels count from the file's own name, which is level -1.
    cores: defaultdict[tuple[str | None, int], set[str]] = defaultdict(set)
    for name, levels in paths.items():
        for at, (_, core, _) in enumerate(levels[prefixed:], prefixed - len(levels)):
            cores[splits[name], at].add(core)
    varying = sorted({at for (_, at), some in cores.items() if len(some) > 1 and "" not in some})
    names = (name for name in ("subset", "subset_2", "subset_3", "subset_4") if name not in columns)
    parts = dict(zip(varying, names, strict=False))
    patterns = [_pattern_of(levels, parts) + _ending_of(name) for name, levels in paths.items()] if parts else []
    if parts and len(set(patterns)) <= _MOST_PATTERNS and not _give_the_cores(patterns, paths, parts):
        # One file's pattern would cut another's name short, so the names are kept whole.
        whole = {name: _kept_whole(levels, parts) for name, levels in paths.items()}
        patterns = [_pattern_of(levels, parts) + _ending_of(name) for name, levels in whole.items()]
    if not parts or len(set(patterns)) > _MOST_PATTERNS:
        patterns = [f"**/*{_ending_of(name)}" if _ending_of(name) else literal(name) for name in paths]
    some = one_or_all(patterns)
    return some if isinstance(some, str) else {ANY_FIELD: some}


def _is_a_class(extension: str) -> bool:
    is_format = extension in (*BY_EXTENSION, *TABLE_EXTENSIONS) or extension.startswith("conll")
    return extension.isalpha() and not is_format and not split_named(extension)


def _give_the_cores(patterns: list[str], paths: dict[str, _Levels], parts: dict[int, str]) -> bool:
    matcher = FilePatterns({ANY_FIELD: list(dict.fromkeys(patterns))})
    for name in spread(list(paths), 500):
        levels, match = paths[name], matcher.match(name)
        cores = {part: levels[at][1] for at, part in parts.items() if len(levels) >= -at and levels[at][1]}
        if match is None or match.parts != cores:
            return False
    return True


def _kept_whole(levels: _Levels, parts: dict[int, str]) -> _Levels:
    return [("", "".join(level), "") if at in parts else level for at, level in enumerate(levels, -len(levels))]


def _ending_of(name: str) -> str:
    """Return a name's extension with its dot, and with that of its compression."""
    stem, extension = split_extension(name)
    if extension in COMPRESSIONS:
        stem = split_extension(stem)[0]
    return literal(name[len(stem) :])


def _levels_of(name: str) -> _Levels:
    """Cut each name in a path into what it says of the rows, and what stands before and after that."""
    stem, extension = split_extension(name)
    stem = split_extension(stem)[0] if extension in COMPRESSIONS else stem
    levels = []
    for level in stem.split("/"):
        telling = [] if "=" in level else [token for token in _TOKEN.finditer(level) if _is_telling(token[0])]
        start, end = (telling[0].start(), telling[-1].end()) if telling else (0, 0)
        levels.append((level[:start], level[start:end], level[end:]))
    return levels


def _is_telling(token: str) -> bool:
    word = re.sub(r"\d+", "", token.lower())
    is_hash = bool(re.fullmatch(r"[0-9a-f]{4,}", token.lower())) and word != token.lower()
    is_filler = word in CONTAINERS or word in ("of", "batch", "snappy", "zstd") or len(word) < 2
    return not (is_hash or is_filler or split_named(word))


def _pattern_of(levels: _Levels, parts: dict[int, str]) -> str:
    def loosely(text: str) -> str:
        """Numbers and partitions differ from file to file."""
        if "=" in text:
            return f"{literal(text.partition('=')[0])}=*"
        return re.sub(r"[^\W_]*\d.*\d[^\W_]*|[^\W_]*\d[^\W_]*", "*", literal(text))

    pieces = []
    for at, (before, core, after) in enumerate(levels, -len(levels)):
        middle = f"{{{parts[at]}}}" if at in parts and core else literal(core)
        pieces.append(loosely(before) + middle + loosely(after))
    return "/".join(pieces)
