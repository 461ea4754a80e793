"""This contender is nra_writer. Its packing is timed as whole commands, and most of its reading in streaming.py."""

from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

import nra_writer
from benchmarks.contenders import BATCH, SIDE, Place
from benchmarks.contenders.loose import read
from benchmarks.contenders.writing import vectors
from nra_reader import training
from nra_writer.pipeline.write import write

READERS = (
    "nra_reader.format.array_groups",
    "nra_reader.reading.archive",
    "nra_reader.storage.http.storage",
    "nra_reader.training.runs",
)


def shuffled(place: Place, samples: int, run_length: int = 1) -> Iterator[list[bytes]]:
    batches = training.Loader(nra_writer.open(place.address), BATCH, run_length=run_length)
    return ([sample["image"] for sample in batch] for batch in batches)


def loader(place: Place, workers: int, collate: Callable[..., Any], kind: str, run_length: int) -> Iterable[Any]:
    """Return batches from our loader class `kind`, which uses `ImageBatches` in place of the peers' collate step."""
    data = nra_writer.open(place.address)
    crops = training.ImageBatches(SIDE, crop="random", flip=True)
    options = {"shuffle": True, "run_length": run_length, "num_workers": workers, "collate_fn": crops}
    loader_class = getattr(training, kind)
    return map(itemgetter("image", "label"), loader_class(data, BATCH, **options))


class _Photos:
    """This indexable reads each photo when it is asked for."""

    def __init__(self, photos: list[tuple[str, int]]) -> None:
        self._photos = photos

    def __len__(self) -> int:
        return len(self._photos)

    def __getitem__(self, number: int) -> dict[str, Any]:
        path, label = self._photos[number]
        return {"image": read(path), "label": label}


def write_photos(photos: list[tuple[str, int]], folder: Path, shard: int, typed: bool) -> None:
    write(_Photos(photos), folder / "photos.nra", check="none")


def write_arrays(count: int, folder: Path, rows: Literal["files", "grouped"]) -> None:
    write(vectors(0, count), folder / "vectors.nra", rows=rows)


def write_tokens(rows: Iterable[Any], folder: Path) -> None:
    write(({"input_ids": row} for row in rows), folder / "tokens.nra", rows="grouped")


def token_epochs(place: Place, run_length: int) -> Callable[[], Iterator[Any]]:
    data = nra_writer.open(f"{place.address}/tokens.nra")
    batches = training.Loader(data, BATCH, run_length=run_length, collate_fn=training.Collate())
    return lambda: map(itemgetter("input_ids"), batches)
