"""How the samples of an edited archive are compared: as their source gave them, without the fields that edits added.

A row with no media is known by its file of values. An edit adds fields to that file, and stores equal values in other
forms. So such a row's values are read, and it is known by a digest of each.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from msgspec.structs import replace

from nra_reader.format import values
from nra_reader.format.described import DIGEST_BYTES, Described, DescribedFile
from nra_reader.reading.archive_access import ArchiveAccess
from nra_reader.reading.columns import is_media
from nra_reader.reading.index import Index
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.reading.paged_index import PagedIndex
from nra_writer.edit_record import record_in
from nra_writer.sample import MEDIA_KINDS

D = TypeVar("D", bound=Described)
_SAMPLES_A_READ = 1024


def comparable(index: Index, samples: Iterable[D], *, are_all: bool = True) -> Iterator[D]:
    """Yield samples with the files by which duplicates are found. Unless they `are_all`, their keys are looked up."""
    added = record_in(index.features).added_fields
    if not isinstance(index, LayeredIndex | PagedIndex) or not (added or isinstance(index, LayeredIndex)):
        yield from samples
        return
    naming = index.naming if isinstance(index, LayeredIndex) else index.descriptor.naming
    left_out = {*added, naming.label_field} if naming.label_in_ids else set(added)
    fields = [name for name in index.contents.fields if name not in left_out]
    access = ArchiveAccess(index.storage, index, None, fields, decode=False)
    remaining = iter(samples)
    first = 0
    while batch := list(islice(remaining, _SAMPLES_A_READ)):
        own_files = [[file for file in sample.files if file.field not in left_out] for sample in batch]
        without_media = [place for place, files in enumerate(own_files) if not _has_media(files)]
        if are_all:
            positions = [first + place for place in without_media]
        else:
            positions = access.places([batch[place].key for place in without_media])
        rows = access.rows(positions, fields, media=False)
        for place, row in zip(without_media, rows, strict=True):
            own_files[place] = _files_of_row(index, own_files[place], {name: row[name] for name in fields})
        yield from (replace(sample, files=files) for sample, files in zip(batch, own_files, strict=True))
        first += len(batch)


def _files_of_row(index: Index, files: list[DescribedFile], row: dict[str, Any]) -> list[DescribedFile]:
    """Return a stand-in file for each of a row's values, and its own files of arrays or bytes, which were not read."""
    own_files = [file for file in files if is_media(file.kind) and row[file.field] is None]
    for name, value in row.items():
        is_empty = value is None or (isinstance(value, str) and not value)
        if not is_empty:
            content = values.encode_values({"": value})
            digest = index.content.crypto.chunk_hash(content)[:DIGEST_BYTES]
            own_files.append(DescribedFile(name, "json", len(content), digest, None))
    return own_files


def _has_media(files: Sequence[DescribedFile]) -> bool:
    return any(file.kind in MEDIA_KINDS and file.size for file in files)
