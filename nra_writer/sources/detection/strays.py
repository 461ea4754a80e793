"""Tells the strands that hold samples from those that only lie among them."""

from collections import Counter

from nra_writer.formats import TABLE_EXTENSIONS
from nra_writer.sources.detection.joined import Joined
from nra_writer.sources.detection.levels import Levels
from nra_writer.sources.detection.strands import Strand
from nra_writer.sources.detection.survey import (
    MOST_FIGURES,
    MOST_STRAYS,
    count_of,
    files_of,
    stands_out,
)
from nra_writer.sources.discovery.splits import splits_among

# Beside photos, such a file describes them or is a copy of them.
_NEVER_AMONG_MEDIA = (*TABLE_EXTENSIONS, "zip", "7z", "rar", "tar", "tgz", "nra")


def likely_samples(strands: list[Strand], *, has_pairs: bool) -> list[Strand]:
    """Return the strands that hold samples, where the others may be tables, lists or strays."""
    media = [strand for strand in strands if strand.family.media]
    pictures = [strand for strand in media if strand.family.media == "image"]
    clips = count_of(strand.family for strand in media) - count_of(strand.family for strand in pictures)
    figures = count_of(strand.family for strand in pictures)
    if figures <= MOST_FIGURES and clips >= 5 * figures:
        media = [strand for strand in media if strand not in pictures]
    if not media:
        return _likely_documents(strands)
    count = count_of(strand.family for strand in media)
    folders = {strand.family.folder for strand in media}
    beside = [one for one in strands if not one.family.media and one.family.folder in folders]
    beside = [strand for strand in beside if strand.family.extension not in _NEVER_AMONG_MEDIA]
    # A folder of mixed files is stored as it is. A few other files among many photos are strays.
    is_mixed = not has_pairs and 10 * count_of(strand.family for strand in beside) > count
    chosen = {*media, *beside}
    return [strand for strand in strands if strand in chosen] if is_mixed else media


def _likely_documents(strands: list[Strand]) -> list[Strand]:
    counts: Counter[str] = Counter()
    for strand in strands:
        counts[strand.family.extension] += len(strand.family.files)
    most = max(counts.values(), default=0)
    rare = {extension for extension, count in counts.items() if count <= min(MOST_STRAYS, most / 3)}
    folders = {strand.family.folder for strand in strands if strand.family.extension not in rare}

    def is_sample(strand: Strand) -> bool:
        family = strand.family
        if family.extension in TABLE_EXTENSIONS:
            return counts[family.extension] == most and len(counts) == 1
        return family.extension not in rare or (family.folder in folders and not family.media)

    return list(filter(is_sample, strands))


def outside_the_levels(samples: list[Strand], levels: Levels, joined: Joined) -> list[Strand]:
    """Return the strands that lack the class or the split which others have. A whole split may lack classes."""
    if joined.joins:
        # A table may name pictures at the top too, unless they are a handful beside many in folders.
        at_the_top = [strand for strand in samples if not strand.path and len(levels.pieces) > 1]
        count = count_of(strand.family for strand in at_the_top)
        are_few = count <= MOST_FIGURES and 20 * count <= count_of(strand.family for strand in samples) - count
        return [strand for strand in at_the_top if are_few or not strand.family.media]
    splits = {folder: levels.split_folder(folder) for folder in levels.pieces}
    labelled = {split for folder, split in splits.items() if levels.has("label", folder)}
    has_splits = any(splits.values())

    def is_outside(folder: str) -> bool:
        lacks_class = splits[folder] in labelled and not levels.has("label", folder)
        return lacks_class or (has_splits and not splits[folder])

    return [strand for strand in samples if is_outside(strand.family.folder)]


def in_odd_splits(samples: list[Strand], levels: Levels) -> list[Strand]:
    """Return the few files of another sort that would make a split of a folder such as `plots`."""
    names = {levels.split_folder(folder) for folder in levels.pieces}
    odd = names - splits_among(names).keys() - levels.split_values.keys()
    strands = [strand for strand in samples if levels.split_folder(strand.family.folder) in odd] if odd != names else []
    if not 0 < count_of(strand.family for strand in strands) <= MOST_FIGURES:
        return []
    others = [strand.family for strand in samples if strand not in strands]
    files = files_of(strand.family for strand in strands)
    return strands if len(files) < count_of(others) and all(stands_out(file, others) for file in files) else []


def are_strays(outside: list[Strand], samples: list[Strand]) -> bool:
    files = files_of(strand.family for strand in outside)
    if len(files) > (MOST_FIGURES if any(strand.family.media for strand in outside) else MOST_STRAYS):
        return False
    inside = [strand.family for strand in samples if strand not in outside]
    if len(files) > count_of(inside):
        return False
    return 20 * len(files) <= count_of(inside) or all(stands_out(file, inside) for file in files)
