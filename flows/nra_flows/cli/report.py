"""The `report` command."""

from contextlib import nullcontext
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated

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
from nra_reader.errors import EncryptionKeyError, UsageError
from nra_reader.files import write_whole
from nra_reader.units import counted

if TYPE_CHECKING:
    from nra_reader.reading.archive import Archive
    from nra_writer.quality.report.findings import Findings

app = typer.Typer()

_LEAKS_PRINTED = 5


@app.command()
def report(
    address: ArchiveAddress,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Write the report to FILE.html or FILE.json.")
    ] = None,
    index_only: Annotated[
        bool, typer.Option("--index-only", help="Do not read the images and clips that the index has no facts on.")
    ] = False,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Read every sample, to find cropped images and edited text too.")
    ] = False,
    against: Annotated[
        str | None, typer.Option("--against", metavar="ARCHIVE", help="Also find what it shares with this archive.")
    ] = None,
    key: KeyOption = None,
    against_key: Annotated[
        str | None, typer.Option("--against-key", metavar="NAME|FILE", help="The key of that other archive.")
    ] = None,
    allow_unauthenticated: AllowUnauthenticated = False,
    as_json: Json = False,
) -> None:
    """Show what is in an archive: duplicates, leaks between splits, rejects and statistics."""
    as_page = output is not None and _is_html(output)
    if against_key and against is None:
        raise UsageError("--against-key is the key of a second archive. Name that archive with --against.")

    import nra_writer
    from nra_writer.quality.report import make_report, render_html

    with (
        nra_writer.open(address, key=key, allow_unauthenticated=allow_unauthenticated) as archive,
        nullcontext() if against is None else _open_other(against, against_key, key, allow_unauthenticated) as other,
        progress_bar() as on_progress,
    ):
        full_report = make_report(
            archive,
            name=file_name_of(address),
            previews=as_page,
            index_only=index_only,
            on_progress=on_progress,
            thorough=thorough,
            against=other,
            against_name=file_name_of(against or ""),
        )
    findings = full_report.findings
    if output:
        content = render_html(full_report).encode() if as_page else msgspec.json.encode(findings) + b"\n"
        write_whole(output, content, private=True)
    show(findings, _describe(findings), as_json)
    if output:
        encrypted = findings.encrypted or (findings.against and findings.against.encrypted)
        caution = " Unlike the archive, it is not encrypted." if encrypted else ""
        note(f"Wrote {output}, which only you can read.{caution}")
    elif not as_json:
        note("Add -o report.html for a page to look at, or --json for every group.")
    if not (thorough or as_json):
        note("Add --thorough to look for cropped images and edited text too.")


def file_name_of(address: str) -> str:
    """Return the file name at the end of an archive's address, as valid UTF-8 and without any token."""
    from nra_reader.storage.addresses import is_remote, public_address

    if is_remote(address):
        address = public_address(address)
    name = PurePosixPath(address).name
    return name.encode(errors="replace").decode()


def _open_other(address: str, own_key: str | None, first_key: str | None, allow_unauthenticated: bool) -> "Archive":
    """Open the archive that `--against` names, with `own_key` if that is given.

    Otherwise its encryption key is looked up as usual, and failing that the first archive's key is tried.
    """
    import nra_writer

    keys_to_try = [own_key]
    if first_key and not own_key:
        keys_to_try = [None, first_key]
    failures = []
    for key in keys_to_try:
        try:
            return nra_writer.open(address, key=key, allow_unauthenticated=allow_unauthenticated)
        except EncryptionKeyError as error:
            failures.append(error)
    raise EncryptionKeyError(f"{failures[0]} In this command, that archive's key is given with --against-key.")


def _is_html(output: Path) -> bool:
    """Return whether the report's file is HTML and not JSON, and raise for any other name.

    That also keeps a slip of the hand from writing over the archive, so call this before the work starts.
    """
    if output.is_dir() or output.suffix.lower() not in (".html", ".htm", ".json"):
        raise UsageError(f"{output} cannot take a report. Name a file that ends in .html or .json.")
    return output.suffix.lower() != ".json"


def _describe(findings: "Findings") -> str:
    """Return the text that `report` prints: the counts, the first few leaks and shared samples, and the warnings."""
    from nra_writer.quality.duplicates.counts import describe_duplicates

    lines = [f"{counted(findings.samples, 'sample')}: {describe_duplicates(findings.counts)}"]
    for keys in findings.leaks[:_LEAKS_PRINTED]:
        more = f" and {len(keys) - 4:,} more" if len(keys) > 4 else ""
        lines.append(f"Leak: {', '.join(keys[:4])}{more}")
    if len(findings.leaks) > _LEAKS_PRINTED:
        lines.append(f"... and {counted(len(findings.leaks) - _LEAKS_PRINTED, 'more leak')}")
    other = findings.against
    if other:
        lines.append(
            f"Shared with {other.name}: {other.shared:,} of {counted(findings.samples, 'sample')} here match "
            f"{other.other_shared:,} of its {other.samples:,} ({other.looked_for})"
        )
        lines += [f"Shared: {match.key}, {match.other} ({match.kind})" for match in other.matches[:_LEAKS_PRINTED]]
        if len(other.matches) > _LEAKS_PRINTED:
            lines.append(f"... and {counted(len(other.matches) - _LEAKS_PRINTED, 'more pair')}")
    if findings.rejects or findings.unreadable:
        lines.append(f"Rejected: {len(findings.rejects):,}. Stored, but do not decode: {len(findings.unreadable):,}.")
    lines += [f"Warning: {warning}" for warning in findings.warnings]
    return "\n".join(map(one_line, lines))
