"""Decides where volumes start, by hashes of names, so that a change in one place of a source moves no other cut."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from nra_reader.limits import MAX_VOLUMES
from nra_writer.sources.base import Shard

# The stock client loads a volume's whole manifest, at about 190 bytes a file.
FILES_A_VOLUME = 250_000
# Assembling a volume takes some memory for each grouped row, so this many count as a file.
GROUPED_ROWS_A_FILE = 8
# How many cuts the hashes make in a full volume's worth. With fewer, more stretches overflow and need cuts by size.
_CUTS_A_VOLUME = 2


class Room(Struct, frozen=True):
    """What one volume holds."""

    size: int
    files: int = FILES_A_VOLUME
    # How many rows count as one file. Only the cuts heed this, so that rows have the same keys whether they are grouped
    # or not.
    rows_a_file: int = 1

    def holds(self, size: int, files: int) -> bool:
        return size <= self.size and files <= self.files


def rank_of(*names: str | None) -> int:
    """Return a 64-bit hash of these names. A volume is more likely to start at an item of low rank."""
    return int.from_bytes(blake3(ascii(names).encode()).digest(8))


def volume_starts(ranks: Sequence[int], sizes: Sequence[int], files: Sequence[int], room: Room) -> set[int]:
    """Return the positions of the items that start a volume, other than the first item.

    Each item has a rank (a 64-bit hash of its name), a size and a number of files. An item starts a volume by its own
    rank and size alone, so an edit elsewhere does not move that cut. If a volume would still be too much for `room`,
    it is split again at its item of the lowest rank.
    """
    scale = _CUTS_A_VOLUME << 64
    starts = set()
    for item, (rank, size, count) in enumerate(zip(ranks, sizes, files, strict=True)):
        # The chance of a cut is the item's share of a volume, in bytes or in files, times _CUTS_A_VOLUME.
        if item and (rank * room.size < scale * size or rank * room.files < scale * count):
            starts.add(item)
    bytes_before = list(accumulate(sizes, initial=0))
    files_before = list(accumulate(files, initial=0))
    unchecked_spans = list(pairwise([0, *sorted(starts), len(ranks)]))
    while unchecked_spans:
        first, end = unchecked_spans.pop()
        size = bytes_before[end] - bytes_before[first]
        count = files_before[end] - files_before[first]
        if end - first > 1 and not room.holds(size, count):
            cut = min(range(first + 1, end), key=ranks.__getitem__)
            starts.add(cut)
            unchecked_spans += [(first, cut), (cut, end)]
    return starts


def volume_numbers(shards: Sequence[Shard]) -> list[int]:
    """Return, for each shard, the number by which extents would refer to a volume that starts with that shard.

    The numbers are distinct, and come from hashes of the shards' names, so they stay when other volumes come or go. All
    are at least MAX_VOLUMES, so no number can be mistaken for a volume's position.
    """
    numbers: dict[int, None] = {}
    for shard in shards:
        number = MAX_VOLUMES + rank_of(shard.name, shard.split, "number") % (1 << 31)
        while number in numbers:
            number += 1
        numbers[number] = None
    return list(numbers)


def with_volume_starts(shards: list[Shard], room: Room) -> list[Shard]:
    """Return the shards, with `starts_volume` set on those that start a volume if one volume cannot hold all."""
    sizes = [shard.size for shard in shards]
    files = [shard.files // room.rows_a_file for shard in shards]
    if room.holds(sum(sizes), sum(files)):
        return shards
    starts = volume_starts([rank_of(shard.split, shard.name) for shard in shards], sizes, files, room)
    return [replace(shard, starts_volume=number in starts) for number, shard in enumerate(shards)]
