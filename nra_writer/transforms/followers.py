"""The fields that are drawn on a sample's picture, and must follow it when it is turned or resized."""

from collections.abc import Collection
from typing import Any, NamedTuple

from nra_reader.errors import UsageError
from nra_reader.field_types import FieldType, flow, objects, type_of
from nra_reader.field_types.maps import PixelMap, map_type_named, map_type_of, size_of_map
from nra_reader.format.values import decode_array, is_array
from nra_reader.media.coordinates import holds_coordinates
from nra_reader.media.image_check import decoded_image, shape_of_picture
from nra_reader.media.moves import Move
from nra_reader.media.picture_shape import DrawnOn, PictureShape, Size
from nra_writer.manifest.normalize import ImageSettings
from nra_writer.pictures import undecided_turn
from nra_writer.sample import Blob, Sample
from nra_writer.transforms import image_changes
from nra_writer.transforms.base import SampleRules, blaming, replace_content
from nra_writer.transforms.pfm import decode_pfm, encode_pfm
from nra_writer.usercode.values import value_of

# The fields in which a table states the size of each row's picture.
_SIZE_FIELDS = (("width", "height"), ("image_width", "image_height"), ("img_width", "img_height"))


class _Map(NamedTuple):
    kind: PixelMap
    decoded: Any
    size: Size
    # Whether the map's own file has an EXIF orientation, so that it was decoded upright.
    turns_itself: bool


class Followers:
    """A sample's masks, maps, objects and annotations. The methods change the sample, and return topics of notices."""

    def __init__(self, sample: Sample, picture: Blob, shape: PictureShape, rules: SampleRules) -> None:
        self._sample = sample
        self._picture = picture
        self._shape = shape
        self._rules = rules
        self.maps: dict[str, _Map] = {}
        # The other followers, such as the objects, which are always in pixels of the upright picture.
        self.others: dict[str, FieldType] = {}
        for name, value in sample.fields.items():
            if value is picture or value is None:
                continue
            kind = objects.TYPE if isinstance(value, objects.Objects) else type_of(rules.features.get(name, {}))
            if kind.follows_picture:
                self.others[name] = kind
                continue
            pixel_map = _map_in(name, value, shape.upright)
            if pixel_map:
                self.maps[name] = pixel_map

    def fit_stored_picture(self) -> list[str]:
        """Make sure that the maps fit a picture that keeps its bytes, and so its EXIF orientation.

        A reader turns a map whose size shows that it lies like the stored pixels. So only where no size tells, and
        `source.drawn_on` says that they do, is the map turned here.
        """
        topics = []
        for name, pixel_map in self.maps.items():
            if self._drawn_on(name) == "stored" and self._shape.drawn_on(pixel_map.size) is None:
                topics += self._move_map(name, Move.turning(self._shape.stored, self._shape.orientation))
        return topics

    def move_with_picture(self, move: Move) -> list[str]:
        """Move every follower, now that the picture has been made upright and has then made this move."""
        shape = self._shape
        fields = self._sample.fields
        from_stored = Move(shape.stored, move.target, shape.orientation, move.crop)
        topics = []
        for name in self.maps:
            topics += self._move_map(name, from_stored if self._drawn_on(name) == "stored" else move)
        for name, kind in self.others.items():
            feature = self._rules.features.get(name, {})
            # The source's own annotation may be of the stored pixels, which a turn makes untrue.
            may_be_of_stored = feature.get("role") == "annotation" and feature.get("drawn_on") != "upright"
            own_move = from_stored if may_be_of_stored else move
            if own_move.changes_nothing:
                continue
            fields[name] = kind.moved(fields[name], own_move, feature)
            if fields[name] is None:
                del fields[name]
        if self.others:
            self._restate_size(move.target)
        return topics

    def require_no_unknown_coordinates(self, unmoved: Collection[str]) -> None:
        """Raise if a field that no type can move seems to be drawn on the picture, which is about to be resized."""
        for name, value in self._sample.fields.items():
            if name in self.maps or name in self.others or name in unmoved:
                continue
            if type(value) is Blob and value.kind == "binary" and map_type_named(name) is not None:
                raise UsageError(
                    f'The field "{name}" of {self._sample.key} seems to be a map of its image, and {value.id} is in a '
                    "format that is not decoded, so it cannot be resized. Make an array of it in a transform, leave it "
                    "out with source.fields, or list it in normalize.images.unmoved if it is no such map."
                )
            is_document = type(value) is not Blob or value.kind in ("text", "json")
            if is_document and holds_coordinates(name, value_of(value)):
                raise UsageError(
                    f'The field "{name}" of {self._sample.key} seems to be in pixels of its image, in a form that '
                    "cannot be resized with it. Make `objects` of it with source.objects or a transform, leave it out "
                    "with source.fields, or list it in normalize.images.unmoved if it stays true."
                )

    def _drawn_on(self, name: str) -> DrawnOn:
        """Return which way up a map was drawn on the picture. Raise if neither its size nor the settings tell."""
        pixel_map = self.maps[name]
        if pixel_map.turns_itself:
            return "upright"
        drawn_on = self._shape.drawn_on(pixel_map.size) or self._rules.drawn_on
        if drawn_on is None:
            raise undecided_turn(self._picture, name)
        return drawn_on

    def _move_map(self, name: str, move: Move) -> list[str]:
        pixel_map = self.maps[name]
        if move.changes_nothing:
            return []
        return _replace_map(self._sample, name, pixel_map, move)

    def _restate_size(self, size: Size) -> None:
        """Give the new size to the fields that stated the picture's old one, as COCO's `width` and `height` do."""
        fields = self._sample.fields
        for width, height in _SIZE_FIELDS:
            if (fields.get(width), fields.get(height)) in (self._shape.stored, self._shape.upright):
                fields[width], fields[height] = size


