"""Changes to a clip's rate and channels, made a block at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nra_reader.errors import BadValue
from nra_reader.media.clips.base import Clip

# Channels cancel if their average has under this share of the power that it would have if they were unrelated.
_CANCELLED_POWER = 0.25


def blocks_at_rate(
    blocks: Iterator[NDArray[Any]], clip: Clip, rate: int, channels: int, dtype: str, most_values: int
) -> Iterator[NDArray[Any]]:
    """Yield blocks of a clip's sound, which have `channels` and `dtype`, resampled from the clip's rate to `rate`.

    Raise BadValue, before making them, if they would hold more than `most_values`.
    """

    def require_room(frames: int) -> None:
        if frames * channels * rate / clip.rate > most_values:
            raise BadValue(f"at {rate:,} Hz, the clip would be over the limit of {most_values:,} values")

    require_room(clip.stated_frames or 0)
    resampler = None
    if rate != clip.rate:
        import soxr

        resampler = soxr.ResampleStream(clip.rate, rate, channels, dtype)
    frames = 0
    for block in blocks:
        frames += len(block)
        require_room(frames)
        yield resampler.resample_chunk(block) if resampler else block
    if resampler:
        yield resampler.resample_chunk(np.empty((0, channels), dtype), last=True)


class MonoMixer:
    """Mixes blocks of sound down to one channel, and measures whether averaging the channels cancels them."""

    def __init__(self, channels: int, only_channel: int | None = None) -> None:
        """With `only_channel`, that channel is taken in place of the average."""
        self._only_channel = only_channel
        self._frames = 0
        # The sums of the values and of their squares, for each channel and lastly for the average.
        self._sums = np.zeros(channels + 1)
        self._square_sums = np.zeros(channels + 1)

    def mixed(self, block: NDArray[Any]) -> NDArray[Any]:
        """Return a block of (frames, channels) as one of (frames, 1)."""
        if self._only_channel is not None:
            return block[:, [self._only_channel]]
        average: NDArray[Any] = block.mean(axis=1, keepdims=True)
        measured = np.nan_to_num(np.vstack([block.T, average.T], dtype=np.float64), posinf=0, neginf=0)
        self._frames += len(block)
        self._sums += measured.sum(axis=1)
        self._square_sums += np.square(measured).sum(axis=1)
        return average

    def better_channel(self) -> int | None:
        """Return the loudest channel if the channels have cancelled in their average, and otherwise None."""
        if not self._frames:
            return None
        # The variance leaves out a constant offset, which is no sound.
        variances = self._square_sums / self._frames - np.square(self._sums / self._frames)
        # Rounding keeps the arithmetic's own noise from counting as sound.
        powers = variances.round(12).clip(min=0)
        channel_powers = powers[:-1]
        power_if_unrelated = channel_powers.mean() / len(channel_powers)
        return int(channel_powers.argmax()) if powers[-1] < _CANCELLED_POWER * power_if_unrelated else None
