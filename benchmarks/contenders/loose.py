"""This contender reads the photos as they are, one file each."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.contenders.writing import labelled_photos


def by_position(folder: Path) -> tuple[int, Callable[[list[int]], list[bytes]]]:
    paths = [path for path, _ in labelled_photos(str(folder))]
    return len(paths), lambda positions: [read(paths[position]) for position in positions]


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()
