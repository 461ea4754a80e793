"""Read NRA archives from a file or a URL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nra_reader.errors import (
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
    from nra_reader.reading.archive import Archive, open
    from nra_reader.verification.verifier import verify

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
    "verify",
]

__version__ = "1.0.0"

# The module that defines each of these names is imported on first use, so that `--help` answers at once.
_LAZY_MODULES = {"Archive": "reading.archive", "open": "reading.archive", "verify": "verification.verifier"}


def __getattr__(name: str) -> Any:
    """Import and return `Archive`, `open` or `verify` when it is first used."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
