"""Which failures are worth another try, and how long to wait first."""

import asyncio
import random
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from nra_writer.errors import StorageError, TransientError
from nra_writer.units import counted, format_duration

T = TypeVar("T")

FIRST_WAIT = 0.25
LONGEST_WAIT = 20.0
# The Hub's window is five minutes. A server that asks for far more is as good as down.
LONGEST_TOLD_WAIT = 900.0
# A server that has never answered is more likely misspelt than restarting.
RETRIES_BEFORE_CONTACT = 2

# The user's own seeded generator must not move because a server stumbled.
jitter = random.SystemRandom().uniform


class UnavailableError(StorageError, TransientError):
    """A server kept failing in a way that may pass."""


class Setback(Exception):
    """One failed try. `cause` finishes the sentence "the server ..."."""

    def __init__(self, cause: str, *, told_wait: float = 0, unreachable: bool = False) -> None:
        self.cause, self.told_wait, self.unreachable = cause, told_wait, unreachable


def is_passing(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505))


def told_wait(status: int, headers: Mapping[str, str]) -> float:
    """The seconds that a server asks for, or 0."""
    # The Hub sends RateLimit with every answer; only a 429 makes it an order.
    policies = headers.get("RateLimit", "").split(",") if status == 429 else []
    spent = [policy for policy in policies if re.search(r"\br\s*=\s*0\b", policy)]
    if waits := re.findall(r"\bt\s*=\s*(\d+)", ",".join(spent or policies)):
        return max(map(float, waits))
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    with suppress(ValueError, OverflowError):
        # By the server's own clock, which need not agree with ours.
        now = parsedate_to_datetime(headers["Date"]).timestamp() if "Date" in headers else time.time()
        return max(0, parsedate_to_datetime(after).timestamp() - now)
    return 0


async def retrying(attempt: Callable[[], Awaitable[T]], retries: int, *, contacted: bool, where: str) -> T:
    tries = 0
    while True:
        try:
            return await attempt()
        except Setback as setback:
            tries += 1
            if setback.told_wait > LONGEST_TOLD_WAIT:
                raise UnavailableError(
                    f"{where}: the server {setback.cause} and asks for a wait of "
                    f"{format_duration(setback.told_wait)}. Try again after that."
                ) from None
            if setback.unreachable and not contacted and tries > min(retries, RETRIES_BEFORE_CONTACT):
                raise UnavailableError(
                    f"{where}: the server {setback.cause}. Check the address, the network and the proxy settings."
                ) from None
            if tries > retries:
                raise UnavailableError(
                    f"{where}: the server {setback.cause}; gave up after {counted(tries, 'attempt')}. "
                    "Try again later, or raise NRA_RETRIES to sit out longer outages."
                ) from None
            wait = setback.told_wait + min(LONGEST_WAIT, FIRST_WAIT * 2 ** min(tries - 1, 30)) * jitter(0.5, 1)
        await asyncio.sleep(wait)
