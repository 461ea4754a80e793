"""Sharing samples out at random. Held-out sets rest on the result for a seed: it must not change."""

import math
from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nra_reader.errors import UsageError
from nra_reader.reading.chance import apportion, random_state
from nra_reader.reading.selection import where


def split_at_random(
    length: int, lengths: Sequence[float], seed: int, classes: Iterator[Any] | None
) -> Iterator[NDArray[Any]]:
    """Share `length` positions out at random, and return those of each part in rising order.

    `lengths` has a fraction or a count for each part. With `classes`, one for each position, every class is shared out
    in those proportions.
    """
    counts = _counts(length, lengths)
    if not isinstance(seed, Integral):
        raise UsageError(f"seed is {seed!r}. It must be a whole number.")
    chance = random_state(f"nra split {length:d} {seed:d}")
    part_numbers = np.arange(len(counts), dtype=np.min_scalar_type(len(counts)))
    if classes is None or not length:
        part_of = np.repeat(part_numbers, counts)
        chance.shuffle(part_of)
    else:
        codes = _class_codes(classes, length)
        table = _counts_by_class(np.bincount(codes), counts, chance)
        shuffled = np.arange(length, dtype=np.min_scalar_type(length))
        chance.shuffle(shuffled)
        # The positions go class by class, shuffled within each, and take their parts from the table row by row.
        by_class = shuffled[np.argsort(codes[shuffled], kind="stable")]
        part_of = np.empty(length, part_numbers.dtype)
        part_of[by_class] = np.repeat(np.tile(part_numbers, len(table)), table.ravel())
    return (where(part_of == number) for number in part_numbers)


def _counts(length: int, lengths: Any) -> list[int]:
    """Return how many samples each part gets, from counts that add up to `length` or fractions that add up to 1."""
    sizes: list[Any] = list(lengths) if hasattr(lengths, "__iter__") else []
    if sizes and all(isinstance(size, Real) and float(size) >= 0 for size in sizes):
        if all(isinstance(size, Integral) for size in sizes) and sum(sizes) == length:
            return [int(size) for size in sizes]
        if math.isclose(sum(sizes), 1, abs_tol=1e-6):
            counts = apportion(length, sizes)
            for fraction, count in zip(sizes, counts, strict=True):
                if fraction and not count:
                    raise UsageError(f"{fraction} of {length:,} samples is none. Give a larger fraction, or counts.")
            return counts
    raise UsageError(
        f"random_split got {lengths!r}. Give fractions that add up to 1, or counts that add up to {length:,}."
    )


def _class_codes(classes: Iterator[Any], length: int) -> NDArray[Any]:
    """Return a small number for each sample's class. Classes are numbered in the order in which they first appear."""
    code_of: dict[Any, int] = {}

    def code(value: Any) -> int:
        if not isinstance(value, int | float | str | None) and not value.__hash__:
            raise UsageError(f"stratify needs one class a sample, and that column holds a {type(value).__name__}.")
        if value != value:
            # NaN equals nothing, so each NaN would be a class of its own. It counts as missing.
            value = None
        return code_of.setdefault(value, len(code_of))

    codes = np.fromiter(map(code, classes), np.min_scalar_type(length), length)
    return codes.astype(np.min_scalar_type(len(code_of)))


def _counts_by_class(class_sizes: NDArray[Any], counts: list[int], chance: np.random.RandomState) -> NDArray[Any]:
    """Return how many samples of each class (a row) go to each part (a column).

    Rows add up to `class_sizes` and columns to `counts`, and no cell is more than one off its exact share.
    """
    total = sum(counts)
    table = np.array([[size * count // total for count in counts] for size in class_sizes.tolist()], np.int64)
    # Rounding down leaves samples over in some classes. Those go to the parts that still lack the most.
    lacking = np.array(counts) - table.sum(0)
    left_over = class_sizes - table.sum(1)
    for row in chance.permutation(np.flatnonzero(left_over)):
        takers = np.argsort(-lacking, kind="stable")[: left_over[row]]
        table[row, takers] += 1
        lacking[takers] -= 1
    return table
