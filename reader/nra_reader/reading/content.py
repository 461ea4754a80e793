"""From extents to bytes: fetch the blocks side by side, check each, and cut out the chunks."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, groupby
from typing import cast

import zstandard

from nra_reader.batching import batched_by_size
from nra_reader.errors import DamagedArchiveError
from nra_reader.format import blocks
from nra_reader.format.crypto import Buffer, Crypto, FailedCheck
from nra_reader.format.head import RECOVERY, damaged
from nra_reader.format.records import Extent
from nra_reader.format.shared import SHARED
from nra_reader.limits import MiB
from nra_reader.reading.shared_blocks import SharedBlocks
from nra_reader.storage import ROOT, Range, Storage
from nra_reader.threads import map_ahead, usable_threads

# The most that is read at once, about: when a file is streamed, and from a stock archive's large blocks.
_STREAM_BATCH_BYTES = 8 * MiB
_STOCK_BATCH_BYTES = 64 * MiB
# Threads take turns at unsealing small blocks. Side by side, they would pass the interpreter's lock back and forth for
# each block, which takes longer than the block does.
_SMALL_BLOCK_BYTES = 256 * 1024
_unsealing_small_blocks = threading.Lock()


def _renew_the_lock() -> None:
    """Give a forked child a lock of its own, since a thread that it lacks may hold the parent's."""
    global _unsealing_small_blocks
    _unsealing_small_blocks = threading.Lock()


os.register_at_fork(after_in_child=_renew_the_lock)


class DamagedBlockError(DamagedArchiveError):
    """A block failed its check. `extent` lets the caller name a sample that lies in it."""

    extent: Extent


class HeldExtent(Extent, frozen=True):
    """The extent of a grouped row, with the row's bytes: its block had to be read already to make its entry."""

    content: bytes


class Content:
    """The blocks of one archive. `files` names the file of each volume number."""

    def __init__(
        self, storage: Storage, crypto: Crypto, files: dict[int, str], shared: SharedBlocks | None = None
    ) -> None:
        self.storage = storage
        self.crypto = crypto
        self.files = files
        self._shared = shared

    def read(self, extents: Sequence[Extent]) -> list[bytes]:
        """Return the bytes of each extent. A block that several of them lie in is read once."""
        if extents and type(extents[0]) is HeldExtent:
            return [extent.content for extent in cast(Sequence[HeldExtent], extents)]
        # Each block is opened for the extent that reaches furthest into it, which covers the others.
        furthest: dict[tuple[int, int], Extent] = {}
        for extent in extents:
            rival = furthest.setdefault((extent.volume, extent.offset), extent)
            if rival is not extent and extent.start + extent.size > rival.start + rival.size:
                furthest[extent.volume, extent.offset] = extent
        opened = dict(zip(furthest, self.open_blocks(list(furthest.values())), strict=True))
        return [opened[extent.volume, extent.offset][extent.start : extent.start + extent.size] for extent in extents]

    def stream(self, extents: Iterable[Extent]) -> Iterator[bytes]:
        """Return the bytes of each extent in turn, read ahead on several threads in bounded memory."""
        batches = _extent_batches(extents, _STREAM_BATCH_BYTES)
        return chain.from_iterable(map_ahead(self.read, batches, usable_threads()))

    def open_blocks(self, extents: list[Extent]) -> list[bytes]:
        """Fetch, check and unpack the block of each extent, and return the blocks' contents."""
        ranges = [self._range(extent) for extent in self.located(extents)]
        read = self.storage.read
        # From a disk, blocks are read singly and opened while still in the processor's cache: a third less time.
        all_at_once = self.storage.remote and ranges
        fetched = read(ranges) if all_at_once else (read([byte_range])[0] for byte_range in ranges)
        are_small = all_at_once and max(size for _, _, size in ranges) <= _SMALL_BLOCK_BYTES
        contents: list[bytes] = []
        failures = {}
        with _unsealing_small_blocks if are_small else nullcontext():
            for extent, stored in zip(extents, fetched, strict=True):
                try:
                    contents.append(self.unseal(stored, extent))
                except FailedCheck as error:
                    failures[len(contents)] = error
                    contents.append(b"")
        for number, failure in failures.items():
            contents[number] = self._read_again(extents[number], ranges[number], failure)
        return contents

    def located(self, extents: list[Extent]) -> list[Extent]:
        """Return the extents, with the real volume and offset filled in for each block that volumes share.

        Such an extent has SHARED for its volume, and for its offset a key into the table of shared blocks.
        """
        if self._shared is None:
            return extents
        block_keys = {extent.offset for extent in extents if extent.volume == SHARED}
        if not block_keys:
            return extents
        locations = self._shared.find(block_keys)
        if len(locations) < len(block_keys):
            raise damaged(self.storage.address, "its table of shared blocks lacks one")
        located = []
        for extent in extents:
            if extent.volume == SHARED:
                volume, offset = locations[extent.offset]
                extent = Extent(volume, offset, extent.stored_size, extent.check, extent.start, extent.size)
            located.append(extent)
        return located

    def unseal(self, stored: Buffer, extent: Extent) -> bytes:
        """Check, decrypt and unpack a stored block, at least as far as the extent reaches."""
        return blocks.unseal(stored, extent.check, extent.start + extent.size, self.crypto)

    def _range(self, extent: Extent) -> Range:
        """Return the file, offset and size of the extent's block. Raise if its volume is not part of this archive."""
        if extent.volume not in self.files:
            raise DamagedArchiveError(
                f"{self.storage.address} needs a volume that it does not list. "
                "If it is one volume of several, open the root file beside its folder."
            )
        return self.files[extent.volume], extent.offset, extent.stored_size

    def _read_again(self, extent: Extent, byte_range: Range, failure: FailedCheck) -> bytes:
        """Fetch a block that failed its check once more, if it came from a cache. Otherwise raise that it is bad."""
        try:
            if self.storage.forget([byte_range]):
                return self.unseal(self.storage.read([byte_range])[0], extent)
        except FailedCheck:
            self.storage.forget([byte_range])
        file, _, _ = byte_range
        volume = "" if file == ROOT else f" of volume {file}"
        cause = f"the block at byte {extent.offset:,}{volume} {failure}"
        error = DamagedBlockError(str(damaged(self.storage.address, cause)), cause=cause, advice=RECOVERY)
        error.extent = extent
        raise error


