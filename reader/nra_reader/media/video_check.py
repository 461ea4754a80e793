"""The build's check of a video."""

from pathlib import Path
from typing import Any

from nra_reader.errors import BadValue
from nra_reader.files import opened
from nra_reader.media.clips.file_bytes import Bytes, sliceable
from nra_reader.media.videos import open_video, upright_pixels

_MATROSKA = b"\x1a\x45\xdf\xa3"
# The names of formats in an archive's facts, where they are not FFmpeg's own in upper case.
_FORMATS = {"mov": "MP4", "mpegvideo": "MPEG"}


def check_video(content: bytes | Path, decode: bool) -> dict[str, Any]:
    """Return a video's facts. Raise BadValue if it is empty, cut short or damaged.

    Every packet is read, and the first frame is decoded. With `decode`, all the frames are.
    """
    with sliceable(content) as data:
        size = len(data)
        promised = _promised_size(data)
    if not size:
        raise BadValue("the video is empty")
    if promised > size:
        raise BadValue(f"the video is cut short: {size:,} of {promised:,} bytes are there")
    with opened(content) as file, open_video(file) as video:
        pixels = None
        frames = 0
        duration = 0.0
        for packet in video.packets():
            if packet.is_corrupt:
                raise BadValue("the video is cut short or damaged within a frame")
            if packet.size and not packet.is_discard:
                frames += 1
                duration = max(duration, video.end_of(packet))
            if decode or pixels is None:
                for frame in packet.decode():
                    if frame.is_corrupt and pixels is not None:
                        raise BadValue(f"the video is damaged near {duration:.1f} s")
                    if pixels is None:
                        pixels = upright_pixels(frame)
        index = video.track.index_entries
        if len(index) and index[len(index) - 1].pos + index[len(index) - 1].size > size:
            raise BadValue("the video is cut short: its index names frames that are not there")
        if pixels is None or duration <= 0:
            raise BadValue("the video has no frame that can be decoded")
        demuxer = video.container.format.name.partition(",")[0]
        height, width, _ = pixels.shape
        return {
            "format": _FORMATS.get(demuxer, demuxer.upper()),
            "codec": video.track.codec_context.codec.canonical_name,
            "width": width,
            "height": height,
            "rate": round(frames / (duration - max(video.time_of(video.track.start_time or 0), 0) or duration), 3),
            "duration": round(duration, 6),
        }


def _promised_size(data: Bytes) -> int:
    """Return the least size that an MP4, Matroska or AVI file states for itself, or 0. FFmpeg plays what there is."""
    start = data[:64]
    if start.startswith(b"RIFF"):
        position = 0
        # A large AVI file is several RIFF chunks in a row. A writer to a pipe leaves all the bits of a size set.
        while (header := data[position : position + 8]).startswith(b"RIFF") and header[4:] != b"\xff" * 4:
            position += 8 + int.from_bytes(header[4:], "little")
        return position
    if start.startswith(_MATROSKA):
        # The file is a header and a segment, each of which has an id of four bytes and then its size.
        header_end = _end_of_element(data, 0)
        return _end_of_element(data, header_end) if header_end else 0
    position = 0
    name = b""
    while len(header := data[position : position + 16]) >= 8 and header[4:8].isalpha():
        name = header[4:8]
        size = int.from_bytes(header[:4])
        if size == 1:
            size = int.from_bytes(header[8:])
        # A size of 0 means the rest of the file.
        if size < 8:
            return 0
        position += size
    if name == b"moof":
        # The box with the fragment's frames is missing.
        return position + 8
    return position if name in (b"mdat", b"moov") else 0


def _end_of_element(data: Bytes, start: int) -> int:
    """Return where the Matroska element at `start` ends, or 0 if it does not say, as a live recording's does not."""
    field = data[start + 4 : start + 12]
    if not field or not field[0]:
        return 0
    # The leading zeros tell the length of the size, whose other bits are all set if it is unknown.
    length = 9 - field[0].bit_length()
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(field[:length]) & unknown
    return 0 if size == unknown else start + 4 + length + size
