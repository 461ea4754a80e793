"""Checking a new value against its field's type, and putting it in the form in which that field is stored."""

import datetime
import json
from collections.abc import Callable
from typing import Any

from nra_reader.errors import BadValue
from nra_reader.field_types import type_named, type_of
from nra_reader.field_types.base import Feature
from nra_reader.format import values
from nra_writer.sample import Blob
from nra_writer.sources.column_types import converters_for, label_converter
from nra_writer.usercode.values import make_sample, value_of

_PARSERS: dict[str, Callable[[Any], Any]] = {
    **converters_for({"int": "int", "float": "float", "bool": "bool"}),
    **converters_for(dict.fromkeys(("list", "dict", "json", "objects", "tensor"), "json")),
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
}
_ANY_TYPE = ("null", "mixed")


class ValueChecker:
    """Checks the new values of one field."""

    def __init__(self, name: str, feature: Feature, stored_type: str, *, are_cells: bool) -> None:
        """`stored_type` is the type that the index has found in the field. With `are_cells`, text is parsed to it."""
        self._name = name
        self._feature = feature
        self._stored_type = stored_type
        self._are_cells = are_cells
        has_classes = feature["type"] == "label" and feature.get("names")
        self._to_class = label_converter(list(map(str, feature["names"]))) if has_classes else None

    def stored(self, key: str, value: Any, old_value: Any) -> Any:
        """Return the value as a Sample holds it. Raise ValueError if it is not of the field's type."""
        if value is None:
            return None
        if self._are_cells and not self._to_class:
            value = self._parsed(value, old_value)
        if self._stored_type in ("list", "dict", "json"):
            value = _with_lists(value, old_value)
        value = make_sample(key, None, {self._name: value}).fields[self._name]
        if self._to_class:
            return self._to_class(value)
        if type(value) is not Blob:
            value = self._as_stored_type(key, value, old_value)
        if self._stored_type not in (*_ANY_TYPE, type_of_value(value)):
            raise ValueError(f"it is of the type {type_of_value(value)}, and the field has {self._stored_type}")
        return value

    def _parsed(self, cell: Any, old_value: Any) -> Any:
        """Return what a table's cell stands for. In a field of mixed types, that follows the sample's old value."""
        wanted = values.type_name(old_value) if self._stored_type == "mixed" else self._stored_type
        # A table with gaps holds its whole numbers as floats.
        if wanted in _PARSERS and (isinstance(cell, str) or (wanted == "int" and isinstance(cell, float))):
            return _PARSERS[wanted](cell)
        return cell

    def _as_stored_type(self, key: str, value: Any, old_value: Any) -> Any:
        """Return a value that is no file in its field's own form, where it can be put so without loss."""
        if self._stored_type == "float" and type(value) is int:
            return float(value)
        if self._stored_type == "json":
            try:
                return Blob("json", f"{key}.json", json.dumps(value, ensure_ascii=False).encode())
            except TypeError as error:
                raise ValueError(str(error)) from None
        if self._stored_type == "tensor" and (isinstance(value, list | tuple) or values.is_array(value)):
            return _as_array(value, old_value)
        try:
            return type_of(self._feature).check(value, self._feature) if "role" not in self._feature else value
        except BadValue as error:
            raise ValueError(str(error)) from None


def type_of_value(stored: Any) -> str:
    """Return the type under which the index counts a value of a Sample."""
    return stored.kind if type(stored) is Blob else values.type_name(stored)


def is_same_value(stored: Any, old_value: Any) -> bool:
    """Return whether a value of a Sample is the one that a reader has given."""
    value = value_of(stored)
    if value is not None and type(stored) is not Blob:
        value = type_named(type_of_value(stored)).load(value)
    if isinstance(value, bytes) or isinstance(old_value, bytes):
        return type(value) is type(old_value) and bool(value == old_value)
    return values.encode_values({"": value}) == values.encode_values({"": old_value})


def _with_lists(value: Any, old_value: Any) -> Any:
    """Return a value with each array in it as a list, since Arrow and pandas give lists so. An old array stays one."""
    if values.is_array(old_value):
        return value
    if values.is_array(value):
        value = value.tolist()
    if isinstance(value, list):
        old_item = old_value[0] if isinstance(old_value, list) and old_value else None
        return [_with_lists(item, old_item) for item in value]
    if isinstance(value, dict):
        old_members = old_value if isinstance(old_value, dict) else {}
        return {name: _with_lists(member, old_members.get(name)) for name, member in value.items()}
    return value


def _as_array(value: Any, old_value: Any) -> Any:
    """Return an array, or lists of numbers, as an array of the type and the number of axes that the old value has."""
    import numpy as np

    if values.is_array(old_value) and getattr(value, "dtype", None) != old_value.dtype:
        value = converters_for({"": old_value.dtype.name})[""](value)
    elif not values.is_array(value):
        value = converters_for({"": np.asarray(value).dtype.name})[""](value)
    if values.is_array(old_value) and np.ndim(value) != old_value.ndim:
        raise ValueError(f"it has {np.ndim(value)} axes, and the old value has {old_value.ndim}")
    return value
