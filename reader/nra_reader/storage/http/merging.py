"""Which requests to send for a list of ranges, and how to cut the answers apart again."""

from bisect import bisect_right
from collections.abc import Sequence

from nra_reader.limits import MiB
from nra_reader.storage.base import Range

# Neighbouring ranges stop merging at this size, so that a long read still uses several connections.
MERGED_BYTES = 1 * MiB
# A range longer than this is asked for in pieces, so that a fault near its end does not cost all of it.
REQUEST_BYTES = 8 * MiB
# A gap is fetched when it is this many times smaller than the range after it: at most 3% of the bytes are unused.
GAP_RATIO = 32


def plan_requests(ranges: Sequence[Range]) -> list[Range]:
    """Return sorted requests that cover every range and do not overlap.

    Ranges that overlap or lie close together are merged, and very long ones are split.
    """
    merged: list[Range] = []
    for name, offset, size in sorted(ranges):
        if merged and merged[-1][0] == name:
            _, start, length = merged[-1]
            gap = offset - (start + length)
            merged_length = max(length, offset + size - start)
            if gap < 0 or (gap * GAP_RATIO <= size and merged_length <= MERGED_BYTES):
                merged[-1] = (name, start, merged_length)
                continue
        merged.append((name, offset, size))
    return [
        (name, offset + done, min(REQUEST_BYTES, size - done))
        for name, offset, size in merged
        for done in range(0, size, REQUEST_BYTES)
    ]


def cut_apart(
    ranges: Sequence[Range], requests: Sequence[Range], bodies: Sequence[bytes | memoryview]
) -> list[bytes | memoryview]:
    """Return the bytes of each range, cut from the `bodies` of the `requests` that `plan_requests` made for them."""
    starts = [request[:2] for request in requests]
    pieces: list[bytes | memoryview] = []
    for name, offset, size in ranges:
        number = bisect_right(starts, (name, offset)) - 1
        skip = offset - starts[number][1]
        body = bodies[number]
        if skip == 0 and size == len(body):
            pieces.append(body)
            continue
        parts = [memoryview(body)[skip : skip + size]]
        # A long range goes on in the requests that follow.
        remaining = size - len(parts[0])
        while remaining:
            number += 1
            parts.append(memoryview(bodies[number])[:remaining])
            remaining -= len(parts[-1])
        piece = parts[0] if len(parts) == 1 else b"".join(parts)
        pieces.append(piece)
    return pieces
