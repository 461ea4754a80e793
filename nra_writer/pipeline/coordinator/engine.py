"""A build from its plan to its archive. `pack` and the flows both call this, with their own schedulers."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from nra_reader.errors import BrokenRuleError, BuildError, SourceError, explain_os_error
from nra_reader.format.head import volume_name
from nra_reader.limits import MAX_VOLUMES
from nra_reader.progress import OnProgress, ignore_progress
from nra_writer.pipeline.coordinator import rules
from nra_writer.pipeline.coordinator.disk import DiskBudget, Downloads
from nra_writer.pipeline.coordinator.steps import Steps
from nra_writer.pipeline.coordinator.tracker import ProgressTracker
from nra_writer.pipeline.coordinator.volumes import VolumePass
from nra_writer.pipeline.coordinator.window import CONVERT, FINGERPRINT, Pass, Window
from nra_writer.pipeline.history import new_labels
from nra_writer.pipeline.interfaces import Built, Executor, Summary, VolumeFile, VolumeStore
from nra_writer.pipeline.plan import Plan, ShardTask, pin_commit, unpin_commit
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.receipts import ShortReceipt, VolumeReceipt
from nra_writer.pipeline.state.record_log import skips_in_shards
from nra_writer.pipeline.tasks.assemble import SharedPlaces, assemble_root, verify_written
from nra_writer.pipeline.tasks.convert import stats_path
from nra_writer.pipeline.tasks.grouping import would_gain_from_groups
from nra_writer.pipeline.tasks.staging import staged
from nra_writer.quality.duplicates import policy
from nra_writer.quality.duplicates.counts import count_duplicates
from nra_writer.sources import notes_of
from nra_writer.sources.discovery.private import PRIVATE_RULES

T = TypeVar("T")
# Each takes about 300 bytes of the catalogue.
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
    """The caller holds the work folder's lock. Setting `stop` raises CancelledError here, and keeps the receipts."""
    steps = Steps(executor, stop)
    try:
        plan.context.work.remove_partial_files()
        plan.context.work.remove_unsealed()
        pin_commit(plan)
        with plan.reuse.running():
            return _BuildRun(plan, steps, on_progress).run(store, verify)
    except OSError as error:
        raise explain_os_error(error) from None
    except (SourceError, BrokenRuleError):
        # This commit will never build. The next run looks at the branch again, where it may have been mended.
        unpin_commit(plan)
        raise
    finally:
        steps.cancel()


