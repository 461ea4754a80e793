"""One archive on one server, read as s3:// and as a public http:// URL, in alternating runs. The limit needs root.

python -m benchmarks.bucket_reading
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import nra_writer
from benchmarks.cluster import shard, start_store
from benchmarks.hosts import enter_own_network
from benchmarks.seaweedfs import PUBLIC_BUCKET, aws_environment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--sample-size", type=int, default=40_000)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--mbit", type=float, default=100, help="The link to the store. 0 for no limit.")
    options = parser.parse_args()
    enter_own_network("benchmarks.bucket_reading")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        store, endpoint = start_store(Path(folder, "hosts"), PUBLIC_BUCKET)
        os.environ |= aws_environment(endpoint) | {"NRA_ENCRYPTION_KEY": os.urandom(32).hex(), "XDG_CACHE_HOME": folder}
        source = Path(folder, "noise.tar")
        source.write_bytes(shard(1, options.samples, options.sample_size))
        signed = f"s3://{PUBLIC_BUCKET}/noise.nra"
        nra_writer.pack(source, signed)
        store.limit(options.mbit)
        archives = {"s3": nra_writer.open(signed), "http": nra_writer.open(f"{endpoint}/{PUBLIC_BUCKET}/noise.nra")}
        timings: dict[str, list[tuple[float, float]]] = {name: [] for name in archives}
        for run in range(options.runs):
            order = random.Random(run).sample(range(options.samples), options.samples)
            for name in sorted(archives, reverse=run % 2 == 1):
                started = time.perf_counter()
                cpu_started = time.process_time()
                for start in range(0, len(order), 64):
                    archives[name].get_batch(order[start : start + 64])
                timings[name].append((time.perf_counter() - started, time.process_time() - cpu_started))
    results = {}
    for name, runs in timings.items():
        seconds = statistics.median(wall for wall, _ in runs)
        cpu_seconds = statistics.median(cpu for _, cpu in runs)
        results[name] = {
            "samples_a_second": round(options.samples / seconds),
            "cpu_microseconds_a_sample": round(1e6 * cpu_seconds / options.samples),
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
