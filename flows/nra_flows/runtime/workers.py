"""Where a build's steps run: on this machine's processes, or on Dask."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from nra_flows.runtime.steps import TaskExecutor
from nra_reader.errors import UsageError
from nra_writer.pipeline.executors.local import LocalExecutor
from nra_writer.pipeline.interfaces import Executor
from nra_writer.pipeline.plan import Plan
from nra_writer.publish import Target


@contextmanager
def task_executor(plan: Plan, target: Target | None = None) -> Iterator[TaskExecutor]:
    """Yield an executor whose steps are Prefect tasks, and run on local processes or on Dask, as the manifest says."""
    settings = plan.manifest.run
    with ExitStack() as stack:
        workers: Executor
        if settings.dask in (None, "", "none"):
            workers = stack.enter_context(LocalExecutor(settings.workers))
        elif find_spec("prefect_dask"):
            from nra_flows.runtime.cluster import dask_executor

            assert settings.dask
            folder = Path(target.address) if target and not target.remote else None
            workers = stack.enter_context(dask_executor(settings.dask, plan, folder))
        else:
            raise UsageError('Dask is not installed. In the project\'s folder: pip install ".[dask]"')
        yield stack.enter_context(closing(TaskExecutor(workers)))
