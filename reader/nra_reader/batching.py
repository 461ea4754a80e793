"""Cutting a stream into batches by size. Shards are cut here too, so the rule must never change."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched_by_size(
    items: Iterable[T],
    size_of: Callable[[T], int],
    max_size: int,
    max_count: int | None = None,
    counts: Callable[[T], bool] | None = None,
) -> Iterator[list[T]]:
    """Yield the items in order, in lists. A list ends with the item that takes it to `max_size` or to `max_count`.

    If `counts` is given, only the items that it accepts count towards `max_count`.
    """
    batch = []
    size = count = 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if counts is None or counts(item):
            count += 1
        if size >= max_size or count == max_count:
            yield batch
            batch = []
            size = count = 0
    if batch:
        yield batch
