"""The way out: Parquet files in a folder that `datasets.load_dataset` opens."""

import json
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from blake3 import blake3
from msgspec import Struct, field

from nra_reader.batching import batched_by_size
from nra_reader.errors import UsageError, explain_os_error
from nra_reader.field_types import type_named
from nra_reader.files import PARTIAL_SUFFIX, move_into_place, write_whole, written_aside
from nra_reader.format.records import KEY_FIELD
from nra_reader.limits import GiB, MiB
from nra_reader.progress import OnProgress, Progress
from nra_reader.reading import arrow
from nra_reader.reading.columns import SPLIT, Features

FILE_BYTES = 500_000_000
_GROUP_BYTES = 32 * MiB
_GROUP_ROWS = 65_536
# Parquet's limit is 2 GiB for a row group's column.
_MAX_VALUE_BYTES = 2 * GiB - 2 * _GROUP_BYTES
_VALID_SPLIT = re.compile(r"\w+(\.\w+)*")
_MEDIA_FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
# A function that gives every row with the named columns, and the bytes that the row takes.
Scan = Callable[[Sequence[str]], Iterator[tuple[dict[str, Any], int]]]


class ParquetSummary(Struct):
    """What an export to Parquet wrote."""

    samples: int = 0
    files: int = 0
    # The rows of each split, under its name in the folder.
    splits: dict[str, int] = field(default_factory=dict)
    # The splits whose own names `datasets` refuses.
    renamed: dict[str, str] = field(default_factory=dict)
    # The fields whose values fit no one Arrow type.
    json_fields: list[str] = field(default_factory=list)


class _OpenFile(NamedTuple):
    """A Parquet file that is being written. Closing `stack` finishes it."""

    stack: ExitStack
    writer: pq.ParquetWriter
    bytes_written: int


def write_parquet(
    scan: Scan, features: Features, splits: Sequence[str], total_bytes: int, folder: Path, on_progress: OnProgress
) -> ParquetSummary:
    """Write every row that `scan` gives to Parquet files in `folder/data`, and a dataset card beside them.

    The files' folder gets its name last, so a killed export leaves nothing that loads as a smaller dataset.
    """
    data_folder = folder / "data"
    card = folder / "README.md"
    partial_folder = folder / f".data{PARTIAL_SUFFIX}"
    if data_folder.exists():
        raise UsageError(f"{data_folder} is there already. Name an empty folder.")
    # A card beside a partial folder is from a killed export, and is replaced.
    if card.exists() and not partial_folder.exists():
        raise UsageError(f"{card} is there already. Name an empty folder.")
    schema = _schema(scan, features)
    names = _split_names(splits)
    summary = ParquetSummary(json_fields=[column.name for column in schema if column.type == arrow.JSON])
    file_counts: dict[str, int] = {}
    started = time.monotonic()
    done_bytes = 0
    try:
        shutil.rmtree(partial_folder, ignore_errors=True)
        partial_folder.mkdir(parents=True)
        with ExitStack() as files:
            # Each split has a file open, since a view may go back and forth between the splits.
            open_files: dict[str, _OpenFile] = {}
            for split, rows, size in _row_groups(scan([SPLIT, *schema.names])):
                name = names[split]
                if name not in open_files:
                    number = file_counts.get(name, 0)
                    stack = files.enter_context(ExitStack())
                    file = stack.enter_context(written_aside(partial_folder / f"{name}-{number:05}.parquet"))
                    writer = stack.enter_context(pq.ParquetWriter(file, schema, compression="zstd"))
                    open_files[name] = _OpenFile(stack, writer, 0)
                    file_counts[name] = number + 1
                stack, writer, bytes_written = open_files.pop(name)
                writer.write_table(_table(rows, schema, features))
                if bytes_written + size < FILE_BYTES:
                    open_files[name] = _OpenFile(stack, writer, bytes_written + size)
                else:
                    stack.close()
                summary.splits[name] = summary.splits.get(name, 0) + len(rows)
                done_bytes += size
                on_progress(Progress("extracting", done_bytes, total_bytes, done_bytes / (time.monotonic() - started)))
        original_names = {name: split for split, name in names.items() if name in file_counts}
        write_whole(card, _card(original_names, summary.splits, _digest_of(partial_folder)))
        move_into_place(partial_folder, data_folder)
    except OSError as error:
        raise explain_os_error(error) from None
    summary.samples = sum(summary.splits.values())
    summary.files = sum(file_counts.values())
    summary.renamed = {split: name for name, split in original_names.items() if split and split != name}
    return summary


