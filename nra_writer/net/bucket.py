"""Listing, reading and writing small objects in a bucket. Each request is retried after a temporary failure."""

import hashlib
import os
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, TypeVar

from nra_reader.errors import StorageError
from nra_reader.storage.addresses import S3Address
from nra_reader.storage.http import settings
from nra_reader.storage.http.client import Client, Response, exact_url
from nra_reader.storage.http.network import network
from nra_reader.storage.retry import RetryPolicy, with_retries
from nra_reader.storage.s3 import connection
from nra_reader.storage.s3.errors import S3Error
from nra_reader.threads import map_ahead

T = TypeVar("T")
R = TypeVar("R")

# Our own state lies in a folder of this name, in a target and in a work folder. A source skips any folder that has one.
STATE_FOLDER = ".nra-pipeline"
# Give this as `over`, in the place of an ETag, for an object that must not exist yet.
ABSENT = ""
_AT_ONCE = 16
# The buckets that have answered this process, and so get the full number of retries.
_contacted: set[str] = set()


class Listed(NamedTuple):
    """What a listing tells of an object."""

    size: int
    etag: str


class Stored(NamedTuple):
    """What a HEAD or a GET tells of an object. `content` is empty after a HEAD."""

    size: int
    etag: str
    # The SHA-256 that the uploader put in the object's metadata, or "" if there is none.
    sha256: str
    # Seconds since the object was written, by the store's own clock.
    age: float
    content: bytes


def request(address: S3Address, operation: str, **parameters: Any) -> Any:
    """Call an operation of botocore's client on the address's bucket, with retries, and return its reply."""
    policy = RetryPolicy(str(address), settings.retries(), contacted=address.bucket in _contacted)
    reply = with_retries(lambda: connection.call(address, operation, **parameters), policy)
    _contacted.add(address.bucket)
    return reply


