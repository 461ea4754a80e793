"""Index pages: MessagePack, compressed, then sealed to their place."""

import struct
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
import zstandard

from nra_reader.errors import BuildError
from nra_reader.format import blocks
from nra_reader.format.crypto import Crypto, FailedCheck
from nra_reader.format.records import Table
from nra_reader.limits import MAX_INDEX_PAGE_BYTES, MiB

T = TypeVar("T")
DESCRIPTOR = "descriptor"
OFFSET = struct.Struct("<Q")


def seal_page(content: Any, crypto: Crypto, identity: bytes, table: str, number: int) -> bytes:
    """Return `content` as page `number` of `table`: encoded, compressed, and sealed so that it opens only there."""
    encoded = msgspec.msgpack.encode(content)
    if len(encoded) > MAX_INDEX_PAGE_BYTES:
        raise BuildError(f"One page of the index is past {MAX_INDEX_PAGE_BYTES // MiB} MiB. Split the largest files.")
    return crypto.seal_page(blocks.compress(encoded, blocks.LEVEL_FOR_TEXT), _place(identity, table, number))


def open_page(sealed: bytes, crypto: Crypto, identity: bytes, table: str, number: int) -> bytes:
    """Return the MessagePack of a page that was sealed to this identity, table and number. Raises FailedCheck."""
    frame = crypto.open_page(sealed, _place(identity, table, number))
    try:
        size = zstandard.frame_content_size(frame)
    except zstandard.ZstdError:
        raise FailedCheck("cannot be decompressed") from None
    if not 0 < size <= MAX_INDEX_PAGE_BYTES:
        raise FailedCheck(f"does not unpack to {MAX_INDEX_PAGE_BYTES // MiB} MiB or less")
    return blocks.decompress(frame, size)


def decode_page(page: bytes | memoryview, decoder: msgspec.msgpack.Decoder[T]) -> T:
    """Decode a page's MessagePack. Raise FailedCheck if it is malformed, or is not of the decoder's type."""
    try:
        return decoder.decode(page)
    except (msgspec.MsgspecError, ValueError, OverflowError, TypeError, RecursionError) as error:
        raise FailedCheck(f"is malformed ({error})") from None


def write_table(sealed_pages: Iterable[bytes], append: Callable[[bytes], int]) -> Table:
    """Write a table's pages and then the directory of their offsets, and return where that directory lies.

    `append` adds bytes to the file and returns the offset that they got. The directory ends with its own offset, which
    is where the last page ends.
    """
    offsets = [append(page) for page in sealed_pages]
    if not offsets:
        return Table()
    directory = append(b"")
    append(struct.pack(f"<{len(offsets) + 1}Q", *offsets, directory))
    return Table(directory, len(offsets))


def _place(identity: bytes, table: str, number: int) -> bytes:
    """Return the bytes that a page is sealed to: its file's identity, its number and its table's name."""
    return identity + OFFSET.pack(number) + table.encode()
