"""One HTTP request, and the checks that make its answer safe to use."""

import asyncio
import os
import re
import ssl
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

import aiohttp
from yarl import URL

from nra_reader.errors import StorageError
from nra_reader.storage import retry
from nra_reader.storage.http import settings
from nra_reader.storage.http.connections import Answer, NotPlain
from nra_reader.storage.http.network import Network, network
from nra_reader.storage.retry import MAX_RETRY_AFTER, RetryableError, is_retryable, raise_if_retryable, retry_after

REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "nra-pipeline"}
_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d{1,20})-(\d{1,20})|\*)/(\d{1,20})", re.IGNORECASE)
_SERVE_RANGES = "Use a server that answers byte ranges as they are stored, or download the archive and open the file."
# Bytes a second below which an answer that keeps trickling counts as stalled.
_SLOWEST_RATE = 1000
_REFUSAL_BYTES = 8192
# How many times a server that has never granted a range may ignore one before it counts as unfit.
_TRIES_FOR_A_FIRST_RANGE = 3
_IGNORES_RANGES = "ignores the Range header and sends the whole file"
_XML = ("application/xml", "text/xml")
_RANGE_STATUSES = (200, 206, 416)
_HEADER_LINES = "".join(f"{name}: {value}\r\n" for name, value in {**_HEADERS, "Accept": "*/*"}.items())


class Response(NamedTuple):
    """A server's answer, after its checks."""

    status: int
    headers: Mapping[str, str]
    # The range's bytes, fewer if the file ends first. For a refusal in XML, as S3 sends, this is the start of the XML.
    body: bytes | memoryview = b""
    # None unless the answer is about the range that was asked for: it grants it, or says that the file ends before it.
    file_size: int | None = None


class _RangeIgnored(Exception):
    """The server answered 200 with more than the range, which RFC 9110 lets it do for any one request."""

    def __init__(self, content_type: str) -> None:
        self.content_type = content_type


def exact_url(text: str) -> URL:
    """Return an HTTP URL with only the characters escaped that must be. Raise ValueError for any other text.

    Nothing else is normalised, since a signature covers the URL as it is spelt.
    """
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("not an HTTP URL")
    origin = URL.build(scheme=parts.scheme, host=parts.hostname, port=parts.port)
    target = parts.path or "/"
    if parts.query:
        target += f"?{parts.query}"
    # A percent sign that starts no escape must be escaped itself.
    target = re.sub(r"%(?![0-9a-fA-F]{2})", "%25", target)
    return URL(str(origin) + quote(target, safe="%/:?@!$&'()*+,;=[]", errors="surrogateescape"), encoded=True)


def origin_of(url: URL) -> str:
    """Return a URL's scheme, host and port, which together name its server."""
    return f"{url.scheme}://{url.raw_host}:{url.port}"


def basic_authorization(address: str) -> str | None:
    """Return the Authorization header for the `USER:PASSWORD@` in an address, or None if it has no user."""
    parts = urlsplit(address)
    credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return f"Basic {b64encode(credentials).decode()}" if parts.username else None


def redirected(url: URL, headers: Mapping[str, str], where: str, *, may_downgrade: bool = False) -> URL:
    """Return the URL that a redirect from `url` leads to. `where` names the file in messages.

    Raises StorageError if the Location is missing or not HTTP, or leads from HTTPS to HTTP without `may_downgrade`.
    """
    location = headers.get("Location", "")
    with suppress(ValueError):
        is_absolute = location.startswith(("http://", "https://"))
        target_text = location if is_absolute else urljoin(str(url), location)
        target = exact_url(target_text)
        if (url.scheme, target.scheme) == ("https", "http") and not may_downgrade:
            raise StorageError(
                f"{where}: the server redirects from HTTPS to plain HTTP at {target.host}. "
                "Open that address itself if you trust the way to it."
            )
        if location:
            return target
    raise StorageError(f"{where}: the server redirects to something that is not an HTTP address. Check the address.")


