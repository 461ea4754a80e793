"""Writes a first manifest for a source, from a look at it."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

from nra_reader.errors import NraError, SourceError
from nra_reader.format.values import type_name
from nra_reader.units import counted, format_size
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Blob, Sample
from nra_writer.sources import decided_and_listed, notes_of, read_shard
from nra_writer.sources.base import Listing
from nra_writer.sources.files import SourceFiles

_RECORDS_TO_LOOK_AT = 200
_MOST_FIELDS_SHOWN = 50
# Where an error asks for one of these settings, the manifest shows it with this example value.
_EXAMPLES = {
    "header_line": "1",
    "delimiter": '","',
    "columns": '["first", "second"]',
    "quoted": "false",
    "records": "data",
    "join": "{table: labels.csv, column: id}",
    "include": '["*.csv"]',
}
_NORMALIZING = {
    "image": "images: {upright: true, srgb: true, max_side: 1024, format: jpeg, quality: 90}",
    "audio": "audio: {rate: 16000, channels: 1, format: flac}",
    "text": "text: {form: NFC, line_ends: lf, drop_blank: true}",
}
_LAST_SECTIONS = """\
archive:
  encrypt: true
  # File names, splits and labels are hidden without the key. To let the stock client see them:
  # opaque_names: false

# A build that finds anything else fails before it publishes.
expect:
  min_samples: 1

# publish:
#   to: hf://datasets/ORG/REPO
# schedule:
#   cron: "0 3 * * 0"
""".splitlines()
_INTEGER = re.compile(r"-?(0|[1-9]\d*)")
_DECIMAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")


def starter_manifest(settings: SourceSettings, name: str | None = None, reading: int | None = None) -> str:
    """Return the YAML of a first manifest for a source: how it is read, with likely further settings as comments.

    `reading` is the number of one that a refusal has offered. If the source cannot be read without one more setting,
    the manifest only says which.
    """
    try:
        candidate, found, listing = decided_and_listed(settings, reading=reading)
    except SourceError as error:
        # Only a manifest can settle how such a source is read, so its user needs one all the more.
        keys = [key for key in error.settings if key in _EXAMPLES]
        if not keys:
            raise
        return _unsettled_manifest(settings, name or _name_for(settings.paths[0]), keys, str(error))
    kind = str(candidate.settings.kind)
    samples = _first_samples(listing, settings)
    field_types = _field_types(samples) or _types_of_remote_columns(kind, found, candidate.settings)
    origin = listing.origin if kind == "archive" else found.origin
    size = format_size(sum(shard.size for shard in listing.shards))
    section = candidate.as_manifest()
    lines = [
        *map(_as_comment, [*listing.read_as, *notes_of(listing)]),
        f"# Found: {size} in {counted(len(listing.shards), 'shard')}. docs/manifests.md lists every key.",
        f"name: {_quoted(name or _name_for(origin))}",
        'description: ""',
        f"license: {_quoted(found.license)}",
        'credit: ""',
        "",
        "source:",
        f"  path: {_quoted(_path_setting(settings))}",
        f"  kind: {kind}",
    ]
    if found.config not in (None, "default"):
        lines.append(f"  config: {_quoted(found.config)}")
    lines += _lines_of_reading(section)
    lines += _hints_on_listing(listing, field_types, label_is_set="label" in section)
    lines += _hints_on_kind(kind, field_types, samples)
    lines += ["", *_normalize_section(field_types), "", *_LAST_SECTIONS]
    return "\n".join(lines)


def _lines_of_reading(section: dict[str, Any]) -> list[str]:
    """Return the YAML lines for a `source` section's keys, other than `path`, `kind` and `config`."""
    lines = []
    for key, value in section.items():
        if key == "join" and isinstance(value, list):
            lines.append("  join:")
            lines += [f"    - {_quoted(join)}" for join in value]
        elif key == "files" and isinstance(value, dict):
            lines.append("  files:")
            lines += [f"    {_quoted(field)}: {_quoted(patterns)}" for field, patterns in value.items()]
        elif key not in ("path", "kind", "config"):
            lines.append(f"  {key}: {_quoted(value)}")
    return lines


def _hints_on_listing(listing: Listing, field_types: dict[str, str], *, label_is_set: bool) -> list[str]:
    """Return YAML comments that show how to pin this source's commit, and to choose its splits, fields and label."""
    lines = []
    if listing.commit:
        lines.append("  # Builds follow the branch. To stay at today's commit:")
        lines.append(f"  # revision: {listing.commit}")
    splits = list(dict.fromkeys(shard.split for shard in listing.shards if shard.split))
    if splits:
        lines.append("  # To take only some of its splits:")
        lines.append(f"  # splits: {_quoted(splits)}")
    if field_types:
        fields = list(field_types)[:_MOST_FIELDS_SHOWN]
        with_types = ", ".join(f"{_quoted(field)} ({field_types[field]})" for field in fields)
        lines.append(f"  # Its fields: {with_types}. To keep only some, or to rename them:")
        lines.append(f"  # fields: {_quoted(fields)}")
        lines.append(f"  # rename: {_quoted({fields[0]: 'input'})}")
    if listing.label_field and not label_is_set:
        classes = listing.features.get(listing.label_field, {}).get("names", [])
        contents = f"has {len(classes):,} classes, such as {_quoted(classes[:3])}" if classes else "holds the class"
        lines.append(f"  # {_quoted(listing.label_field)} {contents}. For no labels:")
        lines.append("  # label: false")
    return lines


