"""Trying a step again after a transient failure."""

import os
import random
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Generic, TypeVar

from nra_reader.errors import TransientError, UsageError, explain_os_error
from nra_reader.units import format_duration

T = TypeVar("T")

_RETRY_DELAYS = "2,10,30,90,300"


def retry_delays() -> tuple[float, ...]:
    """Return the seconds to wait before each retry of a step, from NRA_RETRY_DELAYS or the default."""
    text = os.environ.get("NRA_RETRY_DELAYS", "").strip() or _RETRY_DELAYS
    try:
        delays = tuple(float(part) for part in text.replace(",", " ").split())
    except ValueError:
        delays = ()
    if not 0 < len(delays) <= 50 or not all(0 <= delay <= 86400 for delay in delays):
        raise UsageError(f"NRA_RETRY_DELAYS is {text!r}. Give up to 50 waits in seconds, such as {_RETRY_DELAYS}.")
    return delays


class Attempts(Generic[T]):
    """The tries of one step. Prefect sees only this object, so it neither searches arguments nor keeps results."""

    def __init__(
        self,
        label: str,
        attempt: Callable[[], T],
        delays: Sequence[float],
        stop: threading.Event,
        warn: Callable[[str], object] = lambda text: None,
    ) -> None:
        self.label = label
        self._attempt = attempt
        self._delays = delays
        self._stop = stop
        self._warn = warn
        self.failures: list[TransientError] = []
        self.value: T

    @property
    def is_spent(self) -> bool:
        """Return whether the first try and every retry have failed."""
        return len(self.failures) > len(self._delays)

    def run_once(self) -> None:
        """Try the step once, and keep its result in `value`. A transient failure is recorded and raised.

        A retry first waits for its delay, with some jitter, and raises CancelledError if `stop` is set meanwhile.
        """
        if self.failures:
            delay = self._delays[len(self.failures) - 1] * random.SystemRandom().uniform(1, 1.25)
            self._warn(f"{self.label}: {self.failures[-1]} Trying again in {format_duration(delay)}.")
            if self._stop.wait(delay):
                raise CancelledError
        try:
            self.value = self._attempt()
        except TransientError as error:
            self.failures.append(error)
            raise
        except OSError as error:
            raise explain_os_error(error) from error

    def run(self) -> T:
        """Try the step until it succeeds, and return its result. The last try's transient failure is raised."""
        for _ in self._delays:
            with suppress(TransientError):
                self.run_once()
                return self.value
        self.run_once()
        return self.value
