"""Makes the field `objects` from a source's annotations.

Each format has a module whose `parse` gives an `Annotation`. `classes.py` finds the classes of the whole source when
it is listed, and `samples.py` gives each sample its objects in a worker.
"""

from collections.abc import Mapping
from typing import Any

from nra_reader.format.values import decode_json
from nra_reader.text import decode_text
from nra_writer.manifest.source import ObjectSettings
from nra_writer.sources.folder.annotations import coco, labelme, voc, yolo
from nra_writer.sources.folder.annotations.shapes import Annotation


def parse_file(content: bytes, settings: ObjectSettings, encoding: str | None = None) -> Annotation:
    """Parse one picture's file of annotations. Raise ValueError, with the reason, if it is not of the format."""
    try:
        text = decode_text(content, encoding or "utf-8")
    except UnicodeError:
        raise ValueError("it is not valid text. source.encoding names its encoding") from None
    if settings.format == "voc":
        return voc.parse(text)
    if settings.format == "yolo":
        return yolo.parse(text, settings.keypoints)
    try:
        document = decode_json(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return parse_value(document, settings, {})


def parse_value(value: Any, settings: ObjectSettings, fields: Mapping[str, Any]) -> Annotation:
    """Parse an annotation that is a value, such as the rows of a join. `fields` are all those of its sample."""
    return coco.parse(value, fields) if settings.format == "coco" else labelme.parse(value)
