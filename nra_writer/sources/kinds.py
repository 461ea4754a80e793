"""Finds the module that reads each kind of source, and lists a source by one reading."""

import importlib
from types import ModuleType

from msgspec import to_builtins
from msgspec.structs import replace

from nra_reader.errors import UsageError
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.base import Listing, version_of
from nra_writer.sources.files import SourceFiles

_PACKAGES = ("folder", "table", "text", "arrays", "webdataset")
KINDS_OF_FILES = (*_PACKAGES, "model")
# The settings that only some kinds act on. Any other kind refuses them, since a setting that did nothing would mislead.
_USED_BY = {
    **dict.fromkeys(("label", "label_names", "files", "split_values"), _PACKAGES),
    **dict.fromkeys(
        ("types", "delimiter", "header_line", "columns", "quoted", "records", "split_column"), ("folder", "table")
    ),
    **dict.fromkeys(("include", "exclude", "zip_encoding"), KINDS_OF_FILES),
    **dict.fromkeys(("join", "objects", "rest_split"), ("folder",)),
    "segments": ("folder", "table"),
    "class_names": ("folder", "table", "webdataset"),
    "key": ("table", "arrays", "webdataset"),
    "encoding": ("folder", "table", "text", "webdataset"),
    "unit": ("folder", "text"),
    "first_rows": ("table", "text", "arrays"),
    "archive_key": ("archive",),
    "synthetic": ("synthetic",),
    "split": (*KINDS_OF_FILES, "synthetic"),
    "options": ("package.module:name",),
}
# What a worker must know of a reading to read a shard of rows.
_READ_BY_WORKERS = ("records", "columns", "header_line", "delimiter", "quoted", "unit", "key", "label", "label_names")


def module_of(kind: str) -> ModuleType:
    """Import and return the module that has `list_shards` and `read` for a kind of source."""
    name = f"{kind}.source" if kind in _PACKAGES else kind
    return importlib.import_module(f"{__package__}.{name}")


def list_by(reading: SourceSettings, stated: SourceSettings, found: SourceFiles) -> Listing:
    """List a source's files by one `reading`. Raise if the user has `stated` a setting that its kind ignores.

    Workers get only the stated settings, so each shard carries what the reading adds to them, in `Shard.decided`.
    """
    # Where every file has been left out, the error that says so is the useful one.
    is_empty = reading.kind in KINDS_OF_FILES and not found.files
    for key, kinds in _USED_BY.items():
        if getattr(stated, key) not in (None, False) and reading.kind not in kinds and not is_empty:
            raise UsageError(
                f"source.{key} has no effect on a source of kind {reading.kind}. It is for: {', '.join(kinds)}. "
                "Remove it, or set source.kind.",
                settings=[key, "kind"],
            )
    listing: Listing = module_of(str(reading.kind)).list_shards(found, reading)
    decided = {key: getattr(reading, key) for key in _READ_BY_WORKERS if getattr(reading, key) != getattr(stated, key)}
    if reading.kind == "folder":
        decided = {}
    if reading.segments and not stated.segments:
        decided["segments"] = to_builtins(reading.segments)
    if decided:
        listing.shards = [
            replace(shard, decided=decided, version=version_of(shard.version, decided)) for shard in listing.shards
        ]
    return listing
