"""An order in which each step's samples are of like length. Saved states depend on it: it must not change."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from nra_reader.errors import UsageError
from nra_reader.reading import columns
from nra_reader.reading.chance import random_state
from nra_reader.reading.samples import Samples
from nra_reader.reading.selection import dtype_for

# A pool is the samples that are sorted together. A larger one saves little more padding, and leaves less to chance.
_STEPS_A_POOL = 64
# Lengths are blurred by this much, or a small set would fall into the same batches every epoch.
_NOISE = 0.05


class Buckets:
    """Each sample's length, from which `order` puts samples of like length in the same step."""

    def __init__(self, data: Samples, bucket_by: str | Sequence[float], reads_arrays: bool = False) -> None:
        """Take the lengths from the column `bucket_by`, or as given. Raise unless every sample has one.

        An array's size in bytes is enough to sort by. `reads_arrays` reads a field of arrays for their true lengths.
        """
        try:
            if isinstance(bucket_by, str):
                lengths = _lengths(data, bucket_by, reads_arrays)
            else:
                lengths = np.array(bucket_by, "<f4")
        except (TypeError, ValueError):
            lengths = None
        if lengths is None or lengths.shape != (len(data),):
            raise UsageError(f"bucket_by takes a column's name, or one length for each of the {len(data):,} samples.")
        unknown = np.flatnonzero(~np.isfinite(lengths))
        if unknown.size:
            raise UsageError(
                f"bucket_by finds no length for {len(unknown):,} of {len(data):,} samples, the first at position "
                f"{unknown[0]:,}. Filter those out. Facts are recorded only by a build that checks its media, but "
                f"every file has FIELD.{columns.BYTES}."
            )
        self.lengths = lengths
        # A saved state has this hash, so that it is resumed only with the same lengths.
        self.digest = blake3(lengths.view(np.uint8).data).hexdigest(16)

    def order(self, step_size: int, seed_and_epoch: tuple[int, int] | None) -> NDArray[Any]:
        """Return every position once, so that each `step_size` neighbours are of like length.

        The positions are shuffled and cut into pools. Each pool is sorted by length and cut into steps, which are
        shuffled. Without `seed_and_epoch` nothing is shuffled, and each pool is only sorted.
        """
        order = np.arange(len(self.lengths), dtype=dtype_for(len(self.lengths)))
        chance = None
        if seed_and_epoch:
            seed, epoch = seed_and_epoch
            chance = random_state(f"nra buckets {seed:d} {epoch:d}")
            chance.shuffle(order)
        pool_size = step_size * _STEPS_A_POOL
        for start in range(0, len(order), pool_size):
            # The pool is a view, so writing to it changes `order`.
            pool = order[start : start + pool_size]
            noise = chance.uniform(1 - _NOISE, 1 + _NOISE, len(pool)) if chance else 1
            pool[:] = pool[np.argsort(self.lengths[pool] * noise, kind="stable")]
            if chance:
                steps, rest = divmod(len(pool), step_size)
                # The short last step is cut from anywhere, so that drop_last does not always drop the longest.
                cut = chance.randint(len(pool) - rest + 1, dtype=np.int64) if rest else 0
                full_steps = np.concatenate([pool[:cut], pool[cut + rest :]]).reshape(steps, step_size)
                pool[:] = np.concatenate([full_steps[chance.permutation(steps)].ravel(), pool[cut : cut + rest]])
        return order


def _lengths(data: Samples, name: str, reads_arrays: bool) -> NDArray[Any]:
    """Return each sample's length by a column: its `len`, or the number itself, or NaN where it is missing.

    A field of media is not fetched. Its length is the duration or the size in bytes that the index records.
    """
    is_media = name in data.features and name not in columns.plain_fields(data.features)
    if is_media and not (reads_arrays and data.features[name]["type"] == "tensor"):
        fact = "duration" if data.features[name]["type"] in ("audio", "video") else columns.BYTES
        name = f"{name}.{fact}"
    lengths = (len(value) if isinstance(value, Sized) else value for value in data.access.column(name))
    lengths_or_nan = (np.nan if length is None else length for length in lengths)
    return np.fromiter(lengths_or_nan, "<f4", len(data))
