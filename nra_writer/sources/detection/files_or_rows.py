"""Proposes both files and rows as the samples, where the user has not said which they are."""

from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from nra_reader.errors import SourceError, UsageError
from nra_writer.formats import TABLE_EXTENSIONS, inner_extension
from nra_writer.sources.arrays.formats import array_format
from nra_writer.sources.detection import lookalikes
from nra_writer.sources.detection.arrays import propose_arrays
from nra_writer.sources.detection.candidate import Candidate
from nra_writer.sources.detection.checks import evidence_against
from nra_writer.sources.detection.documents import is_in_json_lines
from nra_writer.sources.detection.loose_files import propose_files
from nra_writer.sources.detection.survey import FIGURE, MOST_FIGURES, Survey, count_of, files_of, spread
from nra_writer.sources.detection.tables import propose_tables
from nra_writer.sources.detection.texts import propose_texts
from nra_writer.sources.detection.words import is_side_name
from nra_writer.sources.discovery.splits import splits_of_files
from nra_writer.sources.files import SourceFile
from nra_writer.sources.table.reader import open_table

SETTINGS_OF_TABLES = ("records", "columns", "header_line", "delimiter", "split_column")
_MANY_DOCUMENTS = 5000
# A project may have this many plots beside its tables.
_MOST_PLOTS = 300


def propose_files_or_rows(survey: Survey) -> list[Candidate]:
    count = count_of(family for family in survey.families if family.media)
    if count > _MOST_PLOTS or (not count and _are_many_documents(survey)):
        return propose_files(survey)
    if not count:
        return _without_media(survey)
    media = files_of(family for family in survey.families if family.media)
    try:
        as_files = propose_files(survey)
    except SourceError:
        # A table that cannot be joined may be the data itself.
        if not _outweigh(survey, media):
            raise
        as_files = []
    if (as_files and _is_annotated(as_files[0])) or not _outweigh(survey, media):
        return as_files
    rest = [family for family in survey.families if not family.media]
    strays = {**survey.strays, FIGURE: [*survey.strays.get(FIGURE, ()), *media]}
    as_rows = _without_media(replace(survey, families=rest, strays=strays))
    if count <= MOST_FIGURES:
        return as_rows
    doubt = f"the samples could be {count:,} files such as {media[0].name}, or be in the larger files beside them"
    return [candidate.doubted(doubt) for candidate in [*as_rows[:4], *as_files]]


def _is_annotated(candidate: Candidate) -> bool:
    files = candidate.settings.files
    return bool(candidate.settings.join) or (isinstance(files, dict) and len(files) > 1)


def _are_many_documents(survey: Survey) -> bool:
    """Tell from a sample that the files are too many, and of the wrong formats, to be read as rows."""
    files = survey.files
    if len(files) < _MANY_DOCUMENTS or _asks_for_a_table(survey):
        return False
    formats = {inner_extension(file.name) for file in spread(files, 200)}
    return formats.isdisjoint((*TABLE_EXTENSIONS, "json")) and not is_in_json_lines(files[0], survey.settings)


def _asks_for_a_table(survey: Survey) -> bool:
    return any(getattr(survey.settings, key) for key in SETTINGS_OF_TABLES)


def _without_media(survey: Survey) -> list[Candidate]:
    insist = _asks_for_a_table(survey)
    lookalikes.refuse_other_formats(survey)
    as_files = [] if insist else propose_files(survey)
    if as_files and as_files[0].settings.join and not evidence_against(as_files[0], survey):
        return as_files
    as_rows = propose_tables(survey, insist=insist) + propose_arrays(survey, insist=False)
    if not insist and all(evidence_against(candidate, survey) for candidate in as_rows):
        as_rows = propose_texts(survey) + as_rows
        as_rows.sort(key=lambda candidate: -_size_of(candidate.samples))
    serious = [candidate for candidate in as_rows if _is_serious(candidate, survey)]
    if not serious:
        return as_files + as_rows
    doubt = f"it stores {serious[0].samples[0].name} whole or leaves it out, although it seems to hold many samples"
    fullest = sorted(as_files, key=lambda candidate: -len(candidate.samples))[:1]
    return as_rows + [candidate.doubted(doubt) for candidate in fullest if len(candidate.samples) > 1]


def _is_serious(as_rows: Candidate, survey: Survey) -> bool:
    """Tell whether a reading of rows speaks against the files being samples. One small table among them does not."""
    if as_rows.settings.kind == "arrays":
        return True
    if evidence_against(as_rows, survey) == as_rows.doubts or 2 * _size_of(as_rows.samples) > _size_of(survey.files):
        return True
    splits = splits_of_files([file.name for file in as_rows.samples[:100]])
    return bool(as_rows.settings.split_column) or any(splits.values())


def _size_of(files: list[SourceFile]) -> int:
    return sum(file.size for file in files)


def _outweigh(survey: Survey, media: list[SourceFile]) -> bool:
    """Tell whether the other files hold far more samples than there are files of media."""
    others = [family for family in survey.families if not family.media]
    folders = {file.name.rpartition("/")[0] for file in media}
    apart = count_of(family for family in others if family.folder not in folders and family.extension != "nra")
    if apart >= 5 * len(media) + 3 and 2 * apart > count_of(others):
        return True
    largest = sorted(files_of(others), key=lambda file: -file.size)[:5]
    return any(_has_many_rows(file, media, survey) for file in largest if not is_side_name(file.name))


def _has_many_rows(file: SourceFile, media: list[SourceFile], survey: Survey) -> bool:
    extension = inner_extension(file.name)
    if array_format(file.name) not in ("", "npy") or extension.startswith("conll"):
        return True
    if extension in ("json", "npy") and file.size > 10 * _size_of(media):
        return True
    # Beside more than a few pictures, a long text is a list of words or of classes.
    if extension not in (*TABLE_EXTENSIONS, "json") and (extension != "txt" or len(media) > MOST_FIGURES):
        return False
    settings = replace(survey.settings, header_line=survey.settings.header_line or 1)
    with suppress(SourceError, UsageError, OSError), open_table(file, None, settings) as opened:
        return sum(isinstance(row, dict) for row in islice(opened.rows(), 20 * len(media))) >= 10 * len(media)
    return False
