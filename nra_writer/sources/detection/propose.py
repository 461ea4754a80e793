"""Gathers the candidate readings of a source, from what the user has stated and what the survey shows."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from nra_reader.errors import SourceError, UsageError
from nra_reader.storage.addresses import public_address
from nra_writer.formats import TABLE_EXTENSIONS, inner_extension
from nra_writer.manifest.source import UNITS_OF_TEXT, SourceSettings
from nra_writer.sources.arrays.formats import array_format
from nra_writer.sources.detection import declared, lookalikes
from nra_writer.sources.detection.arrays import propose_arrays
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate
from nra_writer.sources.detection.checks import evidence_against
from nra_writer.sources.detection.containers import open_containers
from nra_writer.sources.detection.documents import rows_in_documents
from nra_writer.sources.detection.files_or_rows import SETTINGS_OF_TABLES, propose_files_or_rows
from nra_writer.sources.detection.joined import join_tables
from nra_writer.sources.detection.joins import stated_joins
from nra_writer.sources.detection.loose_files import propose_files
from nra_writer.sources.detection.survey import (
    Family,
    Survey,
    families_of,
    files_of,
    survey_of,
    without,
)
from nra_writer.sources.detection.tables import propose_tables
from nra_writer.sources.detection.words import is_no_class
from nra_writer.sources.discovery.locate import locate
from nra_writer.sources.discovery.path_patterns import ID, FilePatterns
from nra_writer.sources.discovery.splits import splits_among
from nra_writer.sources.files import NO_PATTERN, SourceFile, SourceFiles
from nra_writer.sources.model import INDEX_ENDING, parts_named_by

_MOST_FOLDERS = 20
_ELSEWHERE = "a file outside the folder that is read"


class Proposals(Struct):
    found: SourceFiles
    # The likeliest first. The `doubts` of each are all of the evidence against it.
    candidates: list[Candidate]
    # The zips and tars that were opened.
    containers: list[str] = []
    # One file of each family, on which two readings can be compared.
    examples: list[str] = []


def propose(
    settings: SourceSettings, commit: str | None, exclude: Sequence[Path | str], known_classes: Sequence[str]
) -> Proposals:
    kind = _stated_kind(settings)
    if kind in ("synthetic", "archive"):
        return Proposals(SourceFiles([], kind), [Candidate(replace(settings, kind=kind))])
    found = locate(settings, commit, exclude)
    if len(found.files) == 1 and found.files[0].name.endswith(INDEX_ENDING) and settings.unit != "file":
        found = locate(replace(settings, path=_whole_model(settings.paths[0], found.files[0])), commit, exclude)
    found.known_classes = known_classes
    return propose_for(found, settings, kind or found.kind)


def propose_for(found: SourceFiles, settings: SourceSettings, kind: str | None) -> Proposals:
    lookalikes.refuse_pointers(found)
    if exported := declared.own_export(found, settings):
        return Proposals(found, [exported])
    families, containers = families_of(found.files), []
    if not kind and not settings.files and declared.is_model(families):
        kind = "model"
    if settings.unit != "file" and kind not in ("model", "webdataset"):
        lookalikes.refuse_manifest(found)
        lookalikes.refuse_split_zips(families)
        count = len(found.files)
        containers = _open_containers(found, families, settings, kind)
        if containers or len(found.files) != count:
            families = families_of(found.files)
        lookalikes.refuse_lake_tables(found, families)
        if kind in (None, "table") and lookalikes.keep_saved_datasets(found, families):
            kind, families = "table", families_of(found.files)
    if not kind and not settings.files:
        kind = "model" if declared.is_model(families) else "webdataset" if declared.are_shards(families) else None
    survey = survey_of(found, settings, families)
    candidates = _candidates(survey, kind or (_kind_of_patterns(survey) if settings.files else None))
    checked = [replace(candidate, doubts=evidence_against(candidate, survey)) for candidate in candidates]
    if all(candidate.doubts for candidate in checked) and not (kind or settings.files):
        # These come after the three likeliest, so that they are among those which a refusal shows.
        checked[3:3] = _of_some_folders(survey)
        checked += _whole_files(survey, checked)
    return Proposals(found, checked, containers, [family.files[0].name for family in survey.families[:10_000]])


def _open_containers(
    found: SourceFiles, families: list[Family], settings: SourceSettings, kind: str | None
) -> list[str]:
    packed = files_of(family for family in families if family.extension in declared.PACKED_EXTENSIONS)
    containers = [file for file in packed if inner_extension(file.name) in ("zip", "tar")]
    if not containers:
        return []
    if kind is None:
        declared.leave_out_figures_of_shards(found, families)
    opened = open_containers(found, containers, settings, kind)
    if opened:
        lookalikes.refuse_pointers(found)
        lookalikes.refuse_nested_containers(found)
    return opened


def _candidates(survey: Survey, kind: str | None) -> list[Candidate]:
    settings = survey.settings
    as_stated = Candidate(replace(settings, kind=kind or "folder"), survey.found.files)
    if not survey.families:
        return [as_stated.with_settings(kind="folder", files="**", join=None)]
    if kind in ("model", "webdataset"):
        return [as_stated]
    if kind == "text":
        return [replace(as_stated, samples=survey.files, left_out=survey.strays)]
    if settings.files and kind == "folder":
        return list(_with_stated_patterns(survey, as_stated))
    if settings.files and kind == "arrays":
        return [as_stated]
    if kind == "arrays":
        # Where no array has rows, the reader finds nothing to take.
        return propose_arrays(survey, insist=True) or [as_stated.with_settings(files="**")]
    if kind == "table":
        return propose_tables(_matching(survey), insist=True) or [as_stated]
    return propose_files(survey) if kind == "folder" else propose_files_or_rows(survey)


def _of_some_folders(survey: Survey) -> list[Candidate]:
    """Return the readings of the splits' folders alone, and of the folder of data, where others lie beside them."""
    counts: Counter[str] = Counter()
    for family in survey.families:
        counts[family.folder.partition("/")[0]] += len(family.files)
    tops = [top for top, _ in counts.most_common(_MOST_FOLDERS) if top]
    splits = list(splits_among(tops))
    others = [top for top in tops if top not in splits]
    choices = [splits] if splits and others else []
    if len(tops) > 1 and others and (any(map(is_no_class, others)) or (splits and tops[0] in others)):
        choices.append([next((top for top in others if top.lower().startswith("data")), others[0])])
    return [candidate for choice in choices for candidate in _of_folders(survey, choice)]


