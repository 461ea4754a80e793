"""This contender is Mosaic's streaming, with MDSWriter and StreamingDataset. The link stands in for S3."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import streaming
import torch
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.contenders import BATCH, ROW_TOKENS, S3_LOGIN, Place
from benchmarks.contenders.loose import read

READERS = ("boto3",)


def write_photos(photos: list[tuple[str, int]], folder: Path, shard: int, typed: bool) -> None:
    # MDSWriter cuts shards by bytes, so the size of a shard is estimated from about 100 photos.
    sampled = photos[:: len(photos) // 100 + 1]
    size = shard * sum(os.path.getsize(path) for path, _ in sampled) // len(sampled)
    image_type = "jpeg" if typed else "bytes"
    columns = {"image": image_type, "label": "int"}
    with streaming.MDSWriter(out=str(folder), columns=columns, size_limit=size) as writer:
        for path, label in photos:
            # For an image that was opened from a file, MDSWriter stores the file's bytes.
            writer.write({"image": Image.open(path) if typed else read(path), "label": label})


def write_lines(lines: Path, folder: Path) -> None:
    with streaming.MDSWriter(out=str(folder), columns={"text": "str"}) as writer, lines.open(encoding="utf-8") as file:
        for line in file:
            writer.write({"text": line[:-1]})


def write_tokens(rows: np.ndarray, folder: Path) -> None:
    with streaming.MDSWriter(out=str(folder), columns={"input_ids": f"ndarray:uint16:{ROW_TOKENS}"}) as writer:
        for row in rows:
            writer.write({"input_ids": row.astype(np.uint16)})


def token_epochs(place: Place) -> Callable[[], Iterator[torch.Tensor]]:
    def collate(samples: list[dict[str, np.ndarray]]) -> torch.Tensor:
        return torch.from_numpy(np.array([sample["input_ids"] for sample in samples], np.int64))

    return DataLoader(_dataset(local=str(place.path), shuffle=True), BATCH, collate_fn=collate).__iter__


def by_position(folder: Path) -> tuple[int, Callable[[list[int]], list[bytes]]]:
    data = _dataset(local=str(folder))
    return len(data), lambda positions: [sample["image"] for sample in data[positions]]


def shuffled(place: Place, samples: int) -> Iterator[list[bytes]]:
    photos = (sample["image"] for sample in _open(place, samples))
    return iter(lambda: list(islice(photos, BATCH)), [])


def loader(place: Place, workers: int, collate: Callable[..., Any]) -> Iterable[Any]:
    return DataLoader(
        _open(place, place.photos),
        BATCH,
        num_workers=workers,
        collate_fn=lambda samples: collate((sample["image"], sample["label"]) for sample in samples),
    )


def clean_up() -> None:
    """Delete the shared memory that a job left behind, since a job ends without running its exit handlers."""
    for mark in Path(tempfile.gettempdir()).glob("mosaic-*"):
        for path in Path("/dev/shm").glob(f"{mark.name.removeprefix('mosaic-')}_*"):
            path.unlink()


def _open(place: Place, samples: int) -> Any:
    options: dict[str, Any] = {"shuffle": True}
    if samples < place.photos:
        # The epoch is sampled in whole shards, or a short one would take a few samples from every shard.
        options |= {"epoch_size": place.shards_for(samples) * place.shard, "sampling_granularity": 2 * place.shard}
    if not place.server:
        return _dataset(local=str(place.path), **options)
    os.environ.update({name.upper(): value for name, value in S3_LOGIN.items()}, S3_ENDPOINT_URL=place.server)
    return _dataset(remote=f"s3://{place.path.name}/", local=tempfile.mkdtemp(), **options)


def _dataset(**options: Any) -> Any:
    """Open a StreamingDataset, and leave a file that tells `clean_up` the prefix of its shared memory."""
    data = streaming.StreamingDataset(batch_size=BATCH, **options)
    Path(tempfile.gettempdir(), f"mosaic-{data._shm_prefix_int:06}").touch()
    # Forked workers would otherwise share the connection that fetched the index, and stall until it times out.
    for stream in data.streams:
        stream._downloader.clean_up()
    return data
