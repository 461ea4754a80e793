"""Gathers the candidate readings of a source, from what the user has stated and what the survey shows."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from nra_reader.errors import SourceError, UsageError
from nra_reader.storage.addresses import public_address
from nra_writer.formats import TABLE_EXTENSIONS, inner_extension
from nra_writer.manifest.source import UNITS_OF_TEXT, SourceSettings
from nra_writer.sources.arrays.formats import array_format
from nra_writer.sources.detection import declared, refusals
from nra_writer.sources.detection.arrays import propose_arrays
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate
from nra_writer.sources.detection.checks import evidence_against
from nra_writer.sources.detection.containers import open_containers
from nra_writer.sources.detection.documents import documents_of_rows
from nra_writer.sources.detection.files_or_rows import SETTINGS_OF_TABLES, has_table_settings, propose_files_or_rows
from nra_writer.sources.detection.joined import join_tables
from nra_writer.sources.detection.joins import stated_joins
from nra_writer.sources.detection.loose_files import propose_files
from nra_writer.sources.detection.survey import Family, Survey, families_of, files_of, survey_of, without_files
from nra_writer.sources.detection.tables import propose_tables
from nra_writer.sources.detection.words import base_name, folder_of, is_unlikely_class
from nra_writer.sources.discovery.locate import locate
from nra_writer.sources.discovery.path_patterns import ID, FilePatterns
from nra_writer.sources.discovery.splits import splits_among
from nra_writer.sources.files import NO_PATTERN, SourceFile, SourceFiles
from nra_writer.sources.model import INDEX_ENDING, parts_named_by
from nra_writer.sources.table.csv_header import NoHeaderError

_MOST_FOLDERS = 20
_MOST_EXAMPLES = 10_000
_ELSEWHERE = "a file outside the folder that is read"


class Proposals(Struct):
    """A source's files, and the checked candidates for how to read them."""

    found: SourceFiles
    # The likeliest candidate comes first. The `doubts` of each are all of the evidence against it.
    candidates: list[Candidate]
    # The zips and tars that were opened.
    containers: list[str] = []
    # One file of each family, on which two readings can be compared.
    examples: list[str] = []


def propose(
    settings: SourceSettings, commit: str | None, exclude: Sequence[Path | str], known_classes: Sequence[str]
) -> Proposals:
    """List a source's files, and return the checked candidates for how to read them.

    `commit` pins a source on the Hub, `exclude` are the build's own files, and `known_classes` an earlier build's.
    """
    kind = _stated_kind(settings)
    if kind in ("synthetic", "archive"):
        return Proposals(SourceFiles([], kind), [Candidate(replace(settings, kind=kind))])
    found = locate(settings, commit, exclude)
    is_model_index = len(found.files) == 1 and found.files[0].name.endswith(INDEX_ENDING)
    if is_model_index and settings.unit != "file":
        paths = _index_and_weight_paths(settings.paths[0], found.files[0])
        found = locate(replace(settings, path=paths), commit, exclude)
    found.known_classes = known_classes
    return propose_for(found, settings, kind or found.kind)


def propose_for(found: SourceFiles, settings: SourceSettings, kind: str | None) -> Proposals:
    """Return the checked candidates for files that are already listed. `kind` is None if it is to be detected.

    This changes `found`: zips and tars are replaced by their members.
    """
    refusals.refuse_lfs_pointers(found)
    export = declared.own_export(found, settings)
    if export:
        return Proposals(found, [export])

    families = families_of(found.files)
    if not kind and not settings.files and declared.is_model(families):
        kind = "model"
    containers: list[str] = []
    if settings.unit != "file" and kind not in ("model", "webdataset"):
        refusals.refuse_manifest(found)
        refusals.refuse_split_zips(families)
        count_before = len(found.files)
        containers = _open_zips_and_tars(found, families, settings, kind)
        if containers or len(found.files) != count_before:
            families = families_of(found.files)
        refusals.refuse_lake_tables(found, families)
        if kind in (None, "table") and declared.narrow_to_saved_dataset(found, families):
            kind = "table"
            families = families_of(found.files)
    if not kind and not settings.files:
        # A model is looked for again, since a zip may have held one.
        if declared.is_model(families):
            kind = "model"
        elif declared.are_shards(families):
            kind = "webdataset"

    survey = survey_of(found, settings, families)
    if not kind and settings.files:
        kind = _kind_of_patterns(survey)
    candidates = [
        replace(candidate, doubts=evidence_against(candidate, survey)) for candidate in _candidates(survey, kind)
    ]
    if not kind and all(candidate.doubts for candidate in candidates):
        # The fallbacks come after the three likeliest, so that they are among those which a refusal shows.
        candidates = [*candidates[:3], *_readings_of_some_folders(survey), *candidates[3:]]
        candidates += _reading_of_whole_files(survey, candidates)
    examples = [family.files[0].name for family in survey.families[:_MOST_EXAMPLES]]
    return Proposals(found, candidates, containers, examples)


