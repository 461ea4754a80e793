"""One server with a password: `serve` after an upgrade, then a work pool, users' flows and an automation. In order."""

import re
import shlex
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

import nra_reader
from nra_reader.format.keys import load_key
from tests.conftest import TEST_KEY
from tests.support.docs import PROJECT, snippets
from tests.support.hub import USER, WRITE_TOKEN, HubStandIn
from tests.support.hub_datasets import SAMPLES, fill_hub
from tests.support.running import PREFECT, Api, Project, free_port, notified, wait_for

pytestmark = pytest.mark.slow

PASSWORD = "team:open-sesame"
REPO = f"{USER}/archives"
PAGE = (PROJECT / "docs/operations.md").read_text()


def steps(language):
    """The blocks in the page's numbered steps."""
    blocks = re.findall(rf"^   ```{language}\n(.*?)^   ```", PAGE, re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block).replace("you/", f"{USER}/") for block in blocks]


def finish(project, program, *arguments, **env):
    with project.start(*arguments, program=Path(sys.executable).with_name(program), **env) as command:
        assert command.process.wait() == 0, command.output
    return command.output


@pytest.fixture(scope="module")
def team(tmp_path_factory, migrated, made_data):
    top, port = tmp_path_factory.mktemp("team"), free_port()
    home = migrated(Project(top / "server", PREFECT_SERVER_API_AUTH_STRING=PASSWORD))
    api = Api(f"http://127.0.0.1:{port}/api", tuple(PASSWORD.split(":")))
    with (
        home.start("server", "start", "--no-ui", "--port", port, program=PREFECT) as server,
        HubStandIn(top / "hub", xet=True) as hub,
    ):
        project = Project(top / "project", **hub.env, PREFECT_API_URL=api.url, PREFECT_API_AUTH_STRING=PASSWORD)
        project.env |= {"NRA_ENCRYPTION_KEY": None, "NRA_KEY_DIR": top / "keys", "PREFECT_PLUGINS_ENABLED": "true"}
        fill_hub(hub, made_data, project.folder / "manifests", ["food101", "wikitext", "minds14"])
        (project.folder / "flows").mkdir()
        (project.folder / "flows/__init__.py").touch()
        server.until(api.is_up, "the server")
        yield SimpleNamespace(api=api, hub=hub, project=project, home=home, top=top)


def events(api, outcome, **payload):
    """Wait for an event of this outcome whose payload has these values, and return all such events.

    The server stores events late and in batches, so an earlier event of the same outcome may be there alone.
    """
    query = {"event": {"name": [f"nra-pipeline.{outcome}"]}, "order": "ASC"}

    def matching():
        stored = api.call("POST", "/events/filter", filter=query)["events"]
        return [event for event in stored if payload.items() <= event["payload"].items()]

    return wait_for(matching, f"an event: {outcome} {payload}")


def as_the_last_release_stored_it(api, name):
    """The slug is what that release made of this cron line."""
    yearly = {"schedule": {"cron": "0 0 1 1 *", "timezone": "UTC"}, "active": False, "slug": "manifest-a7391220"}
    return api.call(
        "POST",
        "/deployments/",
        flow_id=api.call("POST", "/flows/", name="build")["id"],
        name=f"build-{name}",
        entrypoint="flows.build.build",
        parameters={"manifest": name},
        tags=["nra-pipeline"],
        version="1.0.0",
        schedules=[yearly],
    )


