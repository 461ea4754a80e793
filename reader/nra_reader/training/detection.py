"""A batch's objects, as the targets that torchvision's detectors and v2 transforms take."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch

from nra_reader.errors import BadValue, UsageError
from nra_reader.field_types import objects
from nra_reader.field_types.base import DecodeOptions
from nra_reader.field_types.maps import picture_field_among
from nra_reader.media.moves import Move
from nra_reader.media.picture_shape import Size
from nra_reader.training import pixels
from nra_reader.training.tensors import is_array, tensor_of_array

HAS_TORCHVISION = find_spec("torchvision") is not None


def picture_in(fields: Mapping[Any, Any]) -> Any:
    """Return a sample's picture, as a decoded image or as a tensor that a transform has made of it, or else None."""
    pictures = {
        field: value for field, value in fields.items() if pixels.is_image(value) or is_image_tensor(field, value)
    }
    field = picture_field_among(pictures)
    return None if field is None else pictures[field]


def is_image_tensor(field: Any, value: Any) -> bool:
    """Return whether a value is a tensor of (channel, height, width) that is torchvision's Image, or in `image`."""
    return isinstance(value, torch.Tensor) and value.ndim == 3 and (field == "image" or type(value).__name__ == "Image")


def size_of_picture(picture: Any) -> Size:
    height, width = picture.shape[1:] if isinstance(picture, torch.Tensor) else pixels.size_of(picture)
    return Size(width, height)


def target_of(value: Any, move: Move | None, picture_size: Size | None) -> dict[str, Any] | None:
    """Return one picture's objects as tensors, after any `move`, without the boxes that have no area.

    `picture_size` is the size after the move, or None if the sample has no decoded picture.
    """
    if value is None:
        return None
    value = objects.with_keypoints_joined(value)
    arrays = {member: item.numpy() if isinstance(item, torch.Tensor) else item for member, item in value.items()}
    _require_members_in_step(arrays)
    if not (is_array(arrays["boxes"]) and is_array(arrays["labels"])):
        try:
            arrays = objects.TYPE.check(arrays, {})
        except BadValue as error:
            raise UsageError(f"A sample cannot be collated: {error}.") from None
    target = objects.Objects(arrays)
    if move:
        target = objects.TYPE.moved(target, move, {})
    target = objects.TYPE.decode(objects.without_empty_boxes(target), DecodeOptions())
    if HAS_TORCHVISION and picture_size:
        return objects.TYPE.as_target(target, picture_size)
    return {member: tensor_of_array(item) if is_array(item) else item for member, item in target.items()}


def _require_members_in_step(arrays: Mapping[str, Any]) -> None:
    """Raise if a transform has removed some boxes, and has left those objects in another member."""
    count = len(arrays["boxes"])
    for member in ("labels", "masks", "keypoints", "crowd", "difficult"):
        values = arrays.get(member)
        if values is not None and is_array(values) and len(values) != count:
            raise UsageError(
                f"A sample's objects have {count} boxes and {len(values)} {member}. A transform that removes an object "
                "must remove it from every member."
            )
