"""A group whose rows hold arrays: one .npy file of one record, which has a member for each field of arrays.

The member of a field holds all the rows' arrays, with integers in the narrowest type that fits. The rest of each row is
a line of JSON, as in any group. docs/format.md gives the members.
"""

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_LINES = "$lines"
_SHAPES = "$shapes:"
_WRITTEN_AS = "$as:"
# The length that stands for each axis of an array that a row lacks.
_ABSENT = -1
_MAX_AXES = 16
# Version 3 of .npy has its header in UTF-8. The list of members in it is both JSON and a literal of Python's.
_MAGIC = b"\x93NUMPY\3\0"
_HEADER_START = len(_MAGIC) + 4
_BEFORE_MEMBERS = b'{"descr": '
_AFTER_MEMBERS = b', "fortran_order": False, "shape": ()}'
_ALIGNMENT = 64
_Length = Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]
_MEMBERS = msgspec.json.Decoder(list[tuple[str, str, tuple[_Length, ...]]])
_STORED_TYPE = re.compile(r"[<|]([biufc]\d\d?|S\d{1,9})")
_NUMPY_TYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
# The integer types that arrays are narrowed to, each with its lowest and its highest value.
_NARROW_TYPES = [
    (np.dtype(code), np.iinfo(code).min, np.iinfo(code).max) for code in ("u1", "i1", "u2", "i2", "u4", "i4")
]


class ArrayField(NamedTuple):
    """A field of arrays in a group, and the type in which they were written."""

    name: str
    dtype: np.dtype[Any]
    # Whether some rows of the group lack the field.
    has_gaps: bool = False


class _Member(NamedTuple):
    """Where one member of the record lies in the file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int

    def of(self, content: bytes) -> Array:
        return np.ndarray(self.shape, self.dtype, content, self.offset)


class _Layout(NamedTuple):
    """What a header says. `values` and `shapes` have an item for each field, and `shapes` None for a regular one."""

    fields: tuple[ArrayField, ...]
    values: list[_Member]
    shapes: list[_Member | None]
    lines: slice
    size: int


def can_hold(field: str, array: Array) -> bool:
    """Return whether a field's array is stored in binary. Any other stays in its row's line."""
    has_plain_name = field[:1] not in ("", "$") and "/" not in field and field.isprintable()
    return has_plain_name and 0 < array.ndim <= _MAX_AXES and type_name(array.dtype) is not None


@lru_cache(64)
def type_name(dtype: np.dtype[Any]) -> str | None:
    """Return the name under which a group records a type of numbers, or None if it cannot hold that type."""
    is_known = dtype.type.__module__ == "ml_dtypes" or _NUMPY_TYPE.fullmatch(dtype.name)
    return dtype.name if is_known and dtype.isnative else None


def narrowed(array: Array) -> Array:
    """Return an array of integers in the narrowest type that holds them all, and any other array as it is."""
    if array.dtype.kind not in "iu" or array.itemsize == 1 or not array.size:
        return array
    lowest = int(array.min())
    highest = int(array.max())
    for dtype, least, most in _NARROW_TYPES:
        if dtype.itemsize < array.itemsize and least <= lowest and highest <= most:
            return array.astype(dtype)
    return array


def encode(lines: bytes, columns: Mapping[str, Sequence[Array | None]]) -> bytes:
    """Return the file of a group. A column has each row's array or None, all of one type and one number of axes."""
    members: list[tuple[str, str, Sequence[int]]] = []
    pieces = []

    def add(name: str, array: Array, shape: Sequence[int]) -> None:
        members.append((name, array.dtype.str, shape))
        pieces.append(array.tobytes())

    for field, column in columns.items():
        arrays = [array for array in column if array is not None]
        first = arrays[0]
        flat = np.concatenate(arrays, axis=None)
        # A .npy file has no name for types such as bfloat16, so their bits are stored as integers.
        is_numpys = first.dtype.type.__module__ == "numpy"
        stored = narrowed(flat) if is_numpys else flat.view(f"u{flat.itemsize}")
        if len(arrays) == len(column) and len(set(map(attrgetter("shape"), arrays))) == 1:
            add(field, stored, (len(column), *first.shape))
        else:
            add(field, stored, stored.shape)
            shapes = np.array([(_ABSENT,) * first.ndim if array is None else array.shape for array in column])
            add(_SHAPES + field, narrowed(shapes), shapes.shape)
        if stored.dtype != first.dtype:
            members.append((f"{_WRITTEN_AS}{type_name(first.dtype)}:{field}", "|u1", (0,)))
    members.append((_LINES, f"|S{len(lines)}", (1,)))
    header = _BEFORE_MEMBERS + msgspec.json.encode(members) + _AFTER_MEMBERS
    header += b" " * (-(_HEADER_START + len(header) + 1) % _ALIGNMENT) + b"\n"
    return b"".join([_MAGIC, len(header).to_bytes(4, "little"), header, *pieces, lines])


