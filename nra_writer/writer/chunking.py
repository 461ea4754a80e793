"""Cutting a large file by its content, so that equal stretches are stored once wherever they lie."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from nra_reader.limits import MiB

# Up to this size, a file or a tensor is one chunk.
WHOLE_BYTES = 2 * MiB
_READ_BYTES = 16 * MiB


def cut(read: Callable[[int, int], bytes], size: int, boundaries: Iterable[int] = ()) -> Iterator[memoryview]:
    """Yield the chunks of a file of `size` bytes, cut by content. No chunk crosses one of the offsets in `boundaries`.

    `read` takes an offset and a size, and returns those bytes of the file.
    """
    from pyfastcdc import FastCDC

    # A chunk's mean size comes out as the sum of the first two arguments, which is 1 MiB.
    cutter = FastCDC(3 * MiB // 4, min_size=MiB // 4, max_size=4 * MiB)
    for start, end in pairwise(sorted({0, size, *boundaries})):
        if end - start <= WHOLE_BYTES:
            yield memoryview(read(start, end - start))
            continue
        while start < end:
            buffer = memoryview(read(start, min(_READ_BYTES, end - start)))
            cuts = [(chunk.offset, chunk.length) for chunk in cutter.cut_buf(buffer)]
            if start + len(buffer) != end:
                # The buffer's end cut the last chunk, and not its content. The next read starts with that chunk.
                cuts = cuts[:-1]
            for offset, length in cuts:
                yield buffer[offset : offset + length]
                start += length
