"""Numbers and arrays as tensors."""

import warnings
from collections import deque
from collections.abc import Sequence
from functools import reduce
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch

from nra_reader.errors import UsageError

# Up to here, float32 holds every whole number.
EXACT_UNITS = 2**24


def is_array(value: Any) -> bool:
    """Return whether a value is a tensor, or a NumPy array or scalar of a type that PyTorch has too."""
    if isinstance(value, torch.Tensor):
        return True
    if not isinstance(value, np.ndarray | np.generic):
        return False
    return value.dtype.kind in "biufc" or isinstance(getattr(torch, value.dtype.name, None), torch.dtype)


def are_alike_arrays(values: Sequence[Any]) -> bool:
    """Return whether the values are NumPy arrays with an axis, all of one type that PyTorch takes as it is."""
    if set(map(type, values)) != {np.ndarray} or not min(map(attrgetter("ndim"), values)):
        return False
    dtype, *others = set(map(attrgetter("dtype"), values))
    return not others and dtype.kind in "biufc" and dtype.isnative and dtype.type.__module__ == "numpy"


def are_numbers(values: Sequence[Any]) -> bool:
    """Return whether every value is a Python float, or a whole number that int64 holds."""
    if set(map(type, values)) == {int}:
        return bool(min(values) >= -(2**63) and max(values) < 2**63)
    return all(isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63) for value in values)


def tensor_of_array(value: Any) -> torch.Tensor:
    """Return a NumPy array as a new tensor of the same type. A tensor is returned as it is."""
    if isinstance(value, torch.Tensor):
        return value
    # The array is copied, since those read from an archive are not writable and may be of either byte order.
    array = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    # PyTorch does not take bfloat16 or the 8-bit floats from NumPy, so their bits go across as whole numbers.
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def converted(tensor: torch.Tensor, field: str | int, dtype: torch.dtype | None) -> torch.Tensor:
    """Return the tensor as `dtype`, or unchanged for None. Raise for a number that would wrap around."""
    if dtype is not None and dtype != tensor.dtype and _holds_whole_numbers(dtype) and tensor.numel():
        limits = torch.iinfo(dtype)
        for value in torch.aminmax(tensor.to(torch.float64)):
            if not limits.min <= value.item() <= limits.max:
                raise UsageError(
                    f"{field!r} has the value {value:.0f}, which {dtype} cannot hold. Choose a wider type."
                )
    return tensor.to(dtype=dtype)


def _holds_whole_numbers(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def tensor_of_numbers(values: Sequence[Any], field: str | int, dtype: torch.dtype | None) -> torch.Tensor:
    """Return Python numbers as a tensor. Without `dtype`, floats become float32, as models expect.

    Raise where that would lose whole units or all of a value, and warn where it would lose digits.
    """
    if dtype is not None and _holds_whole_numbers(dtype):
        wide_type = torch.int64 if all(isinstance(value, int) for value in values) else torch.float64
        return converted(torch.tensor(values, dtype=wide_type), field, dtype)
    tensor = torch.tensor(values, dtype=dtype)
    if dtype is not None or tensor.dtype != torch.float32:
        return tensor
    exact = np.array(values, np.float64)
    rounded = tensor.numpy()
    changed = (exact != rounded) & ~np.isnan(exact)
    sizes = np.abs(exact[changed])
    lost = (sizes > EXACT_UNITS) | (sizes < np.finfo(np.float32).tiny)
    if lost.any():
        raise UsageError(
            f"{field!r} has the value {exact[changed][lost][0]}, which float32 cannot hold. Give Collate "
            f"dtypes={{{field!r}: torch.float64}}, or torch.float32 to round it."
        )
    # 0.1 is not exact in float32 either, but it still prints as 0.1, so it gets no warning.
    if any(float(str(short)) != long for short, long in zip(rounded[changed][:64], exact[changed], strict=False)):
        warnings.warn(
            f"Collate rounds {field!r} to float32, which holds about 7 of its digits. Choose with "
            f"dtypes={{{field!r}: torch.float64}}, or torch.float32.",
            stacklevel=1,
        )
    return tensor


def padded(values: Sequence[Any], field: str | int, fill: float, dtype: torch.dtype | None) -> tuple[torch.Tensor, ...]:
    """Stack arrays or lists of numbers, each filled up at the end of its first axis. Return that, and their lengths.

    The type is widened to int64 if it cannot hold `fill`. Raise if the other axes differ, or clips' sampling rates.
    """
    if are_alike_arrays(values) and len(set(map(itemgetter(slice(1, None)), map(attrgetter("shape"), values)))) == 1:
        return _filled_up(torch.from_numpy(np.concatenate(values)), list(map(len, values)), field, fill, dtype)
    rates = {getattr(value, "sampling_rate", 0) for value in values} - {0}
    if len(rates) > 1:
        raise UsageError(
            f"The clips in {field!r} have the sampling rates {sorted(rates)}, so they make no one tensor. "
            "Resample them in the transform, or set one rate under normalize.audio when you build the archive."
        )
    lengths = [len(value) for value in values]
    if all(isinstance(value, list) for value in values):
        numbers = [number for value in values for number in value]
        # With no numbers at all, PyTorch would choose float32.
        row_type = torch.int64 if dtype is None and not numbers else dtype
        rows = list(torch.split(tensor_of_numbers(numbers, field, row_type), lengths))
    else:
        arrays = [np.asarray(value) if isinstance(value, list) else value for value in values]
        rows = [tensor_of_array(array) for array in arrays]
    # An empty row says nothing of the type or the shape.
    telling_rows = [row for row in rows if len(row)] or rows
    shape = telling_rows[0].shape
    for row in telling_rows:
        if row.shape[1:] != shape[1:]:
            raise UsageError(
                f"{field!r} has the shapes {tuple(shape)} and {tuple(row.shape)}, and only the first axis is padded. "
                "In the transform, put time first and give every sample the same channels, or leave it out of pad."
            )
    row_type = dtype or reduce(torch.promote_types, {row.dtype for row in telling_rows})
    joined = torch.cat([converted(row, field, row_type) for row in telling_rows])
    return _filled_up(joined, lengths, field, fill, dtype)


def _type_that_holds(fill: float, dtype: torch.dtype) -> torch.dtype:
    """Return `dtype`, or int64 if it cannot hold the fill, such as -100 among unsigned tokens of 16 bits."""
    if dtype == torch.bool and fill not in (0, 1):
        return torch.int64
    if _holds_whole_numbers(dtype) and not torch.iinfo(dtype).min <= fill <= torch.iinfo(dtype).max:
        return torch.int64
    return dtype


def _filled_up(
    joined: torch.Tensor, lengths: list[int], field: str | int, fill: float, dtype: torch.dtype | None
) -> tuple[torch.Tensor, ...]:
    """Spread rows that lie end to end over a batch that is filled up to the longest. Return that, and the lengths."""
    if dtype is not None and _type_that_holds(fill, dtype) != dtype:
        raise UsageError(f"{field!r} is to be padded with {fill}, which {dtype} cannot hold. Choose a wider type.")
    dtype = dtype or _type_that_holds(fill, joined.dtype)
    batch = torch.full((len(lengths), max(lengths), *joined.shape[1:]), fill, dtype=dtype)
    pieces = torch.split(converted(joined, field, dtype), lengths)
    starts_of_rows = map(torch.Tensor.narrow, batch.unbind(), repeat(0), repeat(0), lengths)
    deque(map(torch.Tensor.copy_, starts_of_rows, pieces), maxlen=0)
    return batch, torch.tensor(lengths)
