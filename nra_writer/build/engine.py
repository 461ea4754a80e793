"""A build from its plan to its archive. `pack` and the flows both call this, with their own schedulers."""

import threading
import time
from collections.abc import Sequence

from msgspec.structs import replace

from nra_writer.archive.head import volume_name
from nra_writer.build import rules
from nra_writer.build.assemble import assemble_root, verify_written
from nra_writer.build.convert import survey_path
from nra_writer.build.disk import Disk, Downloads
from nra_writer.build.interfaces import Built, Scheduler, Summary, VolumeFile, VolumeStore
from nra_writer.build.meter import Meter
from nra_writer.build.plan import Order, Plan, pin_commit
from nra_writer.build.steps import Steps
from nra_writer.build.volumes import VolumePass
from nra_writer.build.window import CONVERT, SURVEY, Pass, Window
from nra_writer.errors import BrokenRuleError, BuildError, SourceError, explain_os_error
from nra_writer.progress import OnProgress, ignore_progress
from nra_writer.quality import policy


def run_build(
    plan: Plan,
    scheduler: Scheduler,
    store: VolumeStore,
    *,
    verify: bool = True,
    on_progress: OnProgress = ignore_progress,
    stop: threading.Event | None = None,
) -> Built:
    """The caller holds the work folder's lock. Setting `stop` raises CancelledError here, and keeps the receipts."""
    steps = Steps(scheduler, stop)
    try:
        plan.job.work.remove_partial_files()
        pin_commit(plan)
        return _Build(plan, steps, on_progress).run(store, verify)
    except OSError as error:
        raise explain_os_error(error) from None
    except (SourceError, BrokenRuleError):
        # This commit will never build. The next run looks at the branch again, where it may have been mended.
        plan.job.work.pinned_commit.unlink(missing_ok=True)
        raise
    finally:
        steps.cancel()


class _Build:
    def __init__(self, plan: Plan, steps: Steps, on_progress: OnProgress) -> None:
        self._plan, self._steps, self._on_progress = plan, steps, on_progress
        self._started = time.monotonic()
        self._disk = Disk(plan)
        self._downloads = Downloads(plan.job.work.downloads, self._disk)

    def run(self, store: VolumeStore, verify: bool) -> Built:
        plan = self._plan
        orders = plan.orders if plan.limit is None else self._first_samples(plan.limit)
        if policy.needs_first_pass(plan.manifest.quality):
            orders = self._with_drops(orders)
        volumes = VolumePass(plan, orders, self._steps, self._disk, self._downloads, store, verify, self._on_progress)
        volumes.run()
        return self._conclude(volumes, verify)

    def _first_samples(self, limit: int) -> list[Order]:
        """Convert one shard at a time until there are enough. The main pass finds their parts made."""
        # Until the build is cleaned up, since shards share files.
        self._downloads.expect(self._plan.orders)
        orders: list[Order] = []
        for order in self._plan.orders:
            orders.append(replace(order, take=limit))
            limit -= self._run_pass(orders[-1:], CONVERT, "converting").done[0].tally.samples
            if limit <= 0:
                break
        return orders

    def _with_drops(self, orders: list[Order]) -> list[Order]:
        plan = self._plan
        downloads = {download for order in orders for download in order.shard.downloads}
        keep_downloads = sum(download.size for download in downloads) < plan.disk_budget / 4
        if keep_downloads:
            self._downloads.expect(orders)
        self._run_pass(orders, SURVEY, "fingerprinting")
        surveys = [survey_path(plan.job, order) for order in orders]
        self._disk.claim(plan.job.work.first_pass, sum(path.stat().st_size for path in surveys))
        drops = self._steps.result("choose what to drop", policy.drops, surveys, plan.manifest.quality)
        return [replace(order, drops=rows) for order, rows in zip(orders, drops, strict=True)]

    def _run_pass(self, orders: Sequence[Order], what: Pass, stage: str) -> Window:
        window = Window(self._plan.job, orders, what, self._steps, self._disk, self._downloads)
        meter = Meter(self._plan.job, orders, stage, self._on_progress)
        window.on_done = lambda number, _, reused: meter.count(number, reused)
        window.add(range(len(orders)))
        while not window.is_finished:
            window.advance()
            meter.report(window)
            self._steps.wait()
        window.require_no_damage()
        return window

    def _conclude(self, volumes: VolumePass, verify: bool) -> Built:
        from nra_writer.quality.survey import headline

        plan, job, steps = self._plan, self._plan.job, self._steps
        done = [receipt for _, receipt in sorted(volumes.finished.items())]
        tally, remarks = volumes.total(), volumes.write_remarks()
        rules.require_samples(plan, tally, remarks)
        root, contents, files = job.work.volume_file(0, "nra"), done[0].contents, []
        if len(done) > 1:
            volumes.meter.announce("indexing the volumes")
            root = job.work.root
            contents = steps.result("assemble the root", assemble_root, job, len(done), plan.overview())
            files = [VolumeFile(volume_name(one.volume.digest), one.volume.size, one.sha256) for one in done]
            if verify:
                steps.result("verify the root", verify_written, job, root)
        if plan.limit is None:
            rules.require_expected(plan, contents)
        volumes.meter.announce("looking for duplicates")
        surveys = [job.work.volume_file(receipt.number, "survey") for receipt in done]
        quality = steps.result("count duplicates and leaks", headline, surveys)
        try:
            policy.enforce(quality, plan.manifest.quality)
        except BuildError as error:
            raise BrokenRuleError(f"{plan.manifest.name}: {error}") from None
        totals = contents.totals
        summary = Summary(
            samples=totals.samples,
            rejected=tally.rejected,
            skipped=sum(tally.skipped_by_rule.values()),
            dropped=tally.dropped,
            duplicates=totals.duplicates,
            files=totals.files,
            source_bytes=tally.source_bytes,
            archive_bytes=root.stat().st_size + sum(file.size for file in files),
            file_bytes=totals.file_bytes,
            unique_bytes=totals.unique_bytes,
            volumes=len(done),
            splits=contents.splits,
            skipped_by_rule=tally.skipped_by_rule,
            notices=tally.notices,
            missing=contents.missing,
            quality=quality,
            seconds=time.monotonic() - self._started,
        )
        return Built(root, files, summary, remarks)
