"""The README's own lines, in fresh shells with an empty home folder, and what follows. The tests run in order."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import nra_writer
from tests.support.commands import NRA_PIPELINE, QUICK_START
from tests.support.docs import PROJECT
from tests.support.hub import USER, WRITE_TOKEN, HubStandIn
from tests.support.hub_datasets import FOOD101, fill_hub
from tests.support.running import Started, free_port, notified

REPO = f"{USER}/archives"


def readme_lines():
    section = (PROJECT / "README.md").read_text().split("## Run it on a schedule")[1].split("\n## ")[0]
    return [block.replace("you/archives", REPO) for block in re.findall(r"```sh\n(.*?)```", section, re.DOTALL)]


def installed_copy(folder):
    """The project's folder after `make install`. Its environment only points at ours, so that make cannot change it."""
    for name in ("manifests", "requirements"):
        shutil.copytree(PROJECT / name, folder / name)
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(PROJECT / name, folder)
    (programs := folder / ".venv" / "bin").mkdir(parents=True)
    for name in ("nra-pipeline", "activate"):
        (programs / name).symlink_to(Path(NRA_PIPELINE).with_name(name))
    (programs / "uv").touch()
    (folder / ".venv" / ".runtime").touch()
    return folder


@pytest.fixture(scope="module")
def world(tmp_path_factory, made_data):
    top = tmp_path_factory.mktemp("fresh")
    folder, home, own = installed_copy(top / "project"), top / "home", top / "manifests"
    home.mkdir()
    with HubStandIn(top / "hub", xet=True) as hub, notified() as hook:
        food = fill_hub(hub, made_data, own, names=["food101"])["food101"]
        food.write_text(food.read_text() + yaml.safe_dump({"schedule": {"cron": "* * * * *", "active": False}}))
        # It needs no source, so it would commit if its hour came during the test.
        (own / "synthetic.yaml").write_text("extends: synthetic\nschedule: null\n")
        (own / "releases").mkdir()
        (own / "releases" / "food.yaml").write_text("name: food\narchives: [{manifest: food101, plain_copy: true}]\n")
        environment = {
            "HOME": str(home),
            "PATH": os.defpath,
            "HF_TOKEN": WRITE_TOKEN,
            "NRA_NOTIFY_URL": hook.url,
            # The rest is only for the test: the stand-in, the sample's counts, a free port, no telemetry, speed.
            "HF_ENDPOINT": hub.url,
            "HF_XET_TELEMETRY_ENABLED": "0",
            "NRA_MANIFESTS": str(own),
            "PREFECT_SERVER_API_PORT": str(free_port()),
            "DO_NOT_TRACK": "1",
            **QUICK_START,
        }
        outputs = []

        def shell(lines):
            done = subprocess.run(["bash", "-ec", lines], cwd=folder, env=environment, capture_output=True, text=True)
            outputs.append(done.stdout + done.stderr)
            assert done.returncode == 0, outputs[-1]
            return done.stdout

        with Started(["bash", "-ec", readme_lines()[0]], top / "serve.log", cwd=folder, env=environment) as serve:
            yield SimpleNamespace(hub=hub, home=home, serve=serve, api=serve.api(), shell=shell, outputs=outputs)


def key_of(world):
    (path,) = world.home.rglob("*.key")
    return path


def test_the_literal_command_builds_and_publishes_food101(world, made_data, monkeypatch):
    assert "prefect deployment run build-food101\n" in readme_lines()[1]
    assert f"hf://datasets/{REPO}" in world.serve.output
    assert f"Hub account: {USER}" in world.serve.output
    assert "Missing" not in world.serve.output
    assert "<html" in world.api.client.get(world.api.url.removesuffix("api"), follow_redirects=True).text
    schedules = {name: [one["active"] for one in found["schedules"]] for name, found in world.api.deployments().items()}
    assert (schedules["build-wikitext"], schedules["build-pocket-rocket"]) == ([True], [False])

    world.shell(readme_lines()[1])

    (run,) = world.api.runs("build-food101")
    assert world.api.ended(run["id"])["name"] == "Completed", world.serve.output
    assert world.hub.repo(REPO).private
    assert world.hub.seen("shard")
    world.hub.patch(monkeypatch)
    with nra_writer.open(f"hf://datasets/{REPO}/food-101.enc.nra", key=key_of(world)) as archive:
        streamed = sorted(sample["image"] for sample in archive)
    assert streamed == sorted(path.read_bytes() for path in (made_data / "food101").rglob("*.jpg"))


def test_after_a_build_and_a_release_a_schedule_fires_and_commits_nothing(world):
    watched = world.shell(". .venv/bin/activate; prefect deployment run --watch release-food -p tag=v1")
    assert "finished successfully" in watched
    assert {"food-101.enc.nra", "food-101.nra"} < set(world.hub.files(REPO, "v1"))
    # The source's branch moves, but none of its data does.
    world.hub.commit(FOOD101, {"NOTES.md": b"Nothing new."})
    head = world.hub.head(REPO)
    world.hub.requests.clear()

    food = world.api.deployments()["build-food101"]
    world.api.call("PATCH", f"/deployments/{food['id']}/schedules/{food['schedules'][0]['id']}", active=True)
    fired = lambda: [run for run in world.api.runs("build-food101") if run["auto_scheduled"]]  # noqa: E731
    state = world.api.ended(world.serve.until(fired, "the schedule to fire")[0]["id"])

    assert (state["type"], state["name"]) == ("COMPLETED", "Unchanged")
    assert "Nothing was pushed to the Hub" in state["message"]
    assert world.hub.head(REPO) == head
    assert world.hub.seen("tree")
    assert world.hub.seen("commit") == world.hub.seen("upload") == []
    # Only the published archive's index, for its labels, and the first table's footer, for its columns.
    assert len({one.path for one in world.hub.requests if one.method == "GET" and one.path.endswith(".parquet")}) <= 1
    assert all(one.status == 206 and one.sent <= 1 << 17 for one in world.hub.seen("download"))


def test_no_key_or_token_is_in_prefects_files_the_logs_or_the_repo(world):
    # A failure too, since that is when most gets printed.
    assert world.api.ended(world.api.queue("build-wikitext"))["type"] == "FAILED"
    world.serve.kill()
    kept = [path for path in (world.home / ".prefect").rglob("*") if path.is_file() and "ui" not in path.parts]
    haystacks = {str(path): path.read_bytes() for path in kept}
    assert any(b"build-wikitext" in content for name, content in haystacks.items() if "prefect.db" in name)
    haystacks |= {"logs": "".join([world.serve.output, *world.outputs]).encode(), **world.hub.files(REPO)}
    key = key_of(world).read_text().strip()
    for secret in (key.encode(), bytes.fromhex(key), WRITE_TOKEN.encode(), b"secret-part"):
        assert [name for name, content in haystacks.items() if secret in content] == []
