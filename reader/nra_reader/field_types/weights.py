"""A safetensors file, whose tensors readers can fetch singly by name."""

from typing import Any

from nra_reader.field_types.base import Feature, FieldType, Preview


class WeightsType(FieldType):
    extensions = ("safetensors",)
    is_media = True

    def preview(self, value: Any, feature: Feature) -> Preview:
        return Preview()


TYPE = WeightsType()
