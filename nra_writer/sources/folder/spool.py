"""Keeps the rows that are joined to a file out of memory until its sample is made."""

import os
from array import array
from typing import IO, Any

from nra_reader.format.values import decode_values, encode_values


class SpooledRows:
    """All the rows that are joined to one file.

    They wait in a shared temporary file, since a large dataset's polygons would fill the memory.
    """

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        # The offset and the length of each row.
        self._places = array("q")

    def add(self, row: dict[str, Any]) -> None:
        encoded = encode_values(row)
        offset = self._spool.seek(0, os.SEEK_END)
        self._spool.write(encoded)
        self._places.extend((offset, len(encoded)))

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for offset, length in zip(self._places[::2], self._places[1::2], strict=True):
            self._spool.seek(offset)
            rows.append(decode_values(self._spool.read(length)))
        return rows
