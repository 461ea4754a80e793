"""COCO's annotations, which a join has given each sample as a list of rows."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from nra_reader.errors import SourceError
from nra_reader.media.picture_shape import Size
from nra_writer.sources.folder.annotations.shapes import Annotation, DrawnObject, box_around, numbers_of, stated_size
from nra_writer.sources.table.rows import split_value

# COCO has the keypoints of people in files of their own, whose rows have the same ids as those of the instances.
KEYPOINTS_FIELD = "person_keypoints"


def parse(rows: Any, fields: Mapping[str, Any]) -> Annotation:
    """Return the objects of a sample's rows. `fields` are the sample's, with its image's width and height."""
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ValueError("it is no list of COCO's rows")
    people = {row.get("id"): row for row in fields.get(KEYPOINTS_FIELD) or ()}
    objects = []
    for row in rows:
        person = people.get(row.get("id"))
        objects.append(object_of(row | {"keypoints": person.get("keypoints")} if person else row))
    return Annotation(objects, stated_size(fields.get("width"), fields.get("height")))


def object_of(row: Mapping[str, Any]) -> DrawnObject:
    """Return the object of one row. A row with polygons and no box gets the box around them."""
    segmentation = row.get("segmentation")
    if row.get("bbox"):
        numbers = numbers_of(row["bbox"], "a bbox")
        if len(numbers) != 4:
            raise ValueError(f"a bbox has {len(numbers)} numbers, and not 4")
        left, top, width, height = numbers
        box = box_around([left, top, left + width, top + height])
    elif isinstance(segmentation, list) and _polygons(segmentation):
        box = box_around([number for polygon in _polygons(segmentation) for number in polygon])
    else:
        raise ValueError("a row has no bbox")
    drawn = DrawnObject(split_value(row.get("category_id")), box)
    drawn.flags["crowd"] = split_value(row.get("iscrowd")).lower() in ("1", "true")
    if segmentation and segmentation != [[]]:
        drawn.draw_mask = partial(_mask, segmentation)
    if row.get("keypoints"):
        numbers = numbers_of(row["keypoints"], "a row's keypoints")
        if len(numbers) % 3:
            raise ValueError("a row's keypoints are not in threes")
        drawn.keypoints = dict(enumerate(zip(numbers[0::3], numbers[1::3], numbers[2::3], strict=True)))
    return drawn


class IdCheck:
    """Refuses a COCO file in which an id repeats, since nothing then tells which image an annotation is of."""

    def __init__(self) -> None:
        self._place: tuple[str, str] | None = None
        self._seen: dict[str, set[str]] = {}

    def add(self, table_name: str, section: str, row: Mapping[str, Any]) -> None:
        """Note a row of a file's `images` or `annotations`. The rows of one section must come together."""
        if self._place != (table_name, section):
            self._place = (table_name, section)
            self._seen = {"id": set(), "file_name": set()} if section == "images" else {"id": set()}
        for column, seen in self._seen.items():
            value = split_value(row.get(column))
            if value in seen:
                raise SourceError(
                    f"{table_name} has two {section} with the {column} {value}, as files that were merged often have. "
                    "Give each its own, or set source.objects to false to store the rows as they are.",
                    settings=["objects"],
                )
            if value:
                seen.add(value)


def _polygons(segmentation: list[Any]) -> list[list[float]]:
    """Return the polygons that have an area. Some tools leave out the outer list when there is one polygon."""
    if segmentation and not isinstance(segmentation[0], list):
        segmentation = [segmentation]
    polygons = [numbers_of(polygon, "a polygon") for polygon in segmentation]
    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon has an odd count of numbers")
    return [polygon for polygon in polygons if len(polygon) >= 6]


def _mask(segmentation: Any, size: Size) -> list[int]:
    """Return the run lengths of a segmentation, which is a list of polygons or COCO's own run lengths."""
    from nra_reader.media.run_lengths import checked_counts
    from nra_writer.sources.folder.annotations.polygons import fill

    if isinstance(segmentation, list):
        return fill(_polygons(segmentation), size)
    if not isinstance(segmentation, dict) or segmentation.get("size") != [size.height, size.width]:
        raise ValueError(f"a segmentation is neither polygons nor run lengths of {size} pixels")
    counts = segmentation.get("counts")
    return checked_counts(_unpacked_counts(counts) if isinstance(counts, str) else counts, size)


def _unpacked_counts(text: str) -> list[int]:
    """Return the run lengths in COCO's compressed text.

    Each character, less 48, has five bits of a signed number, lowest first, and a sixth bit if more follow. From the
    fourth on, a number is the difference from the run before the last.
    """
    counts: list[int] = []
    number = 0
    bits = 0
    for character in text:
        code = ord(character) - 48
        if not 0 <= code < 64 or bits > 60:
            raise ValueError("a segmentation's compressed run lengths are damaged")
        number |= (code & 0b11111) << bits
        bits += 5
        if code & 0b100000:
            continue
        if code & 0b10000:
            number -= 1 << bits
        if len(counts) > 2:
            number += counts[-2]
        counts.append(number)
        number = 0
        bits = 0
    return counts
