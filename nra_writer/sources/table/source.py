"""Tables: Parquet, Arrow, JSON, XML and CSV. A row is a sample."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from nra_reader.errors import DamagedShardError, UsageError
from nra_writer.manifest.source import WHITESPACE, SourceSettings
from nra_writer.sample import Record, Rows
from nra_writer.sources.base import Listing, Shard
from nra_writer.sources.changes import ListedFile
from nra_writer.sources.column_types import Converter, converters_for, label_converter
from nra_writer.sources.discovery.row_files import classes_in_paths, take_matching
from nra_writer.sources.discovery.splits import files_by_split
from nra_writer.sources.files import SHARD_BYTES, SourceFile, SourceFiles
from nra_writer.sources.table import csv_rows, links
from nra_writer.sources.table.reader import format_of, open_table
from nra_writer.sources.table.rows import Columns, Row, RowConverter, SplitRows
from nra_writer.sources.table.split_column import split_by_column
from nra_writer.sources.text.lines import WHOLE, Span, is_packed, lines_in, pieces_of
from nra_writer.sources.text.pieces import Piece, first_rows, shards_of

_PARQUET_PIECE_BYTES = 2 * SHARD_BYTES
_LONGEST_LABEL = 100
_ROWS_TO_SEARCH = 10_000
_NUMBER_TYPE = re.compile(r"u?(int|float|bool)")
_KINDS_OF_FEATURE = {"Image": "image", "Audio": "audio"}


class TablePreview(msgspec.Struct):
    """What the start of a source's first table shows."""

    name: str = ""
    columns: list[str] = []
    complete: bool = False
    features: dict[str, Any] = {}
    label_columns: list[str] = []
    rows: list[dict[str, Any]] = []


def list_shards(found: SourceFiles, settings: SourceSettings) -> Listing:
    listing = Listing([], found.origin, found.commit, remarks=found.remarks)
    if any(len(group.names) > 1 for group in take_matching(found, settings)):
        raise UsageError(
            "Tables are not read side by side. Give source.files one field, with a list of patterns if need be.",
            settings=["files"],
        )
    files = [file for _, file in files_by_split(found, found.files, settings)]
    seen = preview_table(found, files, settings)
    columns = _settle_columns(seen, found, settings)
    linked = (
        bool(seen.rows) and not (files[0].remote or files[0].member) and links.find_links(seen.rows, files[0], columns)
    )
    if seen.complete:
        _require_columns(seen.name, seen.columns + list(columns.links.values()), settings)
    elif seen.columns:
        # Rows of JSON may differ, but a label or a key that none of the first has is misspelt.
        _require_columns(seen.name, seen.columns, SourceSettings(label=settings.label, key=settings.key))
    listing.label_field, listing.label_in_ids = columns.label, settings.key is None
    listing.features = {name: {"type": "label", "names": names} for name, names in columns.names.items()}
    for name, feature in seen.features.items():
        if names := _class_names(feature[0] if isinstance(feature, list) else feature.get("feature")):
            listing.features[name] = {"type": "tensor", "names": names}
    listing.split_in_ids = settings.key is None
    listing.example = f"the first row of {seen.name}, with {', '.join(seen.columns[:12])}" if seen.columns else ""
    listing.remarks += links.not_followed(seen.name, seen.rows, columns)
    if linked:
        links.add_shards(listing, found, files, columns, settings)
    else:
        _add_shards(listing, found, files, columns, settings)
    column = settings.split_column
    if column is None and not any(shard.split for shard in listing.shards):
        column = next((name for name in seen.columns if name.lower() == "split"), None)
    if column and split_by_column(listing, column, settings):
        listing.joined.append(f'splits from the column "{column}"')
    return listing


