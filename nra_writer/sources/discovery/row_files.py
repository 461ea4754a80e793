"""Applies the patterns of `source.files` to files that hold many samples each."""

from collections.abc import Iterable
from typing import NamedTuple

from nra_reader.errors import UsageError
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.base import numbered_classes
from nra_writer.sources.discovery.path_patterns import SPLIT, FilePatterns, PathMatch, is_field
from nra_writer.sources.discovery.splits import splits_of_parts
from nra_writer.sources.files import NO_PATTERN, SourceFiles


class Aligned(NamedTuple):
    """Files whose rows belong together: row N of each file is a field of sample N."""

    # The name of each field's file.
    names: dict[str, str]
    # The fields that the files' paths give to every row.
    parts: dict[str, str]

    @property
    def first(self) -> str:
        """The name of the first field's file, which stands for the group."""
        return next(iter(self.names.values()))


def take_matching(found: SourceFiles, settings: SourceSettings) -> list[Aligned]:
    """Leave only the matching files in `found`, note their splits and parts there, and return them in groups."""
    if not settings.files:
        return []
    groups = align([file.name for file in found.files], found, settings)
    matched = {name for group in groups for name in group.names.values()}
    found.leave_out((file for file in found.files if file.name not in matched), NO_PATTERN)
    return groups


def align(names: list[str], found: SourceFiles, settings: SourceSettings) -> list[Aligned]:
    """Match names against `source.files`, and group those whose named parts are equal, one for each field.

    With one field, each name is a group by itself. The splits and the parts that the paths give are recorded in
    `found`.
    """
    assert settings.files
    patterns = FilePatterns(settings.files)
    matches = {}
    for name in names:
        match = patterns.match(name)
        if match:
            matches[name] = match
    if names:
        patterns.require_each_field({match.pattern.field for match in matches.values()}, sorted({names[0], names[-1]}))
    if SPLIT in patterns.parts:
        splits = splits_of_parts({match.parts[SPLIT] for match in matches.values() if SPLIT in match.parts}, settings)
        found.splits = {name: splits.get(match.parts.get(SPLIT, "")) for name, match in matches.items()}
    groups: dict[object, Aligned] = {}
    for field in patterns.fields:
        for name, match in matches.items():
            if match.pattern.field == field:
                group_key = name if len(patterns.fields) == 1 else frozenset(match.parts.items())
                _add(groups.setdefault(group_key, Aligned({}, _fields_in(match))), field, name)
    _require_partners(groups.values(), patterns.fields)
    found.parts = {group.first: group.parts for group in groups.values() if group.parts}
    return list(groups.values())


def classes_in_paths(found: SourceFiles, settings: SourceSettings) -> list[str]:
    """Return the classes that the files' paths give to their rows, in the order of their numbers."""
    field = settings.label or "label"
    present = {parts[field] for parts in found.parts.values() if field in parts}
    if not present or settings.label is False:
        return []
    return numbered_classes(present, found.known_classes, settings)


def _fields_in(match: PathMatch) -> dict[str, str]:
    """Return the named parts of a path that are kept as fields."""
    return {name: value for name, value in match.parts.items() if is_field(name)}


def _add(group: Aligned, field: str, name: str) -> None:
    """Make `name` the group's file for a field. Raise if the field already has one."""
    if field in group.names:
        raise UsageError(
            f"{group.names[field]} and {name} are both the {field} of the same rows. In source.files, name the part "
            "in which they differ, as in {id}.",
            settings=["files"],
        )
    group.names[field] = name


def _require_partners(groups: Iterable[Aligned], fields: list[str]) -> None:
    """Raise if there are several fields, and yet no group has files of two of them."""
    if len(fields) > 1 and all(len(group.names) == 1 for group in groups):
        raise UsageError(
            f"No file of {fields[0]} has the same parts as one of {fields[1]}, so no rows belong together. "
            "Give their patterns in source.files the same parts.",
            settings=["files"],
        )
