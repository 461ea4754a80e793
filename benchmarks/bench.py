"""The sections share these sizes, folders and contenders, and this way to repeat a measurement."""

import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.contenders import Cannot
from benchmarks.contenders.loose import read
from benchmarks.contenders.writing import labelled_photos
from benchmarks.corpus import photo_corpus
from benchmarks.processes import Contender, Failed, timed
from benchmarks.results import Figures, Table

OURS = "nra-pipeline, encrypted"
OURS_PLAIN = "nra-pipeline, plain"
PEERS = {
    "webdataset": "with_webdataset",
    "litdata": "with_litdata",
    "Lance": "with_lance",
    "Parquet (datasets)": "with_datasets",
    "Mosaic streaming": "with_mosaic",
}
# This peer has no format of its own, so it is compared only in decoding.
IMAGE_FOLDER = "torchvision ImageFolder"
CORES = len(os.sched_getaffinity(0))
Measure = Callable[[], Figures]


@dataclass(frozen=True)
class Sizes:
    """Sizes say how much data a run uses, and how long its timed readings last."""

    photos: int
    many_photos: int
    # Each of a peer's files holds this many photos. 1,500 come near litdata's default of 64 MB.
    shard: int
    lines: int
    # webdataset gets fewer lines, because it writes two tar headers a row.
    fewer_lines: int
    token_rows: int
    # The lines that are tokenized. 2,200,000 make a gigabyte.
    text_lines: int
    tiny_shards: int
    link_seconds: float
    local_seconds: float
    loader_seconds: float
    # Each worker of Lance's loader imports PyTorch anew, which takes seconds.
    loader_workers: int


FULL = Sizes(
    photos=25_250,
    many_photos=101_000,
    shard=1500,
    lines=1_000_000,
    fewer_lines=50_000,
    token_rows=100_000,
    text_lines=2_200_000,
    tiny_shards=2000,
    link_seconds=5,
    local_seconds=1,
    loader_seconds=4,
    loader_workers=CORES,
)
TINY = Sizes(
    photos=320,
    many_photos=320,
    shard=80,
    lines=2000,
    fewer_lines=500,
    token_rows=500,
    text_lines=300,
    tiny_shards=4,
    link_seconds=0.25,
    local_seconds=0.05,
    loader_seconds=0.05,
    loader_workers=1,
)
# A contender's job is ended after this long.
_JOB_SECONDS = 300


