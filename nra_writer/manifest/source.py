from typing import Annotated

from msgspec import Meta

from nra_writer.manifest.base import Section


class SourceSettings(Section, frozen=True):
    """Where the samples come from."""

    path: Annotated[
        str | list[str], Meta(description="A folder, a file, a glob or brace pattern, a URL or an hf:// address.")
    ] = ""
    kind: Annotated[str | None, Meta(description="Detected when left out.")] = None
    revision: Annotated[str | None, Meta(description="A branch, tag or commit on the Hub.")] = None
    salvage: Annotated[bool, Meta(description="Keep what comes before the damage in a damaged shard.")] = False
