"""Makes each step of a build a Prefect task, or a part of one.

The task is a thread in the flow's process. It hands the step to the workers, waits, and tries again after a transient
failure. So workers load no Prefect and need no way to its server, and a killed worker leaves no task Running.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial
from itertools import count
from typing import Any, Generic, TypeVar, cast

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.futures import PrefectFuture
from prefect.states import Cancelled, Completed

from nra_flows.runtime.artifacts import printable
from nra_flows.runtime.redaction import HIDES_NAMES, redacted_error
from nra_flows.runtime.run import is_served, say
from nra_flows.runtime.shared_tasks import SharedSteps, TaskAllowance
from nra_reader.errors import NraError, TransientError
from nra_reader.units import counted
from nra_writer.pipeline.executors.retry import Attempts, retry_delays
from nra_writer.pipeline.interfaces import Executor

T = TypeVar("T")

# Someone who has just typed a command should hear soon that the network is down.
_FIRST_CONTACT_RETRIES = 2
# This counter names the task runs of a build whose steps' labels may hold hidden names.
_task_numbers = count(1)


class _Step(Generic[T]):
    """A step as its task sees it. If the run hides names, Prefect learns neither its label nor its errors' texts."""

    def __init__(self, label: str, attempt: Callable[[], T], delays: Sequence[float], stop: threading.Event) -> None:
        self._attempts = Attempts(label, attempt, delays, stop, partial(say, level=logging.WARNING))
        self._hides_names = HIDES_NAMES.get()
        self._hidden_error: Exception | None = None
        self.task = _task(label.split()[0], len(delays))
        self.name = _shown_name(label)

    def try_once(self) -> State[Any] | None:
        """Try the step once, as the body of its task.

        If the run hides names, keep an error and raise a redacted one.
        """
        self._hidden_error = None
        try:
            return self._attempt()
        except Exception as error:
            if not self._hides_names:
                raise
            self._hidden_error = error
        # This is raised outside the handler, so that the redacted error has no link to the real one.
        raise redacted_error(self._hidden_error)

    def result(self, wait_for_task: Callable[[], object]) -> T:
        """Return the step's value once its task has ended, or raise the step's own error."""
        try:
            wait_for_task()
        except Exception:
            if self._hidden_error is None:
                raise
        if self._hidden_error:
            raise self._hidden_error
        return self._attempts.value

    def _attempt(self) -> State[Any] | None:
        """Try the step once, and raise a transient failure for Prefect to retry.

        Return None on success, or a Cancelled state if the run has stopped.
        """
        try:
            # `run_once` pauses before a retry itself, since a cancellation cannot cut Prefect's own pause short.
            self._attempts.run_once()
        except CancelledError:
            return Cancelled(message="The run stopped first.")
        except TransientError as error:
            if not self._attempts.is_spent:
                raise
            # The last error must not be transient, or a step around this one would start the retries again.
            tries = len(self._attempts.failures)
            raise NraError(f"{error} Gave up after {tries} tries. Finished work is kept.") from error
        return None


def _shown_name(label: str) -> str:
    """Return what Prefect's pages call a step: its label, or only its verb and a number if the run hides names."""
    return f"{label.split()[0]} {next(_task_numbers)}" if HIDES_NAMES.get() else printable(label)


def _follow(steps: SharedSteps, name: str) -> State[Any]:
    """Be the task that some quick steps share. Prefect shows it under `name`."""
    return Completed(message=f"{counted(steps.follow(), 'step')} ended well.")


def _try_once(step: _Step[Any]) -> State[Any] | None:
    """Try a step once. This is the function that every Prefect task of ours wraps."""
    return step.try_once()


def _is_transient(task: Any, task_run: Any, state: State[Any]) -> bool:
    """Tell Prefect whether to retry a task that has failed: only after a transient error."""
    return isinstance(state.data, TransientError)


def _run_name(parameters: dict[str, Any]) -> str:
    """Return the name that Prefect shows for a step's task run."""
    return str(parameters["step"].name)


@cache
def _task(name: str, retries: int) -> Task[[_Step[Any]], State[Any] | None]:
    """Return the Prefect task for steps of this name.

    Prefect caches and stores nothing, since receipts say what is done.
    """
    return task(
        name=name,
        task_run_name=cast(Any, _run_name),
        retries=retries,
        retry_condition_fn=_is_transient,
        cache_policy=NO_CACHE,
        persist_result=False,
        log_prints=False,
    )(_try_once)


@cache
def _shared_task(name: str) -> Task[[SharedSteps, str], State[Any]]:
    """Return the Prefect task that quick steps of this name share."""
    as_task = task(name=name, task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False, log_prints=False)
    return as_task(_follow)


