"""Walks the chunks of a WAV file, to find MP3 inside it, or a header that was never finished."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from nra_reader.errors import BadValue
from nra_reader.media.clips.file_bytes import Bytes, positions_of

# A program that writes to a pipe cannot go back to fill in the length, and leaves 0, or about this or more.
UNKNOWN_SIZE = 0x7FFF0000
_BYTE_ORDERS: dict[bytes, Literal["little", "big"]] = {b"RIFF": "little", b"RF64": "little", b"RIFX": "big"}
_MPEG_FORMAT_TAGS = (b"\x50\0", b"\x55\0")
_CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
_MOST_CHUNKS = 1000
_MOST_STRAY_BYTES = 4096
_TAG = re.compile(rb"\0?(ID3|id3 |TAG|APETAGEX|LIST|LYRICS|RIFF)")
_NOT_ZERO = re.compile(rb"[^\0]")


class _Chunk(NamedTuple):
    name: bytes
    # Where its content starts, and the size that it states for that content.
    start: int
    size: int


def mp3_span(data: Bytes) -> range | None:
    """Return where a WAV file's sound lies if that is MP3, and otherwise None. Raise BadValue if it is cut short."""
    is_mp3 = False
    for chunk in _chunks(data):
        if chunk.name == b"fmt ":
            is_mp3 = data[chunk.start : chunk.start + 2] in _MPEG_FORMAT_TAGS
            if not is_mp3:
                break
        elif chunk.name == b"data" and is_mp3:
            present = len(data) - chunk.start
            if not 0 < chunk.size < UNKNOWN_SIZE:
                return range(chunk.start, len(data))
            if present < chunk.size:
                raise BadValue(f"the clip is cut short: {present:,} of {chunk.size:,} bytes are there")
            return range(chunk.start, chunk.start + chunk.size)
    return None


def with_finished_header(data: Bytes) -> list[range | bytes]:
    """Return a file as pieces to splice. If it is a WAV whose header was never finished, its size is filled in."""
    whole: list[range | bytes] = [range(len(data))]
    size_at, size_bytes = None, 4
    for chunk in _chunks(data):
        if chunk.name == b"ds64":
            # RF64 has the size of its sound in this chunk, in eight bytes.
            size_at, size_bytes = chunk.start + 8, 8
        elif chunk.name == b"data":
            size_at = size_at or chunk.start - 4
            byte_order = _BYTE_ORDERS[data[:4]]
            stated_size = int.from_bytes(data[size_at : size_at + size_bytes], byte_order)
            if not _has_more_sound(data, chunk.start, stated_size):
                return whole
            size = min(len(data) - chunk.start, (1 << 8 * size_bytes) - 1)
            size_field = size.to_bytes(size_bytes, byte_order)
            return [range(size_at), size_field, range(size_at + size_bytes, len(data))]
    return whole


def without_time(wav: bytes) -> bytes:
    """Return a WAV file with the timestamp of its PEAK chunk zeroed.

    libsndfile stamps a float WAV with the time of day, and a build must give the same bytes each time.
    """
    peak = wav.find(b"PEAK", 0, 128)
    return wav if peak < 0 else wav[: peak + 12] + bytes(4) + wav[peak + 16 :]


def _has_more_sound(data: Bytes, start: int, stated_size: int) -> bool:
    """Return whether sound goes on past the size that a WAV states for it.

    A writer that was stopped leaves a size of 0, or that of its first block. Chunks, tags, zeros and a few stray bytes
    after the sound are no sign of that.
    """
    end = start + stated_size
    if _is_chunk(data, end) or _is_chunk(data, end + stated_size % 2):
        return False
    if not stated_size:
        return True
    if len(data) - end <= min(stated_size, _MOST_STRAY_BYTES) or _TAG.match(data[end : end + 9]):
        return False
    return next(positions_of(_NOT_ZERO, data, end, len(data)), None) is not None


def _chunks(data: Bytes) -> Iterator[_Chunk]:
    """Yield the chunks of a WAV file, and none for a file of any other format."""
    if data[:4] in _BYTE_ORDERS and data[8:12] == b"WAVE":
        yield from islice(_chunks_from(data, 12), _MOST_CHUNKS)


def _chunks_from(data: Bytes, position: int) -> Iterator[_Chunk]:
    byte_order = _BYTE_ORDERS[data[:4]]
    while len(header := data[position : position + 8]) == 8:
        size = int.from_bytes(header[4:], byte_order)
        yield _Chunk(header[:4], position + 8, size)
        position += 8 + size + size % 2


def _is_chunk(data: Bytes, position: int) -> bool:
    """Return whether a chunk starts here, as one of tags may after the sound of a WAV that is truly empty."""
    chunk = next(_chunks_from(data, position), None)
    return bool(chunk and _CHUNK_NAME.fullmatch(chunk.name) and chunk.start + chunk.size <= len(data))
