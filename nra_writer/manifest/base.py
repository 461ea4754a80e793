"""The base class of a manifest's sections, and the rule for names."""

from typing import Annotated

from msgspec import Meta, Struct

# Names become file names, deployment names and folders on the Hub.
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*\Z", max_length=100)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A part of a manifest. `__post_init__` may raise ValueError or UsageError; the loader adds the file and key."""