def run_step(label: str, step: Callable[[], T], *, first_contact: bool = False) -> T:
    """Run `step` in this thread as a Prefect task, with retries, and return its value.

    The label's first word names the task, and must be a fixed word. `first_contact` marks a run's first calls to a
    server, which get fewer retries when a user is waiting at the command line.
    """
    delays = retry_delays()
    if first_contact and not is_served():
        delays = delays[:_FIRST_CONTACT_RETRIES]
    tracked = _Step(label, step, delays, threading.Event())
    return tracked.result(partial(tracked.task, tracked))


class _StepFuture(Future[T]):
    """The future of a step over all its tries. The first try starts at once, so Prefect never holds a worker up."""

    def __init__(self, start: Callable[[], Future[T]]) -> None:
        super().__init__()
        self._start = start
        self._current_try = self.first_try = start()
        self._tried = False
        self.given_up = threading.Event()

    def attempt(self) -> T:
        """Wait for one try and return its result.

        The first call waits for the try under way, and later ones start another.
        """
        if self._tried:
            self._current_try = self._start()
        self._tried = True
        ended = threading.Event()
        self._current_try.add_done_callback(lambda _: ended.set())
        while not ended.wait(0.5):
            if self.given_up.is_set():
                raise CancelledError
        return self._current_try.result()

    def cancel(self) -> bool:
        """Cancel the step and its retries, and return whether that worked. It does not while a worker runs the step."""
        if not self._current_try.cancel() and not self._current_try.done():
            return False
        self.given_up.set()
        cancelled = super().cancel()
        if cancelled:
            with suppress(RuntimeError):
                # `cancel` alone does not wake `concurrent.futures.wait`.
                self.set_running_or_notify_cancel()
        return cancelled


class TaskExecutor:
    """An Executor that records each step as a task of the current flow run, and has `workers` run it."""

    def __init__(self, workers: Executor) -> None:
        self._executor = workers
        self._delays = retry_delays()
        self._unfinished: set[_StepFuture[Any]] = set()
        self._allowance = TaskAllowance()
        # The latest shared task of each verb, and all the shared tasks that are running.
        self._latest_shared: dict[str, SharedSteps] = {}
        self._running_shared: dict[SharedSteps, PrefectFuture[Any]] = {}

    @property
    def workers(self) -> int:
        return self._executor.workers

    @property
    def is_local(self) -> bool:
        return self._executor.is_local

    def compute(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._submit(label, partial(self._executor.compute, label, step, *arguments))

    def transfer(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._submit(label, partial(self._executor.transfer, label, step, *arguments))

    def close(self) -> None:
        """End the tasks that are still waiting, so that the flow can end."""
        for future in self._unfinished.copy():
            future.cancel()
            future.given_up.set()
        for shared, task_future in self._running_shared.copy().items():
            shared.stop()
            task_future.wait()

    def _submit(self, label: str, start: Callable[[], Future[T]]) -> Future[T]:
        """Start a step on the workers, have a Prefect task record it, and return its future."""
        future = _StepFuture(start)
        self._unfinished.add(future)
        if self._allowance.take():
            self._give_own_task(label, future)
        else:
            self._share_a_task(label, future)
        return future

    def _share_a_task(self, label: str, future: _StepFuture[Any]) -> None:
        """Add a step to the latest shared task of its verb, or to a new one if that takes no more."""

        def succeed(value: Any) -> None:
            self._unfinished.discard(future)
            with suppress(InvalidStateError):
                future.set_result(value)

        def leave() -> None:
            # This may run on any thread, and a task needs the flow's context.
            if not future.given_up.is_set():
                context.run(self._give_own_task, label, future)

        context = copy_context()
        verb = label.split()[0]
        latest = self._latest_shared.get(verb)
        if latest and latest.add(future.first_try, succeed, leave):
            return
        shared = self._latest_shared[verb] = SharedSteps()
        shared.add(future.first_try, succeed, leave)
        self._running_shared[shared] = _shared_task(verb).submit(shared, f"{_shown_name(label)}, and later steps")

        def forget(_: PrefectFuture[Any]) -> None:
            del self._running_shared[shared]

        self._running_shared[shared].add_done_callback(forget)

    def _give_own_task(self, label: str, future: _StepFuture[Any]) -> None:
        """Submit a Prefect task that awaits a step and retries it, and then settles its future."""
        step = _Step(label, future.attempt, self._delays, future.given_up)

        def settle(task_future: PrefectFuture[Any]) -> None:
            """Give the step's future its value or its error, once the Prefect task has ended."""
            self._unfinished.discard(future)
            with suppress(InvalidStateError):
                try:
                    future.set_result(step.result(task_future.result))
                except BaseException as error:
                    future.set_exception(error)

        step.task.submit(step).add_done_callback(settle)
