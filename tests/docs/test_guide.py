"""Follows docs/guide.md as a new user does: in one folder, with an empty home folder. The tests run in order.

A block whose first line names a file is saved. An `sh` block is run. It runs in the background if it says
`# keeps running`, and must fail if it says `# refused`. Each line of a `text` block must be in what the last `sh` block
printed.
"""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import nra_reader
from tests.support.docs import blocks
from tests.support.hub import USER, WRITE_TOKEN, HubStandIn
from tests.support.running import Started, free_port

pytest.importorskip("torch")


class NewUser:
    """Carries out the guide's blocks, and keeps the servers that they start."""

    def __init__(self, home, servers):
        self.folder = home / "nra-guide"
        self.folder.mkdir()
        self.key_file = home / ".config/nra-pipeline/keys/default.key"
        self.followed = set()
        self._servers = servers
        self._web_port = str(free_port())
        self._environment = {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            # The rest is only for the test.
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "PYTHONUNBUFFERED": "1",
            "PREFECT_SERVER_API_PORT": str(free_port()),
            "PREFECT_SERVER_UI_ENABLED": "false",
            "PREFECT_RUNNER_POLL_FREQUENCY": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "HF_ENDPOINT": "http://127.0.0.1:1",
        }

    def follow(self, *headings, replace=None, env=None):
        """Carry out the blocks under these headings, filling in the placeholders in `replace`. Return the output."""
        self.followed.update(headings)
        outputs = []
        for block in blocks("guide.md"):
            if block.heading not in headings:
                continue
            text = block.text.replace("8000", self._web_port)
            for placeholder, value in (replace or {}).items():
                text = text.replace(placeholder, value)

            if block.language == "text":
                for line in text.splitlines():
                    assert line in outputs[-1]
            elif block.language == "sh":
                outputs.append(self.shell(text, env))
            else:
                name = re.match(r"# (\S+)\n", text)[1]
                (self.folder / name).write_text(text)
        return "".join(outputs)

    def shell(self, lines, env=None):
        """Run lines in a fresh shell. Return their output, or for a server its output until it is ready."""
        command = ["bash", "-ec", lines]
        options = {"cwd": self.folder, "env": self._environment | (env or {})}
        if "# keeps running" in lines:
            log = self.folder.parent / f"{lines.split()[0]}.log"
            server = self._servers.enter_context(Started(command, log, **options))
            server.says("Running on|Ready")
            return server.output
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
        output = done.stdout + done.stderr
        assert done.returncode == int("# refused" in lines), output
        return output

    def open(self, path):
        return nra_reader.open(self.folder / path, key=self.key_file)


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    with ExitStack() as servers:
        yield NewUser(tmp_path_factory.mktemp("home"), servers)


def test_a_first_archive(user):
    output = user.follow("Pack a folder", "Look inside", "The encryption key")
    assert f"Made the key {user.key_file}" in output


def test_your_own_data(user):
    user.follow("Ask how it would be read", "When `pack` asks you to choose", "Samples that a program makes")
    assert set(user.open("pairs.nra")[0]) == {"__key__", "hr", "lr"}
    assert user.open("stated.nra").column("small") == user.open("pairs.nra").column("lr")
    assert user.open("vectors.nra")[7]["vector"].tolist() == [7] * 8


def test_training_resumes_after_a_stop(user):
    user.follow("3. Training")
    script = (user.folder / "train.py").read_text()
    # An epoch has 8 steps, so a stop in the 12th leaves 13 of the 24 to do.
    counted = script.replace(
        "optimizer.step()", "optimizer.step(); print('step'); assert next(steps) != int(sys.argv[2])"
    )
    (user.folder / "stopped.py").write_text("steps = iter(range(1, 100))\n" + counted)
    output = user.shell("python stopped.py photos.nra 12 >/dev/null 2>&1 || python stopped.py photos.nra 0")
    assert output == "Resuming in epoch 1\n" + "step\n" * 13 + "30 of 30 right\n"


def test_publishing_to_a_folder_and_training_from_its_url(user):
    assert "30 of 30 right" in user.follow("To a folder", "Read it from a URL")
    assert {"photos.enc.nra", "catalogue.json", "README.md"} <= set(os.listdir(user.folder / "published"))


def test_publishing_to_the_hub(user, tmp_path):
    with HubStandIn(tmp_path) as hub:
        without_token = hub.env | {"HF_TOKEN": ""}
        output = user.follow("To the Hub", replace={"hf_...": WRITE_TOKEN, "/you/": f"/{USER}/"}, env=without_token)
        assert hub.repo(f"{USER}/archives").private
    assert "30 of 30 right" in output


def test_publishing_to_a_bucket(user, bucket):
    credentials = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    output = user.follow("To a bucket", replace={"s3://your-bucket": bucket.address}, env=credentials)
    assert "archives/photos.enc.nra" in bucket.listing()
    assert "30 of 30 right" in output


def test_a_build_and_a_release(user):
    user.follow("Build from a manifest", "Release a fixed version")
    assert "Noisy squares" in (user.folder / "published/README.md").read_text()
    assert len(user.open("published/v1/photos.enc.nra")) == 150


def test_a_schedule(user):
    user.follow("5. A schedule")
    assert len(user.open("published/photos.enc.nra")) == 149
    assert len(user.open("published/v1/photos.enc.nra")) == 150


def test_no_step_was_passed_over(user):
    # Installing needs a package index, and the step with a bucket is skipped where SeaweedFS is missing.
    assert {block.heading for block in blocks("guide.md")} - user.followed <= {"Install", "To a bucket"}
