"""What the sections share: the sizes, the folders, the contenders, and how a measurement is repeated."""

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

OURS, OURS_PLAIN = "nra-pipeline, encrypted", "nra-pipeline, plain"
PEERS = {
    "webdataset": "with_webdataset",
    "litdata": "with_litdata",
    "Lance": "with_lance",
    "Parquet (datasets)": "with_datasets",
    "Mosaic streaming": "with_mosaic",
}
# A peer that has no format, and so is compared only in decoding.
IMAGE_FOLDER = "torchvision ImageFolder"
CORES = len(os.sched_getaffinity(0))
Measure = Callable[[], Figures]


@dataclass(frozen=True)
class Sizes:
    photos: int
    many_photos: int
    # Photos in each of a peer's files. 1,500 come near litdata's default of 64 MB.
    shard: int
    lines: int
    # For webdataset, which writes two tar headers a row.
    fewer_lines: int
    link_seconds: float
    local_seconds: float
    loader_seconds: float
    # Each worker of Lance's loader imports PyTorch anew, which takes seconds.
    loader_workers: int


FULL = Sizes(25_250, 101_000, 1500, 1_000_000, 50_000, 5, 1, 4, CORES)
TINY = Sizes(320, 320, 80, 2000, 500, 0.25, 0.05, 0.05, 1)
# After this, a contender's job is ended.
_JOB_SECONDS = 300


@dataclass
class Bench:
    sizes: Sizes
    repetitions: int
    # Repeat even what is slow.
    unhurried: bool
    data: Path
    cache: Path
    scratch: Path
    logs: Path
    peers: Path | None
    nra_cli: Path | None
    gpt2: Path | None
    tables: dict[str, Table] = field(default_factory=dict)
    _contenders: dict[str, Contender] = field(default_factory=dict)

    def table(self, name: str, title: str, columns: dict[str, Any]) -> Table:
        self.tables[name] = Table(title, columns)
        return self.tables[name]

    def repeat(self, table: Table, columns: Iterable[str], measures: Mapping[str, Measure], seconds: float) -> None:
        """The measures take turns. One is repeated only while another run of it would end within `seconds` in all."""
        spent: Counter[str] = Counter()
        running = dict(measures)
        for repetition in range(1, self.repetitions + 1):
            for name, measure in list(running.items()):
                started = time.monotonic()
                recorded = self.record(table, columns, name, measure)
                spent[name] += time.monotonic() - started
                if not recorded or (spent[name] * (repetition + 1) / repetition > seconds and not self.unhurried):
                    del running[name]

    def record(self, table: Table, columns: Iterable[str], name: str, measure: Measure) -> bool:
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
        """An empty folder in the RAM disk."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield Path(folder)

    def corpus(self, count: int) -> Path:
        """On disk, and brought into the page cache."""
        folder = photo_corpus(self.data / "food101", count, self.cache)
        for path, _ in labelled_photos(str(folder)):
            read(path)
        return folder

    @contextmanager
    def corpus_in_memory(self, count: int) -> Iterator[Path]:
        with self.folder() as folder:
            yield shutil.copytree(photo_corpus(self.data / "food101", count, self.cache), folder / "photos")

    def command(self, *command: Any) -> Figures:
        return timed(list(command), self.scratch)[0]

    def ours(self, *arguments: Any) -> Figures:
        return self.command(Path(sys.executable).with_name("nra-pipeline"), *arguments)

    def bare(self, *arguments: Any) -> Figures:
        return self.command(sys.executable, "-m", "benchmarks.bare", *arguments)

    def written(self, write: Callable[[Path], Figures]) -> Figures:
        """`write` gets a path. Its figures are returned with the size of what it wrote there, which is deleted."""
        with self.folder() as folder:
            figures = write(folder / "output.nra")
            # Not the hidden folder where `pack` leaves its remarks.
            return figures | {"bytes": sum(map(size_of, folder.glob("output*")))}

    def pack(self, source: Path, *options: Any) -> Figures:
        return self.written(lambda output: self.ours("pack", source, "-o", output, *options))

    def stock_pack(self, source: Path, output: Path, *options: str) -> Figures:
        if not self.nra_cli:
            raise Cannot("not measured, since --nra-cli was not given")
        if not any(path.is_dir() for path in source.iterdir()):
            return self.command(self.nra_cli, "pack-beta", "-i", source, "-o", output, *options)
        # The stock writer ignores subfolders. Hard links cost it nothing, but must be on the source's file system.
        with tempfile.TemporaryDirectory(dir=source.parent) as flat:
            for path, _ in labelled_photos(str(source)):
                os.link(path, Path(flat, "_".join(Path(path).relative_to(source).parts)))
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
        return self.written(lambda output: self.job(module, job, source=source, output=output, **options))

    def close(self) -> None:
        while self._contenders:
            self._contenders.popitem()[1].close()


def size_of(path: Path) -> int:
    if path.is_file():
        return path.stat().st_size
    return sum(os.path.getsize(f"{parent}/{name}") for parent, _, names in os.walk(path) for name in names)


def attempt(action: Callable[[], object]) -> Callable[[], None]:
    """Does `action` now, and gives a function that raises its failure: each figure that needs it then shows why."""
    try:
        action()
    except (Cannot, Failed) as error:
        failure = error

        def fail() -> None:
            raise failure

        return fail
    return lambda: None
