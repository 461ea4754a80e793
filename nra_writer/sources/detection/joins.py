"""Proposes the joins of the tables and lists that name a source's samples."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec.structs import replace

from nra_reader.errors import SourceError, UsageError
from nra_writer.formats import MEDIA_FIELDS, TABLE_EXTENSIONS, field_of, inner_extension, split_extension
from nra_writer.manifest.source import WHITESPACE, JoinSettings, SourceSettings
from nra_writer.sources.detection.lists import describe_chained, describe_list
from nra_writer.sources.detection.words import base_of, seems_to_describe, shared_start
from nra_writer.sources.discovery.file_index import FileIndex
from nra_writer.sources.discovery.private import glob_for
from nra_writer.sources.discovery.splits import splits_of_lists
from nra_writer.sources.files import SourceFile
from nra_writer.sources.folder.join import NAME_COLUMN, named_by, rows_of
from nra_writer.sources.table.csv_header import NoHeaderError
from nra_writer.sources.table.json_rows import EACH_VALUE, outline
from nra_writer.sources.table.xml_rows import repeated_elements
from nra_writer.sources.text.lines import TextFile

METADATA = re.compile(r"(.*/)?metadata\.(csv|tsv|jsonl|parquet)", re.IGNORECASE)
LIST_EXTENSIONS = ("txt", "lst", "list", "scp", "token", "")
MOST_TABLES = 100
_ROWS_LOOKED_AT = 200
_FEWEST_NAMED = 10
_NAMES_A_FILE = re.compile(r"file|path|name|image|img|audio|clip|video|(^|[_ ])id$", re.IGNORECASE)
_BOX_COLUMNS = frozenset({"xmin", "x_min", "x1", "bbox", "x_center", "bbox_x"})
_Rows = list[dict[str, Any]]


def could_be_joined(name: str) -> bool:
    is_table = inner_extension(name) in (*TABLE_EXTENSIONS, *LIST_EXTENSIONS, "json", "xml")
    return is_table and "submission" not in name.lower()


def first_rows(table: SourceFile, join: JoinSettings, settings: SourceSettings) -> _Rows:
    rows = islice(rows_of(table, join, settings, whole=False), _ROWS_LOOKED_AT)
    return [row for row in rows if isinstance(row, dict)]


def stated_joins(files: list[SourceFile], settings: SourceSettings) -> list[JoinSettings]:
    """Return source.join as a list. A bare name is a table or a tree, by what it matches."""
    given = settings.join
    if isinstance(given, str):
        named = named_by(JoinSettings(given), files)
        is_one_name = all(base_of(file.name) == base_of(given) for file in named)
        are_tables = len(named) <= MOST_TABLES and all(inner_extension(one.name) in TABLE_EXTENSIONS for one in named)
        return [JoinSettings(given) if is_one_name or are_tables else JoinSettings(tree=given)]
    return given if isinstance(given, list) else [given] if given else []


class _FolderIndex(FileIndex):
    """Takes a cell for a folder's name, and finds one file there."""

    def find(self, cell: Any, table: str, split: str | None) -> list[str]:
        return self.find_in_folder(cell)[:1]