@dataclass
class Bench:
    """A Bench holds one run's settings, runs its commands and jobs, and records their figures in tables."""

    sizes: Sizes
    repetitions: int
    # An unhurried run repeats even the slow measurements.
    unhurried: bool
    data: Path
    cache: Path
    scratch: Path
    logs: Path
    peers: Path | None
    nra_cli: Path | None
    gpt2: Path | None
    tokenizer: Path | None = None
    tables: dict[str, Table] = field(default_factory=dict)
    _contenders: dict[str, Contender] = field(default_factory=dict)

    def table(self, name: str, title: str, columns: dict[str, Any]) -> Table:
        """Add an empty table to the current section, and return it."""
        self.tables[name] = Table(title, columns)
        return self.tables[name]

    def repeat(self, table: Table, columns: Iterable[str], measures: Mapping[str, Measure], seconds: float) -> None:
        """Run the measures in turns, up to `repetitions` times each, and record their figures.

        A measure is dropped once it gives no figures. Unless the run is unhurried, it is also dropped when one more run
        would take its total time past `seconds`.
        """
        spent: Counter[str] = Counter()
        running = dict(measures)
        for repetition in range(1, self.repetitions + 1):
            for name, measure in list(running.items()):
                started = time.monotonic()
                recorded = self.record(table, columns, name, measure)
                spent[name] += time.monotonic() - started
                projected = spent[name] * (repetition + 1) / repetition
                too_slow = projected > seconds and not self.unhurried
                if not recorded or too_slow:
                    del running[name]

    def record(self, table: Table, columns: Iterable[str], name: str, measure: Measure) -> bool:
        """Run `measure` once, and put its figures or why it has none in the row `name`. Return whether it had any."""
        cells = {column: table.cell(name, column) for column in columns}
        try:
            figures = measure()
        except Cannot as reason:
            for cell in cells.values():
                cell.cannot = str(reason)
            return False
        except Exception as error:
            why = str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"
            print(f"  {name} failed: {why}", file=sys.stderr)
            for cell in cells.values():
                cell.failed = why
            return False
        for column, cell in cells.items():
            cell.runs.append(figures[column])
        return True

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """Give an empty temporary folder on the RAM disk."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield Path(folder)

    def corpus(self, count: int) -> Path:
        """Return a folder of `count` photos on disk, after reading them into the page cache."""
        folder = photo_corpus(self.data / "food101", count, self.cache)
        for path, _ in labelled_photos(str(folder)):
            read(path)
        return folder

    @contextmanager
    def corpus_in_memory(self, count: int) -> Iterator[Path]:
        """Give a temporary copy of the corpus of `count` photos on the RAM disk."""
        with self.folder() as folder:
            yield shutil.copytree(photo_corpus(self.data / "food101", count, self.cache), folder / "photos")

    def command(self, *command: Any) -> Figures:
        """Run a command, and return its time and memory."""
        return timed(list(command), self.scratch)[0]

    def ours(self, *arguments: Any) -> Figures:
        """Run `nra-pipeline` with the arguments, and return its time and memory."""
        return self.command(Path(sys.executable).with_name("nra-pipeline"), *arguments)

    def bare(self, *arguments: Any) -> Figures:
        """Run a loop of benchmarks.bare, and return its time and memory."""
        return self.command(sys.executable, "-m", "benchmarks.bare", *arguments)

    def written(self, write: Callable[[Path], Figures]) -> Figures:
        """Call `write` with a temporary path, and return its figures with the size of what it wrote there."""
        with self.folder() as folder:
            figures = write(folder / "output.nra")
            # The pattern leaves out the hidden folder where `pack` keeps its remarks.
            return figures | {"bytes": sum(map(size_of, folder.glob("output*")))}

    def pack(self, source: Path, *options: Any) -> Figures:
        """Time `nra-pipeline pack` into a temporary archive."""
        return self.written(lambda output: self.ours("pack", source, "-o", output, *options))

    def stock_pack(self, source: Path, output: Path, *options: str) -> Figures:
        """Time the stock writer on the files of `source`."""
        if not self.nra_cli:
            raise Cannot("not measured, since --nra-cli was not given")
        if not any(path.is_dir() for path in source.iterdir()):
            return self.command(self.nra_cli, "pack-beta", "-i", source, "-o", output, *options)
        # The stock writer ignores subfolders, so it gets a flat folder of hard links. Those cost it nothing, but they
        # must be on the source's file system.
        with tempfile.TemporaryDirectory(dir=source.parent) as flat:
            for path, _ in labelled_photos(str(source)):
                flat_name = "_".join(Path(path).relative_to(source).parts)
                os.link(path, Path(flat, flat_name))
            return self.stock_pack(Path(flat), output, *options)

    def job(self, module: str, job: str, limit: int = _JOB_SECONDS, **arguments: Any) -> Figures:
        """Run a function of benchmarks.contenders, such as `writing.photos`, for the contender `module`."""
        python = self.peers if module.startswith("with_") else Path(sys.executable)
        if not python:
            raise Cannot("not measured, since --peers was not given")
        if module == "stock" and not find_spec("nra"):
            raise Cannot("not measured, since the stock client is not installed (make stock-client)")
        temporary = self.scratch / "temporary"
        temporary.mkdir(exist_ok=True)
        if module not in self._contenders:
            self._contenders[module] = Contender(python, module, temporary, self.logs / f"{module}.log")
        try:
            return self._contenders[module].run(job, limit, arguments)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)

    def peer_pack(self, module: str, job: str, source: Path, **options: Any) -> Figures:
        """Time a peer's writing job into a temporary folder."""
        return self.written(lambda output: self.job(module, job, source=source, output=output, **options))

    def close(self) -> None:
        """End the contenders' processes."""
        while self._contenders:
            _, contender = self._contenders.popitem()
            contender.close()


def size_of(path: Path) -> int:
    """Return the bytes in a file, or in all the files under a folder."""
    if path.is_file():
        return path.stat().st_size
    total = 0
    for parent, _, names in os.walk(path):
        total += sum(os.path.getsize(f"{parent}/{name}") for name in names)
    return total


def attempt(action: Callable[[], object]) -> Callable[[], None]:
    """Run `action` now, and return a function that raises its failure, if it had one.

    Each measurement that depends on the action calls that function, so its cell shows why it has no figure.
    """
    try:
        action()
    except (Cannot, Failed) as error:
        failure = error

        def fail() -> None:
            raise failure

        return fail
    return lambda: None
