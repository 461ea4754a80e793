"""The keys of a manifest's `publish` section."""

from typing import Annotated

from msgspec import Meta

from nra_reader.errors import UsageError
from nra_reader.units import parse_duration
from nra_writer.manifest.base import Section

DEFAULT_KEEP = "14d"
_LONGEST_KEEP = "36500d"


class PublishSettings(Section, frozen=True):
    """Where the archive goes."""

    to: Annotated[str | None, Meta(description="A folder, hf://datasets/ORG/REPO or s3://BUCKET/PATH.")] = None
    public: Annotated[bool, Meta(description="Allow a repo or a bucket that anyone can read.")] = False
    replace: Annotated[
        bool,
        Meta(description="Replace an archive even with one of another key or source, or over a tenth fewer samples."),
    ] = False
    keep: Annotated[
        float | str,
        Meta(description="How long a replaced version stays for its readers, such as `36h`. A number is days."),
    ] = DEFAULT_KEEP

    def __post_init__(self) -> None:
        if parse_duration(self.keep) > parse_duration(_LONGEST_KEEP):
            raise UsageError(f"`publish.keep` takes up to {_LONGEST_KEEP}. To keep a version for good, release it.")
