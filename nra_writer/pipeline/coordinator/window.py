"""The moving window: shards are fetched and worked on in source order, as many at once as workers and disk allow."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nra_reader.errors import DamagedShardError
from nra_writer.pipeline.coordinator.disk import COPIES, DiskBudget, Downloads
from nra_writer.pipeline.coordinator.drafts import Buffer, Drafts
from nra_writer.pipeline.coordinator.steps import Steps
from nra_writer.pipeline.plan import BuildContext, ShardTask
from nra_writer.pipeline.tasks import convert
from nra_writer.pipeline.tasks.carry_over import PublishedPart, carry_over
from nra_writer.pipeline.tasks.convert import Converted
from nra_writer.pipeline.tasks.staging import fetch_and_run, staged
from nra_writer.sources.base import Download

# Beyond one a worker, so that a worker never waits for a download or for the coordinator.
SHARDS_AHEAD = 3
_DAMAGED_SHARDS_NAMED = 50


class Pass(NamedTuple):
    """What is done to each shard."""

    verb: str
    step: Callable[..., Converted]
    reuse: Callable[[BuildContext, ShardTask], Converted | None]
    # What the step writes, with the receipt last.
    files: Callable[[BuildContext, ShardTask], list[Path]]
    makes_parts: bool


CONVERT = Pass(
    "convert",
    convert.convert,
    convert.reuse_part,
    lambda context, task: context.work.part_files([task.signature]),
    True,
)
FINGERPRINT = Pass("fingerprint", convert.fingerprint_shard, convert.reuse_stats, convert.stats_files, False)


def fetch_files(paths: Mapping[Download, Path]) -> None:
    """One step for a shard, since a folder on the Hub gives it thousands of small files."""
    from nra_writer.sources.download import fetch_all

    fetch_all(paths)


class Window:
    def __init__(
        self,
        context: BuildContext,
        tasks: Sequence[ShardTask],
        what: Pass,
        steps: Steps,
        disk: DiskBudget,
        files: Downloads,
        drafts: Drafts | None = None,
    ) -> None:
        self.done: dict[int, Converted] = {}
        self.damaged: dict[int, DamagedShardError] = {}
        self.working: set[int] = set()
        self.fetching: set[Download] = set()
        # Told of each shard as it ends, and of whether an earlier run had done it.
        self.on_done: Callable[[int, Converted, bool], None] = lambda number, result, reused: None
        # Parts that the archive being replaced can give, by signature.
        self.published: dict[str, PublishedPart] = {}
        self._context, self._tasks, self._pass = context, tasks, what
        self._steps, self._disk, self._downloads, self._drafts = steps, disk, files, drafts
        self._queue: deque[int] = deque()
        self._waiting: list[int] = []

    @property
    def is_finished(self) -> bool:
        return not (self._queue or self._waiting or self.working)

    @property
    def has_queue(self) -> bool:
        return bool(self._queue)

    def add(self, numbers: Iterable[int]) -> None:
        numbers = list(numbers)
        self._downloads.expect(self._tasks[number] for number in numbers)
        self._queue = deque(sorted([*self._queue, *numbers]))

    def advance(self, *, room_is_coming: bool = False) -> None:
        self._start_what_has_arrived()
        while self._queue and len(self._waiting) + len(self.working) < self._steps.workers + SHARDS_AHEAD:
            task = self._tasks[self._queue[0]]
            part = COPIES * self._disk.expected_part_size(task) if self._pass.makes_parts else 0
            needed = max(part - self._disk.claimed_by(task.signature), 0) + self._downloads.unclaimed_bytes(task)
            if not self._disk.has_room_for(needed):
                if self._steps or room_is_coming:
                    return
                if self._discard_a_part_past_damage() or self._discard_a_part_kept_for_later(needed):
                    continue
                self._disk.overdraw(needed)
            number = self._queue.popleft()
            self._disk.claim(task.signature, part)
            if (files := self._pass.files(self._context, task))[-1] in self._of_earlier_runs:
                self.working.add(number)
                then, check = partial(self._checked, number), partial(staged, self._context.work, files, [])
                self._steps.compute(f"check {task.shard.name}", then, check, self._pass.reuse, self._context, task)
            elif published := self.published.get(task.signature):
                self.working.add(number)
                then, copy = partial(self._checked, number), partial(staged, self._context.work, [], files)
                self._steps.compute(f"copy {task.shard.name}", then, copy, carry_over, self._context, task, published)
            else:
                self._fetch(number)

    def discard_parts(self, numbers: Iterable[int]) -> None:
        signatures = []
        for number in numbers:
            signatures.append(signature := self._tasks[number].signature)
            self._disk.release(signature)
            self.done.pop(number, None)
        self._context.work.remove(self._context.work.part_files(signatures))
        if self._drafts:
            self._drafts.discard(signatures)

    def require_no_damage(self) -> None:
        if self.damaged:
            causes = [str(self.damaged[number]) for number in sorted(self.damaged)]
            more = [f"... and {len(causes) - _DAMAGED_SHARDS_NAMED:,} more."] * (len(causes) > _DAMAGED_SHARDS_NAMED)
            head = f"{len(causes):,} of {len(self._tasks):,} shards could not be read. The others are done."
            settings = list({key for error in self.damaged.values() for key in error.settings})
            raise DamagedShardError("\n".join([head, *causes[:_DAMAGED_SHARDS_NAMED], *more]), settings=settings)

    @cached_property
    def _of_earlier_runs(self) -> Mapping[Path, int]:
        work = self._context.work
        return work.sizes(work.parts if self._pass.makes_parts else work.first_pass)

    def _checked(self, number: int, done: Future[Converted | None]) -> None:
        self.working.remove(number)
        if result := done.result():
            self._finish(number, result, reused=True)
        else:
            self._fetch(number)

    def _fetch(self, number: int) -> None:
        task = self._tasks[number]
        if self._context.work.in_bucket:
            self.working.add(number)
            step = partial(staged, self._context.work, [], self._pass.files(self._context, task), fetch_and_run)
            arguments = self._pass.step, self._context, task, self._downloads.shared_by(task)
            self._steps.compute(
                f"{self._pass.verb} {task.shard.name}", partial(self._ended, number, None), step, *arguments
            )
            return
        missing = {}
        for download in task.shard.downloads:
            self._downloads.claim(download)
            if download not in self.fetching and not (path := self._downloads.path(download)).exists():
                missing[download] = path
        if missing:
            self.fetching.update(missing)
            self._steps.transfer(f"fetch {task.shard.name}", partial(self._fetched, missing), fetch_files, missing)
        self._waiting.append(number)
        self._start_what_has_arrived()

    def _fetched(self, downloads: Iterable[Download], done: Future[None]) -> None:
        done.result()
        self.fetching.difference_update(downloads)
        self._start_what_has_arrived()

    def _start_what_has_arrived(self) -> None:
        for number in [
            number for number in self._waiting if self.fetching.isdisjoint(self._tasks[number].shard.downloads)
        ]:
            task, buffer = self._tasks[number], None
            if self._drafts and self._drafts.suits(task.shard.size):
                buffer = self._drafts.take_buffer()
                # Rather than leave a worker idle behind a slow shard, the part goes to disk.
                if not buffer and (self._drafts.writing or len(self.working) >= self._steps.workers):
                    return
            self._waiting.remove(number)
            self.working.add(number)
            files = {download.address: self._downloads.path(download) for download in task.shard.downloads}
            step = partial(self._pass.step, buffer=buffer.address) if buffer else self._pass.step
            then = partial(self._ended, number, buffer)
            self._steps.compute(f"{self._pass.verb} {task.shard.name}", then, step, self._context, task, files)

    def _ended(self, number: int, buffer: Buffer | None, done: Future[Converted]) -> None:
        self.working.remove(number)
        if buffer and self._drafts:
            size = None if done.exception() else done.result().buffered
            self._drafts.take_back(buffer, self._tasks[number].signature, size)
        try:
            result = done.result()
        except DamagedShardError as error:
            self.damaged[number] = error
            self._downloads.done_with(self._tasks[number])
            self._disk.release(self._tasks[number].signature)
        else:
            self._finish(number, result, reused=False)

    def _finish(self, number: int, result: Converted, reused: bool) -> None:
        task = self._tasks[number]
        self.done[number] = result
        self._downloads.done_with(task)
        if self._pass.makes_parts:
            self._disk.learn(task, result.size)
            self._disk.claim(task.signature, COPIES * result.size)
        self.on_done(number, result, reused)

    def _discard_a_part_past_damage(self) -> bool:
        """No volume can take these until the damage is mended, and the other shards must still be checked."""
        if self._pass.makes_parts and self.damaged and max(self.done, default=-1) > min(self.damaged):
            self.discard_parts([max(self.done)])
            return True
        return False

    def _discard_a_part_kept_for_later(self, needed: int) -> bool:
        """An earlier run may have filled the budget with parts that come after the one which is missing."""
        kept = {number: self._disk.claimed_by(self._tasks[number].signature) for number in islice(self._queue, 1, None)}
        if not (self._pass.makes_parts and self._disk.has_room_for(needed - sum(kept.values()))):
            return False
        self.discard_parts([max(number for number, size in kept.items() if size)])
        return True
