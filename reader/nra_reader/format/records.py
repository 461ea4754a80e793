"""The records of our index, as they are stored. The many small records are arrays, since maps are longer."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType, field

from nra_reader.limits import MAX_BLOCK_BYTES, MiB

ENTRIES_PER_PAGE = 64
# A volume with segments, and its root, list an empty table of this name. They have format version 3.
SEGMENTS = "segments"
# The field name of the file that holds a sample's plain values.
VALUES = ""
KEY_FIELD = "__key__"
# The kind that a reader gives a layer's file of plain values which holds just one field. No index stores this kind.
ONE_VALUE = "value"

# The upper bounds keep every sum of such numbers within what a file system or a length can take.
Count = Annotated[int, Meta(ge=0, le=1 << 56)]
BlockBytes = Annotated[int, Meta(ge=0, le=MAX_BLOCK_BYTES)]
StoredBytes = Annotated[int, Meta(ge=1, le=MAX_BLOCK_BYTES + 4 * MiB)]
VolumeNumber = Annotated[int, Meta(ge=0, lt=1 << 32)]
Identity = Annotated[bytes, Meta(min_length=16, max_length=16)]
Label = int | str | None
Facts = dict[str, Any] | None
# Consecutive slots of an edited archive: the first, and how many.
Span = tuple[Count, Count]


class Extent(Struct, array_like=True, gc=False, frozen=True):
    """Where one chunk of a file lies: in which stored block, and at which bytes of that block's content."""

    volume: VolumeNumber
    offset: Count
    stored_size: StoredBytes
    # The nonce of an encrypted block, or the CRC of a plain one.
    check: bytes | int
    start: BlockBytes
    size: BlockBytes


class Packets(Struct, array_like=True, gc=False, frozen=True):
    """How the bytes of a segment of compressed audio are given to a decoder."""

    # FFmpeg's name for the decoder, and the bytes that the container has for setting it up.
    decoder: str
    setup: bytes
    sizes: list[BlockBytes]
    # The segment's `skip` counts from the end of the sound of this many packets.
    leading: Count


class Segment(Struct, omit_defaults=True, gc=False, frozen=True):
    """The span of a recording that a sample holds, in seconds. For audio, the rest says how to get just that sound."""

    start: float
    end: float
    # The offset and the size of each part of the recording that the decoder is given.
    ranges: list[tuple[Count, Count]] = []
    # Those parts are packets, or else a header and some uncompressed frames, or else the whole recording.
    packets: Packets | None = None
    is_uncompressed: bool = False
    # The segment is `frames` frames of the decoded sound, after the first `skip`.
    skip: int = 0
    frames: Count = 0
    rate: Count = 0
    channels: Count = 0
    # The encoding of a WAV file that holds the decoded values exactly, such as "PCM_16".
    depth: str = ""


class File(Struct, array_like=True, gc=False):
    """One file of a sample, which holds a field's value. Its bytes are its extents' bytes, joined."""

    field: str
    kind: str
    # The whole id, or what follows the sample's key in it.
    name: str
    follows_key: bool
    extents: list[Extent]
    # With a segment, the extents are those of the whole recording. The index leaves this out for any other file.
    segment: Segment | None = None

    def id(self, key: str) -> str:
        """Return the file's whole id, given its sample's key."""
        return key + self.name if self.follows_key else self.name

    @property
    def size(self) -> int:
        return sum(extent.size for extent in self.extents)


class Entry(Struct, array_like=True, gc=False):
    """One sample in the index."""

    key: str
    label: Label
    files: list[File]


class Rejected(Struct, array_like=True, gc=False):
    """A sample that the build left out, with the shard that it came from and the reason."""

    key: str
    shard: str
    reason: str


class Table(Struct, array_like=True, frozen=True):
    """Where a table of the index lies. At the offset `directory` are `pages + 1` offsets, which delimit its pages."""

    directory: Count = 0
    pages: Count = 0


class Totals(Struct):
    """The counts and the sizes of some samples. `Info` says what each means."""

    samples: Count = 0
    files: Count = 0
    rejected: Count = 0
    dropped: Count = 0
    duplicates: Count = 0
    shared_between_volumes: Count = 0
    tensors: Count = 0
    file_bytes: Count = 0
    unique_bytes: Count = 0
    block_bytes: Count = 0


