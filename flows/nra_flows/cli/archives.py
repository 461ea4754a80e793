"""The commands that read an archive."""

import json
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import typer

from nra_flows.cli.common import (
    AllowUnauthenticated,
    ArchiveAddress,
    Json,
    KeyOption,
    note,
    one_line,
    progress_bar,
    show,
)
from nra_reader.errors import UsageError
from nra_reader.files import user_path
from nra_reader.units import counted, format_size

if TYPE_CHECKING:
    from nra_reader.format.described import Info
    from nra_reader.reading.archive import Archive

app = typer.Typer()
Split = Annotated[str | None, typer.Option(metavar="NAME", help="Only this split.")]
_NAMES_SHOWN = 20


@app.command()
def verify(
    archive: ArchiveAddress,
    level: Annotated[
        Literal["structure", "sample", "full"],
        typer.Option(help="`structure` reads the index and manifest, `sample` some blocks too, `full` every byte."),
    ] = "full",
    key: KeyOption = None,
    allow_unauthenticated: AllowUnauthenticated = False,
    as_json: Json = False,
) -> None:
    """Check an archive, and name the samples that damage touches. Without the key, check what can be checked."""
    from nra_reader.format.head import RECOVERY
    from nra_reader.verification import verifier as verifying

    with progress_bar() as on_progress:
        result = verifying.verify(
            archive, level, key=key, allow_unauthenticated=allow_unauthenticated, on_progress=on_progress
        )
    checked = f"{counted(result.blocks_checked, 'block')} checked, at the level {level}"
    if not result.ok:
        verdict = "DAMAGED"
    elif result.key_missing:
        verdict = "no damage was found, but without the key"
    else:
        verdict = "sound"
    lines = [f"{result.address}: {verdict} ({checked})"]
    lines += [f"  {problem}" for problem in result.problems]
    sample_keys = result.damaged_samples
    if sample_keys:
        lines.append(f"The damage touches {counted(len(sample_keys), 'sample')}:")
        lines += [f"  {one_line(sample_key)}" for sample_key in sample_keys[:_NAMES_SHOWN]]
        if len(sample_keys) > _NAMES_SHOWN:
            lines.append("  ... (--json lists them all)")
    lines += [f"Not checked: {what}" for what in result.unchecked]
    lines += [f"Warning: {warning}" for warning in result.warnings]
    show(result, "\n".join(lines), as_json)
    if not result.ok:
        note(f"Error: {result.address} is damaged: {result.problems[0]}. {RECOVERY}")
        raise typer.Exit(1)


@app.command()
def info(
    archive: ArchiveAddress,
    key: KeyOption = None,
    allow_unauthenticated: AllowUnauthenticated = False,
    as_json: Json = False,
) -> None:
    """Say what an archive holds, and where its bytes went."""
    with _open(archive, None, key, allow_unauthenticated) as data:
        facts = data.info
        value = {"address": data.address, "features": data.features} | msgspec.structs.asdict(facts)
        show(value, _describe(data, facts), as_json)


@app.command()
def ls(
    archive: ArchiveAddress,
    split: Split = None,
    long: Annotated[bool, typer.Option("--long", "-l", help="Give each file's size too.")] = False,
    key: KeyOption = None,
    allow_unauthenticated: AllowUnauthenticated = False,
    as_json: Json = False,
) -> None:
    """List an archive's files, one id a line."""
    from nra_reader.reading.archive import stored_entries

    with _open(archive, split, key, allow_unauthenticated) as data:
        files = ((entry, file) for entry in stored_entries(data) for file in entry.files)
        if not as_json:
            for entry, file in files:
                size_column = f"{file.size:>12}  " if long else ""
                print(size_column + one_line(file.id(entry.key)))
            return
        # The JSON is printed file by file, since there may be millions of files.
        print('{"files":[', end="")
        separator = ""
        for entry, file in files:
            row = {"id": file.id(entry.key), "key": entry.key, "field": file.field, "size": file.size}
            print(separator + json.dumps(row), end="")
            separator = ","
        print("]}")


