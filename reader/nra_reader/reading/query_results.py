"""The keys in what a query gives back: a table, a column or rows, from DuckDB, Polars, pandas or PyArrow."""

from collections.abc import Iterable, Mapping
from typing import Any

from nra_reader.errors import UsageError
from nra_reader.format.records import KEY_FIELD


def keys_in(result: Any) -> Any:
    """Return the sample keys in a query's result as a list. Anything else, such as positions, is returned unchanged."""
    if isinstance(result, Mapping) and KEY_FIELD in result and _is_column(result[KEY_FIELD]):
        return _as_keys(result[KEY_FIELD])
    if hasattr(type(result), "column_names"):
        return _as_keys(result[_key_column(result.column_names)])
    # A DuckDB relation answers to its columns' names as attributes, so only its class is asked.
    if hasattr(type(result), "fetchall"):
        names = [description[0] for description in result.description]
        column = names.index(_key_column(names))
        return _as_keys([row[column] for row in result.fetchall()])
    if hasattr(type(result), "collect"):
        return keys_in(result.collect())
    if hasattr(type(result), "read_all"):
        return keys_in(result.read_all())
    if hasattr(result, "columns"):
        return _as_keys(result[_key_column(list(result.columns))])
    if getattr(result, "name", None) == KEY_FIELD:
        return _as_keys(result)
    if _is_reordered_mask(result):
        raise UsageError(
            "select got booleans from a data frame that was sorted, so they may not follow the samples' order. "
            "Give it the frame's chosen rows instead: select(frame[mask])."
        )
    if hasattr(result, "to_pylist"):
        return keys_in(result.to_pylist())
    if isinstance(result, list) and result and isinstance(result[0], Mapping):
        name = _key_column(list(result[0]))
        return _as_keys([row[name] for row in result])
    if isinstance(result, list) and result and isinstance(result[0], tuple):
        return _keys_in_rows(result)
    return result


def _is_column(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _is_reordered_mask(result: Any) -> bool:
    """Tell whether this is a pandas column of booleans whose index shows that its rows have changed places."""
    index = getattr(result, "index", None)
    if index is None or not hasattr(index, "is_monotonic_increasing"):
        return False
    return bool(result.dtype.kind == "b" and index.dtype.kind in "iu" and not index.is_monotonic_increasing)


def _key_column(names: list[Any]) -> Any:
    """Return which of a table's columns has the keys: `__key__`, or else its only one."""
    if KEY_FIELD in names:
        return KEY_FIELD
    if len(names) != 1:
        listing = ", ".join(map(str, names))
        raise UsageError(f"select got a table with the columns {listing}. Have the query give {KEY_FIELD} too.")
    return names[0]


def _keys_in_rows(rows: list[tuple[Any, ...]]) -> list[str]:
    """Return the keys in rows whose columns have no names. Only one of the columns may be text."""
    text_columns = [number for number, value in enumerate(rows[0]) if isinstance(value, str)]
    if len(text_columns) != 1:
        raise UsageError(
            f"select got rows such as {rows[0]!r:.80}, and cannot tell which value is the key. It takes a flat list of "
            f"whole numbers or keys, or a query's result with the column {KEY_FIELD}."
        )
    return _as_keys([row[text_columns[0]] for row in rows])


def _as_keys(column: Any) -> list[str]:
    """Return a column's values as a list. Numbers are refused, since a column of labels would pass for positions."""
    values = column.to_pylist() if hasattr(column, "to_pylist") else list(column)
    for value in values:
        if not isinstance(value, str):
            raise UsageError(
                f"select got a column with {value!r:.60}, which is no key. Have the query give {KEY_FIELD}, as text."
            )
    return values