def _of_folders(survey: Survey, tops: list[str]) -> list[Candidate]:
    # The tables at the top may describe what is in the folders.
    inside = [one for one in survey.families if one.folder.partition("/")[0] in tops or not (one.folder or one.media)]
    strays = {**survey.strays, _ELSEWHERE: files_of(without(survey.families, files_of(inside)))}
    with suppress(SourceError, UsageError):
        candidates = _candidates(replace(survey, families=inside, strays=strays), None)
        return [candidate.doubted(f"it reads only {' and '.join(tops)}") for candidate in candidates[:2]]
    return []


def _whole_files(survey: Survey, others: list[Candidate]) -> list[Candidate]:
    """Return the reading that stores every file as it is, as the last that a refusal offers."""
    if any(candidate.settings.kind == "folder" and not candidate.left_out.get(UNCLAIMED) for candidate in others):
        return []
    settings = replace(survey.settings, unit="file", **dict.fromkeys(SETTINGS_OF_TABLES))
    whole = propose_files(survey_of(survey.found, settings, families_of(survey.found.files)))
    return [replace(candidate, doubts=["it stores every file whole, whatever it holds"]) for candidate in whole[:1]]


def _matching(survey: Survey) -> Survey:
    if not survey.settings.files:
        return survey
    patterns = FilePatterns(survey.settings.files)
    others = [file for file in survey.files if not patterns.match(file.name)]
    # Where nothing matches, the reader says so.
    rest = without(survey.families, others)
    return replace(survey, families=rest, strays={NO_PATTERN: others}) if rest else survey


def _with_stated_patterns(survey: Survey, candidate: Candidate) -> list[Candidate]:
    """The user's patterns are carried out as they are. Only the user's own joins are completed."""
    joins = stated_joins(survey.found.files, survey.settings)
    if any(join.tree for join in joins):
        raise UsageError(
            "source.files already says which files belong together. Give the tree a pattern there, and take it out of "
            "source.join.",
            settings=["files", "join"],
        )
    joined = join_tables(survey, joins, [], _matching(survey).families if joins else [])
    joined.numbered_splits = joined.numbered_splits if isinstance(survey.settings.join, str) else None
    return list(joined.applied_to(candidate, has_splits=True))


def _kind_of_patterns(survey: Survey) -> str:
    """Return the kind of the files that the first of the user's patterns takes."""
    patterns = FilePatterns(survey.settings.files or "*")
    first = next((file for file in survey.found.files if patterns.match(file.name, patterns.main)), None)
    if first is None:
        # A pattern may name the arrays within a file.
        return "arrays" if any(array_format(file.name) in ("npz", "hdf5") for file in survey.found.files) else "folder"
    extension = inner_extension(first.name)
    is_one_each = ID in patterns.parts
    if array_format(first.name) == "idx" or (array_format(first.name) == "npy" and not is_one_each):
        return "arrays"
    if extension == "tar":
        return "webdataset"
    is_asked = any(getattr(survey.settings, key) for key in SETTINGS_OF_TABLES) and not survey.settings.join
    is_json_rows = extension == "json" and (not is_one_each or rows_in_documents([first], survey.settings))
    is_table = extension in TABLE_EXTENSIONS or is_asked or is_json_rows
    return "table" if is_table and len(patterns.fields) == 1 else "folder"


def _stated_kind(settings: SourceSettings) -> str | None:
    paths, kind = settings.paths, settings.kind
    if kind is None and settings.synthetic:
        kind = "synthetic"
    elif kind is None and any(public_address(path).endswith(".nra") for path in paths):
        kind = "archive"
    elif kind is None and settings.unit in UNITS_OF_TEXT:
        kind = "text"
    if kind == "archive" and len(paths) > 1:
        raise UsageError("An archive is rewritten by itself. Name it alone, or extract it and pack the files.")
    if kind == "synthetic" and paths:
        raise UsageError("A synthetic source has no path. Remove source.path.")
    if kind != "synthetic" and not paths:
        raise UsageError(
            "The manifest names no source. Set source.path to a folder, a file, a URL or an hf:// address."
        )
    if kind == "folder" and settings.unit in UNITS_OF_TEXT:
        raise UsageError(f"`unit: {settings.unit}` is for `kind: text`. Change one of them.")
    stores_files = kind in (None, "text") and settings.unit == "file"
    return "folder" if stores_files or (not kind and settings.join) else kind


def _whole_model(path: str, index: SourceFile) -> list[str]:
    folder = path.rpartition("/")[0]
    return [path, *(f"{folder or '.'}/{name.rpartition('/')[2]}" for name in parts_named_by(index))]
