"""Reading a paged list from Prefect's server."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def all_pages(read: Callable[..., list[T]], **query: Any) -> list[T]:
    """Return everything that a query finds. The server gives a page at a time, of a size that its settings choose."""
    items: list[T] = []
    while page := read(offset=len(items), **query):
        items += page
    return items
