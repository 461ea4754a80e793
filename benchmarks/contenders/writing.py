"""These jobs time writing. The time includes listing and reading the source, as that of `pack` does."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np


def labelled_photos(source: str) -> list[tuple[str, int]]:
    """Return each photo's path and label, sorted by path and so by class. A photo's class is its folder's name."""
    folders = sorted((folder, sorted(names)) for folder, _, names in os.walk(source) if names)
    classes = sorted({os.path.basename(folder) for folder, _ in folders})
    labelled = []
    for folder, names in folders:
        label = classes.index(os.path.basename(folder))
        labelled += [(f"{folder}/{name}", label) for name in names]
    return labelled


def photos(tool: ModuleType, source: str, output: str, shard: int, typed: bool = False) -> dict[str, float]:
    os.mkdir(output)
    started = time.perf_counter()
    tool.write_photos(labelled_photos(source), Path(output), shard, typed)
    return {"seconds": time.perf_counter() - started}


def lines(tool: ModuleType, source: str, output: str) -> dict[str, float]:
    os.mkdir(output)
    started = time.perf_counter()
    tool.write_lines(Path(source), Path(output))
    return {"seconds": time.perf_counter() - started}


def vectors(first: int, end: int) -> Iterator[dict[str, Any]]:
    """Return samples with random vectors, which stand in for a model's embeddings."""
    generator = np.random.default_rng(first)
    return ({"vector": generator.random(768, np.float32), "label": number % 10} for number in range(first, end))


def arrays(tool: ModuleType, output: str, count: int, **options: Any) -> dict[str, float]:
    os.mkdir(output)
    started = time.perf_counter()
    tool.write_arrays(count, Path(output), **options)
    return {"seconds": time.perf_counter() - started}
