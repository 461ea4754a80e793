"""Gives each row of a joined table to the samples whose files it names. The join finds the files."""

import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

from nra_writer.manifest.source import JoinSettings, SourceSettings
from nra_writer.sample import Notice, Reject, Skip
from nra_writer.sources.discovery.path_patterns import ID, PathPattern
from nra_writer.sources.files import SourceFile
from nra_writer.sources.folder.groups import FileGroup
from nra_writer.sources.folder.joined_rows import JoinedRow
from nra_writer.sources.join import Join, NoFileError, PrivateFileError
from nra_writer.sources.join.file_index import plain_path
from nra_writer.sources.table.joined_tables import rows_of
from nra_writer.sources.table.rows import BadRow, RowWarning, SkippedRow, split_value

NO_FILE = "a row of metadata names this file, which is not there"
AMBIGUOUS_ROW = "a row of metadata that could mean several files"
_NAMES_SEVERAL = re.compile(r"a row of metadata names [\d,]+ files")
# A column of such a name only names files, so it is not kept. The words before `file_name` are the files' field.
NAME_COLUMN = re.compile(r"(?:(.+?)[_ ])?file[_ ]?name(s?)", re.IGNORECASE)
# A function that is shown each row of a joined table, with the row's join and its file.
OnRow = Callable[[JoinSettings, SourceFile, dict[str, Any]], None]


def lacks_its_file(remark: Reject | Skip | Notice) -> TypeGuard[Reject]:
    """Tell whether a remark rejects a table's row because it names a file that is not there, or could mean several."""
    return isinstance(remark, Reject) and (remark.reason == NO_FILE or bool(_NAMES_SEVERAL.match(remark.reason)))


def key_in(cell: Any, part: PathPattern | None) -> Any:
    """Return the text that names a file: the `{id}` of the cell if the pattern `part` matches, or else the cell."""
    parts = part.match(str(cell).strip()) if part else None
    return parts.get(ID, cell) if parts else cell


def as_skipped(reject: Reject) -> Skip:
    """Return the remark by which a `partial` join skips a row that lacks its file."""
    return Skip(reject.key, NO_FILE if reject.reason == NO_FILE else AMBIGUOUS_ROW)


class RowMatcher:
    """Matches rows to these samples, and adds a remark for each row that it cannot match."""

    def __init__(
        self,
        groups: list[FileGroup],
        settings: SourceSettings,
        remarks: list[Reject | Skip | Notice],
        on_row: OnRow | None,
    ) -> None:
        self._settings = settings
        self._remarks = remarks
        self._on_row = on_row
        # The sample that each file belongs to, by the file's name.
        self._owners = {file.name: group for group in groups for _, _, _, file in group.files}
        self._join = Join((file for group in groups for _, _, _, file in group.files), remarks)

    def rows_with_samples(
        self, join: JoinSettings, table: SourceFile, split: str | None, by_value: dict[str, list[FileGroup]]
    ) -> Iterator[tuple[str, FileGroup, JoinedRow]]:
        """Yield each row of a table with the sample that it belongs to, as (the row's place in words, sample, row).

        A row finds its samples through an earlier table's ids (`join.to`, looked up in `by_value`), through a folder's
        name (`join.folders`), or through the files that it names. A row that finds none becomes a remark.
        """
        remarks = self._remarks
        number = 0
        file_columns = [name.lower() for name in columns_of(join)]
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
                groups = self._owners_of(self._join.files_in_folder(cell))
                yield from ((place, group, JoinedRow(dict(row), {})) for group in groups)
                if not groups:
                    remarks.append(_unmatched_row(table, str(cell), []))
            else:
                files = self._samples_named(cells, table, split, place)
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

    def _samples_named(
        self, cells: dict[str, Any], table: SourceFile, split: str | None, place: str
    ) -> dict[str, FileGroup]:
        """Return the sample that each cell names, by the cell's field. A sample of media wins over any other.

        If a cell names no sample or several, reject the row at `place`, and return an empty dict.
        """
        files: dict[str, FileGroup] = {}
        for field, cell in cells.items():
            try:
                candidates = self._owners_of(self._join.files_named(cell, table, split))
            except PrivateFileError as error:
                self._remarks.append(Reject(place, str(error)))
                return {}
            except NoFileError:
                candidates = []
            candidates = [group for group in candidates if group.media] or candidates
            if len(candidates) != 1:
                self._remarks.append(_unmatched_row(table, str(cell), candidates))
                return {}
            files[field] = candidates[0]
        return files

    def _owners_of(self, files: list[SourceFile]) -> list[FileGroup]:
        """Return the samples that hold these files, each once."""
        owners = (self._owners[file.name] for file in files)
        return list({id(group): group for group in owners}.values())


def _remark_for(row: BadRow | SkippedRow | RowWarning, place: str) -> Reject | Skip | Notice:
    """Return the remark that counts a bad row, a skipped line or a warning at this place in a table."""
    if isinstance(row, BadRow):
        return Reject(place, row.reason)
    if isinstance(row, SkippedRow):
        return Skip(place, row.rule)
    return Notice(place, row.topic)


def columns_of(join: JoinSettings) -> list[str]:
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
