"""These sections time packing, extracting and verifying, each beside the bare loop."""

from functools import partial
from pathlib import Path

from benchmarks.bench import OURS, Bench, Measure, size_of
from benchmarks.inputs import write_weights
from benchmarks.results import Column, Table

BARE = "Bare loop"


def model_name(bench: Bench) -> str:
    return "GPT-2" if bench.gpt2 else "generated weights"


def pack_and_extract(bench: Bench) -> None:
    """Time packing a model's weights and extracting them again."""
    with bench.folder() as folder:
        source = write_weights(bench.gpt2, folder / "model")
        weights = source / "model.safetensors"
        archive = folder / "model.nra"
        blocks = folder / "blocks"
        columns = {"pack": Column("Packing, seconds"), "extract": Column("Extracting, seconds")}
        table = bench.table(
            "weights", f"Packing and extracting {model_name(bench)} ({size_of(source) / 1e6:.0f} MB)", columns
        )
        bench.ours("pack", source, "-o", archive)
        bench.bare("seal", weights, blocks)
        bare = partial(bench.written, partial(bench.bare, "seal", weights))
        _compare(bench, table, "pack", bare, partial(bench.pack, source))
        bare = partial(bench.written, partial(bench.bare, "extract", blocks))
        ours = partial(bench.written, partial(bench.ours, "extract", archive, "-o"))
        _compare(bench, table, "extract", bare, ours)


def verify(bench: Bench) -> None:
    """Time a full verification of an archive of photos and of one of weights."""
    subjects = {"photos": f"{bench.sizes.photos:,} photos", "weights": model_name(bench)}
    columns = {column: Column(f"{subject[0].upper()}{subject[1:]}, seconds") for column, subject in subjects.items()}
    table = bench.table("verify", "Verifying in full", columns)

    def measure(column: str, source: Path, bare_source: Path) -> None:
        with bench.folder() as folder:
            bench.ours("pack", source, "-o", folder / "archive.nra", "--check", "none")
            bench.bare("seal", bare_source, folder / "blocks")
            bare = partial(bench.bare, "check", folder / "blocks")
            ours = partial(bench.ours, "verify", folder / "archive.nra")
            _compare(bench, table, column, bare, ours)

    photos = bench.corpus(bench.sizes.photos)
    measure("photos", photos, photos)
    with bench.folder() as folder:
        model = write_weights(bench.gpt2, folder / "model")
        measure("weights", model, model / "model.safetensors")


def _compare(bench: Bench, table: Table, column: str, bare: Measure, ours: Measure) -> None:
    """Record the bare loop's time and ours in `column`."""
    measures = {BARE: lambda: {column: bare()["seconds"]}, OURS: lambda: {column: ours()["seconds"]}}
    bench.repeat(table, [column], measures, seconds=30)
