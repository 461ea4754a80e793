"""Spells out a pairing of files and a meaning for the folders as the patterns of `source.files`."""

import re
from collections import defaultdict
from collections.abc import Callable

from nra_writer.formats import field_of
from nra_writer.sources.detection import words
from nra_writer.sources.detection.candidate import glob_inside_braces, one_or_list
from nra_writer.sources.detection.file_sets import Affixes, FileSet, NameMatch
from nra_writer.sources.detection.levels import SPLIT_PART, FolderMeanings
from nra_writer.sources.discovery.path_patterns import ANY_FIELD, FilePatterns, PathPattern, literal
from nra_writer.sources.discovery.splits import splits_among

# These name the parts of patterns, so no field may have one of them as its name.
_PART_NAMES = ("id", "label", "split", "group", "subgroup")
_FIRST_FIELDS = ("annotations", "mask", "instance_mask")
PatternsByField = dict[str, str | list[str]]


class PatternWriter:
    """Names the fields of a sample's files, and writes each field's patterns, such as `mask: masks/{id}.png`.

    `stated_field` returns the field that the user or a well-known dataset layout gives a file set, or None.
    """

    def __init__(
        self, mains: list[FileSet], matches: list[NameMatch], stated_field: Callable[[FileSet], str | None]
    ) -> None:
        self._mains = mains
        self._matches = matches
        self.companions = [match.companion for match in matches]
        # A main set may match its companions under different affixes. Its id is what the longest of them leave.
        self._longest_affixes: dict[FileSet, Affixes] = {}
        for match in matches:
            longest = self._longest_affixes.get(match.main, Affixes())
            prefix = max(longest.prefix, match.main_affixes.prefix, key=len)
            suffix = max(longest.suffix, match.main_affixes.suffix, key=len)
            self._longest_affixes[match.main] = Affixes(prefix, suffix)
        self._main_field = self._name_main_field()
        self._companion_fields = self._name_companion_fields(stated_field)

    def files_and_split_values(
        self, meanings: FolderMeanings, stem_pattern: str
    ) -> tuple[PatternsByField, dict[str, str | None] | None]:
        """Return source.files, and source.split_values or None if the names of the splits' folders suffice.

        `stem_pattern` stands for a main file's stem: `{id}`, or one such as `{label}.{id}`.
        """
        patterns: defaultdict[str, list[str]] = defaultdict(list)
        for main in self._mains:
            prefix, suffix = self._longest_affixes.get(main, Affixes())
            start = meanings.pattern_of(main.family.folder) + literal(prefix)
            end = literal(suffix) + self._main_extension_pattern(main)
            patterns[self._main_field].append(start + stem_pattern + end)
            if stem_pattern != "{id}" and not _matches_every_file(start + stem_pattern + end, main):
                # Names that have no label, as in a test set, need a plain pattern too.
                patterns[self._main_field].append(start + "{id}" + end)
        split_aliases: dict[str, str] = {}
        named_matches = zip(self._matches, self._companion_fields, strict=True)
        for match, field in sorted(named_matches, key=lambda named: _field_order(*named)):
            folder_pattern = _companion_folder_pattern(match, meanings, split_aliases)
            patterns[field].append(folder_pattern + self._companion_name_pattern(match))
        files = {field: one_or_list(field_patterns) for field, field_patterns in patterns.items()}
        main_patterns = files[self._main_field]
        if isinstance(main_patterns, list):
            files[self._main_field] = main_patterns + self._patterns_against_clashes(main_patterns, meanings)

        if not split_aliases:
            return files, dict(meanings.split_values) or None
        split_folders = {meanings.split_folder(main.family.folder) for main in self._mains} - {""}
        splits = splits_among(split_folders) | meanings.split_values
        splits_of_aliases = {alias: splits[folder] for alias, folder in split_aliases.items() if folder in splits}
        return files, {**splits, **splits_of_aliases}

    def _name_main_field(self) -> str:
        """Return the field of the samples' main files.

        That is the name of their half of a pair, such as `left`, or else their one kind of media, such as `image`.
        Failing both it is ANY_FIELD, under which each file goes in the field of its own kind.
        """
        half_names = set()
        for match in self._matches:
            if match.main.family.media == match.companion.family.media and _are_equal_halves(match):
                half_names.add(_last_as_field([*match.main_folders, *match.main_affixes]))
        if len(half_names) == 1 and half_names.isdisjoint(("", *_PART_NAMES)):
            return half_names.pop()
        media_kinds = {main.family.media for main in self._mains}
        extensions_tell_kind = all(main.family.media == field_of(main.family.files[0].name) for main in self._mains)
        if len(media_kinds) == 1 and extensions_tell_kind:
            return media_kinds.pop() or ANY_FIELD
        return ANY_FIELD

    def _main_extension_pattern(self, main: FileSet) -> str:
        """Return how a main set's pattern ends: in `.*` if its field takes any extension of its kind, else its own."""
        extension = main.family.extension
        if self._main_field in (ANY_FIELD, main.family.media) or not extension:
            return ".*"
        return f".{literal(extension)}"

    def _name_companion_fields(self, stated_field: Callable[[FileSet], str | None]) -> list[str]:
        """Return the field of each match's companions, in the order of the matches.

        Where two folders would give one sample the same field, each is named after its path instead. A name that is
        empty or taken gets the files' extension added, as in `image_png`.
        """
        names = [stated_field(match.companion) or _suggested_field(match) for match in self._matches]
        folders_by_field: defaultdict[tuple[FileSet, str], set[str]] = defaultdict(set)
        for match, name in zip(self._matches, names, strict=True):
            folders_by_field[match.main, name].add(match.companion.family.folder)
        clashing = {name for (_, name), folders in folders_by_field.items() if len(folders) > 1}
        fields = []
        for match, name in zip(self._matches, names, strict=True):
            if name in clashing and not stated_field(match.companion):
                name = "_".join(_last_as_field([folder]) for folder in match.companion_folders)
            main_may_be_text = self._main_field == ANY_FIELD and not match.main.family.media
            is_taken = name in (self._main_field, *_PART_NAMES) or (name == "text" and main_may_be_text)
            if is_taken or not name:
                name = f"{name or 'other'}_{match.companion.family.extension}"
            fields.append(name)
        return fields

    def _companion_name_pattern(self, match: NameMatch) -> str:
        """Return the pattern for the names of a match's companions, without their folder: `{id}_mask.png`.

        `{id}` is what the main set's longest affixes leave of a name. If this match was made under shorter ones, the
        rest of the longest is part of the companions' names, and is added here.
        """
        longest = self._longest_affixes[match.main]
        prefix = match.companion_affixes.prefix + longest.prefix.removeprefix(match.main_affixes.prefix)
        suffix = longest.suffix.removesuffix(match.main_affixes.suffix) + match.companion_affixes.suffix
        pattern = literal(prefix) + "{id}" + literal(suffix)
        if match.companion.several_per_sample:
            pattern += "*"
        if match.companion.family.extension:
            pattern += f".{literal(match.companion.family.extension)}"
        return pattern

    def _patterns_against_clashes(self, main_patterns: list[str], meanings: FolderMeanings) -> list[str]:
        """Return a more exact pattern for each folder of samples that another folder's pattern would take.

        `{split}/images/` would take the class `train/images`, so `{split:train}/{label:images}/` is added to win.
        """
        patterns = FilePatterns({self._main_field: main_patterns})
        exact_patterns = []
        for main in self._mains:
            folder = main.family.folder
            match = patterns.match(main.family.files[0].name)
            if match is None:
                continue
            folder_pattern, _, name_pattern = match.pattern.text.rpartition("/")
            if folder_pattern != meanings.pattern_of(folder).removesuffix("/"):
                pieces = map(_restricted_to, meanings.pieces[folder], main.path)
                exact_patterns.append("".join(f"{piece}/" for piece in pieces if piece) + name_pattern)
        return exact_patterns


