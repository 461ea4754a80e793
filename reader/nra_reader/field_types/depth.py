"""A map of distances. They are measured in the scene, so a resize changes none of them."""

import re

from nra_reader.field_types.maps import PixelMap


class DepthType(PixelMap):
    words = re.compile(r"depths?|depthmaps?|zbuffer|elevation|heightmaps?|dem|dsm")


TYPE = DepthType()
