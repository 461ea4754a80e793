"""Proposes readings in which a file is a sample, with the other files and the rows that belong to it."""

from collections.abc import Iterator
from itertools import islice

from nra_reader.errors import UsageError
from nra_writer.formats import inner_extension, split_extension
from nra_writer.manifest.source import JoinSettings
from nra_writer.sources.detection import words
from nra_writer.sources.detection.candidate import UNCLAIMED, Candidate
from nra_writer.sources.detection.conventions import Convention, coco_among_stated, convention_of
from nra_writer.sources.detection.file_patterns import PatternWriter
from nra_writer.sources.detection.file_sets import FileSet, count_in_sets, file_sets_of, files_in_sets
from nra_writer.sources.detection.join_columns import METADATA
from nra_writer.sources.detection.joined import Joined, join_tables
from nra_writer.sources.detection.joins import could_be_joined, stated_joins
from nra_writer.sources.detection.levels import FolderMeanings, propose_folder_meanings
from nra_writer.sources.detection.name_parts import patterns_of_stems
from nra_writer.sources.detection.pairs import Evidence, PairFinder, Pairing, companion_of_two_samples
from nra_writer.sources.detection.sample_folders import propose_sample_folders
from nra_writer.sources.detection.strays import are_strays, in_unlikely_splits, likely_samples, outside_the_structure
from nra_writer.sources.detection.survey import MOST_STRAYS, Survey, evenly_spaced, stem_of, without_files
from nra_writer.sources.discovery.path_patterns import ANY_FIELD, FilePatterns
from nra_writer.sources.discovery.splits import splits_of_lists
from nra_writer.sources.files import SourceFile
from nra_writer.sources.table.joined_tables import named_by

_OUTSIDE = "a file outside the folders of the classes and splits: source.unit `file` stores it"
_UNPAIRED = "a file in a folder that is no part of the pairs"
_NAMES_LOOKED_AT = 2000


def propose_files(survey: Survey) -> list[Candidate]:
    """Return the readings in which a file or a folder is one sample, with the likeliest first.

    Where each folder is plainly one sample, that is the only reading. Where that is in doubt, so are all the others.
    """
    by_folder = propose_sample_folders(survey) if _detects_structure(survey) else []
    if by_folder and not by_folder[0].doubts:
        return by_folder
    by_file = _LooseFileProposer(survey).candidates()
    if by_folder:
        return by_folder + _each_with_doubt(by_file, by_folder[0].doubts[0])
    return by_file


def _detects_structure(survey: Survey) -> bool:
    """Tell whether the user has left it to detection which files and tables belong together."""
    return survey.settings.join is None and survey.settings.unit != "file"


