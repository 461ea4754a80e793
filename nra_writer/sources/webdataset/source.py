"""WebDataset shards: tars in which the members that share a name up to its first dot are one sample."""

import io
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import msgspec

from nra_reader.errors import SourceError, UsageError
from nra_reader.field_types import objects
from nra_reader.format.values import decode_values
from nra_reader.text import decode_text
from nra_writer.formats import BY_EXTENSION, inner_extension, kind_by_content
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Blob, Kind, Notice, Record, Reject, Sample, Skip
from nra_writer.sources.base import Listing, Shard, version_of
from nra_writer.sources.changes import ListedFile
from nra_writer.sources.column_types import label_converter
from nra_writer.sources.containers import tar
from nra_writer.sources.containers.members import open_stretches
from nra_writer.sources.containers.streams import unpacked
from nra_writer.sources.discovery.private import Privacy
from nra_writer.sources.discovery.row_files import take_matching
from nra_writer.sources.discovery.splits import files_by_split, split_named
from nra_writer.sources.files import IN_MEMORY_BYTES, SourceFile, SourceFiles, as_utf8, copy_bytes, spooled
from nra_writer.sources.webdataset.samples import TarSamples


def list_shards(found: SourceFiles, settings: SourceSettings) -> Listing:
    """List each tar as one shard, whose stem starts its samples' keys. The tars are not opened."""
    listing = Listing([], found.origin, found.commit, remarks=found.remarks)
    take_matching(found, settings)
    files = [file for file in found.files if inner_extension(file.name) == "tar"] or found.files
    names = {file.name for file in files}
    listing.remarks += [Skip(file.name, "not a tar") for file in found.files if file.name not in names]
    stems = Counter(map(_stem, names))
    # The globs that ask for private members decide a shard's records, so they belong to its version.
    asked_for = Privacy(settings.include).globs
    for name, classes in (settings.class_names or {}).items():
        listing.features[name] = {"names": classes}
    has_objects = settings.key is not None and objects.FIELD in listing.features
    for split, file in files_by_split(found, files, settings):
        # Two tars with one stem keep their extensions, so that their keys differ.
        prefix = _stem(file.name) if stems[_stem(file.name)] == 1 else file.name
        version = version_of(split, prefix, file.size, file.stamp, *asked_for)
        spec = {"file": msgspec.to_builtins(file), "prefix": prefix}
        if has_objects:
            spec["has_objects"] = True
            version = version_of(version, listing.features)
        listing.shards.append(Shard(file.name, "webdataset", split, file.size, version, spec, file.downloads))
    if settings.key not in (None, "__key__"):
        raise UsageError("For WebDataset shards, source.key can only be `__key__`.", settings=["key"])
    listing.split_in_ids = settings.key is None
    if settings.label or settings.label_names:
        listing.label_field = "label"
        listing.label_in_ids = False
        if settings.label_names:
            listing.features["label"] = {"type": "label", "names": settings.label_names}
    return listing


def listed_files(shard: Shard) -> list[ListedFile]:
    """Return the shard's tar as the listing saw it, if it is local."""
    return msgspec.convert(shard.spec["file"], SourceFile).listed


def read(shard: Shard, settings: SourceSettings, local: Mapping[str, Path]) -> Iterator[Record]:
    """Yield the samples of one tar, in two passes: over its headers, and then over its members' contents.

    If the tar is damaged, raise at once, or with `source.salvage` after the samples that are whole.
    """
    file = msgspec.convert(shard.spec["file"], SourceFile)
    prefix = "" if settings.key else shard.spec["prefix"] + "/"
    path = file.on_disk(local)
    # A first pass over the headers brings each sample's members together, wherever in the tar they are.
    index = TarSamples(prefix, Privacy(settings.include))
    with file.open(path) as raw:
        damage = index.scan(unpacked(raw), file.name)
    if damage and not settings.salvage:
        raise damage
    yield from index.remarks
    yield from _missing_labels_and_splits(shard, index, settings)

    with ExitStack() as stack:
        raw = stack.enter_context(file.open(path))
        stream = unpacked(raw)
        if stream is not raw and not index.in_order:
            # The members are out of order and a compressed stream cannot go back, so it is unpacked to a file.
            copy = stack.enter_context(tempfile.TemporaryFile())
            copy_bytes(stream, copy, index.end)
            copy.seek(0)
            stream = copy
        contents = _MemberReader(stream, stack)
        for stem, members in index.samples.items():
            # Our own export percent-escapes the dots of a key, which would end its stem.
            key = unquote(stem) if settings.key else prefix + stem
            if stem in index.faults:
                yield Reject(key, index.faults[stem])
                continue
            contents.drop_large()
            fields: dict[str, Any] = {}
            for field, (name, start, size) in members.items():
                content = contents.take(start, size)
                if start in index.sparse:
                    content = contents.filled_out(content, *index.sparse[start])
                fields[field] = Blob(_kind_of(field, content), key + name.removeprefix(stem), content)
            try:
                if settings.encoding:
                    for blob in (blob for blob in fields.values() if blob.kind == "text"):
                        blob.content = as_utf8(blob.content, settings.encoding)
                if settings.label or settings.label_names:
                    _add_label(fields, settings)
                if "has_objects" in shard.spec:
                    _unpack_values(fields)
            except ValueError as error:
                yield Reject(key, str(error))
                continue
            yield Sample(key, shard.split, fields)
    if damage:
        raise damage


