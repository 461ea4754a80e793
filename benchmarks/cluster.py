"""A build on a cluster that shares nothing: the store, the scheduler, the coordinator and three workers.

python -m benchmarks.cluster FOLDER
"""

import argparse
import hashlib
import io
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.hosts import Host, enter_own_network
from benchmarks.seaweedfs import BUCKET, aws_environment, client_of, make_buckets, weed_command

_PROGRAMS = Path(sys.executable).parent
_STORE_PORTS = range(8333, 8341)
_TIMEOUT_SECONDS = 600


def shard(number: int, samples: int, size: int) -> bytes:
    """Return a tar of random samples, which no link can compress. Every shard starts with the same sample."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for row in range(samples):
            member = tarfile.TarInfo(f"{row:06}.bin")
            member.size = size
            seed = number * samples + row if row else 0
            tar.addfile(member, io.BytesIO(random.Random(seed).randbytes(size)))
    return content.getvalue()


def digest_of(files: Iterable[bytes]) -> str:
    """Return one SHA-256 checksum of the files' contents, in their order."""
    return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in files)).hexdigest()


def start_store(top: Path, bucket: str) -> tuple[Host, str]:
    """Start an S3 server on a host of its own, create `bucket`, and return the host and its endpoint."""
    store = Host("store", 1, top)
    command = weed_command(store.folder, store.address, _STORE_PORTS)
    # The host sees its own folder at `top`.
    command = [word.replace(str(store.folder), str(top)) for word in command]
    store.start(*command, env={"PATH": os.environ["PATH"]})
    endpoint = f"http://{store.address}:{_STORE_PORTS[0]}"
    make_buckets(client_of(endpoint), [bucket])
    return store, endpoint


