"""Videos made by FFmpeg, and their frames as FFmpeg decodes the whole file."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np

# For each kind of video: its extension, FFmpeg's muxer, the encoder, and the muxer's options.
KINDS = {
    "mp4": ("mp4", "mp4", "libx264", {}),
    "mp4 in fragments": ("mp4", "mp4", "libx264", {"movflags": "frag_keyframe+empty_moov+skip_trailer"}),
    "mkv": ("mkv", "matroska", "libx264", {}),
    "webm": ("webm", "webm", "libvpx", {}),
    "avi": ("avi", "avi", "mpeg4", {}),
    "h264 in avi": ("avi", "avi", "libx264", {}),
    "mpg": ("mpg", "mpeg", "mpeg2video", {}),
}
RATE = 25


def picture(number, width=64, height=48):
    """Return a frame that differs from all the others, and from itself when turned or mirrored."""
    blocks = np.random.default_rng(number).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return blocks.repeat(8, axis=0).repeat(8, axis=1)


@cache
def video(kind="mp4", frames=100, *, is_variable=False, rotation=0, mirrored=False, has_sound=False, seed=0):
    """Return a video with a keyframe every 25 frames. At a variable rate, every tenth lasts five times as long."""
    _, muxer, encoder, options = KINDS[kind]
    file = io.BytesIO()
    with av.open(file, "w", muxer, container_options=options) as container:
        settings = {"g": "25", "sc_threshold": "1000000000", "bf": "2"}
        if encoder == "libx264":
            settings |= {"preset": "ultrafast", "sc_threshold": "0"}
        track = container.add_stream(encoder, RATE, settings, width=64, height=48)
        track.codec_context.thread_count = 1
        if rotation or mirrored:
            track.set_display_rotation(rotation, hflip=mirrored)
        sound = container.add_stream("aac", 48_000, layout="mono") if has_sound else None
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(picture(seed + number))
            frame.pts = number + 4 * (number // 10) * is_variable
            frame.time_base = Fraction(1, RATE)
            container.mux(track.encode(frame))
        container.mux(track.encode(None))
        if sound:
            # The tone is loud only during the third second.
            times = np.arange(48_000 * frames // RATE) / 48_000
            tone = (np.sin(3000 * times) * (times // 1 == 2) / 2).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(tone[None], "fltp", "mono")
            frame.rate = 48_000
            frame.pts = 0
            container.mux([*sound.encode(frame), *sound.encode(None)])
    return file.getvalue()


def ffmpeg_frames(content):
    """Return the time and the pixels of every frame, decoded in one pass with no seek."""
    with av.open(io.BytesIO(content)) as container:
        frames = list(container.decode(video=0))
        origin = (container.start_time or 0) / av.time_base
        times = [frame.time - origin for frame in frames]
        if container.format.name == "avi":
            # An AVI's frames are shown in the order in which they are decoded, each in its packet's place.
            container.seek(0)
            times = [float(packet.dts * packet.time_base) for packet in container.demux(video=0) if packet.size]
        return times, [frame.to_ndarray(format="rgb24") for frame in frames]
