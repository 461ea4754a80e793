"""Telling what kind of archive a file is, and whether it may be opened."""

import warnings
from urllib.parse import unquote

from zlib_ng.zlib_ng import crc32

from nra_reader.errors import ArchiveError, EncryptionKeyError
from nra_reader.format.crypto import Crypto, FailedCheck
from nra_reader.format.head import HEAD_BYTES, VOLUME_LINK, Head, StockHead, damaged, parse_head, volume_name
from nra_reader.format.keys import KeyLike, reading_key
from nra_reader.format.stock_manifest import OUR_VERSION, Chunked, read_manifest
from nra_reader.reading.grouped_index import GroupedIndex
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.reading.paged_index import PagedIndex
from nra_reader.reading.stock_index import StockIndex
from nra_reader.storage import ROOT, Storage


def read_head(storage: Storage) -> tuple[Head | StockHead, int]:
    """Return the archive's parsed header and its file's size. Raise if it is plain though its name says encrypted."""
    start, size = storage.head(HEAD_BYTES)
    head = parse_head(start, size, storage.address)
    if isinstance(head, Head) and not head.key_fingerprint:
        _check_plain_name(storage)
    take_over = getattr(storage, "take_over", None)
    if isinstance(head, Head) and head.volumes and take_over:
        # A disk cache takes over the volumes that it holds for an earlier version of this archive. That must come
        # before anything is cached, which could evict the earlier version.
        take_over(lambda source: volume_names(source, head))
    return head, size


def our_index(storage: Storage, head: Head, crypto: Crypto, file: str = ROOT) -> PagedIndex:
    """Open the index of an archive that this project wrote or, with `file`, that of one of its volumes."""
    index_class = GroupedIndex if head.grouped else PagedIndex
    return index_class(storage, head, crypto, file)


def volume_names(storage: Storage, root: Head) -> list[str]:
    """Return the file names of a root's volumes, from the links after its header. This needs no encryption key."""
    (links,) = storage.read([(ROOT, HEAD_BYTES, root.volumes * VOLUME_LINK.size)])
    return [volume_name(digest) for digest, _ in VOLUME_LINK.iter_unpack(links)]


def open_index(
    storage: Storage, key: KeyLike | None, allow_unauthenticated: bool, require_encrypted: bool = False
) -> PagedIndex | LayeredIndex | StockIndex:
    """Open the index of any archive, ours or stock, ready to read. Raise if the caller's rules refuse the archive."""
    head, size = read_head(storage)
    if isinstance(head, Head):
        if not head.key_fingerprint:
            _check_plain_wanted(storage, key, require_encrypted)
        own_index = our_index(storage, head, crypto_for(head, key, storage.address))
        return LayeredIndex(own_index) if head.layered else own_index
    index = open_stock(storage, head, size)
    if is_encrypted(index):
        unlock_stock(index, key, allow_unauthenticated)
    else:
        _check_plain_wanted(storage, key, require_encrypted)
    for warning in index.warnings:
        warnings.warn(f"{storage.address}: {warning}", stacklevel=3)
    return index


def crypto_for(head: Head, key: KeyLike | None, address: str) -> Crypto:
    """Return what opens this archive's blocks and pages: with the encryption key that its header names, if any."""
    if not head.key_fingerprint:
        return Crypto(None)
    return Crypto(reading_key(head.key_fingerprint, key, address=address))


def is_encrypted(index: StockIndex) -> bool:
    return isinstance(index.manifest, Chunked) and index.manifest.summary.encrypted


def open_stock(storage: Storage, head: StockHead, size: int) -> StockIndex:
    """Make an index from the stock manifest, for an archive that has no index of ours or only a stale one.

    If the archive is encrypted, call `unlock_stock` before reading it.
    """
    manifest = read_manifest(storage, ROOT, head.manifest_offset, head.manifest_size)
    if manifest.version == OUR_VERSION and not head.appended:
        raise damaged(storage.address, "nra-pipeline wrote it, but its header no longer says so")
    index = StockIndex(storage, head, size, manifest, Crypto(None))
    if head.appended and (head.was_encrypted or is_encrypted(index)):
        raise ArchiveError(
            f"{storage.address} is encrypted, and the stock tool appended to it, which stores the new files in clear "
            "and leaves the index stale. Build it again with those files in its source."
        )
    if not is_encrypted(index):
        _check_plain_name(storage)
    if head.appended:
        index.warnings.append(
            "The stock tool appended to it, so its index is stale: each file is a sample, with no label. "
            "`nra-pipeline pack` indexes it again."
        )
    return index


def unlock_stock(index: StockIndex, key: KeyLike | None, allow_unauthenticated: bool) -> None:
    """Give an encrypted stock archive its encryption key. Raise if the key is wrong, or without the user's consent."""
    storage = index.content.storage
    if not allow_unauthenticated:
        raise ArchiveError(
            f"{storage.address} is encrypted but has no authenticated index, so anyone could have swapped its files. "
            "If you trust where it came from, pass --allow-unauthenticated (in Python, allow_unauthenticated=True)."
        )
    index.content.crypto = crypto = Crypto(reading_key(None, key, address=storage.address), keyed_chunks=False)
    # A stock archive has no key fingerprint. A block that passes its checksum and does not decrypt shows a wrong key.
    smallest = min(index.blocks.values(), key=lambda block: block.stored_size, default=None)
    if smallest is not None:
        stored = memoryview(storage.read([(ROOT, smallest.offset, smallest.stored_size)])[0])
        try:
            if crc32(stored) == smallest.check:
                crypto.decrypt_block(stored)
        except FailedCheck:
            raise EncryptionKeyError(
                f"{storage.address} does not decrypt with the key that was found, so that is the wrong key, or the "
                "stock tool appended to it. Set NRA_ENCRYPTION_KEY to the key that it was written with."
            ) from None


def _check_plain_name(storage: Storage) -> None:
    """Raise if an archive that is not encrypted has a name that ends in `.enc.nra`.

    Anyone can write a plain archive, so one that was put in an encrypted one's place would be believed without the key.
    """
    if unquote(storage.address).lower().endswith(".enc.nra"):
        raise ArchiveError(
            f"{storage.address} is not encrypted, though its name says so: it may have been swapped for another. "
            "Fetch or build it again. If it is meant to be plain, take `.enc` out of its name."
        )


def _check_plain_wanted(storage: Storage, key: KeyLike | None, require_encrypted: bool) -> None:
    """For an archive that is not encrypted: raise if the caller required encryption, and warn if it gave a key."""
    if require_encrypted:
        raise ArchiveError(
            f"{storage.address} is not encrypted, and require_encrypted=True. Check the address: an encrypted "
            "archive's name ends in .enc.nra."
        )
    if key is not None:
        warnings.warn(
            f"{storage.address} is not encrypted, so the key that was given is not used and vouches for nothing. "
            "Leave the key out, or pass require_encrypted=True to refuse such an archive.",
            stacklevel=5,
        )
