"""This section measures the sizes of the archives. Builds are reproducible, so each is made once."""

import shutil
from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.bench import OURS, OURS_PLAIN, PEERS, Bench, Measure, size_of
from benchmarks.contenders.writing import labelled_photos
from benchmarks.results import Column

SOURCE = "Source"
STOCK = "Stock writer, plain"
_CHECKPOINTS = 8


def archives(bench: Bench) -> None:
    """Record the size of photos, text, weights and checkpoints in each tool's format."""
    table = bench.table("sizes", "Size, in MB", {})

    def measure(column: str, title: str, source: Path, plain: bool = True, **others: Measure) -> None:
        """Add a column with the size of `source`, of our archives, of the stock one and of what `others` write."""
        table.columns[column] = Column(title, scale=1e-6, digits=4)
        measures = {SOURCE: lambda: {"bytes": size_of(source)}, OURS: partial(bench.pack, source)}
        if plain:
            measures[OURS_PLAIN] = partial(bench.pack, source, "--no-encrypt")
        measures[STOCK] = partial(bench.written, partial(bench.stock_pack, source))
        for name, write in (measures | others).items():
            bench.record(table, [column], name, lambda write=write: {column: write()["bytes"]})

    def peers(job: str, source: Path, **options: int) -> dict[str, Measure]:
        return {name: partial(bench.peer_pack, module, job, source, **options) for name, module in PEERS.items()}

    with bench.folder() as folder:
        photos = shutil.copytree(bench.data / "food101", folder / "photos", copy_function=shutil.copyfile)
        # The copy of a read-only folder is read-only.
        for path in (photos, *photos.glob("**/")):
            path.chmod(0o700)
        title = f"{len(labelled_photos(str(photos))):,} real photos"
        measure("photos", title, photos, **peers("writing.photos", photos, shard=bench.sizes.shard))

        lines = inputs.lines_of(bench.data)
        articles = inputs.articles_of(bench.data)
        (folder / "lines.txt").write_text("".join(lines), encoding="utf-8")
        by_line = inputs.write_files(lines, folder / "lines")
        measure("lines", f"WikiText, {len(lines):,} lines", by_line, **peers("writing.lines", folder / "lines.txt"))
        measure("articles", f"WikiText, {len(articles):,} articles", inputs.write_files(articles, folder / "articles"))

        model = inputs.write_weights(bench.gpt2, folder / "model")
        title = "GPT-2" if bench.gpt2 else "Generated weights"
        measure("weights", title, model)
        checkpoints = inputs.write_checkpoints(model / "model.safetensors", _CHECKPOINTS, folder / "checkpoints")
        measure("checkpoints", f"{_CHECKPOINTS} checkpoints", checkpoints, plain=False)
