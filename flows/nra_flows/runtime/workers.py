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
from nra_writer.pipeline.tasks.layer_rows import column_called_by
from nra_writer.publish import Target

_NO_DASK = (None, "", "none")


def needs_own_workers(plan: Plan) -> bool:
    """Return whether the build calls a column's code on this machine. Its workers end with it, and free its model."""
    return plan.manifest.run.dask in (*_NO_DASK, "local") and column_called_by(plan.listing.shards) is not None


@contextmanager
def task_executor(plan: Plan, target: Target | None = None) -> Iterator[TaskExecutor]:
    """Yield an executor whose steps are Prefect tasks, and run on local processes or on Dask, as the manifest says."""
    settings = plan.manifest.run
    with ExitStack() as stack:
        workers: Executor
        if settings.dask in _NO_DASK:
            local = LocalExecutor(settings.workers)
            if column_called_by(plan.listing.shards):
                local.work_in_new_processes()
            workers = stack.enter_context(local)
        elif find_spec("prefect_dask"):
            from nra_flows.runtime.cluster import dask_executor

            assert settings.dask
            folder = Path(target.address) if target and not target.remote else None
            workers = stack.enter_context(dask_executor(settings.dask, plan, folder))
        else:
            raise UsageError('Dask is not installed. In the project\'s folder: pip install ".[dask]"')
        yield stack.enter_context(closing(TaskExecutor(workers)))
