"""The commands that run flows: build, release, publish, audit, serve and deploy, and the rehearsal."""

import os
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nra_flows.cli.common import DependsOn, Force, Json, OpaqueNames, dependencies_of, note, progress_bar, show
from nra_reader.errors import UsageError

if TYPE_CHECKING:
    from nra_writer.manifest.schedule import Schedule

app = typer.Typer()


def _option(metavar: str, help: str) -> Any:
    """Return a command-line option whose help shows no default."""
    return typer.Option(metavar=metavar, help=help, show_default=False)


To = Annotated[
    str | None,
    _option(
        "TARGET",
        "A folder, hf://datasets/ORG/REPO or s3://BUCKET/PATH. Default: publish.to, NRA_PUBLISH_TO, ./published.",
    ),
]
Work = Annotated[
    str | None, _option("DIR", "A folder or s3://BUCKET/PATH for work in progress. Default: NRA_WORK, else ./work.")
]
Workers = Annotated[int | None, typer.Option(min=1, metavar="N", help="Worker processes. Default: one a core.")]
Dask = Annotated[str | None, _option("WHERE", "Work on Dask: `local`, a scheduler's address, or `none`.")]
DiskBudget = Annotated[str | None, _option("SIZE", "The most that the work folder may hold, such as 100GB.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and publish nothing.")]
Replace = Annotated[
    bool,
    typer.Option("--replace", help="Replace an archive with another key or source, or many more samples."),
]
AuditCron = Annotated[
    str, typer.Option(metavar="CRON", envvar="NRA_AUDIT_CRON", help="When to audit, in UTC, or `none`.")
]
_SUNDAYS = "0 6 * * 0"


class Check(StrEnum):
    none = "none"
    header = "header"
    decode = "decode"


class Level(StrEnum):
    structure = "structure"
    sample = "sample"
    full = "full"


@app.command()
def build(
    manifest: Annotated[str, typer.Argument(metavar="NAME|FILE", help="A manifest's name, or its file.")],
    to: To = None,
    work: Work = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="A trial of the first N samples, under a name of its own.")
    ] = None,
    dry_run: DryRun = False,
    workers: Workers = None,
    dask: Dask = None,
    disk_budget: DiskBudget = None,
    volume_size: Annotated[str | None, _option("SIZE", "Start a new volume past this size, such as 8GB.")] = None,
    max_rejected: Annotated[str | None, _option("N|P%", "Fail past this many bad samples.")] = None,
    check: Annotated[Check | None, typer.Option(help="How far each image and clip is read.")] = None,
    encrypt: Annotated[bool | None, typer.Option(help="Encrypt the archive.", show_default=False)] = None,
    opaque_names: OpaqueNames = None,
    revision: Annotated[str | None, _option("REF", "The source's branch, tag or commit on the Hub.")] = None,
    replace: Replace = False,
    force: Force = False,
    depends_on: DependsOn = None,
    as_json: Json = False,
) -> None:
    """Fetch a manifest's source, then write, verify and publish its archive. An option overrides the manifest."""
    from nra_flows.options import configured

    options = {
        "workers": workers,
        "dask": dask,
        "disk_budget": disk_budget,
        "volume_size": volume_size,
        "max_rejected": max_rejected,
        "check": check and check.value,
        "encrypt": encrypt,
        "opaque_names": opaque_names,
        "revision": revision,
        "depends_on": dependencies_of(depends_on),
    }
    # A wrong manifest is reported before Prefect is loaded.
    settings = configured(manifest, **options)
    if dry_run:
        from nra_flows.dry_run import preview_build

        preview = preview_build(settings, to, work, limit, replace)
        show(preview.value, preview.text, as_json)
    else:
        _run_flow(
            "build", as_json, manifest=manifest, to=to, work=work, limit=limit, replace=replace, force=force, **options
        )


@app.command()
def release(
    name: Annotated[str, typer.Argument(metavar="NAME|FILE", help="A release's name, or its file.")],
    tag: Annotated[str, typer.Option(help="The release's tag, such as v1, or {date}. A tag never moves.")],
    to: To = None,
    work: Work = None,
    dry_run: DryRun = False,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Build a published tag again, and say whether the bytes match.")
    ] = False,
    workers: Workers = None,
    dask: Dask = None,
    disk_budget: DiskBudget = None,
    replace: Replace = False,
    as_json: Json = False,
) -> None:
    """Build a set of archives, publish them together or not at all, and tag them."""
    from nra_flows.options import own_paths, work_folder
    from nra_writer import publish

    if dry_run and rebuild:
        raise UsageError("--rebuild publishes nothing, and has no dry run. Drop one of the two.")
    settings = publish.load_release(name)
    if dry_run:
        target = publish.open_target(publish.default_target(settings, to))
        exclude = own_paths(work_folder(work, settings.name), target)
        preview = publish.preview_release(
            settings, tag, target, may_create_key=not target.remote, replace=replace, exclude=exclude
        )
        show(preview, str(preview), as_json)
    else:
        options = {"workers": workers, "dask": dask, "disk_budget": disk_budget, "replace": replace, "rebuild": rebuild}
        _run_flow("release", as_json, name=name, tag=tag, to=to, work=work, **options)


