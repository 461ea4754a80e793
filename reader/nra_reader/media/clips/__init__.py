"""The one way to open a clip, for the build's check and conversion, the reader and the report.

A clip's content decides how it is decoded, and its name never does. FFmpeg decodes MP3, AAC, Ogg and M4A. libsndfile
decodes WAV, FLAC and their kin. Each library is imported only when a clip needs it.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from nra_reader.errors import BadValue
from nra_reader.extras import require
from nra_reader.media.clips import mpeg, ogg, wav
from nra_reader.media.clips.base import Clip, UnknownFormat
from nra_reader.media.clips.file_bytes import Bytes, sliceable

__all__ = ["Clip", "check_clip", "open_clip"]
_FIRST_MP4_BOXES = (b"ftyp", b"moov", b"mdat")
# How the formats of libsndfile start that taggers put an ID3 tag in front of.
_TAGGED_PCM_FORMATS = (b"fLaC", b"RIFF", b"RIFX", b"RF64", b"FORM")


@contextmanager
def open_clip(content: bytes | Path) -> Iterator[Clip]:
    """Open a file as a clip, to be read once.

    Raise BadValue if it is no clip or holds less than it states, and UsageError if its decoder is not installed.
    """
    with sliceable(content) as data, closing(_clip_of(data)) as clip:
        yield clip


def check_clip(content: bytes | Path, decode: bool) -> dict[str, Any]:
    """Return a clip's facts. Raise BadValue if it is damaged or empty. With `decode`, all of its sound is read."""
    with open_clip(content) as clip:
        clip.require_whole()
        frames = sum(map(len, clip.blocks("float32"))) if decode else clip.count_frames()
        if not frames:
            raise BadValue("the clip holds no sound")
        return {
            "format": clip.format,
            "encoding": clip.encoding,
            "rate": clip.rate,
            "channels": clip.channels,
            "duration": frames / clip.rate,
        }


def _clip_of(data: Bytes) -> Clip:
    """Return the clip that these bytes hold, with the decoder that their start calls for."""
    start = mpeg.after_id3_tags(data, 0)
    head = data[start : start + 8]
    if head.startswith(ogg.MAGIC_NUMBER):
        return _compressed("OGG", data, range(start, len(data)))
    if head[4:] in _FIRST_MP4_BOXES:
        return _compressed("M4A", data, range(start, len(data)))
    mp3_span = wav.mp3_span(data)
    if mp3_span:
        return _compressed("WAV", data, mp3_span)
    is_tagged_stream = start > 0 and not head.startswith(_TAGGED_PCM_FORMATS)
    if not is_tagged_stream and not head.startswith(b"\xff"):
        require("soundfile", "Decoding audio")
        from nra_reader.media.clips.pcm import PcmClip

        try:
            return PcmClip(data)
        except UnknownFormat:
            # MP3 and AAC have no magic number, and their first frame may come after padding or half a frame.
            pass
    first_frame = mpeg.first_frame(data, start)
    if first_frame is None:
        raise BadValue("the clip cannot be decoded: it is in no known format")
    position, frame = first_frame
    return _compressed(frame.format, data, range(position, len(data)))


def _compressed(format: str, data: Bytes, span: range) -> Clip:
    require("av", "Decoding MP3, AAC, Ogg or M4A audio")
    from nra_reader.media.clips.compressed import CompressedClip

    return CompressedClip(format, data, span)
