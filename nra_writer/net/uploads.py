"""Multipart uploads of large objects to a bucket. The store checks each part, and a killed upload is resumed."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from nra_reader.errors import StorageError, TransientError
from nra_reader.limits import MiB
from nra_reader.storage.addresses import S3Address
from nra_reader.storage.s3.errors import S3Error
from nra_reader.threads import map_ahead
from nra_writer.net import bucket, upload_notes
from nra_writer.net.bucket import quoted, request, unless_missing

# S3 takes up to 10,000 parts of 5 MiB to 5 GiB.
PART_BYTES = 16 * MiB
COPIED_PART_BYTES = 512 * MiB
_MAX_PARTS = 10_000
_PARTS_AT_ONCE = 4


class Parts(Struct, frozen=True):
    """An upload whose parts have all arrived. Readers see nothing of it until it is completed."""

    id: str
    etags: list[str]
    sha256: str


class Unfinished(NamedTuple):
    """A multipart upload that has been neither completed nor aborted."""

    address: S3Address
    id: str


class UploadEndedError(TransientError):
    """Someone else completed or aborted an upload while its parts were sent."""


def upload(address: S3Address, file: Path, sha256: str | None = None) -> None:
    """Upload a file, so that the object appears whole or not at all. A large file goes in parts, and can be resumed.

    With `sha256`, a file that does not hash to it is refused.
    """
    if file.stat().st_size <= PART_BYTES:
        content = file.read_bytes()
        actual_sha256 = hashlib.sha256(content).hexdigest()
        if sha256 not in (None, actual_sha256):
            raise _changed(file, address)
        bucket.put(address, content, sha256=actual_sha256)
        return
    earlier = _uploads_to(address)
    parts = _send_parts(address, file, sha256, earlier)
    if parts.id not in earlier:
        _finish(address, parts)
        return
    try:
        _finish(address, parts)
    except UploadEndedError:
        # A resumed upload may have lost to a write that came after its start. A new upload cannot.
        _finish(address, _send_parts(address, file, parts.sha256, earlier=[]))


def send_parts(address: S3Address, file: Path, sha256: str | None = None) -> Parts:
    """Send a file's parts and leave the upload open. A killed upload of the same file is resumed."""
    return _send_parts(address, file, sha256, _uploads_to(address))


def _send_parts(address: S3Address, file: Path, sha256: str | None, earlier: list[str]) -> Parts:
    """Send the parts of a file that have not arrived yet, and return the upload, which is still open.

    `earlier` has the ids of unfinished uploads to this address, and one that holds parts of this same file is resumed.
    If the bytes that were read do not hash to `sha256`, the upload is aborted and StorageError is raised.
    """
    with file.open("rb") as opened:
        # The hash is stored with the object, and has to be stated before the first part.
        sha256 = sha256 or hashlib.file_digest(opened, "sha256").hexdigest()
        spans = _spans(os.fstat(opened.fileno()).st_size, PART_BYTES)
        hasher = hashlib.sha256()

        def read_part(number: int) -> bytes:
            """Return a part's bytes, or nothing for a part of an earlier upload that this file is too short for."""
            if number not in spans:
                return b""
            return os.pread(opened.fileno(), len(spans[number]), spans[number].start)

        def read_and_hash_parts() -> Iterator[tuple[int, bytes]]:
            for number in spans:
                content = read_part(number)
                hasher.update(content)
                yield number, content

        def send_part(part: tuple[int, bytes]) -> str:
            """Upload a part, given its number and its bytes, unless it has arrived already. Return its ETag."""
            number, content = part
            if number in arrived:
                return arrived[number]
            where = {"Key": address.key, "UploadId": id_, "PartNumber": number}
            reply = request(address, "upload_part", **where, Body=content, ContentMD5=bucket.md5_header(content))
            return quoted(reply["ETag"])

        id_, arrived = _resumable(address, earlier, read_part)
        if not id_:
            id_ = begin(address, sha256)
        with _aborting_if_refused(address, id_):
            etags = list(map_ahead(send_part, read_and_hash_parts(), _PARTS_AT_ONCE))
    if hasher.hexdigest() != sha256:
        abort(address, id_)
        raise _changed(file, address)
    return Parts(id_, etags, sha256)


