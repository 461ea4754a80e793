"""Spells out a pairing and a meaning for the folders as the patterns of `source.files`."""

import re
from collections import defaultdict
from collections.abc import Callable

from nra_writer.formats import field_of
from nra_writer.sources.detection import words
from nra_writer.sources.detection.candidate import choice_of, one_or_all
from nra_writer.sources.detection.levels import SPLIT_PART, Levels
from nra_writer.sources.detection.pairs import is_sidecar, own_names
from nra_writer.sources.detection.strands import Affixes, NameMatch, Strand
from nra_writer.sources.discovery.path_patterns import ANY_FIELD, FilePatterns, PathPattern, literal
from nra_writer.sources.discovery.splits import splits_among

_PARTS = ("id", "label", "split", "group", "subgroup")
Files = dict[str, str | list[str]]


class PatternWriter:
    """`stated_field` gives the name that the user or a well-known layout has for a strand, if either has one."""

    def __init__(
        self, mains: list[Strand], overlaps: list[NameMatch], stated_field: Callable[[Strand], str | None]
    ) -> None:
        self._mains, self._overlaps = mains, overlaps
        self.others = [overlap.other for overlap in overlaps]
        self._affixes: dict[Strand, Affixes] = {}
        for overlap in overlaps:
            known = self._affixes.get(overlap.main, Affixes())
            longest = (max(pair, key=len) for pair in zip(known, overlap.main_affixes, strict=True))
            self._affixes[overlap.main] = Affixes(*longest)
        self.main_field = self._name_of_main()
        self._fields = self._names_of_others(stated_field)

    def files(self, levels: Levels, stem: str = "{id}") -> tuple[Files, dict[str, str | None] | None]:
        """Return source.files, and source.split_values where the names of the splits' folders do not suffice."""
        patterns: defaultdict[str, list[str]] = defaultdict(list)
        for strand in self._mains:
            prefix, suffix = self._affixes.get(strand, Affixes())
            start = levels.pattern_of(strand.family.folder) + literal(prefix)
            end = literal(suffix) + self._extension_of_main(strand)
            patterns[self.main_field].append(start + stem + end)
            if stem != "{id}" and not _takes_all(start + stem + end, strand):
                patterns[self.main_field].append(start + "{id}" + end)
        aliases: dict[str, str] = {}
        for overlap, field in sorted(zip(self._overlaps, self._fields, strict=True), key=_order_of_fields):
            patterns[field].append(self._folder_of(overlap, levels, aliases) + self._name_of(overlap))
        files = {field: one_or_all(some) for field, some in patterns.items()}
        self._settle_clashes(files, levels)
        if not aliases:
            return files, dict(levels.split_values) or None
        names = {levels.split_folder(strand.family.folder) for strand in self._mains} - {""}
        splits = splits_among(names) | levels.split_values
        return files, {**splits, **{alias: splits[name] for alias, name in aliases.items() if name in splits}}

    def _name_of_main(self) -> str:
        media = {strand.family.media for strand in self._mains}
        are_named = all(strand.family.media == field_of(strand.family.files[0].name) for strand in self._mains)
        field = media.pop() if len(media) == 1 and are_named else ""
        halves = [one for one in self._overlaps if one.main.family.media == one.other.family.media and _is_half(one)]
        names = {_plain_name([*own_names(one.main, one.other), *one.main_affixes]) for one in halves}
        if len(names) == 1 and names.isdisjoint(("", *_PARTS)):
            return names.pop()
        return field or ANY_FIELD

    def _extension_of_main(self, strand: Strand) -> str:
        takes_its_kind = self.main_field in (ANY_FIELD, strand.family.media)
        return ".*" if takes_its_kind or not strand.family.extension else f".{literal(strand.family.extension)}"

    def _names_of_others(self, stated_field: Callable[[Strand], str | None]) -> list[str]:
        names = [stated_field(overlap.other) or _field_of(overlap) for overlap in self._overlaps]
        folders: defaultdict[tuple[Strand, str], set[str]] = defaultdict(set)
        for overlap, name in zip(self._overlaps, names, strict=True):
            folders[overlap.main, name].add(overlap.other.family.folder)
        shared = {name for (_, name), some in folders.items() if len(some) > 1}
        fields = []
        for overlap, name in zip(self._overlaps, names, strict=True):
            if name in shared and not stated_field(overlap.other):
                name = "_".join(_plain_name([one]) for one in own_names(overlap.other, overlap.main))
            is_taken = name in (self.main_field, *_PARTS) or (
                name == "text" and self.main_field == ANY_FIELD and not overlap.main.family.media
            )
            fields.append(f"{name or 'other'}_{overlap.other.family.extension}" if is_taken or not name else name)
        return fields

    def _folder_of(self, overlap: NameMatch, levels: Levels, aliases: dict[str, str]) -> str:
        main = overlap.main
        if overlap.other.path == main.path:
            return levels.pattern_of(main.family.folder)
        shared = dict(zip(main.path, levels.pieces[main.family.folder], strict=True))
        split = levels.split_folder(main.family.folder)
        # One folder that names the split in other words, as `train_masks` does for `train_images`, stands for it.
        hints = words.split_words(split)
        needs_alias = bool(hints) and not any(split in name for name in overlap.other.path)
        pieces = []
        for name in overlap.other.path:
            if name in shared:
                pieces.append(shared[name])
            elif split and split in name:
                before, _, after = name.partition(split)
                pieces.append(literal(before) + SPLIT_PART + literal(after))
            elif inner := _named_after(name, main):
                before, _, after = name.partition(inner)
                pieces.append(literal(before) + shared[inner] + literal(after))
            elif needs_alias and words.split_words(name) == hints:
                needs_alias = False
                aliases[name] = split
                pieces.append(f"{{split:{choice_of(name)}}}")
            else:
                pieces.append(literal(name))
        return "".join(f"{piece}/" for piece in pieces if piece)

    def _name_of(self, overlap: NameMatch) -> str:
        """The id is what the longest affixes leave of the sample's name, so the rest of those is added here."""
        whole, used, own = self._affixes[overlap.main], overlap.main_affixes, overlap.other_affixes
        prefix = own.prefix + whole.prefix.removeprefix(used.prefix)
        suffix = whole.suffix.removesuffix(used.suffix) + own.suffix
        extension = overlap.other.family.extension
        number = "*" if overlap.other.is_numbered else ""
        return f"{literal(prefix)}{{id}}{literal(suffix)}{number}" + (f".{literal(extension)}" if extension else "")

    def _settle_clashes(self, files: Files, levels: Levels) -> None:
        """Spell out the folders that another folder's pattern would take, as `*/images` does a class `images`."""
        own = files[self.main_field]
        if isinstance(own, str):
            return
        patterns = FilePatterns({self.main_field: own})
        for strand in self._mains:
            folder = strand.family.folder
            match = patterns.match(strand.family.files[0].name)
            expected = levels.pattern_of(folder)
            if match and match.pattern.text.rpartition("/")[0] != expected.removesuffix("/"):
                spelt = map(_spelt_out, levels.pieces[folder], strand.path)
                own.append("".join(f"{piece}/" for piece in spelt if piece) + match.pattern.text.rpartition("/")[2])


