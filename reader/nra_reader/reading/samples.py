"""The methods that a user calls on archives, views and mixtures alike. `access.py` has what loaders call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeVar

from nra_reader.errors import UsageError
from nra_reader.extras import require
from nra_reader.format.records import KEY_FIELD
from nra_reader.reading import columns
from nra_reader.reading.access import SampleAccess
from nra_reader.reading.columns import Features, Row

if TYPE_CHECKING:
    import datasets
    import pyarrow as pa

    from nra_reader.reading.arrow_stream import ArrowStream

Transform = Callable[[dict[str, Any]], Any]
S = TypeVar("S", bound="Samples")


class Samples(ABC):
    """Samples by position or by key. Safe in threads, after fork, and when pickled."""

    features: Features
    transform: Transform | None
    access: SampleAccess
    # The stream that queries read. It is kept, since finding its types may take a pass over the data.
    _default_stream: "ArrowStream | None" = None

    def __len__(self) -> int:
        return len(self.access)

    def __getitem__(self, which: SupportsIndex | str | slice) -> Any:
        if isinstance(which, slice):
            return self.get_batch(range(len(self))[which])
        return self.get_batch([which])[0]

    def __contains__(self, sample_key: object) -> bool:
        if not isinstance(sample_key, str):
            return False
        (places,) = self.access.find([sample_key])
        return any(map(self.access.includes, places))

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    def get_batch(self, which: Iterable[SupportsIndex | str]) -> list[Any]:
        """Return the samples at these positions or keys, fetched side by side."""
        return self.present(self.fetch(which))

    # PyTorch's DataLoader hands a whole batch to this method.
    __getitems__ = get_batch

    def fetch(self, which: Iterable[SupportsIndex | str]) -> list[Any]:
        """Read and check the bytes of these positions or keys. This is the half of `get_batch` that waits."""
        return self.access.fetch(self.access.places(which))

    def present(self, fetched: Sequence[Any]) -> list[Any]:
        """Parse, decode and transform what `fetch` gave. This is the half of `get_batch` that computes."""
        transform = self.transform
        if transform is None:
            return self.access.parse_all(fetched)
        # Each sample is transformed before the next is decoded, so that only one is in memory at its full size.
        parse = self.access.parse
        return [transformed(parse(item, None), transform) for item in fetched]

    def select(self, which: Iterable[SupportsIndex | str] | Any) -> Self:
        """Return a view of these positions or keys, in this order. One boolean for each sample works too, and so
        does the result of a query that has the keys."""
        from nra_reader.reading.query_results import keys_in
        from nra_reader.reading.selection import positions_of

        which = keys_in(which)
        if isinstance(which, str) or not isinstance(which, Iterable):
            raise UsageError(f"select takes a list or a range of positions or keys, not {which!r}.")
        if not isinstance(which, range) and not hasattr(which, "__array__"):
            which = keys_in(list(which))
        positions = positions_of(which, len(self), self.access.name)
        if positions is None:
            # Some are keys, which have to be looked up in the index.
            return _with_access(self, self.access.view_of(self.access.places(which)))
        return self._view_at(positions)

    def filter(self, keep: Callable[[Row], object], *, fields: str | Iterable[str] | None = None) -> Self:
        """Return a view of the samples whose row `keep` accepts. A row has the key, and `fields` or the plain ones."""
        import numpy as np

        from nra_reader.reading.selection import where

        if fields is None:
            rows = self.access.scan([KEY_FIELD, *columns.plain_fields(self.features)], media=False)
        else:
            rows = self.access.scan([KEY_FIELD, *columns.listed(fields)])
        is_kept = np.fromiter((bool(keep(row)) for row in rows), bool, len(self))
        return self._view_at(where(is_kept))

    def random_split(self, lengths: Sequence[float], seed: int = 0, *, stratify: str | None = None) -> list[Self]:
        """Return views that share out the samples by fractions or counts. With `stratify`, each value of that column
        is shared out alike. A view keeps its samples in their order."""
        from nra_reader.reading.splitting import split_at_random

        classes = None if stratify is None else self.access.column(stratify)
        return [self._view_at(positions) for positions in split_at_random(len(self), lengths, seed, classes)]

    def column(self, name: str) -> list[Any]:
        """Return one field or recorded fact of every sample, without the transform. Nothing else is fetched."""
        return list(self.access.column(name))

    def to_arrow(self) -> "pa.Table":
        """Return a table of the keys, the plain fields and the recorded facts. No media is fetched."""
        columns.require_arrow("to_arrow")
        from nra_reader.reading.arrow import table_of

        fields = [KEY_FIELD, *columns.plain_fields(self.features)]
        facts = columns.fact_names(self.features)
        return table_of(self.access.scan(fields + facts, media=False), fields, facts, self.features)

    def arrow_stream(self, fields: str | Iterable[str] | None = None) -> "ArrowStream":
        """Return the keys, the splits and these columns, arrays included, for DuckDB, Polars or pandas to query.
        Without `fields` it has the plain fields and the recorded facts, as the data itself does in a query."""
        columns.require_arrow("A query")
        from nra_reader.reading.arrow_stream import ArrowStream

        if fields is None:
            fields = [*columns.plain_fields(self.features), *columns.sure_fact_names(self.features)]
        return ArrowStream(self.access, [*self.access.origin_columns, *columns.listed(fields)])

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        # A view starts as a copy of its archive's attributes, and must not use the archive's stream.
        if self._default_stream is None or self._default_stream.access is not self.access:
            self._default_stream = self.arrow_stream()
        return self._default_stream.__arrow_c_stream__(requested_schema)

    def to_datasets(
        self, *, shuffle: bool = True, seed: int = 0, endless: bool = False, features: "datasets.Features | None" = None
    ) -> "datasets.IterableDataset":
        """Return the samples as a streaming dataset of the `datasets` library, in the order of our loaders.
        An `endless` one goes on from epoch to epoch, so that no rank runs out before another.
        `features` replaces the features that are found for the fields which it names."""
        require("datasets", "to_datasets")
        from nra_reader.training.streaming_dataset import streaming_dataset

        return streaming_dataset(self, shuffle, seed, endless, features)

    @abstractmethod
    def prepare(self) -> None:
        """Resolve every volume's address now, so that worker processes inherit the result."""

    def close(self) -> None:
        for storage in self.access.storages():
            storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _repr_html_(self) -> str:
        """Return what a notebook shows: a summary and the first samples, without the transform."""
        from nra_reader.reading.notebook import summary_html

        return summary_html(self.access, {})

    def _view_at(self, positions: Any) -> Self:
        """Return a view of an array of positions. A view of a view lists places in the whole data too."""
        selection = self.access.selection
        places = positions if selection is None else selection.places[positions]
        return _with_access(self, self.access.view_of(places))


