"""An `.npy` file, which readers get as a NumPy array."""

import math
import os
from pathlib import Path
from typing import Any

from nra_reader.field_types.base import CheckedFile, CheckOptions, FieldType
from nra_reader.files import opened
from nra_reader.format.values import decode_array


class TensorType(FieldType):
    extensions = ("npy",)
    is_media = True

    def check_file(self, content: bytes | Path, options: CheckOptions) -> CheckedFile:
        """Store a file that is damaged or holds a pickle as binary. This check always runs."""
        from numpy.lib import format

        with opened(content) as file:
            try:
                is_first_version = format.read_magic(file) == (1, 0)
                read_header = format.read_array_header_1_0 if is_first_version else format.read_array_header_2_0
                shape, _, dtype = read_header(file)
                data_start = file.tell()
                data_bytes = file.seek(0, os.SEEK_END) - data_start
                if not dtype.hasobject and data_bytes >= math.prod(shape) * dtype.itemsize:
                    return CheckedFile()
            except Exception:  # NumPy parses the header as Python source, so a damaged one can raise anything.
                pass
        return CheckedFile(notice="an .npy file that is damaged or holds a pickle, kept as bytes", stored_as="binary")

    def parse(self, content: bytes) -> Any:
        return decode_array(content)


TYPE = TensorType()
