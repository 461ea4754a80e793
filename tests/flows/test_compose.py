"""Compose's file, and its services' own commands and settings, run as plain processes on a real PostgreSQL.

Only what a container would provide is put in: host names and ports become loopback's, and mounts become folders.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

import nra_writer
from benchmarks.seaweedfs import KEYS, client_of, find_weed, make_buckets, weed_command
from tests.support.commands import QUICK_START
from tests.support.hub import USER, WRITE_TOKEN, HubStandIn
from tests.support.running import Api, Gate, Project, Started, free_port, is_listening, notified

ROOT = Path(__file__).parents[2]
KEY = bytes(range(100, 132)).hex()
SECRETS = {"POSTGRES_PASSWORD": "p@ss:w/rd #1"}
PORTS = {"database": "5432", "server": "4200", "pipeline": "8080"}


def compose(*arguments, settings):
    command = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(command[0]) or subprocess.run([*command, "version"], capture_output=True).returncode:
        pytest.skip("Compose is not installed")
    with tempfile.NamedTemporaryFile("w") as file:
        file.write((ROOT / ".env.example").read_text() + "".join(f"{k}='{v}'\n" for k, v in settings.items()))
        file.flush()
        return subprocess.run(
            [*command, "--file", ROOT / "docker-compose.yml", "--env-file", file.name, *arguments],
            env={name: os.environ[name] for name in ("PATH", "HOME")},
            capture_output=True,
            text=True,
        )


def services(**settings):
    done = compose("config", "--format", "json", settings=SECRETS | settings)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_each_service_is_pinned_watched_restarted_and_on_loopback():
    found = services()
    assert sorted(found) == ["database", "pipeline", "server"]
    for service in found.values():
        assert service["restart"] == "unless-stopped"
        assert service["healthcheck"]["test"][0] == "CMD"
        assert {"max-size", "max-file"} <= set(service["logging"]["options"])
    assert [port["host_ip"] for service in found.values() for port in service.get("ports", [])] == ["127.0.0.1"]
    assert re.fullmatch(r"postgres:\d+\.\d+-\w+", found["database"]["image"])
    mounts = {mount["target"]: (mount["type"], mount.get("read_only")) for mount in found["pipeline"]["volumes"]}
    assert mounts == {
        "/app/manifests": ("bind", True),
        "/app/data": ("bind", True),
        "/app/login": ("volume", True),
        "/app/work": ("volume", None),
        "/app/published": ("volume", None),
    }


def test_it_does_not_start_without_the_databases_password():
    done = compose("config", "--quiet", settings={"POSTGRES_PASSWORD": ""})
    assert done.returncode != 0
    assert "Set POSTGRES_PASSWORD" in done.stderr


def test_the_work_folder_is_passed_on():
    assert services(NRA_WORK="s3://mine/work")["pipeline"]["environment"]["NRA_WORK"] == "s3://mine/work"


def test_a_password_of_the_users_reaches_the_server_and_its_clients(tmp_path):
    chosen = 'admin:open "sésame" \\ #1'
    found = services(PREFECT_API_AUTH_STRING=chosen)
    start = [word.replace("/app/login", str(tmp_path)) for word in found["server"]["command"][1:4]]
    show = "import prefect.settings as s; c = s.get_current_settings(); print(c.{}.auth_string.get_secret_value())"
    home = {"PREFECT_HOME": tmp_path / "home"}
    server = Project(
        tmp_path, **home, PREFECT_API_AUTH_STRING=found["server"]["environment"]["PREFECT_API_AUTH_STRING"]
    )
    client = Project(tmp_path, **home, PREFECT_PROFILES_PATH=tmp_path / "profiles.toml")
    for project, words in (
        (server, [*start, sys.executable, "-c", show.format("server.api")]),
        (client, ["-c", show.format("api")]),
    ):
        done = subprocess.run([sys.executable, *words], env=project.environment(), capture_output=True, text=True)
        assert done.stdout == f"{chosen}\n", done.stderr


@pytest.mark.slow
def test_the_optional_store_takes_its_login_from_the_settings_and_offers_only_s3(tmp_path, s3_server):
    login = {"AWS_ACCESS_KEY_ID": KEYS[0], "AWS_SECRET_ACCESS_KEY": KEYS[1]}
    found = json.loads(compose("--profile", "store", "config", "--format", "json", settings=SECRETS | login).stdout)
    store, relay = found["services"]["store"], found["services"]["store-relay"]
    assert found["services"]["pipeline"]["environment"].items() >= login.items()
    assert (store["network_mode"], store.get("ports")) == ("none", None)
    assert [port["host_ip"] for port in relay["ports"]] == ["127.0.0.1"]
    assert relay["networks"]["default"]["aliases"] == ["store"]

    ports, relay_port = [free_port() for _ in range(8)], str(free_port())
    moved = [word for word in weed_command(tmp_path, "", ports) if re.search(r"\.port(\.grpc)?=|filer.local", word)]
    path, endpoint = {"PATH": f"{Path(find_weed()).parent}:{os.defpath}"}, f"http://127.0.0.1:{relay_port}"
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as sockets:
        words = [word.replace("$$", "$").replace("/socket", sockets) for word in store["entrypoint"] + store["command"]]
        command = [word.replace("/data", str(tmp_path)) for word in words] + moved
        here = {"python": sys.executable, "0.0.0.0": "127.0.0.1", "8333": relay_port}
        relaying = [here.get(word, word.replace("/socket", sockets)) for word in relay["command"]]
        refused = subprocess.run(command, env=path, capture_output=True, text=True, timeout=60)
        assert "Set it in .env" in refused.stderr
        with (
            Started(command, tmp_path / "log", env=path | store["environment"], cwd=tmp_path) as weed,
            Started(relaying, tmp_path / "relay-log"),
        ):
            make_buckets(client := client_of(endpoint), ["mine"])
            client.put_object(Bucket="mine", Key="large", Body=(large := os.urandom(5_000_000)))
            assert client.get_object(Bucket="mine", Key="large")["Body"].read() == large
            assert httpx.get(f"{endpoint}/mine/started", trust_env=False).status_code == 403
            for service, port in ((store, str(ports[0])), (relay, relay_port)):
                address = re.search(r"http://[^']+", service["healthcheck"]["test"][-1])[0]
                assert httpx.get(address.replace("8333", port), trust_env=False).is_success
            listening = {link.laddr.ip for link in weed.process.net_connections() if link.status == "LISTEN"}
            assert listening == {"127.0.0.1"}


def test_the_image_is_pinned_runs_as_a_user_and_copies_only_what_its_context_has():
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert re.match(r"FROM python:\d+\.\d+\.\d+-slim", dockerfile)
    assert re.findall(r"^USER (\d+)", dockerfile, re.MULTILINE) == ["1000"]
    copied = {name for line in re.findall(r"^COPY (.+)", dockerfile, re.MULTILINE) for name in line.split()[:-1]}
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert copied == {rule[1:] for rule in rules if rule.startswith("!")}
    assert [name for name in copied if not (ROOT / name).exists()] == []


class Stack(ExitStack):
    def __init__(self, folder, found):
        super().__init__()
        self.folder, self.services, self.logs = folder, found, []
        self.ports = {port: str(free_port()) for port in PORTS.values()}
        initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        if not initdb:
            pytest.skip("PostgreSQL is not installed")
        self.path = os.pathsep.join([str(Path(sys.executable).parent), str(Path(initdb).resolve().parent), os.defpath])

    def here(self, text):
        text = re.sub(r"\b(5432|4200|8080)\b(?=$|/(api|health))", lambda port: self.ports[port[1]], text)
        text = re.sub(r"^(0\.0\.0\.0|database)$|(?<=//)server(?=:)", "127.0.0.1", text)
        return re.sub(r"^(?=/app|/home/nra)", str(self.folder), text)

    def environment(self, name):
        image = " ".join(re.findall(r"^ENV (.+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
        own = {key: value for key, value in self.services[name]["environment"].items() if value is not None}
        # Those that come from the user hold real addresses already.
        moved = {key: self.here(value) if re.match("PREFECT_|HF_HOME", key) else value for key, value in own.items()}
        container = {"PATH": self.path, "HOME": str(self.folder / "home" / "nra"), "HF_HUB_DISABLE_XET": "1"}
        # Its PYTHONPATH also finds a checkout that is not the installed one.
        container |= QUICK_START
        return container | dict(pair.split("=") for pair in image.split()) | moved

    def execute(self, name, command, **env):
        options = {"env": self.environment(name) | env, "cwd": self.folder / "app"}
        return subprocess.run([self.here(word) for word in command], capture_output=True, text=True, **options)

    def up(self, name, command=None, **options):
        self.logs.append(self.folder / f"{name}-{len(self.logs)}.log")
        command = command or [self.here(word) for word in self.services[name]["command"]]
        options = {"env": self.environment(name), "cwd": self.folder / "app"} | options
        process = self.enter_context(Started(command, self.logs[-1], **options))
        # Each health check starts a process, so it is not tried before the port is open.
        process.until(lambda: is_listening(self.ports[PORTS[name]]), f"{name} to listen")
        check = self.services[name]["healthcheck"]["test"][1:]
        process.until(lambda: self.execute(name, check).returncode == 0, f"{name} to be healthy")
        return process

    def up_database(self):
        """What the image's entry point does with the service's variables."""
        settings = self.environment("database")
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        options = {"env": settings, "cwd": folder} | ({"user": "nobody"} if os.geteuid() == 0 else {})
        if "user" in options:
            shutil.chown(folder, "nobody")
        (folder / "password").write_text(settings["POSTGRES_PASSWORD"])
        login = ["--username", settings["POSTGRES_USER"]]
        initdb = ["initdb", "data", *login, "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "-E", "UTF8"]
        subprocess.run(initdb, check=True, capture_output=True, **options)
        server = ["postgres", "-D", "data", "-h", "127.0.0.1", "-p", self.ports["5432"], "-k", "", "-F"]
        process = self.up("database", server, **options).process
        self.callback(lambda: (process.send_signal(signal.SIGINT), process.wait()))
        self.database("createdb")

    def database(self, program):
        settings = self.environment("database")
        command = [program, "-h", "database", "-p", "5432", "-U", settings["POSTGRES_USER"], settings["POSTGRES_DB"]]
        done = self.execute("database", command, PGPASSWORD=settings["POSTGRES_PASSWORD"])
        assert done.returncode == 0, done.stderr
        return done.stdout


def test_the_services_build_and_publish_through_a_restart_of_the_server(tmp_path, shards, monkeypatch):
    Project(tmp_path / "app").manifest(
        "mine", source=shards.source, run={"workers": 1}, publish={"to": f"hf://datasets/{USER}/mine"}
    )
    (tmp_path / "app" / "work").mkdir()
    (tmp_path / "home" / "nra").mkdir(parents=True)
    with HubStandIn(tmp_path / "hub") as hub, notified() as hook:
        settings = {"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITE_TOKEN, "NRA_NOTIFY_URL": hook.url}
        with Stack(tmp_path, services(NRA_ENCRYPTION_KEY=KEY, NRA_AUDIT_CRON="none", **settings)) as stack:
            stack.up_database()
            server = stack.up("server")
            pipeline = stack.up("pipeline")
            url = stack.environment("pipeline")["PREFECT_API_URL"]
            password = stack.execute("server", ["cat", "/app/login/password"]).stdout.strip()
            api = Api(url, auth=tuple(password.split(":")))
            assert Api(url).client.post("/deployments/filter").status_code == 401
            assert "<html" in api.client.get(url.removesuffix("api"), follow_redirects=True).text
            wrong = stack.execute("pipeline", ["nra-pipeline", "audit"], PREFECT_API_AUTH_STRING="admin:guess")
            assert (wrong.returncode, "PREFECT_API_AUTH_STRING" in wrong.stderr) == (2, True)

            gate = Gate(shards, "05.tar")
            queued = stack.execute("pipeline", ["prefect", "deployment", "run", "build-mine"])
            assert queued.returncode == 0, queued.stdout + queued.stderr
            pipeline.until(lambda: gate.arrivals, "the middle of the build")
            server.kill()
            gate.opened.set()
            stack.up("server")
            (run,) = api.runs("build-mine")
            assert api.ended(run["id"])["name"] == "Completed", pipeline.output
            stored = stack.database("pg_dump")

        assert "build-mine" in stored
        everything = stored + "".join(log.read_text() for log in stack.logs)
        for secret in (KEY, WRITE_TOKEN, "secret-part", password.split(":")[1], SECRETS["POSTGRES_PASSWORD"]):
            assert secret not in everything
        assert hook.calls == []
        hub.patch(monkeypatch)
        with nra_writer.open(f"hf://datasets/{USER}/mine/mine.enc.nra", key=KEY) as archive:
            assert len(archive) == 240
