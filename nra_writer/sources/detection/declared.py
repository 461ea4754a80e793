"""Sources that say what they are: a model, WebDataset shards, a saved dataset, and this product's own exports."""

import posixpath
import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from nra_reader.errors import SourceError
from nra_reader.format.values import decode_json
from nra_reader.limits import MAX_YAML_BYTES
from nra_writer.export.webdataset import NO_SPLIT
from nra_writer.formats import COMPRESSIONS, inner_extension, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.detection.candidate import Candidate
from nra_writer.sources.detection.survey import MOST_FIGURES, Family, count_files, files_of, first_bytes
from nra_writer.sources.detection.words import is_code, is_note
from nra_writer.sources.discovery.splits import splits_among
from nra_writer.sources.files import SourceFile, SourceFiles

# The last extension of a zip or a tar, compressed or not.
PACKED_EXTENSIONS = ("zip", "tar", "tgz", "tbz2", "txz", *COMPRESSIONS)
_MOST_FILES_PER_WEIGHT_FILE = 50
_LARGEST_JSON = 64 << 20
_EXPORTED_SHARD = re.compile(r"(?P<split>[\w-]+)-\d{6}\.tar")
_EXPORTED_TABLE = re.compile(r"data/(.+)-\d{5}[^/]*\.parquet")
_EXPORTED_CARD_START = '---\nconfigs: [{"config_name": "default", "description": "Export '


def is_model(families: list[Family]) -> bool:
    """Tell whether the files are a model, and not a dataset that has some safetensors in it.

    A model has few other files. Its only pictures are those of its card, so with media it must have a config too.
    """
    weight_count = count_files(family for family in families if family.extension == "safetensors")
    if not weight_count or count_files(families) > _MOST_FILES_PER_WEIGHT_FILE * weight_count:
        return False
    has_config = any(file.name.endswith("config.json") for file in files_of(families))
    return has_config or not any(family.media for family in families)


def are_shards(families: list[Family]) -> bool:
    """Tell whether the files are WebDataset shards: unopened tars, with no other data beside them."""
    packed = files_of(family for family in families if family.extension in PACKED_EXTENSIONS)
    tars = [file for file in packed if inner_extension(file.name) == "tar" and not file.member]
    if not tars or any(family.media for family in families):
        return False
    # Tools that write shards leave counts in JSON, and a table or an index named after each shard.
    shard_stems = {file.name.partition(".tar")[0] for file in tars}
    others = [file.name for file in files_of(families) if inner_extension(file.name) not in ("tar", "json")]
    data = [name for name in others if not is_note(name) and not is_code(name)]
    return all(split_extension(name)[0].removesuffix(".tar") in shard_stems for name in data)


def leave_out_figures_of_shards(found: SourceFiles, families: list[Family]) -> None:
    """Remove a few pictures from `found` if all else is several WebDataset shards, which they would only illustrate."""
    pictures = files_of(family for family in families if family.media == "image")
    others = [family for family in families if family.media != "image"]
    if not 0 < len(pictures) <= MOST_FIGURES or not are_shards(others):
        return
    if sum(inner_extension(file.name) == "tar" for file in files_of(others)) > 1:
        found.leave_out(pictures, "a picture beside the shards")


def narrow_to_saved_dataset(found: SourceFiles, families: list[Family]) -> bool:
    """If the source comes from `datasets`' `save_to_disk`, keep only its data files in `found`, and return True.

    Its data is the files that each state.json names. `map` leaves its caches beside them. The folders of a saved
    DatasetDict become the splits. Raise if a named file is missing.
    """
    files = files_of(family for family in families if family.extension in ("arrow", "json"))
    data_by_folder = _saved_data_files(files)
    if not data_by_folder:
        return False
    present = {file.name for file in files if file.name.endswith((".arrow", "state.json"))}
    data_names = [name for names in data_by_folder.values() for name in names]
    for name in data_names:
        # A file with a remark is there, and has been left out for a reason.
        if name not in present and all(remark.key != name for remark in found.remarks):
            raise SourceError(f"{found.origin} lacks {name}, which its state.json names. Copy or save it again.")
    dataset_dicts = {
        posixpath.dirname(file.name) for file in found.files if posixpath.basename(file.name) == "dataset_dict.json"
    }
    wanted = set(data_names)
    found.leave_out((file for file in found.files if file.name not in wanted), "not named by the saved dataset")
    if not found.splits and all(posixpath.dirname(folder) in dataset_dicts for folder in data_by_folder):
        known_splits = splits_among({posixpath.basename(folder) for folder in data_by_folder})
        found.splits = {}
        for folder, names in data_by_folder.items():
            folder_name = posixpath.basename(folder)
            found.splits |= dict.fromkeys(names, known_splits.get(folder_name, folder_name))
    return True


