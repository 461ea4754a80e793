"""The command that says what changed between two archives."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nra_flows.cli.common import AllowUnauthenticated, Json, KeyOption, one_line, show
from nra_reader.units import counted, parse_size

if TYPE_CHECKING:
    from nra_reader.reading.difference import Difference

app = typer.Typer()
_NAMES_SHOWN = 20


@app.command()
def diff(
    old: Annotated[str, typer.Argument(metavar="OLD", help="An archive: a path or an address, which may have a tag.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Another.")],
    key: KeyOption = None,
    old_key: Annotated[str | None, typer.Option(metavar="NAME|FILE", help="The key of OLD, if it differs.")] = None,
    read_limit: Annotated[
        str, typer.Option(metavar="SIZE", help="Between two keys, read samples to compare them if this is enough.")
    ] = "100MB",
    allow_unauthenticated: AllowUnauthenticated = False,
    as_json: Json = False,
) -> None:
    """Name the samples that were added, removed and changed, and changes of labels, splits and features."""
    import nra_reader
    from nra_reader.reading.difference import difference

    limit = 0 if read_limit == "0" else parse_size(read_limit)
    with (
        nra_reader.open(old, key=old_key or key, allow_unauthenticated=allow_unauthenticated) as before,
        nra_reader.open(new, key=key, allow_unauthenticated=allow_unauthenticated) as after,
    ):
        changes = difference(before, after, limit)
    show(changes, "\n".join(map(one_line, _lines(changes))), as_json)


def _lines(changes: "Difference") -> Iterator[str]:
    """Yield the lines that `diff` prints: the totals, and then the first few changes of each kind."""
    shared = f" ({counted(changes.shared_volumes, 'volume')} in common)" if changes.shared_volumes else ""
    yield f"{len(changes.added):,} added, {len(changes.removed):,} removed, {len(changes.changed):,} changed{shared}"
    labels = changes.labels
    fields_by_key: dict[str, list[str]] = {key: [] for key in changes.changed}
    for field, keys in changes.fields.items():
        for key in keys:
            fields_by_key[key].append(field)
    for lines in (
        [f"+ {key}" for key in changes.added],
        [f"- {key}" for key in changes.removed],
        [f"~ {key} ({', '.join(fields)})" for key, fields in fields_by_key.items()],
        [f"Changed {field}: {counted(len(keys), 'sample')}" for field, keys in changes.fields.items()],
        [f"Label {name}: added as {number}" for name, number in labels.added.items()],
        [f"Label {name}: removed, and was {number}" for name, number in labels.removed.items()],
        [f"Label {name}: was {old}, and is {new}" for name, (old, new) in labels.renumbered.items()],
        [f"Split {name}: had {counted(old, 'sample')}, and has {new:,}" for name, (old, new) in changes.splits.items()],
        [
            f"Field {name}: was {_describe_type(old)}, and is {_describe_type(new)}"
            for name, (old, new) in changes.features.items()
        ],
    ):
        yield from lines[:_NAMES_SHOWN]
        if len(lines) > _NAMES_SHOWN:
            yield f"  ... and {len(lines) - _NAMES_SHOWN:,} more (--json lists them all)"
    if changes.uncompared:
        yield (
            f"Not compared: the bytes of {counted(changes.uncompared, 'sample')} whose sizes and labels are equal, "
            "since the two archives do not share a key. Raise --read-limit to read them."
        )


def _describe_type(feature: dict[str, Any] | None) -> str:
    """Return a field's type in words. `feature` is None if the archive lacks the field."""
    if feature is None:
        return "absent"
    if "names" in feature:
        return f"{feature['type']} of {counted(len(feature['names']), 'name')}"
    return str(feature["type"])
