"""Requests to the servers that hold sources, through the reader's client."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from nra_reader.errors import SourceError
from nra_reader.extras import require
from nra_reader.storage.addresses import is_hub, is_s3, parse_hub_address, parse_s3_address, public_address
from nra_reader.storage.http import client, settings
from nra_reader.storage.http.network import network
from nra_reader.storage.hub import environment
from nra_reader.storage.hub.errors import hub_error
from nra_reader.storage.retry import RetryableError, RetryPolicy, with_retries
from nra_reader.storage.s3 import connection
from nra_reader.storage.s3.errors import Refusal, S3Error

T = TypeVar("T")


class Stream(NamedTuple):
    """A response whose body is read piece by piece."""

    status: int
    headers: Mapping[str, str]
    body: Iterator[bytes]

    @property
    def validator(self) -> str:
        """What a plain server offers to tell one version of a file from the next."""
        return self.headers.get("ETag") or self.headers.get("Last-Modified") or ""


@contextmanager
def request(method: str, address: str, span: str = "", *, accept: tuple[int, ...] = ()) -> Iterator[Stream]:
    """Send one request for an http(s)://, hf:// or s3:// address, follow redirects, and yield the response.

    `span` is a range of bytes, such as `0-99` or `100-`. A refusal raises SourceError unless its status is in `accept`,
    and a temporary failure raises RetryableError. Credentials go to the first server only.
    """
    if is_s3(address):
        with _get_object(address, span, accept) as stream:
            yield stream
        return
    where = public_address(address)
    http = client.Client(settings.timeout("HF_HUB_DOWNLOAD_TIMEOUT"))
    shared = network()
    try:
        if is_hub(address):
            url = client.exact_url(environment.url_of(parse_hub_address(address), environment.endpoint()))
            token = environment.find_token(None)
            authorization = f"Bearer {token}" if token else None
        else:
            url = client.exact_url(address)
            authorization = client.basic_authorization(address)
    except ValueError:
        raise SourceError(f"{where} cannot be fetched: it is not a valid URL. Check the address.") from None

    origin = client.origin_of(url)
    headers = {"Range": f"bytes={span}"} if span else {}
    for _ in range(client.MAX_REDIRECTS + 1):
        at_origin = client.origin_of(url) == origin
        sent_authorization = authorization if at_origin else None
        with http.explained(where):
            reply = shared.run(http.open(method, url, headers, sent_authorization, where, total=None))
        try:
            if reply.status in client.REDIRECTS:
                url = client.redirected(url, reply.headers, where, may_downgrade=True)
            elif reply.status < 300 or reply.status in accept:
                yield Stream(reply.status, reply.headers, _body(http, reply, where))
                return
            elif reply.status == 403 and not at_origin:
                # The signed URL that we were redirected to has expired. The next try is given a new one.
                raise RetryableError("refuses its own download link (403)")
            else:
                raise error_from_response(address, reply.status, reply.headers)
        finally:
            shared.loop.call_soon_threadsafe(reply.release)
    raise SourceError(f"{where}: the server redirects more than {client.MAX_REDIRECTS} times. Check the address.")


@contextmanager
def _get_object(address: str, span: str, accept: tuple[int, ...]) -> Iterator[Stream]:
    """GET an object of a bucket through a signed URL, and yield the response. The arguments are those of `request`.

    If the signature may be why the store refuses, the URL is signed anew.
    """
    s3_address = parse_s3_address(address)
    require("botocore", str(s3_address))
    http = client.Client(settings.timeout(), connection.CERTIFICATE_VARIABLE)
    shared = network()
    headers = {"Range": f"bytes={span}"} if span else {}
    # The first refusal may name the region, and the second show that the credentials have expired.
    for _ in range(3):
        signed = connection.sign(s3_address)
        with http.explained(address):
            reply = shared.run(http.open("GET", client.exact_url(signed.url), headers, None, address, total=None))
        try:
            if reply.status < 300 or reply.status in accept:
                # A store sends the bytes that it holds. Their encoding is only a label that came with the upload.
                reply_headers = reply.headers.copy()
                reply_headers.popall("Content-Encoding", None)
                yield Stream(reply.status, reply_headers, _body(http, reply, address))
                return
            with http.explained(address):
                refusal = Refusal.of_xml(reply.status, reply.headers, shared.run(client.refusal_text(reply)))
        finally:
            shared.loop.call_soon_threadsafe(reply.release)
        if not connection.renew(s3_address, refusal, signed.made_at):
            break
    error = S3Error.of(s3_address, "get_object", refusal, anonymous=signed.anonymous)
    raise SourceError(str(error), cause=error.cause, advice=error.advice)


def _body(http: client.Client, reply: Any, where: str) -> Iterator[bytes]:
    """Yield the body of an aiohttp response piece by piece. What arrived before a failure comes before the error."""

    async def read() -> bytes:
        try:
            return bytes(await reply.content.readany())
        except Exception as error:
            arrived = _arrived_before(error, reply.content)
            if not arrived:
                raise
            return arrived

    with http.explained(where):
        while piece := network().run(read()):
            yield piece


def _arrived_before(error: Exception, content: Any) -> bytes:
    """Return the bytes that aiohttp's stream `content` had buffered when it failed. Its next read raises `error` again.

    Every public read raises the error first, so it is cleared for a moment, which aiohttp does not document. If that
    stops working, nothing is returned, a resumed download fetches those bytes again, and test_private_calls.py fails.
    """
    arrived = b""
    with suppress(Exception):
        content.set_exception(None)
        try:
            arrived = bytes(content.read_nowait())
        finally:
            content.set_exception(error)
    return arrived


def error_from_response(address: str, status: int, headers: Mapping[str, str]) -> SourceError:
    """Return the error for a source's address that was refused with this status, with advice that fits the Hub."""
    if not is_hub(address):
        return SourceError(f"{public_address(address)}: the server answered {status}. Check the address.")
    hub = parse_hub_address(address)
    kind, cause = hub_error(hub, status, headers)
    other_repo_type = (
        "a dataset is at hf://datasets/ORG/REPO" if hub.repo_type == "model" else "a model is at hf://ORG/REPO"
    )
    advice = {
        "revision": "Change source.revision.",
        "gated": "Accept its terms on its page at the Hub, and set HF_TOKEN to a token of that account.",
        "access": f"Check the name ({other_repo_type}), or set HF_TOKEN to a token that can read it.",
    }.get(kind, "Check the address.")
    return SourceError(f"{address}: {cause}. {advice}", cause=cause, advice=advice)


def fetch_with_retries(attempt: Callable[[], T], address: str, progress: Callable[[], int] = lambda: 0) -> T:
    """Return `attempt()`, which fetches `address`, and retry it after each temporary failure.

    `progress` returns the bytes fetched so far. A try that gets further than any before it starts the count again.
    """
    where = f"{public_address(address)} could not be fetched"
    return with_retries(attempt, RetryPolicy(where, settings.retries(), progress=progress))
