"""A loopback file server that answers ranges, logs what it is asked, and misbehaves on request."""

import gzip
import re
import socket
import struct
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

FAULTS = (
    "ignore-range",  # 200 with the whole file
    "other-range",  # 206 for a range that starts one byte off, and says so
    "compress",  # 206 with a gzipped body
    "reset",  # no answer, and a TCP reset
    "stall",  # no answer
    "stall-body",  # half the body, then nothing
    "short",  # half the body, then a close
    "unsized-short",  # half the body with no Content-Length, so that it looks whole
    "long",  # more bytes than the range holds
    "wrong-bytes",  # right headers, and every bit of the body flipped
    "garbage",  # not HTTP
)


@dataclass
class Request:
    method: str
    path: str  # unquoted, without the query
    target: str  # as it was sent
    headers: Message
    range: tuple[int, int] | None  # first and last byte
    time: float = field(default_factory=time.monotonic)
    fault: str | int | None = None
    sent: int = 0


@dataclass
class _Fault:
    kind: str | int
    times: float
    after: int
    path: str
    headers: dict


class FolderServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, folder, *, tls=None, validators=("ETag", "Last-Modified")):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.folder = Path(folder)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.validators = validators
        self.requests = []
        self.connections = set()
        # Called with each Request before it is answered. It may block, or return a fault.
        self.on_request = lambda request: None
        self.stopped = threading.Event()
        self._faults = []
        self._lock = threading.Lock()

    @property
    def bytes_sent(self):
        return sum(request.sent for request in self.requests)

    def fail(self, kind, *, times=1, after=0, path="", headers=None):
        """Meet `times` requests (None: all) whose path holds `path` with one of FAULTS or a status, `after` some."""
        assert isinstance(kind, int) or kind in FAULTS, kind
        self._faults.append(_Fault(kind, float("inf") if times is None else times, after, path, headers or {}))

    def heal(self):
        self._faults.clear()

    def next_fault(self, request):
        if kind := self.on_request(request):
            return kind, {}
        with self._lock:
            for fault in self._faults:
                if fault.times and fault.path in request.path:
                    if fault.after:
                        fault.after -= 1
                    else:
                        fault.times -= 1
                        return fault.kind, fault.headers
        return None, {}

    def process_request(self, request, client_address):
        self.connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request):
        self.connections.discard(request)
        super().close_request(request)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # Clients hang up on purpose.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        span = (int(asked[1]), int(asked[2] or sys.maxsize)) if asked else None
        request = Request(self.command, unquote(urlsplit(self.path).path), self.path, self.headers, span)
        self.server.requests.append(request)
        request.fault, headers = self.server.next_fault(request)
        file = self.server.folder / request.path.lstrip("/")
        if isinstance(request.fault, int):
            self._answer(request, request.fault, headers, b"")
        elif request.fault in ("reset", "stall", "garbage"):
            self._give_no_answer(request.fault)
        elif ".." in request.path.split("/") or not file.is_file():
            self._answer(request, 404, {}, b"")
        else:
            self._send_file(request, file, dict(headers))

    do_HEAD = do_GET

    def _give_no_answer(self, fault):
        self.close_connection = True
        if fault == "stall":
            self.server.stopped.wait()
        elif fault == "garbage":
            self.wfile.write(b"\x00\x01 this is not HTTP\r\n\r\n")
        else:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    def _send_file(self, request, file, headers):
        stat = file.stat()
        known = {
            "ETag": f'"{stat.st_ino:x}-{stat.st_mtime_ns:x}-{stat.st_size:x}"',
            "Last-Modified": formatdate(stat.st_mtime, usegmt=True),
        }
        headers = {"Accept-Ranges": "bytes"} | {name: known[name] for name in self.server.validators} | headers
        status, first, last = 200, 0, stat.st_size - 1
        if request.range and request.fault != "ignore-range":
            status, first, last = 206, request.range[0], min(request.range[1], last)
            if first > last:
                return self._answer(request, 416, {"Content-Range": f"bytes */{stat.st_size}"}, b"")
            if request.fault == "other-range":
                first, last = (first - 1, last - 1) if first else (1, last)
            headers["Content-Range"] = f"bytes {first}-{last}/{stat.st_size}"
        with file.open("rb") as opened:
            opened.seek(first)
            body = opened.read(last - first + 1)
        if request.fault == "compress":
            body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
        elif request.fault == "wrong-bytes":
            body = body.translate(bytes(range(255, -1, -1)))
        elif request.fault == "long":
            body += b"and more"
        return self._answer(request, status, headers, body)

    def _answer(self, request, status, headers, body):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        if request.fault != "unsized-short":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if request.fault in ("short", "unsized-short", "stall-body"):
            body, self.close_connection = body[: len(body) // 2], True
        if request.method == "GET":
            view = memoryview(body)
            for start in range(0, len(body), 1 << 18):
                # Counted first, so that a client which has its bytes finds them in the log.
                request.sent = min(len(body), start + (1 << 18))
                self.wfile.write(view[start : request.sent])
        if request.fault == "stall-body":
            self.server.stopped.wait()

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_folder(folder, **options):
    """Gives a FolderServer: `.url`, `.requests`, `.bytes_sent`, `.fail(...)` and `.heal()`."""
    with FolderServer(folder, **options) as server:
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.stopped.set()
            server.shutdown()
            thread.join()
            for connection in list(server.connections):
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)
