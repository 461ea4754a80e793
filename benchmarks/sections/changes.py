"""This section measures what one more photo costs a published archive."""

import json
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.bench import Bench, size_of
from benchmarks.contenders.writing import labelled_photos
from benchmarks.processes import timed
from benchmarks.results import Column, Figures

_COLUMNS = {
    "seconds": Column("Seconds"),
    "listing": Column("Of which listing"),
    "volumes": Column("Volumes", digits=1),
    "new": Column("New volumes", digits=1),
    "bytes": Column("New volumes, MB", scale=1e-6),
}


def one_photo(bench: Bench) -> None:
    """Publish a small corpus and one ten times as large, and time publishing each again with one more photo."""
    table = bench.table("changes", "Publishing again after one photo is added, encrypted and checked", _COLUMNS)
    few = bench.sizes.many_photos // 50
    volume_size = 0
    for photos in (few, 10 * few):
        with bench.corpus_in_memory(photos) as source:
            folder = source.parent
            # Both corpora use the volume size that is worked out from the smaller one.
            volume_size = volume_size or size_of(source) // 2
            manifest = {"name": "photos", "source": {"path": str(source)}, "archive": {"volume_size": volume_size}}
            (folder / "photos.yaml").write_text(json.dumps(manifest))
            bench.record(table, _COLUMNS, f"{photos:,} photos: the first build", partial(_build, folder))
            change = partial(_add_and_build, source, count())
            kept = f"{photos:,} photos: one more"
            empty = f"{photos:,} photos: one more, empty work folder"
            measures = {kept: partial(change, empty_work=False), empty: partial(change, empty_work=True)}
            bench.repeat(table, _COLUMNS, measures, seconds=12)
    table.at_most("New volumes for one more photo", max(table.cell(empty, "new").runs, default=None), 2, "volumes")


def _add_and_build(source: Path, numbers: Iterator[int], empty_work: bool) -> Figures:
    """Add one photo to `source` and time a build. With `empty_work`, the work folder is deleted first."""
    number = next(numbers)
    photos = labelled_photos(str(source))
    position = (number * 7919 + len(photos) // 3) % len(photos)
    original = Path(photos[position][0])
    added = original.with_stem(f"{original.stem}-{number}")
    # The bytes after the photo's end keep it from being a duplicate.
    added.write_bytes(original.read_bytes() + bytes(number + 1))
    if empty_work:
        shutil.rmtree(source.parent / "work")
    return _build(source.parent)


def _build(folder: Path) -> Figures:
    arguments = [folder / "photos.yaml", folder / "published", folder / "work"]
    _, printed = timed([sys.executable, "-m", "benchmarks.rebuild", *arguments], folder)
    figures: Figures = json.loads(printed)
    return figures
