"""Finds the parts of file names that vary by group, as the digit and the speaker do in `7_jackson_32.wav`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from nra_writer.sources.detection.candidate import choice_of
from nra_writer.sources.discovery.path_patterns import MAX_WILDCARDS_A_NAME, literal
from nra_writer.sources.discovery.splits import split_named

# Fewer files to a value than this is no group.
_SMALLEST_GROUP = 3
_SEPARATOR = re.compile(r"([-_. ]+)")
_WORD_AND_NUMBER = re.compile(r"(\D+?)([-_. ]*\(?)\d+\)?")
# Cameras and tools put these in front of their own counters.
_MEANINGLESS = re.compile(
    r"img|image|images|dscn?|dscf|pxl|pic|photo|p|vid|mov|rec|audio|clip|frame|file|doc|scan|screenshot|copy|rf|jpe?g|png"
    r"|(19|20)\d\d([01]\d([0-3]\d)?)?",
    re.IGNORECASE,
)


def patterns_of_names(stems: Sequence[str]) -> list[str]:
    """Return patterns for the stems that make a label or a split of a part which varies by group."""
    cut = [_SEPARATOR.split(stem) for stem in stems]
    separators = {tuple(pieces[1::2]) for pieces in cut}
    if len(separators) == 1 and 1 < len(cut[0][::2]) <= MAX_WILDCARDS_A_NAME:
        columns = [list(column) for column in zip(*(pieces[::2] for pieces in cut), strict=True)]
        return list(_of_columns(columns, cut[0][1::2]))
    matches = [match for stem in stems if (match := _WORD_AND_NUMBER.fullmatch(stem))]
    words, marks = [match[1] for match in matches], {match[2] for match in matches}
    if len(matches) == len(stems) and len(marks) == 1 and _are_groups(words):
        mark = marks.pop()
        part = "split" if all(map(split_named, set(words))) else "label"
        choices = (
            "" if mark else ":" + ",".join(map(choice_of, sorted(set(words), key=lambda word: (-len(word), word))))
        )
        return [f"{{{part}{choices}}}{literal(mark)}{{id}}"]
    # The first or the last word may be a class, whatever the rest is like.
    if all(len(pieces) > 1 for pieces in cut):
        if len({pieces[-2] for pieces in cut}) == 1 and _are_groups([pieces[-1] for pieces in cut], of_numbers=False):
            return [f"{{id}}{cut[0][-2]}{{label}}"]
        firsts = [pieces[0] for pieces in cut]
        if len({pieces[1] for pieces in cut}) == 1 and len(set(firsts)) <= 100 and _are_groups(firsts):
            return [f"{{label:{','.join(map(choice_of, sorted(set(firsts))))}}}{cut[0][1]}{{id}}"]
    return []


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
