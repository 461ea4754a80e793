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
    """Return the options of the command line, or exit if one is wrong or an input is missing."""

    def path(text: str) -> Path:
        # The path is not resolved, because a virtual environment's Python is a symbolic link.
        return Path(text).expanduser().absolute()

    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nra-pipeline-benchmarks")
    data = os.environ.get("NRA_SAMPLE_DATA") or ROOT.parent / "shared" / "data"
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--peers", type=path, metavar="PYTHON", help="the Python of the peers' environment")
    add("--nra-cli", type=path, metavar="FILE", help="the stock writer")
    add("--data", type=path, metavar="DIR", default=str(data), help="holds food101/ and wikitext/")
    add("--gpt2", type=path, metavar="FILE", help="GPT-2's model.safetensors (default: from the Hub)")
    add("--tokenizer", type=path, metavar="FILE", help="GPT-2's tokenizer.json (default: from the Hub)")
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
    page = options.docs / "benchmarks.md" if options.docs else None
    for file in (options.peers, options.nra_cli, options.gpt2, options.tokenizer, page):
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
    """Return the command to show beside the figures, with the options that affect them and no local paths."""
    words = []
    if options.tiny:
        words.append("--tiny")
    if options.unhurried:
        words.append("--unhurried")
    if options.nra_cli:
        words += ["--nra-cli", "nra-cli"]
    default_repetitions = 1 if options.tiny else 3
    if options.repetitions != default_repetitions:
        words += ["--repetitions", str(options.repetitions)]
    if options.only:
        words += ["--only", *options.only]

    if not options.peers:
        return " ".join(["python -m benchmarks", *words])
    if not words:
        return "make bench"
    return f"make bench ARGS={shlex.quote(' '.join(words))}"


def load(file: Path) -> dict[str, Section]:
    """Return the sections that an earlier run saved in `file`, or an empty mapping if the file is missing."""
    try:
        if not file.exists():
            return {}
        return msgspec.json.decode(file.read_bytes(), type=dict[str, Section])
    except msgspec.DecodeError as error:
        sys.exit(f"{file} cannot be added to ({error}). Delete it, or run without --only.")


def measure(options: argparse.Namespace, sections: dict[str, Section], file: Path) -> None:
    """Run the chosen sections, add each to `sections`, and save them all to `file` after each one."""
    if not options.gpt2 and not options.tiny and _NEED_WEIGHTS.intersection(options.sections):
        try:
            options.gpt2 = download_gpt2("model.safetensors")
        except Exception as error:
            sys.exit(f"GPT-2 could not be downloaded ({error}). Give its model.safetensors with --gpt2.")
    if not options.tokenizer and not options.tiny and "tokenizing" in options.sections:
        try:
            options.tokenizer = download_gpt2("tokenizer.json")
        except Exception as error:
            sys.exit(f"GPT-2's tokenizer could not be downloaded ({error}). Give its tokenizer.json with --tokenizer.")
    versions = circumstances.versions(options.peers, options.nra_cli)
    hardware = circumstances.hardware()
    logs = options.output / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    sizes = TINY if options.tiny else FULL
    with tempfile.TemporaryDirectory(prefix="nra-bench-", dir=options.scratch) as scratch:
        isolate(Path(scratch), keep_python_path=options.tiny)
        bench = Bench(
            sizes=sizes,
            repetitions=options.repetitions,
            unhurried=options.unhurried,
            data=options.data,
            cache=options.cache,
            scratch=Path(scratch),
            logs=logs,
            peers=options.peers,
            nra_cli=options.nra_cli,
            gpt2=options.gpt2,
            tokenizer=options.tokenizer,
        )
        with closing(bench):
            for name in options.sections:
                section = Section(shown_command(options), str(date.today()), versions, hardware, options.repetitions)
                bench.tables = section.tables
                started = time.monotonic()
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
    """Write the plots and results.md to `output`, and print the targets. With `docs`, update that page too."""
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
    """Return whether the section or one of our own measurements failed. A peer's failure is only a result."""
    if section.failed:
        return True
    for table in section.tables.values():
        for name, row in table.rows.items():
            is_peer = name in (*PEERS, IMAGE_FOLDER) or name.startswith("Stock")
            if not is_peer and any(cell.failed for cell in row.cells.values()):
                return True
    return False


def main(arguments: list[str]) -> int:
    """Measure and report. Return the exit status, which is 1 if a section of this run is broken."""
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
