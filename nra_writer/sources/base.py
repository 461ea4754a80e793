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
    # For a compressed tar, whose members are read by their offsets: its size before it is unpacked to `size`.
    # Its address may then be a local path.
    packed_size: int | None = None


class Shard(Struct, frozen=True):
    """The unit of work, retry and resume. It is encoded as MessagePack on its way to a worker."""

    # Names the shard in messages and in the archive's list of rejects, so it holds no local path and no URL query.
    name: str
    # The module in `nra_writer.sources` that reads it.
    kind: str
    # Every sample of a shard is in this split.
    split: str | None
    # Its bytes in the source, or an estimate of them.
    size: int
    # Changes whenever the shard's records could, and only then: a commit that leaves its file alone does not count.
    version: str
    # Whatever else its reader needs, as plain values.
    spec: Any = None
    downloads: tuple[Download, ...] = ()
    # Keys of the source's settings that the listing decided, and that reading this shard needs.
    decided: dict[str, Any] | None = None
    # About how many files it is stored as, where the listing can tell.
    files: int = 0
    # Set in a source of several volumes, by `cuts`.
    starts_volume: bool = False


class Listing(Struct):
    """A source's shards in source order, and what is known without reading them."""

    shards: list[Shard]
    # Says which source this is, for the catalogue: no local path, no URL query, no commit.
    origin: str
    commit: str | None = None
    # The field whose value is kept in the index. The stock client finds it in the file id.
    label_field: str | None = None
    # False where the ids do not tell the label. It then goes in the file beside the sample too.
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
    # For a source that can be read only once: the shards after `shards`. Each holds its samples, and is made on demand.
    stream: Iterator[Shard] | None = None


def version_of(*facts: Any) -> str:
    return blake3(msgspec.msgpack.encode(facts)).hexdigest(16)


def some_of(names: Sequence[str], most: int = 4) -> str:
    """List the first names, and say how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def makes_up_keys(shard: Shard, settings: SourceSettings) -> bool:
    """Tell whether the shard's samples are rows that are named by their numbers."""
    return shard.kind in ("table", "text", "arrays") and not (shard.decided or {}).get("key", settings.key)


def numbered_classes(present: Collection[str], known: Sequence[str], settings: SourceSettings) -> list[str]:
    """Return the classes that paths give, in the order of their numbers. Those of an earlier build come first."""
    # With no class in common, it is another dataset under the same name.
    kept = () if set(present).isdisjoint(known) else known
    names = settings.label_names or list(dict.fromkeys([*kept, *sorted(present)]))
    if unknown := sorted(set(present) - set(names)):
        raise UsageError(
            f'The class "{unknown[0]}" is not in source.label_names. Add it, or exclude it.', settings=["label_names"]
        )
    return names
