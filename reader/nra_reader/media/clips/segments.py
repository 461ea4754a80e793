"""The sound of a segment, from only the bytes of its recording that it needs. `seek_points.py` finds those bytes."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nra_reader.errors import BadValue
from nra_reader.extras import require
from nra_reader.format.records import Packets, Segment
from nra_reader.limits import MAX_MEMBER_BYTES
from nra_reader.media.clips import open_clip
from nra_reader.media.clips.base import Clip


class SegmentClip(Clip):
    """A segment as a clip of its own. `content` is the bytes of the segment's `ranges`, joined."""

    format = "WAV"

    def __init__(self, content: bytes, segment: Segment) -> None:
        self._content = content
        self._segment = segment
        self.rate = segment.rate
        self.channels = segment.channels
        self.encoding = self.depth = segment.depth
        self.stated_frames = segment.frames

    def blocks(self, dtype: str) -> Iterator[NDArray[Any]]:
        """Yield exactly the segment's frames, without those that are decoded before and after them."""
        segment = self._segment
        skip = segment.skip
        if segment.packets:
            require("av", "Decoding a segment of compressed audio")
            decoded = _decoded_packets(self._content, segment.packets, segment, dtype)
            leading = [next(decoded) for _ in range(segment.packets.leading)]
            # A decoder may trim or drop its first output, so frames are counted from the end of the leading packets.
            skip += sum(map(len, leading))
            blocks = iter([np.concatenate([*leading, *decoded])])
        else:
            blocks = self._decoded_file(dtype)
        left = segment.frames
        for block in blocks:
            wanted = block[skip : skip + left] if skip >= 0 else block[:0]
            skip = max(skip - len(block), 0)
            left -= len(wanted)
            if len(wanted):
                yield wanted
            if not left:
                return
        raise BadValue(f"its recording gives {segment.frames - left:,} of the segment's {segment.frames:,} frames")

    def count_frames(self) -> int:
        return self._segment.frames

    def close(self) -> None:
        """Do nothing, since `blocks` opens and closes the decoder."""

    def _decoded_file(self, dtype: str) -> Iterator[NDArray[Any]]:
        """Yield the sound of content that is a file: a whole recording, or its header and some of its frames."""
        if self._segment.is_uncompressed:
            require("soundfile", "Decoding audio")
            from nra_reader.media.clips.pcm import sound_after_header

            yield sound_after_header(self._content, dtype)
            return
        with open_clip(self._content) as clip:
            yield from clip.blocks(dtype)


def as_wav(content: bytes, segment: Segment) -> bytes:
    """Return a segment as a WAV file that holds the very values which decoding it gives."""
    require("soundfile", "Cutting out a segment")
    import soundfile

    from nra_reader.media.clips.wav import without_time

    if segment.frames * segment.channels > MAX_MEMBER_BYTES:
        raise BadValue(f"the segment is over the limit of {MAX_MEMBER_BYTES:,} values")
    output = io.BytesIO()
    with soundfile.SoundFile(output, "w", segment.rate, segment.channels, segment.depth, format="WAV") as file:
        for block in SegmentClip(content, segment).blocks("float64"):
            # libsndfile scales floats by one step less than it reads them with, so whole values are given as such.
            file.write((block * 2.0**31).astype(np.int32) if segment.depth.startswith("PCM") else block)
    return output.getvalue() if segment.depth.startswith("PCM") else without_time(output.getvalue())


def _decoded_packets(content: bytes, packets: Packets, segment: Segment, dtype: str) -> Iterator[NDArray[Any]]:
    """Yield the sound of each packet in `content`, and last whatever the decoder has held back."""
    import av

    from nra_reader.media.clips.compressed import ENCODINGS, as_bad_value, as_floats, values_of

    if packets.decoder not in ENCODINGS:
        raise BadValue("the clip cannot be decoded: its encoding is not supported")
    silence = np.empty((0, segment.channels), np.float32)
    with as_bad_value():
        decoder: Any = av.CodecContext.create(packets.decoder, "r")
        decoder.extradata = packets.setup or None
        decoder.sample_rate = segment.rate
        decoder.layout = f"{segment.channels}c"
        stream = io.BytesIO(content)
        for packet in [*(av.Packet(stream.read(size)) for size in packets.sizes), None]:
            yield as_floats([silence, *(values_of(frame, segment.channels) for frame in decoder.decode(packet))], dtype)
