"""Where a part's bytes wait between converting and assembling. Whether that is memory or disk is decided here."""

import os
from collections import Counter
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from nra_writer.pipeline.context import ShardTask
from nra_writer.pipeline.coordinator.drafts import Buffer, BufferPool, DraftPlace, write_out
from nra_writer.pipeline.executors.runner import StepRunner, pop_ended
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.pipeline.tasks.convert import Converted
from nra_writer.pipeline.tasks.part_blocks import BufferAddress, Pieces
from nra_writer.pipeline.volume_plan import PlacedPart, VolumePlan
from nra_writer.writer.output import SegmentHasher


class _BufferedPart(NamedTuple):
    buffer: Buffer
    size: int

    @property
    def content(self) -> memoryview:
        return self.buffer.content(self.size)


class PartStore:
    """Holds the parts of a build. A part is reserved, received, placed in its volume, and discarded, in that order.

    A worker writes a part to a buffer in the coordinator's memory if it can, and otherwise to a file of its own. From
    a buffer, the blocks go straight to their offsets in the volume's draft, so each byte is written to disk once.
    """

    def __init__(self, work: WorkFolder, runner: StepRunner, use_memory: bool) -> None:
        self._work = work
        self._runner = runner
        # Each worker fills one buffer and may leave another waiting for an earlier shard. One more is being written.
        self._pool = BufferPool(2 * runner.workers + 1 if use_memory else 0)
        # A buffer goes through these three in turn, under the signature of its part.
        self._reserved: dict[str, Buffer] = {}
        self._unplaced: dict[str, _BufferedPart] = {}
        self._writes: dict[str, Future[Buffer]] = {}
        # The draft that holds each part's blocks, by signature.
        self._drafts: dict[str, Path] = {}
        # One thread is enough, since writes to one file take turns anyway.
        self._writer = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._writer.shutdown()
        # Parts are left without a place only if the build has failed. The next run can use them from disk.
        with suppress(OSError):
            for signature, part in self._unplaced.items():
                write_out(self._work, signature, part.content, None)
        self._pool.close()

    @property
    def is_writing(self) -> bool:
        return bool(self._writes)

    def keep_only(self, signatures: Collection[str]) -> dict[str, int]:
        """Delete the parts of earlier runs but for these, and return the bytes on disk of each part that stays."""
        files = self._work.sizes(self._work.parts)
        kept_files = [path for path in files if path.stem in signatures]
        part_sizes: Counter[str] = Counter()
        for path in kept_files:
            part_sizes[path.stem] += files[path]
            record = receipts.load(path, Pieces) if path.suffix == ".pieces" else None
            if record is None:
                continue
            for file_name, _, size in record.pieces:
                if file_name.endswith(".draft"):
                    self._drafts[path.stem] = self._work.parts / file_name
                    part_sizes[path.stem] += size
        self._work.remove(files.keys() - kept_files - set(self._drafts.values()))
        return part_sizes

    def is_worth_waiting(self, task: ShardTask, has_idle_worker: bool, ready_to_place: Iterable[ShardTask]) -> bool:
        """Return whether this shard should wait for a buffer, rather than be converted to a file now.

        `ready_to_place` are the converted shards that wait for no earlier one, so their buffers will soon be free.
        """
        if not self._pool.suits(task.shard.size) or self._pool.has_free_buffer():
            return False
        if self.is_writing or any(ready.signature in self._unplaced for ready in ready_to_place):
            return True
        # Rather than leave a worker idle behind a slow shard, the part goes to disk.
        return not has_idle_worker

    def reserve(self, task: ShardTask) -> BufferAddress | None:
        """Return the buffer to which a worker should write this shard's part, or None for a file of its own."""
        if not (self._pool.suits(task.shard.size) and self._pool.has_free_buffer()):
            return None
        buffer = self._pool.take()
        self._reserved[task.signature] = buffer
        return buffer.address

    def receive(self, task: ShardTask, converted: Converted | None) -> None:
        """Take over the part that a worker has written. `converted` is None if the worker made no part."""
        buffer = self._reserved.pop(task.signature, None)
        if buffer is None:
            return
        if converted is None or converted.buffered_size is None:
            self._pool.give_back(buffer)
        else:
            self._unplaced[task.signature] = _BufferedPart(buffer, converted.buffered_size)

    def place(self, volume: VolumePlan, part: PlacedPart) -> None:
        """Start to write a buffered part to its volume's draft. A part in a file stays there until assembling."""
        buffered = self._unplaced.pop(part.signature, None)
        if buffered is None:
            return
        if not volume.draft:
            # Always start a new draft file. An earlier run's draft may hold other parts at these offsets.
            volume.draft = f"{os.urandom(8).hex()}.draft"
            self._draft_hasher = SegmentHasher(volume.segment_hashes)
        draft = self._work.parts / volume.draft
        self._drafts[part.signature] = draft
        place = DraftPlace(draft, part.offset, part.stretches, self._draft_hasher)
        write = self._writer.submit(self._write, part.signature, buffered, place)
        self._writes[part.signature] = self._runner.watch(write)

    def collect(self) -> None:
        """Free the buffers that have been written out, and raise the error of any write that failed."""
        for _, write in pop_ended(self._writes):
            self._pool.give_back(write.result())

    def has_written(self, volume: VolumePlan) -> bool:
        """Return whether all of a volume's parts are on disk, where a worker can assemble them."""
        return not any(part.signature in self._writes for part in volume.parts)

    def discard(self, signatures: Collection[str]) -> None:
        """Delete these parts wherever they are, and each draft that no other part lies in."""
        self._work.remove(self._work.part_files(signatures))
        for signature in signatures:
            self._drafts.pop(signature, None)
            if signature in self._unplaced:
                self._pool.give_back(self._unplaced.pop(signature).buffer)
            for extension in ("pieces", "spare"):
                self._work.part_file(signature, extension).unlink(missing_ok=True)
        for draft in set(self._work.parts.glob("*.draft")) - set(self._drafts.values()):
            draft.unlink(missing_ok=True)

    def _write(self, signature: str, part: _BufferedPart, place: DraftPlace) -> Buffer:
        write_out(self._work, signature, part.content, place)
        return part.buffer
