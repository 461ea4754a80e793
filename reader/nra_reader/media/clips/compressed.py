"""Clips that FFmpeg decodes, through `av`: MP3, AAC, Ogg and M4A."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from nra_reader.errors import BadValue
from nra_reader.media.clips import mpeg, ogg
from nra_reader.media.clips.base import BLOCK_VALUES, Chain, Clip
from nra_reader.media.clips.file_bytes import Bytes, SplicedFile

# FFmpeg's demuxer for each format. It is never left to guess one, since some demuxers follow playlists to other files.
_DEMUXERS = {"MP3": "mp3", "WAV": "mp3", "AAC": "aac", "OGG": "ogg", "M4A": "mov", "FLAC": "flac"}
# The only decoders that may run, each with the name of its encoding, in libsndfile's spelling where it has one.
ENCODINGS = {
    "mp1float": "MPEG_LAYER_I",
    "mp1": "MPEG_LAYER_I",
    "mp2float": "MPEG_LAYER_II",
    "mp2": "MPEG_LAYER_II",
    "mp3float": "MPEG_LAYER_III",
    "vorbis": "VORBIS",
    "opus": "OPUS",
    "speex": "SPEEX",
    "flac": "FLAC",
    "aac": "AAC",
    "alac": "ALAC",
}
# No protocol has the name "none", so FFmpeg can open nothing beyond the bytes that it is given.
_OPTIONS = {"protocol_whitelist": "none", "codec_whitelist": ",".join(ENCODINGS)}


class CompressedClip(Clip):
    """A clip that FFmpeg decodes. Each stream of a chained file gets a decoder of its own, and is trimmed by itself."""

    def __init__(self, format: str, data: Bytes, span: range) -> None:
        self.format = format
        self._data = data
        self._streams, self.flaw = _chain_of(format, data, span)
        with as_bad_value():
            self._container = self._open(self._streams[0])
        decoder = self._container.streams.audio[0].codec_context
        self.encoding = ENCODINGS[decoder.name]
        self.rate = decoder.sample_rate
        self.channels = decoder.layout.nb_channels
        self.depth = "PCM_24" if decoder.format.name.startswith("s32") else "PCM_16"

    def blocks(self, dtype: str) -> Iterator[NDArray[Any]]:
        pieces: list[NDArray[Any]] = []
        values = 0
        with as_bad_value():
            for packet in self._packets():
                for frame in packet.decode():
                    self._require_same_form(frame.sample_rate, frame.layout.nb_channels)
                    pieces.append(values_of(frame, self.channels))
                    values += pieces[-1].size
                if values >= BLOCK_VALUES:
                    yield as_floats(pieces, dtype)
                    pieces = []
                    values = 0
        if pieces:
            yield as_floats(pieces, dtype)

    def count_frames(self) -> int:
        """Add up an MP3's packets, less what it says to trim. Only decoding gives other formats' exact lengths."""
        if self.format != "MP3":
            return sum(map(len, self.blocks("float32")))
        frames = Fraction()
        with as_bad_value():
            for packet in self._packets():
                if packet.size:
                    frames += (packet.duration or 0) * packet.time_base * self.rate - _trimmed_frames(packet)
        return max(0, round(frames))

    def single_stream(self) -> tuple[str, bytes, int]:
        """Return the decoder's name, its setup bytes and the stream's offset. Raise BadValue if there are several."""
        if len(self._streams) > 1 or len(self._streams[0]) > 1:
            raise BadValue("the clip is made of several streams")
        decoder = self._container.streams.audio[0].codec_context
        return decoder.name, decoder.extradata or b"", self._streams[0][0].start

    def decoded_packets(self) -> Iterator[tuple[int, bytes, int]]:
        """Yield each packet's position in its stream, its bytes, and how many frames decoding it gives."""
        with as_bad_value():
            for packet in self._packets():
                frames = packet.decode()
                for frame in frames:
                    self._require_same_form(frame.sample_rate, frame.layout.nb_channels)
                yield packet.pos or 0, bytes(packet), sum(frame.samples for frame in frames)

    def close(self) -> None:
        self._container.close()

    def _packets(self) -> Iterator[Any]:
        """Yield the packets of each stream in turn. An empty packet ends each stream, and flushes its decoder."""
        for number, spans in enumerate(self._streams):
            if number:
                self._container.close()
                self._container = self._open(spans)
            track = self._container.streams.audio[0]
            self._require_same_form(track.codec_context.sample_rate, track.codec_context.layout.nb_channels)
            yield from self._container.demux(track)

    def _open(self, spans: list[range]) -> Any:
        """Open one stream of the file. Raise BadValue unless it has one whole track of sound that can be decoded."""
        file: Any = SplicedFile(self._data, spans)
        container = av.open(file, "r", _DEMUXERS[self.format], container_options=_OPTIONS, metadata_errors="ignore")
        try:
            _require_one_track(container, file.size)
        except BadValue:
            container.close()
            raise
        return container

    def _require_same_form(self, rate: int, channels: int) -> None:
        """Raise BadValue if part of the clip has another rate or other channels than its start."""
        if rate != self.rate or channels != self.channels:
            raise BadValue(
                f"the clip changes from {self.channels} channel(s) at {self.rate:,} Hz to {channels} at {rate:,} Hz"
            )


