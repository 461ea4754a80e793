"""Proposes where the rows lie in documents of JSON or XML."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec.structs import replace

from nra_reader.errors import DamagedShardError, SourceError
from nra_reader.limits import MAX_FIELDS
from nra_reader.text import decode_text
from nra_writer.formats import BY_EXTENSION, inner_extension, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.detection.candidate import Candidate, numbered_columns
from nra_writer.sources.detection.survey import evenly_spaced, total_size
from nra_writer.sources.detection.words import is_reference_file
from nra_writer.sources.discovery.splits import splits_among, splits_of_files
from nra_writer.sources.files import SourceFile
from nra_writer.sources.table.json_rows import EACH_VALUE, JsonOutline, is_json_lines, is_line_of_many, outline
from nra_writer.sources.table.reader import open_table
from nra_writer.sources.table.xml_rows import repeated_elements
from nra_writer.sources.text.lines import TextFile, head_of

_STORE_WHOLE_ADVICE = "To store the files whole, set source.unit to file."
_MOST_COMPARED = 64
_MOST_OFFERED = 5
# With more documents than this and no splits in their names, each is a sample.
_FEW_DOCUMENTS = 4
# With more files than this in a source, its documents are likely samples too.
_FEW_FILES = 8
_MOST_WHOLE_DATASETS = 16
_MANY_ELEMENTS = 20


def propose_documents(files: list[SourceFile], settings: SourceSettings, *, kind_is_stated: bool) -> list[Candidate]:
    """Return the ways to cut a source's JSON, XML or JSON Lines files into rows, or none if each file is one sample.

    Each candidate has only the files and the settings that cut them, which `tables.as_tables` completes.
    `kind_is_stated` says that the user has called the source a table.
    """
    json_files = [file for file in files if inner_extension(file.name) == "json"]
    xml_files = [file for file in files if inner_extension(file.name) == "xml"]
    if settings.records:
        documents = json_files or xml_files
        data = [file for file in documents if not is_reference_file(file.name)]
        return [Candidate(settings, data or documents or files)]
    # A few documents that are most of the bytes count as the only files, however many small ones lie beside them.
    documents = json_files + xml_files
    documents_dominate = len(documents) <= _FEW_DOCUMENTS and 2 * total_size(documents) > total_size(files)
    has_few_files = documents_dominate or len(files) <= _FEW_FILES
    candidates = []
    if json_files:
        must_parse = kind_is_stated or len(files) == 1
        candidates = _json_readings(
            json_files, settings, kind_is_stated=kind_is_stated, must_parse=must_parse, has_few_files=has_few_files
        )
    are_few_xml_files = has_few_files and len(xml_files) <= _FEW_DOCUMENTS
    if not candidates and xml_files and (kind_is_stated or are_few_xml_files):
        candidates = _xml_readings(xml_files, settings, kind_is_stated=kind_is_stated)
    if candidates:
        return candidates
    others = [file for file in files if inner_extension(file.name) != "json"]
    are_most_files = bool(others) and 2 * len(others) >= len(files)
    if are_most_files and all(holds_json_lines(file, settings) for file in evenly_spaced(others, _MOST_COMPARED)):
        return [Candidate(settings, others)]
    return []


def documents_of_rows(documents: list[SourceFile], settings: SourceSettings) -> list[SourceFile]:
    """Return those of the JSON files that are plainly rows: an array of objects, or an object on each line."""
    return [file for file in documents if _outline(file, settings, must_parse=False).is_rows]


def _json_readings(
    documents: list[SourceFile],
    settings: SourceSettings,
    *,
    kind_is_stated: bool,
    must_parse: bool,
    has_few_files: bool,
) -> list[Candidate]:
    """Return the ways to cut JSON files into rows, or none if each file seems to be one sample.

    Files that are plain rows are looked for first, then files that hold all the splits under keys, and then rows under
    any other key. `must_parse` makes a malformed file an error. `has_few_files` says that the whole source has few.
    """
    folder_sizes = Counter(posixpath.dirname(file.name) for file in documents if "=" not in file.name)
    splits = splits_of_files([file.name for file in documents])
    has_more_folders_than_splits = len(folder_sizes) > max(1, len(set(splits.values())))
    are_in_classes = has_more_folders_than_splits and min(folder_sizes.values()) > 1
    are_named_for_splits = any(splits_of_files([posixpath.basename(file.name) for file in documents[:100]]).values())
    # Files in class folders are samples, whatever each holds.
    if are_in_classes and not (kind_is_stated or are_named_for_splits):
        return []

    inspects_all = len(documents) <= _MOST_COMPARED
    inspected = documents if inspects_all else documents[:3]
    shapes = {}
    for file in inspected:
        must_be_data = (must_parse or are_named_for_splits) and not is_reference_file(file.name)
        shapes[file.name] = _outline(file, settings, must_parse=must_be_data)

    if any(shape.is_rows for shape in shapes.values()):
        non_rows = {name for name, shape in shapes.items() if not shape.is_rows and not splits[name]}
        row_files = [file for file in documents if file.name not in non_rows]
        if 2 * len(row_files) >= len(documents) or any(splits.values()) or len(documents) <= _FEW_DOCUMENTS:
            return _readings_at_each_depth(row_files, settings)

    whole_datasets = []
    # Many documents that each hold all the splits are tasks, each with its own examples for training and for testing.
    if len(documents) <= _MOST_WHOLE_DATASETS:
        whole_datasets = [
            file for file in inspected if _are_splits(shapes[file.name].records or shapes[file.name].widths)
        ]
    if len(whole_datasets) > 1:
        doubt = f"{whole_datasets[0].name} and {whole_datasets[1].name} each hold all the splits of a dataset"
        candidates = []
        for file in whole_datasets[:_MOST_OFFERED]:
            candidates += _readings_under_keys([file], shapes[file.name], settings, kind_is_stated)
        return [candidate.with_doubt(doubt) for candidate in candidates]

    in_splits = whole_datasets or [file for file in inspected if splits[file.name]]
    data = in_splits or [file for file in inspected if not is_reference_file(file.name)] or inspected
    are_few = len(data) <= _FEW_DOCUMENTS and has_few_files
    is_one_per_split_folder = len(in_splits) == len(folder_sizes) > 1
    if not (kind_is_stated or whole_datasets or are_named_for_splits or are_few or is_one_per_split_folder):
        return []
    files = data if inspects_all else documents
    return _readings_under_keys(files, shapes[data[0].name], settings, kind_is_stated)


def _readings_under_keys(
    files: list[SourceFile], shape: JsonOutline, settings: SourceSettings, kind_is_stated: bool
) -> list[Candidate]:
    """Return the ways to read JSON files that are no plain rows, by what `shape` says lies under their keys.

    Keys such as `train` and `test` become splits. Several other keys with rows each give a reading, with a doubt.
    """
    by_split = replace(settings, records=f"{EACH_VALUE}.value", split_column="key")
    if _are_splits(shape.records):
        return [Candidate(by_split, files)]
    if _are_splits(shape.widths) and not shape.records:
        return [_with_numbered_columns(files, max(shape.widths.values()), by_split)]
    if len(shape.records) > 1:
        keys = ", ".join(f"{key} ({count:,})" for key, count in islice(shape.records.items(), 10))
        doubt = f"{files[0].name} has rows under several keys: {keys}"
        longest_first = sorted(shape.records, key=lambda key: -shape.records[key])[:_MOST_OFFERED]
        return [Candidate(replace(settings, records=key), files).with_doubt(doubt) for key in longest_first]
    if shape.records:
        return _readings_at_each_depth(files, replace(settings, records=next(iter(shape.records))))
    if shape.columns and shape.widths.get("data") == len(set(shape.columns)):
        # With orient="split", pandas saves the names under `columns` and the rows under `data`.
        return [Candidate(replace(settings, records="data", columns=settings.columns or shape.columns), files)]
    if shape.is_other_table or shape.widths:
        return [_reading_of_bare_values(files, shape, settings)]
    if kind_is_stated:
        return [Candidate(settings, files)]
    return []


def _are_splits(keys: Collection[str]) -> bool:
    """Tell whether there are several keys, and each is the name of a split."""
    return len(keys) > 1 and len(splits_among(keys)) == len(keys)


def _with_numbered_columns(files: list[SourceFile], width: int, settings: SourceSettings) -> Candidate:
    """Return the reading of rows that are bare arrays: with the user's columns, or numbered ones and a doubt."""
    if settings.columns:
        return Candidate(settings, files)
    columns = numbered_columns(min(max(width, 1), MAX_FIELDS))
    doubt = f"the rows of {files[0].name} have no names for their values, which source.columns (--columns) can give"
    return Candidate(replace(settings, columns=columns), files).with_doubt(doubt)


