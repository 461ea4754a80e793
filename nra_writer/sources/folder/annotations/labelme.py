"""LabelMe's annotations: one JSON file for each picture, with a list of shapes."""

import base64
import io
import math
from functools import partial
from typing import Any, NamedTuple

from nra_reader.media.picture_shape import Size
from nra_writer.sources.folder.annotations.shapes import Annotation, DrawnObject, box_around, numbers_of, stated_size

_BACKGROUND = "_background_"
# LabelMe gives a line this width when it makes a mask of it.
_LINE_PIXELS = 10
_VISIBLE = 2
_FARTHEST_PIXEL = 1_000_000
# The fewest and the most points that each kind of shape has.
_POINT_COUNTS = {
    "polygon": (2, math.inf),
    "rectangle": (2, 4),
    "oriented_rectangle": (4, 4),
    "rotation": (4, 4),
    "circle": (2, 2),
    "line": (2, 2),
    "linestrip": (1, math.inf),
    "point": (1, 1),
    "mask": (2, 2),
}


class _LabelledShape(NamedTuple):
    label: str
    kind: str
    # The points are given as x, y, x, y and so on.
    points: list[float]
    group: str | None
    # A shape of the kind `mask` has a PNG of its box, in base64.
    png: Any


def parse(document: Any) -> Annotation:
    """Return the objects of a JSON file. Shapes with one label and one `group_id` are parts of one object.

    A point is a keypoint, named by its label, of the object with its `group_id`, or else of the smallest around it.
    """
    if not isinstance(document, dict) or not isinstance(document.get("shapes"), list):
        raise ValueError("it has no list of `shapes`")
    shapes = [shape for shape in map(_shape_of, document["shapes"]) if shape.label != _BACKGROUND]
    parts_by_object: dict[object, list[_LabelledShape]] = {}
    for number, shape in enumerate(shapes):
        if shape.kind != "point":
            identity = number if shape.group is None else (shape.label, shape.group)
            parts_by_object.setdefault(identity, []).append(shape)

    annotation = Annotation([], stated_size(document.get("imageWidth"), document.get("imageHeight")))
    by_group: dict[str | None, DrawnObject] = {}
    for parts in parts_by_object.values():
        drawn = DrawnObject(parts[0].label, box_around([number for part in parts for number in _box_of(part)]))
        if len(parts) > 1 or parts[0].kind != "rectangle":
            drawn.draw_mask = partial(_mask, parts)
        annotation.objects.append(drawn)
        if parts[0].group is not None:
            by_group.setdefault(parts[0].group, drawn)
    for point in shapes:
        if point.kind != "point":
            continue
        x, y = point.points
        owner = by_group.get(point.group) or _smallest_around(annotation.objects, x, y)
        if owner is None or point.label in owner.keypoints:
            annotation.notices.append("a LabelMe point that is the keypoint of no object, left out of `objects`")
        else:
            owner.keypoints[point.label] = (x, y, _VISIBLE)
    return annotation


def _shape_of(shape: Any) -> _LabelledShape:
    """Return one item of a file's `shapes`, checked. Files of early versions name no kind, and hold polygons."""
    if not isinstance(shape, dict) or shape.get("label") is None or not isinstance(shape.get("points"), list):
        raise ValueError("a shape lacks its `label` or its `points`")
    kind = str(shape.get("shape_type") or "polygon")
    if kind not in _POINT_COUNTS:
        raise ValueError(f"a shape is of the unknown type {kind!r:.40}")
    pairs = [numbers_of(point, "a shape's point") for point in shape["points"]]
    fewest, most = _POINT_COUNTS[kind]
    if not fewest <= len(pairs) <= most or any(
        len(pair) != 2 or max(map(abs, pair)) > _FARTHEST_PIXEL for pair in pairs
    ):
        raise ValueError(f"a {kind} has points that do not make one")
    group = None if shape.get("group_id") is None else str(shape["group_id"])
    points = [number for pair in pairs for number in pair]
    return _LabelledShape(str(shape["label"]), kind, points, group, shape.get("mask"))


def _box_of(shape: _LabelledShape) -> list[float]:
    if shape.kind == "circle":
        # The two points are the centre and a point on the circle.
        x, y = shape.points[:2]
        radius = math.dist(shape.points[:2], shape.points[2:])
        return [x - radius, y - radius, x + radius, y + radius]
    return box_around(shape.points)


def _smallest_around(objects: list[DrawnObject], x: float, y: float) -> DrawnObject | None:
    around = [drawn for drawn in objects if drawn.box[0] <= x <= drawn.box[2] and drawn.box[1] <= y <= drawn.box[3]]
    return min(around, key=lambda drawn: (drawn.box[2] - drawn.box[0]) * (drawn.box[3] - drawn.box[1]), default=None)


def _mask(parts: list[_LabelledShape], size: Size) -> list[int]:
    """Return the run lengths of an object's shapes. Pillow draws them, outlines included, as it does for LabelMe."""
    import numpy as np
    from PIL import Image, ImageDraw

    from nra_reader.media.run_lengths import encode_mask

    mask = Image.new("1", size)
    draw = ImageDraw.Draw(mask)
    for part in parts:
        if part.kind == "rectangle":
            draw.rectangle(_box_of(part), fill=1, outline=1)
        elif part.kind == "circle":
            draw.ellipse(_box_of(part), fill=1, outline=1)
        elif part.kind in ("line", "linestrip"):
            draw.line(part.points, fill=1, width=_LINE_PIXELS)
        elif part.kind == "mask":
            left, top, _, _ = _box_of(part)
            mask.paste(1, (int(left), int(top)), _bitmap_of(part))
        else:
            draw.polygon(part.points, fill=1, outline=1)
    return encode_mask(np.asarray(mask))


def _bitmap_of(shape: _LabelledShape) -> Any:
    """Return the PNG that a shape of the kind `mask` carries, as an image of one bit."""
    from PIL import Image

    from nra_reader.media.opening import our_limits

    try:
        with our_limits, Image.open(io.BytesIO(base64.b64decode(shape.png)), formats=["PNG"]) as image:
            return image.convert("L").point(lambda level: 255 if level else 0, "1")
    except (OSError, TypeError, SyntaxError, Image.DecompressionBombError):
        raise ValueError("a shape's `mask` is no PNG") from None
