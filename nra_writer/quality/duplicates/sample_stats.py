"""A stats file: what the search for duplicates needs to know of some consecutive samples, stored in columns.

The file lies in the work folder. It holds the length of its header, the header, and the columns that the header lists.
"""

import struct
import zlib
from array import array
from collections.abc import Iterable
from pathlib import Path

import zstandard
from msgspec import MsgspecError, Struct, msgpack
from msgspec.structs import replace

from nra_reader.errors import BuildError
from nra_reader.files import written_aside
from nra_reader.format.described import Described
from nra_writer.quality.duplicates import identity
from nra_writer.sample import GroupedRows

# With digests of this many bytes, 23 million samples hold a false match once in 10**14 builds.
DIGEST_SIZE = 12
NO_DIGEST = bytes(DIGEST_SIZE)
_HEADER_LENGTH = struct.Struct("<Q")
# In MessagePack this byte starts an array, and four bytes of its length follow.
_ARRAY_MARK = b"\xdd"


class StatsHeader(Struct):
    """The start of a stats file: its counts, what its codes stand for, and the size of each column in order."""

    samples: int
    images: int
    fingerprinted: int
    # What the codes in the columns `split` and `label` stand for. A label is known by a checksum, and 0 is none.
    splits: list[str | None]
    labels: list[int]
    column_sizes: dict[str, int]


class Featured(Described, gc=False):
    """A described sample with the features that the thorough search took from its bytes.

    A stats file has the columns of features only if some such sample has any.
    """

    features: bytes


def write_stats(path: Path, samples: Iterable[Described]) -> None:
    """Write the stats file of these samples: each one's digest, split, label, key, fingerprint and features."""
    _save(path, *_columns_of(samples))


def _columns_of(samples: Iterable[Described]) -> tuple[dict[str, bytes | bytearray], StatsHeader]:
    """Return the columns of these samples' stats file, and its header without the columns' sizes."""
    digests = bytearray()
    fingerprints = bytearray()
    features = bytearray()
    feature_kinds = bytearray()
    feature_ends = array("Q")
    compressed_keys = bytearray()
    encode = msgpack.Encoder().encode
    compressor = zstandard.ZstdCompressor(1).compressobj()
    splits: dict[str | None, int] = {}
    labels: dict[int | str | None, int] = {}
    split_codes = array("I")
    label_codes = array("I")
    images = fingerprinted = 0
    for row, sample in enumerate(samples):
        identifying = identity.identifying_files(sample.files)
        if identifying:
            digests += identity.content_digest(identifying)[:DIGEST_SIZE]
        else:
            digests += NO_DIGEST
        compressed_keys += compressor.compress(encode(sample.key))
        if isinstance(sample, Featured):
            # Earlier samples without features get the kind 0 and an empty range.
            rows_passed_over = row - len(feature_ends)
            feature_ends.extend([len(features)] * rows_passed_over)
            feature_kinds += bytes(rows_passed_over)
            feature_kinds += sample.features[:1] or b"\0"
            features += sample.features
            feature_ends.append(len(features))
        split_codes.append(splits.setdefault(sample.split, len(splits)))
        label_codes.append(labels.setdefault(sample.label, len(labels)))
        image = identity.main_image(identifying)
        if image:
            images += 1
            fingerprint = identity.fingerprint_of(image)
            if fingerprint:
                fingerprinted += 1
                # Earlier samples without a fingerprint get zeros. The column ends with the last sample that has one.
                fingerprints += fingerprint.rjust((row + 1) * identity.FINGERPRINT_SIZE - len(fingerprints), b"\0")

    sample_count = len(label_codes)
    columns: dict[str, bytes | bytearray] = {
        "digest": digests,
        "split": _narrowed(split_codes, len(splits)),
        "label": _narrowed(label_codes, len(labels)),
        # The length of the array of keys is known last, so it has a Zstandard frame of its own.
        "key": zstandard.compress(_ARRAY_MARK + sample_count.to_bytes(4)) + compressed_keys + compressor.flush(),
        "fingerprint": fingerprints,
    }
    if features:
        columns |= {"feature_kind": feature_kinds, "feature_end": feature_ends.tobytes(), "features": features}
    return columns, StatsHeader(sample_count, images, fingerprinted, list(splits), _checksums(labels), {})


