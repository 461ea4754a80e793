"""Tells the file sets that hold samples from the strays that only lie among them."""

from collections import Counter

from nra_writer.formats import TABLE_EXTENSIONS
from nra_writer.sources.detection.file_sets import FileSet, count_in_sets, files_in_sets
from nra_writer.sources.detection.levels import FolderMeanings
from nra_writer.sources.detection.survey import MOST_FIGURES, MOST_STRAYS, count_files, stands_out
from nra_writer.sources.discovery.splits import splits_among

# Beside photos, a file with one of these extensions describes them or is a copy of them.
_NEVER_AMONG_MEDIA = (*TABLE_EXTENSIONS, "zip", "7z", "rar", "tar", "tgz", "nra")


def likely_samples(file_sets: list[FileSet], *, has_pairs: bool) -> list[FileSet]:
    """Return the file sets that hold samples. The others may be tables, lists or strays.

    Where there is media, that is the media, and any other files beside it only if they are many. `has_pairs` says that
    some samples have companions, in which case the other files never count.
    """
    media = [file_set for file_set in file_sets if file_set.family.media]
    clips = [file_set for file_set in media if file_set.family.media != "image"]
    clip_count = count_in_sets(clips)
    picture_count = count_in_sets(media) - clip_count
    if picture_count <= MOST_FIGURES and clip_count >= 5 * picture_count:
        # A few pictures among much audio or video only illustrate it.
        media = clips
    if not media:
        return _likely_documents(file_sets)
    media_folders = {file_set.family.folder for file_set in media}
    beside_media = []
    for file_set in file_sets:
        family = file_set.family
        if not family.media and family.folder in media_folders and family.extension not in _NEVER_AMONG_MEDIA:
            beside_media.append(file_set)
    # A folder of mixed files is stored as it is. A few other files among many photos are strays.
    is_mixed = not has_pairs and 10 * count_in_sets(beside_media) > count_in_sets(media)
    if not is_mixed:
        return media
    samples = {*media, *beside_media}
    return [file_set for file_set in file_sets if file_set in samples]


def _likely_documents(file_sets: list[FileSet]) -> list[FileSet]:
    """Return the file sets that hold samples in a source with no media.

    Those are the files of the common extensions, and those of rare ones that share a folder with them. Tables are
    samples only if the source has nothing else.
    """
    counts: Counter[str] = Counter()
    for file_set in file_sets:
        counts[file_set.family.extension] += len(file_set.family.files)
    highest_count = max(counts.values(), default=0)
    rare = {extension for extension, count in counts.items() if count <= min(MOST_STRAYS, highest_count / 3)}
    document_folders = {file_set.family.folder for file_set in file_sets if file_set.family.extension not in rare}
    samples = []
    for file_set in file_sets:
        family = file_set.family
        if family.extension in TABLE_EXTENSIONS:
            is_sample = len(counts) == 1
        else:
            is_sample = family.extension not in rare or (family.folder in document_folders and not family.media)
        if is_sample:
            samples.append(file_set)
    return samples


def outside_the_structure(samples: list[FileSet], meanings: FolderMeanings, *, has_joins: bool) -> list[FileSet]:
    """Return the file sets whose folders lack the class or the split that the others have, as `a.jpg` beside `cat/`.

    A whole split may lack classes. With `has_joins`, a table may give both, so only the top folder is looked at.
    """
    if has_joins:
        if len(meanings.pieces) <= 1:
            return []
        at_the_top = [file_set for file_set in samples if not file_set.path]
        top_count = count_in_sets(at_the_top)
        # A table may name pictures at the top too, unless they are a handful beside many in folders.
        are_few = top_count <= MOST_FIGURES and 20 * top_count <= count_in_sets(samples) - top_count
        return [file_set for file_set in at_the_top if are_few or not file_set.family.media]
    splits = {folder: meanings.split_folder(folder) for folder in meanings.pieces}
    splits_with_classes = {split for folder, split in splits.items() if meanings.has_part("label", folder)}
    has_splits = any(splits.values())
    outside = []
    for file_set in samples:
        folder = file_set.family.folder
        lacks_class = splits[folder] in splits_with_classes and not meanings.has_part("label", folder)
        lacks_split = has_splits and not splits[folder]
        if lacks_class or lacks_split:
            outside.append(file_set)
    return outside


def in_unlikely_splits(samples: list[FileSet], meanings: FolderMeanings) -> list[FileSet]:
    """Return the file sets in a folder such as `plots` that would become a split only because it lies beside `train`.

    The list is empty unless their files are few, and each is named unlike the other samples.
    """
    split_folders = {meanings.split_folder(folder) for folder in meanings.pieces}
    unlikely = split_folders - splits_among(split_folders).keys() - meanings.split_values.keys()
    if unlikely == split_folders:
        return []
    suspects = [file_set for file_set in samples if meanings.split_folder(file_set.family.folder) in unlikely]
    if not 0 < count_in_sets(suspects) <= MOST_FIGURES:
        return []
    others = [file_set.family for file_set in samples if file_set not in suspects]
    files = files_in_sets(suspects)
    if len(files) < count_files(others) and all(stands_out(file, others) for file in files):
        return suspects
    return []


def are_strays(suspects: list[FileSet], samples: list[FileSet]) -> bool:
    """Tell whether some of the sets in `samples` can be left out without asking the user.

    Their files must be few, and either at most a twentieth of the rest or each named unlike the rest.
    """
    files = files_in_sets(suspects)
    has_media = any(file_set.family.media for file_set in suspects)
    limit = MOST_FIGURES if has_media else MOST_STRAYS
    if len(files) > limit:
        return False
    others = [file_set.family for file_set in samples if file_set not in suspects]
    other_count = count_files(others)
    if len(files) > other_count:
        return False
    return 20 * len(files) <= other_count or all(stands_out(file, others) for file in files)
