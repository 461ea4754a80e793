"""Grouped rows: small samples as the lines of a JSON Lines file, and keys that are computed from a row's number.

A group whose rows hold arrays has its lines inside a .npy file, which `array_groups.py` writes and reads.
"""

from bisect import bisect_right
from itertools import accumulate
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from nra_reader.format import values
from nra_reader.format.records import KEY_FIELD, VALUES, Count, Extent, Label, Naming

GROUPS = "groups"
# The kind of a group's file, with its extension. A volume that has a group of arrays, and its root, also list an empty
# table of that name, and have format version 3.
LINES = "rows"
ARRAYS = "arrays"
GROUP_EXTENSIONS = {LINES: ".jsonl", ARRAYS: ".npy"}
_CELLS = msgspec.json.Decoder(dict[str, Raw])
_MAX_NUMBER_DIGITS = 17


class Series(Struct, array_like=True, frozen=True):
    """Consecutive groups that come from one shard and belong to one split."""

    samples: Count
    groups: Count
    # The split and a slash, or nothing.
    folder: str
    # What comes before the number in a computed key. None where the lines hold their keys.
    stem: str | None = None
    # The rows' numbers lie from `first` up to `end`.
    first: Count = 0
    end: Count = 0

    def key(self, class_folder: str, number: int) -> str:
        """Return the computed key of the row with this number, such as `train/cat/data-000042`."""
        slash = "/" if class_folder else ""
        return f"{self.folder}{class_folder}{slash}{self.stem}-{number:06d}"


class SeriesLayout(Struct, array_like=True):
    """How the rows of a series are divided into groups and numbered, as the index stores it."""

    # How many rows each group has.
    sizes: list[Annotated[int, Meta(ge=1, le=1 << 32)]] = []
    # For each stretch of rows with consecutive numbers: how many numbers are skipped before it, and its length.
    runs: list[tuple[Count, Count]] = []
    # The labels whose folder in a key is not the label itself.
    class_folders: list[tuple[int | str, str]] = []


class GroupFile(Struct, array_like=True, gc=False):
    """The `File` of a group, which lies in one block."""

    field: str
    kind: str
    name: str
    follows_key: bool
    extents: tuple[Extent]


class GroupEntry(Struct, array_like=True, gc=False):
    """The `Entry` of a group, which has one file. Unlike an `Entry`, it holds no list for the garbage collector."""

    key: str
    label: Label
    files: tuple[GroupFile]

    @property
    def file_id(self) -> str:
        (file,) = self.files
        return self.key + file.name if file.follows_key else file.name

    @property
    def extent(self) -> Extent:
        return self.files[0].extents[0]


class RowMap:
    """Converts between a row's position in its series, its group, and the number in its computed key.

    Positions and numbers differ because a rejected or dropped row leaves a gap in the numbers.
    """

    def __init__(self, series: Series, layout: SeriesLayout) -> None:
        self.group_starts = list(accumulate(layout.sizes, initial=0))
        # The position and the number of each stretch's first row. The positions end with the count of all rows.
        self._stretch_rows = list(accumulate((length for _, length in layout.runs), initial=0))
        skipped_so_far = accumulate(skipped for skipped, _ in layout.runs)
        self._stretch_numbers = [
            series.first + skipped + row for skipped, row in zip(skipped_so_far, self._stretch_rows, strict=False)
        ]
        self._class_folders = dict(layout.class_folders)
        self.series = series

    def fits(self) -> bool:
        """Return whether the series and its layout agree on how many groups, rows and numbered rows there are."""
        series = self.series
        numbered = 0 if series.stem is None else series.samples
        counts = len(self.group_starts) - 1, self.group_starts[-1], self._stretch_rows[-1]
        return counts == (series.groups, series.samples, numbered)

    def key(self, row: int, label: Label) -> str:
        """Return the computed key of the row at this position in the series."""
        stretch = bisect_right(self._stretch_rows, row) - 1
        folder = "" if label is None else self._class_folders.get(label, str(label))
        number = self._stretch_numbers[stretch] + row - self._stretch_rows[stretch]
        return self.series.key(folder, number)

    def row_with(self, number: int) -> int | None:
        """Return the position of the row whose key has this number, or None if no row has it."""
        stretch = bisect_right(self._stretch_numbers, number) - 1
        if stretch < 0:
            return None
        row = self._stretch_rows[stretch] + number - self._stretch_numbers[stretch]
        return row if row < self._stretch_rows[stretch + 1] else None


def stem_and_number(key: str) -> tuple[str, int] | None:
    """Return the stem and the number of a key that ends as computed keys do, in `STEM-000042`, or else None."""
    stem, dash, digits = key.rpartition("/")[2].rpartition("-")
    is_number = dash and digits.isascii() and digits.isdigit() and len(digits) <= _MAX_NUMBER_DIGITS
    if is_number and digits == f"{int(digits):06d}":
        return stem, int(digits)
    return None


def id_stem(key: str, folder: str, naming: Naming) -> str:
    """Return what the ids of a sample's files start with: its key, under the split's `folder`.

    The folder is added only if the source's own ids do not tell the split, and the key lacks it.
    """
    return key if naming.split_in_ids else folder + key.removeprefix(folder)


def open_line(line: bytes, naming: Naming, has_arrays: bool) -> tuple[str | None, Label, str, bytes | None]:
    """Parse one line of a group, and return its sample as it would be stored if it were not grouped.

    The result is the sample's key (None if the line has none), its label, and the field and the content of its one
    file. That file is a text file if the sample's only value is a string, and otherwise the JSON of its plain values.
    The content is None if there are no values. `has_arrays` says that the row has arrays too. Raises ValueError.
    """
    try:
        # The cells stay encoded where they can, since an array takes long to decode and to encode again.
        cells: dict[str, Any] = _CELLS.decode(line)
        is_encoded = "$map" not in cells
    except msgspec.DecodeError:
        is_encoded = False
    if not is_encoded:
        cells = values.decode_values(line)
    key = cells.pop(KEY_FIELD, None)
    if key is not None:
        key = _decoded(key)
        if type(key) is not str:
            raise ValueError("its key is not text")
    label = None
    label_field = naming.label_field
    if label_field in cells:
        value = _decoded(cells[label_field])
        if value is None or values.fits_the_index(value):
            label = value
            if naming.label_in_ids and (has_arrays or len(cells) > 1):
                del cells[label_field]
    if not cells:
        return key, label, VALUES, None
    if len(cells) == 1:
        ((name, cell),) = cells.items()
        may_be_text = not is_encoded or memoryview(cell)[0] == ord('"')
        text = values.as_text_file(name, _decoded(cell)) if may_be_text else None
        if text is not None:
            return key, label, name, text
    encode = msgspec.json.encode if is_encoded else values.encode_values
    return key, label, VALUES, encode(cells)


def _decoded(cell: Any) -> Any:
    """Return a cell's value, and parse the cell first if it is still raw JSON."""
    return values.decode_json(bytes(cell)) if type(cell) is Raw else cell
