"""Fetches remote files: resumed after any interruption, checked, and only then given their name."""

import hashlib
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from nra_reader.errors import SourceError
from nra_reader.files import PARTIAL_SUFFIX, move_into_place
from nra_reader.limits import MiB
from nra_reader.storage.addresses import is_s3, public_address
from nra_reader.storage.retry import RetryableError
from nra_reader.threads import map_ahead
from nra_writer.net import web
from nra_writer.sources.base import Download, version_of
from nra_writer.sources.containers.streams import unpack_download

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_FILES_AT_ONCE = 4
# A small object's time is all latency, and a bucket, unlike the Hub or someone's own server, does not mind.
_SMALL_OBJECTS_AT_ONCE = 32


def fetch_all(paths: Mapping[Download, Path]) -> None:
    """Download each file to its path, several at a time."""
    small_objects = all(is_s3(download.address) and download.size < 4 * MiB for download in paths)
    threads = _SMALL_OBJECTS_AT_ONCE if small_objects else _FILES_AT_ONCE
    if len(paths) == 1:
        fetch(*next(iter(paths.items())))
    else:
        for _ in map_ahead(lambda item: fetch(*item), paths.items(), threads, ahead=threads):
            pass


def fetch(download: Download, path: Path) -> None:
    """Download a file to `path`, unless it is there already. A compressed tar is unpacked on the way.

    The download resumes from a partial file, is retried, and gets its name only once its checksum matches. A second
    mismatch is final.
    """
    if download.packed_size is not None:
        unpack_download(download, path, fetch)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # The partial file is named after the version, so that the start of one file is never joined to the end of another.
    version = version_of(download.size, download.checksum, download.validator)[:8]
    partial = path.with_name(f"{path.name}.{version}{PARTIAL_SUFFIX}")
    mismatches = 0

    def attempt() -> None:
        """Finish the partial file and verify its checksum. Delete it if it is wrong, so that a retry starts afresh."""
        nonlocal mismatches
        _complete(download, partial)
        if not _has_listed_checksum(download, partial):
            partial.unlink()
            mismatches += 1
            if mismatches > 1:
                raise SourceError(
                    f"{public_address(download.address)} arrived twice with content that does not match its hash. "
                    "It changed during the build, or a proxy alters it. Run the build again."
                )
            raise RetryableError("sends content that does not match its hash")

    def bytes_so_far() -> int:
        return partial.stat().st_size if partial.exists() else 0

    # The lock is needed because a retried task may run beside its first attempt.
    lock = path.with_name(f"{path.name}.lock")
    with FileLock(lock):
        if not path.exists():
            web.fetch_with_retries(attempt, download.address, bytes_so_far)
            move_into_place(partial, path)
        lock.unlink(missing_ok=True)


def _complete(download: Download, partial: Path) -> None:
    """Download what the partial file still lacks, and sync it. Raise RetryableError if it ends up short.

    It resumes only if a checksum or a validator can show that the remote file is still the same. Otherwise it starts
    again.
    """
    with partial.open("ab") as file:
        resumable = (download.checksum or download.validator) and file.tell() <= download.size
        resume_at = file.tell() if resumable else 0
        if not resume_at or resume_at < download.size:
            byte_range = f"{resume_at}-" if resume_at else ""
            with web.request("GET", download.address, byte_range) as response:
                file.truncate(_start_of(response, download, resume_at))
                for piece in response.body:
                    file.write(piece)
                    if download.size and os.fstat(file.fileno()).st_size > download.size:
                        raise _replaced(download)
        file.flush()
        os.fsync(file.fileno())
    size = partial.stat().st_size
    if download.size and size != download.size:
        raise RetryableError(f"stops after {size:,} of {download.size:,} bytes")


def _start_of(response: web.Stream, download: Download, asked_offset: int) -> int:
    """Return the offset in the file at which the response's body begins: `asked_offset`, or 0.

    A server may ignore the range and send the whole file. Raise if it sends another range, a compressed body, or a file
    other than the one that was listed.
    """
    if download.validator and response.validator not in ("", download.validator):
        raise _replaced(download)
    is_compressed = response.headers.get("Content-Encoding", "identity") != "identity"
    if response.status != 206:
        # Some servers state a Content-Encoding for any .gz file, and send the file as it is.
        if is_compressed and not download.checksum and not public_address(download.address).endswith("gz"):
            raise SourceError(
                f"{public_address(download.address)} comes compressed, though its own bytes were asked for. "
                "Turn that off in the server, or download the file and name the copy."
            )
        length = response.headers.get("Content-Length")
        if download.size and length and length != str(download.size):
            if download.checksum:
                raise RetryableError(f"sends {length} bytes, and the file has {download.size}")
            raise _replaced(download)
        return 0
    content_range = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
    if not content_range or int(content_range[1]) != asked_offset or is_compressed:
        raise RetryableError("sends other bytes than the range that was asked for")
    return asked_offset


def _has_listed_checksum(download: Download, path: Path) -> bool:
    """Tell whether a downloaded file has the listed checksum. With no checksum, any content passes."""
    if download.checksum is None:
        return True
    method, _, expected = download.checksum.partition(":")
    digest = hashlib.sha256() if method == "sha256" else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == expected


def _replaced(download: Download) -> SourceError:
    """Return the error for a remote file that has changed since the listing."""
    return SourceError(
        f"{public_address(download.address)} is no longer the file that was listed. "
        "Run the build again to take the new one."
    )


def checksum_and_size(download: Download) -> tuple[str, int]:
    """Return a remote file's SHA-256 checksum and its size. It reads the whole file, and keeps none of it."""

    def attempt() -> tuple[str, int]:
        """Hash the file in one request. Raise RetryableError if the answer is cut short."""
        digest = hashlib.sha256()
        size = 0
        with web.request("GET", download.address) as response:
            _start_of(response, download, 0)
            for piece in response.body:
                digest.update(piece)
                size += len(piece)
        if download.size and size != download.size:
            raise RetryableError(f"stops after {size:,} of {download.size:,} bytes")
        return f"sha256:{digest.hexdigest()}", size

    return web.fetch_with_retries(attempt, download.address)


def read_range(download: Download, offset: int, size: int) -> bytes:
    """Return `size` bytes of a remote file from `offset`, or fewer at its end. A listing reads headers this way."""
    if download.size:
        size = min(size, download.size - offset)

    def attempt() -> bytes:
        """Ask for the range once. The status 416 means that it lies past the file's end."""
        with web.request("GET", download.address, f"{offset}-{offset + size - 1}", accept=(416,)) as response:
            if response.status == 416:
                return b""
            # A server that ignores the range sends the file from its start.
            bytes_to_skip = offset - _start_of(response, download, offset)
            content = bytearray()
            for piece in response.body:
                content += piece[bytes_to_skip:]
                bytes_to_skip = max(0, bytes_to_skip - len(piece))
                if len(content) >= size:
                    break
        if download.size and len(content) < size:
            raise RetryableError("cuts its answer short")
        return bytes(content[:size])

    return web.fetch_with_retries(attempt, download.address) if size > 0 else b""


class RemoteFile(io.RawIOBase):
    """A remote file as a seekable stream. Each read is one range request."""

    def __init__(self, download: Download) -> None:
        self._download = download
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._download.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        content = read_range(self._download, self._position, len(view))
        view[: len(content)] = content
        self._position += len(content)
        return len(content)
