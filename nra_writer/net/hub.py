"""Calls to `huggingface_hub` and `datasets`, retried and explained like any other request."""

import json
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import httpx2
from huggingface_hub import errors

from nra_reader.errors import NraError, SourceError, UsageError
from nra_reader.storage.addresses import HubAddress
from nra_reader.storage.hub.environment import find_token
from nra_reader.storage.retry import RetryableError, raise_if_retryable
from nra_writer.net.hub_timeouts import limit_silence
from nra_writer.net.web import error_from_response, fetch_with_retries

T = TypeVar("T")


def ask_hub(call: Callable[[], T], about: HubAddress) -> T:
    """Return `call()`, a call to the Hub's libraries about the repo `about`, with time-outs and retries.

    A failure of the network or a refusal by the Hub becomes one of our errors. Any other error is raised as it is.
    """

    def attempt() -> T:
        """Make the call once, and translate the first cause of a failure that is known here."""
        limit_silence()
        try:
            return call()
        except (NraError, RetryableError):
            raise
        except Exception as error:
            for cause in causes(error):
                if isinstance(cause, errors.HfHubHTTPError):
                    raise_if_retryable(cause.response.status_code, cause.response.headers)
                    raise error_from_response(str(about), cause.response.status_code, cause.response.headers) from None
                if isinstance(cause, httpx2.RequestError):
                    unreachable = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
                    raise RetryableError(f"fails ({without_secrets(cause)})", unreachable=unreachable) from None
                if isinstance(cause, json.JSONDecodeError | errors.FileMetadataError):
                    raise RetryableError("does not answer as the Hub does") from None
                if isinstance(cause, errors.HFValidationError):
                    raise UsageError(f"{about} is not the address of a Hub repo: {cause}") from None
                if isinstance(cause, errors.OfflineModeIsEnabled):
                    raise SourceError(f"{about} cannot be reached while HF_HUB_OFFLINE is set. Unset it.") from None
            raise

    # This refuses a malformed token without showing it. huggingface_hub would quote the token in its own error.
    find_token(None)
    return fetch_with_retries(attempt, str(about))


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and then each of its causes, since `huggingface_hub` and `datasets` wrap errors in their own."""
    while error is not None:
        yield error
        # The causes of an httpx error are the transport's own errors, which say no more.
        error = None if isinstance(error, httpx2.HTTPError) else error.__cause__


def without_secrets(error: BaseException) -> str:
    """Return an error as one short line, without tokens, or a URL's credentials or query, which may be a signature."""
    if isinstance(error, errors.HfHubHTTPError):
        text = f"{error.response.status_code} {error.server_message or error.response.reason_phrase}"
    else:
        text = str(error) or type(error).__name__
    text = re.sub(r"(https?://)(?:[^\s/@]*@)?([^\s?]*)\S*", r"\1\2", text)
    text = re.sub(r"\bhf_[A-Za-z0-9]{8,}|Bearer \S+", "[token]", text)
    return " ".join(text.split())[:400].rstrip(".")
