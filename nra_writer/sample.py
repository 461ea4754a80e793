"""The records that pass between the stages."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from nra_reader.format.groups import RowMap, Series, SeriesLayout
from nra_reader.format.records import Label, Segment

# The name of a file's type in `nra_reader.field_types`, such as "image" or "text".
Kind = str
MEDIA_KINDS = ("image", "audio", "video")
# A value of this many bytes gets a file of its own. A shorter one shares the sample's file of plain values.
OWN_FILE_BYTES = 1024


class Blob(Struct, gc=False):
    """A field that is stored as a file of its own, byte for byte.

    `kind` says how a reader presents it: `text` as str (UTF-8, or UTF-16 or UTF-32 after a byte order mark),
    `json` parsed, `tensor` (a .npy file) as an array, and the rest as bytes. `weights` is a safetensors file.
    """

    kind: Kind
    # The file id, unique in the archive. It is usually the sample's key and an extension.
    id: str
    # A path is read in pieces, so a file need not fit in memory. It must last until the next record is asked for.
    content: bytes | Path
    # What the check found out: format, width, height, mode, rate, channels, duration, fingerprint.
    facts: dict[str, Any] | None = None
    # The span of the recording in `content` that the sample holds. The check fills in where its bytes lie.
    segment: Segment | None = None

    def read(self) -> bytes:
        """Return the whole content as bytes, reading it from disk if it is a path."""
        return self.content if isinstance(self.content, bytes) else self.content.read_bytes()


class Sample(Struct, gc=False):
    """A key, a split and named fields.

    A field is a Blob or a value: None, bool, int, float, str, bytes, a date, time, datetime, timedelta, Decimal,
    a NumPy array, or lists, tuples and dicts of these.
    """

    key: str
    split: str | None
    fields: dict[str, Any]
    # What the ids of the files that the writer makes start with, if not the key. A key may spell an old label.
    stem: str | None = None


class Rows(Struct):
    """Consecutive samples, as columns of one length. Their keys are made up, unless `keys` has them."""

    split: str | None
    # A sample's key is the split, the class's folder, and `STEM-NUMBER`. `first` is the first row's number.
    stem: str
    first: int
    fields: dict[str, list[Any]]
    # The field that holds the class, and the function that gives a class's folder in the key, or "" for no folder.
    label: str | None = None
    class_folder: Callable[[Any], str] = str
    keys: list[str] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def samples(self) -> Iterator[Sample]:
        """Yield each row as a Sample. A made-up key has its split, its class's folder, the stem and its number."""
        for number, cells in enumerate(zip(*self.fields.values(), strict=True), self.first):
            fields = dict(zip(self.fields, cells, strict=True))
            if self.keys:
                yield Sample(self.keys[number - self.first], self.split, fields)
                continue
            folder = "" if self.label is None else self.class_folder(fields[self.label])
            key = "/".join(filter(None, (self.split, folder, f"{self.stem}-{number:06d}")))
            yield Sample(key, self.split, fields)


class GroupedRows(Struct):
    """A summary of the rows that a part stores in groups: enough to give their keys and to count their duplicates."""

    series: list[tuple[Series, SeriesLayout]] = field(default_factory=list)
    # Each field's type, and how many rows have a value for it.
    fields: dict[str, tuple[str, int]] = field(default_factory=dict)
    # The keys that are not computed, by row.
    keys: dict[int, str] = field(default_factory=dict)
    # For the counts of duplicates: the distinct labels, which of them each row has, and each row's digest.
    labels: list[Label] = field(default_factory=list)
    label_codes: list[int] = field(default_factory=list)
    digests: bytes = b""

    def all_keys(self) -> Iterator[str]:
        """Yield every row's key in order: the stored key if it has one, or else the key computed from its series."""
        position = 0
        for series, layout in self.series:
            row_map = RowMap(series, layout)
            for row in range(series.samples):
                yield self.keys.get(position) or row_map.key(row, self.labels[self.label_codes[position]])
                position += 1


class Reject(Struct):
    """A record that is bad, and is set aside. The reason goes into the archive, so it holds no local path."""

    key: str
    reason: str = ""


class Skip(Struct):
    """A record that a stated rule leaves out. Skips are counted by rule, so a rule's wording is fixed."""

    key: str
    rule: str


class Notice(Struct):
    """Something odd about a record that is stored all the same. Notices are counted by topic."""

    key: str
    topic: str


class Drop(Struct):
    """A sample that the user's transform leaves out."""

    key: str
    reason: str


class Added(Struct):
    """How many samples were made from the record `key`, beyond that record itself."""

    key: str
    count: int


class RawSample(Struct):
    """A sample as the user's program gave it. A worker transforms it, and makes a Sample of it."""

    key: str
    split: str | None
    value: Any


Record = Sample | Reject | Skip | Notice | Drop | Added | RawSample
