"""The ways to cut a build's shards into volumes: filled in turn, cut by name, or as the source archive was cut."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from nra_reader.errors import BuildError
from nra_reader.format.described import DIGEST_BYTES
from nra_reader.format.records import Extent
from nra_reader.format.shared import Places, as_shared
from nra_writer.pipeline.context import ShardTask
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.signatures import signature_of
from nra_writer.pipeline.state.receipts import ShortReceipt, VolumeReceipt
from nra_writer.pipeline.state.work import DEDUP_INDEX
from nra_writer.pipeline.volume_plan import VolumePlan, reference_to
from nra_writer.sources.cuts import volume_numbers
from nra_writer.writer.volume import Placement

if TYPE_CHECKING:
    from nra_writer.pipeline.state.dedup_index import DedupIndex


class VolumeCuts(ABC):
    """A rule for where volumes end, how they are numbered, and what each one depends on."""

    def __init__(self, plan: Plan, tasks: Sequence[ShardTask]) -> None:
        archive = plan.manifest.archive
        settings = signature_of(plan.volume_size, archive.hides_names, archive.drop_duplicates)
        # Item N is a signature of the settings and of the first N shards.
        self._chain = list(accumulate((task.signature for task in tasks), signature_of, initial=settings))
        # The root's table of the blocks that several volumes use, if these volumes need such a table.
        self.shared_places: Places | None = None

    @property
    def _shard_count(self) -> int:
        return len(self._chain) - 1

    def add(self, task: ShardTask) -> None:
        """Add a stream's next shard."""
        self._chain.append(signature_of(self._chain[-1], task.signature))

    def is_whole_archive(self, shards: range) -> bool:
        return shards == range(self._shard_count)

    def ends_before(self, shard: int) -> bool:
        """Return whether a volume ends before this shard, however little it holds."""
        return shard == self._shard_count

    def is_full(self, volume: VolumePlan, is_past_limits: bool) -> bool:
        """Return whether a volume takes no more shards, given whether it is past its limit of bytes or of files."""
        return is_past_limits

    def shards_of(self, receipt: ShortReceipt, earlier_first: int | None) -> range | None:
        """Return the current shards that would rebuild this volume unchanged, or None.

        `earlier_first` is the number that the volume's first shard had when the volume was built, if that is known.
        """
        first = self._first_shard(receipt, earlier_first)
        if first is None or first + receipt.shard_count > self._shard_count:
            return None
        shards = range(first, first + receipt.shard_count)
        would_end_sooner = any(self.ends_before(shard) for shard in shards[1:])
        would_go_on = not receipt.is_full and not self.ends_before(shards.stop)
        if would_end_sooner or would_go_on or receipt.signature != self.signature(shards):
            return None
        return shards

    @abstractmethod
    def signature(self, shards: range) -> str:
        """Return a signature of all that a volume of these shards depends on."""

    @abstractmethod
    def new_volume(self, position: int, first: int, previous_identity: bytes) -> VolumePlan:
        """Return the empty plan of the archive's volume at `position`, which starts at the shard `first`."""

    @abstractmethod
    def borrow(self, volume: VolumePlan, placement: Placement) -> bytes:
        """Make a part refer to the files that earlier volumes own. Return what that adds to the volume's identity."""

    @abstractmethod
    def borrow_again(self, receipt: VolumeReceipt, dedup_index: "DedupIndex | None") -> bool:
        """Take over an earlier run's volume's references to other volumes. Return False if they no longer hold."""

    @abstractmethod
    def outdated_by(self, volume: VolumePlan, earlier: Mapping[int, VolumeReceipt]) -> list[VolumeReceipt]:
        """Return those of an earlier run's volumes, given by first shard, that `volume` rules out as it grows."""

    @abstractmethod
    def _first_shard(self, receipt: ShortReceipt, earlier_first: int | None) -> int | None:
        """Return the current shard at which this volume would start, or None if none would."""


class FilledInTurn(VolumeCuts):
    """Each volume takes shards until it is full. It points straight into earlier volumes, so it depends on them all."""

    def __init__(self, plan: Plan, tasks: Sequence[ShardTask]) -> None:
        super().__init__(plan, tasks)
        self._overview = plan.overview()

    def signature(self, shards: range) -> str:
        if self.is_whole_archive(shards):
            return signature_of(self._chain[shards.stop], self._overview)
        return self._chain[shards.stop]

    def new_volume(self, position: int, first: int, previous_identity: bytes) -> VolumePlan:
        return VolumePlan(position, first, previous_identity, end=first, position=position)

    def borrow(self, volume: VolumePlan, placement: Placement) -> bytes:
        # The placement has the blocks' offsets already, and the previous volume's identity stands for them.
        return b""

    def borrow_again(self, receipt: VolumeReceipt, dedup_index: "DedupIndex | None") -> bool:
        # The receipt names the identity of the volume before it, which the assigner has compared.
        return True

    def outdated_by(self, volume: VolumePlan, earlier: Mapping[int, VolumeReceipt]) -> list[VolumeReceipt]:
        is_in_the_way = volume.end in earlier or any(receipt.number == volume.number for receipt in earlier.values())
        return list(earlier.values()) if is_in_the_way else []

    def _first_shard(self, receipt: ShortReceipt, earlier_first: int | None) -> int | None:
        return earlier_first


