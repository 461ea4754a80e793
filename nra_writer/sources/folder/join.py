"""Joins the rows of tables to the files that they name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import IO, Any, NamedTuple

from msgspec.structs import replace

from nra_reader.errors import UsageError
from nra_writer.formats import is_documentation, split_extension
from nra_writer.manifest.source import JoinSettings, SourceSettings
from nra_writer.sample import Notice, Reject, Skip
from nra_writer.sources.base import Listing
from nra_writer.sources.column_types import converters_for, label_converter
from nra_writer.sources.discovery.file_index import FileIndex, plain_path
from nra_writer.sources.discovery.path_patterns import ID, PathPattern
from nra_writer.sources.discovery.patterns import expand_braces, matcher
from nra_writer.sources.discovery.private import PRIVATE_MEDIA, PRIVATE_RULES
from nra_writer.sources.discovery.splits import splits_of_lists, splits_of_values
from nra_writer.sources.files import SourceFile, local_copy
from nra_writer.sources.folder.groups import FileGroup, packed
from nra_writer.sources.folder.joined_rows import JoinedRow, paired, sample_with_row, unspooled, values_with_row
from nra_writer.sources.folder.spool import SpooledRows
from nra_writer.sources.table.reader import open_table
from nra_writer.sources.table.rows import BadRow, Row, RowWarning, SkippedRow, split_value

NO_FILE = "a row of metadata names this file, which is not there"
# A column of such a name only names files, so it is not kept. The words before `file_name` are the files' field.
NAME_COLUMN = re.compile(r"(?:(.+?)[_ ])?file[_ ]?name(s?)", re.IGNORECASE)
# A function that is shown each row of a joined table, with the row's join and its file.
OnRow = Callable[[JoinSettings, SourceFile, dict[str, Any]], None]


class _EarlierRow(NamedTuple):
    """The cells of a joined row that a later join's `to` refers to, and the sample that the row went to."""

    cells: dict[str, str]
    group: FileGroup


def named_by(join: JoinSettings, files: list[SourceFile]) -> list[SourceFile]:
    """Return the files that a join's `table` or `tree` names, by exact names or else by globs.

    Raise if there is none.
    """
    names = [join.table] if isinstance(join.table, str) else join.table or [join.tree or ""]
    wanted = set(names)
    exact = [file for file in files if file.name in wanted]
    if len(exact) == len(wanted):
        return exact
    matches = matcher([glob for name in names for glob in expand_braces(name)], anywhere=True)
    matched = [file for file in files if matches(file.name) and not is_documentation(file.name)]
    if not matched:
        raise UsageError(
            f"No file of the source matches {', '.join(names[:3])}. Change source.join.", settings=["join"]
        )
    return matched


def rows_of(table: SourceFile, join: JoinSettings, settings: SourceSettings, *, whole: bool = True) -> Iterator[Row]:
    """Yield the rows of a joined table. The join's own options for reading it override the source's.

    A remote table is downloaded first, unless `whole` is false because only its first rows are wanted.
    """
    path = local_copy(table.downloads[0]) if table.remote and whole and not table.member else None
    options = {key: getattr(join, key) for key in ("records", "columns", "delimiter", "quoted", "header_line")}
    settings = replace(settings, **{key: value for key, value in options.items() if value is not None})
    with open_table(table, path, settings) as reader:
        yield from reader.rows()


def lacks_its_file(remark: Reject | Skip | Notice) -> bool:
    """Tell whether a remark rejects a table's row because the file that it names is not there."""
    return isinstance(remark, Reject) and remark.reason == NO_FILE


def key_in(cell: Any, part: PathPattern | None) -> Any:
    """Return the text that names a file: the `{id}` of the cell if the pattern `part` matches, or else the cell."""
    parts = part.match(str(cell).strip()) if part else None
    return parts.get(ID, cell) if parts else cell


