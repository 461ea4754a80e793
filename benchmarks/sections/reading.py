"""This section times shuffled reading of photos' bytes, over the simulated link and from memory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import streaming
from benchmarks.bench import OURS, OURS_PLAIN, PEERS, Bench, Measure, attempt, size_of
from benchmarks.results import Column, Figures, ratio
from benchmarks.sections.packing import described

LINK = "The link's limit"
RUN_LENGTH = 16
EXACT = "Exact"
RUNS = f"In runs of {RUN_LENGTH}"
AIOHTTP = "Exact, through aiohttp"
DOWNLOAD = "A plain download"
_SPEEDS = (100, 1000)
# A reader that has given no batch is ended after this long.
_TIMEOUT_SECONDS = 70
_REMOTE = {
    "first": Column("First 32 at 100 Mbit/s, seconds"),
    "100": Column("Samples a second, 100 Mbit/s", "more"),
    "1000": Column("Samples a second, 1 Gbit/s", "more"),
    "fetched": Column("Bytes fetched a byte used"),
}
_LOCAL = {
    "open_seconds": Column("Open, ms", scale=1000),
    "samples_per_second": Column("Samples a second, by position", "more"),
    "epoch": Column("Samples a second, its own shuffle", "more"),
}
_COSTS = {
    "cpu_seconds_per_sample": Column("Client CPU a sample at 1 Gbit/s, µs", scale=1e6),
    "share_of_link": Column("Share of 1 Gbit/s, %", "more", scale=100),
}
_SHARES = {
    "near": Column("Share of 1 Gbit/s at 30 ms, %", "more", scale=100),
    "far": Column("Share of 1 Gbit/s at 150 ms, %", "more", scale=100),
    "fast": Column("Share of 10 Gbit/s at 30 ms, %", "more", scale=100),
    "requests": Column("Requests a sample"),
}
_LINKS = {"near": {"megabits": 1000}, "far": {"megabits": 1000, "round_trip": 0.15}, "fast": {"megabits": 10_000}}


def shuffled(bench: Bench) -> None:
    """Write and read the photos with each tool in turn, since the datasets would not fit in memory together."""
    reading = _Reading(bench)
    source = reading.source
    for name, options in ((OURS, []), (OURS_PLAIN, ["--no-encrypt"])):
        with bench.folder() as folder:
            archive = folder / "photos.nra"
            bench.ours("pack", source, "-o", archive, "--check", "none", *options)
            reading.ours(name, archive)
            reading.in_runs(name, archive)
            if name == OURS:
                reading.costs(archive)
                reading.links(archive)
                bare = partial(streaming.bare_reading, archive, seconds=bench.sizes.local_seconds)
                bench.repeat(reading.local, ["samples_per_second"], {"Bare loop, encrypted": bare}, seconds=15)
            else:
                reading.other("Stock client, our plain archive", "stock", archive, lambda: None)
    with bench.folder() as folder:
        archive = folder / "photos.nra"
        require_written = attempt(partial(bench.stock_pack, source, archive))
        reading.other("Stock client, stock archive", "stock", archive, require_written)
    for name, module in PEERS.items():
        with bench.folder() as folder:
            dataset = folder / "photos"
            require_written = attempt(partial(write, bench, module, source, dataset))
            reading.other(name, module, dataset, require_written)
    loose = partial(bench.job, "loose", "reading.by_position", path=source, seconds=bench.sizes.local_seconds)
    bench.repeat(reading.local, ["samples_per_second"], {"Loose files": loose}, seconds=10)
    reading.remote.at_most("The first shuffled batch at 100 Mbit/s", reading.remote.median(OURS, "first"), 0.4, "s")


def write(bench: Bench, module: str, source: Path, output: Path, typed: bool = False) -> None:
    """Write the photos in a peer's format, and let the peer prepare them for reading."""
    bench.job(module, "writing.photos", source=source, output=output, shard=bench.sizes.shard, typed=typed)
    bench.job(module, "reading.prepare", path=output)


