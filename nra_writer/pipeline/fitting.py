"""Fitting appended samples to the archive that they join: to its class numbers, and beside its made-up keys."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from nra_reader.errors import BadValue, UsageError
from nra_reader.field_types import type_of
from nra_reader.field_types.base import Feature
from nra_writer.pipeline.erased import is_position
from nra_writer.sample import Blob, RawSample, Record, Sample
from nra_writer.sources.column_types import label_converter
from nra_writer.transforms.user import under_key


class Fit(Struct, frozen=True):
    """What is changed in each sample of a source as it is appended."""

    # This goes after each key that is made up from a position, since the archive has such keys already.
    key_suffix: str
    # For each field whose classes the source numbers otherwise: its feature, and the archive's number of each class.
    renumbered: dict[str, tuple[Feature, list[int]]]
    label_field: str | None = None
    # The source's classes, where the archive holds each label as its class's name.
    spelt_classes: list[str] | None = None
    # The archive's classes, where the source has no list of its own.
    numbered_classes: list[str] | None = None


def with_new_keys(records: Iterable[Record], fit: Fit, *, counts_rows: bool) -> Iterator[Record]:
    """Yield the source's records, with the suffix after each made-up key. `counts_rows` says that a table made them."""
    for record in records:
        if type(record) is RawSample:
            record = replace(record, key=record.key + fit.key_suffix)
        elif type(record) is Sample and counts_rows and is_position(record.key):
            key = record.key + fit.key_suffix
            for name, value in record.fields.items():
                if type(value) is Blob:
                    record.fields[name] = under_key(value, name, record.key, key)
            record.key = key
        yield record


def with_new_classes(records: Iterable[Record], fit: Fit) -> Iterator[Record]:
    """Yield the checked records, with each class as the archive has it. Raise for a class that it lacks."""
    to_number = label_converter(fit.numbered_classes) if fit.numbered_classes else None
    for record in records:
        if type(record) is not Sample:
            yield record
            continue
        fields = record.fields
        for name, (feature, new_numbers) in fit.renumbered.items():
            if fields.get(name) is not None:
                fields[name] = _renumbered(fields[name], feature, new_numbers, name, record.key)
        label = fields.get(fit.label_field or "")
        if fit.label_field and label is not None and fit.spelt_classes:
            fields[fit.label_field] = fit.spelt_classes[label] if label >= 0 else None
        elif fit.label_field and label is not None and to_number:
            try:
                fields[fit.label_field] = to_number(label)
            except ValueError as error:
                raise UsageError(
                    f"Nothing was changed: the label of {record.key!r}, {error}. Add a class with `new_classes`."
                ) from None
        yield record


def _renumbered(value: Any, feature: Feature, new_numbers: list[int], name: str, key: str) -> Any:
    """Return a value with the archive's class numbers in it. Raise if they lie in a file, such as a mask."""
    try:
        if type(value) is Blob:
            raise BadValue("they lie in a file")
        return type_of(feature).renumbered(value, new_numbers)
    except BadValue as error:
        raise UsageError(
            f"Nothing was changed: the source numbers the classes of {name!r} otherwise than the archive, and those of "
            f"{key!r} cannot be renumbered, since {error}. Give the source the archive's list of classes."
        ) from None
