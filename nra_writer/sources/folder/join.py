"""Joins the rows of tables to the files that they name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from msgspec.structs import replace

from nra_reader.errors import UsageError
from nra_writer.formats import is_documentation, split_extension
from nra_writer.manifest.source import JoinSettings, SourceSettings
from nra_writer.sample import Notice, Reject, Skip
from nra_writer.sources.base import Listing
from nra_writer.sources.column_types import Converter, converters_for, label_converter
from nra_writer.sources.discovery.file_index import FileIndex, plain_path
from nra_writer.sources.discovery.path_patterns import ID, PathPattern
from nra_writer.sources.discovery.patterns import expand_braces, matcher
from nra_writer.sources.discovery.private import PRIVATE_MEDIA, PRIVATE_RULES
from nra_writer.sources.discovery.splits import splits_of_lists, splits_of_values
from nra_writer.sources.files import SourceFile, local_copy
from nra_writer.sources.folder.groups import FileGroup, packed
from nra_writer.sources.folder.spool import SpooledRows
from nra_writer.sources.table.reader import open_table
from nra_writer.sources.table.rows import BadRow, Row, SkippedRow, split_value

NO_FILE = "a row of metadata names this file, which is not there"
# Such a column only names files, so it is not kept. What stands before the words is the files' field.
NAME_COLUMN = re.compile(r"(?:(.+?)[_ ])?file[_ ]?name(s?)", re.IGNORECASE)


class _Joined(NamedTuple):
    """One row: its values, and the other files that it names, by their fields."""

    values: dict[str, Any]
    files: dict[str, FileGroup]
    # The field of the sample's own file, where a row names several.
    field: str = ""


class _Earlier(NamedTuple):
    """The cells of a table's row that later joins match, with the row's file."""

    cells: dict[str, str]
    group: FileGroup


def named_by(join: JoinSettings, files: list[SourceFile]) -> list[SourceFile]:
    """Return the files that a join's `table` or `tree` names."""
    names = [join.table] if isinstance(join.table, str) else join.table or [join.tree or ""]
    wanted = set(names)
    if len(exact := [file for file in files if file.name in wanted]) == len(wanted):
        return exact
    matches = matcher([glob for name in names for glob in expand_braces(name)], anywhere=True)
    if not (matched := [file for file in files if matches(file.name) and not is_documentation(file.name)]):
        raise UsageError(
            f"No file of the source matches {', '.join(names[:3])}. Change source.join.", settings=["join"]
        )
    return matched


def rows_of(table: SourceFile, join: JoinSettings, settings: SourceSettings, *, whole: bool = True) -> Iterator[Row]:
    path = local_copy(table.downloads[0]) if table.remote and whole and not table.member else None
    own = {key: getattr(join, key) for key in ("records", "columns", "delimiter", "quoted", "header_line")}
    settings = replace(settings, **{key: value for key, value in own.items() if value is not None})
    with open_table(table, path, settings) as opened:
        yield from opened.rows()


def lacks_its_file(remark: Reject | Skip | Notice) -> bool:
    return isinstance(remark, Reject) and remark.reason == NO_FILE


def key_in(cell: Any, part: PathPattern | None) -> Any:
    """Return the part of a cell that names a file."""
    parts = part.match(str(cell).strip()) if part else None
    return parts.get(ID, cell) if parts else cell


