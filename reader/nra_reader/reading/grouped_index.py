"""The index of an archive with grouped rows. It lists only the groups, so a row's entry comes from its line.

A *group* is one stored file with a line for each of its rows. A *series* is a sequence of groups in one volume, and its
`RowMap` tells which group holds which row.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

from msgspec.msgpack import Decoder

from nra_reader.errors import DamagedArchiveError
from nra_reader.format import groups, pages
from nra_reader.format.crypto import Crypto
from nra_reader.format.described import DIGEST_BYTES, Described, DescribedFile
from nra_reader.format.groups import GROUP_EXTENSION, GROUPS, RowMap, Series, SeriesLayout
from nra_reader.format.head import Head, damaged
from nra_reader.format.records import VALUES, Descriptor, Entry, File
from nra_reader.limits import MiB
from nra_reader.reading.content import DamagedBlockError, HeldExtent
from nra_reader.reading.page_reader import PageCache
from nra_reader.reading.paged_index import PagedIndex, VolumeIndex
from nra_reader.storage import ROOT, Storage

_SERIES = partial(pages.decode_page, decoder=Decoder(list[Series]))
_SERIES_LAYOUT = partial(pages.decode_page, decoder=Decoder(SeriesLayout))
_GROUPS_A_READ = 64
_KEYS_A_READ = 1024
# What Python takes for a line, or for a number in a list, beyond its bytes.
_OBJECT_BYTES = 48


class PlacedSeries(NamedTuple):
    """A series, and where it lies in the archive."""

    series: Series
    member: VolumeIndex
    # Its first position in the archive, its first group in the volume, and the page of its `SeriesLayout`.
    first: int
    first_group: int
    page: int


class Group(NamedTuple):
    """One group of rows, known by its series and its number in that series."""

    placed: PlacedSeries
    row_map: RowMap
    number: int

    @property
    def positions(self) -> range:
        """The positions in the archive of the group's rows."""
        starts = self.row_map.group_starts
        return range(self.placed.first + starts[self.number], self.placed.first + starts[self.number + 1])


