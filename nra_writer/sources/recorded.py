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

# The keys that say what a sample is. The others only say where the files are, or which of them are taken.
_KEYS = (
    "kind", "files", "unit", "records", "columns", "header_line", "delimiter", "key", "label", "split_column",
    "split_values", "rest_split", "join",
)  # fmt: skip


class _Record(Struct):
    # A hash of what the user has stated. Once that changes, another reading is what the user asks for.
    stated: str
    reading: dict[str, Any]


def record_of(reading: SourceSettings, stated: SourceSettings, number: int | None) -> bytes:
    section = without_defaults(reading)
    own = without_defaults(replace(stated, path="", revision=None))
    return msgspec.json.encode(_Record(version_of(own, number), {key: section[key] for key in _KEYS if key in section}))


def require_same_reading(earlier: bytes, now: bytes, examples: list[str], origin: str) -> None:
    """Stop if the source has changed so that its samples would mean something else. `examples` are its files."""
    try:
        old, new = (msgspec.json.decode(record, type=_Record) for record in (earlier, now))
        settings = [msgspec.convert(record.reading, SourceSettings) for record in (old, new)]
    except msgspec.DecodeError:
        # A record that a later release has written may have keys that this one cannot judge.
        return
    if old.stated != new.stated or not (change := _change(settings[0], settings[1], examples)):
        return
    before, after = (json.dumps(record.reading, ensure_ascii=False) for record in (old, new))
    raise SourceError(
        f"{origin} would now be read in another way than for the archive that is there: {change}.\n"
        f"  Before: {before}\n  Now:    {after}\n"
        "Nothing was written. To keep the one or to take the other, put it in the `source` section of the manifest. "
        "`pack --force` takes the new one.",
        readings=[old.reading, new.reading],
    )


def _change(old: SourceSettings, new: SourceSettings, examples: list[str]) -> str:
    for key in ("kind", "unit", "records", "columns", "header_line", "key", "split_column", "rest_split"):
        if getattr(old, key) != getattr(new, key):
            return f"source.{key} differs"
    if _joins_of(old) != _joins_of(new):
        return "other tables are joined"
    if not (old.files and new.files):
        return ""
    before, now = FilePatterns(old.files), FilePatterns(new.files)
    if set(before.fields[1:]) != set(now.fields[1:]):
        return "its samples have other fields"
    for name in examples:
        if (meaning := _meaning(name, before)) is not None and meaning != _meaning(name, now):
            return f"{name} would have another role, class or split"
    if {part for part in before.parts if is_field(part)} != {part for part in now.parts if is_field(part)}:
        return "its paths give other labels or fields"
    if ANY_FIELD not in (before.fields[0], now.fields[0]) and before.fields[0] != now.fields[0]:
        return "other files are its samples"
    return ""


def _joins_of(settings: SourceSettings) -> set[str]:
    """One more table of a kind, as for a new split, changes nothing."""
    joins = settings.join if isinstance(settings.join, list) else []
    return {repr((join.column, join.to, join.field, join.records)) for join in joins}


def _meaning(name: str, patterns: FilePatterns) -> tuple[str, dict[str, str]] | None:
    match = patterns.match(name)
    if match is None:
        return None
    parts = {part: value for part, value in match.parts.items() if is_field(part) or part == SPLIT}
    return "" if match.pattern in patterns.main else match.pattern.field, parts
