"""Which failures are worth another try, and how long to wait first."""

import asyncio
import random
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import sleep
from typing import TypeVar

from nra_reader.errors import StorageError, TransientError
from nra_reader.units import counted, format_duration

T = TypeVar("T")

FIRST_WAIT = 0.25
LONGEST_WAIT = 20.0
# The Hub's rate limit resets after five minutes. A server that asks for far more is as good as down.
MAX_RETRY_AFTER = 900.0
# A server that has never answered is more likely misspelt than restarting.
RETRIES_BEFORE_CONTACT = 2

# The jitter has its own generator, so that a retry does not advance one that the user has seeded.
jitter = random.SystemRandom().uniform


class UnavailableError(StorageError, TransientError):
    """A server kept failing until the retries ran out, though the failure may be temporary."""


class RetryableError(Exception):
    """One try failed, and another may succeed. `cause` finishes the sentence "the server ...".

    `retry_after` is the seconds that the server asked us to wait. `unreachable` means that no HTTP server answered.
    """

    def __init__(self, cause: str, *, status: int = 0, retry_after: float = 0, unreachable: bool = False) -> None:
        self.cause = cause
        self.status = status
        self.retry_after = retry_after
        self.unreachable = unreachable


def raise_if_retryable(status: int, headers: Mapping[str, str]) -> None:
    """Raise RetryableError, with any wait that the server asks for, if this HTTP status is a temporary failure."""
    if is_retryable(status):
        cause = "limits the rate of requests (429)" if status == 429 else f"answers {status}"
        raise RetryableError(cause, status=status, retry_after=retry_after(status, headers))


def is_retryable(status: int) -> bool:
    """Return whether an HTTP status is a temporary failure: a time-out, a rate limit, or most server errors."""
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505))


def retry_after(status: int, headers: Mapping[str, str]) -> float:
    """Return the seconds that a server asks us to wait, in its RateLimit or Retry-After header, or else 0."""
    # The Hub sends RateLimit with every answer; only a 429 makes it an order.
    policies = headers.get("RateLimit", "").split(",") if status == 429 else []
    # In each policy, `r` is the number of requests that remain, and `t` the seconds until it resets.
    exhausted = [policy for policy in policies if re.search(r"\br\s*=\s*0\b", policy)]
    waits = re.findall(r"\bt\s*=\s*(\d+)", ",".join(exhausted or policies))
    if waits:
        return max(map(float, waits))
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    with suppress(ValueError, OverflowError):
        # A date is measured against the server's own clock, which need not agree with ours.
        now = parsedate_to_datetime(headers["Date"]).timestamp() if "Date" in headers else time.time()
        return max(0, parsedate_to_datetime(after).timestamp() - now)
    return 0


class RetryPolicy:
    """Counts the failures of one request, and decides whether to try again and how long to wait.

    `contacted` says that the server has answered before. `progress` returns how far the work has come, such as a
    download's bytes: a try that gets further than any before it starts the count again.
    """

    def __init__(
        self, where: str, retries: int, *, contacted: bool = False, progress: Callable[[], int] = lambda: 0
    ) -> None:
        self.where = where
        self._retries = retries
        self._contacted = contacted
        self._progress = progress
        self._furthest = progress()
        self._tries = 0

    def wait_after(self, failure: RetryableError) -> float:
        """Count a failure, and return the seconds to wait before the next try. Raise UnavailableError to give up.

        The wait is what the server asked for, plus a backoff with jitter that doubles with each try.
        """
        reached = self._progress()
        if reached > self._furthest:
            self._furthest = reached
            self._tries = 0
        self._tries += 1
        self._contacted = self._contacted or not failure.unreachable
        complaint = f"{self.where}: the server {failure.cause}"
        if failure.retry_after > MAX_RETRY_AFTER:
            raise UnavailableError(
                f"{complaint} and asks for a wait of {format_duration(failure.retry_after)}. Try again after that."
            ) from None
        if not self._contacted and self._tries > min(self._retries, RETRIES_BEFORE_CONTACT):
            raise UnavailableError(f"{complaint}. Check the address, the network and the proxy settings.") from None
        if self._tries > self._retries:
            raise UnavailableError(
                f"{complaint}; gave up after {counted(self._tries, 'attempt')}. "
                "Try again later, or raise NRA_RETRIES to sit out longer outages."
            ) from None
        doublings = min(self._tries - 1, 30)
        backoff: float = min(LONGEST_WAIT, FIRST_WAIT * 2**doublings)
        return failure.retry_after + backoff * jitter(0.5, 1)


def with_retries(attempt: Callable[[], T], policy: RetryPolicy) -> T:
    """Return `attempt()`, and call it again after each RetryableError, until `policy` gives up and raises."""
    while True:
        try:
            return attempt()
        except RetryableError as failure:
            sleep(policy.wait_after(failure))


async def with_async_retries(attempt: Callable[[], Awaitable[T]], policy: RetryPolicy) -> T:
    """Return `await attempt()`, and call it again after each RetryableError, until `policy` gives up and raises."""
    while True:
        try:
            return await attempt()
        except RetryableError as failure:
            await asyncio.sleep(policy.wait_after(failure))
