"""Requests to the servers that hold sources: time-outs, retries, the Hub's token, and what their refusals mean."""

import os
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import httpx2

from nra_writer.errors import NraError, SourceError, TransientError
from nra_writer.storage.hub_address import is_hub, parse_hub_address, public_address

T = TypeVar("T")

TIMEOUT = 60.0
ATTEMPTS = 6
FIRST_WAIT = 0.5
# The Hub counts requests in windows of five minutes.
LONGEST_WAIT = 330.0


class Interrupted(Exception):
    """One attempt failed in a way that the next may not."""

    def __init__(self, cause: str, wait: float | None = None) -> None:
        super().__init__(cause)
        self.wait = wait


@cache
def _client(process: int) -> httpx2.Client:
    """One for each process: connections do not survive a fork."""
    return httpx2.Client(follow_redirects=True, headers={"Accept-Encoding": "identity", "User-Agent": "nra-pipeline"})


@contextmanager
def request(
    method: str, address: str, headers: Mapping[str, str] | None = None, *, accept: tuple[int, ...] = ()
) -> Iterator[httpx2.Response]:
    """A good response, or one whose status is in `accept`, with its body still to be read."""
    url, headers = address, dict(headers or {})
    if is_hub(address):
        from huggingface_hub import get_token, hf_hub_url

        hub = parse_hub_address(address)
        url = hf_hub_url(hub.repo_id, hub.path, repo_type=hub.repo_type, revision=hub.revision)
        # The client drops this header when a redirect leaves the origin.
        if token := get_token():
            headers["Authorization"] = f"Bearer {token}"
    with _client(os.getpid()).stream(method, url, headers=headers, timeout=TIMEOUT) as response:
        if not response.is_success and response.status_code not in accept:
            # A signed URL that has expired. The next attempt is given a new one.
            if (
                response.status_code == 403
                and response.history
                and response.url.host + str(response.url.port)
                != (response.history[0].url.host + str(response.history[0].url.port))
            ):
                raise Interrupted("its download link was refused (403)")
            raise refusal(address, response)
        yield response


def refusal(address: str, response: httpx2.Response) -> NraError | Interrupted:
    status, shown = response.status_code, public_address(address)
    if status in (408, 425, 429) or (status >= 500 and status != 501):
        return Interrupted(f"the server answered {status}", _wait_asked(response.headers))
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
    failures, furthest = 0, progress()
    while True:
        try:
            return attempt()
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, httpx2.TooManyRedirects) as error:
            raise SourceError(f"{public_address(address)} cannot be fetched: {error}. Check the address.") from None
        except (Interrupted, httpx2.RequestError) as error:
            if progress() > furthest:
                failures, furthest = 0, progress()
            failures += 1
            wait = getattr(error, "wait", None)
            if failures >= ATTEMPTS or (wait or 0) > LONGEST_WAIT:
                cause = str(error).rstrip(".") or type(error).__name__
                raise TransientError(
                    f"{public_address(address)} could not be fetched: {cause}. Check the connection, and run it again."
                ) from None
            time.sleep((wait or FIRST_WAIT * 2 ** (failures - 1)) * random.uniform(1, 1.25))


def validator(response: httpx2.Response) -> str:
    """What a plain server offers to tell one version of a file from the next."""
    return str(response.headers.get("ETag") or response.headers.get("Last-Modified") or "")


def _wait_asked(headers: httpx2.Headers) -> float | None:
    limit = re.search(r"\br=0\b.*?\bt=(\d+)", headers.get("RateLimit", ""))
    seconds = limit[1] if limit else headers.get("Retry-After", "").strip()
    return float(seconds) if seconds.isdecimal() else None