class JoinFinder:
    """With `folders`, it looks for tables that name the samples' folders."""

    def __init__(
        self, samples: list[SourceFile], settings: SourceSettings, *, folders: bool = False, own: Collection[str] = ()
    ) -> None:
        # The samples' own files, without their masks and captions.
        self._own = own
        self._folders = folders
        self._index = (_FolderIndex if folders else FileIndex)(file.name for file in samples)
        self._settings, self._count = settings, len(samples)
        # A table in which several columns could name the files, with those columns.
        self.in_doubt: dict[str, list[str]] = {}

    def completed(self, join: JoinSettings, table: SourceFile) -> JoinSettings:
        """Fill in what the user's own join leaves open."""
        described = self._describe(table, join, None)
        if described is None:
            raise SourceError(
                f"None of the columns of {table.name} names the files beside it by path, name, stem or number. Name "
                "the column in source.join, or set source.kind to table to read its rows alone.",
                settings=["join", "kind"],
            )
        return described

    def joins_of(self, files: list[SourceFile]) -> list[JoinSettings]:
        """Return the joins of those files that name samples. The tables of the splits are one join."""
        splits = splits_of_lists([file.name for file in files])
        alike: dict[tuple[str, str], tuple[JoinSettings, list[str]]] = {}
        described = [
            (table, name, self._describe_unless_odd(table, splits[table.name]))
            for table, name in _tables_or_globs(files)
        ]
        chained = self._chained({table.name: join for table, _, join in described}, files)
        covered: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for table, name, join in described:
            is_useful = join and (join.columns != ["file_name"] or splits[table.name])
            if not join or not is_useful or table.name in chained:
                continue
            kin = "" if splits[table.name] else re.sub(r"\d+", "", base_of(table.name)) + "/" * table.name.count("/")
            kind = kin, repr(replace(join, table="-"))
            # A table that names the same files again describes them anew, and holds no further rows.
            named = self._files_named(table, join) if kin else set()
            if 2 * len(named & covered[kind]) > len(named):
                kind = table.name, kind[1]
            covered[kind] |= named
            alike.setdefault(kind, (join, []))[1].append(name)
        joins = [replace(join, table=names[0] if len(names) == 1 else names) for join, names in alike.values()]
        return [*joins, *chained.values()]

    def ambiguity(self, join: JoinSettings, table: SourceFile, split: str | None) -> str:
        """Return the evidence that many of a table's first rows could each mean several samples."""
        if join.to or join.folders or not isinstance(join.column, str):
            return ""
        found = [
            self._index.find(cell, table.name, split)
            for cell in _cells_of(join.column, first_rows(table, join, self._settings))
        ]
        several = [
            names for names in found if len({split_extension(name)[0] for name in names if name in self._own}) > 1
        ]
        if 20 * len(several) <= len(found):
            return ""
        return f"a row of {table.name} could mean {several[0][0]} or {several[0][1]}"

    def name_most(self, joins: list[JoinSettings], tables: list[SourceFile]) -> bool:
        """Tell whether these joins name half of the samples, as far as their first rows show."""
        named: set[str] = set()
        for join in joins:
            for table in named_by(join, tables)[:MOST_TABLES]:
                named |= self._files_named(table, join)
                # A long table may have its other rows for these files further down.
                if len(named) > _FEWEST_NAMED and len(first_rows(table, join, self._settings)) == _ROWS_LOOKED_AT:
                    return True
        return 2 * len(named) >= min(self._count, _ROWS_LOOKED_AT)

    def _files_named(self, table: SourceFile, join: JoinSettings) -> set[str]:
        """Return the files that a table's first rows name."""
        column = join.column if isinstance(join.column, str) else (join.column or [""])[0]
        cells = _cells_of(column, first_rows(table, join, self._settings))
        return {name for cell in cells for name in self._index.find(cell, table.name, None)}

    def _chained(self, joins: dict[str, JoinSettings | None], files: list[SourceFile]) -> dict[str, JoinSettings]:
        """Return the joins of the lists that know the samples only by the ids of another list, as CUB's do."""
        with_ids = {name: join for name, join in joins.items() if join and (join.columns or [""])[0] == "id"}
        if not with_ids:
            return {}
        join = next(iter(with_ids.values()))
        values = {str(row.get("id")) for row in first_rows(named_by(join, files)[0], join, self._settings)}
        chained = {}
        for table in files:
            is_list = inner_extension(table.name) in LIST_EXTENSIONS and base_of(table.name) != "classes.txt"
            if is_list and table.name in joins.keys() - with_ids.keys():
                with suppress(SourceError):
                    chained[table.name] = describe_chained(table.name, self._head(table), "id", values)
        return {name: join for name, join in chained.items() if join}

    def _describe_unless_odd(self, table: SourceFile, split: str | None) -> JoinSettings | None:
        try:
            return self._describe(table, JoinSettings(table.name, folders=self._folders), split)
        except SourceError:
            # A damaged table of labels must stop the build, and any other file only names no sample.
            if inner_extension(table.name) in TABLE_EXTENSIONS and seems_to_describe(table.name):
                raise
            return None

    def _head(self, table: SourceFile) -> str:
        return TextFile(table, None, self._settings.encoding).head

    def _describe(self, table: SourceFile, join: JoinSettings, split: str | None) -> JoinSettings | None:
        """Return the join with what it left open, or None if the table names no files."""

        def as_list() -> JoinSettings | None:
            return describe_list(
                table.name, self._head(table), join, lambda cell: bool(self._index.find(cell, table.name, split))
            )

        is_list = inner_extension(table.name) in LIST_EXTENSIONS
        has_columns = bool(join.columns or self._settings.columns)
        if is_list and has_columns and (join.delimiter or self._settings.delimiter or " ") == " ":
            join = replace(join, delimiter=WHITESPACE)
        elif is_list and not has_columns and join.column in (None, "file_name") and (listed := as_list()):
            return listed
        try:
            for attempt in self._ways_to_cut(table, join):
                if described := self._with_column(table, attempt, split):
                    return described
        except NoHeaderError:
            # A first row that names a file is no header.
            if join.column is None and (listed := as_list()):
                return listed
            raise
        # A list that is cut at white space may be called a CSV.
        is_one_column = inner_extension(table.name) == "csv" and not re.search("[,;\t|]", self._head(table))
        return as_list() if is_one_column and join.column is None else None

    def _ways_to_cut(self, table: SourceFile, join: JoinSettings) -> list[JoinSettings]:
        extension = inner_extension(table.name)
        if join.records or self._settings.records or extension not in ("json", "xml"):
            return [join]
        if extension == "xml":
            # A file in which nothing repeats describes one sample, and is no table.
            counts = repeated_elements(self._head(table))
            paths = sorted((path for path in counts if counts[path] > 1), key=lambda path: path.count("."))
            return [replace(join, records=path) for path in paths[:10]]
        shape = outline(table, TextFile(table, None, self._settings.encoding))
        if shape.is_rows:
            return [join]
        by_name = [EACH_VALUE] if self._head(table).lstrip().startswith("{") else []
        return [replace(join, records=key) for key in [*by_name, *islice(shape.records, 10)]]

    def _with_column(self, table: SourceFile, join: JoinSettings, split: str | None) -> JoinSettings | None:
        rows = first_rows(table, join, self._settings)
        columns = list(dict.fromkeys(name for row in rows for name in row))
        if join.column:
            wanted = [join.column] if isinstance(join.column, str) else join.column
            missing = [name for name in wanted if name.lower() not in map(str.lower, columns)]
            if rows and missing and join.records == EACH_VALUE and not self._settings.records:
                return None
            if rows and missing:
                raise UsageError(
                    f'{table.name} has no column "{missing[0]}" (it has: {", ".join(columns[:50])}). '
                    "Change source.join.",
                    settings=["join"],
                )
            return join
        if join.records == EACH_VALUE:
            # An object may hold each file's values under the file's name. Its lists of names are no samples.
            columns = [name for name in columns if name != "value"]
        chosen = self._naming_columns(table, rows, columns, split)
        if not chosen:
            return None
        has_boxes = bool(_BOX_COLUMNS & set(columns)) and not METADATA.fullmatch(table.name)
        field = join.field or ("annotations" if has_boxes else None)
        return replace(join, column=chosen[0] if len(chosen) == 1 else chosen, field=field)

    def _naming_columns(self, table: SourceFile, rows: _Rows, columns: list[str], split: str | None) -> list[str]:
        def files_of(cell: Any) -> list[str]:
            return self._index.find(cell, table.name, split)

        cells = {column: _cells_of(column, rows) for column in columns}
        matched = {column: list(filter(files_of, cells[column])) for column in columns}
        named = {column: match[1] for column in columns if (match := NAME_COLUMN.fullmatch(column))}
        plain = [column for column, field in named.items() if not field]
        # There the name alone decides, so that rows whose files are all missing are still counted.
        if METADATA.fullmatch(table.name) and plain:
            return [plain[0], *(column for column in named if column not in plain and matched[column])]
        if whole := [column for column in columns if any(field_of(str(cell)) for cell in matched[column])]:
            return _distinct({column: [files_of(cell) for cell in cells[column]] for column in whole})

        def is_more_than_a_count(column: str) -> bool:
            """Any count matches numbered files. Beside media that is still likely meant, but not beside code/1.py."""
            are_numbers = all(not isinstance(cell, str) or cell.strip().isdecimal() for cell in matched[column])
            names = (name for cell in matched[column] for name in files_of(cell))
            return not are_numbers or any(field_of(name) in MEDIA_FIELDS for name in names)

        # A label of 0 or 1 matches 0.jpg and 1.jpg too, so a column of stems must be named so, or tell the rows apart.
        shares = {
            column: len(set(matched[column])) / len(rows)
            for column in columns
            if matched[column] and not re.search(r"label|class|categor|target", column, re.IGNORECASE)
        }
        likely = [column for column in shares if _NAMES_A_FILE.search(column)]
        likely = likely or [column for column, share in shares.items() if share > 0.5 and is_more_than_a_count(column)]
        likely = [one for one in likely if 2 * len(matched[one]) >= max(len(matched[other]) for other in likely)]
        likely = [one for one in likely if re.search("file|image|img|audio|clip|video", one, re.IGNORECASE)] or likely
        likely = [one for one in likely if shares[one] * 2 > max(shares[other] for other in likely)]
        if len({tuple(map(str, cells[column])) for column in likely}) > 1:
            self.in_doubt[table.name] = likely
        return likely[:1]