class Contents(Struct):
    """The totals, the splits and the fields of consecutive samples, such as a volume's or a whole archive's."""

    totals: Totals = field(default_factory=Totals)
    # The split and the length of each stretch of samples, in order. A split may have several stretches.
    runs: list[tuple[str | None, Count]] = field(default_factory=list)
    # Each field's type, and how many samples have a value for it.
    fields: dict[str, tuple[str, Count]] = field(default_factory=dict)

    def add_run(self, split: str | None, length: int) -> None:
        """Append `length` samples of a split. They extend the last stretch if that has the same split."""
        if self.runs and self.runs[-1][0] == split:
            length += self.runs.pop()[1]
        if length:
            self.runs.append((split, length))

    def add_field(self, name: str, kind: str, count: int) -> None:
        """Count `count` more samples that have this field. Two different types, other than null, merge to "mixed"."""
        earlier_kind, earlier_count = self.fields.get(name, (kind, 0))
        if earlier_kind in (kind, "null"):
            merged_kind = kind
        elif kind == "null":
            merged_kind = earlier_kind
        else:
            merged_kind = "mixed"
        self.fields[name] = merged_kind, earlier_count + count

    def add(self, other: "Contents") -> None:
        """Add the contents of the samples that follow these."""
        for name in Totals.__struct_fields__:
            setattr(self.totals, name, getattr(self.totals, name) + getattr(other.totals, name))
        for split, length in other.runs:
            self.add_run(split, length)
        for name, (kind, count) in other.fields.items():
            self.add_field(name, kind, count)

    @property
    def splits(self) -> dict[str, int]:
        """The number of samples in each split. Samples with no split are left out."""
        counts: dict[str, int] = {}
        for split, length in self.runs:
            if split is not None:
                counts[split] = counts.get(split, 0) + length
        return counts

    @property
    def missing(self) -> dict[str, int]:
        """The number of samples that lack each field, for the fields that any sample lacks."""
        samples = self.totals.samples
        return {name: samples - count for name, (_, count) in self.fields.items() if count < samples}


class Naming(Struct, frozen=True):
    """The label's field, and whether a source's file ids tell each sample's label and split.

    The stock client has nothing but the ids to find a split or a label by.
    """

    label_field: str | None
    label_in_ids: bool
    split_in_ids: bool


class Descriptor(Struct):
    """The top of a file's index. A root has the tables `volumes`, `names` and `rejects`; a volume has the rest too."""

    contents: Contents
    tables: dict[str, Table]
    naming: Naming
    # What the source said of its fields beyond their values' types, such as label names.
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    number: VolumeNumber = 0
    # The stock manifest's hash is kept here, since that manifest has no seal of its own.
    manifest_hash: bytes = b""
    # In a root, the sums over its volumes.
    volume_bytes: Count = 0
    volume_manifest_bytes: Count = 0
    # Only the root of an edited archive has these three, and it has no tables.
    layers: "list[Layer] | UnsetType" = UNSET
    dropped: list[Span] | UnsetType = UNSET
    # The digest and size of each of the last few roots, which stay among the volumes for those who are reading them.
    earlier_roots: list[tuple[bytes, Count]] | UnsetType = UNSET


class Layer(Struct, omit_defaults=True):
    """A root's record of one layer: an archive that lies among its volumes, and that holds samples or values."""

    # The head, the size and the descriptor of the layer's own root file, or of its only volume.
    head: bytes
    size: Count
    descriptor: Descriptor
    # In a layer of values, the slots that its rows belong to, in order. A layer of samples has none.
    slots: list[Span] = field(default_factory=list)
    # For each of those spans, the fields whose files its rows replace, as a number into `field_sets`.
    replaced: list[Count] = field(default_factory=list)
    field_sets: list[list[str]] = field(default_factory=list)


class Volume(Struct, array_like=True):
    """A root's record of one volume. It has all that a reader needs, so that the reader need not open each volume."""

    digest: bytes
    size: Count
    identity: Identity
    samples: Count
    manifest_offset: Count
    manifest_hash: bytes
    tables: dict[str, Table]
    # The number by which extents name this volume. It is None in version 1, where they use the volume's position.
    number: VolumeNumber | None = None
