"""Gives each sample its objects, in pixels of its upright picture."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from nra_reader.errors import BadValue
from nra_reader.field_types import objects as objects_type
from nra_reader.field_types.objects import FIELD, Objects
from nra_reader.media.image_check import shape_of_picture
from nra_reader.media.moves import Move
from nra_reader.media.picture_shape import PictureShape, Size
from nra_writer.manifest.source import SourceSettings
from nra_writer.pictures import picture_of, undecided_turn
from nra_writer.sample import Blob, Notice, Record, Reject, Sample
from nra_writer.sources.folder.annotations import parse_file, parse_value
from nra_writer.sources.folder.annotations.classes import ObjectScheme
from nra_writer.sources.folder.annotations.polygons import fill
from nra_writer.sources.folder.annotations.shapes import Annotation, DrawnObject

_FLAGS_OF_FORMAT = {"coco": ("crowd",), "voc": ("difficult",)}
# In Pascal VOC's SegmentationObject, the pixels of the XML file's first object are 1, and so on.
_INSTANCE_MASK_FIELD = "instance_mask"


def with_objects(records: Iterable[Record], encoded_scheme: bytes, settings: SourceSettings) -> Iterator[Record]:
    """Yield the records with `objects` added to each sample that has a picture. A bad annotation rejects its sample."""
    scheme = msgspec.msgpack.decode(encoded_scheme, type=ObjectScheme)
    for record in records:
        picture = picture_of(record) if type(record) is Sample else None
        if picture is None or type(record) is not Sample:
            yield record
            continue
        culprit = picture.id
        try:
            shape = shape_of_picture(picture.content)
            value = record.fields.get(scheme.settings.field)
            culprit = value.id if isinstance(value, Blob) else f"its {scheme.settings.field}"
            annotation = _annotation_of(value, record, scheme)
            record.fields[FIELD] = _upright_objects(annotation, shape, record, picture, scheme, settings)
        except (BadValue, ValueError) as error:
            yield Reject(record.key, f"{culprit}: {error}")
            continue
        for topic in dict.fromkeys(annotation.notices):
            yield Notice(record.key, topic)
        yield record


def _annotation_of(value: Any, sample: Sample, scheme: ObjectScheme) -> Annotation:
    if value is None:
        return Annotation([])
    if not isinstance(value, Blob):
        return parse_value(value, scheme.settings, sample.fields)
    return parse_file(value.read(), scheme.settings)


def _upright_objects(
    annotation: Annotation,
    shape: PictureShape,
    sample: Sample,
    picture: Blob,
    scheme: ObjectScheme,
    settings: SourceSettings,
) -> Objects:
    """Return an annotation's objects, turned as its picture is when it is decoded.

    Raise ValueError if the annotation is of a picture of another size, and UsageError if nothing tells which way up
    it was drawn.
    """
    if not annotation.objects:
        return _objects_on(shape.upright, annotation, sample, scheme)
    drawn_on = shape.drawn_on(annotation.size) or settings.drawn_on
    if drawn_on is None:
        raise undecided_turn(picture, scheme.settings.field)
    canvas = shape.upright if drawn_on == "upright" else shape.stored
    stated = annotation.size or canvas
    if stated != canvas and scheme.settings.other_size is None:
        raise ValueError(
            f"it is of a picture of {stated} pixels, and {picture.id} has {canvas}. "
            "source.objects.other_size says which of the two its coordinates are in"
        )
    if scheme.settings.other_size != "scale":
        stated = canvas
    orientation = 1 if drawn_on == "upright" else shape.orientation
    objects = _objects_on(stated, annotation, sample, scheme)
    move = Move(stated, shape.upright, orientation)
    return objects if move.changes_nothing else objects_type.TYPE.moved(objects, move, {})


def _objects_on(canvas: Size, annotation: Annotation, sample: Sample, scheme: ObjectScheme) -> Objects:
    """Return the objects as arrays, in pixels of the picture of this size on which they were drawn."""
    drawn_objects = annotation.objects
    unit = np.array(canvas if annotation.is_relative else (1, 1))
    boxes = np.array([drawn.box for drawn in drawn_objects]).reshape(-1, 4) * np.tile(unit, 2)
    labels = [_class_number(drawn, scheme) for drawn in drawn_objects]
    objects: dict[str, Any] = {"boxes": boxes, "labels": labels}

    masks = _instance_masks(sample, canvas, len(drawn_objects)) if scheme.settings.format == "voc" else None
    if masks is not None:
        objects["masks"] = masks
    elif scheme.has_masks or any(drawn.draw_mask for drawn in drawn_objects):
        counts = [
            _mask_of(drawn, box, canvas, annotation) for drawn, box in zip(drawn_objects, boxes.tolist(), strict=True)
        ]
        objects["masks"] = {"size": [canvas.height, canvas.width], "counts": counts}
    if scheme.keypoints:
        points = [[drawn.keypoints.get(name, (0, 0, 0)) for name in scheme.keypoints] for drawn in drawn_objects]
        keypoints = np.array(points, np.float64).reshape(len(drawn_objects), len(scheme.keypoints), 3)
        keypoints[..., :2] *= unit
        objects["keypoints"] = keypoints
    for flag in _FLAGS_OF_FORMAT.get(scheme.settings.format, ()):
        objects[flag] = [drawn.flags[flag] for drawn in drawn_objects]
    return objects_type.TYPE.check(objects, {})


def _class_number(drawn: DrawnObject, scheme: ObjectScheme) -> int:
    if drawn.category not in scheme.numbers:
        raise ValueError(f"the class {drawn.category!r:.60} is none of the source's {len(scheme.numbers)} classes")
    return scheme.numbers[drawn.category]


def _mask_of(drawn: DrawnObject, box: list[float], canvas: Size, annotation: Annotation) -> list[int]:
    """Return the run lengths of an object's mask. Among objects that have masks, one without gets its whole box."""
    if drawn.draw_mask:
        return drawn.draw_mask(canvas)
    annotation.notices.append("an object with only a box, among others with masks, whose mask is its box")
    left, top, right, bottom = box
    return fill([[left, top, right, top, right, bottom, left, bottom]], canvas)


def _instance_masks(sample: Sample, canvas: Size, count: int) -> Any:
    """Return the masks of a VOC sample's `count` objects, or None if it has no image of instances that fits them."""
    from nra_reader.media.image_check import decoded_image

    file = sample.fields.get(_INSTANCE_MASK_FIELD)
    if not isinstance(file, Blob) or file.kind != "image":
        return None
    ids = np.asarray(decoded_image(file.content))
    # 255 marks the outlines.
    if ids.shape != (canvas.height, canvas.width) or ids[ids != 255].max(initial=0) != count:
        return None
    return ids == np.arange(1, count + 1)[:, None, None]
