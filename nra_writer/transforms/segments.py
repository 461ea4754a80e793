"""Checks segments: each recording once, and each span against it."""

import math
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nra_reader.errors import BadValue
from nra_reader.extras import require
from nra_reader.format.records import Segment
from nra_reader.media.clips.seek_points import SeekPoints
from nra_writer.manifest.normalize import NormalizeSettings
from nra_writer.sample import Blob, Sample
from nra_writer.transforms.base import blaming, replace_content

# Tables round their times, and tools disagree on an MP3's length by its padding. A span may end this much too late.
_OVERSHOOT_SECONDS = 0.05
_UNSEEKABLE = "a segment that fetches its whole recording, whose encoding cannot be entered midway: convert it to FLAC"


class _Recording:
    """One recording, after any conversion, with what its check has found."""

    def __init__(self, file: Blob, settings: NormalizeSettings) -> None:
        """Convert and check the file's recording. Raise BadValue if it is damaged."""
        self.file = replace(file, segment=None)
        self.topics: list[str] = []
        self.seek_points = None
        self.facts: dict[str, Any]
        if file.kind == "video":
            require("av", "Checking a video")
            from nra_reader.media.video_check import check_video

            self.facts = check_video(file.content, settings.check == "decode")
            return
        if settings.audio:
            from nra_writer.transforms.audio import convert_clip

            self.topics += filter(None, [convert_clip(settings.audio, self.file, Sample("", None, {}))])
        self.seek_points = SeekPoints(self.file.content)
        self.facts = {**self.seek_points.facts, "duration": self.seek_points.duration}

    def segment(self, start: float, end: float) -> Segment | None:
        """Return the segment between two times, or None if that is the whole recording. Raise if it lies outside."""
        duration = self.facts["duration"]
        if start >= duration or duration + _OVERSHOOT_SECONDS < end < math.inf:
            span = f"from {start:g} s" if end == math.inf else f"from {start:g} to {end:g} s"
            raise BadValue(f"its segment, {span}, lies outside its recording of {duration:g} s")
        end = min(end, duration)
        segment = self.seek_points.segment(start, end) if self.seek_points else Segment(start, end)
        return None if segment.start == 0 and segment.end == duration else segment


class SegmentChecker:
    """Checks the segments of one shard, in which those of one recording follow each other."""

    def __init__(self, settings: NormalizeSettings) -> None:
        self._settings = settings
        # The latest recording as the source gave it, and what became of it.
        self._source: bytes | Path | None = None
        self._recording: _Recording | BadValue = BadValue()

    def check(self, file: Blob, sample: Sample) -> list[str]:
        """Find a segment in its recording and record its facts, in place. Return the topics of notices, or raise.

        This reads the recording even where `check` is `none`, since a segment cannot be found without that.
        """
        assert file.segment
        if file.facts and not (self._settings.audio and file.kind == "audio"):
            # An earlier check has found it, and its recording stays as it is.
            return []
        with blaming(file):
            recording = self._recording_of(file)
            segment = recording.segment(file.segment.start, file.segment.end)
        if recording.file.content is not self._source:
            assert isinstance(recording.file.content, bytes)
            replace_content(file, sample, recording.file.content, (recording.file.id.rpartition(".")[2],))
        file.content = recording.file.content
        file.segment = segment
        file.facts = dict(recording.facts)
        if segment is None:
            return recording.topics
        file.facts |= {"start": segment.start, "duration": round(segment.end - segment.start, 9)}
        if recording.seek_points and not recording.seek_points.is_seekable:
            return [*recording.topics, _UNSEEKABLE]
        return recording.topics

    def _recording_of(self, file: Blob) -> _Recording:
        """Return the file's recording, which is checked only if it is not the last one. Raise if it is damaged."""
        if file.content != self._source:
            self._source = file.content
            try:
                self._recording = _Recording(file, self._settings)
            except BadValue as error:
                self._recording = error
        if isinstance(self._recording, BadValue):
            raise BadValue(str(self._recording))
        return self._recording
