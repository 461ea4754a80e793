"""Refuses sources that look like plain files and are something else, each with what the user can do about it."""

import re

from nra_reader.errors import SourceError, UsageError
from nra_reader.limits import MAX_YAML_BYTES
from nra_reader.text import decode_text
from nra_writer.formats import BY_EXTENSION, TABLE_EXTENSIONS, inner_extension
from nra_writer.sample import Skip
from nra_writer.sources.arrays.formats import refused_pickle
from nra_writer.sources.detection.survey import MOST_STRAYS, Family, Survey, files_of, first_bytes, total_size
from nra_writer.sources.discovery.private import HIDDEN
from nra_writer.sources.files import SourceFile, SourceFiles

_POINTER = b"version https://git-lfs.github.com/spec/"
_POINTER_SIZES = range(120, 200)
_REMOTE_POINTERS_CHECKED = 16
_OTHER_TABLES = (
    "xlsx", "xlsm", "xls", "ods", "orc", "avro", "sqlite", "sqlite3", "db", "tfrecord", "tfrecords", "dta", "sav",
    "mat", "arff", "rds", "rdata", "mdb",
)  # fmt: skip
_OTHER_PACKING = ("7z", "rar", "lz4", "br")
# In these formats, only a log says which of the files still count. Each pattern matches the path of that log.
_LAKE_TABLES = {
    "Delta": r"(^|/)_delta_log/",
    "Iceberg": r"(^|/)metadata/[^/]*\.metadata\.json$",
    "Hudi": r"(^|/)\.hoodie/",
}


def refuse_lfs_pointers(found: SourceFiles) -> None:
    """Raise if a file is only a Git LFS pointer to the real one. Only files of a pointer's size are opened."""
    if found.commit:
        # The Hub serves the files themselves.
        return
    suspects = [file for file in found.files if file.size in _POINTER_SIZES]
    local = [file for file in suspects if not file.remote]
    remote = [file for file in suspects if file.remote]
    for file in local + remote[:_REMOTE_POINTERS_CHECKED]:
        if first_bytes(file, len(_POINTER)) == _POINTER:
            raise SourceError(
                f"{file.name} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in the clone, "
                "or name the dataset by its hf:// address."
            )


def refuse_lake_tables(found: SourceFiles, families: list[Family]) -> None:
    """Raise if the source holds a Delta, Iceberg or Hudi table, whose files may still have deleted rows."""
    # Hudi's log is a hidden folder, which the listing has already left out.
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
    """Raise if a file is one piece of an archive that was cut up, such as data.zip.001, data.tar.aa or data.z01."""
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
    """Raise if most of the source's bytes are in zips or tars that lie within another zip or tar.

    A container's members are read in place, which cannot be done for one within another.
    """
    members = [file for file in found.files if file.member]
    nested = [file for file in members if inner_extension(file.name) in ("zip", "tar")]
    if 2 * total_size(nested) > total_size(found.files):
        raise SourceError(
            f"{nested[0].name} is a container within another, and is not opened. Unpack the outer one, and name its "
            "folder as the source. To store the file whole, set source.unit to file.",
            settings=["unit"],
        )


def refuse_other_formats(survey: Survey) -> None:
    """Raise if a source is mostly a few files of many records in a format that is not read, such as xlsx or pickle."""
    files = survey.files
    if len(files) > MOST_STRAYS:
        return
    pickles = [file for file in files if _is_pickle(file)]
    unread = [file for file in files if inner_extension(file.name) in (*_OTHER_TABLES, *_OTHER_PACKING)]
    if 2 * total_size(pickles + unread) <= total_size(files):
        return
    if any(inner_extension(file.name) in TABLE_EXTENSIONS for file in files):
        return
    if pickles:
        raise refused_pickle(max(pickles, key=lambda file: file.size).name)
    is_table = inner_extension(unread[0].name) in _OTHER_TABLES
    advice = "Save its rows as Parquet, CSV or JSON Lines" if is_table else "Unpack it"
    raise SourceError(
        f"{unread[0].name} is in a format that is not read. {advice}. "
        "To store the files whole, set source.unit to file.",
        settings=["unit"],
    )


def _is_pickle(file: SourceFile) -> bool:
    """Tell whether a file is a Python pickle, by its extension or, if that is unknown, by its first bytes."""
    extension = inner_extension(file.name)
    if extension in ("pkl", "pickle"):
        return True
    return extension not in BY_EXTENSION and bool(re.match(rb"\x80[\x02-\x05][\x95}\](c]", first_bytes(file, 3)))


def refuse_manifest(found: SourceFiles) -> None:
    """Raise if the source's only file is a manifest, which the user most likely meant to build."""
    if len(found.files) != 1:
        return
    file = found.files[0]
    if file.name.lower().endswith((".yaml", ".yml")):
        text = decode_text(first_bytes(file, MAX_YAML_BYTES), errors="replace")
        if re.search(r"(?m)^(source|extends)\s*:", text):
            raise UsageError(
                f"{file.name} is a manifest, and not data. Run `nra-pipeline build {file.name}`. To store the file "
                "itself, set source.unit to file.",
                settings=["unit"],
            )