def write_grouped_stats(path: Path, parts: Iterable[tuple[list[tuple[str | None, int]], GroupedRows]]) -> None:
    """Write the stats file of rows that are stored in groups. Each part's rows come after its splits and their lengths.

    In place of the rows' keys the file holds the GroupedRows, from which the keys are computed if they are asked for.
    """
    digests = bytearray()
    encoded_parts = bytearray()
    splits: dict[str | None, int] = {}
    labels: dict[int | str | None, int] = {}
    split_codes = array("I")
    label_codes = array("I")
    part_count = 0
    for stretches, rows in parts:
        part_count += 1
        digests += rows.digests
        for split, count in stretches:
            split_codes += array("I", [splits.setdefault(split, len(splits))]) * count
        # Each part numbers its labels by itself, so its codes are translated into the file's.
        codes = [labels.setdefault(label, len(labels)) for label in rows.labels]
        label_codes.fromlist(list(map(codes.__getitem__, rows.label_codes)))
        encoded_parts += msgpack.encode(replace(rows, digests=b""))
    columns: dict[str, bytes | bytearray] = {
        "digest": digests,
        "split": _narrowed(split_codes, len(splits)),
        "label": _narrowed(label_codes, len(labels)),
        "groups": zstandard.compress(_ARRAY_MARK + part_count.to_bytes(4, "big") + encoded_parts, 1),
        "fingerprint": b"",
    }
    _save(path, columns, StatsHeader(len(label_codes), 0, 0, list(splits), _checksums(labels), {}))


def _checksums(labels: Iterable[object]) -> list[int]:
    """Return a checksum of each label, by which labels are compared across stats files. Only "no label" gets 0."""
    checksums = []
    for text in map(_label_text, labels):
        if text:
            checksums.append(zlib.crc32(text.encode()) or 1)
        else:
            checksums.append(0)
    return checksums


def _save(path: Path, columns: dict[str, bytes | bytearray], header: StatsHeader) -> None:
    """Write a stats file atomically: the header, with the columns' sizes filled in, and then the columns."""
    encoded_header = msgpack.encode(
        replace(header, column_sizes={name: len(column) for name, column in columns.items()})
    )
    with written_aside(path) as file:
        file.writelines([_HEADER_LENGTH.pack(len(encoded_header)), encoded_header, *columns.values()])


def _label_text(label: object) -> str:
    """Return a label of any type as text, or "" for no label.

    None, "", NaN and -1 all mean no label: `datasets` gives -1 to the samples of a split without labels.
    """
    if label is None or (isinstance(label, int | float | str) and (label in (-1, "") or label != label)):
        return ""
    return repr(label)


def _narrowed(codes: "array[int]", distinct: int) -> bytes:
    """Return the codes as bytes: one byte each if there are at most 256 `distinct` values, and otherwise four."""
    return bytes(codes.tolist()) if distinct <= 256 else codes.tobytes()


class SampleStats:
    """The reader of one stats file. It keeps no file open, since a first pass makes one for every shard."""

    def __init__(self, path: Path) -> None:
        self.path = path
        size = path.stat().st_size
        try:
            header, start = self._read_header(size)
        except (struct.error, MsgspecError) as error:
            raise self._damaged() from error
        self._take_header(header, start)
        if start + sum(header.column_sizes.values()) != size:
            raise self._damaged()

    def _take_header(self, header: StatsHeader, start: int) -> None:
        """Set the attributes that the header gives. `start` is the offset of the first column."""
        self.samples = header.samples
        self.images = header.images
        self.fingerprinted = header.fingerprinted
        self.splits = header.splits
        self.labels = array("I", header.labels)
        # The offset and length of each column.
        self.places: dict[str, tuple[int, int]] = {}
        for name, length in header.column_sizes.items():
            self.places[name] = start, length
            start += length

    def column(self, name: str) -> bytes:
        """Read the bytes of one column from the file."""
        start, length = self.places[name]
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(length)

    def keys(self) -> list[str]:
        """Return every sample's key, in order. The keys of grouped rows are computed, and others are decompressed."""
        if "groups" in self.places:
            parts = msgpack.decode(zstandard.decompress(self.column("groups")), type=list[GroupedRows])
            return [key for rows in parts for key in rows.all_keys()]
        frames = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True)
        return msgpack.decode(frames.decompress(self.column("key")), type=list[str])

    def _read_header(self, size: int) -> tuple[StatsHeader, int]:
        """Return the header and the offset of the first column.

        The file's `size` bounds the read if its start is damaged.
        """
        with self.path.open("rb") as file:
            (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
            return msgpack.decode(file.read(min(length, size)), type=StatsHeader), file.tell()

    def _damaged(self) -> BuildError:
        return BuildError(f"{self.path} is damaged. Delete this build's work folder, and run it again.")


class HeldStats(SampleStats):
    """The stats of some samples, held in memory, for a search that may write nothing. They have no features."""

    def __init__(self, samples: Iterable[Described]) -> None:
        self._columns, header = _columns_of(samples)
        sizes = {name: len(column) for name, column in self._columns.items()}
        self._take_header(replace(header, column_sizes=sizes), 0)
        self._columns = {name: bytes(column) for name, column in self._columns.items()}

    def column(self, name: str) -> bytes:
        return bytes(self._columns[name])
