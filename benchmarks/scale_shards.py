"""This loopback server makes WebDataset shards as they are asked for.

Each sample is an 8 by 8 BMP whose pixels come from its number, so all are distinct but the planted duplicates.
"""

import io
import os
import re
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

# One sample in this many is a planted duplicate.
ONE_IN = 100
_PIXEL_BYTES = 8 * 8 * 3
_RECORD_BYTES = 1024
_END_BYTES = 1024
_NAME_DIGITS = 9
_CHECKSUM = slice(148, 154)


def _template() -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "BMP")
    return file.getvalue()


TEMPLATE = _template()


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each number. No two numbers have the same hash."""
    numbers = numbers.astype("u8") * np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ numbers >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return numbers ^ numbers >> np.uint64(32)


def images(numbers: np.ndarray) -> np.ndarray:
    """Return a BMP file for each number, as a row of bytes. Every hundredth is a copy of any earlier one."""
    earlier = (_scrambled(numbers) % np.maximum(numbers, 1).astype("u8")).astype("i8")
    # A copy must not be made of another copy, so such a choice moves back by one.
    earlier -= earlier % ONE_IN == ONE_IN - 1
    originals = np.where(numbers % ONE_IN == ONE_IN - 1, earlier, numbers)
    words = _PIXEL_BYTES // 8
    rows = np.tile(np.frombuffer(TEMPLATE, "u1"), (len(numbers), 1))
    rows[:, -_PIXEL_BYTES:] = _scrambled(originals[:, None] * words + np.arange(words)).view("u1")
    return rows


def shard(first: int, count: int) -> bytes:
    """Return a tar of `count` samples, which are numbered from `first`."""
    member = tarfile.TarInfo(f"{0:0{_NAME_DIGITS}}.bmp")
    member.size = len(TEMPLATE)
    header = member.tobuf(tarfile.USTAR_FORMAT)
    numbers = np.arange(first, first + count)
    digits = numbers[:, None] // 10 ** np.arange(_NAME_DIGITS)[::-1] % 10
    checksums = int(header[_CHECKSUM], 8) + digits.sum(axis=1)
    records = np.zeros((count, _RECORD_BYTES), "u1")
    records[:, :512] = np.frombuffer(header, "u1")
    records[:, :_NAME_DIGITS] = digits + ord("0")
    records[:, _CHECKSUM] = checksums[:, None] // 8 ** np.arange(6)[::-1] % 8 + ord("0")
    records[:, 512 : 512 + len(TEMPLATE)] = images(numbers)
    return records.tobytes() + bytes(_END_BYTES)


class _Handler(BaseHTTPRequestHandler):
    """This handler serves a shard at each path of the form /SAMPLES_A_SHARD/NUMBER.tar."""

    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        path = re.fullmatch(r"/(\d+)/(\d+)\.tar", self.path)
        if not path:
            self.send_error(404)
            return
        count, number = map(int, path.groups())
        self.send_response(200)
        self.send_header("Content-Length", str(count * _RECORD_BYTES + _END_BYTES))
        self.send_header("ETag", '"1"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(shard(number * count, count))

    do_HEAD = do_GET

    def log_message(self, *details: object) -> None:
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    print(server.server_port, flush=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    # Standard input closes when the parent ends, however it ends.
    os.read(sys.stdin.fileno(), 1)