def test_serve_takes_over_old_deployments_and_the_page_leads_to_a_public_release(team, monkeypatch):
    api, project = team.api, team.project
    (project.folder / "flows/mine.py").write_text("def shout(row): return {'text': row['text'].upper()}")
    (project.folder / "rows.jsonl").write_text('{"text": "quiet"}\n')
    own = {"source": {"path": "../rows.jsonl"}, "transform": "flows.mine:shout", "python_path": [".."]}
    project.manifest("old", **own, schedule={"cron": "0 0 1 1 *"}, publish={"to": "../kept"})
    # Its owner had paused the schedule.
    old = as_the_last_release_stored_it(api, "old")
    queued = api.queue("build-old", workers=1)

    (project.folder / "manifests/releases").mkdir()
    (project.folder / "manifests/releases/weekly.yaml").write_text(*steps("yaml"))
    *before, serve, now = (shlex.split(line) for block in steps("sh") for line in block.splitlines())
    said = "".join(finish(project, *line) for line in before)
    assert re.search(r"Would release weekly as \d{4}-\d\d-\d\d ", said)
    with project.start(*serve[1:], PREFECT_RUNNER_POLL_FREQUENCY=1) as serving:
        serving.says("Ready")
        assert "release-weekly: 0 5 * * 1 (UTC)" in serving.output
        finish(project, *now)
        assert api.ended(queued)["name"] == "Completed", serving.output

    new = api.deployments()["build-old"]
    assert (new["id"], new["entrypoint"]) == (old["id"], "nra_flows.build.build")
    assert [(one["id"], one["active"]) for one in new["schedules"]] == [(old["schedules"][0]["id"], False)]
    key = team.top / "keys/default.key"
    assert nra_reader.open(project.folder / "kept/old.enc.nra", key=key)[0]["text"] == "QUIET"
    repo = team.hub.repo(f"{USER}/benchmarks")
    (tag,) = repo.tags
    team.hub.patch(monkeypatch, token=None)
    assert len(nra_reader.open(f"hf://datasets/{repo.id}@{tag}/wikitext.nra")) == SAMPLES["wikitext"]
    assert events(api, "published", tag=tag)


def test_a_users_own_flows_folder_calls_ours_and_an_automation_tells_of_damage(team):
    api, project = team.api, team.project
    nightly, automation = snippets("operations.md", "python")
    (project.folder / "flows/nightly.py").write_text(nightly)
    (project.folder / "flows/notices.py").write_text(automation)
    program = """
        import pathlib, pytest, nra_reader, flows.notices
        from flows.nightly import audit, build, flow, nightly
        from prefect.blocks.system import Secret

        Secret(value=sys.argv[1]).save("archive-key")
        Secret(value=sys.argv[2]).save("hub-token")
        assert "Published" in nightly()
        assert "is up to date" in nightly()
        (archive,) = pathlib.Path("trial").glob("*.nra")
        archive.write_bytes(archive.read_bytes()[:-1])

        @flow
        def careful():
            with pytest.raises(nra_reader.NraError, match="1 problem"):
                audit("trial")
            with pytest.raises(nra_reader.UsageError, match="no manifest named"):
                build("misspelt")

        careful()
    """
    with notified() as chat:
        finish(
            project, "python", "-c", "import sys" + textwrap.dedent(program), TEST_KEY, WRITE_TOKEN, CHAT_URL=chat.url
        )
        wait_for(lambda: len(chat.calls) >= 2, "the notices", lambda: chat.calls)
    damage, failure = sorted(call["text"] for call in chat.calls)
    assert re.match(r"(?s)audit: Audited 1 archive .*synthetic-first100\.enc\.nra has", damage)
    assert failure.startswith("build misspelt: There is no manifest named")
    (unchanged,) = events(api, "unchanged")
    assert unchanged["resource"]["prefect.resource.id"] == "nra-pipeline.build.synthetic"
    assert (unchanged["payload"]["samples"], Path(unchanged["payload"]["archive"]).parent.name) == (100, "trial")
    assert [len(events(api, outcome)) for outcome in ("checked", "damage-found", "failed")] == [1, 1, 1]
    subflows = [run for run in api.runs() if run["parent_task_run_id"]]
    assert [run["state_name"] for run in subflows] == ["Completed", "Completed", "Unchanged", "AuditFailed", "Failed"]


