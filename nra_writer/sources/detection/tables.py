"""Proposes readings in which a row of a table is a sample."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from nra_reader.errors import SourceError
from nra_writer.formats import MEDIA_FIELDS, TABLE_EXTENSIONS, field_of, inner_extension
from nra_writer.manifest.source import WHITESPACE, SourceSettings
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate, numbered_columns
from nra_writer.sources.detection.documents import documents_of_rows, propose_documents
from nra_writer.sources.detection.subsets import patterns_of_row_files
from nra_writer.sources.detection.survey import Survey, evenly_spaced, total_size
from nra_writer.sources.detection.words import are_counters, base_name, folder_of, is_reference_file
from nra_writer.sources.discovery.splits import splits_of_files
from nra_writer.sources.files import SourceFile
from nra_writer.sources.table.csv_header import NoHeaderError
from nra_writer.sources.table.csv_rows import header_of
from nra_writer.sources.table.reader import format_of, open_table
from nra_writer.sources.text.lines import TextFile

_SIDE_TABLE = "a table of other columns beside the data, such as a list of categories"
_TEXT_EXTENSIONS = ("txt", "text", "tab", "dat", "data", "log", "")
_MOST_COMPARED = 64
_HEADERS_LOOKED_AT = 8
_NAME_OF_ALL_ROWS = re.compile(r"(all|full|whole|complete|data(set)?)\b")


class _TableSelection(NamedTuple):
    """Some tables that could make one dataset."""

    data: list[SourceFile]
    # The tables that are left out for their other columns, such as a list of categories.
    side_tables: list[SourceFile]
    doubt: str = ""


def propose_tables(survey: Survey, *, kind_is_stated: bool) -> list[Candidate]:
    """Return the readings of a source's tables, or if it has none, of the rows in its JSON or XML.

    `kind_is_stated` says that the user has called the source a table, so that any text may be one.
    """
    settings = survey.settings
    # Spark and Hadoop keep unfinished files in `_temporary`.
    files = [file for file in survey.files if "_temporary/" not in file.name]
    tables = [file for file in files if inner_extension(file.name) in TABLE_EXTENSIONS]
    if tables:
        bases = [Candidate(settings, _with_json_tables(tables, files, settings))]
    else:
        bases = propose_documents(files, settings, kind_is_stated=kind_is_stated)
    if not bases and kind_is_stated:
        texts = [file for file in files if inner_extension(file.name) in _TEXT_EXTENSIONS]
        if texts or len(files) == 1 or settings.files:
            bases = [Candidate(settings, texts or files)]
    return [candidate for base in bases for candidate in as_tables(survey, base)]


def as_tables(survey: Survey, base: Candidate, *, header_is_unknown: bool = False) -> Iterator[Candidate]:
    """Complete a candidate that has only some files and the settings that cut them into rows.

    Yield one reading for each way to take the first row, and for each selection of the files that makes one dataset.
    `header_is_unknown` says that the files are plain text, whose first line is not trusted to be a header.
    """
    for with_header in _header_options(base.with_settings(kind="table"), header_is_unknown):
        header_is_guessed = with_header.settings.header_line != base.settings.header_line
        for selection in _table_selections(base.samples, survey, with_header.settings):
            # Taken for headers, the first rows of these tables differ, which shows that they are none.
            if selection.doubt and header_is_guessed:
                continue
            claimed = {file.name for file in selection.data + selection.side_tables}
            unclaimed = [file for file in survey.files if file.name not in claimed]
            left_out = {**survey.strays, _SIDE_TABLE: selection.side_tables, UNCLAIMED: unclaimed}
            doubt = selection.doubt or _evidence_against_rows(selection.data, survey)
            candidate = replace(with_header, samples=selection.data, left_out=left_out).with_doubt(doubt)
            if survey.found.splits is None and not survey.settings.files:
                columns = _columns_of(selection.data[0], with_header.settings)
                patterns = patterns_of_row_files(selection.data, columns, survey.found.prefixed)
                candidate = candidate.with_settings(files=patterns)
            yield candidate


def _columns_of(table: SourceFile, settings: SourceSettings) -> frozenset[str]:
    """Return a table's columns in lower case, from its header or else its first rows, or none if it cannot be read."""
    # The build reports a table that cannot be read.
    with suppress(SourceError, PermissionError), open_table(table, None, settings) as opened:
        names = opened.columns
        if names is None:
            rows = [row for row in islice(opened.rows(), 32) if isinstance(row, dict)]
            names = [name for row in rows for name in row]
        return frozenset(name.lower() for name in names)
    return frozenset()


