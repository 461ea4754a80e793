"""The objects in a picture, in torchvision's form.

| Member | Holds |
| `boxes` | float32 of (N, 4): left, top, right and bottom, in pixels of the upright picture |
| `labels` | int64 of (N,): numbers into the field's `names` |
| `masks` | uint8 of (N, height, width) once decoded. Stored, it has a `size` and each object's run-length `counts` |
| `keypoints` | float32 of (N, K, 3): x, y and a visibility, which is 0 for a point that was not marked |

Any other member is kept. If it has a value for each object, as `crowd` has, it loses those of removed objects.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nra_reader.errors import BadValue
from nra_reader.field_types.base import DecodeOptions, Feature, FieldType, Preview, with_new_numbers
from nra_reader.format.values import is_array
from nra_reader.limits import MAX_MEMBER_BYTES
from nra_reader.media.picture_shape import Size

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from nra_reader.media.moves import Move
    from nra_reader.media.overlays import Canvas

FIELD = "objects"
# torchvision's detectors take class 0 for the background, so no object has it.
BACKGROUND = "__background__"
# torchvision's KeyPoints have only an x and a y, so while v2 transforms move them their visibility is this member.
VISIBILITY = "keypoint_visibility"


class Objects(dict[str, Any]):
    """The objects in one picture. The class tells `Collate` what this dict is, and names the type in the index."""


def are_objects(field: object, value: Any) -> bool:
    """Return whether a value is a picture's objects: by its class, or as a dict of boxes and labels in `objects`."""
    if isinstance(value, Objects):
        return True
    return field == FIELD and isinstance(value, Mapping) and "boxes" in value and "labels" in value


class ObjectsType(FieldType):
    is_loaded = True
    follows_picture = True
    has_optional_members = True

    def check(self, value: Any, feature: Feature) -> Objects:
        """Return the objects with each member as an array of its type, and the masks as run lengths."""
        if not are_objects(FIELD, value):
            raise BadValue("its objects are no dict of `boxes` and `labels`")
        try:
            # A table has None for a member that only other rows' objects have.
            objects = Objects({member: values for member, values in value.items() if values is not None})
            objects["boxes"] = _checked_boxes(value["boxes"])
            objects["labels"] = _checked_labels(value["labels"], feature.get("names"))
            count = len(objects["boxes"])
            lengths = {"labels": len(objects["labels"])}
            if value.get("masks") is not None:
                objects["masks"] = _stored_masks(value["masks"])
                lengths["masks"] = len(objects["masks"]["counts"])
            if value.get("keypoints") is not None:
                objects["keypoints"] = _checked_keypoints(value["keypoints"], feature.get("keypoints", 0))
                lengths["keypoints"] = len(objects["keypoints"])
            for flag in ("crowd", "difficult"):
                if value.get(flag) is not None:
                    objects[flag] = _array(value[flag], "bool").reshape(-1)
                    lengths[flag] = len(objects[flag])
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise BadValue(f"its objects are malformed: {error}") from None
        for member, length in lengths.items():
            if length != count:
                raise BadValue(f"its objects have {count} boxes and {length} {member}")
        return objects

    def load(self, value: Any) -> Objects:
        return Objects(value)

    def decode(self, value: Any, options: DecodeOptions) -> Objects:
        """Return the objects with their masks as one array."""
        objects = Objects(value)
        if isinstance(objects.get("masks"), Mapping):
            objects["masks"] = _decoded_masks(objects["masks"])
        return objects

    def moved(self, value: Any, move: "Move", feature: Feature) -> Objects:
        """Move the boxes, masks and keypoints. After a crop, boxes end at its edges, and objects outside it go."""
        import numpy as np

        objects = Objects(value)
        corners = move.points(np.asarray(value["boxes"]).reshape(-1, 2, 2))
        boxes = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
        if move.crop:
            boxes = boxes.clip(0, [*move.target, *move.target])
        objects["boxes"] = boxes.astype(np.float32)
        if value.get("masks") is not None:
            objects["masks"] = _moved_masks(value["masks"], move)
        if value.get("keypoints") is not None:
            objects["keypoints"] = _moved_keypoints(np.asarray(value["keypoints"]), move)
        if value.get("area") is not None:
            scale_x, scale_y = move.scale
            objects["area"] = np.asarray(value["area"], np.float32) * np.float32(scale_x * scale_y)
        return without_empty_boxes(objects) if move.crop else objects

    def renumbered(self, value: Any, new_numbers: Sequence[int]) -> Any:
        if value is None:
            return None
        return Objects(value, labels=with_new_numbers(value["labels"], new_numbers))

    def class_names_by_member(self, feature: Feature) -> dict[str, list[str]]:
        return {"labels": feature["names"]} if "names" in feature else {}

    def for_torchvision(self, value: Any, picture_size: Size) -> dict[str, Any]:
        """Return the members as tensors, with the boxes, masks and keypoints in the classes that v2 transforms move."""
        from torchvision import tv_tensors

        objects = self.as_target(value, picture_size)
        keypoints = objects.get("keypoints")
        if keypoints is not None:
            canvas_size = (picture_size.height, picture_size.width)
            objects["keypoints"] = tv_tensors.KeyPoints(keypoints[..., :2], canvas_size=canvas_size)
            objects[VISIBILITY] = keypoints[..., 2]
        return objects

    def as_target(self, value: Any, picture_size: Size) -> dict[str, Any]:
        """Return the members as a detector takes them: as tensors, with boxes and masks in torchvision's classes."""
        import torch
        from torchvision import tv_tensors

        # A v2 transform looks inside a plain dict, but not inside a subclass of one.
        objects = dict(self.decode(value, DecodeOptions()))
        for member, array in objects.items():
            if is_array(array) and array.dtype.kind in "biuf":
                objects[member] = torch.from_numpy(array.copy())
        canvas_size = (picture_size.height, picture_size.width)
        objects["boxes"] = tv_tensors.BoundingBoxes(objects["boxes"], format="XYXY", canvas_size=canvas_size)
        if objects.get("masks") is not None:
            objects["masks"] = tv_tensors.Mask(objects["masks"])
        return objects

    def preview(self, value: Any, feature: Feature) -> Preview:
        counts = Counter(class_names_of(value, feature))
        return Preview(", ".join(f"{count} {name}" for name, count in counts.most_common(8)) or "none")

    def draw(self, value: Any, feature: Feature, canvas: "Canvas") -> None:
        labels = value["labels"].tolist()
        if value.get("masks") is not None:
            for label, mask in zip(labels, value["masks"], strict=True):
                canvas.tint(mask, label)
        for label, name, box in zip(labels, class_names_of(value, feature), value["boxes"].tolist(), strict=True):
            canvas.box(box, label, name)
        if value.get("keypoints") is not None:
            for label, points in zip(labels, value["keypoints"].tolist(), strict=True):
                canvas.dots([(x, y) for x, y, visibility in points if visibility > 0], label)


