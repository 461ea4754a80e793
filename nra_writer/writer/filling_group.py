"""The group that is being filled: the lines of its rows, and their arrays."""

from collections.abc import Mapping, Sequence
from operator import add, attrgetter
from typing import Any

from nra_reader.format import values
from nra_reader.format.groups import ARRAYS, LINES

# Each field's array for each of some rows. The arrays of one field have one type, and one number of axes.
ArrayColumns = Mapping[str, Sequence[Any]]
# An integer counts as at most this many bytes towards a row's size, whatever it is narrowed to.
_INTEGER_BYTES = 2


class FillingGroup:
    """Rows that wait to be stored as one file. `name` is the key of the group's entry."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: list[bytes] = []
        self.size = 0
        # A column has None for a row that lacks its field, and may end before the last rows.
        self._columns: dict[str, list[Any]] = {}
        self._forms: dict[str, tuple[Any, int]] = {}

    @property
    def has_arrays(self) -> bool:
        return bool(self._columns)

    def suits(self, arrays: ArrayColumns) -> bool:
        """Return whether these arrays have the type and the number of axes that their fields have in this group."""
        return all(self._forms.get(field) in (None, _form_of(column)) for field, column in arrays.items())

    def add(self, lines: Sequence[bytes], arrays: ArrayColumns, rows: slice, size: int) -> None:
        """Add these rows of the lines and the arrays, which together have this size."""
        for field, column in arrays.items():
            self._forms[field] = _form_of(column)
            self._filled_up(field).extend(column[rows])
        self.lines += lines[rows]
        self.size += size

    def encoded(self) -> tuple[str, bytes]:
        """Return the kind and the content of the group's file."""
        lines = b"\n".join([*self.lines, b""])
        if not self._columns:
            return LINES, lines
        from nra_reader.format import array_groups

        return ARRAYS, array_groups.encode(lines, {field: self._filled_up(field) for field in self._columns})

    def _filled_up(self, field: str) -> list[Any]:
        """Return a field's column, after giving it None for each of the latest rows that lacked the field."""
        column = self._columns.setdefault(field, [])
        column += [None] * (len(self.lines) - len(column))
        return column


def binary_arrays(fields: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return those of one row's values that a group stores in binary, each as a column of one."""
    arrays = {field: value for field, value in fields.items() if values.is_array(value)}
    if not arrays:
        return {}
    from nra_reader.format.array_groups import can_hold

    return {field: [array] for field, array in arrays.items() if can_hold(field, array)}


def sizes_of(lines: Sequence[bytes], arrays: ArrayColumns) -> list[int]:
    """Return the bytes that each row counts for in a group: those of its line, and of its arrays."""
    sizes = map(len, lines)
    for column in arrays.values():
        dtype = column[0].dtype
        item_bytes: int = min(dtype.itemsize, _INTEGER_BYTES) if dtype.kind in "iu" else dtype.itemsize
        sizes = map(add, sizes, map(item_bytes.__mul__, map(attrgetter("size"), column)))
    return list(sizes)


def _form_of(column: Sequence[Any]) -> tuple[Any, int]:
    return column[0].dtype, column[0].ndim
