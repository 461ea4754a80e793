"""What every open clip can do, whichever library decodes it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nra_reader.errors import BadValue

# Sound is read in blocks of about this many values.
BLOCK_VALUES = 1 << 18


class UnknownFormat(Exception):
    """A decoder does not recognize a file, which another decoder may."""


class Chain(NamedTuple):
    """The streams that follow one another in a compressed file, each of which is decoded as a file of its own."""

    # For each stream, the spans of the file that hold it. Tags and padding are left out.
    streams: list[list[range]]
    # The clip's `flaw`.
    flaw: str | None = None


class Clip(ABC):
    """An open audio file. A *frame* of its sound is one value for each channel."""

    # The container and the codec, in libsndfile's spelling, such as "OGG" and "VORBIS".
    format: str
    encoding: str
    rate: int
    channels: int
    # The encoding that tells how many bits its values need, such as "PCM_24".
    depth: str
    is_big_endian = False
    # How many frames its header promises, or None if only reading it can tell.
    stated_frames: int | None = None
    # A sign of missing sound that does not stop the clip from opening, such as half a page at its end. A build rejects
    # such a clip. A reader decodes what is there, since archives that passed an earlier release's check hold some.
    flaw: str | None = None

    @abstractmethod
    def blocks(self, dtype: str) -> Iterator[NDArray[Any]]:
        """Yield the sound as floats, in arrays of (frames, channels) of a bounded size. Raise BadValue at damage."""

    @abstractmethod
    def count_frames(self) -> int:
        """Return the clip's length in frames, with as little decoding as its format allows."""

    @abstractmethod
    def close(self) -> None:
        """Free the decoder."""

    def require_whole(self) -> None:
        """Raise BadValue if the clip has a flaw."""
        if self.flaw:
            raise BadValue(self.flaw)
