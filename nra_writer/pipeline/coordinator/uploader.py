"""Sending volumes to their store, and deleting each local copy once a commit holds it."""

import math
import time
from concurrent.futures import Future

from nra_writer.pipeline.coordinator.disk import DiskBudget
from nra_writer.pipeline.executors.runner import StepRunner, pop_ended
from nra_writer.pipeline.interfaces import VolumeStore
from nra_writer.pipeline.state.receipts import VolumeReceipt
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.pipeline.tasks import volume_steps

# The Hub collects uploads that no commit names after a day or two, and this wait is well inside that.
_MOST_SECONDS_BETWEEN_COMMITS = 1800


class Uploader:
    """Uploads volumes side by side, and commits them in batches, no more often than the store allows."""

    def __init__(self, work: WorkFolder, store: VolumeStore, runner: StepRunner, disk: DiskBudget) -> None:
        self._work = work
        self._store = store
        self._runner = runner
        self._disk = disk
        self._to_upload: list[VolumeReceipt] = []
        # The running uploads, by volume number.
        self._uploads: dict[int, Future[VolumeReceipt]] = {}
        self._to_commit: list[VolumeReceipt] = []
        # The running commit, if there is one, by the numbers of its volumes.
        self._commits: dict[tuple[int, ...], Future[None]] = {}
        self._last_commit_time = -math.inf

    @property
    def is_busy(self) -> bool:
        return bool(self._to_upload or self._uploads or self._to_commit or self._commits)

    def add(self, receipt: VolumeReceipt) -> None:
        self._to_upload.append(receipt)

    def upload(self, *, is_last: bool) -> None:
        """Start the queued uploads, and a commit if one is due. `is_last` says that no more volumes will be added."""
        while self._to_upload:
            receipt = self._to_upload.pop(0)
            self._uploads[receipt.number] = self._runner.start(volume_steps.uploading(self._work, receipt, self._store))

        if not self._to_commit or self._commits:
            return
        interval = min(self._store.commit_interval, _MOST_SECONDS_BETWEEN_COMMITS)
        is_due = time.monotonic() - self._last_commit_time >= interval
        if is_due or (is_last and not self._uploads):
            numbers = tuple(receipt.number for receipt in self._to_commit)
            step = volume_steps.committing(self._work, self._to_commit, self._store)
            self._to_commit = []
            self._commits[numbers] = self._runner.start(step)

    def collect(self) -> None:
        """Take in the uploads and the commit that have ended, and raise the error of any that failed."""
        for _, upload in pop_ended(self._uploads):
            self._to_commit.append(upload.result())
        for numbers, commit in pop_ended(self._commits):
            commit.result()
            self._last_commit_time = time.monotonic()
            for number in numbers:
                path = self._work.volume_file(number, "nra")
                path.unlink(missing_ok=True)
                self._disk.release(path)
