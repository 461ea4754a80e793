"""This section measures how many steps the coordinator starts a second."""

import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from benchmarks.bench import CORES, Bench
from benchmarks.contenders import Cannot
from benchmarks.inputs import write_tiny_shards
from benchmarks.processes import timed
from benchmarks.results import Column, Figures, ratio
from benchmarks.seaweedfs import BUCKET, aws_environment, find_weed, seaweedfs
from benchmarks.sections.flow import prefect_server

LOCAL = "Local workers"
CLUSTER = "Dask, with its work in a bucket"
_PROGRAMS = Path(sys.executable).parent
_RATE = "rate"
_CPU = "cpu"


def tiny_shards(bench: Bench) -> None:
    """Time `build` on many shards that take their workers almost no time."""
    count = bench.sizes.tiny_shards
    columns = {_RATE: Column("Steps a second", "more"), _CPU: Column("The coordinator's CPU a step, ms", scale=1000)}
    table = bench.table("steps", f"`build` on {count:,} shards of one sample each", columns)

    def build(*options: str) -> Figures:
        with bench.folder() as folder:
            manifest = folder / "texts.yaml"
            manifest.write_text(json.dumps({"name": "texts", "source": {"path": str(source)}}))
            command = [_PROGRAMS / "nra-pipeline", "build", manifest, "--to", folder / "published", "--json"]
            figures, printed = timed([*command, *(options or ("--work", folder / "work"))], bench.scratch)
        return {_RATE: count / json.loads(printed)["seconds"], _CPU: figures["cpu_seconds"] / count}

    def build_on_a_cluster() -> Figures:
        if not find_weed():
            raise Cannot("not measured, since SeaweedFS is not installed (make s3-server)")
        with seaweedfs() as endpoint, mock.patch.dict("os.environ", aws_environment(endpoint)), _dask(bench) as address:
            return build("--dask", address, "--work", f"s3://{BUCKET}/work")

    with bench.folder() as folder, prefect_server(bench.scratch):
        source = write_tiny_shards(count, folder / "shards")
        # Local workers are the command's children, so their CPU cannot be told from the coordinator's.
        bench.repeat(table, [_RATE], {LOCAL: build}, seconds=45)
        bench.repeat(table, columns, {CLUSTER: build_on_a_cluster}, seconds=45)
    table.at_least("Steps that the coordinator starts", table.median(LOCAL, _RATE), 100, "a second")
    allowed = ratio(1, table.median(CLUSTER, _CPU))
    table.at_least("Steps that its CPU allows, with Dask and a bucket", allowed, 100, "a second")


@contextmanager
def _dask(bench: Bench) -> Iterator[str]:
    """Run a Dask scheduler on loopback, and a worker for each core. Give the scheduler's address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    on_loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--port", str(port)], *[["worker", address, "--nthreads", "1", "--no-nanny"]] * CORES]
    with ExitStack() as stack:
        log = stack.enter_context((bench.logs / "dask.log").open("w"))
        for command in commands:
            process = subprocess.Popen([_PROGRAMS / "dask", *command, *on_loopback], stderr=log, cwd=bench.scratch)
            stack.enter_context(process)
            stack.callback(process.kill)
        yield address
