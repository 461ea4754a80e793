"""Several datasets as one, by weight. Saved states depend on which sample is where: it must not change.

A source's *draws* are the samples that it gives to the mixture, numbered from 0. They go through the source in its own
order as often as it fits whole, and the rest come from a shuffle of it.
"""

import copy
import json
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import accumulate
from numbers import Real
from typing import Any, Literal, Self, TypeVar

from blake3 import blake3

from nra_reader.batching import batched_by_size
from nra_reader.errors import UsageError
from nra_reader.limits import MiB
from nra_reader.reading import columns
from nra_reader.reading.access import Adjust, SampleAccess
from nra_reader.reading.chance import apportion, shares_of
from nra_reader.reading.samples import Samples, samples_in_pass, transformed, with_stored_videos
from nra_reader.storage import Storage
from nra_reader.storage.cancelling import this_threads_canceller
from nra_reader.training.arguments import require_samples, whole_number
from nra_reader.training.labels import merge_features, renumber
from nra_reader.training.shuffle import ReversibleShuffle

T = TypeVar("T")
_BATCH_BYTES = 16 * MiB
_BATCH_SAMPLES = 1024
_THREADS_A_BATCH = 16


def mix(
    sources: Iterable[Samples],
    weights: Iterable[float] | None = None,
    *,
    length: int | None = None,
    seed: int = 0,
    labels: Literal["same", "union", "keep"] = "same",
) -> "Mixture":
    """Return `length` samples, of which each source gives exactly its share by weight. No sample of a source comes
    again before all of its others have come.

    The weights are by default the sources' lengths, and `length` the least that holds every sample. `seed` picks the
    samples of a pass that is not whole. With a `length`, each epoch of a loader goes on where the last one stopped.
    Where label names differ, `labels` says what to do: refuse ("same"), number them by name in one list ("union"), or
    leave the numbers and drop the names ("keep").
    """
    # A single dataset or a dict is iterable too, and is refused as an empty list is.
    sources = [] if isinstance(sources, Samples | dict) else list(sources)
    if not sources:
        raise UsageError("mix takes a list of archives, views or mixtures, with at least one in it.")
    for source in sources:
        require_samples("mix", source)
    weights = [len(source) for source in sources] if weights is None else list(weights)
    if len(weights) != len(sources) or not all(map(_is_weight, weights)):
        raise UsageError(f"weights is {weights!r}. Give a number of at least 0 for each of the {len(sources)} sources.")
    if not any(weights):
        raise UsageError("Every source is empty or has a weight of 0, so there is nothing to mix.")
    for source, weight in zip(sources, weights, strict=True):
        if weight and not len(source):
            name = source.access.name
            raise UsageError(f"{name} has no samples, so it cannot have the weight {weight}. Leave it out.")
    has_length = length is not None
    if length is None:
        shares = zip(sources, shares_of(weights), strict=True)
        length = max(math.ceil(len(source) / share) for source, share in shares if share)
    counts = apportion(whole_number("length", length, least=1), weights)
    return Mixture(sources, counts, whole_number("seed", seed), labels, has_length)