@app.command()
def publish(
    archive: Annotated[Path, typer.Argument(metavar="ARCHIVE", help="An archive that `pack` made.")],
    to: To = None,
    name: Annotated[str | None, _option("NAME", "Its name at the target, without `.nra`. Default: the file's.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Allow a public repo.")] = False,
    replace: Replace = False,
    as_json: Json = False,
) -> None:
    """Verify an archive in full, publish it, and read it back."""
    # A missing file is reported before Prefect is loaded.
    archive.stat()
    _run_flow("publish", as_json, archive=str(archive), to=to, name=name, public=public, replace=replace)


@app.command()
def audit(
    to: Annotated[
        str | None,
        typer.Argument(metavar="[TARGET]", help="A folder, a Hub repo or a bucket. Default: every manifest's target."),
    ] = None,
    level: Annotated[Level, typer.Option(help="How much of each archive is verified.")] = Level.sample,
    as_json: Json = False,
) -> None:
    """Check what is published against its catalogue, and verify it again."""
    _run_flow("audit", as_json, to=to, level=level.value)


@app.command()
def serve(
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="The port of its own server. Default: 4200.")
    ] = None,
    max_runs: Annotated[int, typer.Option(min=1, metavar="N", envvar="NRA_MAX_RUNS", help="Runs at one time.")] = 2,
    requeues: Annotated[
        int, typer.Option(min=0, metavar="N", envvar="NRA_REQUEUES", help="How often a crashed run is queued again.")
    ] = 3,
    audit_cron: AuditCron = _SUNDAYS,
) -> None:
    """Serve the deployments and their schedules, on a local Prefect server unless PREFECT_API_URL names one."""
    from nra_flows.runtime.server import lasting_server

    schedule = _parse_schedule(audit_cron)
    # Seven retries take about four minutes for each request, so runs outlast a restart of the server.
    os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "7")
    # The first process of a container ignores SIGTERM until it has a handler, and Prefect's comes later.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    note("Starting.")
    with lasting_server(port) as server:
        from nra_flows.serving.serve import serve

        serve(server, max_runs=max_runs, requeues=requeues, audit=schedule, show=_show_at_once)


@app.command()
def deploy(
    pool: Annotated[str, typer.Option("--pool", metavar="POOL", help="A work pool on the server in PREFECT_API_URL.")],
    folder: Annotated[
        str | None, _option("DIR", "The folder that runs start in, on the workers. Default: the current one.")
    ] = None,
    secret: Annotated[
        list[str] | None, _option("VARIABLE=BLOCK", "Give runs this variable from a Secret block. May be repeated.")
    ] = None,
    audit_cron: AuditCron = _SUNDAYS,
) -> None:
    """Register the deployments and their schedules for a Prefect work pool, whose workers then run them."""
    from nra_flows.runtime.server import existing_server

    schedule = _parse_schedule(audit_cron)
    with existing_server():
        from nra_flows.serving.pool import deploy

        complete = deploy(pool, folder, secret or [], schedule, show=_show_at_once, warn=note)
    if not complete:
        raise typer.Exit(1)


@app.command()
def rehearse(
    to: Annotated[str, typer.Argument(metavar="TARGET", help="A private scratch repo: hf://datasets/YOU/scratch.")],
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many samples to take of each source.")] = 20,
    as_json: Json = False,
) -> None:
    """Try the first samples of each shipped manifest, from its real source to a release, and say what held."""
    from nra_flows.rehearsal import rehearse

    result = rehearse(to, limit, note)
    show(result.value, result.text, as_json)
    if not result.ok:
        raise typer.Exit(1)


def _parse_schedule(cron: str) -> "Schedule | None":
    """Return the schedule for a cron expression, or None for the word `none`."""
    from nra_writer.manifest.schedule import Schedule

    return None if cron.strip().lower() == "none" else Schedule(cron)


def _show_at_once(text: str) -> None:
    """Print `text` and flush it, so that it shows in the log of a command that keeps running."""
    show(None, text, as_json=False)
    sys.stdout.flush()


def _run_flow(flow: str, as_json: bool, /, **parameters: Any) -> None:
    """Run the named Prefect flow under a progress bar, print its result, and exit with status 1 if it is not ok."""
    from nra_flows.runtime.launch import launch

    with progress_bar() as on_progress:
        result = launch(flow, parameters, on_progress, note)
    show(result.value, result.text, as_json)
    if not result.ok:
        raise typer.Exit(1)
