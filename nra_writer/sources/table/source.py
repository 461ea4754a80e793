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
from nra_writer.sources.table import csv_rows, named_media
from nra_writer.sources.table.reader import format_of, open_table
from nra_writer.sources.table.rows import Columns, Row, RowConverter, SplitRows
from nra_writer.sources.table.split_column import split_by_column
from nra_writer.sources.text.lines import WHOLE, Span, is_packed, lines_in, pieces_of
from nra_writer.sources.text.pieces import Piece, first_rows, shards_of

_PARQUET_PIECE_BYTES = 2 * SHARD_BYTES
_LONGEST_LABEL = 100
_ROWS_TO_SEARCH = 10_000
_NUMBER_TYPE = re.compile(r"u?(int|float|bool)")
_KINDS_OF_FEATURE = {"Image": "image", "Audio": "audio", "Video": "video"}


class TablePreview(msgspec.Struct):
    """What the start of a source's first table shows."""

    name: str = ""
    columns: list[str] = []
    # Whether the format states all of its columns. Rows of JSON and XML may have more than the first ones show.
    complete: bool = False
    features: dict[str, Any] = {}
    label_columns: list[str] = []
    rows: list[dict[str, Any]] = []
    declared: dict[str, dict[str, Any]] = {}


def list_shards(found: SourceFiles, settings: SourceSettings) -> Listing:
    """List tables as shards. The first table's start settles the label, the types and the columns of media paths."""
    listing = Listing([], found.origin, found.commit, remarks=found.remarks)
    if any(len(group.names) > 1 for group in take_matching(found, settings)):
        raise UsageError(
            "Tables are not read side by side. Give source.files one field, with a list of patterns if need be.",
            settings=["files"],
        )
    files = [file for _, file in files_by_split(found, found.files, settings)]
    preview = preview_table(found, files, settings)
    columns = _settle_columns(preview, found, settings)
    is_local = bool(preview.rows) and not files[0].remote and not files[0].member
    names_media = is_local and named_media.find_links(preview.rows, files[0], columns)
    if preview.complete:
        _require_columns(preview.name, preview.columns + list(columns.links.values()), settings)
    elif preview.columns:
        # Rows of JSON may differ, but a label or a key that none of the first rows has is misspelt.
        _require_columns(preview.name, preview.columns, SourceSettings(label=settings.label, key=settings.key))
    listing.label_field = columns.label
    listing.label_in_ids = settings.key is None
    listing.features = {name: {"type": "label", "names": names} for name, names in columns.names.items()}
    for name, feature in preview.features.items():
        # `datasets` writes the feature of a list as `[item]` or as `{"feature": item}`.
        item_feature = feature[0] if isinstance(feature, list) else feature.get("feature")
        names = _class_names(item_feature)
        if names:
            listing.features[name] = {"type": "tensor", "names": names}
        elif isinstance(feature, dict) and "boxes" in feature and isinstance(feature.get("labels"), dict):
            names = _class_names(feature["labels"].get("feature"))
            if names:
                listing.features[name] = {"type": "objects", "names": names}
        elif named_members := _members_with_classes(item_feature or feature):
            member, names = next(iter(named_members.items()))
            listing.features[name] = {"names": names, "class_member": member}
    for name, declared in preview.declared.items():
        listing.features[name] = declared | listing.features.get(name, {})
    for name, names in (settings.class_names or {}).items():
        listing.features[name] = listing.features.get(name, {}) | {"names": names}
    listing.split_in_ids = settings.key is None
    listing.example = (
        f"the first row of {preview.name}, with {', '.join(preview.columns[:12])}" if preview.columns else ""
    )
    listing.remarks += named_media.not_followed(preview.name, preview.rows, columns)
    if names_media:
        named_media.add_shards(listing, found, files, columns, settings)
    else:
        _add_shards(listing, found, files, columns, settings)
    split_column = settings.split_column
    if split_column is None and not any(shard.split for shard in listing.shards):
        split_column = next((name for name in preview.columns if name.lower() == "split"), None)
    if split_column and split_by_column(listing, split_column, settings):
        listing.joined.append(f'splits from the column "{split_column}"')
    return listing


def _add_shards(
    listing: Listing, found: SourceFiles, files: list[SourceFile], columns: Columns, settings: SourceSettings
) -> None:
    """Add the shards of tables that name no media by path, cutting each large file in the way its format allows."""

    def is_by_line(file: SourceFile) -> bool:
        return format_of(file) == "json" or (format_of(file) == "csv" and settings.delimiter == WHITESPACE)

    cut_lines = pieces_of(list(filter(is_by_line, files)))

    def cut(file: SourceFile) -> list[Span]:
        """Return the spans of bytes that a table is cut into. One with `source.records`, XML or Arrow stays whole."""
        if is_packed(file) or settings.records:
            return [WHOLE]
        if format_of(file) == "parquet":
            starts = list(range(0, max(1, file.size - SHARD_BYTES), _PARQUET_PIECE_BYTES))
            return list(zip(starts, [*starts[1:], None], strict=True))
        if is_by_line(file):
            return cut_lines(file)
        if format_of(file) == "csv":
            return csv_rows.cut(file, settings)
        return [WHOLE]

    listing.shards += shards_of(
        "table",
        found,
        files,
        settings,
        cut,
        more=msgspec.to_builtins(columns),
        counts_from_file_start=lambda file: format_of(file) == "parquet",
        rows_in=_rows_in,
    )


