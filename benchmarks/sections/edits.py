"""This section measures what an edit of an archive of photos writes, and how long it takes."""

import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nra_writer
from benchmarks.bench import Bench, size_of
from benchmarks.contenders.editing import APPENDED, CORRECTED, DIMENSIONS, DROPPED, new_photos
from benchmarks.contenders.writing import labelled_photos
from benchmarks.link import Link
from benchmarks.results import Column, Figures, ratio
from nra_reader.training import Loader

_EDITS = {
    "column": f"A column of {DIMENSIONS} floats",
    "update": f"{CORRECTED} corrected labels",
    "drop": f"{DROPPED} samples dropped",
    "append": f"{APPENDED} photos added",
}
_COLUMNS = {
    "own": Column("Its own MB", scale=1e-6),
    "bytes": Column("New MB", scale=1e-6),
    "lance": Column("Lance, new MB", scale=1e-6),
    "seconds": Column("Seconds"),
    "tenfold": Column("Seconds on ten times the photos"),
}
_LAYERS = 20


def costs(bench: Bench) -> None:
    """Make each kind of edit to an archive of one file, to one ten times as large, and to the same photos in Lance."""
    photos = max(bench.sizes.photos // 20, 2 * CORRECTED)
    table = bench.table("edits", f"Editing an encrypted archive of {photos:,} photos, in one file", _COLUMNS)
    with bench.folder() as folder:
        small, large = folder / "small.nra", folder / "large.nra"
        nra_writer.pack(bench.corpus(photos), small, announce=lambda text: None)
        nra_writer.pack(bench.corpus(min(10 * photos, bench.sizes.photos)), large)
        source = bench.corpus(photos)
        overheads = []
        for kind, name in _EDITS.items():
            bench.repeat(table, ["own", "bytes", "seconds"], {name: partial(_edit, small, source, kind)}, seconds=10)
            bench.repeat(table, ["tenfold"], {name: partial(_edit, large, source, kind)}, seconds=10)
            bench.record(table, ["lance"], name, partial(_edit_in_lance, bench, source, kind))
            new_bytes = table.median(name, "bytes")
            overhead = None if new_bytes is None else 100 * (new_bytes - (table.median(name, "own") or 0))
            overheads.append(ratio(overhead, size_of(small)))
        highest = None if None in overheads else max(overheads)
        table.at_most("New bytes of an edit, beyond its own", highest, 1, "% of the archive")
        _layers(bench, small, source)


def _layers(bench: Bench, archive: Path, source: Path) -> None:
    """Time the first shuffled batch over the simulated link, before and after edits that leave many layers."""
    columns = {"seconds": Column("First batch, seconds")}
    table = bench.table("layers", "Opening that archive at 100 Mbit/s, with a round trip of 30 ms", columns)
    bench.repeat(table, columns, {"No layers": partial(_first_batch, archive)}, seconds=5)
    kinds = ["update", "append", "column"]
    for number in range(_LAYERS - 1):
        nra_writer.edit(archive, **_arguments(archive, source, kinds[number % 3] if number < 9 else "update", number))
    name = f"{_LAYERS} layers"
    bench.repeat(table, columns, {name: partial(_first_batch, archive)}, seconds=5)


def _first_batch(archive: Path) -> Figures:
    with Link(archive.parent) as link:
        started = time.perf_counter()
        with nra_writer.open(f"{link.url}/{archive.name}") as data:
            next(iter(Loader(data, batch_size=32, shuffle=True)))
            return {"seconds": time.perf_counter() - started}


def _edit(archive: Path, source: Path, kind: str) -> Figures:
    """Edit a hard link to the archive, and return the edit's time, the bytes that it adds, and those that it holds."""
    folder = archive.with_name("edited")
    folder.mkdir()
    try:
        copy = folder / archive.name
        copy.hardlink_to(archive)
        arguments = _arguments(copy, source, kind, 0)
        started = time.perf_counter()
        summary = nra_writer.edit(copy, **arguments)
        seconds = time.perf_counter() - started
        own = sum(len(sample["image"]) for sample in arguments.get("append", ()))
        own += 4 * DIMENSIONS * summary.samples * (kind == "column")
        return {"seconds": seconds, "tenfold": seconds, "bytes": size_of(folder) - size_of(archive), "own": own}
    finally:
        shutil.rmtree(folder)


def _arguments(archive: Path, source: Path, kind: str, seed: int) -> dict[str, Any]:
    """Return the arguments of one kind of edit. Edits with different seeds change different things."""
    with nra_writer.open(archive) as data:
        places = np.random.default_rng(seed).permutation(len(data))
        chosen = data.select(places[:CORRECTED].tolist())
        labels = dict(zip(chosen.column("__key__"), chosen.column("label"), strict=True))
        classes = len(data.features["label"]["names"])
        split = next(iter(data.splits), None)
    if kind == "update":
        return {"update": {key: {"label": (label + 1) % classes} for key, label in labels.items()}}
    if kind == "drop":
        return {"drop": list(labels)[:DROPPED]}
    if kind == "append":
        photos = new_photos(labelled_photos(str(source)), seed)
        return {"append": [{"image": photo, "label": 0} for photo in photos], "split": split}
    return {"columns": {f"embedding{seed}": nra_writer.Column(_random_vectors(seed), workers=1)}}


def _random_vectors(seed: int) -> Callable[[list[dict[str, Any]]], Any]:
    """Return a stand-in for a model that takes no time, so that the edit's own is measured."""

    def embed(samples: list[dict[str, Any]]) -> Any:
        generator = np.random.default_rng([seed, *(len(sample["image"]) for sample in samples)])
        return generator.random((len(samples), DIMENSIONS), np.float32)

    return embed


def _edit_in_lance(bench: Bench, source: Path, kind: str) -> Figures:
    with bench.folder() as folder:
        figures = bench.job("with_lance", "editing.edit", source=str(source), output=str(folder / "photos"), kind=kind)
        return {"lance": figures["bytes"]}
