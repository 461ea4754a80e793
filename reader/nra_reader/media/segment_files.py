"""A segment as a file of its own, cut from a recording that is in memory or on disk."""

from pathlib import Path

from nra_reader.files import opened
from nra_reader.format.records import Segment


def cut_out(recording: bytes | Path, kind: str, segment: Segment) -> bytes:
    """Return a segment of audio as WAV, or a segment of video as MP4, just as a reader gets it."""
    if kind == "video":
        from nra_reader.media.video_cuts import as_mp4
        from nra_reader.media.videos import open_video

        with opened(recording) as file, open_video(file) as video:
            return as_mp4(video, segment.start, segment.end)
    from nra_reader.media.clips.file_bytes import sliceable
    from nra_reader.media.clips.segments import as_wav

    with sliceable(recording) as data:
        return as_wav(b"".join(data[offset : offset + size] for offset, size in segment.ranges), segment)