class Client:
    """Sends single requests. A temporary failure raises RetryableError, and the caller judges any other refusal.

    In each method, `where` names the file in messages.
    """

    def __init__(self, timeout: float, *certificate_variables: str) -> None:
        """Take the seconds for which a server may be silent, and any more variables that name trusted certificates."""
        self._timeout = timeout
        self._certificate_variables = certificate_variables
        self._routes: dict[str, dict[str, Any]] = {}
        # Servers whose latest answer needed aiohttp.
        self._not_plain: set[str] = set()
        # Servers that have granted a range. A copy in another process knows them too.
        self._serve_ranges: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._timeout, *self._certificate_variables), {"_serve_ranges": set(self._serve_ranges)}

    async def send(self, url: URL, span: tuple[int, int] | None, authorization: str | None, where: str) -> Response:
        """GET the range `span`, an offset and a size, or send a HEAD if it is None. Redirects are not followed.

        If the server ignores the range and sends the whole file, that is a temporary failure where it has granted
        ranges before. Any other server is asked a few more times, and then refused with a StorageError.
        """
        origin = origin_of(url)
        tries = 0
        while True:
            try:
                response = await self._send_once(url, origin, span, authorization, where)
            except _RangeIgnored as ignored:
                tries += 1
                if origin in self._serve_ranges:
                    raise RetryableError(_IGNORES_RANGES) from None
                if ignored.content_type == "text/html":
                    raise StorageError(
                        f"{where} is a web page, not an archive. Use the address of the file itself."
                    ) from None
                if tries == _TRIES_FOR_A_FIRST_RANGE:
                    raise StorageError(f"{where}: the server {_IGNORES_RANGES}. {_SERVE_RANGES}") from None
                # A cache may send the whole of a file that it does not hold yet.
                await asyncio.sleep(retry.FIRST_WAIT * tries)
            else:
                if response.status == 206:
                    self._serve_ranges.add(origin)
                return response

    async def _send_once(
        self, url: URL, origin: str, span: tuple[int, int] | None, authorization: str | None, where: str
    ) -> Response:
        """Send one request and check its answer. A range goes through our own, faster connections where it can.

        aiohttp takes a HEAD, a request through a proxy, and any server whose answers our connections cannot parse.
        """
        shared = network()
        route = self._route(origin, url)
        size = span[1] if span else 0
        total_seconds = 4 * self._timeout + size / _SLOWEST_RATE
        # Our own connections write headers unchecked, so an authorization with control characters is left to aiohttp.
        is_plain = not route["proxy"] and origin not in self._not_plain and (authorization or "").isprintable()
        if span and is_plain:
            if origin in shared.paused:
                await _sit_out_pause(shared, origin)
            tls_context = route["ssl"] if url.scheme == "https" else None
            pool = shared.pool(origin, url, tls_context)
            request = _range_request(url, span, authorization)
            try:
                answer = await pool.ask(request, max(size, _REFUSAL_BYTES), self._timeout, total_seconds)
            except NotPlain:
                self._not_plain.add(origin)
            else:
                _raise_if_refused(origin, answer.status, answer.headers, where, pause_all=True)
                return _checked_plain_response(answer, span, where)
        method = "GET" if span else "HEAD"
        headers = {"Range": f"bytes={span[0]}-{span[0] + size - 1}"} if span else {}
        with self.explained(where):
            async with await self.open(method, url, headers, authorization, where, total_seconds) as reply:
                # Our own connections could have read this answer, so they get the server's next request.
                if reply.status == 206 and reply.content_length is not None:
                    self._not_plain.discard(origin)
                return await _checked_response(reply, span, where)

    async def open(
        self, method: str, url: URL, headers: dict[str, str], authorization: str | None, where: str, total: float | None
    ) -> aiohttp.ClientResponse:
        """Send a request through aiohttp, and return the response, whose body is still to be read.

        `total` is the seconds that the whole exchange may take, or None for a download. Call this method, and read the
        body, within `explained`.
        """
        shared = network()
        origin = origin_of(url)
        headers = _HEADERS | headers
        if authorization:
            headers["Authorization"] = authorization
        timeout = aiohttp.ClientTimeout(total=total, connect=self._timeout, sock_read=self._timeout)
        await _sit_out_pause(shared, origin)
        reply = await shared.session.request(
            method, url, headers=headers, allow_redirects=False, timeout=timeout, **self._route(origin, url)
        )
        try:
            # Ranges are asked for by the hundred, so a server's request to wait pauses them all. A download, which
            # has no `total`, waits by itself.
            _raise_if_refused(origin, reply.status, reply.headers, where, pause_all=bool(total))
        except BaseException:
            reply.release()
            raise
        return reply

    @contextmanager
    def explained(self, where: str) -> Iterator[None]:
        """Turn an error of aiohttp's or of a socket in this block into a RetryableError or a StorageError."""
        try:
            yield
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # aiohttp's own messages quote the URL, signature and all.
            raise self._explain(error, where) from None

    def _route(self, origin: str, url: URL) -> dict[str, Any]:
        """Return the `proxy` and `ssl` arguments for a server, which are looked up on its first request."""
        if origin not in self._routes:
            self._routes[origin] = _find_route(url, self._certificate_variables)
        return self._routes[origin]

    def _explain(self, error: Exception, where: str) -> Exception:
        """Return our error for a network failure: a RetryableError if it may be temporary, else a StorageError."""
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            reason = getattr(error.certificate_error, "verify_message", "it fails the check")
            return StorageError(
                f"{where}: the certificate of {error.host} is not trusted ({reason}). "
                "If your network has its own authority, set SSL_CERT_FILE to its PEM file."
            )
        if isinstance(error, aiohttp.ClientHttpProxyError):
            if is_retryable(error.status):
                return RetryableError(f"cannot be reached (the proxy answers {error.status})", unreachable=True)
            return _proxy_error(error.status, where)
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return RetryableError(f"takes no connection within {self._timeout:g} s", unreachable=True)
        if isinstance(error, TimeoutError):
            return RetryableError(f"stalls (the time-out is {self._timeout:g} s)")
        if isinstance(error, aiohttp.ClientConnectorError):
            cause = error.os_error
            # The numbers of DNS and TLS errors are not the operating system's, so `os.strerror` would misname them.
            if cause.errno and cause.errno > 0 and not isinstance(cause, ssl.SSLError):
                reason = os.strerror(cause.errno)
            else:
                reason = cause.strerror or "the connection failed"
            via = "the proxy " if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
            return RetryableError(f"cannot be reached ({via}{error.host}:{error.port}: {reason})", unreachable=True)
        if isinstance(error, aiohttp.ClientPayloadError):
            return RetryableError("cuts its answer short")
        if isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
            return RetryableError("answers with something that is not HTTP", unreachable=True)
        return RetryableError("drops the connection")


