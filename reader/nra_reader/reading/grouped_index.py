"""The index of an archive with grouped rows. It lists only the groups, so a row's entry comes from its group.

A *group* is one stored file that holds many rows. A *series* is a sequence of groups in one volume, and its
`RowMap` tells which group holds which row.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.msgpack import Decoder

from nra_reader.errors import DamagedArchiveError
from nra_reader.format import groups, pages
from nra_reader.format.crypto import Crypto
from nra_reader.format.described import DIGEST_BYTES, Described, DescribedFile
from nra_reader.format.groups import GROUP_EXTENSIONS, GROUPS, GroupEntry, RowMap, Series, SeriesLayout
from nra_reader.format.head import Head, damaged
from nra_reader.format.records import Descriptor, Entry, File
from nra_reader.limits import MiB
from nra_reader.reading import group_rows
from nra_reader.reading.content import DamagedBlockError
from nra_reader.reading.group_rows import MALFORMED, ORIGIN, GroupRow, OpenGroup
from nra_reader.reading.page_reader import PageCache
from nra_reader.reading.paged_index import PagedIndex, VolumeIndex
from nra_reader.storage import ROOT, Storage

T = TypeVar("T")
_SERIES = partial(pages.decode_page, decoder=Decoder(list[Series]))
_SERIES_LAYOUT = partial(pages.decode_page, decoder=Decoder(SeriesLayout))
# Sorted positions. Unlike a list, a tuple of numbers is soon dropped from the garbage collector's rounds.
_Stretch = tuple[int, ...]
_GROUP_ENTRY = Decoder(GroupEntry)
_ENTRY = Decoder(Entry)
_GROUPS_A_READ = 64
_KEYS_A_READ = 1024
_OPEN_BYTES = 32 * MiB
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


class Group(Struct, gc=False):
    """One group of rows, known by its series and its number in that series."""

    placed: PlacedSeries
    row_map: RowMap
    number: int
    # The positions in the archive of the group's rows.
    positions: range


def _group(placed: PlacedSeries, row_map: RowMap, number: int) -> Group:
    starts = row_map.group_starts
    return Group(placed, row_map, number, range(placed.first + starts[number], placed.first + starts[number + 1]))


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
        self._open_groups: PageCache[OpenGroup] = PageCache(_OPEN_BYTES)
        self._fits_the_cache = self.contents.totals.file_bytes < _OPEN_BYTES

    @property
    def computes_keys(self) -> bool:
        """Whether a key is found from the stem and number in it, since the index has no table of names."""
        return not self.itself.table("names").place.pages

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        """Return the entry of the row at each position, reading the groups that are not cached."""
        return list(map(self._entry_of, self.rows_at(positions)))

    def rows_at(self, positions: Sequence[int]) -> list[GroupRow]:
        """Return the row at each position, reading the groups that are not cached."""
        wanted, stretches = self._by_group(positions)
        # Many runs of neighbours are a loader's window, whose groups will not be wanted again soon.
        are_runs = len(wanted) > _GROUPS_A_READ and len(positions) >= 2 * len(wanted)
        opened = self._cached_groups(wanted, keep=not are_runs or self._fits_the_cache)
        return _at_each(positions, stretches, map(OpenGroup.rows, opened, stretches))

    def samples_of(self, rows: Sequence[GroupRow], blank: dict[str, Any]) -> list[dict[str, Any]]:
        """Return each row as a sample, with the fields of `blank` that it lacks."""
        try:
            return group_rows.samples_of(rows, blank, self.label_field)
        except MALFORMED as error:
            if len(rows) == 1:
                raise self._malformed(rows[0][ORIGIN].entry, error) from None
        # Parsing the rows singly finds the group that is to blame.
        return [self.samples_of([row], blank)[0] for row in rows]

    def scan(self, start: int, end: int) -> Iterator[Entry]:
        """Yield the entries of the rows from position `start` up to `end`, reading a few groups at a time."""
        for batch in self.windows(start, end):
            for group, opened in zip(batch, self._cached_groups(batch), strict=True):
                positions = range(max(start, group.positions.start), min(end, group.positions.stop))
                yield from map(self._entry_of, opened.rows(positions))

    def mean_sizes(self, positions: Sequence[int]) -> list[int]:
        """Return, for each position, the mean size of the rows in its group. Unlike a row's own, it takes no block."""
        wanted, stretches = self._by_group(positions)
        sizes = (
            repeat(entry.extent.size // len(group.positions), len(stretch))
            for group, stretch, entry in zip(wanted, stretches, self._entries_of(wanted, _GROUP_ENTRY), strict=True)
        )
        return _at_each(positions, stretches, sizes)

    def stored_entries(self, start: int, end: int) -> Iterator[Entry]:
        """Return the entries of the groups that hold the positions from `start` up to `end`."""
        return chain.from_iterable(self._entries_of(batch, _ENTRY) for batch in self.windows(start, end))

    def group_at(self, position: int) -> Group:
        """Return the group that holds the row at this position."""
        (group,), _ = self._by_group([position])
        return group

    def windows(self, start: int, end: int) -> Iterator[list[Group]]:
        """Yield the groups that hold the positions from `start` up to `end`, in small batches of one series each."""
        while start < end:
            group = self.group_at(start)
            placed, row_map, first = group.placed, group.row_map, group.number
            stop = min(bisect_right(row_map.group_starts, end - 1 - placed.first), placed.series.groups)
            batch = [_group(placed, row_map, number) for number in range(first, min(stop, first + _GROUPS_A_READ))]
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
        if not file_id.endswith(tuple(GROUP_EXTENSIONS.values())):
            return None
        stem, _, _ = file_id.rpartition(".")
        # A group is named after a row's key, perhaps with its split's folder put in front.
        keys = [stem, *(stem.removeprefix(f"{split}/") for split in self.contents.splits)]
        candidates, _ = self._by_group(self._candidate_positions(list(dict.fromkeys(keys))))
        for group, entry in zip(candidates, self._entries_of(candidates, _ENTRY), strict=True):
            for file in entry.files:
                if file.id(entry.key) == file_id:
                    return group.positions.start, file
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

    def open_groups(self, wanted: Sequence[Group]) -> list[OpenGroup]:
        """Read each group's block, and cut it into rows. Raise if it has too many or too few."""
        entries = self._entries_of(wanted, _GROUP_ENTRY)
        try:
            contents = self.content.read([entry.extent for entry in entries])
        except DamagedBlockError as error:
            entry = next(entry for entry in entries if error.extent == entry.extent)
            raise DamagedArchiveError(
                f"The rows in {entry.file_id!r} cannot be read. {error}",
                cause=error.cause,
                advice=error.advice,
            ) from None
        opened = []
        for group, entry, content in zip(wanted, entries, contents, strict=True):
            try:
                opened.append(OpenGroup.of(entry, group.row_map, group.placed.first, group.positions, content))
            except MALFORMED as error:
                raise self._malformed(entry, error) from None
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

    def _by_group(self, positions: Sequence[int]) -> tuple[list[Group], list[_Stretch]]:
        """Return the groups that hold these positions, in order, and for each group its own of them, sorted.

        The work is for each group, and not for each position.
        """
        ordered = tuple(sorted(set(positions)))
        members, first_positions, _ = self.volume_list()
        by_member = [(members[number], part) for number, part in _cut_at(first_positions, ordered)]
        # This call fills `_series` for the volumes that have not been looked at.
        self.series_of(member for member, _ in by_member if member not in self._series)
        by_series = []
        for member, in_member in by_member:
            series_starts, all_series = self._series[member]
            by_series += [(all_series[number], part) for number, part in _cut_at(series_starts, in_member)]
        wanted = []
        stretches = []
        row_maps = self._row_maps_of([placed for placed, _ in by_series])
        for (placed, in_series), row_map in zip(by_series, row_maps, strict=True):
            for number, part in _cut_at(row_map.group_starts, in_series, placed.first):
                wanted.append(_group(placed, row_map, number))
                stretches.append(part)
        return wanted, stretches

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

    def _entries_of(self, wanted: Sequence[Group], decoder: Decoder[T]) -> list[T]:
        """Return the entry that the index lists for each group, as this decoder gives it."""
        numbers = [(group.placed.member, group.placed.first_group + group.number) for group in wanted]
        return self.entries_in(numbers, decoder)

    def _cached_groups(self, wanted: Sequence[Group], keep: bool = True) -> list[OpenGroup]:
        """Return each of these distinct groups as `open_groups` does, reading only those that are not cached.

        With `keep`, those are then cached too.
        """
        cache = self._open_groups
        cached = [cache.get(group.positions.start) for group in wanted]
        missing = [group for group, opened in zip(wanted, cached, strict=True) if opened is None]
        newly_opened = self.open_groups(missing) if missing else []
        for opened in newly_opened if keep else ():
            cache.put(opened.positions.start, opened, opened.size + _OBJECT_BYTES * len(opened.positions))
        rest = iter(newly_opened)
        return [opened or next(rest) for opened in cached]

    def _entry_of(self, row: GroupRow) -> Entry:
        try:
            return group_rows.entry_of(row, self.descriptor.naming)
        except MALFORMED as error:
            raise self._malformed(row[ORIGIN].entry, error) from None

    def _malformed(self, entry: GroupEntry, error: Exception) -> DamagedArchiveError:
        return damaged(self.storage.address, f"the group {entry.file_id!r} is malformed ({error})")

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


def _cut_at(starts: Sequence[int], ordered: _Stretch, origin: int = 0) -> Iterator[tuple[int, _Stretch]]:
    """Cut sorted positions by the spans that begin at `starts`, which count from `origin`.

    Yield the number of each span that has any, and its positions.
    """
    done = 0
    while done < len(ordered):
        following = bisect_right(starts, ordered[done] - origin)
        end = bisect_left(ordered, origin + starts[following], done) if following < len(starts) else len(ordered)
        yield following - 1, ordered[done:end]
        done = end


def _at_each(positions: Sequence[int], stretches: list[_Stretch], results: Iterable[Iterable[T]]) -> list[T]:
    """Return the result for each position, given the results for each stretch of the sorted positions."""
    ordered = list(chain.from_iterable(stretches))
    in_order = list(chain.from_iterable(results))
    if ordered == positions:
        return in_order
    return list(map(dict(zip(ordered, in_order, strict=True)).__getitem__, positions))
