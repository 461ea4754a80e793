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
    plain: dict[str, Converter] = {"int": _whole, "float": _decimal, "bool": _truth, "json": _json}
    return {
        column: str if kind == "string" else partial(_unless_empty, plain.get(kind) or partial(_array, kind))
        for column, kind in types.items()
        if kind not in ("image", "audio")
    }


def label_converter(names: list[str], own_names: list[str] | None = None, *, numbered: bool = False) -> Converter:
    """To a class's number. `own_names` are what this file's numbers mean. `numbered` says that they mean `names`."""
    numbers = {name: number for number, name in enumerate(names)}
    # With classes such as 1 to 5, a number is a class's name. It cannot be its place in the list too.
    named_by_numbers = not (numbered or own_names) and any(
        re.fullmatch(r"-?[0-9]+", name) and int(name) != number for name, number in numbers.items()
    )

    def convert(value: Any) -> int | None:
        if type(value) is int and own_names and value >= 0:
            if value >= len(own_names):
                raise ValueError(f"{value} is none of its file's {len(own_names)} classes")
            value = own_names[value]
        elif type(value) is str and value not in numbers:
            value = value.strip()
            if not value:
                return None
            if value not in numbers and re.fullmatch(r"-1|[0-9]+", value):
                value = int(value)
        if named_by_numbers and type(value) is int and (value != -1 or "-1" in numbers):
            value = str(value)
        if type(value) is str and value in numbers:
            return numbers[value]
        if type(value) is int and -1 <= value < len(names):
            return value
        raise ValueError(f"{_shown(value)} is none of the {len(names)} classes")

    return convert


def _shown(value: Any) -> str:
    return f"{value!r:.60}"


def _unless_empty(convert: Converter, value: Any) -> Any:
    if type(value) is str and not (value := value.strip()):
        return None
    return convert(value)


def _whole(value: Any) -> int:
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    # Tools write `3.0` in a column of whole numbers that has gaps.
    if type(value) is str and (match := re.fullmatch(r"([-+]?[0-9]+)(?:\.0{1,2})?", value)):
        return int(match[1])
    raise ValueError(f"{_shown(value)} is not a whole number written in digits alone")


def _decimal(value: Any) -> float:
    if type(value) in (int, float, str) and _DECIMAL.fullmatch(str(value)):
        return float(str(value))
    raise ValueError(f"{_shown(value)} is not a number written with a decimal point and no other marks")


def _truth(value: Any) -> bool:
    if (truth := _TRUTH.get(str(value).lower())) is None:
        raise ValueError(f"{_shown(value)} is neither true nor false")
    return truth


def _json(value: Any) -> Any:
    try:
        return decode_json(value) if type(value) is str else value
    except (ValueError, RecursionError):
        raise ValueError(f"{_shown(value)} is not JSON") from None


def _array(dtype: str, value: Any) -> Any:
    import numpy as np

    value = _json(value)
    try:
        given = np.asarray(value)
    except ValueError:
        return [_array(dtype, inner) for inner in value]
    if given.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            array = given.astype(dtype)
        kept = np.isfinite(array) == np.isfinite(given) if array.dtype.kind == "f" else array == given
        if kept.all():
            return array
    raise ValueError(f"{_shown(value)} does not fit an array of {dtype}")
