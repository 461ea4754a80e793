"""Brings together the files that make one sample, as the patterns of `source.files` say."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import zstandard
from msgspec import Struct

from nra_reader.errors import UsageError
from nra_reader.format.values import encode_values
from nra_writer.formats import BY_EXTENSION, MEDIA_FIELDS, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Notice, Reject, Skip
from nra_writer.sources.discovery.path_patterns import ANY_FIELD, SPLIT, FilePatterns, PathMatch, PathPattern, is_field
from nra_writer.sources.discovery.splits import splits_of_parts
from nra_writer.sources.files import NO_PATTERN, SourceFile

# The kind of a file with an unknown extension is settled when it is read.
_UNKNOWN = ("", "")
_LONG_VALUES = 1024
_Remarks = list[Reject | Skip | Notice]


class FileGroup(Struct, gc=False):
    """The files of one sample, with what their paths and the joined tables say of it."""

    key: str
    media: bool
    size: int
    # Each file's field, kind and id. The first is the sample's own file.
    files: list[tuple[str, str, str, SourceFile]]
    # The split that its path gives, and the one that a table gives, which comes first.
    path_split: str | None = None
    split: str | None = None
    class_name: str | None = None
    # The other fields that its path gives.
    parts: dict[str, str] | None = None
    # Its fields that are no files, as `packed` gives them.
    values: bytes | None = None

    @property
    def encoded_values(self) -> bytes | None:
        return self.values if not self.values or self.values[:1] == b"{" else zstandard.decompress(self.values)


def packed(values: dict[str, Any]) -> bytes:
    """Encode a sample's values. All samples' are in memory at once, so long ones such as polygons are compressed."""
    encoded = encode_values(values)
    # The compressor's own result keeps the room of its input, and a copy does not.
    return encoded if len(encoded) < _LONG_VALUES else bytes(bytearray(zstandard.compress(encoded, 1)))


def group_files(
    files: list[SourceFile], patterns: FilePatterns, settings: SourceSettings, remarks: _Remarks
) -> list[FileGroup]:
    """Make a sample of each file of the first field, and add the files whose shared parts equal its own."""
    samples = _Samples(patterns, settings)
    others: list[tuple[SourceFile, PathMatch]] = []
    for file in files:
        match = patterns.match(file.name)
        if match is None:
            remarks.append(Skip(file.name, NO_PATTERN))
        elif match.pattern.field == patterns.fields[0]:
            samples.add(file, match)
        else:
            others.append((file, match))
    matched = {match.pattern.field for _, match in others} | set(patterns.fields[:1] if samples.groups else ())
    if files:
        patterns.require_each_field(matched, sorted({files[0].name, files[-1].name}))
    values = {group.path_split for group in samples.groups} | {match.parts.get(SPLIT) for _, match in others}
    samples.splits = splits_of_parts([value for value in values if value], settings)
    if others:
        _add_fields(samples, others, files, remarks)
    for group in samples.groups:
        group.path_split = samples.splits.get(group.path_split or "")
    _keep_keys_apart(samples.groups)
    return samples.groups


class _Samples:
    """The samples so far, which can be found by the parts of their paths."""

    def __init__(self, patterns: FilePatterns, settings: SourceSettings) -> None:
        self.patterns = patterns
        self.groups: list[FileGroup] = []
        self.splits: dict[str, str | None] = {}
        self._label = settings.label or "label"
        self._field_parts = [part for part in patterns.parts if is_field(part) and part != self._label]
        self._matches: defaultdict[PathPattern, list[tuple[FileGroup, dict[str, str]]]] = defaultdict(list)
        self._indexes: dict[tuple[PathPattern, tuple[str, ...]], dict[tuple[str | None, ...], list[FileGroup]]] = {}
        # A million samples share the strings of their splits and classes.
        self._shared: dict[str | None, str | None] = {}

    def add(self, file: SourceFile, match: PathMatch) -> None:
        stem, extension = split_extension(file.name)
        kind, usual_field = BY_EXTENSION.get(extension, _UNKNOWN)
        field = usual_field if match.pattern.field == ANY_FIELD else match.pattern.field
        group = FileGroup(stem, usual_field in MEDIA_FIELDS, file.size, [(field, kind, file.name, file)])
        self.take_parts(group, match.parts)
        self.groups.append(group)
        if len(self.patterns.fields) > 1:
            self._matches[match.pattern].append((group, match.parts))

    def take_parts(self, group: FileGroup, parts: dict[str, str]) -> None:
        """Give the sample what it lacks of the split, the class and the fields that these parts hold."""
        split, class_name = group.path_split or parts.get(SPLIT), group.class_name or parts.get(self._label)
        group.path_split = self._shared.setdefault(split, split)
        group.class_name = self._shared.setdefault(class_name, class_name)
        if self._field_parts:
            group.parts = {name: parts[name] for name in self._field_parts if name in parts} | (group.parts or {})

    def owners_of(self, match: PathMatch) -> list[FileGroup]:
        """Return the samples whose parts equal those of another field's file. More shared parts come first."""
        found: defaultdict[int, list[FileGroup]] = defaultdict(list)
        for pattern in self.patterns.main:
            shared = tuple(part for part in pattern.parts if part in match.parts)
            if shared:
                found[len(shared)] += self._index(pattern, shared).get(self._compared(match.parts, shared), ())
        if not found:
            raise UsageError(
                f"The pattern {match.pattern.text} shares no part with {self.patterns.main[0].text}, so nothing tells "
                "which files belong together. Give both a part such as {id}.",
                settings=["files"],
            )
        return next((found[count] for count in sorted(found, reverse=True) if found[count]), [])

    def _index(self, pattern: PathPattern, shared: tuple[str, ...]) -> dict[tuple[str | None, ...], list[FileGroup]]:
        if (pattern, shared) not in self._indexes:
            index = self._indexes[pattern, shared] = {}
            for group, parts in self._matches[pattern]:
                index.setdefault(self._compared(parts, shared), []).append(group)
        return self._indexes[pattern, shared]

    def _compared(self, parts: dict[str, str], shared: tuple[str, ...]) -> tuple[str | None, ...]:
        return tuple(
            self.splits.get(parts[name]) if name == SPLIT else unicodedata.normalize("NFC", parts[name])
            for name in shared
        )


