"""Opens a clip in the same way for the build's check and for the reader."""

from collections.abc import Iterator
from typing import Any

import soundfile
from numpy.typing import NDArray

_BLOCK_VALUES = 1 << 18
# libsndfile reports at least this many frames for a file that does not state its length, such as FLAC from a pipe.
UNKNOWN_FRAMES = 1 << 62


class Clip(soundfile.SoundFile):  # type: ignore[misc]
    """An audio file that can be read to its end even if it does not state its length."""

    def seekable(self) -> bool:
        """Return False for a file that does not state its length, so that soundfile does not seek in it.

        soundfile seeks after each read of a seekable file, which fails at the end of such a file.
        """
        return bool(self.frames < UNKNOWN_FRAMES and super().seekable())

    def read_blocks(self, dtype: str) -> Iterator[NDArray[Any]]:
        """Yield the rest of the sound in arrays of (frames, channels), each of a bounded size."""
        while len(block := self.read(_BLOCK_VALUES // self.channels, dtype=dtype, always_2d=True)):
            yield block