@app.command()
def extract(
    archive: ArchiveAddress,
    folder: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The folder to write into.")],
    form: Annotated[
        Literal["files", "webdataset", "parquet"],
        typer.Option("--format", help="Each file under its id, tar shards, or a folder for `datasets.load_dataset`."),
    ] = "files",
    split: Split = None,
    key: KeyOption = None,
    allow_unauthenticated: AllowUnauthenticated = False,
    as_json: Json = False,
) -> None:
    """Write an archive's files into a folder, byte for byte. Nothing is written outside it."""
    if "://" in folder:
        raise UsageError(f"{folder} is an address. Name a local folder to write into.")
    output = user_path(folder)
    with _open(archive, split, key, allow_unauthenticated) as data, progress_bar() as on_progress:
        if form == "webdataset":
            from nra_writer.export.webdataset import extract_webdataset

            samples = extract_webdataset(data, output, on_progress)
            value = {"samples": samples}
            text = f"Wrote {counted(samples, 'sample')} as WebDataset shards in {output}"
        elif form == "parquet":
            written = data.to_parquet(output, on_progress=on_progress)
            value = msgspec.structs.asdict(written)
            text = f"Wrote {counted(written.samples, 'sample')} as {counted(written.files, 'Parquet file')} in {output}"
            for name, renamed in written.renamed.items():
                text += f"\n`datasets` refuses a split called {name!r}, so it is called {renamed}"
            for name in written.json_fields:
                text += f"\nThe values of {name!r} fit no one Arrow type, so that column holds JSON"
        else:
            from nra_writer.export.files import extract_files

            extracted = extract_files(data, output, on_progress)
            value = msgspec.structs.asdict(extracted)
            text = f"Wrote {counted(extracted.files, 'file')}, {format_size(extracted.bytes)}, in {output}"
            for file_id, path in extracted.renamed.items():
                text += f"\n{file_id!r} is no usable path inside that folder, so it is at {path}"
    show({"folder": output} | value, text, as_json)


def _open(address: str, split: str | None, key: str | None, allow_unauthenticated: bool) -> "Archive":
    """Open an archive. The reader is imported here, so that `--help` need not load it."""
    import nra_reader

    return nra_reader.open(address, split=split, key=key, allow_unauthenticated=allow_unauthenticated)


def _describe(data: "Archive", facts: "Info") -> str:
    """Return the text that `info` prints: one aligned row for each fact that applies to this archive."""

    def describe_field(name: str) -> str:
        feature = data.features[name]
        names = f", {len(feature['names']):,} names" if "names" in feature else ""
        missing = f", missing in {facts.missing[name]:,}" if name in facts.missing else ""
        return f"{one_line(name)} ({feature['type']}{names}{missing})"

    layout = f"stock, {facts.layout}"
    if facts.format_version:
        layout = f"indexed, format version {facts.format_version}"
        if facts.rows == "grouped":
            layout += ", with grouped rows"

    samples = f"{facts.samples:,}"
    if facts.splits:
        splits = ", ".join(f"{one_line(name)} {count:,}" for name, count in facts.splits.items())
        samples += f" ({splits})"

    set_aside = ""
    if facts.rejected or facts.dropped:
        set_aside = f"{facts.rejected:,} rejected, {facts.dropped:,} dropped"

    volumes = ""
    if facts.volumes:
        volumes = (
            f"{len(facts.volumes):,}; {counted(facts.shared_between_volumes, 'file')} lie in an earlier volume, "
            "and their own volume's stock manifest omits them"
        )

    layers = ""
    if facts.layers:
        reasons = "; ".join(facts.reasons_to_compact)
        advice = f"Compacting would pay: {reasons}." if reasons else "Compacting would save little."
        layers = f"{facts.layers:,}. {advice} The stock client sees the edits only after `compact`."

    encryption = "none"
    if facts.encrypted:
        key = f"key {facts.key_fingerprint}" if facts.key_fingerprint else "no authenticated index"
        visibility = "hidden" if facts.opaque_names else "visible"
        encryption = f"{key}; names {visibility}"

    rows = {
        "layout": layout,
        "samples": samples,
        "set aside": set_aside,
        "fields": ", ".join(map(describe_field, data.features)),
        "files": f"{facts.files:,}, of which {facts.duplicates:,} are duplicates that are stored once",
        "volumes": volumes,
        "layers": layers,
        "encryption": encryption,
        "content": f"{format_size(facts.file_bytes)}, or {format_size(facts.unique_bytes)} without duplicates",
        "size": f"{format_size(facts.archive_bytes)}: blocks {format_size(facts.block_bytes)}, "
        f"index {format_size(facts.index_bytes)}, stock manifest {format_size(facts.manifest_bytes)}",
    }
    lines = [data.address, *(f"  {name:<11}{text}" for name, text in rows.items() if text)]
    return "\n".join(lines + [f"Warning: {warning}" for warning in facts.warnings])
