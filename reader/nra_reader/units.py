"""Sizes and counts as people write them."""

import re

from nra_reader.errors import UsageError

_PREFIXES = ("", "k", "m", "g", "t", "p")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgtp])(i?))?b?")
_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*(s|seconds?|m|min|minutes?|h|hours?|d|days?|w|weeks?|)")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "": 86400, "w": 7 * 86400}


def parse_size(size: int | str) -> int:
    """Return the number of bytes in a size such as `8GB`, `1.5 GiB` or a bare number."""
    if match := _SIZE.fullmatch(str(size).strip().lower()):
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        count = int(float(number) * base ** _PREFIXES.index(prefix or ""))
        if count > 0:
            return count
    raise UsageError(f"{size!r} is not a size. Write one above zero, such as 500MB, 8GB or 2GiB.")


def parse_duration(duration: float | str) -> float:
    """Return the seconds in a duration such as `14d`, `36 hours` or a bare number of days."""
    if match := _DURATION.fullmatch(str(duration).strip().lower()):
        number, unit = match.groups()
        return float(number) * _SECONDS[unit[:1]]
    raise UsageError(f"{duration!r} is not a length of time. Write one such as 14d, 36h or 0.")


def format_size(size: float) -> str:
    """Return a number of bytes as text in decimal units, such as `1.5 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_duration(seconds: float) -> str:
    """Return a duration as text, in the largest unit of which it has at least two."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} s"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 file` or `1,200 files`."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"