class _LooseFileProposer:
    """Proposes readings in four steps: pair the files, pick the samples, join tables, and interpret the folders."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._stores_every_file = survey.settings.unit == "file"
        self._convention = Convention()
        if _detects_structure(survey) and any(family.media for family in survey.families):
            self._convention = convention_of(survey)

        joins = stated_joins(survey.found.files, survey.settings)
        stated_coco = coco_among_stated(survey, joins)
        if stated_coco:
            self._convention = stated_coco
            joins = []
        self._known_table_joins = [join for join in joins if join.table] + self._convention.joins
        # Each of the user's joins of a tree of files, with the names of the files in that tree.
        self._tree_joins: list[tuple[JoinSettings, set[str]]] = []
        for join in joins:
            if join.tree:
                self._tree_joins.append((join, {file.name for file in named_by(join, survey.files)}))

        tables = [file for join in self._known_table_joins for file in named_by(join, survey.found.files)]
        families = without_files(survey.families, [*tables, *self._convention.unneeded])
        file_sets = file_sets_of(families, [join.suffix for join, _ in self._tree_joins if join.suffix])
        stated_companions = None
        if not _detects_structure(survey):
            stated_companions = [file_set for file_set in file_sets if self._tree_join_of(file_set)]
        self._pair_finder = PairFinder(file_sets, stated_companions)

    def candidates(self) -> list[Candidate]:
        """Return the readings that pair only what surely belongs together, and those that pair more, if any may."""
        certain = self._pair_finder.pairing(Evidence.CERTAIN)
        self._require_stated_trees_match(certain)
        samples, non_samples = self._divide_into_samples_and_rest(certain)
        if not samples:
            return []
        joined = self._join_tables(certain, samples, non_samples)
        candidates = list(self._readings_of(certain, samples, joined))
        if self._survey.settings.label or not _detects_structure(self._survey):
            return candidates

        doubt = _evidence_of_unpaired_folder(certain, samples)
        if doubt:
            only_paired = self._readings_of_paired_folders(certain, samples, joined)[:1]
            candidates = _each_with_doubt([candidates[0], *only_paired, *candidates[1:]], doubt)
        conflict = companion_of_two_samples(certain.matches)
        if conflict:
            companion, first_owner, second_owner = conflict
            doubt = f"{companion.name} would belong to both {first_owner.name} and {second_owner.name}"
            candidates = _each_with_doubt(candidates, doubt)
        trusts_tables = bool(joined.joins) and not conflict
        return self._with_uncertain_pairings(candidates, samples, joined, trusts_tables=trusts_tables)

    def _with_uncertain_pairings(
        self, candidates: list[Candidate], samples: list[FileSet], joined: Joined, *, trusts_tables: bool
    ) -> list[Candidate]:
        """Add the readings in which files that `candidates` take as separate samples are the halves of one.

        If such pairs are likely, as for `left/1.png` and `right/1.png`, their readings come first and every reading
        gets a doubt. If they are only possible, theirs come last and the others are unchanged. `trusts_tables` says
        that a joined table shows what the samples are, so that only likely pairs across folders count.
        """
        sample_sets = set(samples)
        likely_pairing = self._pair_finder.pairing(Evidence.LIKELY)
        likely_matches = [match for match in likely_pairing.matches if match.companion in sample_sets]
        if trusts_tables:
            likely_matches = [match for match in likely_matches if match.main.path != match.companion.path]
            if not likely_matches:
                return candidates
        possible_pairing = self._pair_finder.pairing(Evidence.POSSIBLE)
        matches = likely_matches or [match for match in possible_pairing.matches if match.companion in sample_sets]
        if not matches:
            return candidates

        example = next(iter(matches[0].pairs.values()))
        doubt = f"{example.main.name} and {example.companion.name} could be two samples, or belong to one"
        if likely_matches:
            paired = self._readings_of_paired_folders(likely_pairing, samples, joined)
            paired += self._readings_of_paired_folders(possible_pairing, samples, joined)
            return _each_with_doubt(paired + candidates, doubt)
        paired = self._readings_of_paired_folders(possible_pairing, samples, joined)
        return candidates + _each_with_doubt(paired, doubt)

    def _readings_of_paired_folders(self, pairing: Pairing, samples: list[FileSet], joined: Joined) -> list[Candidate]:
        """Return up to two readings of a pairing that leave out the folders which have no part in its pairs."""
        paired_mains = {match.main for match in pairing.matches}
        companions = {match.companion for match in pairing.matches}
        paired_folder_names = {file_set.path[-1] for file_set in paired_mains if file_set.path}
        mains = []
        unpaired = []
        for file_set in samples:
            # A split may lack its companions: `test/input` has no targets, but is named as the paired `train/input` is.
            is_named_alike = not paired_folder_names.isdisjoint(file_set.path)
            if file_set in paired_mains or (is_named_alike and file_set not in companions):
                mains.append(file_set)
            elif file_set not in companions:
                unpaired.append(file_set)
        if not mains:
            mains = samples
            unpaired = []
        unpaired_files = files_in_sets(unpaired)
        candidates = islice(self._readings_of(pairing, mains, joined), 2)
        return [candidate.with_left_out(_UNPAIRED, unpaired_files) for candidate in candidates]

    def _tree_join_of(self, file_set: FileSet) -> JoinSettings | None:
        """Return the user's join whose `tree` holds this file set, or None if none does."""
        for join, names in self._tree_joins:
            if file_set.family.files[0].name in names:
                return join
        return None

    def _stated_field(self, file_set: FileSet) -> str | None:
        """Return the field that the user's join or a well-known dataset layout gives these files, or None."""
        join = self._tree_join_of(file_set)
        if join:
            tree_name = split_extension(words.base_name(str(join.tree).rstrip("/")))[0]
            return join.field or words.field_named_after(tree_name) or "file"
        for folder, field in self._convention.fields.items():
            if folder in file_set.path:
                return field
        return None

    def _require_stated_trees_match(self, pairing: Pairing) -> None:
        """Raise if a tree that the user joins has no file that belongs to a sample."""
        for join, _ in self._tree_joins:
            if not any(self._tree_join_of(match.companion) is join for match in pairing.matches):
                raise UsageError(
                    f"No file in {join.tree} has the stem of a file outside it. Say in source.files which files belong "
                    "together, or change source.join.",
                    settings=["files", "join"],
                )

    def _divide_into_samples_and_rest(self, pairing: Pairing) -> tuple[list[FileSet], list[FileSet]]:
        """Return the pairing's main sets in two lists: those that hold samples, and the rest, such as tables."""
        companion_folders = {name for match in pairing.matches for name in match.companion_folders}
        annotation_folders = set(filter(words.suggests_annotations, companion_folders))
        paired_mains = {match.main for match in pairing.matches}
        eligible = []
        for file_set in pairing.mains:
            # Masks whose photos are all missing are no samples. The reader rejects them.
            are_annotations = not annotation_folders.isdisjoint(file_set.path) or self._tree_join_of(file_set)
            if file_set in paired_mains or not are_annotations:
                eligible.append(file_set)
        if self._stores_every_file:
            samples = [file_set for file_set in eligible if not _holds_only_metadata(file_set)]
        else:
            samples = likely_samples(eligible, has_pairs=bool(paired_mains))
        samples = samples or eligible
        sample_sets = set(samples)
        return samples, [file_set for file_set in pairing.mains if file_set not in sample_sets]

    def _join_tables(self, pairing: Pairing, samples: list[FileSet], non_samples: list[FileSet]) -> Joined:
        """Join the tables that name the samples, and note the other files of `non_samples` as unclaimed."""
        other_files = files_in_sets(non_samples)
        tables = self._possible_tables(samples, other_files)
        if any(join.split for join in self._convention.joins):
            # The well-known layout's own lists give the splits, and a table named like a split would contradict them.
            splits = splits_of_lists([table.name for table in tables])
            tables = [table for table in tables if not splits[table.name]]
        companions = [match.companion for match in pairing.matches]
        families = [file_set.family for file_set in samples + companions]
        main_names = {file.name for file in files_in_sets(samples)} if tables else set()
        joined = join_tables(self._survey, self._known_table_joins, tables, families, main_names=main_names)
        claimed = {file.name for file in joined.tables} | joined.copies.keys()
        joined.unclaimed = [file for file in other_files if file.name not in claimed]
        return joined

    def _possible_tables(self, samples: list[FileSet], other_files: list[SourceFile]) -> list[SourceFile]:
        """Return the files to try as tables that describe the samples. `other_files` are those that are no samples."""
        if self._stores_every_file:
            return [file for file in self._survey.files if METADATA.fullmatch(file.name)]
        if self._survey.settings.join is not None:
            return []
        non_media = [file_set for file_set in samples if not file_set.family.media]
        has_media = len(non_media) < len(samples)
        if has_media and count_in_sets(non_media) <= MOST_STRAYS:
            # A list may lie among the media, and have been taken for a sample.
            other_files = other_files + files_in_sets(non_media)
        tables = [file for file in other_files if could_be_joined(file.name)]
        if has_media:
            return tables
        # Beside documents, a text file is one more document unless its name says otherwise.
        return [
            file for file in tables if inner_extension(file.name) != "txt" or words.seems_to_describe_samples(file.name)
        ]

    def _readings_of(self, pairing: Pairing, samples: list[FileSet], joined: Joined) -> Iterator[Candidate]:
        """Yield a candidate for each thing that the samples' folders and names could mean, under one pairing.

        A few files that lie outside the folders of the classes and splits are left out as strays. If there are more,
        the readings with them and the one without them all get a doubt.
        """
        samples = _without_tables(samples, [*joined.tables, *joined.copies.values()], pairing)
        all_meanings = self._folder_meanings(pairing, samples, joined)
        left_out = {**self._survey.strays, UNCLAIMED: joined.unclaimed, **self._redundant_lists(joined)}
        outside: list[FileSet] = []
        if not self._stores_every_file:
            outside = outside_the_structure(samples, all_meanings[0], has_joins=bool(joined.joins))
            outside = outside or in_unlikely_splits(samples, all_meanings[0])
        if outside and are_strays(outside, samples):
            left_out[_OUTSIDE] = files_in_sets(file_set for file_set in outside if file_set.family.media)
            # A list of the classes' folders may lie there too, so what is no media is left for the checks to look at.
            non_media = files_in_sets(file_set for file_set in outside if not file_set.family.media)
            left_out[UNCLAIMED] = joined.unclaimed + non_media
            samples = _without_sets(samples, outside)
            all_meanings = self._folder_meanings(pairing, samples, joined)
            outside = []

        sample_sets = set(samples)
        matches = [match for match in pairing.matches if match.main in sample_sets]
        writer = PatternWriter(samples, matches, self._stated_field)
        base = Candidate(self._survey.settings, files_in_sets(samples), left_out, layout_name=self._convention.name)
        candidates: list[Candidate] = []
        for meanings in all_meanings:
            candidates += self._with_patterns(base, writer, meanings, joined)

        if outside:
            name = outside[0].family.files[0].name
            doubt = f"{name} lies outside the folders that give the other samples a class or a split"
            # Of several readings, the least likely makes room for the one that leaves those files out.
            yield from _each_with_doubt(candidates[:-1] or candidates, doubt)
            without_outside = list(self._readings_of(pairing, _without_sets(samples, outside), joined))
            for candidate in without_outside[:1]:
                yield candidate.with_left_out(_OUTSIDE, files_in_sets(outside)).with_doubt(doubt)
            return

        likeliest = all_meanings[0]
        has_labels = joined.joins or matches or likeliest.any_has_part("label")
        wants_labels = not self._stores_every_file and self._survey.settings.label is not False
        stem_patterns = []
        if wants_labels and not has_labels:
            stem_patterns = _stem_patterns(samples, base.samples, likeliest)
        doubt = ""
        if stem_patterns:
            doubt = f"a part of names such as {base.samples[0].name} varies by group, and may be a label"
        for stem_pattern in stem_patterns:
            yield from _each_with_doubt(self._with_patterns(base, writer, likeliest, joined, stem_pattern), doubt)
        yield from _each_with_doubt(candidates, doubt)

    def _redundant_lists(self, joined: Joined) -> dict[str, list[SourceFile]]:
        """Return the lists that add nothing to what is joined, by the rule that leaves them out."""
        joined_names = {file.name for file in joined.tables}
        unneeded = [file for file in self._convention.unneeded if file.name not in joined_names]
        return {
            f"a list that the {self._convention.name} layout does not need": unneeded,
            "a list that only repeats what the folders or another list say": list(joined.copies.values()),
        }

    def _folder_meanings(self, pairing: Pairing, samples: list[FileSet], joined: Joined) -> list[FolderMeanings]:
        """Return what the samples' folders could mean, such as splits and classes, with the likeliest first."""
        found = self._survey.found
        settings = self._survey.settings
        families = [file_set.family for file_set in samples]
        deciding_families = families
        if self._stores_every_file:
            # Where there is media, a folder of notes makes no class.
            deciding_families = [family for family in families if family.media] or families
        label = settings.label
        if joined.joins and label is not False:
            # The label's settings may mean a column of a joined table, so they do not say that folders are classes.
            label = None
        elif label is None and settings.label_names:
            label = "label"
        all_meanings = propose_folder_meanings(
            deciding_families,
            prefixed=found.prefixed,
            known_classes=[*found.known_classes, *(settings.label_names or ())],
            label=label,
            lists_name_folders=any(join.folders for join in joined.joins),
            has_companion_folders=not all(match.is_sidecar for match in pairing.matches),
            stated_splits=self._convention.splits,
        )
        for meanings in all_meanings:
            meanings.add_missing(family.folder for family in families)
        return all_meanings

    def _with_patterns(
        self,
        base: Candidate,
        writer: PatternWriter,
        meanings: FolderMeanings,
        joined: Joined,
        stem_pattern: str = "{id}",
    ) -> list[Candidate]:
        """Complete a candidate with the `source.files` for one meaning of the folders, and with the joins.

        There are several results where the joins could mean several things.
        """
        settings = self._survey.settings
        files, split_values = writer.files_and_split_values(meanings, stem_pattern)
        class_names = dict(self._convention.class_names)
        for companion in writer.companions:
            join = self._tree_join_of(companion)
            if join and join.names:
                class_names[str(self._stated_field(companion))] = join.names
        class_names = {field: names for field, names in class_names.items() if field in files}
        # A manifest gives one pattern for any field as a bare string.
        is_one_pattern = len(files) == 1 and isinstance(files.get(ANY_FIELD), str)
        files_setting = files[ANY_FIELD] if is_one_pattern else files
        # The user's trees have become patterns, and the tables are added below. Only `join: false` stays.
        join_setting = False if settings.join is False else None
        candidate = base.with_doubt(meanings.doubt).with_settings(
            kind="folder",
            files=files_setting,
            split_values=settings.split_values or split_values,
            class_names=settings.class_names or class_names or None,
            join=join_setting,
        )
        if len(files) > 1:
            # A caption whose photo is gone is not left out here, so that the reader reports it.
            patterns = FilePatterns(files)
            companion_patterns = [pattern for pattern in patterns.patterns if pattern not in patterns.main]
            unclaimed = [file for file in base.left_out[UNCLAIMED] if not patterns.match(file.name, companion_patterns)]
            candidate = candidate.with_left_out(UNCLAIMED, unclaimed)
        return list(joined.applied_to(candidate, has_split_folders=meanings.any_has_part("split")))