def _rows_in(file: SourceFile) -> int:
    """Estimate a table's number of rows, from its first lines or its footer. Return 0 where that cannot be told."""
    table_format = format_of(file)
    if table_format in ("json", "csv"):
        return lines_in(file)
    if table_format == "parquet" and not is_packed(file):
        from pyarrow import ArrowException, parquet

        # Damage is ignored here, since reading the file finds it again and says where.
        with suppress(ArrowException, OSError, DamagedShardError), file.open() as opened:
            return int(parquet.read_metadata(opened).num_rows)
    return 0


def listed_files(shard: Shard) -> list[ListedFile]:
    """Return the local files that a shard reads: the media of the rows that it carries, or else its table."""
    if "rows" in shard.spec:
        return named_media.listed_files(shard)
    return msgspec.convert(shard.spec, Piece).file.listed


def read(
    shard: Shard, settings: SourceSettings, local: Mapping[str, Path], in_batches: bool = False
) -> Iterator[Record | Rows]:
    """Yield the records of one piece of a table. With `in_batches`, consecutive plain rows come as one `Rows`."""
    # A shard of a table that names media by path carries its rows.
    if "rows" in shard.spec:
        yield from named_media.read(shard, settings, _converters)
        return
    piece = msgspec.convert(shard.spec, Piece)
    columns = msgspec.convert(piece.more, Columns)
    with (
        open_table(piece.file, piece.file.on_disk(local), settings, piece.parts) as table,
        named_media.following(piece.file, settings) as follow,
    ):
        if table.columns is not None:
            _require_columns(piece.file.name, table.columns, settings)
        split_rows = msgspec.convert(shard.spec.get("only"), SplitRows | None)
        wanted_columns = None
        if settings.fields:
            wanted_columns = {*settings.fields, columns.label or "", settings.key or ""}
            if settings.segments:
                wanted_columns.update(settings.segments.columns)
            if split_rows:
                wanted_columns.add(split_rows.column)
        converters = _converters(piece.file.name, columns, table.features)
        row_converter = RowConverter(columns, converters, settings, follow)
        if in_batches and not split_rows:
            batches = table.batches(piece.span, wanted_columns)
            yield from row_converter.batches(batches, shard.split, piece.number, table.first_row)
            return
        rows = table.rows(piece.span, wanted_columns)
        yield from first_rows(
            row_converter.samples(rows, shard.split, piece.number, table.first_row, split_rows), settings.first_rows
        )


def preview_table(found: SourceFiles, files: list[SourceFile], settings: SourceSettings) -> TablePreview:
    """Return the columns, features and first rows of the first table that can be read and has any columns.

    The rows of a remote Parquet or Arrow file are not fetched, since its schema says enough.
    """
    if found.features and files and not found.parts and format_of(files[0]) == "parquet":
        # The card says enough, so an unchanged dataset is listed without touching its files.
        label_columns = [name for name, feature in found.features.items() if _could_be_label(feature)]
        return TablePreview(found.origin, list(found.features), True, found.features, label_columns)
    for file in files:
        try:
            with open_table(file, None, settings, found.parts.get(file.name)) as table:
                binary_and_remote = file.remote and table.label_columns is not None
                rows = [] if binary_and_remote else _first_rows(table.rows())
        except DamagedShardError:
            continue  # The damaged file fails the build when its turn comes, after the others are done.
        names = table.columns or list(dict.fromkeys(name for row in rows for name in row))
        if names:
            typed_as_labels = names if table.label_columns is None else table.label_columns
            label_columns = [name for name in typed_as_labels if all(_is_label(row.get(name)) for row in rows)]
            # A CSV's header is read in lower case, and its card's names must follow.
            spelling = {name.lower(): name for name in names}
            features = {}
            for name, feature in (found.features or table.features).items():
                column = name if name in names else spelling.get(name.lower(), name)
                features[column] = feature
            return TablePreview(
                file.name, names, table.columns is not None, features, label_columns, rows, table.declared
            )
    return TablePreview()


