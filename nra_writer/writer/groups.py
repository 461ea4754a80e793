"""A part whose samples are lines in groups. A batch of rows gives the same bytes as its samples one at a time."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, filterfalse, repeat
from operator import itemgetter
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

from nra_reader.errors import BuildError, UsageError
from nra_reader.format import groups, values
from nra_reader.format.crypto import Crypto
from nra_reader.format.groups import GROUP_EXTENSION, GROUP_KIND, Series, SeriesLayout
from nra_reader.format.records import KEY_FIELD, VALUES, Contents, Label, Naming
from nra_reader.limits import MAX_FIELDS, MiB
from nra_reader.text import decode_text
from nra_reader.units import format_size
from nra_writer.sample import Blob, GroupedRows, Rows, Sample
from nra_writer.writer.part import PartTable, PartWriter, WriteBlocks
from nra_writer.writer.sample_files import require_storable_names

GROUP_BYTES = 16 * 1024
MAX_ROW_BYTES = 16 * MiB
_DIGEST_BYTES = 12
_PLAIN_TYPES = {type(None): "null", str: "text", int: "int", float: "float", bool: "bool"}
# The files that stand for a value in each kind of source. Any other file's name and bytes are the user's own.
_VALUES_IN_FILES = {
    "table": ("tensor", "binary"),
    "python": ("text", "tensor", "binary"),
    "text": ("tensor",),
    "archive": ("text", "tensor"),
}
_ADVICE = "Store each sample as files of its own: leave out `--rows grouped`, or `archive.rows` in a manifest."


class GroupWriter:
    """With `computes_keys`, every key is `[SPLIT/][CLASS/]STEM-NUMBER`, and no two have one split, stem and number."""

    def __init__(
        self, write: WriteBlocks, crypto: Crypto, split: str | None, naming: Naming, kind: str, computes_keys: bool
    ) -> None:
        self._part = PartWriter(write, crypto, split, naming, threads=1)
        self._naming, self._folder = naming, f"{split}/" if split else ""
        self._computes_keys, self._value_kinds = computes_keys, _VALUES_IN_FILES.get(kind, ())
        # The counts of duplicates need no more than a fast hash. Whatever drops a sample compares BLAKE3.
        self._seed = int.from_bytes(crypto.chunk_hash(b"rows")[:8])
        self._contents, self._rows = Contents(), GroupedRows()
        self._labels: dict[Label, int] = {}
        self._keys: set[str] = set()
        self._digests = bytearray()
        self._shapes: Counter[tuple[tuple[str, str], ...]] = Counter()
        self._start_series(None, 0)

    def add(self, sample: Sample) -> str | None:
        """Store a sample, or give the reason why it cannot be stored."""
        key, name = sample.key, self._naming.label_field
        try:
            require_storable_names(sample)
            fields = {
                field: self._value_of(value, key) if type(value) is Blob else value
                for field, value in sample.fields.items()
                if field != KEY_FIELD
            }
            line = values.encode_values(fields)
        except ValueError as error:
            return str(error)
        if key in self._keys:
            return "an earlier sample has the same key"
        label, compared = None, fields
        if name in fields and (fields[name] is None or values.fits_the_index(fields[name])):
            label = fields[name]
            if self._naming.label_in_ids and len(fields) > 1:
                compared = {field: value for field, value in fields.items() if field != name}
        content = line if compared is fields else values.encode_values(compared)
        is_empty = len(compared) < 2 and all(type(value) is str and not value for value in compared.values())
        self._digests += bytes(_DIGEST_BYTES) if is_empty else xxh3_128_digest(content, self._seed)[:_DIGEST_BYTES]
        number = self._number(key, label) if self._computes_keys else 0
        if not self._computes_keys or key != self._series.key(self._class_folder(label), number):
            self._rows.keys[len(self._rows.label_codes)] = key
            self._keys.add(key)
            line = values.encode_values({KEY_FIELD: key} | fields)
        self._rows.label_codes.append(self._labels.setdefault(label, len(self._labels)))
        self._shapes[tuple(zip(fields, map(values.type_name, fields.values()), strict=True))] += 1
        self._add_lines([line], number)
        return None

    def add_batch(self, rows: Rows) -> bool:
        """False, with nothing stored, if some row needs the care that `add` takes."""
        name, count = self._naming.label_field, len(rows)
        labels = rows.fields.get(name, ()) if name is not None else ()
        types = {field: set(map(type, column)) for field, column in rows.fields.items()}
        if not all(map(_is_plain, rows.fields.values(), types.values())) or not self._computes_keys:
            return False
        # True and 1.0 would pass for the label 1.
        if labels and not types[str(name)] <= {int, str, type(None)}:
            return False
        distinct = dict.fromkeys(labels or [None])
        compared = dict(rows.fields)
        if labels and self._naming.label_in_ids and len(compared) > 1:
            del compared[str(name)]
        if rows.label != (name if labels else None) or not all(
            label is None or values.fits_the_index(label) for label in distinct
        ):
            return False
        try:
            lines = _encoded(rows.fields)
            contents = lines if len(compared) == len(rows.fields) else _encoded(compared)
        except ValueError:
            return False
        self._go_to(rows.stem, rows.first)
        folders = [(label, rows.class_folder(label)) for label in distinct if label is not None]
        if any(self._class_folders.get(label, folder) != folder for label, folder in folders):
            return False
        self._class_folders.update(folders)

        hashed = map(xxh3_128_digest, contents, repeat(self._seed))
        digests = b"".join(map(itemgetter(slice(_DIGEST_BYTES)), hashed))
        if len(compared) == 1:
            empty = xxh3_128_digest(values.encode_values(dict.fromkeys(compared, "")), self._seed)
            digests = digests.replace(empty[:_DIGEST_BYTES], bytes(_DIGEST_BYTES))
        self._digests += digests
        for label in distinct:
            self._labels.setdefault(label, len(self._labels))
        self._rows.label_codes += map(self._labels.__getitem__, labels) if labels else [self._labels[None]] * count
        self._count_shapes()
        for field, column in rows.fields.items():
            present = count - column.count(None) if type(None) in types[field] else count
            self._contents.add_field(field, "null", present)
            for kind in types[field]:
                self._contents.add_field(field, _PLAIN_TYPES[kind], 0)
        self._add_lines(lines, rows.first)
        return True

    def finish(self) -> PartTable:
        self._close_series()
        self._count_shapes()
        table, rows = self._part.finish(), self._rows
        rows.fields, rows.labels, rows.digests = self._contents.fields, list(self._labels), bytes(self._digests)
        table.samples, table.grouped = len(rows.label_codes), msgspec.Raw(msgspec.msgpack.encode(rows))
        return table

    def _value_of(self, blob: Blob, key: str) -> Any:
        if blob.kind in self._value_kinds and isinstance(content := blob.content, bytes):
            if blob.kind != "text":
                return values.decode_array(content) if blob.kind == "tensor" else content
            if (text := decode_text(content)).encode() == content:
                return text
        raise UsageError(
            f"Grouped rows hold only values, and the sample {key!r} has the {blob.kind} file {blob.id!r}. {_ADVICE}"
        )

    def _count_shapes(self) -> None:
        for shape, count in self._shapes.items():
            for name, kind in shape:
                self._contents.add_field(name, kind, 0 if kind == "null" else count)
        self._shapes.clear()

    def _number(self, key: str, label: Label) -> int:
        if not (key.startswith(self._folder) and (parts := groups.stem_and_number(key))):
            raise BuildError(f"The key {key!r} has no row number, so it cannot be computed. {_ADVICE}")
        self._go_to(*parts)
        if label is not None:
            self._class_folders.setdefault(label, key.removeprefix(self._folder).rpartition("/")[0])
        return parts[1]

    def _class_folder(self, label: Label) -> str:
        return "" if label is None else self._class_folders[label]

    def _go_to(self, stem: str, number: int) -> None:
        if stem != self._series.stem or number < self._end:
            self._close_series()
            self._start_series(stem, number)

    def _start_series(self, stem: str | None, first: int) -> None:
        self._series, self._end = Series(0, 0, self._folder, stem, first), first
        self._layout = SeriesLayout()
        self._class_folders: dict[int | str, str] = {}
        # The group that is open, and the key that names it.
        self._lines: list[bytes] = []
        self._size, self._name = 0, ""

    def _close_series(self) -> None:
        self._close_group()
        layout, known = self._layout, self._series
        if layout.sizes:
            layout.class_folders = [pair for pair in self._class_folders.items() if pair[1] != str(pair[0])]
            series = Series(sum(layout.sizes), len(layout.sizes), known.folder, known.stem, known.first, self._end)
            self._rows.series.append((series, layout))

    def _add_lines(self, lines: Sequence[bytes], number: int) -> None:
        """A group ends with the line that takes it to its size, not counting line ends."""
        if self._computes_keys:
            runs, passed = self._layout.runs, number - self._end
            earlier = runs.pop() if runs and not passed else (passed, 0)
            runs.append((earlier[0], earlier[1] + len(lines)))
            self._end = number + len(lines)
        ends, start = list(accumulate(map(len, lines), initial=0)), 0
        while start < len(lines):
            if not self._lines:
                self._name = self._name_of_group(number + start)
            end = min(bisect_left(ends, ends[start] + GROUP_BYTES - self._size, start), len(lines))
            if len(lines[end - 1]) > MAX_ROW_BYTES:
                raise UsageError(
                    f"A row in the group {self._name!r} has {format_size(len(lines[end - 1]))}, and a grouped row "
                    f"holds {MAX_ROW_BYTES // MiB} MiB. {_ADVICE}"
                )
            self._lines += lines[start:end]
            self._size += ends[end] - ends[start]
            if self._size >= GROUP_BYTES:
                self._close_group()
            start = end

    def _name_of_group(self, number: int) -> str:
        if self._computes_keys:
            return self._series.key("", number)
        return groups.id_stem(self._rows.keys[len(self._rows.label_codes) - 1], self._folder, self._naming)

    def _close_group(self) -> None:
        if self._lines:
            self._layout.sizes.append(len(self._lines))
            content = b"\n".join([*self._lines, b""])
            if not self._part.add_unshared(self._name, VALUES, GROUP_KIND, self._name + GROUP_EXTENSION, content):
                raise UsageError(f"Two groups would be named {self._name!r}. Rename one of the samples with that key.")
            self._lines, self._size = [], 0


def _is_plain(column: Iterable[Any], types: set[type]) -> bool:
    """Whether JSON has a form for every value."""
    if not types <= _PLAIN_TYPES.keys():
        return False
    if float in types and types - {float, type(None)}:
        return False
    return float not in types or next(filterfalse(math.isfinite, filter(None, column)), None) is None


def _encoded(fields: dict[str, list[Any]]) -> list[bytes]:
    return list(map(msgspec.json.Encoder().encode, map(_row_type(tuple(fields)), *fields.values())))


@lru_cache(maxsize=16)
def _row_type(names: tuple[str, ...]) -> type[msgspec.Struct]:
    """Raises ValueError for names that need escaping, a tag or a check."""
    if not 0 < len(names) <= MAX_FIELDS or any(
        name[:1] in ("", "$") or name == KEY_FIELD or not name.isprintable() or len(name) > 1000 for name in names
    ):
        raise ValueError(names)
    places = {f"field{number}": name for number, name in enumerate(names)}
    return msgspec.defstruct("Row", list(places), rename=places, gc=False)