def complete(address: S3Address, parts: Parts) -> bool:
    """Complete an upload, and return whether the object now has its bytes.

    An upload completes once, so a late repeat replaces nothing newer. Success alone shows nothing: S3 orders writes by
    when they began, and keeps a put or a delete that came after the upload's start.
    """
    numbered = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(parts.etags, 1)]
    try:
        where = {"Key": address.key, "UploadId": parts.id}
        request(address, "complete_multipart_upload", **where, MultipartUpload={"Parts": numbered})
    except S3Error as error:
        if error.code not in ("NoSuchUpload", "InvalidPart"):
            raise
        if error.code == "InvalidPart":
            # The upload may still be open, so its note stays.
            return has_landed(address, parts)
    upload_notes.delete(address, parts.id)
    return has_landed(address, parts)


def has_landed(address: S3Address, parts: Parts) -> bool:
    """Return whether the object at `address` has the content of this upload, by the SHA-256 in its metadata."""
    stored = bucket.head(address)
    return stored is not None and stored.sha256 == parts.sha256


def is_waiting(address: S3Address, parts: Parts) -> bool:
    """Return whether this upload is still open, with exactly these parts, so that it can be completed."""
    return _arrived(address, parts.id) == dict(enumerate(parts.etags, 1))


def copy(source: S3Address, etag: str, address: S3Address) -> bool:
    """Copy an object within the store, and return True. Return False if `source` no longer has the ETag `etag`.

    The copy goes in parts, so that the source can be checked again before the copy appears. S3 has a condition for
    that, but SeaweedFS fails it for any object that was uploaded in parts.
    """

    def copy_part(number: int) -> str:
        where = {"Key": address.key, "UploadId": id_, "PartNumber": number}
        span = spans[number]
        source_range = {"CopySourceRange": f"bytes={span.start}-{span.stop - 1}"} if len(spans) > 1 else {}
        copy_source = {"Bucket": source.bucket, "Key": source.key}
        reply = request(address, "upload_part_copy", **where, **source_range, CopySource=copy_source)
        return quoted(reply["CopyPartResult"]["ETag"])

    def source_if_unchanged() -> bucket.Stored | None:
        current = bucket.head(source)
        return current if current and current.etag == etag else None

    stored = source_if_unchanged()
    if stored is None:
        return False
    destination = bucket.head(address)
    if destination and stored.sha256 and destination.sha256 == stored.sha256:
        return True
    id_ = begin(address, stored.sha256)
    spans = _spans(stored.size, COPIED_PART_BYTES)
    try:
        with _aborting_if_refused(address, id_):
            etags = bucket.side_by_side(copy_part, spans)
        if source_if_unchanged():
            _finish(address, Parts(id_, etags, stored.sha256))
            return True
    except (S3Error, UploadEndedError):
        # Another publisher that makes the same copy aborts our upload, and may go on to replace the source.
        if has_landed(address, Parts(id_, [], stored.sha256)) and stored.sha256:
            return True
        if source_if_unchanged():
            raise
    abort(address, id_)
    return False


def unfinished(prefix: S3Address) -> list[Unfinished]:
    """Return every unfinished upload to one key, or into a folder, on any store.

    Their parts are paid for, and no listing of objects shows them. For a folder this lists all of its objects too.
    """
    uploads = listed(prefix)
    if not prefix.key or prefix.key.endswith("/"):
        uploads += [Unfinished(address, id_) for address, id_ in upload_notes.under(prefix)]
    return list(dict.fromkeys(uploads))


def listed(prefix: S3Address) -> list[Unfinished]:
    """Return the uploads that the store itself lists under a prefix. Some stores list only those to that exact key."""
    uploads = []
    page_markers: dict[str, str] = {}
    while True:
        page = request(prefix, "list_multipart_uploads", Prefix=prefix.key, **page_markers)
        uploads += [
            Unfinished(prefix._replace(key=entry["Key"]), entry["UploadId"]) for entry in page.get("Uploads", [])
        ]
        if not page.get("IsTruncated"):
            return [entry for entry in uploads if entry.address.key.startswith(prefix.key)]
        page_markers = {
            name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker") if page.get(f"Next{name}")
        }


