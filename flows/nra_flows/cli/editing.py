"""The commands that change an archive in its place."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import typer

from nra_flows.cli.common import DependsOn, Json, KeyOption, Reading, dependencies_of, note, progress_bar, show
from nra_flows.cli.packing import Workers, option, or_false, run_or_ask_for_reading
from nra_reader.errors import UsageError

app = typer.Typer()
EditedArchive = Annotated[
    str, typer.Argument(metavar="ARCHIVE", help="A path, s3://BUCKET/PATH or hf://datasets/ORG/REPO/PATH.")
]


@app.command()
def edit(
    archive: EditedArchive,
    update: Annotated[str | None, option("TABLE", "New values: a table with a __key__ column.")] = None,
    drop: Annotated[list[str] | None, option("KEY", "A sample to drop. May be repeated.")] = None,
    drop_from: Annotated[Path | None, option("FILE", "The samples to drop, one key a line.")] = None,
    append: Annotated[list[str] | None, option("SOURCE", "Samples to add, as for `pack`. May be repeated.")] = None,
    column: Annotated[
        list[str] | None, option("NAME=MODULE:CODE", "A field that your function or class computes. May be repeated.")
    ] = None,
    new_class: Annotated[list[str] | None, option("NAME", "A class to add to the label's. May be repeated.")] = None,
    batch_size: Annotated[int | None, option("N", "The samples in one call of a column's code. Default: 32.")] = None,
    gpus: Annotated[int | None, option("N", "The GPUs that a column's workers share out.")] = None,
    workers: Workers = None,
    depends_on: DependsOn = None,
    force: Annotated[bool, typer.Option("--force", help="Compute the columns anew.")] = False,
    split: Annotated[str | None, option("NAME", "The split that the appended samples join.")] = None,
    label: Annotated[str | None, option("FIELD", "The appended samples' field of the class, or `false`.")] = None,
    unit: Annotated[
        Literal["file", "line", "block", "article"] | None, typer.Option(help="What one appended sample of text is.")
    ] = None,
    reading: Reading = None,
    transform: Annotated[
        str | None, option("MODULE:NAME", "A function that each appended sample goes through.")
    ] = None,
    max_rejected: Annotated[str | None, option("N|P%", "Fail past this many bad appended samples.")] = None,
    key: KeyOption = None,
    as_json: Json = False,
) -> None:
    """Correct, drop and append samples, and add columns, for the cost of the change. It is made whole or not at all."""
    from nra_writer.pipeline.changes import keys_to_drop
    from nra_writer.pipeline.edits.editor import EditSummary
    from nra_writer.publish import editing

    columns: dict[str, Any] = {}
    for text in column or ():
        name, equals_sign, code = text.partition("=")
        if not equals_sign or name in columns:
            raise UsageError(f"--column is {text!r}. Give each column once, as in embedding=models:Embed.")
        columns[name] = code
    keys = [*(drop or ()), *(keys_to_drop(drop_from) if drop_from else ())]
    options = {"split": split, "label": or_false(label), "unit": unit}
    source: dict[str, Any] = {name: value for name, value in options.items() if value is not None}

    def run(reading: int | None) -> EditSummary:
        with progress_bar() as on_progress:
            return editing.edit(
                archive,
                columns=columns,
                update=update,
                drop=keys if drop or drop_from else None,
                append=append or None,
                new_classes=new_class or (),
                key=key,
                workers=workers,
                batch_size=batch_size,
                gpus=gpus,
                depends_on=dependencies_of(depends_on),
                force=force,
                max_rejected=max_rejected,
                reading=reading,
                transform=transform,
                on_progress=on_progress,
                announce=note,
                **source,
            )

    summary = run_or_ask_for_reading(run, reading, as_json)
    show({"archive": archive} | msgspec.to_builtins(summary), str(summary), as_json)


@app.command()
def compact(
    archive: EditedArchive,
    volume_size: Annotated[str | None, option("SIZE", "The most that a volume holds. Default: about as now.")] = None,
    workers: Workers = None,
    key: KeyOption = None,
    as_json: Json = False,
) -> None:
    """Fold an edited archive's layers in, so that the stock client sees the edits and no room is wasted."""
    from nra_writer.publish import editing

    with progress_bar() as on_progress:
        summary = editing.compact(archive, key=key, workers=workers, volume_size=volume_size, on_progress=on_progress)
    show({"archive": archive} | msgspec.to_builtins(summary), str(summary), as_json)
