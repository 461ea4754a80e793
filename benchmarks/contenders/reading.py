"""These jobs time the reading of photos' bytes, in one process."""

import os
import random
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.contenders import BATCH, Place
from benchmarks.link import Link


@contextmanager
def served(path: str, photos: int, shard: int, megabits: float) -> Iterator[tuple[Place, Link]]:
    """Serve a dataset over a simulated link, and give its place and the link."""
    with Link(Path(path).parent, megabits=megabits) as link:
        yield Place(Path(path), photos, shard, link.url), link


def prepare(tool: ModuleType, path: str) -> dict[str, float]:
    """Open the dataset once, for a tool that converts it on first use."""
    if hasattr(tool, "prepare"):
        tool.prepare(Path(path))
    return {}


def first_batch(tool: ModuleType, **dataset: Any) -> dict[str, float]:
    """Time a tool from opening the served dataset to its first shuffled batch."""
    os.environ.update(getattr(tool, "QUICK_START", {}))
    with served(**dataset) as (place, _):
        started = time.perf_counter()
        batches = iter(tool.shuffled(place, place.photos))
        batch = next(batches)
        seconds = time.perf_counter() - started
    _require_photos(batch)
    return {"seconds": seconds}


def stream(tool: ModuleType, samples: int, seconds: float, **dataset: Any) -> dict[str, float]:
    """Time a short epoch over the link, without the opening.

    The epoch is read to its end, so that nothing is read ahead and then left unused.
    """
    with served(**dataset) as (place, link):
        batches = tool.shuffled(place, samples)
        before = link.counts()
        # A tool that keeps up with the link finishes well inside this limit.
        figures = _drain(batches, 3 * seconds)
        fetched = link.counts() - before
        return figures | {"bytes_fetched_per_byte_used": fetched.bytes / figures["bytes"]}


def epoch(tool: ModuleType, path: str, photos: int, shard: int, seconds: float, **options: Any) -> dict[str, float]:
    """Time a local epoch in the tool's own shuffle, from its second batch on."""
    return _drain(tool.shuffled(Place(Path(path), photos, shard), photos, **options), seconds, after_first=True)


def by_position(tool: ModuleType, path: str, seconds: float) -> dict[str, float]:
    """Time opening a local dataset, and then reading batches at random positions."""
    started = time.perf_counter()
    length, take = tool.by_position(Path(path))
    opening = time.perf_counter() - started
    order = random.Random(0).sample(range(length), length)

    def batches() -> Iterator[list[bytes]]:
        while True:
            for start in range(0, length, BATCH):
                yield take(order[start : start + BATCH])

    return _drain(batches(), seconds) | {"open_seconds": opening}


def _drain(batches: Iterable[list[bytes]], seconds: float, after_first: bool = False) -> dict[str, float]:
    """Read batches until they end or `seconds` have passed. With `after_first`, the first batch is not counted."""
    if after_first:
        batches = iter(batches)
        next(batches)
    samples = 0
    size = 0
    started = time.perf_counter()
    for batch in batches:
        samples += len(batch)
        size += sum(map(len, batch))
        if time.perf_counter() - started > seconds:
            break
    elapsed = time.perf_counter() - started
    _require_photos(batch)
    return {"samples": samples, "bytes": size, "samples_per_second": samples / elapsed}


def _require_photos(batch: list[bytes]) -> None:
    """Raise ValueError unless every photo starts and ends with JPEG's markers."""
    if not all(isinstance(photo, bytes) and photo[:2] + photo[-2:] == b"\xff\xd8\xff\xd9" for photo in batch):
        raise ValueError("the reader gave something other than whole JPEG files")