def _find_route(url: URL, certificate_variables: tuple[str, ...]) -> dict[str, Any]:
    """Return aiohttp's `proxy` and `ssl` arguments for a URL. Certificates are loaded only if TLS will be used."""
    proxy = settings.proxy_for(url)
    uses_tls = url.scheme == "https" or (proxy is not None and proxy.scheme == "https")
    tls_context = settings.trusted_certificates(*certificate_variables) if uses_tls else True
    return {"proxy": proxy, "ssl": tls_context}


def _range_request(url: URL, span: tuple[int, int], authorization: str | None) -> bytes:
    """Return the bytes of an HTTP/1.1 GET for `span`, an offset and a size."""
    offset, size = span
    login = f"Authorization: {authorization}\r\n" if authorization else ""
    return (
        f"GET {url.raw_path_qs} HTTP/1.1\r\nHost: {url.host_port_subcomponent}\r\n{_HEADER_LINES}{login}"
        f"Range: bytes={offset}-{offset + size - 1}\r\n\r\n"
    ).encode()


async def _sit_out_pause(shared: Network, origin: str) -> None:
    """Wait until the pause that a server asked for is over. Another answer may lengthen it meanwhile."""
    while (pause := shared.paused.get(origin, 0) - shared.loop.time()) > 0:
        await asyncio.sleep(pause)


def _raise_if_refused(origin: str, status: int, headers: Mapping[str, str], where: str, *, pause_all: bool) -> None:
    """Raise StorageError if the proxy wants a login, or RetryableError if the status is a temporary failure.

    With `pause_all`, a wait that the server asks for also holds back this process's other requests to it.
    """
    if status == 407:
        raise _proxy_error(status, where)
    if is_retryable(status):
        wait = retry_after(status, headers)
        if pause_all and 0 < wait <= MAX_RETRY_AFTER:
            shared = network()
            shared.paused[origin] = max(shared.paused.get(origin, 0), shared.loop.time() + wait)
        raise_if_retryable(status, headers)


