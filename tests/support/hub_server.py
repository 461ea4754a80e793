"""The Hub stand-in's HTTP: the log of requests, byte ranges, and faults."""

import json
import re
import socket
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from tests.support.hub_repos import Refusal
from tests.support.hub_routes import Reply, answer, route


@dataclass
class Request:
    kind: str
    method: str
    path: str
    query: dict[str, str]
    # Names are in lower case.
    headers: dict[str, str]
    # Whether it came to the origin of the signed URLs, which no token may reach.
    signed: bool
    received: int
    status: int | None = None
    sent: int = 0

    @property
    def token(self):
        return self.headers.get("authorization", "").removeprefix("Bearer ") or None


@dataclass
class Fault:
    kind: str | None
    how: int | str | Callable
    times: int | None
    skip: int
    path: str
    landed: bool
    headers: dict
    message: str
    fired: int = 0

    def takes(self, request):
        if self.kind not in (None, request.kind) or self.path not in request.path or self.fired == self.times:
            return False
        if self.skip:
            self.skip -= 1
            return False
        self.fired += 1
        return True


class Server(ThreadingHTTPServer):
    request_queue_size = 512
    block_on_close = False

    def __init__(self, hub, signed):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub, self.signed = hub, signed
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def _serve(self):
        hub, address = self.server.hub, urlsplit(self.path)
        body = self._read_body()
        if body is None or hub.stopped.is_set():
            return self._reset()
        kind, names = route(self.command, address.path, self.server.signed)
        headers = {name.lower(): value for name, value in self.headers.items()}
        query = dict(parse_qsl(address.query))
        request = Request(kind, self.command, address.path, query, headers, self.server.signed, len(body))
        with hub.lock:
            hub.requests.append(request)
            fault = next((fault for fault in hub.faults if fault.takes(request)), None)
        how = fault and fault.how
        if callable(how) and not fault.landed:
            how(request)
        reply = None
        if not fault or fault.landed or callable(how) or how in ("short", "corrupt"):
            try:
                with hub.lock:
                    hub.count_against_limits(request)
                    reply = answer(hub, request, names, body)
            except Refusal as refusal:
                reply = Reply(refusal.status, refusal.body, refusal.headers)
        if callable(how) and fault.landed:
            how(request)
        if how == "stall":
            hub.stopped.wait(120)
        if how in ("reset", "stall"):
            return self._reset()
        if isinstance(how, int):
            refusal = Refusal(how, fault.message, headers=fault.headers)
            reply = Reply(how, refusal.body, refusal.headers)
        if how == "html":
            reply = Reply(502, b"<html>Bad gateway</html>", {"Content-Type": "text/html"})
        return self._send(request, reply, how)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _serve

    def _read_body(self):
        """None when the client went away in the middle."""
        if self.headers.get("Transfer-Encoding") != "chunked":
            size = int(self.headers.get("Content-Length", 0))
            return body if len(body := self.rfile.read(size)) == size else None
        chunks = []
        while line := self.rfile.readline():
            size = int(line, 16)
            chunks.append(self.rfile.read(size + 2)[:-2])
            if size == 0:
                return b"".join(chunks)
        return None

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def _send(self, request, reply, how):
        status, body, headers = reply.status, reply.body, dict(reply.headers)
        if isinstance(body, Path):
            status, start, size = _span(request, body.stat().st_size, headers)
            if request.method != "HEAD":
                with body.open("rb") as file:
                    file.seek(start)
                    body = file.read(size)
        else:
            if not isinstance(body, bytes):
                body, headers["Content-Type"] = json.dumps(body, default=str).encode(), "application/json"
            size = len(body)
        if request.method == "HEAD":
            body = b""
        elif how == "short":
            body, self.close_connection = body[: size // 2], True
        elif how == "corrupt" and body:
            body = body[: size // 2] + bytes([body[size // 2] ^ 1]) + body[size // 2 + 1 :]
        request.status, request.sent = status, len(body)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": size}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


def _span(request, size, headers):
    """The status, offset and size of the answer to a request for a file."""
    headers["Accept-Ranges"] = "bytes"
    match = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("range", ""))
    if not match:
        return 200, 0, size
    first, last = match.groups()
    start = int(first) if first else max(0, size - int(last))
    end = min(size, int(last) + 1) if first and last else size
    if start >= end:
        headers["Content-Range"] = f"bytes */{size}"
        return 416, 0, 0
    headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    return 206, start, end - start
