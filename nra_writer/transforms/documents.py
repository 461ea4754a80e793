"""Makes sure that a file which readers present as text, JSON or an array really is one.

A file that is not keeps its bytes, and is presented as bytes. These checks run at every level of checking: they cost
little, and without them the sample could not be read at all.
"""

import json
import math
import os
from functools import partial

from nra_reader.limits import MAX_NESTING, MiB
from nra_reader.text import is_text
from nra_writer.nesting import nests_too_deeply
from nra_writer.sample import Blob, Sample
from nra_writer.transforms.base import Normalizer, opened

# JSON is parsed whole, into many times its size.
_LARGEST_JSON = 64 * MiB


def _check_text(blob: Blob, sample: Sample) -> str | None:
    """Mark a text file as binary if it is not valid text. Return the notice about that, or None if it is valid."""
    # Most text is ASCII in memory, which `is_text` would accept. This shortcut saves opening it as a file.
    if isinstance(blob.content, bytes) and blob.content.isascii() and b"\0" not in blob.content[:2]:
        return None
    with opened(blob) as file:
        if is_text(iter(partial(file.read, MiB), b"")):
            return None
    blob.kind = "binary"
    return "text that is not valid Unicode, kept as bytes: source.encoding converts it"


def _check_json(blob: Blob, sample: Sample) -> str | None:
    """Mark a JSON file as text, or as binary, if readers could not parse it. Return the notice, or None if they can."""
    if isinstance(blob.content, bytes) or blob.content.stat().st_size <= _LARGEST_JSON:
        content = blob.read()
        try:
            value = json.loads(content)
            # Counting brackets is much quicker than walking the value, and clears most documents.
            brackets = content.count(b"[") + content.count(b"{")
            if brackets <= MAX_NESTING or not nests_too_deeply(value):
                return None
        except (ValueError, RecursionError):
            pass
    blob.kind = "text"
    return _check_text(blob, sample) or "JSON that is malformed, too deep or too large to parse, kept as text"


def _check_array(blob: Blob, sample: Sample) -> str | None:
    """Mark an `.npy` file as binary if it is damaged or holds a pickle. Return the notice, or None if it is sound."""
    from numpy.lib import format

    with opened(blob) as file:
        try:
            is_first_version = format.read_magic(file) == (1, 0)
            read_header = format.read_array_header_1_0 if is_first_version else format.read_array_header_2_0
            shape, _, dtype = read_header(file)
            data_start = file.tell()
            data_bytes = file.seek(0, os.SEEK_END) - data_start
            if not dtype.hasobject and data_bytes >= math.prod(shape) * dtype.itemsize:
                return None
        except Exception:  # NumPy parses the header as Python source, so a damaged one can raise anything.
            pass
    blob.kind = "binary"
    return "an .npy file that is damaged or holds a pickle, kept as bytes"


STEPS: dict[str, Normalizer] = {"text": _check_text, "json": _check_json, "tensor": _check_array}
