"""Making a batch where a worker can hand it over without a copy.

No memory serves two batches. That would be faster, but PyTorch knows a received tensor by its file, and may give the
earlier batch in place of the later.

PyTorch's one public way into shared memory, `share_memory_`, copies the tensor. So this module uses two private
constructors of `UntypedStorage`, as PyTorch's own collate step and queues do. Without them it makes an ordinary
tensor, which the worker's queue then copies. `tests/training/test_torch_internals.py` fails if either changes.
"""

import math
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from nra_reader.errors import StorageError
from nra_reader.units import format_size

T = TypeVar("T")
# A function that writes one item into its row of the batch.
Fill = Callable[[T, NDArray[np.float32]], None]
_storage_from_descriptor = getattr(torch.UntypedStorage, "_new_shared_fd_cpu", None)
_new_shared_storage = getattr(torch.UntypedStorage, "_new_shared", None)


def filled(shape: tuple[int, ...], items: Iterable[T], fill: Fill[T]) -> torch.Tensor:
    """Return a tensor of float32 with a row for each item, written by `fill`. In a worker, it lies in shared memory."""
    size = 4 * math.prod(shape)
    in_worker = get_worker_info() is not None
    if in_worker and _storage_from_descriptor is not None and _shares_by_descriptor():
        try:
            with tempfile.TemporaryFile(dir="/dev/shm") as file:
                # Writing through a mapping would fault in and clear each new page first, which takes twice as long.
                row = np.empty(shape[1:], np.float32)
                for item in items:
                    fill(item, row)
                    file.write(row.data)
                file.flush()
                return _tensor_on(_storage_from_descriptor(file.fileno(), size), shape)
        except OSError as error:
            raise StorageError(
                f"/dev/shm cannot take a batch of {format_size(size)}: {error.strerror}. Give it more room, as with "
                "`docker run --shm-size`, or use fewer workers or smaller batches."
            ) from None
    if in_worker and _new_shared_storage is not None:
        batch = _tensor_on(_new_shared_storage(size), shape)
    else:
        batch = torch.empty(shape, dtype=torch.float32)
    for item, row in zip(items, batch.numpy(), strict=True):
        fill(item, row)
    return batch


def _shares_by_descriptor() -> bool:
    """Return whether there is a /dev/shm, and PyTorch passes tensors between processes as file descriptors."""
    strategy: str = torch.multiprocessing.get_sharing_strategy()  # type: ignore[no-untyped-call]
    return sys.platform == "linux" and strategy == "file_descriptor"


def _tensor_on(storage: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """Return a tensor of float32 that uses this storage's memory, without a copy."""
    return torch.empty(0, dtype=torch.float32).set_(storage).view(shape)
