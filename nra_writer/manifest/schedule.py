"""The keys of a manifest's `schedule` section."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta

from nra_reader.errors import UsageError
from nra_writer.manifest.base import Section

_SHORTHANDS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}


class Schedule(Section, frozen=True):
    """When `serve` or a work pool runs it."""

    cron: Annotated[str, Meta(description="Five cron fields, or @hourly, @daily, @weekly or @monthly.")]
    timezone: Annotated[str, Meta(description="An IANA time zone.")] = "UTC"
    active: Annotated[bool, Meta(description="When false, it stays paused even once a target is set.")] = True

    def __post_init__(self) -> None:
        """Raise UsageError unless `cron` is a valid line of five fields and `timezone` is a known zone."""
        from zoneinfo import ZoneInfo

        from cronsim import CronSim, CronSimError

        try:
            if len(self.fields.split()) != 5:
                raise CronSimError("It takes five fields")
            CronSim(self.fields, datetime.now())
        except CronSimError as error:
            raise UsageError(
                f"{self.cron!r} is not a cron line. {error}. "
                'Give the minute, hour, day, month and weekday, such as "30 3 * * 1" for Mondays at 03:30.'
            ) from None
        try:
            ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise UsageError(f"{self.timezone!r} is not a time zone. Name one such as UTC or Europe/Zurich.") from None

    @property
    def fields(self) -> str:
        """The cron line as five fields with single spaces. A shorthand such as @daily is spelt out."""
        line = " ".join(self.cron.split())
        return _SHORTHANDS.get(line.lower(), line)