def _with_json_tables(tables: list[SourceFile], files: list[SourceFile], settings: SourceSettings) -> list[SourceFile]:
    """Return the tables together with those JSON files of rows that have their columns, or are most of the data."""
    json_files = [file for file in files if inner_extension(file.name) == "json"]
    json_tables = documents_of_rows(json_files[:_MOST_COMPARED], settings)
    if not json_tables:
        return tables
    columns = _columns_of(tables[0], settings)
    json_is_larger = total_size(json_tables) > total_size(tables)
    names = {table.name for table in tables}
    for file in json_tables:
        if _columns_of(file, settings) == columns or (json_is_larger and not is_reference_file(file.name)):
            names.add(file.name)
    return [file for file in files if file.name in names]


def _header_options(candidate: Candidate, header_is_unknown: bool) -> list[Candidate]:
    """Return the candidate as it is, if its CSV files plainly have a header or the user has settled that.

    Otherwise return two with a doubt: one that takes the first line as a row and numbers the columns, and one that
    takes it as the header.
    """
    settings = candidate.settings
    if settings.columns or settings.header_line:
        return [candidate]
    csv_files = [file for file in candidate.samples if format_of(file) == "csv"]
    if not csv_files:
        return [candidate]
    table, doubt = _evidence_against_header(csv_files, settings)
    lists = _as_lists(candidate, table)
    doubt = doubt or (lists[0].doubts[-1] if lists else "")
    if not doubt and header_is_unknown:
        doubt = f"nothing shows that {table.name} has a header"
    if not doubt:
        return [candidate]
    doubt += ". If it has none, source.columns (--columns) names them better"
    try:
        # With any columns given, no header is looked for, and the first rows come back as they are.
        start = header_of(table, TextFile(table, None, settings.encoding), replace(settings, columns=["column_1"]))
    except SourceError:
        return [candidate.with_doubt(doubt)]
    width = 1
    if start:
        # The last of these rows may be cut short.
        width = max(map(len, start.rows[:-1] or start.rows))
    return [
        *lists,
        candidate.with_settings(columns=numbered_columns(width)).with_doubt(doubt),
        candidate.with_settings(header_line=1).with_doubt(doubt),
    ]


def _as_lists(candidate: Candidate, table: SourceFile) -> list[Candidate]:
    """Return the reading that cuts a CSV at white space, if it has no delimiter and its lines seem to be columns."""
    settings = candidate.settings
    try:
        head = TextFile(table, None, settings.encoding).head
    except (SourceError, OSError):
        return []
    # The last line may be cut short.
    rows = [line.split() for line in head.splitlines()[:-1] if line.strip()]
    typed = [] if settings.delimiter or re.search("[,;\t|]", head) else _typed_columns(rows)
    if not typed:
        return []
    as_list = candidate.with_settings(delimiter=WHITESPACE)
    as_list = as_list.with_doubt(f"{table.name} could be one column, or be cut at white space")
    if any(_is_number_or_media(column[0]) for column in typed):
        return [as_list.with_settings(columns=numbered_columns(len(rows[0])))]
    return [as_list]


def _typed_columns(rows: list[list[str]]) -> list[tuple[str, ...]]:
    """Return the columns that have only numbers or names of media files under their first row.

    There are none unless there are several rows of one width, and that is more than one.
    """
    if len(rows) < 3 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows):
        return []
    return [column for column in zip(*rows, strict=True) if all(map(_is_number_or_media, column[1:]))]


def _is_number_or_media(word: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.]*\d(e[-+]?\d+)?", word)) or field_of(word) in MEDIA_FIELDS


