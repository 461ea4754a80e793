"""A sample's plain values as JSON, and arrays as .npy files, both without loss and without pickle.

What JSON has no form for is an object with one key that starts with `$`, such as {"$bytes": "AAE="}.
"""

import base64
import datetime
import io
import json
import math
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from nra_reader.limits import MAX_NESTING

if TYPE_CHECKING:
    from numpy.typing import NDArray

_TYPE_NAMES = {type(None): "null", str: "text", tuple: "list", bytes: "binary"}
_ML_DTYPES = "ml_dtypes."
_LONGEST_REMEMBERED_HEADER = 256
_TIMES = {"$datetime": datetime.datetime, "$date": datetime.date, "$time": datetime.time}


def type_name(value: Any) -> str:
    """Return the name under which the index records a value's type, such as `int`, `text` or `tensor`."""
    name = _TYPE_NAMES.get(type(value))
    if name:
        return name
    return "tensor" if is_array(value) else type(value).__name__.lower()


def is_array(value: Any) -> bool:
    """Return whether a value is a NumPy array, without importing NumPy."""
    return type(value).__name__ == "ndarray"


def fits_the_index(label: Any) -> bool:
    """Return whether a label can be kept in an index entry: a 64-bit integer, or a short printable string."""
    if type(label) is int:
        return -(1 << 63) <= label < 1 << 63
    return type(label) is str and len(label) < 256 and label.isprintable()


def as_text_file(name: str, value: Any) -> bytes | None:
    """Return a field's value as the content of a text file, or None if a reader would not get it back unchanged."""
    # A reader would take a leading U+FEFF for a byte order mark, and an early NUL for a sign of UTF-16.
    if type(value) is str and name and value[:1] != "\ufeff" and "\0" not in value[:2]:
        try:
            return value.encode()
        except UnicodeEncodeError:
            pass
    return None


def encode_values(values: dict[str, Any]) -> bytes:
    """Return a sample's plain values as one JSON object. Raise ValueError for a value that cannot be stored."""
    tagged = _tag(values, 0)
    try:
        return msgspec.json.encode(tagged)
    except UnicodeEncodeError:
        # msgspec refuses a lone surrogate, and Python's encoder escapes it.
        return json.dumps(tagged, separators=(",", ":")).encode()


def decode_values(content: bytes) -> dict[str, Any]:
    """Return the plain values that `encode_values` stored. The slower parser runs only if there may be a `$` tag."""
    values = json.loads(content, object_hook=_untag) if b'"$' in content else decode_json(content)
    if not isinstance(values, dict):
        raise ValueError("it holds no JSON object")
    return values


def decode_json_cell(text: str | None) -> Any:
    """Return the value of a cell in a table's column of JSON. Our own exports tag there what JSON has no form for.

    Raise ValueError if the cell is no JSON.
    """
    if text is None:
        return None
    # Another program's object may have a key that looks like a tag.
    with suppress(ValueError, TypeError, LookupError, ArithmeticError):
        if '"$' in text:
            return json.loads(text, object_hook=_untag)
    return decode_json(text)


def decode_json(content: bytes | str) -> Any:
    """Parse JSON with msgspec, which is fast, and with Python's parser if msgspec refuses it."""
    try:
        return msgspec.json.decode(content)
    except (msgspec.DecodeError, UnicodeError):
        # Python's own parser also takes byte order marks, NaN and lone surrogates, all of which people's files hold.
        return json.loads(content)


def encode_array(array: "NDArray[Any]") -> bytes:
    """Return an array as the bytes of a .npy file, in row-major order and without pickle."""
    import numpy as np

    # Arrays of NumPy's own numbers, the usual case, take a faster way with a cached header.
    if array.dtype.kind in "biufc" and array.dtype.isbuiltin == 1:
        return _array_header(array.dtype.str, array.shape) + array.tobytes()
    if array.dtype.type.__module__ == "ml_dtypes":
        # A .npy file has no name for types such as bfloat16, so the one field of a record type carries that name.
        array = array.view([(f"{_ML_DTYPES}{array.dtype.name}", f"<u{array.itemsize}")])
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asarray(array, order="C"), allow_pickle=False)
    return file.getvalue()


@lru_cache(256)
def _array_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """Return the .npy header for a type and shape. Making one takes ten times as long as copying a vector."""
    import numpy as np

    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
    return file.getvalue()