class TableJoin:
    """Joins the rows of tables to the samples whose files they name. Call `add_all`, and then `samples`."""

    def __init__(
        self,
        groups: list[FileGroup],
        settings: SourceSettings,
        listing: Listing,
        spool: IO[bytes],
        on_row: OnRow | None = None,
    ) -> None:
        self._on_row = on_row
        self._spool = spool
        # The names of all the fields that the joined rows give.
        self.columns: set[str] = set()
        self._groups = groups
        self._settings = settings
        self._listing = listing
        # The sample that each file belongs to, by the file's name.
        self._owners = {file.name: group for group in groups for _, _, _, file in group.files}
        self._index = FileIndex(self._owners)
        skips = (remark for remark in listing.remarks if isinstance(remark, Skip))
        self._private = {plain_path(skip.key) for skip in skips if skip.rule in PRIVATE_RULES}
        # The rows of each sample, by the `id()` of its FileGroup, which cannot be hashed.
        self._rows: dict[int, list[JoinedRow]] = {}
        # By table, the rows that later joins may refer to.
        self._earlier_rows: defaultdict[str, list[_EarlierRow]] = defaultdict(list)

    def add_all(self, joins: list[tuple[JoinSettings, list[SourceFile]]]) -> None:
        """Carry out each join, with its tables, in order. In a `partial` join, a row with no file is only skipped."""
        splits = splits_of_lists([table.name for _, tables in joins for table in tables])
        referenced_columns = {join.to for join, _ in joins if join.to}
        remarks = self._listing.remarks
        for join, tables in joins:
            first = len(remarks)
            self._add_join(join, tables, splits, referenced_columns)
            if join.partial:
                for number in range(first, len(remarks)):
                    if lacks_its_file(remarks[number]):
                        remarks[number] = Skip(remarks[number].key, NO_FILE)

    def _add_join(
        self, join: JoinSettings, tables: list[SourceFile], splits: dict[str, str | None], referenced_columns: set[str]
    ) -> None:
        """Carry out one join: give each row of its tables to the sample that the row names.

        With `join.field`, all of a sample's rows become one list under that field. With `join.rest`, only samples that
        have no row yet take one. `splits` has the split that each table's name gives. `referenced_columns` are those
        that a later join's `to` refers to, whose cells are remembered for it.
        """
        new_rows: defaultdict[int, list[JoinedRow]] = defaultdict(list)
        row_lists: defaultdict[int, SpooledRows] = defaultdict(lambda: SpooledRows(self._spool))
        for table in tables:
            # A table named `metadata` lies among its files, so their folders give their splits, and it gives none.
            is_metadata = posixpath.basename(table.name).lower().startswith("metadata.")
            split = join.split or splits[table.name]
            split_of_samples = None if is_metadata else split
            by_value = self._files_by_value(join.to, table) if join.to else {}
            if join.field:
                # An image with no boxes has an empty list.
                for group in chain.from_iterable(by_value.values()):
                    row_lists.setdefault(id(group), SpooledRows(self._spool))
            for place, group, row in self._rows_with_samples(join, table, split, by_value):
                if join.rest and id(group) in self._rows:
                    continue
                self._put_in_split(group, split_of_samples, table)
                if not join.field:
                    new_rows[id(group)].append(row)
                    cells = {name: split_value(row.values[name]) for name in referenced_columns & row.values.keys()}
                    if cells:
                        self._earlier_rows[table.name].append(_EarlierRow(cells, group))
                    continue
                try:
                    row_lists[id(group)].add(row.values)
                except ValueError as error:
                    self._listing.remarks.append(Reject(place, str(error)))
        new_rows.update({group_id: [JoinedRow({join.field or "": rows}, {})] for group_id, rows in row_lists.items()})
        for group_id, rows in new_rows.items():
            self._merge(group_id, rows, join, tables[0])
        self._listing.joined.append(_join_in_words(join, tables, new_rows.values()))
        if join.names and join.field:
            # The rows give way to a field of files that has their name.
            is_taken = any(field == join.field for group in self._groups for field, _, _, _ in group.files)
            self._listing.features[f"metadata_{join.field}" if is_taken else join.field] = {"names": join.names}

    def _files_by_value(self, column: str, table: SourceFile) -> dict[str, list[FileGroup]]:
        """Return the samples by the value that earlier joined rows have in `column`, such as COCO's image id.

        Such ids are unique only nearby, so the rows come from the first of these that has the column: this same table,
        the tables in its folder, or all tables.
        """
        folder = posixpath.dirname(table.name)
        in_folder = [name for name in self._earlier_rows if posixpath.dirname(name) == folder]
        for names in ([table.name], in_folder, list(self._earlier_rows)):
            by_value: defaultdict[str, dict[int, FileGroup]] = defaultdict(dict)
            for cells, group in (row for name in names for row in self._earlier_rows.get(name, ())):
                if column in cells:
                    by_value[cells[column]][id(group)] = group
            if by_value:
                return {value: list(groups.values()) for value, groups in by_value.items()}
        return {}

    def samples(self) -> list[FileGroup]:
        """Return the final samples, with the joined rows' values converted and added.

        A file with several rows becomes a sample for each row. A file with no row is kept, with a notice, unless it has
        become a field of another sample.
        """
        settings = self._settings
        remarks = self._listing.remarks
        path_fields = {name for group in self._groups for name in group.parts or ()}
        missing = [name for name in settings.types or () if name not in self.columns | path_fields]
        if missing:
            raise UsageError(
                f'The joined tables have no column "{missing[0]}" (they have: {", ".join(sorted(self.columns))}). '
                "Change source.types.",
                settings=["types"],
            )
        self._split_by_column()
        converters = converters_for(dict(settings.types or {}))
        self._fill_in_classes()
        if settings.label_names and (settings.label or "label") in self.columns:
            converters[settings.label or "label"] = label_converter(settings.label_names)
        attached_groups = {id(other) for rows in self._rows.values() for row in rows for other in row.files.values()}
        file_ids: set[str] = set()
        for group in self._groups:
            if id(group) in self._rows or id(group) not in attached_groups:
                file_ids.update([file_id for _, _, file_id, _ in group.files])
        keys = {group.key for group in self._groups}
        samples = []
        for group in self._groups:
            if id(group) not in self._rows and id(group) not in attached_groups:
                remarks.append(Notice(group.key, "a file with no row of metadata"))
                values = packed(group.parts) if group.parts else None
                samples.append(replace(group, values=values))
            for number, row in enumerate(self._rows.pop(id(group), ()), 1):
                key = group.key if number == 1 else f"{group.key}-row{number}"
                while number > 1 and key in keys:
                    key += "_"
                sample = sample_with_row(group, key, row, file_ids)
                try:
                    samples.append(replace(sample, values=packed(values_with_row(sample, row, converters))))
                except ValueError as error:
                    remarks.append(Reject(key, f"its row of metadata is bad: {error}"))
        return samples

    def _fill_in_classes(self) -> None:
        """Where paths give some samples a class and tables give the others one, make both into one list of classes.

        The tables' label column then fills in the missing classes, and stops being a field. A label in it that differs
        from the path's is kept as `metadata_LABEL`. Raise if the paths and the tables share no class.
        """
        field = self._settings.label or "label"
        if field not in self.columns or self._settings.label is False:
            return
        path_classes = {group.class_name for group in self._groups} - {None}
        table_labels = {
            group_id: split_value(rows[0].values[field])
            for group_id, rows in self._rows.items()
            if field in rows[0].values
        }
        unlabelled = [group for group in self._groups if group.class_name is None and table_labels.get(id(group))]
        if not path_classes or not unlabelled or all(id(group) in table_labels for group in self._groups):
            return
        if path_classes.isdisjoint(table_labels[id(group)] for group in unlabelled):
            raise UsageError(
                f'The joined tables give labels such as "{table_labels[id(unlabelled[0])]}", and the paths give '
                f'others, such as "{min(map(str, path_classes))}". Name the classes alike in both, or rename the '
                "column in source.join.",
                settings=["join"],
            )
        for group in unlabelled:
            group.class_name = table_labels[id(group)]
        for group in self._groups:
            for row in self._rows.get(id(group), ()):
                value = split_value(row.values.pop(field, None))
                if value not in ("", group.class_name):
                    row.values[f"metadata_{field}"] = value
        self.columns.remove(field)
        self._listing.label_in_ids = False

    def _rows_with_samples(
        self, join: JoinSettings, table: SourceFile, split: str | None, by_value: dict[str, list[FileGroup]]
    ) -> Iterator[tuple[str, FileGroup, JoinedRow]]:
        """Yield each row of a table with the sample that it belongs to, as (the row's place in words, sample, row).

        A row finds its samples through an earlier table's ids (`join.to`, looked up in `by_value`), through a folder's
        name (`join.folders`), or through the files that it names. A row that finds none becomes a remark.
        """
        remarks = self._listing.remarks
        number = 0
        file_columns = [name.lower() for name in _columns_of(join)]
        part = PathPattern(join.part) if join.part else None
        # A list of the classes' names is reached from many files, and may have rows that no file uses.
        is_lookup = any(len(groups) > 1 for groups in by_value.values())
        for row in rows_of(table, join, self._settings):
            if isinstance(row, dict | BadRow):
                number += 1
            place = f"{table.name}, row {number}"
            if not isinstance(row, dict):
                remarks.append(_remark_for(row, place))
                continue
            if self._on_row:
                self._on_row(join, table, row)
            cells = {field: key_in(cell, part) for field, cell in _take_file_cells(row, file_columns).items()}
            if not cells:
                remarks.append(Reject(place, "it names no file"))
            elif join.to:
                value = split_value(next(iter(cells.values())))
                if value in by_value:
                    yield from ((place, group, JoinedRow(row, {})) for group in by_value[value])
                elif is_lookup:
                    remarks.append(Skip(place, "a row that no file uses"))
                else:
                    remarks.append(_unmatched_row(table, value, []))
            elif join.folders:
                cell = next(iter(cells.values()))
                groups = {id(group): group for group in map(self._owners.__getitem__, self._index.find_in_folder(cell))}
                yield from ((place, group, JoinedRow(dict(row), {})) for group in groups.values())
                if not groups:
                    remarks.append(_unmatched_row(table, str(cell), []))
            elif self._private and any(self._is_private(str(cell), table) for cell in cells.values()):
                remarks.append(Reject(place, PRIVATE_MEDIA))
            else:
                files = self._files_named(cells, table, split)
                if not files:
                    continue
                first_field = next(iter(files))
                group = files.pop(first_field)
                # A row may name both a photo and the mask that the patterns have already given it.
                other_files = {
                    field: other for field, other in files.items() if other is not group or len(group.files) == 1
                }
                # Where a row names several files, the sample's own file also takes its field from its column.
                names_several_files = len(other_files) == len(files) and (
                    len(file_columns) > 1 or bool(files) or first_field.endswith("_0")
                )
                own_field = first_field if names_several_files else ""
                yield place, group, JoinedRow(row, other_files, own_field)

    def _files_named(self, cells: dict[str, Any], table: SourceFile, split: str | None) -> dict[str, FileGroup]:
        """Return the sample that each cell names, by the cell's field. A sample of media wins over any other.

        If a cell names no sample or several, reject the row and return an empty dict.
        """
        files: dict[str, FileGroup] = {}
        for field, cell in cells.items():
            owners = map(self._owners.__getitem__, self._index.find(cell, table.name, split))
            candidates = list({id(group): group for group in owners}.values())
            candidates = [group for group in candidates if group.media] or candidates
            if len(candidates) != 1:
                self._listing.remarks.append(_unmatched_row(table, str(cell), candidates))
                return {}
            files[field] = candidates[0]
        return files

    def _is_private(self, cell: str, table: SourceFile) -> bool:
        """Tell whether a cell's path, from the table's folder or the source's, leads to a private file or folder."""
        for folder in (posixpath.dirname(table.name), ""):
            parts = plain_path(posixpath.join(folder, plain_path(cell))).split("/")
            if not self._private.isdisjoint("/".join(parts[:end]) for end in range(1, len(parts) + 1)):
                return True
        return False

    def _merge(self, group_id: int, rows: list[JoinedRow], join: JoinSettings, table: SourceFile) -> None:
        """Combine a sample's new rows with those that earlier joins gave it, in the pairs that `paired` makes.

        Where both have a column with different values, the new one gets the table's stem in front of its name.
        """
        earlier_rows = self._rows.get(group_id) or [JoinedRow({}, {})]
        pairs = paired(earlier_rows, rows, join)
        if pairs is None:
            raise UsageError(
                f"{table.name} and another table both have several rows for one file, so a row cannot be a sample. "
                "In source.join, give one of them a `field` that lists a file's rows.",
                settings=["join"],
            )
        stem = split_extension(posixpath.basename(table.name))[0]
        self._rows[group_id] = merged = []
        for old_row, new_row in pairs:
            values = dict(old_row.values)
            for name, value in new_row.values.items():
                clashes = name in old_row.values and unspooled(old_row.values[name]) != unspooled(value)
                field = f"{stem}_{name}" if clashes else name
                values[field] = value
            self.columns.update(values)
            merged.append(JoinedRow(values, old_row.files | new_row.files, old_row.field or new_row.field))

    def _put_in_split(self, group: FileGroup, split: str | None, table: SourceFile) -> None:
        """Put a sample in the split that a table gives, if it gives one.

        Raise if another table gave a different one.
        """
        if split and group.split not in (None, split) and not self._settings.split:
            raise UsageError(
                f"{table.name} puts {group.own_file_id} in the split {split}, and another table in {group.split}. "
                "A file has one split: mend the tables, or choose between them in source.join.",
                settings=["join"],
            )
        group.split = split or group.split

    def _split_by_column(self) -> None:
        """Give the samples their splits from `source.split_column`, or else from a joined column named `split`.

        A column that was not asked for is used only if no table's name has given splits, and its values look like
        splits. Raise if one file's rows name different splits.
        """
        stated_column = self._settings.split_column
        if stated_column and stated_column not in self.columns:
            raise UsageError(
                f'The joined tables have no column "{stated_column}". Change source.split_column.',
                settings=["split_column"],
            )
        column = stated_column or next((name for name in sorted(self.columns) if name.lower() == "split"), None)
        if (
            stated_column is False
            or column is None
            or (not stated_column and any(group.split for group in self._groups))
        ):
            return
        values_by_sample = {
            group_id: {split_value(row.values.get(column)) for row in rows} for group_id, rows in self._rows.items()
        }
        splits = splits_of_values(set().union(*values_by_sample.values()), self._settings)
        if splits is None or any(len(sample_values) > 1 for sample_values in values_by_sample.values()):
            if stated_column or splits:
                raise UsageError(
                    f'The column "{column}" does not give each file one split, named with letters, digits, `_`, `.` '
                    "and `-`. Mend it, or set source.split_column to false.",
                    settings=["split_column"],
                )
            return
        for group in self._groups:
            group.split = splits.get(min(values_by_sample.get(id(group), [""])))
        self._listing.joined.append(f'splits from the column "{column}"')


