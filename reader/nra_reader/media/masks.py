"""Which images hold class ids, and so must never be blended, recoloured or scaled."""

import re

_MASK_WORDS = re.compile(
    r"(masks?|seg|segmaps?|segmentations?|semantic|instances?|panoptic|labels?|labelmaps?|label(train)?ids|annot(ation)?s?"
    r"|instanceids|trimaps?|gt|gtfine|gtcoarse|groundtruth|segmentationclass|segmentationobject)"
)


def is_mask_field(name: str) -> bool:
    """Return whether a word of a field's name marks a mask: `mask`, `seg.png` or `semantic_map`, not `masked_image`."""
    return any(map(_MASK_WORDS.fullmatch, re.findall(r"[a-z]+", name.lower())))
