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
from nra_writer.formats import SNIFFED_BYTES, kind_by_content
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
from nra_writer.sources.folder.joined_samples import JoinedSamples
from nra_writer.sources.folder.row_matching import OnRow
from nra_writer.sources.segments import by_recording, in_shards
from nra_writer.sources.table.joined_tables import named_by


def list_shards(found: SourceFiles, settings: SourceSettings) -> Listing:
    """Group loose files into samples, join their tables, and list the samples as shards, split by split.

    `settings` must be a whole reading: `files` is stated, and each join has its columns.
    """
    listing = Listing([], found.origin, found.commit, remarks=found.remarks)
    groups, columns, scheme = _samples_with_objects(found, settings, listing)
    if settings.segments:
        for recording in by_recording(groups, _own_file_of):
            # A recording is stored once, so only its first segment counts it.
            for group in recording[1:]:
                group.size -= group.files[0][3].size
    labels = _number_classes(listing, groups, columns, found, settings)
    if groups:
        example = next((group for group in groups if group.class_name or not labels), groups[0])
        listing.example = _in_words(example, labelled=bool(labels))
    by_split: dict[str | None, list[FileGroup]] = {}
    for group in groups:
        if found.splits is None:
            path_split = group.path_split
        else:
            _, _, _, own_file = group.files[0]
            path_split = found.splits.get(own_file.name)
        final_split = group.split or path_split or settings.rest_split
        if final_split != path_split:
            listing.split_in_ids = False
        by_split.setdefault(settings.split or final_split, []).append(group)
    wanted_splits = [
        split for split in sorted(by_split, key=split_order) if not settings.splits or split in settings.splits
    ]
    volume_start_keys = _first_keys_of_volumes(
        [group for split in wanted_splits for group in by_split[split]], found.room
    )
    for split in sorted(by_split, key=split_order):
        groups = by_split[split]
        cuts = [position for position, group in enumerate(groups) if position and group.key in volume_start_keys]
        for first, end in pairwise([0, *cuts, len(groups)]):
            shards = _cut_into_shards(groups[first:end], bool(volume_start_keys), bool(settings.segments))
            for number, shard_groups in enumerate(shards):
                # A shard's name is in its volume's list of rejects. With several volumes it must not count the shards
                # before it, or a change in one volume would change the later ones.
                name = f"files-{rank_of(shard_groups[0].key):016x}" if volume_start_keys else f"files-{number:05d}"
                listing.shards.append(
                    _shard(split, name, shard_groups, shard_groups[0].key in volume_start_keys, labels, scheme)
                )
    return listing


def _samples_with_objects(
    found: SourceFiles, settings: SourceSettings, listing: Listing
) -> tuple[list[FileGroup], set[str], bytes | None]:
    """Return what `samples_of_folder` does, and the encoded `ObjectScheme` if the samples are to get `objects`."""
    if not settings.objects:
        return *samples_of_folder(found, settings, listing), None
    from nra_writer.sources.folder.annotations.classes import ClassFinder

    field = settings.objects.field
    finder = ClassFinder(settings, found.files)
    groups, columns = samples_of_folder(found, settings, listing, finder.add_row)
    files = [file for group in groups for file_field, _, _, file in group.files if file_field == field]
    if not files and field not in columns:
        raise UsageError(f'No sample has the field "{field}". Change source.objects.field.', settings=["objects"])
    finder.add_files(files)
    listing.joined.append(f"objects from {field}")
    return groups, columns, msgspec.msgpack.encode(finder.finish(listing, found.known_classes))


def _cut_into_shards(groups: list[FileGroup], by_name: bool, are_segments: bool) -> Iterable[list[FileGroup]]:
    """Cut consecutive samples into shards: by filling each in turn, or if `by_name` where hashes of the keys say.

    Cut by name, one more file changes no shard but its own.
    """
    if not by_name and are_segments:
        return in_shards(by_recording(groups, _own_file_of), lambda group: group.size)
    if not by_name:
        return batched_by_size(groups, lambda group: group.size, SHARD_BYTES, SHARD_SAMPLES)
    ranks = [rank_of(group.key) for group in groups]
    sizes = [group.size for group in groups]
    starts = volume_starts(ranks, sizes, [1] * len(groups), Room(2 * SHARD_BYTES, 2 * SHARD_SAMPLES))
    return (groups[first:end] for first, end in pairwise([0, *sorted(starts), len(groups)]))


def _own_file_of(group: FileGroup) -> str:
    return group.files[0][3].name


def _first_keys_of_volumes(groups: list[FileGroup], room: Room | None) -> set[str]:
    """Return the keys of the samples that start a volume, other than the first.

    If one volume holds all, there is none.
    """
    sizes = [group.size for group in groups]
    # A sample's plain values are stored as one more file.
    files = [len(group.files) + bool(group.values) for group in groups]
    if room is None or room.holds(sum(sizes), sum(files)):
        return set()
    return {
        groups[position].key for position in volume_starts([rank_of(group.key) for group in groups], sizes, files, room)
    }


