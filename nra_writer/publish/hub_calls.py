"""Calling the Hub: what each failure of its client means, and how long to go on trying."""

import logging
import random
import re
from collections.abc import Callable, Iterator
from time import sleep
from typing import TypeVar
from urllib.parse import urlsplit

import httpx2
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalTokenNotFoundError, OfflineModeIsEnabled

from nra_writer.errors import NraError, PublishError, TransientError, UsageError, explain_os_error
from nra_writer.storage import settings
from nra_writer.storage.hub_timeouts import limit_silence

T = TypeVar("T")
_log = logging.getLogger(__name__)

_LONGEST_BACK_OFF = 10
_MAX_CONFLICTS = 40
# The limit on commits lifts after an hour, whatever the reply's headers say of the limit on requests.
_MAX_RATE_LIMITED_SECONDS = 2 * 3600
_QUOTA = re.compile(r"storage (limit|quota|space)|exceeded .{0,40}storage|out of storage", re.IGNORECASE)
TOKEN_ADVICE = "Set HF_TOKEN to a token with write access to it, or run `hf auth login`."


class Patience:
    """The failures of one piece of work."""

    def __init__(self, address: str, doing: str) -> None:
        self._failed = f"{address}: cannot {doing}"
        self._faults = self._conflicts = self._limits = 0
        self._limited_seconds = 0.0

    def wait_or_raise(self, error: Exception) -> None:
        """Returns when it is time to try again."""
        if isinstance(error, NraError):
            raise error
        refusal = next((cause for cause in _causes(error) if isinstance(cause, HfHubHTTPError)), None)
        said = _what_was_said(refusal or list(_causes(error))[-1])
        status = _status(refusal, said)
        if status == 429:
            self._limits += 1
            wait = (refusal and _asked_wait(refusal.response)) or min(300, 5 * 2**self._limits)
            self._limited_seconds += wait
            spent = self._limited_seconds > _MAX_RATE_LIMITED_SECONDS
        elif status in (409, 412):
            # Another commit came first. The jitter keeps two publishers from meeting again.
            self._conflicts += 1
            wait, spent = random.uniform(0, min(5, 0.2 * self._conflicts)), self._conflicts > _MAX_CONFLICTS
        elif permanent := self._permanent(error, status, said):
            raise permanent from None
        else:
            self._faults += 1
            wait, spent = min(_LONGEST_BACK_OFF, 2 ** (self._faults - 1)), self._faults > settings.retries()
        if spent:
            raise TransientError(f"{self._failed} ({said}). Run it again later: finished work is kept.") from None
        _log.log(logging.INFO if wait < 5 else logging.WARNING, "%s (%s). Waiting %.0f s.", self._failed, said, wait)
        sleep(wait)

    def _permanent(self, error: Exception, status: int | None, said: str) -> NraError | None:
        cause = list(_causes(error))[-1]
        if status in (402, 507) or _QUOTA.search(said):
            return PublishError(
                f"{self._failed}: the account is out of storage ({said}). Free some, remembering that replaced files "
                "count while history holds them, or raise the limit. Then run it again: finished work is kept."
            )
        if isinstance(error, ValueError) and str(error).startswith("Invalid metadata"):
            return PublishError(f"{self._failed}: {_what_was_said(error)}. Correct the YAML at the top of that file.")
        if status == 403 and not any(isinstance(inner, HfHubHTTPError) for inner in _causes(error)):
            # Xet drops the Hub's reason, and both have this status.
            return PublishError(
                f"{self._failed} ({said}). The account is out of storage, or the token may not write: with "
                "HF_HUB_DISABLE_XET=1 the Hub says which. Finished work is kept."
            )
        if status in (401, 403, 404) or isinstance(error, LocalTokenNotFoundError):
            return PublishError(f"{self._failed} ({said}). Check the repo's name. {TOKEN_ADVICE}")
        if (status and 400 <= status < 500 and status != 408) or said.startswith("LFS batch API returned errors"):
            return PublishError(f"{self._failed}: the Hub refused ({said}).")
        if isinstance(cause, OfflineModeIsEnabled):
            return PublishError(f"{self._failed}: HF_HUB_OFFLINE is set. Unset it, or publish to a folder.")
        if isinstance(error, HFValidationError):
            return UsageError(f"{self._failed}: {said}.")
        if isinstance(cause, httpx2.LocalProtocolError | UnicodeEncodeError):
            return PublishError(f"{self._failed}: the token holds a character that none has. {TOKEN_ADVICE}")
        if isinstance(cause, OSError) and cause.filename:
            return explain_os_error(cause)
        return None


def patiently(address: str, doing: str, call: Callable[[], T]) -> T:
    """`call` is the client's work alone, and is safe to repeat. A reply that it cannot parse counts as a fault."""
    patience = Patience(address, doing)
    while True:
        try:
            limit_silence()
            return call()
        except Exception as error:
            patience.wait_or_raise(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # Below these lie the transport's own errors, which say no more.
        error = None if isinstance(error, httpx2.HTTPError) else error.__cause__


def _status(refusal: HfHubHTTPError | None, said: str) -> int | None:
    if refusal is None:
        # Xet's errors are plain ones, with the status in their text.
        match = re.search(r"\b(40[1-4]|429) (Unauthorized|Payment Required|Forbidden|Not Found|Too Many)", said)
        return int(match[1]) if match else None
    status, url = refusal.response.status_code, refusal.response.url
    on_the_hub = url.netloc.decode() == urlsplit(constants.ENDPOINT).netloc
    # A signed URL that is refused has expired, and the next try gets a new one.
    return status if status == 429 or (on_the_hub and b"Signature" not in url.query) else None


def _asked_wait(response: httpx2.Response) -> int | None:
    match = re.search(r"\bt\s*=\s*(\d{1,9})", response.headers.get("RateLimit", ""))
    match = match or re.fullmatch(r"\s*(\d{1,9})\s*", response.headers.get("Retry-After", ""))
    return int(match[1]) + 1 if match else None


def _what_was_said(error: BaseException) -> str:
    """One line, without a URL's query, which may be a signature, and without a token."""
    if isinstance(error, HfHubHTTPError):
        text = f"{error.response.status_code} {error.server_message or error.response.reason_phrase}"
    else:
        text = str(error) or type(error).__name__
    text = re.sub(r"(https?://)(?:[^\s/@]*@)?([^\s?]*)\S*", r"\1\2", text)
    return " ".join(re.sub(r"\bhf_[A-Za-z0-9]{8,}|Bearer \S+", "[token]", text).split())[:400].rstrip(".")
