"""Applying one of torchvision's v2 transforms to a whole sample, so that what is drawn on its picture stays true."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from nra_reader.errors import UsageError
from nra_reader.field_types import objects
from nra_reader.field_types.maps import map_type_named
from nra_reader.field_types.pictures import for_torchvision

_FLIPS = (v2.RandomHorizontalFlip, v2.RandomVerticalFlip)
# These move a map without changing what its values mean.
_SHIFTS = (v2.RandomCrop, v2.CenterCrop, v2.Pad, v2.RandomIoUCrop, v2.RandomZoomOut)


def transformed_by_v2(sample: Any, transform: Any) -> Any:
    """Return the sample after the transform, with every member of its objects still in step with their boxes."""
    if not isinstance(sample, Mapping):
        return transform(sample)
    steps = list(_all_steps(transform))
    _require_offsets_stay_true(sample, steps)
    converted = for_torchvision(sample)
    if not objects.are_objects(objects.FIELD, converted.get(objects.FIELD)):
        return transform(converted)
    if any(isinstance(step, _FLIPS) for step in steps):
        _leave_out_sided_keypoints(converted[objects.FIELD])
    result = _applied(transform, converted)
    if isinstance(result, dict) and objects.are_objects(objects.FIELD, result.get(objects.FIELD)):
        result[objects.FIELD] = objects.with_keypoints_joined(result[objects.FIELD])
    return result


def _applied(transform: Any, sample: Any) -> Any:
    """Apply a transform, or each step of a Compose in turn. A step that removes boxes is told what goes with them."""
    if type(transform) is v2.Compose:
        for step in transform.transforms:
            sample = _applied(step, sample)
        return sample
    if type(transform) is v2.SanitizeBoundingBoxes and isinstance(sample, dict) and objects.FIELD in sample:
        sanitize = v2.SanitizeBoundingBoxes(transform.min_size, transform.min_area, _members_of_each_object)
        before = sample[objects.FIELD]
        after = sanitize(before)
        if objects.VISIBILITY in after:
            after["keypoints"] = tv_tensors.wrap(after["keypoints"], like=before["keypoints"])
        return sample | {objects.FIELD: after}
    return transform(sample)


def _members_of_each_object(target: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that have a row for each box, other than the boxes and masks, which torchvision knows."""
    count = len(target["boxes"])
    others = (values for member, values in target.items() if member not in ("boxes", "masks", "image_id"))
    return [values for values in others if isinstance(values, torch.Tensor) and values.shape[:1] == (count,)]


def _all_steps(transform: Any) -> Iterator[Any]:
    """Yield a transform and every transform inside it."""
    yield transform
    for step in getattr(transform, "transforms", ()):
        yield from _all_steps(step)


def _leave_out_sided_keypoints(target: dict[str, Any]) -> None:
    """Remove the keypoints of objects that have several, since a flip would leave each left one on the right."""
    keypoints = target.get("keypoints")
    if keypoints is not None and keypoints.shape[1] > 1:
        warnings.warn(
            "The transform flips, which would swap left and right keypoints, so `keypoints` is left out of `objects`.",
            stacklevel=2,
        )
        del target["keypoints"]
        target.pop(objects.VISIBILITY, None)


def _require_offsets_stay_true(sample: Mapping[str, Any], steps: list[Any]) -> None:
    """Raise if the steps would scale, flip or turn a map of flow or disparity, whose values they leave as they are."""
    geometry = v2.Resize.__module__
    culprit = next(
        (step for step in steps if type(step).__module__ == geometry and not isinstance(step, _SHIFTS)), None
    )
    if culprit is None:
        return
    for field, value in sample.items():
        kind = map_type_named(str(field))
        if kind and kind.changed_values_topic and value is not None:
            raise UsageError(
                f'{type(culprit).__name__} would move "{field}" and not change its values, which count pixels. Resize '
                "with `Collate(size=...)`, or leave the field out with `fields`."
            )
