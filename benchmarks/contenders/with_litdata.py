"""This contender is litdata, with `optimize` on every core and StreamingDataset.

It reads no plain HTTP, so the link stands in for S3.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import litdata
import numpy as np
import torch

from benchmarks.contenders import BATCH, ROW_TOKENS, S3_LOGIN, S3_REGION, Place
from benchmarks.contenders.loose import read
from benchmarks.contenders.writing import vectors

READERS = ("boto3", "obstore")
# By default litdata fetches 16 chunks at once, and on a slow link none of them arrives for over a minute.
QUICK_START = {"LITDATA_ASYNC_CHUNK_PREFETCH": "0"}
_CORES = len(os.sched_getaffinity(0))
# Spawned workers would import PyTorch again, and no peer's imports are timed.
_optimize = partial(litdata.optimize, num_workers=_CORES, start_method="fork", verbose=False)
# litdata's fast downloader has no public setting for an endpoint without TLS.
litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
# When two workers share a remote chunk, litdata reads it whole for each sample. A short timing can fall inside that
# chunk, so no chunk is treated as shared.
litdata.streaming.dataset._get_shared_chunks = lambda chunks: {}


def write_photos(photos: list[tuple[str, int]], folder: Path, shard: int, typed: bool) -> None:
    # `optimize` gets numbers. Given paths, it would first weigh, reorder and stage the files, which are local already.
    _optimize(partial(_photo, photos, typed), list(range(len(photos))), str(folder), chunk_size=shard)


def _photo(photos: list[tuple[str, int]], typed: bool, number: int) -> dict[str, Any]:
    path, label = photos[number]
    image = litdata.Image(path=path) if typed else read(path)
    return {"image": image, "label": label}


def write_arrays(count: int, folder: Path) -> None:
    # `optimize` takes no single generator, so each core gets one of its own.
    edges = [count * core // _CORES for core in range(_CORES + 1)]
    _optimize(_vectors, list(pairwise(edges)), str(folder), chunk_bytes="64MB")


def _vectors(span: tuple[int, int]) -> Iterator[dict[str, Any]]:
    yield from vectors(*span)


def write_tokens(rows: np.ndarray, folder: Path) -> None:
    edges = [len(rows) * core // _CORES for core in range(_CORES + 1)]
    # A chunk's size is in tokens, and this one makes 64 MB.
    options = {"chunk_size": 32_000 * ROW_TOKENS, "item_loader": litdata.TokensLoader()}
    _optimize(partial(_narrow_rows, rows), list(pairwise(edges)), str(folder), **options)


def _narrow_rows(rows: np.ndarray, span: tuple[int, int]) -> Iterator[np.ndarray]:
    for row in rows[slice(*span)]:
        yield row.astype(np.uint16)


def token_epochs(place: Place) -> Callable[[], Iterator[torch.Tensor]]:
    data = litdata.StreamingDataset(str(place.path), shuffle=True, item_loader=litdata.TokensLoader(ROW_TOKENS))
    batches = litdata.StreamingDataLoader(data, batch_size=BATCH)
    return lambda: (batch.long() for batch in batches)


def write_lines(lines: Path, folder: Path) -> None:
    edges = [lines.stat().st_size * core // _CORES for core in range(_CORES + 1)]
    _optimize(partial(_rows, lines), list(pairwise(edges)), str(folder), chunk_bytes="64MB")


def _rows(lines: Path, span: tuple[int, int]) -> Iterator[str]:
    """Yield the lines that start inside the byte range `span`."""
    offset, end = span
    with lines.open("rb") as file:
        if offset:
            file.seek(offset - 1)
            offset += len(file.readline()) - 1
        while offset < end:
            line = file.readline()
            offset += len(line)
            yield line[:-1].decode()


def by_position(folder: Path) -> tuple[int, Callable[[list[int]], list[bytes]]]:
    data = litdata.StreamingDataset(str(folder))
    return len(data), lambda positions: [bytes(data[position]["image"]) for position in positions]


def shuffled(place: Place, samples: int) -> Iterator[list[bytes]]:
    photos = (bytes(sample["image"]) for sample in _open(place, samples))
    return iter(lambda: list(islice(photos, BATCH)), [])


def loader(place: Place, workers: int, collate: Callable[..., Any]) -> Iterable[Any]:
    return litdata.StreamingDataLoader(
        _open(place, place.photos),
        batch_size=BATCH,
        num_workers=workers,
        collate_fn=lambda samples: collate((sample["image"], sample["label"]) for sample in samples),
    )


def _open(place: Place, samples: int) -> Any:
    """Open the dataset shuffled, and cut down to the shards that hold about `samples` photos."""
    options = {"shuffle": True, "subsample": min(1.0, place.shards_for(samples) * place.shard / place.photos)}
    if not place.server:
        return litdata.StreamingDataset(str(place.path), **options)
    storage = S3_LOGIN | {"endpoint_url": place.server, "region_name": S3_REGION}
    return litdata.StreamingDataset(
        f"s3://{place.path.name}/", cache_dir=tempfile.mkdtemp(), storage_options=storage, **options
    )
