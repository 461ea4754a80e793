"""The way out: Parquet files in a folder that `datasets.load_dataset` opens."""

import json
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from blake3 import blake3
from msgspec import Struct, field

from nra_reader.batching import batched_by_size
from nra_reader.errors import UsageError, explain_os_error
from nra_reader.files import PARTIAL_SUFFIX, move_into_place, write_whole, written_aside
from nra_reader.format.records import KEY_FIELD
from nra_reader.limits import GiB, MiB
from nra_reader.progress import OnProgress, Progress
from nra_reader.reading import arrow
from nra_reader.reading.columns import SPLIT, Features

FILE_BYTES = 500_000_000
_GROUP_BYTES, _GROUP_ROWS = 32 * MiB, 65_536
# Parquet's limit is 2 GiB for a row group's column.
_MAX_VALUE_BYTES = 2 * GiB - 2 * _GROUP_BYTES
_MEDIA_FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
# The named columns of every row, and the bytes that the row takes.
Scan = Callable[[Sequence[str]], Iterator[tuple[dict[str, Any], int]]]


class ParquetSummary(Struct):
    samples: int = 0
    files: int = 0
    # The rows of each split, under its name in the folder.
    splits: dict[str, int] = field(default_factory=dict)
    # The splits whose own names `datasets` refuses.
    renamed: dict[str, str] = field(default_factory=dict)
    # The fields whose values fit no one Arrow type.
    json_fields: list[str] = field(default_factory=list)


def write_parquet(
    scan: Scan, features: Features, splits: Sequence[str], total_bytes: int, folder: Path, on_progress: OnProgress
) -> ParquetSummary:
    """The files get their folder's name last, so a killed run leaves nothing that loads as a smaller dataset."""
    data, card, aside = folder / "data", folder / "README.md", folder / f".data{PARTIAL_SUFFIX}"
    # A killed run's card is replaced.
    if data.exists() or (card.exists() and not aside.exists()):
        raise UsageError(f"{data if data.exists() else card} is there already. Name an empty folder.")
    schema, names = _schema(scan, features), _split_names(splits)
    summary = ParquetSummary(json_fields=[column.name for column in schema if column.type == arrow.JSON])
    counts: dict[str, int] = {}
    started, done_bytes = time.monotonic(), 0
    try:
        shutil.rmtree(aside, ignore_errors=True)
        aside.mkdir(parents=True)
        with ExitStack() as files:
            # One file for each split, since a view may go back and forth between them.
            writing: dict[str, tuple[ExitStack, pq.ParquetWriter, int]] = {}
            for split, rows, size in _row_groups(scan([SPLIT, *schema.names])):
                name = names[split]
                if name not in writing:
                    stack = files.enter_context(ExitStack())
                    file = stack.enter_context(written_aside(aside / f"{name}-{counts.get(name, 0):05}.parquet"))
                    writing[name] = stack, stack.enter_context(pq.ParquetWriter(file, schema, compression="zstd")), 0
                    counts[name] = counts.get(name, 0) + 1
                stack, writer, written = writing.pop(name)
                writer.write_table(_table(rows, schema, features))
                if written + size < FILE_BYTES:
                    writing[name] = stack, writer, written + size
                else:
                    stack.close()
                summary.splits[name] = summary.splits.get(name, 0) + len(rows)
                done_bytes += size
                on_progress(Progress("extracting", done_bytes, total_bytes, done_bytes / (time.monotonic() - started)))
        write_whole(
            card,
            _card({name: split for split, name in names.items() if name in counts}, summary.splits, _digest_of(aside)),
        )
        move_into_place(aside, data)
    except OSError as error:
        raise explain_os_error(error) from None
    summary.samples, summary.files = sum(summary.splits.values()), sum(counts.values())
    summary.renamed = {split: name for split, name in names.items() if split and split != name and name in counts}
    return summary


