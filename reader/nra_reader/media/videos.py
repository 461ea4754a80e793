"""The one way to open a video, for the build's check, the reader and the report. FFmpeg decodes it, through `av`.

A time is in seconds from the start of the file, as a player and `ffmpeg -ss` count it. In an AVI, a frame's time is its
number over the rate, where FFmpeg would add its decoder's delay.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from nra_reader.errors import BadValue
from nra_reader.limits import MAX_PIXELS

# Other demuxers follow playlists, and no protocol has the name "none". So FFmpeg reads only the bytes that it is given.
_OPTIONS = {"protocol_whitelist": "none", "format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv"}
# These containers state all that a decoder needs, so FFmpeg need not read any frames to open them.
_DESCRIBED_STARTS = (b"ftyp", b"\x1a\x45\xdf\xa3")
_BUFFER_BYTES = 8192
# Containers round a frame's time to as little as a millisecond.
ROUNDING = 0.0006
# Decoding goes on to a later frame that is this near. For one that is further, it seeks.
_NEAR_SECONDS = 2


class NoPictures(BadValue):
    """A file in a format of videos holds only sound."""


class TimedFrame(NamedTuple):
    """A decoded `av.VideoFrame`, and the time from which it is shown."""

    time: float
    frame: Any


class Video:
    """The main track of pictures in an open file. `open_video` makes it."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._duration: float | None = None
        self._open()
        # AVI has no times at which frames are shown. They leave the decoder in order, one for each packet.
        self._goes_by_packets = self.container.format.name == "avi"
        # An MPEG stream states the times of only some frames. Those of the others are right only a while after a seek.
        self.settling_seconds = 2.0 if self.container.format.name.startswith("mpeg") else 0.0

    def _open(self) -> None:
        """Open the container at its start. Raise BadValue unless it has a track of pictures that can be decoded."""
        self._file.seek(0)
        start = self._file.read(8)
        self._file.seek(0)
        is_described = start.startswith(_DESCRIBED_STARTS) or start[4:] in _DESCRIBED_STARTS
        options = _OPTIONS | {"probesize": str(_BUFFER_BYTES)} if is_described else _OPTIONS
        self.container: Any = av.open(
            _Unnamed(self._file), "r", container_options=options, metadata_errors="ignore", buffer_size=_BUFFER_BYTES
        )
        cover = av.stream.Disposition.attached_pic
        tracks = [track for track in self.container.streams.video if not track.disposition & cover]
        if not tracks or tracks[0].codec_context is None:
            has_only_sound = not tracks and len(self.container.streams.audio) > 0
            self.container.close()
            if has_only_sound:
                raise NoPictures("the video has sound and no pictures")
            raise BadValue("the video has no pictures in a codec that FFmpeg decodes")
        self.track: Any = tracks[0]
        self.track.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        # Videos are decoded side by side, and a decoder's own threads would only read further ahead.
        self.track.codec_context.thread_count = 1
        self.origin = (self.container.start_time or 0) / av.time_base
        self._is_at_start = True

    def read_index(self) -> None:
        """Have the container read all its index now. Matroska would put that off until the first seek."""
        if self.container.format.name.startswith("matroska"):
            self.packets(ROUNDING)

    def time_of(self, timestamp: int) -> float:
        """Return the time of one of the track's timestamps."""
        return float(timestamp * self.track.time_base) - self.origin

    def duration(self) -> float:
        """Return the time at which the last frame ends, as the build's check records it."""
        if self._duration is None:
            track = self.track
            stated = self.time_of((track.start_time or 0) + track.duration) if track.duration else 0.0
            is_steady_mp4 = self.container.format.name.startswith("mov") and track.average_rate == track.base_rate
            if stated and is_steady_mp4:
                self._duration = stated
            else:
                # Other files state the end of their sound, or an estimate, so their last packets are read.
                near_the_end = (stated or (self.container.duration or 0) / av.time_base) - self.settling_seconds
                self._duration = self._end_from(near_the_end) or self._end_from(0)
        return self._duration

    def _end_from(self, time: float) -> float:
        """Return where the packets from about this time on end, or 0 if there are none or seeking there fails."""
        with suppress(av.FFmpegError):
            return max(map(self.end_of, self.packets(time)), default=0.0)
        return 0.0

    def end_of(self, packet: Any) -> float:
        """Return the time at which a packet's frame ends, or 0 if the packet has no time."""
        timestamp = packet.dts if self._goes_by_packets or packet.pts is None else packet.pts
        return 0.0 if timestamp is None else self.time_of(timestamp + (packet.duration or 0))

    def packets(self, time: float = 0) -> Iterator[Any]:
        """Return the track's packets from about the last keyframe before a time. An empty packet ends them."""
        if time > 0:
            self.container.seek(math.floor((time + self.origin) / self.track.time_base), stream=self.track)
        elif not self._is_at_start:
            # Not every format can seek to its very first packet.
            self.container.close()
            self._open()
        self._is_at_start = False
        packets: Iterator[Any] = self.container.demux(self.track)
        return packets

    def frames_from(self, time: float) -> Iterator[TimedFrame]:
        """Yield the frames in order, from one that is shown at `time` or earlier, or else from the very first."""
        # A format without an index may seek past the keyframe, so an earlier place is tried until one serves.
        step_back = self.settling_seconds
        while True:
            place = time + ROUNDING - step_back if time > step_back else 0
            try:
                frames = self._decoded(self.packets(place), from_keyframe=place > 0)
                first = next(frames, None)
            except av.FFmpegError:
                if not place:
                    raise
                first = None
            if first and (first.time <= time + ROUNDING or not place):
                yield first
                yield from frames
                return
            if not place:
                raise BadValue("the video has no frame that can be decoded")
            step_back = max(2 * step_back, 0.25)

    def frames_at(self, times: Iterable[float]) -> Iterator[Any]:
        """Yield the frame that is on the screen at each of these rising times, whatever the frame rate."""
        frames: Iterator[TimedFrame] = iter(())
        shown = upcoming = None
        near = float(_NEAR_SECONDS)
        for time in times:
            if shown is None or (upcoming and time > upcoming.time + near):
                frames = self.frames_from(time)
                shown = next(frames)
                upcoming = next(frames, None)
                # Where keyframes are far apart, a seek would lead back to frames that have been decoded already.
                near = max(near, time - shown.time)
            while upcoming and upcoming.time <= time + ROUNDING:
                shown = upcoming
                upcoming = next(frames, None)
            yield shown.frame

    def _decoded(self, packets: Iterator[Any], from_keyframe: bool) -> Iterator[TimedFrame]:
        """Yield the packets' frames with their times. `from_keyframe` leaves out those that lack an earlier frame."""
        step = float(1 / Fraction(self.track.guessed_rate or 25))
        # A decoder holds frames back to reorder them, so each leaves it with a later packet than its own.
        delay = step * self.track.codec_context.reorder_depth if self._goes_by_packets else 0.0
        time = -step
        is_decoding = has_keyframe = not from_keyframe
        for packet in packets:
            is_decoding |= packet.is_keyframe
            if not is_decoding:
                continue
            for frame in packet.decode():
                timestamp = frame.dts if self._goes_by_packets or frame.pts is None else frame.pts
                has_keyframe |= frame.key_frame and timestamp is not None
                time = time + step if timestamp is None else self.time_of(timestamp) - delay
                if has_keyframe:
                    yield TimedFrame(time, frame)


