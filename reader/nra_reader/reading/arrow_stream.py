"""Samples as a stream of Arrow batches, which DuckDB, Polars and pandas query by name."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from nra_reader.batching import batched_by_size
from nra_reader.errors import UsageError
from nra_reader.field_types import type_named
from nra_reader.field_types.base import Feature
from nra_reader.format.values import is_array
from nra_reader.limits import MiB
from nra_reader.reading import arrow, columns
from nra_reader.reading.access import SampleAccess
from nra_reader.reading.columns import Row

_BATCH_BYTES = 16 * MiB
_BATCH_ROWS = 8192
# These types of field have one Arrow type whatever their values are.
_FIXED_TYPES = {"text": pa.string(), "float": pa.float64(), "bool": pa.bool_(), "null": pa.null()}
_FACT_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64()}


class ArrowStream:
    """Some columns of an archive, a view or a mixture. Each query reads them anew, a batch at a time."""

    def __init__(self, access: SampleAccess, names: Sequence[str]) -> None:
        self.access = access
        self._full_names = {
            name: columns.full_name(name, access.features, access.origin_columns, access.name) for name in names
        }
        for name in names:
            feature = access.features.get(name)
            if feature and columns.is_media(feature["type"]) and feature["type"] != "tensor":
                raise UsageError(
                    f"{name!r} holds files of {feature['type']}, and a query fetches no media. Ask for a fact such as "
                    f"{name}.bytes, or `select` the keys that the query finds."
                )

    @cached_property
    def schema(self) -> pa.Schema:
        """The columns' types. A field whose type depends on its values, such as a list, is read once to find it."""
        features = self.access.features
        types = {name: self._known_type(full_name) for name, full_name in self._full_names.items()}
        open_types = {name: arrow.ColumnType(features[name]) for name, kind in types.items() if kind is None}
        if open_types:
            for rows in self._row_batches(list(open_types)):
                for name, column_type in open_types.items():
                    column_type.add([row[name] for row in rows])
        types |= {name: column_type.type for name, column_type in open_types.items()}
        return arrow.schema_of(types, features, {})

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, self._batches()).__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        return f"<ArrowStream {self.access.name}: {', '.join(self._full_names)}>"

    def _known_type(self, full_name: str) -> pa.DataType | None:
        """Return a column's type if the index tells it, or None if only its values do."""
        if full_name in self.access.features:
            return fixed_type(self.access.features[full_name])
        if full_name in self.access.origin_columns:
            return pa.int64() if full_name == columns.SOURCE else pa.string()
        return _FACT_TYPES[columns.fact_types(self.access.features)[full_name]]

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for rows in self._row_batches(self.schema.names):
            arrays = [_array_of([row[column.name] for row in rows], column.type) for column in self.schema]
            yield pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _row_batches(self, names: list[str]) -> Iterator[list[Row]]:
        """Return the rows of these columns, in lists of a bounded size. Only arrays that are named are fetched."""
        features = self.access.features
        arrays = [name for name in names if name in features and type_named(features[name]["type"]).is_media]
        rows = self.access.scan([name for name in names if name not in arrays], media=False)
        if arrays:
            # The arrays have a scan of their own, since a scan that fetches them would fetch mixed fields' media too.
            rows = (Row(row | more) for row, more in zip(rows, self.access.scan(arrays), strict=True))
        return batched_by_size(rows, _rough_size, _BATCH_BYTES, _BATCH_ROWS)


def fixed_type(feature: Feature) -> pa.DataType | None:
    """Return the Arrow type of a field if its entry in `features` decides it, and otherwise None."""
    if feature["type"] == "label" and feature.get("names"):
        return pa.int64()
    return _FIXED_TYPES.get(feature["type"])


def _array_of(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Return a column's values as an array. Half of a surrogate pair, which Arrow cannot hold, becomes its escape."""
    try:
        return arrow.array_of(values, kind)
    except UnicodeEncodeError:
        return pa.array([value and value.encode(errors="backslashreplace").decode() for value in values], kind)


def _rough_size(value: Any) -> int:
    """Return about how many bytes a value takes in a batch."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_rough_size, value.values()))
    if isinstance(value, list | tuple):
        holds_numbers = bool(value) and isinstance(value[0], int | float)
        return 8 * len(value) if holds_numbers else sum(map(_rough_size, value))
    return int(value.nbytes) if is_array(value) else 8
