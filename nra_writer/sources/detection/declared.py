"""Sources that say what they are: a model, WebDataset shards, and this product's own exports."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from nra_reader.format.values import decode_json
from nra_reader.limits import MAX_YAML_BYTES
from nra_writer.export.webdataset import NO_SPLIT
from nra_writer.formats import COMPRESSIONS, inner_extension, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.detection.candidate import Candidate
from nra_writer.sources.detection.survey import MOST_FIGURES, Family, count_of, files_of, start_of
from nra_writer.sources.detection.words import is_code, is_note
from nra_writer.sources.files import SourceFile, SourceFiles

# The last extension of a zip or a tar, compressed or not.
PACKED_EXTENSIONS = ("zip", "tar", "tgz", "tbz2", "txz", *COMPRESSIONS)
_FILES_BESIDE_WEIGHTS = 50
_LARGEST_LIST_OF_FEATURES = 64 << 20
_OUR_SHARD = re.compile(r"([\w-]+)-\d{6}\.tar")
_OUR_TABLE = re.compile(r"data/(.+)-\d{5}[^/]*\.parquet")


def is_model(families: list[Family]) -> bool:
    """Tell a model from a dataset that has some tensors in it. A model's only pictures are those of its card."""
    weights = count_of(family for family in families if family.extension == "safetensors")
    if not weights or count_of(families) > _FILES_BESIDE_WEIGHTS * weights:
        return False
    has_config = any(file.name.endswith("config.json") for file in files_of(families))
    return has_config or not any(family.media for family in families)


def are_shards(families: list[Family]) -> bool:
    packed = files_of(family for family in families if family.extension in PACKED_EXTENSIONS)
    tars = {one.name.partition(".tar")[0] for one in packed if inner_extension(one.name) == "tar" and not one.member}
    if not tars or any(family.media for family in families):
        return False
    # Tools that write shards leave counts in JSON, and a table or an index named after each shard.
    beside = [file.name for file in files_of(families) if inner_extension(file.name) not in ("tar", "json")]
    data = [name for name in beside if not is_note(name) and not is_code(name)]
    return all(split_extension(name)[0].removesuffix(".tar") in tars for name in data)


def leave_out_figures_of_shards(found: SourceFiles, families: list[Family]) -> None:
    pictures = files_of(family for family in families if family.media == "image")
    rest = [family for family in families if family.media != "image"]
    if not 0 < len(pictures) <= MOST_FIGURES or not are_shards(rest):
        return
    if sum(inner_extension(file.name) == "tar" for file in files_of(rest)) > 1:
        found.leave_out(pictures, "a picture beside the shards")


def own_export(found: SourceFiles, settings: SourceSettings) -> Candidate | None:
    """Return the reading that gives an export of `extract` back with its keys, splits and class names."""
    if settings.files or settings.key or settings.unit or len(found.files) > 100_000:
        return None
    by_name = {file.name: file for file in found.files if "/" not in file.name}
    if "features.json" in by_name and settings.kind in (None, "webdataset"):
        return _of_shards(found, by_name, settings)
    if "README.md" in by_name and settings.kind in (None, "table") and not found.kind:
        return _of_parquet(found, by_name["README.md"], settings)
    return None


def _of_shards(found: SourceFiles, by_name: dict[str, SourceFile], settings: SourceSettings) -> Candidate | None:
    shards = [file for file in found.files if inner_extension(file.name) == "tar"]
    names = {match[1] for file in shards if (match := _OUR_SHARD.fullmatch(file.name))}
    features = _json_in(by_name["features.json"], dict[str, dict[str, Any]])
    is_ours = features and all("type" in feature for feature in features.values())
    if not is_ours or not shards or not all(_OUR_SHARD.fullmatch(file.name) for file in shards):
        return None
    renamed = _json_in(by_name["splits.json"], dict[str, str]) if "splits.json" in by_name else {}
    splits = {name: None if name == NO_SPLIT else name for name in sorted(names)} | renamed
    settings = replace(settings, kind="webdataset", key="__key__", files="{split}-??????.tar", split_values=splits)
    label = next((name for name, feature in features.items() if feature["type"] == "label"), None)
    if label and settings.label is None:
        classes = settings.label_names or features[label].get("names") or None
        settings = replace(settings, label="cls", label_names=classes)
    return Candidate(settings, shards, layout="an export")


def _of_parquet(found: SourceFiles, card: SourceFile, settings: SourceSettings) -> Candidate | None:
    text = start_of(card, MAX_YAML_BYTES).decode(errors="replace")
    tables = [file for file in found.files if _OUR_TABLE.fullmatch(file.name)]
    if not tables or not re.match(r'---\nconfigs: \[\{"config_name": "default", "description": "Export ', text):
        return None
    splits: Any = None
    with suppress(ValueError):
        if stated := re.search(r"(?m)^nra_splits: (.*)$", text):
            splits = msgspec.json.decode(stated[1], type=dict[str, str | None])
    pattern = "data/{split}-[0-9][0-9][0-9][0-9][0-9]*.parquet"
    settings = replace(settings, kind="table", key="__key__", files=pattern, split_values=splits)
    return Candidate(settings, tables, layout="an export")


def _json_in(file: SourceFile, shape: Any) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return dict(msgspec.convert(decode_json(start_of(file, _LARGEST_LIST_OF_FEATURES)), shape))
    return {}