class _Unnamed:
    """A file without its name, from which FFmpeg would guess the format."""

    def __init__(self, file: Any) -> None:
        self.read = file.read
        self.tell = file.tell
        self._file = file

    def seek(self, offset: int, whence: int = 0) -> int:
        """Seek and return the new position, or -1 on failure, as FFmpeg expects."""
        try:
            return int(self._file.seek(offset, whence))
        except (OSError, ValueError, OverflowError):
            return -1


@contextmanager
def open_video(file: Any) -> Iterator[Video]:
    """Open a seekable binary file as a video. FFmpeg's errors, then and in the block, are raised as BadValue."""
    try:
        video = Video(file)
        try:
            yield video
        finally:
            video.container.close()
    except av.FFmpegError as error:
        raise BadValue(f"the video cannot be decoded: {error.strerror}") from None


def display_matrix(frame: Any) -> list[int] | None:
    """Return the nine numbers that say how a frame is turned or mirrored for display, or None if it is not."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return None if matrix is None else [int(number) for number in np.frombuffer(bytes(matrix), np.int32)]


def upright_pixels(frame: Any) -> NDArray[np.uint8]:
    """Return a frame as RGB of (height, width, 3), turned as a player turns a phone's video."""
    pixels: NDArray[np.uint8] = frame.to_ndarray(format="rgb24", interpolation="BICUBIC")
    matrix = display_matrix(frame)
    if matrix is None:
        return pixels
    x_from_x, y_from_x, _, x_from_y, y_from_y, *_ = matrix
    across, down = x_from_x, y_from_y
    if abs(y_from_x) > abs(x_from_x):
        pixels = pixels.transpose(1, 0, 2)
        across, down = x_from_y, y_from_x
    if across < 0:
        pixels = pixels[:, ::-1]
    if down < 0:
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def even_times(start: float, end: float, count: int) -> list[float]:
    """Return the middle of each of `count` equal parts of a stretch of time."""
    return [start + (end - start) * (number + 0.5) / count for number in range(count)]
