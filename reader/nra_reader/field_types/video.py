"""A video file. Readers get its bytes, with `decode=True` too. `VideoClips` makes batches of its frames."""

import io
from pathlib import Path
from typing import Any, ClassVar

from nra_reader.extras import require
from nra_reader.field_types.base import CheckedFile, CheckOptions, Feature, FieldType, Preview


class VideoType(FieldType):
    extensions = ("mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg")
    is_media = True
    facts: ClassVar = {"format": str, "codec": str, "width": int, "height": int, "rate": float, "duration": float}
    datasets_file_feature = "Video"

    def check_file(self, content: bytes | Path, options: CheckOptions) -> CheckedFile:
        if options.depth == "none":
            return CheckedFile()
        require("av", "Checking a video")
        from nra_reader.media.video_check import check_video
        from nra_reader.media.videos import NoPictures

        try:
            return CheckedFile(check_video(content, options.depth == "decode"))
        except NoPictures:
            return CheckedFile(notice="a video that has only sound, kept as bytes", stored_as="binary")

    def preview(self, value: Any, feature: Feature) -> Preview:
        """Show a strip of frames, of a video's bytes or of a `StoredVideo`."""
        require("av", "Showing a video")
        from nra_reader.media.video_cuts import strip_of
        from nra_reader.media.videos import open_video

        if isinstance(value, bytes):
            with open_video(io.BytesIO(value)) as video:
                return Preview(image=strip_of(video))
        with value.opened_video() as video:
            return Preview(image=strip_of(video, value.start, value.end))


TYPE = VideoType()
