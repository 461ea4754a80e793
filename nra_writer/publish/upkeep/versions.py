"""Where a target keeps the versions of an archive: the current one, the previous one, and one under each tag."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from msgspec import Struct

from nra_reader.errors import UsageError
from nra_reader.storage.base import PREVIOUS
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.catalogue.schema import Catalogue
from nra_writer.publish.targets.base import Snapshot, Target, Writable
from nra_writer.publish.targets.subfolder import Subfolder


class Location(Struct, frozen=True):
    """A place in a target that can hold a version: its top, the folder `previous/`, or a tag."""

    kind: Literal["current", "previous", "tag"]
    # The name of the tag or the folder. It is empty for the current version.
    name: str = ""

    def path(self, file: str) -> str:
        return f"{self.name}/{file}" if self.name else file

    def snapshot(self, target: Target) -> Snapshot | None:
        """Return the files at this location, or None for a tag that does not exist."""
        if self.kind == "tag":
            return target.tagged(self.name)
        if self.name:
            return Subfolder(target, self.name).snapshot()
        return target.snapshot()

    def editing(self, target: Target) -> AbstractContextManager[Writable]:
        """Return a context in which this location's files can be changed by commits."""
        if self.kind == "tag":
            return target.editing(self.name)
        if self.name:
            return nullcontext(Subfolder(target, self.name))
        return nullcontext(target)


CURRENT = Location("current")


def untagged_locations(snapshot: Snapshot) -> list[Location]:
    """Return the current location and `previous/`.

    The Hub has only the first, with its history in place of the other.
    """
    return [CURRENT] if snapshot.repo else [CURRENT, Location("previous", PREVIOUS)]


def locations(target: Target) -> list[Location]:
    """Return every location in the target: the untagged ones, the releases' tags, and then the other tags.

    Releases come first because another tag may be a symlink to a release's folder.
    """
    snapshot = target.snapshot()
    catalogue = read_catalogue(snapshot)
    tags = sorted(target.tags(), key=lambda tag: (catalogue.release(tag) is None, tag))
    return [*untagged_locations(snapshot), *(Location("tag", tag) for tag in tags if tag != PREVIOUS)]


def files_named(name: str) -> list[str]:
    """Return the root files that a name from the user stands for.

    A bare name is both the encrypted and the plain one.
    """
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}", name):
        raise UsageError(f"{name!r} is not an archive's name. Give one that `nra-pipeline list` shows, with no folder.")
    if name.endswith(".nra"):
        return [name]
    if name.endswith(".enc"):
        return [f"{name}.nra"]
    return [f"{name}.enc.nra", f"{name}.nra"]


def no_such_archive(target: Target, name: str, catalogue: Catalogue) -> UsageError:
    """Return the error for a name that the target lacks, which lists the archives that it has."""
    hint = f"It has: {', '.join(catalogue.archives)}." if catalogue.archives else "It has none: check its address."
    return UsageError(f"{target.address} has no archive {name}. {hint}")
