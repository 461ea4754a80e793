"""This job times decoding to random crops through a DataLoader. Every peer gets the same collate step."""

import statistics
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.contenders import BATCH, SIDE, Place
from benchmarks.contenders.cropping import collate
from benchmarks.contenders.reading import served


def images(
    tool: ModuleType, path: str, photos: int, shard: int, megabits: float | None, seconds: float, **options: Any
) -> dict[str, float]:
    """Time a tool's loader over a link of `megabits`, or on the local dataset if that is None."""
    if megabits is None:
        return _time(tool.loader(Place(Path(path), photos, shard), collate=collate, **options), seconds, options)
    with served(path, photos, shard, megabits) as (place, _):
        return _time(tool.loader(place, collate=collate, **options), seconds, options)


def _time(loader: Iterable[Any], seconds: float, options: dict[str, Any]) -> dict[str, float]:
    """Read batches for about `seconds`, and return the images a second and the mean classes in a full batch."""
    batches = iter(loader)
    # The first batches are not timed, so that the workers start and use up what they had ready by then.
    for _ in islice(batches, 2 * options["workers"]):
        pass
    count = 0
    classes = []
    started = time.perf_counter()
    for pixels, labels in batches:
        if pixels.shape[1:] != (3, SIDE, SIDE) or not pixels.is_floating_point():
            raise ValueError(f"the loader gave a batch of {pixels.dtype} in the shape {tuple(pixels.shape)}")
        count += len(labels)
        elapsed = time.perf_counter() - started
        if len(labels) == BATCH:
            classes.append(len(set(labels.tolist())))
        if elapsed > seconds and classes:
            break
    return {"images_per_second": count / elapsed, "classes": statistics.mean(classes)}
