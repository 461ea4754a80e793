"""Which steps get a Prefect task of their own, and the one task that stands for many quick steps.

A task costs the coordinator and Prefect's server more than a small shard costs its worker. So when steps start faster
than anyone could follow them, they share a task. A step that fails or takes long still gets its own.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

# A build's first steps all get tasks of their own, and after those this many a second do.
_FIRST_OWN_TASKS = 50
_OWN_TASKS_A_SECOND = 2
# A shared task takes in the steps that start within this time. One that runs as long again leaves for its own task.
_SHARING_SECONDS = 5.0


class TaskAllowance:
    """A token bucket of the tasks that single steps may have."""

    def __init__(self) -> None:
        self._tokens: float = _FIRST_OWN_TASKS
        self._filled_at = time.monotonic()

    def take(self) -> bool:
        """Return whether a step that starts now may have a task of its own."""
        now = time.monotonic()
        self._tokens = min(self._tokens + (now - self._filled_at) * _OWN_TASKS_A_SECOND, _FIRST_OWN_TASKS)
        self._filled_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class SharedSteps:
    """The steps that one task stands for. Each has started its first try on a worker already."""

    def __init__(self) -> None:
        # This condition guards the attributes below it.
        self._changed = threading.Condition()
        # For each first try that is under way, the function that gives its step a task of its own.
        self._running: dict[Future[Any], Callable[[], None]] = {}
        self._succeeded = 0
        self._is_open = True
        self._is_stopped = False

    def add(self, first_try: Future[Any], succeed: Callable[[Any], None], leave: Callable[[], None]) -> bool:
        """Take in a step and return True, or return False if this task takes no more.

        Exactly one of the functions is called later: `succeed` with the first try's result, or else `leave`.
        """

        def settle(_: Future[Any]) -> None:
            has_succeeded = not first_try.cancelled() and first_try.exception() is None
            with self._changed:
                if self._running.pop(first_try, None) is None:
                    return
                self._succeeded += has_succeeded
                if not self._running:
                    self._changed.notify()
            if has_succeeded:
                succeed(first_try.result())
            else:
                leave()

        with self._changed:
            if not self._is_open:
                return False
            self._running[first_try] = leave
        first_try.add_done_callback(settle)
        return True

    def follow(self) -> int:
        """Be the task's body: take in steps for a while, and wait for them. Return how many succeeded here."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_stopped, _SHARING_SECONDS)
            self._is_open = False
            self._changed.wait_for(lambda: self._is_stopped or not self._running, _SHARING_SECONDS)
            slow_steps = list(self._running.values())
            self._running.clear()
        for leave in slow_steps:
            leave()
        return self._succeeded

    def stop(self) -> None:
        """Make the task end now."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify()
