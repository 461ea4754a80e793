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
    # Each file's field, kind, id and place in the source. The first is the sample's own file.
    files: list[tuple[str, str, str, SourceFile]]
    # The split that the sample's path gives, and the split that a table gives, which overrides it.
    path_split: str | None = None
    split: str | None = None
    class_name: str | None = None
    # The other fields that the sample's path gives.
    parts: dict[str, str] | None = None
    # The sample's fields that are no files, as `packed` encodes them.
    values: bytes | None = None

    @property
    def own_file_id(self) -> str:
        """The id of the sample's own file, which is its path within the source."""
        return self.files[0][2]

    @property
    def encoded_values(self) -> bytes | None:
        """`values` as JSON, decompressed if `packed` compressed them."""
        if not self.values or self.values[:1] == b"{":
            return self.values
        return zstandard.decompress(self.values)


def packed(values: dict[str, Any]) -> bytes:
    """Encode a sample's values.

    Long ones, such as polygons, are compressed, since all samples' are in memory at once.
    """
    encoded = encode_values(values)
    # The result is copied because the compressor's own keeps a buffer as large as its input.
    return encoded if len(encoded) < _LONG_VALUES else bytes(bytearray(zstandard.compress(encoded, 1)))


def group_files(
    files: list[SourceFile], patterns: FilePatterns, settings: SourceSettings, remarks: _Remarks
) -> list[FileGroup]:
    """Make a sample of each file of the first field, and add to it the other fields' files with the same parts.

    Files that match no pattern, or belong to no sample, are added to `remarks`.
    """
    samples = _SampleIndex(patterns, settings)
    other_files: list[tuple[SourceFile, PathMatch]] = []
    for file in files:
        match = patterns.match(file.name)
        if match is None:
            remarks.append(Skip(file.name, NO_PATTERN))
        elif match.pattern.field == patterns.fields[0]:
            samples.add(file, match)
        else:
            other_files.append((file, match))
    matched_fields = {match.pattern.field for _, match in other_files}
    if samples.groups:
        matched_fields.add(patterns.fields[0])
    if files:
        patterns.require_each_field(matched_fields, sorted({files[0].name, files[-1].name}))
    split_texts = {group.path_split for group in samples.groups} | {match.parts.get(SPLIT) for _, match in other_files}
    samples.splits = splits_of_parts([text for text in split_texts if text], settings)
    if other_files:
        _add_fields(samples, other_files, files, remarks)
    for group in samples.groups:
        group.path_split = samples.splits.get(group.path_split or "")
    _keep_keys_apart(samples.groups)
    return samples.groups


class _SampleIndex:
    """The samples so far, which can be found by the parts of their paths."""

    def __init__(self, patterns: FilePatterns, settings: SourceSettings) -> None:
        self.patterns = patterns
        self.groups: list[FileGroup] = []
        self.splits: dict[str, str | None] = {}
        self._label = settings.label or "label"
        self._field_parts = [part for part in patterns.parts if is_field(part) and part != self._label]
        self._matches: defaultdict[PathPattern, list[tuple[FileGroup, dict[str, str]]]] = defaultdict(list)
        self._indexes: dict[tuple[PathPattern, tuple[str, ...]], dict[tuple[str | None, ...], list[FileGroup]]] = {}
        # Equal strings are interned here, so that a million samples share those of their splits and classes.
        self._interned: dict[str | None, str | None] = {}

    def add(self, file: SourceFile, match: PathMatch) -> None:
        """Start a new sample, whose own file is `file`."""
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
        split = group.path_split or parts.get(SPLIT)
        class_name = group.class_name or parts.get(self._label)
        group.path_split = self._interned.setdefault(split, split)
        group.class_name = self._interned.setdefault(class_name, class_name)
        if self._field_parts:
            group.parts = {name: parts[name] for name in self._field_parts if name in parts} | (group.parts or {})

    def owners_of(self, match: PathMatch) -> list[FileGroup]:
        """Return the samples that another field's file belongs to: those that agree with it in every shared part.

        Where samples of several patterns agree, those that share the most parts win.
        """
        owners_by_shared_count: defaultdict[int, list[FileGroup]] = defaultdict(list)
        for pattern in self.patterns.main:
            shared_parts = tuple(part for part in pattern.parts if part in match.parts)
            if shared_parts:
                owners_by_shared_count[len(shared_parts)] += self._index(pattern, shared_parts).get(
                    self._comparable_parts(match.parts, shared_parts), ()
                )
        if not owners_by_shared_count:
            raise UsageError(
                f"The pattern {match.pattern.text} shares no part with {self.patterns.main[0].text}, so nothing tells "
                "which files belong together. Give both a part such as {id}.",
                settings=["files"],
            )
        return next(
            (
                owners_by_shared_count[count]
                for count in sorted(owners_by_shared_count, reverse=True)
                if owners_by_shared_count[count]
            ),
            [],
        )

    def _index(self, pattern: PathPattern, shared: tuple[str, ...]) -> dict[tuple[str | None, ...], list[FileGroup]]:
        """Return the samples of one pattern, by their values for the `shared` parts. Each such index is built once."""
        if (pattern, shared) not in self._indexes:
            index = self._indexes[pattern, shared] = {}
            for group, parts in self._matches[pattern]:
                index.setdefault(self._comparable_parts(parts, shared), []).append(group)
        return self._indexes[pattern, shared]

    def _comparable_parts(self, parts: dict[str, str], shared: tuple[str, ...]) -> tuple[str | None, ...]:
        """Return the values of the `shared` parts, normalized for matching: `val` as `validation`, and text as NFC."""
        return tuple(
            self.splits.get(parts[name]) if name == SPLIT else unicodedata.normalize("NFC", parts[name])
            for name in shared
        )


