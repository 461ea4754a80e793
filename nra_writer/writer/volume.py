"""Writing one volume's index and stock manifest from the tables of its parts, and a root over several volumes."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice, repeat
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import astuple
from xxhash import xxh3_128_digest

from nra_reader.errors import BrokenRuleError
from nra_reader.format import names, pages
from nra_reader.format.described import DIGEST_BYTES, Described, DescribedFile
from nra_reader.format.groups import ARRAYS, GROUPS
from nra_reader.format.head import VOLUME_LINK, Head
from nra_reader.format.records import (
    ENTRIES_PER_PAGE,
    SEGMENTS,
    Contents,
    Descriptor,
    Extent,
    Facts,
    Label,
    Naming,
    Rejected,
    Table,
    Volume,
)
from nra_reader.format.shared import Places, buckets_of
from nra_reader.format.stock_manifest import Chunk, StockFile
from nra_reader.limits import MAX_FIELDS
from nra_writer.writer.hash_set import HashSet
from nra_writer.writer.output import Output
from nra_writer.writer.part import SEGMENT_FACT, PartFile, PartTable

_REJECTS_PER_PAGE = 1024
UNIQUE_KEYS_ADVICE = "Rename one, or name a key column whose values are all different."


class Placement(Struct):
    """Where one part's bytes end up."""

    # Each block's offset in the volume, or 0 for one that is left out.
    block_offsets: list[int]
    # Chunks that an earlier part of this volume owns, by their number in this part.
    moved: dict[int, Extent] = field(default_factory=dict)
    # Files that an earlier volume owns, by digest.
    elsewhere: dict[bytes, list[Extent]] = field(default_factory=dict)
    dropped_rows: set[int] = field(default_factory=set)


class Overview(Struct):
    """What only the source as a whole knows. It goes in the root, so that volumes do not depend on later shards.

    Its repr is hashed, with that of Rejected, so neither class nor any of their fields can be renamed.
    """

    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    rejects: list[Rejected] = field(default_factory=list)
    dropped: int = 0