class _Reading:
    """This class fills the tables of remote and local reading, one dataset at a time."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._sizes = bench.sizes
        self.source = bench.corpus(bench.sizes.many_photos)
        what = described(bench.sizes.many_photos, self.source)
        self.remote = bench.table("streaming", f"Shuffled reading of {what} over HTTP, 30 ms round trip", _REMOTE)
        self.local = bench.table("local", f"Shuffled reading of {what} from memory, in one process", _LOCAL)
        mean_photo_bytes = size_of(self.source) / bench.sizes.many_photos
        self._limits = {speed: speed * 1e6 / 8 / mean_photo_bytes for speed in _SPEEDS}
        for speed, limit in self._limits.items():
            self.remote.cell(LINK, str(speed)).runs.append(limit)
        self.remote.row(LINK).note = "computed"

    def ours(self, name: str, archive: Path) -> None:
        """Measure every way of reading one of our archives."""
        self._measure(
            name,
            first=partial(streaming.first_batch, archive, runs=1),
            stream=lambda speed: streaming.throughput(archive, megabits=speed, seconds=self._sizes.link_seconds),
            by_position=partial(streaming.local_reading, archive, seconds=self._sizes.local_seconds),
            epoch=partial(
                self._bench.job, "ours", "reading.epoch", seconds=self._sizes.local_seconds, **self._dataset(archive)
            ),
        )

    def in_runs(self, name: str, archive: Path) -> None:
        """Measure a local epoch of our archive that is shuffled in runs."""

        def epoch() -> Figures:
            options = {"seconds": self._sizes.local_seconds, "run_length": RUN_LENGTH}
            figures = self._bench.job("ours", "reading.epoch", **options, **self._dataset(archive))
            return {"epoch": figures["samples_per_second"]}

        self._bench.repeat(self.local, ["epoch"], {f"{name}, in runs": epoch}, 10)

    def costs(self, archive: Path) -> None:
        """Measure the CPU time that a streamed sample costs."""
        table = self._bench.table("costs", "What a streamed sample costs, encrypted", _COSTS)
        stream = partial(streaming.throughput, archive, megabits=1000, seconds=self._sizes.link_seconds)
        measures = {
            EXACT: stream,
            RUNS: partial(stream, run_length=RUN_LENGTH),
            AIOHTTP: partial(stream, through_aiohttp=True),
        }
        self._bench.repeat(table, _COSTS, measures, seconds=15)

    def links(self, archive: Path) -> None:
        """Measure the share of a long link and of a fast one that a whole epoch takes, with no setting changed."""

        def epoch(column: str, **options: float) -> Figures:
            figures = streaming.throughput(archive, seconds=1e6, index_cached=False, **_LINKS[column], **options)
            return {column: figures["share_of_link"], "requests": figures["requests_per_sample"]}

        def download() -> Figures:
            return {"fast": streaming.plain_download(archive, megabits=10_000)["share_of_link"]}

        table = self._bench.table("links", "A whole epoch over longer and faster links, encrypted", _SHARES)
        for column in ("near", "far"):
            self._bench.repeat(table, [column], {EXACT: partial(epoch, column)}, seconds=40)
        epochs = {EXACT: partial(epoch, "fast"), RUNS: partial(epoch, "fast", run_length=RUN_LENGTH)}
        self._bench.repeat(table, ["fast", "requests"], epochs, seconds=35)
        self._bench.repeat(table, ["fast"], {DOWNLOAD: download}, seconds=15)
        for column, round_trip in (("near", 30), ("far", 150)):
            what = f"The exact shuffle at 1 Gbit/s and {round_trip} ms"
            table.at_least(what, table.median(EXACT, column), 0.9, "times link")
        against_download = ratio(table.median(RUNS, "fast"), table.median(DOWNLOAD, "fast"))
        table.at_least("Photos in runs at 10 Gbit/s", against_download, 0.7, "times a plain download")

    def other(self, name: str, module: str, path: Path, require_written: Callable[[], None]) -> None:
        """Measure another tool's reading of the dataset at `path`. `require_written` raises if writing it failed."""

        def job(function: str, **arguments: Any) -> Figures:
            require_written()
            return self._bench.job(module, f"reading.{function}", _TIMEOUT_SECONDS, **arguments)

        def stream(speed: int) -> Figures:
            seconds = self._sizes.link_seconds
            samples = int(self._limits[speed] * seconds)
            return job("stream", samples=samples, seconds=seconds, megabits=speed, **self._dataset(path))

        self._measure(
            name,
            first=partial(job, "first_batch", megabits=100, **self._dataset(path)),
            stream=stream,
            by_position=partial(job, "by_position", path=path, seconds=self._sizes.local_seconds),
            epoch=partial(job, "epoch", seconds=self._sizes.local_seconds, **self._dataset(path)),
        )

    def _dataset(self, path: Path) -> dict[str, Any]:
        """Return the arguments that describe the dataset at `path` to a job."""
        return {"path": path, "photos": self._sizes.many_photos, "shard": self._sizes.shard}

    def _measure(
        self, name: str, first: Measure, stream: Callable[[int], Figures], by_position: Measure, epoch: Measure
    ) -> None:
        """Repeat one tool's measures, and record them in its rows of the remote and the local table."""

        def streamed(speed: int) -> Figures:
            figures = stream(speed)
            return {str(speed): figures["samples_per_second"], "fetched": figures["bytes_fetched_per_byte_used"]}

        repeat = self._bench.repeat
        seconds = 30 if name in (OURS, OURS_PLAIN) else 13
        repeat(self.remote, ["first"], {name: lambda: {"first": first()["seconds"]}}, seconds)
        repeat(self.remote, ["100"], {name: partial(streamed, 100)}, seconds)
        repeat(self.remote, ["1000", "fetched"], {name: partial(streamed, 1000)}, seconds)
        repeat(self.local, ["open_seconds", "samples_per_second"], {name: by_position}, seconds)
        repeat(self.local, ["epoch"], {name: lambda: {"epoch": epoch()["samples_per_second"]}}, seconds)
