"""This section times random crops through a DataLoader, and measures how each loader mixes a source sorted by class."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.bench import IMAGE_FOLDER, PEERS, Bench, attempt
from benchmarks.contenders import BATCH
from benchmarks.contenders.writing import labelled_photos
from benchmarks.results import Column, Figures, ratio
from benchmarks.sections.packing import described
from benchmarks.sections.reading import RUN_LENGTH, write

OWN = "nra-pipeline, Loader"
RUNS = "nra-pipeline, Loader in runs"
PERFECT = "A perfect shuffle"
_OURS = {OWN: ("Loader", 1), RUNS: ("Loader", RUN_LENGTH), "nra-pipeline, DataLoader": ("DataLoader", 1)}
_MEGABITS = {"local": None, "remote": 1000}
_COLUMNS = {
    "local": Column("Images a second, local", "more"),
    "remote": Column("Images a second, 1 Gbit/s", "more"),
    "local_classes": Column("Classes in a batch, local", "more"),
    "remote_classes": Column("Classes in a batch, 1 Gbit/s", "more"),
}


def decoded_images(bench: Bench) -> None:
    """Measure each loader's images a second and classes a batch, from a local dataset and over the link."""
    sizes = bench.sizes
    workers = sizes.loader_workers
    source = bench.corpus(sizes.photos)
    classes = Counter(label for _, label in labelled_photos(str(source)))
    title = f"Random crops of {described(sizes.photos, source)} of {len(classes)} classes, with {workers} workers"
    table = bench.table("loader", title, _COLUMNS)

    def load(module: str, path: Path, require_written: Callable[[], None], where: str, **options: Any) -> Figures:
        require_written()
        dataset = {"path": path, "photos": sizes.photos, "shard": sizes.shard, "megabits": _MEGABITS[where]}
        figures = bench.job(
            module, "decoding.images", seconds=sizes.loader_seconds, workers=workers, **dataset, **options
        )
        return {where: figures["images_per_second"], f"{where}_classes": figures["classes"]}

    with bench.folder() as folder:
        archive = folder / "photos.nra"
        packed = attempt(partial(bench.ours, "pack", source, "-o", archive, "--check", "none"))
        loaders = {
            name: partial(load, "ours", archive, packed, kind=kind, run_length=length)
            for name, (kind, length) in _OURS.items()
        }
        loaders[IMAGE_FOLDER] = partial(load, "with_torchvision", source, lambda: None)
        for name, module in PEERS.items():
            # The folder's name is used as a bucket's, which may hold no underscore.
            path = folder / module.replace("_", "-")
            require_written = attempt(partial(write, bench, module, source, path, typed=True))
            loaders[name] = partial(load, module, path, require_written)
        for where in _MEGABITS:
            measures = {name: partial(loader, where) for name, loader in loaders.items()}
            bench.repeat(table, [where, f"{where}_classes"], measures, seconds=16)

    perfect = expected_classes(list(classes.values()))
    table.row(PERFECT).note = "computed"
    for where in _MEGABITS:
        table.cell(PERFECT, f"{where}_classes").runs.append(perfect)
    mixing = ratio(table.median(RUNS, "local_classes"), perfect)
    table.at_least("Classes in a batch, in runs", mixing, 0.97, "times a perfect shuffle")


def expected_classes(counts: list[int]) -> float:
    """Return the mean number of classes in a batch that is drawn at random, without replacement."""
    total = sum(counts)
    return sum(1 - math.comb(total - count, BATCH) / math.comb(total, BATCH) for count in counts)
