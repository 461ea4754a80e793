"""Arrow's values as Python's, with nothing lost on the way."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from nra_reader.format.values import decode_json_cell
from nra_writer.sources.table.rows import BadRow, Row, RowBatch


def rows_of(batch: Any) -> Iterator[Row]:
    """Yield a batch's rows as dicts. If it cannot be converted, go row by row, so that only the bad rows are lost."""
    names = batch.schema.names
    try:
        columns = [values_of(column) for column in batch.columns]
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            cause = (
                "a string is not valid UTF-8" if isinstance(error, UnicodeError) else f"a value cannot be read: {error}"
            )
            yield BadRow(cause)
        else:
            for index in range(len(batch)):
                yield from rows_of(batch.slice(index, 1))
        return
    for values in zip(*columns, strict=True):
        yield dict(zip(names, values, strict=True))


def plain_columns(batch: Any) -> RowBatch | None:
    """Return a batch as columns of Python values, or None unless each column holds numbers, booleans or valid text."""
    if not batch.num_columns or not all(_is_plain(field.type) for field in batch.schema):
        return None
    try:
        return RowBatch(dict(zip(batch.schema.names, (column.to_pylist() for column in batch.columns), strict=True)))
    except ValueError:
        return None


def _is_plain(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null
    return any(test(kind) for test in tests) or kind in (pa.string(), pa.large_string(), pa.string_view())


def values_of(column: Any) -> list[Any]:
    """Return an Arrow column as Python values.

    Tensors and lists of numbers become NumPy arrays, and UUIDs strings. A time that Python cannot hold becomes text.
    """
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            return [value and str(value) for value in column.to_pylist()]
        values = values_of(column.storage)
        if kind.extension_name == "arrow.fixed_shape_tensor" and not column.null_count:
            return list(column.to_numpy_ndarray())
        if kind.extension_name == "arrow.json":
            return list(map(decode_json_cell, values))
        if kind.extension_name == "arrow.bool8":
            return [None if value is None else bool(value) for value in values]
        return values
    if _is_numeric_list(kind):
        return [_array(cell.values) if cell.is_valid else None for cell in column]
    if _holds_nanoseconds(kind):
        return [_with_times(cell) for cell in column]
    try:
        return list(column.to_pylist())
    except (OverflowError, ValueError):
        return [_with_times(cell) for cell in column]


def _holds_nanoseconds(kind: Any) -> bool:
    """Tell whether an Arrow type, or any type nested in it, counts time in nanoseconds."""
    inner = [kind.value_type] if pa.types.is_dictionary(kind) else [kind.field(n).type for n in range(kind.num_fields)]
    return getattr(kind, "unit", None) == "ns" or any(map(_holds_nanoseconds, inner))


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_numeric_list(kind: Any) -> bool:
    """Tell whether an Arrow type is a list, of any depth, of numbers or booleans."""
    inner = kind
    while _is_list(inner):
        inner = inner.value_type
    numeric = pa.types.is_integer(inner) or pa.types.is_floating(inner) or pa.types.is_boolean(inner)
    return bool(numeric and inner is not kind)


def _array(cell: Any) -> Any:
    """Return nested Arrow lists of numbers as one NumPy array, or as a list if they are ragged or hold a null."""
    # The import is here because it takes a tenth of a second, and plain tables do without it.
    import pyarrow.compute as pc

    flat = cell
    shape = [len(cell)]
    while _is_list(flat.type) and not flat.null_count:
        lengths = pc.min_max(flat.value_lengths()).as_py()
        if lengths["min"] != lengths["max"]:
            break
        shape.append(lengths["max"] or 0)
        flat = flat.flatten()
    if not _is_list(flat.type) and not flat.null_count:
        return flat.to_numpy(zero_copy_only=False).reshape(shape)
    if _is_list(cell.type):
        return [_array(inner.values) if inner.is_valid else None for inner in cell]
    return cell.to_pylist()


def _with_times(cell: Any) -> Any:
    """Return an Arrow scalar as a Python value, with no loss in the times that it holds at any depth.

    Python's times have no nanoseconds, and only the years 1 to 9999. A time that needs more is kept as text.
    """
    kind = cell.type
    if not cell.is_valid:
        return None
    if pa.types.is_struct(kind):
        return {name: _with_times(inner) for name, inner in cell.items()}
    if pa.types.is_map(kind):
        return [(_with_times(pair[0]), _with_times(pair[1])) for pair in cell.values]
    if isinstance(cell, pa.ListScalar):
        return [_with_times(inner) for inner in cell.values]
    if pa.types.is_dictionary(kind):
        return _with_times(cell.value)
    if not pa.types.is_temporal(kind) or pa.types.is_interval(kind):
        return cell.as_py()
    unit = "D" if pa.types.is_date32(kind) else getattr(kind, "unit", "ms")
    if unit == "ns" and cell.value % 1000:
        return f"{cell.value} ns" if pa.types.is_duration(kind) else cell.cast(pa.string()).as_py()
    if unit == "ns" and pa.types.is_timestamp(kind):
        return cell.cast(pa.timestamp("us", kind.tz)).as_py()
    if unit == "ns":
        in_microseconds = pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")
        return cell.cast(in_microseconds).as_py()
    try:
        return cell.as_py()
    except (OverflowError, ValueError):
        if pa.types.is_duration(kind):
            return f"{cell.value} {unit}"
        text = str(np.datetime64(cell.value, unit))  # type: ignore[arg-type]
        return f"{text}Z" if getattr(kind, "tz", None) else text