def shrink_lone_map(sample: Sample, name: str, settings: ImageSettings) -> list[str]:
    """Shrink an image that is a mask or a map to `max_side`, and make it upright, with no picture to go by."""
    blob = sample.fields[name]
    shape = shape_of_picture(blob.content)
    move = Move(shape.upright, image_changes.shrunk_size(shape.upright, settings))
    if move.changes_nothing and not (settings.upright and shape.orientation != 1):
        return []
    kind = map_type_named(name) or PixelMap()
    return _replace_map(sample, name, _Map(kind, decoded_image(blob.content), shape.upright, True), move)


def _map_in(name: str, value: Any, picture_size: Size) -> _Map | None:
    """Decode a field's value and return it as a map, or return None if it is no map of the picture."""
    turns_itself = False
    if type(value) is Blob and value.id.lower().endswith(".pfm"):
        value = decode_pfm(value.read())
    if type(value) is Blob and value.kind == "binary":
        size = flow.flo_size(value.read()) if value.id.lower().endswith(".flo") else None
        return _Map(flow.TYPE, value.read(), size, False) if size else None
    if type(value) is Blob and value.kind == "image":
        with blaming(value):
            turns_itself = shape_of_picture(value.content).orientation != 1
            value = decoded_image(value.content)
    elif type(value) is Blob and value.kind == "tensor":
        value = decode_array(value.read())
    elif not is_array(value):
        return None
    kind = map_type_of(name, value, picture_size)
    return _Map(kind, value, size_of_map(value, picture_size), turns_itself) if kind else None


def _replace_map(sample: Sample, name: str, pixel_map: _Map, move: Move) -> list[str]:
    """Put the moved map in its field, in the form in which it was stored."""
    from nra_reader.format.values import encode_array

    moved = pixel_map.kind.moved(pixel_map.decoded, move, {})
    stored = sample.fields[name]
    if type(stored) is not Blob:
        sample.fields[name] = moved
    elif stored.id.lower().endswith(".pfm"):
        stored.content = encode_pfm(moved, stored.read())
    elif stored.kind == "image":
        replace_content(stored, sample, *image_changes.encoded_losslessly(moved))
    else:
        stored.content = moved if isinstance(moved, bytes) else encode_array(moved)
    topic = pixel_map.kind.changed_values_topic
    return [topic] if topic else []
