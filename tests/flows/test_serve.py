"""One `serve` with a server of its own, through crashes, cancellations and restarts. The tests run in order."""

import re
import signal
import time
from contextlib import ExitStack, suppress
from functools import partial

import psutil
import pytest

import nra_writer
from nra_flows.serving.serve import SWEEP_SECONDS
from nra_reader.format.keys import Key
from tests.support.archives import photo, write_files, write_tar
from tests.support.running import (
    PREFECT,
    Api,
    Gate,
    Project,
    files_under,
    free_port,
    is_alive,
    is_download,
    kill_at_once,
    notified,
    wait_for,
)


class Serving:
    def __init__(self, project, hook, stack):
        self.project, self.hook, self._stack = project, hook, stack
        self.port = free_port()

    def start(self, **env):
        self.process = self._stack.enter_context(
            self.project.start("serve", "--port", self.port, "--requeues", "1", **env)
        )
        self.api = self.process.api()

    def members(self, word):
        found = []
        for process in self.process.family():
            with suppress(psutil.NoSuchProcess):
                if is_alive(process) and word in process.cmdline():
                    found.append(process)
        return found

    def run_processes(self):
        return [member for run in self.members("prefect.engine") for member in (run, *run.children(recursive=True))]

    def schedules(self):
        return {name: [one["active"] for one in found["schedules"]] for name, found in self.api.deployments().items()}

    def hold(self, shards, name):
        """Start a build, and keep it waiting with some of its volumes done."""
        gate = Gate(shards, "09.tar")
        run_id = self.api.queue(f"build-{name}")
        volumes = lambda: [path for path in files_under(self.project.folder / "published") if name in path]  # noqa: E731
        self.process.until(lambda: gate.arrivals and len(volumes()) > 1, "the middle of the build")
        return gate, run_id

    def successor(self, name, number):
        return self.process.until(lambda: self.api.runs(f"build-{name}")[number:], "a new run")[0]["id"]


@pytest.fixture(scope="module")
def serving(tmp_path_factory, migrated, shards):
    with notified() as hook, ExitStack() as stack:
        project = migrated(Project(tmp_path_factory.mktemp("serve"), NRA_NOTIFY_URL=hook.url))
        project.env["PREFECT_RUNNER_POLL_FREQUENCY"] = 1
        for name in ("killed", "doomed", "cancelled", "stopped", "discreet"):
            project.manifest(name, source=shards.source, archive={"volume_size": "150kB"}, run={"workers": 1})
        yearly, target = {"cron": "0 0 1 1 *", "timezone": "Europe/Zurich"}, {"to": "../elsewhere"}
        project.manifest("aimed", source=shards.source, schedule=yearly, publish=target)
        project.manifest("lapsed", source=shards.source, schedule=yearly, publish=target)
        project.manifest("off", source=shards.source, schedule=yearly | {"active": False}, publish=target)
        project.manifest("misspelt", sorce=shards.source)
        project.manifest("my photos", name="photos", source=shards.source)
        project.manifest("keyless", source=shards.source, archive={"key": "lost"})
        serving = Serving(project, hook, stack)
        serving.start()
        yield serving


def test_it_says_what_it_serves_and_what_is_wrong(serving):
    banner, schedules = serving.process.output, serving.schedules()
    assert {"build-food101", "build-gpt2-weights", "build-killed", "release-benchmarks", "audit"} < set(schedules)
    assert [name for name in schedules if "misspelt" in name or "photos" in name] == []
    assert (schedules["build-aimed"], schedules["build-off"], schedules["build-food101"]) == ([True], [False], [False])
    for expected in (
        str(serving.project.folder / "published"),
        Key(bytes(range(32))).fingerprint,
        "Hub account: none",
        "build-aimed: 0 0 1 1 * (Europe/Zurich)",
        "misspelt.yaml",
        "my photos.yaml",
        "lost.key",
        "Schedules are paused until NRA_PUBLISH_TO",
    ):
        assert expected in banner
    assert "build-food101: " not in banner
    assert "is running already" in serving.project.run("serve", status=2).stderr


