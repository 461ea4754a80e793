"""Reads an NRA archive as a source, to index one that the stock tools wrote or to rewrite ours with new settings."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from msgspec.structs import replace

import nra_reader
from nra_reader.errors import SourceError
from nra_reader.format import values
from nra_reader.format.keys import KeyLike
from nra_reader.format.records import ONE_VALUE, VALUES, Contents, Entry, Facts, File, Naming
from nra_reader.limits import MiB
from nra_reader.reading.archive import Archive, in_batches
from nra_reader.reading.archive_access import ArchiveAccess
from nra_reader.reading.grouped_index import GroupedIndex
from nra_reader.reading.index import Index
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.reading.paged_index import PagedIndex, VolumeIndex
from nra_reader.reading.stock_index import StockIndex
from nra_reader.storage.addresses import is_remote, public_address
from nra_writer.edit_record import record_in, without_columns
from nra_writer.held_keys import held_key
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Blob, Drop, Record, Reject, Sample
from nra_writer.sources.base import Listing, Shard, version_of
from nra_writer.sources.cuts import Room
from nra_writer.sources.files import SourceFiles
from nra_writer.sources.recording_spool import RecordingSpool, has_segments, recordings_of

# An archive is cut into about this many shards, so that all workers have some, within the two sizes below.
_SHARDS_WANTED = 32
_SMALLEST_SHARD_BYTES = 4 * MiB
_LARGEST_SHARD_BYTES = 64 * MiB
# A volume ends with the shard that fills it, so a shard may be only a small share of a volume.
_SHARDS_A_VOLUME = 8
_SHARD_SAMPLES = 20_000
_LARGEST_IN_MEMORY = 64 * MiB

# A split, and the positions of consecutive samples in it.
_Stretch = tuple[str | None, range]


@dataclass
class _Piece:
    """The samples of one shard: their split, the (start, end) spans of their positions, their number and bytes."""

    split: str | None
    spans: list[tuple[int, int]] = field(default_factory=list)
    samples: int = 0
    size: int = 0

    def add(self, position: int, size: int) -> None:
        """Add the sample at `position`. It extends the last span if it follows that span."""
        start = position
        if self.spans and self.spans[-1][1] == position:
            start, _ = self.spans.pop()
        self.spans.append((start, position + 1))
        self.samples += 1
        self.size += size


def open_archive(address: str, encryption_key: KeyLike | None = None, allow_unauthenticated: bool = False) -> Archive:
    """Open the archive that is a build's source. Listing it, reading it and keeping its volumes all open it here."""
    return nra_reader.open(address, key=encryption_key, allow_unauthenticated=allow_unauthenticated)


def list_shards(found: SourceFiles, settings: SourceSettings) -> Listing:
    """List an archive as shards that are small enough for the workers to share, and for a volume to hold several."""
    address = settings.paths[0]
    with open_archive(address, settings.archive_key, settings.allow_unauthenticated) as archive:
        listing = listing_of(archive, address, shards_of_archive(archive, address, found.room))
    if settings.fields or settings.rename:
        listing.features = without_columns(listing.features)
    return listing


def listing_of(archive: Archive, address: str, shards: list[Shard]) -> Listing:
    """Return a listing of these shards, with the archive's features, naming, rejects and count of dropped samples."""
    index = archive.index
    naming = _naming_of(index)
    return Listing(
        shards,
        origin=public_address(address) if is_remote(address) else Path(address).name,
        label_field=archive.info.label_field,
        label_in_ids=naming.label_in_ids,
        split_in_ids=naming.split_in_ids,
        dropped=archive.info.dropped,
        features=index.features,
        remarks=[Reject(key, reason) for key, _, reason in archive.rejects()],
    )


def _naming_of(index: Index) -> Naming:
    """Return what the ids of all of an archive's files tell of their samples."""
    if isinstance(index, PagedIndex):
        return index.descriptor.naming
    if not isinstance(index, LayeredIndex):
        return Naming(None, True, True)
    namings = [layer.index.descriptor.naming for layer in index.sample_layers]
    # A sample that had no label has no place for one in its files' ids.
    gained_labels = index.label_field in index.layers[0].index.contents.missing and bool(index.value_layers)
    label_in_ids = all(naming.label_in_ids for naming in namings) and not gained_labels
    return Naming(index.label_field, label_in_ids, all(naming.split_in_ids for naming in namings))