def _each_with_doubt(candidates: list[Candidate], doubt: str) -> list[Candidate]:
    """Return the candidates, each with this evidence against it. An empty `doubt` changes nothing."""
    return [candidate.with_doubt(doubt) for candidate in candidates]


def _holds_only_metadata(file_set: FileSet) -> bool:
    """Tell whether every file of a set is a table with a name such as `metadata.csv`."""
    return all(METADATA.fullmatch(file.name) for file in file_set.family.files)


def _stem_patterns(samples: list[FileSet], files: list[SourceFile], meanings: FolderMeanings) -> list[str]:
    """Return patterns such as `{label}.{id}` that take a label or a split from the stems of the samples' `files`.

    If all files together show none, the largest folder alone is tried, since a test set's names may lack the label.
    """
    largest_folder = max((file_set.family.files for file_set in samples), key=len)
    for examples in (files, largest_folder):
        patterns = patterns_of_stems([stem_of(file) for file in evenly_spaced(examples, _NAMES_LOOKED_AT)])
        if patterns:
            break
    if meanings.has_part("split", samples[0].family.folder):
        # The folders already give the split.
        return [pattern for pattern in patterns if "{split" not in pattern]
    return patterns


def _evidence_of_unpaired_folder(pairing: Pairing, samples: list[FileSet]) -> str:
    """Return a sentence of evidence if a folder of samples lacks the companions that its siblings have, and else "".

    Such a folder may hold something else. A folder that is a split is exempt, since a test set may lack its targets.
    """
    across_folders = [match for match in pairing.matches if match.main.path != match.companion.path]
    if not across_folders:
        return ""
    paired_folders = {match.main.family.folder for match in across_folders}
    parents = set(map(words.folder_of, paired_folders))
    for file_set in samples:
        folder = file_set.family.folder
        parent, _, name = folder.rpartition("/")
        if folder not in paired_folders and name and parent in parents and not words.split_hints(name):
            example = across_folders[0].companion.family.files[0]
            return f"{folder} has no files such as {example.name}, as others have"
    return ""


def _without_sets(file_sets: list[FileSet], unwanted: list[FileSet]) -> list[FileSet]:
    excluded = set(unwanted)
    return [file_set for file_set in file_sets if file_set not in excluded]


def _without_tables(samples: list[FileSet], tables: list[SourceFile], pairing: Pairing) -> list[FileSet]:
    """Return the sets of samples without the files that have turned out to be joined tables.

    Sets of media and sets with companions stay whole. If nothing would be left, all the sets stay whole.
    """
    table_names = {file.name for file in tables}
    paired_mains = {match.main for match in pairing.matches}
    remaining = []
    for file_set in samples:
        family = file_set.family
        if family.media or file_set in paired_mains or not any(file.name in table_names for file in family.files):
            remaining.append(file_set)
        else:
            remaining += map(FileSet, without_files([family], tables))
    return remaining or samples
