"""Images and audio as arrays of numbers. This module is imported only when a reader asks for `decode=True`."""

import gzip
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nra_reader.extras import require
from nra_reader.format.values import decode_array, decode_json
from nra_reader.limits import MAX_BLOCK_BYTES, MAX_MEMBER_BYTES
from nra_reader.media.image_array import ImageArray
from nra_reader.text import decode_text

if TYPE_CHECKING:
    from PIL.Image import Image


class Audio(np.ndarray[Any, np.dtype[np.float32]]):
    """Decoded sound: float32 from -1 to 1, shaped (frames,) when mono and (frames, channels) otherwise."""

    sampling_rate: int

    def __array_finalize__(self, origin: Any) -> None:
        """Give a view or a copy the sampling rate of the array that it was made from."""
        self.sampling_rate = getattr(origin, "sampling_rate", 0)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the sampling rate too, which NumPy's own pickling would lose."""
        return _audio, (np.asarray(self), self.sampling_rate)


def decode_image(content: bytes) -> "Image | ImageArray":
    """Return an image file's pixels, upright. Raise a UsageError if Pillow is not installed."""
    require("PIL", "Decoding an image")
    from nra_reader.media.images import open_upright

    return open_upright(content)


def decode_audio(content: bytes) -> Audio:
    """Return an audio file's sound. Raise ValueError if it has more frames than the limit allows."""
    require("soundfile", "Decoding audio")
    from nra_reader.media.clips import UNKNOWN_FRAMES, Clip

    with Clip(io.BytesIO(content)) as clip:
        max_frames = MAX_MEMBER_BYTES // clip.channels
        if max_frames < clip.frames < UNKNOWN_FRAMES:
            raise ValueError(f"it claims {clip.frames:,} frames")
        if clip.frames < UNKNOWN_FRAMES:
            return _audio(clip.read(clip.frames, dtype="float32"), clip.samplerate)
        # The file does not state its length, so the limit is checked as it is read.
        blocks = [np.empty((0, clip.channels), np.float32)]
        frames = 0
        for block in clip.read_blocks("float32"):
            blocks.append(block)
            frames += len(block)
            if frames > max_frames:
                raise ValueError(f"it has more than {max_frames:,} frames")
        sound = np.concatenate(blocks)
        if clip.channels == 1:
            sound = sound[:, 0]
        return _audio(sound, clip.samplerate)


def _audio(samples: NDArray[np.float32], sampling_rate: int) -> Audio:
    """Return an array of sound as an Audio with this sampling rate, without a copy."""
    audio = samples.view(Audio)
    audio.sampling_rate = sampling_rate
    return audio


def decode_gzipped(file_id: str, content: bytes) -> Any:
    """Unpack a file such as `1.json.gz`, and decode it by its inner extension, as WebDataset does.

    A file that is not gzip, or whose extension is unknown, is returned as it is.
    """
    decode = _BY_EXTENSION.get(file_id.lower().removesuffix(".gz").rpartition(".")[2])
    if decode is None or not content.startswith(b"\x1f\x8b"):
        return content
    with gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
        unpacked = file.read(MAX_BLOCK_BYTES + 1)
    if len(unpacked) > MAX_BLOCK_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_BLOCK_BYTES:,} bytes")
    return decode(unpacked)


_BY_EXTENSION: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("json", "cls"), decode_json),
    **dict.fromkeys(("txt", "text", "caption"), decode_text),
    **dict.fromkeys(("jpg", "jpeg", "png", "webp", "bmp", "tif", "tiff", "ppm", "pgm"), decode_image),
    **dict.fromkeys(("wav", "flac", "aiff"), decode_audio),
    "npy": decode_array,
}
