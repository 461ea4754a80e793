"""A map of how many pixels each point lies to the side in a stereo pair's other picture."""

import re
from typing import TYPE_CHECKING, Any

from nra_reader.field_types.maps import PixelMap

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from nra_reader.media.moves import Move


class DisparityType(PixelMap):
    words = re.compile(r"disp|disparity|disparities")
    changed_values_topic = "a map of disparity, whose values count pixels and were scaled with its picture"

    def moved_values(self, values: "NDArray[Any]", move: "Move") -> "NDArray[Any]":
        """Scale the values with the picture's width. Zero means that a value is unknown, so no other becomes zero."""
        import numpy as np

        scale_x, _ = move.scale
        if values.dtype.kind == "f":
            return np.asarray(values * scale_x, values.dtype)
        if values.dtype.kind not in "iu":
            return values
        scaled = np.clip(np.rint(values * scale_x), 1, np.iinfo(values.dtype).max)
        return np.where(values > 0, scaled, values).astype(values.dtype)


TYPE = DisparityType()
