"""Cutting a large file by its content, so that equal stretches are stored once wherever they lie."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from nra_reader.limits import MiB

# Up to this size, a file or a tensor is one chunk.
WHOLE_BYTES = 2 * MiB
_READ_BYTES = 16 * MiB
_KiB = 1024
# For each kind of recording: the least that its largest chunk may be, and how many such chunks a long one fills.
# An hour of sound then has chunks of some seconds, and an hour of video has chunks of about one.
_RECORDINGS = {"audio": (64 * _KiB, 512), "video": (32 * _KiB, 4096)}
# A recording's header gets a chunk of this size, since every read of a part needs the header too.
HEADER_BYTES = 4 * _KiB


def largest_chunk_of(kind: str, size: int) -> int | None:
    """Return the most bytes in a chunk of a clip or a video of this size. Any other kind of file gives None.

    Small chunks make a part of a recording cheap to read, and each costs about 200 bytes of index. The result is a
    power of two, so that a recording keeps its chunks when its tags are edited.
    """
    if kind not in _RECORDINGS:
        return None
    least, count = _RECORDINGS[kind]
    return min(max(1 << (size // count).bit_length(), least), 2 * MiB)


def cut(
    read: Callable[[int, int], bytes], size: int, boundaries: Iterable[int] = (), largest: int | None = None
) -> Iterator[memoryview]:
    """Yield the chunks of a file of `size` bytes, cut by content. No chunk crosses one of the offsets in `boundaries`.

    `read` takes an offset and a size, and returns those bytes of the file. `largest` asks for smaller chunks.
    """
    from pyfastcdc import FastCDC

    if largest:
        cutter = FastCDC(largest // 2, min_size=largest // 4, max_size=largest)
    else:
        # A chunk's mean size comes out as the sum of the first two arguments, which is 1 MiB.
        cutter = FastCDC(3 * MiB // 4, min_size=MiB // 4, max_size=4 * MiB)
    for start, end in pairwise(sorted({0, size, *boundaries})):
        if end - start <= (largest or WHOLE_BYTES):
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
