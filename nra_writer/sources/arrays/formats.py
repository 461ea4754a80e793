"""Opens the arrays in `.npy`, `.npz`, idx and HDF5 files, and reads their rows a few at a time."""

import errno
import math
import re
import struct
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from msgspec import Struct

from nra_reader.errors import SourceError
from nra_reader.limits import MAX_FIELDS, MAX_MEMBER_BYTES, MiB
from nra_writer.formats import inner_extension
from nra_writer.sources.containers.streams import UNPACKING_ERRORS, unpacked
from nra_writer.sources.containers.tar import skip
from nra_writer.sources.files import SourceFile, damaged
from nra_writer.sources.text.lines import is_packed

MAX_ROW_BYTES = MAX_MEMBER_BYTES // 8
_BATCH_BYTES = 4 * MiB
_BATCH_ROWS = 4096
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_HDF5 = ("h5", "hdf5", "hdf", "he5")
# NumPy parses a header as Python, so a damaged one can raise almost anything.
_PARSING_ERRORS = (ValueError, TypeError, KeyError, SyntaxError, OverflowError, RecursionError, tokenize.TokenError)
_ZIP_ERRORS = (NotImplementedError, RuntimeError, struct.error)


class StoredArray(Struct):
    """One array of a file."""

    file: SourceFile
    # The array's name within an `.npz` or HDF5 file, and "" in any other file.
    member: str
    shape: list[int]
    row_bytes: int
    holds_integers: bool
    # Whether a row can be reached without reading those before it.
    can_seek: bool

    @property
    def name(self) -> str:
        """The path that patterns match, in which a file of several arrays is a folder."""
        return f"{self.file.name}/{self.member}" if self.member else self.file.name


class _ArrayHeader(Struct):
    """What a file says of an array before its data. `by_columns` means Fortran order."""

    shape: tuple[int, ...]
    dtype: Any
    by_columns: bool


def array_format(name: str) -> str:
    """Return `npy`, `npz`, `hdf5` or `idx` for the name of such a file, and otherwise ""."""
    extension = inner_extension(name)
    if extension in ("npy", "npz"):
        return extension
    if extension in _HDF5:
        return "hdf5"
    return "idx" if re.search(r"idx\d-[a-z]+(\.gz)?$", name) else ""


def arrays_in(file: SourceFile) -> list[StoredArray]:
    """Describe each array in a file, from the headers alone. Raise if the file is damaged or holds a pickle."""
    with ExitStack() as stack, _explaining_damage(file):
        if array_format(file.name) == "hdf5":
            return _hdf5_arrays(file, _open_hdf5(file, None, stack))
        if array_format(file.name) != "npz":
            header = _read_header(file, unpacked(stack.enter_context(file.open())))
            array = _stored_array(file, "", header, can_seek=not is_packed(file))
            # A damaged header could otherwise claim a million shards' worth of rows.
            claimed_bytes = math.prod(array.shape[:1]) * array.row_bytes
            if file.size and not is_packed(file) and claimed_bytes > file.size:
                raise EOFError("it is cut short")
            return [array]
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(file.open())))
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        _require_few_arrays(file, len(members))
        arrays = []
        for name in members:
            header = _read_header(file, stack.enter_context(archive.open(name)))
            arrays.append(_stored_array(file, name.removesuffix(".npy"), header))
        return arrays


def rows_of_array(array: StoredArray, path: Path | None, first: int, end: int) -> Iterator[Any]:
    """Yield the rows from `first` up to `end`: each as an array, or as a plain value if the array has one axis.

    `path` is a local copy of the array's file, as `SourceFile.open` takes it.
    """
    batch_rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(array.row_bytes, 1)))
    with ExitStack() as stack, _explaining_damage(array.file):
        if array_format(array.file.name) == "hdf5":
            dataset = _open_hdf5(array.file, path, stack)[array.member]
            dataset = dataset.asstr() if _holds_strings(dataset) else dataset
            batches: Iterator[Any] = (
                dataset[start : min(start + batch_rows, end)] for start in range(first, end, batch_rows)
            )
        else:
            stream: IO[bytes] = stack.enter_context(array.file.open(path))
            if array.member:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(archive.open(f"{array.member}.npy"))
            else:
                stream = unpacked(stream)  # type: ignore[arg-type]
            batches = _batches(array, stream, first, end, batch_rows)
        for batch in batches:
            yield from _plain_rows(batch)


def _batches(array: StoredArray, stream: IO[bytes], first: int, end: int, batch_rows: int) -> Iterator[Any]:
    """Yield the rows from `first` up to `end` of an `.npy` or idx stream, as arrays of `batch_rows` rows."""
    header = _read_header(array.file, stream)

    def read(rows: int) -> Any:
        content = stream.read(rows * array.row_bytes)
        if len(content) < rows * array.row_bytes:
            raise EOFError("it is cut short")
        order: Literal["C", "F"] = "F" if header.by_columns else "C"
        return np.frombuffer(content, header.dtype).reshape(rows, *header.shape[1:], order=order)

    if header.by_columns:
        # In Fortran order each row is spread over the whole file, so all of it is read as one batch.
        yield read(header.shape[0])[first:end]
    else:
        skip(stream, first * array.row_bytes)  # type: ignore[arg-type]
        yield from (read(min(batch_rows, end - start)) for start in range(first, end, batch_rows))
    # Reading to the end also makes a compressed stream verify its checksum.
    if end == header.shape[0] and stream.read(1):
        raise ValueError("more data follows the array")