def _companion_folder_pattern(match: NameMatch, meanings: FolderMeanings, split_aliases: dict[str, str]) -> str:
    """Return the pattern for the folder of a match's companions, with the same parts as that of its main files.

    Beside `{split}/images/`, `train/masks` becomes `{split}/masks/`. A folder that names the split in other words, as
    `train_masks` does for `train_images`, is added to `split_aliases` with the folder that it stands for.
    """
    main = match.main
    if match.companion.path == main.path:
        return meanings.pattern_of(main.family.folder)
    main_pieces = dict(zip(main.path, meanings.pieces[main.family.folder], strict=True))
    split = meanings.split_folder(main.family.folder)
    split_hints = words.split_hints(split)
    needs_alias = bool(split_hints) and not any(split in name for name in match.companion.path)
    pieces = []
    for name in match.companion.path:
        main_folder = _main_folder_in(name, main)
        if name in main_pieces:
            pieces.append(main_pieces[name])
        elif split and split in name:
            before, _, after = name.partition(split)
            pieces.append(literal(before) + SPLIT_PART + literal(after))
        elif main_folder:
            pieces.append(main_pieces[main_folder] + literal(name.removeprefix(main_folder)))
        elif needs_alias and words.split_hints(name) == split_hints:
            needs_alias = False
            split_aliases[name] = split
            pieces.append(f"{{split:{glob_inside_braces(name)}}}")
        else:
            pieces.append(literal(name))
    return "".join(f"{piece}/" for piece in pieces if piece)


