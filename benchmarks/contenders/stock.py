"""This contender is the stock `nra` client. It reads one file a call, so eight threads share each remote batch."""

import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nra

from benchmarks.contenders import BATCH, Place

_THREADS = 8


def by_position(path: Path) -> tuple[int, Callable[[list[int]], list[bytes]]]:
    archive = nra.BetaArchive(str(path))
    ids = archive.file_ids()
    return len(ids), lambda positions: [bytes(archive.read_file(ids[position])) for position in positions]


def shuffled(place: Place, samples: int) -> Iterator[list[bytes]]:
    archive_class = nra.CloudArchive if place.server else nra.BetaArchive
    archive = archive_class(place.address)
    ids = random.Random(0).sample(archive.file_ids(), min(samples, place.photos))
    map_files = ThreadPoolExecutor(_THREADS).map if place.server else map
    batches = (ids[start : start + BATCH] for start in range(0, len(ids), BATCH))
    return (list(map(bytes, map_files(archive.read_file, batch))) for batch in batches)
