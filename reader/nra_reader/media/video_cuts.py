"""Parts of a video in forms of their own: a segment as an MP4 file, and a strip of frames for a page."""

import io
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, takewhile
from typing import Any

import av
import numpy as np

from nra_reader.media.videos import ROUNDING, TimedFrame, Video, display_matrix, even_times, upright_pixels

_TIME_BASE = Fraction(1, 60_000)
_SOUND_RATE = 48_000
# A decoder of sound starts this long before a segment, so that it has settled.
_WARM_UP_SECONDS = 0.5
_STRIP_FRAMES = 4
_STRIP_SIDE = 160


def as_mp4(video: Video, start: float, end: float) -> bytes:
    """Return the pictures and the sound between two times as an MP4 file.

    They are encoded anew, since a copy could start only at a keyframe, and would hold what came before the segment.
    """
    output = io.BytesIO()
    with av.open(output, "w", "mp4", container_options={"fflags": "bitexact"}) as container:
        frames = _frames_between(video, start, end)
        first = next(frames)
        pictures = _add_pictures(container, video, first.frame)
        sound = None
        if any(track.codec_context for track in video.container.streams.audio[:1]):
            is_mono = video.container.streams.audio[0].codec_context.layout.nb_channels == 1
            sound = container.add_stream("aac", _SOUND_RATE, layout="mono" if is_mono else "stereo")
        packets = []
        for time, frame in chain([first], frames):
            if frame.format.is_rgb or frame.format.has_palette:
                # The encoder would keep an RGB frame's full range, and a player takes an untagged track for limited.
                frame = frame.reformat(format=pictures.pix_fmt, dst_colorspace="ITU601", dst_color_range="MPEG")
            frame.pts = round((time - start) / _TIME_BASE)
            frame.time_base = _TIME_BASE
            frame.pict_type = av.video.frame.PictureType.NONE
            packets += pictures.encode(frame)
        packets += pictures.encode(None)
        # Each frame lasts until the next one, and the last until the segment's end.
        times = sorted(packet.pts for packet in packets)
        ends = dict(zip(times, [*times[1:], round((end - start) / _TIME_BASE)], strict=True))
        for packet in packets:
            packet.duration = ends[packet.pts] - packet.pts
        if sound is not None:
            packets += _encoded_sound(video, sound, start, end)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return output.getvalue()


def strip_of(video: Video, start: float = 0, end: float | None = None) -> bytes:
    """Return a JPEG of a few frames side by side, at even places between two times. Raise BadValue at damage."""
    from PIL import Image

    pictures = []
    for frame in video.frames_at(even_times(start, end or video.duration(), _STRIP_FRAMES)):
        pictures.append(Image.fromarray(upright_pixels(frame)))
        pictures[-1].thumbnail((_STRIP_SIDE, _STRIP_SIDE))
    width, height = pictures[0].size
    strip = Image.new("RGB", (width * len(pictures), height))
    for number, picture in enumerate(pictures):
        strip.paste(picture, (number * width, 0))
    encoded = io.BytesIO()
    strip.save(encoded, "JPEG", quality=80)
    return encoded.getvalue()


def _frames_between(video: Video, start: float, end: float) -> Iterator[TimedFrame]:
    """Yield the frame that is on the screen at `start`, with that time, and then each one that appears before `end`."""
    frames = video.frames_from(start)
    shown = next(frames)
    for upcoming in frames:
        if upcoming.time > start + ROUNDING:
            frames = chain([upcoming], frames)
            break
        shown = upcoming
    yield TimedFrame(start, shown.frame)
    latest = start
    for timed in takewhile(lambda timed: timed.time < end - ROUNDING, frames):
        # An encoder refuses a frame that is no later than the one before it.
        if timed.time > latest + _TIME_BASE:
            latest = timed.time
            yield timed


def _add_pictures(container: Any, video: Video, frame: Any) -> Any:
    """Add a track for frames like this one: H.264 that looks lossless, or MPEG-4 where FFmpeg lacks that."""
    rate = video.track.guessed_rate or 25
    if "libx264" in av.codecs_available:
        # Without frames out of order, the file's times are right at any frame rate.
        track = container.add_stream("libx264", rate, {"crf": "16", "preset": "veryfast", "bf": "0"})
        track.pix_fmt = "yuv444p" if frame.width % 2 or frame.height % 2 else "yuv420p"
    else:
        track = container.add_stream("mpeg4", rate, {"qmax": "2"})
    track.width = frame.width
    track.height = frame.height
    track.time_base = track.codec_context.time_base = _TIME_BASE
    # With one thread, the same frames give the same bytes on every machine.
    track.codec_context.thread_count = 1
    if not (frame.format.is_rgb or frame.format.has_palette):
        for name in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(track.codec_context, name, getattr(frame, name))
    if video.track.sample_aspect_ratio:
        track.codec_context.sample_aspect_ratio = video.track.sample_aspect_ratio
    matrix = display_matrix(frame)
    if matrix:
        track.set_display_matrix(matrix)
    return track


def _encoded_sound(video: Video, track: Any, start: float, end: float) -> list[Any]:
    """Return the packets of `track` for the video's first track of sound between two times, with silence in any gap."""
    layout = track.codec_context.layout
    sound = np.zeros((layout.nb_channels, max(round((end - start) * _SOUND_RATE), 1)), np.float32)
    # A broadcast may change its channels or its rate midway, and a resampler takes only one form of sound.
    resamplers: defaultdict[object, Any] = defaultdict(lambda: av.AudioResampler("fltp", layout, _SOUND_RATE))
    position = None
    for decoded in _sound_from(video, start):
        stated = round(((decoded.time or 0) - video.origin - start) * _SOUND_RATE)
        # Stated times are rounded, so sound follows on without a gap unless they jump.
        if position is None or (decoded.time is not None and abs(stated - position) > _SOUND_RATE // 10):
            position = stated
        for resampled in resamplers[decoded.format.name, decoded.layout.name, decoded.rate].resample(decoded):
            values = resampled.to_ndarray()[:, max(-position, 0) : max(sound.shape[1] - position, 0)]
            sound[:, max(position, 0) :][:, : values.shape[1]] = values
            position += resampled.samples
        if position >= sound.shape[1]:
            break
    frame = av.AudioFrame.from_ndarray(sound, "fltp", layout.name)
    frame.rate = _SOUND_RATE
    frame.pts = 0
    return [*track.encode(frame), *track.encode(None)]


def _sound_from(video: Video, start: float) -> Iterator[Any]:
    """Yield the decoded packets of the video's first track of sound, from a little before a time."""
    # This moves the whole container to a keyframe before that time.
    video.packets(start - _WARM_UP_SECONDS - video.settling_seconds)
    for packet in video.container.demux(audio=0):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # A seek in an MPEG stream may land within a packet, which spoils the next few.
            if packet.pts is not None and packet.pts * packet.time_base - video.origin >= start:
                raise