TYPE = ObjectsType()


def class_names_of(objects: Mapping[str, Any], feature: Feature) -> list[str]:
    """Return the name of each object's class, or its number as text if the classes have no names."""
    names = feature.get("names", ())
    return [str(names[label] if 0 <= label < len(names) else label) for label in objects["labels"].tolist()]


def with_keypoints_joined(target: Mapping[str, Any]) -> dict[str, Any]:
    """Return objects that v2 transforms have moved, with keypoints of (N, K, 3). One off the picture is all zeros."""
    joined = dict(target)
    if VISIBILITY not in joined:
        return joined
    import torch

    height, width = joined["keypoints"].canvas_size
    places = joined["keypoints"].as_subclass(torch.Tensor)
    visibility = joined.pop(VISIBILITY)
    is_marked = (visibility > 0) & ((places >= 0) & (places <= torch.tensor([width, height]))).all(dim=-1)
    joined["keypoints"] = torch.cat([places, visibility[..., None]], dim=-1) * is_marked[..., None]
    return joined


def without_empty_boxes(objects: Objects) -> Objects:
    """Return the objects without those whose box has no width or no height, at which a detector would raise."""
    boxes = objects["boxes"]
    has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
    if has_area.all():
        return objects
    is_kept = has_area.tolist()

    def kept(values: Any) -> Any:
        if isinstance(values, list) and len(values) == len(is_kept):
            return [value for value, keep in zip(values, is_kept, strict=True) if keep]
        if isinstance(values, Mapping) and "counts" in values:
            return {**values, "counts": kept(values["counts"])}
        is_for_each_object = getattr(values, "shape", ())[:1] == (len(is_kept),)
        return values[is_kept] if is_for_each_object else values

    return Objects({member: values if member == "image_id" else kept(values) for member, values in objects.items()})


def _array(values: Any, dtype: str) -> "NDArray[Any]":
    import numpy as np

    return np.asarray(values, dtype)


def _checked_boxes(values: Any) -> "NDArray[Any]":
    import numpy as np

    with np.errstate(over="ignore"):
        boxes = _array(values, "float32")
    if not boxes.size:
        return boxes.reshape(0, 4)
    if boxes.ndim != 2 or boxes.shape[1] != 4 or not np.isfinite(boxes).all():
        raise ValueError("each box must be four finite numbers")
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise ValueError(
            "a box ends before it starts. Give its left, top, right and bottom, and not a width and height"
        )
    return boxes


