from typing import Annotated, Literal

from msgspec import Meta

from nra_writer.manifest.base import Section

Check = Literal["none", "header", "decode"]


class NormalizeSettings(Section, frozen=True):
    """How samples are checked and changed. By default their bytes are kept."""

    check: Annotated[Check, Meta(description="How far each image and clip is read.")] = "decode"
