"""Proposes where the rows lie in documents of JSON or XML."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec.structs import replace

from nra_reader.errors import DamagedShardError, SourceError
from nra_reader.limits import MAX_FIELDS
from nra_reader.text import decode_text
from nra_writer.formats import BY_EXTENSION, inner_extension, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.detection.candidate import Candidate
from nra_writer.sources.detection.survey import spread
from nra_writer.sources.detection.words import is_side_name
from nra_writer.sources.discovery.splits import splits_among, splits_of_files
from nra_writer.sources.files import SourceFile
from nra_writer.sources.table.json_rows import EACH_VALUE, JsonOutline, is_json_lines, is_line_of_many, outline
from nra_writer.sources.table.reader import open_table
from nra_writer.sources.table.xml_rows import repeated_elements
from nra_writer.sources.text.lines import TextFile, head_of

AS_FILES = "To store the files whole, set source.unit to file."
_MOST_COMPARED = 64
_MOST_OFFERED = 5
# With more documents than this and no splits in their names, each is a sample.
_FEW = 4
_MANY_ELEMENTS = 20
# Some files, and the settings that cut them into rows.
_Way = tuple[list[SourceFile], Candidate]


def propose_documents(data: list[SourceFile], settings: SourceSettings, *, insist: bool) -> Iterator[_Way]:
    documents = [file for file in data if inner_extension(file.name) == "json"]
    markup = [file for file in data if inner_extension(file.name) == "xml"]
    if settings.records:
        named = [file for file in documents or markup if not is_side_name(file.name)]
        yield named or documents or markup or data, Candidate(settings)
        return
    # A few documents that are most of the bytes count as the only files, however many small ones lie beside them.
    few = [*documents, *markup]
    is_most = len(few) <= _FEW and 2 * sum(file.size for file in few) > sum(file.size for file in data)
    count = min(len(data), 2 * _FEW) if is_most else len(data)
    ways = list(_of_json(documents, count, settings, insist=insist)) if documents else []
    ways = ways or list(_of_xml(markup, count, settings, insist=insist))
    texts = [file for file in data if inner_extension(file.name) != "json"]
    if not ways and texts and 2 * len(texts) >= len(data):
        is_lines = all(is_in_json_lines(file, settings) for file in spread(texts, _MOST_COMPARED))
        ways = [(texts, Candidate(settings))] if is_lines else []
    yield from ways


def rows_in_documents(documents: list[SourceFile], settings: SourceSettings) -> list[SourceFile]:
    return [file for file in documents if _outline(file, settings, strict=False).is_rows]


def _of_json(documents: list[SourceFile], files: int, settings: SourceSettings, *, insist: bool) -> Iterator[_Way]:
    folders = Counter(posixpath.dirname(file.name) for file in documents if "=" not in file.name)
    splits = splits_of_files([file.name for file in documents])
    are_in_classes = len(folders) > max(1, len(set(splits.values()))) and min(folders.values()) > 1
    are_named_for_splits = any(splits_of_files([posixpath.basename(file.name) for file in documents[:100]]).values())
    # Files in class folders are samples, whatever each holds.
    if are_in_classes and not (insist or are_named_for_splits):
        return
    few = documents if len(documents) <= _MOST_COMPARED else documents[:3]
    is_strict = insist or files == 1 or are_named_for_splits
    shapes = {one.name: _outline(one, settings, strict=is_strict and not is_side_name(one.name)) for one in few}
    if any(shape.is_rows for shape in shapes.values()):
        rows = [file for file in documents if file.name not in shapes or shapes[file.name].is_rows or splits[file.name]]
        if 2 * len(rows) >= len(documents) or any(splits.values()) or len(documents) <= _FEW:
            yield from _at_each_depth(rows, settings)
            return
    wholes = [one for one in few if _are_splits(shapes[one.name].records or shapes[one.name].widths)]
    # Many such documents are tasks, each with its own examples for training and for testing.
    wholes = wholes if len(documents) <= 4 * _FEW else []
    if len(wholes) > 1:
        doubt = f"{wholes[0].name} and {wholes[1].name} each hold all the splits of a dataset"
        for file in wholes[:_MOST_OFFERED]:
            ways = _under_keys([file], shapes[file.name], settings, insist)
            yield from ((files, way.doubted(doubt)) for files, way in ways)
        return
    in_splits = wholes or [file for file in few if splits[file.name]]
    main = in_splits or [file for file in few if not is_side_name(file.name)] or few
    if (
        insist
        or wholes
        or are_named_for_splits
        or (len(main) <= _FEW and files <= 2 * _FEW)
        or len(in_splits) == len(folders) > 1
    ):
        yield from _under_keys(documents if few is not documents else main, shapes[main[0].name], settings, insist)


def _under_keys(files: list[SourceFile], shape: JsonOutline, settings: SourceSettings, insist: bool) -> Iterator[_Way]:
    name = files[0].name
    by_split = replace(settings, records=f"{EACH_VALUE}.value", split_column="key")
    if _are_splits(shape.records):
        yield files, Candidate(by_split)
    elif _are_splits(shape.widths) and not shape.records:
        yield files, _with_made_up_names(name, max(shape.widths.values()), by_split)
    elif len(shape.records) > 1:
        keys = ", ".join(f"{key} ({count:,})" for key, count in islice(shape.records.items(), 10))
        for key in sorted(shape.records, key=lambda key: -shape.records[key])[:_MOST_OFFERED]:
            yield (
                files,
                Candidate(replace(settings, records=key)).doubted(f"{name} has rows under several keys: {keys}"),
            )
    elif shape.records:
        yield from _at_each_depth(files, replace(settings, records=next(iter(shape.records))))
    elif shape.widths.get("data") == len(set(shape.columns)) > 0:
        # pandas saves a table so with orient="split".
        yield files, Candidate(replace(settings, records="data", columns=settings.columns or shape.columns))
    elif shape.is_other_table or shape.widths:
        yield from _of_bare_values(files, shape, settings)
    elif insist:
        yield files, Candidate(settings)


def _are_splits(keys: Collection[str]) -> bool:
    return len(keys) > 1 and len(splits_among(keys)) == len(keys)


def _with_made_up_names(name: str, width: int, settings: SourceSettings) -> Candidate:
    if settings.columns:
        return Candidate(settings)
    columns = [f"column_{number + 1}" for number in range(min(max(width, 1), MAX_FIELDS))]
    doubt = f"the rows of {name} have no names for their values, which source.columns (--columns) can give"
    return Candidate(replace(settings, columns=columns)).doubted(doubt)


def _of_bare_values(files: list[SourceFile], shape: JsonOutline, settings: SourceSettings) -> Iterator[_Way]:
    """Give the ways to read arrays of arrays, and objects that hold a row under each key."""
    name, head = files[0].name, TextFile(files[0], None, settings.encoding).head.lstrip()
    if head.startswith("[") or len(shape.widths) == 1:
        records = None if head.startswith("[") else next(iter(shape.widths))
        width = shape.widths[records] if records else _width_of_rows(head)
        yield files, _with_made_up_names(name, width, replace(settings, records=records))
    elif re.match(r'\{\s*"[^"]*"\s*:\s*\{\s*"0"\s*:', head):
        raise SourceError(
            f'{name} seems to hold a table column by column. Save it row by row (in pandas, with orient="records"), '
            f"or give its rows to `nra_writer.write`. {AS_FILES}",
            settings=["unit"],
        )
    else:
        doubt = f"each key of {name} could name a row, or the file could be one sample"
        yield files, Candidate(replace(settings, records=EACH_VALUE)).doubted(doubt)


def _at_each_depth(files: list[SourceFile], settings: SourceSettings) -> Iterator[_Way]:
    """Rows that hold lists of objects within lists of objects may only be chapters of the real rows."""
    rows = _first_rows(files[0], settings)
    steps = _deepest_lists(rows[0]) if rows else []
    above = [settings.records] if settings.records else []
    if steps[:2] == ["paragraphs", "qas"]:
        yield files, Candidate(replace(settings, records=".".join([*above, *steps[:2]])), layout="SQuAD")
    elif len(steps) < 2 or not above:
        yield files, Candidate(settings)
    else:
        doubt = f"{files[0].name} has lists of objects at {'.'.join([*above, *steps])}, and any level could be the rows"
        for depth in range(min(len(steps), _MOST_OFFERED) + 1):
            yield files, Candidate(replace(settings, records=".".join([*above, *steps[:depth]]))).doubted(doubt)


def _deepest_lists(row: dict[str, Any]) -> list[str]:
    paths = [
        [key, *_deepest_lists(value[0])]
        for key, value in islice(row.items(), 100)
        if type(value) is list and value and type(value[0]) is dict
    ]
    return max(paths, key=len, default=[])


def _first_rows(file: SourceFile, settings: SourceSettings) -> list[dict[str, Any]]:
    with suppress(SourceError, PermissionError), open_table(file, None, settings) as opened:
        return [row for row in islice(opened.rows(), 1) if isinstance(row, dict)]
    return []


def _width_of_rows(head: str) -> int:
    """Return the number of values in the first row of an array of arrays, or of lines that are arrays."""
    first = head if is_line_of_many(head) else head[1:].lstrip()
    with suppress(ValueError, RecursionError):
        row, _ = json.JSONDecoder().raw_decode(first)
        return len(row) if type(row) is list and 0 < len(row) <= MAX_FIELDS else 1
    return 1


def _of_xml(files: list[SourceFile], count: int, settings: SourceSettings, *, insist: bool) -> Iterator[_Way]:
    if not files or not (insist or (len(files) <= _FEW and count <= 2 * _FEW)):
        return
    head = decode_text(head_of(files[0]), settings.encoding or "utf-8", "replace")
    counts = repeated_elements(head)
    repeated = [path for path, count in counts.items() if count > counts.get(path.rpartition(".")[0], 1)]
    if insist or any(counts[path] >= _MANY_ELEMENTS for path in repeated):
        doubt = f"{files[0].name} could be one sample, or hold many"
        for path in repeated[:_MOST_OFFERED]:
            yield (
                files,
                Candidate(replace(settings, records=path)).doubted("" if insist and len(repeated) == 1 else doubt),
            )


def _outline(file: SourceFile, settings: SourceSettings, *, strict: bool) -> JsonOutline:
    """Unless `strict`, a file that is no JSON is only not a table."""
    try:
        return outline(file, TextFile(file, None, settings.encoding))
    except DamagedShardError as error:
        if strict:
            raise SourceError(f"{error.cause} Replace the file. {AS_FILES}", settings=["unit"]) from None
    except SourceError:
        if strict:
            raise
    except OSError:
        # Reading the file as a sample says why it cannot be opened.
        pass
    return JsonOutline()


def is_in_json_lines(file: SourceFile, settings: SourceSettings) -> bool:
    with suppress(OSError):
        if inner_extension(file.name) in ("txt", "text", "dat") or split_extension(file.name)[1] not in BY_EXTENSION:
            return is_json_lines(decode_text(head_of(file), settings.encoding or "utf-8", "replace"))
    return False
