"""Chooses and renames fields, for every kind of source."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from nra_reader.errors import UsageError
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Notice, Record, Reject, Rows, Sample, Skip
from nra_writer.sources.base import Listing, Shard

T = TypeVar("T")


def choose_in_listing(listing: Listing, settings: SourceSettings) -> None:
    """Apply `source.fields` and `source.rename` to the listing's features and to its label field."""
    rename = settings.rename or {}

    def is_wanted(name: str) -> bool:
        return not settings.fields or name in settings.fields

    listing.features = {rename.get(name, name): value for name, value in listing.features.items() if is_wanted(name)}
    label = listing.label_field
    if label is not None:
        if settings.label and not is_wanted(label):
            raise UsageError(
                f'source.fields leaves out the label, "{label}". Add it, or remove source.label.',
                settings=["fields", "label"],
            )
        listing.label_field = rename.get(label, label) if is_wanted(label) else None


def chosen(records: Iterable[T], shard: Shard, settings: SourceSettings) -> Iterator[T | Record]:
    """Yield the records with `source.fields` and `source.rename` applied to each sample.

    A sample that is left with no field is skipped, and one in which two fields get the same name is rejected. At the
    end comes a notice for each field that the manifest names and the shard never had.
    """
    rename = settings.rename or {}
    wanted = set(settings.fields or ())
    seen_fields: set[str] = set()
    for record in records:
        if not isinstance(record, Sample | Rows):
            yield record
            continue
        seen_fields.update(record.fields)
        wanted_items = [(name, value) for name, value in record.fields.items() if not wanted or name in wanted]
        fields: dict[str, Any] = {rename.get(name, name): value for name, value in wanted_items}
        if fields and len(fields) == len(wanted_items):
            record.fields = fields
            if isinstance(record, Rows) and record.label is not None:
                record.label = rename.get(record.label, record.label)
            yield record
            continue
        clash = f"source.rename gives two of its fields one name ({', '.join(record.fields)})"
        samples = record.samples() if isinstance(record, Rows) else [record]
        for sample in samples:
            if fields:
                yield Reject(sample.key, clash)
            else:
                yield Skip(sample.key, "has none of source.fields")
    if not seen_fields:
        return
    # Several names may be renamed to one, as jpg and png to image, and then any of them will do.
    renamed_fields = {rename.get(name, name) for name in seen_fields}
    for name in sorted((wanted | set(rename)) - seen_fields):
        if rename.get(name, name) not in renamed_fields:
            yield Notice(shard.name, f'a shard with no field "{name}", which the manifest names')
