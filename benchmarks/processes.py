"""This module starts what is measured: whole commands, and jobs in a contender's own environment."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.contenders import S3_REGION, Cannot
from benchmarks.results import Figures
from nra_writer.net import telemetry

ROOT = Path(__file__).parents[1]
_USER_PREFIXES = ("NRA_", "PREFECT_", "AWS_", "HF_", "LITDATA_", "LIGHTNING_", "LANCE_", "WDS_", "MOSAICML_", "S3_")


class Failed(Exception):
    """A measurement raises this when it gives no figure. The run goes on."""


def isolate(scratch: Path, *, keep_python_path: bool) -> None:
    """Hide the user's keys, logins, servers and proxies from every later process, and turn off update checks.

    `keep_python_path` keeps PYTHONPATH, which the tests use for a quicker start. Only a tiny run may keep it, since its
    figures mean nothing.
    """
    python_path = [str(folder) for folder in (ROOT, ROOT / "reader", ROOT / "flows")]
    if keep_python_path and os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    for name in list(os.environ):
        if name.startswith(_USER_PREFIXES) or name.lower().endswith("_proxy"):
            del os.environ[name]
    telemetry.turn_off()
    os.environ.update(
        NRA_ENCRYPTION_KEY=bytes(range(32)).hex(),
        NRA_KEY_DIR=str(scratch / "keys"),
        PREFECT_HOME=str(scratch / "prefect"),
        # These two settings only shorten the start of Prefect's server, which is not timed.
        PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false",
        PREFECT_SERVER_UI_ENABLED="false",
        HF_HOME=str(scratch / "hf"),
        HF_HUB_OFFLINE="1",
        OTEL_SDK_DISABLED="true",
        LITDATA_DISABLE_VERSION_CHECK="1",
        LITDATA_CACHE_DIR=str(scratch / "temporary" / "litdata"),
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_REGION=S3_REGION,
        PYTHONPATH=os.pathsep.join(python_path),
    )


def timed(command: list[Any], folder: Path) -> tuple[Figures, str]:
    """Run a command, and return its time and memory, and what it printed. It runs in `folder`, away from any .env."""
    with tempfile.NamedTemporaryFile("r") as report:
        launcher = [sys.executable, "-I", "-S", ROOT / "benchmarks" / "launcher.py", report.name]
        done = subprocess.run(
            list(map(str, launcher + command)), cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        if done.returncode:
            raise Failed(f"ended with status {done.returncode}: {' '.join(done.stderr.split())[-200:]}")
        values = map(float, report.read().split())
        figures = dict(zip(("seconds", "cpu_seconds", "memory_bytes"), values, strict=True))
    return figures, done.stdout


class Contender:
    """A Contender is a process that imports one module of benchmarks.contenders, and forks for each job."""

    def __init__(self, python: Path, module: str, temporary: Path, log: Path) -> None:
        # PyTorch's workers hang if the path of their socket, which lies in TMPDIR, is past 107 bytes.
        self._links = tempfile.TemporaryDirectory(dir="/tmp")
        short_path = Path(self._links.name, "link")
        short_path.symlink_to(temporary)
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.contenders", module],
                cwd=temporary.parent,
                env=os.environ | {"TMPDIR": str(short_path)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
            )

    def run(self, job: str, limit: int, arguments: dict[str, Any]) -> Figures:
        """Run a job for at most `limit` seconds, and return its figures. Raise Cannot or Failed if it has none."""
        with suppress(BrokenPipeError):
            request = json.dumps({"job": job, "limit": limit, "arguments": arguments}, default=str)
            print(request, file=self._process.stdin, flush=True)
        reply = json.loads(self._process.stdout.readline() or '{"failed": "its process has ended"}')
        if "cannot" in reply:
            raise Cannot(reply["cannot"])
        if "failed" in reply:
            raise Failed(reply["failed"])
        return reply

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.stdout.close()
        self._process.wait()
        self._links.cleanup()
