"""Each test holds one thing that we rely on and that a library does not promise.

A failure here means that the library has changed. The test's name says what changed, and its docstring what to adapt.
"""

import asyncio
import importlib
import io
import multiprocessing
import socket
import struct
import threading
import zlib
from urllib.parse import parse_qs, urlsplit

import httpx2
import huggingface_hub
import numpy as np
import pytest
import soundfile
from aiohttp import StreamReader
from huggingface_hub.utils import http_backoff
from huggingface_hub.utils._http import default_client_factory
from PIL import Image

from nra_reader.media.clips import open_clip
from nra_reader.media.decode import decode_audio, decode_image
from nra_reader.media.deep_images import is_deep
from nra_reader.media.orientation import orientation_of
from nra_reader.storage.addresses import S3Address
from nra_reader.storage.http.network import network
from nra_reader.storage.hub.url_cache import SharedUrlCache
from nra_reader.storage.retry import RetryableError
from nra_reader.storage.s3 import connection
from nra_writer.net import hub_timeouts, web

ARRIVED = b"the start of the body"


def read_a_body_that_is_cut_short(monkeypatch):
    """Return what `web.request` yields of a body whose connection has failed before the first read."""
    streams = []
    read_body = web._body

    def noting_the_stream(http, reply, where):
        streams.append(reply.content)
        return read_body(http, reply, where)

    async def wait_for_the_failure():
        async with asyncio.timeout(30):
            while streams[0].exception() is None:
                await asyncio.sleep(0.001)

    def answer_and_hang_up():
        peer, _ = listener.accept()
        with peer, peer.makefile("rb") as request:
            while request.readline().strip():
                pass
            peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n" + ARRIVED)

    monkeypatch.setattr(web, "_body", noting_the_stream)
    pieces = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer_and_hang_up, daemon=True).start()
        with web.request("GET", f"http://127.0.0.1:{listener.getsockname()[1]}/file") as response:
            network().run(wait_for_the_failure())
            with pytest.raises(RetryableError, match="cuts its answer short"):
                pieces.extend(response.body)
    return b"".join(pieces)


def test_aiohttp_gives_up_its_buffer_after_set_exception_none(monkeypatch):
    """`web._arrived_before` relies on this."""
    assert read_a_body_that_is_cut_short(monkeypatch) == ARRIVED


def test_a_cut_body_is_still_retryable_if_aiohttp_refuses_set_exception_none(monkeypatch):
    """This is the fallback of `web._arrived_before`."""
    set_exception = StreamReader.set_exception

    def refusing_none(stream, error, *cause):
        if error is None:
            raise TypeError("an exception is needed")
        set_exception(stream, error, *cause)

    monkeypatch.setattr(StreamReader, "set_exception", refusing_none)
    assert read_a_body_that_is_cut_short(monkeypatch) == b""


@pytest.mark.parametrize("close_can_be_wrapped", [True, False])
def test_huggingface_hub_calls_close_on_the_session_that_it_drops_after_a_failed_connection(close_can_be_wrapped):
    """`hub_timeouts._limit_the_next_session_too` relies on this. Its fallback is the next `limit_silence`."""
    timeouts = []

    def answer(request):
        timeouts.append(request.extensions["timeout"]["read"])
        if len(timeouts) == 1:
            raise httpx2.ConnectError("refused")
        return httpx2.Response(200)

    class ReadOnlyClose(httpx2.Client):
        close = property(lambda client: super().close)

    client_type = httpx2.Client if close_can_be_wrapped else ReadOnlyClose
    huggingface_hub.set_client_factory(lambda: client_type(transport=httpx2.MockTransport(answer), timeout=None))
    try:
        for _ in range(2):
            hub_timeouts.limit_silence()
            http_backoff("GET", "http://127.0.0.1/", base_wait_time=0)
    finally:
        huggingface_hub.set_client_factory(default_client_factory)
    limit = hub_timeouts.SILENCE_SECONDS
    retry_limit = limit if close_can_be_wrapped else None
    assert timeouts == [limit, retry_limit, limit]


def test_botocore_marks_a_presigned_request_with_is_presign_request(monkeypatch):
    """`connection._accept_charges` relies on this. Signing sends no request."""
    pytest.importorskip("botocore", reason="the s3 extra is not installed")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    query = parse_qs(urlsplit(connection.sign(S3Address("data", "a.nra")).url).query)
    assert query["x-amz-request-payer"] == ["requester"]
    assert query["X-Amz-SignedHeaders"] == ["host"]


@pytest.mark.parametrize("name", ["auth", "credentials", "endpoint", "hooks", "parsers", "utils"])
def test_botocore_logs_secrets_under_the_loggers_that_we_filter(name):
    """The filters at the end of `connection` rely on these names."""
    pytest.importorskip("botocore", reason="the s3 extra is not installed")
    module = importlib.import_module(f"botocore.{name}")
    logger = getattr(module, "logger", None) or module.LOG
    assert logger.name == f"botocore.{name}"
    assert logger.filters


def png_of_16_bits(pixels, colour_type):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    height, width, _ = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0)
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(("colour_type", "bands"), [(2, 3), (4, 2), (6, 4)])
def test_pillow_decodes_a_png_in_the_raw_mode_that_its_tile_is_given(colour_type, bands):
    """`deep_images._read_deep_png` relies on this."""
    pixels = np.random.default_rng(0).integers(0, 1 << 16, (3, 5, bands), np.uint16)
    assert np.array_equal(decode_image(png_of_16_bits(pixels, colour_type)), pixels)


@pytest.mark.parametrize(("highest", "deep"), [(100, False), (255, False), (1023, True)])
def test_pillow_has_the_highest_value_of_a_ppm_in_its_tile(highest, deep):
    """`deep_images.is_deep` relies on this."""
    content = b"P6 1 1 %d\n" % highest + bytes(6)
    assert is_deep(Image.open(io.BytesIO(content)), content) is deep


def test_pillow_empties_an_images_tile_only_when_it_is_loaded():
    """`orientation.orientation_of` relies on this."""
    file = io.BytesIO()
    Image.new("RGB", (2, 2)).save(file, "PNG")
    image = Image.open(file)
    assert orientation_of(image) == 1
    assert image.tile
    image.load()
    assert not image.tile


def test_soundfile_asks_seekable_before_it_seeks_after_a_read():
    """`_SoundFile.seekable` relies on this."""
    file = io.BytesIO()
    soundfile.write(file, np.linspace(-0.5, 0.5, 5000), 8000, format="FLAC")
    content = bytearray(file.getvalue())
    # These bytes end the count of frames in FLAC's header. An encoder that writes to a pipe leaves them 0.
    content[22:26] = bytes(4)
    with open_clip(bytes(content)) as clip:
        assert clip.stated_frames is None
    assert decode_audio(bytes(content)).shape == (5000,)


def test_multiprocessing_hands_a_descriptor_to_a_spawned_process_through_dup_fd():
    """`SharedUrlCache.__reduce__` relies on this, and on `get_spawning_popen`."""
    cache = SharedUrlCache()
    child = multiprocessing.get_context("spawn").Process(target=cache.write, args=("name", b"from the child"))
    child.start()
    child.join()
    assert cache.read("name") == b"from the child"
