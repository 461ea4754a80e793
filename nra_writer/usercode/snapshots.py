"""Pickles a sample as soon as it is given, since the user's generator may go on to reuse its arrays and files."""

import io
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import cloudpickle

from nra_reader.errors import SourceError, UsageError
from nra_writer.usercode.values import (
    encoded_source,
    fields_of,
    file_at,
    from_torch,
    is_image,
    is_stored_as_it_is,
    make_sample,
    opened_image,
)


def snapshot(value: Any, key: str, *, as_stored: bool) -> tuple[bytes, int]:
    """Return a pickle of the sample as it is at this moment, and its size including the files that it names.

    `as_stored` means that no code of the user's will see the sample again, so small files are read at once and tensors
    become arrays. `key` names the sample in messages.
    """
    if type(value) is dict and all(
        type(name) is str and (type(item) is bytes or is_stored_as_it_is(item)) for name, item in value.items()
    ):
        # For a dict of plain values, `pickle.dumps` is several times faster than a pickler that asks about each object.
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        return content, len(content)
    file = io.BytesIO()
    pickler = _Pickler(file, as_stored)
    try:
        pickler.dump(value)
    except Exception as error:
        # If a field could not be stored either, `make_sample` raises a better error, which names the field.
        make_sample(key, None, fields_of(value, key))
        raise UsageError(f"The sample {key!r} cannot be sent to a worker: {error}. Give plain values.") from None
    return file.getvalue(), file.tell() + pickler.file_bytes


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a sample, with rules of its own for paths, PIL images and PyTorch tensors."""

    def __init__(self, file: io.BytesIO, as_stored: bool) -> None:
        super().__init__(file)
        self._as_stored = as_stored
        # The total size of the files that the pickle names and does not hold.
        self.file_bytes = 0

    def reducer_override(self, value: Any) -> Any:
        """Tell pickle how to rebuild a file's path, an unchanged image or a tensor. cloudpickle does the rest."""
        if isinstance(value, Path) and value.is_file():
            return self._reduce_path(value)
        if is_image(value):
            content = encoded_source(value)
            if content is not None:
                return opened_image, (content,)
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor) and value.layout == torch.strided:
            # A tensor's own pickle would hold all of the storage that it is a view of.
            if self._as_stored:
                return _same, (from_torch(value, torch),)
            flat = value.detach().cpu().resolve_conj().contiguous().reshape(-1)
            dtype_name = str(value.dtype).removeprefix("torch.")
            return _tensor, (flat.view(torch.uint8).numpy(), dtype_name, tuple(value.shape))
        return super().reducer_override(value)

    def _reduce_path(self, path: Path) -> Any:
        """Pickle a small file by its content if it is only to be stored, and any other by its path, size and time."""
        if self._as_stored:
            file = file_at(path)
            if isinstance(file.content, bytes):
                return type(file), (file.kind, file.extension, file.content)
        size, modified = _stamp(path)
        self.file_bytes += size
        return _unchanged, (str(path), (size, modified))


def _stamp(path: "os.PathLike[str] | str") -> tuple[int, int]:
    """Return a file's size and modification time, by which a later change to it is noticed."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _unchanged(path: str, stamp: tuple[int, int]) -> Path:
    """Rebuild a pickled path, or raise SourceError if the file's size or time is no longer that of `stamp`."""
    if not os.path.isfile(path) or _stamp(path) != stamp:
        raise SourceError(f"{path} was changed or removed after its path was given. Keep it, or give its bytes.")
    return Path(path)


def _same(value: Any) -> Any:
    """Return the value. Pickle needs a function to call in order to put one object in the place of another."""
    return value


def _tensor(content: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    """Rebuild a pickled PyTorch tensor from an array of its bytes, the name of its dtype and its shape."""
    import torch

    kind = getattr(torch, dtype)
    return torch.from_numpy(content).view(kind).reshape(shape) if content.size else torch.empty(shape, dtype=kind)
