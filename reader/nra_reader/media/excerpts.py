"""The start of a clip, in a form that a page can play."""

import io

EXCERPT_SECONDS = 10
_EXCERPT_RATE = 22_050


def excerpt(content: bytes, seconds: int = EXCERPT_SECONDS) -> bytes:
    """Return the start of a clip as a mono MP3. Raise BadValue if it is damaged.

    Every browser plays MP3, and few play mu-law, RF64 or big-endian WAV.
    """
    import numpy as np
    import soundfile
    import soxr

    from nra_reader.media.clips import open_clip
    from nra_reader.media.clips.changes import MonoMixer

    with open_clip(content) as clip:
        blocks = [np.empty((0, clip.channels), np.float32)]
        frames_left = seconds * clip.rate
        for block in clip.blocks("float32"):
            blocks.append(block[:frames_left])
            frames_left -= len(block)
            if frames_left <= 0:
                break
    start = np.nan_to_num(np.concatenate(blocks)).clip(-1, 1)
    mixer = MonoMixer(clip.channels)
    sound = mixer.mixed(start)[:, 0]
    channel = mixer.better_channel()
    if channel is not None:
        sound = start[:, channel]
    sound = soxr.resample(sound, clip.rate, _EXCERPT_RATE)
    # An MP3 of only a frame or two does not open, so the sound is padded to a tenth of a second.
    sound = np.pad(sound, (0, max(0, _EXCERPT_RATE // 10 - len(sound))))
    encoded = io.BytesIO()
    soundfile.write(encoded, sound, _EXCERPT_RATE, format="MP3")
    return encoded.getvalue()
