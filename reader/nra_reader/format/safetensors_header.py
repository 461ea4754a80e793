"""Where the tensors of a safetensors file lie. The library cannot say so without the whole file."""

from collections.abc import Callable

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
