"""Sources that look like plain files, and are something else."""

import posixpath
import re
from contextlib import suppress

import msgspec

from nra_reader.errors import SourceError, UsageError
from nra_reader.format.values import decode_json
from nra_reader.limits import MAX_YAML_BYTES
from nra_reader.text import decode_text
from nra_writer.formats import BY_EXTENSION, TABLE_EXTENSIONS, inner_extension
from nra_writer.sample import Skip
from nra_writer.sources.arrays.formats import refused_pickle
from nra_writer.sources.detection.survey import MOST_STRAYS, Family, Survey, files_of, start_of
from nra_writer.sources.discovery.private import HIDDEN
from nra_writer.sources.discovery.splits import splits_among
from nra_writer.sources.files import SourceFile, SourceFiles

_POINTER = b"version https://git-lfs.github.com/spec/"
_POINTER_SIZES = range(120, 200)
_REMOTE_POINTERS_CHECKED = 16
_OTHER_TABLES = (
    "xlsx", "xlsm", "xls", "ods", "orc", "avro", "sqlite", "sqlite3", "db", "tfrecord", "tfrecords", "dta", "sav",
    "mat", "arff", "rds", "rdata", "mdb",
)  # fmt: skip
_OTHER_PACKING = ("7z", "rar", "lz4", "br")
# In these, only a log says which of the files still count.
_LAKE_TABLES = {
    "Delta": r"(^|/)_delta_log/",
    "Iceberg": r"(^|/)metadata/[^/]*\.metadata\.json$",
    "Hudi": r"(^|/)\.hoodie/",
}


def refuse_pointers(found: SourceFiles) -> None:
    suspects = [file for file in found.files if file.size in _POINTER_SIZES and not found.commit]
    remote = [file for file in suspects if file.remote][:_REMOTE_POINTERS_CHECKED]
    for file in [*(file for file in suspects if not file.remote), *remote]:
        if start_of(file, len(_POINTER)) == _POINTER:
            raise SourceError(
                f"{file.name} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in the clone, "
                "or name the dataset by its hf:// address."
            )


def refuse_lake_tables(found: SourceFiles, families: list[Family]) -> None:
    # Hudi's log is a hidden folder, which has been left out by now.
    paths = [remark.key for remark in found.remarks if isinstance(remark, Skip) and remark.rule == HIDDEN]
    logs = [family for family in families if family.extension in ("json", "properties", "parquet")]
    paths += [file.name for family in logs for file in family.files[:100]]
    for path in paths:
        for name, pattern in _LAKE_TABLES.items():
            if re.search(pattern, path):
                raise SourceError(
                    f"{found.origin} holds a {name} table ({path}), whose files may still have rows that were "
                    "deleted or changed. Export its current version to Parquet, or give its rows to `nra_writer.write`."
                )


def refuse_split_zips(families: list[Family]) -> None:
    pieces = [family for family in families if re.fullmatch(r"0\d\d|z\d\d|a[a-z]", family.extension)]
    for file in files_of(pieces):
        if re.search(r"\.(zip|7z|rar|tar|tgz|gz)\.(\d{3}|a[a-z])$|\.z\d\d$", file.name, re.IGNORECASE):
            is_spanned = file.name[-3] in "zZ"
            how = "`zip -s 0 NAME.zip --out WHOLE.zip`" if is_spanned else "`cat NAME.* > NAME`"
            raise SourceError(
                f"{file.name} is one piece of a split archive. Join the pieces, as with {how}, and name the result as "
                "the source. To store the pieces as they are, set source.unit to file.",
                settings=["unit"],
            )


def refuse_nested_containers(found: SourceFiles) -> None:
    """A container's members are read in place, which cannot be done for one within another."""
    members = [file for file in found.files if file.member]
    nested = [file for file in members if inner_extension(file.name) in ("zip", "tar")]
    if 2 * sum(file.size for file in nested) > sum(file.size for file in found.files):
        raise SourceError(
            f"{nested[0].name} is a container within another, and is not opened. Unpack the outer one, and name its "
            "folder as the source. To store the file whole, set source.unit to file.",
            settings=["unit"],
        )


def refuse_other_formats(survey: Survey) -> None:
    """Refuse a source that is mostly a few files of many records, in a format that is not read."""
    files = survey.files
    if len(files) > MOST_STRAYS:
        return
    pickles = [file for file in files if _is_pickle(file)]
    unread = [file for file in files if inner_extension(file.name) in (*_OTHER_TABLES, *_OTHER_PACKING)]
    if 2 * sum(file.size for file in [*pickles, *unread]) <= sum(file.size for file in files):
        return
    if any(inner_extension(file.name) in TABLE_EXTENSIONS for file in files):
        return
    if pickles:
        raise refused_pickle(max(pickles, key=lambda file: file.size).name)
    is_table = inner_extension(unread[0].name) in _OTHER_TABLES
    raise SourceError(
        f"{unread[0].name} is in a format that is not read. "
        f"{'Save its rows as Parquet, CSV or JSON Lines' if is_table else 'Unpack it'}. "
        "To store the files whole, set source.unit to file.",
        settings=["unit"],
    )


def _is_pickle(file: SourceFile) -> bool:
    extension = inner_extension(file.name)
    if extension in ("pkl", "pickle"):
        return True
    return extension not in BY_EXTENSION and bool(re.match(rb"\x80[\x02-\x05][\x95}\](c]", start_of(file, 3)))


def refuse_manifest(found: SourceFiles) -> None:
    if len(found.files) == 1 and (file := found.files[0]).name.lower().endswith((".yaml", ".yml")):
        text = decode_text(start_of(file, MAX_YAML_BYTES), errors="replace")
        if re.search(r"(?m)^(source|extends)\s*:", text):
            raise UsageError(
                f"{file.name} is a manifest, and not data. Run `nra-pipeline build {file.name}`. To store the file "
                "itself, set source.unit to file.",
                settings=["unit"],
            )


def keep_saved_datasets(found: SourceFiles, families: list[Family]) -> bool:
    """A folder from `save_to_disk` is the files that its state.json names. `map` leaves its caches beside them."""
    files = files_of(family for family in families if family.extension in ("arrow", "json"))
    names = {file.name: file for file in files if file.name.endswith((".arrow", "state.json"))}
    folders: dict[str, list[str]] = {}
    for state in (file for name, file in names.items() if posixpath.basename(name) == "state.json"):
        with suppress(ValueError, KeyError, TypeError):
            listed = msgspec.convert(decode_json(start_of(state, 64 << 20))["_data_files"], list[dict[str, str]])
            folder = posixpath.dirname(state.name)
            folders[folder] = [posixpath.join(folder, one["filename"]) for one in listed]
    wanted = [name for listed in folders.values() for name in listed]
    if missing := [name for name in wanted if name not in names and all(one.key != name for one in found.remarks)]:
        raise SourceError(f"{found.origin} lacks {missing[0]}, which its state.json names. Copy or save it again.")
    if not folders:
        return False
    tops = {
        posixpath.dirname(file.name) for file in found.files if posixpath.basename(file.name) == "dataset_dict.json"
    }
    kept = set(wanted)
    found.leave_out((file for file in found.files if file.name not in kept), "not named by the saved dataset")
    if not found.splits and tops and all(posixpath.dirname(folder) in tops for folder in folders):
        own = {folder: posixpath.basename(folder) for folder in folders}
        known = splits_among(set(own.values()))
        found.splits = {name: known.get(own[folder], own[folder]) for folder in folders for name in folders[folder]}
    return True
