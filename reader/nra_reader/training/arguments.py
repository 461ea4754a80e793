"""Checks on what a caller passes."""

import operator
from contextlib import suppress
from typing import Any

from nra_reader.errors import UsageError
from nra_reader.reading.access import SampleAccess
from nra_reader.reading.samples import Samples


def whole_number(name: str, value: Any, *, least: int = 0, most: int | None = None) -> int:
    """Return the value as an int. Raise, naming the argument, unless it is a whole number within these bounds."""
    with suppress(TypeError):
        number = operator.index(value)
        if number >= least and (most is None or number <= most):
            return number
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise UsageError(f"{name} is {value!r}. It must be a whole number {bounds}.")


def require_samples(caller: str, data: Any) -> None:
    """Raise, naming the caller, unless `data` is an archive, a view or a mixture."""
    if not isinstance(getattr(data, "access", None), SampleAccess):
        raise UsageError(
            f"{caller} reads what nra_reader.open returns, a view or a mixture, not a {type(data).__name__}. "
            "For a part of an archive, use its select or random_split. For several, use training.mix."
        )


def as_collated(data: Samples, collate_fn: object) -> Samples:
    """Return the view of the data that a collate step asks for, as `VideoClips` does, or else the data itself."""
    view_of = getattr(collate_fn, "view_of", None)
    return view_of(data) if view_of else data
