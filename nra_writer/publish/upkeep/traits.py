"""Choosing which of a sample's values stand for it, so that a purge recognises it when its other fields change."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import combinations

from nra_reader.field_types.mask import is_mask_field
from nra_writer.pipeline.marks import DISTINCTIVE_BYTES, Content, Part, all_parts, content_of, lines_of, part_of_text
from nra_writer.publish.upkeep.search import Version
from nra_writer.sources.archive import samples_of

# A value of this many bytes is substantial, and so is prose of the smaller size.
LONG_VALUE = 100
_SHORT_PROSE = 20
_PROSE_WORDS = 3
_WORD = re.compile(rb"[A-Za-z\x80-\xff]{2,}")
# This many samples show which values are the same throughout a version, such as a system prompt.
_PROBES = 20
_FEWEST_PROBES = 10
_MOST_VALUES_TO_COMBINE = 5
_MOST_FIELDS_TO_LEAVE_OUT = 32
_MOST_MAIN_PARTS = 64
_MOST_LINES = 200
_MOST_WORDS = 10_000


def constants_in(version: Version) -> set[bytes]:
    """Return the digests of the texts that most of a version's samples share, such as a system prompt.

    It reads only a few samples, evenly spaced. A version with too few samples has no constants.
    """
    if version.info.samples < _FEWEST_PROBES:
        return set()
    with version.open() as archive:
        step = max(1, len(archive) // _PROBES)
        entries = (next(archive.index.scan(place, place + 1)) for place in range(0, len(archive), step))
        probes = [content_of(sample, archive.index.label_field) for sample in samples_of(archive.access, entries)]
    counts = Counter(part.digest for content in probes for part in set(all_parts(content)) if part.kind == "text")
    return {digest for digest, count in counts.items() if 2 * count > len(probes)}


def is_substantial(part: Part) -> bool:
    """Return whether a value is enough to identify a sample: it is long, or it is prose of some length."""
    if part.size >= LONG_VALUE:
        return True
    # An address or a path has no spaces, and prose in Chinese or Japanese has none either.
    has_words = len(_WORD.findall(part.text)) >= _PROSE_WORDS and b" " in part.text
    return part.size >= _SHORT_PROSE and (has_words or not part.text.isascii())


def main_parts(content: Content, constants: Collection[bytes]) -> list[Part]:
    """Return the values that together stand for a sample: its files, or else its texts, or else its arrays.

    Only substantial values count, and masks count only if there is no other file. `constants` are the digests of texts
    that most samples share.
    """
    varying = [part for part in content.values() if part.digest not in constants]
    substantial = [part for part in varying if is_substantial(part)]
    without_masks = {name: part for name, part in content.items() if not is_mask_field(name)}
    for fields in (without_masks, content):
        files = [part for part in all_parts(fields) if part.kind == "file" and is_substantial(part)]
        if files:
            return files[:_MOST_MAIN_PARTS]
    texts = [part for part in substantial if part.kind == "text"]
    text_bytes = sum(part.size for part in texts)
    # A short title does not stand for a row that is mostly other values.
    if text_bytes >= LONG_VALUE or 2 * text_bytes > sum(part.size for part in varying):
        return texts
    return [part for part in substantial if part.kind == "array"]


def plain_texts(content: Content, constants: Collection[bytes]) -> list[Part]:
    """Return a sample's substantial texts, each once, however its lists and dicts arrange them.

    Texts among `constants` are left out. A sample with a substantial file is known by that file, and gives none.
    """
    if any(part.kind == "file" and is_substantial(part) for part in all_parts(content)):
        return []
    leaves = (leaf for part in content.values() for leaf in part.inner or [part])
    texts = {leaf.digest: leaf for leaf in leaves if leaf.kind == "text" and is_substantial(leaf)}
    return [text for digest, text in texts.items() if digest not in constants][:_MOST_MAIN_PARTS]


def beside_arrays(content: Content) -> list[Part]:
    """Return the values other than arrays that identify a sample whose arrays may be computed anew, like embeddings.

    The result is empty if the sample has no array, or if its other values are too little, as a short caption is.
    """
    other_parts = [part for part in content.values() if part.kind != "array"]
    distinctive = [part for part in other_parts if part.size >= DISTINCTIVE_BYTES]
    is_enough = len(distinctive) > 1 or any(
        is_substantial(part) and part.size >= 2 * _SHORT_PROSE for part in other_parts
    )
    has_arrays = len(other_parts) < len(content)
    return distinctive if is_enough and has_arrays else []


def distinctive_parts(content: Content, main: Collection[Part]) -> list[Part]:
    """Return the values that are long enough to belong to this sample alone.

    The result is empty if the sample's `main` values include a file, since the sample is known by that.
    """
    if any(part.kind == "file" for part in main):
        return []
    return [part for part in content.values() if part.size >= DISTINCTIVE_BYTES]


def long_lines(main: Collection[Part]) -> list[Part]:
    """Return the longest lines of a sample's main texts.

    Another version may have cut its source so that each line is a sample.
    """
    lines = {line for part in main for line in lines_of(part) if len(line) >= LONG_VALUE}
    return [part_of_text(line) for line in sorted(lines, key=lambda line: (len(line), line))[-_MOST_LINES:]]


def sufficient_choices(distinctive: list[Part], main: Collection[Part]) -> list[tuple[Part, ...]]:
    """Return the sets of values that each still identify a sample when one of its `main` values is edited.

    Any one of several files is enough. Otherwise a set is over half of the sample's largest `distinctive` values, and
    includes a main value. A sample with a single main value has no such set.
    """
    if len(main) > 1 and all(part.kind == "file" for part in main):
        return [(part,) for part in main]
    if len(main) < 2 or len(distinctive) < 2:
        return []
    largest = sorted(distinctive, key=lambda part: part.size)[-_MOST_VALUES_TO_COMBINE:]
    choices = combinations([part for part in distinctive if part in largest], len(largest) // 2 + 1)
    return [parts for parts in choices if any(part in main for part in parts)]


def fewer_fields(
    content: Content, fields: frozenset[str], versions: Iterable[Version], main: Collection[Part]
) -> set[frozenset[str]]:
    """Return the subsets of a sample's `fields` by which it may have to be recognised when fields are dropped.

    They are the fields that it shares with each other version, and, unless it has just one main value, its fields less
    any one that is under half of its size. A subset with none or all of the sample's values is left out.
    """
    subsets = {fields & version.fields for version in versions}
    if len(main) != 1 and len(content) <= _MOST_FIELDS_TO_LEAVE_OUT:
        total = sum(part.size for part in content.values())
        subsets.update(fields - {name} for name, part in content.items() if 2 * part.size < total)
    return {subset for subset in subsets if not subset.isdisjoint(content) and not subset.issuperset(content)}


def resemble(content: Content, other_content: Content) -> bool:
    """Return whether one sample may be an edit of the other: half of their files, or else words, are the same.

    The half is of the sample that has fewer.
    """
    pieces = _pieces_of(content)
    other_pieces = _pieces_of(other_content)
    return 2 * len(pieces & other_pieces) >= min(len(pieces), len(other_pieces))


def _pieces_of(content: Content) -> set[bytes]:
    """Return what `resemble` compares: the digests of a sample's files and arrays, or its words if it has neither."""
    digests = {part.digest for part in content.values() if part.kind != "text"}
    if digests:
        return digests
    return {word for part in content.values() for word in part.text.split()[:_MOST_WORDS]}
