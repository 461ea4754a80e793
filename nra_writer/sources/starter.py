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


def starter_manifest(settings: SourceSettings, name: str | None = None, reading: int | None = None) -> str:
    try:
        candidate, found, listing = decided_and_listed(settings, reading=reading)
    except SourceError as error:
        # Only a manifest can settle how such a source is read, so its user needs one all the more.
        if not (keys := [key for key in error.settings if key in _EXAMPLES]):
            raise
        return _unsettled_manifest(settings, name or _name_for(settings.paths[0]), keys, str(error))
    kind = str(candidate.settings.kind)
    samples = _first_samples(listing, settings)
    fields = _fields(samples) or _remote_columns(kind, found, candidate.settings)
    splits = list(dict.fromkeys(shard.split for shard in listing.shards if shard.split))
    classes = listing.features.get(listing.label_field or "", {}).get("names", [])
    size = format_size(sum(shard.size for shard in listing.shards))
    paths, how = settings.paths, [*listing.read_as, *notes_of(listing)]
    lines = [
        *(f"# {_quoted(line)[1:-1]}".replace('\\"', '"') for line in how),
        f"# Found: {size} in {counted(len(listing.shards), 'shard')}. docs/manifests.md lists every key.",
        f"name: {_quoted(name or _name_for(found.origin if kind != 'archive' else listing.origin))}",
        'description: ""',
        f"license: {_quoted(found.license)}",
        'credit: ""',
        "",
        "source:",
        f"  path: {_quoted(paths[0] if len(paths) == 1 else paths)}",
        f"  kind: {kind}",
    ]
    if found.config not in (None, "default"):
        lines.append(f"  config: {_quoted(found.config)}")
    decided = candidate.as_manifest()
    for key, value in decided.items():
        if key == "join" and isinstance(value, list):
            lines += ["  join:", *(f"    - {_quoted(join)}" for join in value)]
        elif key == "files" and isinstance(value, dict):
            lines += ["  files:", *(f"    {_quoted(field)}: {_quoted(some)}" for field, some in value.items())]
        elif key not in ("path", "kind", "config"):
            lines.append(f"  {key}: {_quoted(value)}")
    if listing.commit:
        lines += ["  # Builds follow the branch. To stay at today's commit:", f"  # revision: {listing.commit}"]
    if splits:
        lines += ["  # To take only some of its splits:", f"  # splits: {_quoted(splits)}"]
    if fields:
        described = ", ".join(f"{_quoted(field)} ({kind})" for field, kind in islice(fields.items(), 50))
        lines += [f"  # Its fields: {described}. To keep only some, or to rename them:"]
        lines += [f"  # fields: {_quoted(list(fields)[:50])}", f"  # rename: {_quoted({next(iter(fields)): 'input'})}"]
    if listing.label_field and "label" not in decided:
        shown = f" has {len(classes):,} classes, such as {_quoted(classes[:3])}" if classes else " holds the class"
        lines += [f"  # {_quoted(listing.label_field)}{shown}. For no labels:", "  # label: false"]
    if kind == "table" and (numbers := _numeric_columns(samples)):
        lines += ["  # These columns look like numbers. They stay strings unless you say so:"]
        lines += [f"  # types: {_quoted(numbers)}"]
    if kind == "folder" and "text" in fields and not {"image", "audio", "video"} & fields.keys():
        lines += ["  # Each text file is one sample. To split them, change `kind` to text and add:", "  # unit: line"]
    lines += [
        "",
        "normalize:",
        "  # decode reads each image and clip to its end. header and none are quicker.",
        "  check: decode",
    ]
    if changes := [f"  # {line}" for modality, line in _NORMALIZING.items() if modality in fields.values()]:
        lines += ["  # Bytes are kept unless you ask for a change:", *changes]
    lines += [
        "",
        "archive:",
        "  encrypt: true",
        "  # File names, splits and labels are hidden without the key. To let the stock client see them:",
        "  # opaque_names: false",
        "",
        "# A build that finds anything else fails before it publishes.",
        "expect:",
        "  min_samples: 1",
        "",
        "# publish:",
        "#   to: hf://datasets/ORG/REPO",
        "# schedule:",
        '#   cron: "0 3 * * 0"',
    ]
    return "\n".join(lines)


def _unsettled_manifest(settings: SourceSettings, name: str, keys: list[str], question: str) -> str:
    paths = settings.paths
    given = {"path": paths[0] if len(paths) == 1 else paths, "config": settings.config, "encoding": settings.encoding}
    lines = [
        f"# This does not build until you settle one thing: {_quoted(question)}",
        f"name: {_quoted(name)}",
        "source:",
        *(f"  {key}: {_quoted(value)}" for key, value in given.items() if value),
        *(f"  # {key}: {_EXAMPLES[key]}" for key in keys),
    ]
    return "\n".join(lines)


def _quoted(value: Any) -> str:
    """JSON is YAML, once the characters that YAML takes for line ends, or refuses, are spelt out."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff\ud800-\udfff]", lambda mark: f"\\u{ord(mark[0]):04x}", text)


def _name_for(origin: str) -> str:
    parts = [part for part in re.split(r"[*?{\[@]|, | \(", origin)[0].split("/") if part]
    base = re.sub(r"(\.[A-Za-z][A-Za-z0-9]{1,6}){1,2}$", "", parts[-1] if parts else "")
    return re.sub(r"[^a-z0-9._]+", "-", base.lower())[:100].strip("-._") or "my-data"


def _first_samples(listing: Listing, settings: SourceSettings) -> list[Sample]:
    """Nothing is downloaded for this."""
    shard = listing.shards[0]
    try:
        records = () if shard.downloads else islice(read_shard(shard, settings, {}), _RECORDS_TO_LOOK_AT)
        return [
            Sample(record.key, None, {name: _outline(value) for name, value in record.fields.items()})
            for record in records
            if isinstance(record, Sample)
        ]
    except NraError:
        return []  # The build says what is wrong with the shard, and the manifest is where that is put right.


def _outline(value: Any) -> Any:
    return Blob(value.kind, value.id, b"") if isinstance(value, Blob) else value


def _fields(samples: Iterable[Sample]) -> dict[str, str]:
    kinds: dict[str, Counter[str]] = {}
    for sample in samples:
        for name, value in sample.fields.items():
            if value is not None:
                kinds.setdefault(name, Counter())[value.kind if isinstance(value, Blob) else type_name(value)] += 1
    return {name: counts.most_common(1)[0][0] for name, counts in kinds.items()}


def _remote_columns(kind: str, found: SourceFiles, settings: SourceSettings) -> dict[str, str]:
    if kind != "table":
        return {}
    from nra_writer.sources.table.source import preview_table

    seen = preview_table(found, found.files, settings)
    notes = {name: note for name, note in seen.features.items() if isinstance(note, dict)}
    kinds = {name: str(note.get("dtype") or note.get("_type")).lower() for name, note in notes.items()}
    return {name: kinds.get(name, "string").replace("string", "text") for name in seen.columns}


def _numeric_columns(samples: list[Sample]) -> dict[str, str]:
    types = {}
    for name in samples[0].fields if samples else ():
        values = (
            [value for sample in samples if (value := sample.fields.get(name)) not in (None, "")]
            if isinstance(samples[0].fields[name], str)
            else []
        )
        for kind, pattern in (("float", r"-?(0|[1-9]\d*)(\.\d+)?"), ("int", r"-?(0|[1-9]\d*)")):
            if values and all(isinstance(value, str) and re.fullmatch(pattern, value) for value in values):
                types[name] = kind
    return types
