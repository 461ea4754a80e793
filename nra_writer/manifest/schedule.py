from typing import Annotated

from msgspec import Meta

from nra_writer.manifest.base import Section


class Schedule(Section, frozen=True):
    """When `serve` runs it."""

    cron: Annotated[str, Meta(description="Five cron fields.")]
    timezone: Annotated[str, Meta(description="An IANA time zone.")] = "UTC"
    active: Annotated[bool, Meta(description="When false, it stays paused even once a target is set.")] = True
