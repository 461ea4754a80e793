"""Gathers a source's joins, and proposes what their lists say of the splits."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nra_writer.formats import split_extension
from nra_writer.manifest.source import JoinSettings, SourceSettings
from nra_writer.sources.detection.candidate import Candidate
from nra_writer.sources.detection.joins import JoinFinder, first_rows
from nra_writer.sources.detection.survey import Family, Survey, files_of
from nra_writer.sources.discovery.splits import splits_of_lists
from nra_writer.sources.files import SourceFile
from nra_writer.sources.table.joined_tables import named_by

# The numbers in a list of splits may stand for any of these. CelebA means the first, and CUB the second.
_MEANINGS_OF_SPLIT_NUMBERS: tuple[dict[str | int, str | None], ...] = (
    {"0": "train", "1": "validation", "2": "test"},
    {"1": "train", "0": "test"},
    {"0": "train", "1": "test"},
    {"1": "train", "2": "validation", "3": "test"},
)


class NumberedSplits(NamedTuple):
    """A list whose column `split` holds numbers, with the numbers that its first rows have."""

    table: str
    numbers: set[str]


class Joined(Struct):
    """The joins of a source's tables to its samples, and what remains unsure about them."""

    joins: list[JoinSettings] = []
    tables: list[SourceFile] = []
    # The files that hold a joined table again in another format, by their names.
    copies: dict[str, SourceFile] = {}
    # The files that are neither samples nor joined.
    unclaimed: list[SourceFile] = []
    # Each table in which several columns could name the files, with those columns.
    ambiguous_columns: dict[str, list[str]] = {}
    numbered_splits: NumberedSplits | None = None
    # A sentence of evidence that rows do not tell their files apart, or "".
    doubt: str = ""

    def applied_to(self, candidate: Candidate, *, has_split_folders: bool) -> Iterator[Candidate]:
        """Yield the candidate with these joins, once for each thing that they could mean.

        There are several, each with a doubt, if it is unsure which column names the files or what the numbers in a
        column of splits stand for.
        """
        if not self.joins:
            yield candidate
            return
        candidate = candidate.with_settings(join=self.joins).with_doubt(self.doubt)
        # Where lists name only what is held out, the rest is for training.
        if not has_split_folders and not candidate.layout_name and self._list_only_held_out_splits():
            candidate = candidate.with_settings(rest_split=candidate.settings.rest_split or "train")
        if self.ambiguous_columns:
            table, columns = next(iter(self.ambiguous_columns.items()))
            doubt = f'{table} could name the files in its column "{columns[0]}" or in "{columns[1]}"'
            for column in columns[:3]:
                yield candidate.with_settings(join=self._joins_with_column(columns[0], column)).with_doubt(doubt)
        elif self.numbered_splits:
            doubt = f"{self.numbered_splits.table} gives the splits as numbers, and does not say which is which"
            for split_values in _MEANINGS_OF_SPLIT_NUMBERS:
                if self.numbered_splits.numbers <= split_values.keys():
                    yield candidate.with_settings(split_values=split_values).with_doubt(doubt)
            yield candidate.with_settings(split_column=False).with_doubt(doubt)
        else:
            yield candidate

    def _list_only_held_out_splits(self) -> bool:
        """Tell whether the joined tables give splits, and none but `validation` and `test`."""
        splits = {join.split for join in self.joins}
        splits.update(splits_of_lists([table.name for table in self.tables]).values())
        splits.discard(None)
        return bool(splits) and splits <= {"validation", "test"}

    def _joins_with_column(self, old_column: str, new_column: str) -> list[JoinSettings]:
        """Return the joins, with `new_column` naming the files wherever `old_column` does."""
        joins = []
        for join in self.joins:
            if join.column == old_column:
                join = replace(join, column=new_column)
            joins.append(join)
        return joins


def join_tables(
    survey: Survey,
    stated: list[JoinSettings],
    tables: list[SourceFile],
    sample_families: list[Family],
    *,
    samples_are_folders: bool = False,
    main_names: Collection[str] = (),
) -> Joined:
    """Complete the `stated` joins, and add a join for each of the `tables` that names samples or their folders.

    Given `main_names`, the names of the samples' main files, it also notes rows that could mean several samples.
    """
    if not stated and not tables:
        return Joined()
    all_files = survey.found.files
    settings = survey.settings
    table_names = {file.name for file in tables} | {file.name for join in stated for file in named_by(join, all_files)}
    sample_files = [file for file in files_of(sample_families) if file.name not in table_names]
    finder = JoinFinder(sample_files, settings, folders=samples_are_folders, main_names=main_names)
    completed = []
    for join in stated:
        join_finder = JoinFinder(sample_files, settings, folders=True) if join.folders else finder
        completed.append(join_finder.complete_stated(join, named_by(join, all_files)[0]))

    detected = finder.joins_of(tables)
    # Beside documents, a table that names only a few of them is a list of statistics or of examples.
    if not any(family.media for family in sample_families) and not finder.cover_most_samples(detected, tables):
        detected = []
    # A split's list may name whole folders, as it does videos. Any other such list only names the classes.
    splits = splits_of_lists([table.name for table in tables])
    split_lists = [table for table in tables if splits[table.name]]
    if split_lists and not completed and not detected:
        detected = JoinFinder(sample_files, settings, folders=True).joins_of(split_lists)

    joins = completed + detected
    joined_tables = {file.name: file for join in joins for file in named_by(join, all_files)}
    joined = Joined(
        joins,
        list(joined_tables.values()),
        copies=_copies_among(tables, joined_tables),
        ambiguous_columns=finder.ambiguous_columns,
        numbered_splits=_numbered_splits(joins, all_files, settings),
    )
    if main_names:
        for join in detected:
            table = named_by(join, all_files)[0]
            joined.doubt = finder.evidence_of_ambiguous_rows(join, table, splits.get(table.name))
            if joined.doubt:
                break
    return joined


def _copies_among(tables: list[SourceFile], joined_names: Collection[str]) -> dict[str, SourceFile]:
    """Return, by name, the tables that differ from a joined one only in extension, as labels.json from labels.csv."""
    joined_stems = {split_extension(name)[0] for name in joined_names}
    unjoined = [table for table in tables if table.name not in joined_names]
    return {table.name: table for table in unjoined if split_extension(table.name)[0] in joined_stems}


def _numbered_splits(
    joins: list[JoinSettings], files: list[SourceFile], settings: SourceSettings
) -> NumberedSplits | None:
    """Return the first joined list that gives splits as single digits, or None if none does or the user settled it."""
    if settings.split_values or settings.split or settings.split_column is not None:
        return None
    for join in joins:
        if "split" in (join.columns or ()):
            table = named_by(join, files)[0]
            values = {str(row.get("split")) for row in first_rows(table, join, settings)}
            if all(re.fullmatch(r"\d", value) for value in values):
                return NumberedSplits(table.name, values)
    return None
