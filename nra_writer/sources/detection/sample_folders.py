"""Proposes a folder for each sample, where every folder holds files of the same few names.

In `case1/image.png, case1/mask.png, case2/...`, the *roles* of the files are the patterns `image.png` and `mask.png`.
"""

import re
from collections import Counter, defaultdict

from msgspec.structs import replace

from nra_writer.formats import MEDIA_FIELDS, field_of, split_extension
from nra_writer.sources.detection import words
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate, one_or_list
from nra_writer.sources.detection.joined import join_tables
from nra_writer.sources.detection.joins import could_be_joined
from nra_writer.sources.detection.levels import propose_folder_meanings
from nra_writer.sources.detection.survey import MANY_FAMILIES, Family, Survey, evenly_spaced, files_of
from nra_writer.sources.discovery.path_patterns import FilePatterns, literal
from nra_writer.sources.discovery.splits import split_named
from nra_writer.sources.files import SourceFile

_FOLDERS_LOOKED_AT = 50
_MOST_FIELDS = 16


def propose_sample_folders(survey: Survey) -> list[Candidate]:
    """Return the readings in which each folder is one sample, or none if the folders hold no files of like names.

    The folders of the files are tried first, and then their parents, for samples such as `case1/masks/a.png`.
    """
    in_folders = [family for family in survey.families if family.folder]
    if all(len(family.files) > _MOST_FIELDS for family in in_folders):
        return []
    for has_subfolders in (False, True):
        families_by_sample: defaultdict[str, list[Family]] = defaultdict(list)
        for family in in_folders:
            sample_folder = family.folder.rpartition("/")[0] if has_subfolders else family.folder
            if sample_folder:
                families_by_sample[sample_folder].append(family)
        if len(families_by_sample) > 1:
            roles = _shared_roles(families_by_sample)
            if roles:
                return _candidates(survey, families_by_sample, roles)
    return []


def _role_of(file: SourceFile, sample_folder: str) -> str:
    """Return the pattern of a file within its sample's folder, with that folder's own name replaced by `{id}`.

    `case1/case1_seg.png` gives `{id}_seg.png`. In a subfolder any other name is `*`, so `case1/masks/a.png` gives
    `masks/*.png`.
    """
    subfolder, _, base = file.name[len(sample_folder) + 1 :].rpartition("/")
    stem, extension = split_extension(base)
    sample_id = re.escape(words.base_name(sample_folder))
    around_id = re.split(rf"(?<![A-Za-z0-9]){sample_id}(?![A-Za-z0-9])", stem, maxsplit=1)
    role = "{id}".join(map(literal, around_id))
    if subfolder:
        if len(around_id) == 1:
            role = "*"
        role = f"{literal(subfolder)}/{role}"
    if extension:
        role += f".{literal(extension)}"
    return role


def _count_roles(sample_folder: str, families: list[Family]) -> Counter[str]:
    """Count how many of the first files in one sample's folder have each pattern, such as `{id}_seg.png`."""
    roles: Counter[str] = Counter()
    for family in families:
        roles.update(_role_of(file, sample_folder) for file in family.files[: _MOST_FIELDS + 1])
    return roles


def _shared_roles(families_by_sample: dict[str, list[Family]]) -> list[str]:
    """Return the patterns of the files that most of the folders have, with that of a sample's main file first.

    Return none if the folders do not look like samples: if they are splits, share few names, or number their files.
    """
    folders = evenly_spaced(list(families_by_sample), _FOLDERS_LOOKED_AT)
    if any(split_named(words.base_name(folder)) for folder in folders):
        return []
    roles_of_folders = [_count_roles(folder, families_by_sample[folder]) for folder in folders]
    folder_counts = Counter(role for roles in roles_of_folders for role in roles)
    shared = [role for role, count in folder_counts.items() if count > len(folders) / 2]
    cover_most_files = sum(folder_counts[role] for role in shared) >= 0.8 * folder_counts.total()
    if not 1 < len(shared) <= _MOST_FIELDS or not cover_most_files or _are_numbered_files(shared):
        return []
    shared.sort(key=_main_role_first)
    main_role = shared[0]
    has_one_main_file = "*" not in main_role and all(roles[main_role] <= 1 for roles in roles_of_folders)
    return shared if has_one_main_file else []


