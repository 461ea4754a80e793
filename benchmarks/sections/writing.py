"""This section times writing from Python."""

from functools import partial
from pathlib import Path

from benchmarks.bench import OURS, Bench
from benchmarks.results import Column, ratio
from benchmarks.sections.packing import GROUPED


def from_python(bench: Bench) -> None:
    """Time writing from an indexable of photos and from a generator of arrays, beside litdata."""
    count = bench.sizes.photos
    columns = {"photos": Column(f"{count:,} photos by position, s"), "arrays": Column(f"{4 * count:,} arrays, s")}
    table = bench.table("write", "Writing from Python", columns)

    def measure(module: str, job: str, **arguments: Path | int | str) -> dict[str, float]:
        figures = bench.written(lambda output: bench.job(module, f"writing.{job}", output=output, **arguments))
        return dict.fromkeys(columns, figures["seconds"])

    tools = {OURS: "ours", "litdata": "with_litdata"}
    with bench.corpus_in_memory(count) as source:
        photos = {
            name: partial(measure, tool, "photos", source=source, shard=bench.sizes.shard)
            for name, tool in tools.items()
        }
        bench.repeat(table, ["photos"], photos, seconds=30)
    arrays = {
        OURS: partial(measure, "ours", "arrays", count=4 * count, rows="files"),
        GROUPED: partial(measure, "ours", "arrays", count=4 * count, rows="grouped"),
        "litdata": partial(measure, "with_litdata", "arrays", count=4 * count),
    }
    bench.repeat(table, ["arrays"], arrays, seconds=30)
    against = ratio(table.median(GROUPED, "arrays"), table.median("litdata", "arrays"))
    table.at_most("`write` from a generator of arrays, grouped", against, 1, "times litdata")
