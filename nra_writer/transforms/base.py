"""What the steps that check and convert files share."""

import io
from collections.abc import Callable
from typing import BinaryIO

from nra_writer.sample import Blob, Sample

# A normalizer checks one file of a sample and changes it in place. It returns a notice's topic, or None.
Normalizer = Callable[[Blob, Sample], str | None]


class BadSample(Exception):
    """Raised by a step to reject the sample. The message is the reason that is recorded."""


def opened(blob: Blob) -> BinaryIO:
    """Open a Blob's content for reading, whether it is in memory or in a file."""
    return io.BytesIO(blob.content) if isinstance(blob.content, bytes) else blob.content.open("rb")


def replace_content(blob: Blob, sample: Sample, content: bytes, extensions: tuple[str, ...]) -> None:
    """Give a converted file its new bytes, and an id that ends in one of its new format's extensions."""
    blob.content = content
    stem, _, extension = blob.id.rpartition(".")
    if extension.lower() in extensions:
        return
    renamed = f"{stem}.{extensions[0]}"
    is_taken = any(isinstance(other, Blob) and other.id == renamed for other in sample.fields.values())
    # A sample's key keeps its extension when a neighbour has the same stem, and that neighbour may have the new id.
    key_has_extension = len(stem) < len(sample.key)
    blob.id = f"{blob.id}.{extensions[0]}" if is_taken or key_has_extension else renamed
