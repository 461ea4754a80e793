"""The steps that work on one shard, each with the files that it reads and writes."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nra_writer.pipeline.context import BuildContext, ShardTask
from nra_writer.pipeline.executors.runner import Step
from nra_writer.pipeline.tasks import convert, fingerprint
from nra_writer.pipeline.tasks.convert import Converted
from nra_writer.pipeline.tasks.part_blocks import BufferAddress
from nra_writer.sources.base import Download


class ShardJob(NamedTuple):
    """What one pass of a build does to each shard."""

    verb: str
    # Both functions take the context and the `task`. `check` returns an earlier run's result, if it is still whole.
    run: Callable[..., Converted]
    check: Callable[..., Converted | None]
    # This function returns the files that `run` writes, with the receipt last.
    files: Callable[[BuildContext, ShardTask], list[Path]]
    makes_parts: bool

    def step(
        self,
        context: BuildContext,
        task: ShardTask,
        buffer: BufferAddress | None,
        downloads_to_keep: Collection[Download],
    ) -> Step[Converted]:
        """Return the step that does this job to one shard. With a `buffer`, the shard's part goes to memory."""
        function = partial(self.run, task=task, buffer=buffer) if buffer else partial(self.run, task=task)
        return Step(
            f"{self.verb} {task.shard.name}",
            function,
            outputs=self.files(context, task),
            downloads=task.shard.downloads,
            downloads_to_keep=downloads_to_keep,
        )


CONVERT = ShardJob("convert", convert.convert, convert.check_part, convert.part_files, makes_parts=True)
FINGERPRINT = ShardJob(
    "fingerprint", fingerprint.fingerprint_shard, fingerprint.check_stats, fingerprint.stats_files, makes_parts=False
)


def fetching(task: ShardTask, downloads: Sequence[Download]) -> Step[None]:
    """Return one step for all these files of a shard, since a folder on the Hub gives a shard thousands of files."""
    return Step(f"fetch {task.shard.name}", partial(fetch_files, downloads=downloads), is_transfer=True)


def fetch_files(context: BuildContext, downloads: Sequence[Download]) -> None:
    """Download these files into the work folder."""
    from nra_writer.sources.download import fetch_all

    fetch_all({download: context.work.download_file(download) for download in downloads})
