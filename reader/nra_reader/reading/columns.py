"""The columns that can be asked for: fields, and what the index records of their files."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from nra_reader.errors import UsageError
from nra_reader.extras import require
from nra_reader.field_types import all_types, type_named

Features = dict[str, dict[str, Any]]
SPLIT = "__split__"
SOURCE = "__source__"
# The one fact that every file has.
BYTES = "bytes"
# Every other fact is a whole number.
TEXT_FACTS = ("format", "mode", "encoding")
FRACTIONAL_FACTS = ("duration",)


class Row(dict[str, Any]):
    """Some columns of one sample."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"A row has no {name!r}. It has: {', '.join(self)}. Media and recorded facts are fetched only when they "
            f"are named, as in filter(function, fields=[{name!r}])"
        )


def listed(names: str | Iterable[str]) -> list[str]:
    """Return one name, or several, as a list."""
    return [names] if isinstance(names, str) else list(names)


def plain_fields(features: Features) -> list[str]:
    """Return the fields that are not media. An array of several labels a sample still counts as plain."""
    return [name for name, feature in features.items() if not is_media(feature["type"]) or holds_labels(feature)]


def holds_labels(feature: dict[str, Any]) -> bool:
    """Return whether a field's arrays are lists of classes. A mask has the names of classes too, and is media."""
    return feature["type"] == "tensor" and "names" in feature


def is_media(kind: str) -> bool:
    """Return whether files of this type are fetched only when they are asked for by name."""
    return type_named(kind).is_media


def fact_names(features: Features) -> list[str]:
    """Return the columns, such as `image.width`, that the index may record for media, unless a field has the name."""
    names = []
    for field, feature in features.items():
        kind = feature["type"]
        if is_media(kind) or kind == "mixed":
            field_types = all_types().values() if kind == "mixed" else [type_named(kind)]
            facts = dict.fromkeys(fact for field_type in field_types for fact in field_type.fact_names)
            names += [f"{field}.{fact}" for fact in (*facts, BYTES)]
    return [name for name in names if name not in features]


def sure_fact_names(features: Features) -> list[str]:
    """Return the facts of the fields that surely hold media. One of mixed types may hold only numbers, as 0 and 1.5."""
    return [name for name in fact_names(features) if features[name.rpartition(".")[0]]["type"] != "mixed"]


def full_name(name: str, features: Features, origin_columns: tuple[str, ...], data_name: str) -> str:
    """Return the column that a name means: `duration` stands for `audio.duration` where no other column fits.

    Raise if it means none, or several.
    """
    if name in features or name in origin_columns:
        return name
    facts = fact_names(features)
    matches = [fact for fact in facts if name in (fact, fact.rpartition(".")[2])]
    matches = [fact for fact in matches if fact in sure_fact_names(features)] or matches
    if len(matches) > 1:
        raise UsageError(f"{data_name} has several columns that {name!r} could mean. Name one: {', '.join(matches)}.")
    if not matches:
        all_columns = ", ".join([*features, *facts, *origin_columns])
        raise UsageError(f"{data_name} has no column {name!r}. It has: {all_columns}.")
    return matches[0]


def require_arrow(feature: str) -> None:
    """Raise, naming `feature`, unless PyArrow is installed and has the JSON type that came with version 19."""
    require("pyarrow", feature)
    if not hasattr(import_module("pyarrow"), "json_"):
        raise UsageError(f"{feature} needs PyArrow 19 or later. Upgrade it.")