def decode_array(content: bytes) -> "NDArray[Any]":
    """Return the array in a .npy file, as a copy that can be written to. No pickle is ever loaded."""
    import numpy as np

    # The magic string and the version come first, and then the header's length: in 2 bytes in version 1, or else in 4.
    length_end = 10 if content[6:7] == b"\1" else 12
    header_end = length_end + int.from_bytes(content[8:length_end], "little")
    parse = _remembered_header if header_end <= _LONGEST_REMEMBERED_HEADER else _parsed_header
    shape, order, dtype = parse(bytes(content[:header_end]))
    # Unlike `np.load`, this never takes more memory than the file's length, whatever shape it claims.
    array = np.frombuffer(content, dtype, math.prod(shape), header_end)
    return array.reshape(shape, order=order).copy()


def _parsed_header(header: bytes) -> tuple[tuple[int, ...], Literal["F", "C"], Any]:
    """Return the shape, the order and the type that a .npy file states at its start."""
    import numpy as np

    file = io.BytesIO(header)
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, by_column, dtype = read_header(file)
    if dtype.names and len(dtype.names) == 1 and dtype.names[0].startswith(_ML_DTYPES):
        # This is how `encode_array` stores types such as bfloat16.
        import ml_dtypes

        dtype = np.dtype(getattr(ml_dtypes, dtype.names[0].removeprefix(_ML_DTYPES)))
    return shape, "F" if by_column else "C", dtype


# Parsing a header takes ten times as long as copying a vector, and a field's arrays have few different ones.
_remembered_header = lru_cache(256)(_parsed_header)


def _tag(value: Any, depth: int) -> Any:
    """Return a value in a form that JSON can hold. Each part that JSON has no type for becomes `{"$TYPE": ...}`.

    `depth` is how deeply the value is nested. Raises ValueError for a value that cannot be stored.
    """
    if value is None or type(value) in (str, bool, int):
        return value
    if depth > MAX_NESTING:
        raise ValueError(f"its values are nested more than {MAX_NESTING} deep")
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": str(value)}
    if isinstance(value, dict):
        if all(type(name) is str and name[:1] != "$" for name in value):
            return {name: _tag(item, depth + 1) for name, item in value.items()}
        # JSON's keys must be strings, and a key that starts with `$` could be taken for a tag.
        return {"$map": [[_tag(name, depth + 1), _tag(item, depth + 1)] for name, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_tag(item, depth + 1) for item in value]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, Decimal):
        return {"$decimal": str(value)}
    if isinstance(value, datetime.timedelta):
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    for tag, kind in _TIMES.items():
        if isinstance(value, kind):
            return {tag: value.isoformat()}  # type: ignore[attr-defined]
    if is_array(value):
        if value.dtype.kind in "biuf" and value.dtype.itemsize <= 8 and value.dtype.type.__module__ == "numpy":
            return {"$array": [value.dtype.str, list(value.shape), _tag(value.ravel().tolist(), depth)]}
        return {"$npy": base64.b64encode(encode_array(value)).decode()}
    if type(value).__module__ == "numpy":
        return _tag(value.item(), depth + 1)
    raise ValueError(f"a value of type {type(value).__name__} cannot be stored")


def _untag(mapping: dict[str, Any]) -> Any:
    """Return the value that a JSON object such as `{"$bytes": ...}` stands for. Any other object is left as it is."""
    if len(mapping) != 1:
        return mapping
    ((tag, body),) = mapping.items()
    if tag in _TIMES:
        return _TIMES[tag].fromisoformat(body)  # type: ignore[attr-defined]
    match tag:
        case "$float":
            return float(body)
        case "$map":
            return dict(body)
        case "$tuple":
            return tuple(body)
        case "$bytes":
            return base64.b64decode(body)
        case "$decimal":
            return Decimal(body)
        case "$timedelta":
            return datetime.timedelta(*body)
        case "$npy":
            return decode_array(base64.b64decode(body))
        case "$array":
            import numpy as np

            dtype = np.dtype(body[0])
            shape = body[1]
            numbers = body[2]
            if dtype.kind not in "biuf":
                raise ValueError(f"an array of {dtype} is not made of numbers")
            return np.array(numbers, dtype).reshape(shape)
    return mapping