def _chain_of(format: str, data: Bytes, span: range) -> Chain:
    if format == "FLAC":
        return Chain([[span]])
    if format == "M4A":
        return Chain([[span]], _flaw_of_boxes(data, span))
    return ogg.chain_of(data, span) if format == "OGG" else mpeg.chain_of(data, span)


def _flaw_of_boxes(data: Bytes, span: range) -> str | None:
    """Return a flaw if an MP4 file ends within a box that holds sound or its index, or right after a fragment's.

    A second index is a flaw too, since FFmpeg reads only the first.
    """
    position = span.start
    name = b""
    has_index = False
    while len(header := data[position : position + 16]) >= 8:
        name = header[4:8]
        if name == b"moov" and has_index:
            return "the clip is several M4A files in a row, of which only the first can be decoded"
        has_index |= name == b"moov"
        size = int.from_bytes(header[:4])
        if size == 1:
            size = int.from_bytes(header[8:])
        # A size of 0 means the rest of the file.
        if size < 8:
            return None
        position += size
    if name == b"moof" or (position > span.stop and name in (b"mdat", b"moov")):
        return f"the clip is cut short within its {name.decode()} box"
    return None


def _require_one_track(container: Any, size: int) -> None:
    """Raise BadValue unless a file of `size` bytes has one audio track, in a known encoding, with all its packets."""
    tracks = container.streams.audio
    if len(tracks) != 1:
        raise BadValue(f"the clip has {len(tracks)} tracks of sound" if tracks else "the clip holds no sound")
    decoder = tracks[0].codec_context
    if decoder is None or decoder.name not in ENCODINGS:
        raise BadValue("the clip cannot be decoded: its encoding is not supported")
    if not (decoder.format and decoder.sample_rate > 0 and decoder.layout.nb_channels):
        raise BadValue("the clip cannot be decoded: it has no whole packet of sound")
    index = tracks[0].index_entries
    if len(index):
        last_packet = index[len(index) - 1]
        promised = last_packet.pos + last_packet.size
        if promised > size:
            raise BadValue(f"the clip is cut short: {size:,} of {promised:,} bytes are there")


def _trimmed_frames(packet: Any) -> int:
    """Return how many frames of an encoder's padding a packet says to drop, at the stream's start and at its end."""
    if not packet.has_sidedata("skip_samples"):
        return 0
    counts = bytes(packet.get_sidedata("skip_samples"))
    return int.from_bytes(counts[:4], "little") + int.from_bytes(counts[4:8], "little")


def values_of(frame: Any, channels: int) -> NDArray[Any]:
    """Return a decoded packet as an array of (frames, channels), in the decoder's own type of number."""
    values: NDArray[Any] = frame.to_ndarray()
    return values.T if frame.format.is_planar else values.reshape(-1, channels)


def as_floats(pieces: list[NDArray[Any]], dtype: str) -> NDArray[Any]:
    """Join decoded packets into one block of floats, whose full scale is 1."""
    scaled = [piece / -float(np.iinfo(piece.dtype).min) if piece.dtype.kind == "i" else piece for piece in pieces]
    return np.ascontiguousarray(np.concatenate(scaled), dtype)


@contextmanager
def as_bad_value() -> Iterator[None]:
    """Raise FFmpeg's errors from the block as BadValue."""
    try:
        yield
    except av.FFmpegError as error:
        raise BadValue(f"the clip cannot be decoded: {error.strerror}") from None
