"""Reads an NRA archive as a source, to index one that the stock tools wrote or to rewrite ours with new settings."""

import tempfile
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import nra_reader
from nra_reader.errors import SourceError
from nra_reader.format import values
from nra_reader.format.records import VALUES, Entry, Facts, Naming
from nra_reader.limits import MiB
from nra_reader.reading.archive import Archive, in_batches
from nra_reader.reading.grouped_index import GroupedIndex
from nra_reader.reading.paged_index import PagedIndex
from nra_reader.storage.addresses import is_remote, public_address
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Blob, Record, Reject, Sample
from nra_writer.sources.base import Listing, Shard
from nra_writer.sources.files import SourceFiles
from nra_writer.sources.recording_spool import RecordingSpool, has_segments

_SHARD_BYTES = 64 * MiB
_SHARD_SAMPLES = 20_000
_LARGEST_IN_MEMORY = 64 * MiB


def list_shards(found: SourceFiles, settings: SourceSettings) -> Listing:
    """List an archive as shards of about 64 MiB. Each holds spans of sample positions, all from one split."""
    address = settings.paths[0]
    with _open(address, settings) as archive:
        index = archive.index
        info = archive.info
        mean_bytes = max(info.file_bytes // max(info.samples, 1), 1)
        samples_a_shard = min(max(_SHARD_BYTES // mean_bytes, 1), _SHARD_SAMPLES)
        stretches = []
        position = 0
        for split, count in index.contents.runs:
            stretches.append((split, range(position, position + count)))
            position += count
        if info.layout != "indexed":
            # A stock archive's files come in any order, and a shard holds one split, so gather each split's stretches.
            order = list(dict.fromkeys(split for split, _ in stretches))
            stretches.sort(key=lambda stretch: order.index(stretch[0]))
        computed_keys = isinstance(index, GroupedIndex) and index.computes_keys
        shards = []
        for number, (split, spans) in enumerate(_cut_into_shards(stretches, samples_a_shard)):
            size = mean_bytes * sum(end - start for start, end in spans)
            spec = {"address": address, "identity": info.identity, "spans": spans, "computed_keys": computed_keys}
            shards.append(
                Shard(f"archive-{number:05}", "archive", split, size, f"{info.identity} {samples_a_shard}", spec)
            )
        naming = index.descriptor.naming if isinstance(index, PagedIndex) else Naming(None, True, True)
        name = public_address(address) if is_remote(address) else Path(address).name
        rejects = [Reject(key, reason) for key, _, reason in archive.rejects()]
        return Listing(
            shards,
            origin=name,
            label_field=info.label_field,
            label_in_ids=naming.label_in_ids,
            split_in_ids=naming.split_in_ids,
            dropped=info.dropped,
            features=index.features,
            remarks=[*rejects],
        )


def read(shard: Shard, settings: SourceSettings, local: Mapping[str, Path]) -> Iterator[Record]:
    """Yield the samples in a shard's spans of the archive, with the facts that its index holds of their files."""
    spec = shard.spec
    archive = _open_cached(spec["address"], spec["identity"], settings.archive_key, settings.allow_unauthenticated)
    index = archive.index
    for start, end in spec["spans"]:
        facts = index.facts_from(start) if isinstance(index, PagedIndex) else iter(())
        for entry, contents in _with_contents(archive, index.scan(start, end)):
            yield _sample(archive, shard.split, entry, contents, next(facts, []))


def samples_of(archive: Archive, entries: Iterator[Entry]) -> Iterator[Sample]:
    """Yield the samples of these index entries as a build would read them, but with no splits and no facts."""
    for entry, contents in _with_contents(archive, entries):
        yield _sample(archive, None, entry, contents, [])


def _with_contents(archive: Archive, entries: Iterator[Entry]) -> Iterator[tuple[Entry, list[bytes | Path]]]:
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
    archive: Archive, split: str | None, entry: Entry, contents: list[bytes | Path], facts: list[Facts]
) -> Sample:
    """Rebuild a sample from its index entry, and from the contents and the facts of its files."""
    fields = _values_of(entry, contents)
    if archive.index.label_field and entry.label is not None:
        fields[archive.index.label_field] = entry.label
    # The facts may be fewer than the files.
    for file, content, file_facts in zip(entry.files, contents, chain(facts, repeat(None)), strict=False):
        # A label that is the sample's only plain value has a text file too. The writer makes that file again.
        if file.field != VALUES and file.field not in fields:
            copied_facts = {name: fact for name, fact in (file_facts or {}).items() if name != "digest"}
            fields[file.field] = Blob(file.kind, file.id(entry.key), content, copied_facts or None, file.segment)
    return Sample(entry.key, split, {name: fields[name] for name in archive.features if name in fields})


def _values_of(entry: Entry, contents: list[bytes | Path]) -> dict[str, Any]:
    """Return a sample's plain values, decoded from its file of values. A sample with no such file has none."""
    for file, content in zip(entry.files, contents, strict=True):
        if file.field == VALUES:
            encoded = content if isinstance(content, bytes) else content.read_bytes()
            return values.decode_values(encoded)
    return {}


def _spooled(archive: Archive, entry: Entry, folder: Path) -> list[bytes | Path]:
    """Stream each of an entry's files out of the archive into `folder`, and return their paths."""
    paths = [folder / str(number) for number in range(len(entry.files))]
    for path, file in zip(paths, entry.files, strict=True):
        with path.open("wb") as spool:
            spool.writelines(archive.index.content.stream(file.extents))
    return [*paths]


def _cut_into_shards(
    stretches: list[tuple[str | None, range]], samples_a_shard: int
) -> Iterator[tuple[str | None, list[tuple[int, int]]]]:
    """Pack stretches of sample positions into shards, and yield each shard's split and its (start, end) spans.

    A shard ends when it is full, or when the split changes.
    """
    spans: list[tuple[int, int]] = []
    samples_left = 0
    shard_split = None
    for split, positions in stretches:
        while positions:
            if not samples_left or split != shard_split:
                if spans:
                    yield shard_split, spans
                spans = []
                samples_left = samples_a_shard
                shard_split = split
            span = positions[:samples_left]
            positions = positions[samples_left:]
            spans.append((span.start, span.stop))
            samples_left -= len(span)
    if spans:
        yield shard_split, spans


def _open(address: str, settings: SourceSettings) -> Archive:
    return nra_reader.open(address, key=settings.archive_key, allow_unauthenticated=settings.allow_unauthenticated)


@lru_cache(maxsize=1)
def _open_cached(address: str, identity: str, encryption_key: str | None, allow_unauthenticated: bool) -> Archive:
    """Open an archive once in each worker, and raise if it is no longer the one that was listed.

    The archive is cached because opening a stock archive reads its whole manifest.
    """
    archive = _open(address, SourceSettings(archive_key=encryption_key, allow_unauthenticated=allow_unauthenticated))
    if archive.index.identity != identity:
        raise SourceError(f"{archive.address} was replaced while it was being read. Run the build again.")
    return archive
