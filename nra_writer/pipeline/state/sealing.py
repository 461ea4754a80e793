"""Sealing a work file with the build's key, for its stay in a bucket.

A sealed file starts with the key's fingerprint and a random salt. Its content follows in pieces, each encrypted with
AES-256-GCM under a key that comes from the build's key, that header and the file's name. So no file can stand in for
another. A piece's nonce is its number. Only the last piece is short, or even empty, so a cut is always noticed.
"""

import os
from itertools import count
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from nra_reader.format.crypto import NONCE_BYTES, TAG_BYTES, FailedCheck
from nra_reader.format.keys import Key
from nra_reader.limits import MiB

PIECE_BYTES = MiB
_MAGIC = b"NRASEAL1"
_FINGERPRINT_BYTES = 8
_SALT_BYTES = 32
_HEADER_BYTES = len(_MAGIC) + _FINGERPRINT_BYTES + _SALT_BYTES


def seal(content: BinaryIO, sealed: BinaryIO, key: Key, name: str) -> None:
    """Write `content` to `sealed`, so that it opens only with this key and under this name."""
    header = _MAGIC + bytes.fromhex(key.fingerprint) + os.urandom(_SALT_BYTES)
    cipher = _cipher(key, header, name)
    sealed.write(header)
    for number in count():
        piece = content.read(PIECE_BYTES)
        sealed.write(cipher.encrypt(number.to_bytes(NONCE_BYTES), piece, None))
        if len(piece) < PIECE_BYTES:
            return


def unseal(sealed: BinaryIO, content: BinaryIO, key: Key, name: str) -> None:
    """Undo `seal`. Raise FailedCheck for a file that is damaged, in clear, or sealed under another key or name."""
    cipher = _cipher(key, sealed.read(_HEADER_BYTES), name)
    for number in count():
        try:
            piece = cipher.decrypt(number.to_bytes(NONCE_BYTES), sealed.read(PIECE_BYTES + TAG_BYTES), None)
        except InvalidTag:
            raise FailedCheck("fails authentication") from None
        content.write(piece)
        if len(piece) < PIECE_BYTES:
            return


def is_sealed_with(path: Path, fingerprint: str) -> bool:
    """Return whether the file's header names the key with this fingerprint."""
    start = _MAGIC + bytes.fromhex(fingerprint)
    with path.open("rb") as file:
        return file.read(len(start)) == start


def content_size(sealed_size: int) -> int:
    """Return how many bytes a sealed file of this size holds."""
    body = sealed_size - _HEADER_BYTES
    pieces = body // (PIECE_BYTES + TAG_BYTES) + 1
    return max(body - pieces * TAG_BYTES, 0)


def _cipher(key: Key, header: bytes, name: str) -> AESGCM:
    """Return the cipher for one sealed file. Its key comes from the build's key, the header and the file's name."""
    return AESGCM(blake3(header + name.encode(), key=key.derive("work file")).digest())
