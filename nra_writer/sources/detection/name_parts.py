"""Finds the parts of file names that vary by group, as the digit and the speaker do in `7_jackson_32.wav`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from nra_writer.sources.detection.candidate import choice_of
from nra_writer.sources.discovery.path_patterns import MAX_WILDCARDS_A_NAME
from nra_writer.sources.discovery.splits import split_named

# Fewer files to a value than this is no group.
_SMALLEST_GROUP = 3
_SEPARATORS = "_.- "
# A pattern spells out no more classes than this.
_MOST_LISTED = 100
_WORD_AND_NUMBER = re.compile(r"(.*?[^-_. \d]|.+(?=[-_. ]))([-_. ]*\(?)\d+\)?")
# Cameras and tools put these in front of their own counters.
_MEANINGLESS = re.compile(
    r"img|image|images|dscn?|dscf|pxl|pic|photo|p|vid|mov|rec|audio|clip|frame|file|doc|scan|screenshot|copy|rf|jpe?g|png"
    r"|(19|20)\d\d([01]\d([0-3]\d)?)?",
    re.IGNORECASE,
)


def patterns_of_names(stems: Sequence[str]) -> list[str]:
    """Return patterns for the stems that make a label or a split of a part which varies by group."""
    patterns: list[str] = []
    # A class may hold the other separators, as in `red-fox.12`.
    for separators in (_SEPARATORS, *_SEPARATORS):
        cut = [re.split(f"([{re.escape(separators)}]+)", stem) for stem in stems]
        if len({tuple(pieces[1::2]) for pieces in cut}) == 1 and 1 < len(cut[0][::2]) <= MAX_WILDCARDS_A_NAME:
            columns = [list(column) for column in zip(*(pieces[::2] for pieces in cut), strict=True)]
            patterns += _of_columns(columns, cut[0][1::2])
            if separators == _SEPARATORS:
                return patterns
    return list(dict.fromkeys([*patterns, *_of_word_and_number(stems)])) or _of_ends(stems)


def _of_word_and_number(stems: Sequence[str]) -> list[str]:
    matches = [match for stem in stems if (match := _WORD_AND_NUMBER.fullmatch(stem))]
    words, marks = [match[1] for match in matches], {match[2] for match in matches}
    if len(matches) < len(stems) or len(marks) > 1 or not _are_groups(words):
        return []
    mark = marks.pop()
    part = "split" if all(map(split_named, set(words))) else "label"
    if mark:
        return [f"{{{part}}}{mark}{{id}}"]
    longest_first = sorted(set(words), key=lambda word: (-len(word), word))
    return [f"{{{part}:{','.join(map(choice_of, longest_first))}}}{{id}}"] if len(longest_first) <= _MOST_LISTED else []


def _of_ends(stems: Sequence[str]) -> list[str]:
    """The first or the last word may be a class, whatever the rest of a name is like."""
    patterns = []
    for separator in _SEPARATORS:
        if all(separator in stem for stem in stems):
            firsts = [stem.partition(separator)[0] for stem in stems]
            if len(set(firsts)) <= _MOST_LISTED and _are_groups(firsts):
                patterns.append(f"{{label:{','.join(map(choice_of, sorted(set(firsts))))}}}{separator}{{id}}")
            if _are_groups([stem.rpartition(separator)[2] for stem in stems], of_numbers=False):
                patterns.append(f"{{id}}{separator}{{label}}")
    return patterns


def _of_columns(columns: list[list[str]], separators: list[str]) -> Iterator[str]:
    # A number at the end counts the files of a group, and so does the first one if the name ends in a word.
    numbers = [at for at, column in enumerate(columns) if all(map(str.isdecimal, column))]
    is_dated = any(all(map(_MEANINGLESS.fullmatch, columns[at])) for at in numbers)
    counters = numbers if is_dated else numbers[-1:]
    groups = [at for at, column in enumerate(columns) if at not in counters and _are_groups(column)]
    splits = [at for at in groups if all(map(split_named, set(columns[at])))][:1]
    others = [at for at in groups if at not in splits]
    for label in others[:3] or [-1] * len(splits):
        pieces = [f"{{part{at + 1}}}" if at in others else "*" for at in range(len(columns))]
        for at in splits:
            pieces[at] = "{split}"
        if label >= 0:
            pieces[label] = "{label}"
        if "*" in pieces:
            pieces[len(pieces) - 1 - pieces[::-1].index("*")] = "{id}"
        yield "".join(piece + separator for piece, separator in zip(pieces, [*separators, ""], strict=True))


def _are_groups(values: list[str], *, of_numbers: bool = True) -> bool:
    counts = Counter(values)
    if not 2 <= len(counts) <= len(values) / _SMALLEST_GROUP or "" in counts:
        return False
    if not of_numbers and any(map(str.isdecimal, counts)):
        return False
    groups = [value for value, count in counts.items() if count > 1 and not _MEANINGLESS.fullmatch(value)]
    return len(groups) > 1
