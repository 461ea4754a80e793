"""Text files cut into lines, blocks or articles. Line N of several files may be one sample."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain, groupby, pairwise, repeat, zip_longest
from operator import contains
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from nra_reader.errors import SourceError, UsageError
from nra_reader.text import INVALID
from nra_writer.formats import BY_EXTENSION, inner_extension, is_documentation
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Record, Reject, Rows, Sample
from nra_writer.sources.base import Listing, Shard, version_of
from nra_writer.sources.changes import ListedFile
from nra_writer.sources.column_types import label_converter
from nra_writer.sources.discovery.path_patterns import ANY_FIELD
from nra_writer.sources.discovery.row_files import classes_in_paths, take_matching
from nra_writer.sources.files import SourceFile, SourceFiles
from nra_writer.sources.text.lines import MAX_LINE_BYTES, WHOLE, Span, TextFile, lines_in, pieces_of
from nra_writer.sources.text.pieces import Piece, data_files, first_rows, shards_of

# How WikiText starts an article. A row of a table can look like a title too, but has no blank line after it.
ARTICLE_START = r" ?= [^=\n].* = ?\n[ \t]*$"
# CoNLL-2003 and its kin put this between documents, as a block of its own.
_DOCUMENT_START = "-DOCSTART-"


class _TextFields(Struct):
    """What a shard's samples hold, where that is more than the `text` of one file."""

    files: dict[str, SourceFile]
    values: dict[str, Any]


def list_shards(found: SourceFiles, settings: SourceSettings) -> Listing:
    """List text files as shards. Files that `source.files` aligns share a shard, and a path may give the label."""

    def is_text_to_split(file: SourceFile) -> bool:
        kind = BY_EXTENSION.get(inner_extension(file.name), ("text", ""))[0]
        return len(found.files) == 1 or (kind in ("text", "json") and not is_documentation(file.name))

    listing = Listing([], found.origin, found.commit, remarks=found.remarks)
    groups = {group.first: group for group in take_matching(found, settings)}
    by_name = {file.name: file for file in found.files}
    files = [by_name[name] for name in groups] or data_files(
        found, listing, is_text_to_split, "not a text file to split"
    )
    label = settings.label or "label"
    classes = classes_in_paths(found, settings)
    if classes:
        listing.label_field = label
        listing.label_in_ids = False
        listing.features[label] = {"type": "label", "names": classes}
    elif settings.label is not False and any(label in group.names for group in groups.values()):
        listing.label_field = label
        listing.label_in_ids = False
        if settings.label_names:
            listing.features[label] = {"type": "label", "names": settings.label_names}
    elif settings.label or settings.label_names:
        raise UsageError(
            f'No field or part of source.files is called "{label}", so the texts have no labels. Change source.label.',
            settings=["label", "files"],
        )
    # Offsets in one file say nothing of the lines of another, so aligned files are read whole.
    is_aligned = any(len(group.names) > 1 for group in groups.values())
    cut = _uncut if is_aligned else pieces_of(files)
    rows_in = lines_in if settings.unit == "line" else lambda file: 0
    for shard in shards_of("text", found, files, settings, cut, rows_in=rows_in):
        group = groups.get(msgspec.convert(shard.spec, Piece).file.name)
        if group and (group.parts or group.names.keys() - {ANY_FIELD, "text"}):
            values: dict[str, Any] = dict(group.parts)
            if classes and label in values:
                values[label] = classes.index(values[label])
            files_by_field = {}
            for field, name in group.names.items():
                field_name = "text" if field == ANY_FIELD else field
                files_by_field[field_name] = by_name[name]
            shard = _with_fields(shard, _TextFields(files_by_field, values))
        listing.shards.append(shard)
    if groups:
        first = next(iter(groups.values()))
        listing.example = f"the first {settings.unit or 'line'} of {' and '.join(first.names.values())}"
    return listing


def _uncut(file: SourceFile) -> list[Span]:
    return [WHOLE]


def _with_fields(shard: Shard, fields: _TextFields) -> Shard:
    """Return the shard of one file, extended by the aligned files and the values of `fields`."""
    files = list(fields.files.values())
    versions = [(field, file.name, file.size, file.stamp) for field, file in fields.files.items()]
    return replace(
        shard,
        size=shard.size + sum(file.size for file in files[1:]),
        version=version_of(shard.version, versions, fields.values),
        spec=shard.spec | {"more": msgspec.to_builtins(fields)},
        downloads=tuple(dict.fromkeys(download for file in files for download in file.downloads)),
    )


def _fields_of(piece: Piece) -> _TextFields:
    """Return the files and the fixed values of a piece's samples. By default there is just the piece's `text`."""
    return msgspec.convert(piece.more, _TextFields) if piece.more else _TextFields({"text": piece.file}, {})


def listed_files(shard: Shard) -> list[ListedFile]:
    """Return the local files that a shard reads, as the listing saw them."""
    files = _fields_of(msgspec.convert(shard.spec, Piece)).files
    return [listed for file in files.values() for listed in file.listed]


