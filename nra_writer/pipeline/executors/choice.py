"""Choosing the runner that suits a build's work folder."""

import threading

from nra_writer.pipeline.context import BuildContext
from nra_writer.pipeline.executors.runner import StepRunner
from nra_writer.pipeline.interfaces import Executor
from nra_writer.pipeline.state.mirror import bucket_of


def runner_for(context: BuildContext, executor: Executor, stop: threading.Event | None = None) -> StepRunner:
    """Return a runner that brings each step its inputs. Setting `stop` makes the runner raise CancelledError."""
    if bucket_of(context.work.path) is None:
        return StepRunner(context, executor, stop)
    from nra_writer.pipeline.executors.bucket_runner import BucketStepRunner

    return BucketStepRunner(context, executor, stop)