def _add_shards(
    listing: Listing, found: SourceFiles, files: list[SourceFile], columns: Columns, settings: SourceSettings
) -> None:
    def is_by_line(file: SourceFile) -> bool:
        return format_of(file) == "json" or (format_of(file) == "csv" and settings.delimiter == WHITESPACE)

    cut_lines = pieces_of(list(filter(is_by_line, files)))

    def cut(file: SourceFile) -> list[Span]:
        if is_packed(file) or settings.records:
            return [WHOLE]
        if (format := format_of(file)) == "parquet":
            starts = list(range(0, max(1, file.size - SHARD_BYTES), _PARQUET_PIECE_BYTES))
            return list(zip(starts, [*starts[1:], None], strict=True))
        return cut_lines(file) if is_by_line(file) else csv_rows.cut(file, settings) if format == "csv" else [WHOLE]

    more = msgspec.to_builtins(columns)
    listing.shards += shards_of(
        "table",
        found,
        files,
        settings,
        cut,
        more,
        counts_from_file_start=lambda file: format_of(file) == "parquet",
        rows_in=_rows_in,
    )


def _rows_in(file: SourceFile) -> int:
    if (format := format_of(file)) in ("json", "csv"):
        return lines_in(file)
    if format == "parquet" and not is_packed(file):
        from pyarrow import ArrowException, parquet

        # Reading the file itself finds the damage again, and says where.
        with suppress(ArrowException, OSError, DamagedShardError), file.open() as opened:
            return int(parquet.read_metadata(opened).num_rows)
    return 0


def listed_files(shard: Shard) -> list[ListedFile]:
    if "rows" in shard.spec:
        return links.listed_files(shard)
    return msgspec.convert(shard.spec, Piece).file.listed


def read(
    shard: Shard, settings: SourceSettings, local: Mapping[str, Path], in_batches: bool = False
) -> Iterator[Record | Rows]:
    if "rows" in shard.spec:
        yield from links.read(shard, settings, _converters)
        return
    piece = msgspec.convert(shard.spec, Piece)
    columns = msgspec.convert(piece.more, Columns)
    with (
        open_table(piece.file, piece.file.on_disk(local), settings, piece.parts) as table,
        links.following(piece.file, settings) as follow,
    ):
        if table.columns is not None:
            _require_columns(piece.file.name, table.columns, settings)
        only = msgspec.convert(shard.spec.get("only"), SplitRows | None)
        needed = [columns.label or "", settings.key or "", only.column if only else ""]
        wanted = {*settings.fields, *needed} if settings.fields else None
        converters = _converters(piece.file.name, columns, table.features)
        sampler = RowConverter(columns, converters, settings, follow)
        if in_batches and not only:
            batches = table.batches(piece.span, wanted)
            yield from sampler.batches(batches, shard.split, piece.number, table.first_row)
            return
        rows = table.rows(piece.span, wanted)
        yield from first_rows(
            sampler.samples(rows, shard.split, piece.number, table.first_row, only), settings.first_rows
        )


def preview_table(found: SourceFiles, files: list[SourceFile], settings: SourceSettings) -> TablePreview:
    if found.features and files and not found.parts and format_of(files[0]) == "parquet":
        # The card says enough, so an unchanged dataset is listed without touching its files.
        simple = [name for name, feature in found.features.items() if _could_be_label(feature)]
        return TablePreview(found.origin, list(found.features), True, found.features, simple)
    for file in files:
        try:
            with open_table(file, None, settings, found.parts.get(file.name)) as table:
                binary_and_remote = file.remote and table.label_columns is not None
                rows = [] if binary_and_remote else _first_rows(table.rows())
        except DamagedShardError:
            continue  # It fails the build when its turn comes, after the others are done.
        names = table.columns or list(dict.fromkeys(name for row in rows for name in row))
        if names:
            stated = names if table.label_columns is None else table.label_columns
            simple = [name for name in stated if all(_is_label(row.get(name)) for row in rows)]
            # A CSV's header is read in lower case, and its card's names must follow.
            spelling = {name.lower(): name for name in names}
            features = {
                name if name in names else spelling.get(name.lower(), name): feature
                for name, feature in (found.features or table.features).items()
            }
            return TablePreview(file.name, names, table.columns is not None, features, simple, rows)
    return TablePreview()