def read(
    shard: Shard, settings: SourceSettings, local: Mapping[str, Path], in_batches: bool = False
) -> Iterator[Record | Rows]:
    """Yield a sample for each line, block or article of a shard. With `in_batches`, plain lines come as `Rows`."""
    piece = msgspec.convert(shard.spec, Piece)
    fields = _fields_of(piece)
    texts = [TextFile(file, file.on_disk(local), settings.encoding) for file in fields.files.values()]
    split = shard.split
    stem = f"{piece.number:05d}"
    prefix = f"{split}/{stem}-" if split else f"{stem}-"
    label = "" if settings.label is False else settings.label or "label"
    as_label = label_converter(settings.label_names) if settings.label_names else _number_or_name

    def records(rows: Iterable[tuple[str, ...]], first: int = 0) -> Iterator[Record]:
        """Yield a sample for each row, which has a text for each file.

        A row with invalid text or a bad label is rejected.
        """
        for number, row in enumerate(rows, first):
            key = f"{prefix}{number:06d}"
            if any(map(contains, row, repeat(INVALID))):
                yield Reject(key, texts[0].invalid)
                continue
            values: dict[str, Any] = dict(zip(fields.files, row, strict=True), **fields.values)
            try:
                if label in fields.files:
                    values[label] = as_label(values[label].strip())
            except ValueError as error:
                yield Reject(key, str(error))
            else:
                yield Sample(key, split, values)

    if in_batches and not piece.more and settings.unit in (None, "line") and texts[0].can_be_cut:
        first = 0
        for batch in texts[0].line_batches(piece.span):
            if any(map(contains, batch, repeat(INVALID))):
                yield from records(zip(batch), first)
            else:
                yield Rows(split, stem, first, {"text": batch})
            first += len(batch)
        return
    with ExitStack() as files:
        names = [file.name for file in fields.files.values()]
        units = [_units(name, text, piece, settings, files) for name, text in zip(names, texts, strict=True)]
        rows = zip(*units, strict=True) if len(units) == 1 else _side_by_side(names, units, settings.unit or "line")
        yield from first_rows(records(rows), settings.first_rows)


def _number_or_name(line: str) -> int | str:
    """Return a label as an integer if it is plainly written as one, and else as it is, so that `007` stays text."""
    return int(line) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", line) else line


def _units(name: str, text: TextFile, piece: Piece, settings: SourceSettings, files: ExitStack) -> Iterator[str]:
    """Return the lines, blocks or articles in a piece of the file, which stays open until `files` is closed."""
    if settings.unit == "article":
        opens = re.compile(settings.article_start or ARTICLE_START, re.MULTILINE)
        return _articles(files.enter_context(text.lines(piece.span, opens=opens.match)), opens)
    if settings.unit == "block":
        at_blank_line = re.compile(r"[^\S\n]*\n").match
        return _blocks(name, files.enter_context(text.lines(piece.span, opens=at_blank_line)))
    return map(str.removesuffix, files.enter_context(text.lines(piece.span)), repeat("\n"))


def _articles(lines: Iterable[str], opens: re.Pattern[str]) -> Iterator[str]:
    """Yield the text of each article. One starts at each line that `opens` matches, together with the next line."""
    article_lines: list[str] = []
    has_words = False
    for line, following in pairwise(chain(lines, [""])):
        # Blank lines before the first title belong to its article.
        if has_words and opens.match(line + following):
            yield "".join(article_lines)
            article_lines = []
        article_lines.append(line)
        has_words = has_words or not line.isspace()
    if article_lines:
        yield "".join(article_lines)


def _blocks(name: str, lines: Iterable[str]) -> Iterator[str]:
    """Yield each stretch of lines between blank lines as one text, other than CoNLL's `-DOCSTART-` lines."""
    for is_blank, stretch in groupby(lines, lambda line: not line.strip()):
        if is_blank:
            continue
        block_lines = []
        size = 0
        for line in stretch:
            block_lines.append(line)
            size += len(line)
            if size > MAX_LINE_BYTES:
                raise SourceError(
                    f"{name} has a block over the limit of {MAX_LINE_BYTES:,} characters. If no blank lines part its "
                    "samples, set source.unit to line.",
                    settings=["unit"],
                )
        if len(block_lines) > 1 or not block_lines[0].startswith(_DOCUMENT_START):
            yield "".join(block_lines).removesuffix("\n")


def _side_by_side(names: list[str], units: list[Iterator[str]], unit: str) -> Iterator[tuple[str, ...]]:
    """Yield line N (or block or article N) of all the files together. Raise if one file ends before another.

    One missing line would pair every later one wrongly.
    """
    for count, row in enumerate(zip_longest(*units)):
        if None not in row:
            yield row
            continue
        # An editor may leave blank lines at the end of one file, and those are ignored.
        longer = [name for name, text in zip(names, row, strict=True) if text and text.strip()]
        if longer:
            raise SourceError(
                f"{names[row.index(None)]} ends before {longer[0]} does, whose {unit} {count + 1:,} has no partner. "
                "Mend the files, so that they have the same length."
            )
