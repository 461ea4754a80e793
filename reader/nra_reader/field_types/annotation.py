"""A source's own annotation, such as COCO's rows or VOC's XML, which is kept beside the `objects` made from it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nra_reader.field_types import text
from nra_reader.field_types.base import Feature, FieldType

if TYPE_CHECKING:
    from nra_reader.media.moves import Move


class AnnotationType(FieldType):
    follows_picture = True

    def moved(self, value: Any, move: "Move", feature: Feature) -> Any:
        """Keep the annotation only if it is still true. YOLO's coordinates are shares, so they outlast scaling."""
        if move.changes_nothing or (move.only_scales and feature.get("format") == "yolo"):
            return value
        return None

    def renumbered(self, value: Any, new_numbers: Sequence[int]) -> Any:
        """Renumber YOLO's lines or COCO's rows. VOC's XML and LabelMe's shapes name their classes, so they stay."""
        is_voc = isinstance(value, str) and value.lstrip().startswith("<")
        is_labelme = isinstance(value, dict) and "shapes" in value
        if is_voc or is_labelme:
            return value
        return text.TYPE.renumbered(value, new_numbers)


TYPE = AnnotationType()
