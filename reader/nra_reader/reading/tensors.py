"""The tensors of the safetensors files in an archive: each read alone, or many side by side into a state dict."""

import math
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from nra_reader.batching import batched_by_size
from nra_reader.errors import ArchiveError, UsageError
from nra_reader.extras import require
from nra_reader.format.records import Extent, File
from nra_reader.format.safetensors_header import StoredTensor, read_tensors, read_tied_names
from nra_reader.limits import MiB
from nra_reader.reading.content import Content
from nra_reader.reading.file_ranges import ChunkMap
from nra_reader.reading.stored_file import StoredFile
from nra_reader.threads import map_ahead, usable_threads

if TYPE_CHECKING:
    import torch

_INDEX = ".safetensors.index.json"
# The name of each safetensors type in NumPy or ml_dtypes, which is its name in PyTorch too.
_DTYPES = {
    "BOOL": "bool",
    "C64": "complex64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
_ML_DTYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
# This many tasks of about this size are fetched at once from a server. They fill a link of 2 Gbit/s and 100 ms.
_REMOTE_TASKS = 16
_TASK_BYTES = 2 * MiB

# A function that writes bytes into a tensor, at an offset among the tensor's own bytes.
_Write = Callable[[int, bytes], None]


class _Placed(NamedTuple):
    """A tensor's entry in its file's header, with that file's chunks. Tied names have the very same object."""

    chunks: ChunkMap
    tensor: StoredTensor


class _ShardIndex(msgspec.Struct):
    """The file beside a model's shards that names the shard of each tensor."""

    weight_map: dict[str, str]


class _Part(NamedTuple):
    """Some rows of a tensor: their shape, their size in bytes, and where they lie."""

    shape: list[int]
    size: int
    extents: list[Extent]


class Tensors(Mapping[str, NDArray[Any]]):
    """An archive's tensors by name. A name that several files have is listed as `FILE_ID:NAME`, which always works."""

    def __init__(self, content: Content, files: Iterable[tuple[str, File]]) -> None:
        """`files` are the archive's, each with its id. Only the weights and their indexes of shards are read."""
        self._content = content
        self._address = content.storage.address
        files = [(file_id, file) for file_id, file in files if file.kind == "weights" or file_id.endswith(_INDEX)]
        weights = [(file_id, file) for file_id, file in files if file.kind == "weights"]
        self._qualified: dict[str, _Placed] = {}
        # For each tensor's own name, its `FILE_ID:NAME` in every file that has it.
        self._qualified_names: dict[str, list[str]] = {}
        for file_id, tensors in map_ahead(self._read_header, weights, _REMOTE_TASKS):
            for name, placed in tensors.items():
                self._qualified[f"{file_id}:{name}"] = placed
                self._qualified_names.setdefault(name, []).append(f"{file_id}:{name}")
        if any(len(qualified_names) > 1 for qualified_names in self._qualified_names.values()):
            for file_id, file in files:
                if file_id.endswith(_INDEX):
                    self._follow_index(file_id, file)

    def __len__(self) -> int:
        return sum(map(len, self._qualified_names.values()))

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
        return self.read(name)

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Return a tensor's shape, without reading the tensor."""
        return tuple(self._find(name).tensor.shape)

    def read(self, name: str, rows: slice | None = None) -> NDArray[Any]:
        """Read one tensor as an array. With `rows`, a slice of its first axis, only that part is fetched."""
        part = self._part(name, rows)
        buffer = np.empty(part.size, np.uint8)
        self._fill([(part.extents, partial(_write_to_array, buffer))])
        return buffer.view(self._dtype(name)).reshape(part.shape)

    def to_torch(
        self, device: "str | torch.device" = "cpu", names: Iterable[str] | Mapping[str, slice | None] | None = None
    ) -> "dict[str, torch.Tensor]":
        """Return a state dict on `device`, fetched side by side. It takes the tensors' memory, and about 150 MB more.

        `names` chooses some tensors. As a mapping, it gives each a slice of its first axis, or None for all of it.
        Names that their file records as tied get one tensor. Tensors that are merely equal get one each.
        """
        require("torch", "to_torch")
        import torch

        if not self:
            raise UsageError(f"{self._address} has no safetensors file, so it has no tensors.")
        if not isinstance(names, Mapping):
            names = dict.fromkeys(self if names is None else [names] if isinstance(names, str) else names)
        state = {}
        tied: dict[tuple[int, str], torch.Tensor] = {}
        targets: list[tuple[list[Extent], _Write]] = []
        for name, rows in names.items():
            identity = id(self._find(name)), repr(rows)
            if identity not in tied:
                part = self._part(name, rows)
                dtype = getattr(torch, self._dtype(name).name, None)
                if dtype is None:
                    raise UsageError(
                        f"{name} is of the type {self._dtype(name)}, which this PyTorch lacks. Upgrade it."
                    )
                tensor = tied[identity] = torch.empty(part.shape, dtype=dtype, device=device)
                if part.size:
                    targets.append((part.extents, _writer_to(tensor.view(-1).view(torch.uint8))))
            state[name] = tied[identity]
        self._fill(targets)
        return state

    def _read_header(self, named_file: tuple[str, File]) -> tuple[str, dict[str, _Placed]]:
        """Return a file's id and its tensors by name, with the tied names that its metadata records."""
        file_id, file = named_file
        with StoredFile(self._content, file.extents, repr(file_id)) as opened:

            def read(offset: int, size: int) -> bytes:
                opened.seek(offset)
                return opened.read(size)

            try:
                tensors = read_tensors(read, opened.size)
            except ValueError as error:
                raise ArchiveError(
                    f"{self._address}: {file_id} has no tensors to read: {error}. Use read_file."
                ) from None
            chunks = ChunkMap(file.extents)
            placed = {name: _Placed(chunks, tensor) for name, tensor in tensors.items()}
            return file_id, placed | {name: placed[kept] for name, kept in read_tied_names(read, tensors).items()}

    def _follow_index(self, file_id: str, file: File) -> None:
        """Where several shards of one model have a name, let it mean the tensor in the shard that the index states."""
        try:
            index = msgspec.json.decode(b"".join(self._content.stream(file.extents)), type=_ShardIndex)
        except msgspec.MsgspecError:
            # The name then stays one that several files have, which is never guessed at.
            return
        folder = posixpath.dirname(file_id)
        shard_of = {name: posixpath.join(folder, shard) for name, shard in index.weight_map.items()}
        shards = set(shard_of.values())
        for name, shard in shard_of.items():
            copies = self._qualified_names.get(name, [])
            if len(copies) > 1 and f"{shard}:{name}" in copies:
                stale = {f"{other}:{name}" for other in shards - {shard}}
                self._qualified_names[name] = [copy for copy in copies if copy not in stale]

    def _find(self, name: str) -> _Placed:
        """Return the tensor that a name means. Raise KeyError if it means none, or several."""
        matches = self._qualified_names.get(name, [name])
        if len(matches) > 1:
            raise KeyError(f"{len(matches)} files of {self._address} have {name}. Name one, such as {matches[0]}")
        if matches[0] not in self._qualified:
            raise KeyError(f"{self._address} has no tensor {name!r}")
        return self._qualified[matches[0]]

    def _dtype(self, name: str) -> np.dtype[Any]:
        """Return a tensor's NumPy type. Raise if there is none."""
        stored_type = self._find(name).tensor.dtype
        if stored_type in _ML_DTYPES:
            import ml_dtypes

            dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _ML_DTYPES[stored_type]))
            return dtype
        if stored_type not in _DTYPES:
            raise self._no_array(name, f"NumPy has no type for {stored_type}")
        return np.dtype(_DTYPES[stored_type])

    def _part(self, name: str, rows: slice | None) -> _Part:
        """Return where a tensor lies, or these rows of it. Raise if they are no consecutive rows."""
        chunks, tensor = self._find(name)
        start, end = tensor.data_offsets
        item_bytes = self._dtype(name).itemsize
        shape = tensor.shape
        if math.prod(shape) * item_bytes != end - start:
            raise self._no_array(name, f"its {end - start:,} bytes do not fit its shape, {shape}")
        if rows is not None:
            if not isinstance(rows, slice) or rows.step not in (None, 1) or not shape:
                raise UsageError(
                    f"{name}, of the shape {shape}, cannot be cut by {rows!r}. Give a slice of its first axis, with "
                    "no step."
                )
            chosen = range(shape[0])[rows]
            row_bytes = math.prod(shape[1:]) * item_bytes
            shape = [len(chosen), *shape[1:]]
            start += chosen.start * row_bytes
            end = start + len(chosen) * row_bytes
        return _Part(shape, end - start, chunks.extents_of(start, end))

    def _fill(self, targets: list[tuple[list[Extent], _Write]]) -> None:
        """Fetch each target's extents side by side, and write them to it. A block that several need is fetched once."""
        uses_by_block: dict[tuple[int, int], list[tuple[Extent, _Write, int]]] = {}
        for extents, write in targets:
            for extent, offset in zip(extents, ChunkMap(extents).starts, strict=False):
                uses_by_block.setdefault((extent.volume, extent.offset), []).append((extent, write, offset))

        def fetch_and_write(blocks: list[list[tuple[Extent, _Write, int]]]) -> None:
            uses = [use for block in blocks for use in block]
            extents = list(dict.fromkeys(extent for extent, _, _ in uses))
            chunks = dict(zip(extents, self._content.read(extents), strict=True))
            for extent, write, offset in uses:
                write(offset, chunks[extent])

        # In the order in which they are stored, the blocks of small tensors share their requests.
        in_stored_order = (uses_by_block[block] for block in sorted(uses_by_block))
        tasks = batched_by_size(in_stored_order, lambda uses: uses[0][0].size, _TASK_BYTES)
        threads = _REMOTE_TASKS if self._content.storage.remote else usable_threads()
        # A task holds no bytes while it waits, so a long queue costs nothing, and one slow request stops no other.
        for _ in map_ahead(fetch_and_write, tasks, threads, ahead=4 * threads):
            pass

    def _no_array(self, name: str, reason: str) -> ArchiveError:
        return ArchiveError(f"{self._address}: {name} is no array: {reason}. Use read_file.")


def _write_to_array(array: NDArray[np.uint8], offset: int, chunk: bytes) -> None:
    array[offset : offset + len(chunk)] = np.frombuffer(chunk, np.uint8)


def _writer_to(tensor: "torch.Tensor") -> _Write:
    """Return the function that writes into a flat tensor of bytes, on any device."""
    import torch

    if tensor.device.type == "cpu":
        return partial(_write_to_array, tensor.numpy())
    # A mode of PyTorch holds only for its own thread, and a tensor that was made in inference mode needs that mode.
    is_inference = tensor.is_inference()

    def write(offset: int, chunk: bytes) -> None:
        with torch.inference_mode(is_inference):
            tensor[offset : offset + len(chunk)] = torch.frombuffer(bytearray(chunk), dtype=torch.uint8)

    return write
