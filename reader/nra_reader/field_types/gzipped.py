"""A gzipped member of a WebDataset shard, such as `1.json.gz`, which `decode=True` unpacks as WebDataset does."""

import gzip
import io
from typing import Any

from nra_reader.field_types import all_types
from nra_reader.field_types.base import DecodeOptions
from nra_reader.limits import MAX_BLOCK_BYTES

# A file with any other inner extension, such as a gzipped table, stays as it is.
_UNPACKED = (
    "json", "cls", "txt", "text", "caption", "jpg", "jpeg", "png", "webp", "bmp", "tif", "tiff", "ppm", "pgm", "wav",
    "flac", "aiff", "npy",
)  # fmt: skip


def decode_gzipped(file_id: str, content: bytes, options: DecodeOptions) -> Any:
    """Unpack a file, and decode it as the type of its inner extension.

    A file that is not gzip, or whose inner extension is not one of WebDataset's, is returned as it is.
    """
    extension = file_id.lower().removesuffix(".gz").rpartition(".")[2]
    kind = next((kind for kind in all_types().values() if extension in kind.extensions), None)
    if kind is None or extension not in _UNPACKED or not content.startswith(b"\x1f\x8b"):
        return content
    with gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
        unpacked = file.read(MAX_BLOCK_BYTES + 1)
    if len(unpacked) > MAX_BLOCK_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_BLOCK_BYTES:,} bytes")
    return kind.decode(kind.parse(unpacked), options)
