"""Blocks as the stock format has them: a tag byte and a compressed payload, encrypted or not."""

import threading
from typing import Literal

import zstandard
from msgspec import Struct
from zlib_ng.zlib_ng import crc32

from nra_reader.format.crypto import NONCE_BYTES, Buffer, Crypto, FailedCheck
from nra_reader.limits import MAX_BLOCK_BYTES, MiB
from nra_reader.units import format_size

# The tag byte names the compression of the payload.
_ZSTD = 1
_LZ4 = 2
# How JPEG, PNG, GIF, FLAC, Ogg, MP3, gzip, zip and zstd files start. Entropy coding gains nothing on such files, but
# matching still takes 2% off real photos, at the speed of a copy.
_COMPRESSED = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"fLaC", b"OggS", b"ID3", b"\x1f\x8b", b"PK\3\4", b"(\xb5/\xfd")
_LEVEL_FOR_COMPRESSED = -1
# Numbers have no long matches, and neither has one small group of rows, so a higher level gains nothing on them.
_LEVEL_FOR_NUMBERS = 1
LEVEL_FOR_TEXT = 3

# How a block's payload is framed. Only the classic stock layout has "zstd" and "stored", which have no tag byte.
Framing = Literal["tagged", "zstd", "stored"]


class _Codecs(threading.local):
    """Each thread's own zstd compressors and decompressor, which threads cannot share."""

    def __init__(self) -> None:
        levels = _LEVEL_FOR_COMPRESSED, _LEVEL_FOR_NUMBERS, LEVEL_FOR_TEXT
        self.compressors = {level: zstandard.ZstdCompressor(level=level) for level in levels}
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


class Sealed(Struct, gc=False):
    """A block as it is stored: compressed, and encrypted if there is a key. Its bytes are `pieces`, joined."""

    pieces: tuple[bytes, ...]
    size: int
    crc: int
    # What a read compares with the index: the nonce of an encrypted block, or the CRC of a plain one.
    check: bytes | int


def level_for(kind: str, start: bytes) -> int:
    """Return the zstd level for a file of this kind that starts with these bytes."""
    # "ftyp" marks the MP4 family, which includes AVIF.
    if start.startswith(_COMPRESSED) or start[4:8] == b"ftyp" or start[8:12] == b"WEBP":
        return _LEVEL_FOR_COMPRESSED
    return _LEVEL_FOR_NUMBERS if kind in ("weights", "tensor", "audio", "rows", "arrays") else LEVEL_FOR_TEXT


def compress(content: Buffer, level: int) -> bytes:
    return _codecs.compressors[level].compress(content)


def seal(content: Buffer, level: int, crypto: Crypto) -> Sealed:
    """Return `content` as a stored block: the tag byte 1 and a zstd frame, encrypted if `crypto` has a key."""
    frame = compress(content, level)
    if not crypto.key:
        crc = crc32(frame, crc32(b"\1"))
        return Sealed((b"\1", frame), 1 + len(frame), crc, crc)
    nonce, ciphertext = crypto.encrypt_block(b"\1" + frame)
    crc = crc32(ciphertext, crc32(nonce))
    return Sealed((nonce, ciphertext), NONCE_BYTES + len(ciphertext), crc, nonce)


def unseal(
    stored: Buffer,
    check: bytes | int,
    needed: int,
    crypto: Crypto,
    framing: Framing = "tagged",
    dictionary: zstandard.ZstdCompressionDict | None = None,
) -> bytes:
    """Check, decrypt and decompress a stored block, and return at least the first `needed` bytes of its content.

    `check` is what the index records of the block: its CRC as an int, or its nonce as bytes. Raises FailedCheck.
    """
    view = memoryview(stored)
    if isinstance(check, int):
        if crc32(view) != check:
            raise FailedCheck("fails its CRC")
    elif view[:NONCE_BYTES] != check:
        raise FailedCheck("is not the block that the index names")
    if crypto.key:
        view = memoryview(crypto.decrypt_block(view))
    tag = view[0] if framing == "tagged" and view else None
    if framing == "stored":
        content = bytes(view)
    elif tag == _LZ4:
        content = _decompress_lz4(view[1:])
    elif tag == _ZSTD:
        content = decompress(view[1:], needed, dictionary)
    else:
        content = decompress(view, needed, dictionary)
    if len(content) < needed:
        raise FailedCheck("holds fewer bytes than it should")
    return content


def decompress(frame: Buffer, needed: int, dictionary: zstandard.ZstdCompressionDict | None = None) -> bytes:
    """Return a zstd frame's content, or only its first `needed` bytes if it states a far larger size or none.

    So the caller, and never the frame, decides how much memory is used. Raises FailedCheck.
    """
    try:
        declared = zstandard.frame_content_size(frame)
        _require_within_limit(max(declared, needed))
        decompressor = zstandard.ZstdDecompressor(dictionary) if dictionary else _codecs.decompressor
        if 0 <= declared <= needed + MiB:
            return decompressor.decompress(frame)
        pieces = []
        with decompressor.stream_reader(frame) as stream:
            while needed and (piece := stream.read(min(needed, 8 * MiB))):
                pieces.append(piece)
                needed -= len(piece)
        return b"".join(pieces)
    except zstandard.ZstdError:
        raise FailedCheck("cannot be decompressed") from None


def _decompress_lz4(payload: memoryview) -> bytes:
    """Return the content of an LZ4 block that starts with its size in 4 bytes. Raises FailedCheck."""
    import lz4.block

    declared = int.from_bytes(payload[:4], "little")
    _require_within_limit(declared)
    try:
        # LZ4 cannot expand by more than this, so a larger claim is false.
        if declared > 255 * len(payload):
            raise ValueError
        return bytes(lz4.block.decompress(payload))
    except (lz4.block.LZ4BlockError, ValueError):
        raise FailedCheck("cannot be decompressed") from None


def _require_within_limit(size: int) -> None:
    """Raise FailedCheck if a block that unpacks to `size` bytes would be too large."""
    if size > MAX_BLOCK_BYTES:
        raise FailedCheck(f"unpacks to {format_size(size)}, past the limit of {MAX_BLOCK_BYTES // MiB} MiB")
