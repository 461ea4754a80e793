"""The types of fields. Whatever checks, decodes, moves, renumbers, exports or shows a value asks the value's type.

Each module here that defines `TYPE` is one type, under the module's name, and nothing else lists the types. The
modules import their libraries inside their methods, so that opening an archive stays quick.
"""

import pkgutil
from functools import cache
from importlib import import_module

from nra_reader.field_types.base import Feature, FieldType

__all__ = ["FieldType", "all_types", "type_named", "type_of"]
_PLAIN = FieldType()


@cache
def all_types() -> dict[str, FieldType]:
    """Return every type, by name."""
    modules = {module.name: import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)}
    return {name: module.TYPE for name, module in modules.items() if hasattr(module, "TYPE")}


def type_named(name: str) -> FieldType:
    """Return the type of this name. Numbers, lists and whatever else has no module of its own share a plain type."""
    return all_types().get(name, _PLAIN)


def type_of(feature: Feature) -> FieldType:
    """Return the type of a field, given its entry in `features`.

    A `role` there, such as `annotation`, says more than the `type`, which only tells how the values are stored.
    """
    return type_named(feature.get("role") or feature.get("type", ""))
