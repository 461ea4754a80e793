"""What the commands share: options, output and the progress bar."""

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec
import typer

from nra_reader.progress import OnProgress, Progress

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
ArchiveAddress = Annotated[
    str, typer.Argument(metavar="ARCHIVE", help="A path, an http(s):// URL or hf://datasets/ORG/REPO[@REVISION]/PATH.")
]
KeyOption = Annotated[
    str | None, typer.Option("--key", metavar="NAME|FILE", help="A key's name in the key folder, or a key file.")
]
OpaqueNames = Annotated[
    bool | None,
    typer.Option(
        "--opaque-names/--no-opaque-names",
        help="Hide file names from whoever has no key, and from the stock client. Default: hidden if encrypted.",
        show_default=False,
    ),
]
AllowUnauthenticated = Annotated[
    bool,
    typer.Option("--allow-unauthenticated", help="Open an encrypted archive that has no authenticated index."),
]
DependsOn = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH",
        help="A file, folder or pattern that your code reads, or `none`. May be repeated. Without it, each run runs "
        "your code again.",
        show_default=False,
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Redo all of the work, and reuse nothing from earlier runs.")]

_SECONDS_BETWEEN_LOG_LINES = 10
# A name from a source may hold line ends or a terminal's escape codes.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}
_CONTROLS_BUT_LAYOUT = {code: text for code, text in _CONTROLS.items() if chr(code) not in "\n\t"}
Reading = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Take this one of the readings that a refusal has offered.")
]
Files = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FIELD=PATTERN", help="A field's files, as in image={split}/{label}/{id}.jpg. May be repeated."
    ),
]
ZipEncoding = Annotated[str | None, typer.Option(metavar="NAME", help="Of the names in a zip. Default: UTF-8.")]


def dependencies_of(given: list[str] | None) -> list[str] | None:
    """Return the values of `--depends-on` as a manifest's list. `none` gives an empty list, and no option None."""
    if not given:
        return None
    return [entry for entry in given if entry not in ("none", "")]


def patterns_of(given: list[str] | None) -> dict[str, list[str]] | None:
    """Turn the values of `--files` into source.files. A bare pattern puts each file in the field of its kind."""
    patterns: dict[str, list[str]] = {}
    for text in given or ():
        if match := re.fullmatch(r"(\w+|\*)=(.+)", text, re.DOTALL):
            field, pattern = match.groups()
            patterns.setdefault(field, []).append(pattern)
        else:
            patterns.setdefault("*", []).append(text)
    return patterns or None


def one_line(text: str) -> str:
    """Return `text` with its control characters escaped, line ends too, so that it prints safely as one line."""
    return text.translate(_CONTROLS)


def show(value: Any, text: str, as_json: bool) -> None:
    """Print a command's result on standard output: `value` as JSON if `as_json`, and otherwise `text`."""
    if not as_json:
        print(text.translate(_CONTROLS_BUT_LAYOUT))
        return
    # Unlike msgspec, `json` takes a path that is not UTF-8, and its output is ASCII in any locale.
    print(json.dumps(msgspec.to_builtins(value, enc_hook=str), separators=(",", ":")))


def note(text: str) -> None:
    """Print a message that is not the command's result, on standard error."""
    print(text.translate(_CONTROLS_BUT_LAYOUT), file=sys.stderr, flush=True)


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    """Yield a callback that shows progress: as a bar on a terminal, and otherwise as a line every few seconds."""
    if not sys.stderr.isatty():
        logged_at = time.monotonic()

        def log(progress: Progress) -> None:
            nonlocal logged_at
            if time.monotonic() - logged_at >= _SECONDS_BETWEEN_LOG_LINES:
                logged_at = time.monotonic()
                note(str(progress))

        yield log
        return

    from rich.console import Console
    from rich.progress import BarColumn, TextColumn
    from rich.progress import Progress as Bar

    # The bar has no refreshing thread, since workers are forked only from a process that has one thread.
    columns = BarColumn(24), TextColumn("{task.description}", markup=False)
    with Bar(*columns, console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda progress: bar.update(task, completed=progress.fraction, description=str(progress), refresh=True)