def samples_of_folder(
    found: SourceFiles, settings: SourceSettings, listing: Listing, on_row: OnRow | None = None
) -> tuple[list[FileGroup], set[str]]:
    """Return the samples, and the columns that tables have given them. `on_row` is shown each joined row."""
    assert settings.files
    joins = [(join, named_by(join, found.files)) for join in settings.join] if isinstance(settings.join, list) else []
    tables = {file.name for _, files in joins for file in files}
    patterns = FilePatterns(settings.files)
    groups = group_files([file for file in found.files if file.name not in tables], patterns, settings, listing.remarks)
    listing.joined += [f"the files of {field}" for field in patterns.fields[1:]]
    listing.features |= {field: {"names": names} for field, names in (settings.class_names or {}).items()}
    if joins:
        with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, prefix="nra-rows-") as spool:
            joined = JoinedSamples(groups, settings, listing, spool, on_row)
            joined.add_all(joins)
            return joined.samples(), joined.columns
    converters = converters_for(dict(settings.types or {}))
    for group in groups:
        if group.parts:
            group.values = packed(_converted_parts(group.key, group.parts, converters))
    return groups, set()


def _converted_parts(key: str, parts: dict[str, str], converters: dict[str, Converter]) -> dict[str, Any]:
    """Return the fields that a sample's path gives, converted as `source.types` says. Raise if one does not fit."""
    try:
        return {name: converters.get(name, str)(value) for name, value in parts.items()}
    except ValueError as error:
        raise UsageError(f"In the path of {key}, {error}. Change source.types.", settings=["types"]) from None


def _number_classes(
    listing: Listing, groups: list[FileGroup], columns: set[str], found: SourceFiles, settings: SourceSettings
) -> dict[str | None, int]:
    """Record the label field and its class names in the listing, and return each class's number by its name.

    The result is empty if there are no labels, or if the labels are a joined table's own values.
    """
    if settings.label is False:
        return {}
    field = settings.label or "label"
    if field in columns:
        listing.label_field = field
        listing.label_in_ids = False
        if settings.label_names:
            listing.features[field] = {"type": "label", "names": settings.label_names}
        return {}
    # One sample's key for each class is enough to tell whether the stock client can find the classes in the file ids.
    key_by_class = {group.class_name: group.key for group in groups if group.class_name is not None}
    if not key_by_class:
        if settings.label or settings.label_names:
            raise UsageError(
                f'{found.origin} has no metadata column "{field}" (it has: {", ".join(sorted(columns)) or "none"}), '
                f"and no pattern has the part {{{field}}}. Change source.label.",
                settings=["label"],
            )
        return {}
    names = numbered_classes(key_by_class, found.known_classes, settings)
    listing.label_field = field
    listing.label_in_ids &= field == "label" and all(name in key.split("/")[:-1] for name, key in key_by_class.items())
    listing.features[field] = {"type": "label", "names": names}
    listing.remarks += _lookalike_classes(sorted(key_by_class))
    return {name: number for number, name in enumerate(names)}


def _lookalike_classes(classes: list[str]) -> list[Notice]:
    """Return a notice for each class whose name is an earlier one's but for case, spaces or Unicode form.

    Such classes stay apart, since `A` and `a` are two classes of handwriting.
    """
    folded_names = set()
    notices = []
    for name in classes:
        folded_name = unicodedata.normalize("NFC", name).casefold().strip()
        if folded_name in folded_names:
            topic = "a class whose name differs from another's only in case, spaces or Unicode form"
            notices.append(Notice(name, topic))
        folded_names.add(folded_name)
    return notices


def _in_words(group: FileGroup, *, labelled: bool) -> str:
    """Describe one sample for the summary, by up to eight of its files, its label and its values."""
    fields = [f"{field or 'file'} {file.name}" for field, _, _, file in group.files]
    if labelled:
        fields.append(f"label {group.class_name}")
    values = group.encoded_values
    if values:
        fields += [f"{name} {value!r:.40}" for name, value in decode_values(values).items()]
    return ", ".join(fields[:8])


