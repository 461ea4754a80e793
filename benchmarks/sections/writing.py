"""This section times writing from Python."""

from functools import partial
from pathlib import Path

from benchmarks.bench import OURS, Bench
from benchmarks.results import Column, ratio


def from_python(bench: Bench) -> None:
    """Time writing from an indexable of photos and from a generator of arrays, beside litdata."""
    count = bench.sizes.photos
    columns = {"photos": Column(f"{count:,} photos by position, s"), "arrays": Column(f"{4 * count:,} arrays, s")}
    table = bench.table("write", "Writing from Python", columns)

    def measure(module: str, job: str, **arguments: Path | int) -> dict[str, float]:
        figures = bench.written(lambda output: bench.job(module, f"writing.{job}", output=output, **arguments))
        return dict.fromkeys(columns, figures["seconds"])

    tools = {OURS: "ours", "litdata": "with_litdata"}
    with bench.corpus_in_memory(count) as source:
        photos = {
            name: partial(measure, tool, "photos", source=source, shard=bench.sizes.shard)
            for name, tool in tools.items()
        }
        bench.repeat(table, ["photos"], photos, seconds=30)
    arrays = {name: partial(measure, tool, "arrays", count=4 * count) for name, tool in tools.items()}
    bench.repeat(table, ["arrays"], arrays, seconds=30)
    for column, what in (("photos", "an indexable of photos"), ("arrays", "a generator of arrays")):
        against = ratio(table.median(OURS, column), table.median("litdata", column))
        table.at_most(f"`write` from {what}", against, 1, "times litdata")
