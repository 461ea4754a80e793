"""The files of a source, wherever they are."""

import io
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from msgspec import Struct, field
from msgspec.structs import replace

from nra_reader.errors import DamagedShardError
from nra_reader.limits import MiB
from nra_reader.storage.addresses import public_address
from nra_reader.text import marked_encoding
from nra_writer.sample import Notice, Reject, Skip
from nra_writer.sources.base import Download
from nra_writer.sources.changes import ListedFile, note_reading, require_unchanged
from nra_writer.sources.containers.members import Member, open_member
from nra_writer.sources.containers.streams import UNPACKING_ERRORS
from nra_writer.sources.cuts import Room

NO_PATTERN = "a file that matches no pattern of source.files"
# Shards of loose files and of lines are cut at these limits. They decide sample keys, so they must never change.
SHARD_BYTES = 32 * MiB
SHARD_SAMPLES = 20_000
# How much of a file is looked at to find its encoding and its columns.
HEAD_BYTES = MiB // 4
# Larger files are handed on by path, and are never in memory whole.
IN_MEMORY_BYTES = 8 * MiB
# Each thread's `folders` holds the temporary folder of each of its local copies, by the Download.
_copies = threading.local()


class SourceFile(Struct, gc=False, array_like=True):
    """One file of a source: local, remote, or a member of a zip or a tar."""

    # The file's path within the source, which sample keys are made from.
    name: str
    size: int
    # The stamp changes with the content. It is a number for a local file, and a checksum or a validator for a remote
    # one.
    stamp: int | str
    # The file's location, in two parts so that a million files share the first.
    root: str
    path: str
    # For a member of a container: where it lies in the zip or the tar that is at `location`.
    member: Member | None = None

    @property
    def location(self) -> str:
        return self.root + self.path

    @property
    def remote(self) -> bool:
        return isinstance(self.stamp, str)

    @property
    def downloads(self) -> tuple[Download, ...]:
        """What must be fetched before this file is read from disk: the file, or the container that holds it.

        A local file needs nothing, unless it is in a compressed tar, which is unpacked first.
        """
        size = self.member.container_size if self.member else self.size
        packed_size = None
        if self.member and self.member.unpacked_container_size:
            packed_size = size
            size = self.member.unpacked_container_size
        elif not self.remote:
            return ()
        stamp = str(self.stamp)
        if stamp.startswith(("sha256:", "git-sha1:")):
            return (Download(self.location, size, checksum=stamp, packed_size=packed_size),)
        return (Download(self.location, size, validator=stamp or None, packed_size=packed_size),)

    @property
    def listed(self) -> list[ListedFile]:
        """The local file to check for changes: this file, or the container that holds it. A remote file has none."""
        if isinstance(self.stamp, str):
            return []
        name = self.path if self.member else self.name
        return [ListedFile(name, self.location, self.stamp)]

    def on_disk(self, local: Mapping[str, Path]) -> Path | None:
        """Return the path to give to `open`: the downloaded copy in `local`, or the local file itself.

        Return None for a file that needs a download and has none. Raise if a local file has changed since the listing,
        because the listed offsets then mean nothing.
        """
        require_unchanged(self.listed)
        return local.get(self.location) if self.downloads else Path(self.location)

    def open(self, path: Path | None = None) -> io.BufferedReader:
        """Open the file, or the member within its container, for reading bytes. `path` is a local copy to read.

        With no `path`, a remote file is read by ranges, so that a listing can look at its start or its end.
        """
        note_reading(self.listed)
        downloads = self.downloads if path is None else ()
        if downloads:
            from nra_writer.sources.download import RemoteFile

            if downloads[0].packed_size is not None:
                return self.open(local_copy(downloads[0]))
            file: io.BufferedReader = io.BufferedReader(RemoteFile(downloads[0]), HEAD_BYTES)
        else:
            file = io.BufferedReader(io.FileIO(path or self.location), 1 << 16)
        if self.member is None:
            return file
        with self.explaining_damage():
            return open_member(file, self.member, self.size)

    def content(self, local: Mapping[str, Path], scratch: ExitStack) -> bytes | Path:
        """Return the file's bytes, or for a large file a path, which lasts until `scratch` is closed.

        `local` maps the addresses of downloads to their copies on disk.
        """
        if self.member is None and (not self.remote or self.location in local):
            return load(local.get(self.location, self.location), self.size)
        with self.open(self.on_disk(local)) as file, self.explaining_damage():
            content = spooled(file, self.size, scratch)
            size_read = len(content) if isinstance(content, bytes) else content.stat().st_size
            if file.read(1) or size_read != self.size:
                raise EOFError("it has not the size that was listed")
            return content

    @contextmanager
    def explaining_damage(self) -> Iterator[None]:
        """Turn an error of unpacking in the `with` block into a DamagedShardError that names this file."""
        try:
            yield
        except UNPACKING_ERRORS as error:
            container = public_address(self.location).rpartition("/")[2]
            where = f"in {container}" if self.member else "in its compression"
            raise damaged(self.name, where, error) from None