def side_by_side(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `work(item)` for each item, in order, computed on as many threads as suit requests to a bucket."""
    return list(map_ahead(work, items, _AT_ONCE, ahead=_AT_ONCE))


@contextmanager
def unless_missing() -> Iterator[None]:
    """Suppress the error for a missing object or upload in this block, but not that for a missing bucket."""
    try:
        yield
    except S3Error as error:
        if error.status != 404 or error.code == "NoSuchBucket":
            raise


def list_prefix(prefix: S3Address) -> Iterator[tuple[str, Listed]]:
    """Yield the whole key, and the size and ETag, of each object whose key starts with the prefix."""
    for page in _pages(prefix):
        yield from _objects(page)


def list_folder(folder: S3Address) -> tuple[dict[str, Listed], list[str]]:
    """Return the files directly in a folder, by name, and the names of the folders directly in it."""
    prefix = folder.child("")
    files = {}
    folders = []
    for page in _pages(prefix, Delimiter="/"):
        for key, listed in _objects(page):
            # Some tools mark a folder with an empty object whose key is the prefix itself.
            if key != prefix.key:
                files[key[len(prefix.key) :]] = listed
        folders += [entry["Prefix"][len(prefix.key) : -1] for entry in page.get("CommonPrefixes", [])]
    return files, folders


def head(address: S3Address) -> Stored | None:
    """Return what is known of an object without its content, or None if there is no such object."""
    return _stored(address, "head_object")


def get(address: S3Address) -> Stored | None:
    """Return an object with its content, or None if there is no such object."""
    return _stored(address, "get_object")


def put(address: S3Address, content: bytes, *, over: str | None = None, sha256: str = "") -> str | None:
    """Write an object, and return its new ETag. `sha256` goes into its metadata.

    With `over`, the write is conditional: it replaces only the object with that ETag, or no object if `over` is ABSENT.
    The result is None if the condition fails, unless the object there has this very content.
    """
    condition = {}
    if over == ABSENT:
        condition["IfNoneMatch"] = "*"
    elif over is not None:
        condition["IfMatch"] = over
    metadata = {"sha256": sha256} if sha256 else {}
    md5 = md5_header(content)
    try:
        reply = request(
            address, "put_object", Key=address.key, Body=content, ContentMD5=md5, Metadata=metadata, **condition
        )
        return quoted(reply["ETag"])
    except S3Error as error:
        # S3 answers If-Match on a missing object with 404.
        if not condition or (error.status != 412 and error.code != "NoSuchKey"):
            raise
    # Our own first try may have landed, and its answer been lost.
    stored = get(address)
    return stored.etag if stored and stored.content == content else None


def delete(addresses: Iterable[S3Address]) -> None:
    """Delete these objects, several at a time. An object that is missing already is no error."""

    def delete_one(address: S3Address) -> None:
        with unless_missing():
            request(address, "delete_object", Key=address.key)

    # Each object gets its own request, since stores disagree on the checksum that a batch needs.
    # S3 does not charge for deletes, single or batched.
    side_by_side(delete_one, addresses)


def require_conditional_puts(folder: S3Address) -> None:
    """Raise StorageError unless the store honours If-Match and If-None-Match on a put.

    Some stores refuse a condition and some ignore it, so this tries both kinds on a probe object in `folder`.
    """
    probe = folder.child(f"{STATE_FOLDER}/probe-{os.urandom(8).hex()}")
    etag = put(probe, b"first")
    try:
        # The first two conditions are false, and the third is true.
        if put(probe, b"second", over=ABSENT) or put(probe, b"third", over=quoted("0" * 32)):
            fault = "ignores"
        elif not put(probe, b"fourth", over=etag):
            fault = "refuses"
        else:
            fault = ""
    except S3Error as error:
        if error.status not in (400, 405, 501):
            raise
        fault = "refuses"
    finally:
        delete([probe])
    if fault:
        raise StorageError(
            f"{folder}: this store {fault} conditional puts (If-Match and If-None-Match), so two runs could undo each "
            "other's work. Upgrade it or use another store. `pack -o s3://` writes an archive without them."
        )


def is_open_to_anyone(address: S3Address) -> bool:
    """Return whether the store gives this object to a request that is not signed."""
    client = Client(settings.timeout(), connection.CERTIFICATE_VARIABLE)

    def ask() -> Response:
        # A signed URL less its query is the object's plain address, in whatever style this store takes.
        url = exact_url(connection.sign(address).url.partition("?")[0])
        return network().run(client.send(url, (0, 1), None, str(address)))

    response = with_retries(ask, RetryPolicy(str(address), settings.retries(), contacted=True))
    return response.file_size is not None


def shows_archives_to_anyone(folder: S3Address) -> bool:
    """Return whether an archive in this folder could be read without credentials.

    A policy may open only the names that end in `.nra`, so this writes, tries and deletes an object of such a name.
    """
    probe = folder.child(f"{STATE_FOLDER}/probe-{os.urandom(8).hex()}.nra")
    put(probe, b"probe")
    try:
        return is_open_to_anyone(probe)
    finally:
        delete([probe])


def md5_header(content: bytes) -> str:
    """Return the Content-MD5 header for some bytes, by which the store checks what it receives."""
    return b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()


def quoted(etag: str) -> str:
    """Return an ETag in quotes, as a header has it. Some stores leave the quotes out elsewhere."""
    return '"' + etag.strip('"') + '"'


def seconds_since(moment: datetime, reply: Any) -> float:
    """Return the seconds from `moment` to the Date of a botocore reply, or to our own time if it has no Date.

    The store's clock is preferred since `moment` comes from it too.
    """
    date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
    now = parsedate_to_datetime(date) if date else datetime.now(moment.tzinfo)
    return (now - moment).total_seconds()


def _stored(address: S3Address, operation: str) -> Stored | None:
    """Return an object as `head_object` or `get_object` gives it, or None if there is no such object."""
    with unless_missing():
        reply = request(address, operation, Key=address.key)
        sha256 = next((value for name, value in reply.get("Metadata", {}).items() if name.lower() == "sha256"), "")
        age = seconds_since(reply["LastModified"], reply)
        return Stored(reply.get("ContentLength", 0), quoted(reply["ETag"]), sha256, age, reply.get("Body", b""))
    return None


def _pages(prefix: S3Address, **options: str) -> Iterator[Any]:
    """Yield each page of the listing of the objects under a prefix. `options` go to `list_objects_v2`."""
    while True:
        page = request(prefix, "list_objects_v2", Prefix=prefix.key, **options)
        yield page
        if not page.get("IsTruncated"):
            return
        options["ContinuationToken"] = page["NextContinuationToken"]


def _objects(page: Any) -> Iterator[tuple[str, Listed]]:
    """Return the key, and the size and ETag, of each object in one page of a listing."""
    return ((entry["Key"], Listed(entry["Size"], quoted(entry["ETag"]))) for entry in page.get("Contents", []))