def _open_zips_and_tars(
    found: SourceFiles, families: list[Family], settings: SourceSettings, kind: str | None
) -> list[str]:
    """Replace the zips and tars in `found` by their members, and return the names of those that were opened."""
    packed = files_of(family for family in families if family.extension in declared.PACKED_EXTENSIONS)
    containers = [file for file in packed if inner_extension(file.name) in ("zip", "tar")]
    if not containers:
        return []
    if kind is None:
        declared.leave_out_figures_of_shards(found, families)
    opened = open_containers(found, containers, settings, kind)
    if opened:
        refusals.refuse_lfs_pointers(found)
        refusals.refuse_nested_containers(found)
    return opened


def _candidates(survey: Survey, kind: str | None) -> list[Candidate]:
    """Return the unchecked candidates from the proposer for this kind of source, or from all of them for None."""
    settings = survey.settings
    as_stated = Candidate(replace(settings, kind=kind or "folder"), survey.found.files)
    if not survey.families:
        return [as_stated.with_settings(kind="folder", files="**", join=None)]
    if kind in ("model", "webdataset"):
        return [as_stated]
    if kind == "text":
        return [replace(as_stated, samples=survey.files, left_out=survey.strays)]
    if kind == "folder":
        return _with_stated_joins(survey, as_stated) if settings.files else propose_files(survey)
    if kind == "arrays":
        if settings.files:
            return [as_stated]
        # Where no array has rows, the reader finds nothing to take.
        return propose_arrays(survey, kind_is_stated=True) or [as_stated.with_settings(files="**")]
    if kind == "table":
        return propose_tables(_narrowed_to_patterns(survey), kind_is_stated=True) or [as_stated]
    return propose_files_or_rows(survey)


def _readings_of_some_folders(survey: Survey) -> list[Candidate]:
    """Return fallback readings that take only some of the top folders, where others lie beside them.

    One takes only the splits, as `train` and `test` beside `extras`. Another takes only the folder that seems to hold
    the data, as `data` beside `results`.
    """
    file_counts: Counter[str] = Counter()
    for family in survey.families:
        file_counts[family.folder.partition("/")[0]] += len(family.files)
    top_folders = [folder for folder, _ in file_counts.most_common(_MOST_FOLDERS) if folder]
    splits = list(splits_among(top_folders))
    others = [folder for folder in top_folders if folder not in splits]
    if not others or len(top_folders) < 2:
        return []
    candidates = []
    if splits:
        candidates += _readings_of_folders(survey, splits)
    largest_is_beside_splits = bool(splits) and top_folders[0] in others
    if largest_is_beside_splits or any(map(is_unlikely_class, others)):
        data_folder = next((folder for folder in others if folder.lower().startswith("data")), others[0])
        candidates += _readings_of_folders(survey, [data_folder])
    return candidates


def _readings_of_folders(survey: Survey, top_folders: list[str]) -> list[Candidate]:
    """Return up to two readings of these top folders alone, each with a doubt that says so, or none on an error."""
    families = []
    for family in survey.families:
        # The tables at the top may describe what is in the folders.
        could_describe = not family.folder and not family.media
        if could_describe or family.folder.partition("/")[0] in top_folders:
            families.append(family)
    elsewhere = files_of(without_files(survey.families, files_of(families)))
    narrowed = replace(survey, families=families, strays={**survey.strays, _ELSEWHERE: elsewhere})
    try:
        candidates = _candidates(narrowed, None)
    except (SourceError, UsageError):
        return []
    return [candidate.with_doubt(f"it reads only {' and '.join(top_folders)}") for candidate in candidates[:2]]


