"""Proposes readings in which a file is a sample, with the other files and the rows that belong to it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec.structs import replace

from nra_reader.errors import UsageError
from nra_writer.formats import inner_extension, split_extension
from nra_writer.manifest.source import JoinSettings
from nra_writer.sources.detection import words
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate
from nra_writer.sources.detection.conventions import Convention, convention_of
from nra_writer.sources.detection.file_patterns import PatternWriter
from nra_writer.sources.detection.joined import Joined, join_tables
from nra_writer.sources.detection.joins import METADATA, could_be_joined, stated_joins
from nra_writer.sources.detection.levels import Levels, propose_levels
from nra_writer.sources.detection.name_parts import patterns_of_names
from nra_writer.sources.detection.pairs import Evidence, PairFinder, Pairing, is_sidecar, own_names, shared_file
from nra_writer.sources.detection.sample_folders import propose_sample_folders
from nra_writer.sources.detection.strands import Strand, strands_of
from nra_writer.sources.detection.strays import are_strays, in_odd_splits, likely_samples, outside_the_levels
from nra_writer.sources.detection.survey import (
    MOST_STRAYS,
    Survey,
    count_of,
    files_of,
    spread,
    stem_of,
    without,
)
from nra_writer.sources.discovery.path_patterns import ANY_FIELD, FilePatterns
from nra_writer.sources.discovery.splits import splits_of_lists
from nra_writer.sources.files import SourceFile
from nra_writer.sources.folder.join import named_by

OUTSIDE = "a file outside the folders of the classes and splits: source.unit `file` stores it"
UNPAIRED = "a file in a folder that is no part of the pairs"
_NAMES_LOOKED_AT = 2000


def propose_files(survey: Survey) -> list[Candidate]:
    """Return the likeliest reading first."""
    is_open = survey.settings.join is None and survey.settings.unit != "file"
    by_folder = propose_sample_folders(survey) if is_open else []
    if by_folder and not by_folder[0].doubts:
        return by_folder
    candidates = _Proposer(survey).candidates()
    if by_folder:
        return [*by_folder, *(candidate.doubted(by_folder[0].doubts[0]) for candidate in candidates)]
    return candidates


class _Proposer:
    def __init__(self, survey: Survey) -> None:
        self._survey, settings = survey, survey.settings
        self._stores_all = settings.unit == "file"
        is_open = settings.join is None and not self._stores_all
        has_media = any(family.media for family in survey.families)
        self._convention = convention_of(survey) if is_open and has_media else Convention()
        stated = stated_joins(survey.found.files, settings)
        self._trees = [(join, {file.name for file in named_by(join, survey.files)}) for join in stated if join.tree]
        self._tables = [join for join in stated if join.table] + self._convention.joins
        tables = [file for join in self._tables for file in named_by(join, survey.found.files)]
        families = without(survey.families, [*tables, *self._convention.spare])
        suffixes = [join.suffix for join, _ in self._trees if join.suffix]
        strands = strands_of(families, suffixes)
        in_trees = [strand for strand in strands if self._tree_of(strand)] if self._trees else []
        self._finder = PairFinder(strands, None if is_open else in_trees)

    def candidates(self) -> list[Candidate]:
        certain = self._finder.pairing(Evidence.CERTAIN)
        self._require_trees(certain)
        samples, others = self._samples_among(certain)
        if not samples:
            return []
        joined = self._join(certain, samples, others)
        candidates = list(self._of_pairing(certain, samples, joined))
        if self._survey.settings.label or self._survey.settings.join is not None or self._stores_all:
            return candidates
        if doubt := _folder_without_partners(certain, samples):
            candidates = [
                one.doubted(doubt)
                for one in [candidates[0], *self._as_pairs(certain, samples, joined)[:1], *candidates[1:]]
            ]
        if shared := shared_file(certain.overlaps):
            doubt = f"{shared[0].name} would belong to both {shared[1].name} and {shared[2].name}"
            candidates = [candidate.doubted(doubt) for candidate in candidates]
        among_samples = set(samples)
        likely = [one for one in self._finder.pairing(Evidence.LIKELY).overlaps if one.other in among_samples]
        # Within one folder, a table that gives each file a row says that each is a sample.
        if joined.joins and not shared:
            likely = [one for one in likely if one.main.path != one.other.path]
        if joined.joins and not (likely or shared):
            return candidates
        pairings = [self._finder.pairing(Evidence.POSSIBLE)]
        if likely:
            pairings.insert(0, self._finder.pairing(Evidence.LIKELY))
        new = likely or [overlap for overlap in pairings[0].overlaps if overlap.other in among_samples]
        if not new:
            return candidates
        one, other = next(iter(new[0].pairs.values()))
        doubt = f"{one.name} and {other.name} could be two samples, or belong to one"
        paired = [one.doubted(doubt) for pairing in pairings for one in self._as_pairs(pairing, samples, joined)]
        return [*paired, *(one.doubted(doubt) for one in candidates)] if likely else [*candidates, *paired]

    def _as_pairs(self, pairing: Pairing, samples: list[Strand], joined: Joined) -> list[Candidate]:
        """Return the readings of a pairing that is not certain. Folders that have no part in it are left out."""
        paired = {overlap.main for overlap in pairing.overlaps}
        partners = {overlap.other for overlap in pairing.overlaps}
        # A split may lack its partners, as a test set lacks its targets.
        names = {strand.path[-1] for strand in paired if strand.path}
        mains = [one for one in samples if one in paired or (one not in partners and not names.isdisjoint(one.path))]
        taken = {*mains, *partners}
        rest = files_of(strand.family for strand in samples if strand not in taken)
        candidates = islice(self._of_pairing(pairing, mains or samples, joined), 2)
        return [replace(one, left_out={**one.left_out, UNPAIRED: rest if mains else []}) for one in candidates]

    def _tree_of(self, strand: Strand) -> JoinSettings | None:
        return next((join for join, names in self._trees if strand.family.files[0].name in names), None)

    def _stated_field(self, strand: Strand) -> str | None:
        if join := self._tree_of(strand):
            name = split_extension(words.base_of(str(join.tree).rstrip("/")))[0]
            return join.field or words.field_named_after(name) or "file"
        return next((field for folder, field in self._convention.fields.items() if folder in strand.path), None)

    def _require_trees(self, pairing: Pairing) -> None:
        for join, _ in self._trees:
            if not any(self._tree_of(overlap.other) is join for overlap in pairing.overlaps):
                raise UsageError(
                    f"No file in {join.tree} has the stem of a file outside it. Say in source.files which files belong "
                    "together, or change source.join.",
                    settings=["files", "join"],
                )

    def _samples_among(self, pairing: Pairing) -> tuple[list[Strand], list[Strand]]:
        """Divide the strands that belong to no other into those of samples and the rest."""
        roles = {name for one in pairing.overlaps for name in own_names(one.other, one.main)}
        roles = set(filter(words.names_annotations, roles))
        paired = {overlap.main for overlap in pairing.overlaps}
        # Masks whose photos are all missing are no samples. The reader rejects them.
        free = [
            one for one in pairing.mains if one in paired or (roles.isdisjoint(one.path) and not self._tree_of(one))
        ]
        if self._stores_all:
            samples = [
                strand for strand in free if not all(METADATA.fullmatch(one.name) for one in strand.family.files)
            ]
        else:
            samples = likely_samples(free, has_pairs=bool(paired))
        chosen = set(samples or free)
        return samples or free, [strand for strand in pairing.mains if strand not in chosen]

    def _join(self, pairing: Pairing, samples: list[Strand], others: list[Strand]) -> Joined:
        files = files_of(strand.family for strand in others)
        if self._stores_all:
            tables = [file for file in self._survey.files if METADATA.fullmatch(file.name)]
        elif self._survey.settings.join is None:
            # A list may lie among the samples, with their extension.
            few = [strand.family for strand in samples if not strand.family.media]
            has_media = len(few) < len(samples)
            among = files_of(few) if has_media and count_of(few) <= MOST_STRAYS else []
            tables = [file for file in [*files, *among] if could_be_joined(file.name)]
            tables = [
                file
                for file in tables
                if has_media or inner_extension(file.name) != "txt" or words.seems_to_describe(file.name)
            ]
        else:
            tables = []
        if any(join.split for join in self._convention.joins):
            # The layout's own lists give the splits, and a table that is named like one would contradict them.
            splits = splits_of_lists([table.name for table in tables])
            tables = [table for table in tables if not splits[table.name]]
        described = [strand.family for strand in [*samples, *(overlap.other for overlap in pairing.overlaps)]]
        own = {file.name for strand in samples for file in strand.family.files} if tables else set()
        joined = join_tables(self._survey, self._tables, tables, described, own=own)
        taken = {file.name for file in joined.tables}
        joined.unclaimed = [file for file in files if file.name not in taken and file.name not in joined.repeating]
        return joined

    def _of_pairing(self, pairing: Pairing, samples: list[Strand], joined: Joined) -> Iterator[Candidate]:
        samples = _without(samples, [*joined.tables, *joined.repeating.values()], pairing)
        levels = self._levels(pairing, samples, joined)
        left_out = {**self._survey.strays, UNCLAIMED: joined.unclaimed, **self._spare(joined)}
        outside = [] if self._stores_all else outside_the_levels(samples, levels[0], joined)
        if not outside and not self._stores_all:
            outside = in_odd_splits(samples, levels[0])
        if outside and are_strays(outside, samples):
            samples = [strand for strand in samples if strand not in outside]
            # A list of the classes' folders may lie there too, so the checks look at what is no media.
            left_out[OUTSIDE] = files_of(strand.family for strand in outside if strand.family.media)
            left_out[UNCLAIMED] = [*joined.unclaimed, *files_of(one.family for one in outside if not one.family.media)]
            levels, outside = self._levels(pairing, samples, joined), []
        kept = set(samples)
        overlaps = [overlap for overlap in pairing.overlaps if overlap.main in kept]
        writer = PatternWriter(samples, overlaps, self._stated_field)
        files = files_of(strand.family for strand in samples)
        base = Candidate(self._survey.settings, files, left_out, layout=self._convention.name)
        candidates = [one for meaning in levels for one in self._spelt_out(base, writer, meaning, joined)]
        if outside:
            name = outside[0].family.files[0].name
            doubt = f"{name} lies outside the folders that give the other samples a class or a split"
            yield from (candidate.doubted(doubt) for candidate in candidates[:-1] or candidates)
            apart = set(outside)
            inside = [strand for strand in samples if strand not in apart]
            for candidate in list(self._of_pairing(pairing, inside, joined))[:1]:
                left = {**candidate.left_out, OUTSIDE: files_of(strand.family for strand in outside)}
                yield replace(candidate, left_out=left).doubted(doubt)
            return
        has_labels = joined.joins or overlaps or any(levels[0].has("label", folder) for folder in levels[0].pieces)
        is_settled = has_labels or self._stores_all or self._survey.settings.label is False
        stems = [] if is_settled else _patterns_of_names(samples, files)
        stems = [stem for stem in stems if "{split" not in stem or not levels[0].has("split", samples[0].family.folder)]
        doubt = f"a part of names such as {files[0].name} varies by group, and may be a label" if stems else ""
        for stem in stems:
            yield from (one.doubted(doubt) for one in self._spelt_out(base, writer, levels[0], joined, stem))
        yield from (candidate.doubted(doubt) for candidate in candidates)

    def _spare(self, joined: Joined) -> dict[str, list[SourceFile]]:
        taken = {file.name for file in joined.tables}
        return {
            f"a list that the {self._convention.name} layout does not need": [
                file for file in self._convention.spare if file.name not in taken
            ],
            "a list that only repeats what the folders or another list say": list(joined.repeating.values()),
        }

    def _levels(self, pairing: Pairing, samples: list[Strand], joined: Joined) -> list[Levels]:
        found, settings = self._survey.found, self._survey.settings
        families = [strand.family for strand in samples]
        # Where there is media, a folder of notes makes no class.
        media = [family for family in families if family.media] if self._stores_all else []
        wants_label = "label" if settings.label_names and not joined.joins else None
        label: Any = settings.label if settings.label is False or not joined.joins else None
        levels = propose_levels(
            media or families,
            prefixed=found.prefixed,
            known_classes=[*found.known_classes, *(settings.label_names or ())],
            label=wants_label if label is None else label,
            are_in_splits=any(join.folders for join in joined.joins),
            has_trees=not all(map(is_sidecar, pairing.overlaps)),
            stated_splits=self._convention.splits,
        )
        for meaning in levels:
            meaning.cover(family.folder for family in families)
        return levels

    def _spelt_out(
        self, base: Candidate, writer: PatternWriter, levels: Levels, joined: Joined, stem: str = "{id}"
    ) -> Iterator[Candidate]:
        settings = self._survey.settings
        files, split_values = writer.files(levels, stem)
        class_names = dict(self._convention.class_names)
        for strand in writer.others:
            if (join := self._tree_of(strand)) and join.names:
                class_names[str(self._stated_field(strand))] = join.names
        class_names = {field: names for field, names in class_names.items() if field in files}
        only = files.get(ANY_FIELD) if len(files) == 1 else None
        candidate = base.doubted(levels.doubt).with_settings(
            kind="folder",
            files=only if isinstance(only, str) else files,
            split_values=settings.split_values or split_values,
            class_names=settings.class_names or class_names or None,
            join=False if settings.join is False else None,
        )
        if len(files) > 1:
            # The reader reports a caption whose photo is gone.
            patterns = FilePatterns(files)
            others = [pattern for pattern in patterns.patterns if pattern not in patterns.main]
            unclaimed = [file for file in base.left_out[UNCLAIMED] if not patterns.match(file.name, others)]
            candidate = replace(candidate, left_out={**base.left_out, UNCLAIMED: unclaimed})
        has_splits = any(levels.has("split", folder) for folder in levels.pieces)
        yield from joined.applied_to(candidate, has_splits=has_splits)


def _patterns_of_names(samples: list[Strand], files: list[SourceFile]) -> list[str]:
    """The names in a test set may lack the label that those in the largest folder have."""
    largest = max((strand.family.files for strand in samples), key=len)
    for some in (files, largest):
        if patterns := patterns_of_names([stem_of(file) for file in spread(some, _NAMES_LOOKED_AT)]):
            return patterns
    return []


def _folder_without_partners(pairing: Pairing, samples: list[Strand]) -> str:
    """Return the evidence that a folder beside paired ones holds something else. A whole split may lack partners."""
    trees = [overlap for overlap in pairing.overlaps if overlap.main.path != overlap.other.path]
    paired = {overlap.main.family.folder for overlap in trees}
    parents = {folder.rpartition("/")[0] for folder in paired}
    for strand in samples if trees else ():
        parent, _, name = strand.family.folder.rpartition("/")
        if strand.family.folder not in paired and name and parent in parents and not words.split_words(name):
            return f"{strand.family.folder} has no files such as {trees[0].other.family.files[0].name}, as others have"
    return ""


def _without(strands: list[Strand], files: list[SourceFile], pairing: Pairing) -> list[Strand]:
    names = {file.name for file in files}
    paired = {overlap.main for overlap in pairing.overlaps}
    kept = []
    for strand in strands:
        if strand.family.media or strand in paired or not any(file.name in names for file in strand.family.files):
            kept.append(strand)
        else:
            kept += map(Strand, without([strand.family], files))
    return kept or strands
