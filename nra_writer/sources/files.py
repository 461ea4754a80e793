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
# Shards of loose files and of lines are cut at these. They decide keys, so they never change.
SHARD_BYTES = 32 * MiB
SHARD_SAMPLES = 20_000
# How much of a file is looked at to find its encoding and its columns.
HEAD_BYTES = MiB // 4
# Larger files are handed on by path, and are never in memory whole.
IN_MEMORY_BYTES = 8 * MiB
_copies = threading.local()


class SourceFile(Struct, gc=False, array_like=True):
    # Its path within the source, which keys are made from.
    name: str
    size: int
    # Changes with the content: a number for a local file, and a checksum or a validator for a remote one.
    stamp: int | str
    # Where it is, in two parts so that a million files share the first.
    root: str
    path: str
    # Where it lies in the zip or the tar that is at `location`.
    member: Member | None = None

    @property
    def location(self) -> str:
        return self.root + self.path

    @property
    def remote(self) -> bool:
        return isinstance(self.stamp, str)

    @property
    def downloads(self) -> tuple[Download, ...]:
        size, packed_size = self.member.container_size if self.member else self.size, None
        if self.member and self.member.unpacked_container_size:
            size, packed_size = self.member.unpacked_container_size, size
        elif not self.remote:
            return ()
        stamp = str(self.stamp)
        if stamp.startswith(("sha256:", "git-sha1:")):
            return (Download(self.location, size, checksum=stamp, packed_size=packed_size),)
        return (Download(self.location, size, validator=stamp or None, packed_size=packed_size),)

    @property
    def listed(self) -> list[ListedFile]:
        """This file, or the container that holds it, if that is local."""
        if isinstance(self.stamp, str):
            return []
        return [ListedFile(self.path if self.member else self.name, self.location, self.stamp)]

    def on_disk(self, local: Mapping[str, Path]) -> Path | None:
        """What to give `open`, for a file that is read by offsets, which mean nothing once it is edited."""
        require_unchanged(self.listed)
        return local.get(self.location) if self.downloads else Path(self.location)

    def open(self, path: Path | None = None) -> io.BufferedReader:
        """With no `path`, a remote file is read by ranges, so that a listing can look at its start or its end."""
        note_reading(self.listed)
        if path is None and (downloads := self.downloads):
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
        """Its bytes, or if it is large a path, which lasts until `scratch` is closed."""
        if self.member is None and (not self.remote or self.location in local):
            return load(local.get(self.location, self.location), self.size)
        with self.open(self.on_disk(local)) as file, self.explaining_damage():
            content = spooled(file, self.size, scratch)
            if file.read(1) or (len(content) if isinstance(content, bytes) else content.stat().st_size) != self.size:
                raise EOFError("it has not the size that was listed")
            return content

    @contextmanager
    def explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except UNPACKING_ERRORS as error:
            container = public_address(self.location).rpartition("/")[2]
            raise damaged(self.name, f"in {container}" if self.member else "in its compression", error) from None


class SourceFiles(Struct):
    """What lies at a source's paths."""

    files: list[SourceFile]
    origin: str
    commit: str | None = None
    remarks: list[Reject | Skip | Notice] = field(default_factory=list)
    # Each name starts with its source's folder, only to keep names apart.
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
        if skipped := {file.name: Skip(file.name, rule) for file in files}:
            self.remarks += skipped.values()
            self.files = [file for file in self.files if file.name not in skipped]


def damaged(name: str, where: str, why: object) -> DamagedShardError:
    """The cause goes into the archive when the shard is salvaged."""
    cause = f"{name} is damaged {where}: {str(why).strip().partition(chr(10))[0].rstrip('.')}."
    advice = "Replace the file, or set source.salvage to keep what comes before the damage."
    return DamagedShardError(f"{cause}\n{advice}", cause=cause, advice=advice, settings=["salvage"])


def load(location: str | Path, size: int) -> bytes | Path:
    """A small file's bytes, or the path of a large one that is known to open."""
    descriptor = os.open(location, os.O_RDONLY)
    try:
        if size > IN_MEMORY_BYTES:
            return Path(location)
        content = os.read(descriptor, size + 1)
    finally:
        os.close(descriptor)
    # Any other length means a short read, or an edit, which the check after the shard reports.
    return content if len(content) == size else Path(location)


def spooled(stream: IO[bytes], size: int, scratch: ExitStack) -> bytes | Path:
    """The next bytes of a stream. Many go through a temporary file."""
    if size <= IN_MEMORY_BYTES:
        return stream.read(size)
    file = scratch.enter_context(tempfile.NamedTemporaryFile(prefix="nra-member-"))  # noqa: SIM115
    copy_bytes(stream, file, size)
    return Path(file.name)


def copy_bytes(stream: IO[bytes], file: IO[bytes], size: int) -> None:
    while size and (piece := stream.read(min(size, MiB))):
        file.write(piece)
        size -= len(piece)
    file.flush()


def local_copy(download: Download) -> Path:
    """For a listing that must read all over a file. It lasts until `drop_local_copies`."""
    from nra_writer.sources.download import fetch

    copies = vars(_copies)
    if download not in copies.setdefault("folders", {}):
        folder = tempfile.TemporaryDirectory(prefix="nra-source-")
        fetch(download, Path(folder.name, "file"))
        copies["folders"][download] = folder
    return Path(copies["folders"][download].name, "file")


def drop_local_copies() -> None:
    for folder in vars(_copies).pop("folders", {}).values():
        folder.cleanup()


def as_utf8(content: bytes | Path, encoding: str) -> bytes:
    """A file with a byte order mark says what it is, and keeps its bytes."""
    content = content if isinstance(content, bytes) else content.read_bytes()
    try:
        return content if marked_encoding(content) else content.decode(encoding).encode()
    except UnicodeError as error:
        raise ValueError(f"its text is not valid {encoding} at byte {getattr(error, 'start', 0):,}") from None