class VolumeWriter:
    """Writes one volume's index and stock manifest, from the tables of its parts in order."""

    def __init__(self, output: Output, number: int, naming: Naming, opaque_names: bool) -> None:
        self.contents = Contents()
        # The sorted rows of the table of names, which `finish` sets. The root's table is made from them too.
        self.name_rows = b""
        self._output = output
        self._number = number
        self._naming = naming
        self._opaque_names = opaque_names
        self._manifest = output.new_manifest()
        self._names = HashSet()
        self._listed_chunks = HashSet()
        self._ids = HashSet()
        # These four lists hold what belongs to the open page.
        self._chunks: list[Chunk] = []
        self._files: list[StockFile] = []
        # An entry and its files are tuples here, since a file that is no segment has one item fewer than a File.
        self._entries: list[tuple[str, Label, list[tuple[Any, ...]]]] = []
        self._facts: list[list[Facts]] = []
        # The sealed pages of each table, and their sizes.
        self._pages = {table: (output.temporary_file(), array("I")) for table in ("entries", "facts")}
        self._has_facts = False
        # The extents and the size of each recording that a segment of this volume has had, by its digest.
        self._recordings: dict[bytes, tuple[list[Extent], int]] = {}
        self._rejects: list[Rejected] = []

    def add_part(self, table: PartTable, placement: Placement) -> Iterator[Described]:
        """Add a part's samples to the index, and yield a description of each. Raise for a repeated key or file name.

        The work is done only as the caller iterates, so the caller must take every description.
        """
        totals = self.contents.totals
        name_hash = self._output.crypto.name_hash
        extents = dict(placement.moved)
        rows = table.rows()
        # A small file may equal a photo of an earlier volume. It is in a shared block here all the same.
        shareable = {chunks[0] for _, digest, chunks in table.large_files if digest in placement.elsewhere}
        # With grouped rows, `rows` are the groups, which are fewer. The subclass records the samples' splits itself.
        all_splits = (repeat(split, count) for split, count in table.split_stretches())
        splits = list(islice(chain.from_iterable(all_splits), len(rows)))
        if placement.dropped_rows:
            rows = [sample for row, sample in enumerate(rows) if row not in placement.dropped_rows]
            splits = [split for row, split in enumerate(splits) if row not in placement.dropped_rows]
        for row, (sample, split) in enumerate(zip(rows, splits, strict=True), totals.samples):
            key = sample.key
            position = row.to_bytes(4)
            if not self._names.add(name_hash(key), position):
                raise repeated("samples have the key", key)
            files: list[tuple[Any, ...]] = []
            described = []
            facts: list[Facts] = []
            for file in sample.files:
                if not self._ids.add(xxh3_128_digest(file.id.encode())[:12]):
                    raise repeated("files have the name", file.id)
                segment = file.facts.pop(SEGMENT_FACT, None) if file.facts else None
                is_later_segment = segment and file.digest in self._recordings
                if is_later_segment:
                    # The stock manifest lists a recording once, and the totals count it once.
                    file_extents, size = self._recordings[file.digest]
                    facts.append({**(file.facts or {}), "digest": file.digest})
                elif file.digest in placement.elsewhere and file.chunks[0] in shareable:
                    file_extents = placement.elsewhere[file.digest]
                    size = sum(extent.size for extent in file_extents)
                    totals.duplicates += 1
                    totals.shared_between_volumes += 1
                    # The stock manifest has the hashes of all other files.
                    facts.append({**(file.facts or {}), "digest": file.digest})
                else:
                    file_extents, size = self._add_file(file, table, placement.block_offsets, extents)
                    facts.append(file.facts)
                name = file.id.removeprefix(key)
                # An id that is the key plus an extension is stored as that extension alone.
                follows_key = name != file.id and names.is_extension(name)
                if not follows_key:
                    name = file.id
                    # The prefix keeps an id apart from a key that is spelt the same.
                    self._names.add(name_hash("\0" + name), position)
                totals.file_bytes += 0 if is_later_segment else size
                files.append((file.field, file.kind, name, follows_key, file_extents))
                if segment:
                    files[-1] += (segment,)
                    self._recordings[file.digest] = file_extents, size
                described.append(DescribedFile(file.field, file.kind, size, file.digest[:DIGEST_BYTES], file.facts))
            self._entries.append((key, sample.label, files))
            self._facts.append(facts)
            totals.files += len(files)
            if row % ENTRIES_PER_PAGE == ENTRIES_PER_PAGE - 1:
                self._close_page()
            yield Described(key, split, sample.label, described)
        for split, stretch in groupby(splits):
            self.contents.add_run(split, len(list(stretch)))
        totals.samples += len(rows)
        self._add_totals(table, placement, Counter([sample.shape for sample in rows]))

    def finish(self, overview: Overview | None) -> tuple[Head, Volume]:
        """Write the index's tables and finish the file. Return its head, and its record for a root file.

        `overview` is given only if this volume is the whole archive.
        """
        output = self._output
        self._close_page()
        del self._ids, self._listed_chunks
        self.name_rows = self._names.sorted_rows(names.ROW_BYTES)
        overview = overview or Overview()
        rejects = overview.rejects + self._rejects
        self.contents.totals.rejected = len(rejects)
        self.contents.totals.dropped += overview.dropped
        tables = {
            "entries": self._write_pages("entries"),
            "facts": self._write_pages("facts") if self._has_facts else Table(),
            "names": output.add_table("names", names.buckets_of_rows(self.name_rows)),
            "rejects": _add_rejects(output, rejects),
            **self._more_tables(),
        }
        if self._recordings:
            tables[SEGMENTS] = Table()
        descriptor = Descriptor(self.contents, tables, self._naming, overview.features, self._number)
        head = output.finish(descriptor, self._manifest, self._opaque_names)
        return head, head.as_volume(descriptor)

    def _add_file(
        self, file: PartFile, table: PartTable, block_offsets: list[int], chunk_extents: dict[int, Extent]
    ) -> tuple[list[Extent], int]:
        """List a file in the stock manifest, count its bytes as new or duplicate, and return its extents and its size.

        `block_offsets` are where the part's blocks lie in the volume. `chunk_extents` holds the chunks that have a
        place already, by number, and gains this file's new ones.
        """
        extents = []
        hashes = []
        size = new_bytes = 0
        for number in file.chunks:
            digest, block, start, length = table.chunks[number]
            hex_digest = digest.hex()
            hashes.append(hex_digest)
            if number not in chunk_extents:
                offset = block_offsets[block]
                stored_size = table.block_sizes[block]
                chunk_extents[number] = Extent(
                    self._number, offset, stored_size, table.block_checks[block], start, length
                )
                new_bytes += length
                if self._listed_chunks.add(digest[:16]):
                    self._chunks.append(Chunk(hex_digest, offset, stored_size, length, start, table.block_crcs[block]))
            extents.append(chunk_extents[number])
            size += length
        if new_bytes:
            self.contents.totals.unique_bytes += new_bytes
        elif size:
            self.contents.totals.duplicates += 1
        stock_id = self._output.crypto.opaque_id(file.id) if self._opaque_names else file.id
        self._files.append(StockFile(stock_id, size, hashes))
        return extents, size

    def _add_totals(self, table: PartTable, placement: Placement, shapes: Counter[int]) -> None:
        """Add a part's counts, rejects and fields to the volume's.

        `shapes` counts its stored samples by shape.
        """
        totals = self.contents.totals
        totals.tensors += table.tensors
        totals.dropped += table.dropped + len(placement.dropped_rows)
        totals.block_bytes += sum(
            size for size, offset in zip(table.block_sizes, placement.block_offsets, strict=True) if offset
        )
        self._rejects += table.rejects
        for shape, count in shapes.items():
            for name, kind in table.shapes[shape]:
                self.contents.add_field(name, kind, 0 if kind == "null" else count)
        require_few_fields(self.contents)

    def _more_tables(self) -> dict[str, Table]:
        """Write and return any further tables of the index. A subclass overrides this."""
        return {}

    def _write_pages(self, table: str) -> Table:
        """Copy a table's sealed pages from their temporary file into the index, and return where they lie."""
        file, sizes = self._pages[table]
        file.seek(0)
        return pages.write_table(map(file.read, sizes), self._output.append)

    def _close_page(self) -> None:
        """Seal the open pages of entries and facts into temporary files, and list their files in the stock manifest."""
        if self._entries:
            self._has_facts = self._has_facts or any(map(any, self._facts))
            for table, content in (("entries", self._entries), ("facts", self._facts)):
                file, sizes = self._pages[table]
                sizes.append(file.write(self._output.seal(table, len(sizes), content)))
            self._manifest.add(self._chunks, self._files)
            self._entries, self._facts, self._chunks, self._files = [], [], [], []