def _add_fields(
    samples: _Samples, others: list[tuple[SourceFile, PathMatch]], files: list[SourceFile], remarks: _Remarks
) -> None:
    patterns = samples.patterns
    owned = [(file, match, samples.owners_of(match)) for file, match in others]
    ids = {file.name for file in files}
    for field in patterns.fields[1:]:
        of_field = [(file, match, owners) for file, match, owners in owned if match.pattern.field == field]
        _attach(samples, field, of_field, ids)
        having = {id(owner) for _, _, owners in of_field for owner in owners}
        remarks += [Notice(one.key, f"a file with no {field}") for one in samples.groups if id(one) not in having]
    folders = {group.key.rpartition("/")[0] for group in samples.groups}
    count = len(samples.groups)
    for file, match, owners in owned:
        if owners:
            continue
        if as_sample := patterns.match(file.name, patterns.main):
            samples.add(file, as_sample)
        else:
            remarks += _orphaned(file, match.pattern.field, is_among_samples=file.name.rpartition("/")[0] in folders)
    if len(samples.groups) > count:
        order = {file.name: number for number, file in enumerate(files)}
        samples.groups.sort(key=lambda group: order[group.files[0][2]])


def _attach(
    samples: _Samples, field: str, owned: list[tuple[SourceFile, PathMatch, list[FileGroup]]], ids: set[str]
) -> None:
    """Add one field's files to their samples. Where a sample has several, every sample's are numbered."""
    counts = Counter((id(owner), split_extension(file.name)[1]) for file, _, owners in owned for owner in owners)
    is_numbered = any(count > 1 for count in counts.values())
    added: Counter[int] = Counter()
    for file, match, owners in owned:
        extension = split_extension(file.name)[1]
        kind = BY_EXTENSION.get(extension, _UNKNOWN)[0]
        for number, owner in enumerate(owners):
            name = field
            if is_numbered:
                name = f"{field}_{added[id(owner)]}"
            elif added[id(owner)]:
                name = f"{field}_{extension}"
            added[id(owner)] += 1
            # A file that several samples share is stored for each, and ids must differ.
            file_id = f"{owner.files[0][2]}.{extension or 'bin'}" if number else file.name
            while number and file_id in ids:
                file_id = f"{split_extension(file_id)[0]}.{name}.{extension or 'bin'}"
            ids.add(file_id)
            owner.files.append((name, "binary" if kind == "weights" else kind, file_id, file))
            owner.size += file.size
            samples.take_parts(owner, match.parts)


def _orphaned(file: SourceFile, field: str, *, is_among_samples: bool) -> Iterator[Reject | Skip | Notice]:
    """Deleting a bad photo leaves its caption behind, which is harmless. A tree that does not fit is a fault."""
    if is_among_samples:
        yield Skip(file.name, "a caption or other file whose sample is not there")
        yield Notice(file.name, "a caption or other file whose sample is not there")
    else:
        yield Reject(file.name, f"it would be the {field} of a sample that is not there")


def _keep_keys_apart(groups: list[FileGroup]) -> None:
    """A key is a path without its extension. Where two samples would share one, both keep their extensions."""
    counts = Counter(group.key for group in groups)
    names = {group.files[0][2] for group in groups}
    for group in groups:
        if counts[group.key] > 1 or group.key in names:
            group.key = group.files[0][2]
