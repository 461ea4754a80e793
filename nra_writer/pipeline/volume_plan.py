"""The plan of one volume: which parts it takes, and where it puts their blocks."""

from msgspec import Struct, field, msgpack

from nra_reader.format.records import Extent
from nra_reader.format.shared import SHARED, as_shared
from nra_writer.pipeline.state.receipts import RecordCounts
from nra_writer.writer.volume import Overview, Placement


class PlacedPart(Struct):
    """A part, with the place that the assigner gave it in a volume."""

    signature: str
    # The placement stays encoded, since it would take ten times the memory otherwise.
    encoded_placement: bytes
    # The offset and size, within the part, of each stretch of blocks that the volume takes.
    stretches: list[tuple[int, int]]
    # The stretches follow each other in the volume from this offset on.
    offset: int
    # Lines of JSON for the samples that the assigner dropped.
    remarks: bytes

    def placement(self) -> Placement:
        return msgpack.decode(self.encoded_placement, type=Placement)


class VolumePlan(Struct):
    """What a worker needs to assemble one volume. Most fields mean what they do in a `VolumeReceipt`."""

    number: int
    first: int
    previous_identity: bytes
    end: int = 0
    # A hash of all that the volume holds. Its index pages are sealed under this hash, so no other's can stand in.
    identity: bytes = b""
    is_full: bool = False
    parts: list[PlacedPart] = field(default_factory=list)
    counts: RecordCounts = field(default_factory=RecordCounts)
    # Only a volume that is the whole archive has an overview.
    overview: Overview | None = None
    position: int = 0
    cut_by_name: bool = False
    borrowed: dict[bytes, list[int]] = field(default_factory=dict)
    # The name of the draft, among the parts, to which the blocks that came through memory were written.
    draft: str = ""
    # The hashes of the draft's finished segments, by number, so that assembling need not read them again.
    segment_hashes: dict[int, bytes] = field(default_factory=dict)

    @property
    def shards(self) -> range:
        return range(self.first, self.end)

    @property
    def identity_seed(self) -> bytes:
        """What the volume's identity depends on besides its parts: its number, or else the volume before it."""
        return self.number.to_bytes(4) if self.cut_by_name else self.previous_identity

    @property
    def has_dedup_index(self) -> bool:
        """Whether another volume may follow, and borrow files from this one."""
        return self.overview is None and (self.is_full or self.cut_by_name)


def reference_to(digest: bytes, extents: list[Extent]) -> list[int]:
    """Return what a volume depends on by borrowing a file through these extents, as `borrowed` records it.

    That is each block's key in the root's table, which stands for its size and its check. Extents that point straight
    into another volume depend on each block's place too.
    """
    if extents[0].volume == SHARED:
        return [extent.offset for extent in extents]
    table_keys = [extent.offset for extent in as_shared(digest, extents)]
    return [*table_keys, extents[0].volume, *(extent.offset for extent in extents)]