def _is_weight(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


class Mixture(Samples):
    """Several datasets as one, made by `mix`. Which sample is at a position is computed, so length costs no memory."""

    access: "MixtureAccess"

    def __init__(self, sources: list[Samples], counts: list[int], seed: int, labels: str, has_length: bool) -> None:
        self.transform = None
        self.access = MixtureAccess(sources, counts, seed, labels, has_length)
        self.features = self.access.features

    @property
    def sources(self) -> tuple[Samples, ...]:
        return self.access.sources

    @property
    def counts(self) -> tuple[int, ...]:
        """How many samples each source gives to the whole mixture."""
        return self.access.counts

    def __iter__(self) -> Iterator[Any]:
        """Yield the samples in order, fetched in batches of a bounded size."""
        for places in self.access.place_batches():
            sized_places = zip(places, self.access.sizes(places), strict=True)
            for batch in batched_by_size(sized_places, lambda pair: pair[1], _BATCH_BYTES, _BATCH_SAMPLES):
                yield from self.present(self.access.fetch([place for place, _ in batch]))

    def prepare(self) -> None:
        for source in self.sources:
            source.prepare()

    def __repr__(self) -> str:
        return f"<Mixture of {len(self.sources):,} sources: {len(self):,} samples of {', '.join(self.features)}>"


class MixtureAccess(SampleAccess):
    """Works out which source's sample lies at each place of a mixture, and asks the sources for them."""

    origin_columns = (*SampleAccess.origin_columns, columns.SOURCE)

    def __init__(self, sources: list[Samples], counts: list[int], seed: int, labels: str, has_length: bool) -> None:
        """`counts` has the draws of each source. `has_length` says whether the user gave `mix` a length."""
        self.sources = tuple(sources)
        self.counts = tuple(counts)
        self.place_count = sum(counts)
        self.features, self._new_label_numbers = merge_features(sources, labels)
        self._seed = seed
        self._has_length = has_length
        # For each source, the draws of all the sources before it, and then the total.
        self._draws_before = list(accumulate(counts, initial=0))
        # A negative epoch keeps each shuffle apart from any that a loader uses.
        self._shuffles = [ReversibleShuffle(len(source), seed, -1 - number) for number, source in enumerate(sources)]
        # For each source, the place in its shuffle at which the draws that follow its whole passes begin.
        self.shuffle_starts = (0,) * len(sources)

    @property
    def name(self) -> str:
        return "This mixture" if self.selection is None else "This view of a mixture"

    def storages(self) -> list[Storage]:
        return [storage for source in self.sources for storage in source.access.storages()]

    def versions(self) -> list[str]:
        return [version for source in self.sources for version in source.access.versions()]

    def has_stock_blocks(self) -> bool:
        return any(source.access.has_stock_blocks() for source in self.sources)

    def whole_identity(self) -> dict[str, Any]:
        """Return a hash of the sources, their counts and the seed, as the `archive` of a loader's state."""
        identities = [source.access.identity() for source in self.sources]
        recipe = json.dumps([identities, self.counts, self._seed], sort_keys=True)
        return {"archive": f"mixture {blake3(recipe.encode()).hexdigest(16)}", "split": None}

    @property
    def changes_each_pass(self) -> bool:
        """Whether the next pass has other samples: a given length leaves a source partly drawn, or a source changes.

        A view, which has a `selection`, keeps its samples in every pass, since the user chose those very samples.
        """
        if self.selection is not None:
            return False
        for source, count in zip(self.sources, self.counts, strict=True):
            if not count:
                continue
            if source.access.changes_each_pass or (self._has_length and count % len(source)):
                return True
        return False

    def in_pass(self, data_pass: int) -> Self:
        """Return the mixture for a later pass, in which each source's shuffle goes on where the last pass stopped."""
        if not data_pass or not self.changes_each_pass:
            return self
        sources = []
        shuffle_starts = []
        for source, count in zip(self.sources, self.counts, strict=True):
            whole_passes, start = divmod(data_pass * count, len(source)) if count else (0, 0)
            # A mixture among the sources goes to its own next pass once all of it has been drawn.
            sources.append(samples_in_pass(source, min(data_pass, whole_passes)))
            if not self._has_length:
                start = 0
            shuffle_starts.append(start)
        later = copy.copy(self)
        later.sources = tuple(sources)
        later.shuffle_starts = tuple(shuffle_starts)
        return later

    def with_stored_videos(self) -> Self:
        other = copy.copy(self)
        other.sources = tuple(map(with_stored_videos, self.sources))
        return other

    def find(self, sample_keys: Sequence[str]) -> list[list[int]]:
        """Return, for each key, every place of the mixture at which a sample with that key is drawn."""
        places: list[list[int]] = [[] for _ in sample_keys]
        for number, source in enumerate(self.sources):
            if not self.counts[number]:
                continue
            for places_of_key, places_in_source in zip(places, source.access.find(sample_keys), strict=True):
                for place_in_source in places_in_source:
                    for position in source.access.positions_of(place_in_source):
                        places_of_key += self._places_drawing(number, position)
        return places

    def choose_place(self, sample_key: str, places: list[int]) -> int:
        """Return the first of the places that have this key. Raise if they are samples of different archives."""
        archives = {self.archive_at(place) for place in places}
        if len(archives) > 1:
            raise UsageError(
                f"{len(archives)} archives of this mixture have {sample_key!r}. Use a position, or ask a source."
            )
        return super().choose_place(sample_key, places)

    def archive_at(self, place: int) -> str:
        """Return the identity of the archive that holds the sample at a place, through any nested mixtures."""
        number, position = self._source_and_position(place)
        source = self.sources[number].access
        if isinstance(source, MixtureAccess):
            return source.archive_at(source.places([position])[0])
        return str(source.whole_identity()["archive"])

    def fetch(self, places: Sequence[int]) -> list[tuple[int, Any]]:
        """Return, for each place, the number of its source and what that source fetched."""
        return list(self._ask_sources(places, lambda source, source_places: source.fetch(source_places)))

    def sizes(self, places: Sequence[int]) -> list[int]:
        return [
            size for _, size in self._ask_sources(places, lambda source, source_places: source.sizes(source_places))
        ]

    def parse(self, fetched: tuple[int, Any], adjust: Adjust | None) -> Any:
        """Have the source parse its sample, give that the mixture's fields and labels, and then transform it."""
        number, fetched_by_source = fetched

        def conform(sample: dict[str, Any]) -> None:
            self._conform(number, self.features, sample)
            if adjust:
                adjust(sample)

        source = self.sources[number]
        sample = source.access.parse(fetched_by_source, conform)
        return sample if source.transform is None else transformed(sample, source.transform)

    def rows(self, places: Sequence[int], names: Sequence[str], media: bool) -> Iterator[dict[str, Any]]:
        """Yield each place's row from its source, with None for the columns that it lacks, and the source's number."""

        def rows_of(source: SampleAccess, source_places: list[int]) -> Iterator[dict[str, Any]]:
            source_columns = {*source.features, *source.origin_columns, *columns.fact_names(source.features)}
            return source.rows(source_places, [name for name in names if name in source_columns], media)

        for number, row in self._ask_sources(places, rows_of):
            self._conform(number, names, row)
            row[columns.SOURCE] = number
            yield row

    def _draw_at(self, place: int) -> tuple[int, int]:
        """Return the number of the source that a place draws from, and which of that source's draws it is.

        The draws of each half of the sources are spread evenly among the other half's, and so on within each half.
        """
        low = 0
        high = len(self.sources)
        draws_before = self._draws_before
        while high - low > 1:
            middle = (low + high) // 2
            left_draws = draws_before[middle] - draws_before[low]
            total = draws_before[high] - draws_before[low]
            # Of the first n places, n * left_draws / total go to the left half, rounded to the nearest whole number.
            left_before = (2 * place * left_draws + total) // (2 * total)
            if (2 * (place + 1) * left_draws + total) // (2 * total) > left_before:
                high = middle
                place = left_before
            else:
                low = middle
                place -= left_before
        return low, place

    def _place_of_draw(self, source_number: int, draw: int, low: int, high: int) -> int:
        """Return the place of a source's draw among the draws of the sources from `low` up to `high`.

        This is the inverse of `_draw_at`, which spreads each half of the sources evenly among the other.
        """
        if high - low == 1:
            return draw
        middle = (low + high) // 2
        left_draws = self._draws_before[middle] - self._draws_before[low]
        total = self._draws_before[high] - self._draws_before[low]
        if source_number < middle:
            place_in_half = self._place_of_draw(source_number, draw, low, middle)
            rounded_up = -(-(2 * place_in_half + 1) * total // (2 * left_draws))
            return rounded_up - 1
        place_in_half = self._place_of_draw(source_number, draw, middle, high)
        return (2 * place_in_half + 1) * total // (2 * (total - left_draws))

    def _source_and_position(self, place: int) -> tuple[int, int]:
        """Return the number of the source that a place draws from, and the position of the sample in that source.

        Whole passes go through the source in its own order. The draws that are left over come from its shuffle.
        """
        number, draw = self._draw_at(place)
        length = len(self._shuffles[number])
        passes, position = divmod(draw, length)
        if passes < self.counts[number] // length:
            return number, position
        return number, self._shuffles[number][(self.shuffle_starts[number] + position) % length]

    def _places_drawing(self, source_number: int, position: int) -> list[int]:
        """Return the places that draw the sample at a position of a source: one a whole pass, and perhaps one more."""
        length = len(self.sources[source_number])
        count = self.counts[source_number]
        draws_in_whole_passes = count - count % length
        draws = list(range(position, draws_in_whole_passes, length))
        place_in_shuffle = self._shuffles[source_number].place_of(position)
        last_draw = draws_in_whole_passes + (place_in_shuffle - self.shuffle_starts[source_number]) % length
        if last_draw < count:
            draws.append(last_draw)
        return [self._place_of_draw(source_number, draw, 0, len(self.sources)) for draw in draws]

    def _ask_sources(
        self, places: Sequence[int], ask: Callable[[SampleAccess, list[int]], Iterable[T]]
    ) -> Iterator[tuple[int, T]]:
        """Call `ask` once for each source, with that source's own places for its share of `places`.

        Return the answers in the order of `places`, each with its source's number. Remote sources are asked at once.
        """
        drawn = [self._source_and_position(place) for place in places]
        positions_by_source: dict[int, list[int]] = {}
        for number, position in drawn:
            positions_by_source.setdefault(number, []).append(position)
        sources = [self.sources[number].access for number in positions_by_source]
        calls = [
            partial(ask, source, source.places(positions))
            for source, positions in zip(sources, positions_by_source.values(), strict=True)
        ]
        storages = (storage for source in sources for storage in source.storages())
        if len(calls) > 1 and any(storage.remote for storage in storages):
            results = _side_by_side(calls)
        else:
            results = [call() for call in calls]
        answers = dict(zip(positions_by_source, map(iter, results), strict=True))
        return ((number, next(answers[number])) for number, _ in drawn)

    def _conform(self, source_number: int, names: Iterable[str], sample: dict[str, Any]) -> None:
        """Change a source's sample in place: set each of `names` that it lacks to None, and renumber its labels."""
        for name in names:
            sample.setdefault(name, None)
        renumber(sample, self.sources[source_number], self._new_label_numbers[source_number])


def _side_by_side(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Run the calls on threads, and return their results in order. Cancelling this thread's reads cancels theirs.

    A batch from many servers or archives then waits for one round trip, and not for one each.
    """
    canceller = this_threads_canceller()
    futures = [Future[T]() for _ in calls]
    # All the threads take their jobs from this one iterator.
    jobs = iter(list(zip(calls, futures, strict=True)))

    def work() -> None:
        canceller.cover_this_thread()
        for call, future in jobs:
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    for _ in range(min(len(calls), _THREADS_A_BATCH)):
        threading.Thread(target=work, name="nra-mixture", daemon=True).start()
    return [future.result() for future in futures]
