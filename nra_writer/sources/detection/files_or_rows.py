"""Proposes both files and rows as the samples, where the user has not said which they are."""

from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from nra_reader.errors import SourceError, UsageError
from nra_writer.formats import TABLE_EXTENSIONS, inner_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.arrays.formats import array_format
from nra_writer.sources.detection import refusals
from nra_writer.sources.detection.arrays import propose_arrays
from nra_writer.sources.detection.candidate import Candidate
from nra_writer.sources.detection.checks import evidence_against
from nra_writer.sources.detection.documents import holds_json_lines
from nra_writer.sources.detection.loose_files import propose_files
from nra_writer.sources.detection.survey import (
    FIGURE,
    MOST_FIGURES,
    Survey,
    count_files,
    evenly_spaced,
    files_of,
    total_size,
)
from nra_writer.sources.detection.tables import propose_tables
from nra_writer.sources.detection.texts import propose_texts
from nra_writer.sources.detection.words import folder_of, is_reference_file
from nra_writer.sources.discovery.splits import splits_of_files
from nra_writer.sources.files import SourceFile
from nra_writer.sources.table.reader import open_table

SETTINGS_OF_TABLES = ("records", "columns", "header_line", "delimiter", "split_column")
_MANY_DOCUMENTS = 5000
# A project may have this many plots beside its tables.
_MOST_PLOTS = 300


def has_table_settings(settings: SourceSettings) -> bool:
    """Tell whether the user has set a key that only a table has, such as `columns` or `delimiter`."""
    return any(getattr(settings, key) for key in SETTINGS_OF_TABLES)


def propose_files_or_rows(survey: Survey) -> list[Candidate]:
    """Return the readings of a source of unknown kind, in which its files or the rows within them are the samples.

    Media files are the samples unless they are few, have no annotations, and lie beside files that hold far more. A
    handful are then left out as figures. With more than that, both readings are offered with a doubt.
    """
    media_count = count_files(family for family in survey.families if family.media)
    if media_count > _MOST_PLOTS or (not media_count and _are_many_documents(survey)):
        return propose_files(survey)
    if not media_count:
        return _readings_without_media(survey)
    media = files_of(family for family in survey.families if family.media)
    try:
        as_files = propose_files(survey)
    except SourceError:
        # A table that cannot be joined may be the data itself.
        if not _other_files_outweigh(survey, media):
            raise
        as_files = []
    if (as_files and as_files[0].is_annotated) or not _other_files_outweigh(survey, media):
        return as_files
    non_media = [family for family in survey.families if not family.media]
    strays = {**survey.strays, FIGURE: [*survey.strays.get(FIGURE, ()), *media]}
    as_rows = _readings_without_media(replace(survey, families=non_media, strays=strays))
    if media_count <= MOST_FIGURES:
        return as_rows
    doubt = f"the samples could be {media_count:,} files such as {media[0].name}, or be in the larger files beside them"
    return [candidate.with_doubt(doubt) for candidate in as_rows[:4] + as_files]


def _are_many_documents(survey: Survey) -> bool:
    """Tell, from a few of them, whether the files are too many and of the wrong formats to be read as rows."""
    files = survey.files
    if len(files) < _MANY_DOCUMENTS or has_table_settings(survey.settings):
        return False
    formats = {inner_extension(file.name) for file in evenly_spaced(files, 200)}
    return formats.isdisjoint((*TABLE_EXTENSIONS, "json")) and not holds_json_lines(files[0], survey.settings)


def _readings_without_media(survey: Survey) -> list[Candidate]:
    """Return the readings of a source with no media: its files as documents, or as tables, arrays or lines of text.

    Documents come first, unless some files convincingly hold many samples. The rows then come first, and the documents
    are only offered with a doubt.
    """
    asks_for_table = has_table_settings(survey.settings)
    refusals.refuse_other_formats(survey)
    as_files = [] if asks_for_table else propose_files(survey)
    if as_files and as_files[0].settings.join and not evidence_against(as_files[0], survey):
        # A table that names the other files only describes them.
        return as_files
    as_rows = propose_tables(survey, kind_is_stated=asks_for_table) + propose_arrays(survey, kind_is_stated=False)
    if not asks_for_table and all(evidence_against(candidate, survey) for candidate in as_rows):
        as_rows = propose_texts(survey) + as_rows
        as_rows.sort(key=lambda candidate: -total_size(candidate.samples))
    convincing = [candidate for candidate in as_rows if _rows_are_convincing(candidate, survey)]
    if not convincing:
        return as_files + as_rows
    fullest = max(as_files, key=lambda candidate: len(candidate.samples), default=None)
    if fullest is None or len(fullest.samples) < 2:
        return as_rows
    doubt = f"it stores {convincing[0].samples[0].name} whole or leaves it out, although it seems to hold many samples"
    return [*as_rows, fullest.with_doubt(doubt)]


def _rows_are_convincing(as_rows: Candidate, survey: Survey) -> bool:
    """Tell whether a reading of rows speaks against the files being samples. One small table among them does not.

    It does if it reads arrays, leaves nothing important out, takes most of the source's bytes, or has splits.
    """
    if as_rows.settings.kind == "arrays":
        return True
    checks_add_no_doubt = evidence_against(as_rows, survey) == as_rows.doubts
    if checks_add_no_doubt or 2 * total_size(as_rows.samples) > total_size(survey.files):
        return True
    splits = splits_of_files([file.name for file in as_rows.samples[:100]])
    return bool(as_rows.settings.split_column) or any(splits.values())


def _other_files_outweigh(survey: Survey, media: list[SourceFile]) -> bool:
    """Tell whether the files that are no media hold far more samples than there are files of media.

    They do if many of them lie in folders with no media, or if one of the largest has many rows.
    """
    others = [family for family in survey.families if not family.media]
    media_folders = {folder_of(file.name) for file in media}
    count_elsewhere = count_files(
        family for family in others if family.folder not in media_folders and family.extension != "nra"
    )
    if count_elsewhere >= 5 * len(media) + 3 and 2 * count_elsewhere > count_files(others):
        return True
    largest = sorted(files_of(others), key=lambda file: -file.size)[:5]
    return any(_has_many_rows(file, media, survey) for file in largest if not is_reference_file(file.name))


def _has_many_rows(file: SourceFile, media: list[SourceFile], survey: Survey) -> bool:
    """Tell whether a file has at least ten rows for each media file, as far as its format, size or first rows show."""
    extension = inner_extension(file.name)
    if array_format(file.name) not in ("", "npy") or extension.startswith("conll"):
        return True
    if extension in ("json", "npy") and file.size > 10 * total_size(media):
        return True
    # Beside more than a few pictures, a long text is a list of words or of classes.
    text_may_be_data = extension == "txt" and len(media) <= MOST_FIGURES
    if extension not in (*TABLE_EXTENSIONS, "json") and not text_may_be_data:
        return False
    # The rows are only counted, so a missing header must not stop the reader.
    settings = replace(survey.settings, header_line=survey.settings.header_line or 1)
    with suppress(SourceError, UsageError, OSError), open_table(file, None, settings) as table:
        row_count = sum(isinstance(row, dict) for row in islice(table.rows(), 20 * len(media)))
        return row_count >= 10 * len(media)
    return False
