"""Assigning: the coordinator reads the parts' tables in source order, and says where each block goes."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from blake3 import blake3
from msgspec import msgpack

from nra_reader.errors import BuildError
from nra_reader.format.described import digest_with_span
from nra_reader.format.head import HEAD_BYTES
from nra_reader.format.records import Extent
from nra_reader.limits import MAX_VOLUMES
from nra_writer.pipeline.context import BuildContext, ShardTask
from nra_writer.pipeline.coordinator.cuts import VolumeCuts
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.receipts import PartReceipt, VolumeReceipt
from nra_writer.pipeline.state.record_log import RecordLog
from nra_writer.pipeline.state.work import DEDUP_INDEX
from nra_writer.pipeline.tasks.convert import table_of
from nra_writer.pipeline.volume_plan import PlacedPart, VolumePlan
from nra_writer.sample import MEDIA_KINDS
from nra_writer.sources.cuts import FILES_A_VOLUME, GROUPED_ROWS_A_FILE
from nra_writer.writer.part import PartSample, PartTable
from nra_writer.writer.volume import Overview, Placement

if TYPE_CHECKING:
    from nra_writer.pipeline.state.dedup_index import DedupIndex


class Assigner:
    """Plans one volume after another, from parts that come in source order.

    The first file with some content owns its bytes, and later files point to them. So the result does not depend on
    which worker finished first.
    """

    def __init__(self, context: BuildContext, volume_size: int, cuts: VolumeCuts) -> None:
        self._context = context
        self._volume_size = volume_size
        self._cuts = cuts
        self._crypto = context.crypto()
        # What the closed volumes own. An archive of one volume never needs the index, or NumPy with it.
        self._dedup_index: DedupIndex | None = None
        self._sample_count = 0
        self._open_volume(position=0, first=0, previous_identity=b"")

    @property
    def next_shard(self) -> int:
        """The number of the shard whose part must be placed next."""
        return self.volume.end

    @property
    def is_full(self) -> bool:
        is_past_limits = self._offset > self._volume_size or self._file_count > FILES_A_VOLUME
        return self._cuts.is_full(self.volume, is_past_limits)

    def place(self, task: ShardTask) -> PlacedPart:
        """Add the next shard's part to the open volume, without the blocks whose content the archive has already."""
        receipt = receipts.require(self._context.work.part_file(task.signature, "receipt"), PartReceipt)
        table = table_of(receipt)
        log = RecordLog(task.shard.name)
        placement = Placement([], dropped_rows=self._repeated_rows(table, log))

        large_files = [
            (digest, chunks) for row, digest, chunks in table.large_files if row not in placement.dropped_rows
        ]
        if self._dedup_index:
            placement.elsewhere = self._dedup_index.find([digest for digest, _ in large_files])
            large_files = [(digest, chunks) for digest, chunks in large_files if digest not in placement.elsewhere]
        self._identity_hash.update(blake3(receipt.table).digest())
        self._identity_hash.update(self._cuts.borrow(self.volume, placement))

        is_wanted = _blocks_of_small_files(table, placement.dropped_rows)
        new_chunks = self._choose_chunks(table, large_files, is_wanted, placement)
        first_offset = self._offset
        stretches = self._lay_out(receipt.start, table.block_sizes, is_wanted, placement.block_offsets)
        self._take_ownership(table, large_files, new_chunks, placement)

        # The part's own counts include the samples that were dropped here.
        log.counts.samples = -len(placement.dropped_rows)
        self.volume.counts.add(receipt.counts)
        self.volume.counts.add(log.counts)
        self._sample_count += table.samples - len(placement.dropped_rows)
        self._file_count += max(table.files, table.samples // GROUPED_ROWS_A_FILE)
        part = PlacedPart(task.signature, msgpack.encode(placement), stretches, first_offset, bytes(log.lines))
        self.volume.parts.append(part)
        self.volume.end += 1
        return part

    def close(self, overview: Overview | None) -> VolumePlan:
        """Return the open volume's finished plan, and open the next. With an overview, it is the whole archive."""
        volume = self.volume
        archive = self._context.archive
        settings = ascii((archive.hides_names, archive.drop_duplicates, self._context.naming, overview))
        volume.identity = self._crypto.identity(self._identity_hash.digest() + settings.encode())
        volume.is_full = self.is_full
        volume.overview = overview
        if volume.has_dedup_index:
            from nra_writer.pipeline.state.dedup_index import write_dedup_index

            path = self._context.work.volume_file(volume.number, DEDUP_INDEX)
            with self._context.work.writing(path):
                write_dedup_index(path, self._owned_contents())
            self._add_to_dedup_index(volume.number)
        self._open_volume(volume.position + 1, volume.end, volume.identity)
        return volume

    def pass_over(self, receipt: VolumeReceipt) -> bool:
        """Carry on after a volume that an earlier run finished. Return False if it would now come out differently."""
        volume = self.volume
        stands_in_place = (
            not volume.parts
            and receipt.number == volume.number
            and receipt.first == volume.first
            and receipt.previous_identity == volume.previous_identity
        )
        if not stands_in_place or not self._cuts.borrow_again(receipt, self._dedup_index):
            return False
        receipt.position = volume.position
        if DEDUP_INDEX in receipt.side_files:
            self._add_to_dedup_index(receipt.number)
        self._sample_count += receipt.volume.samples
        self._open_volume(volume.position + 1, receipt.end, receipt.volume.identity)
        return True

    def _open_volume(self, position: int, first: int, previous_identity: bytes) -> None:
        """Start an empty volume, the archive's at `position`, whose first shard is `first`."""
        if position > MAX_VOLUMES:
            raise BuildError(f"The archive needs more than {MAX_VOLUMES:,} volumes. Raise --volume-size.")
        self.volume = self._cuts.new_volume(position, first, previous_identity)
        self._identity_hash = blake3(self.volume.identity_seed)
        self._offset = HEAD_BYTES
        self._file_count = 0
        # The chunks and the large files that this volume owns, by digest.
        self._chunks: dict[bytes, Extent] = {}
        self._files: dict[bytes, list[Extent]] = {}
        # When repeats are to be dropped, the position of the first sample with each content.
        self._first_positions: dict[bytes, int] = {}

    def _choose_chunks(
        self, table: PartTable, large_files: list[tuple[bytes, list[int]]], is_wanted: list[bool], placement: Placement
    ) -> list[int]:
        """Return the numbers of the files' chunks that are new to this volume, and mark their blocks as wanted.

        A chunk that the volume has already is entered in `placement.moved`.
        """
        new_chunks = []
        for _, chunk_numbers in large_files:
            for number in chunk_numbers:
                digest, block, _, _ = table.chunks[number]
                if digest in self._chunks:
                    placement.moved[number] = self._chunks[digest]
                elif not is_wanted[block]:
                    is_wanted[block] = True
                    new_chunks.append(number)
        return new_chunks

    def _take_ownership(
        self, table: PartTable, large_files: list[tuple[bytes, list[int]]], new_chunks: list[int], placement: Placement
    ) -> None:
        """Record where the new chunks and files lie in this volume, so that later copies can point to them."""
        for number in new_chunks:
            digest, block, _, size = table.chunks[number]
            offset = placement.block_offsets[block]
            stored_size = table.block_sizes[block]
            self._chunks[digest] = Extent(self.volume.number, offset, stored_size, table.block_checks[block], 0, size)
        for digest, chunk_numbers in large_files:
            if digest not in self._files:
                self._files[digest] = [self._chunks[table.chunks[number][0]] for number in chunk_numbers]

    def _lay_out(
        self, start: int, block_sizes: list[int], is_wanted: list[bool], offsets: list[int]
    ) -> list[tuple[int, int]]:
        """Put a part's wanted blocks at the end of the volume, and append each block's offset, or 0, to `offsets`.

        The part's blocks begin at `start` in its file. Return the offset and size there of each stretch that is taken.
        """
        stretches = []
        end = start
        for size, wanted in zip(block_sizes, is_wanted, strict=True):
            if wanted:
                offsets.append(self._offset)
                self._offset += size
            else:
                offsets.append(0)
                stretches.append((start, end - start))
                start = end + size
            end += size
        stretches.append((start, end - start))
        return [(offset, size) for offset, size in stretches if size]

    def _add_to_dedup_index(self, number: int) -> None:
        from nra_writer.pipeline.state.dedup_index import DedupIndex

        if self._dedup_index is None:
            self._dedup_index = DedupIndex(encrypted=bool(self._crypto.key))
        self._dedup_index.add_volume(number, self._context.work.volume_file(number, DEDUP_INDEX))

    def _owned_contents(self) -> Iterator[tuple[bytes, Sequence[Extent]]]:
        """Yield the open volume's entries for the dedup index: its large files, and its samples' contents."""
        yield from self._files.items()
        for content, position in self._first_positions.items():
            # A sample's position takes the place of a block's offset.
            yield content, [Extent(0, position, 0, 0, 0, 0)]

    def _repeated_rows(self, table: PartTable, log: RecordLog) -> set[int]:
        """Return the rows of a part that `drop_duplicates` drops as repeats of earlier samples, and log each."""
        mode = self._context.archive.drop_duplicates
        if mode == "none":
            return set()
        samples = table.rows()
        contents = [_content_hash(sample, media_only=mode == "media") for sample in samples]
        in_closed_volumes = {}
        if self._dedup_index:
            in_closed_volumes = self._dedup_index.find([content for content in contents if content])
        repeated: set[int] = set()
        for row, (sample, content) in enumerate(zip(samples, contents, strict=True)):
            if content is None:
                continue
            position = self._sample_count + row - len(repeated)
            if content in in_closed_volumes:
                first_position = in_closed_volumes[content][0].offset
            else:
                first_position = self._first_positions.setdefault(content, position)
            if first_position != position:
                repeated.add(row)
                log.drop(sample.key, f"it repeats the sample at position {first_position}")
        return repeated


def _blocks_of_small_files(table: PartTable, dropped_rows: set[int]) -> list[bool]:
    """Return, for each block of a part, whether it holds a small file of a sample that is kept.

    Small files are packed together in blocks, which are stored even if some of their content is a duplicate.
    """
    is_wanted = [not dropped_rows] * len(table.block_sizes)
    if dropped_rows:
        for row, sample in enumerate(table.rows()):
            if row in dropped_rows:
                continue
            for file in sample.files:
                for number in file.chunks:
                    _, block, _, _ = table.chunks[number]
                    is_wanted[block] = True
    for _, _, chunk_numbers in table.large_files:
        for number in chunk_numbers:
            _, block, _, _ = table.chunks[number]
            is_wanted[block] = False
    return is_wanted


def _content_hash(sample: PartSample, media_only: bool) -> bytes | None:
    """Return a hash that is equal for samples that count as repeats, or None for a sample with nothing to compare."""
    compared: list[object]
    digests = [(file, digest_with_span(file.digest, file.facts)) for file in sample.files]
    if media_only:
        compared = [*sorted(digest for file, digest in digests if file.kind in MEDIA_KINDS)]
    else:
        compared = [sample.label, *sorted((file.field, digest) for file, digest in digests)]
    if not compared:
        return None
    return blake3(ascii(compared).encode(), derive_key_context="nra-pipeline 1 sample").digest()
