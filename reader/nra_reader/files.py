"""Writing files so that a kill never leaves half of one under its final name, and keeping files private."""

import hashlib
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from nra_reader.errors import StorageError

PARTIAL_SUFFIX = ".partial"


def user_path(text: str | os.PathLike[str]) -> Path:
    """Return the path with `~` expanded. Unlike `Path.expanduser`, this takes `~draft.nra` for a file's name."""
    return Path(os.path.expanduser(text))


@contextmanager
def written_aside(path: Path, over: Path | None = None, *, private: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file, which is synced and renamed to `path` when the block ends, or deleted on an error.

    With `over`, the temporary file is a hard link to that file where possible, and so starts with its content. With
    `private`, only its owner can read it, from its first byte on.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is short and unique: `path` may be as long as names get, and a repeated task may run beside this one.
    aside = path.with_name(f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
    try:
        if private:
            aside.touch(0o600, exist_ok=False)
            make_private(aside)
        mode: Literal["r+b", "w+b"] = "r+b" if over and _link_if_unshared(over, aside) else "w+b"
        with aside.open(mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move_into_place(aside, path)
    except BaseException as error:
        aside.unlink(missing_ok=True)
        # The temporary name would mean nothing to the user.
        if isinstance(error, OSError) and error.filename in (None, str(aside)):
            error.filename = str(path)
        raise


def _link_if_unshared(path: Path, link: Path) -> bool:
    """Make `link` a hard link to `path`, and return whether that was done.

    A file that has a second name already is not linked, since it may be in use under that name.
    """
    try:
        os.link(path, link)
    except OSError:
        return False
    if link.stat().st_nlink == 2:
        return True
    link.unlink()
    return False


def write_whole(path: Path, content: bytes, *, private: bool = False) -> None:
    """Write `content` to `path` atomically. With `private`, only its owner can read the file."""
    with written_aside(path, private=private) as file:
        file.write(content)


def make_private_folder(path: Path) -> None:
    """Make a folder that only its owner can enter, or close an existing one. Its parents get the ordinary mode."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    make_private(path)


def make_private(path: Path) -> None:
    """Give a file the mode 0600, or a folder 0700. Raise if that fails because another user owns it."""
    status = path.stat()
    mode = 0o600
    if stat.S_ISDIR(status.st_mode):
        # The set-group-ID bit stays, so that an archive which is made here gets the group of a shared project.
        mode = 0o700 | (status.st_mode & stat.S_ISGID)
    if stat.S_IMODE(status.st_mode) == mode:
        return
    try:
        path.chmod(mode)
    except OSError:
        # A file system without modes, such as FAT, refuses too. There every file has the same owner.
        folder = path if path.is_dir() else path.parent
        with tempfile.TemporaryFile(dir=folder) as probe:
            our_user = os.fstat(probe.fileno()).st_uid
        if our_user != status.st_uid:
            raise StorageError(
                f"{path} belongs to another user, who could read what is kept there. Remove it, or use another place."
            ) from None


def link_or_copy(source: Path, path: Path) -> None:
    """Give a file a second name in a work folder: a hard link, or a copy where links fail. It replaces `path`."""
    path.unlink(missing_ok=True)
    try:
        os.link(source, path)
    except OSError:
        with source.open("rb") as reader, written_aside(path) as writer:
            shutil.copyfileobj(reader, writer)


def move_into_place(source: Path, path: Path) -> None:
    """Rename `source` to `path` within one file system, so that the new name survives a power cut."""
    os.replace(source, path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Flush a folder's entries to the disk, which makes a rename or a new link in it durable."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def opened(content: bytes | Path) -> BinaryIO:
    """Open a file's content for reading, whether it is in memory or on disk."""
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
