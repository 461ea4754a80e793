"""Shuffled reading, over a simulated link and from the page cache.

    python -m benchmarks.streaming REAL_PHOTOS WORK_FOLDER --photos 101000

Every figure is taken in a fresh process, so that no connection, import or index page is left over from another.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NoReturn
from urllib.request import ProxyHandler, Request, build_opener

import psutil

import nra_writer
from benchmarks.link import Link

BATCH = 32
_DOWNLOAD_THREADS = 16
_KEY = bytes(range(32)).hex()


def first_batch(archive: Path, *, megabits: float = 100, round_trip: float = 0.030, runs: int = 5) -> dict[str, float]:
    """Return the median figures from `open` to the first shuffled batch. Imports are timed apart."""
    with Link(archive.parent, megabits=megabits, round_trip=round_trip) as link:
        results = [_in_fresh_process(_first_batch, f"{link.url}/{archive.name}", seed) for seed in range(runs)]
    medians = {}
    for name in results[0]:
        medians[name] = statistics.median(result[name] for result in results)
    return medians


def throughput(
    archive: Path,
    *,
    megabits: float,
    round_trip: float = 0.030,
    seconds: float = 10,
    index_cached: bool = True,
    run_length: int = 1,
    through_aiohttp: bool = False,
) -> dict[str, float]:
    """Time a default Loader on as many samples as the link carries in `seconds`. The first batch is included."""
    return _in_fresh_process(
        _throughput, archive, megabits, round_trip, seconds, index_cached, run_length, through_aiohttp
    )


def plain_download(archive: Path, *, megabits: float) -> dict[str, float]:
    """Time downloading the archive by 16 threads, each with a stretch of its own. The bytes are thrown away."""
    size = archive.stat().st_size
    edges = [size * number // _DOWNLOAD_THREADS for number in range(_DOWNLOAD_THREADS + 1)]

    def download(start: int, end: int) -> None:
        request = Request(f"{link.url}/{archive.name}", headers={"Range": f"bytes={start}-{end - 1}"})
        with build_opener(ProxyHandler({})).open(request) as answer:
            while answer.read(1 << 20):
                pass

    with Link(archive.parent, megabits=megabits) as link, ThreadPoolExecutor(_DOWNLOAD_THREADS) as pool:
        started = time.perf_counter()
        list(pool.map(download, edges, edges[1:]))
        return {"share_of_link": size / (time.perf_counter() - started) / link.bytes_per_second}


def local_reading(archive: Path, *, seconds: float = 3) -> dict[str, float]:
    """Time `get_batch` on shuffled positions, from the page cache and in one thread."""
    return _in_fresh_process(_local_reading, archive, seconds)


def bare_reading(archive: Path, *, seconds: float = 3) -> dict[str, float]:
    """Time only reading, checking and unpacking the blocks. Their places are looked up first, and no sample is made."""
    return _in_fresh_process(_bare_reading, archive, seconds)


def import_time(runs: int = 5) -> dict[str, float]:
    """Time `import nra_writer`. It loads its parts on first use, so the time up to a usable `open` is given too."""
    script = (
        "from time import perf_counter as now; start = now(); import nra_writer; "
        "imported = now(); nra_writer.open; print([imported - start, now() - start])"
    )
    times = [json.loads(subprocess.check_output([sys.executable, "-c", script])) for _ in range(runs)]
    import_times, reader_times = zip(*times, strict=True)
    return {"seconds": statistics.median(import_times), "with_reader_seconds": statistics.median(reader_times)}


def measure(archive: Path, *, seconds: float = 10, runs: int = 5) -> dict[str, dict[str, float]]:
    """Return the figures of local reading, the first batch and streaming for one archive."""
    return {
        # Local reading goes first, since it brings the archive into the page cache for the server too.
        "local": local_reading(archive, seconds=seconds / 3),
        "first_batch": first_batch(archive, runs=runs),
        "100_megabits": throughput(archive, megabits=100, seconds=seconds),
        "1000_megabits": throughput(archive, megabits=1000, seconds=seconds),
        "1000_megabits_cold_index": throughput(archive, megabits=1000, seconds=seconds, index_cached=False),
    }


def _in_fresh_process(function: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _import_the_reader() -> None:
    """Import everything that `open` would otherwise import on first use."""
    for module in (
        "reading.archive",
        "storage.cache.storage",
        "storage.http.storage",
        "storage.hub.storage",
        "training",
    ):
        import_module(f"nra_reader.{module}")
    import_module("cryptography.hazmat.primitives.ciphers.aead")


def _first_batch(address: str, seed: int) -> dict[str, float]:
    started = time.perf_counter()
    _import_the_reader()
    from nra_writer.training import Loader

    imported = time.perf_counter()
    batches = iter(Loader(nra_writer.open(address), BATCH, seed=seed))
    samples = len(next(batches))
    return {
        "seconds": time.perf_counter() - imported,
        "import_seconds": imported - started,
        "samples": samples,
        "memory_bytes": psutil.Process().memory_info().rss,
    }


def _throughput(
    archive: Path,
    megabits: float,
    round_trip: float,
    seconds: float,
    index_cached: bool,
    run_length: int,
    through_aiohttp: bool,
) -> dict[str, float]:
    from nra_reader.storage.http import connections
    from nra_writer.training import Loader

    def decline(*arguments: Any) -> NoReturn:
        raise connections.NotPlain

    if through_aiohttp:
        connections.Pool.ask = decline

    with Link(archive.parent, megabits=megabits, round_trip=round_trip) as link:
        data = nra_writer.open(f"{link.url}/{archive.name}")
        if index_cached:
            for start in range(0, len(data), 20_000):
                data.index.entries(range(start, min(len(data), start + 20_000)))
        # The loader reads a short epoch, or the end of one, so that nothing is read ahead and then left unused.
        carried = int(seconds * link.bytes_per_second * len(data) / data.info.file_bytes)
        wanted = min(max(carried, 1), len(data))
        if run_length > 1:
            loader = Loader(data.select(range(wanted)), BATCH, run_length=run_length)
        else:
            loader = Loader(data, BATCH)
            loader.load_state_dict(loader.state_dict() | {"consumed": len(data) - wanted})
        samples = 0
        used = 0
        memory = 0
        process = psutil.Process()
        before = link.counts()
        started = time.perf_counter()
        cpu_started = time.process_time()
        for number, batch in enumerate(loader):
            samples += len(batch)
            used += sum(len(value) for sample in batch for value in sample.values() if isinstance(value, bytes))
            if number % 16 == 0:
                memory = max(memory, process.memory_info().rss)
        elapsed = time.perf_counter() - started
        cpu = time.process_time() - cpu_started
        counts = link.counts() - before
    return {
        "samples": samples,
        "samples_per_second": samples / elapsed,
        "share_of_link": used / elapsed / link.bytes_per_second,
        "bytes_fetched_per_byte_used": counts.bytes / used,
        "requests_per_sample": counts.requests / samples,
        "cpu_seconds_per_sample": cpu / samples,
        "memory_bytes": memory,
    }


def _local_reading(archive: Path, seconds: float) -> dict[str, float]:
    from nra_writer.training import Shuffle

    with archive.open("rb") as file:
        while file.read(1 << 24):
            pass
    _import_the_reader()
    started = time.perf_counter()
    data = nra_writer.open(archive)
    opening = time.perf_counter() - started
    order = Shuffle(len(data))
    positions = [order[place] for place in range(min(len(data), 200_000))]
    samples = 0
    started = time.perf_counter()
    while True:
        elapsed = time.perf_counter() - started
        if elapsed >= seconds and samples:
            break
        first = samples % len(positions)
        samples += len(data.get_batch(positions[first : first + BATCH]))
    return {"open_seconds": opening, "samples_per_second": samples / elapsed}


def _bare_reading(archive: Path, seconds: float) -> dict[str, float]:
    data = nra_writer.open(archive)
    extents = [entry.files[0].extents[0] for entry in data.entries()]
    unseal = data.index.content.unseal
    random.Random(0).shuffle(extents)
    with archive.open("rb") as file:
        samples = 0
        descriptor = file.fileno()
        started = time.perf_counter()
        while True:
            elapsed = time.perf_counter() - started
            if elapsed >= seconds and samples:
                break
            first = samples % len(extents)
            batch = extents[first : first + BATCH]
            samples += len([unseal(os.pread(descriptor, block.stored_size, block.offset), block) for block in batch])
    return {"samples_per_second": samples / elapsed}


def main(arguments: list[str] | None = None) -> None:
    from benchmarks.corpus import photo_corpus

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("real", type=Path, help="a folder of real JPEG photos, in class folders")
    parser.add_argument("work", type=Path, help="where the corpus is kept, and each archive while it is measured")
    parser.add_argument("--photos", type=int, default=101_000)
    parser.add_argument("--seconds", type=float, default=10, help="the length of each run over the link")
    parser.add_argument("--runs", type=int, default=5, help="how often the first batch and the import are timed")
    options = parser.parse_args(arguments)

    os.environ["NRA_ENCRYPTION_KEY"] = _KEY
    photos = photo_corpus(options.real, options.photos, options.work)
    results: dict[str, Any] = {"photos": options.photos, "import": import_time(options.runs)}
    for name, encrypt in (("plain", False), ("encrypted", True)):
        archive = options.work / f"streaming-{name}.nra"
        nra_writer.pack([photos], archive, encrypt=encrypt, check="none")
        results[name] = measure(archive, seconds=options.seconds, runs=options.runs)
        archive.unlink()
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