def _add_fields(
    samples: _SampleIndex, others: list[tuple[SourceFile, PathMatch]], files: list[SourceFile], remarks: _Remarks
) -> None:
    """Attach the files of every field but the first to their samples, and note each sample that lacks a field.

    A file that belongs to no sample becomes a sample itself if a pattern of the first field matches it too, and is
    otherwise skipped or rejected. `files` are all the source's files, whose order the samples keep.
    """
    patterns = samples.patterns
    files_with_owners = [(file, match, samples.owners_of(match)) for file, match in others]
    ids = {file.name for file in files}
    for field in patterns.fields[1:]:
        of_field = [(file, match, owners) for file, match, owners in files_with_owners if match.pattern.field == field]
        _attach(samples, field, of_field, ids)
        samples_with_field = {id(owner) for _, _, owners in of_field for owner in owners}
        remarks += [
            Notice(group.key, f"a file with no {field}")
            for group in samples.groups
            if id(group) not in samples_with_field
        ]
    folders = {group.key.rpartition("/")[0] for group in samples.groups}
    sample_count = len(samples.groups)
    for file, match, owners in files_with_owners:
        if owners:
            continue
        as_sample = patterns.match(file.name, patterns.main)
        if as_sample:
            samples.add(file, as_sample)
        else:
            remarks += _orphaned(file, match.pattern.field, is_among_samples=file.name.rpartition("/")[0] in folders)
    if len(samples.groups) > sample_count:
        order = {file.name: number for number, file in enumerate(files)}
        samples.groups.sort(key=lambda group: order[group.own_file_id])


def _attach(
    samples: _SampleIndex,
    field: str,
    files_with_owners: list[tuple[SourceFile, PathMatch, list[FileGroup]]],
    ids: set[str],
) -> None:
    """Add one field's files to the samples that own them. `ids` holds the file ids in use, and gains the new ones.

    If any sample has two such files with one extension, the field is numbered in every sample: `mask_0`, `mask_1`.
    Otherwise a sample's later files are named by their extensions: `mask`, `mask_json`.
    """
    counts = Counter(
        (id(owner), split_extension(file.name)[1]) for file, _, owners in files_with_owners for owner in owners
    )
    is_numbered = any(count > 1 for count in counts.values())
    files_added: Counter[int] = Counter()
    for file, match, owners in files_with_owners:
        extension = split_extension(file.name)[1]
        kind = BY_EXTENSION.get(extension, _UNKNOWN)[0]
        stored_kind = "binary" if kind == "weights" else kind
        for number, owner in enumerate(owners):
            field_name = field
            if is_numbered:
                field_name = f"{field}_{files_added[id(owner)]}"
            elif files_added[id(owner)]:
                field_name = f"{field}_{extension}"
            files_added[id(owner)] += 1
            file_id = file.name
            # A file that several samples share is stored for each, so later owners need file ids of their own.
            if number:
                file_id = f"{owner.own_file_id}.{extension or 'bin'}"
                while file_id in ids:
                    file_id = f"{split_extension(file_id)[0]}.{field_name}.{extension or 'bin'}"
            ids.add(file_id)
            owner.files.append((field_name, stored_kind, file_id, file))
            owner.size += file.size
            samples.take_parts(owner, match.parts)


def _orphaned(file: SourceFile, field: str, *, is_among_samples: bool) -> Iterator[Reject | Skip | Notice]:
    """Yield the remarks for a caption or another field's file whose sample is not there.

    In a folder that holds samples it is only skipped, since deleting a bad photo leaves its caption behind. Anywhere
    else it is rejected, since its whole tree may not fit the samples'.
    """
    if is_among_samples:
        yield Skip(file.name, "a caption or other file whose sample is not there")
        yield Notice(file.name, "a caption or other file whose sample is not there")
    else:
        yield Reject(file.name, f"it would be the {field} of a sample that is not there")


def _keep_keys_apart(groups: list[FileGroup]) -> None:
    """Give a sample its file's whole name as its key, where the name without its extension would clash.

    It clashes if another sample has the same key, or if another sample's file has that very name.
    """
    counts = Counter(group.key for group in groups)
    names = {group.files[0][2] for group in groups}
    for group in groups:
        if counts[group.key] > 1 or group.key in names:
            group.key = group.own_file_id
