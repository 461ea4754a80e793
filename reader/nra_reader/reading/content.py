"""From extents to bytes: fetch the blocks side by side, check each, and cut out the chunks."""

from collections.abc import Iterable, Iterator, Sequence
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

_WINDOW_BYTES = 8 * MiB


class DamagedBlockError(DamagedArchiveError):
    extent: Extent


class HeldExtent(Extent, frozen=True):
    """A grouped row's. Its block had to be read to make its entry, so the entry holds its bytes."""

    content: bytes


class Content:
    """The blocks of one archive. `files` names the file of each volume number."""

    def __init__(
        self, storage: Storage, crypto: Crypto, files: dict[int, str], shared: SharedBlocks | None = None
    ) -> None:
        self.storage, self.crypto, self.files, self._shared = storage, crypto, files, shared

    def read(self, extents: Sequence[Extent]) -> list[bytes]:
        """The chunk of each extent."""
        if extents and type(extents[0]) is HeldExtent:
            return [extent.content for extent in cast(Sequence[HeldExtent], extents)]
        # One entry a block, however many chunks lie in it: the extent that reaches furthest.
        furthest: dict[tuple[int, int], Extent] = {}
        for extent in extents:
            known = furthest.setdefault((extent.volume, extent.offset), extent)
            if known is not extent and extent.start + extent.size > known.start + known.size:
                furthest[extent.volume, extent.offset] = extent
        opened = dict(zip(furthest, self.open_blocks(list(furthest.values())), strict=True))
        return [opened[one.volume, one.offset][one.start : one.start + one.size] for one in extents]

    def stream(self, extents: Iterable[Extent]) -> Iterator[bytes]:
        """The same in bounded memory, on several threads."""
        return chain.from_iterable(map_ahead(self.read, _windows(extents), usable_threads()))

    def open_blocks(self, extents: list[Extent]) -> list[bytes]:
        ranges = [self._range(extent) for extent in self.located(extents)]
        contents, read = [], self.storage.read
        # From a disk, each is opened while it is still in the processor's cache, which saves a third of the time.
        fetched = read(ranges) if self.storage.remote and ranges else (read([place])[0] for place in ranges)
        for extent, place, stored in zip(extents, ranges, fetched, strict=True):
            try:
                contents.append(self.unseal(stored, extent))
            except FailedCheck as failure:
                contents.append(self._read_again(extent, place, failure))
        return contents

    def located(self, extents: list[Extent]) -> list[Extent]:
        """With the volume and the offset of each block that is shared between volumes."""
        if self._shared is None or not (keys := {one.offset for one in extents if one.volume == SHARED}):
            return extents
        places = self._shared.find(keys)
        if len(places) < len(keys):
            raise damaged(self.storage.address, "its table of shared blocks lacks one")
        return [
            Extent(*places[one.offset], one.stored_size, one.check, one.start, one.size)
            if one.volume == SHARED
            else one
            for one in extents
        ]

    def unseal(self, stored: Buffer, extent: Extent) -> bytes:
        return blocks.unseal(stored, extent.check, extent.start + extent.size, self.crypto)

    def _range(self, extent: Extent) -> Range:
        if extent.volume not in self.files:
            raise DamagedArchiveError(
                f"{self.storage.address} needs a volume that it does not list. "
                "If it is one volume of several, open the root file beside its folder."
            )
        return self.files[extent.volume], extent.offset, extent.stored_size

    def _read_again(self, extent: Extent, place: Range, failure: FailedCheck) -> bytes:
        try:
            if self.storage.forget([place]):
                return self.unseal(self.storage.read([place])[0], extent)
        except FailedCheck:
            self.storage.forget([place])
        volume = "" if place[0] == ROOT else f" of volume {place[0]}"
        cause = f"the block at byte {extent.offset:,}{volume} {failure}"
        error = DamagedBlockError(str(damaged(self.storage.address, cause)), cause=cause, advice=RECOVERY)
        error.extent = extent
        raise error


class StockContent(Content):
    """Stock blocks hold megabytes of many files, so the last few are kept for a reader that goes in order."""

    _KEPT = 4

    def __init__(self, storage: Storage, crypto: Crypto, dictionary: bytes) -> None:
        super().__init__(storage, crypto, {0: ROOT})
        # Each block's framing and the length of its content, by offset.
        self.layout: dict[int, tuple[blocks.Framing, int]] = {}
        self._dictionary = zstandard.ZstdCompressionDict(dictionary) if dictionary else None
        self._recent: dict[int, bytes] = {}

    def read(self, extents: Sequence[Extent]) -> list[bytes]:
        # A shuffled batch has a block for each sample, so they are not all held at once.
        chunks: dict[Extent, bytes] = {}
        in_block_order = sorted(set(extents), key=lambda extent: extent.offset)
        for window in _windows(in_block_order, 8 * _WINDOW_BYTES):
            chunks.update(zip(window, super().read(window), strict=True))
        return [chunks[extent] for extent in extents]

    def open_blocks(self, extents: list[Extent]) -> list[bytes]:
        at_hand = dict(self._recent)
        wanted = [extent for extent in extents if extent.offset not in at_hand]
        at_hand.update(zip((extent.offset for extent in wanted), super().open_blocks(wanted), strict=True))
        self._recent = dict(list(at_hand.items())[-self._KEPT :])
        return [at_hand[extent.offset] for extent in extents]

    def unseal(self, stored: Buffer, extent: Extent) -> bytes:
        framing, length = self.layout[extent.offset]
        return blocks.unseal(stored, extent.check, length, self.crypto, framing, self._dictionary)


def _windows(extents: Iterable[Extent], limit: int = _WINDOW_BYTES) -> Iterator[list[Extent]]:
    """Runs of extents whose blocks add up to about `limit` bytes. No block is split between two."""

    def size_of(block: list[Extent]) -> int:
        return max(block[0].stored_size, block[0].start + sum(extent.size for extent in block))

    by_block = (list(block) for _, block in groupby(extents, lambda extent: (extent.volume, extent.offset)))
    return (list(chain.from_iterable(window)) for window in batched_by_size(by_block, size_of, limit))
