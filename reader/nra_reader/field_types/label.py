"""A sample's class, as a number into the field's `names`."""

from typing import Any

from nra_reader.errors import BadValue, UsageError
from nra_reader.field_types.base import Feature, FieldType
from nra_reader.format.values import is_array

_NO_LABEL = -1


class LabelType(FieldType):
    def check(self, value: Any, feature: Feature) -> Any:
        """Return the label as a class number. It may be given as the class's name, a whole float or a 0-d array."""
        names = feature.get("names")
        if names and is_array(value) and not value.ndim:
            # A label of a PyTorch dataset is often a tensor with no axis.
            value = value.item()
        if not names or (type(value) is int and _NO_LABEL <= value < len(names)):
            return value
        if type(value) is str and value in names:
            return names.index(value)
        # A column of pandas that has a missing value holds its whole numbers as floats.
        if type(value) is float and value.is_integer() and _NO_LABEL <= value < len(names):
            return int(value)
        if type(value) in (int, float) and f"{value:g}" in names:
            # The labels that are in range may be names too, and would each stand for the wrong class.
            raise UsageError(
                f"The label {value!r} is a class's name, and no number of one, since those count from 0. "
                "Give every label as text, or as its number among the classes."
            )
        reason = f"its label, {value!r:.60}, is none of the {len(names)} classes"
        if is_array(value) or type(value) in (list, tuple):
            reason += ". Put several labels in another field, with `class_names`"
        raise BadValue(reason)


TYPE = LabelType()
