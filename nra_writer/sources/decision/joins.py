"""What is joined to a folder's files: a well-known layout, sibling trees, and tables that name them."""

import posixpath
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec.structs import replace

from nra_reader.errors import SourceError, UsageError
from nra_writer.formats import (
    MEDIA_FIELDS,
    TABLE_EXTENSIONS,
    field_of,
    inner_extension,
    is_documentation,
    split_extension,
)
from nra_writer.manifest.source import JoinSettings, SourceSettings
from nra_writer.sources.decision.layouts import LAYOUTS, Evidence
from nra_writer.sources.decision.tables import has_many_rows
from nra_writer.sources.decision.trees import find_trees
from nra_writer.sources.discovery.splits import splits_of_files
from nra_writer.sources.files import SourceFile, SourceFiles
from nra_writer.sources.folder.file_index import FileIndex
from nra_writer.sources.folder.source import named_by
from nra_writer.sources.folder.tables import NAME_COLUMN, rows_of
from nra_writer.sources.table.json_rows import outline
from nra_writer.sources.text.lines import TextFile

_ROWS_LOOKED_AT = 200
# With more than this many, files of one kind are data and describe none.
_MOST_TABLES = 100
_METADATA = re.compile(r"(.*/)?metadata\.(csv|tsv|jsonl|parquet)", re.IGNORECASE)
_DESCRIBES = re.compile(r"label|meta|annot|caption|transcri|ground|truth|target|train|test|val", re.IGNORECASE)
_NAMES_A_FILE = re.compile(r"file|path|name|image|img|audio|clip|video|(^|[_ ])id$", re.IGNORECASE)
_BOX_COLUMNS = frozenset({"xmin", "x_min", "x1", "bbox", "x_center", "bbox_x"})


