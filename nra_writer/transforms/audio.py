"""Converts a clip that is not what the manifest asks for."""

import io
from typing import Any, NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

from nra_reader.errors import BadValue
from nra_reader.limits import MAX_MEMBER_BYTES
from nra_reader.media.clips import Clip, open_clip
from nra_reader.media.clips.changes import MonoMixer, blocks_at_rate
from nra_reader.media.clips.wav import without_time
from nra_writer.manifest.normalize import AudioSettings
from nra_writer.sample import Blob, Sample
from nra_writer.transforms.base import replace_content

_BYTES_A_VALUE = {"PCM_U8": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}


class _Converted(NamedTuple):
    """A converted clip: its bytes, its format's extension, and what would make a second attempt better."""

    content: bytes
    extension: str
    # Its loudest value. One over 1 was clipped. It is 0 for a clip of floats, which are never clipped.
    peak: float
    # The channel to keep in place of the channels' average, if they cancelled in it.
    better_channel: int | None


def convert_clip(settings: AudioSettings, blob: Blob, sample: Sample) -> str | None:
    """Replace a clip's bytes if it does not meet the settings. Raise BadValue if it is damaged or empty.

    Return a notice's topic if the clip lost channels or had to be made quieter, and otherwise None.
    """
    with open_clip(blob.content) as clip:
        if _conforms(clip, settings):
            return None
        clip.require_whole()
        converted = _converted(clip, settings)
    topics = []
    channel = converted.better_channel
    if channel is not None:
        with open_clip(blob.content) as clip:
            converted = _converted(clip, settings, channel)
        topics.append("a clip mixed down to its loudest channel, since its channels cancel each other")
    if converted.peak > 1:
        # Taking out a clip's overtones can raise its peaks, and a float clip may have been over already.
        with open_clip(blob.content) as clip:
            converted = _converted(clip, settings, channel, gain=1 / converted.peak)
        topics.append("a clip made quieter, since converting it took its peaks past full scale")
    replace_content(blob, sample, converted.content, (converted.extension,))
    return ", and ".join(topics) or None


def _conforms(clip: Clip, settings: AudioSettings) -> bool:
    """Return whether a clip already has the rate, channels and format that the settings ask for."""
    if settings.rate not in (None, clip.rate) or settings.channels not in (None, clip.channels):
        return False
    if settings.format == "wav":
        # Only a plain WAV will do: uncompressed and little-endian.
        return clip.format in ("WAV", "WAVEX") and clip.encoding in _BYTES_A_VALUE and not clip.is_big_endian
    return settings.format is None or clip.format == "FLAC"


def _converted(clip: Clip, settings: AudioSettings, only_channel: int | None = None, gain: float = 1) -> _Converted:
    """Encode a clip anew at the rate, channels and format of the settings, with its values multiplied by `gain`.

    Where the count of channels changes, each new one is the average of the old ones, or else `only_channel`.
    Raise BadValue if the clip is empty, would be too large, or does not fit the format.
    """
    rate = settings.rate or clip.rate
    channels = settings.channels or clip.channels
    default_container = "flac" if clip.format == "FLAC" else "wav"
    container = settings.format or default_container
    # The source's depth is kept where the format has it. Mu-law and lossy codecs fit in 16 bits.
    if _BYTES_A_VALUE.get(clip.depth, 2) <= 2:
        subtype = "PCM_16"
    elif container == "flac":
        subtype = "PCM_24"
    else:
        subtype = clip.depth

    mixer = MonoMixer(clip.channels, only_channel)
    blocks = clip.blocks("float64")
    if channels != clip.channels:
        blocks = (mixer.mixed(block).repeat(channels, axis=1) for block in blocks)
    most_values = MAX_MEMBER_BYTES // _BYTES_A_VALUE[subtype]
    output = io.BytesIO()
    peak = 0.0
    frames = 0
    try:
        with soundfile.SoundFile(output, "w", rate, channels, subtype, format=container.upper()) as converted:
            for block in blocks_at_rate(blocks, clip, rate, channels, "float64", most_values):
                peak = max(peak, float(np.abs(block).max(initial=0, where=np.isfinite(block))))
                frames += len(block)
                converted.write(_quantized(block * gain, subtype))
    except soundfile.LibsndfileError:
        raise BadValue(f"{container} cannot hold {channels} channel(s) at {rate:,} Hz") from None
    if not frames:
        raise BadValue("the clip holds no sound")
    if subtype.startswith("PCM"):
        return _Converted(output.getvalue(), container, peak, mixer.better_channel())
    return _Converted(without_time(output.getvalue()), container, 0, mixer.better_channel())


def _quantized(block: NDArray[Any], subtype: str) -> NDArray[Any]:
    """Return floats from -1 to 1 as the integers of a PCM `subtype`, in the high bits of int32.

    Other subtypes keep their floats. The rounding and clipping are done here and not by libsndfile, so that whole
    values come back exactly and an overshoot cannot wrap round.
    """
    if not subtype.startswith("PCM"):
        return block
    bits = 8 * _BYTES_A_VALUE[subtype]
    steps = np.clip(np.rint(np.nan_to_num(block) * 2.0 ** (bits - 1)), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    integers: NDArray[Any] = steps.astype(np.int32) << 32 - bits
    return integers