def _are_numbered_files(patterns: list[str]) -> bool:
    """Tell whether the names that folders share only count, which makes the files the samples of a class.

    That holds for `1.jpg, 2.jpg`, and also for `1.jpg, 1_mask.png, 2.jpg, 2_mask.png`.
    """
    names = set(map(_role_name, patterns))
    if words.are_counters(names) and any(re.search(r"\d|^.$", name) for name in names):
        return True
    without_numbers = {re.sub(r"\d+", "", pattern) for pattern in patterns}
    return 2 * len(without_numbers) <= len(patterns)


def _role_name(role: str) -> str:
    """Return what a pattern says of its file's role: `seg` for {id}_seg.nii.gz, and `masks` for masks/*.png."""
    first_name = role.partition("/")[0]
    return first_name.partition(".")[0].replace("{id}", "").strip("-_ ")


def _main_role_first(role: str) -> tuple[bool, bool, bool, str]:
    """Return a sort key for a file's pattern: media first, annotations last, and `image` before other names."""
    name = _role_name(role)
    return field_of(role) not in MEDIA_FIELDS, words.suggests_annotations(name), not words.suggests_samples(name), role


def _field_of_role(role: str, taken_fields: list[str]) -> str:
    """Return a field for the files of one pattern, after its name or else its kind. A taken one gets the extension."""
    extension = split_extension(role)[1]
    field = re.sub(r"\W+", "_", _role_name(role).lower()).strip("_") or field_of(role) or extension
    field = {"masks": "mask", "images": "image", "label": "labels"}.get(field, field)
    if field in (*taken_fields, "id", "split", "group"):
        return f"{field}_{extension}"
    return field


def _candidates(survey: Survey, families_by_sample: dict[str, list[Family]], roles: list[str]) -> list[Candidate]:
    """Return the readings that make a sample of each of these folders, with a field for each pattern in `roles`.

    The folders above the samples may be splits and classes, and a table that names the samples' folders is joined.
    """
    families_by_parent: defaultdict[str, list[Family]] = defaultdict(list)
    for sample_folder, families in families_by_sample.items():
        families_by_parent[words.folder_of(sample_folder)] += families
    parents = [Family(parent, "", "", files_of(families)) for parent, families in families_by_parent.items()]
    meanings = propose_folder_meanings(parents, prefixed=survey.found.prefixed, label=survey.settings.label)[0]
    patterns: dict[str, str | list[str]] = {}
    for role in roles:
        field = _field_of_role(role, list(patterns))
        patterns[field] = one_or_list([f"{meanings.pattern_of(parent)}{{id}}/{role}" for parent in families_by_parent])

    main_files, unmatched = _main_and_unmatched_files(survey, FilePatterns(patterns))
    tables = [file for file in unmatched if could_be_joined(file.name)]
    joined = join_tables(survey, [], tables, survey.families, samples_are_folders=True)
    unclaimed = [file for file in unmatched if file not in joined.tables]
    settings = replace(survey.settings, kind="folder", files=patterns)
    candidate = Candidate(settings, main_files, {**survey.strays, UNCLAIMED: unclaimed}).with_doubt(meanings.doubt)

    has_several_kinds = len(set(map(field_of, roles))) > 1
    has_annotations = any(words.suggests_annotations(_role_name(role)) for role in roles)
    if not has_several_kinds and not has_annotations:
        example = next(iter(families_by_sample))
        candidate = candidate.with_doubt(f"folders such as {example} could each be one sample, or a class")
    return list(joined.applied_to(candidate, has_split_folders=meanings.any_has_part("split")))


def _main_and_unmatched_files(survey: Survey, patterns: FilePatterns) -> tuple[list[SourceFile], list[SourceFile]]:
    """Return the files that the patterns take as the samples' main files, and the files that they do not match.

    Of very many folders only some are looked at. The reader reports whatever else the patterns do not match.
    """
    at_the_top = [family for family in survey.families if not family.folder]
    in_folders = [family for family in evenly_spaced(survey.families, MANY_FAMILIES + 1) if family.folder]
    main_files = []
    unmatched = []
    for file in files_of(at_the_top + in_folders):
        match = patterns.match(file.name)
        if match is None:
            unmatched.append(file)
        elif match.pattern in patterns.main:
            main_files.append(file)
    return main_files, unmatched