def choose_joins(found: SourceFiles, settings: SourceSettings, *, may_be_table: bool) -> tuple[list[JoinSettings], str]:
    """The joins, each with its columns, and the name of the layout if it is a well-known one."""
    if settings.join is False:
        return [], ""
    if settings.join:
        return _completed(found, settings), ""
    others = [file for file in found.files if field_of(file.name) not in MEDIA_FIELDS]
    if settings.unit == "file":
        return _of_tables(
            [file for file in others if _METADATA.fullmatch(file.name)], found, settings, strict=False
        ), ""
    joins, layout = [], ""
    if has_media := len(others) < len(found.files):
        folders = {
            part for folder in {file.name.rpartition("/")[0] for file in found.files} for part in folder.split("/")
        }
        seen = Evidence(folders, others, settings)
        known = {name: some for name, describe in LAYOUTS.items() if (some := list(describe(seen)))}
        joins, layout = [join for some in known.values() for join in some], " and ".join(known)
        if "YOLO" in known:
            found.leave_out(seen.named(r"classes\.txt|[^/]*\.(names|cache)"), "the names of the classes, or a cache")
        taken = _taken(joins, found)
        joins += find_trees([file for file in found.files if file.name not in taken])
    if not others:
        return joins, layout
    if known_lists := layout in ("Pascal VOC", "Common Voice"):
        taken = _taken(joins, found)
        unused = (file for file in others if file.name not in taken and file.name.endswith((".txt", ".tsv")))
        found.leave_out(unused, f"a list that the {layout} layout does not need")
    taken = _taken(joins, found)
    stems = {
        name
        for file in found.files
        if field_of(file.name) in MEDIA_FIELDS
        for name in (file.name, split_extension(file.name)[0])
    }
    lone = [file for file in others if file.name not in taken and split_extension(file.name)[0] not in stems]
    tables = [] if known_lists else _candidates(lone, has_media=has_media)
    # Long tables with a few pictures beside them are rows, and their figures.
    is_rows = may_be_table and any(has_many_rows(table, len(stems) // 2, settings) for table in tables[:3])
    return joins + _of_tables(
        tables, found, settings, strict=has_media and not (layout or is_rows), taken=taken
    ), layout


def _taken(joins: list[JoinSettings], found: SourceFiles) -> set[str]:
    return {file.name for join in joins for file in named_by(join, found.files)}


def _candidates(files: list[SourceFile], *, has_media: bool) -> list[SourceFile]:
    tables = [file for file in files if _METADATA.fullmatch(file.name)]
    rest = [file for file in files if not (_METADATA.fullmatch(file.name) or is_documentation(file.name))]
    for extensions in (TABLE_EXTENSIONS, ("json",), ("txt",))[: 3 if has_media else 1]:
        some = [
            file for file in rest if inner_extension(file.name) in extensions and "submission" not in file.name.lower()
        ]
        tables += some if len(some) <= _MOST_TABLES and (has_media or 2 * len(some) < len(files)) else []
    return tables


def _completed(found: SourceFiles, settings: SourceSettings) -> list[JoinSettings]:
    given = settings.join
    if isinstance(given, str):
        files = named_by(JoinSettings(given), found.files)
        is_table = all(posixpath.basename(file.name) == posixpath.basename(given) for file in files) or (
            len(files) <= _MOST_TABLES and all(inner_extension(file.name) in TABLE_EXTENSIONS for file in files)
        )
        given = JoinSettings(given) if is_table else JoinSettings(tree=given)
    joins = given if isinstance(given, list) else [given] if given else []
    taken = _taken(joins, found)
    index = FileIndex(file.name for file in found.files if file.name not in taken)
    completed = []
    for join in joins:
        if join.table:
            table = named_by(join, found.files)[0]
            if (described := _describe(table, join, index, settings, split=None)) is None:
                raise _names_no_file(table)
            join = described
        completed.append(join)
    return completed


def _of_tables(
    tables: list[SourceFile],
    found: SourceFiles,
    settings: SourceSettings,
    *,
    strict: bool,
    taken: set[str] | None = None,
) -> list[JoinSettings]:
    """With `strict`, a table that should describe the files and names none of them is refused."""
    if not tables:
        return []
    names = {table.name for table in tables} | (taken or set())
    index = FileIndex(file.name for file in found.files if file.name not in names)
    splits = splits_of_files([table.name for table in tables])
    alike: dict[tuple[Any, ...], tuple[JoinSettings, list[str]]] = {}
    unmatched = []
    for table in tables:
        is_table = inner_extension(table.name) in TABLE_EXTENSIONS
        is_telling = bool(_DESCRIBES.search(posixpath.basename(table.name)))
        try:
            join = _describe(table, JoinSettings(table.name), index, settings, splits[table.name])
        except SourceError:
            if is_table and (is_telling or strict):
                raise
            continue
        if join is None:
            unmatched += [table] * (is_telling and (is_table or inner_extension(table.name) == "json"))
        elif join.columns != ["file_name"] or splits[table.name]:
            # The tables of the splits are one join, and so are the metadata files of many folders.
            kin = "" if splits[table.name] else re.sub(r"\d+", "", posixpath.basename(table.name))
            alike.setdefault((kin, repr(replace(join, table="-"))), (join, []))[1].append(table.name)
    if strict and unmatched and not alike and not taken:
        raise _names_no_file(unmatched[0])
    return [replace(join, table=names[0] if len(names) == 1 else names) for join, names in alike.values()]


def _describe(
    table: SourceFile, join: JoinSettings, index: FileIndex, settings: SourceSettings, split: str | None
) -> JoinSettings | None:
    """The join with what it left open, or None if the table names no files."""
    for reading in _readings(table, join, index, settings):
        rows = [
            row
            for row in islice(rows_of(table, reading, settings, whole=False), _ROWS_LOOKED_AT)
            if isinstance(row, dict)
        ]
        columns = list(dict.fromkeys(name for row in rows for name in row))
        if reading.column:
            wanted = [reading.column] if isinstance(reading.column, str) else reading.column
            if rows and (missing := [name for name in wanted if name.lower() not in map(str.lower, columns)]):
                raise UsageError(
                    f'{table.name} has no column "{missing[0]}" (it has: {", ".join(columns[:50])}). '
                    "Change source.join.",
                    settings=["join"],
                )
            return reading
        if chosen := _naming_columns(table, rows, columns, index, split):
            field = reading.field or (
                "annotations" if _BOX_COLUMNS & set(columns) and not _METADATA.fullmatch(table.name) else None
            )
            return replace(reading, column=chosen[0] if len(chosen) == 1 else chosen, field=field)
    return None


def _readings(
    table: SourceFile, join: JoinSettings, index: FileIndex, settings: SourceSettings
) -> Iterator[JoinSettings]:
    extension = inner_extension(table.name)
    if extension == "json" and not (join.records or settings.records):
        shape = outline(table, TextFile(table, None, settings.encoding))
        yield from [join] if shape.is_rows else (replace(join, records=key) for key in islice(shape.records, 10))
    elif extension == "txt" and not (join.columns or settings.columns):
        lines = [line.strip() for line in TextFile(table, None, settings.encoding).head.splitlines()[:_ROWS_LOOKED_AT]]
        first = next(filter(None, lines), "")
        if index.find(first, table.name, None) or (len(first.split()) == 1 and "," not in first):
            yield replace(join, columns=["file_name"])
        elif first and index.find(first.split()[0], table.name, None):
            is_class = all(
                len(cells := line.split()) == 2 and len(cells[1]) < 64 for line in lines[:-1] or lines if line
            )
            yield replace(join, columns=["file_name", "label" if is_class else "text"])
        else:
            yield join
    else:
        yield join


def _naming_columns(
    table: SourceFile, rows: list[dict[str, Any]], columns: list[str], index: FileIndex, split: str | None
) -> list[str]:
    def cells(column: str) -> list[Any]:
        values = (row.get(column) for row in rows)
        return [
            cell
            for value in values
            for cell in (value if isinstance(value, list) else [value])
            if type(cell) in (str, int, float) and cell != ""
        ]

    def is_more_than_a_count(column: str) -> bool:
        """Any count matches numbered files. Beside media that is still the likely reading, but not beside code/1.py."""
        found = (name for cell in matched[column] for name in index.find(cell, table.name, split))
        is_number = (not isinstance(cell, str) or cell.strip().isdecimal() for cell in matched[column])
        return not all(is_number) or any(field_of(name) in MEDIA_FIELDS for name in found)

    matched = {column: [cell for cell in cells(column) if index.find(cell, table.name, split)] for column in columns}
    named = [column for column in columns if NAME_COLUMN.fullmatch(column)]
    # There the name alone decides, so that rows whose files are all missing are still counted.
    if _METADATA.fullmatch(table.name) and (plain := [name for name in named if not NAME_COLUMN.fullmatch(name)[1]]):  # type: ignore[index]
        return [plain[0], *(name for name in named if name not in plain and matched[name])]
    whole = [column for column in columns if any(field_of(str(cell)) for cell in matched[column])]
    if whole:
        # Two columns may name one file, as its path and its name.
        files = {
            column: tuple(tuple(index.find(cell, table.name, split)) for cell in cells(column)) for column in whole
        }
        best = sorted(whole, key=lambda column: any(len(found) > 1 for found in files[column]))
        return [
            one
            for one in best
            if not any(_mean_the_same(files[other], files[one]) for other in best[: best.index(one)])
        ]
    # A label of 0 or 1 matches 0.jpg and 1.jpg too, so a column of stems must be named so, or tell the rows apart.
    shares = {
        column: len(set(matched[column])) / len(rows)
        for column in columns
        if matched[column] and not re.search(r"label|class|categor|target", column, re.IGNORECASE)
    }
    likely = [
        one for one, share in shares.items() if _NAMES_A_FILE.search(one) or (share > 0.5 and is_more_than_a_count(one))
    ]
    likely = [one for one in likely if _NAMES_A_FILE.search(one)] or likely
    likely = [one for one in likely if 2 * len(matched[one]) >= max(len(matched[other]) for other in likely)]
    likely = [one for one in likely if re.search("file|image|img|audio|clip|video", one, re.IGNORECASE)] or likely
    likely = [one for one in likely if shares[one] * 2 > max(shares[other] for other in likely)]
    if len({tuple(map(str, cells(column))) for column in likely}) > 1:
        raise SourceError(
            f'{table.name} could name the files in its column "{likely[0]}" or in "{likely[1]}". Say which in '
            f"source.join, as in {{table: {table.name}, column: {likely[0]}}}.",
            settings=["join"],
        )
    return likely[:1]


def _mean_the_same(one: tuple[tuple[str, ...], ...], other: tuple[tuple[str, ...], ...]) -> bool:
    return len(one) == len(other) and all(set(mine) <= set(theirs) for mine, theirs in zip(one, other, strict=True))


def _names_no_file(table: SourceFile) -> SourceError:
    return SourceError(
        f"{table.name} seems to describe the files beside it, but none of its columns names them by path, name, stem "
        "or number. Name the column in source.join; or set source.join to false to leave the table unjoined, "
        "or source.kind to table to read its rows alone.",
        settings=["join", "kind"],
    )
