"""Rows as Arrow tables, with the types that Hugging Face `datasets` reads.

PyArrow's own guess at a type turns True into 1, text into bytes and one time zone into another. Here, values that
no Arrow type holds together become JSON.
"""

import datetime
import json
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from nra_reader.field_types import type_of
from nra_reader.field_types.base import Feature
from nra_reader.format.values import encode_values
from nra_reader.reading.columns import Features

# The key of a schema's metadata that holds what our features declare beyond their types.
DECLARED = "nra-features"
JSON = pa.json_()
_ROWS_A_BATCH = 65_536
_SIMPLE = {
    type(None): pa.null(),
    bool: pa.bool_(),
    float: pa.float64(),
    str: pa.string(),
    bytes: pa.binary(),
    datetime.date: pa.date32(),
    datetime.timedelta: pa.duration("us"),
}
# While a type is being found, these stand for Python's whole numbers by their range.
_SMALL, _SMALL_SIGNED, _LARGE = (pa.opaque(pa.int64(), name, "nra") for name in ("small", "small signed", "large"))
_SIGNED = pa.int64()
_UNSIGNED = pa.uint64()
# Each type of number, and the others that hold it exactly, narrowest first.
_WIDER = {
    _SMALL: (_SMALL_SIGNED, _LARGE, _SIGNED, _UNSIGNED, pa.float64()),
    _SMALL_SIGNED: (_SIGNED, pa.float64()),
    _LARGE: (_SIGNED, _UNSIGNED),
}
_DTYPE_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64", "date32[day]": "date32"}


class ColumnType:
    """The narrowest Arrow type that holds all the values that have been added."""

    def __init__(self, feature: Feature) -> None:
        self._type_so_far = pa.null()
        self._has_optional_members = type_of(feature).has_optional_members
        self._members: dict[str, None] = {}

    def add(self, values: Sequence[Any]) -> None:
        """Widen the type, if need be, so that it holds these values too."""
        if self._has_optional_members:
            values = self._with_every_member(values)
        self._type_so_far = _merged(self._type_so_far, _type_of_all(values))

    @property
    def type(self) -> pa.DataType:
        return _settled(self._type_so_far)

    def _with_every_member(self, values: Sequence[Any]) -> list[Any]:
        """Return dict values with None for each member that only others have, and add such members to the type."""
        self._members |= dict.fromkeys(name for value in values if isinstance(value, dict) for name in value)
        if pa.types.is_struct(self._type_so_far):
            known = {member.name: member.type for member in self._type_so_far}
            self._type_so_far = pa.struct([(name, known.get(name, pa.null())) for name in self._members])
        return [self._members | value if isinstance(value, dict) else value for value in values]


def table_of(rows: Iterator[dict[str, Any]], fields: list[str], facts: list[str], features: Features) -> pa.Table:
    """Return the rows as a table, with a column for each of `fields`, and for each of `facts` that some row has."""
    column_types = {name: ColumnType(features.get(name, {})) for name in fields + facts}
    chunks: dict[str, list[pa.Array]] = {name: [] for name in column_types}
    while batch := list(islice(rows, _ROWS_A_BATCH)):
        for name, column_type in column_types.items():
            values = [row[name] for row in batch]
            column_type.add(values)
            if chunks[name] and chunks[name][0].type != column_type.type:
                # This batch widened the type, so the earlier chunks are converted to match.
                chunks[name] = [array_of(chunk.to_pylist(), column_type.type) for chunk in chunks[name]]
            chunks[name].append(array_of(values, column_type.type))
    types = {name: column.type for name, column in column_types.items() if name in fields or column.type != pa.null()}
    arrays = [pa.chunked_array(chunks[name], kind) for name, kind in types.items()]
    return pa.Table.from_arrays(arrays, schema=schema_of(types, features, {}))


