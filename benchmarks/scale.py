"""The build flow on millions of tiny generated images, and one worker against two on real-sized photos.

python -m benchmarks.scale WORK_FOLDER --samples 230000 2300000 --photos FOLDER_OF_PHOTOS
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import nra_writer
from benchmarks import scale_shards, streaming

_COMMAND = [sys.executable, "-c", "from nra_flows.cli import main; main()"]
_SAMPLES_READ_BACK = 2000
_SAMPLES_STREAMED = 500_000
_PHOTOS_A_SHARD = 1000


def build_generated(samples: int, folder: Path, *, a_shard: int, volume_size: str, disk_budget: str) -> dict[str, Any]:
    """Time an encrypted and verified `nra-pipeline build` from the generating server, and check and stream it."""
    shards = samples // a_shard
    server_command = [sys.executable, "-P", scale_shards.__file__]
    with subprocess.Popen(server_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        port = int(server.stdout.readline())
        source = f"http://127.0.0.1:{port}/{a_shard}/{{00000..{shards - 1:05}}}.tar"
        manifest = {
            "name": "scale",
            "source": {"path": source, "kind": "webdataset"},
            "normalize": {"check": "none"},
            "archive": {"volume_size": volume_size},
            "run": {"disk_budget": disk_budget},
        }
        (folder / "scale.yaml").write_text(json.dumps(manifest))
        arguments = ["build", folder / "scale.yaml", "--work", folder / "work", "--to", folder / "published", "--json"]
        summary, used = _run_watched([*_COMMAND, *map(str, arguments)], folder / "work")
    root = folder / "published/scale.enc.nra"
    planted = shards * a_shard // scale_shards.ONE_IN
    _check_build(root, summary, shards * a_shard, planted)
    figures = {name: summary[name] for name in ("samples", "duplicates", "volumes", "source_bytes", "archive_bytes")}
    # `throughput` takes its number of samples from a time, so give it the time that the link needs for these.
    seconds = _SAMPLES_STREAMED * len(scale_shards.TEMPLATE) * 8 / 1e9
    streamed = streaming.throughput(root, megabits=1000, seconds=seconds, index_cached=False)
    used["requests_per_sample"] = streamed["requests_per_sample"]
    return figures | used | {"planted": planted, "disk_budget": disk_budget, "first_batch": streaming.first_batch(root)}


def workers_on_photos(photos: Path, folder: Path, runs: int) -> dict[str, Any]:
    """Return the median times of `pack --verify` with one worker and with two, on shards that are made first."""
    files = iter(sorted(photos.rglob("*.jpg")))
    count = 0
    (folder / "shards").mkdir()
    while batch := list(islice(files, _PHOTOS_A_SHARD)):
        with tarfile.open(folder / f"shards/{count:08}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for path in batch:
                count += 1
                tar.add(path, f"{count:08}.jpg")
    results: dict[str, Any] = {"photos": count}
    for check in ("decode", "none"):
        seconds: dict[int, list[float]] = {1: [], 2: []}
        for workers in [1, 2] * runs:
            options = ["--check", check, "--workers", str(workers), "--volume-size", "250MB", "--verify", "--json"]
            started = time.monotonic()
            done = subprocess.run(
                [*_COMMAND, "pack", folder / "shards", "-o", folder / "photos.nra", *options],
                capture_output=True,
                check=True,
            )
            seconds[workers].append(time.monotonic() - started)
            results["source_bytes"] = json.loads(done.stdout)["source_bytes"]
            shutil.rmtree(folder / "photos.volumes", ignore_errors=True)
        one, two = (float(np.median(times)) for times in seconds.values())
        results[f"check_{check}"] = {"one_worker_seconds": one, "two_workers_seconds": two, "speed_up": one / two}
    return results


def _run_watched(command: list[str], work: Path) -> tuple[dict[str, Any], dict[str, float]]:
    """Run a command, and return the JSON that it prints and the time, memory and disk that it used.

    The memory is the kernel's high-water mark. The size of `work` is polled four times a second.
    """
    peaks = {"coordinator_bytes": 0, "worker_bytes": 0, "prefect_server_bytes": 0, "working_disk_bytes": 0}
    started = time.monotonic()
    before = os.times()
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(command, stdout=output)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                for member in (process, *process.children(recursive=True)):
                    is_server = re.search(r"uvicorn|server", " ".join(member.cmdline()))
                    if member == process:
                        role = "coordinator"
                    elif is_server:
                        role = "prefect_server"
                    else:
                        role = "worker"
                    mark = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{member.pid}/status").read_text())
                    if mark:
                        peaks[f"{role}_bytes"] = max(peaks[f"{role}_bytes"], int(mark[1]) * 1024)
            peaks["working_disk_bytes"] = max(peaks["working_disk_bytes"], _size_of(work))
            time.sleep(0.25)
        if process.returncode:
            raise SystemExit(f"The build ended with status {process.returncode}.")
        output.seek(0)
        after = os.times()
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        return json.load(output), peaks | {"seconds": time.monotonic() - started, "cpu_seconds": cpu}


def _size_of(folder: Path) -> int:
    """Return the bytes under a folder whose files may be deleted meanwhile."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(f"{parent}/{name}").st_size
    return total


def _check_build(root: Path, summary: dict[str, Any], samples: int, planted: int) -> None:
    """Exit unless the build has the expected counts, and random samples read back as they were generated."""
    if (summary["samples"], summary["duplicates"]) != (samples, planted):
        raise SystemExit(f"Expected {samples:,} samples and {planted:,} duplicates, and the build says: {summary}")
    positions = np.random.default_rng(0).integers(samples, size=_SAMPLES_READ_BACK)
    # Every second position moves to a planted duplicate, so that those are checked too.
    positions[::2] += scale_shards.ONE_IN - 1 - positions[::2] % scale_shards.ONE_IN
    with nra_writer.open(root) as archive:
        for sample, image in zip(archive.get_batch(positions), scale_shards.images(positions), strict=True):
            if sample["bmp"] != image.tobytes() or archive[sample["__key__"]] != sample:
                raise SystemExit(f"{sample['__key__']} came back wrong.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder with room for 600 bytes a sample")
    parser.add_argument("--samples", type=int, nargs="*", default=[230_000, 2_300_000])
    parser.add_argument("--samples-a-shard", type=int, default=10_000)
    parser.add_argument("--volume-size", default="8GB")
    parser.add_argument("--disk-budget", default="1GB")
    parser.add_argument("--photos", type=Path, help="also time one worker against two, on the JPEG files under this")
    parser.add_argument("--runs", type=int, default=3, help="how often each of those is timed")
    options = parser.parse_args(arguments)

    os.environ["NRA_ENCRYPTION_KEY"] = os.urandom(32).hex()
    options.work.mkdir(parents=True, exist_ok=True)
    limits = {
        "a_shard": options.samples_a_shard,
        "volume_size": options.volume_size,
        "disk_budget": options.disk_budget,
    }
    results: dict[str, Any] = {}
    for samples in options.samples:
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            results[str(samples)] = build_generated(samples, Path(folder), **limits)
    if options.photos:
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            results["workers"] = workers_on_photos(options.photos, Path(folder), options.runs)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