def test_its_server_is_on_loopback_and_closed_to_other_web_pages(serving):
    listening = {
        link.laddr.ip
        for process in serving.process.family()
        for link in process.net_connections()
        if link.status == "LISTEN"
    }
    assert listening == {"127.0.0.1"}
    reply = serving.api.client.get("/health", headers={"Origin": "http://elsewhere.invalid"})
    assert "access-control-allow-origin" not in reply.headers


def test_its_server_has_a_password_that_only_its_owner_can_read(serving):
    assert Api(serving.api.url).client.post("/deployments/filter").status_code == 401
    home = serving.project.folder / "prefect"
    secret = (home / "nra-pipeline" / "password").read_text().strip().split(":")[1]
    assert len(secret) >= 32
    assert secret not in serving.process.output
    assert not any(secret in word for process in serving.process.family() for word in process.cmdline())
    holders = [path for path in home.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    assert [(path.name, path.stat().st_mode & 0o077) for path in sorted(holders)] == [("password", 0), ("server", 0)]


def test_the_full_name_works_from_any_folder(serving, tmp_path):
    elsewhere = Project(tmp_path, PREFECT_HOME=serving.project.env["PREFECT_HOME"])
    elsewhere.env["PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS"] = 300
    elsewhere.env["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
    elsewhere.env["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = "false"
    with elsewhere.start("deployment", "run", "build/build-keyless", program=PREFECT) as command:
        assert command.process.wait() == 0, command.output
    state = serving.api.ended(serving.api.runs("build-keyless")[0]["id"])
    assert state["type"] == "FAILED"
    assert "lost.key" in state["message"]
    wait_for(lambda: serving.hook.calls, "the notice")
    assert [(call["event"], call["name"]) for call in serving.hook.calls] == [("failed", "build keyless")]
    assert "Traceback" not in serving.process.output


def test_prefect_gets_no_name_that_an_archive_hides(serving):
    folder, api = serving.project.folder, serving.api
    names = [f"label-hushed-{number % 2}/file-hushed-{number}.jpg" for number in range(4)]
    write_files(folder / "photos", {name: photo(name) for name in names})
    write_tar(folder / "tars" / "shard-hushed.tar", {"member-hushed.txt": b"text"})
    (folder / "manifests" / "faulty.py").write_text("def raising(row): raise KeyError(row['__key__'])")
    photos, tars = {"path": "../photos", "split": "split-hushed"}, {"path": "../tars"}
    for manifest, ending in (
        ({"source": photos, "normalize": {"check": "none"}}, "COMPLETED"),
        # The photos do not decode.
        ({"source": photos}, "FAILED"),
        ({"source": tars, "transform": "faulty:raising", "publish": {"replace": True}}, "FAILED"),
    ):
        serving.project.manifest("discreet", **manifest, run={"workers": 1})
        before = len(serving.process.output)
        run_id = api.queue("build-discreet")
        state = api.ended(run_id)
        assert state["type"] == ending, serving.process.output
        assert ("4 samples" if ending == "COMPLETED" else "the output of the command, `serve`") in state["message"]
        wait_for(partial(api.of_run, "task_runs", run_id), "its tasks to be recorded")
        wait_for(lambda: not serving.members("prefect.engine"), "its last logs to be sent")
        serving.process.says(r"(?s)build discreet: .*hushed", after=before)
    stored = b"".join(path.read_bytes() for path in (folder / "prefect").glob("prefect.db*"))
    assert b"discreet.enc.nra" in stored
    assert re.findall(b".{0,40}hushed.{0,40}", stored) == []
    assert "hushed" not in str(serving.hook.calls)


def test_its_server_is_started_again_if_it_dies(serving):
    (server,) = serving.members("nra_flows.runtime.server_process")
    # A search for dead runs is left waiting for its answer, which must not hold up the restart.
    server.suspend()
    time.sleep(SWEEP_SECONDS + 1)
    kill_at_once([server])
    serving.process.says("was started again")
    assert "build-killed" in serving.api.deployments()


def test_cancelling_stops_the_work_and_keeps_the_receipts(serving, shards):
    serving.hook.calls.clear()
    gate, run_id = serving.hold(shards, "cancelled")
    processes = serving.run_processes()
    serving.api.call("POST", f"/flow_runs/{run_id}/set_state", state={"type": "CANCELLING"})
    assert serving.api.ended(run_id)["type"] == "CANCELLED"
    wait_for(lambda: not any(map(is_alive, processes)), "its processes to end")

    gate.opened.set()
    shards.requests.clear()
    # The command finds the server that `serve` started.
    assert serving.project.json("build", "cancelled")["samples"] == 240
    assert serving.api.runs()[-1]["parameters"]["manifest"] == "cancelled"
    assert "/00.tar" not in [request.path for request in shards.requests if is_download(request)]
    assert (len(serving.api.runs("build-cancelled")), serving.hook.calls) == (1, [])


def test_a_run_that_keeps_dying_is_queued_again_only_so_often(serving, shards):
    serving.hook.calls.clear()
    gate, first = serving.hold(shards, "doomed")
    kill_at_once(serving.run_processes())
    arrivals = gate.arrivals
    second = serving.successor("doomed", 1)
    serving.process.until(lambda: gate.arrivals > arrivals, "the second run's download")
    kill_at_once(serving.run_processes())
    serving.process.until(lambda: "given-up" in serving.api.run(second)["tags"], "it to give up")
    assert [(run["id"], run["state_type"]) for run in serving.api.runs("build-doomed")] == [
        (first, "CRASHED"),
        (second, "CRASHED"),
    ]
    assert [call["event"] for call in serving.hook.calls] == ["crashed", "crashed"]
    assert "not queued again" in serving.hook.calls[1]["message"]


def test_after_a_kill_of_everything_starting_it_finishes_the_build(serving, shards):
    serving.hook.calls.clear()
    gate, run_id = serving.hold(shards, "killed")
    serving.process.kill()
    assert "killed.enc.nra" not in files_under(serving.project.folder / "published")
    gate.opened.set()
    shards.requests.clear()
    serving.start()
    assert serving.api.ended(serving.successor("killed", 1))["name"] == "Completed"
    assert serving.api.run(run_id)["state_type"] == "CRASHED"
    wait_for(lambda: serving.hook.calls, "the notice, which is sent after the run is queued again")
    assert [(call["event"], call["name"]) for call in serving.hook.calls] == [("crashed", "build killed")]
    assert "/00.tar" not in [request.path for request in shards.requests if is_download(request)]
    with nra_writer.open(serving.project.folder / "published" / "killed.enc.nra") as archive:
        assert len(archive.get_batch(range(240))) == 240
    assert len(serving.api.runs("build-doomed")) == 2


def test_a_restart_resumes_runs_and_follows_the_manifests(serving, shards):
    serving.hook.calls.clear()
    off = serving.api.deployments()["build-off"]
    serving.api.call("PATCH", f"/deployments/{off['id']}/schedules/{off['schedules'][0]['id']}", active=True)
    serving.project.manifest("aimed", source=shards.source)
    serving.project.manifest("lapsed", sorce=shards.source)
    gate, _ = serving.hold(shards, "stopped")
    family = serving.process.family()
    for process in (serving.process.process, *serving.run_processes()):
        process.send_signal(signal.SIGINT)
    assert serving.process.process.wait() == 0
    wait_for(lambda: not any(map(is_alive, family)), "all its processes to end")
    assert "Traceback" not in serving.process.output

    gate.opened.set()
    serving.start()
    assert serving.api.ended(serving.successor("stopped", 1))["name"] == "Completed"
    schedules = serving.schedules()
    assert [schedules[f"build-{name}"] for name in ("off", "aimed", "lapsed")] == [[True], [], []]
    assert [(call["event"], call["name"]) for call in serving.hook.calls] == [("not-served", "build-lapsed")]
