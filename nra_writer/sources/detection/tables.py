"""Proposes readings in which a row of a table is a sample."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from statistics import median

from msgspec.structs import replace

from nra_reader.errors import SourceError
from nra_writer.formats import TABLE_EXTENSIONS, inner_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate
from nra_writer.sources.detection.documents import propose_documents, rows_in_documents
from nra_writer.sources.detection.subsets import patterns_of_row_files
from nra_writer.sources.detection.survey import Survey, spread
from nra_writer.sources.detection.words import are_counters, base_of, is_side_name
from nra_writer.sources.discovery.splits import splits_of_files
from nra_writer.sources.files import SourceFile
from nra_writer.sources.table.csv_header import NoHeaderError
from nra_writer.sources.table.csv_rows import header_of
from nra_writer.sources.table.reader import format_of, open_table
from nra_writer.sources.text.lines import TextFile

BESIDE = "a table of other columns beside the data, such as a list of categories"
_TEXT_EXTENSIONS = ("txt", "text", "tab", "dat", "data", "log", "")
_MOST_COMPARED = 64
_HEADERS_LOOKED_AT = 8
_WHOLE = re.compile(r"(all|full|whole|complete|data(set)?)\b")


def propose_tables(survey: Survey, *, insist: bool) -> list[Candidate]:
    """With `insist`, the user has said that the source is a table, so any text may be one."""
    settings = survey.settings
    # Spark and Hadoop keep unfinished files there.
    data = [file for file in survey.files if "_temporary/" not in file.name]
    tables = [file for file in data if inner_extension(file.name) in TABLE_EXTENSIONS]
    if tables:
        ways = [(_with_like_json(tables, data, settings), Candidate(settings))]
    else:
        ways = list(propose_documents(data, settings, insist=insist))
    if not ways and insist:
        texts = [file for file in data if inner_extension(file.name) in _TEXT_EXTENSIONS]
        ways = [(texts or data, Candidate(settings))] if texts or len(data) == 1 or settings.files else []
    return [candidate for files, way in ways for candidate in as_tables(survey, files, way)]


def as_tables(
    survey: Survey, tables: list[SourceFile], way: Candidate, *, has_no_known_header: bool = False
) -> Iterator[Candidate]:
    """Give the readings of these files as tables. `way` has the settings that cut them into rows."""
    for headed in _with_header(tables, way.with_settings(kind="table"), has_no_known_header):
        for kept, beside, doubt in _of_one_schema(tables, survey, headed.settings):
            # Taken for headers, the first rows of these tables differ, which shows that they are none.
            if doubt and headed.settings.header_line != way.settings.header_line:
                continue
            taken = {file.name for file in [*kept, *beside]}
            left_out = {**survey.strays, BESIDE: beside}
            left_out[UNCLAIMED] = [file for file in survey.files if file.name not in taken]
            candidate = replace(headed, samples=kept, left_out=left_out).doubted(doubt or _against_rows(kept, survey))
            if survey.found.splits is None and not survey.settings.files:
                columns = columns_of(kept[0], headed.settings)
                candidate = candidate.with_settings(files=patterns_of_row_files(kept, columns, survey.found.prefixed))
            yield candidate


def columns_of(table: SourceFile, settings: SourceSettings) -> frozenset[str]:
    # A table that cannot be read says so when its turn comes.
    with suppress(SourceError, PermissionError), open_table(table, None, settings) as opened:
        rows = islice(opened.rows(), 32) if opened.columns is None else ()
        names = opened.columns or [name for row in rows if isinstance(row, dict) for name in row]
        return frozenset(name.lower() for name in names)
    return frozenset()


def _with_like_json(tables: list[SourceFile], data: list[SourceFile], settings: SourceSettings) -> list[SourceFile]:
    """JSON beside other tables is one more if it has their columns, or is most of the data."""
    rows = rows_in_documents([file for file in data if inner_extension(file.name) == "json"][:_MOST_COMPARED], settings)
    if not rows:
        return tables
    columns = columns_of(tables[0], settings)
    is_larger = sum(file.size for file in rows) > sum(file.size for file in tables)
    like = [one for one in rows if columns_of(one, settings) == columns or (is_larger and not is_side_name(one.name))]
    names = {file.name for file in [*tables, *like]}
    return [file for file in data if file.name in names]


def _with_header(tables: list[SourceFile], way: Candidate, is_unknown: bool) -> Iterator[Candidate]:
    """Where nothing shows that the first row is a header, offer it both as a row and as the header."""
    settings = way.settings
    texts = [] if settings.columns or settings.header_line else [one for one in tables if format_of(one) == "csv"]
    headers: list[list[str]] = []
    doubt = ""
    for table in spread([one for one in texts if not is_side_name(one.name)] or texts, _HEADERS_LOOKED_AT):
        try:
            with open_table(table, None, settings) as opened:
                headers += [opened.columns] if opened.columns else []
        except NoHeaderError as error:
            doubt = error.cause
            break
        except (SourceError, PermissionError):
            continue
    if not doubt and len(headers) > 2 and len(set(map(len, headers))) == 1:
        is_shared = any(set(headers[0]) & set(other) for other in headers[1:])
        doubt = "" if is_shared else f"{table.name} and the other tables have one width and no column's name in common"
    if not doubt and is_unknown and texts:
        doubt = f"nothing shows that {table.name} has a header"
    if not doubt:
        yield way
        return
    doubt += ". If it has none, source.columns (--columns) names them better"
    try:
        header = header_of(table, TextFile(table, None, settings.encoding), replace(settings, columns=["column_1"]))
    except SourceError:
        yield way.doubted(doubt)
        return
    width = max(map(len, header.rows[:-1] or header.rows)) if header else 1
    yield way.with_settings(columns=[f"column_{number + 1}" for number in range(width)]).doubted(doubt)
    yield way.with_settings(header_line=1).doubted(doubt)


def _of_one_schema(
    tables: list[SourceFile], survey: Survey, settings: SourceSettings
) -> Iterator[tuple[list[SourceFile], list[SourceFile], str]]:
    """Give the tables that make one dataset, those that only lie beside it, and any doubt about that."""
    if survey.found.splits or len(tables) == 1 or settings.include or settings.files:
        yield tables, [], ""
        return
    by_stem: dict[str, SourceFile] = {}
    for table in tables:
        other = by_stem.setdefault(table.name.rpartition(f".{inner_extension(table.name)}")[0] or table.name, table)
        if other is not table:
            for extension in (inner_extension(other.name), inner_extension(table.name)):
                own = [one for one in tables if inner_extension(one.name) == extension]
                yield own, [], f"{other.name} and {table.name} seem to be one table in two formats"
            return
    columns = _columns_of_each(tables, settings)
    splits = splits_of_files([table.name for table in tables])
    main = max(tables, key=lambda table: (splits[table.name] is not None, not is_side_name(table.name), table.size))
    wanted = columns[main.name]

    def is_beside(table: SourceFile) -> bool:
        is_known = bool(columns[table.name]) or is_side_name(table.name)
        is_other = bool(wanted) and is_known and columns[table.name] != wanted
        return is_other and not splits[table.name] and (bool(splits[main.name]) or is_side_name(table.name))

    beside = list(filter(is_beside, tables))
    kept = [table for table in tables if not is_beside(table)]
    # Rows of JSON may differ, and so may splits. Other tables with columns of their own are about other things.
    is_loose = bool(splits[main.name]) or format_of(main) == "json"
    are_alike = partial(_are_alike, is_loose=is_loose)
    if unlike := [table for table in kept if not are_alike(columns[table.name], wanted)]:
        doubt = f"{main.name} and {unlike[0].name} have different columns, so they are not one table"
        for schema in list(dict.fromkeys([wanted, *(columns[table.name] for table in unlike)]))[:5]:
            yield (
                [table for table in kept if columns[table.name] and are_alike(columns[table.name], schema)],
                beside,
                doubt,
            )
        return
    unsplit = [table for table in kept if splits[main.name] and not splits[table.name]]
    if not unsplit or settings.split:
        yield kept, beside, ""
        return
    doubt = f"{unsplit[0].name} is in no split. It could repeat the rows of the splits, or be more rows"
    choices = [[table for table in kept if splits[table.name]], kept, unsplit]
    if not _WHOLE.match(base_of(unsplit[0].name).lower().replace("_", " ")):
        choices = [kept, choices[0]]
    yield from ((choice, beside, doubt) for choice in choices)


def _columns_of_each(tables: list[SourceFile], settings: SourceSettings) -> dict[str, frozenset[str]]:
    """The numbered files of one table need no look at each. What is not looked at has no known columns."""
    kin = {table.name: re.sub(r"[^/=]*=[^/]*/|[0-9a-f]{8,}|\d+", "", table.name) for table in tables}
    firsts = list({kin[table.name]: table for table in reversed(tables)}.values())
    looked_at = spread(firsts, _MOST_COMPARED) if len(firsts) > 1 else []
    columns = {kin[table.name]: columns_of(table, settings) for table in looked_at}
    return {name: columns.get(kind, frozenset()) for name, kind in kin.items()}


def _are_alike(own: frozenset[str], wanted: frozenset[str], *, is_loose: bool) -> bool:
    """A table may lack some columns, as that of the test split lacks the labels."""
    if not own or not wanted or own <= wanted or wanted <= own:
        return True
    return is_loose and 2 * len(own & wanted) >= len(own | wanted)


def is_in_blocks(table: SourceFile, settings: SourceSettings) -> bool:
    """Tell whether blank lines part a table's rows into many runs, as they part the sentences of tagged text."""
    if inner_extension(table.name) != "tsv":
        return False
    with suppress(SourceError, OSError):
        blocks = re.split(r"\r?\n\s*\n", TextFile(table, None, settings.encoding).head.strip())
        widths = {line.count("\t") for block in blocks[1:-1] for line in block.splitlines() if line[:1] != "#"}
        return len(blocks) > 4 and len(widths) == 1 and median(block.count("\n") for block in blocks) > 0
    return False


def _against_rows(tables: list[SourceFile], survey: Survey) -> str:
    """Return why a row may not be a sample. Numbered CSV files in class folders are often one recording each."""
    settings = survey.settings
    if settings.kind or settings.files or survey.found.kind or survey.found.prefixed:
        return ""
    if is_in_blocks(tables[0], settings):
        return f"blank lines part the rows of {tables[0].name}, so a sample could be a row or a run of them"
    splits = splits_of_files([table.name for table in tables])
    folders = {(splits[table.name], re.sub(r"\d+", "", table.name.rpartition("/")[0])) for table in tables}
    are_classes = len(folders) > len({split for split, _ in folders}) and not any("=" in name for _, name in folders)
    names = {base_of(table.name).partition(".")[0] for table in tables}
    is_numbered = are_counters(names) and all(re.search(r"\d", name) for name in names)
    are_small = all(format_of(table) == "csv" for table in tables)
    if are_classes and are_small and (is_numbered or len(tables) >= 5 * len(folders)):
        return f"{tables[0].name} could be a table of samples, or one sample of its folder's class"
    return ""
