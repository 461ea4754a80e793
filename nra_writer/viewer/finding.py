"""Which samples the page lists: those that pass its filters, a page at a time, from the index alone."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, islice
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from nra_reader.errors import UsageError
from nra_reader.field_types.base import class_name
from nra_reader.format.records import KEY_FIELD
from nra_reader.reading import columns
from nra_reader.reading.archive import Archive

PAGE_SAMPLES = 48
# A filter reads rows in growing batches up to this size, and then answers with what it has, so the page can go on.
_FIRST_BATCH = 256
_LAST_BATCH = 8192
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class FactCondition(Struct):
    """A condition on a recorded fact, such as `image.width < 64`."""

    fact: str
    comparison: Literal["=", "!=", "<", "<=", ">", ">="]
    value: str


class PageQuery(Struct):
    """What the page asks for: up to `count` samples that pass its filters, from the position `start` on."""

    start: Annotated[int, Meta(ge=0)] = 0
    count: Annotated[int, Meta(ge=1, le=PAGE_SAMPLES)] = PAGE_SAMPLES
    among: Literal["all", "listed", "marked"] = "all"
    split: str | None = None
    label: str | None = None
    conditions: list[FactCondition] = []


class SampleHeading(Struct):
    """What the page shows of a sample before it has fetched the sample."""

    position: int
    key: str
    split: str | None
    label: str | None


class FoundPage(Struct):
    """Some samples that passed the filters, and the position from which to go on, which is None at the end."""

    samples: list[SampleHeading]
    next: int | None


class SampleFinder:
    """Finds samples in a whole archive, by filters or by key."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self.label_field = archive.index.label_field
        self._label_feature = archive.features.get(self.label_field or "", {})
        self.label_names: list[str] = self._label_feature.get("names") or []
        self._fact_types = columns.fact_types(archive.features)
        self.facts = list(self._fact_types)
        runs = archive.index.contents.runs
        self._run_splits = [split for split, _ in runs]
        self._run_starts = list(accumulate((length for _, length in runs), initial=0))

    def page(self, query: PageQuery, among: Sequence[int] | None) -> FoundPage:
        """Return the next samples for a query. `among` has, in order, the only positions that may be listed."""
        candidates = self._candidates(query, among)
        tests = self._tests(query)
        found: list[int] = []
        if not tests:
            found = list(islice(candidates, query.count))
        batch_size = _FIRST_BATCH
        while tests and len(found) < query.count and batch_size <= _LAST_BATCH:
            batch = list(islice(candidates, batch_size))
            rows = self._archive.select(batch).access.scan([name for name, _ in tests], media=False)
            for position, row in zip(batch, rows, strict=True):
                if all(test(row[name]) for name, test in tests):
                    found.append(position)
            batch_size *= 2
        following = found[query.count] if len(found) > query.count else next(candidates, None)
        return FoundPage(self.headings(found[: query.count]), following)

    def headings(self, positions: Sequence[int]) -> list[SampleHeading]:
        names = [KEY_FIELD, self.label_field] if self.label_field else [KEY_FIELD]
        rows = self._archive.select(positions).access.scan(names, media=False)
        headings = []
        for position, row in zip(positions, rows, strict=True):
            label = self.label_text(row[self.label_field]) if self.label_field else None
            headings.append(SampleHeading(position, row[KEY_FIELD], self.split_at(position), label))
        return headings

    def positions_of(self, sample_keys: Sequence[str]) -> list[int]:
        """Return the position of each key. Raise for one that no sample has."""
        positions = []
        for sample_key, places in zip(sample_keys, self._archive.access.find(sample_keys), strict=True):
            if not places:
                raise UsageError(f"No sample has the key {sample_key!r}.")
            positions.append(places[0])
        return positions

    def split_at(self, position: int) -> str | None:
        return self._run_splits[bisect_right(self._run_starts, position) - 1]

    def label_text(self, label: Any) -> str | None:
        """Return a label as the page shows it: by its class's name where it has one."""
        return None if label is None else class_name(label, self._label_feature)

    def _candidates(self, query: PageQuery, among: Sequence[int] | None) -> Iterator[int]:
        """Return the positions from the query's start that lie in its split. This reads nothing."""
        if among is not None:
            later = among[bisect_left(among, query.start) :]
            return (position for position in later if query.split in (None, self.split_at(position)))
        runs = zip(self._run_splits, self._run_starts, self._run_starts[1:], strict=False)
        spans = [range(max(start, query.start), stop) for split, start, stop in runs if query.split in (None, split)]
        return chain.from_iterable(spans)

    def _tests(self, query: PageQuery) -> list[tuple[str, Callable[[Any], bool]]]:
        """Return the column and the test of each filter that has to read rows."""
        tests = [(condition.fact, self._fact_test(condition)) for condition in query.conditions]
        if query.label is not None:
            if self.label_field is None:
                raise UsageError("This archive has no labels.")
            if self.label_names and query.label not in self.label_names:
                raise UsageError(f"There is no class {query.label!r}.")
            tests.append((self.label_field, lambda label: query.label in self._label_texts(label)))
        return tests

    def _label_texts(self, label: Any) -> list[str | None]:
        """Return the text of a sample's label, or of each one if it has several."""
        label = label.tolist() if hasattr(label, "tolist") else label
        return [self.label_text(one) for one in (label if isinstance(label, list | tuple) else [label])]

    def _fact_test(self, condition: FactCondition) -> Callable[[Any], bool]:
        """Return the test of a condition. A sample that lacks the fact fails it, and text is compared without case."""
        if condition.fact not in self.facts:
            raise UsageError(f"There is no fact {condition.fact!r}. There are: {', '.join(self.facts)}.")
        compare = _COMPARISONS[condition.comparison]
        if self._fact_types[condition.fact] is str:
            text = condition.value.strip().casefold()
            return lambda value: value is not None and compare(value.casefold(), text)
        try:
            number = float(condition.value)
        except ValueError:
            raise UsageError(f"{condition.fact} is a number, and {condition.value!r} is none.") from None
        return lambda value: value is not None and compare(value, number)
