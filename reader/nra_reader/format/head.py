"""The first bytes of a volume: the stock header, and ours after it."""

import hmac
import struct
from collections.abc import Iterable

from blake3 import blake3
from msgspec import Struct, structs
from zlib_ng.zlib_ng import crc32

from nra_reader.errors import ArchiveError, DamagedArchiveError
from nra_reader.format.crypto import Crypto
from nra_reader.format.records import Descriptor, Volume
from nra_reader.limits import MAX_STOCK_MANIFEST_BYTES, MAX_VOLUMES, MiB
from nra_reader.units import format_size

# The newest version that this code reads. A file that uses none of its features is written as FIRST_VERSION.
FORMAT_VERSION = 3
FIRST_VERSION = 1
LAYERED_VERSION = 3
SEGMENT_BYTES = 8 * MiB

_STOCK = struct.Struct("<4sHHQQQ")
_STOCK_MAGIC = b"NRA\0"
_OUR_STOCK_FLAGS = 0x4958
_OURS = struct.Struct("<8sHHIQQQQ8s16s")
_OUR_MAGIC = b"NRAINDEX"
_SEALS = struct.Struct("<32s16sI")
# The bits of our header's flags.
_ENCRYPTED = 1
_OPAQUE_NAMES = 2
_GROUPED = 4
_LAYERED = 8
HEAD_BYTES = _STOCK.size + _OURS.size + _SEALS.size
# A root file lists its volumes in clear, as a digest and a size each, so that they can be checked without the key.
VOLUME_LINK = struct.Struct("<32sQ")
RECOVERY = "Copy or download it again, or build it again from its source."


class StockHead(Struct, frozen=True):
    """The header of a file that the stock tool wrote or appended to. Such a file is read through its stock manifest."""

    manifest_offset: int
    manifest_size: int
    # The file was ours until the stock tool appended to it, which left our index stale.
    appended: bool = False
    was_encrypted: bool = False


class Head(Struct, frozen=True):
    """The header of a volume or a root that we wrote. docs/format.md gives its bytes."""

    # The regions follow each other: head, blocks (or a root's list of volumes), index pages, descriptor, manifest.
    index_offset: int
    descriptor_offset: int
    manifest_offset: int
    size: int
    volumes: int
    key_fingerprint: str | None
    opaque_names: bool
    identity: bytes
    digest: bytes = b""
    tag: bytes = b""
    format_version: int = FIRST_VERSION
    grouped: bool = False
    layered: bool = False

    def sealed(self, segment_hashes: Iterable[bytes], crypto: Crypto) -> "Head":
        """Return a copy with the digest and the tag filled in, given the hash of each of `segments`."""
        digest = self.digest_with(segment_hashes)
        return structs.replace(self, digest=digest, tag=crypto.head_tag(self._fields() + digest))

    def digest_with(self, segment_hashes: Iterable[bytes]) -> bytes:
        """Return the whole file's digest, given the hash of each of `segments`."""
        return blake3(self._fields() + b"".join(segment_hashes)).digest()

    def is_authentic(self, crypto: Crypto) -> bool:
        """Return whether the tag is right under this key, which shows that the head is unchanged."""
        return hmac.compare_digest(self.tag, crypto.head_tag(self._fields() + self.digest))

    def segments(self) -> list[tuple[int, int]]:
        """Return the offset and the size of each segment of the file after the head.

        Each segment is hashed alone, so that many threads can share the work on the digest.
        """
        return [(start, min(SEGMENT_BYTES, self.size - start)) for start in range(HEAD_BYTES, self.size, SEGMENT_BYTES)]

    def as_volume(self, descriptor: Descriptor) -> Volume:
        """Return the record by which a root lists this volume."""
        number = descriptor.number if self.format_version > 1 else None
        return Volume(
            digest=self.digest,
            size=self.size,
            identity=self.identity,
            samples=descriptor.contents.totals.samples,
            manifest_offset=self.manifest_offset,
            manifest_hash=descriptor.manifest_hash,
            tables=descriptor.tables,
            number=number,
        )

    def encode(self) -> bytes:
        """Return the head as it is stored. The CRC at its end covers all but the stock header."""
        covered = self._fields() + self.digest + self.tag
        return covered + struct.pack("<I", crc32(covered[_STOCK.size :]))

    def _fields(self) -> bytes:
        """Return the stock header and ours, without the digest, the tag and the CRC that follow them."""
        manifest_size = self.size - self.manifest_offset
        flags = 0
        if self.key_fingerprint:
            flags |= _ENCRYPTED
        if self.opaque_names:
            flags |= _OPAQUE_NAMES
        if self.grouped:
            flags |= _GROUPED
        if self.layered:
            flags |= _LAYERED
        offsets = self.index_offset, self.descriptor_offset, self.manifest_offset, self.size
        fingerprint = bytes.fromhex(self.key_fingerprint or "")
        stock = _STOCK.pack(_STOCK_MAGIC, 2, _OUR_STOCK_FLAGS, self.manifest_offset, manifest_size, HEAD_BYTES)
        ours = _OURS.pack(_OUR_MAGIC, self.format_version, flags, self.volumes, *offsets, fingerprint, self.identity)
        return stock + ours


def volume_name(digest: bytes) -> str:
    """Return the file name of the volume that has this digest."""
    return f"{digest[:16].hex()}.nra"