def _plain_rows(batch: Any) -> Iterator[Any]:
    """Yield each row of a NumPy batch as a value that a sample can hold.

    A record becomes a dict, a date or a duration a string, a row of numbers an array in this machine's byte order, and
    anything else a Python value or list.
    """
    if batch.dtype.names:
        columns = [_plain_rows(batch[name]) for name in batch.dtype.names]
        yield from (dict(zip(batch.dtype.names, cells, strict=True)) for cells in zip(*columns, strict=True))
    elif batch.dtype.kind in "Mm":
        yield from batch.astype(str).tolist()
    elif batch.ndim == 1 or batch.dtype.kind not in "biufc":
        yield from batch.tolist()
    else:
        yield from (np.ascontiguousarray(row, batch.dtype.newbyteorder("=")) for row in batch)


def _read_header(file: SourceFile, stream: IO[bytes]) -> _ArrayHeader:
    """Read the header of an idx or `.npy` stream, and leave the stream at the first row. Refuse pickled objects."""
    if array_format(file.name) == "idx":
        zeros, code, axes = struct.unpack(">HBB", stream.read(4))
        if zeros or code not in _IDX_TYPES:
            raise ValueError("it does not start like an idx file")
        return _ArrayHeader(struct.unpack(f">{axes}I", stream.read(4 * axes)), np.dtype(_IDX_TYPES[code]), False)
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, by_columns, dtype = read_header(stream)
    if dtype.hasobject:
        raise refused_pickle(file.name)
    return _ArrayHeader(shape, dtype, by_columns and len(shape) > 1)


def _stored_array(file: SourceFile, member: str, header: _ArrayHeader, *, can_seek: bool = False) -> StoredArray:
    """Return the description of an array from its header. Raise if its shape is senseless or over a limit."""
    row_bytes = math.prod(header.shape[1:]) * header.dtype.itemsize
    has_empty_rows = not row_bytes and any(header.shape[:1])
    if min(header.shape, default=0) < 0 or has_empty_rows:
        raise ValueError(f"its shape, {header.shape}, gives rows that hold nothing")
    if row_bytes > MAX_ROW_BYTES:
        raise SourceError(f"A row of {file.name} is over the limit of {MAX_ROW_BYTES:,} bytes.", settings=["unit"])
    if header.by_columns and header.shape[0] * row_bytes > MAX_MEMBER_BYTES:
        raise SourceError(
            f"{file.name} is stored by columns, and is over the limit of {MAX_MEMBER_BYTES:,} bytes for such an array. "
            "Save it again after `np.ascontiguousarray`."
        )
    holds_integers = header.dtype.kind in "iu"
    return StoredArray(file, member, list(header.shape), row_bytes, holds_integers, can_seek and not header.by_columns)


def _open_hdf5(file: SourceFile, path: Path | None, stack: ExitStack) -> Any:
    """Open an HDF5 file until `stack` closes. Raise if the optional h5py is not installed."""
    try:
        import h5py
    except ImportError:
        raise SourceError(
            f"{file.name} is HDF5, and reading it needs h5py. Install the `hdf5` extra, or set source.unit to file to "
            "store it whole.",
            settings=["unit"],
        ) from None
    return stack.enter_context(h5py.File(stack.enter_context(file.open(path)), "r"))


def _hdf5_arrays(file: SourceFile, hdf5_file: Any) -> list[StoredArray]:
    """Describe each dataset in an open HDF5 file. Refuse a dataset whose data lies in another file."""
    import h5py

    arrays: list[StoredArray] = []

    def add_array(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        # An external or virtual dataset would be filled from other files of this machine.
        if item.external or item.is_virtual:
            raise SourceError(f"{file.name} keeps {name} in another file, which is not followed. Copy it in.")
        _require_few_arrays(file, len(arrays) + 1)
        arrays.append(_stored_array(file, name, _ArrayHeader(item.shape or (), item.dtype, False), can_seek=True))

    # The visit follows no links, so it stays inside the file.
    hdf5_file.visititems(add_array)
    return arrays


def _holds_strings(dataset: Any) -> bool:
    import h5py

    return h5py.check_string_dtype(dataset.dtype) is not None


def _require_few_arrays(file: SourceFile, count: int) -> None:
    if count > MAX_FIELDS:
        raise SourceError(
            f"{file.name} has over the limit of {MAX_FIELDS:,} arrays. Give its samples to `nra_writer.write`."
        )


def refused_pickle(name: str) -> SourceError:
    """Return the error that explains why a pickle is not loaded."""
    return SourceError(
        f"{name} is a pickle, and loading one can run any code. If you trust it, load it yourself and give its samples "
        "to `nra_writer.write`. To store the file whole, set source.unit to file.",
        settings=["unit"],
    )


@contextmanager
def _explaining_damage(file: SourceFile) -> Iterator[None]:
    """Turn what NumPy, h5py, zipfile or a decompressor raises into a DamagedShardError. Disk errors pass."""
    try:
        yield
    except (*_PARSING_ERRORS, *_ZIP_ERRORS, *UNPACKING_ERRORS, OSError) as error:
        # h5py reports damage as an OSError that has no errno. A seek before a zip's start has EINVAL.
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        raise damaged(file.name, "as a file of arrays", error) from None
