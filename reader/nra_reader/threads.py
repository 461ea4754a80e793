"""Running work on several cores. Threads help because the native libraries release the interpreter's lock (GIL)."""

import gc
import math
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, TypeVar

from nra_reader import cgroups

T = TypeVar("T")
R = TypeVar("R")
# More threads than this only queue for the GIL.
MAX_THREADS = 8


def usable_cores() -> int:
    """Return how many cores this process can keep busy: those it may run on, within its container's CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = cgroups.cpu_limit()
    if limit is None:
        return cores
    return min(cores, math.ceil(limit))


def usable_threads() -> int:
    """Return how many threads are worth starting for work that keeps the CPU busy."""
    return min(usable_cores(), MAX_THREADS)


def tune_interpreter() -> None:
    """Tune the garbage collector and thread switching. Call this only in our own process, never in a caller's."""
    # Our many small records hold no cycles, and the collector's search for cycles is slow.
    gc.set_threshold(200_000, 20, 20)
    # By default, a thread that returns from native code waits 5 ms for a thread that runs Python.
    sys.setswitchinterval(0.0002)


def map_ahead(work: Callable[[T], R], items: Iterable[T], threads: int, ahead: int = 0) -> Iterator[R]:
    """Yield `work(item)` for each item, in order, computed on `threads` threads.

    Unlike `Executor.map`, this starts only about `threads + ahead` items beyond those that were yielded, so that memory
    is bounded and an error ends the work soon.
    """
    with ThreadPoolExecutor(threads) as pool:
        futures: deque[Future[R]] = deque()
        for item in items:
            futures.append(pool.submit(work, item))
            if len(futures) > threads + ahead:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def can_fork() -> bool:
    """Return whether forking is safe, which it is if this process has only one thread.

    The threads of native libraries count. On a system that does not list threads, the answer is False.
    """
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def map_forked(work: Callable[[T], R], items: Sequence[T], processes: int) -> Iterator[R]:
    """Yield `work(item)` for each item, in order, computed in forked processes, or on threads if forking is unsafe.

    The items are dealt to the children in turn. If a child could not be started, or has ended early, this process does
    its items, and so raises any error itself.
    """
    if processes < 2 or not can_fork():
        yield from map_ahead(work, items, processes)
        return
    with ExitStack() as children:
        pipes: list[BinaryIO] = []
        with suppress(OSError):
            for number in range(processes):
                lazy_results = map(work, items[number::processes])
                pipes.append(children.enter_context(_forked(lazy_results, pipes)))
        for number, item in enumerate(items):
            try:
                result = pickle.load(pipes[number % processes])
            except (EOFError, IndexError, pickle.UnpicklingError):
                result = work(item)
            yield result


@contextmanager
def _forked(results: Iterator[object], other_pipes: list[BinaryIO]) -> Iterator[BinaryIO]:
    """Fork a child that runs through `results`, and yield the pipe to which it writes each of them as a pickle.

    The child ends at its first error, or at its next write once nobody reads. It closes its copies of `other_pipes`,
    which would otherwise keep the earlier children from noticing that nobody reads.
    """
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as incoming:
        with open(write_end, "wb") as outgoing:
            child = os.fork()
            if child == 0:
                try:
                    for pipe in (incoming, *other_pipes):
                        pipe.close()
                    for result in results:
                        pickle.dump(result, outgoing)
                        outgoing.flush()
                finally:
                    os._exit(0)
        try:
            yield incoming
        finally:
            incoming.close()
            with suppress(ChildProcessError):
                os.waitpid(child, 0)


class ProcessSetting:
    """A change to the whole process, in force while any thread is in a `with` block of it, and then undone."""

    def __init__(self, apply: Callable[[], Callable[[], object]]) -> None:
        """Take `apply`, a function that makes the change and returns the function that undoes it."""
        self._apply = apply
        self._users = 0
        self._lock = threading.Lock()
        # A fork while another thread holds the lock would leave it held for ever in the child.
        os.register_at_fork(
            before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._lock.release
        )

    def __enter__(self) -> None:
        """Make the change, unless another `with` block has it in force already."""
        with self._lock:
            if not self._users:
                self._undo = self._apply()
            self._users += 1

    def __exit__(self, *error: object) -> None:
        """Undo the change if this was the last `with` block that needed it."""
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo()
