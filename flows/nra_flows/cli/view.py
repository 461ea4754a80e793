"""The `view` command."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from nra_flows.cli.common import AllowUnauthenticated, ArchiveAddress, KeyOption, note
from nra_flows.cli.report import file_name_of

app = typer.Typer()


@app.command()
def view(
    archive: ArchiveAddress,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="Default: any free port.", show_default=False)
    ] = 0,
    browser: Annotated[bool, typer.Option("--browser/--no-browser", help="Open the page in your browser.")] = True,
    keys_from: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Start with the samples whose keys are in FILE, one a line.")
    ] = None,
    key: KeyOption = None,
    allow_unauthenticated: AllowUnauthenticated = False,
) -> None:
    """Look at an archive's samples in a local page, and mark those to relabel or drop. It changes no archive."""
    import webbrowser

    import nra_reader
    from nra_writer.viewer.server import Viewer

    sample_keys = None
    if keys_from is not None:
        from nra_writer.pipeline.changes import keys_to_drop

        # The file is read as `edit --drop-from` reads its own.
        sample_keys = keys_to_drop(keys_from)
    with (
        nra_reader.open(archive, key=key, allow_unauthenticated=allow_unauthenticated) as data,
        Viewer(data, file_name_of(archive), port=port, keys=sample_keys) as viewer,
    ):
        with suppress(KeyboardInterrupt):
            print(viewer.url, flush=True)
            note("Whoever has this address, on this machine, can see the samples. Ctrl-C stops the page.")
            if browser:
                webbrowser.open(viewer.one_time_url())
            threading.Event().wait()
        unsaved = viewer.unsaved_files()
        if unsaved:
            with suppress(KeyboardInterrupt):
                note(f"\nThe page still runs, since you have not saved {' or '.join(unsaved)}. Ctrl-C again stops it.")
                threading.Event().wait()
