"""One archive from the samples that a program holds."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from nra_reader.errors import UsageError
from nra_reader.format.keys import KeyLike
from nra_reader.progress import OnProgress, ignore_progress
from nra_reader.reading.samples import Samples
from nra_writer.manifest.normalize import Check
from nra_writer.manifest.schema import Manifest
from nra_writer.manifest.source import SplitName
from nra_writer.pipeline.interfaces import Summary
from nra_writer.pipeline.pack import manifest_of, with_dependencies
from nra_writer.pipeline.run import PathLike, pack_manifest
from nra_writer.sources import python, views
from nra_writer.sources.base import Listing
from nra_writer.usercode.values import fields_of


def write(
    samples: Any,
    path: PathLike,
    *,
    encrypt: bool = True,
    key: KeyLike | None = None,
    opaque_names: bool | None = None,
    check: Check = "decode",
    max_rejected: int | str | None = None,
    workers: int | None = None,
    volume_size: int | str = "8GB",
    rows: Literal["files", "grouped"] = "files",
    verify: bool = False,
    label: str | Literal[False] | None = None,
    label_names: Sequence[str] | None = None,
    class_names: Mapping[str, Sequence[str]] | None = None,
    drawn_on: Literal["upright", "stored"] | None = None,
    split: str | None = None,
    transform: Callable[[Any], Any] | str | None = None,
    depends_on: PathLike | Sequence[PathLike] | None = None,
    force: bool = False,
    on_progress: OnProgress = ignore_progress,
    announce: Callable[[str], object] = print,
) -> Summary:
    """Write one archive from dicts: an iterable of them, anything with a length and indexing, or such a thing for
    each split, as in a DatasetDict. The options are those of `pack`. An archive, a view or a mixture keeps its splits
    and its label names. `class_names` names the class numbers in other fields, such as `objects`.

    What has a length and indexing is read by all the workers, and a killed call carries on when it is repeated.
    An iterable is read once, by this process, and a killed call starts afresh.
    """
    names = None if label_names is None else list(label_names)
    source: dict[str, Any] = {"label": label, "label_names": names, "split": split, "drawn_on": drawn_on}
    source["class_names"] = {field: list(classes) for field, classes in (class_names or {}).items()} or None
    manifest = manifest_of(source, encrypt, opaque_names, check, max_rejected, workers, volume_size, rows)
    manifest = with_dependencies(manifest, depends_on)
    return pack_manifest(
        manifest,
        path,
        key=key,
        verify=verify,
        force=force,
        transform=transform,
        list_shards=partial(list_given, samples, manifest, is_transformed=transform is not None),
        on_progress=on_progress,
        announce=announce,
    )


def list_given(samples: Any, manifest: Manifest, scratch: Path, *, is_transformed: bool) -> Listing:
    """List a program's samples as shards, and settle which field is the label. `scratch` is a folder to write to."""
    settings = manifest.source
    splits = _splits(samples, settings.split)
    is_grouped = manifest.archive.rows == "grouped"
    listing = python.list_samples(splits, scratch, is_transformed=is_transformed, is_grouped=is_grouped)
    if settings.label is not False:
        listing.label_field = settings.label or views.label_field_of(splits.values()) or _usual_label(listing)
        if not is_transformed:
            _require_label(listing, is_named=bool(settings.label or settings.label_names))
    if listing.label_field and settings.label_names:
        listing.features[listing.label_field] = {"type": "label", "names": settings.label_names}
    for field, classes in (settings.class_names or {}).items():
        listing.features[field] = listing.features.get(field, {}) | {"names": classes}
    return listing


def _splits(samples: Any, split: str | None) -> dict[str | None, Any]:
    """Return the caller's samples by split name, whether they are an archive, a dict of splits or one collection."""
    if isinstance(samples, Samples):
        return views.by_split(samples, split)
    if not isinstance(samples, Mapping):
        return {split: samples}
    if split is not None:
        raise UsageError("The samples are a dict of splits already. Leave `split` out.")
    try:
        names = [msgspec.convert(str(name), SplitName) for name in samples]
    except msgspec.ValidationError:
        raise UsageError(
            f"A split's name has letters, digits, `_`, `.` and `-`. Rename: {list(samples)!r:.200}"
        ) from None
    splits: dict[str | None, Any] = {}
    for name, split_samples in zip(names, samples.values(), strict=True):
        if isinstance(split_samples, Samples):
            splits |= views.by_split(split_samples, name)
        else:
            splits[name] = split_samples
    return splits


def _usual_label(listing: Listing) -> str:
    """Return the field to take as the label: `label`, unless only other fields have the label type.

    Then it is the first.
    """
    label_fields = [name for name, feature in listing.features.items() if feature.get("type") == "label"]
    return label_fields[0] if label_fields and "label" not in label_fields else "label"


def _require_label(listing: Listing, *, is_named: bool) -> None:
    """Check that the first sample has the label field.

    If not, raise if the user asked for a label, or else unset it.
    """
    fields = fields_of(python.first_value(listing), listing.shards[0].name.rpartition(" ")[2])
    if listing.label_field not in fields:
        if is_named:
            raise UsageError(
                f'The first sample has no field "{listing.label_field}" (it has: {", ".join(map(str, fields))}). '
                "Set `label` to the one that holds the class."
            )
        listing.label_field = None
