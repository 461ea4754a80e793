"""Portable float maps, in which Middlebury and FlyingThings keep disparity and flow."""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

# The header has `Pf` for one band or `PF` for three, the width, the height, and a scale that is negative if the floats
# are little-endian. The rows follow from the bottom up.
_HEADER = re.compile(rb"(P[Ff])\s+(\d{1,6})\s+(\d{1,6})\s+(-?[\d.eE+-]{1,30})\r?\n")


def decode_pfm(content: bytes) -> "NDArray[Any] | None":
    """Return a whole PFM file's values from the top row down, or None for any other bytes."""
    import numpy as np

    header = _HEADER.match(content)
    if header is None:
        return None
    shape = (int(header[3]), int(header[2]), 3 if header[1] == b"PF" else 1)
    if not all(shape) or len(content) - header.end() != 4 * shape[0] * shape[1] * shape[2]:
        return None
    dtype = "<f4" if header[4].startswith(b"-") else ">f4"
    values = np.frombuffer(content, dtype, offset=header.end()).reshape(shape)[::-1]
    return values if shape[2] == 3 else values[..., 0]


def encode_pfm(values: "NDArray[Any]", original: bytes) -> bytes:
    """Return the values as a PFM file with the bands, the scale and the byte order of the file `original`."""
    header = _HEADER.match(original)
    assert header
    height, width = values.shape[:2]
    dtype = "<f4" if header[4].startswith(b"-") else ">f4"
    return b"%b\n%d %d\n%b\n" % (header[1], width, height, header[4]) + values[::-1].astype(dtype).tobytes()
