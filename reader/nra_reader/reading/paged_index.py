"""The index of an archive that this project wrote. Its pages are fetched as they are needed."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice, repeat
from typing import Literal, NamedTuple, Self, TypeVar

from msgspec import Raw, structs
from msgspec.msgpack import Decoder

from nra_reader.format import names, pages
from nra_reader.format.crypto import Crypto, FailedCheck
from nra_reader.format.described import DIGEST_BYTES, Described, DescribedFile, Info, VolumeInfo
from nra_reader.format.head import HEAD_BYTES, Head, damaged, parse_head, volume_name
from nra_reader.format.records import ENTRIES_PER_PAGE, Descriptor, Entry, Facts, File, Rejected, Table, Volume
from nra_reader.format.stock_manifest import Chunked, read_manifest
from nra_reader.limits import MiB
from nra_reader.reading.content import Content
from nra_reader.reading.page_reader import PageCache, PagedTable, PageReader
from nra_reader.reading.shared_blocks import SharedBlocks
from nra_reader.storage import ROOT, Storage

T = TypeVar("T")
# The cache of entry pages holds about a million samples' entries.
_KEPT_BYTES = 96 * MiB
_KEYS_A_READ = 4096
_FACTS_OF_ONE = Decoder(list[Facts])
_ENTRY = Decoder(Entry)
_ENTRIES = Decoder(list[Entry])
_UNPARSED = Decoder(list[Raw])
_FACTS = Decoder(list[list[Facts]])
_REJECTS = Decoder(list[Rejected])
_BUCKET = Decoder(names.Bucket)
# About the memory that a cached page takes beyond its bytes, and that one name in a decoded bucket takes.
_PAGE_OVERHEAD_BYTES = 800
_BYTES_A_NAME = 44


class VolumeIndex:
    """One volume as a member of the archive that is open. `first` is the position of its first sample there."""

    def __init__(self, file: str, number: int, first: int, volume: Volume) -> None:
        self.file = file
        self.number = number
        self.first = first
        self.volume = volume
        self.entries = self.table("entries")

    def table(self, name: str) -> PagedTable:
        """Return the volume's table of this name. If it has none, the table has no pages."""
        place = self.volume.tables.get(name, Table())
        return PagedTable(self.file, self.volume.identity, name, place, self.volume.manifest_offset)


class VolumeList(NamedTuple):
    """The volumes that hold an archive's samples, the first position of each, and the reader of their blocks."""

    members: list[VolumeIndex]
    first_positions: list[int]
    content: Content


