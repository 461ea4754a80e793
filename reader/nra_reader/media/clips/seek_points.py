"""Finds the bytes of a recording that each of its segments needs. A build does this once, so that readers never search.

Uncompressed sound lies at offsets that can be computed. Compressed sound is decoded once, to learn which frames each
packet gives. A recording that allows neither is decoded from its start for every segment.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from nra_reader.errors import BadValue
from nra_reader.format.records import Packets, Segment
from nra_reader.media.clips import mpeg, ogg, open_clip
from nra_reader.media.clips.file_bytes import Bytes, sliceable

# The WAV encoding that holds each encoding's values exactly. Lossy codecs give floats.
_WAV_DEPTHS = {
    **dict.fromkeys(("PCM_S8", "PCM_U8", "PCM_16", "ULAW", "ALAW"), "PCM_16"),
    **{depth: depth for depth in ("PCM_24", "PCM_32", "DOUBLE")},
}
_LOSSLESS_CODECS = ("FLAC", "ALAC")
# How long a lossy decoder runs before a segment, so that it has settled. Opus predicts from all that came before.
_WARM_UP_SECONDS = {"OPUS": 0.4, "SPEEX": 0.4}
_WARM_UP_PACKETS = 3
# An MP3 frame may keep its sound in this many bytes of the frames before it, besides their headers.
_MP3_RESERVOIR_BYTES = 511
_MP3_HEADER_BYTES = 38

# A function that returns a segment with its bytes filled in, given the number of its first frame.
_Locate = Callable[[Segment, int], Segment]


class SeekPoints:
    """Where the sound of one recording lies. `facts` are those of the recording's check."""

    def __init__(self, content: bytes | Path) -> None:
        """Read the recording through. Raise BadValue if it is damaged or empty."""
        with open_clip(content) as clip, sliceable(content) as data:
            clip.require_whole()
            self._size = len(data)
            is_exact = clip.encoding in _WAV_DEPTHS or clip.encoding in _LOSSLESS_CODECS
            self._depth = _WAV_DEPTHS.get(clip.depth, "FLOAT") if is_exact else "FLOAT"
            self._locate: _Locate | None = None
            self._frames = 0
            if clip.format in ("FLAC", "MP3", "AAC", "OGG", "M4A"):
                with suppress(BadValue):
                    table = _PacketTable(clip.format, data)
                    self._locate = table.locate
                    self._frames = table.frames
                    if clip.stated_frames not in (None, table.frames):
                        # FFmpeg passes over damage in FLAC that libsndfile, below, reports.
                        self._locate = None
                        self._frames = 0
            elif clip.encoding in _WAV_DEPTHS or clip.encoding == "FLOAT":
                self._locate = _uncompressed(data)
            self._frames = self._frames or sum(map(len, clip.blocks("float32")))
        if not self._frames:
            raise BadValue("the clip holds no sound")
        self._rate = clip.rate
        self._channels = clip.channels
        self.duration = self._frames / clip.rate
        self.facts = {"format": clip.format, "encoding": clip.encoding, "rate": clip.rate, "channels": clip.channels}

    @property
    def is_seekable(self) -> bool:
        """Whether a segment needs only a part of the recording."""
        return self._locate is not None

    def segment(self, start: float, end: float) -> Segment:
        """Return the segment between two times within the recording, each rounded to the nearest frame."""
        first = round(start * self._rate)
        frames = min(round(end * self._rate), self._frames) - first
        if frames < 1:
            raise BadValue(f"its segment, from {start:g} to {end:g} s, holds no sound")
        segment = Segment(
            first / self._rate,
            (first + frames) / self._rate,
            rate=self._rate,
            channels=self._channels,
            depth=self._depth,
            frames=frames,
        )
        if self._locate:
            return self._locate(segment, first)
        return replace(segment, ranges=[(0, self._size)], skip=first)


def _uncompressed(data: Bytes) -> _Locate | None:
    """Return the function that locates segments in uncompressed sound, or None if its header alone is not enough."""
    from nra_reader.media.clips.pcm import layout_of_frames

    layout = layout_of_frames(data)
    if layout is None:
        return None
    header_bytes, frame_bytes = layout

    def locate(segment: Segment, first: int) -> Segment:
        sound = header_bytes + first * frame_bytes, segment.frames * frame_bytes
        return replace(segment, ranges=[(0, header_bytes), sound], is_uncompressed=True)

    return locate


