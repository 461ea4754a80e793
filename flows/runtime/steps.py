"""Makes each step of a build a Prefect task.

The task is a thread in the flow's process. It hands the step to the workers, waits, and tries again after a transient
failure. So workers load no Prefect and need no way to its server, and a killed worker leaves no task Running.
"""

import os
import random
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from functools import cache, partial
from typing import Any, Generic, TypeVar, cast

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.futures import PrefectFuture
from prefect.states import Cancelled

from flows.runtime.listener import current_listener
from flows.runtime.run import is_served
from nra_writer.build.interfaces import Scheduler
from nra_writer.errors import NraError, TransientError, UsageError, explain_os_error
from nra_writer.units import format_duration

T = TypeVar("T")

_RETRY_DELAYS = "2,10,30,90,300"
# Someone who has just typed a command should hear soon that the network is down.
_FIRST_CONTACT_RETRIES = 2


def retry_delays() -> tuple[float, ...]:
    text = os.environ.get("NRA_RETRY_DELAYS", "").strip() or _RETRY_DELAYS
    try:
        delays = tuple(float(part) for part in text.replace(",", " ").split())
    except ValueError:
        delays = ()
    if not 0 < len(delays) <= 50 or not all(0 <= delay <= 86400 for delay in delays):
        raise UsageError(f"NRA_RETRY_DELAYS is {text!r}. Give up to 50 waits in seconds, such as {_RETRY_DELAYS}.")
    return delays


class _Attempts(Generic[T]):
    """The tries of one step. Prefect sees only this object, so it neither searches arguments nor keeps results."""

    def __init__(self, label: str, attempt: Callable[[], T], retries: int, stop: threading.Event) -> None:
        self.label = label
        self._retries = retries
        self._attempt = attempt
        self._stop = stop
        self._failures: list[TransientError] = []
        self.value: T

    def run(self) -> None:
        if self._failures:
            # Prefect's own pause between tries cannot be cut short by a cancellation.
            delay = retry_delays()[len(self._failures) - 1] * random.uniform(1, 1.25)
            warning = f"{self.label}: {self._failures[-1]} Trying again in {format_duration(delay)}."
            get_run_logger().warning("%s", warning)
            current_listener().note(warning)
            if self._stop.wait(delay):
                raise CancelledError
        try:
            self.value = self._attempt()
        except TransientError as error:
            self._failures.append(error)
            if len(self._failures) <= self._retries:
                raise
            # No longer transient, or a step around this one would start the count again.
            raise NraError(f"{error} Gave up after {len(self._failures)} tries. Finished work is kept.") from error
        except OSError as error:
            raise explain_os_error(error) from error


def _run_attempts(attempts: _Attempts[Any]) -> State[Any] | None:
    try:
        attempts.run()
    except CancelledError:
        return Cancelled(message="The run stopped first.")
    return None


def _is_transient(task: Any, task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError)


def _run_name(parameters: dict[str, Any]) -> str:
    return str(parameters["attempts"].label.encode(errors="backslashreplace").decode())


@cache
def _task(name: str, retries: int) -> Task[[_Attempts[Any]], State[Any] | None]:
    return task(
        name=name,
        task_run_name=cast(Any, _run_name),
        retries=retries,
        retry_condition_fn=_is_transient,
        cache_policy=NO_CACHE,
        persist_result=False,
    )(_run_attempts)


def run_step(label: str, step: Callable[[], T], *, first_contact: bool = False) -> T:
    """Run `step` in this thread, as a task. The label's first word names the task."""
    retries = len(retry_delays())
    if first_contact and not is_served():
        retries = min(retries, _FIRST_CONTACT_RETRIES)
    attempts = _Attempts(label, step, retries, threading.Event())
    _task(label.split()[0], retries)(attempts)
    return attempts.value


class _StepFuture(Future[T]):
    """A step with its retries. Its first try starts at once, so Prefect's bookkeeping never holds a worker up."""

    def __init__(self, start: Callable[[], Future[T]]) -> None:
        super().__init__()
        self._start = start
        self._latest = start()
        self._tried = False
        self.given_up = threading.Event()

    def attempt(self) -> T:
        if self._tried:
            self._latest = self._start()
        self._tried = True
        ended = threading.Event()
        self._latest.add_done_callback(lambda _: ended.set())
        while not ended.wait(0.5):
            if self.given_up.is_set():
                raise CancelledError
        return self._latest.result()

    def cancel(self) -> bool:
        """Like any future, it cannot be cancelled while a worker has it."""
        if not self._latest.cancel() and not self._latest.done():
            return False
        self.given_up.set()
        if cancelled := super().cancel():
            with suppress(RuntimeError):
                # Only this wakes `concurrent.futures.wait`.
                self.set_running_or_notify_cancel()
        return cancelled


class TaskScheduler:
    """A Scheduler whose steps are tasks of the current flow run, and are done by `workers`."""

    def __init__(self, workers: Scheduler) -> None:
        self.workers = workers.workers
        self._inner = workers
        self._retries = len(retry_delays())
        self._open: set[_StepFuture[Any]] = set()

    def compute(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._submit(label, partial(self._inner.compute, label, step, *arguments))

    def transfer(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._submit(label, partial(self._inner.transfer, label, step, *arguments))

    def close(self) -> None:
        """End the tasks that are still waiting, so that the flow can end."""
        for future in self._open.copy():
            future.cancel()
            future.given_up.set()

    def _submit(self, label: str, start: Callable[[], Future[T]]) -> Future[T]:
        future = _StepFuture(start)
        self._open.add(future)
        attempts = _Attempts(label, future.attempt, self._retries, future.given_up)

        def settle(task_future: PrefectFuture[Any]) -> None:
            self._open.discard(future)
            with suppress(InvalidStateError):
                try:
                    task_future.result()
                    future.set_result(attempts.value)
                except BaseException as error:
                    future.set_exception(error)

        _task(label.split()[0], self._retries).submit(attempts).add_done_callback(settle)
        return future
