"""Gathers the candidate readings of a source, from what the user has stated and what the survey shows."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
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
from nra_writer.sources.detection.documents import is_in_json_lines, rows_in_documents
from nra_writer.sources.detection.joined import join_tables
from nra_writer.sources.detection.joins import stated_joins
from nra_writer.sources.detection.loose_files import propose_files
from nra_writer.sources.detection.survey import (
    FIGURE,
    MOST_FIGURES,
    Family,
    Survey,
    count_of,
    families_of,
    files_of,
    spread,
    survey_of,
    without,
)
from nra_writer.sources.detection.tables import propose_tables
from nra_writer.sources.detection.texts import propose_texts
from nra_writer.sources.detection.words import is_no_class
from nra_writer.sources.discovery.locate import locate
from nra_writer.sources.discovery.path_patterns import ID, FilePatterns
from nra_writer.sources.discovery.splits import splits_among, splits_of_files
from nra_writer.sources.files import NO_PATTERN, SourceFile, SourceFiles
from nra_writer.sources.model import INDEX_ENDING, parts_named_by
from nra_writer.sources.table.reader import open_table

_SETTINGS_OF_TABLES = ("records", "columns", "header_line", "delimiter", "split_column")
_MANY_FILES = 5000
_ELSEWHERE = "a file outside the folder that is read"
_PACKED_EXTENSIONS = ("zip", "tar", "tgz", "tbz2", "txz", "gz", "bz2", "xz", "zst")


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
        count = len(found.files)
        lookalikes.refuse_manifest(found)
        lookalikes.refuse_split_zips(families)
        containers = _open_containers(found, families, settings, kind)
        lookalikes.refuse_lake_tables(found, families_of(found.files) if containers else families)
        if kind in (None, "table") and lookalikes.keep_saved_datasets(
            found, families_of(found.files) if containers else families
        ):
            kind = "table"
        families = families_of(found.files) if containers or count != len(found.files) else families
    if not kind and not settings.files:
        kind = "model" if declared.is_model(families) else "webdataset" if declared.are_shards(families) else None
    survey = survey_of(found, settings, families)
    candidates = _candidates(survey, kind or (_kind_of_patterns(survey) if settings.files else None))
    checked = [replace(candidate, doubts=evidence_against(candidate, survey)) for candidate in candidates]
    if all(candidate.doubts for candidate in checked) and not (kind or settings.files):
        # These come after the three likeliest, so that they are among those which a refusal shows.
        checked[3:3] = _of_the_largest_folder(survey)
        checked += _whole_files(survey, checked)
    return Proposals(found, checked, containers, [family.files[0].name for family in survey.families[:10_000]])


def _open_containers(
    found: SourceFiles, families: list[Family], settings: SourceSettings, kind: str | None
) -> list[str]:
    packed = files_of(family for family in families if family.extension in _PACKED_EXTENSIONS)
    containers = [file for file in packed if inner_extension(file.name) in ("zip", "tar")]
    if not containers:
        return []
    if kind is None:
        declared.leave_out_figures_of_shards(found, families)
    opened = open_containers(found, containers, settings, kind)
    if opened:
        lookalikes.refuse_pointers(found)
    return opened


def _candidates(survey: Survey, kind: str | None) -> list[Candidate]:
    settings = survey.settings
    as_stated = Candidate(replace(settings, kind=kind or "folder"), survey.found.files)
    if not survey.families:
        return [as_stated.with_settings(kind="folder", files="**", join=None)]
    if kind in ("model", "webdataset", "text"):
        return [as_stated]
    if settings.files and kind == "folder":
        return list(_with_stated_patterns(survey, as_stated))
    if kind == "arrays":
        # Where no array has rows, the reader finds nothing to take.
        return (
            [as_stated]
            if settings.files
            else propose_arrays(survey, insist=True) or [as_stated.with_settings(files="**")]
        )
    if kind == "table":
        return propose_tables(_matching(survey), insist=True) or [as_stated]
    if kind == "folder":
        return propose_files(survey)
    if count_of(family for family in survey.families if family.media) > MOST_FIGURES or _are_many_documents(survey):
        return propose_files(survey)
    return _of_few_media(survey)


def _are_many_documents(survey: Survey) -> bool:
    """Tell from a sample that the files are too many, and of the wrong formats, to be read as rows."""
    files = survey.files
    if len(files) < _MANY_FILES or any(family.media for family in survey.families):
        return False
    formats = {inner_extension(file.name) for file in spread(files, 200)}
    is_rows = not formats.isdisjoint((*TABLE_EXTENSIONS, "json")) or is_in_json_lines(files[0], survey.settings)
    return not is_rows and not any(getattr(survey.settings, key) for key in _SETTINGS_OF_TABLES)


def _of_few_media(survey: Survey) -> list[Candidate]:
    """A few pictures or clips may be the data, or only illustrate the rows or the texts beside them."""
    media = files_of(family for family in survey.families if family.media)
    as_files = None
    if media:
        try:
            as_files = propose_files(survey)
        except SourceError:
            if not _dwarf(survey, media):
                raise
        is_described = as_files and (
            as_files[0].settings.join or len(FilePatterns(as_files[0].settings.files or "*").fields) > 1
        )
        if as_files is not None and (is_described or not _dwarf(survey, media)):
            return as_files
        strays = {**survey.strays, FIGURE: [*survey.strays.get(FIGURE, ()), *media]}
        survey = replace(survey, families=without(survey.families, media), strays=strays)
    insist = any(getattr(survey.settings, key) for key in _SETTINGS_OF_TABLES)
    lookalikes.refuse_other_formats(survey)
    as_files = [] if insist else propose_files(survey)
    if as_files and as_files[0].settings.join and not evidence_against(as_files[0], survey):
        return as_files
    as_rows = propose_tables(survey, insist=insist) + propose_arrays(survey, insist=False)
    passing = [candidate for candidate in as_rows if not evidence_against(candidate, survey)]
    if not passing and not insist:
        as_rows = propose_texts(survey) + as_rows
        as_rows.sort(key=lambda candidate: -sum(file.size for file in candidate.samples))
    # A reading of rows that leaves out most of the data says nothing against the files being samples.
    size = sum(file.size for file in survey.files)
    serious = [
        candidate
        for candidate in as_rows
        if evidence_against(candidate, survey) == candidate.doubts
        or 2 * sum(one.size for one in candidate.samples) > size
        or any(splits_of_files([file.name for file in candidate.samples[:100]]).values())
        or candidate.settings.split_column
    ]
    if not serious:
        return as_files + as_rows
    doubt = f"it stores {serious[0].samples[0].name} whole or leaves it out, although it seems to hold many samples"
    fullest = sorted(as_files, key=lambda candidate: -len(candidate.samples))[:1]
    return as_rows + [candidate.doubted(doubt) for candidate in fullest if len(candidate.samples) > 1]


def _dwarf(survey: Survey, media: list[SourceFile]) -> bool:
    """Tell whether the other files hold far more samples than there are files of media."""
    others = [family for family in survey.families if not family.media]
    folders = {file.name.rpartition("/")[0] for file in media}
    apart = [family for family in others if family.folder not in folders and family.extension != "nra"]
    if count_of(apart) >= 5 * len(media) + 3 and 2 * count_of(apart) > count_of(others):
        return True
    for file in files_of(others)[:20]:
        if array_format(file.name) not in ("", "npy") or inner_extension(file.name).startswith("conll"):
            return True
        if inner_extension(file.name) in (*TABLE_EXTENSIONS, "json", "txt"):
            settings = replace(survey.settings, header_line=survey.settings.header_line or 1)
            with suppress(SourceError, UsageError, OSError), open_table(file, None, settings) as opened:
                if sum(isinstance(row, dict) for row in islice(opened.rows(), 20 * len(media))) >= 10 * len(media):
                    return True
        if file.size > 10 * sum(one.size for one in media) and inner_extension(file.name) == "json":
            return True
    return False


def _of_the_largest_folder(survey: Survey) -> list[Candidate]:
    """Return the readings of a project's folder of data alone, where its other folders hold results or figures."""
    counts: Counter[str] = Counter()
    for family in survey.families:
        counts[family.folder.partition("/")[0]] += len(family.files)
    tops = [top for top, _ in counts.most_common() if top]
    is_project = any(map(is_no_class, tops[:20])) and not splits_among(tops[:20])
    if len(tops) < 2 or not is_project:
        return []
    top = next((name for name in tops[:20] if name.lower().startswith("data")), tops[0])
    # The tables at the top may describe what is in the folder.
    inside = [one for one in survey.families if one.folder.partition("/")[0] == top or not (one.folder or one.media)]
    strays = {**survey.strays, _ELSEWHERE: files_of(without(survey.families, files_of(inside)))}
    with suppress(SourceError, UsageError):
        candidates = _candidates(replace(survey, families=inside, strays=strays), None)
        return [candidate.doubted(f"it reads only {top}") for candidate in candidates[:2]]
    return []


def _whole_files(survey: Survey, others: list[Candidate]) -> list[Candidate]:
    """Return the reading that stores every file as it is, as the last that a refusal offers."""
    if any(candidate.settings.kind == "folder" and not candidate.left_out.get(UNCLAIMED) for candidate in others):
        return []
    settings = replace(survey.settings, unit="file", **dict.fromkeys(_SETTINGS_OF_TABLES))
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
    is_asked = any(getattr(survey.settings, key) for key in _SETTINGS_OF_TABLES) and not survey.settings.join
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
