"""Where a build's steps run: on this machine's processes, or on Dask."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec

from flows.runtime.steps import TaskScheduler
from nra_writer.build.interfaces import Scheduler
from nra_writer.build.plan import Plan
from nra_writer.build.pool import LocalScheduler
from nra_writer.errors import UsageError


@contextmanager
def task_scheduler(plan: Plan) -> Iterator[TaskScheduler]:
    settings = plan.manifest.run
    with ExitStack() as stack:
        workers: Scheduler
        if settings.dask in (None, "", "none"):
            workers = stack.enter_context(LocalScheduler(settings.workers))
        elif find_spec("prefect_dask"):
            from flows.runtime.cluster import dask_scheduler

            assert settings.dask
            workers = stack.enter_context(
                dask_scheduler(settings.dask, settings.workers, plan.work, plan.key_fingerprint)
            )
        else:
            raise UsageError('Dask is not installed. In the project\'s folder: pip install ".[dask]"')
        yield stack.enter_context(closing(TaskScheduler(workers)))
