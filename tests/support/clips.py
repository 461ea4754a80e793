"""Compressed clips made by FFmpeg, and sound as the libraries themselves decode it."""

import io
import tempfile
from functools import cache
from pathlib import Path

import av
import numpy as np
import soundfile

# For each kind of clip: FFmpeg's muxer, its encoder, and the muxer's options.
KINDS = {
    "mp3": ("mp3", "libmp3lame", {}),
    "bare mp3": ("mp3", "libmp3lame", {"write_xing": "0", "id3v2_version": "0"}),
    "mp3 in wav": ("wav", "libmp3lame", {}),
    "mp2": ("mp2", "mp2", {}),
    "opus": ("ogg", "libopus", {}),
    "flac in ogg": ("ogg", "flac", {}),
    "aac": ("adts", "aac", {}),
    "m4a": ("ipod", "aac", {}),
    "m4a with its index first": ("ipod", "aac", {"movflags": "faststart"}),
    "m4a in fragments": ("ipod", "aac", {"movflags": "empty_moov+skip_trailer", "frag_duration": "500000"}),
    "alac": ("ipod", "alac", {}),
}
ALL_KINDS = [*KINDS, "vorbis"]


@cache
def compressed(kind, seconds=2, rate=48_000, channels=2):
    """Return a clip of a rising tone, which is half as loud in its second channel."""
    times = np.arange(int(seconds * rate)) / rate
    sound = np.outer([0.5, 0.25][:channels], np.sin(2000 * times * (1 + times))).astype(np.float32)
    if kind == "vorbis":
        file = io.BytesIO()
        soundfile.write(file, sound.T, rate, format="OGG")
        return file.getvalue()
    muxer, encoder, options = KINDS[kind]
    layout = ("mono", "stereo")[channels - 1]
    frame = av.AudioFrame.from_ndarray(sound, "fltp", layout)
    frame.rate = rate
    frame.pts = 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clip")
        with av.open(path, "w", muxer, container_options=options) as container:
            track = container.add_stream(encoder, rate, layout=layout)
            container.mux([*track.encode(frame), *track.encode(None)])
        return path.read_bytes()


def ffmpeg_sound(content):
    """Return a clip's sound and rate as FFmpeg decodes it when left to itself."""
    resampler = av.AudioResampler("flt")
    with av.open(io.BytesIO(content)) as container:
        frames = [floats for frame in container.decode(audio=0) for floats in resampler.resample(frame)]
    sound = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    channels = frames[0].layout.nb_channels
    return sound.reshape(-1, channels) if channels > 1 else sound, frames[0].rate


def reference_sound(content):
    """Return a clip's sound and rate: from FFmpeg for MP3 and Ogg, and from libsndfile for the rest."""
    if soundfile.info(io.BytesIO(content)).format in ("MP3", "OGG"):
        return ffmpeg_sound(content)
    return soundfile.read(io.BytesIO(content), dtype="float32")