def _reading_of_whole_files(survey: Survey, others: list[Candidate]) -> list[Candidate]:
    """Return the reading that stores every file as it is, as the last that a refusal offers.

    Return an empty list if one of the `others` already reads a folder and accounts for every file.
    """
    if any(candidate.settings.kind == "folder" and not candidate.left_out.get(UNCLAIMED) for candidate in others):
        return []
    settings = replace(survey.settings, unit="file", **dict.fromkeys(SETTINGS_OF_TABLES))
    try:
        candidates = propose_files(survey_of(survey.found, settings, families_of(survey.found.files)))
    except NoHeaderError:
        # The readings of that table's rows are offered all the same.
        if not others:
            raise
        return []
    doubt = "it stores every file whole, whatever it holds"
    return [replace(candidate, doubts=[doubt]) for candidate in candidates[:1]]


def _narrowed_to_patterns(survey: Survey) -> Survey:
    """Return the survey with only the files that the user's `source.files` matches, and the others as its strays."""
    if not survey.settings.files:
        return survey
    patterns = FilePatterns(survey.settings.files)
    unmatched = [file for file in survey.files if not patterns.match(file.name)]
    families = without_files(survey.families, unmatched)
    if not families:
        # The reader reports that nothing matches.
        return survey
    return replace(survey, families=families, strays={NO_PATTERN: unmatched})


def _with_stated_joins(survey: Survey, candidate: Candidate) -> list[Candidate]:
    """Complete the user's own joins for a candidate that has the user's own patterns. No other join is looked for."""
    joins = stated_joins(survey.found.files, survey.settings)
    if any(join.tree for join in joins):
        raise UsageError(
            "source.files already says which files belong together. Give the tree a pattern there, and take it out of "
            "source.join.",
            settings=["files", "join"],
        )
    families = _narrowed_to_patterns(survey).families if joins else []
    joined = join_tables(survey, joins, [], families)
    if not isinstance(survey.settings.join, str):
        # A join that the user has spelt out is not questioned about what its split numbers mean.
        joined.numbered_splits = None
    return list(joined.applied_to(candidate, has_split_folders=True))


def _kind_of_patterns(survey: Survey) -> str:
    """Return the kind of source that the user's patterns imply, from the first file that their first field takes."""
    settings = survey.settings
    patterns = FilePatterns(settings.files or "*")
    first = next((file for file in survey.found.files if patterns.match(file.name, patterns.main)), None)
    if first is None:
        # A pattern may name the arrays within a file.
        has_array_files = any(array_format(file.name) in ("npz", "hdf5") for file in survey.found.files)
        return "arrays" if has_array_files else "folder"
    extension = inner_extension(first.name)
    # An `{id}` in a pattern suggests that each file is one sample.
    has_id = ID in patterns.parts
    if array_format(first.name) == "idx" or (array_format(first.name) == "npy" and not has_id):
        return "arrays"
    if extension == "tar":
        return "webdataset"
    asks_for_table = has_table_settings(settings) and not settings.join
    is_json_table = extension == "json" and (not has_id or documents_of_rows([first], settings))
    is_table = extension in TABLE_EXTENSIONS or asks_for_table or is_json_table
    return "table" if is_table and len(patterns.fields) == 1 else "folder"


def _stated_kind(settings: SourceSettings) -> str | None:
    """Return the kind of source that the user's settings state or imply, or None. Raise if they are at odds."""
    paths = settings.paths
    kind = settings.kind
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
    if kind in (None, "text") and settings.unit == "file":
        return "folder"
    if not kind and settings.join:
        return "folder"
    return kind


def _index_and_weight_paths(index_path: str, index: SourceFile) -> list[str]:
    """Return the path of a model's safetensors index, and the paths of the weight files that it names beside it."""
    folder = folder_of(index_path) or "."
    return [index_path, *(f"{folder}/{base_name(name)}" for name in parts_named_by(index))]
