"""Steps, and the runner that starts them on workers which share the coordinator's disk."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from nra_writer.pipeline.context import BuildContext
from nra_writer.pipeline.interfaces import Executor
from nra_writer.sources.base import Download

T = TypeVar("T")
K = TypeVar("K")
_SECONDS_BETWEEN_TICKS = 0.25


@dataclass(frozen=True)
class Step(Generic[T]):
    """One piece of a build's work, with the files that it reads and writes. A step is safe to repeat."""

    # The label's first word is a fixed verb, which names the step's task in Prefect.
    label: str
    # The function is pickled. It finds its files through `context.work`, since each machine has its own paths.
    function: Callable[[BuildContext], T]
    # The files that the step reads and writes, as paths in the coordinator's work folder. An input may be missing.
    # Outputs are saved in this order, so a receipt comes after the files that it describes.
    inputs: Sequence[Path] = ()
    outputs: Sequence[Path] = ()
    # The source's remote files that the step reads, and those among them that later steps read too.
    downloads: Collection[Download] = ()
    downloads_to_keep: Collection[Download] = ()
    # What is to be done next with a large output. Each follow-up takes the step's result and returns it, updated.
    # A runner that would have to move the output calls them on the same worker. Others leave them to the coordinator.
    follow_ups: Sequence[Callable[[BuildContext, T], T]] = ()
    # Whether the step mostly waits for the network, and so needs no core of its own.
    is_transfer: bool = False


class StepRunner:
    """Starts steps, and lets the coordinator's one thread wait for them. Here no file has to move."""

    # Whether the workers see the coordinator's downloads. If they do not, the runner fetches for each step.
    shares_downloads = True

    def __init__(self, context: BuildContext, executor: Executor, stop: threading.Event | None = None) -> None:
        self._context = context
        self._executor = executor
        self._stop = stop or threading.Event()
        self._running: set[Future[Any]] = set()
        self._step_ended = threading.Event()

    @property
    def workers(self) -> int:
        return self._executor.workers

    @property
    def shares_memory(self) -> bool:
        """Whether a worker can leave a part in the coordinator's memory."""
        return self._executor.is_local

    def start(self, step: Step[T]) -> Future[T]:
        """Hand the step to a worker, and return at once."""
        self._raise_if_stopped()
        submit = self._executor.transfer if step.is_transfer else self._executor.compute
        return self.watch(submit(step.label, self._call_for_worker(step)))

    def run(self, step: Step[T]) -> T:
        """Run the step to its end, and return its result."""
        return self.result(self.start(step))

    def result(self, future: Future[T]) -> T:
        """Wait for a step that was started, and return its result. Stopping the build ends the wait."""
        while not future.done():
            self.wait()
        return future.result()

    def watch(self, future: Future[T]) -> Future[T]:
        """Make `wait` return when this future ends, and `cancel` cancel it."""
        self._running.add(future)
        future.add_done_callback(self._note_end)
        return future

    def wait(self) -> None:
        """Return once a step has ended since the last call, or after a quarter of a second."""
        self._step_ended.wait(_SECONDS_BETWEEN_TICKS)
        self._step_ended.clear()
        self._raise_if_stopped()

    def cancel(self) -> None:
        """Cancel the steps that no worker has taken yet."""
        for future in self._running.copy():
            future.cancel()

    def _call_for_worker(self, step: Step[T]) -> Callable[[], T]:
        return partial(step.function, self._context)

    def _note_end(self, future: Future[Any]) -> None:
        self._running.discard(future)
        self._step_ended.set()

    def _raise_if_stopped(self) -> None:
        if self._stop.is_set():
            raise CancelledError("The build was stopped. Run it again to carry on from its receipts.")


def pop_ended(futures: dict[K, Future[T]]) -> Iterator[tuple[K, Future[T]]]:
    """Remove the futures that have ended from the dict, and yield each with its dict key."""
    for key, future in list(futures.items()):
        if future.done():
            del futures[key]
            yield key, future