class GroupedIndex(PagedIndex):
    """An `Index` whose samples are the rows in groups. Making a row's entry takes reading its group's block."""

    def __init__(
        self, storage: Storage, head: Head, crypto: Crypto, file: str = ROOT, descriptor: Descriptor | None = None
    ) -> None:
        super().__init__(storage, head, crypto, file, descriptor)
        # For each volume that has been looked at, the first position of each of its series, and those series.
        self._series: dict[VolumeIndex, tuple[list[int], list[PlacedSeries]]] = {}
        self._by_stem: dict[str | None, list[PlacedSeries]] | None = None
        self._row_maps: PageCache[RowMap] = PageCache(32 * MiB)
        self._lines: PageCache[tuple[Entry, list[bytes]]] = PageCache(32 * MiB)

    @property
    def computes_keys(self) -> bool:
        """Whether a key is found from the stem and number in it, since the index has no table of names."""
        return not self.itself.table("names").place.pages

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        """Return the entry of the row at each position, reading the groups that are not cached."""
        wanted = self._groups_at(positions)
        return [
            self._row_entry(group, position, group_entry, lines)
            for position, group, (group_entry, lines) in zip(positions, wanted, self._cached_lines(wanted), strict=True)
        ]

    def scan(self, start: int, end: int) -> Iterator[Entry]:
        """Yield the entries of the rows from position `start` up to `end`, reading a few groups at a time."""
        for batch in self.windows(start, end):
            for group, (group_entry, lines) in zip(batch, self._cached_lines(batch), strict=True):
                span = group.positions
                for position in range(max(start, span.start), min(end, span.stop)):
                    yield self._row_entry(group, position, group_entry, lines)

    def mean_sizes(self, positions: Sequence[int]) -> list[int]:
        """Return, for each position, the mean size of the rows in its group. Unlike a row's own, it takes no block."""
        wanted = self._groups_at(positions)
        entries = self._group_entries(wanted)
        return [entry.files[0].size // len(group.positions) for group, entry in zip(wanted, entries, strict=True)]

    def stored_entries(self, start: int, end: int) -> Iterator[Entry]:
        """Return the entries of the groups that hold the positions from `start` up to `end`."""
        return chain.from_iterable(map(self._group_entries, self.windows(start, end)))

    def group_at(self, position: int) -> Group:
        """Return the group that holds the row at this position."""
        return self._groups_at([position])[0]

    def windows(self, start: int, end: int) -> Iterator[list[Group]]:
        """Yield the groups that hold the positions from `start` up to `end`, in small batches of one series each."""
        while start < end:
            placed, row_map, first = self.group_at(start)
            stop = min(bisect_right(row_map.group_starts, end - 1 - placed.first), placed.series.groups)
            batch = [Group(placed, row_map, number) for number in range(first, min(stop, first + _GROUPS_A_READ))]
            yield batch
            start = batch[-1].positions.stop

    def find_keys(self, keys: Sequence[str]) -> list[int | None]:
        """Return the position of each sample key, or None where no row has it."""
        positions: list[int | None] = []
        for start in range(0, len(keys), _KEYS_A_READ):
            batch = list(keys[start : start + _KEYS_A_READ])
            candidates = self._candidate_positions(batch)
            entries = self.entries(candidates)
            position_of = {entry.key: position for position, entry in zip(candidates, entries, strict=True)}
            positions += map(position_of.get, batch)
        return positions

    def find_file(self, file_id: str) -> tuple[int, File] | None:
        """Return the position of the first row of the group with this file name, and the group's file, or None."""
        if not file_id.endswith(GROUP_EXTENSION):
            return None
        stem = file_id.removesuffix(GROUP_EXTENSION)
        # A group is named after a row's key, perhaps with its split's folder put in front.
        keys = [stem, *(stem.removeprefix(f"{split}/") for split in self.contents.splits)]
        candidates = self._groups_at(self._candidate_positions(list(dict.fromkeys(keys))))
        for group, entry in zip(candidates, self._group_entries(candidates), strict=True):
            if entry.key == stem:
                return group.positions.start, entry.files[0]
        return None

    def describe(self) -> Iterator[Described]:
        """Yield every row as a sample. The index has no digest of a row, so each is read and hashed."""
        for entry, split in zip(self.scan(0, self.contents.totals.samples), self.split_of_each_sample(), strict=True):
            files = []
            for file in entry.files:
                (content,) = self.content.read(file.extents)
                digest = self.crypto.chunk_hash(content) if content else self.crypto.file_digest([])
                files.append(DescribedFile(file.field, file.kind, len(content), digest[:DIGEST_BYTES], None))
            yield Described(entry.key, split, entry.label, files)

    def lines_of(self, wanted: Sequence[Group]) -> list[tuple[Entry, list[bytes]]]:
        """Read each group's block, and return the group's entry and its lines. Raise if it has too many or too few."""
        entries = self._group_entries(wanted)
        try:
            contents = self.content.read([entry.files[0].extents[0] for entry in entries])
        except DamagedBlockError as error:
            key = next(entry.key for entry in entries if error.extent in entry.files[0].extents)
            raise DamagedArchiveError(
                f"The rows in {key + GROUP_EXTENSION!r} cannot be read. {error}", cause=error.cause, advice=error.advice
            ) from None
        opened = []
        for group, entry, content in zip(wanted, entries, contents, strict=True):
            lines = content.split(b"\n")
            after_last_newline = lines.pop()
            if after_last_newline or len(lines) != len(group.positions):
                raise damaged(self.storage.address, f"{entry.key + GROUP_EXTENSION!r} has the wrong number of rows")
            opened.append((entry, lines))
        return opened

    def series_of(self, members: Iterable[VolumeIndex]) -> list[PlacedSeries]:
        """Return all the series of these volumes, in order. Each volume's list is read once, and then kept."""
        members = list(members)
        missing = [member for member in members if member not in self._series]
        if missing:
            # Page 0 of a volume's table lists its series, and each later page has the layout of one.
            series_lists = self.pages.read([(member.table(GROUPS), 0) for member in missing], _SERIES)
            for member, all_series in zip(missing, series_lists, strict=True):
                *first_positions, end = accumulate((series.samples for series in all_series), initial=member.first)
                if end != member.first + member.volume.samples:
                    raise damaged(self.storage.address, "its groups do not add up to its samples")
                first_groups = list(accumulate((series.groups for series in all_series), initial=0))
                placed = [
                    PlacedSeries(series, member, first_positions[number], first_groups[number], page=number + 1)
                    for number, series in enumerate(all_series)
                ]
                self._series[member] = first_positions, placed
        return [placed for member in members for placed in self._series[member][1]]

    def _groups_at(self, positions: Sequence[int]) -> list[Group]:
        """Return the group that holds each position, by finding its volume, then its series, then its group."""
        owners = self.members_at(positions)
        # This call fills `_series` for the volumes that have not been looked at.
        self.series_of(member for member in dict.fromkeys(owners) if member not in self._series)
        series = []
        for member, position in zip(owners, positions, strict=True):
            first_positions, all_series = self._series[member]
            series.append(all_series[bisect_right(first_positions, position) - 1])
        return [
            Group(placed, row_map, bisect_right(row_map.group_starts, position - placed.first) - 1)
            for position, placed, row_map in zip(positions, series, self._row_maps_of(series), strict=True)
        ]

    def _row_maps_of(self, series: Sequence[PlacedSeries]) -> list[RowMap]:
        """Return the row map of each series, from the cache or else from its layout's page."""
        row_maps = {}
        missing = []
        for first, placed in {placed.first: placed for placed in series}.items():
            cached = self._row_maps.get(first)
            if cached:
                row_maps[first] = cached
            else:
                missing.append(placed)
        if missing:
            wanted = [(placed.member.table(GROUPS), placed.page) for placed in missing]
            for placed, series_layout in zip(missing, self.pages.read(wanted, _SERIES_LAYOUT), strict=True):
                row_map = RowMap(placed.series, series_layout)
                if not row_map.fits():
                    raise damaged(self.storage.address, "its groups do not add up to its samples")
                row_maps[placed.first] = row_map
                objects = len(series_layout.sizes) + 2 * len(series_layout.runs) + 3 * len(series_layout.class_folders)
                self._row_maps.put(placed.first, row_map, _OBJECT_BYTES * objects)
        return [row_maps[placed.first] for placed in series]

    def _group_entries(self, wanted: Sequence[Group]) -> list[Entry]:
        """Return the entry that the index lists for each group. Raise unless each is one file in one block."""
        entries = self.entries_in([(group.placed.member, group.placed.first_group + group.number) for group in wanted])
        if any(len(entry.files) != 1 or len(entry.files[0].extents) != 1 for entry in entries):
            raise damaged(self.storage.address, "one of its groups is not one file in one block")
        return entries

    def _cached_lines(self, wanted: Sequence[Group]) -> list[tuple[Entry, list[bytes]]]:
        """Return each group's entry and lines as `lines_of` does, reading only the groups that are not cached."""
        # This sum differs for every group of the archive, since no series has more groups than rows.
        cache_keys = [group.placed.first + group.number for group in wanted]
        opened = {}
        missing = {}
        for cache_key, group in zip(cache_keys, wanted, strict=True):
            cached = self._lines.get(cache_key)
            if cached:
                opened[cache_key] = cached
            else:
                missing[cache_key] = group
        if missing:
            for cache_key, (entry, lines) in zip(missing, self.lines_of(list(missing.values())), strict=True):
                opened[cache_key] = entry, lines
                self._lines.put(cache_key, (entry, lines), entry.files[0].size + _OBJECT_BYTES * len(lines))
        return [opened[cache_key] for cache_key in cache_keys]

    def _row_entry(self, group: Group, position: int, group_entry: Entry, lines: list[bytes]) -> Entry:
        """Make the entry of the row at a position from its line, as if the row had been stored as a file of its own.

        The entry carries the row's bytes. A line without a key gets the one that its series computes for that row.
        """
        placed, row_map, group_number = group
        row = position - placed.first
        series = placed.series
        naming = self.descriptor.naming
        try:
            key, label, field, content = groups.open_line(lines[row - row_map.group_starts[group_number]], naming)
            if key is None and series.stem is None:
                raise ValueError("it has no key")
        except (ValueError, TypeError, ArithmeticError, LookupError, RecursionError) as error:
            cause = f"a row of {group_entry.key + GROUP_EXTENSION!r} is malformed ({error})"
            raise damaged(self.storage.address, cause) from None
        if key is None:
            key = row_map.key(row, label)
        if content is None:
            return Entry(key, label, [])
        block = group_entry.files[0].extents[0]
        extent = HeldExtent(block.volume, block.offset, block.stored_size, block.check, 0, len(content), content)
        kind, extension = ("json", ".json") if field == VALUES else ("text", ".txt")
        stem = groups.id_stem(key, series.folder, naming)
        # A file whose name starts with its sample's key records only the rest.
        follows_key = stem == key
        name = extension if follows_key else stem + extension
        return Entry(key, label, [File(field, kind, name, follows_key, [extent])])

    def _candidate_positions(self, keys: list[str]) -> list[int]:
        """Return the positions that may have these keys. The caller reads those rows to see which do.

        Without a table of names, a key is a stem and a number, and is looked for in the series that have that stem.
        """
        if not self.computes_keys:
            return self.positions_named(keys)
        if self._by_stem is None:
            by_stem: dict[str | None, list[PlacedSeries]] = {}
            for placed in self.series_of(self.members):
                by_stem.setdefault(placed.series.stem, []).append(placed)
            # It is set only once it is whole, since another thread may be looking.
            self._by_stem = by_stem
        series = []
        numbers = []
        for key in keys:
            stem_and_number = groups.stem_and_number(key)
            if not stem_and_number:
                continue
            stem, number = stem_and_number
            for placed in self._by_stem.get(stem, ()):
                if placed.series.first <= number < placed.series.end and key.startswith(placed.series.folder):
                    series.append(placed)
                    numbers.append(number)
        positions = []
        for placed, number, row_map in zip(series, numbers, self._row_maps_of(series), strict=True):
            row = row_map.row_with(number)
            if row is not None:
                positions.append(placed.first + row)
        return positions
