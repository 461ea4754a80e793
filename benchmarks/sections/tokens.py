"""These sections time rows of tokens: making them from text, writing them, and reading them as tensors."""

import json
import shutil
import sys
from functools import partial

from benchmarks.bench import OURS, Bench, size_of
from benchmarks.contenders import ROW_TOKENS
from benchmarks.inputs import write_numbered_lines, write_small_tokenizer, write_token_rows
from benchmarks.results import Column, Figures, Table, ratio

BARE = "Bare loop, encrypted"
MOSAIC = "Mosaic streaming"
MEMORY_MAP = "A memory map"
_TOOLS = {
    BARE: "bare_tokens",
    OURS: "ours",
    "litdata": "with_litdata",
    MOSAIC: "with_mosaic",
    MEMORY_MAP: "memory_map",
}
_SHORT_RUNS = 16
# Our rows of the table, with the `run_length` of each.
_ORDERS = {OURS: _SHORT_RUNS, f"{OURS}, runs of 64": 64, f"{OURS}, exact shuffle": 1}
_LOCAL = {
    "written": Column("Rows written a second", "more"),
    "size": Column("Size, as a share of 16-bit ids"),
    "first": Column("Rows read a second, first epoch", "more"),
    "read": Column("Rows read a second, later", "more"),
}
_REMOTE = {
    "read": Column("Rows a second", "more"),
    "share_of_link": Column("Share of the link, %", "more", scale=100),
    "cores_busy": Column("Cores that the reader keeps busy"),
}
_BUILD = """
import sys
from pathlib import Path
from nra_writer.manifest.load import read_manifest
from nra_writer.pipeline.run import pack_manifest
pack_manifest(read_manifest(Path(sys.argv[1])), sys.argv[2])
"""


def rows_of_tokens(bench: Bench) -> None:
    """Time writing rows of tokens from a generator, and a shuffled epoch of them, beside the peers."""
    count = bench.sizes.token_rows
    what = f"{count:,} rows of {ROW_TOKENS:,} tokens"
    local = bench.table("tokens", f"Writing {what}, and a shuffled epoch of them from memory", _LOCAL)
    remote = bench.table("remote_tokens", "A later epoch of them at 1 Gbit/s, with a round trip of 30 ms", _REMOTE)

    def write(module: str) -> Figures:
        shutil.rmtree(folder / module, ignore_errors=True)
        figures = bench.job(module, "tokens.write", source=source, output=folder / module)
        return {"written": count / figures["seconds"], "size": size_of(folder / module) / (2 * ROW_TOKENS * count)}

    def read(module: str, job: str, **options: int) -> Figures:
        figures = bench.job(module, f"tokens.{job}", source=source, path=folder / module, **options)
        return figures | {"first": count / figures["first_seconds"], "read": count / figures["seconds"]}

    with bench.folder() as folder:
        source = write_token_rows(count, ROW_TOKENS, folder / "rows.npy")
        bench.repeat(local, ["written", "size"], {name: partial(write, module) for name, module in _TOOLS.items()}, 30)
        epochs = {name: partial(read, module, "epochs") for name, module in _TOOLS.items()}
        epochs |= {name: partial(read, "ours", "epochs", run_length=length) for name, length in _ORDERS.items()}
        bench.repeat(local, ["first", "read"], epochs, seconds=20)
        streams = {
            f"In runs of {length}": partial(read, "ours", "stream", run_length=length, megabits=1000)
            for length in _ORDERS.values()
            if length > 1
        }
        bench.repeat(remote, _REMOTE, streams, seconds=25)
    _add_targets(local, remote)


def _add_targets(local: Table, remote: Table) -> None:
    for what, column, most in (("Writing rows of tokens", "written", 3), ("An epoch of tokens in runs", "read", 4)):
        local.at_most(what, ratio(local.median(BARE, column), local.median(OURS, column)), most, "times bare")
    lead = ratio(local.median(OURS, "read"), local.median(MOSAIC, "read"))
    local.at_least("An epoch of tokens in runs, against Mosaic", lead, 1, "times its rate")
    share = remote.median(f"In runs of {_SHORT_RUNS}", "share_of_link")
    remote.at_least("Streaming tokens in runs at 1 Gbit/s", share, 0.85, "times link")


def tokenizing(bench: Bench) -> None:
    """Time `normalize.tokens` on lines of text, beside only tokenizing them."""
    bare = "Bare tokenizer"
    with bench.folder() as folder:
        tokenizer = bench.tokenizer or write_small_tokenizer(bench.data, folder / "tokenizer.json")
        source = write_numbered_lines(bench.data, bench.sizes.text_lines, folder / "text.txt")
        title = f"Turning {source.stat().st_size / 1e9:.3g} GB of text into rows of {ROW_TOKENS:,} tokens"
        table = bench.table("tokenizing", title, {"seconds": Column("Seconds")})
        manifest = {"name": "tokens", "source": {"path": str(source), "unit": "line"}}
        manifest["normalize"] = {"tokens": {"tokenizer": str(tokenizer), "length": ROW_TOKENS}}
        (folder / "tokens.yaml").write_text(json.dumps(manifest))
        build = partial(bench.command, sys.executable, "-c", _BUILD, folder / "tokens.yaml")
        measures = {bare: partial(bench.bare, "tokenize", tokenizer, source), OURS: partial(bench.written, build)}
        bench.repeat(table, ["seconds"], measures, seconds=100)
    against_bare = ratio(table.median(OURS, "seconds"), table.median(bare, "seconds"))
    table.at_most("`normalize.tokens`", against_bare, 1.3, "times bare")