def _checked_labels(values: Any, names: list[str] | None) -> "NDArray[Any]":
    """Return class numbers as int64. If the classes have `names`, a class may be given by its name."""
    import numpy as np

    labels = values.tolist() if is_array(values) else list(values)
    for position, label in enumerate(labels):
        if names and type(label) is str and label in names:
            labels[position] = names.index(label)
        elif type(label) is str and not names:
            raise ValueError(f"the label {label!r:.60} is no number, and `class_names` lists no classes for the field")
        elif not isinstance(label, int | float) or label % 1 or label < 0 or (names and label >= len(names)):
            classes = f"the {len(names)} classes" if names else "the class numbers"
            raise ValueError(f"the label {label!r:.60} is none of {classes}")
    return np.array(labels, np.int64)


def _checked_keypoints(values: Any, points_an_object: int) -> "NDArray[Any]":
    """Return keypoints as float32 of (N, K, 3). Points that are given without a visibility are all visible."""
    import numpy as np

    keypoints = _array(values, "float32")
    if keypoints.shape == (0,):
        return keypoints.reshape(0, points_an_object, 3)
    if keypoints.ndim != 3 or keypoints.shape[2] not in (2, 3) or not np.isfinite(keypoints).all():
        raise ValueError("each keypoint must be a finite x, y and visibility")
    if keypoints.shape[2] == 2:
        return np.concatenate([keypoints, np.ones_like(keypoints[..., :1])], axis=2)
    return keypoints


def _stored_masks(masks: Any) -> dict[str, Any]:
    """Return masks, which are given as an array or as run lengths, as run lengths."""
    import numpy as np

    from nra_reader.media import run_lengths

    if isinstance(masks, Mapping):
        height, width = map(int, masks["size"])
        counts = [run_lengths.checked_counts(mask_counts, Size(width, height)) for mask_counts in masks["counts"]]
    else:
        array = np.asarray(masks)
        if array.ndim != 3 or ((array != 0) & (array != array.max(initial=1))).any():
            raise ValueError("masks must be an array of (objects, height, width) that holds only 0 and 1")
        _, height, width = array.shape
        counts = [run_lengths.encode_mask(mask) for mask in array]
    return {"size": [height, width], "counts": counts}


def _decoded_masks(stored: Mapping[str, Any]) -> "NDArray[Any]":
    import numpy as np

    from nra_reader.media import run_lengths

    height, width = stored["size"]
    if len(stored["counts"]) * height * width > 2 * MAX_MEMBER_BYTES:
        raise ValueError(f"its masks take more than the limit of {2 * MAX_MEMBER_BYTES:,} bytes")
    size = Size(width, height)
    masks = np.empty((len(stored["counts"]), height, width), np.uint8)
    for mask, counts in zip(masks, stored["counts"], strict=True):
        mask[:] = run_lengths.decode_mask(run_lengths.checked_counts(counts, size), size)
    return masks


def _moved_masks(masks: Any, move: "Move") -> Any:
    """Move masks, and return them in the form in which they came: as an array, or as run lengths."""
    import numpy as np

    from nra_reader.media import run_lengths

    if not isinstance(masks, Mapping):
        by_pixel = np.moveaxis(np.asarray(masks), 0, -1)
        height, width, _ = by_pixel.shape
        return np.ascontiguousarray(np.moveaxis(move.at_resolution(Size(width, height)).pixels(by_pixel), -1, 0))
    height, width = masks["size"]
    move = move.at_resolution(Size(width, height))
    # One mask at a time is decoded, since a large photo may have hundreds.
    moved_masks = (move.pixels(run_lengths.decode_mask(counts, move.source)) for counts in masks["counts"])
    return {"size": [move.target.height, move.target.width], "counts": list(map(run_lengths.encode_mask, moved_masks))}


def _moved_keypoints(keypoints: "NDArray[Any]", move: "Move") -> "NDArray[Any]":
    """Move keypoints. One that is unmarked, or that a crop cuts off, is all zeros."""
    import numpy as np

    places = move.points(keypoints[..., :2])
    is_marked = keypoints[..., 2] > 0
    if move.crop:
        is_marked &= ((places >= 0) & (places <= move.target)).all(axis=-1)
    moved = np.concatenate([places, keypoints[..., 2:]], axis=-1)
    return np.where(is_marked[..., None], moved, 0).astype(np.float32)
