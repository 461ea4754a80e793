"""Memory for a worker's batches. It is used again, since new pages cost as much as resizing an image does."""

import fcntl
import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

# One is made only while all the others are in use. A loop that keeps more batches than this gets new memory for those.
_MOST_BUFFERS = 8


class _Buffer:
    """Its tensor holds a lock on it. The kernel frees that once no process has the tensor, or has it in a queue."""

    def __init__(self, count: int) -> None:
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            # Or a full /dev/shm would end the worker with a bus error.
            os.posix_fallocate(file.fileno(), 0, 4 * count)
            self.floats = np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32)
            self._descriptor = os.dup(file.fileno())

    def storage(self, count: int) -> torch.UntypedStorage:
        """Raises BlockingIOError while the last one is in use."""
        # Opened anew, since the copies of a descriptor share its lock.
        with open(f"/proc/self/fd/{self._descriptor}", "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return cast(torch.UntypedStorage, torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), 4 * count))


_buffers: list[_Buffer] = []


def empty_batch(shape: tuple[int, ...]) -> tuple[torch.Tensor, NDArray[np.float32]]:
    """A tensor of float32, and an array to fill it through, whose pages this process may have mapped already."""
    if get_worker_info() is None:
        return (batch := torch.empty(shape, dtype=torch.float32)), batch.numpy()
    # In shared memory from the start, as PyTorch's own collate step has it, or the batch would be copied there.
    count = math.prod(shape)
    with suppress(OSError):
        for buffer in _buffers_for(count):
            with suppress(BlockingIOError):
                return _tensor(buffer.storage(count), shape), buffer.floats[:count].reshape(shape)
    batch = _tensor(torch.UntypedStorage._new_shared(4 * count), shape)  # type: ignore[no-untyped-call]
    return batch, batch.numpy()


def _buffers_for(count: int) -> Iterator[_Buffer]:
    # The other strategy, which is the only one outside Linux, would copy the batch to a file with a name.
    if torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
        yield from (buffer for buffer in _buffers if len(buffer.floats) >= count)
        if len(_buffers) < _MOST_BUFFERS:
            _buffers.append(_Buffer(count))
            yield _buffers[-1]


def _tensor(storage: torch.UntypedStorage, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(0, dtype=torch.float32).set_(storage).view(shape)