def _evidence_against_header(csv_files: list[SourceFile], settings: SourceSettings) -> tuple[SourceFile, str]:
    """Open a few CSV files. Return the last one opened, and a sentence of evidence that they have no header, or ""."""
    data_files = [file for file in csv_files if not is_reference_file(file.name)] or csv_files
    examples = evenly_spaced(data_files, _HEADERS_LOOKED_AT)
    headers = []
    for table in examples:
        try:
            with open_table(table, None, settings) as opened:
                if opened.columns:
                    headers.append(opened.columns)
        except NoHeaderError as error:
            return table, error.cause
        except (SourceError, PermissionError):
            continue
    table = examples[-1]
    have_one_width = len(headers) > 2 and len(set(map(len, headers))) == 1
    if have_one_width and all(set(headers[0]).isdisjoint(other) for other in headers[1:]):
        return table, f"{table.name} and the other tables have one width and no column's name in common"
    return table, ""


def _table_selections(tables: list[SourceFile], survey: Survey, settings: SourceSettings) -> list[_TableSelection]:
    """Return the selections of these tables that could make one dataset.

    There is one, with no doubt, unless the tables repeat each other in two formats, have different columns, or lie
    partly outside the splits. Tables that the user or a dataset's card has picked are not questioned.
    """
    if survey.found.splits or len(tables) == 1 or settings.include or settings.files:
        return [_TableSelection(tables, [])]
    by_format = _selections_by_format(tables)
    if by_format:
        return by_format
    columns = _columns_of_each(tables, settings)
    splits = splits_of_files([table.name for table in tables])
    # The others are compared with the table that is most surely data: a split, no reference file, and the largest.
    main_table = max(
        tables, key=lambda table: (splits[table.name] is not None, not is_reference_file(table.name), table.size)
    )
    expected_columns = columns[main_table.name]
    has_splits = bool(splits[main_table.name])

    data = []
    side_tables = []
    for table in tables:
        is_reference = is_reference_file(table.name)
        # A table that was not opened has no known columns, and only its name can show that it is about something else.
        has_other_columns = columns[table.name] != expected_columns and (columns[table.name] or is_reference)
        if expected_columns and has_other_columns and not splits[table.name] and (has_splits or is_reference):
            side_tables.append(table)
        else:
            data.append(table)

    # Rows of JSON may differ, and so may splits. Other tables with columns of their own are about other things.
    may_differ = has_splits or format_of(main_table) == "json"
    unlike = [table for table in data if not _columns_agree(columns[table.name], expected_columns, may_differ)]
    if unlike:
        doubt = f"{main_table.name} and {unlike[0].name} have different columns, so they are not one table"
        schemas = list(dict.fromkeys([expected_columns, *(columns[table.name] for table in unlike)]))
        inspected = [table for table in data if columns[table.name]]
        selections = []
        for schema in schemas[:5]:
            agreeing = [table for table in inspected if _columns_agree(columns[table.name], schema, may_differ)]
            selections.append(_TableSelection(agreeing, side_tables, doubt))
        return selections
    if not has_splits or settings.split:
        return [_TableSelection(data, side_tables)]
    return _selections_by_split(data, side_tables, splits)


def _selections_by_format(tables: list[SourceFile]) -> list[_TableSelection]:
    """Return one selection for each format, if two tables differ only in extension as a.csv and a.parquet do."""
    by_stem: dict[str, SourceFile] = {}
    for table in tables:
        stem = table.name.rpartition(f".{inner_extension(table.name)}")[0] or table.name
        twin = by_stem.setdefault(stem, table)
        if twin is not table:
            doubt = f"{twin.name} and {table.name} seem to be one table in two formats"
            selections = []
            for extension in (inner_extension(twin.name), inner_extension(table.name)):
                of_this_format = [file for file in tables if inner_extension(file.name) == extension]
                selections.append(_TableSelection(of_this_format, [], doubt))
            return selections
    return []


