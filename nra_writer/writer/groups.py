"""A part whose samples are rows in groups. A batch of rows gives the same bytes as its samples one at a time."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, filterfalse, repeat
from operator import itemgetter
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

from nra_reader.errors import BuildError, UsageError
from nra_reader.format import groups, values
from nra_reader.format.crypto import Crypto
from nra_reader.format.groups import GROUP_EXTENSIONS, Series, SeriesLayout
from nra_reader.format.records import KEY_FIELD, VALUES, Contents, Label, Naming
from nra_reader.limits import MAX_FIELDS, MAX_NAME_BYTES, MiB
from nra_reader.text import decode_text
from nra_reader.units import format_size
from nra_writer.sample import Blob, GroupedRows, Rows, Sample
from nra_writer.writer.filling_group import ArrayColumns, FillingGroup, binary_arrays, sizes_of
from nra_writer.writer.part import PartTable, PartWriter, WriteBlocks
from nra_writer.writer.sample_files import require_storable_names

GROUP_BYTES = 16 * 1024
# Arrays take less work for each byte than text does, so the work for each group would outweigh theirs.
ARRAY_GROUP_BYTES = 32 * 1024
MAX_ROW_BYTES = 16 * MiB
_DIGEST_BYTES = 12
_PLAIN_TYPES = {type(None): "null", str: "text", int: "int", float: "float", bool: "bool"}
# The files that stand for a value in each kind of source. Any other file's name and bytes are the user's own.
_VALUES_IN_FILES = {
    "table": ("tensor", "binary"),
    "python": ("text", "tensor", "binary"),
    "text": ("tensor",),
    "archive": ("text", "tensor"),
    "layer": ("text", "tensor", "binary"),
}
_ADVICE = "Store each sample as files of its own: leave out `--rows grouped`, or `archive.rows` in a manifest."


class GroupWriter:
    """Writes a shard's samples as lines of JSON and binary arrays, in groups of 16 or 32 KiB that are each one file.

    With `computes_keys`, every key is `[SPLIT/][CLASS/]STEM-NUMBER`, and no two have the same split, stem and number.
    Such keys are not stored. A series is a stretch of rows with one stem and rising numbers.
    """

    def __init__(
        self, write: WriteBlocks, crypto: Crypto, split: str | None, naming: Naming, kind: str, computes_keys: bool
    ) -> None:
        self._part = PartWriter(write, crypto, split, naming, threads=1)
        self._naming = naming
        self._folder = f"{split}/" if split else ""
        self._computes_keys = computes_keys
        self._value_kinds = _VALUES_IN_FILES.get(kind, ())
        # The counts of duplicates need no more than a fast hash. Whatever drops a sample compares BLAKE3.
        self._seed = int.from_bytes(crypto.chunk_hash(b"rows")[:8])
        self._contents = Contents()
        self._rows = GroupedRows()
        self._labels: dict[Label, int] = {}
        self._keys: set[str] = set()
        self._digests = bytearray()
        self._shapes: Counter[tuple[tuple[str, str], ...]] = Counter()
        self._start_series(None, 0)

    def add(self, sample: Sample) -> str | None:
        """Store a sample as one row and return None, or return the reason why it cannot be stored."""
        key = sample.key
        label_field = self._naming.label_field
        try:
            require_storable_names(sample)
            fields = {
                field: self._value_of(value, key) if type(value) is Blob else value
                for field, value in sample.fields.items()
                if field != KEY_FIELD
            }
            arrays = binary_arrays(fields)
            in_line = _without(fields, arrays)
            line = values.encode_values(in_line)
        except ValueError as error:
            return str(error)
        if key in self._keys:
            return "an earlier sample has the same key"
        label = None
        # These are the fields by which duplicate rows are found. An empty row gets a digest of zeros.
        compared = in_line
        if label_field in fields and (fields[label_field] is None or values.fits_the_index(fields[label_field])):
            label = fields[label_field]
            if self._naming.label_in_ids and len(fields) > 1:
                compared = _without(in_line, [label_field])
        content = line if compared is in_line else values.encode_values(compared)
        is_empty = len(compared) < 2 and all(type(value) is str and not value for value in compared.values())
        self._digests += bytes(_DIGEST_BYTES) if is_empty and not arrays else self._digests_of([content], arrays)
        number = self._enter_row(key, label) if self._computes_keys else 0
        if not self._computes_keys or key != self._series.key(self._class_folder(label), number):
            # A reader could not compute this key, so the line holds it.
            self._rows.keys[len(self._rows.label_codes)] = key
            self._keys.add(key)
            line = values.encode_values({KEY_FIELD: key} | in_line)
        self._rows.label_codes.append(self._labels.setdefault(label, len(self._labels)))
        self._shapes[tuple(zip(fields, map(values.type_name, fields.values()), strict=True))] += 1
        self._add_rows([line], arrays, number)
        return None

    def add_batch(self, rows: Rows) -> bool:
        """Store a batch of rows column by column, with the same result as `add` for each, and return True.

        Return False, with nothing stored, if some row needs the checks of `add`. A column of arrays must have one type
        and one number of axes.
        """
        label_field = self._naming.label_field
        count = len(rows)
        array_fields = binary_arrays({field: column[0] for field, column in rows.fields.items()})
        arrays = {field: rows.fields[field] for field in array_fields}
        in_lines = _without(rows.fields, arrays)
        labels = in_lines.get(label_field, ()) if label_field is not None else ()
        types = {field: set(map(type, column)) for field, column in in_lines.items()}
        if not all(map(_is_plain, in_lines.values(), types.values())) or not self._can_take_keys(rows):
            return False
        # True and 1.0 would pass for the label 1.
        if labels and not types[str(label_field)] <= {int, str, type(None)}:
            return False
        distinct_labels = dict.fromkeys(labels or [None])
        compared = in_lines
        if labels and self._naming.label_in_ids and len(rows.fields) > 1:
            compared = _without(in_lines, [label_field])
        if not all(label is None or values.fits_the_index(label) for label in distinct_labels):
            return False
        try:
            _require_plain_names(tuple(rows.fields))
            lines = _encode_rows({KEY_FIELD: rows.keys} | in_lines if rows.keys else in_lines, count)
            contents = lines if compared is in_lines and not rows.keys else _encode_rows(compared, count)
        except ValueError:
            return False
        if rows.keys:
            self._rows.keys.update(enumerate(rows.keys, len(self._rows.label_codes)))
            self._keys.update(rows.keys)
        elif not self._enter_rows(rows, distinct_labels if labels else None):
            return False

        digests = self._digests_of(contents, arrays)
        if len(compared) == 1 and not arrays:
            # A row whose only field is an empty text gets zeros, as in `add`.
            empty = self._digests_of([values.encode_values(dict.fromkeys(compared, ""))], {})
            digests = digests.replace(empty, bytes(_DIGEST_BYTES))
        self._digests += digests
        for label in distinct_labels:
            self._labels.setdefault(label, len(self._labels))
        if labels:
            self._rows.label_codes += map(self._labels.__getitem__, labels)
        else:
            self._rows.label_codes += [self._labels[None]] * count
        self._count_shapes()
        for field, column in rows.fields.items():
            if field in arrays:
                self._contents.add_field(field, "tensor", count)
                continue
            present = count - column.count(None) if type(None) in types[field] else count
            self._contents.add_field(field, "null", present)
            for kind in types[field]:
                self._contents.add_field(field, _PLAIN_TYPES[kind], 0)
        self._add_rows(lines, arrays, rows.first)
        return True

    def start_split(self, split: str | None) -> None:
        """Put the samples that are added from now on into another split. No group holds rows of two splits."""
        self._close_series()
        self._folder = f"{split}/" if split else ""
        self._start_series(None, 0)
        self._part.start_split(split, len(self._rows.label_codes))

    def finish(self) -> PartTable:
        """Close the last group, and return the part's table, which also holds the rows' labels and digests."""
        self._close_series()
        self._count_shapes()
        rows = self._rows
        rows.fields = self._contents.fields
        rows.labels = list(self._labels)
        rows.digests = bytes(self._digests)
        table = self._part.finish()
        table.samples = len(rows.label_codes)
        table.grouped = msgspec.Raw(msgspec.msgpack.encode(rows))
        return table

    def _can_take_keys(self, rows: Rows) -> bool:
        """Return whether a batch's keys can be computed, or else are all new and surely of a length that fits."""
        if self._computes_keys or rows.keys is None:
            return self._computes_keys and rows.keys is None
        # A character takes at most four bytes.
        have_fitting_lengths = all(rows.keys) and 4 * max(map(len, rows.keys)) <= MAX_NAME_BYTES
        return have_fitting_lengths and len(set(rows.keys)) == len(rows) and self._keys.isdisjoint(rows.keys)

    def _enter_rows(self, rows: Rows, labels: Iterable[Label] | None) -> bool:
        """Move to the series of a batch whose keys are computed, and record the class folders of its distinct labels.

        Return False if a reader would compute other keys than the batch has.
        """
        if rows.label != (None if labels is None else self._naming.label_field):
            return False
        self._continue_or_start_series(rows.stem, rows.first)
        folders = [(label, rows.class_folder(label)) for label in labels or () if label is not None]
        if any(self._class_folders.get(label, folder) != folder for label, folder in folders):
            return False
        self._class_folders.update(folders)
        return True

    def _digests_of(self, encoded_rows: Iterable[bytes], arrays: ArrayColumns) -> bytes:
        """Return the digests of rows, joined, given their encoded values and their arrays."""
        for field, column in arrays.items():
            from nra_reader.format.array_groups import type_name

            form = f"{field} {type_name(column[0].dtype)}".encode()
            encoded_rows = [
                b"%b%b%a%b" % (row, form, array.shape, xxh3_128_digest(array.tobytes(), self._seed))
                for row, array in zip(encoded_rows, column, strict=True)
            ]
        hashes = map(xxh3_128_digest, encoded_rows, repeat(self._seed))
        return b"".join(map(itemgetter(slice(_DIGEST_BYTES)), hashes))

    def _value_of(self, blob: Blob, key: str) -> Any:
        """Return the text, array or bytes that a file stands for.

        Raise for a real file, which a grouped row cannot hold.
        """
        content = blob.content
        if blob.kind in self._value_kinds and isinstance(content, bytes):
            if blob.kind == "tensor":
                return values.decode_array(content)
            if blob.kind != "text":
                return content
            text = decode_text(content)
            if text.encode() == content:
                return text
        raise UsageError(
            f"Grouped rows hold only values, and the sample {key!r} has the {blob.kind} file {blob.id!r}. {_ADVICE}"
        )

    def _count_shapes(self) -> None:
        """Count the fields of the samples that `add` has stored since the last call."""
        for shape, count in self._shapes.items():
            for name, kind in shape:
                self._contents.add_field(name, kind, 0 if kind == "null" else count)
        self._shapes.clear()

    def _enter_row(self, key: str, label: Label) -> int:
        """Return the row number in a key, after moving to the key's series and recording its label's class folder."""
        stem_and_number = groups.stem_and_number(key) if key.startswith(self._folder) else None
        if not stem_and_number:
            raise BuildError(f"The key {key!r} has no row number, so it cannot be computed. {_ADVICE}")
        stem, number = stem_and_number
        self._continue_or_start_series(stem, number)
        if label is not None:
            self._class_folders.setdefault(label, key.removeprefix(self._folder).rpartition("/")[0])
        return number

    def _class_folder(self, label: Label) -> str:
        """Return the folder that the keys of this label's rows have in the open series."""
        return "" if label is None else self._class_folders[label]

    def _continue_or_start_series(self, stem: str, number: int) -> None:
        """Start a new series, unless the row with this stem and number can follow the rows of the open one."""
        if stem != self._series.stem or number < self._next_number:
            self._close_series()
            self._start_series(stem, number)

    def _start_series(self, stem: str | None, first: int) -> None:
        """Open an empty series whose rows are numbered from `first`. `stem` is None if its keys are stored."""
        self._series = Series(0, 0, self._folder, stem, first)
        self._next_number = first
        self._layout = SeriesLayout()
        self._class_folders: dict[int | str, str] = {}
        self._group: FillingGroup | None = None

    def _close_series(self) -> None:
        """Close the open group, and record the open series with its layout, unless it has no rows."""
        self._close_group()
        layout = self._layout
        opened = self._series
        if layout.sizes:
            # A folder that is spelt like its label need not be stored.
            layout.class_folders = [
                (label, folder) for label, folder in self._class_folders.items() if folder != str(label)
            ]
            series = Series(
                sum(layout.sizes), len(layout.sizes), opened.folder, opened.stem, opened.first, self._next_number
            )
            self._rows.series.append((series, layout))

    def _add_rows(self, lines: Sequence[bytes], arrays: ArrayColumns, number: int) -> None:
        """Add the rows that were counted last, the first of which has this number, and close each group as it fills.

        A group ends with the row that takes it to its size, or before an array that does not suit its field there.
        """
        if self._computes_keys:
            # Each pair is a count of row numbers that were skipped, and a count of the rows that follow them.
            stretches = self._layout.runs
            skipped = number - self._next_number
            earlier_rows = 0
            if stretches and not skipped:
                skipped, earlier_rows = stretches.pop()
            stretches.append((skipped, earlier_rows + len(lines)))
            self._next_number = number + len(lines)
        if arrays and self._group and not self._group.suits(arrays):
            self._close_group()
        sizes = sizes_of(lines, arrays)
        ends = list(accumulate(sizes, initial=0))
        first_row = len(self._rows.label_codes) - len(lines)
        start = 0
        while start < len(lines):
            group = self._group = self._group or FillingGroup(self._name_of_group(first_row + start, number + start))
            full_size = ARRAY_GROUP_BYTES if arrays or group.has_arrays else GROUP_BYTES
            end = min(bisect_left(ends, ends[start] + full_size - group.size, start), len(lines))
            if sizes[end - 1] > MAX_ROW_BYTES:
                raise UsageError(
                    f"A row in the group {group.name!r} has {format_size(sizes[end - 1])}, and a grouped "
                    f"row holds {MAX_ROW_BYTES // MiB} MiB. {_ADVICE}"
                )
            group.add(lines, arrays, slice(start, end), ends[end] - ends[start])
            if group.size >= full_size:
                self._close_group()
            start = end

    def _name_of_group(self, row: int, number: int) -> str:
        """Return the name of a new group, which comes from the key of its first row: the part's `row`, numbered so."""
        if self._computes_keys:
            return self._series.key("", number)
        return groups.id_stem(self._rows.keys[row], self._folder, self._naming)

    def _close_group(self) -> None:
        """Store the open group as one file in a block of its own, if there is one."""
        group = self._group
        if group is None:
            return
        self._layout.sizes.append(len(group.lines))
        kind, content = group.encoded()
        if not self._part.add_unshared(group.name, VALUES, kind, group.name + GROUP_EXTENSIONS[kind], content):
            raise UsageError(f"Two groups would be named {group.name!r}. Rename one of the samples with that key.")
        self._group = None


