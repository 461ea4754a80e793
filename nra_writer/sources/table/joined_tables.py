"""Finds and reads the tables that `source.join` names."""

from collections.abc import Iterator

from msgspec.structs import replace

from nra_reader.errors import UsageError
from nra_writer.formats import is_documentation
from nra_writer.manifest.source import JoinSettings, SourceSettings
from nra_writer.sources.discovery.patterns import expand_braces, matcher
from nra_writer.sources.files import SourceFile, local_copy
from nra_writer.sources.table.reader import open_table
from nra_writer.sources.table.rows import Row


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