def _reading_of_bare_values(files: list[SourceFile], shape: JsonOutline, settings: SourceSettings) -> Candidate:
    """Return the reading of JSON that is an array of arrays, or an object with a row under each key.

    Raise for a table that is stored column by column, which is not read.
    """
    name = files[0].name
    head = TextFile(files[0], None, settings.encoding).head.lstrip()
    if head.startswith("["):
        return _with_numbered_columns(files, _width_of_first_row(head), replace(settings, records=None))
    if len(shape.widths) == 1:
        key = next(iter(shape.widths))
        width = shape.widths[key] if key else _width_of_first_row(head)
        return _with_numbered_columns(files, width, replace(settings, records=key))
    if re.match(r'\{\s*"[^"]*"\s*:\s*\{\s*"0"\s*:', head):
        raise SourceError(
            f'{name} seems to hold a table column by column. Save it row by row (in pandas, with orient="records"), '
            f"or give its rows to `nra_writer.write`. {_STORE_WHOLE_ADVICE}",
            settings=["unit"],
        )
    doubt = f"each key of {name} could name a row, or the file could be one sample"
    return Candidate(replace(settings, records=EACH_VALUE), files).with_doubt(doubt)


def _readings_at_each_depth(files: list[SourceFile], settings: SourceSettings) -> list[Candidate]:
    """Return the reading of JSON rows, or one for each level of nesting if the real rows may lie deeper.

    Rows under a key that hold lists of objects within lists of objects may only be chapters of the real rows. SQuAD's
    are known to be, and are read at `paragraphs.qas` with no doubt.
    """
    inner_keys = _keys_of_deepest_list(_first_row(files[0], settings))
    outer_keys = [settings.records] if settings.records else []
    if inner_keys[:2] == ["paragraphs", "qas"]:
        records = ".".join(outer_keys + inner_keys[:2])
        return [Candidate(replace(settings, records=records), files, layout_name="SQuAD")]
    if len(inner_keys) < 2 or not outer_keys:
        return [Candidate(settings, files)]
    deepest = ".".join(outer_keys + inner_keys)
    doubt = f"{files[0].name} has lists of objects at {deepest}, and any level could be the rows"
    candidates = []
    for depth in range(min(len(inner_keys), _MOST_OFFERED) + 1):
        records = ".".join(outer_keys + inner_keys[:depth])
        candidates.append(Candidate(replace(settings, records=records), files).with_doubt(doubt))
    return candidates