class TableJoin:
    """Gives samples the rows that name their files."""

    def __init__(self, groups: list[FileGroup], settings: SourceSettings, listing: Listing, spool: IO[bytes]) -> None:
        self._spool = spool
        self.columns: set[str] = set()
        self._groups, self._settings, self._listing = groups, settings, listing
        self._owners = {entry[3].name: group for group in groups for entry in group.files}
        self._index = FileIndex(self._owners)
        skips = (remark for remark in listing.remarks if isinstance(remark, Skip))
        self._private = {plain_path(skip.key) for skip in skips if skip.rule in PRIVATE_RULES}
        self._rows: dict[int, list[_Joined]] = {}
        self._earlier: defaultdict[str, list[_Earlier]] = defaultdict(list)

    def add_all(self, joins: list[tuple[JoinSettings, list[SourceFile]]]) -> None:
        splits = splits_of_lists([table.name for _, tables in joins for table in tables])
        matched_later = {join.to for join, _ in joins if join.to}
        remarks = self._listing.remarks
        for join, tables in joins:
            first = len(remarks)
            self._add(join, tables, splits, matched_later)
            if join.partial:
                remarks[first:] = [Skip(one.key, NO_FILE) if lacks_its_file(one) else one for one in remarks[first:]]

    def _add(
        self, join: JoinSettings, tables: list[SourceFile], splits: dict[str, str | None], matched_later: set[str]
    ) -> None:
        new: defaultdict[int, list[_Joined]] = defaultdict(list)
        lists: defaultdict[int, SpooledRows] = defaultdict(lambda: SpooledRows(self._spool))
        for table in tables:
            # Such a table lies among its files, and their folders give their splits.
            is_metadata = posixpath.basename(table.name).lower().startswith("metadata.")
            split = join.split or splits[table.name]
            by_value = self._files_by_value(join.to, table) if join.to else {}
            if join.field:
                # An image with no boxes has an empty list.
                lists.update({id(group): lists[id(group)] for groups in by_value.values() for group in groups})
            for place, group, row in self._matched(join, table, split, by_value):
                if join.rest and id(group) in self._rows:
                    continue
                self._put_in_split(group, None if is_metadata else split, table)
                if not join.field:
                    new[id(group)].append(row)
                    if cells := {name: split_value(row.values[name]) for name in matched_later & row.values.keys()}:
                        self._earlier[table.name].append(_Earlier(cells, group))
                    continue
                try:
                    lists[id(group)].add(row.values)
                except ValueError as error:
                    self._listing.remarks.append(Reject(place, str(error)))
        new.update({key: [_Joined({join.field or "": rows}, {})] for key, rows in lists.items()})
        for key, rows in new.items():
            self._merge(key, rows, tables[0])
        several = any(len(rows) > 1 for rows in new.values())
        how = f" as {join.field}" if join.field else ", a sample for each row" if several else ""
        names = tables[0].name + (f" and {len(tables) - 1:,} more" if len(tables) > 1 else "")
        self._listing.joined.append(f"{names} by {' and '.join(_columns_of(join))}{how}")
        if join.names and join.field:
            self._listing.features[join.field] = {"names": join.names}

    def _files_by_value(self, column: str, table: SourceFile) -> dict[str, list[FileGroup]]:
        """Ids count within the nearest earlier rows: those of this table, of its folder, or of any table."""
        folder = posixpath.dirname(table.name)
        in_folder = [name for name in self._earlier if posixpath.dirname(name) == folder]
        for names in ([table.name], in_folder, list(self._earlier)):
            by_value: defaultdict[str, dict[int, FileGroup]] = defaultdict(dict)
            for cells, group in (row for name in names for row in self._earlier.get(name, ())):
                if column in cells:
                    by_value[cells[column]][id(group)] = group
            if by_value:
                return {value: list(groups.values()) for value, groups in by_value.items()}
        return {}

    def samples(self) -> list[FileGroup]:
        settings, remarks = self._settings, self._listing.remarks
        parts = {name for group in self._groups for name in group.parts or ()}
        if missing := [name for name in settings.types or () if name not in self.columns | parts]:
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
        others = {id(other) for rows in self._rows.values() for row in rows for other in row.files.values()}
        ids = {
            entry[2]
            for group in self._groups
            if id(group) in self._rows or id(group) not in others
            for entry in group.files
        }
        keys, kept = {group.key for group in self._groups}, []
        for group in self._groups:
            if id(group) not in self._rows and id(group) not in others:
                remarks.append(Notice(group.key, "a file with no row of metadata"))
                kept.append(replace(group, values=packed(group.parts) if group.parts else None))
            for number, row in enumerate(self._rows.pop(id(group), ()), 1):
                key = group.key if number == 1 else f"{group.key}-row{number}"
                while number > 1 and key in keys:
                    key += "_"
                sample = _with_files(group, key, row, ids)
                try:
                    kept.append(replace(sample, values=packed(_values_of(sample, row, converters))))
                except ValueError as error:
                    remarks.append(Reject(key, f"its row of metadata is bad: {error}"))
        return kept

    def _fill_in_classes(self) -> None:
        """Where paths give some samples a class and tables give the others one, both are one list of classes."""
        field = self._settings.label or "label"
        if field not in self.columns or self._settings.label is False:
            return
        classes = {group.class_name for group in self._groups} - {None}
        of_tables = {
            key: split_value(rows[0].values[field]) for key, rows in self._rows.items() if field in rows[0].values
        }
        lacking = [group for group in self._groups if group.class_name is None and of_tables.get(id(group))]
        if not classes or not lacking or all(id(group) in of_tables for group in self._groups):
            return
        if classes.isdisjoint(of_tables[id(group)] for group in lacking):
            raise UsageError(
                f'The joined tables give labels such as "{of_tables[id(lacking[0])]}", and the paths give others, such '
                f'as "{min(map(str, classes))}". Name the classes alike in both, or rename the column in source.join.',
                settings=["join"],
            )
        for group in lacking:
            group.class_name = of_tables[id(group)]
        for group in self._groups:
            for row in self._rows.get(id(group), ()):
                if (value := split_value(row.values.pop(field, None))) not in ("", group.class_name):
                    row.values[f"metadata_{field}"] = value
        self.columns.remove(field)
        self._listing.label_in_ids = False

    def _matched(
        self, join: JoinSettings, table: SourceFile, split: str | None, by_value: dict[str, list[FileGroup]]
    ) -> Iterator[tuple[str, FileGroup, _Joined]]:
        """Give each row with its place and its file. A row that has no file is counted as a reject."""
        remarks, number = self._listing.remarks, 0
        wanted = [name.lower() for name in _columns_of(join)]
        part = PathPattern(join.part) if join.part else None
        # A list of the classes' names is reached from many files, and may have rows that no file uses.
        is_lookup = any(len(groups) > 1 for groups in by_value.values())
        for row in rows_of(table, join, self._settings):
            number += isinstance(row, dict | BadRow)
            place = f"{table.name}, row {number}"
            if isinstance(row, BadRow):
                remarks.append(Reject(place, row.reason))
            elif not isinstance(row, dict):
                remarks.append(Skip(place, row.rule) if isinstance(row, SkippedRow) else Notice(place, row.topic))
            elif not (cells := {field: key_in(cell, part) for field, cell in _cells(row, wanted).items()}):
                remarks.append(Reject(place, "it names no file"))
            elif join.to:
                value = split_value(next(iter(cells.values())))
                yield from ((place, group, _Joined(row, {})) for group in by_value.get(value, ()))
                if value not in by_value:
                    unused = Skip(place, "a row that no file uses")
                    remarks.append(unused if is_lookup else _unmatched(table, value, []))
            elif join.folders:
                cell = next(iter(cells.values()))
                groups = {id(group): group for group in map(self._owners.__getitem__, self._index.find_in_folder(cell))}
                yield from ((place, group, _Joined(dict(row), {})) for group in groups.values())
                if not groups:
                    remarks.append(_unmatched(table, str(cell), []))
            elif self._private and any(self._is_private(str(cell), table) for cell in cells.values()):
                remarks.append(Reject(place, PRIVATE_MEDIA))
            elif files := self._files_named(cells, table, split):
                first = next(iter(files))
                group = files.pop(first)
                # A row may name both a photo and the mask that the patterns have already given it.
                others = {field: other for field, other in files.items() if other is not group or len(group.files) == 1}
                is_several = len(others) == len(files) and (len(wanted) > 1 or bool(files) or first.endswith("_0"))
                yield place, group, _Joined(row, others, first if is_several else "")

    def _files_named(self, cells: dict[str, Any], table: SourceFile, split: str | None) -> dict[str, FileGroup]:
        """Return the sample that each cell names, or nothing if a cell names none or several."""
        files: dict[str, FileGroup] = {}
        for field, cell in cells.items():
            owners = map(self._owners.__getitem__, self._index.find(cell, table.name, split))
            found = list({id(group): group for group in owners}.values())
            found = [group for group in found if group.media] or found
            if len(found) != 1:
                self._listing.remarks.append(_unmatched(table, str(cell), found))
                return {}
            files[field] = found[0]
        return files

    def _is_private(self, cell: str, table: SourceFile) -> bool:
        """Tell whether a cell's path, from the table's folder or from the source's, leads to what was left out."""
        for folder in (posixpath.dirname(table.name), ""):
            parts = plain_path(posixpath.join(folder, plain_path(cell))).split("/")
            if not self._private.isdisjoint("/".join(parts[:end]) for end in range(1, len(parts) + 1)):
                return True
        return False

    def _merge(self, key: int, rows: list[_Joined], table: SourceFile) -> None:
        earlier = self._rows.get(key) or [_Joined({}, {})]
        if len(earlier) > 1 and len(rows) > 1:
            raise UsageError(
                f"{table.name} and another table both have several rows for one file, so a row cannot be a sample. "
                "In source.join, give one of them a `field` that lists a file's rows.",
                settings=["join"],
            )
        stem = split_extension(posixpath.basename(table.name))[0]
        self._rows[key] = merged = []
        for old in earlier:
            for new in rows:
                values = dict(old.values)
                for name, value in new.values.items():
                    values[
                        f"{stem}_{name}" if name in old.values and _plain(old.values[name]) != _plain(value) else name
                    ] = value
                self.columns.update(values)
                merged.append(_Joined(values, old.files | new.files, old.field or new.field))

    def _put_in_split(self, group: FileGroup, split: str | None, table: SourceFile) -> None:
        if split and group.split not in (None, split) and not self._settings.split:
            raise UsageError(
                f"{table.name} puts {group.files[0][2]} in the split {split}, and another table in {group.split}. "
                "A file has one split: mend the tables, or choose between them in source.join.",
                settings=["join"],
            )
        group.split = split or group.split

    def _split_by_column(self) -> None:
        named = self._settings.split_column
        if named and named not in self.columns:
            raise UsageError(
                f'The joined tables have no column "{named}". Change source.split_column.', settings=["split_column"]
            )
        column = named or next((name for name in sorted(self.columns) if name.lower() == "split"), None)
        if named is False or column is None or (not named and any(group.split for group in self._groups)):
            return
        values = {key: {split_value(row.values.get(column)) for row in rows} for key, rows in self._rows.items()}
        splits = splits_of_values(set().union(*values.values()), self._settings)
        if splits is None or any(len(own) > 1 for own in values.values()):
            if named or splits:
                raise UsageError(
                    f'The column "{column}" does not give each file one split, named with letters, digits, `_`, `.` '
                    "and `-`. Mend it, or set source.split_column to false.",
                    settings=["split_column"],
                )
            return
        for group in self._groups:
            group.split = splits.get(min(values.get(id(group), [""])))
        self._listing.joined.append(f'splits from the column "{column}"')


