"""Reads a clip to find what it is and whether it is whole, and resamples it when asked."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

from nra_reader.limits import MAX_MEMBER_BYTES
from nra_reader.media.clips import UNKNOWN_FRAMES, Clip
from nra_writer.formats import without_time
from nra_writer.manifest.normalize import AudioSettings, Check
from nra_writer.sample import Blob, Sample
from nra_writer.transforms.base import BadSample, opened, replace_content

# libsndfile logs this line when a header promises more bytes than the file holds: first the promise, then the truth.
_SHORTFALL = re.compile(r"^\s*(?:data|SSND|Data Size|Riff size|riff)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
# A program that writes to a pipe cannot go back to fill in the length, and leaves one of about this or more.
_UNKNOWN_LENGTH = 0x7FFF0000
# An MP3 may fall short of its stated length by two of its frames, since encoders count their padding differently.
_MP3_PADDING = 2304
_BYTES_A_VALUE = {"PCM_U8": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}


class _Converted(NamedTuple):
    """A converted clip: its bytes, its format's extension, and its loudest value before any was clipped."""

    content: bytes
    extension: str
    # A peak over 1 means that values were clipped. It is 0 for a clip of floats, which are never clipped.
    peak: float


def normalize_audio(check: Check, settings: AudioSettings | None, blob: Blob, sample: Sample) -> str | None:
    """Convert a clip in place if the settings ask for it, check it, and record its facts on the Blob.

    Return a notice's topic if the clip had to be made quieter, and otherwise None. Raise BadSample if it is damaged or
    empty.
    """
    topic = None
    if settings:
        with _open_clip(blob) as clip:
            converted = None if _conforms(clip, settings) else _converted(blob, clip, settings, gain=1)
        if converted and converted.peak > 1:
            # Taking out a clip's overtones can raise its peaks, and a float clip may have been over already.
            with _open_clip(blob) as clip:
                converted = _converted(blob, clip, settings, gain=1 / converted.peak)
            topic = "a clip made quieter, since converting it took its peaks past full scale"
        if converted:
            replace_content(blob, sample, converted.content, (converted.extension,))
    with _open_clip(blob) as clip:
        if check == "decode" or clip.frames >= UNKNOWN_FRAMES:
            frames = sum(map(len, _blocks(blob, clip, "int16")))
        else:
            frames = clip.frames
        if not frames:
            raise BadSample("the clip holds no sound")
        blob.facts = {
            "format": clip.format,
            "encoding": clip.subtype,
            "rate": clip.samplerate,
            "channels": clip.channels,
            "duration": frames / clip.samplerate,
        }
    return topic


@contextmanager
def _open_clip(blob: Blob) -> Iterator[Any]:
    """Open a Blob as a clip.

    Raise BadSample if its header shows that it is cut short, or it fails to decode in the block.
    """
    try:
        with opened(blob) as file, Clip(_Nameless(file)) as clip:
            shortfall = _SHORTFALL.search(clip.extra_info)
            if shortfall:
                promised, present = map(int, shortfall.groups())
                # libsndfile itself plays what there is. One missing byte is the padding that some writers leave out.
                if present + 1 < promised < _UNKNOWN_LENGTH:
                    raise BadSample(f"the clip is cut short: {present:,} of {promised:,} bytes are there")
            if "lacks an end-of-stream bit" in clip.extra_info and "Junk after the last page" in clip.extra_info:
                raise BadSample("the clip is cut short within a page")
            yield clip
    except soundfile.LibsndfileError as error:
        raise BadSample(f"the clip cannot be decoded: {error.error_string.rstrip('.')}") from None


