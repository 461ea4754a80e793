"""A survey: what the search for duplicates needs to know of a run of samples, in columns, in the work folder.

The file is the length of its head, the head, and the columns that the head lists.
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

# Enough that 23 million samples hold a false match once in 10**14 builds.
DIGEST_SIZE = 12
NO_DIGEST = bytes(DIGEST_SIZE)
_HEAD_LENGTH = struct.Struct("<Q")


class StatsHeader(Struct):
    samples: int
    images: int
    fingerprinted: int
    # What the codes in the columns `split` and `label` stand for. A label is known by a checksum, and 0 is none.
    splits: list[str | None]
    labels: list[int]
    column_sizes: dict[str, int]


class Featured(Described, gc=False):
    """A sample with what the thorough search took from its bytes. Only these add the columns of features."""

    features: bytes


def write_stats(path: Path, samples: Iterable[Described]) -> None:
    digests, fingerprints, features, feature_kinds = bytearray(), bytearray(), bytearray(), bytearray()
    feature_ends = array("Q")
    keys, encode, compressor = bytearray(), msgpack.Encoder().encode, zstandard.ZstdCompressor(1).compressobj()
    splits: dict[str | None, int] = {}
    labels: dict[int | str | None, int] = {}
    split_codes, label_codes = array("I"), array("I")
    images = fingerprinted = 0
    for row, sample in enumerate(samples):
        identifying = identity.identifying_files(sample.files)
        digests += identity.content_digest(identifying)[:DIGEST_SIZE] if identifying else NO_DIGEST
        keys += compressor.compress(encode(sample.key))
        if isinstance(sample, Featured):
            # Earlier samples without any end where these start.
            feature_ends.extend([len(features)] * (row - len(feature_ends)))
            feature_kinds += sample.features[:1].ljust(1, b"\0").rjust(row + 1 - len(feature_kinds), b"\0")
            features += sample.features
            feature_ends.append(len(features))
        split_codes.append(splits.setdefault(sample.split, len(splits)))
        label_codes.append(labels.setdefault(sample.label, len(labels)))
        if image := identity.main_image(identifying):
            images += 1
            if fingerprint := identity.fingerprint_of(image):
                fingerprinted += 1
                fingerprints += fingerprint.rjust((row + 1) * identity.FINGERPRINT_SIZE - len(fingerprints), b"\0")

    columns: dict[str, bytes | bytearray] = {
        "digest": digests,
        "split": _narrowed(split_codes, len(splits)),
        "label": _narrowed(label_codes, len(labels)),
        # The array's length is known last, so it has a frame of its own.
        "key": zstandard.compress(b"\xdd" + len(label_codes).to_bytes(4)) + keys + compressor.flush(),
        # It ends with the last sample that has one. An earlier sample without one has zeros.
        "fingerprint": fingerprints,
    }
    if features:
        columns |= {"feature_kind": feature_kinds, "feature_end": feature_ends.tobytes(), "features": features}
    _save(path, columns, StatsHeader(len(label_codes), images, fingerprinted, list(splits), _checksums(labels), {}))


def write_grouped_stats(path: Path, parts: Iterable[tuple[str | None, GroupedRows]]) -> None:
    """Each part comes with its split. The keys are computed only if they are asked for."""
    digests, keys = bytearray(), bytearray()
    splits: dict[str | None, int] = {}
    labels: dict[int | str | None, int] = {}
    split_codes, label_codes, count = array("I"), array("I"), 0
    for count, (split, rows) in enumerate(parts, 1):  # noqa: B007
        digests += rows.digests
        split_codes += array("I", [splits.setdefault(split, len(splits))]) * len(rows.label_codes)
        codes = [labels.setdefault(label, len(labels)) for label in rows.labels]
        label_codes.fromlist(list(map(codes.__getitem__, rows.label_codes)))
        keys += msgpack.encode(replace(rows, digests=b""))
    columns: dict[str, bytes | bytearray] = {
        "digest": digests,
        "split": _narrowed(split_codes, len(splits)),
        "label": _narrowed(label_codes, len(labels)),
        "groups": zstandard.compress(b"\xdd" + count.to_bytes(4, "big") + keys, 1),
        "fingerprint": b"",
    }
    _save(path, columns, StatsHeader(len(label_codes), 0, 0, list(splits), _checksums(labels), {}))


def _checksums(labels: Iterable[object]) -> list[int]:
    return [(zlib.crc32(label.encode()) or 1) if label else 0 for label in map(_spelt, labels)]


def _save(path: Path, columns: dict[str, bytes | bytearray], header: StatsHeader) -> None:
    head = msgpack.encode(replace(header, column_sizes={name: len(column) for name, column in columns.items()}))
    with written_aside(path) as file:
        file.writelines([_HEAD_LENGTH.pack(len(head)), head, *columns.values()])


def _spelt(label: object) -> str:
    """A label of any type as text, empty for none. `datasets` gives -1 to the samples of a split without labels."""
    if label is None or (isinstance(label, int | float | str) and (label in (-1, "") or label != label)):
        return ""
    return repr(label)


def _narrowed(codes: "array[int]", distinct: int) -> bytes:
    return bytes(codes.tolist()) if distinct <= 256 else codes.tobytes()


class SampleStats:
    """One survey file. It holds nothing open, since a first pass makes one for every shard."""

    def __init__(self, path: Path) -> None:
        self.path = path
        size = path.stat().st_size
        try:
            head, start = self._head(size)
        except (struct.error, MsgspecError) as error:
            raise self._damaged() from error
        self.samples, self.images, self.fingerprinted = head.samples, head.images, head.fingerprinted
        self.splits = head.splits
        self.labels = array("I", head.labels)
        # The offset and length of each column.
        self.places: dict[str, tuple[int, int]] = {}
        for name, length in head.column_sizes.items():
            self.places[name] = start, length
            start += length
        if start != size:
            raise self._damaged()

    def column(self, name: str) -> bytes:
        start, length = self.places[name]
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(length)

    def keys(self) -> list[str]:
        if "groups" in self.places:
            parts = msgpack.decode(zstandard.decompress(self.column("groups")), type=list[GroupedRows])
            return [key for rows in parts for key in rows.all_keys()]
        frames = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True)
        return msgpack.decode(frames.decompress(self.column("key")), type=list[str])

    def key(self, row: int) -> str:
        return self.keys()[row]

    def _head(self, size: int) -> tuple[StatsHeader, int]:
        with self.path.open("rb") as file:
            (length,) = _HEAD_LENGTH.unpack(file.read(_HEAD_LENGTH.size))
            return msgpack.decode(file.read(min(length, size)), type=StatsHeader), file.tell()

    def _damaged(self) -> BuildError:
        return BuildError(f"{self.path} is damaged. Delete this build's work folder, and run it again.")
