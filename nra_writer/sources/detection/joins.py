"""Proposes the joins of the tables and lists that name a source's samples."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec.structs import replace

from nra_reader.errors import SourceError, UsageError
from nra_writer.formats import TABLE_EXTENSIONS, inner_extension, split_extension
from nra_writer.manifest.source import WHITESPACE, JoinSettings, SourceSettings
from nra_writer.sources.detection.candidate import one_or_list
from nra_writer.sources.detection.join_columns import METADATA, TableRows, cells_of, naming_columns
from nra_writer.sources.detection.lists import join_of_id_list, join_of_list
from nra_writer.sources.detection.words import base_name, common_prefix, seems_to_describe_samples
from nra_writer.sources.discovery.private import glob_for
from nra_writer.sources.discovery.splits import splits_of_lists
from nra_writer.sources.files import SourceFile
from nra_writer.sources.join.file_index import FileIndex
from nra_writer.sources.table.csv_header import NoHeaderError
from nra_writer.sources.table.joined_tables import named_by, rows_of
from nra_writer.sources.table.json_rows import EACH_VALUE, outline
from nra_writer.sources.table.xml_rows import repeated_elements
from nra_writer.sources.text.lines import TextFile

_LIST_EXTENSIONS = ("txt", "lst", "list", "scp", "token", "")
_MOST_TABLES = 100
_ROWS_LOOKED_AT = 200
_FEWEST_NAMED = 10
_BOX_COLUMNS = frozenset({"xmin", "x_min", "x1", "bbox", "x_center", "bbox_x"})


def could_be_joined(name: str) -> bool:
    """Tell whether a file has the format of a table or a list, and is not a competition's sample submission."""
    is_table = inner_extension(name) in (*TABLE_EXTENSIONS, *_LIST_EXTENSIONS, "json", "xml")
    return is_table and "submission" not in name.lower()


def first_rows(table: SourceFile, join: JoinSettings, settings: SourceSettings) -> TableRows:
    """Return the first rows of a table as this join reads it, without those that cannot be parsed."""
    rows = islice(rows_of(table, join, settings, whole=False), _ROWS_LOOKED_AT)
    return [row for row in rows if isinstance(row, dict)]


def stated_joins(files: list[SourceFile], settings: SourceSettings) -> list[JoinSettings]:
    """Return the user's source.join as a list. A bare name is a table or a tree of files, by what it matches."""
    stated = settings.join
    if isinstance(stated, list):
        return stated
    if not isinstance(stated, str):
        return [stated] if stated else []
    matched = named_by(JoinSettings(stated), files)
    have_that_name = all(base_name(file.name) == base_name(stated) for file in matched)
    are_tables = len(matched) <= _MOST_TABLES and all(
        inner_extension(file.name) in TABLE_EXTENSIONS for file in matched
    )
    if have_that_name or are_tables:
        return [JoinSettings(stated)]
    return [JoinSettings(tree=stated)]


class _FolderIndex(FileIndex):
    """An index that takes a table's cell for a folder's name, and finds one file there."""

    def find(self, cell: Any, table: str, split: str | None) -> list[str]:
        """Return one file of the folder that the cell names, or none."""
        return self.find_in_folder(cell)[:1]


