"""Records of finished work. One that is damaged counts as missing, and its work is done again."""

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
    """What became of a run of records, apart from what the archive itself counts."""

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


class PartReceipt(Struct):
    """It is named by the signature of its inputs, and written after the blocks that it describes."""

    tally: RecordCounts
    # Lines of JSON, for the list of remarks.
    remarks: bytes
    table: msgspec.Raw
    # Where the blocks start in their file.
    start: int = 0


class ShortPart(Struct, array_like=True):
    """With its volume, this gives a part again."""

    signature: str
    # The hash of its table.
    table: bytes
    tally: RecordCounts
    # Its samples' fields and types, compressed. Empty if they vary too much to be worth keeping.
    shapes: bytes


class ShortReceipt(Struct):
    """What a volume's index does not say of its receipt. The catalogue has it, for a build on another machine."""

    number: int
    shards: int
    inputs: str
    full: bool
    digest: bytes
    size: int
    sha256: str
    verified: bool
    tally: RecordCounts
    kept: dict[str, str]
    parts: list[ShortPart]


class VolumeReceipt(Struct):
    number: int
    # Its shards are `first` up to, and not including, `end`.
    first: int
    end: int
    # A hash of the settings and of the shards that it depends on.
    inputs: str
    # The identity of the volume before it, whose blocks it may point to. Empty where volumes are cut by names.
    after: bytes
    # It was closed by its size, so more shards would not change it.
    full: bool
    volume: Volume
    contents: Contents
    tally: RecordCounts
    # The hashes of the files kept beside this receipt, by their extensions.
    kept: dict[str, str]
    sha256: str = ""
    verified: bool = False
    # Where volumes are cut by names: the files that earlier ones own, each with its keys in the root's table.
    borrowed: dict[bytes, list[int]] = field(default_factory=dict)
    # Its place in the archive, for messages.
    position: int = 0
    parts: list[ShortPart] = field(default_factory=list)

    def short(self) -> ShortReceipt:
        file = self.volume.digest, self.volume.size, self.sha256, self.verified
        return ShortReceipt(
            self.number, self.end - self.first, self.inputs, self.full, *file, self.tally, self.kept, self.parts
        )


def save(path: Path, record: Struct) -> None:
    body = bytes([RECEIPT_VERSION]) + msgspec.msgpack.encode(record)
    write_whole(path, _MAGIC + blake3(body).digest(_DIGEST_BYTES) + body)


def load(path: Path, kind: type[T]) -> T | None:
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
    if (record := load(path, kind)) is None:
        raise lost(path)
    return record


def lost(path: Path) -> BuildError:
    return BuildError(
        f"{path} went missing or was damaged while the build ran. Run it again to redo that part. "
        "On a cluster, check that every worker sees the work folder: at this path, or in the same bucket."
    )


def hash_of_file(path: Path) -> str:
    """Empty for a file that is missing."""
    hasher = blake3()
    try:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                hasher.update(piece)
    except FileNotFoundError:
        return ""
    return hasher.hexdigest(_DIGEST_BYTES)
