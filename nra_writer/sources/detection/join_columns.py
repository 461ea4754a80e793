"""Finds the columns of a table whose cells name the samples' files: by path, name, stem or number."""

import re
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

from nra_writer.formats import MEDIA_FIELDS, field_of
from nra_writer.sources.folder.row_matching import NAME_COLUMN

METADATA = re.compile(r"(.*/)?metadata\.(csv|tsv|jsonl|parquet)", re.IGNORECASE)
_SURELY_NAMES_A_FILE = re.compile("file|image|img|audio|clip|video", re.IGNORECASE)
_MAY_NAME_A_FILE = re.compile(r"file|path|name|image|img|audio|clip|video|(^|[_ ])id$", re.IGNORECASE)
_NAMES_A_CLASS = re.compile("label|class|categor|target", re.IGNORECASE)
TableRows = list[dict[str, Any]]


class NamingColumns(NamedTuple):
    """The columns of a table that name files."""

    chosen: list[str]
    # Where the choice is only a guess, every column that could be meant, with the chosen one first.
    rivals: list[str]


def naming_columns(
    table_name: str, rows: TableRows, columns: list[str], find_files: Callable[[Any], list[str]]
) -> NamingColumns:
    """Return which of a table's columns name the samples' files. `find_files` gives the files that a cell could mean.

    Every column with whole file names is chosen. Failing those, the likeliest column of stems or numbers is.
    """
    cells = {column: cells_of(column, rows) for column in columns}
    # For each column, the files that each of its cells names, and the cells that name any.
    files_of_cells = {}
    matching_cells = {}
    for column in columns:
        files_of_cells[column] = list(map(find_files, cells[column]))
        matching_cells[column] = list(compress(cells[column], files_of_cells[column]))

    if METADATA.fullmatch(table_name):
        by_convention = _file_name_columns(matching_cells)
        if by_convention:
            return NamingColumns(by_convention, rivals=[])
    with_extensions = [column for column in columns if any(field_of(str(cell)) for cell in matching_cells[column])]
    if with_extensions:
        chosen = _without_redundant_columns({column: files_of_cells[column] for column in with_extensions})
        return NamingColumns(chosen, rivals=[])
    likely = _likely_stem_columns(matching_cells, files_of_cells, len(rows))
    columns_differ = len({tuple(map(str, cells[column])) for column in likely}) > 1
    rivals = likely if columns_differ else []
    return NamingColumns(likely[:1], rivals)


def _file_name_columns(matching_cells: dict[str, list[Any]]) -> list[str]:
    """Return a metadata table's `file_name` column and then those such as `mask_file_name`, or none if it lacks one.

    `matching_cells` has each column's cells that name a file. `file_name` counts by its name alone, so that rows whose
    files are all missing are still counted.
    """
    main_columns = []
    companion_columns = []
    for column, cells in matching_cells.items():
        match = NAME_COLUMN.fullmatch(column)
        if match and not match[1]:
            main_columns.append(column)
        elif match and cells:
            companion_columns.append(column)
    return [main_columns[0], *companion_columns] if main_columns else []


def _likely_stem_columns(
    matching_cells: dict[str, list[Any]], files_of_cells: dict[str, list[list[str]]], row_count: int
) -> list[str]:
    """Return the columns that most likely name files by their stems or numbers, with no extension.

    A label of 0 or 1 matches 0.jpg and 1.jpg too, so such a column must be named like one of files, or tell most rows
    apart. `matching_cells` has each column's cells that name a file, and `files_of_cells` the files that they name.
    """
    distinct_share = {}
    for column, cells in matching_cells.items():
        if cells and not _NAMES_A_CLASS.search(column):
            distinct_share[column] = len(set(cells)) / row_count
    likely = [column for column in distinct_share if _MAY_NAME_A_FILE.search(column)]
    if not likely:
        for column, share in distinct_share.items():
            if share > 0.5 and not _is_only_a_count(matching_cells[column], files_of_cells[column]):
                likely.append(column)
    if not likely:
        return []
    most_matches = max(len(matching_cells[column]) for column in likely)
    likely = [column for column in likely if 2 * len(matching_cells[column]) >= most_matches]
    likely = [column for column in likely if _SURELY_NAMES_A_FILE.search(column)] or likely
    highest_share = max(distinct_share[column] for column in likely)
    return [column for column in likely if 2 * distinct_share[column] > highest_share]


def _is_only_a_count(cells: list[Any], files_of_cells: list[list[str]]) -> bool:
    """Tell whether a column's cells are numbers that match files by chance, as 1, 2, 3 match code/1.py.

    Any count matches numbered files. If those are media, the match is still likely meant.
    """
    are_numbers = all(not isinstance(cell, str) or cell.strip().isdecimal() for cell in cells)
    match_media = any(field_of(name) in MEDIA_FIELDS for names in files_of_cells for name in names)
    return are_numbers and not match_media


def cells_of(column: str, rows: TableRows) -> list[Any]:
    """Return a column's numbers and non-empty texts. A cell that is a list gives each of its items."""
    cells = []
    for row in rows:
        value = row.get(column)
        if isinstance(value, list):
            cells += value
        else:
            cells.append(value)
    return [cell for cell in cells if type(cell) in (str, int, float) and cell != ""]


def _without_redundant_columns(files_of_cells: dict[str, list[list[str]]]) -> list[str]:
    """Return the columns that name different files. Of a path and a name for one file, only the exact one is kept.

    `files_of_cells` has, for each column, the files that each of its cells could mean.
    """
    exact_first = sorted(files_of_cells, key=lambda column: any(len(names) > 1 for names in files_of_cells[column]))
    columns = []
    for index, column in enumerate(exact_first):
        earlier_columns = exact_first[:index]
        if not any(_name_the_same_files(files_of_cells[other], files_of_cells[column]) for other in earlier_columns):
            columns.append(column)
    return columns


def _name_the_same_files(exact_column: list[list[str]], other_column: list[list[str]]) -> bool:
    """Tell whether, in every row, the files that one column names are among those that the other could mean."""
    if len(exact_column) != len(other_column):
        return False
    return all(set(exact) <= set(other) for exact, other in zip(exact_column, other_column, strict=True))
