"""Requests to the servers that hold sources: time-outs, retries, the Hub's token, and what their refusals mean."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from time import sleep
from typing import TypeVar

import httpx2

from nra_writer.errors import NraError, SourceError, TransientError, UsageError
from nra_writer.storage import hub_settings, retry, settings
from nra_writer.storage.hub_address import HubAddress, is_hub, parse_hub_address, public_address

T = TypeVar("T")
_NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout)


class Interrupted(Exception):
    """One attempt failed in a way that the next may not."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


@cache
def _client(process: int) -> httpx2.Client:
    """One for each process: connections do not survive a fork."""
    headers = {"Accept-Encoding": "identity", "User-Agent": "nra-pipeline"}
    return httpx2.Client(follow_redirects=True, headers=headers, verify=settings.trusted_certificates())


@contextmanager
def request(
    method: str, address: str, headers: Mapping[str, str] | None = None, *, accept: tuple[int, ...] = ()
) -> Iterator[httpx2.Response]:
    """A good response, or one whose status is in `accept`, with its body still to be read."""
    url, headers = address, dict(headers or {})
    if is_hub(address):
        from huggingface_hub import hf_hub_url

        hub = parse_hub_address(address)
        url = hf_hub_url(hub.repo_id, hub.path, repo_type=hub.repo_type, revision=hub.revision)
        # The client drops this header when a redirect leaves the origin.
        if token := hub_settings.find_token(None):
            headers["Authorization"] = f"Bearer {token}"
    timeout = settings.timeout("HF_HUB_DOWNLOAD_TIMEOUT")
    with _client(os.getpid()).stream(method, url, headers=headers, timeout=timeout) as response:
        if not response.is_success and response.status_code not in accept:
            # A signed URL that has expired. The next attempt is given a new one.
            if response.status_code == 403 and response.url.netloc != httpx2.URL(url).netloc:
                raise Interrupted("its download link was refused (403)")
            raise refusal(address, response)
        yield response


def refusal(address: str, response: httpx2.Response) -> NraError | Interrupted:
    status, shown = response.status_code, public_address(address)
    if retry.is_passing(status):
        return Interrupted(f"the server answered {status}", retry.told_wait(status, response.headers))
    if not is_hub(address):
        return SourceError(f"{shown}: the server answered {status} {response.reason_phrase}. Check the address.")
    hub = parse_hub_address(address)
    code = response.headers.get("X-Error-Code")
    if code == "RevisionNotFound":
        return SourceError(f'{hub.repo_id} has no branch, tag or commit "{hub.revision}". Change source.revision.')
    if code == "EntryNotFound":
        return SourceError(f"{hub.repo_id} has no file or folder {hub.path}. Check the address.")
    if code == "GatedRepo":
        return SourceError(
            f"{hub.repo_id} is gated ({status}). Accept its terms on its page at the Hub, "
            "and set HF_TOKEN to a token of that account."
        )
    if status in (401, 403, 404):
        other = "a dataset is at hf://datasets/ORG/REPO" if hub.repo_type == "model" else "a model is at hf://ORG/REPO"
        return SourceError(
            f"The {hub.repo_type} {hub.repo_id} does not exist, or is private or gated ({status}). "
            f"Check the name ({other}), or set HF_TOKEN to a token that can read it."
        )
    return SourceError(f"{shown}: the Hub answered {status} {response.reason_phrase}. Check the address.")


def persist(attempt: Callable[[], T], address: str, progress: Callable[[], int] = lambda: 0) -> T:
    """Repeat an attempt a bounded number of times. One that gets further than any before it starts the count again."""
    failures, furthest, contacted = 0, progress(), False
    while True:
        try:
            return attempt()
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, httpx2.TooManyRedirects) as error:
            raise SourceError(f"{public_address(address)} cannot be fetched: {error}. Check the address.") from None
        except (Interrupted, httpx2.RequestError) as error:
            if progress() > furthest:
                failures, furthest = 0, progress()
            failures += 1
            contacted = contacted or not isinstance(error, _NO_CONNECTION)
            allowed = settings.retries() if contacted else min(settings.retries(), retry.RETRIES_BEFORE_CONTACT)
            told = error.wait if isinstance(error, Interrupted) else 0
            if failures > allowed or told > retry.LONGEST_TOLD_WAIT:
                cause = str(error).rstrip(".") or type(error).__name__
                raise TransientError(
                    f"{public_address(address)} could not be fetched: {cause}. Check the connection, and run it again."
                ) from None
            sleep(told + min(retry.LONGEST_WAIT, retry.FIRST_WAIT * 2 ** min(failures - 1, 30)) * retry.jitter(0.5, 1))


def ask_hub(call: Callable[[], T], about: HubAddress) -> T:
    """The result of a call to `huggingface_hub` or `datasets`, retried and explained like any other request."""
    from huggingface_hub import errors

    from nra_writer.storage.hub_timeouts import limit_silence

    def attempt() -> T:
        limit_silence()
        try:
            return call()
        except NraError:
            raise
        except Exception as error:
            # Both libraries wrap what went wrong in errors of their own.
            cause: BaseException | None = error
            while cause is not None:
                if isinstance(cause, errors.HfHubHTTPError):
                    raise refusal(str(about), cause.response) from None
                if isinstance(cause, httpx2.RequestError):
                    raise cause from None
                if isinstance(cause, json.JSONDecodeError | errors.FileMetadataError):
                    raise Interrupted("the reply is not the Hub's") from None
                if isinstance(cause, errors.HFValidationError):
                    raise UsageError(f"{about} is not the address of a Hub repo: {cause}") from None
                if isinstance(cause, errors.OfflineModeIsEnabled):
                    raise SourceError(f"{about} cannot be reached while HF_HUB_OFFLINE is set. Unset it.") from None
                cause = cause.__cause__
            raise

    # A malformed token is refused here by name. The client would quote it in its own error.
    hub_settings.find_token(None)
    return persist(attempt, str(about))


def validator(response: httpx2.Response) -> str:
    """What a plain server offers to tell one version of a file from the next."""
    return str(response.headers.get("ETag") or response.headers.get("Last-Modified") or "")
