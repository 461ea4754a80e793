"""This contender is Lance, with `write_dataset` and `take`. It reads no plain HTTP, so the link stands in for S3."""

import io
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from PIL import Image

from benchmarks.contenders import BATCH, S3_LOGIN, S3_REGION, Place, editing
from benchmarks.contenders.loose import read

# This many batches keep as many samples in flight as our Loader has.
_BATCHES_AHEAD = 16


def write_photos(photos: list[tuple[str, int]], folder: Path, shard: int, typed: bool) -> None:
    schema = pa.schema({"image": pa.binary(), "label": pa.int64()})
    pieces = (photos[start : start + 1024] for start in range(0, len(photos), 1024))
    columns = ([[read(path) for path, _ in piece], [label for _, label in piece]] for piece in pieces)
    _write(columns, schema, folder)


def write_numbered_photos(photos: list[tuple[str, int]], folder: Path) -> None:
    """Write the photos with a column of ids, by which an edit names its rows."""
    contents = [read(path) for path, _ in photos]
    table = pa.table({"id": range(len(photos)), "image": contents, "label": [label for _, label in photos]})
    lance.write_dataset(table, folder)


def edit(folder: Path, kind: str, photos: list[tuple[str, int]]) -> None:
    data = lance.dataset(folder)
    ids = random.Random(0).sample(range(len(photos)), editing.CORRECTED)
    if kind == "column":
        numbers = pa.array(np.random.default_rng(0).random(len(photos) * editing.DIMENSIONS, np.float32))
        data.add_columns(pa.table({"embedding": pa.FixedSizeListArray.from_arrays(numbers, editing.DIMENSIONS)}))
    elif kind == "update":
        data.merge_insert("id").when_matched_update_all().execute(pa.table({"id": ids, "label": [0] * len(ids)}))
    elif kind == "drop":
        data.delete(f"id in {tuple(ids[: editing.DROPPED])}")
    else:
        contents = editing.new_photos(photos, 0)
        new_ids = range(len(photos), len(photos) + len(contents))
        data.insert(pa.table({"id": new_ids, "image": contents, "label": [0] * len(contents)}))


def write_lines(lines: Path, folder: Path) -> None:
    with lines.open(encoding="utf-8") as file:
        pieces = iter(lambda: [line[:-1] for line in islice(file, 8192)], [])
        _write(([piece] for piece in pieces), pa.schema({"text": pa.string()}), folder)


def _write(columns: Iterable[list[Any]], schema: pa.Schema, folder: Path) -> None:
    batches = (pa.record_batch(piece, schema=schema) for piece in columns)
    lance.write_dataset(pa.RecordBatchReader.from_batches(schema, batches), folder, schema=schema)


def by_position(folder: Path) -> tuple[int, Callable[[list[int]], list[bytes]]]:
    data = lance.dataset(folder)
    return data.count_rows(), partial(_take, data)


def shuffled(place: Place, samples: int) -> Iterator[list[bytes]]:
    address, options = _location(place)
    take = partial(_take, lance.dataset(address, **options))
    order = random.Random(0).sample(range(place.photos), min(samples, place.photos))
    batches = (order[start : start + BATCH] for start in range(0, len(order), BATCH))
    return _ahead(take, batches) if place.server else map(take, batches)


def _ahead(take: Callable[[list[int]], list[bytes]], batches: Iterator[list[int]]) -> Iterator[list[bytes]]:
    """Yield the batches in order, while threads fetch the next ones."""
    # The first batch is fetched alone, or it would share the link with all the others.
    yield take(next(batches))
    pool = ThreadPoolExecutor(_BATCHES_AHEAD)
    started = deque(pool.submit(take, batch) for batch in islice(batches, _BATCHES_AHEAD))
    while started:
        yield started.popleft().result()
        started.extend(pool.submit(take, batch) for batch in islice(batches, 1))


def _take(data: Any, positions: list[int]) -> list[bytes]:
    return data.take(positions)["image"].to_pylist()


def loader(place: Place, workers: int, collate: Callable[..., Any]) -> Iterable[Any]:
    from lance.torch.data import SafeLanceDataset, get_safe_loader

    address, options = _location(place)
    data = SafeLanceDataset(address, dataset_options=options)
    return get_safe_loader(data, BATCH, workers, shuffle=True, collate_fn=partial(_decoded, collate))


def _decoded(collate: Callable[..., Any], rows: list[dict[str, Any]]) -> Any:
    return collate((Image.open(io.BytesIO(row["image"])), row["label"]) for row in rows)


def _location(place: Place) -> tuple[str, dict[str, Any]]:
    """Return the dataset's address, and the options that open it."""
    if not place.server:
        return str(place.path), {}
    storage = S3_LOGIN | {"endpoint": place.server, "region": S3_REGION, "allow_http": "true"}
    # Naming the version saves a listing, which the link does not serve.
    return f"s3://{place.path.name}/", {"storage_options": storage, "version": 1}
