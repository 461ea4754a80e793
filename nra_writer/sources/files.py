"""The files of a source, wherever they are."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from blake3 import blake3
from msgspec import Struct, field

from nra_writer.errors import DamagedShardError, SourceError
from nra_writer.limits import MiB
from nra_writer.sample import Notice, Reject, Skip
from nra_writer.sources.base import Download

# Shards of loose files and of lines are cut at these. They decide keys, so they never change.
SHARD_BYTES = 32 * MiB
SHARD_SAMPLES = 20_000
# How much of a file is looked at to find its encoding and its columns.
HEAD_BYTES = MiB // 4
# Larger files are handed on by path, and are never in memory whole.
IN_MEMORY_BYTES = 8 * MiB


class File(Struct, gc=False, array_like=True):
    # Its path within the source, which keys are made from.
    name: str
    size: int
    # Changes with the content: a number for a local file, and a checksum or a validator for a remote one.
    stamp: int | str
    # Where it is, in two parts so that a million files share the first.
    root: str
    path: str

    @property
    def location(self) -> str:
        return self.root + self.path

    @property
    def remote(self) -> bool:
        return isinstance(self.stamp, str)

    @property
    def downloads(self) -> tuple[Download, ...]:
        if not isinstance(self.stamp, str):
            return ()
        if self.stamp.startswith(("sha256:", "git-sha1:")):
            return (Download(self.location, self.size, checksum=self.stamp),)
        return (Download(self.location, self.size, validator=self.stamp or None),)

    def on_disk(self, local: Mapping[str, Path]) -> Path:
        """For a file that is read by offsets, which mean nothing once it is edited."""
        if self.remote:
            return local[self.location]
        if stamp_of(os.stat(self.location)) != self.stamp:
            raise SourceError(f"{self.name} changed during the build. Run it again once the file is finished.")
        return Path(self.location)

    def open(self, path: Path | None = None) -> io.BufferedReader:
        """With no `path`, a remote file is read by ranges, so that a listing can look at its start or its end."""
        if path is None and self.remote:
            from nra_writer.sources.download import RemoteFile

            return io.BufferedReader(RemoteFile(self.downloads[0]), HEAD_BYTES)
        return io.BufferedReader(io.FileIO(path or self.location), 1 << 16)


class Found(Struct):
    """What lies at a source's paths."""

    files: list[File]
    origin: str
    commit: str | None = None
    remarks: list[Reject | Skip | Notice] = field(default_factory=list)
    # Each name starts with its source's folder, only to keep names apart.
    prefixed: bool = False
    # What a dataset on the Hub says of itself: its kind, each file's split, its features, its config and its terms.
    kind: str | None = None
    splits: dict[str, str] | None = None
    features: dict[str, Any] | None = None
    config: str | None = None
    license: str = ""
    private: bool = True


def stamp_of(status: os.stat_result) -> int:
    # Tools that keep the time of an edit (`cp -p`, `rsync -t`) cannot keep the time of the change.
    return (status.st_mtime_ns * 31 + status.st_ctime_ns + status.st_size) & (1 << 63) - 1


def version_of(*facts: Any) -> str:
    return blake3(msgspec.msgpack.encode(facts)).hexdigest(16)


def damaged(name: str, where: str, cause: object) -> DamagedShardError:
    """The first line goes into the archive when the shard is salvaged."""
    return DamagedShardError(
        f"{name} is damaged {where}: {str(cause).strip().partition(chr(10))[0].rstrip('.')}.\n"
        "Replace the file, or set source.salvage to keep what comes before the damage."
    )
