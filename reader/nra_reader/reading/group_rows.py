"""The rows of a group whose block has been read: as samples, or as the entries that they would have as files."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, repeat
from operator import attrgetter, itemgetter, methodcaller, setitem
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from nra_reader.format import groups, values
from nra_reader.format.groups import ARRAYS, GroupEntry, RowMap
from nra_reader.format.records import KEY_FIELD, VALUES, Entry, File, Naming
from nra_reader.reading.content import HeldExtent

if TYPE_CHECKING:
    from nra_reader.format.array_groups import ArrayField

# What parsing raises for a row that is malformed.
MALFORMED = (ValueError, TypeError, ArithmeticError, LookupError, RecursionError)
_decode_plain_line = msgspec.json.Decoder(dict[str, Any]).decode


class GroupOrigin(Struct, gc=False):
    """What a group's rows share: its entry, its fields of arrays, and its series with its first position."""

    entry: GroupEntry
    fields: "tuple[ArrayField, ...]"
    row_map: RowMap
    series_start: int


# A row is its origin, its position, its line, and then its array for each of the origin's fields. It is a plain tuple,
# so that `zip` can make it and a batch takes no Python for each row. Nothing in it is tracked by the garbage collector,
# which would otherwise take a third of an epoch's time.
GroupRow = tuple[Any, ...]
ORIGIN, _POSITION, _LINE, _FIRST_ARRAY = range(4)


class OpenGroup(Struct, gc=False):
    """The content of one group, which has `size` bytes. `columns` has its lines, and then each field's arrays."""

    origin: GroupOrigin
    positions: range
    columns: tuple[Sequence[Any], ...]
    size: int

    @classmethod
    def of(cls, entry: GroupEntry, row_map: RowMap, series_start: int, positions: range, content: bytes) -> "OpenGroup":
        """Cut a group's content into rows. Raises ValueError, unless it has one for each position."""
        text = content
        fields: tuple[ArrayField, ...] = ()
        arrays: list[Sequence[Any]] = []
        if entry.files[0].kind == ARRAYS:
            text, fields, arrays = _array_groups().decode(content, len(positions))
        lines = text.split(b"\n")
        after_last_newline = lines.pop()
        if after_last_newline or len(lines) != len(positions):
            raise ValueError("it has the wrong number of rows")
        return cls(GroupOrigin(entry, fields, row_map, series_start), positions, (tuple(lines), *arrays), len(content))

    def rows(self, positions: Sequence[int]) -> Iterator[GroupRow]:
        """Return the rows at these positions, which are sorted and distinct."""
        if len(positions) == len(self.positions):
            return zip(repeat(self.origin), positions, *self.columns, strict=False)
        numbers = tuple(map(self.positions.start.__rsub__, positions))
        cells = [map(column.__getitem__, numbers) for column in self.columns]
        if 8 * len(positions) < len(self.positions):
            # The few rows are copied out, since a view would keep the whole block in memory while they wait.
            cells = [cells[0], *(map(_copied, column) for column in cells[1:])]
        return zip(repeat(self.origin), positions, *cells, strict=False)


def samples_of(rows: Sequence[GroupRow], blank: dict[str, Any], label_field: str | None) -> list[dict[str, Any]]:
    """Return a sample for each row, with the fields of `blank` that it lacks. Raises one of MALFORMED.

    Each step goes through all the rows in one call. Only a key that must be computed takes Python for its row.
    """
    samples = list(map(blank.__or__, _decoded(list(map(itemgetter(_LINE), rows)))))
    done = 0
    for fields, stretch in groupby(map(attrgetter("fields"), map(itemgetter(ORIGIN), rows))):
        alike = slice(done, done + len(list(stretch)))
        done = alike.stop
        for place, field in enumerate(fields, _FIRST_ARRAY):
            narrow = map(itemgetter(place), rows[alike])
            if field.has_gaps:
                for sample, array in zip(samples[alike], narrow, strict=True):
                    if array is not None:
                        sample[field.name] = array.astype(field.dtype)
            else:
                arrays = map(methodcaller("astype", field.dtype), narrow)
                deque(map(setitem, samples[alike], repeat(field.name), arrays), maxlen=0)
    if set(map(type, map(itemgetter(KEY_FIELD), samples))) != {str}:
        for sample, row in zip(samples, rows, strict=True):
            label = sample.get(label_field) if label_field is not None else None
            sample[KEY_FIELD] = _key(row, sample[KEY_FIELD], label if values.fits_the_index(label) else None)
    return samples


def entry_of(row: GroupRow, naming: Naming) -> Entry:
    """Return the entry that a row would have if it were stored as files. Raises one of MALFORMED.

    The entry carries the row's bytes.
    """
    origin: GroupOrigin = row[ORIGIN]
    with_fields = zip(origin.fields, row[_FIRST_ARRAY:], strict=True)
    arrays = [(field, array) for field, array in with_fields if array is not None]
    stored_key, label, values_field, content = groups.open_line(row[_LINE], naming, has_arrays=bool(arrays))
    key = _key(row, stored_key, label)
    stem = groups.id_stem(key, origin.row_map.series.folder, naming)
    block = origin.entry.extent

    def file(field: str, kind: str, extension: str, content: bytes) -> File:
        extent = HeldExtent(block.volume, block.offset, block.stored_size, block.check, 0, len(content), content)
        # A file whose name starts with its sample's key records only the rest.
        follows_key = stem == key
        return File(field, kind, extension if follows_key else stem + extension, follows_key, [extent])

    files = [
        file(field.name, "tensor", f".{field.name}.npy", values.encode_array(array.astype(field.dtype)))
        for field, array in arrays
    ]
    if content is not None:
        kind, extension = ("json", ".json") if values_field == VALUES else ("text", ".txt")
        files.append(file(values_field, kind, extension, content))
    return Entry(key, label, files)


def _key(row: GroupRow, stored_key: Any, label: Any) -> str:
    """Return the key in a row's line, or else the one that its series computes. Raises ValueError."""
    if type(stored_key) is str:
        return stored_key
    origin: GroupOrigin = row[ORIGIN]
    if stored_key is not None or origin.row_map.series.stem is None:
        raise ValueError("it has no key")
    return origin.row_map.key(row[_POSITION] - origin.series_start, label)


def _decoded(lines: list[bytes]) -> list[dict[str, Any]]:
    """Return the values of each line. Lines that have no `$` tag, and nothing else that is odd, take a faster way."""
    if b'"$' not in b"".join(lines):
        try:
            return list(map(_decode_plain_line, lines))
        except (msgspec.DecodeError, UnicodeError):
            pass
    return list(map(values.decode_values, lines))


def _copied(array: Any) -> Any:
    return None if array is None else array.copy()


@cache
def _array_groups() -> Any:
    """Return the module that decodes arrays. It imports NumPy, which rows of text are read without."""
    from nra_reader.format import array_groups

    return array_groups