def age(upload: Unfinished) -> float:
    """Return the seconds since an upload's first part arrived, since not every store says when an upload began.

    An upload with no part costs nothing, and its age is 0, as is that of an upload that has ended.
    """
    with unless_missing():
        page = request(upload.address, "list_parts", Key=upload.address.key, UploadId=upload.id, MaxParts=1)
        return max((bucket.seconds_since(part["LastModified"], page) for part in page.get("Parts", [])), default=0)
    return 0


def abort(address: S3Address, id_: str) -> None:
    """Abort an upload, which deletes its parts, and delete its note. An upload that has ended already is no error."""
    with unless_missing():
        request(address, "abort_multipart_upload", Key=address.key, UploadId=id_)
    upload_notes.delete(address, id_)


def _uploads_to(address: S3Address) -> list[str]:
    """Return the ids of the unfinished uploads to exactly this key."""
    return [upload.id for upload in listed(address) if upload.address == address]


def _spans(size: int, least: int) -> dict[int, range]:
    """Return the range of bytes of each part of an object of `size` bytes, by part number from 1.

    Parts have `least` bytes, or more if there would be too many. An empty object has one empty part.
    """
    step = max(least, -(-size // _MAX_PARTS))
    starts = range(0, max(size, 1), step)
    return {number: range(start, min(start + step, size)) for number, start in enumerate(starts, 1)}


def begin(address: S3Address, sha256: str) -> str:
    """Start an upload that `unfinished` will find, and return its id."""
    metadata = {"sha256": sha256} if sha256 else {}
    id_ = str(request(address, "create_multipart_upload", Key=address.key, Metadata=metadata)["UploadId"])
    # Some stores list an upload only under its exact key. There a note is the only way to find it from its folder.
    shorter_prefix = address._replace(key=address.key[:-1])
    if Unfinished(address, id_) not in listed(shorter_prefix):
        upload_notes.write(address, id_)
    return id_


@contextmanager
def _aborting_if_refused(address: S3Address, id_: str) -> Iterator[None]:
    """Abort the upload if the store refuses a part for good in this block.

    After any other failure the upload stays open, so that another try can resume it. If someone else has ended it,
    UploadEndedError is raised.
    """
    try:
        yield
    except S3Error as error:
        if error.code == "NoSuchUpload":
            raise _ended(address) from None
        abort(address, id_)
        raise


def _finish(address: S3Address, parts: Parts) -> None:
    """Complete an upload, and abort all others to the same key. Raise if the object does not have its bytes then."""
    if not complete(address, parts):
        raise _ended(address)
    for other in _uploads_to(address):
        abort(address, other)


def _resumable(address: S3Address, earlier: list[str], read: Callable[[int], bytes]) -> tuple[str, dict[int, str]]:
    """Return the id of an upload in `earlier` whose parts match this file, and their ETags by number, or ("", {}).

    `read` returns the file's part of a number. The first part must have arrived, since an archive's first part holds a
    hash of the rest, and so shows that the upload is of this same file.
    """
    for id_ in earlier:
        arrived = _arrived(address, id_)
        # Under a KMS key an ETag is no MD5, so there an upload starts again.
        if 1 in arrived and all(
            etag == quoted(hashlib.md5(read(number), usedforsecurity=False).hexdigest())
            for number, etag in arrived.items()
        ):
            return id_, arrived
    return "", {}


def _arrived(address: S3Address, id_: str) -> dict[int, str]:
    """Return the ETag of each part that an upload has, by part number. An upload that has ended has none."""
    parts: dict[int, str] = {}
    page_markers: dict[str, Any] = {}
    with unless_missing():
        while True:
            page = request(address, "list_parts", Key=address.key, UploadId=id_, **page_markers)
            parts |= {part["PartNumber"]: quoted(part["ETag"]) for part in page.get("Parts", [])}
            if not page.get("IsTruncated"):
                return parts
            page_markers = {"PartNumberMarker": page["NextPartNumberMarker"]}
    return {}


def _changed(file: Path, address: S3Address) -> StorageError:
    return StorageError(f"{file} changed while it was sent to {address}. Send it again.")


def _ended(address: S3Address) -> UploadEndedError:
    return UploadEndedError(
        f"{address}: someone else ended or overtook this upload, such as another publisher. Run it again."
    )