def damaged(address: str, cause: str) -> DamagedArchiveError:
    """Return the error that says why an archive is damaged, and how to recover it."""
    return DamagedArchiveError(f"{address} is damaged: {cause}. {RECOVERY}", cause=cause, advice=RECOVERY)


def parse_head(start: bytes, size: int, address: str) -> Head | StockHead:
    """Return a file's header: a Head if we wrote the file, or a StockHead if the stock tool wrote or extended it.

    `start` is the first HEAD_BYTES of a file of `size` bytes, or all of a shorter one. `address` is for messages.
    Raises ArchiveError for a file that is no archive, is damaged, or has too new a version.
    """
    has_our_magic = start[_STOCK.size :].startswith(_OUR_MAGIC)
    if not start.startswith(_STOCK_MAGIC) and not has_our_magic:
        raise ArchiveError(f"{address} is not an NRA archive: {_describe_other_file(start)}")
    if len(start) < _STOCK.size:
        raise _cut_short(address, size, _STOCK.size)
    _, version, flags, manifest_offset, manifest_size, _ = _STOCK.unpack_from(start)
    stock = StockHead(manifest_offset, manifest_size)
    if has_our_magic or flags == _OUR_STOCK_FLAGS:
        head = _parse_ours(start, size, address)
        if size < head.size:
            raise _cut_short(address, size, head.size)
        if size > head.size and manifest_offset >= head.size:
            # The stock tool has appended files, and a new stock manifest, after our end.
            stock = StockHead(manifest_offset, manifest_size, appended=True, was_encrypted=bool(head.key_fingerprint))
        elif size > head.size:
            raise damaged(address, f"{size - head.size:,} stray bytes follow its end")
        elif head.encode() != start[:HEAD_BYTES]:
            raise damaged(address, "its two headers disagree")
        else:
            return head
    if version not in (1, 2):
        raise ArchiveError(f"{address} has NRA version {version}, and this reads 1 and 2. Upgrade nra-pipeline.")
    if manifest_size > MAX_STOCK_MANIFEST_BYTES:
        raise damaged(address, f"its manifest claims {format_size(manifest_size)}, past the limit of 1 GiB")
    if manifest_offset < _STOCK.size or not manifest_size:
        raise damaged(address, "its header names no manifest")
    if manifest_offset + manifest_size > size:
        raise _cut_short(address, size, manifest_offset + manifest_size)
    return stock


def identity_of(start: bytes, size: int) -> tuple[str, str]:
    """Return the identity in hex of the file of `size` bytes that starts so, and the name that it has as a volume.

    Both are "" if it is not one of our archives.
    """
    try:
        head = parse_head(start, size, "")
    except ArchiveError:
        return "", ""
    return (head.identity.hex(), volume_name(head.digest)) if isinstance(head, Head) else ("", "")


def _parse_ours(start: bytes, size: int, address: str) -> Head:
    """Parse our own header, which follows the stock one. Raise unless its CRC, version and offsets are sound."""
    if len(start) < HEAD_BYTES:
        raise _cut_short(address, size, HEAD_BYTES)
    magic, version, flags, volumes, *offsets, fingerprint, identity = _OURS.unpack_from(start, _STOCK.size)
    digest, tag, crc = _SEALS.unpack_from(start, _STOCK.size + _OURS.size)
    # Every later version keeps this CRC where it is, so that damage is never taken for a newer format.
    if magic != _OUR_MAGIC or crc != crc32(start[_STOCK.size : HEAD_BYTES - 4]):
        raise damaged(address, "its header fails its CRC")
    if version > FORMAT_VERSION:
        raise ArchiveError(
            f"{address} has format version {version}, and this nra-pipeline reads up to {FORMAT_VERSION}. Upgrade it."
        )
    index_offset, descriptor_offset, manifest_offset, end = offsets
    links_end = HEAD_BYTES + volumes * VOLUME_LINK.size
    regions_are_in_order = links_end <= index_offset <= descriptor_offset < manifest_offset < end
    if not regions_are_in_order or end - manifest_offset > MAX_STOCK_MANIFEST_BYTES or volumes > MAX_VOLUMES:
        raise damaged(address, "its header gives impossible sizes")
    key_fingerprint = fingerprint.hex() if flags & _ENCRYPTED else None
    return Head(
        index_offset=index_offset,
        descriptor_offset=descriptor_offset,
        manifest_offset=manifest_offset,
        size=end,
        volumes=volumes,
        key_fingerprint=key_fingerprint,
        opaque_names=bool(flags & _OPAQUE_NAMES),
        identity=identity,
        digest=digest,
        tag=tag,
        format_version=version,
        grouped=version > FIRST_VERSION and bool(flags & _GROUPED),
        layered=version >= LAYERED_VERSION and bool(flags & _LAYERED),
    )


def _cut_short(address: str, size: int, expected: int) -> DamagedArchiveError:
    """Return the error for a file that has `size` bytes and should have `expected`."""
    cause = f"is cut short: it has {size:,} bytes, and needs {expected:,}"
    return DamagedArchiveError(f"{address} {cause}. {RECOVERY}", cause=f"it {cause}", advice=RECOVERY)


def _describe_other_file(start: bytes) -> str:
    """Return what a file that is no archive seems to be, judged by its first bytes, and what to do about it."""
    if not start:
        return f"it is empty. {RECOVERY}"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull`, or open the archive by its hf:// address."
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "it is a web page. Give the address of the file itself."
    return "it does not start with `NRA`. Check the path, or make an archive of it with `nra-pipeline pack`."
