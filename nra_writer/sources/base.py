"""What every source gives: a listing of shards, and the records of one shard."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
from blake3 import blake3
from msgspec import Struct, field

from nra_reader.errors import UsageError
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Notice, Reject, Skip


class Download(Struct, frozen=True):
    """A remote file that a shard needs on disk. The build fetches it ahead, and deletes it after its last use."""

    # An http(s):// URL, or an hf:// address pinned to a commit.
    address: str
    # Zero where the server does not say.
    size: int
    # What the content must hash to, as `sha256:HEX` or `git-sha1:HEX`, where the server says.
    checksum: str | None = None
    # A plain server's ETag or Last-Modified at the time of the listing, which tells when the file has been replaced.
    validator: str | None = None
    # Set only for a compressed tar, whose members are read by their offsets in an unpacked copy. This is the tar's size
    # before unpacking, `size` is the size after, and `address` may be a local path.
    packed_size: int | None = None


class Shard(Struct, frozen=True):
    """The unit of work, retry and resume. It is encoded as MessagePack on its way to a worker."""

    # The shard's name in messages and in the archive's list of rejects. It holds no local path and no URL query.
    name: str
    # The name of the module in `nra_writer.sources` that reads the shard.
    kind: str
    # Every sample of a shard is in this split.
    split: str | None
    # The shard's bytes in the source, or an estimate of them.
    size: int
    # The version changes whenever the shard's records could, and only then: a commit that leaves the shard's file alone
    # does not count.
    version: str
    # Whatever else the shard's reader needs, as plain values.
    spec: Any = None
    downloads: tuple[Download, ...] = ()
    # The source settings that detection decided, and that reading this shard needs.
    decided: dict[str, Any] | None = None
    # About how many files the shard is stored as, where the listing can tell.
    files: int = 0
    # Whether a new volume starts at this shard. `cuts.py` sets it in a source of several volumes.
    starts_volume: bool = False


class Listing(Struct):
    """A source's shards in source order, and what is known without reading them."""

    shards: list[Shard]
    # The source's name for the catalogue. It holds no local path, no URL query and no commit.
    origin: str
    commit: str | None = None
    # The field whose value is kept in the index. The stock client finds it in the file id.
    label_field: str | None = None
    # False where the file ids do not tell the label. The label then goes in the sample's file of values too.
    label_in_ids: bool = True
    split_in_ids: bool = True
    # Types that values alone do not tell, such as {"label": {"type": "label", "names": ["cat", "dog"]}}.
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    # For a source that is an archive: the samples that were dropped when it was built.
    dropped: int = 0
    # What the listing itself left out or found odd.
    remarks: list[Reject | Skip | Notice] = field(default_factory=list)
    # What was joined to what, in words.
    joined: list[str] = field(default_factory=list)
    # One sample, in words.
    example: str = ""
    # The source's section of a manifest with nothing left to detect, as JSON. Empty if nothing was detected.
    reading: bytes = b""
    # How the source is read, in a few lines for the summary.
    read_as: list[str] = field(default_factory=list)
    # Whether the names of the source's files show videos, which a build needs `av` to check.
    has_videos: bool = False
    # For a source that can be read only once: the shards after `shards`. Each holds its samples, and is made on demand.
    stream: Iterator[Shard] | None = None


def version_of(*facts: Any) -> str:
    """Return a hash of these values, for use as a shard's version."""
    return blake3(msgspec.msgpack.encode(facts)).hexdigest(16)


def some_of(names: Sequence[str], most: int = 4) -> str:
    """Return the first `most` names as one text, which says how many more there are."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text


def makes_up_keys(shard: Shard, settings: SourceSettings) -> bool:
    """Tell whether the shard's samples are rows that are named by their numbers."""
    return shard.kind in ("table", "text", "arrays") and not (shard.decided or {}).get("key", settings.key)


def numbered_classes(present: Collection[str], known: Sequence[str], settings: SourceSettings) -> list[str]:
    """Return the class names in the order of their numbers.

    `present` are the classes that the source's paths give, and `known` those of an earlier build, which keep their
    numbers. `source.label_names` overrides both, and must hold every present class.
    """
    # A source that shares no class with the earlier build is another dataset under the same name.
    earlier_classes = () if set(present).isdisjoint(known) else known
    names = settings.label_names or list(dict.fromkeys([*earlier_classes, *sorted(present)]))
    unknown = sorted(set(present) - set(names))
    if unknown:
        raise UsageError(
            f'The class "{unknown[0]}" is not in source.label_names. Add it, or exclude it.', settings=["label_names"]
        )
    return names
