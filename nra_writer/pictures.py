"""A sample's picture: the image on which its objects, its masks and its maps of depth or flow are drawn."""

from nra_reader.errors import UsageError
from nra_reader.field_types.maps import picture_field_among
from nra_writer.sample import Blob, Sample


def picture_of(sample: Sample) -> Blob | None:
    """Return the file of the sample's picture, or None if the sample has no image other than masks and maps."""
    images = [name for name, value in sample.fields.items() if type(value) is Blob and value.kind == "image"]
    field = picture_field_among(images)
    picture: Blob | None = None if field is None else sample.fields[field]
    return picture


def undecided_turn(picture: Blob, field: str) -> UsageError:
    """Return the refusal for a photo that EXIF turns, when nothing tells which way up its `field` was drawn."""
    return UsageError(
        f'{picture.id} is turned by its EXIF, and no size tells which way up its "{field}" was drawn. Set '
        "source.drawn_on to upright if the tool showed the photos as a viewer does, or to stored if it ignored EXIF.",
        settings=["drawn_on"],
    )
