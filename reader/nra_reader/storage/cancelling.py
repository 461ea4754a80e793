"""Cancelling the remote reads of other threads, such as a loader's read-ahead when its loop has ended."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

_thread = threading.local()


class Canceller:
    """Lets one thread cancel the remote reads of the threads that have called `cover_this_thread`."""

    def __init__(self) -> None:
        self._cancelled = False
        self._futures: set[Future[Any]] = set()

    def cover_this_thread(self) -> None:
        """Make this thread's remote reads subject to `cancel`."""
        _thread.canceller = self

    def cancel(self) -> None:
        """Make every remote read of a covered thread, whether under way or still to come, raise CancelledError."""
        self._cancelled = True
        for future in list(self._futures):
            future.cancel()

    @contextmanager
    def covering(self, future: Future[Any]) -> Iterator[None]:
        """Let `cancel` cancel this future while the block waits for it. Leaving the block cancels it in any case."""
        self._futures.add(future)
        try:
            if self._cancelled:
                future.cancel()
            yield
        finally:
            self._futures.discard(future)
            # If the wait ended in an exception, such as Ctrl-C, the requests must stop too.
            future.cancel()


def this_threads_canceller() -> Canceller:
    """Return the Canceller that covers this thread, or else a new one that nobody else can reach."""
    return getattr(_thread, "canceller", None) or Canceller()