def _main_folder_in(name: str, main: FileSet) -> str:
    """Return the main set's numbered folder if another folder's `name` starts with it: `00041` for `00041_boxes`.

    Return "" if it does not.
    """
    main_folder = main.path[-1] if main.path else ""
    is_numbered = len(main_folder) > 2 and re.search(r"\d", main_folder)
    if is_numbered and re.fullmatch(rf"{re.escape(main_folder)}[-_.]\D+", name):
        return main_folder
    return ""


def _matches_every_file(pattern: str, file_set: FileSet) -> bool:
    match = PathPattern(pattern).match
    return all(match(file.name) is not None for file in file_set.family.files)


def _restricted_to(piece: str, name: str) -> str:
    """Return a pattern's part narrowed to one folder: `{label:cat}` for `{label}`. Any other piece is unchanged."""
    part = re.fullmatch(r"\{(\w+)\}", piece)
    if part is None:
        return piece
    return f"{{{part[1]}:{glob_inside_braces(name)}}}"


def _are_equal_halves(match: NameMatch) -> bool:
    """Tell whether two file sets are named as equals, as `left` and `right` are, and `images` and `masks` not."""
    if any(map(words.suggests_samples, match.main_names)):
        return False
    if any(map(words.suggests_annotations, match.companion_names)):
        return False
    return any(map(words.words_without_splits, match.main_names))


def _suggested_field(match: NameMatch) -> str:
    """Return a field for a match's companions, named after the folder or the affix that sets them apart, or ""."""
    if match.is_sidecar:
        return _sidecar_field(match)
    # Of a folder such as 00041_boxes, only the end is the same for every sample.
    folders = [name.removeprefix(_main_folder_in(name, match.main)) for name in match.companion_folders]
    affixes = list(filter(None, match.companion_affixes))
    # Files that a marker such as `_mask` sets apart from others of their folder are named after that marker.
    has_marker = bool(match.companion.marker)
    names = affixes if has_marker and affixes else folders + affixes
    for name in names:
        if words.suggests_annotations(name):
            return words.field_named_after(name)
    folders_with_words = [name for name in folders if words.words_without_splits(name)]
    if folders_with_words and not has_marker:
        return _last_as_field(folders_with_words)
    return _last_as_field(names)


def _sidecar_field(match: NameMatch) -> str:
    """Return the field for companions that differ from their main files only in extension: `text` for 1.txt."""
    companion = match.companion.family
    if companion.media and companion.media != match.main.family.media:
        return companion.media
    # Only a mask's own field keeps its pixels from being blended.
    if companion.media == "image" and companion.extension == "png":
        return "mask"
    return {"txt": "text", "label": "labels"}.get(companion.extension, companion.extension)


def _last_as_field(names: list[str]) -> str:
    """Return the last of these names that is not empty, as a field's name. It keeps a number, as `x2` needs."""
    name = next(filter(None, reversed(names)), "")
    if re.search(r"\d", name) and not words.split_hints(name):
        return re.sub(r"\W+", "_", name.lower()).strip("_")
    return words.field_named_after(name)


def _field_order(match: NameMatch, field: str) -> tuple[int, int, str]:
    """Return the sort key of a companion's field: first sidecars, then masks and other annotations, then the rest."""
    if match.is_sidecar:
        return 0, 0, match.companion.family.extension
    if field in _FIRST_FIELDS:
        return 1, _FIRST_FIELDS.index(field), field
    if words.suggests_annotations(field):
        return 2, 0, field
    return 3, 0, field
