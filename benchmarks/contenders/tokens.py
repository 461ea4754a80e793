"""These jobs time writing rows of tokens, and reading a shuffled epoch of them as tensors, in one process."""

import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import ROW_TOKENS, Place
from benchmarks.link import Link


def write(tool: ModuleType, source: str, output: str) -> dict[str, float]:
    """Time writing the rows of the .npy file `source`, which are given as int64."""
    rows = np.load(source).astype(np.int64)
    os.mkdir(output)
    started = time.perf_counter()
    tool.write_tokens(rows, Path(output))
    return {"seconds": time.perf_counter() - started}


def epochs(tool: ModuleType, source: str, path: str, **options: Any) -> dict[str, float]:
    """Time two local epochs. The first includes opening, and whatever else a new process pays once."""
    return _timed_epochs(tool, source, Place(Path(path), 0, 0), options, lambda: 0)


def stream(tool: ModuleType, source: str, path: str, megabits: float, **options: Any) -> dict[str, float]:
    """Time two epochs over the link."""
    with Link(Path(path).parent, megabits=megabits) as link:
        figures = _timed_epochs(tool, source, Place(Path(path), 0, 0, link.url), options, lambda: link.counts().bytes)
        return figures | {"share_of_link": figures["fetched"] / figures["seconds"] / link.bytes_per_second}


def _timed_epochs(
    tool: ModuleType, source: str, place: Place, options: dict[str, Any], bytes_fetched: Callable[[], int]
) -> dict[str, float]:
    """Return the seconds of a first epoch, and the figures of a second."""
    # A DataLoader's worker has one thread too.
    torch.set_num_threads(1)
    first_ids = np.load(source, mmap_mode="r")[:, 0].astype(np.int64)
    started = time.perf_counter()
    epoch = tool.token_epochs(place, **options)
    _drain(epoch(), first_ids)
    first_seconds = time.perf_counter() - started

    fetched_before = bytes_fetched()
    started = time.perf_counter()
    cpu_started = time.process_time()
    _drain(epoch(), first_ids)
    seconds = time.perf_counter() - started
    return {
        "first_seconds": first_seconds,
        "seconds": seconds,
        "cores_busy": (time.process_time() - cpu_started) / seconds,
        "fetched": bytes_fetched() - fetched_before,
    }


def _drain(batches: Iterable[torch.Tensor], first_ids: np.ndarray) -> None:
    """Read an epoch. Raise unless it gave each row once as int64, as far as the sum of the rows' first ids shows."""
    rows = total = 0
    for batch in batches:
        rows += len(batch)
        total += int(batch.numpy()[:, 0].sum())
    if (rows, total, batch.dtype, batch.shape[1:]) != (len(first_ids), first_ids.sum(), torch.int64, (ROW_TOKENS,)):
        raise ValueError("the reader gave other rows than were written")
