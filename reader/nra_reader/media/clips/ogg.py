"""Walks the pages of an Ogg file, to find its chained streams and whether they are whole.

FFmpeg passes over damaged pages and a missing end without an error.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from nra_reader.errors import BadValue
from nra_reader.media.clips.base import Chain
from nra_reader.media.clips.file_bytes import Bytes, positions_of

MAGIC_NUMBER = b"OggS"
_PAGE_START = re.compile(MAGIC_NUMBER)
# The flags, granule position, serial number, page number, checksum and count of segments.
_HEADER = struct.Struct("<5xBqII4sB")
_CHECKSUM_AT = 22
_FIRST_PAGE = 2
_LAST_PAGE = 4
# A page lists the sizes of its packets in steps, and a step of this size does not end its packet.
_FULL_LACING = 255
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _Page(NamedTuple):
    span: range
    flags: int
    # How much sound has been coded by the end of the page. It is 0 on the pages of a stream's headers.
    granule_position: int
    serial_number: int
    number: int


def chain_of(data: Bytes, span: range) -> Chain:
    """Return the streams of an Ogg file. Raise BadValue if a page in the middle of one is damaged or missing."""
    streams: list[list[range]] = []
    # The latest page of each logical stream that has begun and not ended, by serial number.
    unended: dict[int, _Page] = {}
    is_cut = False
    follows_first_page = False
    end = span.start
    for page in _pages(data, span):
        is_first = bool(page.flags & _FIRST_PAGE)
        previous = unended.get(page.serial_number)
        if is_first and not follows_first_page:
            is_cut |= bool(unended)
            unended.clear()
            streams.append([page.span])
        elif is_first or (previous and _follows(page, previous)):
            streams[-1] = [range(streams[-1][0].start, page.span.stop)]
        else:
            raise BadValue(f"the clip is damaged before byte {page.span.start:,}")
        unended[page.serial_number] = page
        if page.flags & _LAST_PAGE:
            del unended[page.serial_number]
        follows_first_page = is_first
        end = page.span.stop
    if not streams:
        raise BadValue("the clip is cut short within its first page")
    rest = data[end : end + len(MAGIC_NUMBER)]
    if rest and MAGIC_NUMBER.startswith(rest):
        return Chain(streams, "the clip is cut short within a page")
    if is_cut or unended:
        return Chain(streams, "the clip is cut short: a stream lacks its last page")
    return Chain(streams)


def _follows(page: _Page, previous: _Page) -> bool:
    """Return whether no sound is missing between two pages of a logical stream.

    A recording that joined a broadcast has the stream's headers, and then pages of any number.
    """
    is_joined_broadcast = previous.granule_position == 0 and page.span.start == previous.span.stop
    return page.number == previous.number + 1 or is_joined_broadcast


def _pages(data: Bytes, span: range) -> Iterator[_Page]:
    """Yield the pages that are whole and match their checksums, passing over any other bytes."""
    position = span.start
    while position < span.stop:
        page = _page_at(data, position)
        if page:
            yield page
            position = page.span.stop
        else:
            position = next(positions_of(_PAGE_START, data, position + 1, span.stop), span.stop)


def _page_at(data: Bytes, start: int) -> _Page | None:
    """Return the page that starts here, or None if there is no whole page that matches its checksum."""
    table_start = start + _HEADER.size
    header = data[start:table_start]
    if len(header) < _HEADER.size or not header.startswith(MAGIC_NUMBER):
        return None
    flags, granule_position, serial_number, number, checksum, segments = _HEADER.unpack(header)
    stop = table_start + segments + sum(data[table_start : table_start + segments])
    if stop > len(data):
        return None
    if _checksum(header[:_CHECKSUM_AT] + bytes(4) + data[start + _CHECKSUM_AT + 4 : stop]) != checksum:
        return None
    return _Page(range(start, stop), flags, granule_position, serial_number, number)


def _checksum(page: bytes) -> bytes:
    """Return a page's CRC as Ogg stores it. It is zlib's CRC-32 with the bits in reverse order and none inverted."""
    crc = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return crc.to_bytes(4, "big").translate(_REVERSED_BITS)


def packets_of(data: Bytes, span: range) -> Iterator[list[range]]:
    """Yield where each packet of a file of one stream lies. A packet has a piece for each page that it is on."""
    pieces: list[range] = []
    for page in _pages(data, span):
        table_start = page.span.start + _HEADER.size
        table_size = data[table_start - 1 : table_start][0]
        start = end = table_start + table_size
        for size in data[table_start:start]:
            end += size
            if size < _FULL_LACING:
                yield [*pieces, range(start, end)]
                pieces = []
                start = end
        if start < end:
            pieces.append(range(start, end))
