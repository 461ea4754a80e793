"""The steps that are under way, and what to do when each ends."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from typing import Any, TypeVar

from nra_writer.pipeline.interfaces import Executor

T = TypeVar("T")
_SECONDS_BETWEEN_TICKS = 0.25


class Steps:
    """Whatever follows a step runs in the thread that calls `wait`, so the coordinator needs no locks."""

    def __init__(self, executor: Executor, stop: threading.Event | None) -> None:
        self._executor, self._stop = executor, stop or threading.Event()
        self._running: dict[Future[Any], Callable[[Future[Any]], object]] = {}

    @property
    def workers(self) -> int:
        return self._executor.workers

    @property
    def is_local(self) -> bool:
        return self._executor.is_local

    def __bool__(self) -> bool:
        return bool(self._running)

    def compute(self, label: str, then: Callable[[Future[T]], object], step: Callable[..., T], *arguments: Any) -> None:
        self._running[self._executor.compute(label, step, *arguments)] = then

    def transfer(
        self, label: str, then: Callable[[Future[T]], object], step: Callable[..., T], *arguments: Any
    ) -> None:
        self._running[self._executor.transfer(label, step, *arguments)] = then

    def watch(self, future: Future[T], then: Callable[[Future[T]], object]) -> None:
        """For work in a thread of the coordinator's own."""
        self._running[future] = then

    def result(self, label: str, step: Callable[..., T], *arguments: Any) -> T:
        """Run one computing step to its end."""
        results: list[T] = []
        self.compute(label, lambda done: results.append(done.result()), step, *arguments)
        while not results:
            self.wait()
        return results[0]

    def wait(self) -> None:
        """Return when a step has ended, or soon anyway."""
        if self._running:
            done, _ = wait(self._running, _SECONDS_BETWEEN_TICKS, FIRST_COMPLETED)
        else:
            done = set()
            self._stop.wait(_SECONDS_BETWEEN_TICKS)
        if self._stop.is_set():
            raise CancelledError("The build was stopped. Run it again to carry on from its receipts.")
        for future in [future for future in self._running if future in done]:
            self._running.pop(future)(future)

    def cancel(self) -> None:
        for future in self._running:
            future.cancel()
        self._running.clear()
