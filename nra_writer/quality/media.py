"""What the report takes from an image's or a clip's bytes: the facts that the archive lacks."""

from typing import Any

from nra_reader.media.image_check import DRAFT_SIZE, open_image
from nra_reader.media.orientation import orientation
from nra_writer.quality.duplicates.fingerprint import fingerprint


def image_facts(content: bytes) -> dict[str, Any]:
    """Decode an image, and return its format, its width and height when upright, and its fingerprint."""
    with open_image(content) as image:
        # The size is read first, because `draft` makes a JPEG decode at a smaller one.
        width, height = image.size
        image.draft(None, DRAFT_SIZE)
        image.load()
        lies_on_its_side = orientation(image) > 4
        if lies_on_its_side:
            width, height = height, width
        return {"format": image.format, "width": width, "height": height, "fingerprint": fingerprint(image)}


def audio_facts(content: bytes) -> dict[str, Any]:
    """Return a clip's format, its sample rate and its duration in seconds. Raise BadValue if it is damaged."""
    from nra_reader.media.clips import check_clip

    facts = check_clip(content, decode=False)
    return {name: facts[name] for name in ("format", "rate", "duration")}
