"""Fetching a source's remote files into the work folder."""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future

from nra_writer.pipeline.context import ShardTask
from nra_writer.pipeline.coordinator.disk import DiskBudget
from nra_writer.pipeline.executors.runner import StepRunner, pop_ended
from nra_writer.pipeline.state.work import WorkFolder, download_name
from nra_writer.pipeline.tasks.shard_jobs import fetching
from nra_writer.sources.base import Download

_NAME_LENGTH = 32


class Downloads:
    """Fetches each file once, and deletes it after the last shard that needs it."""

    def __init__(self, work: WorkFolder, runner: StepRunner, disk: DiskBudget) -> None:
        self._work = work
        self._runner = runner
        self._disk = disk
        # How many of the expected shards have yet to read each file.
        self._readers: Counter[Download] = Counter()
        self._claimed: set[Download] = set()
        self._on_the_way: set[Download] = set()
        self._steps: dict[tuple[Download, ...], Future[None]] = {}

    @property
    def is_fetching(self) -> bool:
        return bool(self._steps)

    def expect(self, tasks: Iterable[ShardTask]) -> None:
        """Keep these shards' files, once they are fetched, until `release` is called for each shard."""
        self._readers.update(download for task in tasks for download in task.shard.downloads)

    def remove_unneeded(self) -> None:
        """Delete what an earlier run left and no expected shard needs, and count the rest against the budget."""
        needed = {download_name(download): download for download in self._readers}
        for path in self._work.downloads.glob("*"):
            # A half-done download has its final name between a dot and a suffix.
            name = path.name.lstrip(".")[:_NAME_LENGTH]
            if name in needed:
                self._claim(needed[name])
            else:
                path.unlink()

    def fetch(self, task: ShardTask) -> None:
        """Start one step that fetches those of the shard's files that are neither here nor on their way."""
        if not self._runner.shares_downloads:
            return
        missing = []
        for download in task.shard.downloads:
            self._claim(download)
            if download not in self._on_the_way and not self._work.download_file(download).exists():
                self._on_the_way.add(download)
                missing.append(download)
        if missing:
            self._steps[tuple(missing)] = self._runner.start(fetching(task, missing))

    def collect(self) -> None:
        """Take in the fetches that have ended, and raise the error of any that failed."""
        for downloads, future in pop_ended(self._steps):
            future.result()
            self._on_the_way.difference_update(downloads)

    def have_arrived(self, task: ShardTask) -> bool:
        """Return whether a shard for which `fetch` was called waits for no file."""
        return self._on_the_way.isdisjoint(task.shard.downloads)

    def needed_by_others(self, task: ShardTask) -> set[Download]:
        """Return those of a shard's files that another shard has yet to read."""
        return {download for download in task.shard.downloads if self._readers[download] > 1}

    def unclaimed_bytes(self, task: ShardTask) -> int:
        """Return the room that fetching this shard would newly take."""
        return sum(download.size for download in task.shard.downloads if download not in self._claimed)

    def release(self, task: ShardTask) -> None:
        """Note that a shard has been read, and delete those of its files that no other shard needs."""
        for download in task.shard.downloads:
            self._readers[download] -= 1
            if self._readers[download] <= 0:
                del self._readers[download]
                self._claimed.discard(download)
                self._work.download_file(download).unlink(missing_ok=True)
                self._disk.release(download)

    def _claim(self, download: Download) -> None:
        self._claimed.add(download)
        self._disk.claim(download, download.size)
