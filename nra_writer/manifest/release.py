"""The keys of a release's manifest."""

from typing import Annotated

from msgspec import Meta, field

from nra_writer.manifest.base import Name, Section


class ReleaseMember(Section, frozen=True):
    """One dataset of a release."""

    manifest: Annotated[str, Meta(min_length=1, description="A manifest's name, or its path from this file.")]
    plain_copy: Annotated[bool, Meta(description="Also publish it without encryption, for anyone to read.")] = False


class ReleaseDestination(Section, frozen=True):
    """Where the release goes. Each dataset's own manifest says whether it may go to a public repo."""

    to: Annotated[str | None, Meta(description="A folder, or hf://datasets/ORG/REPO.")] = None


class Release(Section, frozen=True):
    """Archives that are published together, under one tag."""

    name: Annotated[Name, Meta(description="Names the release, its work folder and its deployment.")]
    archives: Annotated[list[ReleaseMember], Meta(min_length=1)]
    description: Annotated[str, Meta(description="A line for the card.")] = ""
    publish: ReleaseDestination = field(default_factory=ReleaseDestination)
