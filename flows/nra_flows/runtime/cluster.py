"""Steps on a Dask cluster. Only their small arguments and results pass through its scheduler."""

import hashlib
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast
from uuid import uuid4

import dask
import distributed
from distributed.client import ClosedClientError, FutureCancelledError
from distributed.comm.core import CommClosedError
from prefect_dask.task_runners import DaskTaskRunner

from nra_flows.runtime import on_worker
from nra_flows.runtime.login import LOOPBACK
from nra_flows.runtime.on_worker import Requirements
from nra_flows.runtime.run import say
from nra_reader.errors import BuildError, NraError, TransientError, UsageError
from nra_reader.files import write_whole
from nra_reader.storage.addresses import is_remote
from nra_reader.threads import usable_cores
from nra_reader.units import counted
from nra_writer.pipeline.executors.scratch import drop_downloads
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.state.mirror import bucket_of
from nra_writer.publish.catalogue.provenance import library_versions

T = TypeVar("T")

_CONNECT_SECONDS = 30
_FIRST_WORKER_SECONDS = 600
_LEAST_TRANSFERS = 4
_MOST_SLOTS = 2048
_SECONDS_BETWEEN_COUNTS = 2


class DaskExecutor:
    """An Executor that runs each step as a task on a Dask cluster."""

    is_local = False

    def __init__(
        self, client: distributed.Client, workers: int | None, build_id: str, requirements: Requirements
    ) -> None:
        """`build_id` goes into the name of each step, to tell this build's steps from others on the cluster."""
        self._client = client
        self._build_id = build_id
        self._worker_requirements = requirements
        self.workers = workers or _slots(client)
        self._closed = threading.Event()
        # A thread waits for each step. The pools' sizes keep a shared cluster's queue short, and bound the transfers.
        self._computing = ThreadPoolExecutor(2 * (workers or _MOST_SLOTS), "dask-compute")
        self._transfers = ThreadPoolExecutor(max(_LEAST_TRANSFERS, self.workers), "dask-transfer")
        if not workers:
            threading.Thread(target=self._keep_counting_slots, name="dask-slots", daemon=True).start()

    def compute(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._computing.submit(self._run, label, partial(step, *arguments), priority=0)

    def transfer(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._transfers.submit(self._run, label, partial(on_worker.off_core, step, *arguments), priority=1)

    def close(self) -> None:
        self._closed.set()
        for pool in (self._computing, self._transfers):
            pool.shutdown(cancel_futures=True)

    def _keep_counting_slots(self) -> None:
        """Keep `workers` equal to the cluster's size until the executor closes, so that workers who join are used.

        This runs on its own thread, since a call to a lost scheduler blocks.
        """
        while not self._closed.wait(_SECONDS_BETWEEN_COUNTS):
            # The steps report a lost scheduler.
            with suppress(Exception):
                self.workers = _slots(self._client)

    def _run(self, label: str, call: Callable[[], T], priority: int) -> T:
        """Run `call` on the cluster and wait for its result. Dask's own failures become errors that give advice."""
        try:
            name = f"{label.split()[0]}-{self._build_id}{uuid4().hex[:16]}"
            # The step goes as one callable, since Dask would rewrite lists and tuples that look like its own graph.
            call = partial(on_worker.checked, self._worker_requirements, call)
            future = self._client.submit(call, key=name, priority=priority)
            return cast(T, self._wait(future))
        except distributed.KilledWorker:
            raise BuildError(
                f"{label}: every worker that took this step died, perhaps for lack of memory. "
                "See the workers' logs, then run the build again: it resumes."
            ) from None
        except (FutureCancelledError, ClosedClientError, CommClosedError):
            raise BuildError(
                f"{label}: the Dask scheduler was lost, or cancelled this step. Run the build again: it resumes."
            ) from None
        except RuntimeError as error:
            # Dask has no error class for a task that its scheduler cannot unpickle.
            if "deserialization of the task graph" not in str(error):
                raise
            raise UsageError(
                f"{label}: the Dask scheduler cannot load this step. Install this version of nra-pipeline there too."
            ) from None

    def _wait(self, future: Any) -> Any:
        """Return a Dask future's result, or raise CancelledError if the executor closes first. Release the future."""
        ended = threading.Event()
        future.add_done_callback(lambda _: ended.set())
        try:
            while not ended.wait(0.5):
                if self._closed.is_set():
                    raise CancelledError
            return future.result()
        finally:
            future.release()


@contextmanager
def dask_executor(where: str, plan: Plan, folder_target: Path | None = None) -> Iterator[DaskExecutor]:
    """Yield an executor on a Dask cluster, once its workers are checked and no step of an earlier run is left.

    `where` is `local` or a scheduler's address. `folder_target` is a target folder that every worker must see.
    """
    work = plan.context.work
    workers = plan.manifest.run.workers
    with ExitStack() as stack:
        requirements = stack.enter_context(_requirements(plan, folder_target))
        if where == "local":
            # The scheduler's web pages have no login, and show the steps' errors and the workers' logs.
            stack.enter_context(dask.config.set({"distributed.scheduler.http.routes": []}))
            runner = DaskTaskRunner(cluster_kwargs=_local_cluster(workers or usable_cores()))
        else:
            runner = DaskTaskRunner(address=where, client_kwargs={"timeout": _CONNECT_SECONDS})
        try:
            client = stack.enter_context(runner).client
        except (OSError, ValueError) as error:
            raise BuildError(
                f"The Dask cluster {where} cannot be reached ({error}). "
                "Start its scheduler, or give `local` or an address such as tcp://HOST:8786."
            ) from None
        _wait_for_a_worker(client, where)
        _require_fit_workers(client, requirements)
        work_address = str(bucket_of(work.path) or work.path)
        build_id = hashlib.sha256(os.fsencode(work_address)).hexdigest()[:16]
        _wait_for_leftovers(client, build_id)
        executor = DaskExecutor(client, workers, build_id, requirements)
        stack.callback(executor.close)
        say(f"Working on Dask, {counted(executor.workers, 'step')} at a time.", harmless=True)
        yield executor
        with suppress(OSError):
            client.run(drop_downloads, on_error="ignore")


def _local_cluster(workers: int) -> dict[str, Any]:
    """Return the arguments for a Dask cluster on this machine that only this run can use."""
    return {
        "n_workers": workers,
        "threads_per_worker": 1,
        "host": LOOPBACK,
        # Dask runs whatever it is sent, so only processes with this run's own TLS certificate may connect.
        "security": True,
        # With no address here, Dask's HTTP server takes a fixed port.
        "dashboard_address": f"{LOOPBACK}:0",
        "scheduler_kwargs": {"dashboard": False},
        # Dask has nothing of ours to spill, so a worker that it paused for memory would stay paused.
        "memory_limit": 0,
        "silence_logs": logging.CRITICAL,
    }


def _slots(client: Any) -> int:
    """Return how many steps the cluster can run at once, which is its workers' threads, and at least 1."""
    # `scheduler_info` would not do, since it lists only the first few workers.
    return max(1, int(sum(client.nthreads().values())))


def _wait_for_a_worker(client: Any, where: str) -> None:
    """Wait until the cluster has a worker, and raise if none joins in time."""
    if not client.nthreads():
        say(f"Waiting for a worker to join {where}.", harmless=True)
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except TimeoutError:
            raise BuildError(f"No worker joined {where}. Start some with `dask worker {where} --nthreads 1`.") from None


@contextmanager
def _requirements(plan: Plan, folder_target: Path | None) -> Iterator[Requirements]:
    """Yield what every worker must have for this build.

    For as long as the block lasts, the work folder and a target folder hold a probe file that the workers must see.
    """
    work = plan.context.work
    local_sources = [Path(path) for path in plan.manifest.source.paths if not is_remote(path) and os.path.exists(path)]
    paths = {path.absolute(): f"the source {path}" for path in local_sources}
    work.remove(path for path in work.sizes(work.path) if path.name.startswith(".probe-"))
    probe = work.path / f".probe-{uuid4().hex}"
    with work.writing(probe):
        write_whole(probe, b"probe")
    with ExitStack() as stack:
        if folder_target and folder_target.is_dir():
            # Without this probe, a worker could publish to a disk of its own, and read it back with success.
            file = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder_target, prefix=".probe-"))
            paths[Path(file.name)] = f"the target {folder_target}"
        try:
            yield Requirements(work, probe, paths, plan.key_fingerprint, library_versions())
        finally:
            with suppress(NraError):
                work.remove([probe])


def _require_fit_workers(client: distributed.Client, requirements: Requirements) -> None:
    """Ask every worker whether it meets the build's requirements, and raise for the first that does not."""
    for address, answer in client.run(on_worker.complaint, requirements, on_error="return").items():
        # An OSError comes from a worker that has just died, which the scheduler deals with.
        if answer is None or isinstance(answer, OSError):
            continue
        if isinstance(answer, TransientError):
            answer = f"cannot reach the work bucket. {answer}"
        if isinstance(answer, BaseException):
            answer = f"cannot run our code ({answer!r}). Install this version of nra-pipeline on every worker."
        raise UsageError(f"The Dask worker {address} {answer}")


def _wait_for_leftovers(client: distributed.Client, build_id: str) -> None:
    """Wait until no worker runs a step of an earlier run of this build.

    Dask cannot interrupt a step, so the steps of a killed run go on, and would write over this run's files.
    """

    def under_way() -> int:
        counts = client.run(on_worker.steps_under_way, build_id, on_error="ignore")
        return int(sum(counts.values()))

    count = under_way()
    if count:
        steps = counted(count, "step")
        say(f"Waiting for {steps} of an earlier run to end. Restarting the workers ends them at once.", harmless=True)
        while under_way():
            time.sleep(1)
