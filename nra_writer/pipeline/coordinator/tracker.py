"""Reporting how far a pass over the shards is, and how fast it goes."""

import time
from collections.abc import Sequence

from nra_reader.files import PARTIAL_SUFFIX
from nra_reader.progress import OnProgress, Progress
from nra_writer.pipeline.context import BuildContext, ShardTask
from nra_writer.pipeline.state.work import bytes_in

_SECONDS_BETWEEN_REPORTS = 0.2


class ProgressTracker:
    """Counts the bytes of the shards that are done, and tells `on_progress` of them a few times a second."""

    def __init__(self, context: BuildContext, tasks: Sequence[ShardTask], stage: str, on_progress: OnProgress) -> None:
        self._work = context.work
        self._tasks = tasks
        self._stage = stage
        self._on_progress = on_progress
        self._total_bytes = sum(task.shard.size for task in tasks)
        self._is_stream = False
        self._done: set[int] = set()
        self._done_bytes = 0
        # Reused shards count as done, but not towards the rate.
        self._reused_bytes = 0
        self._start_time = time.monotonic()
        self._last_report_time = 0.0
        self._downloaded_before = bytes_in(context.work.downloads)

    @property
    def share(self) -> float:
        """The share of the source that is done: by bytes or by shards, whichever is less."""
        if len(self._done) == len(self._tasks):
            return 1.0
        by_bytes = self._done_bytes / self._total_bytes if self._total_bytes else 1.0
        return min(by_bytes, len(self._done) / len(self._tasks))

    def add(self, task: ShardTask) -> None:
        """Add a stream's next shard. A stream has no known end, so its progress has no total."""
        self._total_bytes += task.shard.size
        self._is_stream = True

    def count(self, number: int, reused: bool) -> None:
        """Count a shard as done, unless it has been counted."""
        if number in self._done:
            return
        self._done.add(number)
        size = self._tasks[number].shard.size
        self._done_bytes += size
        if reused:
            self._reused_bytes += size

    def report(self, working: Sequence[int], is_fetching: bool, detail: str = "") -> None:
        """Report the progress, unless that was done a moment ago. `working` are the shards that workers have."""
        now = time.monotonic()
        if now - self._last_report_time < _SECONDS_BETWEEN_REPORTS:
            return
        self._last_report_time = now
        seconds = max(now - self._start_time, 1e-3)
        if self._is_stream:
            self._on_progress(Progress(self._stage, self._done_bytes, 0, self._done_bytes / seconds, detail))
            return

        text = f"{len(self._done):,} of {len(self._tasks):,} shards"
        if detail:
            text += f", {detail}"
        # One shard may be the whole source, so files that are half fetched or half written count too.
        has_barely_begun = self._done_bytes - self._reused_bytes < self._total_bytes / 100
        if is_fetching and not working and has_barely_begun:
            fetched_bytes = bytes_in(self._work.downloads)
            rate = max(fetched_bytes - self._downloaded_before, 0) / seconds
            self._on_progress(Progress("fetching", self._done_bytes + fetched_bytes, self._total_bytes, rate, text))
            return
        working_bytes = sum(self._tasks[number].shard.size for number in working)
        done_bytes = self._done_bytes + min(working_bytes, bytes_in(self._work.parts, PARTIAL_SUFFIX))
        rate = (done_bytes - self._reused_bytes) / seconds
        self._on_progress(Progress(self._stage, done_bytes, self._total_bytes, rate, text))

    def announce(self, stage: str) -> None:
        """Report a later stage, which has no progress of its own to show."""
        self._on_progress(Progress(stage, self._total_bytes, self._total_bytes, 0))
