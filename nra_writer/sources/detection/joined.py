"""Gathers a source's joins, and proposes what their lists say of the splits."""

import re
from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from nra_writer.formats import split_extension
from nra_writer.manifest.source import JoinSettings, SourceSettings
from nra_writer.sources.detection.candidate import Candidate
from nra_writer.sources.detection.joins import JoinFinder, first_rows
from nra_writer.sources.detection.survey import Family, Survey, files_of
from nra_writer.sources.discovery.splits import splits_of_lists
from nra_writer.sources.files import SourceFile
from nra_writer.sources.folder.join import named_by

# What the numbers in a list of splits may stand for. CelebA means the first, and CUB the second.
_NUMBERED_SPLITS: tuple[dict[str | int, str | None], ...] = (
    {"0": "train", "1": "validation", "2": "test"},
    {"1": "train", "0": "test"},
    {"0": "train", "1": "test"},
    {"1": "train", "2": "validation", "3": "test"},
)


class Joined(Struct):
    joins: list[JoinSettings] = []
    tables: list[SourceFile] = []
    # The files that hold a joined table again in another format, by their names.
    repeating: dict[str, SourceFile] = {}
    # The files that are neither samples nor joined.
    unclaimed: list[SourceFile] = []
    # A table in which several columns could name the files, with those columns.
    in_doubt: dict[str, list[str]] = {}
    # A list whose column `split` holds numbers, with those that its first rows have.
    numbered_splits: tuple[str, set[str]] | None = None
    # The evidence that rows do not tell their files apart.
    ambiguity: str = ""

    def applied_to(self, candidate: Candidate, *, has_splits: bool) -> Iterator[Candidate]:
        """Give the candidate with these joins, once for each thing that they could mean."""
        if not self.joins:
            yield candidate
            return
        candidate = candidate.with_settings(join=self.joins).doubted(self.ambiguity)
        splits = {join.split for join in self.joins} | set(splits_of_lists([one.name for one in self.tables]).values())
        splits.discard(None)
        # Where lists name only what is held out, the rest is for training.
        if not has_splits and not candidate.layout and splits and splits <= {"validation", "test"}:
            candidate = candidate.with_settings(rest_split=candidate.settings.rest_split or "train")
        if self.in_doubt:
            table, columns = next(iter(self.in_doubt.items()))
            doubt = f'{table} could name the files in its column "{columns[0]}" or in "{columns[1]}"'
            for column in columns[:3]:
                joins = [replace(one, column=column) if one.column == columns[0] else one for one in self.joins]
                yield candidate.with_settings(join=joins).doubted(doubt)
        elif self.numbered_splits:
            table, numbers = self.numbered_splits
            doubt = f"{table} gives the splits as numbers, and does not say which is which"
            for values in _NUMBERED_SPLITS:
                if numbers <= values.keys():
                    yield candidate.with_settings(split_values=values).doubted(doubt)
            yield candidate.with_settings(split_column=False).doubted(doubt)
        else:
            yield candidate


def join_tables(
    survey: Survey,
    stated: list[JoinSettings],
    tables: list[SourceFile],
    samples: list[Family],
    *,
    are_folders: bool = False,
    own: Collection[str] = (),
) -> Joined:
    """Complete the `stated` joins, and add those of the `tables` that name samples, or their folders."""
    if not stated and not tables:
        return Joined()
    files, settings = survey.found.files, survey.settings
    names = {file.name for file in tables} | {file.name for join in stated for file in named_by(join, files)}
    described = [file for file in files_of(samples) if file.name not in names]
    finder = JoinFinder(described, settings, folders=are_folders, own=own)
    joins = []
    for join in stated:
        its_finder = JoinFinder(described, settings, folders=True) if join.folders else finder
        joins.append(its_finder.completed(join, named_by(join, files)[0]))
    found = finder.joins_of(tables)
    # Beside documents, a table that names a few of them is a list of statistics or of examples.
    if any(family.media for family in samples) or finder.name_most(found, tables):
        joins += found
    # A split's list may name whole folders, as it does videos. Any other such list only names the classes.
    splits = splits_of_lists([table.name for table in tables])
    if not joins and (lists := [table for table in tables if splits[table.name]]):
        joins = JoinFinder(described, settings, folders=True).joins_of(lists)
    taken = {file.name: file for join in joins for file in named_by(join, files)}
    stems = {split_extension(name)[0] for name in taken}
    repeating = {one.name: one for one in tables if one.name not in taken and split_extension(one.name)[0] in stems}
    numbered = _numbered_splits(joins, files, settings)
    joined = Joined(joins, list(taken.values()), repeating, in_doubt=finder.in_doubt, numbered_splits=numbered)
    for join in joins[len(stated) :] if own else ():
        table = named_by(join, files)[0]
        joined.ambiguity = joined.ambiguity or finder.ambiguity(join, table, splits.get(table.name))
    return joined


def _numbered_splits(
    joins: list[JoinSettings], files: list[SourceFile], settings: SourceSettings
) -> tuple[str, set[str]] | None:
    if settings.split_values or settings.split or settings.split_column is not None:
        return None
    for join in joins:
        if "split" in (join.columns or ()):
            table = named_by(join, files)[0]
            values = {str(row.get("split")) for row in first_rows(table, join, settings)}
            if all(re.fullmatch(r"\d", value) for value in values):
                return table.name, values
    return None
