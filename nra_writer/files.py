"""Writing files so that a kill never leaves half of one under its final name, and reading what people saved."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@contextmanager
def written_aside(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and synced, and vanishes on an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is short and unique: `path` may be as long as names get, and a repeated task may run beside this one.
    aside = path.with_name(f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
    try:
        with aside.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move_into_place(aside, path)
    except BaseException as error:
        aside.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.filename in (None, str(aside)):
            error.filename = str(path)
        raise


def write_whole(path: Path, content: bytes) -> None:
    with written_aside(path) as file:
        file.write(content)


def move_into_place(source: Path, path: Path) -> None:
    """Rename within one file system, durably."""
    os.replace(source, path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def decode_text(content: bytes) -> str:
    """UTF-8, or what a byte order mark says. Raises UnicodeDecodeError."""
    if content[:1] in b"\xff\xfe\x00":
        for mark, encoding in _MARKS:
            if content.startswith(mark):
                return content.decode(encoding)
    return content.decode().removeprefix("\ufeff")