class SourceFiles(Struct):
    """The files that were found at a source's paths, and what is known about them. It is usually called `found`."""

    files: list[SourceFile]
    origin: str
    commit: str | None = None
    remarks: list[Reject | Skip | Notice] = field(default_factory=list)
    # Whether each name was given its source folder's name in front, only to keep the names apart.
    prefixed: bool = False
    # The globs by which the user asked for files, in `include` or in a path. Only these can take a private file.
    asked_for: list[str] = field(default_factory=list)
    # Where each local link really leads, by the link's location. Only links out of the source or to a secret are here.
    links: dict[str, str] = field(default_factory=dict)
    # What a dataset on the Hub says of itself: its kind, each file's split, its features, its config and its terms.
    kind: str | None = None
    splits: dict[str, str | None] | None = None
    features: dict[str, Any] | None = None
    config: str | None = None
    license: str = ""
    # The fields that each file's path gives to its rows, by the file's name.
    parts: dict[str, dict[str, str]] = field(default_factory=dict)
    # What the build asks of a listing: to be cut into volumes of this much, and to number these classes first.
    room: Room | None = None
    known_classes: Sequence[str] = ()

    def copy(self) -> "SourceFiles":
        """Return a copy from which files can be left out without a change to this one."""
        return replace(self, remarks=list(self.remarks))

    def leave_out(self, files: Iterable[SourceFile], rule: str) -> None:
        """Remove these files from the source, and count each as skipped by `rule`."""
        skipped = {file.name: Skip(file.name, rule) for file in files}
        if skipped:
            self.remarks += skipped.values()
            self.files = [file for file in self.files if file.name not in skipped]


def damaged(name: str, where: str, why: object) -> DamagedShardError:
    """Return the error for a damaged file. Its `cause` goes into the archive if the shard is salvaged."""
    first_line = str(why).strip().partition("\n")[0].rstrip(".")
    cause = f"{name} is damaged {where}: {first_line}."
    advice = "Replace the file, or set source.salvage to keep what comes before the damage."
    return DamagedShardError(f"{cause}\n{advice}", cause=cause, advice=advice, settings=["salvage"])


def load(location: str | Path, size: int) -> bytes | Path:
    """Return the bytes of a small local file. For a large one, check that it opens, and return its path."""
    descriptor = os.open(location, os.O_RDONLY)
    try:
        if size > IN_MEMORY_BYTES:
            return Path(location)
        content = os.read(descriptor, size + 1)
    finally:
        os.close(descriptor)
    # Another length than the listed one means a short read, which reading by path mends, or an edit, which the check
    # after the shard reports.
    return content if len(content) == size else Path(location)


def spooled(stream: IO[bytes], size: int, scratch: ExitStack) -> bytes | Path:
    """Return the next `size` bytes of a stream. Over 8 MiB go to a temporary file, whose path is returned instead.

    That file lasts until `scratch` is closed.
    """
    if size <= IN_MEMORY_BYTES:
        return stream.read(size)
    file = scratch.enter_context(tempfile.NamedTemporaryFile(prefix="nra-member-"))  # noqa: SIM115
    copy_bytes(stream, file, size)
    return Path(file.name)


def copy_bytes(stream: IO[bytes], file: IO[bytes], size: int) -> None:
    """Copy `size` bytes from a stream to a file, or fewer if the stream ends first."""
    while size and (piece := stream.read(min(size, MiB))):
        file.write(piece)
        size -= len(piece)
    file.flush()


def local_copy(download: Download) -> Path:
    """Return the path of a temporary copy of a remote file, for a listing that must read all over it.

    The file is downloaded once for each thread, and the copy lasts until `drop_local_copies`.
    """
    from nra_writer.sources.download import fetch

    folders = vars(_copies).setdefault("folders", {})
    if download not in folders:
        folder = tempfile.TemporaryDirectory(prefix="nra-source-")
        fetch(download, Path(folder.name, "file"))
        folders[download] = folder
    return Path(folders[download].name, "file")


def drop_local_copies() -> None:
    """Delete the copies that `local_copy` has made in this thread."""
    for folder in vars(_copies).pop("folders", {}).values():
        folder.cleanup()


def as_utf8(content: bytes | Path, encoding: str) -> bytes:
    """Convert a text file from `encoding` to UTF-8. Raise ValueError if it is not valid in that encoding.

    A file with a byte order mark keeps its bytes, since the mark tells readers how to decode it.
    """
    content = content if isinstance(content, bytes) else content.read_bytes()
    try:
        return content if marked_encoding(content) else content.decode(encoding).encode()
    except UnicodeError as error:
        raise ValueError(f"its text is not valid {encoding} at byte {getattr(error, 'start', 0):,}") from None
