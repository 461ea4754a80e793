"""Calling the Hub: what each failure of its client means, and how long to go on trying."""

import logging
import re
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

import httpx2
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalTokenNotFoundError, OfflineModeIsEnabled

from nra_reader.errors import NraError, PublishError, TransientError, UsageError, explain_os_error
from nra_reader.storage.addresses import HubAddress
from nra_reader.storage.http import settings
from nra_reader.storage.hub.errors import hub_error
from nra_reader.storage.retry import RetryableError, RetryPolicy, jitter, retry_after, with_retries
from nra_writer.net.hub import causes, without_secrets
from nra_writer.net.hub_timeouts import limit_silence

T = TypeVar("T")
_log = logging.getLogger(__name__)

_MAX_CONFLICTS = 40
# The limit on commits lifts after an hour, whatever the reply's headers say of the limit on requests.
_MAX_RATE_LIMITED_SECONDS = 2 * 3600
_QUOTA = re.compile(r"storage (limit|quota|space)|exceeded .{0,40}storage|out of storage", re.IGNORECASE)
TOKEN_ADVICE = "Set HF_TOKEN to a token with write access to it, or run `hf auth login`."


class PublishRetries(RetryPolicy):
    """The retry policy for one call to the Hub. Rate limits and commit conflicts have long budgets of their own."""

    def __init__(self, repo_id: str, doing: str) -> None:
        self._repo = HubAddress("dataset", repo_id, None, "")
        super().__init__(f"{self._repo}: cannot {doing}", settings.retries(), contacted=True)
        self._conflicts = 0
        self._rate_limits = 0
        self._limited_seconds = 0.0

    def wait_after(self, failure: RetryableError) -> float:
        """Log a failure, and return how many seconds to wait before the retry. Raise once a budget is spent."""
        if failure.status == 429:
            self._rate_limits += 1
            wait = failure.retry_after + 1 if failure.retry_after else min(300, 5 * 2**self._rate_limits)
            self._limited_seconds += wait
        elif failure.status in (409, 412):
            # Another commit came first. The jitter keeps two publishers from meeting again.
            self._conflicts += 1
            wait = jitter(0, min(5, 0.2 * self._conflicts))
        else:
            wait = super().wait_after(failure)
        message = f"{self.where}: the server {failure.cause}"
        if self._limited_seconds > _MAX_RATE_LIMITED_SECONDS or self._conflicts > _MAX_CONFLICTS:
            raise TransientError(f"{message}. Run it again later: finished work is kept.") from None
        level = logging.INFO if wait < 5 else logging.WARNING
        _log.log(level, "%s. Waiting %.0f s.", message, wait)
        return wait

    def once(self, call: Callable[[], T]) -> T:
        """Make one try of `call`, and turn whatever the Hub's client raises into one of our errors.

        `call` must be the client's work alone, because an unknown exception, as from a reply that the client cannot
        parse, counts as a passing fault and is retried.
        """
        try:
            limit_silence()
            return call()
        except NraError:
            raise
        except Exception as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> NraError | RetryableError:
        """Return the error to raise for an exception of the Hub's client.

        A known lasting cause gives an error that says what to do. Anything else gives a RetryableError.
        """
        where = self.where
        chain = list(causes(error))
        root_cause = chain[-1]
        reply = next((cause for cause in chain if isinstance(cause, HfHubHTTPError)), None)
        message = without_secrets(reply or root_cause)
        status = _status(reply, message) or 0
        headers = reply.response.headers if reply else {}
        retryable = RetryableError(f"fails ({message})", status=status, retry_after=retry_after(status, headers))
        if status in (409, 412, 429):
            return retryable
        if status in (402, 507) or _QUOTA.search(message):
            return PublishError(
                f"{where}: the account is out of storage ({message}). Free some, remembering that replaced files "
                "count while history holds them, or raise the limit. Then run it again: finished work is kept."
            )
        if isinstance(error, ValueError) and str(error).startswith("Invalid metadata"):
            return PublishError(f"{where}: {without_secrets(error)}. Correct the YAML at the top of that file.")
        if status == 403 and reply is None:
            # Xet drops the Hub's reason, and both a full account and a read-only token give this status.
            return PublishError(
                f"{where} ({message}). The account is out of storage, or the token may not write: with "
                "HF_HUB_DISABLE_XET=1 the Hub says which. Finished work is kept."
            )
        kind, _ = hub_error(self._repo, status, headers)
        if kind != "other" or isinstance(error, LocalTokenNotFoundError):
            return PublishError(f"{where} ({message}). Check the repo's name. {TOKEN_ADVICE}")
        if (400 <= status < 500 and status != 408) or message.startswith("LFS batch API returned errors"):
            return PublishError(f"{where}: the Hub refused ({message}).")
        if isinstance(root_cause, OfflineModeIsEnabled):
            return PublishError(f"{where}: HF_HUB_OFFLINE is set. Unset it, or publish to a folder.")
        if isinstance(error, HFValidationError):
            return UsageError(f"{where}: {message}.")
        if isinstance(root_cause, httpx2.LocalProtocolError | UnicodeEncodeError):
            return PublishError(f"{where}: the token holds a character that none has. {TOKEN_ADVICE}")
        if isinstance(root_cause, OSError) and root_cause.filename:
            return explain_os_error(root_cause)
        return retryable


def call_hub(repo_id: str, doing: str, call: Callable[[], T]) -> T:
    """Return the result of `call` to the Hub's client, with retries, so `call` must be safe to repeat.

    `doing` completes the words "cannot ..." in an error.
    """
    policy = PublishRetries(repo_id, doing)
    return with_retries(lambda: policy.once(call), policy)


def _status(reply: HfHubHTTPError | None, message: str) -> int | None:
    """Return the HTTP status by which to judge a failure, or None if it has none that tells a lasting cause.

    `reply` is the client's HTTP error, if it raised one, and `message` is the failure's text. A refusal of a
    short-lived token or a signed URL gives None, so that it is retried.
    """
    if reply is None:
        # Xet's errors are plain ones, with the status in their text.
        match = re.search(r"\b(40[1-4]|429) (Unauthorized|Payment Required|Forbidden|Not Found|Too Many)", message)
        # Xet's storage takes a short-lived token, which is not the user's, and the next try gets a new one.
        has_expired = match and match[1] == "401" and re.search(r"/v\d+/(xorb|shards|chunks)", message)
        return int(match[1]) if match and not has_expired else None
    status = reply.response.status_code
    url = reply.response.url
    on_the_hub = url.netloc.decode() == urlsplit(constants.ENDPOINT).netloc
    # A signed URL that is refused has expired, and the next try gets a new one.
    return status if status == 429 or (on_the_hub and b"Signature" not in url.query) else None
