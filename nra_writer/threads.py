"""Getting the most from the cores. Threads help because the native libraries let go of the interpreter."""

import gc
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
# Past this, the threads only queue for the interpreter.
MAX_THREADS = 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_threads() -> int:
    return min(usable_cores(), MAX_THREADS)


def tune_interpreter() -> None:
    """Only for a process of our own."""
    # Our many small records hold no cycles, and looking for some is slow.
    gc.set_threshold(200_000, 20, 20)
    # A thread that returns from native code would wait 5 ms for one that runs Python.
    sys.setswitchinterval(0.0002)


def map_ahead(work: Callable[[T], R], items: Iterable[T], threads: int, ahead: int = 0) -> Iterator[R]:
    """Like `Executor.map`, but only a few items ahead, so that memory is bounded and an error ends it soon."""
    with ThreadPoolExecutor(threads) as pool:
        started: deque[Future[R]] = deque()
        for item in items:
            started.append(pool.submit(work, item))
            if len(started) > threads + ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
