"""What is done to a whole sample for the sake of its picture: fitting its maps, and drawing on its preview."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from nra_reader.errors import BadValue, UsageError
from nra_reader.field_types import FieldType, flow, image, objects
from nra_reader.field_types.base import DecodeOptions, Feature
from nra_reader.field_types.maps import map_type_of, picture_field_among, size_of_map
from nra_reader.media.coordinates import holds_coordinates
from nra_reader.media.picture_shape import Size

if TYPE_CHECKING:
    from nra_reader.media.overlays import Canvas

# A larger sample's masks are not drawn, since they are decoded whole.
_MOST_MASK_PIXELS = 1 << 29


def turn_maps_with_picture(sample: dict[str, Any], image_files: Mapping[str, bytes]) -> None:
    """In a decoded sample whose picture EXIF has turned, turn each map that lies as the picture's stored pixels do.

    `image_files` are the bytes of the sample's images, by field.
    """
    from nra_reader.media.image_check import shape_of_picture
    from nra_reader.media.moves import Move

    picture_field = picture_field_among(image_files)
    if picture_field is None:
        return
    try:
        shape = shape_of_picture(image_files[picture_field])
    except BadValue:
        # Pillow decodes some rare formats that a build's check does not open. None of them has an orientation.
        return
    if shape.stored == shape.upright:
        return
    for field, value in sample.items():
        kind: FieldType | None
        size = flow.flo_size(value) if isinstance(value, bytes) else None
        if size:
            kind = flow.TYPE
        else:
            kind = map_type_of(field, value, shape.upright) if field != picture_field else None
            size = size_of_map(value, shape.upright) if kind else None
        if kind and shape.drawn_on(size) == "stored":
            sample[field] = kind.moved(value, Move.turning(shape.stored, shape.orientation), {})


def drawn_preview(sample: Mapping[str, Any], image_fields: list[str], features: Mapping[str, Feature]) -> bytes | None:
    """Return a JPEG of an undecoded sample's picture with its masks and objects on it, or None if it has neither.

    Raise BadValue if one of its images is damaged.
    """
    from nra_reader.media.image_check import decoded_image, shape_of_picture
    from nra_reader.media.overlays import Canvas
    from nra_reader.media.viewing import as_jpeg, thumbnail

    picture_field = picture_field_among(image_fields)
    has_objects = any(isinstance(value, objects.Objects) for value in sample.values())
    if picture_field is None or not (has_objects or len(image_fields) > 1):
        return None
    size = shape_of_picture(sample[picture_field]).upright
    decoded = dict(sample) | {field: decoded_image(sample[field]) for field in image_fields if field != picture_field}
    turn_maps_with_picture(decoded, {picture_field: sample[picture_field]})
    canvas = Canvas(thumbnail(sample[picture_field]), size)
    maps = [(value, map_type_of(field, value, size)) for field, value in decoded.items() if field in image_fields]
    # Of a mask of classes and one of instances, only the first is drawn. Both would hide the picture.
    for value, kind in [(value, kind) for value, kind in maps if kind][:1]:
        kind.draw(value, {}, canvas)
    for field, value in sample.items():
        if isinstance(value, objects.Objects):
            _draw_objects(value, features.get(field, {}), canvas, size)
    return as_jpeg(canvas.image)


def _draw_objects(value: objects.Objects, feature: Feature, canvas: "Canvas", size: Size) -> None:
    if len(value["boxes"]) * size.width * size.height > _MOST_MASK_PIXELS:
        value = objects.Objects(value, masks=None)
    objects.TYPE.draw(objects.TYPE.decode(value, DecodeOptions()), feature, canvas)


def for_torchvision(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return a decoded sample with its objects, masks and maps in the classes that torchvision's v2 transforms move.

    Such a transform would otherwise flip a photo and leave its boxes, or blend the ids of a mask.
    """
    from PIL import Image

    from nra_reader.media.image_array import ImageArray

    images = {field: value for field, value in sample.items() if isinstance(value, Image.Image | ImageArray)}
    picture_field = picture_field_among(images)
    if picture_field is None:
        return dict(sample)
    picture = images[picture_field]
    size = Size(*picture.size) if isinstance(picture, Image.Image) else Size(picture.shape[1], picture.shape[0])
    converted = {}
    for field, value in sample.items():
        kind: FieldType | None = image.TYPE if field in images else None
        if objects.are_objects(field, value):
            kind = objects.TYPE
        elif field != picture_field:
            kind = map_type_of(field, value, size) or kind
        converted[field] = kind.for_torchvision(value, size) if kind else value
    return converted


def transformed_with_objects(sample: dict[str, Any], transform: Callable[[Any], Any]) -> Any:
    """Return what a reader's transform makes of a sample. Raise if it resizes the picture and leaves the objects."""
    given = sample[objects.FIELD]
    picture_field = picture_field_among([field for field, value in sample.items() if hasattr(value, "getbands")])
    old_boxes = _boxes_in(given)
    if picture_field is None or not old_boxes:
        return transform(sample)
    old_size = Size(*sample[picture_field].size)
    result = transform(sample)
    if not isinstance(result, Mapping) or result.get(objects.FIELD) is not given:
        return result
    if _boxes_in(given) == old_boxes and _has_another_size(result.get(picture_field), old_size):
        if not isinstance(given, objects.Objects):
            raise unmovable_objects("The transform")
        raise UsageError(
            f'The transform changed the size of "{picture_field}", and left the boxes as they were. Give `open` a v2 '
            "transform itself, or call one on `for_torchvision(sample)`. If the boxes are still right, as after "
            'padding, return them as `dict(sample["objects"])`.'
        )
    return result


def has_untyped_objects(sample: Mapping[Any, Any]) -> bool:
    """Return whether a sample's `objects` are in pixels of its picture, in a form that is not the type's."""
    value = sample.get(objects.FIELD)
    return value is not None and not objects.are_objects(objects.FIELD, value) and holds_coordinates("", value)


def unmovable_objects(mover: str) -> UsageError:
    """Return the refusal for something that moves a picture whose `objects` are of no known form."""
    return UsageError(
        f"{mover} resizes the picture, and its `objects` are in a form that cannot be moved with it. Give them as "
        "`boxes` (left, top, right, bottom) and `labels` in a transform, or leave them out with `fields`."
    )


def _boxes_in(value: Any) -> Any:
    """Return a copy of the places in a sample's `objects` that can be compared later, or None if it has none."""
    if isinstance(value, objects.Objects):
        boxes: Any = value.get("boxes")
        return boxes.tolist() if hasattr(boxes, "tolist") else None
    return repr(value) if has_untyped_objects({objects.FIELD: value}) else None


def _has_another_size(picture: Any, size: Size) -> bool:
    """Return whether an image, or an array or a tensor with its channels first or last, is not of this size."""
    if hasattr(picture, "getbands"):
        return bool(picture.size != size)
    shape = tuple(getattr(picture, "shape", ()))
    return len(shape) >= 2 and (size.height, size.width) not in (shape[:2], shape[-2:])