def shards_of_archive(archive: Archive, address: str, room: Room | None) -> list[Shard]:
    """Return the shards of a whole archive, which is to be written as volumes of this `room`."""
    index = archive.index
    stretches = _stretches(index.contents, first=0)
    if isinstance(index, StockIndex):
        # A stock archive's files come in any order, and a shard holds one split, so gather each split's stretches.
        order = list(dict.fromkeys(split for split, _ in stretches))
        stretches.sort(key=lambda stretch: order.index(stretch[0]))
    shard_bytes = _shard_bytes(index.contents)
    if room:
        shard_bytes = min(shard_bytes, room.size // _SHARDS_A_VOLUME)
    pieces = _cut_into_pieces(index, stretches, shard_bytes)
    return [_shard(f"archive-{number:05}", index, address, piece) for number, piece in enumerate(pieces)]


def shards_of_volume(index: PagedIndex, address: str, member: VolumeIndex, contents: Contents) -> list[Shard]:
    """Return the shards of one volume, which has these `contents`. Even a volume with no samples has a shard.

    The first shard starts a volume, and also yields the volume's rejects and dropped samples.
    """
    pieces = list(_cut_into_pieces(index, _stretches(contents, member.first), _shard_bytes(contents)))
    first, *others = (
        _shard(f"volume-{member.number}-{number:05}", index, address, piece)
        for number, piece in enumerate(pieces or [_Piece(None)])
    )
    spec = first.spec | {"rejects_of": member.file, "dropped": contents.totals.dropped}
    return [replace(first, spec=spec, starts_volume=True), *others]


def archive_of(shard: Shard, settings: SourceSettings) -> Archive:
    """Return the open archive that a shard was listed from. It stays open for the worker's later shards."""
    spec = shard.spec
    key = settings.archive_key or held_key(spec["key_fingerprint"])
    return _open_cached(spec["address"], spec["identity"], key, settings.allow_unauthenticated)


def read(shard: Shard, settings: SourceSettings, local: Mapping[str, Path]) -> Iterator[Record]:
    """Yield the samples in a shard's spans of the archive, with the facts that its index holds of their files."""
    spec = shard.spec
    archive = archive_of(shard, settings)
    index = archive.index
    if "rejects_of" in spec:
        assert isinstance(index, PagedIndex)
        member = next(member for member in index.members if member.file == spec["rejects_of"])
        yield from (Reject(reject.key, reject.reason) for reject in index.own_rejects(member))
        # An archive counts the samples that its build dropped, and does not name them.
        yield from repeat(Drop("", "it was dropped when the archive was built"), spec["dropped"])
    for start, end in spec["spans"]:
        facts = index.facts_from(start) if isinstance(index, PagedIndex | LayeredIndex) else iter(())
        for entry, contents in _with_contents(archive.access, index.scan(start, end)):
            yield _sample(archive.access, shard.split, entry, contents, next(facts, []))


def samples_of(archive: ArchiveAccess, entries: Iterator[Entry]) -> Iterator[Sample]:
    """Yield the samples of these index entries as their source gave them: with no computed columns, splits or facts."""
    columns = record_in(archive.index.features).columns
    own_entries = (
        replace(entry, files=[file for file in entry.files if file.field not in columns]) for entry in entries
    )
    for entry, contents in _with_contents(archive, own_entries):
        sample = _sample(archive, None, entry, contents, [])
        yield replace(sample, fields={name: value for name, value in sample.fields.items() if name not in columns})


def _with_contents(archive: ArchiveAccess, entries: Iterator[Entry]) -> Iterator[tuple[Entry, list[bytes | Path]]]:
    """Yield each index entry with the contents of its files.

    An entry that has a large file gets paths of temporary files, which last until the next entry is asked for.
    """
    with RecordingSpool(archive.index.content) as recordings:
        for batch in in_batches(entries):
            whole = [entry for entry in batch if not has_segments(entry)]
            small = [entry for entry in whole if all(file.size <= _LARGEST_IN_MEMORY for file in entry.files)]
            fetched = {id(entry): contents for entry, contents in archive.fetch_entries(small)}
            for entry in batch:
                if id(entry) in fetched:
                    yield entry, [*fetched[id(entry)]]
                elif has_segments(entry):
                    yield entry, recordings.contents_of(entry)
                else:
                    with tempfile.TemporaryDirectory() as folder:
                        yield entry, _spooled(archive, entry, Path(folder))


def _sample(
    archive: ArchiveAccess, split: str | None, entry: Entry, contents: list[bytes | Path], facts: list[Facts]
) -> Sample:
    """Rebuild a sample from its index entry, and from the contents and the facts of its files."""
    fields = _values_of(entry, contents)
    if archive.index.label_field and entry.label is not None:
        fields[archive.index.label_field] = entry.label
    # The facts may be fewer than the files.
    for file, content, file_facts in zip(entry.files, contents, chain(facts, repeat(None)), strict=False):
        # A label that is the sample's only plain value has a text file too. The writer makes that file again.
        repeats_the_label = file.field == archive.index.label_field and entry.label is not None
        if not (_holds_values(file) or repeats_the_label):
            copied_facts = {name: fact for name, fact in (file_facts or {}).items() if name != "digest"}
            fields[file.field] = Blob(file.kind, file.id(entry.key), content, copied_facts or None, file.segment)
    ordered_fields = {name: fields[name] for name in archive.features if name in fields}
    return Sample(entry.key, split, ordered_fields, _stem_of(entry, split))


def _holds_values(file: File) -> bool:
    return file.field == VALUES or file.kind == ONE_VALUE


def _values_of(entry: Entry, contents: list[bytes | Path]) -> dict[str, Any]:
    """Return a sample's plain values, decoded from its files of values. Only an edited sample may have several."""
    fields: dict[str, Any] = {}
    for file, content in zip(entry.files, contents, strict=True):
        if _holds_values(file):
            fields |= values.decode_values(content if isinstance(content, bytes) else content.read_bytes())
    return fields


def _stem_of(entry: Entry, split: str | None) -> str | None:
    """Return what the id of a sample's file of values starts with, if a new label has moved it away from the key."""
    own_part_of_key = entry.key.removeprefix(f"{split}/")
    for file in entry.files:
        if _holds_values(file) and not file.follows_key and f"{own_part_of_key}." not in file.name:
            return file.name.removesuffix(".json").removesuffix(f".{file.field or 'fields'}")
    return None


def _spooled(archive: ArchiveAccess, entry: Entry, folder: Path) -> list[bytes | Path]:
    """Stream each of an entry's files out of the archive into `folder`, and return their paths."""
    paths = [folder / str(number) for number in range(len(entry.files))]
    for path, file in zip(paths, entry.files, strict=True):
        with path.open("wb") as spool:
            spool.writelines(archive.index.content.stream(file.extents))
    return [*paths]


def _stretches(contents: Contents, first: int) -> list[_Stretch]:
    """Return the stretches of an archive or of a volume, whose first sample has the position `first`."""
    stretches = []
    for split, count in contents.runs:
        stretches.append((split, range(first, first + count)))
        first += count
    return stretches


def _shard_bytes(contents: Contents) -> int:
    """Return the size of shards that lets the workers share these contents. It ignores how many workers there are."""
    share = contents.totals.file_bytes // _SHARDS_WANTED
    return min(max(share, _SMALLEST_SHARD_BYTES), _LARGEST_SHARD_BYTES)


def _cut_into_pieces(index: Index, stretches: Iterable[_Stretch], shard_bytes: int) -> Iterator[_Piece]:
    """Pack stretches into pieces of one split each. Only one sample, or one recording, can be over `shard_bytes`."""
    piece = _Piece(None)
    for split, positions in stretches:
        for position, size in zip(positions, _sample_sizes(index, positions), strict=True):
            is_full = (size > 0 and piece.size + size > shard_bytes) or piece.samples == _SHARD_SAMPLES
            if is_full or split != piece.split:
                if piece.samples:
                    yield piece
                piece = _Piece(split)
            piece.add(position, size)
    if piece.samples:
        yield piece


def _sample_sizes(index: Index, positions: range) -> Iterator[int]:
    """Yield the size of each of these samples, from the index alone. A grouped row gets the mean size in its group."""
    if not isinstance(index, GroupedIndex):
        earlier_recordings = None
        for entry in index.scan(positions.start, positions.stop):
            recordings = recordings_of(entry)
            # A recording's later segments count for nothing, so that they stay in the shard that has read it.
            yield 0 if recordings and recordings == earlier_recordings else sum(file.size for file in entry.files)
            earlier_recordings = recordings
        return
    for groups in index.windows(positions.start, positions.stop):
        mean_sizes = index.mean_sizes([group.positions.start for group in groups])
        for group, mean_size in zip(groups, mean_sizes, strict=True):
            # No group holds rows of two splits or two volumes, so a stretch is made of whole groups.
            yield from repeat(mean_size, len(group.positions))


def _shard(name: str, index: Index, address: str, piece: _Piece) -> Shard:
    """Return the shard that reads this piece of the archive at `address`."""
    rows = index.sample_layers[0].index if isinstance(index, LayeredIndex) and len(index.sample_layers) == 1 else index
    key = index.content.crypto.key
    spec = {
        "address": address,
        "identity": index.identity,
        "key_fingerprint": key.fingerprint if key else None,
        "spans": piece.spans,
        "computed_keys": isinstance(rows, GroupedIndex) and rows.computes_keys,
    }
    return Shard(name, "archive", piece.split, piece.size, version_of(index.identity, piece.spans), spec)


@lru_cache(maxsize=1)
def _open_cached(address: str, identity: str, encryption_key: KeyLike | None, allow_unauthenticated: bool) -> Archive:
    """Open an archive once in each worker, and raise if it is no longer the one that was listed.

    The archive is cached because opening a stock archive reads its whole manifest.
    """
    archive = open_archive(address, encryption_key, allow_unauthenticated)
    if archive.index.identity != identity:
        raise SourceError(f"{archive.address} was replaced while it was being read. Run the build again.")
    return archive
