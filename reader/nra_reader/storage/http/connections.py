"""Kept-alive connections for the plain case: no proxy, and an answer that states its length.

A shuffled epoch is one small request a sample, and aiohttp's own work on each is most of a reader's time. Whatever is
not plain is left to aiohttp, as is saying why a connection cannot be made.
"""

import asyncio
import re
import socket
import ssl
from collections import deque
from typing import Any, NamedTuple, cast

from aiohappyeyeballs import start_connection
from multidict import CIMultiDict
from yarl import URL

from nra_reader.storage.retry import RetryableError

IDLE_SECONDS = 50
DNS_SECONDS = 60
# A signed URL arrives as one long header.
MAX_HEADER_BYTES = 1 << 16
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) ([2-5]\d\d)(?: .*)?")
# An answer such as 103 Early Hints, which the real one follows. After a 101 the connection no longer speaks HTTP.
_INTERIM = re.compile(rb"HTTP/1\.1 (?!101)1\d\d[ \r]")


class NotPlain(Exception):
    """Our own connections cannot handle this server or this answer, so the request must be sent through aiohttp."""


class _Stale(Exception):
    """A kept-alive connection was closed before it gave any answer, so the request must be sent on another."""


class Answer(NamedTuple):
    """A server's answer, not yet checked against the request. `length` is its Content-Length."""

    status: int
    headers: CIMultiDict[str]
    length: int
    # Empty if `length` is past the limit.
    body: bytes | memoryview


class Pool:
    """The idle connections to one server, and the means to open more."""

    def __init__(self, url: URL, context: ssl.SSLContext | None) -> None:
        self._host = url.raw_host or ""
        self._port = url.port
        self._context = context
        # This dict is an ordered set, so that the connection which was used last is taken first.
        self.idle: dict[_Connection, None] = {}
        # Each read is copied out before the next begins, so all the connections share one buffer.
        self.buffer = memoryview(bytearray(256 * 1024))
        self._addresses: deque[Any] = deque()
        self._resolved_at = 0.0
        self._resolving = asyncio.Lock()

    async def ask(self, request: bytes, limit: int, silence: float, total: float) -> Answer:
        """Send a request on an idle connection or a new one, and return the answer.

        A body of over `limit` bytes is not read. The server may be silent for `silence` seconds, and take `total`
        seconds in all. If a kept-alive connection proves stale, all idle ones are closed and the request is sent again.
        """
        while True:
            connection = self.idle.popitem()[0] if self.idle else await self._connect(silence)
            try:
                return await connection.send(request, limit, silence, total)
            except _Stale:
                self.close()
            except BaseException:
                connection.close()
                raise

    def close(self) -> None:
        """Close the idle connections. Those that are in use stay open."""
        for connection in list(self.idle):
            connection.close()

    async def _connect(self, seconds: float) -> "_Connection":
        """Open a new connection within `seconds`, or raise RetryableError. The server's addresses are cached.

        Any other failure raises NotPlain, so that aiohttp tries too and says what is wrong.
        """
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(seconds):
                async with self._resolving:
                    if not self._addresses or loop.time() > self._resolved_at + DNS_SECONDS:
                        self._addresses = deque(await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM))
                        self._resolved_at = loop.time()
                addresses = list(self._addresses)
                # An object store spreads its load over its addresses, so the next connection starts with another.
                self._addresses.rotate(-1)
                sock = await start_connection(addresses, happy_eyeballs_delay=0.25)
                name = self._host.rstrip(".") if self._context else None
                _, connection = await loop.create_connection(
                    lambda: _Connection(self), sock=sock, ssl=self._context, server_hostname=name
                )
                return connection
        except TimeoutError:
            raise RetryableError(f"takes no connection within {seconds:g} s", unreachable=True) from None
        except (OSError, ValueError):
            raise NotPlain from None


