"""What an archive can say of itself and of its samples without reading their data."""

from typing import Any, Literal

from blake3 import blake3
from msgspec import Struct, field

DIGEST_BYTES = 16


class DescribedFile(Struct, gc=False):
    """What the index records of one file of a sample."""

    # Empty for the file that holds the sample's plain values.
    field: str
    kind: str
    size: int
    # Equal digests in one archive mean equal bytes.
    digest: bytes
    facts: dict[str, Any] | None

    @property
    def own_digest(self) -> bytes:
        """A digest of what the sample holds. For a segment, `digest` and `size` are those of its whole recording."""
        return digest_with_span(self.digest, self.facts)


def digest_with_span(digest: bytes, facts: dict[str, Any] | None) -> bytes:
    """Return a file's digest, or for a segment, which has the fact `start`, one digest of its recording and span."""
    if not facts or "start" not in facts:
        return digest
    return blake3(digest + ascii((facts["start"], facts.get("duration"))).encode()).digest(DIGEST_BYTES)


class Described(Struct, gc=False):
    """What the index records of one sample."""

    key: str
    split: str | None
    label: int | str | None
    files: list[DescribedFile]


class VolumeInfo(Struct, frozen=True):
    """A volume's file name, and its size in bytes."""

    name: str
    size: int


class Info(Struct, kw_only=True):
    """A summary of a whole archive: its format, its encryption, its counts and its sizes."""

    # "indexed" for ours; "chunked" or "classic" for a stock-written archive.
    layout: str
    format_version: int | None
    # Equal for two archives only when they hold the same samples in the same order.
    identity: str
    samples: int
    files: int
    splits: dict[str, int]
    label_field: str | None
    encrypted: bool
    key_fingerprint: str | None
    opaque_names: bool
    # Whether every read is tied to the key, so that nobody without it can have changed or moved a block.
    authenticated: bool
    # Empty when the archive is one file.
    volumes: list[VolumeInfo]
    rejected: int
    dropped: int
    # Files whose bytes were stored already.
    duplicates: int
    # The duplicates whose bytes lie in an earlier volume. Their own volume's stock manifest omits them.
    shared_between_volumes: int
    # How many samples lack each field that some have.
    missing: dict[str, int]
    # The sum of the files' sizes.
    file_bytes: int
    # The same sum without the duplicates.
    unique_bytes: int
    # What the files take once they are compressed and encrypted.
    block_bytes: int
    index_bytes: int
    manifest_bytes: int
    archive_bytes: int
    warnings: list[str]
    # With grouped rows, `files` counts the groups.
    rows: Literal["files", "grouped"] = "files"
    # An archive that has no edits, or that was compacted since, has no layers.
    layers: int = 0
    # The stored content that edits have dropped or replaced, and that several layers repeat.
    superseded_bytes: int = 0
    reasons_to_compact: list[str] = field(default_factory=list)