def _named_after(name: str, main: Strand) -> str:
    """Return the samples' numbered folder that another folder is named after, as 00041_boxes is after 00041."""
    own = main.path[-1] if main.path else ""
    return own if len(own) > 2 and re.search(r"\d", own) and re.fullmatch(rf"{re.escape(own)}[-_.]\D+", name) else ""


def _takes_all(pattern: str, strand: Strand) -> bool:
    match = PathPattern(pattern).match
    return all(match(file.name) is not None for file in strand.family.files)


def _spelt_out(piece: str, name: str) -> str:
    return f"{piece[:-1]}:{choice_of(name)}}}" if re.fullmatch(r"\{\w+\}", piece) else piece


def _is_half(overlap: NameMatch) -> bool:
    """Tell whether two files are equals, such as `left` and `right`, and not a sample and its annotation."""
    mine = [*own_names(overlap.main, overlap.other), *overlap.main_affixes]
    theirs = [*own_names(overlap.other, overlap.main), *overlap.other_affixes]
    is_annotated = any(map(words.holds_samples, mine)) or any(map(words.names_annotations, theirs))
    return not is_annotated and any(map(words.own_words, mine))


def _field_of(overlap: NameMatch) -> str:
    other = overlap.other
    if is_sidecar(overlap):
        if other.family.media and other.family.media != overlap.main.family.media:
            return other.family.media
        # Only a mask's own field keeps its pixels from being blended.
        extension = other.family.extension
        if other.family.media == "image" and extension == "png":
            return "mask"
        return {"txt": "text", "label": "labels"}.get(extension, extension)
    folders = [name.replace(_named_after(name, overlap.main), "", 1) for name in own_names(other, overlap.main)]
    affixes = list(filter(None, overlap.other_affixes))
    # Files that a mark sets apart from others of their folder are named after that mark.
    names = affixes if other.mark and affixes else [*folders, *affixes]
    if roles := list(filter(words.names_annotations, names)):
        return words.field_named_after(roles[0])
    named = [name for name in folders if words.own_words(name)]
    return _plain_name(names if other.mark else named or names)


def _plain_name(names: list[str]) -> str:
    """Return the last of these names as a field's name. It keeps a number, as `x2` and `view1` need."""
    name = next((name for name in reversed(names) if name), "")
    if re.search(r"\d", name) and not words.split_words(name):
        return re.sub(r"\W+", "_", name.lower()).strip("_")
    return words.field_named_after(name)


def _order_of_fields(named: tuple[NameMatch, str]) -> tuple[bool, str]:
    overlap, field = named
    if is_sidecar(overlap):
        return False, overlap.other.family.extension
    # The masks and annotations come before the other trees.
    usual = {"annotations": "0", "mask": "1", "instance_mask": "2"}
    return True, usual.get(field, f"3{field}" if words.names_annotations(field) else f"4{field}")
