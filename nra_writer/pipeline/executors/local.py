"""Running steps on this machine: computing ones in processes, transfers in threads."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Future,
    InvalidStateError,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from nra_reader.errors import BuildError, TransientError
from nra_reader.format.keys import Key
from nra_reader.threads import can_fork, tune_interpreter, usable_cores
from nra_writer.held_keys import hold_key
from nra_writer.net import telemetry
from nra_writer.pipeline.executors.retry import Attempts

T = TypeVar("T")
_TRANSFERS_AT_ONCE = 6
_TRIES_AFTER_A_DEAD_WORKER = 3


class _RecordingContext:
    """A multiprocessing context that adds each process that it creates to a list.

    A pool creates its workers through its context, and before Python 3.14 it has no public way to kill them.
    """

    def __init__(self, context: Any, processes: list[BaseProcess]) -> None:
        self._context = context
        self._created = processes

    def Process(self, *arguments: Any, **options: Any) -> BaseProcess:
        process: BaseProcess = self._context.Process(*arguments, **options)
        self._created.append(process)
        return process

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


class LocalExecutor:
    """An Executor that runs computing steps in a pool of processes on this machine, and transfers in threads.

    The encryption `key` reaches the workers through a pipe. Without it they look the key up themselves.
    """

    is_local = True

    def __init__(
        self,
        workers: int | None = None,
        key: Key | None = None,
        *,
        in_process: bool = False,
        delays: Sequence[float] = (),
    ) -> None:
        """`delays` are the pauses before each retry of a transfer.

        They are for `pack`, which has no Prefect to retry.
        """
        self.workers = workers or usable_cores()
        self._key = key
        self._in_process = in_process
        self._delays = delays
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._transfers = threading.Semaphore(_TRANSFERS_AT_ONCE)
        self._pool: Any = None
        self._worker_processes: list[BaseProcess] = []
        self._may_fork = True
        hold_key(key)

    def __enter__(self) -> "LocalExecutor":
        # A forked pool starts here, before this process has threads. Any other pool starts with the first step.
        if self._may_fork and _can_fork_pool():
            self._pool = self._start_pool()
        else:
            self._pool = None
        return self

    def work_in_new_processes(self) -> None:
        """Start the workers as new processes, and never fork them. Call this before entering the executor."""
        self._may_fork = False

    def work_in_process(self) -> None:
        """Run the steps in this process, for a build that is too small to be worth workers.

        Call this before any step.
        """
        if self._pool:
            self._pool.shutdown()
        self._pool = None
        self._worker_processes.clear()
        self._in_process = True

    def __exit__(self, error: object, *details: object) -> None:
        with self._lock:
            self._closed.set()
        if error:
            # Steps are safe to repeat, so there is nothing to wait for.
            self._kill_workers()
        if self._pool:
            self._pool.shutdown(wait=True)
        self._worker_processes.clear()

    def compute(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        """Start a step in a worker process, and try it again if a worker dies."""
        call = partial(step, *arguments)
        delays = (0,) * (_TRIES_AFTER_A_DEAD_WORKER - 1)
        # The first try is queued from this thread, so that steps start in order.
        first_try = [self._submit(call)]

        def attempt() -> T:
            try:
                future = first_try.pop() if first_try else self._submit(call)
                return future.result()
            except BrokenExecutor:
                is_last_try = len(tries.failures) == len(delays)
                if is_last_try:
                    raise _died(label) from None
                raise TransientError() from None

        tries = Attempts(label, attempt, delays, self._closed)
        return _in_thread(label, tries.run)

    def transfer(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        """Start a step in a thread, once one of the few places for transfers is free, and retry transient failures."""

        def attempt() -> T:
            with self._transfers:
                if self._closed.is_set():
                    raise CancelledError
                return step(*arguments)

        return _in_thread(label, Attempts(label, attempt, self._delays, self._closed).run)

    def _kill_workers(self) -> None:
        """Kill the pool's processes. One that has ended is skipped, since another process may have its id by now."""
        for process in self._worker_processes.copy():
            if process.pid and process.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)

    def _submit(self, call: Callable[[], T]) -> Future[T]:
        """Queue `call` on the pool. A new pool is started if there is none, or if a dead worker has broken it."""
        with self._lock:
            if self._closed.is_set():
                raise CancelledError
            self._pool = self._pool or self._start_pool()
            try:
                future: Future[T] = self._pool.submit(call)
            except BrokenExecutor:
                self._pool = self._start_pool()
                future = self._pool.submit(call)
        return future

    def _start_pool(self) -> Any:
        """Return a new pool of forked workers, or of new processes if forking is unsafe.

        If the steps run in this process, the pool is one thread.
        """
        if self._in_process:
            return ThreadPoolExecutor(1)
        self._worker_processes = []
        options: dict[str, Any] = {"initializer": _start_worker, "initargs": (os.getpid(), self._key)}
        if self._may_fork and _can_fork_pool():
            # A fork starts in a millisecond, with everything imported.
            context: Any = _RecordingContext(multiprocessing.get_context("fork"), self._worker_processes)
            pool = ProcessPoolExecutor(self.workers, context, **options)
            # The pool forks all its workers at its first call, so a call that does nothing makes it fork them here.
            pool.submit(_do_nothing)
            return pool
        # Unlike spawn, loky does not run the caller's script again.
        import loky
        from loky.backend import get_context

        context = _RecordingContext(get_context(), self._worker_processes)
        return loky.ProcessPoolExecutor(self.workers, context=context, **options)


def _do_nothing() -> None:
    pass


def _can_fork_pool() -> bool:
    """Return whether this process can safely fork a pool of workers at this moment."""
    # Before 3.11.5, the standard pool can hang when its workers are killed.
    return can_fork() and not multiprocessing.current_process().daemon and sys.version_info >= (3, 11, 5)


def _in_thread(label: str, call: Callable[[], T]) -> Future[T]:
    """Run `call` in a new thread, and return its future. That stays pending until the end, so it can be cancelled."""
    future: Future[T] = Future()

    def run() -> None:
        with suppress(InvalidStateError):
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    # The thread is a daemon, since a pool's thread would keep a failed build alive until its download had ended.
    threading.Thread(target=run, name=label, daemon=True).start()
    return future


def _died(label: str) -> BuildError:
    """Return the error for a step whose worker process died at every try."""
    return BuildError(
        f"A worker process died {_TRIES_AFTER_A_DEAD_WORKER} times at or beside the step `{label}`. If memory ran "
        "out, lower --workers. Otherwise a file there crashes its decoder: find it with --workers 1, or use --check "
        "header. The finished work is kept."
    )


def _start_worker(parent: int, key: Key | None) -> None:
    """Prepare a new worker process to ignore Ctrl-C, to hold the encryption key, and to end with its parent."""

    def end_with_the_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    telemetry.turn_off()
    tune_interpreter()
    hold_key(key)
    threading.Thread(target=end_with_the_parent, daemon=True).start()
