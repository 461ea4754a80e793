"""Images and audio as arrays of numbers. This module is imported only when a reader asks for `decode=True`."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nra_reader.extras import require
from nra_reader.limits import MAX_MEMBER_BYTES
from nra_reader.media.image_array import ImageArray

if TYPE_CHECKING:
    from PIL.Image import Image

    from nra_reader.media.clips import Clip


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


def decode_audio(content: bytes, sampling_rate: int | None = None) -> Audio:
    """Return an audio file's sound, resampled if a rate is given. Raise BadValue if it is damaged or too long."""
    from nra_reader.media.clips import open_clip

    with open_clip(content) as clip:
        return sound_of(clip, sampling_rate)


def sound_of(clip: "Clip", sampling_rate: int | None) -> Audio:
    """Return all of an open clip's sound, resampled if a rate is given."""
    from nra_reader.media.clips.changes import blocks_at_rate

    rate = sampling_rate or clip.rate
    blocks = list(blocks_at_rate(clip.blocks("float32"), clip, rate, clip.channels, "float32", MAX_MEMBER_BYTES))
    sound = blocks[0] if len(blocks) == 1 else np.concatenate([np.empty((0, clip.channels), np.float32), *blocks])
    return _audio(sound[:, 0] if clip.channels == 1 else sound, rate)


def _audio(samples: NDArray[np.float32], sampling_rate: int) -> Audio:
    """Return an array of sound as an Audio with this sampling rate, without a copy."""
    audio = samples.view(Audio)
    audio.sampling_rate = sampling_rate
    return audio