def _without(fields: dict[str, Any], names: Collection[str | None]) -> dict[str, Any]:
    """Return the fields that have none of these names. With no names, that is the same dict."""
    return {field: value for field, value in fields.items() if field not in names} if names else fields


def _is_plain(column: Iterable[Any], types: set[type]) -> bool:
    """Return whether JSON can hold every value of a column as it is. `types` are the types of those values.

    Floats must be finite, and may be mixed only with None.
    """
    if not types <= _PLAIN_TYPES.keys():
        return False
    if float in types and types - {float, type(None)}:
        return False
    return float not in types or next(filterfalse(math.isfinite, filter(None, column)), None) is None


def _encode_rows(fields: dict[str, list[Any]], count: int) -> list[bytes]:
    """Return a line of JSON for each of the `count` rows of these columns."""
    if not fields:
        return [b"{}"] * count
    return list(map(msgspec.json.Encoder().encode, map(_row_type(tuple(fields)), *fields.values())))


@lru_cache(maxsize=16)
def _require_plain_names(names: tuple[str, ...]) -> None:
    """Raise ValueError for fields' names that need escaping, a tag or a check, which only `GroupWriter.add` gives."""
    if not 0 < len(names) <= MAX_FIELDS or any(
        name[:1] in ("", "$") or name == KEY_FIELD or not name.isprintable() or len(name) > 1000 for name in names
    ):
        raise ValueError(names)


@lru_cache(maxsize=16)
def _row_type(names: tuple[str, ...]) -> type[msgspec.Struct]:
    """Return a Struct class that msgspec encodes as a JSON object with these field names."""
    places = {f"field{number}": name for number, name in enumerate(names)}
    return msgspec.defstruct("Row", list(places), rename=places, gc=False)
