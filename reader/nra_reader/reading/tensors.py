"""The tensors of the safetensors files in an archive, each read alone."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nra_reader.errors import ArchiveError
from nra_reader.format.records import File
from nra_reader.format.safetensors_header import StoredTensor, read_tensors
from nra_reader.reading.content import Content

_DTYPES = {
    "BOOL": "?",
    "C64": "<c8",
    **{f"{letter}{bits}": f"<{letter.lower()}{bits // 8}" for letter in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
}
_ML_DTYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}


class _Weights:
    """One safetensors file in an archive, which can be read at any offset."""

    def __init__(self, content: Content, file: File) -> None:
        self._content = content
        self._extents = file.extents
        # Where each extent starts in the file, and then the file's size.
        self._starts = list(accumulate((extent.size for extent in file.extents), initial=0))

    def read(self, offset: int, size: int) -> bytearray:
        """Return `size` bytes of the file from `offset`, fetching only the extents that overlap them."""
        first = bisect_right(self._starts, offset) - 1
        end = bisect_left(self._starts, offset + size)
        buffer = bytearray()
        for chunk, start in zip(self._content.stream(self._extents[first:end]), self._starts[first:], strict=False):
            buffer += memoryview(chunk)[max(offset - start, 0) : offset + size - start]
        return buffer

    def tensors(self) -> dict[str, StoredTensor]:
        """Read the file's header, and return each tensor's type, shape and offsets, by name."""
        return read_tensors(lambda offset, size: bytes(self.read(offset, size)), self._starts[-1])


class Tensors(Mapping[str, NDArray[Any]]):
    """An archive's tensors by name. A name that several files have is listed as `FILE_ID:NAME`, which always works."""

    def __init__(self, content: Content, files: Iterable[tuple[str, File]]) -> None:
        self._address = content.storage.address
        self._qualified: dict[str, tuple[_Weights, StoredTensor]] = {}
        # For each tensor's own name, its `FILE_ID:NAME` in every file that has it.
        self._qualified_names: dict[str, list[str]] = {}
        for file_id, file in files:
            weights = _Weights(content, file)
            try:
                tensors = weights.tensors()
            except ValueError as error:
                raise ArchiveError(
                    f"{self._address}: {file_id} has no tensors to read: {error}. Use read_file."
                ) from None
            for name, tensor in tensors.items():
                self._qualified[f"{file_id}:{name}"] = weights, tensor
                self._qualified_names.setdefault(name, []).append(f"{file_id}:{name}")

    def __len__(self) -> int:
        return len(self._qualified)

    def __iter__(self) -> Iterator[str]:
        """Yield each tensor's own name or, where several files have that name, its `FILE_ID:NAME`."""
        for name, qualified_names in self._qualified_names.items():
            if len(qualified_names) > 1:
                yield from qualified_names
            else:
                yield name

    def __contains__(self, name: object) -> bool:
        """Return whether the name means exactly one tensor, without reading it."""
        return isinstance(name, str) and (name in self._qualified or len(self._qualified_names.get(name, ())) == 1)

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Read one tensor, given by its own name or as `FILE_ID:NAME`. Raise KeyError if it means none, or several."""
        matches = self._qualified_names.get(name, [name])
        if len(matches) > 1:
            raise KeyError(f"{len(matches)} files of {self._address} have {name}. Name one, such as {matches[0]}")
        if matches[0] not in self._qualified:
            raise KeyError(f"{self._address} has no tensor {name!r}")
        weights, tensor = self._qualified[matches[0]]
        start, end = tensor.data_offsets
        try:
            return np.frombuffer(weights.read(start, end - start), _dtype(tensor.dtype)).reshape(tensor.shape)
        except ValueError as error:
            raise ArchiveError(f"{self._address}: {name} is no array: {error}. Use read_file.") from None


def _dtype(name: str) -> Any:
    """Return the NumPy type for a safetensors type name such as `BF16`. Raise ValueError if there is none."""
    if name in _ML_DTYPES:
        import ml_dtypes

        return getattr(ml_dtypes, _ML_DTYPES[name])
    if name not in _DTYPES:
        raise ValueError(f"NumPy has no type for {name}")
    return _DTYPES[name]