class CutByName(VolumeCuts):
    """The names of the source's files say where volumes end, so a change to the source rewrites only its own volume.

    A volume is numbered after its first shard. It refers to an earlier volume's block by a hash, and the root's table
    says where that block lies.
    """

    shared_places: Places

    def __init__(self, plan: Plan, tasks: Sequence[ShardTask]) -> None:
        super().__init__(plan, tasks)
        self.shared_places = {}
        self._tasks = tasks
        self._work = plan.context.work
        self._drops_repeats = plan.manifest.archive.drop_duplicates != "none"
        self._numbers = self._numbers_by_shard(plan)
        self._shard_by_number = {number: shard for shard, number in self._numbers.items()}

    def ends_before(self, shard: int) -> bool:
        return super().ends_before(shard) or self._tasks[shard].shard.starts_volume

    def signature(self, shards: range) -> str:
        # What is dropped as a repeat depends on every earlier shard.
        before = self._chain[shards.start] if self._drops_repeats else self._chain[0]
        return signature_of(before, self._numbers[shards.start], [self._tasks[shard].signature for shard in shards])

    def new_volume(self, position: int, first: int, previous_identity: bytes) -> VolumePlan:
        # The plan after the last shard stays empty, so any number serves it.
        number = self._numbers.get(first, position)
        return VolumePlan(number, first, b"", end=first, position=position, cut_by_name=True)

    def borrow(self, volume: VolumePlan, placement: Placement) -> bytes:
        for digest, extents in placement.elsewhere.items():
            placement.elsewhere[digest] = self._share(digest, extents)
            volume.borrowed[digest[:DIGEST_BYTES]] = self._reference(digest, extents)
        return ascii((placement.elsewhere, sorted(placement.dropped_rows))).encode()

    def borrow_again(self, receipt: VolumeReceipt, dedup_index: "DedupIndex | None") -> bool:
        from nra_writer.pipeline.state.dedup_index import digests_in

        if dedup_index is None:
            return not receipt.borrowed
        # Earlier volumes must still own every file that this volume borrows, and none that it owns.
        own_files = digests_in(self._work.volume_file(receipt.number, DEDUP_INDEX))
        owned_earlier = dedup_index.find([*own_files, *receipt.borrowed])
        would_borrow = {digest: self._reference(digest, extents) for digest, extents in owned_earlier.items()}
        if would_borrow != receipt.borrowed:
            return False
        for digest, extents in owned_earlier.items():
            self._share(digest, extents)
        return True

    def outdated_by(self, volume: VolumePlan, earlier: Mapping[int, VolumeReceipt]) -> list[VolumeReceipt]:
        return [earlier[volume.end]] if volume.end in earlier else []

    def _first_shard(self, receipt: ShortReceipt, earlier_first: int | None) -> int | None:
        return self._shard_by_number.get(receipt.number)

    def _numbers_by_shard(self, plan: Plan) -> dict[int, int]:
        """Return, for each shard at which a volume may start, the number of that volume."""
        return dict(enumerate(volume_numbers([task.shard for task in self._tasks])))

    def _reference(self, digest: bytes, extents: list[Extent]) -> list[int]:
        """Return what a receipt records of a borrowed file, whose owner stores it at these extents."""
        return reference_to(digest, as_shared(digest, extents))

    def _share(self, digest: bytes, extents: list[Extent]) -> list[Extent]:
        """Enter a file's blocks in the root's table, and return extents that refer to them through that table."""
        shared_extents = as_shared(digest, extents)
        for table_key, extent in zip(reference_to(digest, shared_extents), extents, strict=True):
            place = (extent.volume, extent.offset)
            if self.shared_places.setdefault(table_key, place) != place:
                raise BuildError("Two shared blocks have the same hash, by a rare chance. Build it with another key.")
        return shared_extents


class CutAsSource(CutByName):
    """Volumes end where those of the source archive ended, whatever their size, and have the numbers in the plan."""

    def is_whole_archive(self, shards: range) -> bool:
        # A last remaining volume stays under a root, so that it keeps its bytes and the archive its format version.
        return False

    def is_full(self, volume: VolumePlan, is_past_limits: bool) -> bool:
        return self.ends_before(volume.end)

    def _numbers_by_shard(self, plan: Plan) -> dict[int, int]:
        return {volume.shards.start: volume.number for volume in plan.source_volumes}


class CutAsSourceInTurn(CutAsSource):
    """The same for a source whose volumes were filled in turn, and so point straight into earlier volumes."""

    def new_volume(self, position: int, first: int, previous_identity: bytes) -> VolumePlan:
        return VolumePlan(position, first, b"", end=first, position=position)

    def borrow(self, volume: VolumePlan, placement: Placement) -> bytes:
        # A volume that only moves up has other extents, so it needs another identity.
        return super().borrow(volume, placement) + volume.number.to_bytes(4)

    def _reference(self, digest: bytes, extents: list[Extent]) -> list[int]:
        return reference_to(digest, extents)

    def _share(self, digest: bytes, extents: list[Extent]) -> list[Extent]:
        return extents


def cuts_for(plan: Plan, tasks: Sequence[ShardTask]) -> VolumeCuts:
    """Return the rule by which this plan's shards are cut into volumes."""
    if plan.source_volumes:
        return CutAsSource(plan, tasks) if plan.cuts_by_name else CutAsSourceInTurn(plan, tasks)
    return CutByName(plan, tasks) if plan.cuts_by_name else FilledInTurn(plan, tasks)
