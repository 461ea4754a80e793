"""These jobs edit a dataset of photos, and return the bytes that the edit adds."""

from pathlib import Path
from types import ModuleType

from benchmarks.contenders.loose import read
from benchmarks.contenders.writing import labelled_photos

DIMENSIONS = 200
CORRECTED = 50
DROPPED = 10
APPENDED = 40


def new_photos(photos: list[tuple[str, int]], seed: int) -> list[bytes]:
    """Return the photos to append. The bytes after each one's end keep it from being a duplicate."""
    return [read(path) + bytes(seed + 1) for path, _ in photos[:APPENDED]]


def edit(tool: ModuleType, source: str, output: str, kind: str) -> dict[str, float]:
    folder = Path(output)
    photos = labelled_photos(source)
    tool.write_numbered_photos(photos, folder)
    before = _size_of(folder)
    tool.edit(folder, kind, photos)
    return {"bytes": _size_of(folder) - before}


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