def _schema(scan: Scan, features: Features) -> pa.Schema:
    """Return the one schema that all the Parquet files share. Fields that are not media are read once to find it."""
    types = {KEY_FIELD: pa.string()}
    media = {}
    column_types = {}
    for name, feature in features.items():
        kind = feature["type"]
        file_feature = type_named(kind).datasets_file_feature
        if file_feature:
            types[name] = _MEDIA_FILE
            media[name] = {"_type": file_feature}
        else:
            types[name] = pa.binary()
            if kind not in ("binary", "weights"):
                column_types[name] = arrow.ColumnType(feature)
    fields_with_bytes: set[str] = set()
    if column_types:
        for _, rows, _ in _row_groups(scan([SPLIT, *column_types])):
            for name, column_type in column_types.items():
                column_type.add([row[name] for row in rows])
                if any(isinstance(row[name], bytes) for row in rows):
                    fields_with_bytes.add(name)
    for name, column_type in column_types.items():
        # A field with files of several kinds stays bytes, where JSON would spell them out.
        if name not in fields_with_bytes:
            types[name] = column_type.type
        # A label that no sample has is still a class label.
        if types[name] == pa.null() and features[name]["type"] == "label":
            types[name] = pa.int64()
    return arrow.schema_of(types, features, media)


def _row_groups(
    sized_rows: Iterator[tuple[dict[str, Any], int]],
) -> Iterator[tuple[str | None, list[dict[str, Any]], int]]:
    """Cut rows with their sizes into row groups of one split each, and yield each group's split, rows and bytes."""
    for batch in batched_by_size(sized_rows, lambda sized_row: sized_row[1], _GROUP_BYTES, _GROUP_ROWS):
        # A row that is too large ends its batch, so only the last needs the check.
        _, last_size = batch[-1]
        if last_size > _MAX_VALUE_BYTES:
            raise UsageError("A sample has about 2 GiB or more, which Parquet cannot hold. Extract it as files.")
        batch.sort(key=lambda sized_row: sized_row[0][SPLIT] or "")
        for split, group in groupby(batch, lambda sized_row: sized_row[0][SPLIT]):
            rows, sizes = zip(*group, strict=True)
            yield split, list(rows), sum(sizes)


def _table(rows: list[dict[str, Any]], schema: pa.Schema, features: Features) -> pa.Table:
    """Return rows as a table of this schema, with images and audio as the structs that `datasets` expects."""
    arrays = []
    for column in schema:
        values = [row[column.name] for row in rows]
        if type_named(features.get(column.name, {}).get("type", "")).datasets_file_feature:
            values = [None if value is None else {"bytes": value, "path": None} for value in values]
        elif column.type == pa.binary():
            values = [value if isinstance(value, bytes | str | None) else arrow.json_of(value) for value in values]
        arrays.append(arrow.array_of(values, column.type))
    return pa.Table.from_arrays(arrays, schema=schema)


def _split_names(splits: Sequence[str]) -> dict[str | None, str]:
    """Return a distinct name that `datasets` takes for each split, and under None for the samples in no split.

    It takes words joined by dots, and keeps `all` for itself.
    """
    names: dict[str | None, str] = {}
    name_for_no_split = "unsplit" if splits else "train"
    # Valid names go first, so that a name which has to be changed never takes the place of one.
    for split in sorted([*splits, None], key=lambda split: not _VALID_SPLIT.fullmatch(split or "")):
        name = split or name_for_no_split
        if not _VALID_SPLIT.fullmatch(name):
            name = re.sub(r"\W", "_", name)
        # Some file systems fold the case.
        while name.lower() in ("all", *map(str.lower, names.values())):
            name += "_"
        names[split] = name
    return names


def _digest_of(folder: Path) -> str:
    """Return one hash of the contents of all the files in a folder, in the order of their names."""
    hasher = blake3()
    for path in sorted(folder.iterdir()):
        hasher.update_mmap(path)
    return hasher.hexdigest(16)


def _card(original_names: dict[str, str | None], splits: dict[str, int], digest: str) -> bytes:
    """Return a README whose YAML header tells `datasets` which files make up each split.

    The values are written as JSON, which is YAML too, so that a split called `no` or `2024` stays a name.
    `datasets` caches a folder by its name and its card. The digest keeps it from taking one export for another.
    `nra_splits` has each split's own name, so that packing the folder gives it back.
    """
    files = [{"split": name, "path": f"data/{name}-*.parquet"} for name in splits]
    config = {"config_name": "default", "description": f"Export {digest}", "data_files": files}
    keys = {"configs": [config], "nra_splits": original_names}
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
    return "\n".join(["---", *lines, "---", ""]).encode()
