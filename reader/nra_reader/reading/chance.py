"""Random numbers and exact shares. Saved states rest on them, so they are the same with every version of NumPy."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction

import numpy as np


def random_state(seed_text: str) -> np.random.RandomState:
    """Return a generator that is seeded by the hash of a text."""
    # NumPy promises that this older generator's results never change, and does not promise it of `Generator`.
    return np.random.RandomState(np.frombuffer(hashlib.sha256(seed_text.encode()).digest(), "<u4"))


def shares_of(weights: Sequence[float]) -> list[Fraction]:
    """Return each weight's share of their sum, as an exact fraction."""
    # Each weight is parsed from its text, so that 0.1 is exactly a tenth.
    exact = [Fraction(str(float(weight))) for weight in weights]
    total = sum(exact)
    return [weight / total for weight in exact]


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Share `total` out by weight in whole counts. What rounding down leaves goes to the largest remainders."""
    quotas = [total * share for share in shares_of(weights)]
    counts = [quota // 1 for quota in quotas]
    largest_remainder_first = sorted(range(len(quotas)), key=lambda number: -(quotas[number] % 1))
    for number in largest_remainder_first[: total - sum(counts)]:
        counts[number] += 1
    return counts