def array_of(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Return the values as an Arrow array of this type. For the JSON type, each is written out as JSON text."""
    if kind == JSON:
        texts = [None if value is None else json_of(value) for value in values]
        return pa.array(texts, pa.string()).cast(JSON)
    return pa.array([_plain(value) for value in values], kind)


def json_of(value: Any) -> str:
    """Return one value as JSON text, with the tags of docs/format.md for what JSON has no form for."""
    # The encoder takes only a mapping, so the value is wrapped in one, which is then cut off.
    return encode_values({"": value}).decode().removeprefix('{"":').removesuffix("}")


def schema_of(types: dict[str, pa.DataType], features: Features, media: Features) -> pa.Schema:
    """Return a schema of these types, with the metadata from which `datasets` learns each column's feature.

    `media` has the `datasets` features of the columns of images and audio. `features` gives the label names.
    """
    described = {name: media.get(name) or _column_feature(kind, features.get(name, {})) for name, kind in types.items()}
    metadata = {"huggingface": json.dumps({"info": {"features": described}})}
    # `datasets` has no place for the classes of a mask, or for a field's role.
    declared = {
        name: {key: value for key, value in feature.items() if key != "type"}
        for name, feature in features.items()
        if name in types and feature["type"] != "label" and len(feature) > 1
    }
    return pa.schema(list(types.items()), metadata | ({DECLARED: json.dumps(declared)} if declared else {}))


def _column_feature(kind: pa.DataType, feature: Feature) -> dict[str, Any]:
    """Return the `datasets` feature of a column, with its class names wherever the field's type has class numbers."""
    if not pa.types.is_struct(kind):
        return _feature(kind, feature.get("names"))
    names_by_member = type_of(feature).class_names_by_member(feature)
    return {member.name: _feature(member.type, names_by_member.get(member.name)) for member in kind}


def _feature(kind: pa.DataType, names: list[str] | None) -> dict[str, Any]:
    """Return the `datasets` feature for an Arrow type. With label `names`, whole numbers are class labels."""
    if kind == JSON:
        return {"_type": "Json"}
    if pa.types.is_list(kind):
        return {"feature": _feature(kind.value_type, names), "_type": "List"}
    if pa.types.is_struct(kind):
        return {field.name: _feature(field.type, None) for field in kind}
    if names and kind == pa.int64():
        return {"names": _distinct(names), "_type": "ClassLabel"}
    return {"dtype": _DTYPE_NAMES.get(str(kind), str(kind)), "_type": "Value"}


def _distinct(names: list[str]) -> list[str]:
    """Return class names with its number after each that repeats, such as "" for unused ids, as `datasets` requires."""
    first_numbers: dict[str, int] = {}
    for number, name in enumerate(names):
        first_numbers.setdefault(name, number)
    return [name if first_numbers[name] == number else f"{name} ({number})" for number, name in enumerate(names)]


def _plain(value: Any) -> Any:
    """Return a value in a form that PyArrow takes: tuples and arrays of several axes become nested lists."""
    if isinstance(value, np.ndarray):
        # Rows of numbers go in whole, which is many times faster.
        native = value.astype(_dtype(value), copy=False)
        return native[()] if value.ndim < 2 else [_plain(row) for row in native]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def _dtype(array: np.ndarray) -> np.dtype[Any]:
    """Return the NumPy type in which Arrow can take this array: its own, in the machine's byte order, or float32."""
    if array.dtype.type.__module__ == "ml_dtypes":
        # Arrow has no bfloat16 and no 8-bit floats, and float32 holds them exactly.
        return np.dtype(np.float32)
    return array.dtype.newbyteorder("=")


def _type_of_all(values: Iterable[Any]) -> pa.DataType:
    """Return the narrowest type that holds all of these values."""
    # Repeated types are dropped by identity, since hashing an Arrow type is slow.
    distinct = {id(kind): kind for kind in map(_type_of, values)}
    return reduce(_merged, distinct.values(), pa.null())


def _type_of(value: Any) -> pa.DataType:
    """Return the narrowest Arrow type that holds this value unchanged, or JSON if none does.

    A whole number gets a placeholder for its range, which `_settled` replaces in the end.
    """
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            # Arrow's strings are UTF-8, which cannot hold a lone surrogate.
            return JSON
    simple = _SIMPLE.get(type(value))
    if simple is not None:
        return simple
    if isinstance(value, int):
        # Up to 2**53, a float64 holds every whole number.
        if 0 <= value <= 1 << 53:
            return _SMALL
        if -(1 << 53) <= value < 0:
            return _SMALL_SIGNED
        if value < 0:
            return _SIGNED if value >= -(1 << 63) else JSON
        if value < 1 << 63:
            return _LARGE
        return _UNSIGNED if value < 1 << 64 else JSON
    if isinstance(value, np.ndarray):
        dtype = _dtype(value)
        is_time = dtype.kind in "Mm" and np.datetime_data(dtype)[0] in ("ms", "us", "ns")
        if is_time or dtype.kind in "biuU" or (dtype.kind == "f" and dtype.itemsize <= 8):
            return reduce(lambda kind, _: pa.list_(kind), value.shape, pa.from_numpy_dtype(dtype))
        return JSON
    if isinstance(value, list | tuple):
        inner = _type_of_all(value)
        return JSON if inner == JSON else pa.list_(inner)
    if isinstance(value, dict):
        members = {name: _type_of(item) for name, item in value.items()}
        fits = members and all(isinstance(name, str) and kind != JSON for name, kind in members.items())
        return pa.struct(list(members.items())) if fits else JSON
    if isinstance(value, datetime.datetime):
        zone = None if value.tzinfo is None else "UTC"
        return pa.timestamp("us", zone)
    if isinstance(value, datetime.time) and value.tzinfo is None:
        return pa.time64("us")
    if isinstance(value, Decimal) and value.is_finite():
        return _decimal(max(value.adjusted() + 1, 1), max(-int(value.as_tuple().exponent), 0))
    return JSON


def _decimal(before: int, after: int) -> pa.DataType:
    """Return the decimal type with this many digits before and after the point, or JSON past Arrow's 38 digits."""
    return pa.decimal128(before + after, after) if before + after <= 38 else JSON


def _merged(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return the narrowest type that holds the values of both types unchanged, or JSON if none does."""
    if one == other or other == pa.null():
        return one
    if one == pa.null():
        return other
    if pa.types.is_list(one) and pa.types.is_list(other):
        inner = _merged(one.value_type, other.value_type)
        return JSON if inner == JSON else pa.list_(inner)
    if pa.types.is_struct(one) and pa.types.is_struct(other) and set(one.names) == set(other.names):
        members = [(field.name, _merged(field.type, other.field(field.name).type)) for field in one]
        return JSON if any(kind == JSON for _, kind in members) else pa.struct(members)
    if pa.types.is_decimal(one) and pa.types.is_decimal(other):
        return _decimal(max(one.precision - one.scale, other.precision - other.scale), max(one.scale, other.scale))
    holders = (other, *_WIDER.get(other, ()))
    return next((kind for kind in (one, *_WIDER.get(one, ())) if kind in holders), JSON)


def _settled(kind: pa.DataType) -> pa.DataType:
    """Return the type with each placeholder for a range of whole numbers replaced by int64, at any depth."""
    if pa.types.is_list(kind):
        return pa.list_(_settled(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _settled(field.type)) for field in kind])
    return pa.int64() if kind in _WIDER else kind