class JoinFinder:
    """Finds which tables name the given files of samples, and in which column.

    With `folders`, it looks for tables that name the files' folders. `main_names` are the names of the samples' main
    files, without their masks and captions.
    """

    def __init__(
        self,
        files: list[SourceFile],
        settings: SourceSettings,
        *,
        folders: bool = False,
        main_names: Collection[str] = (),
    ) -> None:
        self._settings = settings
        self._folders = folders
        self._main_names = main_names
        self._file_count = len(files)
        index_class = _FolderIndex if folders else FileIndex
        self._index = index_class(file.name for file in files)
        # Each table in which several columns could name the files, with those columns.
        self.ambiguous_columns: dict[str, list[str]] = {}

    def complete_stated(self, join: JoinSettings, table: SourceFile) -> JoinSettings:
        """Return the user's own join with what it leaves open filled in. Raise if no column names the files."""
        completed = self._complete(table, join, None)
        if completed is None:
            raise SourceError(
                f"None of the columns of {table.name} names the files beside it by path, name, stem or number. Name "
                "the column in source.join, or set source.kind to table to read its rows alone.",
                settings=["join", "kind"],
            )
        return completed

    def joins_of(self, tables: list[SourceFile]) -> list[JoinSettings]:
        """Return the joins of those tables that name samples.

        Tables that are read alike and continue each other share one join, as `train.csv` and `test.csv` do, or
        `labels_1.csv` and `labels_2.csv`.
        """
        splits = splits_of_lists([table.name for table in tables])
        tried = [(table, path, self._try_join(table, splits[table.name])) for table, path in _tables_to_try(tables)]
        joins_by_id = self._joins_by_id({table.name: join for table, _, join in tried}, tables)

        # A group is known by the series of its tables' names, and by the settings that they are read with.
        groups: dict[tuple[str, str], tuple[JoinSettings, list[str]]] = {}
        files_of_group: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for table, path, join in tried:
            if not join or table.name in joins_by_id:
                continue
            is_split = bool(splits[table.name])
            # A list of bare names says nothing of them, unless its own name is a split.
            if join.columns == ["file_name"] and not is_split:
                continue
            series = "" if is_split else _series_of(table)
            how_read = repr(replace(join, table="-"))
            if series:
                named_files = self._files_named(table, join)
                # A table that names the same files again describes them anew, and holds no further rows.
                if 2 * len(named_files & files_of_group[series, how_read]) > len(named_files):
                    series = table.name
                files_of_group[series, how_read] |= named_files
            _, paths = groups.setdefault((series, how_read), (join, []))
            paths.append(path)
        joins = []
        for join, paths in groups.values():
            table_setting = paths[0] if len(paths) == 1 else paths
            joins.append(replace(join, table=table_setting))
        return [*joins, *joins_by_id.values()]

    def evidence_of_ambiguous_rows(self, join: JoinSettings, table: SourceFile, split: str | None) -> str:
        """Return a sentence of evidence if many of a table's first rows could each mean several samples, else "".

        The cell `1.jpg` could mean `cat/1.jpg` or `dog/1.jpg`.
        """
        if join.to or join.folders or not isinstance(join.column, str):
            return ""
        cells = cells_of(join.column, first_rows(table, join, self._settings))
        ambiguous = []
        for cell in cells:
            names = self._index.find(cell, table.name, split)
            sample_stems = {split_extension(name)[0] for name in names if name in self._main_names}
            if len(sample_stems) > 1:
                ambiguous.append(names)
        if 20 * len(ambiguous) <= len(cells):
            return ""
        first, second = ambiguous[0][:2]
        return f"a row of {table.name} could mean {first} or {second}"

    def cover_most_samples(self, joins: list[JoinSettings], tables: list[SourceFile]) -> bool:
        """Tell whether the tables of these joins name half of the samples, as far as their first rows show."""
        named_files: set[str] = set()
        for join in joins:
            for table in named_by(join, tables)[:_MOST_TABLES]:
                named_files |= self._files_named(table, join)
                # A long table may have its rows for the other files further down.
                if len(named_files) > _FEWEST_NAMED and len(first_rows(table, join, self._settings)) == _ROWS_LOOKED_AT:
                    return True
        return 2 * len(named_files) >= min(self._file_count, _ROWS_LOOKED_AT)

    def _files_named(self, table: SourceFile, join: JoinSettings) -> set[str]:
        """Return the files that a table's first rows name in the join's column, or in the first of its columns."""
        column = join.column or ""
        if not isinstance(column, str):
            column = column[0]
        cells = cells_of(column, first_rows(table, join, self._settings))
        return {name for cell in cells for name in self._index.find(cell, table.name, None)}

    def _joins_by_id(self, joins: dict[str, JoinSettings | None], tables: list[SourceFile]) -> dict[str, JoinSettings]:
        """Return, by name, the joins of the lists that know the samples by the ids of another list, as CUB's do.

        There `images.txt` has `1 bird.jpg`, and `labels.txt` has `1 17`. `joins` has the direct join of each table that
        was tried, or None.
        """
        id_lists = {name: join for name, join in joins.items() if join and join.columns and join.columns[0] == "id"}
        if not id_lists:
            return {}
        id_join = next(iter(id_lists.values()))
        id_rows = first_rows(named_by(id_join, tables)[0], id_join, self._settings)
        ids = {str(row.get("id")) for row in id_rows}
        joins_by_id = {}
        for table in tables:
            # The numbers in classes.txt are those of classes, although they would match the first ids.
            is_list = inner_extension(table.name) in _LIST_EXTENSIONS and base_name(table.name) != "classes.txt"
            if is_list and table.name in joins and table.name not in id_lists:
                with suppress(SourceError):
                    join = join_of_id_list(table.name, self._head(table), ids)
                    if join:
                        joins_by_id[table.name] = join
        return joins_by_id

    def _try_join(self, table: SourceFile, split: str | None) -> JoinSettings | None:
        """Return the join of a table that the user has not named, or None if it names no samples or cannot be read."""
        try:
            return self._complete(table, JoinSettings(table.name, folders=self._folders), split)
        except SourceError:
            # A damaged table of labels must stop the build, and any other file only names no sample.
            if inner_extension(table.name) in TABLE_EXTENSIONS and seems_to_describe_samples(table.name):
                raise
            return None

    def _head(self, table: SourceFile) -> str:
        """Return the start of a table as text."""
        return TextFile(table, None, self._settings.encoding).head

    def _complete(self, table: SourceFile, join: JoinSettings, split: str | None) -> JoinSettings | None:
        """Return the join with how to read the table and which column names the files, or None if none does.

        The table is tried both as one with named columns and as a list with no header, in the order that suits it.
        """
        extension = inner_extension(table.name)
        if extension in _LIST_EXTENSIONS:
            if join.columns or self._settings.columns:
                if (join.delimiter or self._settings.delimiter or " ") == " ":
                    join = replace(join, delimiter=WHITESPACE)
            elif join.column in (None, "file_name"):
                list_join = self._as_headerless_list(table, join, split)
                if list_join:
                    return list_join
        try:
            for attempt in self._places_of_rows(table, join):
                completed = self._with_column(table, attempt, split)
                if completed:
                    return completed
        except NoHeaderError:
            # A first row that names a file is no header.
            list_join = self._as_headerless_list(table, join, split) if join.column is None else None
            if list_join is None:
                raise
            return list_join
        # A list that is cut at white space may be called a CSV.
        has_no_delimiter = extension == "csv" and not re.search("[,;\t|]", self._head(table))
        if has_no_delimiter and join.column is None:
            return self._as_headerless_list(table, join, split)
        return None

    def _as_headerless_list(self, table: SourceFile, join: JoinSettings, split: str | None) -> JoinSettings | None:
        """Return the join of a table as a list with no header, such as `1.jpg cat`, or None if it names no files."""
        return join_of_list(
            table.name, self._head(table), join, lambda cell: bool(self._index.find(cell, table.name, split))
        )

    def _places_of_rows(self, table: SourceFile, join: JoinSettings) -> list[JoinSettings]:
        """Return a copy of the join for each place in a JSON or XML file where its rows could lie, as its `records`.

        For any other table, or if the place is stated, the join itself is the only one.
        """
        extension = inner_extension(table.name)
        if join.records or self._settings.records or extension not in ("json", "xml"):
            return [join]
        if extension == "xml":
            # A file in which nothing repeats describes one sample, and is no table.
            repeated = [path for path, count in repeated_elements(self._head(table)).items() if count > 1]
            outermost_first = sorted(repeated, key=lambda path: path.count("."))
            return [replace(join, records=path) for path in outermost_first[:10]]
        shape = outline(table, TextFile(table, None, self._settings.encoding))
        if shape.is_rows:
            return [join]
        places = list(islice(shape.records, 10))
        if self._head(table).lstrip().startswith("{"):
            # An object may hold each file's values under the file's name.
            places.insert(0, EACH_VALUE)
        return [replace(join, records=place) for place in places]

    def _with_column(self, table: SourceFile, join: JoinSettings, split: str | None) -> JoinSettings | None:
        """Return the join with the column that names the files, or None if the table has none.

        A column that the join already states is only checked, and raises an error if the table lacks it.
        """
        rows = first_rows(table, join, self._settings)
        columns = list(dict.fromkeys(name for row in rows for name in row))
        if join.column:
            stated = [join.column] if isinstance(join.column, str) else join.column
            missing = [name for name in stated if name.lower() not in map(str.lower, columns)]
            if not rows or not missing:
                return join
            if join.records == EACH_VALUE and not self._settings.records:
                # The column may be in the next place of rows that is tried.
                return None
            raise UsageError(
                f'{table.name} has no column "{missing[0]}" (it has: {", ".join(columns[:50])}). Change source.join.',
                settings=["join"],
            )
        if join.records == EACH_VALUE:
            # Such an object names the files by its keys. Any names among its values are no samples.
            columns = [name for name in columns if name != "value"]
        naming = naming_columns(table.name, rows, columns, lambda cell: self._index.find(cell, table.name, split))
        if not naming.chosen:
            return None
        if naming.rivals:
            self.ambiguous_columns[table.name] = naming.rivals
        has_boxes = not _BOX_COLUMNS.isdisjoint(columns) and not METADATA.fullmatch(table.name)
        if has_boxes and not join.field:
            # A picture may have many boxes, so its rows go into one field as a list.
            join = replace(join, field="annotations")
        return replace(join, column=one_or_list(naming.chosen))


