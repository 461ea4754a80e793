"""Write NRA archives, and read them from a file or a URL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import nra_reader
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
    UserCodeError,
)

if TYPE_CHECKING:
    from nra_reader.reading.archive import Archive, open
    from nra_reader.verification.verifier import verify
    from nra_writer.pipeline.changes import Column
    from nra_writer.pipeline.pack import pack
    from nra_writer.pipeline.write import write
    from nra_writer.publish.editing import compact, edit
    from nra_writer.sample import Reject

__all__ = [
    "Archive",
    "ArchiveError",
    "BuildError",
    "Column",
    "DamagedArchiveError",
    "EncryptionKeyError",
    "NraError",
    "Reject",
    "SourceError",
    "StorageError",
    "TransientError",
    "UsageError",
    "UserCodeError",
    "compact",
    "edit",
    "open",
    "pack",
    "verify",
    "write",
]

__version__ = "1.0.0"

if nra_reader.__version__ != __version__:
    raise ImportError(
        f"nra_writer {__version__} finds nra_reader {nra_reader.__version__}, so nra-reader was installed over "
        "nra-pipeline. Uninstall both, then install one: nra-pipeline includes the reader."
    )

# The module of each name that is imported on first use, so that a reader never waits for the writer's imports, and
# `--help` for neither's.
_HOMES = {"pack": "nra_writer.pipeline.pack", "write": "nra_writer.pipeline.write", "Reject": "nra_writer.sample"}
_HOMES |= dict.fromkeys(("edit", "compact"), "nra_writer.publish.editing") | {"Column": "nra_writer.pipeline.changes"}
_HOMES |= dict.fromkeys(nra_reader.__all__, "nra_reader")


def __getattr__(name: str) -> Any:
    """Import a public name, such as `pack` or `open`, from its own module when it is first used."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
