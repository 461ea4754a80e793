"""The limit on how deeply a value's lists and dicts may nest."""

from typing import Any

from nra_reader.limits import MAX_NESTING


def nests_too_deeply(value: Any) -> bool:
    """Return whether a value's lists, tuples and dicts nest more than MAX_NESTING deep.

    The value is walked one level at a time, since recursion would overflow on the very values that this looks for.
    """
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return False
        level = []
        for container in containers:
            items = container.values() if isinstance(container, dict) else container
            level.extend(items)
    return True