def _proxy_error(status: int, where: str) -> StorageError:
    return StorageError(
        f"{where}: the proxy refuses the request ({status}). "
        "Check HTTPS_PROXY and HTTP_PROXY, with any user and password, or add the host to NO_PROXY."
    )


async def _checked_response(response: aiohttp.ClientResponse, span: tuple[int, int] | None, where: str) -> Response:
    """Return aiohttp's response as a Response. Its body is read only once the headers show that it is `span`.

    `span` is None for a HEAD. That answer, a redirect and a refusal have no `file_size`, and at most a refusal's text.
    """
    status = response.status
    headers = response.headers
    if span is None or status not in _RANGE_STATUSES:
        return Response(status, headers, await refusal_text(response))
    file_size = _checked_file_size(status, headers, response.content_length, span, where)
    if status == 416:
        return Response(status, headers, b"", file_size)
    offset, size = span
    body = await _read_body(response, min(size, file_size - offset))
    return Response(status, headers, body, file_size)


def _checked_plain_response(answer: Answer, span: tuple[int, int], where: str) -> Response:
    """Return an answer from our own connections as a Response, after checking that it is the range `span`.

    A redirect or a refusal is returned with no `file_size`.
    """
    status, headers, length, body = answer
    if status not in _RANGE_STATUSES:
        refusal = bytes(body[:_REFUSAL_BYTES]) if _content_type(headers) in _XML else b""
        return Response(status, headers, refusal)
    file_size = _checked_file_size(status, headers, length, span, where)
    if status == 416:
        return Response(status, headers, b"", file_size)
    offset, size = span
    _require_length(length, min(size, file_size - offset))
    return Response(status, headers, body, file_size)


def _checked_file_size(
    status: int, headers: Mapping[str, str], length: int | None, span: tuple[int, int], where: str
) -> int:
    """Return the whole file's size from a 200, 206 or 416. Raise unless the answer is about the very range `span`.

    `length` is the answer's Content-Length. A 200 that holds more than the range raises _RangeIgnored.
    """
    offset, size = span
    content_range = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())
    if status == 416:
        # Not every server states the size here. Without it, all that is known is that the file ends before the range.
        file_size = int(content_range[3]) if content_range else offset
        if file_size > offset:
            raise StorageError(f"{where}: the server refuses a range that lies inside the file (416). {_SERVE_RANGES}")
        return file_size
    encoding = headers.get("Content-Encoding", "").strip().lower()
    is_encoded = encoding not in ("", "identity")
    if status == 200:
        # The whole file will do when the range covers it.
        if offset or length is None or length > size or is_encoded:
            raise _RangeIgnored(_content_type(headers))
        return length
    if is_encoded:
        raise StorageError(f"{where}: the server compresses its answers ({encoding[:20]}). {_SERVE_RANGES}")
    if content_range and content_range[1]:
        first, last, file_size = map(int, content_range.groups())
        if first == offset and last + 1 == min(offset + size, file_size):
            return file_size
    raise StorageError(
        f"{where}: the server answers another range: asked for bytes {offset}-{offset + size - 1}, "
        f"it sends {headers.get('Content-Range', 'no Content-Range')[:80]!r}. {_SERVE_RANGES}"
    )


def _content_type(headers: Mapping[str, str]) -> str:
    """Return the Content-Type in lower case, without parameters such as the charset."""
    return headers.get("Content-Type", "").partition(";")[0].strip().lower()


async def refusal_text(response: aiohttp.ClientResponse) -> bytes:
    """Return the start of a response's body if it is XML, in which S3 gives its reasons, and otherwise nothing."""
    if _content_type(response.headers) not in _XML:
        return b""
    try:
        return await response.content.readexactly(_REFUSAL_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial


async def _read_body(response: aiohttp.ClientResponse, size: int) -> bytes:
    """Read a body that must have exactly `size` bytes. Reading stops as soon as it proves longer."""
    pieces = []
    received = 0
    while received <= size and (piece := await response.content.readany()):
        pieces.append(piece)
        received += len(piece)
    _require_length(received, size)
    return b"".join(pieces)


def _require_length(length: int, size: int) -> None:
    """Raise RetryableError unless a body's `length` is the `size` that was expected."""
    if length < size:
        raise RetryableError("cuts its answer short")
    if length > size:
        raise RetryableError("sends more bytes than the range holds")
