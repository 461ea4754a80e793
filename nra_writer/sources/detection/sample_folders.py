"""Proposes a folder for each sample, where every folder holds files of the same few names."""

import re
from collections import Counter, defaultdict

from msgspec.structs import replace

from nra_writer.formats import field_of, split_extension
from nra_writer.sources.detection import words
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate, one_or_all
from nra_writer.sources.detection.joined import join_tables
from nra_writer.sources.detection.joins import could_be_joined
from nra_writer.sources.detection.levels import propose_levels
from nra_writer.sources.detection.survey import MANY_FAMILIES, Family, Survey, files_of, spread
from nra_writer.sources.discovery.path_patterns import FilePatterns, literal
from nra_writer.sources.discovery.splits import split_named

_FOLDERS_LOOKED_AT = 50
_MOST_FIELDS = 16


def propose_sample_folders(survey: Survey) -> list[Candidate]:
    nested = [family for family in survey.families if family.folder]
    if any(len(family.files) > _MOST_FIELDS for family in nested[:1]) and all(
        len(one.files) > _MOST_FIELDS for one in nested
    ):
        return []
    for has_subfolders in (False, True):
        by_sample: defaultdict[str, list[Family]] = defaultdict(list)
        for family in nested:
            by_sample[family.folder.rpartition("/")[0] if has_subfolders else family.folder].append(family)
        by_sample.pop("", None)
        if len(by_sample) > 1 and (roles := _shared_roles(by_sample)):
            return _candidates(survey, by_sample, roles)
    return []


def _roles_in(sample: str, families: list[Family]) -> Counter[str]:
    """Count the patterns of a sample's files within its folder, whose own name is `{id}` in them."""
    roles: Counter[str] = Counter()
    for family in families:
        for file in family.files[: _MOST_FIELDS + 1]:
            inner, _, base = file.name[len(sample) + 1 :].rpartition("/")
            stem, extension = split_extension(base)
            pieces = re.split(rf"(?<![A-Za-z0-9]){re.escape(words.base_of(sample))}(?![A-Za-z0-9])", stem, maxsplit=1)
            name = "*" if inner and len(pieces) == 1 else "{id}".join(map(literal, pieces))
            roles[f"{literal(inner)}/" * bool(inner) + name + f".{literal(extension)}" * bool(extension)] += 1
    return roles


def _shared_roles(by_sample: dict[str, list[Family]]) -> list[str]:
    """Return the patterns that most folders share, with that of the sample's own file first."""
    samples = spread(list(by_sample), _FOLDERS_LOOKED_AT)
    if any(split_named(words.base_of(sample)) for sample in samples):
        return []
    seen = [_roles_in(sample, by_sample[sample]) for sample in samples]
    counts = Counter(role for roles in seen for role in roles)
    shared = [role for role, count in counts.items() if count > len(samples) / 2]
    is_most = sum(counts[role] for role in shared) >= 0.8 * counts.total()
    stems = {_stem_of(role) for role in shared}
    are_counted = words.are_counters(stems) and any(re.search(r"\d|^.$", stem) for stem in stems)
    # As 1.jpg, 1_mask.png, 2.jpg and 2_mask.png, which are the samples of a class.
    are_counted |= 2 * len({re.sub(r"\d+", "", role) for role in shared}) <= len(shared)
    if not 1 < len(shared) <= _MOST_FIELDS or not is_most or are_counted:
        return []
    shared.sort(key=_rank)
    is_one_each = all(roles[shared[0]] <= 1 for roles in seen) and "*" not in shared[0]
    return shared if is_one_each else []


def _stem_of(role: str) -> str:
    """Return what a pattern says of its file's role: `seg` for {id}_seg.nii.gz, and `masks` for masks/*.png."""
    return role.partition("/")[0].partition(".")[0].replace("{id}", "").strip("-_ ")


def _rank(role: str) -> tuple[bool, bool, bool, str]:
    is_media = field_of(role) in ("image", "audio", "video")
    return not is_media, words.names_annotations(_stem_of(role)), not words.holds_samples(_stem_of(role)), role


def _candidates(survey: Survey, by_sample: dict[str, list[Family]], roles: list[str]) -> list[Candidate]:
    parents: defaultdict[str, list[Family]] = defaultdict(list)
    for sample, families in by_sample.items():
        parents[sample.rpartition("/")[0]] += families
    above = [Family(parent, "", "", files_of(families)) for parent, families in parents.items()]
    levels = propose_levels(above, prefixed=survey.found.prefixed, label=survey.settings.label)[0]
    patterns: dict[str, str | list[str]] = {}
    for role in roles:
        extension = split_extension(role)[1]
        field = re.sub(r"\W+", "_", _stem_of(role).lower()).strip("_") or field_of(role) or extension
        field = {"masks": "mask", "images": "image", "label": "labels"}.get(field, field)
        field = f"{field}_{extension}" if field in (*patterns, "id", "split", "group") else field
        patterns[field] = one_or_all([f"{levels.pattern_of(parent)}{{id}}/{role}" for parent in parents])
    matcher = FilePatterns(patterns)
    samples, unclaimed = [], []
    # The reader names whatever else its patterns do not match.
    at_the_top = [family for family in survey.families if not family.folder]
    nested = [family for family in spread(survey.families, MANY_FAMILIES + 1) if family.folder]
    for file in files_of([*at_the_top, *nested]):
        match = matcher.match(file.name)
        if match is None:
            unclaimed.append(file)
        elif match.pattern in matcher.main:
            samples.append(file)
    tables = [file for file in unclaimed if could_be_joined(file.name)]
    joined = join_tables(survey, [], tables, survey.families, are_folders=True)
    unclaimed = [file for file in unclaimed if file not in joined.tables]
    settings = replace(survey.settings, kind="folder", files=patterns)
    candidate = Candidate(settings, samples, {**survey.strays, UNCLAIMED: unclaimed}).doubted(levels.doubt)
    has_roles = len(set(map(field_of, roles))) > 1 or any(words.names_annotations(_stem_of(role)) for role in roles)
    if not has_roles:
        candidate = candidate.doubted(f"folders such as {next(iter(by_sample))} could each be one sample, or a class")
    return list(joined.applied_to(candidate, has_splits=any(levels.has("split", parent) for parent in parents)))
