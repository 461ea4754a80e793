"""Gathers a program's rows of arrays into columns, which reach a worker far faster than a pickle of each row."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from nra_reader.format.array_groups import Array, can_hold, narrowed
from nra_reader.format.records import KEY_FIELD
from nra_reader.limits import MiB
from nra_reader.reading.columns import SPLIT
from nra_writer.usercode.values import PLAIN_TYPES, plain_value

# A batch is small enough to stay in the processor's cache while it is joined and narrowed.
_MOST_ROWS = 128
_MOST_BYTES = MiB // 2
# The names of a row's fields, and for each field None or else its array's type and number of axes.
_Form = tuple[tuple[Any, ...], list[Any]]


class _JoinedArrays(NamedTuple):
    """A column of arrays, as all their values end to end in a narrow type."""

    values: Array
    dtype: np.dtype[Any]
    shapes: list[tuple[int, ...]]

    @classmethod
    def of(cls, arrays: tuple[Array, ...]) -> "_JoinedArrays":
        return cls(narrowed(np.concatenate(arrays, axis=None)), arrays[0].dtype, list(map(attrgetter("shape"), arrays)))

    def arrays(self) -> list[Array]:
        """Return each row's array, in the type that it was given in."""
        values = self.values.astype(self.dtype, copy=False)
        if len(set(self.shapes)) == 1:
            return list(values.reshape(len(self.shapes), *self.shapes[0]))
        ends = list(accumulate(map(math.prod, self.shapes), initial=0))
        return list(map(np.ndarray.reshape, map(values.__getitem__, map(slice, ends, ends[1:])), self.shapes))


class ArrayBatch(NamedTuple):
    """Consecutive rows with the same fields, of which some are arrays and the rest are numbers, text or None."""

    length: int
    stored_columns: dict[str, _JoinedArrays | list[Any]]

    def columns(self) -> dict[str, list[Any]]:
        return {
            name: column.arrays() if isinstance(column, _JoinedArrays) else column
            for name, column in self.stored_columns.items()
        }

    def rows(self) -> Iterator[dict[str, Any]]:
        columns = self.columns()
        return (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))


def gathered(values: Iterator[Any]) -> Iterator[Any]:
    """Yield the values in order, with an ArrayBatch in the place of each stretch of rows that one can hold.

    Each array is copied before the next value is asked for, since a generator may go on to reuse it.
    """
    form: _Form | None = None
    rows: list[list[Any]] = []
    size = 0
    for value in values:
        row = value
        row_form = _form_of(row)
        if row_form is None and type(value) is dict:
            row = {name: _as_numpy_or_plain(cell) for name, cell in value.items()}
            row_form = _form_of(row)
        if form and (row_form != form or len(rows) == _MOST_ROWS or size >= _MOST_BYTES):
            yield _batch_of(form, rows)
            form = None
        if form is None:
            if not _can_start_a_batch(row, row_form):
                yield value
                continue
            form, rows, size = row_form, [], 0
        cells = []
        for cell in row.values():
            if type(cell) is np.ndarray:
                cell = cell.copy()
                size += cell.nbytes
            elif type(cell) is str:
                size += len(cell)
            cells.append(cell)
        rows.append(cells)
    if form:
        yield _batch_of(form, rows)


def _form_of(row: Any) -> _Form | None:
    """Return the form of a dict of arrays and plain values, or None for any other value."""
    if type(row) is not dict:
        return None
    cell_forms: list[Any] = []
    for cell in row.values():
        if type(cell) is np.ndarray:
            cell_forms.append((cell.dtype, cell.ndim))
        elif type(cell) in PLAIN_TYPES:
            cell_forms.append(None)
        else:
            return None
    return tuple(row), cell_forms


def _can_start_a_batch(row: Any, form: _Form | None) -> bool:
    """Tell whether a row has arrays, all of which a group stores in binary, and says nothing of its split."""
    if form is None or SPLIT in row or not all(type(name) is str for name in row):
        return False
    arrays = [(name, cell) for name, cell in row.items() if type(cell) is np.ndarray]
    return bool(arrays) and all(name != KEY_FIELD and can_hold(name, array) for name, array in arrays)


def _as_numpy_or_plain(cell: Any) -> Any:
    """Return a PyTorch tensor as an array, and a number of NumPy's as Python's. Any other cell stays as it is."""
    torch = sys.modules.get("torch")
    if isinstance(cell, np.number | np.bool_) or (torch and type(cell) is torch.Tensor):
        # A cell that cannot be stored is refused later, by an error that names its field.
        with suppress(ValueError):
            return plain_value(cell)
    return cell


def _batch_of(form: _Form, rows: list[list[Any]]) -> ArrayBatch:
    columns: dict[str, _JoinedArrays | list[Any]] = {}
    for name, is_array, cells in zip(*form, zip(*rows, strict=True), strict=True):
        columns[name] = _JoinedArrays.of(cells) if is_array else list(cells)
    return ArrayBatch(len(rows), columns)
