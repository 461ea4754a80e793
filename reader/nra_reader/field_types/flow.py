"""A map of optical flow, which says by how many pixels across and down each point moves."""

import re
from typing import TYPE_CHECKING, Any

from nra_reader.field_types.base import Feature
from nra_reader.field_types.maps import PixelMap
from nra_reader.media.picture_shape import Size

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from nra_reader.media.moves import Move

# A Middlebury `.flo` file has this mark, a width and a height, and then two floats for each pixel.
FLO_MARK = b"PIEH"
_FLO_HEADER_BYTES = 12
# In such a file, a value past this means that the flow is unknown.
_FLO_UNKNOWN = 1e9
# KITTI's PNGs have 16 bits: the two offsets around this middle, and a third band that is 1 where they are known.
_KITTI_ZERO = 1 << 15


class FlowType(PixelMap):
    words = re.compile(r"flo|flows?|opticalflow")
    changed_values_topic = "a map of flow, whose values count pixels and were scaled and turned with its picture"

    def moved(self, value: Any, move: "Move", feature: Feature) -> Any:
        """Move an image, an array or the bytes of a `.flo` file."""
        if not isinstance(value, bytes):
            return super().moved(value, move, feature)
        import numpy as np

        width, height = flo_size(value) or move.source
        flow = np.frombuffer(value, "<f4", offset=_FLO_HEADER_BYTES).reshape(height, width, 2)
        flow = self._moved_array(flow, move)
        return FLO_MARK + np.array(flow.shape[1::-1], "<i4").tobytes() + flow.tobytes()

    def moved_values(self, values: "NDArray[Any]", move: "Move") -> "NDArray[Any]":
        """Scale and turn the offsets, if they are floats or in KITTI's form. A picture of flow keeps its values."""
        import numpy as np

        if values.ndim != 3:
            return values
        moved = values.copy()
        offsets = values[..., :2]
        if values.dtype.kind == "f" and values.shape[2] in (2, 3):
            is_known = (np.abs(offsets) < _FLO_UNKNOWN).all(axis=-1)
            moved[is_known, :2] = move.vectors(offsets[is_known])
        elif values.dtype == np.uint16 and values.shape[2] == 3 and values[..., 2].max() <= 1:
            is_known = values[..., 2] == 1
            scaled = move.vectors(offsets[is_known].astype(np.float64) - _KITTI_ZERO)
            moved[is_known, :2] = np.clip(np.rint(scaled) + _KITTI_ZERO, 0, 2 * _KITTI_ZERO - 1)
        return moved


TYPE = FlowType()


def flo_size(content: bytes) -> Size | None:
    """Return the size of the flow in a whole `.flo` file, or None for any other bytes."""
    width = int.from_bytes(content[4:8], "little")
    height = int.from_bytes(content[8:12], "little")
    is_whole = content.startswith(FLO_MARK) and len(content) == _FLO_HEADER_BYTES + 8 * width * height
    return Size(width, height) if is_whole and width and height else None
