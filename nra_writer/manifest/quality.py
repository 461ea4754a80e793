"""The keys of a manifest's `quality` section."""

from typing import Annotated, Literal

from msgspec import Meta

from nra_reader.errors import UsageError
from nra_writer.manifest.base import Section


class QualitySettings(Section, frozen=True):
    """Near-duplicates, leaks between splits and the report."""

    fingerprints: Annotated[bool, Meta(description="Keep a fingerprint of each image that is decoded.")] = True
    leaks: Annotated[
        Literal["keep", "fail", "drop"],
        Meta(description="When splits share a sample: `keep` and count it, `fail`, or `drop` it from `train_split`."),
    ] = "keep"
    near_duplicates: Annotated[
        Literal["keep", "drop"],
        Meta(description="`drop` leaves one image of each group of copies, a held-out one if the group has any."),
    ] = "keep"
    train_split: Annotated[str, Meta(description="The split that gives way when samples are dropped.")] = "train"
    report: Annotated[
        Literal["none", "write", "publish"],
        Meta(description="`write` an HTML report in the work folder, or `publish` it too. It shows samples in clear."),
    ] = "none"
    thorough: Annotated[
        bool,
        Meta(description="Also look for cropped, bordered and overlaid images and for edited text, in a first pass."),
    ] = False

    def __post_init__(self) -> None:
        if self.near_duplicates == "drop" and not self.fingerprints:
            raise UsageError("`near_duplicates: drop` finds nothing with `fingerprints: false`. Remove one of them.")
