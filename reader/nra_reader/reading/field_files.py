"""Opening one field of a sample as a binary file."""

import copy
import io

from nra_reader.errors import UsageError
from nra_reader.format.records import VALUES, Entry
from nra_reader.format.values import encode_array, is_array
from nra_reader.reading import columns
from nra_reader.reading.archive_access import ArchiveAccess
from nra_reader.reading.stored_file import StoredFile


def open_field(access: ArchiveAccess, place: int, field: str | None, whole: bool) -> io.BufferedIOBase:
    """Open a field of the sample at a place. Raise if the sample lacks it, or if it holds no bytes, text or array."""
    entry = access.entry_at(place)
    field = _only_field(entry, access) if field is None else field
    if field not in access.features:
        raise UsageError(f"{access.name} has no field {field!r}. It has: {', '.join(access.features)}.")
    for file in entry.files:
        is_as_stored = whole or not file.segment
        if file.field == field and is_as_stored and (columns.is_media(file.kind) or file.kind in ("text", "json")):
            return StoredFile(access.index.content, file.extents, repr(file.id(entry.key)))
    # A short value has no file of its own, and lies among the sample's plain values. A segment is cut out.
    undecoded = copy.copy(access)
    undecoded.decode = undecoded.leaves_videos = False
    (row,) = undecoded.rows([place], [field], media=True)
    value = row[field]
    if isinstance(value, str):
        return io.BytesIO(value.encode())
    if isinstance(value, bytes):
        return io.BytesIO(value)
    if is_array(value):
        return io.BytesIO(encode_array(value))
    holds = "nothing" if value is None else f"a value of the type {type(value).__name__}"
    raise UsageError(
        f"The sample {entry.key!r} of {access.name} has {holds} in {field!r}, so there is no file to open."
    )


def _only_field(entry: Entry, access: ArchiveAccess) -> str:
    """Return the field of a sample's one file of media, or else of its one file. Raise if there is no such one."""
    files = [file for file in entry.files if file.field != VALUES]
    candidates = [file for file in files if columns.is_media(file.kind)] or files
    if len(candidates) != 1:
        raise UsageError(f"Say which field of {entry.key!r} to open. {access.name} has: {', '.join(access.features)}.")
    return candidates[0].field
