"""Fetching batches before the loop asks for them, within a number of batches and a number of bytes."""

import math
import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from nra_reader.limits import MiB
from nra_reader.reading.samples import Samples
from nra_reader.storage.cancelling import Canceller
from nra_reader.storage.pacing import Pace
from nra_reader.training.arguments import whole_number
from nra_reader.training.plans import BatchPlan, PlanOf
from nra_reader.units import parse_size

# This many samples in flight fill 1 Gbit/s at a round trip of 30 ms twice over. On a longer link, the number grows.
_AHEAD_SAMPLES = 512
_MOST_AHEAD_SAMPLES = 4096
# Each batch in flight takes a thread.
_AHEAD_BATCHES = 128
_MOST_AHEAD_BATCHES = 256
AHEAD_BYTES = 128 * MiB
# How long a local archive may keep the loop waiting before threads read ahead.
_MAX_WAIT_SECONDS = 0.05


@dataclass(frozen=True)
class Bounds:
    """The most that may be read ahead. A reader starts with `first_batches`, and takes more as the link needs them."""

    batches: int
    bytes: int
    first_batches: int

    @classmethod
    def of(cls, data: Samples, batch_size: int, batches: int | None, size: int | str) -> "Bounds":
        """Check a loader's `read_ahead` and `read_ahead_bytes`. Where `batches` is None, choose it for this data."""
        if batches is not None:
            first = most = whole_number("read_ahead", batches)
        elif data.access.has_stock_blocks():
            # Each sample of a stock archive brings a block of megabytes.
            first = most = 1
        else:
            first = most = min(max(2, math.ceil(_AHEAD_SAMPLES / batch_size)), _AHEAD_BATCHES)
            if _is_remote(data):
                most = min(max(4, math.ceil(_MOST_AHEAD_SAMPLES / batch_size)), _MOST_AHEAD_BATCHES)
        return cls(most, parse_size(size), first)

    def for_one_of(self, workers: int) -> "Bounds":
        """Return one worker's share of the bounds. It keeps up to two batches, enough to hide its own decoding."""

        def share(batches: int) -> int:
            return max(math.ceil(batches / workers), min(batches, 2))

        return Bounds(share(self.batches), self.bytes // workers, share(self.first_batches))


@dataclass
class _Job:
    """One batch that a thread is to fetch."""

    # How many jobs were submitted before this one.
    number: int
    step: int
    plan: BatchPlan
    size: int = 0
    future: Future[list[Any]] = field(default_factory=Future)


class ReadAhead:
    """Fetches later batches on threads, for one loop on one thread. One batch is read ahead whatever its size."""

    def __init__(self, data: Samples, bounds: Bounds) -> None:
        self._data = data
        self._bounds = bounds
        # The seconds that the loop may still wait for the storage before threads read ahead. A local archive starts
        # with some, since reading from the page cache never waits, and threads would only queue for the interpreter.
        self._wait_allowance = -1.0 if _is_remote(data) else _MAX_WAIT_SECONDS
        # The jobs that the loop has not taken yet, and those that no thread has.
        self._pending: deque[_Job] = deque()
        self._queue: SimpleQueue[_Job | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._canceller = Canceller()
        self._jobs_submitted = 0
        # This condition guards the four attributes below it.
        self._room = threading.Condition()
        self._pace = Pace(bounds.first_batches, bounds.batches)
        self._jobs_admitted = 0
        self._bytes_held = 0
        self._closed = False

    @property
    def storage_is_slow(self) -> bool:
        """Whether the storage is remote, or a disk that has kept the loop waiting. Only then is anything read ahead."""
        return self._wait_allowance < 0

    def take(self, step: int, later_steps: Sequence[int], plan_of: PlanOf) -> list[Any]:
        """Return what `fetch` gives for a step, and start on `later_steps`, which will be taken next in that order.

        Any earlier step that was read ahead and never taken is dropped.
        """
        job = None
        while self._pending and self._pending[0].step <= step:
            job = self._pending.popleft()
            # This waits for the job to end, without raising its error.
            job.future.exception()
            with self._room:
                self._bytes_held -= job.size
                self._room.notify_all()
        # The later steps start only after this, so that a batch that the loop is waiting for has the link to itself.
        fetched = job.future.result() if job and job.step == step else self.fetch_now(plan_of(step).positions)
        self.start(later_steps, plan_of)
        return fetched

    def start(self, later_steps: Sequence[int], plan_of: PlanOf) -> None:
        """If the storage is slow, start fetching the next steps that are within the bounds and not yet begun."""
        if self.storage_is_slow:
            for step in later_steps[len(self._pending) : self._pace.in_flight]:
                self._submit(_Job(self._jobs_submitted, step, plan_of(step)))

    def close(self) -> None:
        """Cancel the reads in flight and stop the threads, waiting up to five seconds for them."""
        if sys.is_finalizing() or self._closed:
            return
        with self._room:
            self._closed = True
            self._room.notify_all()
        self._canceller.cancel()
        self._pending.clear()
        for _ in self._threads:
            self._queue.put(None)
        # Waiting keeps the threads from writing to the disk cache after the loop. The wait is bounded, since the
        # garbage collector may call this on any thread.
        deadline = time.monotonic() + 5
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def fetch_now(self, positions: list[int]) -> list[Any]:
        """Fetch on the calling thread, and take the time spent waiting for the disk off the allowance."""
        start_time = time.perf_counter()
        start_cpu_time = time.thread_time()
        sleeps_before = _times_slept()
        fetched = self._data.fetch(positions)
        if not self.storage_is_slow:
            # A busy machine makes a thread wait too, so each second of work excuses some waiting.
            change = 3 * (time.thread_time() - start_cpu_time) - (time.perf_counter() - start_time)
            never_slept = sleeps_before is not None and sleeps_before == _times_slept()
            if never_slept:
                change = max(change, 0)
            self._wait_allowance = min(self._wait_allowance + change, _MAX_WAIT_SECONDS)
        return fetched

    def _submit(self, job: _Job) -> None:
        """Queue a job, and start another thread unless there is one for each pending job."""
        self._jobs_submitted += 1
        self._pending.append(job)
        self._queue.put(job)
        if not self._threads:
            _keep_freed_pages()
        if len(self._threads) < len(self._pending):
            # A ThreadPoolExecutor would make Python wait for its threads at exit, through all of their retries.
            thread = threading.Thread(target=self._work, name="nra-read-ahead", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _work(self) -> None:
        """Run on each thread until closed: take a job, wait for room for its bytes, fetch it, and set its future."""
        self._canceller.cover_this_thread()
        while (job := self._queue.get()) and not self._closed:
            try:
                try:
                    started = time.monotonic()
                    job.size = self._size_of(job.plan)
                    sizing_seconds = time.monotonic() - started
                finally:
                    # Even a job that fails must take its turn, or the later ones would wait for ever.
                    self._wait_for_room(job)
                if self._closed:
                    job.future.set_result([])
                else:
                    job.future.set_result(self._timed_fetch(job.plan.positions, sizing_seconds))
            except BaseException as error:
                job.future.set_exception(error)
            # Without this, an idle thread would keep its last batch in memory.
            del job

    def _timed_fetch(self, positions: list[int], sizing_seconds: float) -> list[Any]:
        """Fetch a batch, and tell the pace how long that took, with the time that its index pages took before."""
        started = time.monotonic()
        fetched = self._data.fetch(positions)
        with self._room:
            self._pace.record(sizing_seconds + time.monotonic() - started)
        return fetched

    def _size_of(self, plan: BatchPlan) -> int:
        """Return a batch's bytes: as its plan has them, or else added up from the index."""
        if plan.size is not None:
            return plan.size
        return sum(self._data.access.sizes_at(plan.positions))

    def _wait_for_room(self, job: _Job) -> None:
        """Block until the job's bytes fit within the bounds, and count them as held.

        Jobs are admitted in order, so that later batches never take the room that the next one needs.
        """

        def has_room() -> bool:
            fits = not self._bytes_held or self._bytes_held + job.size <= self._bounds.bytes
            return self._jobs_admitted == job.number and fits

        with self._room:
            self._room.wait_for(lambda: self._closed or has_room())
            self._jobs_admitted += 1
            self._bytes_held += job.size
            self._room.notify_all()


def _is_remote(data: Samples) -> bool:
    return any(storage.remote for storage in data.access.storages())


def _keep_freed_pages() -> None:
    """Make glibc keep freed memory, by allocating one large block and freeing it untouched.

    By default it gives a thread's freed memory back to the system, so each batch would fault in new pages. Once it has
    freed one large block, it keeps up to twice as much (mallopt(3)).
    """
    bytes(30 * MiB)


def _times_slept() -> int | None:
    """Return how often this thread has given up its core, as for a disk, and not just lost it. It is None off Linux."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else None