class _Connection(asyncio.BufferedProtocol):
    """One HTTP/1.1 connection, which carries one request at a time. asyncio calls it as bytes arrive."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        # The future of the request that is under way, or None while the connection is idle.
        self._answer: asyncio.Future[Answer] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reused = self._closed = False
        # The server may close the connection before any request is sent.
        self._partial_head = b""
        # The answer's status, headers and Content-Length, once its whole head has arrived.
        self._head: tuple[int, CIMultiDict[str], int] | None = None
        # A body that takes several reads gets this buffer of its own, and the reads go straight into it.
        self._body: memoryview | None = None

    def send(self, request: bytes, limit: int, silence: float, total: float) -> asyncio.Future[Answer]:
        """Write a request, and return the future of its answer. `Pool.ask` describes the arguments."""
        if self._closed:
            raise RetryableError("drops the connection")
        now = self._loop.time()
        self._heard_at = now
        self._limit = limit
        self._silence = silence
        self._deadline = now + total
        self._partial_head = b""
        self._received = 0
        self._head = None
        # One timer outlasts many requests, since setting one for each is slow.
        if self._timer is None or self._timer.when() > now + silence:
            self._set_timer(now + silence)
        self._answer = self._loop.create_future()
        self._transport.write(request)
        return self._answer

    def close(self, failure: Exception | None = None) -> None:
        """Abort the connection. A request that is under way fails with `failure`, or as stale if none is given."""
        self._closed = True
        self._pool.idle.pop(self, None)
        if self._timer:
            self._timer.cancel()
        self._transport.abort()
        waiting = self._answer
        self._answer = None
        if waiting and not waiting.done():
            # A request that is cancelled just after its answer came may close this connection after the pool has
            # reused it. The new request then fails as stale, so that it is sent again.
            waiting.set_exception(failure or _Stale())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        """Close our side after the server has closed its own, and fail any request that is under way.

        A reused connection that ends before any byte of the answer is only stale: the server gave up on it while it was
        idle.
        """
        if self._closed:
            return
        nothing_arrived = not self._partial_head and not self._head
        if self._answer is None or (self._reused and nothing_arrived):
            self.close(_Stale())
        elif self._head:
            self.close(RetryableError("cuts its answer short"))
        else:
            self.close(RetryableError("drops the connection"))

    def get_buffer(self, size: int) -> memoryview:
        """Return where asyncio is to put the next bytes: the rest of a long body, or else the pool's buffer."""
        return self._pool.buffer if self._body is None else self._body[self._received :]

    def buffer_updated(self, count: int) -> None:
        """Take in `count` new bytes: parse the head, gather the body, and give the answer once it is whole.

        After a whole answer the connection returns to the pool, if the server keeps it alive.
        """
        waiting = self._answer
        if waiting is None or waiting.done():
            # Nobody asked for these bytes, or the request has been cancelled.
            self.close()
            return
        self._heard_at = self._loop.time()
        data = self.get_buffer(count)[:count]
        try:
            while data and self._head is None:
                data = self._read_head(data)
        except (NotPlain, RetryableError) as failure:
            self.close(failure)
        if self._head is None:
            return
        status, headers, length = self._head
        self._received += len(data)
        if length > self._limit:
            waiting.set_result(Answer(status, headers, length, b""))
            self.close()
        elif self._received > length:
            self.close(RetryableError("sends more bytes than the range holds"))
        elif self._received == length:
            body = bytes(data) if self._body is None else self._body[:length]
            waiting.set_result(Answer(status, headers, length, body))
            self._answer = None
            self._body = None
            self._reused = True
            if self._keep_alive:
                self._pool.idle[self] = None
            else:
                self.close()
        elif self._body is None:
            # The buffer has room for one byte more, which shows an answer that is too long.
            self._body = memoryview(bytearray(length + 1))
            self._body[: len(data)] = data

    def _read_head(self, data: memoryview) -> memoryview:
        """Parse `data` as the next bytes of an answer's head, and return the bytes that follow that head.

        `_head` is set once the whole head of the final answer has arrived; an interim answer, such as 103, is skipped.
        Raises NotPlain for a head that is unusual or states no length, and RetryableError for one that is not HTTP.
        """
        earlier_bytes = len(self._partial_head)
        # The first 2 KiB nearly always hold the head, which saves a copy of the body.
        for size in (2048, len(data)):
            start = self._partial_head + data[:size]
            if (end := start.find(b"\r\n\r\n")) >= 0:
                break
        if not b"HTTP/".startswith(start[:5]):
            raise RetryableError("answers with something that is not HTTP", unreachable=True)
        if end < 0:
            if len(start) > MAX_HEADER_BYTES or b"\n\n" in start:
                raise NotPlain
            self._partial_head = start
            return data[:0]
        rest = data[end + 4 - earlier_bytes :]
        if _INTERIM.match(start):
            self._partial_head = b""
            return rest
        status_line, *lines = start[:end].decode(errors="surrogateescape").split("\r\n")
        headers = CIMultiDict[str]()
        for line in lines:
            name, colon, value = line.partition(":")
            if not colon or name != name.strip() or "\n" in line:
                raise NotPlain
            headers.add(name, value.strip())
        status = _STATUS_LINE.fullmatch(status_line)
        lengths = headers.getall("Content-Length", [""])
        has_length = len(lengths) == 1 and len(lengths[0]) < 20 and lengths[0].isascii() and lengths[0].isdigit()
        if not status or not has_length or "Transfer-Encoding" in headers:
            raise NotPlain
        minor_version, status_code = status.groups()
        self._keep_alive = minor_version == "1" and "close" not in headers.get("Connection", "").lower()
        self._head = int(status_code), headers, int(lengths[0])
        return rest

    def _set_timer(self, when: float) -> None:
        """Have `_on_timer` called at this time of the loop's clock, in place of any earlier setting."""
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(when, self._on_timer)

    def _on_timer(self) -> None:
        """Close the connection if its request has stalled or it has been idle too long. Else set the timer again."""
        due = self._heard_at + IDLE_SECONDS
        if self._answer:
            due = min(self._heard_at + self._silence, self._deadline)
        if self._loop.time() < due:
            self._set_timer(due)
        else:
            self.close(RetryableError(f"stalls (the time-out is {self._silence:g} s)"))
