"""Where the tensors of a safetensors file lie. The library cannot say so without the whole file."""

from collections.abc import Callable, Collection

import msgspec
from msgspec import Struct

from nra_reader.format.records import Count

# The safetensors format's own limit.
_MAX_HEADER_BYTES = 100_000_000


class StoredTensor(Struct):
    """One tensor's entry in a safetensors header."""

    dtype: str
    shape: list[Count]
    # The header counts these offsets from its own end. `read_tensors` makes them count from the start of the file.
    data_offsets: tuple[Count, Count]


def read_tensors(read: Callable[[int, int], bytes], size: int) -> dict[str, StoredTensor]:
    """Return the tensors of a safetensors file of `size` bytes, by name, from its header alone.

    `read` takes an offset and a length in that file. Raises ValueError if the header is missing or malformed.
    """
    # The file starts with the length of its JSON header, in 8 bytes.
    data_start = 8 + int.from_bytes(read(0, min(8, size)), "little")
    if data_start > min(size, _MAX_HEADER_BYTES):
        raise ValueError("it has no safetensors header")
    try:
        header = msgspec.json.decode(read(8, data_start - 8), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        tensors = {name: msgspec.json.decode(entry, type=StoredTensor) for name, entry in header.items()}
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"its safetensors header is malformed ({error})") from None
    for name, tensor in tensors.items():
        first, end = tensor.data_offsets
        if not first <= end <= size - data_start:
            raise ValueError(f"its tensor {name} lies outside it")
        tensor.data_offsets = data_start + first, data_start + end
    return tensors


def read_tied_names(read: Callable[[int, int], bytes], names: Collection[str]) -> dict[str, str]:
    """Return the names that were left out of a file as tied, each with the one of the file's `names` that it shares.

    `safetensors.torch.save_model` records them in the metadata. `read_tensors` must have accepted the header.
    """
    header = msgspec.json.decode(read(8, int.from_bytes(read(0, 8), "little")), type=dict[str, msgspec.Raw])
    try:
        metadata = msgspec.json.decode(header.get("__metadata__", b"{}"), type=dict[str, str])
    except msgspec.MsgspecError:
        return {}
    # Nothing marks a tie among the user's own notes, such as {"type": "embedding"}, but a module's names have dots.
    return {name: kept for name, kept in metadata.items() if kept in names and name not in names and "." in name + kept}
