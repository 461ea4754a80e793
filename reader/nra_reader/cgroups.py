"""The limit on CPU time that Linux's control groups set, as in a container, a systemd unit or a batch job."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


@cache
def cpu_limit() -> float | None:
    """Return how many cores' worth of time this process may use, or None if no group limits it."""
    try:
        memberships = MEMBERSHIPS.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return None
    limits: list[float] = []
    for membership in memberships:
        # A line is ID:CONTROLLERS:GROUP. Version 2 of control groups names no controllers.
        controllers, _, group = membership.partition(":")[2].partition(":")
        if not controllers:
            limits += _limits(MOUNT, group, _quota_in_version_2)
        elif "cpu" in controllers.split(","):
            limits += _limits(MOUNT / "cpu", group, _quota_in_version_1)
    return min(limits, default=None)


def _limits(top: Path, group: str, read_quota: Callable[[Path], list[str]]) -> Iterator[float]:
    """Yield the limits of a group and of the groups above it, since each of them binds the process.

    A container may have its own group mounted as `top`, while `group` is the host's name for it.
    """
    path = PurePosixPath(group.lstrip("/"))
    for level in (path, *path.parents):
        # A group with no limit has no such file, or "max" or -1 as its quota.
        with suppress(OSError, ValueError):
            quota, period = map(int, read_quota(top / level))
            if quota > 0 and period > 0:
                yield quota / period


def _quota_in_version_2(folder: Path) -> list[str]:
    """Return a group's CPU quota and its period, as text."""
    return (folder / "cpu.max").read_text().split()


def _quota_in_version_1(folder: Path) -> list[str]:
    """Return a group's CPU quota and its period, as text."""
    return [(folder / name).read_text() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
