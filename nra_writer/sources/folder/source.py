"""Loose files, each of which is a sample or a field of one, with the tables that are joined to them."""

import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import zstandard

from nra_reader.batching import batched_by_size
from nra_reader.errors import SourceError, UsageError
from nra_reader.format.values import decode_values
from nra_writer.formats import kind_by_content
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Blob, Kind, Notice, Record, Reject, Sample
from nra_writer.sources.base import Listing, Shard, numbered_classes, version_of
from nra_writer.sources.changes import ListedFile
from nra_writer.sources.column_types import Converter, converters_for
from nra_writer.sources.containers.members import Member
from nra_writer.sources.cuts import Room, rank_of, volume_starts
from nra_writer.sources.discovery.path_patterns import FilePatterns
from nra_writer.sources.discovery.splits import split_order
from nra_writer.sources.files import IN_MEMORY_BYTES, SHARD_BYTES, SHARD_SAMPLES, SourceFile, SourceFiles, as_utf8, load
from nra_writer.sources.folder.groups import FileGroup, group_files, packed
from nra_writer.sources.folder.join import TableJoin, named_by


def list_shards(found: SourceFiles, settings: SourceSettings) -> Listing:
    """`settings` are a whole reading: `files` is stated, and each join has its columns."""
    listing = Listing([], found.origin, found.commit, remarks=found.remarks)
    groups, columns = samples_of_folder(found, settings, listing)
    labels = _number_classes(listing, groups, columns, found, settings)
    if groups:
        example = next((group for group in groups if group.class_name or not labels), groups[0])
        listing.example = _in_words(example, labelled=bool(labels))
    by_split: dict[str | None, list[FileGroup]] = {}
    for group in groups:
        split = group.path_split if found.splits is None else found.splits.get(group.files[0][3].name)
        if (given := group.split or split or settings.rest_split) != split:
            listing.split_in_ids = False
        by_split.setdefault(settings.split or given, []).append(group)
    wanted = [split for split in sorted(by_split, key=split_order) if not settings.splits or split in settings.splits]
    starts = _first_keys_of_volumes([group for split in wanted for group in by_split[split]], found.room)
    for split in sorted(by_split, key=split_order):
        groups = by_split[split]
        cuts = [at for at, group in enumerate(groups) if at and group.key in starts]
        for first, end in pairwise([0, *cuts, len(groups)]):
            for number, run in enumerate(_runs(groups[first:end], by_name=bool(starts))):
                # A shard's name is in its volume's list of rejects, so there it must not count the shards before it.
                name = f"files-{rank_of(run[0].key):016x}" if starts else f"files-{number:05d}"
                listing.shards.append(_shard(split, name, run, run[0].key in starts, labels))
    return listing


def _runs(groups: list[FileGroup], by_name: bool) -> Iterable[list[FileGroup]]:
    """By name, one more file changes no shard but its own."""
    if not by_name:
        return batched_by_size(groups, lambda group: group.size, SHARD_BYTES, SHARD_SAMPLES)
    ranks, sizes = [rank_of(group.key) for group in groups], [group.size for group in groups]
    starts = volume_starts(ranks, sizes, [1] * len(groups), Room(2 * SHARD_BYTES, 2 * SHARD_SAMPLES))
    return (groups[first:end] for first, end in pairwise([0, *sorted(starts), len(groups)]))


def _first_keys_of_volumes(groups: list[FileGroup], room: Room | None) -> set[str]:
    """Volumes are cut between files, and shards within volumes."""
    sizes, files = [group.size for group in groups], [len(group.files) + bool(group.values) for group in groups]
    if room is None or room.holds(sum(sizes), sum(files)):
        return set()
    return {groups[at].key for at in volume_starts([rank_of(group.key) for group in groups], sizes, files, room)}


def samples_of_folder(
    found: SourceFiles, settings: SourceSettings, listing: Listing
) -> tuple[list[FileGroup], set[str]]:
    """Return the samples, and the columns that tables have given them."""
    assert settings.files
    joins = [(join, named_by(join, found.files)) for join in settings.join] if isinstance(settings.join, list) else []
    tables = {file.name for _, files in joins for file in files}
    patterns = FilePatterns(settings.files)
    groups = group_files([file for file in found.files if file.name not in tables], patterns, settings, listing.remarks)
    listing.joined += [f"the files of {field}" for field in patterns.fields[1:]]
    listing.features |= {field: {"names": names} for field, names in (settings.class_names or {}).items()}
    if joins:
        with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, prefix="nra-rows-") as spool:
            joined = TableJoin(groups, settings, listing, spool)
            joined.add_all(joins)
            return joined.samples(), joined.columns
    converters = converters_for(dict(settings.types or {}))
    for group in groups:
        if group.parts:
            group.values = packed(_typed(group.key, group.parts, converters))
    return groups, set()


def _typed(key: str, parts: dict[str, str], converters: dict[str, Converter]) -> dict[str, Any]:
    try:
        return {name: converters.get(name, str)(value) for name, value in parts.items()}
    except ValueError as error:
        raise UsageError(f"In the path of {key}, {error}. Change source.types.", settings=["types"]) from None