def _missing_labels_and_splits(shard: Shard, index: TarSamples, settings: SourceSettings) -> Iterator[Notice]:
    """Yield a notice if a shard lacks the label's member, or has folders like `train/` that give it no split."""
    if settings.label or settings.label_names:
        member = settings.label or "cls"
        if index.samples and not any(member in members for members in index.samples.values()):
            yield Notice(shard.name, f'a shard with no field "{member}", so its labels are None: check source.label')
    folders = {stem.rpartition("/")[0] for stem in index.samples}
    folder_names = {name for folder in folders for name in folder.split("/")}
    splits = {split_named(name) for name in folder_names}
    if not (settings.split or settings.key) and splits - {None, shard.split}:
        yield Notice(
            shard.name, "a shard whose folders are not read as splits or classes: source.kind `folder` reads them so"
        )


def _stem(name: str) -> str:
    """Return a tar's name without `.tar`, `.tar.gz`, `.tgz` or the like."""
    return name.rpartition(".tar")[0] or name.removesuffix(".tgz")


def _kind_of(field: str, content: bytes | Path) -> Kind:
    """Return a member's kind: by the extension that its field ends in, or else by its content if that is small."""
    known = BY_EXTENSION.get(field) or BY_EXTENSION.get(field.rpartition(".")[2])
    if known is None:
        return kind_by_content(content)[0] if isinstance(content, bytes) else "binary"
    # Weights are looked up by tensor name across a whole archive, which suits a model and not a million samples.
    return "binary" if known[0] == "weights" else known[0]


def _add_label(fields: dict[str, Any], settings: SourceSettings) -> None:
    """Add the field `label`, from the text of the member `cls` or the one that `source.label` names.

    That member stays a field too. A member that is itself called `label` becomes `label.txt`.
    """
    member = fields.get(settings.label or "cls")
    if "label" in fields:
        fields["label.txt"] = fields.pop("label")
    text = decode_text(member.read()).strip() if member else ""
    if settings.label_names:
        # In our own export, the member holds the class's number, also where the classes are named by numbers.
        is_number = bool(settings.key and re.fullmatch(r"-?[0-9]{1,18}", text))
        value = int(text) if is_number else text
        fields["label"] = label_converter(settings.label_names, numbered=is_number)(value)
    elif re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
        fields["label"] = int(text)
    else:
        fields["label"] = text or None


def _unpack_values(fields: dict[str, Any]) -> None:
    """Replace the member in which our own export holds a sample's objects, among its plain values, by those values."""
    member_name = "fields.json" if "fields.json" in fields else "json"
    values = decode_values(fields[member_name].read()) if member_name in fields else {}
    if objects.FIELD in values:
        del fields[member_name]
        fields.update(values | fields)


class _MemberReader:
    """Reads members' contents. A large one goes through a temporary file, which lasts until the next sample."""

    def __init__(self, stream: BinaryIO, stack: ExitStack) -> None:
        self._stream = stream
        self._position = 0
        self._temporary_files = stack.enter_context(ExitStack())
        self._has_temporary_files = False

    def take(self, start: int, size: int) -> bytes | Path:
        """Return the content of the member at `start` in the tar: its bytes, or a temporary path if it is large."""
        if start < self._position:
            self._stream.seek(start)
        else:
            tar.skip(self._stream, start - self._position)
        self._position = start + size
        if size <= IN_MEMORY_BYTES:
            content = self._stream.read(size)
            if len(content) < size:
                raise SourceError("A shard changed during the build. Run it again once the file is finished.")
            return content
        self._has_temporary_files = True
        return spooled(self._stream, size, self._temporary_files)

    def filled_out(self, stored: bytes | Path, stretches: list[tuple[int, int]], size: int) -> bytes | Path:
        """Return a sparse member's whole content of `size` bytes, from its stored stretches and zeros between them."""
        self._has_temporary_files = True
        stored_file = io.BytesIO(stored) if isinstance(stored, bytes) else stored.open("rb")
        with open_stretches(stored_file, 0, stretches, size) as file:
            return spooled(file, size, self._temporary_files)

    def drop_large(self) -> None:
        """Delete the temporary files of the last sample's large members."""
        if self._has_temporary_files:
            self._temporary_files.close()
            self._has_temporary_files = False
