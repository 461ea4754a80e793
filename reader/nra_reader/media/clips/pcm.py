"""Clips that libsndfile decodes: WAV, FLAC, AIFF and their kin."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import soundfile
from numpy.typing import NDArray

from nra_reader.errors import BadValue
from nra_reader.media.clips import wav
from nra_reader.media.clips.base import BLOCK_VALUES, Clip, UnknownFormat
from nra_reader.media.clips.file_bytes import Bytes, SplicedFile, positions_of

# libsndfile logs this line when a header promises more bytes than the file holds: first the promise, then the truth.
_SHORTFALL = re.compile(r"^\s*(?:data|SSND|BODY|Data Size|Riff size|riff)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
# NIST Sphere, the format of TIMIT, states its length in a header of text, which libsndfile does not compare.
_SPHERE_FRAMES = re.compile(rb"\nsample_count -i (\d{1,18})")
_SPHERE_HEADER_BYTES = 1024
# libsndfile reports at least this many frames for a file that does not state its length, such as FLAC from a pipe.
_UNKNOWN_FRAMES = 1 << 62
_UNRECOGNISED_FORMAT = 1
_FRAMES_TRIED = 4096
# A FLAC stream starts with its magic number and the header of its STREAMINFO block.
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")


class _SoundFile(soundfile.SoundFile):  # type: ignore[misc]
    """An audio file that can be read to its end even if it does not state its length."""

    def seekable(self) -> bool:
        """Return False, since soundfile seeks after each read of a seekable file, which fails at such an end."""
        return False


class PcmClip(Clip):
    """A clip that libsndfile decodes. Opening it raises UnknownFormat if it is none of those."""

    def __init__(self, data: Bytes) -> None:
        try:
            self._file = _SoundFile(SplicedFile(data, wav.with_finished_header(data)), "r")
        except soundfile.LibsndfileError as error:
            if error.code == _UNRECOGNISED_FORMAT:
                raise UnknownFormat from None
            raise _undecodable(error) from None
        self.format = self._file.format
        self.encoding = self.depth = self._file.subtype
        self.rate = self._file.samplerate
        self.channels = self._file.channels
        self.is_big_endian = self._file.endian == "BIG"
        if self._file.frames < _UNKNOWN_FRAMES:
            self.stated_frames = self._file.frames
        self.flaw = self._flaw(data)
        try:
            self._require_promised_bytes()
        except BadValue:
            self.close()
            raise

    def blocks(self, dtype: str) -> Iterator[NDArray[Any]]:
        # Reading stops at the stated length, since FLAC's decoder takes a tag after the last frame for damage.
        wanted = _UNKNOWN_FRAMES if self.stated_frames is None else self.stated_frames
        frames = 0
        while frames < wanted:
            try:
                block = self._file.read(min(BLOCK_VALUES // self.channels, wanted - frames), dtype, always_2d=True)
            except soundfile.LibsndfileError as error:
                raise _undecodable(error) from None
            if not len(block):
                break
            frames += len(block)
            yield block
        if self.stated_frames is not None and frames < self.stated_frames:
            raise BadValue(f"the clip is cut short: {frames:,} of {self.stated_frames:,} frames are there")

    def count_frames(self) -> int:
        if self.stated_frames is None:
            return sum(map(len, self.blocks("float32")))
        return self.stated_frames

    def close(self) -> None:
        self._file.close()

    def _flaw(self, data: Bytes) -> str | None:
        """Return a sign of missing sound that libsndfile does not report, or None."""
        if self.format == "FLAC" and len(list(islice(positions_of(_FLAC_START, data, 0, len(data)), 2))) > 1:
            return "the clip is several FLAC files in a row, of which only the first can be decoded"
        if self.format == "NIST":
            promised = _SPHERE_FRAMES.search(data[:_SPHERE_HEADER_BYTES])
            if promised and self._file.frames < int(promised[1]) < wav.UNKNOWN_SIZE:
                return f"the clip is cut short: {self._file.frames:,} of {int(promised[1]):,} frames are there"
        if self.format == "VOC" and "truncated" in self._file.extra_info:
            return "the clip is cut short"
        return None

    def _require_promised_bytes(self) -> None:
        """Raise BadValue if the header promises more bytes than the file holds. libsndfile plays what there is."""
        shortfall = _SHORTFALL.search(self._file.extra_info)
        if shortfall:
            promised, present = map(int, shortfall.groups())
            # One missing byte is the padding that some writers leave out.
            if present + 1 < promised < wav.UNKNOWN_SIZE:
                raise BadValue(f"the clip is cut short: {present:,} of {promised:,} bytes are there")


def _undecodable(error: Any) -> BadValue:
    return BadValue(f"the clip cannot be decoded: {error.error_string.rstrip('.')}")


def sound_after_header(content: bytes, dtype: str) -> NDArray[Any]:
    """Return the sound of a file's header that is followed by only some of its frames, as (frames, channels)."""
    try:
        with _SoundFile(SplicedFile(content, wav.with_finished_header(content)), "r") as file:
            sound: NDArray[Any] = file.read(len(content) // file.channels, dtype, always_2d=True)
            return sound
    except soundfile.LibsndfileError as error:
        raise _undecodable(error) from None


def layout_of_frames(data: Bytes) -> tuple[int, int] | None:
    """Return the size of an uncompressed file's header and of each frame, or None if its frames cannot be cut out.

    libsndfile tells both by where it seeks. They are tried on some frames, since a format may need more than a header.
    """
    spliced = SplicedFile(data, wav.with_finished_header(data))
    try:
        with soundfile.SoundFile(spliced, "r") as file:
            middle = file.frames // 2
            file.seek(0)
            header_bytes = spliced.tell()
            file.seek(middle)
            start = spliced.tell()
            expected = file.read(_FRAMES_TRIED, "float64", always_2d=True)
        frame_bytes = (start - header_bytes) // max(middle, 1)
        cut_out = sound_after_header(data[:header_bytes] + data[start : start + len(expected) * frame_bytes], "float64")
    except (soundfile.LibsndfileError, BadValue):
        return None
    return (header_bytes, frame_bytes) if frame_bytes and cut_out.tobytes() == expected.tobytes() else None