def decode(content: bytes, rows: int) -> tuple[bytes, tuple[ArrayField, ...], list[Sequence[Any]]]:
    """Return a group's lines, its fields of arrays, and for each of those every row's array or None.

    The arrays are views of `content`, still in their narrow types. Raises ValueError.
    """
    header_end = _HEADER_START + int.from_bytes(content[len(_MAGIC) : _HEADER_START], "little")
    layout = _layout_of(content[:header_end], rows)
    if layout.size != len(content):
        raise ValueError("its members do not fill it")
    fields = layout.fields
    columns: list[Any] = [member.of(content) for member in layout.values]
    if any(layout.shapes):
        fields = ()
        for number, (field, member) in enumerate(zip(layout.fields, layout.shapes, strict=True)):
            if member:
                shapes = member.of(content)
                field = field._replace(has_gaps=bool(shapes.min() < 0))
                columns[number] = _cut_into_rows(columns[number], shapes, field.has_gaps)
            fields += (field,)
    return content[layout.lines], fields, columns


def _cut_into_rows(flat: Array, shapes: Array, has_gaps: bool) -> list[Array | None]:
    """Cut the joined values of a ragged field into arrays of these shapes. Raises ValueError."""
    all_shapes = shapes.tolist()
    ends = list(accumulate(map(math.prod, shapes.clip(0).tolist() if has_gaps else all_shapes), initial=0))
    if ends[-1] != len(flat):
        raise ValueError("its shapes do not match its values")
    pieces = map(flat.__getitem__, map(slice, ends, ends[1:]))
    if has_gaps:
        with_shapes = zip(pieces, all_shapes, strict=True)
        return [None if min(shape) < 0 else piece.reshape(shape) for piece, shape in with_shapes]
    return list(map(np.ndarray.reshape, pieces, all_shapes))


@lru_cache(256)
def _layout_of(header: bytes, rows: int) -> _Layout:
    """Parse the start of a group of this many rows, up to the end of its header. Raises ValueError."""
    listed = header[_HEADER_START:].rstrip().removeprefix(_BEFORE_MEMBERS).removesuffix(_AFTER_MEMBERS)
    members = {}
    offset = len(header)
    for name, stored_type, shape in _MEMBERS.decode(listed):
        is_text = stored_type.startswith("|S")
        if not _STORED_TYPE.fullmatch(stored_type) or is_text != (name == _LINES) or len(shape) > _MAX_AXES + 1:
            raise ValueError("a member has a type that no group holds")
        members[name] = member = _Member(shape, np.dtype(stored_type), offset)
        offset += math.prod(shape) * member.dtype.itemsize
    lines = members.get(_LINES)
    if lines is None or lines.shape != (1,) or not header.startswith(_MAGIC):
        raise ValueError("it is no group of arrays")
    marks = (name.removeprefix(_WRITTEN_AS).partition(":") for name in members if name.startswith(_WRITTEN_AS))
    written_types = {field: _type_named(name) for name, _, field in marks}
    fields = []
    values = []
    all_shapes = []
    for name, member in members.items():
        if name.startswith("$"):
            continue
        shapes = members.get(_SHAPES + name)
        if shapes:
            fits = len(member.shape) == 1 and len(shapes.shape) == 2 and shapes.shape[0] == rows
            fits = fits and shapes.dtype.kind in "iu" and 0 < shapes.shape[1] <= _MAX_AXES
        else:
            fits = len(member.shape) > 1 and member.shape[0] == rows
        written = written_types.get(name, member.dtype)
        if written.type.__module__ != "numpy":
            fits = fits and written.itemsize == member.dtype.itemsize
            member = member._replace(dtype=written)
        elif not np.can_cast(member.dtype, written):
            fits = False
        if not fits:
            raise ValueError("a member does not fit its rows")
        fields.append(ArrayField(name, written))
        values.append(member)
        all_shapes.append(shapes)
    return _Layout(tuple(fields), values, all_shapes, slice(lines.offset, lines.offset + lines.dtype.itemsize), offset)


def _type_named(name: str) -> np.dtype[Any]:
    """Return the type that `type_name` gives this name. Raises ValueError."""
    if _NUMPY_TYPE.fullmatch(name):
        return np.dtype(name)
    import ml_dtypes

    kind = getattr(ml_dtypes, name, None)
    if not isinstance(kind, type) or not issubclass(kind, np.generic):
        raise ValueError("its arrays have an unknown type")
    return np.dtype(kind)