def _plain(value: Any) -> Any:
    return value.rows() if isinstance(value, SpooledRows) else value


def _values_of(sample: FileGroup, row: _Joined, converters: dict[str, Converter]) -> dict[str, Any]:
    """The files' own fields come first: a column `text` beside a caption file becomes `metadata_text`."""
    taken = {entry[0] or "file" for entry in sample.files} | {"__key__"}
    values = {}
    for name, value in ((sample.parts or {}) | row.values).items():
        value = _plain(value)
        if value is not None and name in converters:
            value = converters[name](value)
        values[f"metadata_{name}" if name in taken else name] = value
    return values


def _columns_of(join: JoinSettings) -> list[str]:
    return [join.column] if isinstance(join.column, str) else join.column or []


def _cells(row: dict[str, Any], wanted: list[str]) -> dict[str, Any]:
    """The cells that name files, by the field for each. Those that only name files are taken out of the row."""
    names = {name.lower(): name for name in row}
    cells: dict[str, Any] = {}
    for column in filter(None, map(names.get, wanted)):
        named = NAME_COLUMN.fullmatch(column)
        value, field = (
            row.pop(column) if named or len(wanted) > 1 else row[column],
            (named[1] or "file") if named else column,
        )
        listed = {f"{field}_{at}": one for at, one in enumerate(value)} if isinstance(value, list) else {field: value}
        cells |= {name: cell for name, cell in listed.items() if split_value(cell)}
    return cells


