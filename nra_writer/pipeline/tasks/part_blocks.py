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
    """Where the blocks of a part with no file of its own lie. Each piece is a file's name, an offset and a size."""

    pieces: list[tuple[str, int, int]]


class BlockFile:
    """The destination of a part's blocks.

    They stay in `buffer` if they fit, and otherwise go to the part's own file.
    """

    def __init__(self, work: WorkFolder, signature: str, buffer: BufferAddress | None = None) -> None:
        self.in_buffer = False
        self.size = 0
        self._work = work
        self._signature = signature
        self._buffer = buffer

    @property
    def start(self) -> int:
        """Return the offset of the first block.

        A part's own file leaves room for a head, so that it can become a volume.
        """
        return 0 if self.in_buffer else HEAD_BYTES

    def __enter__(self) -> "BlockFile":
        self._files = ExitStack()
        buffer = _open_buffer(self._buffer, self._files) if self._buffer else None
        self._work.part_file(self._signature, "pieces").unlink(missing_ok=True)
        if buffer:
            self._work.part_file(self._signature, "blocks").unlink(missing_ok=True)
            self._file = buffer
        else:
            # An old file is replaced whole and not deleted first, since a cluster may repeat this step while the
            # part's volume is being assembled.
            self._file = self._open_own_file()
        self.in_buffer = bool(buffer)
        return self

    def __exit__(self, *error: object) -> None:
        self._files.__exit__(*error)  # type: ignore[arg-type]

    def write(self, pieces: list[bytes]) -> None:
        """Append these bytes. When the buffer cannot take them, first move all that it holds to the part's own file."""
        size = sum(map(len, pieces))
        if self.in_buffer and not self._write_to_buffer(pieces, size):
            buffer = self._file
            self._file = self._open_own_file()
            self.in_buffer = False
            self._file.write(os.pread(buffer.fileno(), self.size, 0))
            self._file.flush()
        if not self.in_buffer:
            written = os.writev(self._file.fileno(), pieces)
            if written < size:
                # A short write does not say why it was short. Writing the rest raises the real error, if any.
                self._file.write(b"".join(pieces)[written:])
                self._file.flush()
        self.size += size

    def _write_to_buffer(self, pieces: list[bytes], size: int) -> bool:
        """Append the pieces to the buffer if they fit, and return whether all `size` bytes were written."""
        with suppress(OSError):
            return self.size + size <= BUFFER_BYTES and os.writev(self._file.fileno(), pieces) == size
        return False

    def _open_own_file(self) -> BinaryIO:
        """Open the part's own file, past the room for a head.

        It gets its name when this BlockFile closes with no error.
        """
        file = self._files.enter_context(written_aside(self._work.part_file(self._signature, "blocks")))
        file.seek(HEAD_BYTES)
        return file


def _open_buffer(buffer: BufferAddress, files: ExitStack) -> BinaryIO | None:
    """Open and lock the coordinator's buffer until `files` closes. Return None if the buffer cannot be reached."""
    with suppress(OSError):
        file = files.enter_context(open(buffer.path, "r+b", buffering=0))  # noqa: SIM115
        status = os.fstat(file.fileno())
        # Once the coordinator has closed the buffer, its path may name any other file.
        if (status.st_dev, status.st_ino) == (buffer.device, buffer.inode):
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
    """Yield the file, offset and size on disk of these stretches of a part's blocks.

    Each stretch is an offset and a size. It is split where it crosses from one of the part's pieces into the next.
    """
    record = receipts.load(work.part_file(signature, "pieces"), Pieces)
    if record is None:
        blocks = work.part_file(signature, "blocks")
        yield from ((blocks, offset, size) for offset, size in stretches)
        return
    paths: dict[str, Path] = {name: work.parts / name for name, _, _ in record.pieces}
    starts = list(accumulate((size for _, _, size in record.pieces), initial=0))
    for offset, size in stretches:
        while size:
            number = bisect_right(starts, offset) - 1
            name, place, length = record.pieces[number]
            skipped = offset - starts[number]
            taken = min(size, length - skipped)
            yield paths[name], place + skipped, taken
            offset += taken
            size -= taken


def read_blocks(work: WorkFolder, signature: str, start: int, sizes: list[int]) -> Iterator[bytes]:
    """Yield a part's blocks, which have these sizes and begin at `start`.

    One read each will do: no block spans pieces.
    """
    places = _locate(work, signature, zip(accumulate(sizes, initial=start), sizes, strict=False))
    for path, places_in_file in groupby(places, itemgetter(0)):
        with path.open("rb", buffering=0) as file:
            yield from (os.pread(file.fileno(), size, offset) for _, offset, size in places_in_file)
