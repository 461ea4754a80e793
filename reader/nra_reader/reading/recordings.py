"""Files that are read only in part: the recordings of segments, and videos of which a loader wants a few frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nra_reader.extras import require
from nra_reader.field_types.base import DecodeOptions
from nra_reader.field_types.video import VideoType
from nra_reader.format.records import Extent, File
from nra_reader.limits import MiB
from nra_reader.reading.content import Content
from nra_reader.reading.file_ranges import ChunkMap
from nra_reader.reading.page_reader import PageCache
from nra_reader.reading.stored_file import StoredFile

if TYPE_CHECKING:
    from nra_reader.media.videos import Video

# The chunks that opening a video has needed, which hold its container's index. All of a process's archives share this.
_INDEX_CHUNKS: PageCache[bytes] = PageCache(128 * MiB)


def is_video(file: File) -> bool:
    """Tell whether a file is a video. Earlier releases and the stock tool stored videos as plain bytes."""
    if file.kind == "binary":
        return file.name.rpartition(".")[2].lower() in VideoType.extensions
    return file.kind == "video"


def extents_to_fetch(file: File, leaves_videos: bool) -> list[Extent]:
    """Return what is fetched of a file with its sample: all, a segment's part, or nothing of a video that is left."""
    if file.segment is None:
        return [] if leaves_videos and is_video(file) else file.extents
    chunks = ChunkMap(file.extents)
    return [extent for offset, size in file.segment.ranges for extent in chunks.extents_of(offset, offset + size)]


def size_in_memory(file: File, leaves_videos: bool) -> int:
    """Return about how many bytes a file takes as part of a sample. A segment of video counts as its recording."""
    if leaves_videos and is_video(file):
        return 0
    if file.segment and file.segment.ranges:
        return sum(size for _, size in file.segment.ranges)
    return file.size


def value_of_segment(content: Content, key: str, file: File, fetched: bytes, options: DecodeOptions | None) -> Any:
    """Return a segment as a file of its own, WAV or MP4. With `options`, a segment of audio is decoded instead."""
    assert file.segment
    if file.kind == "video":
        return StoredVideo(content, key, file).read()
    from nra_reader.media.clips.segments import SegmentClip, as_wav
    from nra_reader.media.decode import sound_of

    if options is None:
        return as_wav(fetched, file.segment)
    return sound_of(SegmentClip(fetched, file.segment), options.sampling_rate)


def as_cut_out(file: File) -> File:
    """Return a segment's record as that of a whole file, under the extension that the cut-out file has."""
    stem = file.name.rpartition(".")[0] if "." in file.name.rpartition("/")[2] else file.name
    return replace(file, name=f"{stem}.{'mp4' if file.kind == 'video' else 'wav'}", segment=None)


class _VideoFile(StoredFile):
    """A video's file. The chunks that are read while `is_reading_index` are kept for its next opening."""

    is_reading_index = True

    def fetch_chunks(self, numbers: range) -> list[bytes]:
        storage = self._content.storage
        if not storage.remote:
            return super().fetch_chunks(numbers)
        # An extent has its block's checksum, so a replaced archive finds none of the old one's chunks.
        cache_keys = [(storage.address, self._chunks.extents[number]) for number in numbers]
        chunks = [_INDEX_CHUNKS.get(cache_key) or b"" for cache_key in cache_keys]
        missing = [place for place, chunk in enumerate(chunks) if not chunk]
        if missing:
            places = slice(missing[0], missing[-1] + 1)
            is_index = self.is_reading_index
            chunks[places] = super().fetch_chunks(numbers[places])
            for place in missing if is_index else ():
                _INDEX_CHUNKS.put(cache_keys[place], chunks[place], len(chunks[place]))
        return chunks


class StoredVideo:
    """A video that is still in its archive. A segment has the seconds `start` and `end`, and a whole video no end."""

    def __init__(self, content: Content, key: str, file: File) -> None:
        self._content = content
        self._file = file
        self._id = file.id(key)
        self.start = file.segment.start if file.segment else 0.0
        self.end = file.segment.end if file.segment else None

    def open(self) -> _VideoFile:
        """Open the whole recording as a binary file."""
        return _VideoFile(self._content, self._file.extents, repr(self._id))

    @contextmanager
    def opened_video(self) -> Iterator["Video"]:
        """Open the whole recording for decoding. What tells its index and its duration is fetched only once."""
        require("av", "Decoding a video")
        from nra_reader.media.videos import open_video

        with self.open() as file, open_video(file) as video:
            video.read_index()
            if self.end is None:
                video.duration()
            file.is_reading_index = False
            file.forget_sequence()
            yield video

    def read(self) -> bytes:
        """Return the video's bytes. A segment is cut out, and encoded as an MP4 file of its own."""
        if self.end is None:
            return b"".join(self._content.stream(self._file.extents))
        with self.opened_video() as video:
            from nra_reader.media.video_cuts import as_mp4

            return as_mp4(video, self.start, self.end)

    def __repr__(self) -> str:
        span = "" if self.end is None else f" from {self.start:g} to {self.end:g} s"
        return f"<StoredVideo {self._id!r}{span}>"
