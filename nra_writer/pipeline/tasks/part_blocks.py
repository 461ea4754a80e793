"""A worker's way to write and read a part's blocks, wherever they lie.

The blocks go to a buffer in the coordinator's memory and from there to the volume's draft, or else to a file of
their own. No other step has to know which.
"""

import fcntl
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

from msgspec import Struct

from nra_reader.files import written_aside
from nra_reader.format.head import HEAD_BYTES
from nra_reader.limits import MiB
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.pipeline.volume_plan import VolumePlan
from nra_writer.writer.output import Stretch

BUFFER_BYTES = 128 * MiB


class BufferAddress(NamedTuple):
    """A file in the coordinator's memory, as another process of its machine finds it."""

    path: str
    device: int
    inode: int


class Pieces(Struct):
    """The blocks of a part that has no file of its own, in order: a file among the parts, an offset and a size."""

    pieces: list[tuple[str, int, int]]


class BlockFile:
    """Takes a part's blocks. They stay in `buffer` if they fit, and otherwise go to the part's own file."""

    def __init__(self, work: WorkFolder, signature: str, buffer: BufferAddress | None = None) -> None:
        self.in_buffer, self.size = False, 0
        self._work, self._signature, self._buffer = work, signature, buffer

    @property
    def start(self) -> int:
        """A file leaves room for a head, so that it can become a volume."""
        return 0 if self.in_buffer else HEAD_BYTES

    def __enter__(self) -> "BlockFile":
        self._files = ExitStack()
        buffer = self._buffer and _opened(self._buffer, self._files)
        # A part's own file is replaced whole, since a cluster may repeat this step while its volume is assembled.
        for kind in ("pieces", "blocks") if buffer else ("pieces",):
            self._work.part_file(self._signature, kind).unlink(missing_ok=True)
        self._file, self.in_buffer = buffer or self._own_file(), bool(buffer)
        return self

    def __exit__(self, *error: object) -> None:
        self._files.__exit__(*error)  # type: ignore[arg-type]

    def write(self, pieces: list[bytes]) -> None:
        size = sum(map(len, pieces))
        if self.in_buffer and not self._fits_in_buffer(pieces, size):
            buffer, self._file, self.in_buffer = self._file, self._own_file(), False
            self._file.write(os.pread(buffer.fileno(), self.size, 0))
            self._file.flush()
        if not self.in_buffer and (written := os.writev(self._file.fileno(), pieces)) < size:
            # A short write says nothing of its cause. Writing the rest does.
            self._file.write(b"".join(pieces)[written:])
            self._file.flush()
        self.size += size

    def _fits_in_buffer(self, pieces: list[bytes], size: int) -> bool:
        with suppress(OSError):
            return self.size + size <= BUFFER_BYTES and os.writev(self._file.fileno(), pieces) == size
        return False

    def _own_file(self) -> BinaryIO:
        file = self._files.enter_context(written_aside(self._work.part_file(self._signature, "blocks")))
        file.seek(HEAD_BYTES)
        return file


def _opened(buffer: BufferAddress, files: ExitStack) -> BinaryIO | None:
    with suppress(OSError):
        file = files.enter_context(open(buffer.path, "r+b", buffering=0))  # noqa: SIM115
        # Once the coordinator has closed it, its path may name any other file.
        if ((status := os.fstat(file.fileno())).st_dev, status.st_ino) == (buffer.device, buffer.inode):
            # An earlier try of this step may not be dead yet.
            fcntl.flock(file, fcntl.LOCK_EX)
            # A child of the user's code may still have the descriptor, so closing it would not be enough.
            files.callback(fcntl.flock, file, fcntl.LOCK_UN)
            return file
    return None


def blocks_of_volume(work: WorkFolder, plan: VolumePlan) -> tuple[list[Stretch], Path | None]:
    """Return where a volume's blocks are on disk, in the volume's order, and a file that can become the volume.

    That file is the one with the most blocks at their final offsets, so that the fewest bytes are copied. It is None
    if completing any of the files would write over a block.
    """
    stretches = [stretch for part in plan.parts for stretch in _locate(work, part.signature, part.stretches)]
    bytes_by_file: Counter[Path] = Counter()
    for path, _, size in stretches:
        bytes_by_file[path] += size
    for path in bytes_by_file:
        if not path.exists():
            raise receipts.lost(path)

    candidates = set()
    if plan.draft:
        candidates.add(work.parts / plan.draft)
    first_part = plan.parts[0]
    starts_after_head = [start for start, _ in first_part.stretches] == [HEAD_BYTES]
    if starts_after_head and all(first_part.placement().block_offsets):
        candidates.add(work.part_file(first_part.signature, "blocks"))
    base_file = max(candidates & bytes_by_file.keys(), key=lambda path: bytes_by_file[path], default=None)
    return stretches, base_file


def _locate(work: WorkFolder, signature: str, stretches: Iterable[tuple[int, int]]) -> Iterator[Stretch]:
    """Where these stretches of a part's blocks are on disk."""
    if (record := receipts.load(work.part_file(signature, "pieces"), Pieces)) is None:
        blocks = work.part_file(signature, "blocks")
        yield from ((blocks, offset, size) for offset, size in stretches)
        return
    paths: dict[str, Path] = {name: work.parts / name for name, _, _ in record.pieces}
    starts = list(accumulate((size for _, _, size in record.pieces), initial=0))
    for offset, size in stretches:
        while size:
            number = bisect_right(starts, offset) - 1
            name, place, length = record.pieces[number]
            taken = min(size, length - (skipped := offset - starts[number]))
            yield paths[name], place + skipped, taken
            offset, size = offset + taken, size - taken


def read_blocks(work: WorkFolder, signature: str, start: int, sizes: list[int]) -> Iterator[bytes]:
    """No block lies in two pieces."""
    places = _locate(work, signature, zip(accumulate(sizes, initial=start), sizes, strict=False))
    for path, some in groupby(places, itemgetter(0)):
        with path.open("rb", buffering=0) as file:
            yield from (os.pread(file.fileno(), size, offset) for _, offset, size in some)