class PagedIndex:
    """An `Index` over a root and its volumes, or over one volume."""

    def __init__(
        self, storage: Storage, head: Head, crypto: Crypto, file: str = ROOT, descriptor: Descriptor | None = None
    ) -> None:
        """Authenticate the header, and read the descriptor unless the caller has it.

        With `file`, this is the index of that one volume or layer.
        """
        self.storage = storage
        self.head = head
        self.crypto = crypto
        if not head.is_authentic(crypto):
            raise damaged(storage.address, "its header fails authentication")
        self.pages = PageReader(storage, crypto)
        byte_range = file, head.descriptor_offset, head.manifest_offset - head.descriptor_offset
        self.descriptor = descriptor or self.pages.read_at(
            byte_range, head.identity, pages.DESCRIPTOR, _parser(Decoder(Descriptor))
        )
        self.contents = self.descriptor.contents
        self.label_field = self.descriptor.naming.label_field
        self.features = self.descriptor.features
        self.identity = head.identity.hex()
        samples = self.contents.totals.samples
        if sum(length for _, length in self.contents.runs) != samples:
            raise damaged(storage.address, "its splits do not add up to its samples")
        # The file that was opened: the root, or the only volume.
        self.itself = VolumeIndex(file, self.descriptor.number, 0, head.as_volume(self.descriptor))
        # Pages stay encoded, with the offset of each entry: they take far less memory, and one entry decodes quickly.
        self._entry_pages: PageCache[tuple[memoryview, array[int]]] = PageCache(_KEPT_BYTES)
        self._buckets: PageCache[names.Bucket] = PageCache(16 * MiB)
        self._volume_list: VolumeList | None = None

    @property
    def members(self) -> list[VolumeIndex]:
        """The volumes that hold the samples, in order."""
        return self.volume_list().members

    @property
    def content(self) -> Content:
        return (self._volume_list or self.volume_list()).content

    def for_fields(self, fields: Collection[str]) -> Self:
        return self

    def volume_list(self) -> VolumeList:
        """Return the archive's volumes. A root's table of them is read on the first call."""
        if self._volume_list is None:
            members = self._read_members() if self.head.volumes else [self.itself]
            shared = None
            if self.head.volumes and "shared" in self.descriptor.tables:
                shared = SharedBlocks(self.pages, self.itself.table("shared"))
            content = Content(self.storage, self.crypto, {member.number: member.file for member in members}, shared)
            self._volume_list = VolumeList(members, [member.first for member in members], content)
        return self._volume_list

    def members_at(self, positions: Sequence[int]) -> list[VolumeIndex]:
        """Return the volume that holds each position."""
        members, first_positions, _ = self.volume_list()
        return [members[bisect_right(first_positions, position) - 1] for position in positions]

    def of_volume(self, member: VolumeIndex) -> "PagedIndex":
        """Open one volume's own index. Raise if its file is not the one that the root names."""
        start = bytes(self.storage.read([(member.file, 0, HEAD_BYTES)])[0])
        head = parse_head(start, member.volume.size, self.storage.address)
        if not isinstance(head, Head) or head.digest != member.volume.digest:
            raise damaged(self.storage.address, f"volume {member.file} is not the file that the root names")
        return type(self)(self.storage, head, self.crypto, member.file)

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        """Return the entry at each position of the archive."""
        owners = zip(self.members_at(positions), positions, strict=True)
        return self.entries_in([(member, position - member.first) for member, position in owners], _ENTRY)

    def entries_in(self, wanted: Sequence[tuple[VolumeIndex, int]], decoder: Decoder[T]) -> list[T]:
        """Return each entry, given as a volume and a number among its entries. Missing pages are fetched together."""
        rows = []
        entry_pages = {}
        missing = {}
        for member, position in wanted:
            page_number, row = divmod(position, ENTRIES_PER_PAGE)
            # This sum differs for every page of the archive, since no volume has more pages than samples.
            cache_key = member.first + page_number
            rows.append((cache_key, row))
            if cache_key in entry_pages:
                continue
            page = self._entry_pages.get(cache_key)
            if page:
                entry_pages[cache_key] = page
            else:
                missing[cache_key] = member.entries, page_number
        if missing:
            read = self.pages.read_often if self._entry_pages.has_overflowed else self.pages.read
            for cache_key, page in zip(missing, read(list(missing.values()), _with_offsets), strict=True):
                entry_pages[cache_key] = page
                self._entry_pages.put(cache_key, page, len(page[0]) + _PAGE_OVERHEAD_BYTES)
        try:
            entries = []
            for cache_key, row in rows:
                content, offsets = entry_pages[cache_key]
                entries.append(pages.decode_page(content[offsets[row] : offsets[row + 1]], decoder))
            return entries
        except (FailedCheck, IndexError):
            raise damaged(self.storage.address, "an entry of its index is missing or malformed") from None

    def cache_pages_of(self, wanted: Iterable[tuple["PagedIndex", Sequence[int]]]) -> None:
        """Fetch together the pages of entries that several indexes over this one's storage lack for some positions."""
        missing = {}
        for index, positions in wanted:
            # An index that is too large for its cache keeps its pages in another way.
            if index._entry_pages.has_overflowed:
                continue
            for member, position in zip(index.members_at(positions), positions, strict=True):
                page_number = (position - member.first) // ENTRIES_PER_PAGE
                if not index._entry_pages.get(member.first + page_number):
                    missing[index, member.first + page_number] = member.entries, page_number
        fetched = self.pages.read(list(missing.values()), _with_offsets) if missing else ()
        for (index, cache_key), page in zip(missing, fetched, strict=True):
            index._entry_pages.put(cache_key, page, len(page[0]) + _PAGE_OVERHEAD_BYTES)

    def scan(self, start: int, end: int) -> Iterator[Entry]:
        """Yield the entries from position `start` up to `end`, volume by volume, without caching their pages."""
        for member in self.members:
            first = max(start - member.first, 0)
            stop = min(end - member.first, member.volume.samples)
            if first < stop:
                page_number, row = divmod(first, ENTRIES_PER_PAGE)
                entries = chain.from_iterable(self.pages.scan(member.entries, _parser(_ENTRIES), page_number))
                yield from self._exactly(stop - first, islice(entries, row, None))

    def stored_entries(self, start: int, end: int) -> Iterator[Entry]:
        """Return the entries that the index lists for these positions. Without grouped rows, that is one a sample."""
        return self.scan(start, end)

    def facts_at(self, positions: Sequence[int]) -> list[list[Facts]]:
        """Return, for each position, the recorded facts of each of its files. A sample may have an empty list."""
        owners = self.members_at(positions)
        rows = [
            (member, *divmod(position - member.first, ENTRIES_PER_PAGE))
            for member, position in zip(owners, positions, strict=True)
        ]
        tables = {member: member.table("facts") for member in set(owners)}
        # A table of facts may end before its volume's samples do.
        needed = dict.fromkeys((member, number) for member, number, _ in rows if number < tables[member].place.pages)
        fact_pages = {}
        if needed:
            wanted = [(tables[member], number) for member, number in needed]
            fact_pages = dict(zip(needed, self.pages.read(wanted, _with_offsets), strict=True))
        facts: list[list[Facts]] = []
        try:
            for member, number, row in rows:
                content, offsets = fact_pages.get((member, number), (b"", ()))
                if row + 1 < len(offsets):
                    facts.append(pages.decode_page(content[offsets[row] : offsets[row + 1]], _FACTS_OF_ONE))
                else:
                    facts.append([])
        except FailedCheck:
            raise damaged(self.storage.address, "the facts in its index are malformed") from None
        return facts

    def find_keys(self, keys: Sequence[str]) -> list[int | None]:
        """Return the position of each sample key, or None where no sample has it."""
        positions: list[int | None] = []
        for start in range(0, len(keys), _KEYS_A_READ):
            batch = list(keys[start : start + _KEYS_A_READ])
            position_of = {entry.key: position for position, entry in self._candidates(batch)}
            positions += map(position_of.get, batch)
        return positions

    def find_file(self, file_id: str) -> tuple[int, File] | None:
        """Return the position of the sample that owns this file, and the file. Return None if there is no such file."""
        # A file whose name does not follow from its sample's key is in the table of names itself, after a zero byte.
        for position, entry in self._candidates([*names.keys_that_could_own(file_id), "\0" + file_id]):
            for file in entry.files:
                if file.id(entry.key) == file_id:
                    return position, file
        return None

    def facts(self, member: VolumeIndex, first_row: int = 0) -> Iterator[list[Facts]]:
        """Return, for each sample of a volume from `first_row` on, the recorded facts of each of its files.

        Files past a list's end have no facts.
        """
        page_number, row = divmod(first_row, ENTRIES_PER_PAGE)
        stored = chain.from_iterable(self.pages.scan(member.table("facts"), _parser(_FACTS), page_number))
        return islice(chain(stored, repeat([])), row, row + member.volume.samples - first_row)

    def facts_from(self, position: int) -> Iterator[list[Facts]]:
        """Return the recorded facts of every sample from this position to the end of the archive."""
        later = [member for member in self.members if member.first + member.volume.samples > position]
        return chain.from_iterable(self.facts(member, max(position - member.first, 0)) for member in later)

    def manifest(self, member: VolumeIndex) -> Chunked:
        """Read a volume's stock manifest, and check it against the hash that our index has for it."""
        volume = member.volume
        byte_range = member.file, volume.manifest_offset, volume.size - volume.manifest_offset
        manifest = read_manifest(self.storage, *byte_range, expected_hash=volume.manifest_hash)
        if not isinstance(manifest, Chunked):
            raise damaged(self.storage.address, "its stock manifest has the wrong layout")
        return manifest

    def describe(self) -> Iterator[Described]:
        """Yield every sample in order, with the size, digest and facts of each of its files. No block is read.

        A file's digest is among its facts, or else is made from the chunk hashes of the stock manifest's next file.
        """
        splits = self.split_of_each_sample()
        for member in self.members:
            stock_files = iter(self.manifest(member).files)
            entries = self.scan(member.first, member.first + member.volume.samples)
            for entry, file_facts, split in zip(entries, self.facts(member), splits, strict=False):
                files = []
                for file, facts in zip(entry.files, chain(file_facts, repeat(None)), strict=False):
                    try:
                        digest = facts.pop("digest", None) if facts else None
                        if not isinstance(digest, bytes):
                            digest = self.crypto.file_digest(list(map(bytes.fromhex, next(stock_files).chunks)))
                    except (StopIteration, ValueError):
                        raise damaged(self.storage.address, "its index and its stock manifest disagree") from None
                    files.append(DescribedFile(file.field, file.kind, file.size, digest[:DIGEST_BYTES], facts or None))
                yield Described(entry.key, split, entry.label, files)

    def split_of_each_sample(self) -> Iterator[str | None]:
        return chain.from_iterable(repeat(split, length) for split, length in self.contents.runs)

    def rejects(self) -> Iterator[Rejected]:
        """Return the records that the build set aside: those that the root lists, and then each volume's."""
        # An archive of one volume is its own only member, and must not be listed twice.
        files = dict.fromkeys([self.itself, *self.members])
        return chain.from_iterable(map(self.own_rejects, files))

    def own_rejects(self, member: VolumeIndex | None = None) -> Iterator[Rejected]:
        """Return the rejected records that one volume lists: by default, the file that was opened."""
        table = (member or self.itself).table("rejects")
        return chain.from_iterable(self.pages.scan(table, _parser(_REJECTS)))

    def buckets(self) -> Iterator[names.Bucket]:
        """Return every bucket of the hash table that leads from names to positions, in order."""
        return self.pages.scan(self.itself.table("names"), _parser(_BUCKET))

    def info(self) -> Info:
        """Return the archive's counts, sizes and settings, from its header, descriptor and list of volumes."""
        info = self.info_without_volumes()
        if self.head.volumes:
            info.volumes = [VolumeInfo(member.file, member.volume.size) for member in self.members]
        return info

    def info_without_volumes(self) -> Info:
        """Return what the header and the descriptor alone say of the archive."""
        head = self.head
        rows: Literal["grouped", "files"] = "grouped" if head.grouped else "files"
        totals = structs.asdict(self.contents.totals)
        del totals["tensors"]
        size = head.size + self.descriptor.volume_bytes
        manifest_bytes = head.size - head.manifest_offset + self.descriptor.volume_manifest_bytes
        return Info(
            layout="indexed",
            format_version=head.format_version,
            identity=self.identity,
            splits=self.contents.splits,
            label_field=self.label_field,
            encrypted=bool(head.key_fingerprint),
            key_fingerprint=head.key_fingerprint,
            opaque_names=head.opaque_names,
            authenticated=bool(head.key_fingerprint),
            volumes=[],
            missing=self.contents.missing,
            index_bytes=size - manifest_bytes - totals["block_bytes"],
            manifest_bytes=manifest_bytes,
            archive_bytes=size,
            warnings=[],
            rows=rows,
            **totals,
        )

    def _read_members(self) -> list[VolumeIndex]:
        """Read a root's table of volumes. Raise if it disagrees with the root's own counts."""
        (volumes,) = self.pages.read([(self.itself.table("volumes"), 0)], _parser(Decoder(list[Volume])))
        *first_positions, samples = accumulate((volume.samples for volume in volumes), initial=0)
        if samples != self.contents.totals.samples or len(volumes) != self.head.volumes:
            raise damaged(self.storage.address, "its volumes do not add up to its samples")
        members = []
        for index, (first, volume) in enumerate(zip(first_positions, volumes, strict=True)):
            number = index if volume.number is None else volume.number
            members.append(VolumeIndex(volume_name(volume.digest), number, first, volume))
        return members

    def _candidates(self, wanted_names: list[str]) -> Iterator[tuple[int, Entry]]:
        """Return the position and entry of each sample that may have one of these names. The caller checks which do."""
        positions = self.positions_named(wanted_names)
        return zip(positions, self.entries(positions), strict=True)

    def positions_named(self, candidates: list[str]) -> list[int]:
        """Look names up in the hash table, and return the positions listed for them. Some match only by collision."""
        table = self.itself.table("names")
        if not table.place.pages:
            return []
        hashes = [self.crypto.name_hash(name) for name in candidates]
        numbers = [names.bucket_number(name_hash, table.place.pages) for name_hash in hashes]
        buckets = {}
        missing = []
        for number in set(numbers):
            cached = self._buckets.get(number)
            if cached:
                buckets[number] = cached
            else:
                missing.append(number)
        if missing:
            fetched = self.pages.read([(table, number) for number in missing], _parser(_BUCKET))
            for number, bucket in zip(missing, fetched, strict=True):
                buckets[number] = bucket
                self._buckets.put(number, bucket, _BYTES_A_NAME * len(bucket[1]))
        matches: list[int] = []
        for number, name_hash in zip(numbers, hashes, strict=True):
            matches += names.positions_in(buckets[number], name_hash)
        return [position for position in matches if 0 <= position < self.contents.totals.samples]

    def _exactly(self, count: int, items: Iterator[T]) -> Iterator[T]:
        """Yield the first `count` items, and raise that the index is damaged if there are fewer."""
        for item in islice(items, count):
            count -= 1
            yield item
        if count:
            raise damaged(self.storage.address, "its index has fewer entries than samples")


def _parser(decoder: Decoder[T]) -> Callable[[bytes], T]:
    """Return a function that decodes an opened page with this decoder."""
    return lambda page: pages.decode_page(page, decoder)


def _with_offsets(page: bytes) -> tuple[memoryview, "array[int]"]:
    """Return a page that holds a list, still encoded, with the offset of each item and then the end of the last."""
    lengths = list(map(len, pages.decode_page(page, _UNPARSED)))
    list_header_size = len(page) - sum(lengths)
    return memoryview(page), array("I", accumulate(lengths, initial=list_header_size))