def _number_classes(
    listing: Listing, groups: list[FileGroup], columns: set[str], found: SourceFiles, settings: SourceSettings
) -> dict[str | None, int]:
    """Name the label field. Return each class's number, unless the labels are a table's own values."""
    if settings.label is False:
        return {}
    field = settings.label or "label"
    if field in columns:
        listing.label_field, listing.label_in_ids = field, False
        if settings.label_names:
            listing.features[field] = {"type": "label", "names": settings.label_names}
        return {}
    # The name of one sample's folder tells whether the stock client can find a class in the ids.
    folders = {group.class_name: group.key for group in groups if group.class_name is not None}
    if not folders:
        if settings.label or settings.label_names:
            raise UsageError(
                f'{found.origin} has no metadata column "{field}" (it has: {", ".join(sorted(columns)) or "none"}), '
                f"and no pattern has the part {{{field}}}. Change source.label.",
                settings=["label"],
            )
        return {}
    names = numbered_classes(folders, found.known_classes, settings)
    listing.label_field = field
    listing.label_in_ids &= field == "label" and all(name in key.split("/")[:-1] for name, key in folders.items())
    listing.features[field] = {"type": "label", "names": names}
    listing.remarks += _lookalike_classes(sorted(folders))
    return {name: number for number, name in enumerate(names)}


def _lookalike_classes(classes: list[str]) -> list[Notice]:
    """Such classes stay apart, since `A` and `a` are two classes of handwriting."""
    first: dict[str, str] = {}
    return [
        Notice(name, "a class whose name differs from another's only in case, spaces or Unicode form")
        for name in classes
        if first.setdefault(unicodedata.normalize("NFC", name).casefold().strip(), name) != name
    ]


def _in_words(group: FileGroup, *, labelled: bool) -> str:
    fields = [f"{field or 'file'} {file.name}" for field, _, _, file in group.files]
    if labelled:
        fields.append(f"label {group.class_name}")
    if values := group.encoded_values:
        fields += [f"{name} {value!r:.40}" for name, value in decode_values(values).items()]
    return ", ".join(fields[:8])


def _shard(
    split: str | None, name: str, groups: list[FileGroup], starts_volume: bool, labels: dict[str | None, int]
) -> Shard:
    files = [entry[3] for group in groups for entry in group.files]
    # The roots are kept apart from the version: on the Hub they hold the commit.
    roots = {root: index for index, root in enumerate(dict.fromkeys(file.root for file in files))}
    samples = msgspec.msgpack.encode(
        [
            (
                group.key,
                labels.get(group.class_name),
                group.encoded_values,
                [
                    (field, kind, id, roots[file.root], file.path, file.size, *([file.member] if file.member else []))
                    for field, kind, id, file in group.files
                ],
            )
            for group in groups
        ]
    )
    stamps = {file.location: file.stamp for file in files if file.member or file.remote}
    # Packed, the stamps of a million files take 9 MB.
    listed = msgspec.msgpack.encode([None if file.remote else file.stamp for file in files])
    version = version_of(split, samples, bool(labels), [file.stamp for file in files])
    # A large join's rows would otherwise be in memory twice, here and in the groups.
    for group in groups:
        group.values = None
    spec = {"roots": list(roots), "samples": zstandard.compress(samples, 1), "labelled": bool(labels)}
    return Shard(
        name=f"{split}/{name}" if split else name,
        kind="folder",
        split=split,
        size=sum(file.size for file in files),
        version=version,
        spec=spec | {"stamps": stamps, "listed": listed},
        downloads=tuple(dict.fromkeys(one for file in files if file.remote or file.member for one in file.downloads)),
        starts_volume=starts_volume,
    )


def listed_samples(shard: Shard) -> list[Any]:
    """Return each sample's key, label, encoded values and files."""
    return list(msgspec.msgpack.decode(zstandard.decompress(shard.spec["samples"])))


def listed_files(shard: Shard) -> Iterator[ListedFile]:
    roots, samples = shard.spec["roots"], listed_samples(shard)
    places = (file[3:5] for *_, files in samples for file in files)
    stamps = msgspec.msgpack.decode(shard.spec["listed"])
    # The members of a container all stand for that one file.
    for (root, path), stamp in dict(zip(map(tuple, places), stamps, strict=True)).items():
        if stamp is not None:
            yield ListedFile(path, roots[root] + path, stamp)


def read(shard: Shard, settings: SourceSettings, local: Mapping[str, Path]) -> Iterator[Record]:
    roots, labelled, split = shard.spec["roots"], shard.spec["labelled"], shard.split
    stamps, scratch = shard.spec["stamps"], ExitStack()
    for key, label, values, files in listed_samples(shard):
        fields: dict[str, Any] = {}
        try:
            for field, kind, id, root, path, size, *member in files:
                location = roots[root] + path
                if location in stamps:
                    inside = msgspec.convert(member[0], Member) if member else None
                    content = SourceFile(id, size, stamps[location], roots[root], path, inside).content(local, scratch)
                else:
                    content = load(location, size)
                if not kind:
                    kind, usual_field = _sniff(content)
                    field = field or usual_field
                if kind == "text" and settings.encoding:
                    content = as_utf8(content, settings.encoding)
                fields[field] = Blob(kind, id, content)
            if labelled:
                fields[settings.label or "label"] = label
            if values:
                fields |= decode_values(values)
        except (PermissionError, FileNotFoundError) as error:
            yield Reject(key, f"{id} cannot be read: {error.strerror}")
        except OSError as error:
            raise SourceError(
                f"{location} cannot be read: {error.strerror}. Check its disk, and run it again."
            ) from None
        except ValueError as error:
            yield Reject(key, str(error))
        else:
            yield Sample(key, split, fields)
        finally:
            scratch.close()


def _sniff(content: bytes | Path) -> tuple[Kind, str]:
    if isinstance(content, bytes):
        return kind_by_content(content)
    with content.open("rb") as file:
        return kind_by_content(file.read(4096))
