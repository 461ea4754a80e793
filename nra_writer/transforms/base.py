"""What the steps that check and convert samples share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from nra_reader.errors import BadValue
from nra_reader.field_types.base import Feature
from nra_reader.media.picture_shape import DrawnOn
from nra_writer.sample import Blob, Sample


class SampleRules(NamedTuple):
    """What the source says of its samples, beyond their values."""

    # The features that the listing declares, by field.
    features: Mapping[str, Feature] = {}
    # Which way up a mask is drawn on a photo that EXIF turns, where its size does not tell.
    drawn_on: DrawnOn | None = None


@contextmanager
def blaming(file: Blob) -> Iterator[None]:
    """Put the file's id in front of the reason of any BadValue that is raised in the block."""
    try:
        yield
    except BadValue as error:
        raise BadValue(f"{file.id}: {error}") from None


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