def _selections_by_split(
    data: list[SourceFile], side_tables: list[SourceFile], splits: dict[str, str | None]
) -> list[_TableSelection]:
    """Return all the tables as one selection if each is in a split, and otherwise selections with and without the rest.

    A table such as all.csv beside train.csv likely repeats the splits' rows, so the splits alone then come first.
    """
    unsplit = [table for table in data if not splits[table.name]]
    if not unsplit:
        return [_TableSelection(data, side_tables)]
    in_splits = [table for table in data if splits[table.name]]
    doubt = f"{unsplit[0].name} is in no split. It could repeat the rows of the splits, or be more rows"
    seems_to_repeat = _NAME_OF_ALL_ROWS.match(base_name(unsplit[0].name).lower().replace("_", " "))
    options = [in_splits, data, unsplit] if seems_to_repeat else [data, in_splits]
    return [_TableSelection(tables, side_tables, doubt) for tables in options]


def _columns_of_each(tables: list[SourceFile], settings: SourceSettings) -> dict[str, frozenset[str]]:
    """Return the columns of each table by its name. They are empty for a table whose columns were not looked up.

    Files whose paths differ only in numbers, hashes or partitions are one series, for which the first stands. Only a
    bounded number of series are opened, and none if there is only one.
    """
    series_of = {table.name: re.sub(r"[^/=]*=[^/]*/|[0-9a-f]{8,}|\d+", "", table.name) for table in tables}
    first_of_series = {series_of[table.name]: table for table in reversed(tables)}
    columns_of_series = {}
    if len(first_of_series) > 1:
        for series, table in evenly_spaced(list(first_of_series.items()), _MOST_COMPARED):
            columns_of_series[series] = _columns_of(table, settings)
    return {name: columns_of_series.get(series, frozenset()) for name, series in series_of.items()}


def _columns_agree(columns: frozenset[str], expected: frozenset[str], may_differ: bool) -> bool:
    """Tell whether two tables' columns allow them to be one dataset.

    One may lack some of the other's, as a test split lacks the labels. With `may_differ`, sharing half is enough.
    """
    if columns <= expected or expected <= columns:
        return True
    return may_differ and 2 * len(columns & expected) >= len(columns | expected)


def is_tsv_in_blocks(table: SourceFile, settings: SourceSettings) -> bool:
    """Tell whether blank lines divide a TSV file's rows into many blocks, as they do the sentences of tagged text."""
    if inner_extension(table.name) != "tsv":
        return False
    try:
        head = TextFile(table, None, settings.encoding).head
    except (SourceError, OSError):
        return False
    blocks = re.split(r"\r?\n\s*\n", head.strip())
    # The first block may have a header, and the last may be cut short.
    inner_lines = [line for block in blocks[1:-1] for line in block.splitlines()]
    widths = {line.count("\t") for line in inner_lines if not line.startswith("#")}
    have_several_lines = median(block.count("\n") for block in blocks) > 0
    return len(blocks) > 4 and len(widths) == 1 and have_several_lines


def _evidence_against_rows(tables: list[SourceFile], survey: Survey) -> str:
    """Return a sentence on why a row of these tables may not be a sample, or "". A stated kind is not questioned.

    A block of rows may be a sentence, and numbered CSV files in class folders are often one recording each.
    """
    settings = survey.settings
    if settings.kind or settings.files or survey.found.kind or survey.found.prefixed:
        return ""
    if is_tsv_in_blocks(tables[0], settings):
        return f"blank lines part the rows of {tables[0].name}, so a sample could be a row or a run of them"
    splits = splits_of_files([table.name for table in tables])
    splits_and_folders = {(splits[table.name], re.sub(r"\d+", "", folder_of(table.name))) for table in tables}
    are_partitions = any("=" in folder for _, folder in splits_and_folders)
    are_in_classes = len(splits_and_folders) > len(set(splits.values())) and not are_partitions
    stems = {base_name(table.name).partition(".")[0] for table in tables}
    are_numbered = are_counters(stems) and all(re.search(r"\d", stem) for stem in stems)
    are_many = len(tables) >= 5 * len(splits_and_folders)
    are_csv = all(format_of(table) == "csv" for table in tables)
    if are_in_classes and are_csv and (are_numbered or are_many):
        return f"{tables[0].name} could be a table of samples, or one sample of its folder's class"
    return ""
