"""Finds the parts of file names that vary by group, as the digit and the speaker do in `7_jackson_32.wav`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from nra_writer.sources.detection.candidate import glob_inside_braces
from nra_writer.sources.discovery.path_patterns import MAX_WILDCARDS_A_NAME
from nra_writer.sources.discovery.splits import split_named

# A value must have this many files on average to make a group.
_SMALLEST_GROUP = 3
_SEPARATORS = "_.- "
# A pattern spells out no more classes than this.
_MOST_LISTED = 100
_WORD_AND_NUMBER = re.compile(r"(?P<word>.*?[^-_. \d]|.+(?=[-_. ]))(?P<separator>[-_. ]*\(?)\d+\)?")
# Cameras and tools put these words and dates in front of their own counters.
_MEANINGLESS = re.compile(
    r"img|image|images|dscn?|dscf|pxl|pic|photo|p|vid|mov|rec|audio|clip|frame|file|doc|scan|screenshot|copy|rf|jpe?g|png"
    r"|(19|20)\d\d([01]\d([0-3]\d)?)?",
    re.IGNORECASE,
)


def patterns_of_stems(stems: Sequence[str]) -> list[str]:
    """Return patterns that make a label or a split of a part of the files' stems, such as `{label}.{id}` for `cat.1`.

    The list is empty if no part varies by group.
    """
    patterns: list[str] = []
    # All separators are tried together, and then each alone, since a class may hold the others, as in `red-fox.12`.
    for separators in (_SEPARATORS, *_SEPARATORS):
        cut_stems = [re.split(f"([{re.escape(separators)}]+)", stem) for stem in stems]
        # A cut stem has its parts at the even places, and the separators between them at the odd ones.
        parts_of_stems = [pieces[::2] for pieces in cut_stems]
        separators_of_stems = {tuple(pieces[1::2]) for pieces in cut_stems}
        if len(separators_of_stems) == 1 and 1 < len(parts_of_stems[0]) <= MAX_WILDCARDS_A_NAME:
            columns = [list(column) for column in zip(*parts_of_stems, strict=True)]
            patterns += _patterns_of_columns(columns, separators_of_stems.pop())
            if separators == _SEPARATORS:
                return patterns
    patterns += _patterns_of_word_and_number(stems)
    return list(dict.fromkeys(patterns)) or _patterns_of_first_or_last_word(stems)


def _patterns_of_word_and_number(stems: Sequence[str]) -> list[str]:
    """Return the one pattern for stems that are a class or a split and then a number, as `cat_12` or `cat12` is.

    The list is empty if the stems are not all like that.
    """
    matches = list(filter(None, map(_WORD_AND_NUMBER.fullmatch, stems)))
    words = [match["word"] for match in matches]
    separators = {match["separator"] for match in matches}
    if len(matches) < len(stems) or len(separators) > 1 or not _form_groups(words):
        return []
    separator = separators.pop()
    part = "split" if all(map(split_named, set(words))) else "label"
    if separator:
        return [f"{{{part}}}{separator}{{id}}"]
    # With no separator, only a list of the words can say where each ends.
    longest_first = sorted(set(words), key=lambda word: (-len(word), word))
    if len(longest_first) > _MOST_LISTED:
        return []
    choices = ",".join(map(glob_inside_braces, longest_first))
    return [f"{{{part}:{choices}}}{{id}}"]


def _patterns_of_first_or_last_word(stems: Sequence[str]) -> list[str]:
    """Return patterns that take the first or the last word of each stem as its class, whatever the rest is like."""
    patterns = []
    for separator in _SEPARATORS:
        if not all(separator in stem for stem in stems):
            continue
        first_words = [stem.partition(separator)[0] for stem in stems]
        if len(set(first_words)) <= _MOST_LISTED and _form_groups(first_words):
            choices = ",".join(map(glob_inside_braces, sorted(set(first_words))))
            patterns.append(f"{{label:{choices}}}{separator}{{id}}")
        last_words = [stem.rpartition(separator)[2] for stem in stems]
        if _form_groups(last_words) and not any(map(str.isdecimal, last_words)):
            patterns.append(f"{{id}}{separator}{{label}}")
    return patterns


def _patterns_of_columns(columns: list[list[str]], separators: Sequence[str]) -> Iterator[str]:
    """Yield a pattern for each part of the stems that could be the label, or one for a split if no part could.

    `columns[n]` holds part n of every stem, and `separators` stand between the parts. For `7_jackson_32`, the patterns
    are `{label}_{part2}_{id}` and `{part1}_{label}_{id}`.
    """
    numeric = [index for index, column in enumerate(columns) if all(map(str.isdecimal, column))]
    has_date = any(all(map(_MEANINGLESS.fullmatch, columns[index])) for index in numeric)
    # The last number only counts the files of a group. Beside a date, no number is a class.
    counters = numeric if has_date else numeric[-1:]
    grouping = [index for index, column in enumerate(columns) if index not in counters and _form_groups(column)]
    split_index = next((index for index in grouping if all(map(split_named, set(columns[index])))), None)
    possible_labels = [index for index in grouping if index != split_index]

    pieces = ["*"] * len(columns)
    for index in possible_labels:
        pieces[index] = f"{{part{index + 1}}}"
    if split_index is not None:
        pieces[split_index] = "{split}"
    unnamed = [index for index, piece in enumerate(pieces) if piece == "*"]
    if unnamed:
        pieces[unnamed[-1]] = "{id}"

    for index in possible_labels[:3]:
        yield _interleave([*pieces[:index], "{label}", *pieces[index + 1 :]], separators)
    if not possible_labels and split_index is not None:
        yield _interleave(pieces, separators)


def _interleave(pieces: list[str], separators: Sequence[str]) -> str:
    """Join pieces into one text, with the next of the separators between each two."""
    return "".join(piece + separator for piece, separator in zip(pieces, [*separators, ""], strict=True))


def _form_groups(values: list[str]) -> bool:
    """Tell whether values, one from each file's name, recur as classes would, and are not words such as `img`."""
    counts = Counter(values)
    if not 2 <= len(counts) <= len(values) / _SMALLEST_GROUP or "" in counts:
        return False
    groups = [value for value, count in counts.items() if count > 1 and not _MEANINGLESS.fullmatch(value)]
    return len(groups) > 1
