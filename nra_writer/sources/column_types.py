"""Gives cells the types that a manifest or a dataset's card states. Nothing is guessed, and nothing is rounded off."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from nra_reader.format.values import decode_json

Converter = Callable[[Any], Any]
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_DECIMAL = re.compile(r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)


def converters_for(types: dict[str, str]) -> dict[str, Converter]:
    """Return a function for each column that gives its cells the stated type, or raises ValueError.

    A blank cell becomes None, except in a column of strings. Columns of images and audio get no converter.
    """
    parsers: dict[str, Converter] = {"int": _to_int, "float": _to_float, "bool": _to_bool, "json": _from_json}
    converters: dict[str, Converter] = {}
    for column, column_type in types.items():
        if column_type == "string":
            converters[column] = str
        elif column_type not in ("image", "audio", "video"):
            # Any other type is the dtype of an array.
            parse = parsers.get(column_type) or partial(_to_array, column_type)
            converters[column] = partial(_convert_unless_blank, parse)
    return converters


def label_converter(names: list[str], own_names: list[str] | None = None, *, numbered: bool = False) -> Converter:
    """Return a function that turns a class's name or number into its index in `names`.

    `own_names` are the classes that the numbers in this file stand for, if it has a list of its own. `numbered` says
    that its numbers are already indexes in `names`.
    """
    numbers = {name: number for number, name in enumerate(names)}
    # With classes such as 1 to 5, a number is a class's name. It cannot be its place in the list too.
    has_numeric_names = any(re.fullmatch(r"-?[0-9]+", name) and int(name) != number for name, number in numbers.items())
    named_by_numbers = has_numeric_names and not numbered and not own_names

    def convert(value: Any) -> int | None:
        """Return the index of a cell's class: None for a blank cell, and -1 for -1, which marks an unlabelled row.

        Raise ValueError if the cell is none of the classes.
        """
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is int and own_names and value >= 0:
            if value >= len(own_names):
                raise ValueError(f"{value} is none of its file's {len(own_names)} classes")
            value = own_names[value]
        elif type(value) is str and value not in numbers:
            value = value.strip()
            if not value:
                return None
            # Tools write `3.0` in a column of whole numbers that has gaps.
            if value not in numbers and re.fullmatch(r"(-1|[0-9]+)(\.0)?", value):
                value = int(value.removesuffix(".0"))
        if named_by_numbers and type(value) is int and (value != -1 or "-1" in numbers):
            value = str(value)
        if type(value) is str and value in numbers:
            return numbers[value]
        if type(value) is int and -1 <= value < len(names):
            return value
        raise ValueError(f"{_shown(value)} is none of the {len(names)} classes")

    return convert


def _shown(value: Any) -> str:
    """Return a value's repr, cut to 60 characters for an error's message."""
    return f"{value!r:.60}"


def _convert_unless_blank(convert: Converter, value: Any) -> Any:
    """Convert a cell, with the white space around a text removed. Return None for a text that has nothing else."""
    if type(value) is str:
        value = value.strip()
        if not value:
            return None
    return convert(value)


def _to_int(value: Any) -> int:
    """Return a cell as an int, or raise ValueError if it is not exactly a whole number."""
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    # Tools write `3.0` in a column of whole numbers that has gaps.
    match = re.fullmatch(r"([-+]?[0-9]+)(?:\.0{1,2})?", value) if type(value) is str else None
    if match:
        return int(match[1])
    raise ValueError(f"{_shown(value)} is not a whole number written in digits alone")


def _to_float(value: Any) -> float:
    """Return a cell as a float, or raise ValueError. Forms such as `1,5` and `1_000` are refused."""
    if type(value) in (int, float, str) and _DECIMAL.fullmatch(str(value)):
        return float(str(value))
    raise ValueError(f"{_shown(value)} is not a number written with a decimal point and no other marks")


def _to_bool(value: Any) -> bool:
    """Return a cell such as `true`, `No` or `1` as a bool, or raise ValueError."""
    truth = _TRUTH.get(str(value).lower())
    if truth is None:
        raise ValueError(f"{_shown(value)} is neither true nor false")
    return truth


def _from_json(value: Any) -> Any:
    """Parse a cell of text as JSON, or raise ValueError. A cell that is no text is already parsed, and is unchanged."""
    try:
        return decode_json(value) if type(value) is str else value
    except (ValueError, RecursionError):
        raise ValueError(f"{_shown(value)} is not JSON") from None


def _to_array(dtype: str, value: Any) -> Any:
    """Return a cell of numbers, or of JSON with numbers, as a NumPy array of `dtype`.

    Ragged lists give a list of arrays. Raise ValueError if a whole number would change, or if a float would overflow.
    """
    import numpy as np

    value = _from_json(value)
    try:
        original = np.asarray(value)
    except ValueError:
        return [_to_array(dtype, inner) for inner in value]
    is_numeric = original.dtype.kind in "biuf"
    if is_numeric:
        with np.errstate(all="ignore"):
            array = original.astype(dtype)
        is_float = array.dtype.kind == "f"
        fits = np.isfinite(array) == np.isfinite(original) if is_float else array == original
        if fits.all():
            return array
    raise ValueError(f"{_shown(value)} does not fit an array of {dtype}")
