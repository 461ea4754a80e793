"""Progress reports, by which long work tells its caller how far it is."""

from collections.abc import Callable

from msgspec import Struct

from nra_reader.units import format_duration, format_size


class Progress(Struct, frozen=True):
    """One progress report. `total_bytes` is 0 where the total is not known."""

    stage: str
    done_bytes: int
    total_bytes: int
    # Bytes a second in this run, so work that an earlier run finished does not count.
    rate: float
    detail: str = ""

    @property
    def fraction(self) -> float:
        return min(1.0, self.done_bytes / self.total_bytes) if self.total_bytes else 0.0

    def __str__(self) -> str:
        """Return a line such as `verifying 40%, 1.2 GB/s, 3.0 s left`."""
        total_is_unknown = self.done_bytes and not self.total_bytes
        done = format_size(self.done_bytes) if total_is_unknown else f"{self.fraction:.0%}"
        parts = [f"{self.stage} {done}", self.detail]
        if self.rate > 0:
            parts.append(f"{format_size(self.rate)}/s")
            if self.total_bytes > self.done_bytes:
                seconds_left = (self.total_bytes - self.done_bytes) / self.rate
                parts.append(f"{format_duration(seconds_left)} left")
        return ", ".join(filter(None, parts))


OnProgress = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    """Do nothing. This is the default for an `on_progress` argument."""
