"""A build from its plan to its archive. `pack` and the flows both call `run_build`, each with its own executor."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from nra_reader.errors import BrokenRuleError, BuildError, SourceError, explain_os_error
from nra_reader.format.head import volume_name
from nra_reader.limits import MAX_VOLUMES
from nra_reader.progress import OnProgress, ignore_progress
from nra_writer.pipeline.context import ShardTask
from nra_writer.pipeline.coordinator import rules
from nra_writer.pipeline.coordinator.disk import DiskBudget
from nra_writer.pipeline.coordinator.downloads import Downloads
from nra_writer.pipeline.coordinator.finished_work import FinishedWork
from nra_writer.pipeline.coordinator.loop import VolumeLoop
from nra_writer.pipeline.coordinator.part_store import PartStore
from nra_writer.pipeline.coordinator.root import make_root
from nra_writer.pipeline.coordinator.shard_queue import ShardQueue
from nra_writer.pipeline.coordinator.tracker import ProgressTracker
from nra_writer.pipeline.executors.choice import runner_for
from nra_writer.pipeline.executors.runner import StepRunner
from nra_writer.pipeline.history import new_labels
from nra_writer.pipeline.interfaces import Built, Executor, Summary, VolumeFile, VolumeStore
from nra_writer.pipeline.pinning import pin_commit, unpin_commit
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.state.receipts import VolumeReceipt
from nra_writer.pipeline.state.record_log import skips_in_shards
from nra_writer.pipeline.state.work import STATS
from nra_writer.pipeline.tasks import quality_steps
from nra_writer.pipeline.tasks.convert import Converted
from nra_writer.pipeline.tasks.fingerprint import stats_path
from nra_writer.pipeline.tasks.grouping import would_gain_from_groups
from nra_writer.pipeline.tasks.shard_jobs import CONVERT, FINGERPRINT, ShardJob
from nra_writer.quality.duplicates import policy
from nra_writer.sources import notes_of
from nra_writer.sources.discovery.private import PRIVATE_RULES

# Each part on record takes about 300 bytes of the catalogue.
_MOST_PARTS_ON_RECORD = 20_000


def run_build(
    plan: Plan,
    executor: Executor,
    store: VolumeStore,
    *,
    verify: bool = True,
    on_progress: OnProgress = ignore_progress,
    stop: threading.Event | None = None,
) -> Built:
    """Build the plan's archive: its volumes end up in `store`, and its root file in the work folder.

    The caller holds the work folder's lock. Setting `stop` raises CancelledError here, and keeps the receipts.
    """
    runner = runner_for(plan.context, executor, stop)
    try:
        plan.context.work.remove_leftovers()
        pin_commit(plan)
        with plan.reuse.running():
            return _Build(plan, runner, on_progress).run(store, verify)
    except OSError as error:
        raise explain_os_error(error) from None
    except (SourceError, BrokenRuleError):
        # This commit will never build. The next run looks at the branch again, where it may have been mended.
        unpin_commit(plan)
        raise
    finally:
        runner.cancel()


class _Build:
    """The passes of one build, which share a disk budget and the downloads."""

    def __init__(self, plan: Plan, runner: StepRunner, on_progress: OnProgress) -> None:
        self._plan = plan
        self._work = plan.context.work
        self._runner = runner
        self._on_progress = on_progress
        self._disk = DiskBudget(plan)
        self._downloads = Downloads(self._work, runner, self._disk)
        # The copies that a first pass found by the thorough search, if it ran.
        self._thorough_matches: policy.ThoroughMatches | None = None

    def run(self, store: VolumeStore, verify: bool) -> Built:
        """Choose the samples, make the volumes and their root, check the manifest's rules, and sum it all up."""
        start_time = time.monotonic()
        plan = self._plan
        tasks = plan.tasks if plan.limit is None else self._tasks_of_trial(plan.limit)
        if plan.needs_first_pass:
            tasks = self._with_drops(tasks)

        loop = VolumeLoop(plan, tasks, self._runner, self._disk, self._downloads, store, verify, self._on_progress)
        volumes = loop.run()
        counts = loop.log.final_counts(volumes)
        remarks = loop.write_remarks()
        rules.require_samples(plan, counts, remarks)

        if loop.cuts.is_whole_archive(volumes[0].shards):
            root = self._work.volume_file(0, "nra")
            contents = volumes[0].contents
            volume_files = []
        else:
            loop.tracker.announce("indexing the volumes")
            root = self._work.root
            contents = make_root(plan, self._runner, volumes, loop.cuts.shared_places, verify)
            volume_files = [self._volume_file(receipt) for receipt in volumes]
        if plan.limit is None:
            rules.require_expected(plan, contents)
        loop.tracker.announce("looking for duplicates")
        quality = self._count_duplicates([self._work.volume_file(receipt.number, STATS) for receipt in volumes])

        size = self._work.sizes(self._work.volumes)[root] + sum(file.size for file in volume_files)
        summary = Summary.of(contents, counts, archive_bytes=size, volumes=len(volumes), quality=quality)
        summary.seconds = time.monotonic() - start_time
        summary.read_as = plan.listing.read_as
        summary.source_notes = notes_of(plan.listing, skips_in_shards(remarks, PRIVATE_RULES))
        summary.new_labels = new_labels(plan)
        summary.kept_volumes = loop.reused_volumes if volume_files else 0
        summary.would_gain_from_groups = would_gain_from_groups(plan, contents, size)
        return Built(root, volume_files, summary, remarks)

    def _tasks_of_trial(self, limit: int) -> list[ShardTask]:
        """Return the tasks that give the source's first `limit` samples.

        One shard at a time is converted until there are enough samples. The main loop then finds their parts made.
        """
        # Shards may share files, so the downloads stay until the build is cleaned up.
        self._downloads.expect(self._plan.tasks)
        tasks = []
        for whole_task in self._plan.tasks:
            task = replace(whole_task, take=limit)
            tasks.append(task)
            (converted,) = self._run_early_pass([task], CONVERT, "converting")
            limit -= converted.counts.samples
            if limit <= 0:
                break
        return tasks

    def _with_drops(self, tasks: list[ShardTask]) -> list[ShardTask]:
        """Fingerprint all the samples in a first pass, and return the tasks with the rows that `quality` drops."""
        plan = self._plan
        downloads = {download for task in tasks for download in task.shard.downloads}
        if sum(download.size for download in downloads) < plan.disk_budget / 4:
            # Downloads this small stay for the main loop.
            self._downloads.expect(tasks)
        self._run_early_pass(tasks, FINGERPRINT, "fingerprinting")

        stats_files = [stats_path(plan.context, task) for task in tasks]
        sizes = self._work.sizes(self._work.first_pass)
        self._disk.claim(self._work.first_pass, sum(sizes.get(path, 0) for path in stats_files))
        step = quality_steps.choosing_drops(self._work, stats_files, plan.manifest.quality)
        drops, self._thorough_matches = self._runner.run(step)
        if plan.checks_leaks_first:
            self._count_duplicates(stats_files)
        return [replace(task, drops=rows) for task, rows in zip(tasks, drops, strict=True)]

    def _run_early_pass(self, tasks: Sequence[ShardTask], job: ShardJob, stage: str) -> list[Converted]:
        """Do `job` to each of these shards, ahead of the main loop, and return the results in order."""
        context = self._plan.context
        tracker = ProgressTracker(context, tasks, stage, self._on_progress)
        finished_work = FinishedWork(self._plan, self._runner)
        parts = PartStore(self._work, self._runner, use_memory=False)
        shards = ShardQueue(context, tasks, job, self._runner, self._disk, self._downloads, parts, finished_work)
        shards.add(range(len(tasks)))
        while not shards.is_finished:
            shards.fetch()
            shards.convert()
            tracker.report(shards.working, self._downloads.is_fetching)
            if shards.is_busy:
                self._runner.wait()
            else:
                shards.make_room()
            for shard in shards.collect():
                tracker.count(shard.number, shard.was_reused)
        if shards.damaged:
            raise shards.damage_error()
        return [shards.converted[number] for number in range(len(tasks))]

    def _count_duplicates(self, stats_files: list[Path]) -> dict[str, int]:
        """Return the counts of duplicates and leaks, or raise if the manifest's `quality` forbids them."""
        counts = self._runner.run(quality_steps.counting_duplicates(self._work, stats_files, self._thorough_matches))
        try:
            policy.enforce(counts, self._plan.manifest.quality)
        except BuildError as error:
            raise BrokenRuleError(f"{self._plan.manifest.name}: {error}") from None
        return counts

    def _volume_file(self, receipt: VolumeReceipt) -> VolumeFile:
        """Describe a volume for the catalogue, with the receipt by which a build elsewhere can keep it."""
        short = None
        # Only volumes that are cut by name can be kept that way, and only they have numbers this high.
        if receipt.number >= MAX_VOLUMES:
            short = receipt.short()
            if len(self._plan.tasks) > _MOST_PARTS_ON_RECORD:
                short = replace(short, parts=[])
        return VolumeFile(volume_name(receipt.volume.digest), receipt.volume.size, receipt.sha256, short)
