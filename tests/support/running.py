"""A user's folder, the processes that they start in it, and a look at Prefect's server."""

import io
import json
import os
import random
import re
import shlex
import socket
import subprocess
import tarfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil
import yaml

from tests.support.commands import NRA_PIPELINE, run

PREFECT = str(Path(NRA_PIPELINE).with_name("prefect"))
FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
PATIENCE = 300
# A server stores events and tasks' states in batches. With these settings a batch is large, and waits 1 s and not 5.
PROMPT_RECORDS = {
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
}


def wait_for(condition, what, explain=lambda: ""):
    """Return the first true value of `condition`. It is asked ever more seldom, since asking a server costs it work."""
    deadline = time.monotonic() + PATIENCE
    pause = 0.02
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}\n{explain()}"
        time.sleep(pause)
        pause = min(1.5 * pause, 0.5)
    return found


def free_port():
    """Return a port below those that the system hands out, so that no connection takes it before its server starts."""
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_at_once(processes):
    """Stopped first, so that none sees another die."""
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                end(process)
    wait_for(lambda: not any(map(is_alive, processes)), "the processes to die")


class Started:
    """A process in the background. Leaving its `with` kills it and all that it started."""

    def __init__(self, command, log, **options):
        self.log = Path(log)
        with self.log.open("wb") as file:
            self.process = psutil.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options
            )

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.kill()

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def family(self):
        with suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def kill(self):
        kill_at_once(self.family())
        self.process.wait()

    def until(self, condition, what):
        def check():
            ended = not is_alive(self.process)
            found = condition()
            assert found or not ended, f"It ended before {what}:\n{self.output}"
            return found

        return wait_for(check, what, lambda: self.output)

    def says(self, pattern, after=0):
        """Wait for `pattern` in the output, past its first `after` characters, and return the match."""
        return self.until(lambda: re.search(pattern, self.output[after:]), repr(pattern))

    def api(self):
        """For `serve`, once it is ready. It logs in as the banner says."""
        self.says("Ready")
        login = re.search(r"Login: .*`cat (.+)`", self.output)
        auth = login and tuple(Path(*shlex.split(login[1])).read_text().strip().split(":"))
        return Api(self.says(r"Server: +(\S+)")[1] + "/api", auth)


class Project:
    """A folder to work in, with a Prefect home of its own and none of the user's Prefect settings."""

    def __init__(self, folder, **env):
        self.folder = Path(folder)
        (self.folder / "manifests").mkdir(parents=True, exist_ok=True)
        self.env = {name: None for name in os.environ if name.startswith(("PREFECT_", "HF_TOKEN"))}
        self.env |= {"PREFECT_HOME": self.folder / "prefect", "HF_HOME": self.folder / "hf", **env}
        self._logs = 0

    def manifest(self, name, /, **document):
        path = self.folder / "manifests" / f"{name}.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(yaml.safe_dump({"name": path.stem, **document}))
        return path

    def environment(self, **env):
        return {name: str(value) for name, value in {**os.environ, **self.env, **env}.items() if value is not None}

    def run(self, *arguments, status=0, **env):
        return run(*arguments, status=status, env=self.env | env, cwd=self.folder)

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def start(self, *arguments, program=NRA_PIPELINE, **env):
        self._logs += 1
        log = self.folder / f"process-{self._logs}.log"
        return Started([program, *arguments], log, cwd=self.folder, env=self.environment(**env))


class Api:
    def __init__(self, url, auth=None):
        self.url = url
        self.auth = auth
        self.client = httpx.Client(base_url=url, auth=auth, timeout=PATIENCE, trust_env=False)

    def call(self, method, path, **body):
        def attempt():
            # SQLite was busy. Prefect's own client tries again too.
            reply = self.client.request(method, path, json=body or None)
            return reply.status_code != 503 and reply

        reply = wait_for(attempt, "the server")
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def is_up(self):
        with suppress(httpx.TransportError):
            return self.client.get("/health").is_success
        return False

    def deployments(self):
        return {deployment["name"]: deployment for deployment in self.call("POST", "/deployments/filter")}

    def queue(self, name, **parameters):
        path = f"/deployments/{self.deployments()[name]['id']}/create_flow_run"
        return self.call("POST", path, parameters=parameters)["id"]

    def runs(self, name=None):
        """Oldest first, without those that wait for their time."""
        query = {"deployments": {"name": {"any_": [name]}}} if name else {}
        runs = self.call("POST", "/flow_runs/filter", sort="EXPECTED_START_TIME_ASC", **query)
        return [run for run in runs if not (run["auto_scheduled"] and run["state_type"] == "SCHEDULED")]

    def run(self, run_id):
        return self.call("GET", f"/flow_runs/{run_id}")

    def ended(self, run_id):
        wait_for(lambda: self.run(run_id)["state_type"] in FINAL, "the run to end", lambda: self.run(run_id))
        return self.run(run_id)["state"]

    def of_run(self, kind, run_id):
        """Its `artifacts` or its `task_runs`."""
        return self.call("POST", f"/{kind}/filter", flow_runs={"id": {"any_": [run_id]}})


@contextmanager
def notified():
    """A webhook, with `.url`, the bodies in `.calls`, and `.statuses` to answer with before 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.calls.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.statuses = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/hook/secret-part"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def write_shards(folder, count, samples=20, size=5000):
    """Tars of random files, of which each shard repeats one from the first."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        with tarfile.open(folder / f"{number:02}.tar", "w") as tar:
            for row in range(samples):
                content = random.Random(row and number * samples + row).randbytes(size if row else 50_000)
                member = tarfile.TarInfo(f"{row:04}.bin")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return f"{{00..{count - 1:02}}}.tar"


class Gate:
    """Holds back the download of one file from a FolderServer, to keep a build in its middle."""

    def __init__(self, server, name):
        self.opened = threading.Event()
        self.arrivals = 0
        self._server, self._name = server, name
        server.on_request = self._hold

    def _hold(self, request):
        if is_download(request) and request.path.endswith(self._name):
            self.arrivals += 1
            while not self.opened.wait(0.1) and not self._server.stopped.is_set():
                pass


def is_download(request):
    """Not a listing's look at the file's size or its first bytes."""
    return request.method == "GET" and (request.range is None or request.range[1] > 8192)


def files_under(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.nra")}
