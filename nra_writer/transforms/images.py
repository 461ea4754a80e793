"""Converts a sample's images as the manifest asks, and moves whatever is drawn on its picture along with it."""

from nra_reader.media.image_check import UnknownToPillow, open_image, shape_of_picture
from nra_reader.media.moves import Move
from nra_writer.manifest.normalize import ImageSettings
from nra_writer.pictures import picture_of
from nra_writer.sample import Blob, Sample
from nra_writer.transforms import image_changes
from nra_writer.transforms.base import SampleRules, blaming, replace_content
from nra_writer.transforms.followers import Followers, shrink_lone_map


def convert_images(settings: ImageSettings, sample: Sample, rules: SampleRules) -> list[str]:
    """Replace the bytes of each image that does not meet the settings, and return the topics of any notices."""
    images = {name: value for name, value in sample.fields.items() if type(value) is Blob and value.kind == "image"}
    picture = picture_of(sample)
    topics: list[str] = []
    if picture is None:
        for name, image in images.items():
            with blaming(image):
                topics += shrink_lone_map(sample, name, settings)
        return topics

    with blaming(picture):
        shape = shape_of_picture(picture.content)
    followers = Followers(sample, picture, shape, rules)
    content_before = picture.content
    for name, image in images.items():
        if name not in followers.maps:
            with blaming(image):
                topics += _convert_picture(settings, image, sample)
    if picture.content is content_before:
        topics += followers.fit_stored_picture()
    else:
        move = Move(shape.upright, image_changes.shrunk_size(shape.upright, settings))
        if not move.changes_nothing:
            followers.require_no_unknown_coordinates(settings.unmoved or ())
        topics += followers.move_with_picture(move)
    # A map may have more pixels than its picture.
    for name in followers.maps.keys() & images.keys():
        topics += shrink_lone_map(sample, name, settings)
    return topics


def _convert_picture(settings: ImageSettings, blob: Blob, sample: Sample) -> list[str]:
    """Replace a picture's bytes if it does not meet the settings, and return notices of any frames or bits it loses."""
    try:
        with open_image(blob.content) as image:
            if image_changes.conforms(image, settings):
                return []
            topics = []
            if getattr(image, "is_animated", False):
                topics.append("an image of several frames, of which converting keeps the first")
            if image_changes.has_deep_pixels(image):
                if image_changes.may_keep_depth(image, settings):
                    replace_content(blob, sample, *image_changes.converted_deep(blob.content, settings))
                    return topics
                topics.append("an image of more than 8 bits, which converting scales to 8")
            replace_content(blob, sample, *image_changes.converted(image, settings))
            return topics
    except UnknownToPillow:
        # The shape of the picture was read, so tifffile can decode it.
        if max(shape_of_picture(blob.content).stored) <= (settings.max_side or float("inf")):
            return ["a TIFF of many bands or rare samples, stored unconverted"]
        replace_content(blob, sample, *image_changes.converted_deep(blob.content, settings))
        return []
