"""A file in an archive as a seekable binary file object, which fetches and checks only the blocks that are read."""

import io
import operator
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from nra_reader.errors import DamagedArchiveError, NraError
from nra_reader.format.records import Extent
from nra_reader.limits import MiB
from nra_reader.reading.content import Content, DamagedBlockError
from nra_reader.reading.file_ranges import ChunkMap

# The chunks that were read last are kept up to this size, since a parser often steps back.
_KEPT_BYTES = 16 * MiB
# Reading ahead starts once this much has been read in sequence, and then reaches half as far as the sequence is long.
# So at most a third of what a reader fetches is never read.
_SEQUENTIAL_BYTES = MiB // 2
_MOST_AHEAD_BYTES = 32 * MiB
_TASK_BYTES = 2 * MiB
_THREADS = 12


class StoredFile(io.BufferedIOBase):
    """A read-only binary file. `Archive.open_file` makes it. Its methods are safe in threads, and after a fork."""

    def __init__(self, content: Content, extents: Sequence[Extent], description: str) -> None:
        """`description` is what error messages call the file."""
        self._content = content
        self._chunks = ChunkMap(extents)
        self._description = description
        self.size = self._chunks.size
        self._position = 0
        # The chunks by number, with the one that was used last at the end.
        self._kept: OrderedDict[int, bytes] = OrderedDict()
        self._kept_bytes = 0
        # The bytes of the file that the latest reads have covered without a jump.
        self._sequence = range(0)
        # The error of a read that failed, with the chunk that it needed, until that chunk has been read.
        self._failure: tuple[int, NraError] | None = None
        self._start_in_this_process()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        self._require_open()
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to a position, which may lie past the end, and return it. Nothing is fetched."""
        self._require_open()
        if whence not in (io.SEEK_SET, io.SEEK_CUR, io.SEEK_END):
            raise ValueError(f"whence is {whence!r}. It must be 0, 1 or 2.")
        position = operator.index(offset) + (0, self._position, self.size)[whence]
        if position < 0:
            # `zipfile` expects an OSError here, as from a file on disk.
            raise OSError(f"{self._description} has no position {position:,}.")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        """Return the next `size` bytes, or all the rest. Fewer come only at the end of the file."""
        self._require_open()
        if self._process_id != os.getpid():
            self._start_in_this_process()
        with self._lock:
            start = self._position
            end = self.size if size is None or size < 0 else min(start + operator.index(size), self.size)
            # BytesIO hands its buffer over without a copy, so a large read is in memory only once.
            result = io.BytesIO()
            offset = start
            while offset < end:
                number = self._chunks.number_at(offset)
                chunk_start = self._chunks.starts[number]
                piece = memoryview(self._chunk(number, offset, end))[offset - chunk_start : end - chunk_start]
                offset += result.write(piece)
                self._sequence = range(self._sequence.start, offset)
            self._position = offset
            return result.getvalue()

    read1 = read

    def peek(self, size: int = 0) -> bytes:
        """Return some of the next bytes without moving. `readline` looks for a line's end in them."""
        position = self.tell()
        if position >= self.size:
            return b""
        chunk_end = self._chunks.starts[self._chunks.number_at(position) + 1]
        upcoming = self.read(min(max(size, io.DEFAULT_BUFFER_SIZE), chunk_end - position))
        self._position = position
        return upcoming

    def close(self) -> None:
        """Stop reading ahead, and free the chunks."""
        if self._pool and self._process_id == os.getpid():
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._pending.clear()
        self._kept.clear()
        super().close()

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        """Close the file. Raise the error of a failed read again, if a library has hidden it.

        soundfile takes an error in a read for the end of the file, and would return too little sound.
        """
        self.close()
        if self._failure and not isinstance(error, NraError | KeyboardInterrupt):
            raise self._failure[1]

    def __repr__(self) -> str:
        return f"<StoredFile {self._description}: {self.size:,} bytes>"

    def forget_sequence(self) -> None:
        """Count the next read as a jump, so that what has been read so far causes no reading ahead."""
        self._sequence = range(0)

    def fetch_chunks(self, numbers: range) -> list[bytes]:
        """Fetch and check these chunks side by side, and return their bytes."""
        try:
            return self._content.read(self._chunks.extents[numbers.start : numbers.stop])
        except DamagedBlockError as error:
            raise DamagedArchiveError(f"{self._description} cannot be read. {error}") from None

    def _start_in_this_process(self) -> None:
        """Forget any threads and their work, which do not survive a fork."""
        self._process_id = os.getpid()
        self._lock = threading.Lock()
        self._pool: ThreadPoolExecutor | None = None
        # For each chunk that is being fetched, the numbers of all the chunks of its task, and that task.
        self._pending: dict[int, tuple[range, Future[list[bytes]]]] = {}

    def _require_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file.")

    def _chunk(self, number: int, offset: int, end: int) -> bytes:
        """Return a chunk for a read that goes from `offset`, within that chunk, up to `end`."""
        # A step back or forward within the sequence's last chunk, as `peek` makes, does not end the sequence.
        follows_sequence = number == self._chunks.number_at(self._sequence.stop - 1) or offset == self._sequence.stop
        if not follows_sequence:
            self._sequence = range(offset, offset)
        if number not in self._kept:
            try:
                self._keep(number, self._fetch(number, end))
            except NraError as error:
                self._failure = number, error
                raise
            if self._failure and self._failure[0] == number:
                self._failure = None
        self._kept.move_to_end(number)
        return self._kept[number]

    def _fetch(self, number: int, end: int) -> bytes:
        """Fetch a chunk, and start on those after it: up to `end`, and further if reading is sequential."""
        if len(self._sequence) >= _SEQUENTIAL_BYTES:
            end += len(self._sequence) // 2
        end = min(end, self._chunks.starts[number] + _MOST_AHEAD_BYTES, self.size)
        wanted = range(number, self._chunks.number_at(end - 1) + 1)
        if len(wanted) == 1 and number not in self._pending:
            return self.fetch_chunks(wanted)[0]
        self._start_tasks(wanted)
        numbers, task = self._pending.pop(number)
        if task.exception():
            # The fault may lie in another chunk of the task, which this read does not need.
            return self.fetch_chunks(range(number, number + 1))[0]
        return task.result()[number - numbers.start]

    def _start_tasks(self, wanted: range) -> None:
        """Have threads fetch the wanted chunks that are missing, and give up the tasks that a jump has left behind."""
        starts = self._chunks.starts
        reach = starts[wanted.start] + _MOST_AHEAD_BYTES
        for number, (numbers, task) in list(self._pending.items()):
            if numbers.stop <= wanted.start or starts[numbers.start] >= reach:
                task.cancel()
                del self._pending[number]
        runs: list[range] = []
        for number in wanted:
            if number in self._pending or number in self._kept:
                continue
            if runs and runs[-1].stop == number and starts[number] - starts[runs[-1].start] < _TASK_BYTES:
                runs[-1] = range(runs[-1].start, number + 1)
            else:
                runs.append(range(number, number + 1))
        # The far end waits until it is worth a request, or each step forward would ask for one small chunk.
        worthwhile = min(_TASK_BYTES, (starts[wanted.stop] - starts[wanted.start]) // 2)
        if runs and runs[-1].start > wanted.start and wanted.start in self._pending:
            is_at_the_end = runs[-1].stop == len(self._chunks.extents)
            if starts[runs[-1].stop] - starts[runs[-1].start] < worthwhile and not is_at_the_end:
                runs.pop()
        if self._pool is None:
            self._pool = ThreadPoolExecutor(_THREADS, "nra-file")
        for run in runs:
            self._pending.update(dict.fromkeys(run, (run, self._pool.submit(self.fetch_chunks, run))))

    def _keep(self, number: int, chunk: bytes) -> None:
        """Keep a chunk, and drop the ones that were used longest ago to make room. The new one always stays."""
        self._kept_bytes += len(chunk)
        while self._kept and self._kept_bytes > _KEPT_BYTES:
            _, dropped = self._kept.popitem(last=False)
            self._kept_bytes -= len(dropped)
        self._kept[number] = chunk
