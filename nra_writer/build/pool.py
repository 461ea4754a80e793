"""Running steps on this machine: computing ones in processes, transfers in threads."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from nra_writer.archive.keys import Key
from nra_writer.build.plan import hold_key
from nra_writer.errors import BuildError, TransientError
from nra_writer.threads import tune_interpreter, usable_cores

T = TypeVar("T")
_TRANSFERS_AT_ONCE = 6
_TRIES_AFTER_A_DEAD_WORKER = 3


class LocalScheduler:
    """`key` reaches the workers through a pipe. Without it they look the key up themselves."""

    def __init__(self, workers: int | None = None, key: Key | None = None, *, in_process: bool = False) -> None:
        self.workers = workers or usable_cores()
        self._key, self._in_process = key, in_process
        self._lock = threading.RLock()
        self._closed = False
        self._pool: Any = None
        self._transfers = threading.Semaphore(_TRANSFERS_AT_ONCE)
        hold_key(key)

    def __enter__(self) -> "LocalScheduler":
        with self._lock:
            self._pool = self._pool or self._start_pool()
        return self

    def __exit__(self, error: object, *details: object) -> None:
        with self._lock:
            self._closed, pool = True, self._pool
        if pool is None:
            return
        if error:
            # Steps are safe to repeat, so there is nothing to wait for.
            for process in list((getattr(pool, "_processes", None) or {}).values()):
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
        pool.shutdown(wait=True)

    def compute(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        outer: Future[T] = Future()
        self._submit(outer, label, partial(step, *arguments), _TRIES_AFTER_A_DEAD_WORKER)
        return outer

    def transfer(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            with self._transfers:
                if not self._closed and future.set_running_or_notify_cancel():
                    try:
                        future.set_result(step(*arguments))
                    except BaseException as error:
                        future.set_exception(error)

        # A daemon, since an executor's thread would keep a failed build alive until its download had ended.
        threading.Thread(target=run, name=label, daemon=True).start()
        return future

    def _submit(self, outer: Future[T], label: str, call: Callable[[], T], tries: int) -> None:
        def ended(inner: Future[T]) -> None:
            error = None if inner.cancelled() else inner.exception()
            if isinstance(error, BrokenExecutor) and tries > 1 and not self._closed and not outer.cancelled():
                # Not in this thread: it belongs to the broken pool, which may hold its own lock.
                threading.Thread(target=self._try_again, args=(pool, outer, label, call, tries - 1)).start()
            elif outer.set_running_or_notify_cancel():
                if isinstance(error, BrokenExecutor) or inner.cancelled():
                    outer.set_exception(_died(label))
                elif error:
                    outer.set_exception(error)
                else:
                    outer.set_result(inner.result())

        with self._lock:
            if self._closed:
                outer.cancel()
                return
            pool = self._pool = self._pool or self._start_pool()
            try:
                inner = pool.submit(call)
            except BrokenExecutor as broken:
                inner = Future()
                inner.set_exception(broken)
        inner.add_done_callback(ended)

    def _try_again(self, broken: object, outer: Future[T], label: str, call: Callable[[], T], tries: int) -> None:
        with self._lock:
            if self._pool is broken:
                self._pool = None
            self._submit(outer, label, call, tries)

    def _start_pool(self) -> Any:
        if self._in_process:
            return ThreadPoolExecutor(1)
        options: dict[str, Any] = {"initializer": _start_worker, "initargs": (os.getpid(), self._key)}
        # Before 3.11.5, the standard pool can hang when its workers are killed.
        if _has_one_thread() and sys.version_info >= (3, 11, 5):
            # A fork starts in a millisecond, with everything imported. All workers are forked at the first call.
            pool = ProcessPoolExecutor(self.workers, multiprocessing.get_context("fork"), **options)
            pool.submit(int)
            return pool
        # Unlike spawn, loky does not run the caller's script again.
        import loky

        return loky.ProcessPoolExecutor(self.workers, **options)


class RetryingScheduler(LocalScheduler):
    """For `pack`, which has no Prefect to try a transfer again."""

    _WAITS = (1, 4, 15, 60)

    def transfer(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        def patiently() -> T:
            for seconds in self._WAITS:
                with suppress(TransientError):
                    return step(*arguments)
                time.sleep(seconds)
            return step(*arguments)

        return super().transfer(label, patiently)


def _died(label: str) -> BuildError:
    return BuildError(
        f"A worker process died {_TRIES_AFTER_A_DEAD_WORKER} times at or beside the step `{label}`. If memory ran "
        "out, lower --workers. Otherwise a file there crashes its decoder: find it with --workers 1, or use --check "
        "header. The finished work is kept."
    )


def _has_one_thread() -> bool:
    """Threads of native libraries count too. Where the system does not say, forking is not safe anyway."""
    try:
        return len(os.listdir("/proc/self/task")) == 1 and not multiprocessing.current_process().daemon
    except OSError:
        return False


def _start_worker(parent: int, key: Key | None) -> None:
    def end_with_the_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tune_interpreter()
    hold_key(key)
    threading.Thread(target=end_with_the_parent, daemon=True).start()
