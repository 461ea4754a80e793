"""Makes samples of files and the rows that are joined to them: their fields, their classes and their splits."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import IO, NamedTuple

from msgspec.structs import replace

from nra_reader.errors import UsageError
from nra_writer.formats import split_extension
from nra_writer.manifest.source import JoinSettings, SourceSettings
from nra_writer.sample import Notice, Reject
from nra_writer.sources.base import Listing
from nra_writer.sources.column_types import converters_for, label_converter
from nra_writer.sources.discovery.splits import splits_of_lists, splits_of_values
from nra_writer.sources.files import SourceFile
from nra_writer.sources.folder.groups import FileGroup, packed
from nra_writer.sources.folder.joined_rows import JoinedRow, paired, sample_with_row, unspooled, values_with_row
from nra_writer.sources.folder.row_matching import OnRow, RowMatcher, as_skipped, columns_of, lacks_its_file
from nra_writer.sources.folder.spool import SpooledRows
from nra_writer.sources.table.rows import split_value


class _EarlierRow(NamedTuple):
    """The cells of a joined row that a later join's `to` refers to, and the sample that the row went to."""

    cells: dict[str, str]
    group: FileGroup


class JoinedSamples:
    """Gathers the rows of tables for the samples whose files they name. Call `add_all`, and then `samples`."""

    def __init__(
        self,
        groups: list[FileGroup],
        settings: SourceSettings,
        listing: Listing,
        spool: IO[bytes],
        on_row: OnRow | None = None,
    ) -> None:
        self._matcher = RowMatcher(groups, settings, listing.remarks, on_row)
        self._spool = spool
        # The names of all the fields that the joined rows give.
        self.columns: set[str] = set()
        self._groups = groups
        self._settings = settings
        self._listing = listing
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
                own_remarks = remarks[first:]
                remarks[first:] = [as_skipped(remark) if lacks_its_file(remark) else remark for remark in own_remarks]
        unmatched = next(filter(lacks_its_file, remarks), None)
        if unmatched and not self._rows:
            raise UsageError(
                f"No row of {joins[0][1][0].name} names one file of the source. At {unmatched.key!r}, "
                f"{unmatched.reason}. Change the column in source.join, give it a `part`, or set source.exclude.",
                settings=["join"],
            )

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
            for place, group, row in self._matcher.rows_with_samples(join, table, split, by_value):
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


def _join_in_words(join: JoinSettings, tables: list[SourceFile], rows_of_samples: Iterable[list[JoinedRow]]) -> str:
    """Return the summary's words for a finished join, such as `boxes.csv by file_name as boxes`."""
    text = tables[0].name
    if len(tables) > 1:
        text += f" and {len(tables) - 1:,} more"
    text += f" by {' and '.join(columns_of(join))}"
    if join.field:
        text += f" as {join.field}"
    elif any(len(rows) > 1 for rows in rows_of_samples):
        text += ", a sample for each row"
    return text
