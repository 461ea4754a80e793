"""Write NRA archives, and read them from a file or a URL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nra_writer.errors import (
    ArchiveError,
    BuildError,
    DamagedArchiveError,
    EncryptionKeyError,
    NraError,
    SourceError,
    StorageError,
    TransientError,
    UsageError,
)

if TYPE_CHECKING:
    from nra_writer.archive.reader import Archive, open
    from nra_writer.archive.verify import verify
    from nra_writer.build.pack import pack

__all__ = [
    "Archive",
    "ArchiveError",
    "BuildError",
    "DamagedArchiveError",
    "EncryptionKeyError",
    "NraError",
    "SourceError",
    "StorageError",
    "TransientError",
    "UsageError",
    "open",
    "pack",
    "verify",
]

# Loaded on first use, so that a reader never pays for the writer, nor `--help` for either.
_HOMES = {"Archive": "archive.reader", "open": "archive.reader", "verify": "archive.verify", "pack": "build.pack"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