def _schema(scan: Scan, features: Features) -> pa.Schema:
    """Every file must have one schema, so the fields that are not files of media are read once to find it."""
    types, media = {KEY_FIELD: pa.string()}, {}
    for name, feature in features.items():
        types[name] = _MEDIA_FILE if feature["type"] in ("image", "audio") else pa.binary()
        if feature["type"] in ("image", "audio"):
            media[name] = {"_type": feature["type"].capitalize()}
    known = ("image", "audio", "binary", "weights")
    found = {name: arrow.ColumnType() for name, feature in features.items() if feature["type"] not in known}
    with_bytes: set[str] = set()
    for _, rows, _ in _row_groups(scan([SPLIT, *found])) if found else ():
        for name, kind in found.items():
            kind.add([row[name] for row in rows])
            if any(isinstance(row[name], bytes) for row in rows):
                with_bytes.add(name)
    # Files of several kinds in one field stay bytes, where JSON would spell them out.
    types |= {name: kind.type for name, kind in found.items() if name not in with_bytes}
    types |= {name: pa.int64() for name in found if types[name] == pa.null() and features[name]["type"] == "label"}
    return arrow.schema_of(types, features, media)


def _row_groups(rows: Iterator[tuple[dict[str, Any], int]]) -> Iterator[tuple[str | None, list[dict[str, Any]], int]]:
    for batch in batched_by_size(rows, lambda row: row[1], _GROUP_BYTES, _GROUP_ROWS):
        if batch[-1][1] > _MAX_VALUE_BYTES:
            raise UsageError("A sample has about 2 GiB or more, which Parquet cannot hold. Extract it as files.")
        batch.sort(key=lambda row: row[0][SPLIT] or "")
        for split, group in groupby(batch, lambda row: row[0][SPLIT]):
            members, sizes = zip(*group, strict=True)
            yield split, list(members), sum(sizes)


def _table(rows: list[dict[str, Any]], schema: pa.Schema, features: Features) -> pa.Table:
    arrays = []
    for column in schema:
        values = [row[column.name] for row in rows]
        if features.get(column.name, {}).get("type") in ("image", "audio"):
            values = [None if value is None else {"bytes": value, "path": None} for value in values]
        elif column.type == pa.binary():
            values = [value if isinstance(value, bytes | str | None) else arrow.json_of(value) for value in values]
        arrays.append(arrow.array_of(values, column.type))
    return pa.Table.from_arrays(arrays, schema=schema)


def _split_names(splits: Sequence[str]) -> dict[str | None, str]:
    """`datasets` takes words and dots, and keeps `all` for itself. Names that it takes are never changed."""
    names: dict[str | None, str] = {}
    for split in sorted([*splits, None], key=lambda split: not re.fullmatch(r"\w+(\.\w+)*", split or "")):
        name = split or ("unsplit" if splits else "train")
        name = name if re.fullmatch(r"\w+(\.\w+)*", name) else re.sub(r"\W", "_", name)
        # Some file systems fold the case.
        while name.lower() in ("all", *map(str.lower, names.values())):
            name += "_"
        names[split] = name
    return names


def _digest_of(folder: Path) -> str:
    hasher = blake3()
    for path in sorted(folder.iterdir()):
        hasher.update_mmap(path)
    return hasher.hexdigest(16)


def _card(own_names: dict[str, str | None], splits: dict[str, int], digest: str) -> bytes:
    """JSON is YAML, and keeps a split called `no` or `2024` a name.

    `datasets` caches a folder by its name and its card. The digest keeps it from taking one export for another.
    `nra_splits` has each split's own name, so that packing the folder gives it back.
    """
    files = [{"split": name, "path": f"data/{name}-*.parquet"} for name in splits]
    config = {"config_name": "default", "description": f"Export {digest}", "data_files": files}
    keys = {"configs": [config], "nra_splits": own_names}
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
    return "\n".join(["---", *lines, "---", ""]).encode()
