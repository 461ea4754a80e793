"""The interface through which loaders and mixtures read an archive, a view or a mixture: its `access` attribute.

It is kept apart from `Samples`, so that what a user sees on an archive is only what a user needs.

A *place* numbers a sample in the whole archive, split or mixture. A view lists some places, and a *position* counts
through that list. Without a view, the two are equal.
"""

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, cast

from nra_reader.errors import UsageError
from nra_reader.format.records import KEY_FIELD
from nra_reader.reading import columns
from nra_reader.reading.columns import Features, Row

if TYPE_CHECKING:
    from nra_reader.reading.selection import Selection
    from nra_reader.storage import Storage

# A function that changes a parsed sample in place, before any transform sees it.
Adjust = Callable[[dict[str, Any]], None]
# A scan reads this many rows at once, so that neighbouring index pages go in few requests.
_ROWS_A_READ = 8192


class SampleAccess(ABC):
    """Finds, weighs, fetches and parses samples by place. An archive and a mixture each fill in the abstract part."""

    features: Features
    place_count: int
    # The places that a view lists, or None if this is no view.
    selection: "Selection | None" = None
    # The columns that are no fields, and say where a sample is from.
    origin_columns: tuple[str, ...] = (KEY_FIELD, columns.SPLIT)

    @property
    @abstractmethod
    def name(self) -> str:
        """What error messages call this data."""

    @abstractmethod
    def storages(self) -> list["Storage"]:
        """Return the storage of each archive that is read."""

    @abstractmethod
    def versions(self) -> list[str]:
        """Return the identity of the archive in each of `storages`."""

    @abstractmethod
    def has_stock_blocks(self) -> bool:
        """Return whether the stock tool wrote any of the archives, so that one sample may bring megabytes."""

    @abstractmethod
    def whole_identity(self) -> dict[str, Any]:
        """Return the `archive` and `split` entries of a loader's state. They ignore any view."""

    @abstractmethod
    def find(self, sample_keys: Sequence[str]) -> list[list[int]]:
        """Return, for each key, the places that have it, whether or not the view lists them."""

    @abstractmethod
    def sizes(self, places: Sequence[int]) -> list[int]:
        """Return the bytes that fetching each place would hold, from the index alone."""

    @abstractmethod
    def fetch(self, places: Sequence[int]) -> list[Any]:
        """Read and check the bytes at each place, and return them in the form that `parse` takes."""

    @abstractmethod
    def parse(self, fetched: Any, adjust: Adjust | None) -> Any:
        """Turn one result of `fetch` into a sample, and apply `adjust` to it."""

    def parse_all(self, fetched: Sequence[Any]) -> list[Any]:
        """Turn each result of `fetch` into a sample."""
        return [self.parse(item, None) for item in fetched]

    @abstractmethod
    def rows(self, places: Sequence[int], names: Sequence[str], media: bool) -> Iterator[dict[str, Any]]:
        """Yield a row for each place, with at least the columns of these full names.

        Without `media`, a file of media in a field of mixed kinds is not fetched, and is None.
        """

    @property
    def changes_each_pass(self) -> bool:
        """Whether a loader finds other samples here in each epoch, as in a mixture with a `length`."""
        return False

    def in_pass(self, data_pass: int) -> Self:
        """Return the samples that a loader takes after it has gone through this data `data_pass` times."""
        return self

    @abstractmethod
    def with_stored_videos(self) -> Self:
        """Return a copy that fetches no video with its sample, and gives each as a `StoredVideo`."""

    def __len__(self) -> int:
        return self.place_count if self.selection is None else len(self.selection)

    def identity(self) -> dict[str, Any]:
        """Return the entries by which a loader's state knows that it was saved for this very data."""
        view = {} if self.selection is None else {"view": self.selection.digest}
        return self.whole_identity() | view | {"samples": len(self)}

    def includes(self, place: int) -> bool:
        """Return whether the view lists this place. Data that is no view includes every place."""
        return self.selection is None or place in self.selection

    def places(self, which: Iterable[SupportsIndex | str]) -> list[int]:
        """Return the place of each position or key. A negative position counts from the end."""
        wanted = list(which)
        length = len(self)
        selection = self.selection
        if set(map(type, wanted)) == {int}:
            # A loader gives plain positions, which need no look at each one.
            positions = cast(list[int], wanted)
            if min(positions) >= 0 and max(positions) < length:
                return positions if selection is None else selection.places[positions].tolist()
        sample_keys = [item for item in wanted if isinstance(item, str)]
        places_of_keys = iter(self.find(sample_keys)) if sample_keys else iter(())
        places = []
        for item in wanted:
            if isinstance(item, str):
                included = [place for place in next(places_of_keys) if self.includes(place)]
                places.append(self.choose_place(item, included))
                continue
            if item is None:
                raise UsageError("A selection has a missing value. Fill it, as with False in a column of booleans.")
            position = operator.index(item)
            if not -length <= position < length:
                raise IndexError(f"{self.name} has {length:,} samples, so none at {position:,}")
            place = position % length if selection is None else selection[position]
            places.append(place)
        return places

    def choose_place(self, sample_key: str, places: list[int]) -> int:
        """Return which of the places that have this key is meant by it. Raise KeyError if there are none."""
        if not places:
            raise KeyError(f"{self.name} has no sample {sample_key!r}")
        return places[0]

    def positions_of(self, place: int) -> list[int]:
        """Return the positions at which a place appears. A view may list it never, or several times."""
        return [place] if self.selection is None else self.selection.positions_of(place)

    def sizes_at(self, positions: Iterable[int]) -> list[int]:
        """Return the bytes that fetching each position would hold, from the index alone."""
        return self.sizes(self.places(positions))

    def place_batches(self) -> Iterator[Sequence[int]]:
        """Yield the place of every position, in order, some thousands at a time."""
        for start in range(0, len(self), _ROWS_A_READ):
            stop = min(start + _ROWS_A_READ, len(self))
            if self.selection is None:
                yield range(start, stop)
            else:
                yield self.selection.places[start:stop].tolist()

    def scan(self, names: Sequence[str], media: bool = True) -> Iterator[Row]:
        """Return a row for every position, with these columns. A name may be short, as `duration` is."""
        full_names = {name: columns.full_name(name, self.features, self.origin_columns, self.name) for name in names}
        wanted = list(dict.fromkeys(full_names.values()))
        rows = chain.from_iterable(self.rows(places, wanted, media) for places in self.place_batches())
        return (Row({name: row[full_name] for name, full_name in full_names.items()}) for row in rows)

    def column(self, name: str) -> Iterator[Any]:
        """Return the value of one column at every position, read as it is iterated."""
        return map(operator.itemgetter(name), self.scan([name]))

    def view_of(self, places: Any) -> Self:
        """Return a copy that lists only these places, given as a list or an array."""
        from nra_reader.reading.selection import Selection

        view = copy.copy(self)
        view.selection = Selection(places, self.place_count)
        return view
