"""Each test names a private or undocumented part of a library that we rely on, and fails if the library changes it."""

import asyncio
import inspect
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from nra_flows.runtime import on_worker, server
from nra_flows.specs import DeploymentSpec
from nra_writer.pipeline.executors import local


@pytest.mark.parametrize("kind", ["forked", "loky"])
def test_a_process_pool_creates_its_workers_through_its_context_so_a_failure_kills_them(kind, tmp_path):
    # A new process has one thread, so it may fork.
    script = f"""
import os, time
from {local.__name__} import LocalExecutor

executor = LocalExecutor(1)
if {kind!r} == "loky":
    executor.work_in_new_processes()
with executor:
    executor.compute("sleep", exec, "import os, time; os.mkdir('started'); time.sleep(600)", {{}})
    while not os.path.exists("started"):
        time.sleep(0.01)
    raise SystemExit(7)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, timeout=120).returncode == 7


def test_prefects_runner_stops_through_astop_on_a_signal():
    from prefect.runner import Runner

    async def signal_a_started_runner():
        stopped = asyncio.Event()

        class Noting(Runner):
            async def astop(self):
                stopped.set()

        runner = Noting()
        # This is all of `start` that the handler needs, and it takes no server.
        runner.started = True
        runner._loop = asyncio.get_running_loop()
        runner.handle_sigterm(signal.SIGINT, None)
        await asyncio.wait_for(stopped.wait(), 30)

    assert inspect.iscoroutinefunction(Runner.astop)
    asyncio.run(signal_a_started_runner())


def test_prefect_sends_no_schedules_once_they_are_out_of_model_fields_set():
    from prefect.deployments.runner import RunnerDeployment

    from nra_flows.serving.deployments import deployment_of

    deployment = deployment_of(DeploymentSpec("audit", "audit", ""))
    assert "schedules" not in deployment.model_dump(exclude_unset=True)
    assert "exclude_unset=True" in inspect.getsource(RunnerDeployment)


def test_prefect_names_a_deployments_run_in_the_variable_prefect__flow_run_id(monkeypatch):
    from prefect.runtime import flow_run

    monkeypatch.setenv("PREFECT__FLOW_RUN_ID", "a run")
    assert flow_run.id == "a run"


def test_prefects_events_worker_has_drain_all_with_a_timeout():
    from prefect.events.worker import EventsWorker

    assert "timeout" in inspect.signature(EventsWorker.drain_all).parameters


def test_prefects_create_app_and_database_metadata_make_a_server_that_uvicorns_should_exit_stops(tmp_path):
    scratch = tmp_path / "server"
    scratch.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        temporary = server.LocalServer(listener, server._temporary_settings(scratch, "nra:test"), scratch)
    try:
        temporary.wait_until_ready()
        with closing(sqlite3.connect(scratch / "prefect.db")) as database:
            assert database.execute("SELECT count(*) FROM flow_run").fetchone() == (0,)
        temporary._process.communicate(timeout=120)
        assert temporary._process.returncode == 0
    finally:
        if temporary.is_running:
            temporary.kill()


def test_a_dask_workers_active_keys_name_a_step_that_has_left_its_core(tmp_path):
    distributed = pytest.importorskip("distributed")

    def wait_for_the_test():
        (tmp_path / "started").touch()
        while not (tmp_path / "end").exists():
            time.sleep(0.01)

    options = {
        "processes": False,
        "n_workers": 1,
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        step = client.submit(on_worker.off_core, wait_for_the_test, key="fetch-ours1")
        try:
            while not (tmp_path / "started").exists() and not step.done():
                time.sleep(0.01)
            assert sum(client.run(on_worker.steps_under_way, "ours").values()) == 1
            assert sum(client.run(on_worker.steps_under_way, "theirs").values()) == 0
        finally:
            (tmp_path / "end").touch()
        step.result()


def test_dasks_scheduler_says_deserialization_of_the_task_graph_when_it_cannot_load_a_step():
    distributed = pytest.importorskip("distributed")

    assert "deserialization of the task graph" in inspect.getsource(distributed.scheduler)
