"""A real Dask scheduler and two worker processes, against the bytes of one process. The tests run in order."""

import os
import random
import select
import socket
import socketserver
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import nra_writer
from nra_flows.runtime.on_worker import Requirements, complaint
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.publish.catalogue.provenance import library_versions
from tests.support.commands import NRA_PIPELINE
from tests.support.docs import snippets
from tests.support.running import PATIENCE, Gate, Project, files_under, free_port, is_alive, wait_for, write_shards
from tests.support.servers import serve_folder

distributed = pytest.importorskip("distributed")

DASK = Path(NRA_PIPELINE).with_name("dask")
SHARDS, SAMPLES, SIZE = 24, 20, 50_000


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    pattern = write_shards(folder, SHARDS, SAMPLES, SIZE)
    with serve_folder(folder) as web:
        web.pattern = f"{web.url}/{pattern}"
        yield web


@pytest.fixture(scope="module")
def expected(source, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("alone"))
    project.run("pack", source.pattern, "-o", "out/noise.enc.nra", "--volume-size", "3MB", "--workers", "1")
    files = files_under(project.folder / "out")
    assert len(files) > 5
    return files


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # A download that a test holds back must not time out and be asked for again.
    home, port = Project(tmp_path_factory.mktemp("cluster"), NRA_TIMEOUT=PATIENCE), free_port()
    # Dask's profiler and its watch on the event loop would wake each idle process a hundred times a second.
    home.env["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"
    home.env["DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL"] = "1s"
    address = f"tcp://127.0.0.1:{port}"
    local = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")
    with ExitStack() as stack:

        def add_worker():
            options = ("--nthreads", "1", "--no-nanny", "--memory-limit", "0", "--local-directory", home.folder)
            return stack.enter_context(home.start("worker", address, *local, *options, program=DASK))

        scheduler = stack.enter_context(home.start("scheduler", "--port", port, *local, program=DASK))
        workers = [add_worker(), add_worker()]
        client = stack.enter_context(distributed.Client(address, timeout=300, set_as_default=False))
        client.wait_for_workers(2)
        yield SimpleNamespace(address=address, client=client, scheduler=scheduler, workers=workers)


@pytest.fixture(autouse=True)
def _manifest(project, source):
    source.on_request = lambda request: None
    project.manifest("noise", source={"path": source.pattern}, archive={"volume_size": "3MB"})


def published(project):
    return files_under(project.folder / "published")


def sole_downloader(cluster):
    fetching = cluster.client.run(
        lambda dask_worker: [os.getpid() for key in dask_worker.active_keys if key.startswith("fetch")]
    )
    pids = [pid for found in fetching.values() for pid in found]
    return len(pids) == 1 and next(worker for worker in cluster.workers if worker.process.pid == pids[0])


def test_a_cluster_gives_the_same_bytes_and_its_scheduler_sees_no_data_and_no_key(project, cluster, expected):
    with Tap(cluster.address) as tap:
        result = project.json("build", "noise", "--dask", tap.address)
    assert (result["samples"], result["duplicates"]) == (SHARDS * SAMPLES, SHARDS - 1)
    assert published(project) == expected
    steps = cluster.client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert min(steps.values()) > 0
    assert sum(steps.values()) > 2 * SHARDS
    assert b"convert-" in tap.traffic
    assert len(tap.traffic) < SHARDS * SAMPLES * SIZE / 10
    for secret in (bytes(range(32)), bytes(range(32)).hex().encode(), random.Random(0).randbytes(32)):
        assert secret not in tap.traffic
    assert cluster.client.run(lambda: "prefect" in __import__("sys").modules) == dict.fromkeys(steps, False)


def test_the_users_own_code_runs_on_workers_that_do_not_have_it(project, cluster):
    code = snippets("writing.md", "python")[2] + "import os\ndef step(sample): return sample | {'process': os.getpid()}"
    (project.folder / "squares.py").write_text(code)
    (project.folder / "squares.yaml").write_text(snippets("writing.md", "yaml")[0] + "transform: squares:step")
    project.run("build", "squares.yaml", "--dask", cluster.address)
    samples = list(nra_writer.open(project.folder / "published/squares.enc.nra"))
    assert [sample["square"] for sample in samples] == [n * n for n in range(250)]
    assert {sample["process"] for sample in samples} <= {worker.process.pid for worker in cluster.workers}


def test_a_worker_without_the_key_is_named_before_any_work(project, cluster):
    error = project.run("build", "noise", "--dask", cluster.address, status=2, NRA_ENCRYPTION_KEY="ab" * 32).stderr
    assert "The Dask worker tcp://127.0.0.1" in error
    assert "lacks the key" in error
    assert published(project) == {}


def test_a_worker_must_share_the_work_folder_and_the_versions(tmp_path):
    (probe := tmp_path / "probe").touch()
    needs = Requirements(WorkFolder(tmp_path), probe, {}, None, library_versions())
    assert complaint(needs) is None
    assert f"does not see the work folder {tmp_path}" in complaint(needs._replace(probe=tmp_path / "other"))
    assert "does not see the target" in complaint(needs._replace(paths={tmp_path / "other": "the target"}))
    assert "not 0.1" in complaint(needs._replace(libraries=library_versions() | {"zstandard": "0.1"}))


def test_the_flow_is_killed_at_random_moments_and_resumed(project, cluster, source, expected):
    chance = random.Random(7)
    for shard in sorted(chance.sample(range(4, SHARDS), 3)):
        gate = Gate(source, f"{shard:02}.tar")
        with project.start("build", "noise", "--dask", cluster.address) as flow:
            flow.until(lambda gate=gate: gate.arrivals or "noise.enc.nra" in published(project), "its download")
            gate.opened.set()
            time.sleep(chance.uniform(0, 0.15))
    project.run("build", "noise", "--dask", cluster.address)
    assert published(project) == expected


def test_a_resumed_flow_waits_for_the_steps_that_outlived_the_last(project, cluster, source, expected):
    gate = Gate(source, "12.tar")
    with project.start("build", "noise", "--dask", cluster.address) as flow:
        flow.until(lambda: gate.arrivals, "the middle of the build")
    with project.start("build", "noise", "--dask", cluster.address) as flow:
        flow.says("Waiting for 1 step of an earlier run")
        gate.opened.set()
        assert flow.process.wait() == 0, flow.output
    assert gate.arrivals == 1
    assert published(project) == expected


def test_a_killed_worker_costs_only_its_steps(project, cluster, source, expected):
    gate = Gate(source, "12.tar")
    with project.start("build", "noise", "--dask", cluster.address) as flow:
        flow.until(lambda: gate.arrivals, "the middle of the build")
        # The one whose download is held, so that the kill is sure to interrupt a step.
        victim = flow.until(lambda: sole_downloader(cluster), "the other downloads to end")
        victim.kill()
        flow.until(lambda: gate.arrivals > 1, "the other worker to take the step over")
        gate.opened.set()
        assert flow.process.wait() == 0, flow.output
    assert published(project) == expected


def test_a_lost_scheduler_ends_the_build_with_a_message(project, cluster, source):
    gate = Gate(source, "00.tar")
    with project.start("build", "noise", "--dask", cluster.address) as flow:
        flow.until(lambda: gate.arrivals, "its first download")
        cluster.scheduler.kill()
        assert flow.process.wait() == 1
    assert "the Dask scheduler was lost" in flow.output
    assert "Traceback" not in flow.output


def test_a_local_cluster_stays_on_loopback_and_ends_with_the_flow(project, source, expected):
    gate = Gate(source, "12.tar")
    with project.start("build", "noise", "--dask", "local", "--workers", "2") as flow:
        flow.until(lambda: gate.arrivals, "the middle of the build")
        family = flow.family()
        links = [link for process in family for link in process.net_connections() if link.status == "LISTEN"]
        assert {link.laddr.ip for link in links} == {"127.0.0.1"}
        gate.opened.set()
        assert flow.process.wait() == 0, flow.output
        assert "Traceback" not in flow.output
    wait_for(lambda: not any(map(is_alive, family)), "its workers to end")
    assert published(project) == expected


def test_a_wrong_address_gets_one_message(project):
    assert "cannot be reached" in project.run("build", "noise", "--dask", "what://ever", status=1).stderr


class Tap(socketserver.ThreadingTCPServer):
    """Passes a client's connections on to the scheduler, and keeps all that goes by."""

    daemon_threads = True

    def __init__(self, scheduler):
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"tcp://127.0.0.1:{self.server_address[1]}"
        self.traffic = bytearray()
        self._port = int(scheduler.rpartition(":")[2])
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, near, _):
        with socket.create_connection(("127.0.0.1", self._port)) as far, suppress(OSError):
            while True:
                for side in select.select([near, far], [], [])[0]:
                    if not (chunk := side.recv(1 << 16)):
                        return
                    self.traffic += chunk
                    (far if side is near else near).sendall(chunk)

    def server_close(self):
        self.shutdown()
        super().server_close()
