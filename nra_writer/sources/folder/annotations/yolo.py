"""YOLO's labels: a line for each object, with its class's number and then shares of the picture's width and height."""

from collections.abc import Sequence
from functools import partial

from nra_reader.media.picture_shape import Size
from nra_writer.sources.folder.annotations.shapes import Annotation, DrawnObject, box_around, numbers_of

# A share may pass 0 or 1 a little, where an object reaches over the picture's edge. A count of pixels passes it far.
_LARGEST_SHARE = 2
_VISIBLE = 2


def parse(text: str, keypoint_shape: Sequence[int] | None) -> Annotation:
    """Return the objects of a file of labels. `keypoint_shape` is data.yaml's `kpt_shape`, for a set of poses."""
    objects = []
    for line in text.splitlines():
        cells = line.partition("#")[0].replace(",", " ").split()
        if cells:
            objects.append(_object_of(numbers_of(cells, "a line"), keypoint_shape))
    return Annotation(objects, is_relative=True)


def _object_of(numbers: list[float], keypoint_shape: Sequence[int] | None) -> DrawnObject:
    """Return the object of one line: a box with any keypoints or a score after it, or the corners of a polygon."""
    class_number, *shares = numbers
    if class_number < 0 or not class_number.is_integer() or len(shares) < 4:
        raise ValueError("a line is not a class's number and at least four coordinates")
    category = str(int(class_number))
    is_polygon = not keypoint_shape and len(shares) >= 6 and len(shares) % 2 == 0
    coordinates = shares if is_polygon else shares[:4]
    if max(map(abs, coordinates)) > _LARGEST_SHARE:
        raise ValueError("a line has coordinates in pixels, where YOLO has shares from 0 to 1")
    if is_polygon:
        return DrawnObject(category, box_around(shares), partial(_mask, shares))

    x, y, width, height = coordinates
    drawn = DrawnObject(category, box_around([x - width / 2, y - height / 2, x + width / 2, y + height / 2]))
    rest = shares[4:]
    if not keypoint_shape and len(rest) <= 1:
        return drawn
    if not keypoint_shape or len(rest) != keypoint_shape[0] * keypoint_shape[1]:
        raise ValueError(f"a line has {len(rest)} numbers after its box, which source.objects.keypoints does not fit")
    count, numbers_a_point = keypoint_shape
    for number in range(count):
        x, y, *stated_visibility = rest[number * numbers_a_point : (number + 1) * numbers_a_point]
        # Without a visibility, a point that was not marked is written as zeros or as negative numbers.
        implied_visibility = _VISIBLE if min(x, y) >= 0 and max(x, y) > 0 else 0
        drawn.keypoints[number] = (x, y, stated_visibility[0] if stated_visibility else implied_visibility)
    return drawn


def _mask(shares: list[float], size: Size) -> list[int]:
    from nra_writer.sources.folder.annotations.polygons import fill

    return fill([[share * size[position % 2] for position, share in enumerate(shares)]], size)