class Cluster:
    """A Cluster runs builds on separate hosts: a store, a Dask scheduler, a coordinator and up to three workers."""

    def __init__(self, folder: Path, mbit: float, volume_size: str) -> None:
        top = folder / "hosts"
        self._volume_size = volume_size
        _, endpoint = start_store(top, BUCKET)
        self._scheduler = Host("scheduler", 2, top)
        self._coordinator = Host("coordinator", 3, top)
        self._worker_hosts = [Host(f"worker{number}", 10 + number, top) for number in range(3)]
        for host in self._worker_hosts:
            host.limit(mbit)
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._dask = f"tcp://{self._scheduler.address}:8786"
        foreign = ("AWS_", "NRA_", "PREFECT_", "DASK_", "XDG_")
        self._env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(foreign) and "proxy" not in name.lower()
        }
        self._env |= aws_environment(endpoint) | {"DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
        # This setting only shortens the start of Prefect's server, which is not timed.
        self._env["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
        self._env_with_key = self._env | {"NRA_ENCRYPTION_KEY": bytes(range(32)).hex()}
        self._env_with_key["PREFECT_API_URL"] = "http://127.0.0.1:4200/api"

        self._scheduler.start(_PROGRAMS / "dask", "scheduler", "--no-dashboard", env=self._env)
        self._coordinator.start(_PROGRAMS / "prefect", "server", "start", "--no-ui", "--host", "0.0.0.0", env=self._env)
        self.s3 = client_of(endpoint)
        _wait_for(lambda: _listens(self._coordinator.address, 4200), "Prefect's server")

    def use_workers(self, *numbers: int, wait: bool = True) -> None:
        """Start the workers with these numbers and kill the others. With `wait`, wait until the scheduler agrees."""
        import distributed

        for number in self._workers.keys() - numbers:
            _kill(self._workers.pop(number))
        options = "--nthreads", 1, "--no-nanny", "--no-dashboard", "--memory-limit", 0
        for number in numbers - self._workers.keys():
            command = _PROGRAMS / "dask", "worker", self._dask, *options
            self._workers[number] = self._worker_hosts[number].start(*command, env=self._env_with_key)
        if wait:
            with distributed.Client(self._dask, timeout=_TIMEOUT_SECONDS) as client:
                _wait_for(lambda: len(client.nthreads()) == len(numbers), "the workers")

    def start_build(self, name: str) -> subprocess.Popen[bytes]:
        """Start a build on the coordinator, with its work and its output under the prefix `name` of the bucket."""
        manifest = {"name": "noise", "source": {"path": f"s3://{BUCKET}/source"}}
        (self._coordinator.folder / "noise.yaml").write_text(json.dumps(manifest))
        places = "--to", f"s3://{BUCKET}/{name}/published", "--work", f"s3://{BUCKET}/{name}/work"
        command = "build", "noise.yaml", *places, "--dask", self._dask, "--volume-size", self._volume_size, "--json"
        return self._coordinator.start(
            _PROGRAMS / "nra-pipeline", *command, env=self._env_with_key, stdout=subprocess.PIPE
        )

    def timed(self, name: str) -> dict[str, Any]:
        """Run a build to its end, and return its times, its counts, each host's traffic and the archive's checksum."""
        hosts = [self._coordinator, self._scheduler, *self._worker_hosts]
        traffic_before = [host.traffic() for host in hosts]
        started = time.monotonic()
        build = self.start_build(name)
        assert build.stdout
        output = build.stdout.read()
        _, status, usage = os.wait4(build.pid, 0)
        if status:
            raise SystemExit(f"The build failed:\n{output.decode()}\n{self._coordinator.log.read_text()[-3000:]}")
        result = json.loads(output)
        seconds = time.monotonic() - started
        archive = sorted(key for key in self._keys(f"{name}/published/") if key.endswith(".nra"))
        contents = (self.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in archive)
        return {
            "seconds": round(seconds, 1),
            "seconds_building": round(result["seconds"], 1),
            **{count: result[count] for count in ("samples", "volumes", "source_bytes", "archive_bytes")},
            "coordinator_cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
            "traffic": {host.name: host.traffic() - start for host, start in zip(hosts, traffic_before, strict=True)},
            "sha256": digest_of(contents),
        }

    def disturbed(self, name: str) -> dict[str, Any]:
        """Disturb a build, and time the one that resumes it.

        First a worker is killed and another joins. Then the coordinator is killed and loses its disk.
        """

        def finished() -> set[str]:
            """Return the receipts of the finished volumes. Exit if the build has already ended."""
            if build.poll() is not None:
                raise SystemExit(
                    f"The build ended before it was disturbed:\n{self._coordinator.log.read_text()[-3000:]}"
                )
            return {key for key in self._keys(f"{name}/work/noise/volumes/") if key.endswith(".receipt")}

        self.use_workers(0, 1)
        build = self.start_build(name)
        _wait_for(finished, "a volume")
        self.use_workers(1, 2, wait=False)
        late_host = self._worker_hosts[2]
        traffic_at_join = late_host.traffic()
        _wait_for(
            lambda: finished() and late_host.traffic() - traffic_at_join > 300_000, "the late worker to take a step"
        )
        kept = len(finished())
        _kill(build)
        shutil.rmtree(self._coordinator.folder / "cache")
        return self.timed(name) | {"volumes_before_the_kill": kept}

    def _keys(self, prefix: str) -> list[str]:
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        keys = []
        for page in pages:
            keys += [entry["Key"] for entry in page.get("Contents", [])]
        return keys


def _kill(process: subprocess.Popen[bytes]) -> None:
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _listens(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False


def _wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting for {what}. The logs are in the folder.")
        time.sleep(0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A new folder, for the machines' disks and logs.")
    parser.add_argument("--runs", nargs="+", choices=["1", "2", "3", "disturbed"], default=["1", "3", "disturbed"])
    parser.add_argument("--mbit", type=float, default=8, help="Each worker's link, each way. 0 for no limit.")
    parser.add_argument("--shards", type=int, default=72)
    parser.add_argument("--samples-a-shard", type=int, default=50)
    parser.add_argument("--sample-size", type=int, default=20_000)
    parser.add_argument("--volume-size", default="2500kB")
    options = parser.parse_args()
    enter_own_network("benchmarks.cluster")
    cluster = Cluster(options.folder.absolute(), options.mbit, options.volume_size)
    results = {}
    for number in range(options.shards):
        content = shard(number, options.samples_a_shard, options.sample_size)
        cluster.s3.put_object(Bucket=BUCKET, Key=f"source/{number:05}.tar", Body=content)
    for run in options.runs:
        if run == "disturbed":
            results[run] = cluster.disturbed(run)
        else:
            cluster.use_workers(*range(int(run)))
            results[run] = cluster.timed(run)
        print(run, results[run], file=sys.stderr)
    print(json.dumps(results, indent=2))
    if len({result["sha256"] for result in results.values()}) > 1:
        raise SystemExit("The runs gave different bytes.")


if __name__ == "__main__":
    main()
