"""Laying a row of a layer of values over its sample. The row's files take the place of those of some fields."""

import re
from collections.abc import Collection, Sequence
from typing import TypeVar

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from nra_reader.format import names
from nra_reader.format.described import DescribedFile
from nra_reader.format.records import ONE_VALUE, VALUES, Entry, Facts, File, Label, Naming


class FileFacts(Struct):
    """The recorded facts of one file, with what it takes to lay them over another file's."""

    field: str
    kind: str
    facts: Facts


F = TypeVar("F", File, DescribedFile, FileFacts)


def split_files(
    files: Sequence[F], row_files: Sequence[F], row_label: Label, replaced: Collection[str], naming: Naming
) -> tuple[list[F], list[F]]:
    """Return the sample's files that stay, and the row's files that join them.

    `replaced` are the fields whose files go, with VALUES among them if the row has all of the sample's plain values.
    """
    kept = [file for file in files if file.field not in replaced]
    taken = []
    for file in row_files:
        if file.field == VALUES and VALUES not in replaced:
            (field,) = replaced
            file = replace(file, field=field, kind=ONE_VALUE)
        # A row with only a label has a file for the stock client's sake, which the sample does not need.
        repeats_the_label = file.field == naming.label_field and naming.label_in_ids and row_label is not None
        if not repeats_the_label:
            taken.append(file)
    return kept, taken


def overlaid(entry: Entry, row: Entry, replaced: Collection[str], naming: Naming) -> Entry:
    """Return the sample's entry with the row laid over it. Each of the row's files gets an id that no other has."""
    files, taken = split_files(entry.files, row.files, row.label, replaced, naming)
    for file in taken:
        ids = {other.id(entry.key) for other in files}
        file_id = file.id(entry.key)
        if file.kind == ONE_VALUE:
            file_id = _with_infix(file_id, file.field)
        while file_id in ids:
            file_id = _with_infix(file_id, file.field or "fields")
        files.append(_with_id(file, entry.key, file_id))
    return Entry(entry.key, row.label if naming.label_field in replaced else entry.label, files)


def moved_to_class(entry: Entry, old_class: str, new_class: str) -> Entry:
    """Return the entry with the new class in place of the old in its files' ids, where the stock client finds labels.

    A hash of the sample's key keeps the ids apart from those that the new class has already.
    """
    word = re.compile(rf"(?<![^\W_]){re.escape(old_class)}(?![^\W_])")
    mark = blake3(entry.key.encode()).hexdigest(4)
    files = []
    for file in entry.files:
        folder, slash, name = file.id(entry.key).rpartition("/")
        stem, dot, extension = name.partition(".")
        in_folder = list(word.finditer(folder))
        in_stem = word.search(stem)
        if in_folder:
            folder = folder[: in_folder[-1].start()] + new_class + folder[in_folder[-1].end() :]
        elif in_stem:
            stem = stem[: in_stem.start()] + new_class + stem[in_stem.end() :]
        if in_folder or in_stem:
            file = _with_id(file, entry.key, f"{folder}{slash}{stem}-{mark}{dot}{extension}")
        files.append(file)
    return Entry(entry.key, entry.label, files)


def _with_infix(file_id: str, infix: str) -> str:
    """Return the id with a field's name before its extension, as in `1.score.json`."""
    stem, _, extension = file_id.rpartition(".")
    return f"{stem}.{infix.replace('/', '-')}.{extension}"


def _with_id(file: File, key: str, file_id: str) -> File:
    name = file_id.removeprefix(key)
    follows_key = name != file_id and names.is_extension(name)
    return replace(file, name=name if follows_key else file_id, follows_key=follows_key)
