"""nra-pipeline beside its peers and its limits, on the same data in one run. docs/benchmarks.md has the methods."""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
import time
import traceback
from contextlib import closing
from datetime import date
from pathlib import Path

import msgspec

from benchmarks import circumstances, plots, tables
from benchmarks.bench import FULL, IMAGE_FOLDER, PEERS, TINY, Bench
from benchmarks.inputs import download_gpt2
from benchmarks.processes import ROOT, isolate
from benchmarks.results import Section
from benchmarks.sections import SECTIONS
from nra_reader.files import write_whole

_NEED_WEIGHTS = {"weights", "verify", "sizes"}
# The flow holds 4 GB three times: as parts, as a volume and as published.
_SCRATCH_BYTES = 13e9


def parse(arguments: list[str]) -> argparse.Namespace:
    def path(text: str) -> Path:
        # Not resolved, since an environment's Python is a link.
        return Path(text).expanduser().absolute()

    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nra-pipeline-benchmarks")
    data = os.environ.get("NRA_SAMPLE_DATA") or ROOT.parent / "shared" / "data"
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--peers", type=path, metavar="PYTHON", help="the Python of the peers' environment")
    add("--nra-cli", type=path, metavar="FILE", help="the stock writer")
    add("--data", type=path, metavar="DIR", default=str(data), help="holds food101/ and wikitext/")
    add("--gpt2", type=path, metavar="FILE", help="GPT-2's model.safetensors (default: from the Hub)")
    add("--only", nargs="*", choices=SECTIONS, metavar="NAME", help=f"keep the other results: {', '.join(SECTIONS)}")
    add("--repetitions", type=int, metavar="N", help="default: 3, or 1 with --tiny")
    add("--unhurried", action="store_true", help="repeat even the slow measurements")
    add("--tiny", action="store_true", help="show that everything runs; the figures mean nothing")
    add("--docs", nargs="?", type=path, const=ROOT / "docs", metavar="DIR", help="update docs/benchmarks.md too")
    add("--output", type=path, metavar="DIR", default=str(ROOT / "bench-results"), help="default: bench-results")
    add("--cache", type=path, metavar="DIR", default=str(cache), help=f"keeps the photo corpora (default: {cache})")
    add("--scratch", type=path, metavar="DIR", default="/dev/shm", help="a RAM disk (default: /dev/shm)")
    options = parser.parse_args(arguments)

    options.sections = [name for name in SECTIONS if options.only is None or name in options.only]
    if options.repetitions is None:
        options.repetitions = 1 if options.tiny else 3
    if options.repetitions < 1:
        parser.error("--repetitions is at least 1.")
    for file in (options.peers, options.nra_cli, options.gpt2, options.docs and options.docs / "benchmarks.md"):
        if file and not file.is_file():
            parser.error(f"{file} is not a file.")
    if options.sections:
        for pattern in ("food101/**/*.jpg", "wikitext/*.raw"):
            if not any(options.data.glob(pattern)):
                parser.error(f"{options.data} has no {pattern}. Give --data: docs/benchmarks.md has the layout.")
        needed = 0 if options.tiny else _SCRATCH_BYTES
        if not options.scratch.is_dir() or shutil.disk_usage(options.scratch).free < needed:
            parser.error(f"{options.scratch} is no folder with {needed / 1e9:.0f} GB free. Give --scratch.")
    return options


def shown_command(options: argparse.Namespace) -> str:
    """What bears on the figures, without this machine's paths."""
    words = ["--tiny"] * options.tiny + ["--unhurried"] * options.unhurried
    words += ["--nra-cli", "nra-cli"] * bool(options.nra_cli)
    words += ["--repetitions", str(options.repetitions)] * (options.repetitions != (1 if options.tiny else 3))
    words += ["--only", *options.only] if options.only else []
    program = "make bench" if options.peers else "python -m benchmarks"
    if not words:
        return program
    return f"{program} ARGS={shlex.quote(' '.join(words))}" if options.peers else f"{program} {' '.join(words)}"


def load(file: Path) -> dict[str, Section]:
    try:
        return msgspec.json.decode(file.read_bytes(), type=dict[str, Section]) if file.exists() else {}
    except msgspec.DecodeError as error:
        sys.exit(f"{file} cannot be added to ({error}). Delete it, or run without --only.")


def measure(options: argparse.Namespace, sections: dict[str, Section], file: Path) -> None:
    if not options.gpt2 and not options.tiny and _NEED_WEIGHTS.intersection(options.sections):
        try:
            options.gpt2 = download_gpt2()
        except Exception as error:
            sys.exit(f"GPT-2 could not be downloaded ({error}). Give its model.safetensors with --gpt2.")
    versions, hardware = circumstances.versions(options.peers, options.nra_cli), circumstances.hardware()
    logs = options.output / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="nra-bench-", dir=options.scratch) as scratch:
        isolate(Path(scratch), keep_python_path=options.tiny)
        bench = Bench(
            sizes=TINY if options.tiny else FULL,
            repetitions=options.repetitions,
            unhurried=options.unhurried,
            data=options.data,
            cache=options.cache,
            scratch=Path(scratch),
            logs=logs,
            peers=options.peers,
            nra_cli=options.nra_cli,
            gpt2=options.gpt2,
        )
        with closing(bench):
            for name in options.sections:
                section = Section(shown_command(options), str(date.today()), versions, hardware, options.repetitions)
                bench.tables, started = section.tables, time.monotonic()
                try:
                    SECTIONS[name](bench)
                except Exception as error:
                    traceback.print_exc()
                    section.failed = f"{type(error).__name__}: {error}"
                section.seconds = time.monotonic() - started
                print(f"{name}: {section.seconds:.0f} s", file=sys.stderr)
                sections[name] = section
                write_whole(file, msgspec.json.format(msgspec.json.encode(sections)))


def report(sections: dict[str, Section], output: Path, docs: Path | None) -> None:
    pictures = plots.draw(sections, output)
    blocks = tables.blocks(sections, pictures)
    (output / "results.md").write_text("\n\n".join(blocks.values()) + "\n", encoding="utf-8")
    print(f"{blocks['targets']}\n\nThe tables are in {output / 'results.md'}")
    if docs:
        (docs / "images").mkdir(exist_ok=True)
        for name in pictures.values():
            shutil.copyfile(output / name, docs / "images" / name)
        blocks = tables.blocks(sections, {key: f"images/{name}" for key, name in pictures.items()})
        page = docs / "benchmarks.md"
        page.write_text(tables.fill(page.read_text(encoding="utf-8"), blocks), encoding="utf-8")


def is_broken(section: Section) -> bool:
    """A peer's failure is a result. Any other is a fault here."""
    rows = [(name, row) for table in section.tables.values() for name, row in table.rows.items()]
    own = [row for name, row in rows if name not in (*PEERS, IMAGE_FOLDER) and not name.startswith("Stock")]
    return bool(section.failed) or any(cell.failed for row in own for cell in row.cells.values())


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    file = options.output / "results.json"
    sections = {} if options.only is None else load(file)
    if options.sections:
        measure(options, sections, file)
    if not sections:
        sys.exit(f"{file} has no results yet. Name some sections after --only, or leave it out.")
    report({name: sections[name] for name in SECTIONS if name in sections}, options.output, options.docs)
    return int(any(is_broken(sections[name]) for name in options.sections))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