def _remark_for(row: BadRow | SkippedRow | RowWarning, place: str) -> Reject | Skip | Notice:
    """Return the remark that counts a bad row, a skipped line or a warning at this place in a table."""
    if isinstance(row, BadRow):
        return Reject(place, row.reason)
    if isinstance(row, SkippedRow):
        return Skip(place, row.rule)
    return Notice(place, row.topic)


def _join_in_words(join: JoinSettings, tables: list[SourceFile], rows_of_samples: Iterable[list[JoinedRow]]) -> str:
    """Return the summary's words for a finished join, such as `boxes.csv by file_name as boxes`."""
    text = tables[0].name
    if len(tables) > 1:
        text += f" and {len(tables) - 1:,} more"
    text += f" by {' and '.join(_columns_of(join))}"
    if join.field:
        text += f" as {join.field}"
    elif any(len(rows) > 1 for rows in rows_of_samples):
        text += ", a sample for each row"
    return text


def _columns_of(join: JoinSettings) -> list[str]:
    """Return the columns by which a join's rows name their files, as a list."""
    return [join.column] if isinstance(join.column, str) else join.column or []


def _take_file_cells(row: dict[str, Any], file_columns: list[str]) -> dict[str, Any]:
    """Return a row's non-empty cells that name files, by the field that each file goes in.

    `file_columns` are in lower case. A column that does nothing but name files is removed from the row: one called
    `file_name` or the like, or one of several. A cell that holds a list gives `FIELD_0`, `FIELD_1` and so on.
    """
    columns = {name.lower(): name for name in row}
    cells: dict[str, Any] = {}
    for column in filter(None, map(columns.get, file_columns)):
        name_match = NAME_COLUMN.fullmatch(column)
        value = row.pop(column) if name_match or len(file_columns) > 1 else row[column]
        field = (name_match[1] or "file") if name_match else column
        if isinstance(value, list):
            cells |= {f"{field}_{number}": cell for number, cell in enumerate(value) if split_value(cell)}
        elif split_value(value):
            cells[field] = value
    return cells


def _unmatched_row(table: SourceFile, cell: str, candidates: list[FileGroup]) -> Reject:
    """Return the reject for a row whose cell names no sample, or names the several `candidates`."""
    path = plain_path(posixpath.join(posixpath.dirname(table.name), plain_path(cell.partition("?")[0])))
    # The reason goes into the archive, and a full path would tell of another machine.
    key = posixpath.basename(path) if path[0] == "/" else path
    if not candidates:
        return Reject(key, NO_FILE)
    return Reject(
        key, f"a row of metadata names {len(candidates):,} files, such as {candidates[0].key} and {candidates[1].key}"
    )