def _shard(
    split: str | None,
    name: str,
    groups: list[FileGroup],
    starts_volume: bool,
    labels: dict[str | None, int],
    object_scheme: bytes | None,
) -> Shard:
    """Return the shard that holds these samples, and free their `values`.

    Its spec has all that a worker needs: the samples as compressed MessagePack (see `listed_samples`), the `roots` of
    their files, the `stamps` of remote files and containers, and in `listed` the stamp of each local file.
    """
    files = [file for group in groups for _, _, _, file in group.files]
    # The roots stay out of the version, since on the Hub they hold the commit.
    roots = {root: index for index, root in enumerate(dict.fromkeys(file.root for file in files))}
    entries = []
    for group in groups:
        file_entries = []
        for field, kind, file_id, file in group.files:
            file_entry: tuple[object, ...] = (field, kind, file_id, roots[file.root], file.path, file.size)
            if file.member:
                file_entry += (file.member,)
            file_entries.append(file_entry)
        entries.append((group.key, labels.get(group.class_name), group.encoded_values, file_entries))
    samples = msgspec.msgpack.encode(entries)
    stamps = {file.location: file.stamp for file in files if file.member or file.remote}
    # As MessagePack, the stamps of a million files take only 9 MB.
    local_stamps = msgspec.msgpack.encode([None if file.remote else file.stamp for file in files])
    version = version_of(split, samples, bool(labels), [file.stamp for file in files])
    # A large join's rows would otherwise be in memory twice, here and in the groups.
    for group in groups:
        group.values = None
    spec = {"roots": list(roots), "samples": zstandard.compress(samples, 1), "labelled": bool(labels)}
    if object_scheme:
        spec["objects"] = object_scheme
        version = version_of(version, object_scheme)
    downloads = [download for file in files if file.remote or file.member for download in file.downloads]
    if split:
        name = f"{split}/{name}"
    return Shard(
        name=name,
        kind="folder",
        split=split,
        size=sum(group.size for group in groups),
        version=version,
        spec=spec | {"stamps": stamps, "listed": local_stamps},
        downloads=tuple(dict.fromkeys(downloads)),
        starts_volume=starts_volume,
    )


def listed_samples(shard: Shard) -> list[Any]:
    """Return each sample of a shard as its key, its label, its encoded values and its files.

    A file is its field, kind, id, the index of its root, its path and its size, and then its Member if it has one.
    """
    return list(msgspec.msgpack.decode(zstandard.decompress(shard.spec["samples"])))


def listed_files(shard: Shard) -> Iterator[ListedFile]:
    """Yield the local files that a shard reads, as the listing saw them."""
    roots = shard.spec["roots"]
    samples = listed_samples(shard)
    places = ((root, path) for *_, files in samples for _, _, _, root, path, *_ in files)
    stamps = msgspec.msgpack.decode(shard.spec["listed"])
    # The members of a container all have that one file's place, which the dict keeps once.
    for (root, path), stamp in dict(zip(places, stamps, strict=True)).items():
        if stamp is not None:
            yield ListedFile(path, roots[root] + path, stamp)


def read(shard: Shard, settings: SourceSettings, local: Mapping[str, Path]) -> Iterator[Record]:
    """Return a shard's samples, with their files loaded and with any objects that their annotations give."""
    records = _loaded_samples(shard, settings, local)
    if "objects" not in shard.spec:
        return records
    from nra_writer.sources.folder.annotations.samples import with_objects

    return with_objects(records, shard.spec["objects"], settings)


def _loaded_samples(shard: Shard, settings: SourceSettings, local: Mapping[str, Path]) -> Iterator[Record]:
    """Yield each of a shard's samples, with its files loaded.

    A file that is missing, forbidden or not valid in `source.encoding` rejects its sample. Any other disk error stops
    the build. A large file's temporary copy lasts until a sample of another file is asked for.
    """
    roots = shard.spec["roots"]
    labelled = shard.spec["labelled"]
    split = shard.split
    stamps = shard.spec["stamps"]
    scratch = ExitStack()
    samples = listed_samples(shard)
    # The content of the latest sample's own file, if the next sample has that file too, as a recording's segments do.
    repeated: bytes | Path | None = None
    for number, (key, label, values, files) in enumerate(samples, 1):
        fields: dict[str, Any] = {}
        is_repeated_next = number < len(samples) and samples[number][3][0][3:] == files[0][3:]
        try:
            for field, kind, file_id, root, path, size, *member in files:
                location = roots[root] + path
                if repeated is not None and not fields:
                    content = repeated
                # Only remote files and members of containers have stamps here.
                elif location in stamps:
                    place_in_container = msgspec.convert(member[0], Member) if member else None
                    content = SourceFile(
                        file_id, size, stamps[location], roots[root], path, place_in_container
                    ).content(local, scratch)
                else:
                    content = load(location, size)
                if not fields:
                    repeated = content
                if not kind:
                    kind, usual_field = _sniff(content)
                    field = field or usual_field
                if kind == "text" and settings.encoding:
                    content = as_utf8(content, settings.encoding)
                fields[field] = Blob(kind, file_id, content)
            if labelled:
                fields[settings.label or "label"] = label
            if values:
                fields |= decode_values(values)
        except (PermissionError, FileNotFoundError) as error:
            yield Reject(key, f"{file_id} cannot be read: {error.strerror}")
        except OSError as error:
            raise SourceError(
                f"{location} cannot be read: {error.strerror}. Check its disk, and run it again."
            ) from None
        except ValueError as error:
            yield Reject(key, str(error))
        else:
            yield Sample(key, split, fields)
        finally:
            if not is_repeated_next:
                repeated = None
                scratch.close()


def _sniff(content: bytes | Path) -> tuple[Kind, str]:
    """Guess the kind and the field of a file from its first bytes."""
    if isinstance(content, bytes):
        return kind_by_content(content)
    with content.open("rb") as file:
        return kind_by_content(file.read(SNIFFED_BYTES))
