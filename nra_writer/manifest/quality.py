from typing import Annotated

from msgspec import Meta

from nra_writer.manifest.base import Section


class QualitySettings(Section, frozen=True):
    """Near-duplicates, leaks between splits and the report."""

    fingerprints: Annotated[bool, Meta(description="Keep a fingerprint of each image that is decoded.")] = True