def _hints_on_kind(kind: str, field_types: dict[str, str], samples: list[Sample]) -> list[str]:
    """Return YAML comments on how to make numbers of a table's columns, or to cut a folder's texts into lines."""
    if kind == "table":
        numeric_types = _numeric_columns(samples)
        if numeric_types:
            return [
                "  # These columns look like numbers. They stay strings unless you say so:",
                f"  # types: {_quoted(numeric_types)}",
            ]
    if kind == "folder" and "text" in field_types and {"image", "audio", "video"}.isdisjoint(field_types):
        return ["  # Each text file is one sample. To split them, change `kind` to text and add:", "  # unit: line"]
    return []


def _normalize_section(field_types: dict[str, str]) -> list[str]:
    """Return the YAML lines of the `normalize` section, with a commented example for each modality in the source."""
    lines = [
        "normalize:",
        "  # decode reads each image and clip to its end. header and none are quicker.",
        "  check: decode",
    ]
    examples = [f"  # {line}" for modality, line in _NORMALIZING.items() if modality in field_types.values()]
    if examples:
        lines += ["  # Bytes are kept unless you ask for a change:", *examples]
    return lines


def _unsettled_manifest(settings: SourceSettings, name: str, keys: list[str], question: str) -> str:
    """Return a manifest that does not build yet: it quotes the open `question`, and shows the `keys` that settle it."""
    stated = {"path": _path_setting(settings), "config": settings.config, "encoding": settings.encoding}
    lines = [
        f"# This does not build until you settle one thing: {_quoted(question)}",
        f"name: {_quoted(name)}",
        "source:",
        *(f"  {key}: {_quoted(value)}" for key, value in stated.items() if value),
        *(f"  # {key}: {_EXAMPLES[key]}" for key in keys),
    ]
    return "\n".join(lines)


def _path_setting(settings: SourceSettings) -> str | list[str]:
    """Return source.path as a manifest writes it: one path bare, and several as a list."""
    paths = settings.paths
    return paths[0] if len(paths) == 1 else paths


def _quoted(value: Any) -> str:
    """Return a value as one line of YAML.

    JSON is YAML, once the characters that YAML takes for line ends, or refuses, are escaped.
    """
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(
        "[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text
    )


def _as_comment(text: str) -> str:
    """Return a text as a YAML comment of one line. Line ends are escaped, so that a file's name cannot add a key."""
    escaped = _quoted(text)[1:-1]
    return "# " + escaped.replace('\\"', '"')


def _name_for(origin: str) -> str:
    """Return a dataset's name from its source's path or address: `my-photos` for `data/My Photos.tar.gz`."""
    # A glob, a revision, further paths or a note in brackets may follow the path.
    path = re.split(r"[*?{\[@]|, | \(", origin)[0]
    last_name = path.rstrip("/").rpartition("/")[2]
    stem = re.sub(r"(\.[A-Za-z][A-Za-z0-9]{1,6}){1,2}$", "", last_name)
    name = re.sub(r"[^a-z0-9._]+", "-", stem.lower())[:100].strip("-._")
    return name or "my-data"


def _first_samples(listing: Listing, settings: SourceSettings) -> list[Sample]:
    """Return the first samples of the first shard without their files' bytes, or none if that needs a download."""
    shard = listing.shards[0]
    if shard.downloads:
        return []
    samples = []
    try:
        for record in islice(read_shard(shard, settings, {}), _RECORDS_TO_LOOK_AT):
            if isinstance(record, Sample):
                fields = {name: _without_content(value) for name, value in record.fields.items()}
                samples.append(Sample(record.key, None, fields))
    except NraError:
        # The build says what is wrong with the shard, and the manifest is where that is put right.
        return []
    return samples


def _without_content(value: Any) -> Any:
    """Return a Blob with no bytes, to save memory where only its kind matters. Any other value is unchanged."""
    return Blob(value.kind, value.id, b"") if isinstance(value, Blob) else value


def _field_types(samples: Iterable[Sample]) -> dict[str, str]:
    """Return the commonest type of each field in these samples, such as `image` or `text`."""
    type_counts: dict[str, Counter[str]] = {}
    for sample in samples:
        for name, value in sample.fields.items():
            if value is not None:
                value_type = value.kind if isinstance(value, Blob) else type_name(value)
                type_counts.setdefault(name, Counter())[value_type] += 1
    return {name: counts.most_common(1)[0][0] for name, counts in type_counts.items()}


def _types_of_remote_columns(kind: str, found: SourceFiles, settings: SourceSettings) -> dict[str, str]:
    """Return the type of each column of a table, from its header and its stated features, without downloading it.

    A column of no stated type is `text`. Any other kind of source gives an empty dict.
    """
    if kind != "table":
        return {}
    from nra_writer.sources.table.source import preview_table

    preview = preview_table(found, found.files, settings)
    types = {}
    for column in preview.columns:
        feature = preview.features.get(column)
        column_type = "string"
        if isinstance(feature, dict):
            column_type = str(feature.get("dtype") or feature.get("_type")).lower()
        types[column] = column_type.replace("string", "text")
    return types


def _numeric_columns(samples: list[Sample]) -> dict[str, str]:
    """Return `int` or `float` for each column of text whose filled cells are all numbers. `007` counts as no number."""
    if not samples:
        return {}
    types = {}
    for column, first_value in samples[0].fields.items():
        if not isinstance(first_value, str):
            continue
        cells = [sample.fields.get(column) for sample in samples]
        filled = [cell for cell in cells if cell not in (None, "")]
        if filled and all(isinstance(cell, str) and _DECIMAL.fullmatch(cell) for cell in filled):
            types[column] = "int" if all(_INTEGER.fullmatch(str(cell)) for cell in filled) else "float"
    return types
