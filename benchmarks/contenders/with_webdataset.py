"""This contender is webdataset. It writes with ShardWriter, and reads shuffled shards through a shuffle buffer."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import webdataset

from benchmarks.contenders import BATCH, SHUFFLE_BUFFER, Cannot, Place
from benchmarks.contenders.loose import read


def write_photos(photos: list[tuple[str, int]], folder: Path, shard: int, typed: bool) -> None:
    with webdataset.ShardWriter(f"{folder}/%05d.tar", maxcount=shard, verbose=0) as writer:
        for number, (path, label) in enumerate(photos):
            writer.write({"__key__": f"{number:08d}", "jpg": read(path), "cls": label})


def write_lines(lines: Path, folder: Path) -> None:
    with webdataset.ShardWriter(f"{folder}/%05d.tar", verbose=0) as writer, lines.open(encoding="utf-8") as file:
        for number, line in enumerate(file):
            writer.write({"__key__": f"{number:08d}", "txt": line[:-1]})


def by_position(folder: Path) -> NoReturn:
    raise Cannot("a tar has no index, so the package reads each shard from its start")


def shuffled(place: Place, samples: int) -> Iterator[list[bytes]]:
    return iter(_shuffled(place, samples).map(lambda sample: sample["jpg"]).batched(BATCH, collation_fn=list))


def loader(place: Place, workers: int, collate: Callable[..., Any]) -> Iterable[Any]:
    batches = _shuffled(place, place.photos).decode("pil").to_tuple("jpg", "cls").batched(BATCH, collation_fn=collate)
    return webdataset.WebLoader(batches, batch_size=None, num_workers=workers)


def _shuffled(place: Place, samples: int) -> Any:
    shards = place.shards("*.tar", samples)
    return webdataset.WebDataset(shards, shardshuffle=len(shards), empty_check=False).shuffle(SHUFFLE_BUFFER)
