"""A segmentation mask, whose pixels are class ids or instance ids."""

import io
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nra_reader.errors import BadValue
from nra_reader.field_types.base import Feature
from nra_reader.field_types.maps import PixelMap

if TYPE_CHECKING:
    from nra_reader.media.overlays import Canvas

# By convention, this id marks the pixels that a loss ignores.
_IGNORED = 255


class MaskType(PixelMap):
    words = re.compile(
        r"masks?|seg|segmaps?|segmentations?|semantic|instances?|panoptic|labels?|labelmaps?|label(train)?ids"
        r"|annot(ation)?s?|instanceids|trimaps?|gt|gtfine|gtcoarse|groundtruth|segmentationclass|segmentationobject"
    )

    def renumbered(self, value: Any, new_numbers: Sequence[int]) -> Any:
        """Renumber the ids of a mask that is an image, or an image's bytes. An id that has no name stays."""
        import numpy as np
        from PIL import Image

        from nra_reader.media.images import open_upright

        if value is None:
            return None
        image = open_upright(value) if isinstance(value, bytes) else value
        ids = np.asarray(image).astype(np.int64)
        if ids.ndim != 2:
            raise BadValue("it is a mask in colour, whose pixels are no class numbers")
        has_name = (ids >= 0) & (ids < len(new_numbers))
        unnamed_ids = set(np.unique(ids[~has_name]).tolist())
        if unnamed_ids - {_IGNORED} or (unnamed_ids and _IGNORED in new_numbers):
            raise BadValue(f"its id {min(unnamed_ids)} has no name, and could be taken for another class")
        ids[has_name] = np.asarray(new_numbers)[ids[has_name]]
        renumbered = Image.fromarray(ids.astype(np.uint8 if max(new_numbers) <= _IGNORED else np.uint16))
        if not isinstance(value, bytes):
            return renumbered
        file = io.BytesIO()
        renumbered.save(file, "PNG", compress_level=1)
        return file.getvalue()

    def draw(self, value: Any, feature: Feature, canvas: "Canvas") -> None:
        import numpy as np

        canvas.tint_ids(np.asarray(value))


TYPE = MaskType()


def is_mask_field(name: str) -> bool:
    """Return whether a word of a field's name marks a mask: `mask`, `seg.png` or `semantic_map`, not `masked_image`."""
    return TYPE.is_named_by(name)
