"""Walks the frames of an MP3 or a raw AAC file, to find its chained streams and whether they are whole.

Such a file is a row of frames, each of which states its own size, with tags and padding round them. FFmpeg takes the
padding for damage, and a missing end for none. In this module a *frame* is one of those, and not one of sound.
"""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from nra_reader.errors import BadValue
from nra_reader.media.clips.base import Chain
from nra_reader.media.clips.file_bytes import Bytes, positions_of

_HEADER_BYTES = 6
_SYNC_WORD = re.compile(rb"\xff(?=[\xe2-\xff][^\xff])")
# Other bytes are taken for frames only where this many follow one another, since a header alone occurs by chance.
_CONVINCING_FRAMES = 4
_MOST_LEADING_BYTES = 1 << 16
# What may lie between two files that were joined: zeros, and then perhaps a tag.
_TAG_OR_PADDING = re.compile(rb"\0*(TAG|ID3|APETAGEX|LYRICS|\Z)")
# Encoders differ by up to this many frames in how they count them.
_MISCOUNTED_FRAMES = 2

# Kilobits a second by the header's index from 1, for layers I, II and III.
_MPEG_1_BIT_RATES = (
    (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
)
_MPEG_2_BIT_RATES = (
    (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
)
_MPEG_1_RATES = (44_100, 48_000, 32_000)
# By the header's version: MPEG 2.5, 2 and 1 have a quarter, a half and the whole of those rates.
_RATE_DIVISORS = {0: 4, 2: 2, 3: 1}
_AAC_RATE_COUNT = 13


class FrameHeader(NamedTuple):
    """What the first bytes of a frame say."""

    # "MP3", which libsndfile also calls layers I and II, or "AAC".
    format: str
    size: int
    # Numbers that stand for the codec, the rate and the channels, which all frames of one stream share.
    settings: tuple[int, ...]
    # Where in the frame a Xing or Info header would be.
    xing_offset: int = 0


class _StatedLength(NamedTuple):
    """What an encoder noted in a first frame that holds no sound. Either number is 0 if it was left out."""

    frames: int = 0
    size: int = 0


@dataclass
class _Stream:
    """The frames that one run of an encoder wrote."""

    settings: tuple[int, ...]
    stated: _StatedLength | None
    spans: list[range] = field(default_factory=list)
    frames: int = 0


def after_id3_tags(data: Bytes, position: int) -> int:
    """Return the position after any ID3v2 tags that start here."""
    while (header := data[position : position + 10]).startswith(b"ID3") and len(header) == 10:
        # A tag gives its size in four bytes of seven bits, and a flag says whether a footer follows.
        size = 0
        for byte in header[6:]:
            size = (size << 7) + (byte & 0x7F)
        footer_size = 10 if header[5] & 0x10 else 0
        position += len(header) + size + footer_size
    return position


def format_of_frames(start: bytes) -> str | None:
    """Return "MP3" or "AAC" if a file's first bytes are a row of frames of that format, and otherwise None."""
    header = header_of(start[:_HEADER_BYTES])
    # Frames of layer I start with bytes that are common in UTF-16 and in arrays of small numbers.
    if header is None or header.size == len(start) or start[1] >= 0xFE:
        return None
    # The bytes may be only the start of the file, and too few for many large frames.
    has_room_for_few = 2 * _CONVINCING_FRAMES * header.size > len(start)
    return header.format if _begins_frames(start, 0, len(start), has_room_for_few) else None


def first_frame(data: Bytes, start: int) -> tuple[int, FrameHeader] | None:
    """Return the position and the header of the first frame, or None if no frames begin near `start`."""
    for position in positions_of(_SYNC_WORD, data, start, min(start + _MOST_LEADING_BYTES, len(data))):
        header = header_of(data[position : position + _HEADER_BYTES])
        if header and _begins_frames(data, position, len(data), may_be_few=position == start):
            return position, header
    return None


def chain_of(data: Bytes, span: range) -> Chain:
    """Return the streams of frames in a span of a file. Raise BadValue if one has far fewer frames than it states."""
    streams: list[_Stream] = []
    flaw = None
    position = span.start
    while position < span.stop:
        header = header_of(data[position : position + _HEADER_BYTES])
        if header and position + header.size <= span.stop:
            _add_frame(streams, data, position, header)
            position += header.size
            continue
        if header or (span.stop - position < _HEADER_BYTES and data[position : position + 1] == b"\xff"):
            flaw = "the clip is cut short within a frame"
            break
        resumed = _next_frames(data, after_id3_tags(data, position), span.stop)
        gap = data[position : min(resumed, position + _MOST_LEADING_BYTES)]
        # Where a stream states its length, the count of its frames tells whether the gap took any.
        is_uncounted = bool(streams) and not streams[-1].stated
        if resumed < span.stop and is_uncounted and not _TAG_OR_PADDING.match(gap):
            flaw = f"the clip is damaged at byte {position:,}"
        position = resumed
    if not streams:
        raise BadValue("the clip is cut short within its first frame")
    for stream in streams:
        flaw = _shortfall(stream) or flaw
    return Chain([stream.spans for stream in streams], flaw)


@lru_cache(4096)
def header_of(start: bytes) -> FrameHeader | None:
    """Return what the first six bytes of a frame say, or None if no frame starts with them."""
    if len(start) < _HEADER_BYTES or start[0] != 0xFF:
        return None
    return _aac_header(start) if start[1] & 0xF6 == 0xF0 else _mp3_header(start)


def _aac_header(start: bytes) -> FrameHeader | None:
    """Parse the ADTS header of a frame of AAC."""
    rate_index = start[2] >> 2 & 15
    channel_layout = (start[2] & 1) << 2 | start[3] >> 6
    size = int.from_bytes(start[3:6]) >> 5 & 0x1FFF
    if rate_index >= _AAC_RATE_COUNT or size <= _HEADER_BYTES:
        return None
    return FrameHeader("AAC", size, (0, rate_index, channel_layout))


def _mp3_header(start: bytes) -> FrameHeader | None:
    """Parse the header of a frame of MPEG audio, in any of its three layers."""
    version = start[1] >> 3 & 3
    layer = 4 - (start[1] >> 1 & 3)
    bit_rate_index = start[2] >> 4
    rate_index = start[2] >> 2 & 3
    if start[1] < 0xE0 or version not in _RATE_DIVISORS or layer == 4 or bit_rate_index in (0, 15) or rate_index == 3:
        return None
    is_mpeg_1 = version == 3
    bit_rates = _MPEG_1_BIT_RATES if is_mpeg_1 else _MPEG_2_BIT_RATES
    bit_rate = 1000 * bit_rates[layer - 1][bit_rate_index - 1]
    rate = _MPEG_1_RATES[rate_index] // _RATE_DIVISORS[version]
    padding = start[2] >> 1 & 1
    if layer == 1:
        size = 4 * (12 * bit_rate // rate + padding)
    elif layer == 3 and not is_mpeg_1:
        size = 72 * bit_rate // rate + padding
    else:
        size = 144 * bit_rate // rate + padding
    channels = 1 if start[3] >> 6 == 3 else 2
    side_information_sizes = (17, 32) if is_mpeg_1 else (9, 17)
    return FrameHeader("MP3", size, (layer, rate, channels), 4 + side_information_sizes[channels - 1])


def _begins_frames(data: Bytes, position: int, stop: int, may_be_few: bool = False) -> bool:
    """Return whether enough like frames follow one another from here to rule out chance.

    Two will do with `may_be_few`, which is for the place where a file's first frame belongs.
    """
    settings = set()
    for _ in range(2 if may_be_few else _CONVINCING_FRAMES):
        header = header_of(data[position : position + _HEADER_BYTES])
        if header is None:
            return False
        settings.add(header.settings)
        position += header.size
        if position == stop:
            break
    return len(settings) == 1


def _next_frames(data: Bytes, start: int, stop: int) -> int:
    """Return the position at which frames begin again, or `stop` if they do not."""
    candidates = positions_of(_SYNC_WORD, data, start, stop)
    return next((position for position in candidates if _begins_frames(data, position, stop)), stop)


def _add_frame(streams: list[_Stream], data: Bytes, position: int, header: FrameHeader) -> None:
    """Add a frame to the last stream, or begin another if the frame has other settings or states a length."""
    stop = position + header.size
    stated = _stated_length(data[position : min(stop, position + 64)], header) if header.xing_offset else None
    if stated or not streams or streams[-1].settings != header.settings:
        streams.append(_Stream(header.settings, stated))
    stream = streams[-1]
    if not stated:
        stream.frames += 1
    if stream.spans and stream.spans[-1].stop == position:
        stream.spans[-1] = range(stream.spans[-1].start, stop)
    else:
        stream.spans.append(range(position, stop))


def _stated_length(frame: bytes, header: FrameHeader) -> _StatedLength | None:
    """Return the length in a frame's Xing, Info or VBRI header, or None if it is a frame of sound."""
    if frame.startswith(b"VBRI", 36):
        return _StatedLength(int.from_bytes(frame[50:54]), int.from_bytes(frame[46:50]))
    if not frame.startswith((b"Xing", b"Info"), header.xing_offset):
        return None
    flags, frames, size = (int.from_bytes(frame[header.xing_offset + offset :][:4]) for offset in (4, 8, 12))
    has_frames = flags & 1
    has_size = flags & 2
    if not has_frames:
        return _StatedLength()
    return _StatedLength(frames, size if has_size else 0)


def _shortfall(stream: _Stream) -> str | None:
    """Return a flaw if a stream lacks a frame or two of its stated length. Raise BadValue if it lacks more."""
    if not stream.stated or stream.frames >= stream.stated.frames:
        return None
    reason = f"the clip is cut short: {stream.frames:,} of {stream.stated.frames:,} MP3 frames are there"
    if stream.stated.frames - stream.frames > _MISCOUNTED_FRAMES:
        raise BadValue(reason)
    return reason if sum(map(len, stream.spans)) < stream.stated.size else None
