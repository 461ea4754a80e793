"""The main loop of a build, in which shards become parts, parts become volumes, and volumes leave for their store."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from nra_reader.errors import DamagedArchiveError
from nra_reader.progress import OnProgress
from nra_reader.units import counted
from nra_writer.pipeline.context import ShardTask
from nra_writer.pipeline.coordinator import rules
from nra_writer.pipeline.coordinator.assign import Assigner
from nra_writer.pipeline.coordinator.build_log import BuildLog
from nra_writer.pipeline.coordinator.cuts import cuts_for
from nra_writer.pipeline.coordinator.disk import DiskBudget
from nra_writer.pipeline.coordinator.downloads import Downloads
from nra_writer.pipeline.coordinator.finished_work import FinishedWork
from nra_writer.pipeline.coordinator.part_store import PartStore
from nra_writer.pipeline.coordinator.shard_queue import ShardQueue
from nra_writer.pipeline.coordinator.tracker import ProgressTracker
from nra_writer.pipeline.coordinator.uploader import Uploader
from nra_writer.pipeline.executors.runner import StepRunner, pop_ended
from nra_writer.pipeline.interfaces import VolumeStore
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.state.receipts import VolumeReceipt
from nra_writer.pipeline.tasks import volume_steps
from nra_writer.pipeline.tasks.shard_jobs import CONVERT
from nra_writer.pipeline.volume_plan import VolumePlan


class VolumeLoop:
    """Makes all the volumes of a build. It runs in one thread, so it needs no locks."""

    def __init__(
        self,
        plan: Plan,
        tasks: Sequence[ShardTask],
        runner: StepRunner,
        disk: DiskBudget,
        downloads: Downloads,
        store: VolumeStore,
        verify: bool,
        on_progress: OnProgress,
    ) -> None:
        self._plan = plan
        self._work = plan.context.work
        self._runner = runner
        self._disk = disk
        self._downloads = downloads
        self._store = store
        self._must_verify = verify
        # A stream adds to this list as it is read, and is None once it has ended.
        self._tasks = list(tasks)
        self._stream = plan.later_tasks

        self.cuts = cuts_for(plan, self._tasks)
        self.log = BuildLog(plan)
        self.tracker = ProgressTracker(plan.context, self._tasks, "converting", on_progress)
        self._finished_work = FinishedWork(plan, runner)
        # A lone part gains nothing from memory, since its own file becomes the volume.
        has_several_parts = len(tasks) > 1 or self._stream is not None
        self._parts = PartStore(self._work, runner, use_memory=runner.shares_memory and has_several_parts)
        self._shards = ShardQueue(
            plan.context, self._tasks, CONVERT, runner, disk, downloads, self._parts, self._finished_work
        )
        self._assigner = Assigner(plan.context, plan.volume_size, self.cuts)
        self._uploader = Uploader(self._work, store, runner, disk)

        # The volumes of earlier runs that assigning has not reached yet, by their first shards.
        self._earlier_volumes: dict[int, VolumeReceipt] = {}
        self._to_assemble: list[VolumePlan] = []
        self._to_verify: list[VolumeReceipt] = []
        # The running steps that assemble or verify a volume, by the volume's shards.
        self._volume_steps: dict[range, Future[VolumeReceipt]] = {}
        self._finished: list[VolumeReceipt] = []
        self.reused_volumes = 0

    def run(self) -> list[VolumeReceipt]:
        """Make the volumes, and return their receipts in the archive's order."""
        with self._parts:
            self._take_over_finished_work()
            while True:
                self._collect_results()
                self._shards.fetch()
                self._shards.convert()
                self._assign()
                self._assemble()
                self._verify()
                self._uploader.upload(is_last=not self._has_shards_left and not self._has_unfinished_volumes)
                if not (self._has_shards_left or self._has_unfinished_volumes or self._uploader.is_busy):
                    break
                self._report_progress()
                self._wait_for_work()
        if self._shards.damaged:
            self.write_remarks()
            raise self._shards.damage_error()
        self._require_few_rejects()
        return self._in_order()

    def write_remarks(self) -> Path | None:
        """Write the list of remarks on all that has been read, and return its path unless the list is empty."""
        loose_parts = [self._tasks[number].signature for number in sorted(self._shards.converted)]
        return self.log.write_remarks(self._in_order(), loose_parts)

    @property
    def _has_shards_left(self) -> bool:
        return self._stream is not None or not self._shards.is_finished

    @property
    def _has_unfinished_volumes(self) -> bool:
        return bool(self._to_assemble or self._to_verify or self._volume_steps)

    def _take_over_finished_work(self) -> None:
        """Find the volumes of earlier runs, queue the shards that those do not cover, and delete all other work."""
        covered: set[int] = set()
        for receipt in self._finished_work.find_volumes(self.cuts, self._store, self._must_verify):
            # The volumes of two earlier builds may overlap.
            if receipt.first in covered:
                continue
            covered.update(receipt.shards)
            self._earlier_volumes[receipt.first] = receipt
            self._claim_room_of(receipt)
        for number in covered:
            self.tracker.count(number, reused=True)

        uncovered = [number for number in range(len(self._tasks)) if number not in covered]
        part_sizes = self._parts.keep_only({self._tasks[number].signature for number in uncovered})
        for signature, size in part_sizes.items():
            self._disk.claim(signature, self._disk.claimed_by(signature) + size)
        self._shards.add(uncovered)
        self._downloads.remove_unneeded()

    def _collect_results(self) -> None:
        """Take in the results of the steps that have ended, and raise the error of any that failed."""
        ended_shards = self._shards.collect()
        self._work.local_copies(
            self._work.part_file(self._tasks[shard.number].signature, "receipt") for shard in ended_shards
        )
        for number, converted, was_reused in ended_shards:
            self.tracker.count(number, was_reused)
            self.log.count(converted.counts)
            if self._plan.later_tasks:
                # The spec of a stream's shard holds its samples, which are no longer needed in memory.
                task = self._tasks[number]
                self._tasks[number] = replace(task, shard=replace(task.shard, spec=None))
            self._require_few_rejects()

        for shards, future in pop_ended(self._volume_steps):
            if isinstance(future.exception(), DamagedArchiveError):
                self._shards.discard_parts(shards)
            receipt = future.result()
            if self._must_verify and not receipt.verified:
                self._to_verify.append(receipt)
            else:
                self._save_volume(receipt)
        self._uploader.collect()

    def _assign(self) -> None:
        """Give the converted parts their places in volumes, in source order, up to the first part that is missing."""
        end = len(self._tasks)
        if self._stream:
            # A stream's latest shard waits until it is known whether it is the last.
            end -= 1
        while self._assigner.next_shard < end:
            if self._take_or_drop_earlier_volume():
                continue
            if self._assigner.next_shard not in self._shards.converted:
                return
            volume = self._assigner.volume
            part = self._assigner.place(self._tasks[self._assigner.next_shard])
            self._parts.place(volume, part)
            if self._assigner.is_full or self.cuts.ends_before(volume.end):
                is_whole = self.cuts.is_whole_archive(volume.shards)
                overview = self._plan.overview() if is_whole else None
                self._to_assemble.append(self._assigner.close(overview))

    def _assemble(self) -> None:
        """Start to assemble each closed volume whose parts have all reached the disk."""
        for volume in self._to_assemble.copy():
            if not self._parts.has_written(volume):
                continue
            self._to_assemble.remove(volume)
            self._work.save(self._work.volume_file(volume.number, "plan"), volume)
            signature = self.cuts.signature(volume.shards)
            step = volume_steps.assembling(self._work, volume, signature, self._store, self._must_verify)
            self._volume_steps[volume.shards] = self._runner.start(step)

    def _verify(self) -> None:
        """Start to verify each volume that has been assembled."""
        while self._to_verify:
            receipt = self._to_verify.pop(0)
            self._volume_steps[receipt.shards] = self._runner.start(volume_steps.verifying(self._work, receipt))

    def _wait_for_work(self) -> None:
        """Return when the loop has something new to do: a shard of the stream, a step's result, or room on disk."""
        if self._stream and not self._shards.has_queue:
            self._read_shard_of_stream()
        elif self._shards.is_busy or self._has_unfinished_volumes or self._uploader.is_busy:
            self._runner.wait()
        else:
            self._shards.make_room()

    def _read_shard_of_stream(self) -> None:
        """Queue the stream's next shard. So a stream is read only one shard ahead of those in progress."""
        assert self._stream
        task = next(self._stream, None)
        if task is None:
            self._stream = None
            return
        self._tasks.append(task)
        self.cuts.add(task)
        self.tracker.add(task)
        self._shards.add([len(self._tasks) - 1])

    def _take_or_drop_earlier_volume(self) -> bool:
        """Settle any earlier run's volume that stands where assigning has got to. Return whether there was one.

        The volume is taken as it is, unless a volume before it came out differently: that one owns other files, or
        a library has another version. Then the earlier volume is dropped, and its shards are queued.
        """
        earlier = self._earlier_volumes.get(self._assigner.next_shard)
        if earlier and self._assigner.pass_over(earlier):
            del self._earlier_volumes[earlier.first]
            self.log.count(earlier.counts)
            self.reused_volumes += 1
            self._finish(earlier)
            return True
        outdated = self.cuts.outdated_by(self._assigner.volume, self._earlier_volumes)
        for receipt in outdated:
            del self._earlier_volumes[receipt.first]
            file = self._work.volume_file(receipt.number, "nra")
            self._work.remove([self._work.volume_file(receipt.number, "receipt"), file])
            self._disk.release(file)
            self._shards.add(receipt.shards)
        return bool(outdated)

    def _save_volume(self, receipt: VolumeReceipt) -> None:
        """Record a new volume as done, and only then delete the parts from which a rerun could make it again."""
        self._work.save(self._work.volume_file(receipt.number, "receipt"), receipt)
        self._work.remove([self._work.volume_file(receipt.number, "plan")])
        self._shards.discard_parts(receipt.shards)
        self._claim_room_of(receipt)
        self._finish(receipt)

    def _finish(self, receipt: VolumeReceipt) -> None:
        """Add a volume to the archive, and queue its upload unless it is the root or has left this disk already."""
        self._finished.append(receipt)
        is_here = self._work.volume_file(receipt.number, "nra").exists()
        if is_here and not self.cuts.is_whole_archive(receipt.shards):
            self._uploader.add(receipt)

    def _in_order(self) -> list[VolumeReceipt]:
        return sorted(self._finished, key=lambda receipt: receipt.first)

    def _claim_room_of(self, receipt: VolumeReceipt) -> None:
        """Count a volume's file and its side files against the disk budget, as far as they are on this disk."""
        for extension in ("nra", *receipt.side_files):
            path = self._work.volume_file(receipt.number, extension)
            size = path.stat().st_size if path.exists() else 0
            self._disk.claim(path, size)

    def _require_few_rejects(self) -> None:
        """Raise as soon as it is clear that the source has more bad samples than the manifest allows."""
        counts = self.log.counts_so_far(self._earlier_volumes.values())
        share_read = 0 if self._stream else self.tracker.share
        if rules.has_too_many_rejects(self._plan, counts, share_read):
            raise rules.too_many_rejects(self._plan, counts, self.write_remarks())

    def _report_progress(self) -> None:
        if self._has_shards_left:
            detail = counted(len(self._finished), "volume") if self._finished else ""
            self.tracker.report(self._shards.working, self._downloads.is_fetching, detail)
        elif self._has_unfinished_volumes:
            self.tracker.announce("assembling and verifying")
        else:
            self.tracker.announce("uploading")
