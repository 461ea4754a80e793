"""Byte ranges from a file, an HTTP server or the Hub."""

import os
from pathlib import Path

from nra_writer.storage.base import ROOT, Range, Storage, volume_folder
from nra_writer.storage.local import LocalStorage

__all__ = ["ROOT", "Range", "Storage", "open_storage", "volume_folder"]


def open_storage(
    address: str | os.PathLike[str],
    *,
    token: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str = "10GB",
) -> Storage:
    return LocalStorage(Path(address).expanduser())