def write_root(
    output: Output,
    volumes: Sequence[tuple[Volume, Contents, Path]],
    overview: Overview,
    naming: Naming,
    opaque_names: bool,
    shared: Places,
) -> tuple[Head, Contents]:
    """Write the root file of an archive with several volumes, and return its head and the whole archive's contents.

    Each volume comes with its contents and its file of name rows. Raise RepeatedName if two volumes share a name.
    """
    contents = Contents()
    name_files = []
    for _, volume_contents, name_file in volumes:
        name_files.append((name_file, contents.totals.samples))
        contents.add(volume_contents)
    contents.totals.rejected += len(overview.rejects)
    contents.totals.dropped += overview.dropped
    records = [volume for volume, _, _ in volumes]
    output.list_volumes(b"".join(VOLUME_LINK.pack(volume.digest, volume.size) for volume in records))
    # Format version 1 has no place for a volume's number, which is the last field, not even for a nil.
    rows = [astuple(volume)[:-1] if volume.number is None else volume for volume in records]
    tables = {
        "volumes": output.add_table("volumes", [rows]),
        "names": output.add_table("names", names.buckets_of_volumes(name_files)),
        "rejects": _add_rejects(output, overview.rejects),
    }
    if shared:
        tables["shared"] = output.add_table("shared", buckets_of(shared))
    for marker in (GROUPS, ARRAYS, SEGMENTS):
        if any(marker in volume.tables for volume in records):
            tables[marker] = Table()
    descriptor = Descriptor(contents, tables, naming, overview.features)
    descriptor.volume_bytes = sum(volume.size for volume in records)
    descriptor.volume_manifest_bytes = sum(volume.size - volume.manifest_offset for volume in records)
    return output.finish(descriptor, output.new_manifest(), opaque_names, len(records)), contents


def write_layered_root(
    output: Output, descriptor: Descriptor, files: Sequence[tuple[bytes, int]], opaque_names: bool
) -> None:
    """Write the root file of an edited archive. `files` has the digest and size of each file among its volumes."""
    output.list_volumes(b"".join(VOLUME_LINK.pack(digest, size) for digest, size in files))
    output.finish(descriptor, output.new_manifest(), opaque_names, len(files))


def require_few_fields(contents: Contents) -> None:
    """Raise if the samples together have more distinct fields than the format holds."""
    if len(contents.fields) > MAX_FIELDS:
        raise BrokenRuleError(
            f"The samples have more than {MAX_FIELDS:,} different fields, such as {next(reversed(contents.fields))!r}. "
            "Choose the ones to keep with `source.fields` in a manifest.",
            settings=["fields"],
        )


def repeated(what: str, name: str) -> BrokenRuleError:
    """Return the error for a key or a file name that occurs twice. `what` is such as `samples have the key`."""
    return BrokenRuleError(f"Two {what} {name!r}. {UNIQUE_KEYS_ADVICE}")


def _add_rejects(output: Output, rejects: list[Rejected]) -> Table:
    """Append the table of rejected samples to the index, and return where it lies."""
    starts = range(0, len(rejects), _REJECTS_PER_PAGE)
    return output.add_table("rejects", (rejects[start : start + _REJECTS_PER_PAGE] for start in starts))
