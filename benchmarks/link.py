"""A Link is a loopback file server behind a simulated network link, in a process of its own.

    with Link(folder, megabits=100, round_trip=0.030) as link:
        urlopen(f"{link.url}/photos.nra")
        link.counts()

All connections share one queue that drains at the link's rate, headers included. Every answer then takes one round
trip, and a new connection takes one more. TLS, slow start and loss are not simulated.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
from email.utils import formatdate
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote

# A long answer takes turns with the others in pieces of this size.
_TURN_BYTES = 128 * 1024
_RANGE = re.compile(rb"\r\nrange: *bytes=(\d*)-(\d*) *(?:\r|$)", re.IGNORECASE)


class Counts(NamedTuple):
    """Counts hold what a link has served. `bytes` counts only the bodies of the answers."""

    requests: int
    bytes: int
    connections: int

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


class Link:
    """A Link serves `folder` at `url` while its `with` block lasts. `round_trip` is in seconds."""

    def __init__(self, folder: Path, *, megabits: float = 100, round_trip: float = 0.030) -> None:
        self.bytes_per_second = megabits * 1e6 / 8
        self._command = [sys.executable, "-P", __file__, str(folder), str(self.bytes_per_second), str(round_trip)]

    def __enter__(self) -> Self:
        self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        port = int(self._process.stdout.readline())
        self.url = f"http://127.0.0.1:{port}"
        return self

    def __exit__(self, *failure: object) -> None:
        with self._process:
            self._process.terminate()

    def counts(self) -> Counts:
        """Return the totals so far. Subtract an earlier reading to get the counts since then."""
        self._process.stdin.write(b"?")
        return Counts(*json.loads(self._process.stdout.readline()))


class _Wire:
    """A wire holds what the connections share: the files, the queue and the totals."""

    def __init__(self, folder: Path, rate: float, round_trip: float) -> None:
        self.folder = folder
        self.rate = rate
        self.round_trip = round_trip
        self.loop = asyncio.get_running_loop()
        self.free_at = 0.0
        self.requests = 0
        self.bytes = 0
        self.connections = 0
        self._files: dict[bytes, tuple[int, int, str]] = {}

    def file(self, target: bytes) -> tuple[int, int, str] | None:
        """Return a file's descriptor, size and headers, or None. These are cached, so a served file must not change."""
        if target not in self._files:
            path = self.folder / unquote(target.decode()).lstrip("/")
            if ".." in unquote(target.decode()).split("/") or not path.is_file():
                return None
            stat = path.stat()
            headers = (
                f'Accept-Ranges: bytes\r\nETag: "{stat.st_mtime_ns:x}"\r\n'
                f"Last-Modified: {formatdate(stat.st_mtime, usegmt=True)}\r\n"
            )
            self._files[target] = os.open(path, os.O_RDONLY), stat.st_size, headers
        return self._files[target]


class _Connection(asyncio.Protocol):
    """A connection answers one client's HTTP requests at the pace of the shared wire."""

    def __init__(self, wire: _Wire) -> None:
        self._wire = wire
        self._received = b""
        self._backed_up = False

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._wire.connections += 1
        self._established_at = self._wire.loop.time() + self._wire.round_trip

    def pause_writing(self) -> None:
        self._backed_up = True

    def resume_writing(self) -> None:
        self._backed_up = False

    def data_received(self, data: bytes) -> None:
        request, complete, rest = (self._received + data).partition(b"\r\n\r\n")
        self._received = rest if complete else request
        if not complete:
            return
        wire = self._wire
        wire.requests += 1
        self._close_after_answer = b"\r\nconnection: close" in request.lower()
        answer = self._answer(request)
        now = wire.loop.time()
        if now < self._established_at:
            wire.loop.call_at(self._established_at, self._queue, self._established_at, *answer)
        else:
            self._queue(now, *answer)

    def _answer(self, request: bytes) -> tuple[bytes, int, int, int]:
        """Return the head of the answer, the file's descriptor, and the offsets where the body starts and ends."""
        method, target, _ = request.split(b" ", 2)
        file = self._wire.file(target.partition(b"?")[0])
        is_read = method in (b"GET", b"HEAD")
        if file is None or not is_read:
            self._close_after_answer |= not is_read
            status = 404 if file is None else 405
            return _head(status, "", 0), -1, 0, 0
        descriptor, size, headers = file
        status = 200
        start, end = 0, size
        asked = _RANGE.search(request)
        if asked and any(asked.groups()):
            first, last = asked.groups()
            start = int(first) if first else max(0, size - int(last))
            end = min(size, int(last) + 1) if first and last else size
            if start >= end:
                return _head(416, f"Content-Range: bytes */{size}\r\n", 0), -1, 0, 0
            status = 206
            headers = f"{headers}Content-Range: bytes {start}-{end - 1}/{size}\r\n"
        body_end = end if method == b"GET" else start
        return _head(status, headers, end - start), descriptor, start, body_end

    def _queue(self, ready: float, head: bytes, descriptor: int, start: int, end: int) -> None:
        """Put the next piece of an answer on the wire, and schedule its delivery and the piece after it.

        Times are worked out from `ready` and not read from the clock, so that a late timer costs no bandwidth.
        """
        wire = self._wire
        if self._transport.is_closing():
            return
        if self._backed_up and not head:
            wire.loop.call_later(0.002, lambda: self._queue(wire.loop.time(), head, descriptor, start, end))
            return
        size = min(_TURN_BYTES, end - start)
        wire.free_at = max(wire.free_at, ready) + (len(head) + size) / wire.rate
        wire.loop.call_at(wire.free_at + wire.round_trip, self._deliver, head, descriptor, start, size, end)
        if start + size < end:
            wire.loop.call_at(wire.free_at, self._queue, wire.free_at, b"", descriptor, start + size, end)

    def _deliver(self, head: bytes, descriptor: int, start: int, size: int, end: int) -> None:
        """Send one piece of an answer to the client."""
        if not self._transport.is_closing():
            self._wire.bytes += size
            if size:
                self._transport.write(head + os.pread(descriptor, size, start))
            else:
                self._transport.write(head)
            if self._close_after_answer and start + size == end:
                self._transport.close()


def _head(status: int, headers: str, length: int) -> bytes:
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{headers}Content-Length: {length}\r\n\r\n".encode()


async def _serve(folder: Path, rate: float, round_trip: float) -> None:
    """Serve `folder`. Print the port first, and then the totals for each byte that arrives on standard input."""
    wire = _Wire(folder, rate, round_trip)
    server = await wire.loop.create_server(lambda: _Connection(wire), "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    # Standard input closes when the parent ends, however it ends.
    while await asyncio.to_thread(os.read, 0, 1):
        print(json.dumps([wire.requests, wire.bytes, wire.connections]), flush=True)


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])))