def transformed(sample: dict[str, Any], transform: Transform) -> Any:
    """Return what the user's transform makes of a sample. An exception from it gets a note that names the sample."""
    sample_key = sample.get(KEY_FIELD) if isinstance(sample, dict) else None
    try:
        if type(transform).__module__.startswith("torchvision.transforms.v2"):
            from nra_reader.reading.v2_transforms import transformed_by_v2

            return transformed_by_v2(sample, transform)
        if isinstance(sample, dict) and "objects" in sample:
            from nra_reader.field_types.pictures import transformed_with_objects

            return transformed_with_objects(sample, transform)
        return transform(sample)
    except Exception as error:
        error.add_note(f"The transform raised this at the sample {sample_key!r}.")
        raise


def samples_in_pass(data: S, data_pass: int) -> S:
    """Return what a loader reads after it has gone through `data` this many times: for most data, `data` itself."""
    access = data.access.in_pass(data_pass)
    return data if access is data.access else _with_access(data, access)


def with_stored_videos(data: S) -> S:
    """Return a copy of `data` that fetches no video with its sample, and gives each as a `StoredVideo`."""
    return _with_access(data, data.access.with_stored_videos())


def _with_access(data: S, access: SampleAccess) -> S:
    """Return a shallow copy of `data` that reads through another `access`."""
    # `copy.copy` would go through `__reduce__`, and so open an archive again.
    other = object.__new__(type(data))
    vars(other).update(vars(data), access=access)
    return other
