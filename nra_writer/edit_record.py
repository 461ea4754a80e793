"""What an archive records of its edits. The record lies among the archive's features, so a copy keeps it."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from msgspec import Struct, field

from nra_reader.reading.columns import Features

# No field can have this name, so no reader shows the record as a feature.
RECORD = "__edits__"


class ColumnRecord(Struct):
    """How a column was computed: by which version of the code, and from which fields."""

    version: str
    inputs: list[str]


class EditRecord(Struct, omit_defaults=True):
    """The columns that were computed for an archive, and the edits that no manifest knows of."""

    columns: dict[str, ColumnRecord] = field(default_factory=dict)
    # The columns whose values were given, and not computed.
    given: list[str] = field(default_factory=list)
    # The id of each edit that was made with `edit`, oldest first.
    by_hand: list[str] = field(default_factory=list)
    # For each row that a manifest names by its position: a hash of its key, and then a hash of its content.
    rows: list[str] = field(default_factory=list)
    # The fields whose times the segments were cut by. A new value there would not move a segment.
    segment_times: list[str] = field(default_factory=list)

    @property
    def added_fields(self) -> set[str]:
        """The fields that edits have added. The search for duplicates passes over them."""
        return {*self.columns, *self.given}

    def computed_from(self, fields: Collection[str]) -> list[str]:
        """Return the columns that depend on any of these fields, directly or through other columns."""
        changed = set(fields)
        dependents: list[str] = []
        while more := [
            name
            for name, column in self.columns.items()
            if name not in dependents and not changed.isdisjoint(column.inputs)
        ]:
            dependents += more
            changed.update(more)
        return dependents


def record_in(features: Mapping[str, Any]) -> EditRecord:
    """Return the record among an index's features. That of an archive that was never edited is empty."""
    return msgspec.convert(features.get(RECORD, {}), EditRecord)


def with_record(features: Features, record: EditRecord) -> Features:
    """Return the features with this record in place of any other. An empty record is left out."""
    others = {name: feature for name, feature in features.items() if name != RECORD}
    content = msgspec.to_builtins(record)
    return others | {RECORD: content} if content else others


def without_columns(features: Features) -> Features:
    """Return the features of a copy whose samples are changed, so that its columns are plain fields from then on."""
    record = record_in(features)
    return with_record(features, EditRecord(by_hand=record.by_hand, segment_times=record.segment_times))