class _Nameless:
    """Wraps a file for soundfile. It hides the file's name, from which soundfile would guess the format."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.readinto = file.readinto
        self.read = file.read
        self.tell = file.tell

    def seek(self, offset: int, whence: int = 0) -> int:
        """Seek and return the new offset, or -1 on failure. libsndfile calls this from C, which an exception cannot
        pass through.
        """
        try:
            return int(self._file.seek(offset, whence))
        except (OSError, ValueError, OverflowError):
            return -1


def _blocks(blob: Blob, clip: Any, dtype: str) -> Iterator[NDArray[Any]]:
    """Yield a clip's sound in blocks of frames. At the end, raise BadSample if it held fewer than its header states."""
    frames = 0
    for block in clip.read_blocks(dtype):
        frames += len(block)
        yield block
    # A streamed FLAC's length is unknown, and an MP3's is an estimate unless its encoder noted it.
    if not frames < clip.frames < UNKNOWN_FRAMES:
        return
    if clip.format != "MP3" or (_has_length_header(blob) and clip.frames - frames > _MP3_PADDING):
        raise BadSample(f"the clip is cut short: {frames:,} of {clip.frames:,} frames are there")


def _has_length_header(mp3: Blob) -> bool:
    """Return whether an MP3 starts with a Xing or Info header, in which its encoder noted the exact length."""
    with opened(mp3) as file:
        start = file.read(10)
        tag_size = 0
        if start.startswith(b"ID3"):
            # An ID3 tag comes before the sound, and gives its size in four bytes of seven bits.
            for byte in start[6:]:
                tag_size = (tag_size << 7) + byte
        file.seek(tag_size)
        return re.search(b"Xing|Info", file.read(64)) is not None


def _conforms(clip: Any, settings: AudioSettings) -> bool:
    """Return whether a clip already has the rate, channels and format that the settings ask for."""
    if settings.rate not in (None, clip.samplerate) or settings.channels not in (None, clip.channels):
        return False
    if settings.format == "wav":
        # Only a plain WAV will do: uncompressed and little-endian.
        return clip.format in ("WAV", "WAVEX") and clip.subtype in _BYTES_A_VALUE and clip.endian != "BIG"
    return settings.format is None or clip.format == "FLAC"


def _converted(blob: Blob, clip: Any, settings: AudioSettings, gain: float) -> _Converted:
    """Encode a clip anew at the rate, channels and format of the settings, with its values multiplied by `gain`.

    Raise BadSample if it is empty, or would be too large.
    """
    import soxr

    if not clip.frames:
        raise BadSample("the clip holds no sound")
    rate = settings.rate or clip.samplerate
    channels = settings.channels or clip.channels
    default_container = "flac" if clip.format == "FLAC" else "wav"
    container = settings.format or default_container
    # The source's depth is kept where the format has it. Mu-law and lossy codecs fit in 16 bits.
    if _BYTES_A_VALUE.get(clip.subtype, 2) <= 2:
        subtype = "PCM_16"
    elif container == "flac":
        subtype = "PCM_24"
    else:
        subtype = clip.subtype
    resampler = soxr.ResampleStream(clip.samplerate, rate, channels, "float64") if rate != clip.samplerate else None
    converted_bytes = clip.frames * rate / clip.samplerate * channels * _BYTES_A_VALUE[subtype]
    if clip.frames < UNKNOWN_FRAMES and converted_bytes > MAX_MEMBER_BYTES:
        raise BadSample(f"converted, the clip would be over the limit of {MAX_MEMBER_BYTES:,} bytes")

    def blocks() -> Iterator[NDArray[Any]]:
        """Yield the sound in blocks, mixed to the new channels and resampled, and then the resampler's remainder."""
        for block in _blocks(blob, clip, "float64"):
            if channels != clip.channels:
                block = block.mean(axis=1, keepdims=True).repeat(channels, axis=1)
            if resampler:
                block = resampler.resample_chunk(block)
            yield block
        if resampler:
            yield resampler.resample_chunk(np.empty((0, channels)), last=True)

    output = io.BytesIO()
    peak = 0.0
    with soundfile.SoundFile(output, "w", rate, channels, subtype, format=container.upper()) as converted:
        for block in blocks():
            peak = max(peak, float(np.abs(block).max(initial=0, where=np.isfinite(block))))
            converted.write(_quantized(block * gain, subtype))
    if subtype.startswith("PCM"):
        return _Converted(output.getvalue(), container, peak)
    return _Converted(without_time(output.getvalue()), container, 0)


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
