"""Hashes the files that `depends_on` names."""

import glob
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from blake3 import blake3
from msgspec import Struct

from nra_reader.errors import SourceError, UsageError
from nra_reader.storage.addresses import is_remote, public_address
from nra_writer.pipeline.state.receipts import hash_of_file
from nra_writer.sources.discovery.patterns import expand_braces

# Python and Git write to these folders when no file of the user's has changed.
_IGNORED_FOLDERS = ("__pycache__", ".git")


class Dependencies(Struct, frozen=True):
    """The content of the files that the user's code depends on, as it was when the build was planned."""

    # A hash of each entry of `depends_on`. It covers the files' content and their names within the entry.
    hashes: dict[str, str]
    # The real paths of the build's own output and work, which are left out of a folder that holds them.
    own_paths: frozenset[str]

    @property
    def version(self) -> list[str]:
        """Return the entries' hashes without their paths, so that a project can move to another folder or machine."""
        return list(self.hashes.values())

    def require_unchanged(self) -> None:
        """Hash each entry again, and raise if it has changed since the build was planned."""
        for entry, planned in self.hashes.items():
            if _hash_entry(entry, self.own_paths) != planned:
                raise SourceError(
                    f"{entry}, which depends_on names, changed during the build, so some samples may come from "
                    "each version of it. No archive was written. Run the build again."
                )


def read_dependencies(entries: Sequence[str], exclude: Sequence[Path | str]) -> Dependencies:
    """Hash each entry of `depends_on`, leaving out the build's own output and work, which `exclude` names."""
    own_paths = frozenset(map(os.path.realpath, exclude))
    return Dependencies({entry: _hash_entry(entry, own_paths) for entry in entries}, own_paths)


def _hash_entry(entry: str, own_paths: Collection[str]) -> str:
    """Return one hash of the names and content of all the files that an entry of `depends_on` matches."""
    if is_remote(entry):
        raise UsageError(f"depends_on names the address {public_address(entry)}. Download it, and name the local file.")
    base, matches = _matches(Path(entry).expanduser().absolute())
    if not matches:
        raise UsageError(
            f"depends_on names {entry}, and no such file or folder exists. Correct the name. For code that reads "
            "no file, write `depends_on: []`, or `--depends-on none`."
        )
    hasher = blake3()
    for match in matches:
        for path in _files_under(match, own_paths, ()):
            hasher.update(ascii((path.relative_to(base).as_posix(), hash_of_file(path))).encode())
    return hasher.hexdigest(16)


def _matches(entry: Path) -> tuple[Path, list[Path]]:
    """Return the longest part of the entry that exists, and what the rest matches there as a pattern."""
    if entry.exists():
        if not (entry.is_file() or entry.is_dir()):
            raise UsageError(f"depends_on names {entry}, which is a pipe or a device. Name a file or a folder.")
        return entry, [entry]
    base = next(folder for folder in entry.parents if folder.exists())
    names: set[str] = set()
    for pattern in expand_braces(str(entry.relative_to(base))):
        matched_names = glob.glob(pattern, root_dir=base, recursive=True, include_hidden=True)
        if not matched_names:
            return base, []
        names.update(matched_names)
    return base, [base / name for name in sorted(names) if set(Path(name).parts).isdisjoint(_IGNORED_FOLDERS)]


def _files_under(path: Path, own_paths: Collection[str], above: tuple[Path, ...]) -> Iterator[Path]:
    """Yield a file, or the files under a folder in order, apart from the build's own.

    Links are followed. `above` holds the real paths of the folders on the way here, so that a loop of links ends.
    """
    real = Path(os.path.realpath(path))
    if real in above or any(str(place) in own_paths for place in (real, *real.parents)):
        return
    if path.is_file():
        yield path
    elif path.is_dir():
        for inner in sorted(path.iterdir()):
            if inner.name not in _IGNORED_FOLDERS:
                yield from _files_under(inner, own_paths, (*above, real))
