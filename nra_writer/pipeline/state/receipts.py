"""Receipts: records of finished work. A damaged receipt counts as missing, and its work is done again."""

from collections import Counter
from pathlib import Path
from typing import TypeVar

import msgspec
from blake3 import blake3
from msgspec import Struct, field

from nra_reader.errors import BuildError
from nra_reader.files import write_whole
from nra_reader.format.records import Contents, Volume

T = TypeVar("T")
RECEIPT_VERSION = 1
_MAGIC = b"NRAWORK"
_DIGEST_BYTES = 16


class RecordCounts(Struct):
    """What became of some of a source's records, apart from what the archive itself counts."""

    samples: int = 0
    rejected: int = 0
    dropped: int = 0
    source_bytes: int = 0
    skipped_by_rule: dict[str, int] = field(default_factory=dict)
    notices: dict[str, int] = field(default_factory=dict)
    added: int = 0

    def add(self, other: "RecordCounts") -> None:
        self.samples += other.samples
        self.rejected += other.rejected
        self.dropped += other.dropped
        self.added += other.added
        self.source_bytes += other.source_bytes
        self.skipped_by_rule = dict(Counter(self.skipped_by_rule) + Counter(other.skipped_by_rule))
        self.notices = dict(Counter(self.notices) + Counter(other.notices))


# Receipts of released versions must keep opening, so `field(name=...)` keeps the name that a field has on disk.


class PartReceipt(Struct):
    """The record of a finished part. Its file is named by the part's signature, and written after the blocks."""

    counts: RecordCounts = field(name="tally")
    # Lines of JSON, for the list of remarks.
    remarks: bytes
    # The encoded `PartTable`.
    table: msgspec.Raw
    # The offset at which the blocks start in their file.
    start: int = 0


class ShortPart(Struct, array_like=True):
    """What a later build needs, besides the published volume, to make one of that volume's parts again."""

    signature: str
    table_hash: bytes
    counts: RecordCounts
    # The samples' fields and types, compressed. They are left out if they vary too much to be worth keeping.
    shapes: bytes


class ShortReceipt(Struct):
    """The part of a `VolumeReceipt` that the volume's index does not hold. A catalogue has it, for builds elsewhere."""

    number: int
    shard_count: int = field(name="shards")
    signature: str = field(name="inputs")
    is_full: bool = field(name="full")
    digest: bytes
    size: int
    sha256: str
    verified: bool
    counts: RecordCounts = field(name="tally")
    side_files: dict[str, str] = field(name="kept")
    parts: list[ShortPart]


class VolumeReceipt(Struct):
    """The record of a finished volume, by which a later run knows that it need not make the volume again."""

    number: int
    # The volume's shards are `first` up to, and not including, `end`.
    first: int
    end: int
    # A hash of the settings and of the shards that the volume depends on.
    signature: str = field(name="inputs")
    # The identity of the volume before this one, whose blocks it may point to. It is empty if volumes are cut by name.
    previous_identity: bytes = field(name="after")
    # Whether the volume was closed by its size, so that more shards would not change it.
    is_full: bool = field(name="full")
    volume: Volume
    contents: Contents
    counts: RecordCounts = field(name="tally")
    # The checksums of the small files that are kept beside this receipt, by their extensions.
    side_files: dict[str, str] = field(name="kept")
    sha256: str = ""
    verified: bool = False
    # In a volume that is cut by name, or as its source was: the digest of each file that an earlier volume owns, and
    # what `reference_to` gives for that file.
    borrowed: dict[bytes, list[int]] = field(default_factory=dict)
    # The volume's place in the archive, for messages.
    position: int = 0
    parts: list[ShortPart] = field(default_factory=list)

    @property
    def shards(self) -> range:
        """Return the numbers of the volume's shards."""
        return range(self.first, self.end)

    def short(self) -> ShortReceipt:
        """Return the part of this receipt that a catalogue keeps."""
        return ShortReceipt(
            number=self.number,
            shard_count=len(self.shards),
            signature=self.signature,
            is_full=self.is_full,
            digest=self.volume.digest,
            size=self.volume.size,
            sha256=self.sha256,
            verified=self.verified,
            counts=self.counts,
            side_files=self.side_files,
            parts=self.parts,
        )


def save(path: Path, record: Struct) -> None:
    """Write a record to `path` in one atomic step, with a version and a checksum."""
    body = bytes([RECEIPT_VERSION]) + msgspec.msgpack.encode(record)
    write_whole(path, _MAGIC + blake3(body).digest(_DIGEST_BYTES) + body)


def load(path: Path, kind: type[T]) -> T | None:
    """Return the record at `path`, or None if it is missing, damaged or not of this kind. Raise for a newer version."""
    try:
        content = memoryview(path.read_bytes())
    except FileNotFoundError:
        return None
    body = content[len(_MAGIC) + _DIGEST_BYTES :]
    if not body or content[: -len(body)] != _MAGIC + blake3(body).digest(_DIGEST_BYTES):
        return None
    if body[0] > RECEIPT_VERSION:
        raise BuildError(
            f"{path} has receipt version {body[0]}, and this nra-pipeline reads up to {RECEIPT_VERSION}. "
            "Upgrade it, or build in another work folder."
        )
    try:
        return msgspec.msgpack.decode(body[1:], type=kind)
    except msgspec.MsgspecError:
        return None


def require(path: Path, kind: type[T]) -> T:
    """Return the record at `path`, which this build has written, or raise if it is missing or damaged."""
    record = load(path, kind)
    if record is None:
        raise lost(path)
    return record


def lost(path: Path) -> BuildError:
    """Return the error for a work file that went missing or was damaged during the build."""
    return BuildError(
        f"{path} went missing or was damaged while the build ran. Run it again to redo that part. "
        "On a cluster, check that every worker sees the work folder: at this path, or in the same bucket."
    )


def hash_of_file(path: Path) -> str:
    """Return the checksum of a file in hex, or an empty string if the file is missing."""
    hasher = blake3()
    try:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                hasher.update(piece)
    except FileNotFoundError:
        return ""
    return hasher.hexdigest(_DIGEST_BYTES)
