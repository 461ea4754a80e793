"""The keys of a release's manifest."""

from typing import Annotated

from msgspec import Meta, field

from nra_writer.manifest.base import Name, Section
from nra_writer.manifest.schedule import Schedule

# The address becomes part of a command on the card, so it holds no password, quote or space.
GitUrl = Annotated[str, Meta(pattern=r"^https://[A-Za-z0-9.:-]+/[A-Za-z0-9._/@-]+\Z", max_length=300)]


class ReleaseMember(Section, frozen=True):
    """One dataset of a release."""

    manifest: Annotated[str, Meta(min_length=1, description="A manifest's name, or its path from this file.")]
    plain_copy: Annotated[bool, Meta(description="Also publish it without encryption, for anyone to read.")] = False
    public: Annotated[bool, Meta(description="Allow a public repo, as `publish.public` in its manifest does.")] = False


class ReleaseDestination(Section, frozen=True):
    """Where the release goes."""

    to: Annotated[str | None, Meta(description="A folder, hf://datasets/ORG/REPO or s3://BUCKET/PATH.")] = None


class Release(Section, frozen=True):
    """Archives that are published together, under one tag."""

    name: Annotated[Name, Meta(description="Names the release, its work folder and its deployment.")]
    archives: Annotated[list[ReleaseMember], Meta(min_length=1)]
    description: Annotated[str, Meta(description="A line for the card.")] = ""
    publish: ReleaseDestination = field(default_factory=ReleaseDestination)
    schedule: Schedule | None = None
    reader_url: Annotated[
        GitUrl | None, Meta(description="The https:// git address of nra-pipeline, for the card's install command.")
    ] = None
