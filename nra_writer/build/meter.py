"""How far a pass over the shards is, and how fast it goes."""

import time
from collections.abc import Sequence

from nra_writer.build.plan import Job, Order
from nra_writer.build.window import Window
from nra_writer.build.work import bytes_in
from nra_writer.files import PARTIAL_SUFFIX
from nra_writer.progress import OnProgress, Progress

_SECONDS_BETWEEN_REPORTS = 0.2


class Meter:
    def __init__(self, job: Job, orders: Sequence[Order], stage: str, on_progress: OnProgress) -> None:
        self._job, self._orders, self._stage, self._on_progress = job, orders, stage, on_progress
        self._total = sum(order.shard.size for order in orders)
        self._done: set[int] = set()
        self._done_bytes = self._reused_bytes = 0
        self._started = time.monotonic()
        self._reported = 0.0
        self._downloaded_before = bytes_in(job.work.downloads)

    @property
    def share(self) -> float:
        if len(self._done) == len(self._orders):
            return 1.0
        by_bytes = self._done_bytes / self._total if self._total else 1.0
        return min(by_bytes, len(self._done) / len(self._orders))

    def count(self, number: int, reused: bool) -> None:
        if number not in self._done:
            self._done.add(number)
            self._done_bytes += self._orders[number].shard.size
            self._reused_bytes += self._orders[number].shard.size if reused else 0

    def report(self, window: Window, detail: str = "") -> None:
        now = time.monotonic()
        if now - self._reported < _SECONDS_BETWEEN_REPORTS:
            return
        self._reported, seconds = now, max(now - self._started, 1e-3)
        shards = ", ".join(filter(None, [f"{len(self._done):,} of {len(self._orders):,} shards", detail]))
        # One shard may be the whole source, so files that are half written count too.
        if window.fetching and not window.working and self._done_bytes - self._reused_bytes < self._total / 100:
            fetched = bytes_in(self._job.work.downloads)
            rate = max(fetched - self._downloaded_before, 0) / seconds
            self._on_progress(Progress("fetching", self._done_bytes + fetched, self._total, rate, shards))
            return
        under_way = sum(self._orders[number].shard.size for number in window.working)
        done = self._done_bytes + min(under_way, bytes_in(self._job.work.parts, PARTIAL_SUFFIX))
        self._on_progress(Progress(self._stage, done, self._total, (done - self._reused_bytes) / seconds, shards))

    def announce(self, stage: str) -> None:
        self._on_progress(Progress(stage, self._total, self._total, 0))