def _unmatched(table: SourceFile, cell: str, found: list[FileGroup]) -> Reject:
    path = plain_path(posixpath.join(posixpath.dirname(table.name), plain_path(cell.partition("?")[0])))
    # The reason goes into the archive, and a full path would tell of another machine.
    key = posixpath.basename(path) if path[0] == "/" else path
    if not found:
        return Reject(key, NO_FILE)
    return Reject(key, f"a row of metadata names {len(found):,} files, such as {found[0].key} and {found[1].key}")


def _with_files(group: FileGroup, key: str, row: _Joined, ids: set[str]) -> FileGroup:
    """A file that several samples hold is stored once, and has another id in each."""
    files: list[tuple[str, str, str, SourceFile]] = []
    for field, part in [(row.field, group), *row.files.items()]:
        for number, (own_field, kind, file_id, file) in enumerate(part.files):
            name = own_field if not field else f"{field}_{own_field}" if number else field
            if (part is not group or key != group.key or (files and files[0][2] == file_id)) and file_id in ids:
                file_id = f"{key}{f'.{name}' if files else ''}.{split_extension(file.name)[1] or 'bin'}"
            ids.add(file_id)
            files.append((name, kind, file_id, file))
    return replace(group, key=key, files=files, size=sum(entry[3].size for entry in files))
