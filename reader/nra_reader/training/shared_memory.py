"""Making a batch where a worker can hand it over without a copy.

No memory serves two batches. That would be faster, but PyTorch knows a received tensor by its file, and may give the
earlier batch in place of the later.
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
Fill = Callable[[T, NDArray[np.float32]], None]
# PyTorch's own collate step and queues use these too, and give them no types.
_Storage: Any = torch.UntypedStorage
_sharing: Any = torch.multiprocessing


def filled(shape: tuple[int, ...], items: Iterable[T], fill: Fill[T]) -> torch.Tensor:
    """A tensor of float32, with a row for each item."""
    size, batch = 4 * math.prod(shape), torch.empty(0, dtype=torch.float32)
    if get_worker_info() is None:
        batch = torch.empty(shape, dtype=torch.float32)
    elif sys.platform == "linux" and _sharing.get_sharing_strategy() == "file_descriptor":
        return batch.set_(_written(size, np.empty(shape[1:], np.float32), items, fill)).view(shape)
    else:
        batch = batch.set_(_Storage._new_shared(size)).view(shape)
    for item, row in zip(items, batch.numpy(), strict=True):
        fill(item, row)
    return batch


def _written(size: int, row: NDArray[np.float32], items: Iterable[T], fill: Fill[T]) -> Any:
    """Through a mapping, each new page would cost a fault and be cleared first, which takes twice as long."""
    try:
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            for item in items:
                fill(item, row)
                file.write(row.data)
            file.flush()
            return _Storage._new_shared_fd_cpu(file.fileno(), size)
    except OSError as error:
        raise StorageError(
            f"/dev/shm cannot take a batch of {format_size(size)}: {error.strerror}. Give it more room, as with "
            "`docker run --shm-size`, or use fewer workers or smaller batches."
        ) from None