class _PacketTable:
    """Where each packet of a compressed recording lies, and how many frames have been decoded after it."""

    def __init__(self, format: str, data: Bytes) -> None:
        """Decode the recording. Raise BadValue if it is not one stream of packets that lie in the file as they are."""
        from nra_reader.media.clips.compressed import CompressedClip

        start = mpeg.after_id3_tags(data, 0)
        if format in ("MP3", "AAC"):
            start, _ = mpeg.first_frame(data, start) or (start, None)
        self._frame_ends = array("q")
        self._sizes = array("q")
        # The offset and the size of every piece of a packet, and the first piece of each packet. Only Ogg splits any.
        self._pieces = array("q")
        self._first_pieces = array("q", [0])
        self.frames = 0
        with closing(CompressedClip(format, data, range(start, len(data)))) as clip:
            self._encoding = clip.encoding
            self._decoder, self._setup, offset = clip.single_stream()
            in_pages = ogg.packets_of(data, range(start, len(data))) if format == "OGG" else None
            for position, content, frames in clip.decoded_packets():
                self.frames += frames
                if content:
                    at_position = [[range(offset + position, offset + position + len(content))]]
                    self._add(content, data, in_pages or iter(at_position))
        # The end of a packet that the decoder has trimmed is no place to count from, and the last ones may be such.
        self._first_anchor = bisect_right(self._frame_ends, 0)
        self._last_anchor = bisect_left(self._frame_ends, max(self._frame_ends, default=0)) - 1
        if self._last_anchor < self._first_anchor:
            raise BadValue("the clip has too few packets")

    def _add(self, content: bytes, data: Bytes, places: Iterator[list[range]]) -> None:
        """Record a packet at the first of `places` that holds its very bytes. Those before it hold Ogg's headers."""
        for pieces in places:
            if b"".join(data[piece.start : piece.stop] for piece in pieces) == content:
                for piece in pieces:
                    self._pieces.extend((piece.start, len(piece)))
                self._first_pieces.append(len(self._pieces) // 2)
                self._sizes.append(len(content))
                self._frame_ends.append(self.frames)
                return
        raise BadValue("a packet of the clip is not where it is said to be")

    def locate(self, segment: Segment, first: int) -> Segment:
        """Return the segment with the packets that hold it, and those that a decoder needs before them."""
        ends = self._frame_ends
        anchor = min(max(bisect_right(ends, first) - 1, self._first_anchor), self._last_anchor)
        start = self._warm_up_from(anchor, segment.rate)
        stop = min(max(bisect_left(ends, first + segment.frames), anchor) + 1, len(ends))
        ranges: list[tuple[int, int]] = []
        for number in range(self._first_pieces[start], self._first_pieces[stop]):
            offset, size = self._pieces[2 * number : 2 * number + 2]
            if ranges and sum(ranges[-1]) == offset:
                offset, earlier_size = ranges.pop()
                size += earlier_size
            ranges.append((offset, size))
        packets = Packets(self._decoder, self._setup, self._sizes[start:stop].tolist(), leading=anchor + 1 - start)
        return replace(segment, ranges=ranges, packets=packets, skip=first - ends[anchor])

    def _warm_up_from(self, anchor: int, rate: int) -> int:
        """Return the packet at which decoding must start, for the sound after the packet `anchor` to be right."""
        if self._encoding in _LOSSLESS_CODECS:
            return anchor
        settled_from = self._frame_ends[anchor] - _WARM_UP_SECONDS.get(self._encoding, 0) * rate
        start = max(min(anchor - _WARM_UP_PACKETS, bisect_left(self._frame_ends, settled_from)), 0)
        reservoir = 0
        while self._encoding == "MPEG_LAYER_III" and start and reservoir < _MP3_RESERVOIR_BYTES:
            start -= 1
            reservoir += max(self._sizes[start] - _MP3_HEADER_BYTES, 1)
        return start