class StockContent(Content):
    """The blocks of a stock archive. Each holds megabytes of many files, so the last few are cached."""

    _CACHED_BLOCKS = 4

    def __init__(self, storage: Storage, crypto: Crypto, dictionary: bytes) -> None:
        super().__init__(storage, crypto, {0: ROOT})
        # Each block's framing and the length of its content, by offset. The stock index fills this in.
        self.framing_and_length: dict[int, tuple[blocks.Framing, int]] = {}
        self._dictionary = zstandard.ZstdCompressionDict(dictionary) if dictionary else None
        self._recent: dict[int, bytes] = {}

    def read(self, extents: Sequence[Extent]) -> list[bytes]:
        """Return the bytes of each extent, opening a bounded number of blocks at a time.

        A shuffled batch has a large block for each sample, and those would not all fit in memory.
        """
        chunks: dict[Extent, bytes] = {}
        in_block_order = sorted(set(extents), key=lambda extent: extent.offset)
        for batch in _extent_batches(in_block_order, _STOCK_BATCH_BYTES):
            chunks.update(zip(batch, super().read(batch), strict=True))
        return [chunks[extent] for extent in extents]

    def open_blocks(self, extents: list[Extent]) -> list[bytes]:
        """Return the content of each extent's block, and cache the last few for a reader that goes in order."""
        by_offset = dict(self._recent)
        missing = [extent for extent in extents if extent.offset not in by_offset]
        by_offset.update(zip((extent.offset for extent in missing), super().open_blocks(missing), strict=True))
        self._recent = dict(list(by_offset.items())[-self._CACHED_BLOCKS :])
        return [by_offset[extent.offset] for extent in extents]

    def unseal(self, stored: Buffer, extent: Extent) -> bytes:
        """Check, decrypt and unpack a whole stock block, in the framing that the stock manifest gives it."""
        framing, length = self.framing_and_length[extent.offset]
        return blocks.unseal(stored, extent.check, length, self.crypto, framing, self._dictionary)


def _extent_batches(extents: Iterable[Extent], max_bytes: int) -> Iterator[list[Extent]]:
    """Cut extents into batches whose blocks add up to about `max_bytes`. Neighbours in one block stay together."""

    def size_of(block: list[Extent]) -> int:
        """Return the larger of a block's stored size and of how much of it is unpacked."""
        return max(block[0].stored_size, block[0].start + sum(extent.size for extent in block))

    by_block = (list(block) for _, block in groupby(extents, lambda extent: (extent.volume, extent.offset)))
    return (list(chain.from_iterable(batch)) for batch in batched_by_size(by_block, size_of, max_bytes))