def test_a_process_worker_builds_food101_with_secrets_from_blocks(team, monkeypatch):
    api, project = team.api, team.project
    start, deploy, run = (
        shlex.split(line, comments=True)
        for line in re.findall(r"^\$ (.*)", PAGE.split("## A work pool")[1], re.MULTILINE)[:3]
    )
    # It starts elsewhere, and has neither the key nor the token.
    machine = Project(team.top / "worker", **project.env | {"HF_TOKEN": None, "NRA_KEY_DIR": team.top / "no-keys"})
    with machine.start(*start[1:], program=PREFECT, PREFECT_WORKER_QUERY_SECONDS=1) as worker:
        worker.until(lambda: api.call("POST", "/work_pools/filter"), "its pool")
        served = api.deployments()
        said = project.run(*deploy[1:], NRA_PUBLISH_TO=f"hf://datasets/{REPO}", NRA_AUDIT_CRON="0 0 1 1 *").stdout
        assert "build-food101: 0 3 * * 0 (UTC)" in said
        deployed = api.deployments()
        for one in deployed.values():
            for schedule in one["schedules"]:
                # So that none comes due during the test.
                api.call("PATCH", f"/deployments/{one['id']}/schedules/{schedule['id']}", active=False)
        assert {name: (one["id"], one["parameters"], len(one["schedules"])) for name, one in deployed.items()} == {
            name: (one["id"], one["parameters"], len(one["schedules"])) for name, one in served.items()
        }
        assert {one["work_pool_name"] for one in deployed.values()} == {"archives"}
        assert run == ["prefect", "deployment", "run", "build-food101"]
        finish(project, *run)
        assert api.ended(api.runs("build-food101")[0]["id"])["name"] == "Completed", worker.output

        # A key that the user's own deployed flow made could be lost with the worker.
        own = {"entrypoint": "flows.nightly.nightly", "job_variables": {"working_dir": str(project.folder)}}
        flow_id = api.call("POST", "/flows/", name="nightly")["id"]
        api.call("POST", "/deployments/", flow_id=flow_id, name="own", work_pool_name="archives", **own)
        assert "There is no encryption key" in api.ended(api.queue("own"))["message"], worker.output

    team.hub.patch(monkeypatch)
    with nra_reader.open(f"hf://datasets/{REPO}/food-101.enc.nra", key=TEST_KEY) as archive:
        assert (len(archive), archive.info.key_fingerprint) == (SAMPLES["food101"], load_key(TEST_KEY).fingerprint)
    assert (project.folder / "work/food101").is_dir()
    stored = [path.read_bytes() for path in (team.home.folder / "prefect").glob("prefect.db*")]
    everything = b"".join([*stored, worker.output.encode(), said.encode()])
    assert b"prefect.blocks.secret.hub-token" in everything
    assert [secret for secret in (TEST_KEY, WRITE_TOKEN) if secret.encode() in everything] == []


def test_deploy_says_what_is_wrong_and_repeats_no_secret(team):
    for arguments, env, complaint in (
        (["--pool", "archives"], {"PREFECT_API_URL": None}, "Set PREFECT_API_URL"),
        (["--pool", "archives"], {"PREFECT_API_AUTH_STRING": None}, "refused the password"),
        (["--pool", "archive"], {}, "it has: archives"),
        (["--pool", "archives", "--secret", "HF_TOKEN=lost"], {}, "no Secret block of the name given for HF_TOKEN"),
        (["--pool", "archives", "--secret", f"NRA_ENCRYPTION_KEY={TEST_KEY}"], {}, "never the secret itself"),
    ):
        said = team.project.run("deploy", *arguments, status=2, **env).stderr
        assert (complaint in said, TEST_KEY in said) == (True, False), said


def test_serve_leaves_a_pools_deployments_alone(team):
    before = team.api.deployments()
    team.project.manifest("new", source={"path": "../rows.jsonl"})
    with team.project.start("serve") as serving:
        serving.says("Ready")
    assert "build-food101 is left to the work pool archives" in serving.output
    assert re.search(r"Deployments: +build-new\n", serving.output)
    after = team.api.deployments()
    assert all(after[name]["schedules"] == one["schedules"] for name, one in before.items())


def test_deploying_again_on_a_server_without_a_password_keeps_what_was_set_there(project, server):
    template = {"job_configuration": {"env": "{{ env }}", "image": "{{ image }}"}}
    template["variables"] = {"type": "object", "properties": {"env": {"type": "object"}, "image": {"type": "string"}}}
    server.call("POST", "/work_pools/", name="boxes", type="docker", base_job_template=template)
    try:
        project.run("deploy", "--pool", "boxes", NRA_WORK="/scratch")
        theirs = {"image": "mine", "env": {"NRA_WORK": "/scratch", "TZ": "UTC"}}
        server.call("PATCH", f"/deployments/{server.deployments()['audit']['id']}", job_variables=theirs)
        project.manifest("misspelt", sorce={})
        assert "misspelt.yaml" in project.run("deploy", "--pool", "boxes", status=1, NRA_MANIFESTS="more").stdout
        wanted = {"image": "mine", "env": {"NRA_MANIFESTS": "more", "TZ": "UTC"}}
        assert server.deployments()["audit"]["job_variables"] == wanted
    finally:
        for deployment in server.deployments().values():
            if deployment["work_pool_name"]:
                server.call("DELETE", f"/deployments/{deployment['id']}")
