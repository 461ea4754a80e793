"""The commands that write one archive, and make keys."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import msgspec
import typer

from nra_flows.cli.common import (
    AllowUnauthenticated,
    DependsOn,
    Files,
    Force,
    Json,
    KeyOption,
    OpaqueNames,
    Reading,
    ZipEncoding,
    dependencies_of,
    note,
    patterns_of,
    progress_bar,
    show,
)
from nra_reader.errors import EncryptionKeyError, NraError, UsageError

if TYPE_CHECKING:
    from nra_writer.pipeline.interfaces import Summary

app = typer.Typer()
T = TypeVar("T")
# The output is text, since a Path would turn an address into a folder named `hf:`.
Output = Annotated[str, typer.Option("--output", "-o", metavar="FILE.nra", help="The archive to write.")]
Workers = Annotated[int | None, typer.Option(min=1, metavar="N", help="Worker processes. Default: one a core.")]
VolumeSize = Annotated[str, typer.Option(metavar="SIZE", help="Past this, the archive becomes several volumes.")]


def option(metavar: str, help: str) -> Any:
    """Return a command-line option whose help shows no default."""
    return typer.Option(metavar=metavar, help=help, show_default=False)


def or_false(name: str | None) -> str | Literal[False] | None:
    """Return False for the word `false`, by which an option turns a setting off. Return any other value as it is."""
    return False if name == "false" else name


def run_or_ask_for_reading(run: Callable[[int | None], T], reading: int | None, as_json: bool) -> T:
    """Call `run` with the number of the chosen reading of the source, or with None, and return its result.

    If `run` refuses and offers several readings, a user at a terminal is asked for one, and `run` is called again.
    """
    try:
        return run(reading)
    except NraError as error:
        offers_readings = "--reading N" in error.advice
        can_ask = offers_readings and not as_json and sys.stdin.isatty() and sys.stderr.isatty()
        if not can_ask:
            raise
        note(str(error))
        numbers = [str(number + 1) for number in range(len(error.readings))]
        answer = typer.prompt("Which reading? Enter stops", default="", show_default=False, err=True).strip()
        if answer not in numbers:
            raise UsageError("No reading was chosen, so nothing was written.") from None
    return run(int(answer))


@app.command()
def pack(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Folders, files, glob or brace patterns, or addresses.")
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE.nra", help="The archive to write, here or in a bucket."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say how it would be read, and show the first samples.")
    ] = False,
    encrypt: Annotated[bool, typer.Option(help="Encrypt the blocks and the index.")] = True,
    key: KeyOption = None,
    opaque_names: OpaqueNames = None,
    check: Annotated[Literal["none", "header", "decode"], typer.Option(help="How far media is read.")] = "decode",
    max_rejected: Annotated[
        str | None, typer.Option(metavar="N|P%", help="Fail past this many bad samples. Default: 10 or 1%.")
    ] = None,
    workers: Workers = None,
    volume_size: VolumeSize = "8GB",
    rows: Annotated[
        Literal["files", "grouped"], typer.Option(help="`grouped` stores many small samples in one file.")
    ] = "files",
    verify: Annotated[bool, typer.Option("--verify", help="Verify in full before the file gets its name.")] = False,
    unit: Annotated[
        Literal["file", "line", "block", "article"] | None,
        typer.Option(help="What one sample of text is. Default: a file."),
    ] = None,
    reading: Reading = None,
    files: Files = None,
    zip_encoding: ZipEncoding = None,
    drawn_on: Annotated[
        str | None,
        typer.Option(metavar="upright|stored", help="Which way up boxes and masks are, on photos that EXIF turns."),
    ] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Of text and tables. Default: UTF-8.")] = None,
    label: Annotated[
        str | None, typer.Option(metavar="FIELD", help="The field that holds the class, or `false`.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Put every sample in this split.")] = None,
    salvage: Annotated[bool, typer.Option("--salvage", help="Keep what precedes the damage in a shard.")] = False,
    kind: Annotated[
        str | None, option("KIND", "folder, table, text, arrays, webdataset or model. Default: detected.")
    ] = None,
    include: Annotated[list[str] | None, option("GLOB", "Take only the files that match. May be repeated.")] = None,
    exclude: Annotated[list[str] | None, option("GLOB", "Leave out the files that match. May be repeated.")] = None,
    records: Annotated[str | None, option("KEY", "The path to the rows in JSON or XML.")] = None,
    join: Annotated[str | None, option("TABLE|FOLDER", "What describes the media files, or `false`.")] = None,
    join_column: Annotated[str | None, option("NAME", "The column of that table that names the files.")] = None,
    split_column: Annotated[str | None, option("NAME", "The column that gives each row's split, or `false`.")] = None,
    delimiter: Annotated[str | None, option("CHAR", "Between a CSV's cells. Also `tab` or `whitespace`.")] = None,
    header_line: Annotated[int | None, option("N", "The line of a CSV's header.")] = None,
    columns: Annotated[str | None, option("A,B,...", "The columns' names, for a CSV that has no header.")] = None,
    quoted: Annotated[
        bool | None, typer.Option(help="Whether a CSV's quotes enclose cells.", show_default=False)
    ] = None,
    transform: Annotated[
        str | None, option("MODULE:NAME", "A function of yours that each sample goes through.")
    ] = None,
    depends_on: DependsOn = None,
    force: Force = False,
    allow_unauthenticated: AllowUnauthenticated = False,
    as_json: Json = False,
) -> None:
    """Write one archive from a source, with no Prefect. A run that was killed carries on when repeated."""
    from nra_writer.pipeline import pack as packing

    if join_column and not or_false(join):
        raise UsageError("--join-column is a column of the table that --join names. Give that too.")
    join_setting = {"table": join, "column": join_column} if join_column else or_false(join)
    if delimiter in ("tab", "\\t"):
        delimiter = "\t"
    column_names = columns and [name.strip() for name in columns.split(",")]
    source: dict[str, Any] = {
        "unit": unit,
        "encoding": encoding,
        "label": or_false(label),
        "split": split,
        "kind": kind,
        "salvage": salvage,
        "allow_unauthenticated": allow_unauthenticated,
        "records": records,
        "include": include or None,
        "exclude": exclude or None,
        "split_column": or_false(split_column),
        "join": join_setting,
        "delimiter": delimiter,
        "header_line": header_line,
        "columns": column_names,
        "quoted": quoted,
        "files": patterns_of(files),
        "zip_encoding": zip_encoding,
        "drawn_on": drawn_on,
    }
    if dry_run:
        from nra_writer.pipeline.preview import preview_pack

        manifest = packing.manifest_of(
            source | {"path": sources},
            encrypt=False,
            opaque_names=False,
            check=check,
            max_rejected=max_rejected,
            workers=workers,
            volume_size=volume_size,
        )
        manifest = packing.with_dependencies(manifest, dependencies_of(depends_on))
        with packing.in_words_of_pack():
            preview = run_or_ask_for_reading(partial(preview_pack, manifest, transform), reading, as_json)
        show(preview, str(preview), as_json)
        return
    if output is None:
        raise UsageError("Name the archive to write, as in -o data.nra, or look first with --dry-run.")

    def write(reading: int | None) -> "Summary":
        with progress_bar() as on_progress:
            return packing.pack(
                sources,
                output,
                encrypt=encrypt,
                key=key,
                opaque_names=opaque_names,
                check=check,
                max_rejected=max_rejected,
                workers=workers,
                volume_size=volume_size,
                rows=rows,
                verify=verify,
                reading=reading,
                transform=transform,
                depends_on=dependencies_of(depends_on),
                force=force,
                on_progress=on_progress,
                announce=note,
                **source,
            )

    summary = run_or_ask_for_reading(write, reading, as_json)
    _show_written(summary, output, verify, as_json)
    if rows == "files" and summary.would_gain_from_groups:
        note("Most of this archive is the index of its small rows. --rows grouped makes it far smaller, and faster.")


@app.command()
def rekey(
    archive: Annotated[str, typer.Argument(metavar="ARCHIVE", help="A path or an address.")],
    output: Output,
    new_key: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="The key to write with. Default: a new one, made in the key folder."),
    ] = None,
    key: KeyOption = None,
    opaque_names: OpaqueNames = None,
    workers: Workers = None,
    volume_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most that a volume holds. Default: about as now.")
    ] = None,
    allow_unauthenticated: AllowUnauthenticated = False,
    as_json: Json = False,
) -> None:
    """Write an archive again under a new key, and verify it. Copies of the old one still open with the old key."""
    from nra_writer.pipeline.local_store import require_replaceable
    from nra_writer.pipeline.rekey import plan_rekey
    from nra_writer.pipeline.run import output_path, pack_manifest

    # Planning makes a key, which a refused run should not leave behind.
    require_replaceable(output_path(output))
    manifest, new_key_name = plan_rekey(
        archive, output_path(output), key, new_key, allow_unauthenticated, announce=note
    )
    size = volume_size or manifest.archive.volume_size
    archive_settings = msgspec.structs.replace(manifest.archive, volume_size=size, opaque_names=opaque_names)
    run_settings = msgspec.structs.replace(manifest.run, workers=workers)
    manifest = msgspec.structs.replace(manifest, archive=archive_settings, run=run_settings)
    with progress_bar() as on_progress:
        summary = pack_manifest(manifest, output, key=new_key_name, verify=True, on_progress=on_progress)
    _show_written(summary, output, verified=True, as_json=as_json)


@app.command()
def keygen(
    name: Annotated[
        str, typer.Argument(metavar="[NAME|FILE]", help="A name in the key folder, or a file's path.")
    ] = "default",
    as_json: Json = False,
) -> None:
    """Make a key that only you can read. It never overwrites one, and never prints one."""
    from nra_reader.format.keys import key_path, make_key

    path = key_path(name)
    try:
        key = make_key(path)
    except FileExistsError:
        raise EncryptionKeyError(
            f"{path} exists, and archives may depend on it. To make another key, give it a name: keygen NAME."
        ) from None
    text = f"Made the key {path} (fingerprint {key.fingerprint}). Back it up: no other opens its archives."
    show({"path": path, "fingerprint": key.fingerprint}, text, as_json)


def _show_written(summary: "Summary", output: str, verified: bool, as_json: bool) -> None:
    """Print the summary of the archive that was written to `output`, and where its remarks are listed, if any."""
    from nra_writer.pipeline.run import output_path, work_folder_of

    remarks_file = work_folder_of(output_path(output)).remarks
    remarks = remarks_file if remarks_file.exists() else None
    headline = f"Wrote {output}, verified" if verified else f"Wrote {output}"
    lines = [headline, str(summary)]
    if remarks:
        lines.append(f"What was set aside or noticed is listed in {remarks}")
    show({"archive": output, "remarks": remarks} | msgspec.structs.asdict(summary), "\n".join(lines), as_json)
