"""Fetching and converting shards in source order, as many at once as the workers and the disk budget allow."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import islice
from typing import NamedTuple

from nra_reader.errors import DamagedShardError
from nra_writer.pipeline.context import BuildContext, ShardTask
from nra_writer.pipeline.coordinator.disk import COPIES, DiskBudget
from nra_writer.pipeline.coordinator.downloads import Downloads
from nra_writer.pipeline.coordinator.finished_work import FinishedWork
from nra_writer.pipeline.coordinator.part_store import PartStore
from nra_writer.pipeline.executors.runner import StepRunner, pop_ended
from nra_writer.pipeline.tasks.convert import Converted
from nra_writer.pipeline.tasks.shard_jobs import ShardJob

# This many shards are in progress beyond one a worker, so that no worker waits for a download or for the coordinator.
SHARDS_AHEAD = 3
_DAMAGED_SHARDS_NAMED = 50


class EndedShard(NamedTuple):
    number: int
    converted: Converted
    # Whether the result was taken from an earlier run.
    was_reused: bool


class ShardQueue:
    """Takes each shard from queued, through fetched, to converted. A shard is known by its place in `tasks`.

    `job` says what converting means here: making the shard's part, or only fingerprinting its samples.
    """

    def __init__(
        self,
        context: BuildContext,
        tasks: Sequence[ShardTask],
        job: ShardJob,
        runner: StepRunner,
        disk: DiskBudget,
        downloads: Downloads,
        parts: PartStore,
        finished_work: FinishedWork,
    ) -> None:
        self._context = context
        self._tasks = tasks
        self._job = job
        self._runner = runner
        self._disk = disk
        self._downloads = downloads
        self._parts = parts
        self._finished_work = finished_work
        self._queued: deque[int] = deque()
        # The steps that try to take a shard's result from an earlier run. One that cannot returns None.
        self._reusing: dict[int, Future[Converted | None]] = {}
        # The shards that wait for their downloads, or for a place to put their parts.
        self._waiting: list[int] = []
        self._converting: dict[int, Future[Converted]] = {}
        # A shard leaves this dict when its part is discarded.
        self.converted: dict[int, Converted] = {}
        self.damaged: dict[int, DamagedShardError] = {}

    @property
    def working(self) -> list[int]:
        """The shards that have been handed to a worker."""
        return [*self._reusing, *self._converting]

    @property
    def has_queue(self) -> bool:
        return bool(self._queued)

    @property
    def is_busy(self) -> bool:
        """Whether something is under way whose end is worth waiting for."""
        return bool(self._in_progress) or self._parts.is_writing

    @property
    def is_finished(self) -> bool:
        return not self._queued and not self._in_progress

    @property
    def _in_progress(self) -> int:
        return len(self._reusing) + len(self._waiting) + len(self._converting)

    def add(self, numbers: Sequence[int]) -> None:
        self._downloads.expect(self._tasks[number] for number in numbers)
        self._queued = deque(sorted([*self._queued, *numbers]))

    def fetch(self) -> None:
        """Take up queued shards while the workers need more and the disk has room: reuse each one, or fetch it."""
        while self._queued and self._in_progress < self._runner.workers + SHARDS_AHEAD:
            if not self._disk.has_room_for(self._room_for_next_shard()):
                return
            self._take_up_next_shard()

    def convert(self) -> None:
        """Hand each shard whose files have arrived to a worker."""
        for number in self._waiting.copy():
            task = self._tasks[number]
            if not self._downloads.have_arrived(task):
                continue
            has_idle_worker = len(self.working) < self._runner.workers
            if self._parts.is_worth_waiting(task, has_idle_worker, self._ready_to_place()):
                return
            self._waiting.remove(number)
            buffer = self._parts.reserve(task)
            step = self._job.step(self._context, task, buffer, self._downloads.needed_by_others(task))
            self._converting[number] = self._runner.start(step)

    def collect(self) -> list[EndedShard]:
        """Take in the steps that have ended, and return the shards that are newly converted.

        A damaged shard is set aside, so that one run finds all the damage. Any other failure is raised.
        """
        self._downloads.collect()
        self._parts.collect()
        ended = []
        for number, reusing in pop_ended(self._reusing):
            reused = reusing.result()
            if reused is None:
                self._fetch_shard(number)
            else:
                ended.append(EndedShard(number, reused, was_reused=True))
        for number, converting in pop_ended(self._converting):
            task = self._tasks[number]
            try:
                converted = converting.result()
            except DamagedShardError as error:
                self.damaged[number] = error
                self._parts.receive(task, None)
                self._downloads.release(task)
                self._disk.release(task.signature)
            else:
                self._parts.receive(task, converted)
                ended.append(EndedShard(number, converted, was_reused=False))
        for shard in ended:
            self._note_converted(shard.number, shard.converted)
        return ended

    def make_room(self) -> None:
        """Get the next shard going when the disk budget is used up and nothing that is under way will free any."""
        if not self._queued:
            return
        needed = self._room_for_next_shard()
        if self._disk.has_room_for(needed):
            return
        spare_part = self._part_to_give_up(needed)
        if spare_part is not None:
            self.discard_parts([spare_part])
            return
        self._disk.overdraw(needed)
        self._take_up_next_shard()

    def discard_parts(self, numbers: Iterable[int]) -> None:
        """Delete these shards' parts, and give their room back to the budget."""
        signatures = []
        for number in numbers:
            signature = self._tasks[number].signature
            signatures.append(signature)
            self._disk.release(signature)
            self.converted.pop(number, None)
        self._parts.discard(signatures)

    def damage_error(self) -> DamagedShardError:
        """Return one error that names the damaged shards, each with its cause."""
        causes = [str(self.damaged[number]) for number in sorted(self.damaged)]
        lines = [f"{len(causes):,} of {len(self._tasks):,} shards could not be read. The others are done."]
        lines += causes[:_DAMAGED_SHARDS_NAMED]
        if len(causes) > _DAMAGED_SHARDS_NAMED:
            lines.append(f"... and {len(causes) - _DAMAGED_SHARDS_NAMED:,} more.")
        settings = {setting for error in self.damaged.values() for setting in error.settings}
        return DamagedShardError("\n".join(lines), settings=list(settings))

    def _ready_to_place(self) -> Iterator[ShardTask]:
        """Yield the converted shards before which no shard is unfinished or damaged."""
        first_unfinished = min([*islice(self._queued, 1), *self._waiting, *self.working, *self.damaged])
        for number in self.converted:
            if number < first_unfinished:
                yield self._tasks[number]

    def _room_for_part(self, task: ShardTask) -> int:
        return COPIES * self._disk.expected_part_size(task) if self._job.makes_parts else 0

    def _room_for_next_shard(self) -> int:
        """Return the bytes that the first queued shard needs beyond what an earlier run's files of it take."""
        task = self._tasks[self._queued[0]]
        for_part = max(self._room_for_part(task) - self._disk.claimed_by(task.signature), 0)
        return for_part + self._downloads.unclaimed_bytes(task)

    def _take_up_next_shard(self) -> None:
        number = self._queued.popleft()
        task = self._tasks[number]
        self._disk.claim(task.signature, self._room_for_part(task))
        reuse_step = self._finished_work.step_to_reuse(self._job, task)
        if reuse_step:
            self._reusing[number] = self._runner.start(reuse_step)
        else:
            self._fetch_shard(number)

    def _fetch_shard(self, number: int) -> None:
        self._downloads.fetch(self._tasks[number])
        self._waiting.append(number)

    def _note_converted(self, number: int, converted: Converted) -> None:
        """Record a shard's result, let its downloads go, and correct the room that was claimed for its part."""
        task = self._tasks[number]
        self.converted[number] = converted
        self._downloads.release(task)
        if self._job.makes_parts:
            self._disk.note_part_size(task, converted.size)
            self._disk.claim(task.signature, COPIES * converted.size)

    def _part_to_give_up(self, needed: int) -> int | None:
        """Return a shard whose part may be deleted to free `needed` bytes for the next shard, or None."""
        if not self._job.makes_parts:
            return None
        # No volume can take a part past a damaged shard, and the remaining shards must still be checked for damage.
        if self.damaged and max(self.converted, default=-1) > min(self.damaged):
            return max(self.converted)
        # An earlier run may have filled the budget with parts that come after the one which is missing.
        later_shards = islice(self._queued, 1, None)
        later_sizes = {number: self._disk.claimed_by(self._tasks[number].signature) for number in later_shards}
        if self._disk.has_room_for(needed - sum(later_sizes.values())):
            return max(number for number, size in later_sizes.items() if size)
        return None