def _first_rows(rows: Iterator[Row]) -> list[dict[str, Any]]:
    """With the row that first gives a value to each column that the others leave empty."""
    first = [row for row in islice(rows, 32) if isinstance(row, dict)]
    empty = {name for row in first for name in row if all(_is_empty(other.get(name)) for other in first)}
    with suppress(DamagedShardError):
        for row in islice(rows, _ROWS_TO_SEARCH if empty else 0):
            if isinstance(row, dict) and (filled := {name for name in empty if not _is_empty(row.get(name))}):
                first.append(row)
                if not (empty := empty - filled):
                    break
    return first


def _is_empty(value: Any) -> bool:
    return value is None or (type(value) is str and not value)


def _is_label(value: Any) -> bool:
    return value is None or type(value) is int or (type(value) is str and len(value) <= _LONGEST_LABEL)


def _could_be_label(feature: Any) -> bool:
    return isinstance(feature, dict) and (
        feature.get("_type") == "ClassLabel" or any(word in str(feature.get("dtype")) for word in ("int", "string"))
    )


def _class_names(feature: Any) -> list[str] | None:
    if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        return [str(name) for name in feature["names"]]
    return None


def _settle_columns(seen: TablePreview, found: SourceFiles, settings: SourceSettings) -> Columns:
    seen.features = {
        name: feature for name, feature in seen.features.items() if feature and isinstance(feature, dict | list)
    }
    columns = Columns(from_card=bool(found.features) and not settings.label_names)
    # A card states the types of its CSV's columns, so these are no guess.
    states_types = bool(found.features and seen.rows)
    for name, feature in seen.features.items():
        if names := _class_names(feature):
            columns.names[name] = names
        elif isinstance(feature, dict) and (kind := _KINDS_OF_FEATURE.get(str(feature.get("_type")))):
            columns.types[name] = kind
        elif states_types and isinstance(feature, dict) and (stated := _NUMBER_TYPE.match(str(feature.get("dtype")))):
            columns.types[name] = stated[1]
    columns.types |= settings.types or {}
    if isinstance(settings.label, str):
        columns.label = settings.label
    elif settings.label is None:
        plain = "label" in seen.label_columns and columns.types.get("label", "int") in ("int", "string")
        candidates = ["label"] * plain + list(columns.names)
        columns.label = next((name for name in candidates if not settings.fields or name in settings.fields), None)
    if (classes := classes_in_paths(found, settings)) and columns.label:
        columns.names[columns.label] = classes
    if settings.label_names:
        if columns.label is None:
            raise UsageError(
                "source.label_names needs a column of labels. Name it in source.label.",
                settings=["label_names", "label"],
            )
        columns.names[columns.label] = settings.label_names
    return columns


def _require_columns(name: str, present: list[str], settings: SourceSettings) -> None:
    named: dict[str, Iterable[object] | None] = {
        "label": [settings.label],
        "key": [settings.key],
        "split_column": [settings.split_column],
        "fields": settings.fields,
        "rename": settings.rename,
        "types": settings.types,
    }
    for key, wanted in named.items():
        for column in wanted or ():
            if column and column not in present:
                raise UsageError(
                    f'{name} has no column "{column}" (it has: {", ".join(present[:50])}).\n'
                    f"Set source.{key} to the right column.",
                    settings=[key],
                )


def _converters(name: str, columns: Columns, features: dict[str, Any]) -> dict[str, Converter]:
    converters = converters_for(columns.types)
    for column, names in columns.names.items():
        own = None if columns.from_card else _class_names(features.get(column))
        if own and (unknown := [label for label in own if label not in names]):
            raise UsageError(
                f'{name} has the class "{unknown[0]}" in column "{column}", and the first file does not. '
                "List every class in source.label_names.",
                settings=["label_names"],
            )
        converters[column] = label_converter(names, own, numbered=columns.from_card)
    return converters
