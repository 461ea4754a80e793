"""Index pages that do not fit in memory, kept sealed in a temporary file, so that a shuffle asks for few twice."""

import os
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from typing import IO

from nra_reader.batching import batched_by_size
from nra_reader.limits import GiB, MiB
from nra_reader.storage import Range, Storage

MAX_SPILL_BYTES = 2 * GiB
_LARGEST_SPAN = 8 * MiB
# A span is fetched whole only once it has been missed this often, so that sparse reading stays cheap.
_MISSES_BEFORE_A_SPAN = 3
# The disk space that is left free. On a small disk, a quarter of it is enough.
_LEFT_FREE = 10 * GiB


class PageSpill:
    """A cache of spans of neighbouring pages in a temporary file. Without room, pages are fetched one at a time."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._misses: Counter[Range] = Counter()
        # The temporary file that holds each span, and the span's offset in it.
        self._spilled: dict[Range, tuple[IO[bytes], int]] = {}
        # By process id: a forked process reads what it inherits, and writes to a file of its own.
        self._files: dict[int, tuple[IO[bytes], threading.Lock]] = {}
        self._size = 0
        self._is_full = False

    def read(self, page_ranges: Sequence[Range], spans: Sequence[Range]) -> list[bytes | memoryview]:
        """Return the sealed bytes of each page, from the temporary file or else from the storage.

        `spans` has the span that each page lies in. A span that is missed often is fetched whole and spilled.
        """
        self._misses.update(span for span in spans if span not in self._spilled)
        due = dict.fromkeys(filter(self._is_due, spans))
        for batch in batched_by_size(due, lambda span: span[2], 4 * _LARGEST_SPAN):
            if not self._is_full:
                for span, content in zip(batch, self._storage.read(batch), strict=True):
                    self._spill(span, content)
        pages: dict[Range, bytes | memoryview] = {}
        for page_range, span in zip(page_ranges, spans, strict=True):
            page = self._spilled_page(page_range, span)
            if page:
                pages[page_range] = page
        missing = [page_range for page_range in page_ranges if page_range not in pages]
        if missing:
            pages.update(zip(missing, self._storage.read(missing), strict=True))
        return [pages[page_range] for page_range in page_ranges]

    def _is_due(self, span: Range) -> bool:
        """Return whether a span should be fetched whole: it is not spilled yet, often missed, and not too large."""
        _, _, size = span
        return span not in self._spilled and self._misses[span] > _MISSES_BEFORE_A_SPAN and 0 < size <= _LARGEST_SPAN

    def _spilled_page(self, page_range: Range, span: Range) -> bytes | None:
        """Return a page from the temporary file, or None if it is not there or cannot be read."""
        if span not in self._spilled:
            return None
        file, offset_in_file = self._spilled[span]
        _, page_offset, page_size = page_range
        _, span_offset, span_size = span
        offset_in_span = page_offset - span_offset
        if not 0 <= offset_in_span <= span_size - page_size:
            return None
        try:
            return os.pread(file.fileno(), page_size, offset_in_file + offset_in_span)
        except OSError:
            return None

    def _spill(self, span: Range, content: bytes | memoryview) -> None:
        """Append a span to this process's temporary file. Without room, or after any error, stop spilling for good."""
        try:
            disk = shutil.disk_usage(tempfile.gettempdir())
            if self._size + len(content) > MAX_SPILL_BYTES or disk.free < min(disk.total // 4, _LEFT_FREE):
                raise OSError
            process = os.getpid()
            if process not in self._files:
                # With `setdefault`, two threads that race here end up with the same file.
                self._files.setdefault(process, (tempfile.TemporaryFile(buffering=0), threading.Lock()))  # noqa: SIM115
            file, lock = self._files[process]
            with lock:
                offset = self._size
                self._size += len(content)
            if os.pwrite(file.fileno(), content, offset) < len(content):
                raise OSError
        except OSError:
            self._is_full = True
        else:
            self._spilled[span] = file, offset

    def __del__(self) -> None:
        for file, _ in self._files.values():
            file.close()
