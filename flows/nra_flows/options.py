"""How a call's options become a manifest, a work folder and a key. It loads no Prefect."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from nra_reader.format.keys import Key, writing_key
from nra_writer.manifest import load_manifest
from nra_writer.manifest.load import parse_manifest
from nra_writer.manifest.schema import Manifest
from nra_writer.pipeline.state.mirror import work_path

if TYPE_CHECKING:
    from nra_writer.publish import Target

# The section of a manifest that each option of `build` overrides.
_SECTIONS = {
    "workers": "run",
    "dask": "run",
    "disk_budget": "run",
    "volume_size": "archive",
    "encrypt": "archive",
    "opaque_names": "archive",
    "check": "normalize",
    "revision": "source",
}


def configured(name_or_path: str, **options: Any) -> Manifest:
    """Load a manifest by its name or path, and override its values with the options that are not None."""
    return with_options(load_manifest(name_or_path), **options)


def with_options(manifest: Manifest, **options: Any) -> Manifest:
    """Return a validated copy of `manifest` in which each option that is not None replaces the manifest's value."""
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        return manifest
    document = msgspec.to_builtins(manifest)
    for name, value in given.items():
        section = document[_SECTIONS[name]] if name in _SECTIONS else document
        section[name] = value
    return parse_manifest(document, f"{manifest.name}, with the options given")


def work_folder(work: str | None, name: str, limit: int | None = None) -> Path:
    """Return the work folder of the build `name`.

    A trial with a `limit` has its own folder, so that it cannot disturb a long build's receipts. The parent of the work
    folders is created for its owner alone. A parent that exists may be a team's, and keeps its mode.
    """
    root = work_path(work or os.environ.get("NRA_WORK", "").strip() or "work")
    # The run reports a root that cannot be made, when it first needs its folder.
    with suppress(OSError):
        root.mkdir(0o700, parents=True)
    if limit:
        return root / f"{name}-first{limit}"
    return root / name


def own_paths(folder: Path, target: "Target") -> list[Path]:
    """Return the local folders that a build writes to, which must not be read as data if the source holds them."""
    if target.remote:
        return [folder.parent]
    return [folder.parent, Path(target.address)]


def key_for(manifest: Manifest, *, may_create: bool, announce: Callable[[str], object]) -> Key | None:
    """Return the encryption key to write with, or None for a plain archive. `announce` is told of a new key."""
    if not manifest.archive.encrypt:
        return None
    return writing_key(manifest.archive.key, may_create=may_create, announce=announce)