def _keys_of_deepest_list(row: dict[str, Any]) -> list[str]:
    """Return the longest chain of keys through nested lists of objects: `["a", "b"]` for `{"a": [{"b": [{}]}]}`."""
    chains = []
    for key, value in islice(row.items(), 100):
        if type(value) is list and value and type(value[0]) is dict:
            chains.append([key, *_keys_of_deepest_list(value[0])])
    return max(chains, key=len, default=[])


def _first_row(file: SourceFile, settings: SourceSettings) -> dict[str, Any]:
    """Return a table's first row, or an empty dict if it has none or that cannot be read."""
    with suppress(SourceError, PermissionError), open_table(file, None, settings) as table:
        row = next(iter(table.rows()), None)
        if isinstance(row, dict):
            return row
    return {}


def _width_of_first_row(head: str) -> int:
    """Return the number of values in the first row of an array of arrays, or of lines that are arrays, or else 1."""
    from_first_row = head if is_line_of_many(head) else head[1:].lstrip()
    with suppress(ValueError, RecursionError):
        row, _ = json.JSONDecoder().raw_decode(from_first_row)
        if type(row) is list and 0 < len(row) <= MAX_FIELDS:
            return len(row)
    return 1


def _xml_readings(files: list[SourceFile], settings: SourceSettings, *, kind_is_stated: bool) -> list[Candidate]:
    """Return a reading for each element that repeats in the first XML file, with that element as the row.

    Unless the user has called the source a table, some element must repeat many times. Each reading has a doubt,
    except where the user has done so and only one element repeats.
    """
    head = decode_text(head_of(files[0]), settings.encoding or "utf-8", "replace")
    counts = repeated_elements(head)
    # An element repeats if there are more of it than of its parent.
    repeated = [path for path, count in counts.items() if count > counts.get(path.rpartition(".")[0], 1)]
    if not kind_is_stated and all(counts[path] < _MANY_ELEMENTS for path in repeated):
        return []
    doubt = f"{files[0].name} could be one sample, or hold many"
    if kind_is_stated and len(repeated) == 1:
        doubt = ""
    return [Candidate(replace(settings, records=path), files).with_doubt(doubt) for path in repeated[:_MOST_OFFERED]]


def _outline(file: SourceFile, settings: SourceSettings, *, must_parse: bool) -> JsonOutline:
    """Return what a JSON file holds. A malformed file raises if `must_parse`, and otherwise gives an empty outline."""
    try:
        return outline(file, TextFile(file, None, settings.encoding))
    except DamagedShardError as error:
        if must_parse:
            raise SourceError(f"{error.cause} Replace the file. {_STORE_WHOLE_ADVICE}", settings=["unit"]) from None
    except SourceError:
        if must_parse:
            raise
    except OSError:
        # The build reports why the file cannot be opened, when it reads it as a sample.
        pass
    return JsonOutline()


def holds_json_lines(file: SourceFile, settings: SourceSettings) -> bool:
    """Tell whether a plain text file, or one with an unknown extension, has a JSON object on each line."""
    is_plain_text = inner_extension(file.name) in ("txt", "text", "dat")
    if is_plain_text or split_extension(file.name)[1] not in BY_EXTENSION:
        with suppress(OSError):
            return is_json_lines(decode_text(head_of(file), settings.encoding or "utf-8", "replace"))
    return False
