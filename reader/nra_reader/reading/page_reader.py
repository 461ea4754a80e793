"""Fetching index pages as they are needed, and caching the latest within a fixed amount of memory.

Each table has a *directory*: the offset of each of its pages, and then the end of the last. It is fetched in *slices*.
"""

from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from nra_reader.format import pages
from nra_reader.format.crypto import Crypto, FailedCheck
from nra_reader.format.head import damaged
from nra_reader.format.records import Table
from nra_reader.limits import MAX_INDEX_PAGE_BYTES, MiB
from nra_reader.reading.page_spill import PageSpill
from nra_reader.storage import ROOT, Range, Storage

T = TypeVar("T")
_PAGES_A_SLICE = 256
_PAGES_A_READ = 256
_CACHED_DIRECTORY_BYTES = 16 * MiB


class PagedTable(NamedTuple):
    """One table of an index: where it lies, and the identity and name that its pages are sealed to."""

    file: str
    identity: bytes
    name: str
    place: Table
    # No page lies past this offset.
    end: int


class PageCache(Generic[T]):
    """A cache that drops its oldest quarter whenever it passes `capacity` bytes.

    It has no lock, so that it survives a fork. A race between threads can only miscount the size a little.
    """

    def __init__(self, capacity: int) -> None:
        self._items: dict[Hashable, tuple[T, int]] = {}
        self._capacity = capacity
        self._size = 0
        self.has_overflowed = False

    def get(self, cache_key: Hashable) -> T | None:
        item = self._items.get(cache_key)
        return item[0] if item else None

    def put(self, cache_key: Hashable, value: T, size: int) -> None:
        """Add a value that takes `size` bytes, unless it is there already. Past the capacity, drop the oldest."""
        if cache_key in self._items:
            return
        self._items[cache_key] = value, size
        self._size += size
        if self._size > self._capacity:
            self.has_overflowed = True
            # Each `list` is a snapshot, since another thread may add an item meanwhile.
            items = list(self._items.items())
            self._items = dict(items[len(items) // 4 + 1 :])
            self._size = sum(size for _, size in list(self._items.values()))


class PageReader:
    """Reads, checks and parses index pages. Bad bytes from a cache are dropped and fetched once more."""

    def __init__(self, storage: Storage, crypto: Crypto) -> None:
        self._storage = storage
        self._crypto = crypto
        self._slices: PageCache[array[int]] = PageCache(_CACHED_DIRECTORY_BYTES)
        self._spill = PageSpill(storage)

    def read(self, wanted: Sequence[tuple[PagedTable, int]], parse: Callable[[bytes], T]) -> list[T]:
        """Return each page, given as a table and a number, parsed. It takes two rounds of requests at most."""
        try:
            return self._read(wanted, parse)
        except _Retry:
            self._slices = PageCache(_CACHED_DIRECTORY_BYTES)
            return self._read(wanted, parse, last_try=True)

    def read_often(self, wanted: Sequence[tuple[PagedTable, int]], parse: Callable[[bytes], T]) -> list[T]:
        """Return pages as `read` does, for a table that is read all over and is too large for memory.

        Pages from a server are kept in a temporary file, so that few are fetched twice.
        """
        if self._storage.remote:
            try:
                ranges = self._checked_ranges(wanted, last_try=False)
                spans = [self._span(table, number) for table, number in wanted]
                return [
                    parse(pages.open_page(bytes(sealed), self._crypto, table.identity, table.name, number))
                    for (table, number), sealed in zip(wanted, self._spill.read(ranges, spans), strict=True)
                ]
            except (_Retry, FailedCheck):
                # The bad bytes may be those in the temporary file, so that is started anew.
                self._spill = PageSpill(self._storage)
        return self.read(wanted, parse)

    def scan(self, table: PagedTable, parse: Callable[[bytes], T], first: int = 0) -> Iterator[T]:
        """Yield a table's pages in order, parsed, from page number `first` on."""
        for start in range(first, table.place.pages, _PAGES_A_READ):
            numbers = range(start, min(start + _PAGES_A_READ, table.place.pages))
            wanted = [(table, number) for number in numbers]
            try:
                sealed_pages = self._storage.read(self._checked_ranges(wanted, last_try=False))
            except _Retry:
                self._slices = PageCache(_CACHED_DIRECTORY_BYTES)
                # Empty pages fail their check below, and are then read again singly.
                sealed_pages = [b""] * len(wanted)
            # Pages are opened one at a time, since each may unpack to far more than it takes.
            for number, sealed in zip(numbers, sealed_pages, strict=True):
                try:
                    yield parse(pages.open_page(bytes(sealed), self._crypto, table.identity, table.name, number))
                except FailedCheck:
                    yield from self.read([(table, number)], parse)

    def read_at(
        self, byte_range: Range, identity: bytes, name: str, parse: Callable[[bytes], T], last_try: bool = False
    ) -> T:
        """Return a page that no directory lists, such as the descriptor, parsed. A bad cached copy is fetched again."""
        _, _, size = byte_range
        try:
            if size > MAX_INDEX_PAGE_BYTES:
                raise FailedCheck("has an impossible size")
            sealed = bytes(self._storage.read([byte_range])[0])
            return parse(pages.open_page(sealed, self._crypto, identity, name, 0))
        except FailedCheck as failure:
            with suppress(_Retry):
                self._fail([byte_range], f"its index's {name}", failure, last_try)
        return self.read_at(byte_range, identity, name, parse, last_try=True)

    def _read(
        self, wanted: Sequence[tuple[PagedTable, int]], parse: Callable[[bytes], T], last_try: bool = False
    ) -> list[T]:
        """Try once to fetch, check and parse these pages. Raise `_Retry` if a bad cached copy was dropped."""
        ranges = self._checked_ranges(wanted, last_try)
        parsed = []
        for (table, number), byte_range, sealed in zip(wanted, ranges, self._storage.read(ranges), strict=True):
            try:
                parsed.append(parse(pages.open_page(bytes(sealed), self._crypto, table.identity, table.name, number)))
            except FailedCheck as failure:
                # Either the page is bad, or the directory slice that led to it.
                suspects = [byte_range, _slice_range(table, number)]
                self._fail(suspects, f"page {number} of its {table.name}", failure, last_try)
        return parsed

    def _checked_ranges(self, wanted: Sequence[tuple[PagedTable, int]], last_try: bool) -> list[Range]:
        """Return the byte range of each page. Fail if the directory gives one that no page could have."""
        ranges = self._listed_ranges(wanted)
        for (table, number), (_, offset, size) in zip(wanted, ranges, strict=True):
            if not 0 < size <= min(MAX_INDEX_PAGE_BYTES, table.end - offset):
                suspects = [_slice_range(table, number)]
                self._fail(suspects, f"the directory of its {table.name}", FailedCheck("is out of order"), last_try)
        return ranges

    def _listed_ranges(self, wanted: Sequence[tuple[PagedTable, int]]) -> list[Range]:
        """Return the byte range that its table's directory lists for each page, fetching the slices not yet cached.

        A directory needs no seal: a wrong offset leads to bytes that fail the page's own.
        """
        for table, number in wanted:
            directory_end = table.place.directory + 8 * (table.place.pages + 1)
            if number >= table.place.pages or directory_end > table.end:
                raise damaged(self._storage.address, f"its index lacks page {number} of its {table.name}")
        slice_ranges = [_slice_range(table, number) for table, number in wanted]
        slices = {}
        missing = []
        for slice_range in dict.fromkeys(slice_ranges):
            cached = self._slices.get(slice_range)
            if cached:
                slices[slice_range] = cached
            else:
                missing.append(slice_range)
        if missing:
            for slice_range, content in zip(missing, self._storage.read(missing), strict=True):
                slices[slice_range] = array("Q", _offsets(content))
                self._slices.put(slice_range, slices[slice_range], len(content))
        page_ranges = []
        for (table, number), slice_range in zip(wanted, slice_ranges, strict=True):
            within_slice = number % _PAGES_A_SLICE
            offset, end = slices[slice_range][within_slice : within_slice + 2]
            page_ranges.append((table.file, offset, end - offset))
        return page_ranges

    def _span(self, table: PagedTable, number: int) -> Range:
        """Return the byte range of all the pages that the same directory slice lists as this one.

        The range is empty if that slice is not cached, or is out of order.
        """
        offsets = self._slices.get(_slice_range(table, number)) or (0,)
        start = offsets[0]
        end = offsets[-1]
        size = end - start if start <= end <= table.end else 0
        return table.file, start, size

    def _fail(self, suspects: list[Range], what: str, failure: FailedCheck, last_try: bool) -> None:
        """Drop any cached copy of these bytes. Raise `_Retry` if a new fetch may help, or else report the damage."""
        if self._storage.forget(suspects) and not last_try:
            raise _Retry
        file, _, _ = suspects[0]
        volume = "" if file == ROOT else f"in volume {file}, "
        raise damaged(self._storage.address, f"{volume}{what} {failure}") from None


class _Retry(Exception):
    """The storage dropped its cached copy of some bad bytes, so reading them again may succeed."""


def _slice_range(table: PagedTable, number: int) -> Range:
    """Return the byte range of the directory slice that lists this page: 8 bytes a page, and 8 for the last's end."""
    first_page = number - number % _PAGES_A_SLICE
    page_count = min(_PAGES_A_SLICE, table.place.pages - first_page)
    return table.file, table.place.directory + 8 * first_page, 8 * (page_count + 1)


def _offsets(content: bytes | memoryview) -> Iterable[int]:
    return (offset for (offset,) in pages.OFFSET.iter_unpack(content))
