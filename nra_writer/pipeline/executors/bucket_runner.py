"""Running steps on workers that share no disk: a step's inputs come from the bucket, and its outputs go back."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from nra_writer.pipeline.context import BuildContext
from nra_writer.pipeline.executors.runner import Step, StepRunner
from nra_writer.pipeline.executors.scratch import scratch
from nra_writer.pipeline.state.bucket_work import BucketWorkFolder
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.sources.download import fetch_all

T = TypeVar("T")


class BucketStepRunner(StepRunner):
    """The runner for a work folder in a bucket."""

    shares_downloads = False

    @property
    def shares_memory(self) -> bool:
        # A part must reach the bucket, or a run on another machine could not resume from it.
        return False

    def _call_for_worker(self, step: Step[T]) -> Callable[[], T]:
        return partial(_run_in_scratch_folder, step, self._context)


def _run_in_scratch_folder(step: Step[T], context: BuildContext) -> T:
    """On a worker, copy the step's inputs to a temporary folder, run the step there, and upload its outputs."""
    work = context.work
    assert isinstance(work, BucketWorkFolder)
    with scratch().folder() as folder, scratch().holding(step.downloads, step.downloads_to_keep) as download_paths:
        mirror = replace(work, path=folder)
        step_context = replace(context, work=WorkFolder(folder))
        step_context.work.downloads.symlink_to(scratch().downloads)
        mirror.local_copies(folder / work.name_of(path) for path in step.inputs)
        if download_paths:
            fetch_all(download_paths)

        # A step may write outside the work folder, as publishing does, so the lease fences each call.
        mirror.require_lease()
        result = step.function(step_context)
        for follow_up in step.follow_ups:
            mirror.require_lease()
            result = follow_up(step_context, result)

        mirror.upload(folder / work.name_of(path) for path in step.outputs)
        return result