class _BuildRun:
    def __init__(self, plan: Plan, steps: Steps, on_progress: OnProgress) -> None:
        self._plan, self._steps, self._on_progress = plan, steps, on_progress
        self._started = time.monotonic()
        self._disk = DiskBudget(plan)
        self._downloads = Downloads(plan.context.work.downloads, self._disk)
        self._thorough: policy.ThoroughMatches | None = None

    def run(self, store: VolumeStore, verify: bool) -> Built:
        plan = self._plan
        tasks = plan.tasks if plan.limit is None else self._first_samples(plan.limit)
        if plan.needs_first_pass:
            tasks = self._with_drops(tasks)
        volumes = VolumePass(plan, tasks, self._steps, self._disk, self._downloads, store, verify, self._on_progress)
        volumes.run()
        return self._conclude(volumes, verify)

    def _first_samples(self, limit: int) -> list[ShardTask]:
        """Convert one shard at a time until there are enough. The main pass finds their parts made."""
        # Until the build is cleaned up, since shards share files.
        self._downloads.expect(self._plan.tasks)
        tasks: list[ShardTask] = []
        for task in self._plan.tasks:
            tasks.append(replace(task, take=limit))
            limit -= self._run_pass(tasks[-1:], CONVERT, "converting").done[0].tally.samples
            if limit <= 0:
                break
        return tasks

    def _with_drops(self, tasks: list[ShardTask]) -> list[ShardTask]:
        plan = self._plan
        downloads = {download for task in tasks for download in task.shard.downloads}
        keep_downloads = sum(download.size for download in downloads) < plan.disk_budget / 4
        if keep_downloads:
            self._downloads.expect(tasks)
        self._run_pass(tasks, FINGERPRINT, "fingerprinting")
        stats_files = [stats_path(plan.context, task) for task in tasks]
        sizes = plan.context.work.sizes(plan.context.work.first_pass)
        self._disk.claim(plan.context.work.first_pass, sum(sizes.get(path, 0) for path in stats_files))
        quality = plan.manifest.quality
        drops, self._thorough = self._result(
            "choose what to drop", stats_files, [], policy.decide, stats_files, quality
        )
        if quality.leaks == "fail" and plan.manifest.archive.drop_duplicates != "none":
            self._count_leaks(stats_files)
        return [replace(task, drops=rows) for task, rows in zip(tasks, drops, strict=True)]

    def _count_leaks(self, stats_files: list[Path]) -> dict[str, int]:
        counts = self._result(
            "count duplicates and leaks", stats_files, [], count_duplicates, stats_files, self._thorough
        )
        try:
            policy.enforce(counts, self._plan.manifest.quality)
        except BuildError as error:
            raise BrokenRuleError(f"{self._plan.manifest.name}: {error}") from None
        return counts

    def _result(
        self, label: str, inputs: list[Path], outputs: list[Path], step: Callable[..., T], *arguments: Any
    ) -> T:
        return self._steps.result(label, partial(staged, self._plan.context.work, inputs, outputs, step, *arguments))

    def _run_pass(self, tasks: Sequence[ShardTask], what: Pass, stage: str) -> Window:
        window = Window(self._plan.context, tasks, what, self._steps, self._disk, self._downloads)
        tracker = ProgressTracker(self._plan.context, tasks, stage, self._on_progress)
        window.on_done = lambda number, _, reused: tracker.count(number, reused)
        window.add(range(len(tasks)))
        while not window.is_finished:
            window.advance()
            tracker.report(window)
            self._steps.wait()
        window.require_no_damage()
        return window

    def _short(self, receipt: VolumeReceipt) -> ShortReceipt | None:
        if receipt.number < MAX_VOLUMES:
            return None
        return receipt.short() if len(self._plan.tasks) <= _MOST_PARTS_ON_RECORD else replace(receipt.short(), parts=[])

    def _conclude(self, volumes: VolumePass, verify: bool) -> Built:
        plan, context, work = self._plan, self._plan.context, self._plan.context.work
        done = volumes.in_order
        tally, remarks = volumes.total(), volumes.write_log()
        rules.require_samples(plan, tally, remarks)
        root, contents, files = context.work.volume_file(0, "nra"), done[0].contents, []
        if len(done) > 1:
            volumes.tracker.announce("indexing the volumes")
            root = context.work.root
            inputs = [work.volume_file(one.number, kind) for one in done for kind in ("receipt", "names")]
            if by_name := plan.cuts_by_name:
                receipts.save(work.shared_blocks, SharedPlaces(volumes.shared))
                work.push([work.shared_blocks])
                inputs.append(work.shared_blocks)
            arguments = context, [one.number for one in done], plan.overview(), by_name
            contents = self._result("assemble the root", inputs, [root], assemble_root, *arguments)
            files = [
                VolumeFile(volume_name(one.volume.digest), one.volume.size, one.sha256, self._short(one))
                for one in done
            ]
            if verify:
                self._result("verify the root", [root], [], verify_written, context, root)
        if plan.limit is None:
            rules.require_expected(plan, contents)
        volumes.tracker.announce("looking for duplicates")
        stats_files = [context.work.volume_file(receipt.number, "survey") for receipt in done]
        quality = self._count_leaks(stats_files)
        size = work.sizes(work.volumes)[root] + sum(file.size for file in files)
        summary = Summary.of(contents, tally, archive_bytes=size, volumes=len(done), quality=quality)
        summary.seconds, summary.read_as = time.monotonic() - self._started, plan.listing.read_as
        summary.source_notes = notes_of(plan.listing, skips_in_shards(remarks, PRIVATE_RULES))
        summary.new_labels = new_labels(plan)
        summary.kept_volumes = volumes.kept if len(done) > 1 else 0
        summary.would_gain_from_groups = would_gain_from_groups(plan, contents, size)
        return Built(root, files, summary, remarks)
