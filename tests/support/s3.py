"""A real S3 server, SeaweedFS, and a proxy in front of it that logs requests and misbehaves on request."""

import http.client
import os
import threading
from contextlib import closing
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from benchmarks.seaweedfs import BUCKET, aws_environment, client_of, find_weed, seaweedfs

_prefixes = count()


class Prefix:
    """One test's part of a bucket, seen without the code under test."""

    def __init__(self, endpoint, client, name=BUCKET):
        self.endpoint, self.client, self.name = endpoint, client, name
        self.prefix = f"test-{next(_prefixes)}/"
        self.address = f"s3://{name}/{self.prefix[:-1]}"

    def another(self, name=BUCKET):
        return Prefix(self.endpoint, self.client, name)

    def at(self, path):
        return f"{self.address}/{path}"

    def write(self, files, **options):
        for path, content in files.items():
            if content is None:
                self.client.delete_object(Bucket=self.name, Key=self.prefix + path)
            else:
                self.client.put_object(Bucket=self.name, Key=self.prefix + path, Body=content, **options)

    def write_folder(self, folder, under=""):
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.write({under + path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})

    def read(self, path):
        return self.client.get_object(Bucket=self.name, Key=self.prefix + path)["Body"].read()

    def listing(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=self.prefix)
        found = [one for page in pages for one in page.get("Contents", []) if not one["Key"].endswith("/")]
        return {one["Key"].removeprefix(self.prefix): (one["ETag"], one["LastModified"]) for one in found}

    def files(self):
        return {path: self.read(path) for path in self.listing()}

    def unfinished_uploads(self):
        uploads = self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        return [one["Key"].removeprefix(self.prefix) for one in uploads if one["Key"].startswith(self.prefix)]


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: Message
    body: bytes


class Proxy(ThreadingHTTPServer):
    """`on_request` may change a request, or return `refusal(...)`, "drop", or "lose" to drop the answer only."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.store, self.url = urlsplit(endpoint).netloc, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.on_request = [], lambda request: None

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


def refusal(status, code, headers=None, more="", message="Refused."):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message>{more}</Error>".encode()
    return status, {"Content-Type": "application/xml", "Content-Length": len(body)} | (headers or {}), body


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, unquote(url.path), parse_qs(url.query, True), self.headers, body)
        self.server.requests.append(request)
        answer = order = self.server.on_request(request)
        if order in (None, "lose"):
            with closing(http.client.HTTPConnection(self.server.store)) as store:
                store.request(self.command, self.path, request.body, dict(request.headers))
                reply = store.getresponse()
                headers, content = dict(reply.getheaders()), reply.read()
            if headers.pop("Transfer-Encoding", None):
                headers["Content-Length"] = len(content)
            answer = reply.status, headers, content
        if order in ("drop", "lose"):
            self.close_connection = True
            return
        self.send_response_only(answer[0])
        for name, value in answer[1].items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else answer[2])

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


@pytest.fixture(autouse=True)
def _no_real_store(monkeypatch):
    """A stray s3:// address in any test leads to a closed port on this machine, and never to AWS."""
    for name, value in aws_environment("http://127.0.0.1:1").items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def s3_server():
    pytest.importorskip("botocore", reason="the s3 extra is not installed")
    if not find_weed():
        pytest.skip("SeaweedFS's `weed` is neither on PATH nor in .venv-s3/bin")
    with seaweedfs() as endpoint:
        yield Prefix(endpoint, client_of(endpoint))


@pytest.fixture
def bucket(s3_server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in aws_environment(s3_server.endpoint).items():
        monkeypatch.setenv(name, value)
    return s3_server.another()


@pytest.fixture
def s3_proxy(bucket, monkeypatch):
    with Proxy(bucket.endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
        proxy.shutdown()
