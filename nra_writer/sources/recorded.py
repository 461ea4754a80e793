"""The record of a build's reading, by which a later run notices that it would read the source in another way."""

import json
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from nra_reader.errors import SourceError
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.base import version_of
from nra_writer.sources.detection.candidate import without_defaults
from nra_writer.sources.discovery.path_patterns import ANY_FIELD, SPLIT, FilePatterns, is_field

# These keys say what a sample is. The others only say where the files are, or which of them are taken.
_KEYS = (
    "kind", "files", "unit", "records", "columns", "header_line", "delimiter", "key", "label", "split_column",
    "split_values", "rest_split", "join", "segments",
)  # fmt: skip


class _Record(Struct):
    """How a build read its source, as it is stored for the next build to compare with."""

    # A hash of what the user has stated. Once that changes, another reading is what the user asks for.
    stated: str
    reading: dict[str, Any]


def record_of(reading: SourceSettings, stated: SourceSettings, number: int | None) -> bytes:
    """Return the JSON that records how a source is read, with a hash of what the user stated or chose by `number`.

    The hash leaves out the path and the revision, since moving or updating a source asks for no other reading.
    """
    section = without_defaults(reading)
    stated_section = without_defaults(replace(stated, path="", revision=None))
    recorded_section = {key: section[key] for key in _KEYS if key in section}
    return msgspec.json.encode(_Record(version_of(stated_section, number), recorded_section))


def require_same_reading(earlier: bytes, now: bytes, examples: list[str], origin: str) -> None:
    """Raise if the source has changed so that, under the same settings, its samples would mean something else.

    `earlier` and `now` come from `record_of`. `examples` are files of the source, on which the two are compared.
    """
    try:
        old, new = (msgspec.json.decode(record, type=_Record) for record in (earlier, now))
        old_settings = msgspec.convert(old.reading, SourceSettings)
        new_settings = msgspec.convert(new.reading, SourceSettings)
    except msgspec.DecodeError:
        # A record that a later release has written may have keys that this one cannot judge.
        return
    if old.stated != new.stated:
        return
    change = _change_in_meaning(old_settings, new_settings, examples)
    if not change:
        return
    before, after = (json.dumps(record.reading, ensure_ascii=False) for record in (old, new))
    raise SourceError(
        f"{origin} would now be read in another way than for the archive that is there: {change}.\n"
        f"  Before: {before}\n  Now:    {after}\n"
        "Nothing was written. To keep the one or to take the other, put it in the `source` section of the manifest. "
        "`pack --force` takes the new one.",
        readings=[old.reading, new.reading],
    )


def _change_in_meaning(old: SourceSettings, new: SourceSettings, examples: list[str]) -> str:
    """Return a phrase for the first way in which two readings give different samples, or "" if there is none.

    Their patterns may differ, as for a new split, so long as they give the same fields and read `examples` alike.
    """
    for key in ("kind", "unit", "records", "columns", "header_line", "key", "split_column", "rest_split", "segments"):
        if getattr(old, key) != getattr(new, key):
            return f"source.{key} differs"
    if _kinds_of_joins(old) != _kinds_of_joins(new):
        return "other tables are joined"
    if not (old.files and new.files):
        return ""
    old_patterns = FilePatterns(old.files)
    new_patterns = FilePatterns(new.files)
    old_main_field, *old_other_fields = old_patterns.fields
    new_main_field, *new_other_fields = new_patterns.fields
    if set(old_other_fields) != set(new_other_fields):
        return "its samples have other fields"
    for name in examples:
        old_meaning = _meaning_of_file(name, old_patterns)
        if old_meaning is not None and old_meaning != _meaning_of_file(name, new_patterns):
            return f"{name} would have another role, class or split"
    if set(filter(is_field, old_patterns.parts)) != set(filter(is_field, new_patterns.parts)):
        return "its paths give other labels or fields"
    if ANY_FIELD not in (old_main_field, new_main_field) and old_main_field != new_main_field:
        return "other files are its samples"
    return ""


def _kinds_of_joins(settings: SourceSettings) -> set[str]:
    """Return how each join matches rows to files, without its tables' names: one more table alike changes nothing."""
    joins = settings.join if isinstance(settings.join, list) else []
    return {repr((join.column, join.to, join.field, join.records)) for join in joins}


def _meaning_of_file(name: str, patterns: FilePatterns) -> tuple[str, dict[str, str]] | None:
    """Return the field that patterns give a file, and the split and other values that they take from its path.

    The field is "" for a sample's main file. The result is None if no pattern matches.
    """
    match = patterns.match(name)
    if match is None:
        return None
    field = "" if match.pattern in patterns.main else match.pattern.field
    parts = {part: value for part, value in match.parts.items() if is_field(part) or part == SPLIT}
    return field, parts
