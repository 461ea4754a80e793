"""`init`: a first manifest for a source."""

import os
from enum import StrEnum
from typing import Annotated, Any

import typer

from nra_flows.cli.common import Files, Json, Reading, ZipEncoding, patterns_of, show

app = typer.Typer()


class Unit(StrEnum):
    file = "file"
    line = "line"
    block = "block"
    article = "article"


@app.command()
def init(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...", help="A folder, a file, a glob or brace pattern, a URL or an hf:// address."
        ),
    ],
    name: Annotated[str | None, typer.Option(help="The manifest's name. Default: the source's.")] = None,
    config: Annotated[str | None, typer.Option(help="Which config of a Hub dataset.")] = None,
    unit: Annotated[Unit | None, typer.Option(help="What one sample of text is.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Of text and tables, such as cp1252.")] = None,
    reading: Reading = None,
    files: Files = None,
    zip_encoding: ZipEncoding = None,
    as_json: Json = False,
) -> None:
    """Look at a source, and print a commented manifest for it."""
    from nra_writer.manifest.load import parse_manifest
    from nra_writer.sources.starter import starter_manifest

    # A manifest's relative paths count from its own folder, and nobody knows yet where this one will be saved.
    paths = [path if "://" in path else os.path.abspath(os.path.expanduser(path)) for path in sources]
    source: dict[str, Any] = {
        "path": paths,
        "config": config,
        "unit": unit and unit.value,
        "encoding": encoding,
        "files": patterns_of(files),
        "zip_encoding": zip_encoding,
    }
    settings = parse_manifest({"name": name or "init", "source": source}, "The call").source
    text = starter_manifest(settings, name, reading)
    show({"manifest": text + "\n"}, text, as_json)
