"""These sections time the packing of photos, lines of text and short rows."""

import json
import sys
from functools import partial
from pathlib import Path

from benchmarks.bench import CORES, OURS, OURS_PLAIN, PEERS, Bench, Measure, size_of
from benchmarks.inputs import write_numbered_lines, write_short_rows
from benchmarks.processes import timed
from benchmarks.results import Column, Figures, ratio

TIME_AND_MEMORY = {"seconds": Column("Seconds"), "memory_bytes": Column("Largest process, MB", scale=1e-6)}
GROUPED = "nra-pipeline, encrypted, grouped"
PYARROW = "PyArrow, Parquet with zstd"
_REWRITE_PARQUET = """
import sys, pyarrow.parquet as pq
pq.write_table(pq.read_table(sys.argv[1]), sys.argv[2], compression="zstd")
"""
_PACK_AND_WEIGH = """
import json, sys, nra_writer
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
nra_writer.pack(sys.argv[1], sys.argv[2], check="none", workers=int(sys.argv[3]))
print(json.dumps([getrusage(who).ru_maxrss * 1024 for who in (RUSAGE_CHILDREN, RUSAGE_SELF)]))
"""


def described(count: int, folder: Path) -> str:
    """Return the number and the size of a folder's photos, for a table's title."""
    return f"{count:,} photos ({size_of(folder) / 1e9:.3g} GB)"


def photos(bench: Bench) -> None:
    """Time packing photos without checks, beside tar, the bare loop, the stock writer and the peers."""
    with bench.corpus_in_memory(bench.sizes.photos) as source:
        table = bench.table("photos", f"Packing {described(bench.sizes.photos, source)}, unchecked", TIME_AND_MEMORY)
        measures: dict[str, Measure] = {
            "tar cf": partial(bench.written, lambda output: bench.command("tar", "cf", output, "-C", source, ".")),
            "Bare loop": partial(bench.written, partial(bench.bare, "seal", source)),
            OURS: partial(bench.pack, source, "--check", "none"),
            OURS_PLAIN: partial(bench.pack, source, "--check", "none", "--no-encrypt"),
            "Stock writer, encrypted": lambda: bench.written(lambda to: bench.stock_pack(source, to, "--encrypt")),
            "Stock writer, plain": partial(bench.written, partial(bench.stock_pack, source)),
        }
        for name, module in PEERS.items():
            measures[name] = partial(bench.peer_pack, module, "writing.photos", source, shard=bench.sizes.shard)
        bench.repeat(table, table.columns, measures, seconds=30)


def checks(bench: Bench) -> None:
    """Time packing photos with the default checks, beside only decoding and fingerprinting them."""
    bare = "Bare decoding and fingerprinting"
    with bench.corpus_in_memory(bench.sizes.photos) as source:
        title = f"Packing {described(bench.sizes.photos, source)} with the default checks"
        table = bench.table("checks", title, TIME_AND_MEMORY)
        measures = {bare: partial(bench.bare, "decode", source), OURS: partial(bench.pack, source)}
        bench.repeat(table, table.columns, measures, seconds=75)
    against_bare = ratio(table.median(OURS, "seconds"), table.median(bare, "seconds"))
    table.at_most("Packing photos with the default checks", against_bare, 1.15, "times bare")


def lines(bench: Bench) -> None:
    """Time packing a text file as one sample a line, beside the peers."""

    def rates(rows: int, measure: Measure) -> Figures:
        figures = measure()
        return figures | {"per_core": rows / figures["seconds"] / CORES, "per_cpu": rows / figures["cpu_seconds"]}

    count = bench.sizes.lines
    fewer = bench.sizes.fewer_lines
    columns = {
        "per_core": Column("Rows a second a core", "more"),
        "per_cpu": Column("Rows a CPU-second", "more"),
        "memory_bytes": TIME_AND_MEMORY["memory_bytes"],
    }
    with bench.folder() as folder:
        sources = {rows: write_numbered_lines(bench.data, rows, folder / f"{rows}.txt") for rows in (count, fewer)}
        title = f"Packing {count:,} lines of text ({sources[count].stat().st_size / 1e6:.3g} MB)"
        table = bench.table("lines", title, columns)
        pack = partial(bench.pack, sources[count], "--unit", "line")
        pack_grouped = partial(pack, "--rows=grouped")
        measures = {OURS: partial(rates, count, pack), GROUPED: partial(rates, count, pack_grouped)}
        for name, module in PEERS.items():
            rows = fewer if name == "webdataset" else count
            peer_pack = partial(bench.peer_pack, module, "writing.lines", sources[rows])
            measures[name] = partial(rates, rows, peer_pack)
        bench.repeat(table, columns, measures, seconds=40)
    table.row("webdataset").note = f"on {fewer:,} lines"


def short_rows(bench: Bench) -> None:
    """Measure the time and the size of packing a Parquet file of short rows, beside rewriting it with PyArrow."""
    count = bench.sizes.lines // 2
    columns = {"seconds": Column("Seconds"), "bytes": Column("Size, MB", scale=1e-6)} | TIME_AND_MEMORY
    table = bench.table("rows", f"Packing {count:,} short rows", columns)
    with bench.folder() as folder:
        source = write_short_rows(bench.data, count, folder / "rows.parquet")
        rewrite = partial(bench.command, sys.executable, "-c", _REWRITE_PARQUET, source)
        measures: dict[str, Measure] = {
            PYARROW: partial(bench.written, rewrite),
            GROUPED: partial(bench.pack, source, "--rows=grouped"),
            OURS: partial(bench.pack, source),
        }
        bench.repeat(table, columns, measures, seconds=20)


def tenfold(bench: Bench) -> None:
    """Measure how the time and the memory of packing grow with ten times the photos."""

    def pack(source: Path, output: Path) -> Figures:
        figures, printed = timed([sys.executable, "-c", _PACK_AND_WEIGH, source, output, CORES], bench.scratch)
        worker_bytes, coordinator_bytes = json.loads(printed)
        return figures | {"worker_bytes": worker_bytes, "coordinator_bytes": coordinator_bytes}

    columns = {
        "seconds": Column("Seconds"),
        "worker_bytes": Column("Largest worker, MB", scale=1e-6),
        "coordinator_bytes": Column("Coordinator, MB", scale=1e-6),
    }
    table = bench.table("tenfold", "Packing ten times the data, encrypted and unchecked", columns)
    sources = {
        f"nra-pipeline, {count:,} photos": bench.corpus(count)
        for count in (bench.sizes.many_photos // 10, bench.sizes.many_photos)
    }
    measures = {name: partial(bench.written, partial(pack, source)) for name, source in sources.items()}
    bench.repeat(table, columns, measures, seconds=60)
    _, large = (partial(table.median, name) for name in sources)
    largest = None
    if large("seconds"):
        largest = max(large("worker_bytes"), large("coordinator_bytes"))
    table.at_most("Memory of the largest process in packing photos", ratio(largest, 1e6), 400, "MB")