def _saved_data_files(files: list[SourceFile]) -> dict[str, list[str]]:
    """Return the paths of the data files that each state.json lists, by its folder. Any other state.json is ignored."""
    data_by_folder = {}
    for file in files:
        if posixpath.basename(file.name) != "state.json":
            continue
        with suppress(ValueError, KeyError, TypeError):
            state = decode_json(first_bytes(file, _LARGEST_JSON))
            entries = msgspec.convert(state["_data_files"], list[dict[str, str]])
            folder = posixpath.dirname(file.name)
            data_by_folder[folder] = [posixpath.join(folder, entry["filename"]) for entry in entries]
    return data_by_folder


def own_export(found: SourceFiles, settings: SourceSettings) -> Candidate | None:
    """Return the reading that gives an export of `extract` back with its keys, splits and class names.

    Return None if the source is no such export, or if the user has said how to read it.
    """
    if settings.files or settings.key or settings.unit or len(found.files) > 100_000:
        return None
    top_files = {file.name: file for file in found.files if "/" not in file.name}
    if "features.json" in top_files and settings.kind in (None, "webdataset"):
        return _webdataset_export(found, top_files, settings)
    if "README.md" in top_files and settings.kind in (None, "table") and not found.kind:
        return _parquet_export(found, top_files["README.md"], settings)
    return None


def _webdataset_export(
    found: SourceFiles, top_files: dict[str, SourceFile], settings: SourceSettings
) -> Candidate | None:
    """Return the reading of our own export as tars, such as train-000000.tar beside features.json, or else None."""
    shards = [file for file in found.files if inner_extension(file.name) == "tar"]
    features = _read_json(top_files["features.json"], dict[str, dict[str, Any]])
    if not shards or not features or not all("type" in feature for feature in features.values()):
        return None
    split_names = set()
    for shard in shards:
        match = _EXPORTED_SHARD.fullmatch(shard.name)
        if match is None:
            return None
        split_names.add(match["split"])
    splits: dict[str | int, str | None] = {name: name for name in sorted(split_names)}
    if NO_SPLIT in splits:
        splits[NO_SPLIT] = None
    if "splits.json" in top_files:
        # This file has the real name of each split that a file's name could not spell.
        splits.update(_read_json(top_files["splits.json"], dict[str, str]).items())
    settings = replace(settings, kind="webdataset", key="__key__", files="{split}-??????.tar", split_values=splits)
    label_field = next((name for name, feature in features.items() if feature["type"] == "label"), None)
    if label_field and settings.label is None:
        classes = settings.label_names or features[label_field].get("names") or None
        settings = replace(settings, label="cls", label_names=classes)
    class_names = {}
    for name, feature in features.items():
        # The export names a mask's member after its field, and a source names a field after its member.
        ending = {"objects": "", "image": ".png", "tensor": ".npy"}.get(feature["type"])
        if ending is not None and feature.get("names"):
            is_member_name = f".{name}".endswith(ending)
            class_names[name if is_member_name else name.lower() + ending] = feature["names"]
    if class_names and settings.class_names is None:
        settings = replace(settings, class_names=class_names)
    return Candidate(settings, shards, layout_name="an export")


def _parquet_export(found: SourceFiles, card: SourceFile, settings: SourceSettings) -> Candidate | None:
    """Return the reading of our own export as Parquet, which the start of its README identifies, or else None."""
    card_text = first_bytes(card, MAX_YAML_BYTES).decode(errors="replace")
    tables = [file for file in found.files if _EXPORTED_TABLE.fullmatch(file.name)]
    if not tables or not card_text.startswith(_EXPORTED_CARD_START):
        return None
    splits: Any = None
    if match := re.search(r"(?m)^nra_splits: (.*)$", card_text):
        with suppress(ValueError):
            splits = msgspec.json.decode(match[1], type=dict[str, str | None])
    pattern = "data/{split}-[0-9][0-9][0-9][0-9][0-9]*.parquet"
    settings = replace(settings, kind="table", key="__key__", files=pattern, split_values=splits)
    return Candidate(settings, tables, layout_name="an export")


def _read_json(file: SourceFile, expected_type: Any) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty dict if the file is malformed or not of the expected type."""
    with suppress(ValueError, RecursionError):
        return dict(msgspec.convert(decode_json(first_bytes(file, _LARGEST_JSON)), expected_type))
    return {}
