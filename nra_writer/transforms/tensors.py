"""Turns an image and its caption into the tensors that a captioning model trains on."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nra_reader.errors import BadValue
from nra_reader.limits import MAX_PIXELS
from nra_reader.media.image_check import open_image, shape_of_picture
from nra_reader.media.moves import Move
from nra_reader.media.picture_shape import Size
from nra_reader.text import decode_text
from nra_writer.manifest.normalize import TensorSettings
from nra_writer.sample import Blob, Sample
from nra_writer.transforms.base import SampleRules
from nra_writer.transforms.followers import Followers
from nra_writer.transforms.image_changes import viewed
from nra_writer.transforms.tokenizer import load_for_captions

# PyTorch's cross-entropy passes over positions that hold this.
IGNORED_LABEL = -100


class TensorMaker:
    """The step for `normalize.tensors`, which replaces a sample's image and caption with a model's input tensors."""

    def __init__(self, settings: TensorSettings, rules: SampleRules) -> None:
        self._rules = rules
        self._settings = settings
        self._tokenizer = load_for_captions(
            settings.tokenizer, settings.revision, settings.pad_token, settings.max_length
        )
        self._mean = np.array(settings.mean or 0.5, np.float32)
        self._std = np.array(settings.std or 0.5, np.float32)

    def __call__(self, sample: Sample) -> list[str]:
        """Replace the sample's image and caption with pixel values, token ids, labels and an attention mask, in place.

        Whatever is drawn on the image is moved with it. Return the topics of notices, such as of a cut caption.
        Raise BadValue if either field is missing or unusable.
        """
        settings = self._settings
        fields = sample.fields
        image = fields.get(settings.image)
        caption = fields.get(settings.caption)
        if isinstance(caption, Blob) and caption.kind == "text":
            caption = decode_text(caption.read())
        if not isinstance(image, Blob) or image.kind != "image":
            raise _lacking(sample, "image", settings.image)
        if not isinstance(caption, str):
            raise _lacking(sample, "caption", settings.caption)
        try:
            caption.encode()
        except UnicodeEncodeError:
            raise BadValue("its caption is not valid Unicode") from None
        encoded = self._tokenizer.encode(caption)
        ids = np.array(encoded.ids, np.int64)
        mask = np.array(encoded.attention_mask, np.int64)
        tensors = {
            "pixel_values": self._pixels(image),
            "input_captions": ids,
            "labels": np.where(mask == 1, ids, IGNORED_LABEL),
            "attention_masks": mask,
            "NOCUDA_total_tokens": int(mask.sum()),
        }
        shape = shape_of_picture(image.content)
        topics = Followers(sample, image, shape, self._rules).move_with_picture(self._move(shape.upright))
        other_fields = {name: value for name, value in fields.items() if name not in (settings.image, settings.caption)}
        clashes = sorted(tensors.keys() & other_fields.keys())
        if clashes:
            raise BadValue(f'it has a field "{clashes[0]}" already: change that name with source.rename')
        sample.fields = tensors | other_fields
        if encoded.was_cut:
            topics.append("a caption cut to normalize.tensors.max_length")
        return topics

    def _move(self, picture_size: Size) -> Move:
        """Return the move that `_pixels` makes of an upright picture of this size."""
        side = self._settings.size
        if self._settings.fit == "stretch":
            return Move(picture_size, Size(side, side))
        scaled, left, top = self._scaled_and_cropped(picture_size)
        share_x = picture_size.width / scaled.width
        share_y = picture_size.height / scaled.height
        crop = (left * share_x, top * share_y, (left + side) * share_x, (top + side) * share_y)
        return Move(picture_size, Size(side, side), crop=crop)

    def _scaled_and_cropped(self, picture_size: Size) -> tuple[Size, int, int]:
        """Return the size at which a picture just covers the square, and the left and top of the square in it."""
        side = self._settings.size
        scaled = Size(*(int(side * length / min(picture_size)) for length in picture_size))
        return scaled, (scaled.width - side) // 2, (scaled.height - side) // 2

    def _pixels(self, blob: Blob) -> NDArray[np.float32]:
        """Return an image as floats of shape (3, size, size): stretched or cropped to a square, and normalized."""
        size = self._settings.size
        resample = Image.Resampling[self._settings.resample.upper()]
        with open_image(blob.content) as opened:
            image = viewed(opened, ["RGB"], srgb=False)
        if self._settings.fit == "stretch":
            image = image.resize((size, size), resample)
        else:
            scaled, left, top = self._scaled_and_cropped(Size(*image.size))
            if scaled.width * scaled.height > MAX_PIXELS:
                raise BadValue("its image is too long and thin to scale and crop")
            image = image.resize(scaled, resample).crop((left, top, left + size, top + size))
        values = ((np.asarray(image) / 255).astype(np.float32) - self._mean) / self._std
        return np.ascontiguousarray(values.transpose(2, 0, 1))


def _lacking(sample: Sample, what: str, field: str) -> BadValue:
    """Return the error for a sample whose `field` lacks the image or the caption, as `what` says."""
    return BadValue(
        f'it has no {what} in "{field}" (its fields: {", ".join(sample.fields)}); see normalize.tensors.{what}'
    )
