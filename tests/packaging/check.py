"""Installs the project away from its checkout, from a wheel and from a git URL, and uses each as a user would.

It needs a package index and the Hub, so `.ci/run` calls it and `make test` does not.
"""

import hashlib
import json
import signal
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

from nra_writer.net import telemetry
from tests.support.browser import viewing
from tests.support.docs import PROJECT
from tests.support.hub import HubStandIn
from tests.support.hub_datasets import SAMPLES, fill_hub
from tests.support.made_data import write_data
from tests.support.running import Project, free_port

UV = Path(sys.executable).with_name("uv")
PACKAGES = {"nra_reader", "nra_writer", "nra_flows"}


def call(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def new_environment(folder):
    """Its Python, and the command that installs into it."""
    call(UV, "venv", "--quiet", "--python", sys.executable, folder)
    return folder / "bin/python", [UV, "pip", "install", "--quiet", "--python", folder / "bin/python"]


def installed_files(venv):
    (packages,) = venv.glob("lib/*/site-packages")
    files = [path for name in PACKAGES for path in (packages / name).rglob("*") if path.is_file()]
    return {
        path.relative_to(packages): hashlib.sha256(path.read_bytes()).digest()
        for path in files
        if path.suffix != ".pyc"
    }


def check_source_archive(path):
    with tarfile.open(path) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    known = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=PROJECT).split("\0")
    ignored = names - {*known, "PKG-INFO"}
    assert not ignored, sorted(ignored)[:10]


def check_contents(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    shipped = {
        f"nra_writer/manifest/shipped/{path.relative_to(PROJECT / 'manifests')}"
        for path in PROJECT.glob("manifests/**/*.*")
    }
    missing = (shipped | {f"{name}/py.typed" for name in PACKAGES}) - names
    assert not missing, missing
    assert any(name.endswith("licenses/LICENSE") for name in names)
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == PACKAGES
    (metadata,) = (name for name in names if name.endswith("/METADATA"))
    assert b"Requires-Dist: nra" not in zipfile.ZipFile(wheel).read(metadata)


def check_shipped_manifests(program, user, folder):
    """Build each shipped manifest from the Hub's stand-in. The user's `serve` runs, so no build starts a server."""
    with HubStandIn(folder / "hub") as hub:
        manifests = fill_hub(hub, write_data(folder / "data"), folder / "manifests")
        assert manifests.keys() == {path.stem for path in PROJECT.glob("manifests/*.yaml")}

        def build(name):
            places = ["--to", folder / "published" / name, "--work", folder / "work"]
            command = [program, "build", manifests[name], *places, "--workers", 1, "--json"]
            result = json.loads(call(*command, cwd=user.folder, env=user.environment(**hub.env)))
            assert (result["status"], result["rejected"]) == ("published", 0), result
            assert result["samples"] == (SAMPLES[name] or result["samples"]) > 0, result

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(build, manifests))


def check_use(venv, folder):
    user = Project(folder, NRA_KEY_DIR=folder / "keys", NRA_ENCRYPTION_KEY=None, PYTHONPATH=None)
    program, options = venv / "bin/nra-pipeline", {"cwd": folder, "env": user.environment()}
    call(program, "keygen", **options)
    with user.start("serve", "--port", free_port(), program=program) as serve:
        api = serve.api()
        expected = {f"build-{path.stem}" for path in PROJECT.glob("manifests/*.yaml")} | {"audit"}
        expected |= {f"release-{path.stem}" for path in PROJECT.glob("manifests/releases/*.yaml")}
        assert api.deployments().keys() == expected, serve.output
        served = api.queue("build-synthetic", limit=50)
        assert json.loads(call(program, "build", "gpt2-weights", "--json", **options))["status"] == "published"
        assert api.ended(served)["type"] == "COMPLETED", serve.output
        check_shipped_manifests(program, user, folder / "stand-in")
    call(program, "report", "published/synthetic-first50.enc.nra", "-o", "report.html", **options)
    with viewing([program, "view", "published/synthetic-first50.enc.nra", "--no-browser"], **options) as viewer:
        for file in PROJECT.glob("nra_writer/viewer/page/*"):
            with urlopen(viewer.url + file.name.removesuffix("index.html")) as served:
                assert served.read() == file.read_bytes()
    assert (folder / "published/gpt2-weights.enc.nra").stat().st_size > 400_000_000


def main():
    telemetry.turn_off()
    # A background job ignores Ctrl-C, and so would the commands that this check stops with it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        # By way of a source archive, so that one is checked too.
        call(UV, "build", "--quiet", "--out-dir", top / "dist", PROJECT)
        check_source_archive(*top.glob("dist/*.tar.gz"))
        (wheel,) = top.glob("dist/*.whl")
        check_contents(wheel)
        _, install = new_environment(top / "venv")
        # A user has no lock, so the wheel's own list of dependencies must be enough, with no compiler.
        call(*install, "--only-binary", ":all:", wheel)
        from_wheel = installed_files(top / "venv")
        check_use(top / "venv", top / "user")
        call(*install, "--no-deps", "--reinstall", f"git+{PROJECT.as_uri()}")
        assert installed_files(top / "venv") == from_wheel, "The last commit installs other files than this tree does."
        call(
            top / "venv/bin/nra-pipeline",
            "verify",
            "published/gpt2-weights.enc.nra",
            "--key",
            "keys/default.key",
            cwd=top / "user",
        )
    print("The wheel works with no lock, and a git URL installs the same files.")


if __name__ == "__main__":
    main()