def _cells_of(column: str, rows: _Rows) -> list[Any]:
    values = (row.get(column) for row in rows)
    cells = (cell for value in values for cell in (value if isinstance(value, list) else [value]))
    return [cell for cell in cells if type(cell) in (str, int, float) and cell != ""]


def _distinct(files: dict[str, list[list[str]]]) -> list[str]:
    """Two columns may name one file, as its path and its name. Keep the more exact one."""

    def mean_the_same(exact: str, other: str) -> bool:
        pairs = zip(files[exact], files[other], strict=False)
        return len(files[exact]) == len(files[other]) and all(set(mine) <= set(theirs) for mine, theirs in pairs)

    columns = sorted(files, key=lambda column: any(len(found) > 1 for found in files[column]))
    return [one for at, one in enumerate(columns) if not any(mean_the_same(other, one) for other in columns[:at])]


def _tables_or_globs(files: list[SourceFile]) -> Iterator[tuple[SourceFile, str]]:
    """Give each table with its name. Of very many alike, as LibriSpeech's transcripts, give one with a glob for all."""
    kinds: defaultdict[str, list[SourceFile]] = defaultdict(list)
    for file in sorted(
        files, key=lambda file: (not METADATA.fullmatch(file.name), inner_extension(file.name) == "txt")
    ):
        kinds[re.sub(r"\d+", "0", base_of(file.name))].append(file)
    looked_at = 0
    for kind, tables in kinds.items():
        if len(tables) > MOST_TABLES:
            start = re.split(r"\d", shared_start([base_of(table.name) for table in tables]))[0]
            end = kind.rpartition("0")[2] if "0" in kind else ""
            yield tables[0], glob_for(kind) if "0" not in kind else f"{glob_for(start)}[0-9]*{glob_for(end)}"
        elif looked_at < 2 * MOST_TABLES:
            yield from ((table, table.name) for table in tables)
        looked_at += min(len(tables), MOST_TABLES)
