"""Batches made in PyTorch's worker processes, for when decoding needs more than one core."""

from collections.abc import Callable, Generator, Iterator
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

# A function that gives one worker's batches, from that worker's number and how many workers there are.
Read = Callable[[int, int], Iterator[Any]]


class _Shares(IterableDataset[Any]):
    """A dataset of each worker's share of the batches. DataLoader takes from them in turn, which restores the order."""

    def __init__(self, read: Read) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        """Return the batches of the worker process that this runs in."""
        worker = get_worker_info()
        assert worker is not None
        return self._read(worker.id, worker.num_workers)


def read_in_workers(
    read: Read, workers: int, context: str | BaseContext | None, seed: int
) -> Generator[Any, None, None]:
    """Run `read` in each of several worker processes, and yield their batches in turn.

    `seed` seeds the workers' random generators, which random transforms draw on.
    """
    yield from DataLoader(
        _Shares(read),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        multiprocessing_context=context,
        generator=torch.Generator().manual_seed(seed),
    )


def _unchanged(batch: Any) -> Any:
    """Return the batch as it is. PyTorch's default step would turn its arrays into tensors."""
    return batch
