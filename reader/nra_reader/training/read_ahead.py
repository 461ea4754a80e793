"""Fetching batches before the loop asks for them, within a number of batches and a number of bytes."""

import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from nra_reader.limits import MiB
from nra_reader.reading.samples import Samples
from nra_reader.storage.cancelling import Canceller
from nra_reader.training.arguments import whole
from nra_reader.units import parse_size

# Enough to fill 1 Gbit/s at 30 ms twice over.
_AHEAD_SAMPLES = 512
_AHEAD_BATCHES = 128
AHEAD_BYTES = 128 * MiB
# How long a local archive may keep the loop waiting before threads read ahead.
_MAX_WAIT_SECONDS = 0.05


@dataclass(frozen=True)
class Bounds:
    batches: int
    bytes: int

    @classmethod
    def of(cls, data: Samples, batch_size: int, batches: int | None, size: int | str) -> "Bounds":
        if batches is None:
            # Each sample of a stock archive brings a block of megabytes.
            by_samples = min(max(2, -(-_AHEAD_SAMPLES // batch_size)), _AHEAD_BATCHES)
            batches = 1 if data._has_stock_blocks() else by_samples
        return cls(whole("read_ahead", batches), parse_size(size))

    def share(self, workers: int) -> "Bounds":
        """Workers divide the read-ahead, but each keeps enough to hide its own decoding."""
        return Bounds(max(-(-self.batches // workers), min(self.batches, 2)), self.bytes // workers)


class Weighed(list[int]):
    """Positions whose bytes have been added up already."""

    def __init__(self, positions: list[int], size: int) -> None:
        super().__init__(positions)
        self.size = size


@dataclass
class _Job:
    turn: int
    step: int
    positions: list[int]
    size: int = 0
    future: Future[list[Any]] = field(default_factory=Future)


class ReadAhead:
    """For one loop on one thread. One batch is read ahead whatever its size."""

    def __init__(self, data: Samples, bounds: Bounds) -> None:
        self._data, self._bounds = data, bounds
        # Reading from the page cache never waits, and threads would only queue for the interpreter.
        self._allowance = -1.0 if any(storage.remote for storage in data._storages()) else _MAX_WAIT_SECONDS
        self._pending: deque[_Job] = deque()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._canceller, self._room = Canceller(), threading.Condition()
        self._submitted = self._admitted = self._held = 0
        self._closed = False

    @property
    def waits(self) -> bool:
        """Whether the storage is remote, or a disk that has kept the loop waiting."""
        return self._allowance < 0

    def take(self, step: int, later: Sequence[int], positions: Callable[[int], list[int]]) -> list[Any]:
        """What `fetch` gives for a step. `later` has the steps that will be taken next, in order."""
        job = None
        while self._pending and self._pending[0].step <= step:
            job = self._pending.popleft()
            job.future.exception()
            with self._room:
                self._held -= job.size
                self._room.notify_all()
        # The first batch has the link to itself: the training loop is waiting for it.
        fetched = job.future.result() if job and job.step == step else self._fetch_now(positions(step))
        self.start(later, positions)
        return fetched

    def start(self, later: Sequence[int], positions: Callable[[int], list[int]]) -> None:
        if self.waits:
            for ahead in later[len(self._pending) : self._bounds.batches]:
                self._submit(_Job(self._submitted, ahead, positions(ahead)))

    def close(self) -> None:
        if sys.is_finalizing() or self._closed:
            return
        with self._room:
            self._closed = True
            self._room.notify_all()
        self._canceller.cancel()
        self._pending.clear()
        for _ in self._threads:
            self._jobs.put(None)
        # So that nothing is written to the cache after the loop. It gives up, since a finalizer may run on any thread.
        deadline = time.monotonic() + 5
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _fetch_now(self, positions: list[int]) -> list[Any]:
        started, worked, slept = time.perf_counter(), time.thread_time(), _times_slept()
        fetched = self._data.fetch(positions)
        if self._allowance >= 0:
            # A busy machine makes a thread wait too, so each second of work excuses some.
            change = 3 * (time.thread_time() - worked) - (time.perf_counter() - started)
            if slept is not None and slept == _times_slept():
                change = max(change, 0)
            self._allowance = min(self._allowance + change, _MAX_WAIT_SECONDS)
        return fetched

    def _submit(self, job: _Job) -> None:
        self._submitted += 1
        self._pending.append(job)
        self._jobs.put(job)
        if not self._threads:
            _keep_freed_pages()
        if len(self._threads) < len(self._pending):
            # Not a ThreadPoolExecutor: Python would wait for its threads at exit, through all of their retries.
            thread = threading.Thread(target=self._work, name="nra-read-ahead", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _work(self) -> None:
        self._canceller.cover_this_thread()
        while (job := self._jobs.get()) and not self._closed:
            try:
                try:
                    job.size = self._size_of(job.positions)
                finally:
                    self._wait_for_room(job)
                job.future.set_result([] if self._closed else self._data.fetch(job.positions))
            except BaseException as error:
                job.future.set_exception(error)
            # Or an idle thread would keep its last batch in memory.
            del job

    def _size_of(self, positions: list[int]) -> int:
        if isinstance(positions, Weighed):
            return positions.size
        return sum(self._data._sizes(self._data._places(positions)))

    def _wait_for_room(self, job: _Job) -> None:
        """In turn, so that later batches never take the room that the next one needs."""

        def has_room() -> bool:
            return self._admitted == job.turn and (not self._held or self._held + job.size <= self._bounds.bytes)

        with self._room:
            self._room.wait_for(lambda: self._closed or has_room())
            self._admitted += 1
            self._held += job.size
            self._room.notify_all()


def _keep_freed_pages() -> None:
    """glibc gives a thread's freed memory back to the system, so that each batch would fault in new pages.

    Once it has freed one large block, it keeps up to twice as much (mallopt(3)). This one is never touched.
    """
    bytes(8 * MiB)


def _times_slept() -> int | None:
    """How often this thread has given up its core, as for a disk, and not just lost it. Only Linux tells."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else None
