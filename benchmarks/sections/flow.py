"""This section measures what Prefect adds to a build."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path

import httpx

from benchmarks.bench import Bench
from benchmarks.processes import Failed
from benchmarks.results import Column, Figures
from benchmarks.sections.packing import described

PACK = "nra-pipeline pack"
BUILD = "nra-pipeline build"
# This script runs the server that `serve` starts, without the deployments. Commands with the same PREFECT_HOME find it.
_SERVER = """
import sys
from prefect.settings import get_current_settings
from nra_flows.runtime.server import lasting_server
with lasting_server(0) as server:
    print(server.url, get_current_settings().api.auth_string.get_secret_value(), flush=True)
    sys.stdin.read()
"""
# `pack` has no such tasks, so their time is taken off the build's.
_SET_ASIDE = ("verify", "publish")


def against_pack(bench: Bench) -> None:
    """Time `build` beside `pack` on the same photos."""
    source = bench.corpus(bench.sizes.many_photos)
    columns = {"seconds": Column("Whole command, seconds"), "net": Column("Less verifying and publishing, seconds")}
    title = f"The flow against `pack`, on {described(bench.sizes.many_photos, source)} with the default checks"
    table = bench.table("flow", title, columns)

    def pack() -> Figures:
        figures = bench.pack(source)
        return figures | {"net": figures["seconds"]}

    with prefect_server(bench.scratch) as api:
        bench.repeat(table, columns, {PACK: pack, BUILD: partial(_build, bench, source, api)}, seconds=100)


@contextmanager
def prefect_server(folder: Path) -> Iterator[httpx.Client]:
    """Run a Prefect server, and give a client of its API."""
    command = [sys.executable, "-c", _SERVER]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        url, _, login = process.stdout.readline().strip().partition(" ")
        if not url:
            raise Failed("Prefect's server did not start")
        user, _, password = login.partition(":")
        with httpx.Client(base_url=url, auth=(user, password), timeout=60) as api:
            yield api


def _build(bench: Bench, source: Path, api: httpx.Client) -> Figures:
    """Time one build. The figure "net" leaves out the time of verifying and publishing."""
    with bench.folder() as folder:
        manifest = folder / "photos.yaml"
        manifest.write_text(json.dumps({"name": "photos", "source": {"path": str(source)}}))
        began = time.time()
        figures = bench.ours("build", manifest, "--to", folder / "published", "--work", folder / "work")
    return figures | {"net": figures["seconds"] - _covered(_spans_set_aside(api, began))}


def _spans_set_aside(api: httpx.Client, began: float) -> list[tuple[float, float]]:
    """Return when the tasks that verify and publish ran. It polls, since the server records them a moment later."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        spans = {}
        for name in _SET_ASIDE:
            response = api.post("/task_runs/filter", json={"task_runs": {"name": {"like_": name}}})
            spans[name] = []
            for task in response.raise_for_status().json():
                if not task["end_time"]:
                    continue
                start = datetime.fromisoformat(task["start_time"]).timestamp()
                end = datetime.fromisoformat(task["end_time"]).timestamp()
                if start >= began:
                    spans[name].append((start, end))
        if all(spans.values()):
            return list(chain.from_iterable(spans.values()))
        time.sleep(0.5)
    raise Failed("the server has no record of the tasks that verify and publish")


def _covered(spans: list[tuple[float, float]]) -> float:
    """Return the seconds that the spans cover, with overlaps counted once."""
    seconds = 0.0
    reached = 0.0
    for start, end in sorted(spans):
        seconds += max(0, end - max(start, reached))
        reached = max(reached, end)
    return seconds
