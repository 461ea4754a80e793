"""One archive from a source, on this machine, with no Prefect."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import msgspec

from nra_reader.errors import NraError, UsageError
from nra_reader.format.keys import KeyLike
from nra_reader.progress import OnProgress, ignore_progress
from nra_writer.manifest import Manifest
from nra_writer.manifest.normalize import Check
from nra_writer.pipeline.interfaces import Summary
from nra_writer.pipeline.run import PathLike, pack_manifest

# The keys of a manifest's `source` that `pack` has a flag for.
_FLAGS = frozenset(
    {"unit", "encoding", "label", "split", "salvage", "kind", "records", "join", "split_column"}
    | {"delimiter", "header_line", "columns", "quoted", "include", "exclude", "files", "zip_encoding", "drawn_on"}
)


def pack(
    sources: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    encrypt: bool = True,
    key: KeyLike | None = None,
    opaque_names: bool | None = None,
    check: Check = "decode",
    max_rejected: int | str | None = None,
    workers: int | None = None,
    volume_size: int | str = "8GB",
    rows: Literal["files", "grouped"] = "files",
    verify: bool = False,
    unit: Literal["file", "line", "block", "article"] | None = None,
    reading: int | None = None,
    encoding: str | None = None,
    label: str | Literal[False] | None = None,
    split: str | None = None,
    salvage: bool = False,
    allow_unauthenticated: bool = False,
    transform: Callable[[dict[str, Any]], Any] | str | None = None,
    depends_on: PathLike | Sequence[PathLike] | None = None,
    force: bool = False,
    on_progress: OnProgress = ignore_progress,
    announce: Callable[[str], object] = print,
    **source: Any,
) -> Summary:
    """Write one archive from folders, files, patterns or addresses. A killed call carries on when it is repeated.

    The options are those of `nra-pipeline pack`, and any other key of a manifest's `source`, such as `join`.
    `transform` takes a sample, and gives a sample, a list of them or None. `announce` hears of a key that was made.
    `depends_on` names the files that the transform reads, and lets a later call keep finished volumes. `force` redoes
    all of the work. `reading` is the number of one of the readings that a refusal has offered, counted from 1.
    """
    source |= {"unit": unit, "encoding": encoding, "label": label, "split": split}
    source |= {"path": paths_of(sources), "salvage": salvage, "allow_unauthenticated": allow_unauthenticated}
    manifest = manifest_of(source, encrypt, opaque_names, check, max_rejected, workers, volume_size, rows)
    manifest = with_dependencies(manifest, depends_on)
    with in_words_of_pack():
        return pack_manifest(
            manifest,
            output,
            key=key,
            verify=verify,
            force=force,
            reading=reading,
            transform=transform,
            on_progress=on_progress,
            announce=announce,
        )


def paths_of(sources: PathLike | Sequence[PathLike]) -> list[str]:
    """Return one path, or a sequence of paths, as a list of strings."""
    if isinstance(sources, str | os.PathLike):
        return [os.fspath(sources)]
    return [os.fspath(source) for source in sources]


def with_dependencies(manifest: Manifest, depends_on: PathLike | Sequence[PathLike] | None) -> Manifest:
    """Return the manifest with a call's `depends_on` argument checked and set. None leaves the manifest as it is."""
    if depends_on is None:
        return manifest
    try:
        entries = paths_of(depends_on)
    except TypeError:
        raise UsageError(f"depends_on is {depends_on!r}. Give a list of files, folders or patterns.") from None
    if "" in entries:
        raise UsageError("depends_on has an empty name. For code that reads no file, give an empty list.")
    return msgspec.structs.replace(manifest, depends_on=entries)


def manifest_of(
    source: dict[str, Any],
    encrypt: bool,
    opaque_names: bool | None,
    check: Check,
    max_rejected: int | str | None,
    workers: int | None,
    volume_size: int | str,
    rows: str = "files",
) -> Manifest:
    """Return the manifest that stands for the options of `pack` or `write`, or raise for an invalid option."""
    settings = {
        "name": "pack",
        "source": source,
        "max_rejected": max_rejected,
        "normalize": {"check": check},
        "archive": {"encrypt": encrypt, "opaque_names": opaque_names, "volume_size": volume_size, "rows": rows},
        "run": {"workers": workers},
    }
    try:
        return msgspec.convert(settings, Manifest)
    except msgspec.ValidationError as error:
        raise UsageError(f"An option has a value that it cannot take: {error}. See `pack --help`.") from None


@contextmanager
def in_words_of_pack() -> Iterator[None]:
    """Add to an error that names manifest settings which flags of `pack` set them, or that it takes a manifest."""
    try:
        yield
    except NraError as error:
        flags = " and ".join(f"source.{key} is --{key.replace('_', '-')}" for key in sorted(error.settings))
        if error.settings and _FLAGS.issuperset(error.settings):
            error.args = (f"{error}\nWith `pack`, {flags}.",)
        elif error.settings:
            advice = "That takes a manifest: `nra-pipeline init SOURCE` prints one, and `nra-pipeline build` runs it."
            error.args = (f"{error}\n{advice}",)
        raise
