"""This contender is Parquet through `datasets`. It memory-maps its Arrow cache when local, and streams when remote."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets

from benchmarks.contenders import BATCH, SHUFFLE_BUFFER, Place
from benchmarks.contenders.loose import read

READERS = ("torch", "fsspec.implementations.http", "datasets.packaged_modules.parquet.parquet")
# The docs of `datasets` advise this size for images, so that streaming need not wait for a large row group.
_ROWS_A_GROUP = 100
datasets.disable_progress_bars()
# `datasets` pauses for 5 s at the end of a streamed epoch, which would swamp an epoch as short as these.
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0


def write_photos(photos: list[tuple[str, int]], folder: Path, shard: int, typed: bool) -> None:
    features = datasets.Features({"image": datasets.Image(decode=typed), "label": datasets.Value("int64")})
    for start in range(0, len(photos), shard):
        paths, labels = zip(*photos[start : start + shard], strict=True)
        columns = {"image": [{"bytes": read(path), "path": None} for path in paths], "label": list(labels)}
        table = datasets.table.InMemoryTable.from_pydict(columns, schema=features.arrow_schema)
        # A Dataset that is given a fingerprint does not hash its table.
        data = datasets.Dataset(table, fingerprint=f"shard-{start}")
        data.to_parquet(folder / f"{start // shard:05d}.parquet", batch_size=_ROWS_A_GROUP)


def write_lines(lines: Path, folder: Path) -> None:
    datasets.Dataset.from_text(str(lines), cache_dir=tempfile.mkdtemp()).to_parquet(folder / "lines.parquet")


def prepare(folder: Path) -> Any:
    """Open the local dataset. The first call copies the Parquet files into an Arrow cache, which later calls find."""
    files = sorted(map(str, folder.glob("*.parquet")))
    return datasets.load_dataset("parquet", data_files=files, split="train", cache_dir=str(folder / "arrow"))


def by_position(folder: Path) -> tuple[int, Callable[[list[int]], list[bytes]]]:
    data = prepare(folder)
    return len(data), lambda positions: _photos(data[positions])


def shuffled(place: Place, samples: int) -> Iterator[list[bytes]]:
    return map(_photos, _shuffled(place, samples).iter(BATCH))


def _photos(batch: dict[str, list[Any]]) -> list[bytes]:
    return [image["bytes"] for image in batch["image"]]


def loader(place: Place, workers: int, collate: Callable[..., Any]) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    return DataLoader(
        _shuffled(place, place.photos),
        BATCH,
        num_workers=workers,
        collate_fn=lambda samples: collate((sample["image"], sample["label"]) for sample in samples),
    )


def _shuffled(place: Place, samples: int) -> Any:
    if not place.server:
        return prepare(place.path).shuffle(seed=0, keep_in_memory=True)
    data = datasets.load_dataset(
        "parquet", data_files=place.shards("*.parquet", samples), split="train", streaming=True
    )
    return data.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER)
