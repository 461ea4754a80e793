"""A bounded number of requests in flight, served in the order asked, so that the batch needed first arrives first.

A request that waits its turn is only an index here. With a task for each, the garbage collector takes a quarter of
the time at 1 Gbit/s.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from nra_reader.storage.pacing import Pace

T = TypeVar("T")
R = TypeVar("R")


class _Call:
    """The state of one call of `RequestLimiter.map`: its items, its results so far, and the workers that are on it."""

    def __init__(self, work: Callable[[Any], Awaitable[Any]], items: Sequence[Any]) -> None:
        self.work = work
        self.items = items
        self.results: list[Any] = [None] * len(items)
        self.started = self.finished = 0
        self.workers: set[asyncio.Task[Any]] = set()
        self.outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class RequestLimiter:
    """Runs the items of all its callers on as many worker tasks as `pace` allows, the earliest call's items first."""

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self._calls: deque[_Call] = deque()
        self._running: set[asyncio.Task[None]] = set()

    async def map(self, work: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
        """Return `await work(item)` for each item, in order. The first failure is raised, and cancels the rest."""
        if not items:
            return []
        call = _Call(work, items)
        self._calls.append(call)
        self._start_workers(len(items))
        try:
            await call.outcome
        finally:
            for worker in call.workers:
                worker.cancel()
        return call.results

    def _start_workers(self, wanted: int) -> None:
        """Start up to `wanted` more worker tasks, as far as the limit allows."""
        for _ in range(min(wanted, self.pace.in_flight - len(self._running))):
            worker = asyncio.create_task(self._serve())
            self._running.add(worker)
            worker.add_done_callback(self._worker_ended)

    def _worker_ended(self, worker: asyncio.Task[None]) -> None:
        """Forget a worker that has ended, and replace it if calls still wait, as they may after it was cancelled."""
        self._running.discard(worker)
        if self._calls:
            self._start_workers(1)

    async def _serve(self) -> None:
        """Be one worker: run the next item of the oldest call, again and again, until no call is left.

        A call's `outcome` is set by its last result, or by its first failure.
        """
        worker = asyncio.current_task()
        assert worker is not None
        while self._calls:
            if len(self._running) > self.pace.in_flight:
                self._running.remove(worker)
                return
            call = self._calls[0]
            if call.outcome.done() or call.started == len(call.items):
                self._calls.popleft()
                continue
            number = call.started
            call.started += 1
            call.workers.add(worker)
            try:
                call.results[number] = await call.work(call.items[number])
            except Exception as error:
                if not call.outcome.done():
                    call.outcome.set_exception(error)
            except asyncio.CancelledError:
                # Whatever cancelled this worker, the caller must not wait for ever for its item.
                call.outcome.cancel()
                raise
            finally:
                call.workers.remove(worker)
            # The limit may have grown meanwhile.
            if call.started < len(call.items) or len(self._calls) > 1:
                self._start_workers(1)
            call.finished += 1
            if call.finished == len(call.items) and not call.outcome.done():
                call.outcome.set_result(None)