def _first_rows(rows: Iterator[Row]) -> list[dict[str, Any]]:
    """Return a table's first 32 rows, and for each column that they leave empty the first later row that fills it.

    Up to 10,000 later rows are searched.
    """
    first_rows = [row for row in islice(rows, 32) if isinstance(row, dict)]
    empty_columns = {
        name for row in first_rows for name in row if all(_is_empty(other.get(name)) for other in first_rows)
    }
    if not empty_columns:
        return first_rows
    with suppress(DamagedShardError):
        for row in islice(rows, _ROWS_TO_SEARCH):
            if not isinstance(row, dict):
                continue
            filled_columns = {name for name in empty_columns if not _is_empty(row.get(name))}
            if filled_columns:
                first_rows.append(row)
                empty_columns -= filled_columns
                if not empty_columns:
                    break
    return first_rows


def _is_empty(value: Any) -> bool:
    return value is None or (type(value) is str and not value)


def _is_label(value: Any) -> bool:
    """Tell whether a cell could be a class: missing, an integer or a short string."""
    return value is None or type(value) is int or (type(value) is str and len(value) <= _LONGEST_LABEL)


def _could_be_label(feature: Any) -> bool:
    """Tell whether a `datasets` feature could hold a class: a ClassLabel, an integer or a string."""
    return isinstance(feature, dict) and (
        feature.get("_type") == "ClassLabel" or any(word in str(feature.get("dtype")) for word in ("int", "string"))
    )


def _members_with_classes(feature: Any) -> dict[str, list[str]]:
    """Return the class names of each member of a `datasets` struct that holds classes, as the Hub's `objects` do."""
    members = {}
    for member, inner in feature.items() if isinstance(feature, dict) else ():
        items = inner[0] if isinstance(inner, list) and inner else inner
        names = _class_names(items) or _class_names(items.get("feature")) if isinstance(items, dict) else None
        if names:
            members[member] = names
    return members


def _class_names(feature: Any) -> list[str] | None:
    """Return the class names of a `datasets` ClassLabel feature, or None for any other feature."""
    if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        return [str(name) for name in feature["names"]]
    return None


def _settle_columns(preview: TablePreview, found: SourceFiles, settings: SourceSettings) -> Columns:
    """Decide the label column, each column's classes and each column's type, for all of a source's tables.

    The settings override the features of a card or a file. If they name no label, it is the column `label`, or else the
    first column that has classes. Malformed features are dropped from the preview.
    """
    preview.features = {
        name: feature for name, feature in preview.features.items() if feature and isinstance(feature, dict | list)
    }
    columns = Columns(from_card=bool(found.features) and not settings.label_names)
    # A card states the types of its CSV's columns, so these are no guess.
    states_types = bool(found.features and preview.rows)
    for name, feature in preview.features.items():
        names = _class_names(feature)
        if names:
            columns.names[name] = names
        elif isinstance(feature, dict):
            media_kind = _KINDS_OF_FEATURE.get(str(feature.get("_type")))
            number_type = _NUMBER_TYPE.match(str(feature.get("dtype")))
            if media_kind:
                columns.types[name] = media_kind
            elif states_types and number_type:
                columns.types[name] = number_type[1]
    columns.types |= settings.types or {}
    if isinstance(settings.label, str):
        columns.label = settings.label
    elif settings.label is None:
        candidates = list(columns.names)
        if "label" in preview.label_columns and columns.types.get("label", "int") in ("int", "string"):
            candidates.insert(0, "label")
        columns.label = next((name for name in candidates if not settings.fields or name in settings.fields), None)
    classes = classes_in_paths(found, settings)
    if classes and columns.label:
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
    """Raise if the settings name a column that is not among those `present` in the table called `name`."""
    columns_by_setting: dict[str, Iterable[object] | None] = {
        "label": [settings.label],
        "key": [settings.key],
        "split_column": [settings.split_column],
        "fields": settings.fields,
        "rename": settings.rename,
        "types": settings.types,
    }
    for setting, columns in columns_by_setting.items():
        for column in columns or ():
            if column and column not in present:
                raise UsageError(
                    f'{name} has no column "{column}" (it has: {", ".join(present[:50])}).\n'
                    f"Set source.{setting} to the right column.",
                    settings=[setting],
                )


def _converters(name: str, columns: Columns, features: dict[str, Any]) -> dict[str, Converter]:
    """Return the converter of each typed or labelled column, for the file called `name` that has these `features`.

    A file that numbers its classes in its own order is renumbered to the listing's. Raise if it has a class that the
    listing lacks.
    """
    converters = converters_for(columns.types)
    for column, names in columns.names.items():
        file_classes = None if columns.from_card else _class_names(features.get(column))
        unknown = [label for label in file_classes or () if label not in names]
        if unknown:
            raise UsageError(
                f'{name} has the class "{unknown[0]}" in column "{column}", and the first file does not. '
                "List every class in source.label_names.",
                settings=["label_names"],
            )
        converters[column] = label_converter(names, file_classes, numbered=columns.from_card)
    return converters
