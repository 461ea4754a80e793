"""The commands that look after a target: list, remove and purge. They need no Prefect."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from nra_flows.cli.common import Json, progress_bar, show
from nra_flows.cli.running import To, Workers
from nra_reader.errors import UsageError

if TYPE_CHECKING:
    from nra_writer.publish import Target

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="An archive's name at the target, as `list` shows it.")]


@app.command("list")
def list_target(
    to: Annotated[
        str | None,
        typer.Argument(metavar="[TARGET]", help="A folder, repo or bucket. Default: NRA_PUBLISH_TO, ./published."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a target's archives, their previous versions, its releases and its purges."""
    from nra_writer import publish

    contents = publish.list_target(publish.open_target(publish.default_target(None, to)))
    show(contents, str(contents), as_json)


@app.command()
def remove(
    name: Name,
    to: To = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Take an archive off a target. Releases keep theirs. Without `.nra`, NAME is the encrypted and the plain one."""
    from nra_writer import publish

    removed = publish.remove_archive(name, _target_of(name, to), dry_run=dry_run)
    show(removed, str(removed), as_json)


@app.command()
def purge(
    name: Name,
    key: Annotated[list[str], typer.Option("--key", metavar="KEY", help="A sample's key. More may follow it.")],
    more: Annotated[list[str] | None, typer.Argument(metavar="[KEY]...", help="Further samples' keys.")] = None,
    to: To = None,
    within: Annotated[
        list[str] | None,
        typer.Option("--in", metavar="VERSION", help="Look the keys up here: a tag, `previous`, or a version's path."),
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Erase only what equals a named sample in every field.")
    ] = False,
    similar: Annotated[
        bool, typer.Option("--similar", help="Also erase the samples that may be other forms of a named one.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do it. Without this, it only says what it would do.")] = False,
    work: Annotated[
        str | None, typer.Option(metavar="DIR", help="The builds' work folder. Default: NRA_WORK, else ./work.")
    ] = None,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Erase samples, by their content, from every version that a target holds, and keep them out of later builds."""
    from nra_flows.options import work_folder
    from nra_writer import publish
    from nra_writer.pipeline.state.mirror import bucket_of

    if exact and similar:
        raise UsageError("--exact keeps the samples that are in doubt, and --similar erases them. Give one.")
    in_doubt: Literal["keep", "erase", "refuse"] = "refuse"
    if exact:
        in_doubt = "keep"
    elif similar:
        in_doubt = "erase"
    target = _target_of(name, to)
    folder = work_folder(work, f"purge-{name}")
    builds = folder.parent
    # A purge works on this machine, even where the builds' work is in a bucket.
    if bucket_of(builds):
        folder = work_folder("work", folder.name)
    with progress_bar() as on_progress:
        result = publish.purge_samples(
            name,
            [*key, *(more or [])],
            target,
            folder,
            dry_run=not yes,
            within=within or (),
            in_doubt=in_doubt,
            builds=builds,
            workers=workers,
            on_progress=on_progress,
        )
    show(result, str(result), as_json)
    if result.remaining and yes:
        raise typer.Exit(1)


def _target_of(name: str, to: str | None) -> "Target":
    """Return the target `to`, or else the target to which a build of the archive `name` would publish."""
    from nra_writer import publish
    from nra_writer.manifest import load_manifest
    from nra_writer.manifest.load import available
    from nra_writer.publish.catalogue.erasures import dataset_of

    manifest = None
    if not to and dataset_of(name) in available():
        manifest = load_manifest(dataset_of(name))
    return publish.open_target(publish.default_target(manifest, to))
