"""Makes a sample's files and values from the row of a table that was joined to it."""

from itertools import product
from typing import Any, NamedTuple

from msgspec.structs import replace

from nra_writer.formats import split_extension
from nra_writer.manifest.source import JoinSettings
from nra_writer.sources.column_types import Converter
from nra_writer.sources.files import SourceFile
from nra_writer.sources.folder.groups import FileGroup
from nra_writer.sources.folder.spool import SpooledRows
from nra_writer.sources.table.rows import split_value


class JoinedRow(NamedTuple):
    """One row of a table: its values, and the files that it names beside the sample's own, by their fields."""

    values: dict[str, Any]
    files: dict[str, FileGroup]
    # The field of the sample's own file, where a row names several.
    field: str = ""


def unspooled(value: Any) -> Any:
    """Return a value as it is, or the list of rows that a SpooledRows stands for."""
    return value.rows() if isinstance(value, SpooledRows) else value


def paired(
    earlier: list[JoinedRow], new: list[JoinedRow], join: JoinSettings
) -> list[tuple[JoinedRow, JoinedRow]] | None:
    """Pair the rows that a file has with those of one more join. Return None if it is unclear which go together.

    Where the join refers to ids that tell the earlier rows apart, as a recording's utterances have, each row takes the
    one with its own id. Otherwise one side must be a single row, which goes with all of the other side.
    """
    earlier_ids = [split_value(row.values.get(join.to or "")) for row in earlier]
    if join.to and isinstance(join.column, str) and not join.field and len(set(earlier_ids)) > 1:
        by_id = {split_value(row.values.get(join.column)): row for row in new}
        if len(by_id) == len(new) and "" not in by_id:
            no_row = JoinedRow({}, {})
            return [(row, by_id.get(row_id, no_row)) for row, row_id in zip(earlier, earlier_ids, strict=True)]
    return None if len(earlier) > 1 and len(new) > 1 else list(product(earlier, new))


def values_with_row(sample: FileGroup, row: JoinedRow, converters: dict[str, Converter]) -> dict[str, Any]:
    """Return a sample's plain values: the parts of its path and its row's cells, converted to their stated types.

    The files' fields keep their names, so a column `text` beside a caption file becomes `metadata_text`.
    """
    reserved_names = {field or "file" for field, _, _, _ in sample.files} | {"__key__"}
    values = {}
    for name, value in ((sample.parts or {}) | row.values).items():
        value = unspooled(value)
        if value is not None and name in converters:
            value = converters[name](value)
        if name in reserved_names:
            name = f"metadata_{name}"
        values[name] = value
    return values


def sample_with_row(group: FileGroup, key: str, row: JoinedRow, file_ids: set[str]) -> FileGroup:
    """Return a copy of a sample under `key`, with its own files and those that its row names.

    `file_ids` holds the ids in use, and gains the new ones. A file that several samples hold needs another id in each.
    """
    files: list[tuple[str, str, str, SourceFile]] = []
    for row_field, named_group in [(row.field, group), *row.files.items()]:
        for number, (own_field, kind, file_id, file) in enumerate(named_group.files):
            if not row_field:
                field = own_field
            elif number:
                field = f"{row_field}_{own_field}"
            else:
                field = row_field
            # A file keeps its id in the first sample of its own group, unless the row names that file twice.
            keeps_its_id = named_group is group and key == group.key and not (files and files[0][2] == file_id)
            if not keeps_its_id and file_id in file_ids:
                extension = split_extension(file.name)[1] or "bin"
                file_id = f"{key}.{field}.{extension}" if files else f"{key}.{extension}"
            file_ids.add(file_id)
            files.append((field, kind, file_id, file))
    return replace(group, key=key, files=files, size=sum(file.size for _, _, _, file in files))
