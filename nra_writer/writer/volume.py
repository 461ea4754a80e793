"""Writing one volume's index and stock manifest from the tables of its parts, and a root over several volumes."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import astuple
from xxhash import xxh3_128_digest

from nra_reader.errors import BrokenRuleError
from nra_reader.format import names, pages
from nra_reader.format.described import DIGEST_BYTES, Described, DescribedFile
from nra_reader.format.groups import GROUPS
from nra_reader.format.head import VOLUME_LINK, Head
from nra_reader.format.records import (
    ENTRIES_PER_PAGE,
    Contents,
    Descriptor,
    Entry,
    Extent,
    Facts,
    File,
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
from nra_writer.writer.part import PartFile, PartTable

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
    def __init__(self, output: Output, number: int, naming: Naming, opaque_names: bool) -> None:
        self.contents = Contents()
        # For the table of names, here and in the root.
        self.name_rows = b""
        self._output, self._number, self._naming, self._opaque_names = output, number, naming, opaque_names
        self._manifest = output.new_manifest()
        self._names, self._listed_chunks, self._ids = HashSet(), HashSet(), HashSet()
        # What belongs to the page that is open.
        self._chunks: list[Chunk] = []
        self._files: list[StockFile] = []
        self._entries: list[Entry] = []
        self._facts: list[list[Facts]] = []
        # The sealed pages of each table, and their sizes.
        self._pages = {table: (output.temporary_file(), array("I")) for table in ("entries", "facts")}
        self._has_facts = False
        self._rejects: list[Rejected] = []

    def add_part(self, table: PartTable, placement: Placement) -> Iterator[Described]:
        """Index a part's samples, as the caller takes their descriptions."""
        totals, name_hash = self.contents.totals, self._output.crypto.name_hash
        extents = dict(placement.moved)
        rows = table.rows()
        # A small file may equal a photo of an earlier volume. It is in a shared block here all the same.
        shareable = {chunks[0] for _, digest, chunks in table.large_files if digest in placement.elsewhere}
        if placement.dropped_rows:
            rows = [sample for row, sample in enumerate(rows) if row not in placement.dropped_rows]
        for row, sample in enumerate(rows, totals.samples):
            key, position = sample.key, row.to_bytes(4)
            if not self._names.add(name_hash(key), position):
                raise repeated("samples have the key", key)
            files, described = [], []
            facts: list[Facts] = []
            for file in sample.files:
                if not self._ids.add(xxh3_128_digest(file.id.encode())[:12]):
                    raise repeated("files have the name", file.id)
                if file.digest in placement.elsewhere and file.chunks[0] in shareable:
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
                if not (follows_key := name != file.id and names.is_extension(name)):
                    name = file.id
                    # The prefix keeps an id apart from a key that is spelt the same.
                    self._names.add(name_hash("\0" + name), position)
                totals.file_bytes += size
                files.append(File(file.field, file.kind, name, follows_key, file_extents))
                described.append(DescribedFile(file.field, file.kind, size, file.digest[:DIGEST_BYTES], file.facts))
            self._entries.append(Entry(key, sample.label, files))
            self._facts.append(facts)
            totals.files += len(files)
            if row % ENTRIES_PER_PAGE == ENTRIES_PER_PAGE - 1:
                self._close_page()
            yield Described(key, table.split, sample.label, described)
        totals.samples += len(rows)
        self._add_up(table, placement, Counter([sample.shape for sample in rows]))

    def finish(self, overview: Overview | None) -> tuple[Head, Volume]:
        """With an overview, this volume is the whole archive."""
        output = self._output
        self._close_page()
        del self._ids, self._listed_chunks
        self.name_rows = self._names.sorted_rows(names.ROW_BYTES)
        rejects = (overview.rejects if overview else []) + self._rejects
        self.contents.totals.rejected = len(rejects)
        self.contents.totals.dropped += overview.dropped if overview else 0
        tables = {
            "entries": self._write_pages("entries"),
            "facts": self._write_pages("facts") if self._has_facts else Table(),
            "names": output.add_table("names", names.buckets_of_rows(self.name_rows)),
            "rejects": _add_rejects(output, rejects),
            **self._more_tables(),
        }
        features = overview.features if overview else {}
        descriptor = Descriptor(self.contents, tables, self._naming, features, self._number)
        head = output.finish(descriptor, self._manifest, self._opaque_names)
        return head, head.as_volume(descriptor)

    def _add_file(
        self, file: PartFile, table: PartTable, offsets: list[int], known: dict[int, Extent]
    ) -> tuple[list[Extent], int]:
        extents, hashes, size, new_bytes = [], [], 0, 0
        for number in file.chunks:
            digest, block, start, length = table.chunks[number]
            hashes.append(spelt := digest.hex())
            if number not in known:
                offset, stored = offsets[block], table.block_sizes[block]
                known[number] = Extent(self._number, offset, stored, table.block_checks[block], start, length)
                new_bytes += length
                if self._listed_chunks.add(digest[:16]):
                    self._chunks.append(Chunk(spelt, offset, stored, length, start, table.block_crcs[block]))
            extents.append(known[number])
            size += length
        if new_bytes:
            self.contents.totals.unique_bytes += new_bytes
        elif size:
            self.contents.totals.duplicates += 1
        stock_id = self._output.crypto.opaque_id(file.id) if self._opaque_names else file.id
        self._files.append(StockFile(stock_id, size, hashes))
        return extents, size

    def _add_up(self, table: PartTable, placement: Placement, shapes: Counter[int]) -> None:
        totals = self.contents.totals
        totals.tensors += table.tensors
        totals.dropped += table.dropped + len(placement.dropped_rows)
        totals.block_bytes += sum(
            size for size, at in zip(table.block_sizes, placement.block_offsets, strict=True) if at
        )
        self._rejects += table.rejects
        self.contents.add_run(table.split, shapes.total())
        for shape, count in shapes.items():
            for name, kind in table.shapes[shape]:
                self.contents.add_field(name, kind, 0 if kind == "null" else count)
        require_few_fields(self.contents)

    def _more_tables(self) -> dict[str, Table]:
        return {}

    def _write_pages(self, table: str) -> Table:
        file, sizes = self._pages[table]
        file.seek(0)
        return pages.write_table(map(file.read, sizes), self._output.append)

    def _close_page(self) -> None:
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
    """Each volume comes with its contents and its file of name rows. Raises RepeatedName."""
    contents, name_files = Contents(), []
    for _, volume_contents, name_file in volumes:
        name_files.append((name_file, contents.totals.samples))
        contents.add(volume_contents)
    contents.totals.rejected += len(overview.rejects)
    contents.totals.dropped += overview.dropped
    records = [volume for volume, _, _ in volumes]
    output.list_volumes(b"".join(VOLUME_LINK.pack(volume.digest, volume.size) for volume in records))
    # Version 1 has no place for a number, not even a nil.
    rows = [astuple(volume)[:-1] if volume.number is None else volume for volume in records]
    tables = {
        "volumes": output.add_table("volumes", [rows]),
        "names": output.add_table("names", names.buckets_of_volumes(name_files)),
        "rejects": _add_rejects(output, overview.rejects),
    }
    if shared:
        tables["shared"] = output.add_table("shared", buckets_of(shared))
    if any(GROUPS in volume.tables for volume in records):
        tables[GROUPS] = Table()
    descriptor = Descriptor(contents, tables, naming, overview.features)
    descriptor.volume_bytes = sum(volume.size for volume in records)
    descriptor.volume_manifest_bytes = sum(volume.size - volume.manifest_offset for volume in records)
    return output.finish(descriptor, output.new_manifest(), opaque_names, len(records)), contents


def require_few_fields(contents: Contents) -> None:
    if len(contents.fields) > MAX_FIELDS:
        raise BrokenRuleError(
            f"The samples have more than {MAX_FIELDS:,} different fields, such as {next(reversed(contents.fields))!r}. "
            "Choose the ones to keep with `source.fields` in a manifest.",
            settings=["fields"],
        )


def repeated(what: str, name: str) -> BrokenRuleError:
    return BrokenRuleError(f"Two {what} {name!r}. {UNIQUE_KEYS_ADVICE}")


def _add_rejects(output: Output, rejects: list[Rejected]) -> Table:
    starts = range(0, len(rejects), _REJECTS_PER_PAGE)
    return output.add_table("rejects", (rejects[start : start + _REJECTS_PER_PAGE] for start in starts))
