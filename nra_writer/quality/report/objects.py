"""Counts an archive's objects by class, and finds the boxes that lie outside their pictures."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from nra_reader.field_types.maps import picture_field_among
from nra_reader.field_types.objects import class_names_of
from nra_reader.format.described import Described
from nra_reader.media.picture_shape import Size
from nra_writer.quality.report.findings import StrayBox

if TYPE_CHECKING:
    from nra_reader.reading.archive import Archive

# Rounding and the habit of counting pixels from 1 put many a good box this far over the edge.
_TOLERANCE_PIXELS = 1


def count_objects(archive: "Archive", samples: Iterable[Described]) -> tuple[dict[str, dict[str, int]], list[StrayBox]]:
    """Read the objects of every sample. Return each class's count in each split, and the boxes that lie outside.

    `samples` describe the archive's samples in order, with their images' sizes.
    """
    fields = [name for name, feature in archive.features.items() if feature["type"] == "objects"]
    if not fields:
        return {}, []
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    stray_boxes = []
    for sample, row in zip(samples, archive.access.scan(fields), strict=True):
        size = _picture_size(sample)
        for field in fields:
            if row[field] is None:
                continue
            names = class_names_of(row[field], archive.features[field])
            for name, box in zip(names, row[field]["boxes"].tolist(), strict=True):
                counts[name][sample.split or ""] += 1
                if size and _lies_outside(box, size):
                    stray_boxes.append(StrayBox(sample.key, name, [round(side, 1) for side in box], str(size)))
    most_common_first = sorted(counts, key=lambda name: (-counts[name].total(), name))
    return {name: dict(counts[name]) for name in most_common_first}, stray_boxes


def _picture_size(sample: Described) -> Size | None:
    facts_by_field = {file.field: file.facts or {} for file in sample.files if file.kind == "image"}
    facts = facts_by_field.get(picture_field_among(facts_by_field) or "", {})
    return Size(facts["width"], facts["height"]) if "width" in facts else None


def _lies_outside(box: list[float], size: Size) -> bool:
    """Return whether any part of a box is outside its picture."""
    left, top, right, bottom = box
    return max(-left, -top, right - size.width, bottom - size.height) > _TOLERANCE_PIXELS
