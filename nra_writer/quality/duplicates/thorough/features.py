"""What the thorough search takes from a sample's bytes. It lasts for one search, so it is no stored format."""

from collections.abc import Callable
from contextlib import suppress

from nra_reader.format.described import Described
from nra_writer.quality.duplicates import identity
from nra_writer.quality.duplicates.sample_stats import Featured
from nra_writer.quality.duplicates.thorough.libraries import require_libraries

# The first byte of a sample's features.
IMAGE = b"I"
TEXT = b"T"
# A stock-written archive calls its text files binary. A larger one is taken for a clip or a model, and is not read.
_LARGEST_UNTYPED = 1 << 20


def wanted_files(sample: Described, *, images: bool = True) -> list[int]:
    """Return the indexes of the sample's files that the thorough search takes features from.

    That is its main image, if it has one and `images` is true. Without a main image it is the identifying files, if
    they are all text or JSON, or are one small binary file, which may be text.
    """
    identifying = identity.identifying_files(sample.files)
    image = identity.main_image(identifying)
    if image:
        wanted = [image] if images else []
    elif all(file.kind in ("text", "json") for file in identifying):
        wanted = identifying
    else:
        may_be_text = (
            len(identifying) == 1 and identifying[0].kind == "binary" and identifying[0].size <= _LARGEST_UNTYPED
        )
        wanted = identifying if may_be_text else []
    return [number for number, file in enumerate(sample.files) if any(file is wanted_file for wanted_file in wanted)]


def with_features(
    sample: Described, read: Callable[[int], bytes], label_field: str | None, *, passages_only: bool = False
) -> Featured:
    """Return the sample with the thorough search's features of its image or text, which are empty if it has too little.

    `read` gives the bytes of a file, by its index in `sample.files`. With `passages_only`, images are passed over, and
    no optional library is needed.
    """
    from nra_reader.errors import BadValue
    from nra_writer.quality.duplicates.thorough.words import text_features

    if not passages_only:
        # A missing library fails at the first sample, and not after a pass over them all.
        require_libraries()
    numbers = wanted_files(sample, images=not passages_only)
    features = b""
    if numbers and sample.files[numbers[0]].kind == "image":
        from nra_writer.quality.duplicates.thorough.keypoints import image_features

        # An image that does not decode has no fingerprint either, and is reported for that.
        with suppress(BadValue):
            keypoints = image_features(read(numbers[0]))
            if keypoints:
                features = IMAGE + keypoints
    elif numbers:
        words = text_features([(sample.files[number], read(number)) for number in numbers], label_field)
        if words:
            features = TEXT + words
    return Featured(sample.key, sample.split, sample.label, sample.files, features)