def _series_of(table: SourceFile) -> str:
    """Return a key that is equal for tables at one depth whose names differ only in numbers, as `labels_1.csv`."""
    return re.sub(r"\d+", "", base_name(table.name)) + "/" * table.name.count("/")


def _tables_to_try(tables: list[SourceFile]) -> Iterator[tuple[SourceFile, str]]:
    """Yield a bounded number of the tables, each with the path by which a join names it.

    Of very many whose names differ only in numbers, as LibriSpeech's transcripts do, one is yielded with a glob for all
    of them. Metadata tables come first, and text files last.
    """
    ordered = sorted(
        tables, key=lambda table: (not METADATA.fullmatch(table.name), inner_extension(table.name) == "txt")
    )
    tables_by_shape: defaultdict[str, list[SourceFile]] = defaultdict(list)
    for table in ordered:
        tables_by_shape[re.sub(r"\d+", "0", base_name(table.name))].append(table)
    tried_count = 0
    for shape, alike in tables_by_shape.items():
        if len(alike) > _MOST_TABLES:
            yield alike[0], _glob_for_all(alike, shape)
        elif tried_count < 2 * _MOST_TABLES:
            for table in alike:
                yield table, table.name
        tried_count += min(len(alike), _MOST_TABLES)


def _glob_for_all(tables: list[SourceFile], shape: str) -> str:
    """Return a glob for tables whose names are all `shape` once each number is replaced by 0, as in `0-0.trans.txt`."""
    if "0" not in shape:
        return glob_for(shape)
    shared_start = common_prefix([base_name(table.name) for table in tables])
    before_numbers = re.split(r"\d", shared_start)[0]
    after_numbers = shape.rpartition("0")[2]
    return f"{glob_for(before_numbers)}[0-9]*{glob_for(after_numbers)}"
