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


def fact_types(features: Features) -> dict[str, type]:
    """Return the type of each column, such as `image.width`, that the index may record for media.

    A field that has such a name takes the fact's place.
    """
    types: dict[str, type] = {}
    for field, feature in features.items():
        kind = feature["type"]
        if not is_media(kind) and kind != "mixed":
            continue
        for field_type in all_types().values() if kind == "mixed" else [type_named(kind)]:
            for fact, fact_type in field_type.facts.items():
                # A clip's rate is whole and a video's is not, and a field of mixed types may hold both.
                if types.get(f"{field}.{fact}") is not float:
                    types[f"{field}.{fact}"] = fact_type
        types[f"{field}.{BYTES}"] = int
    return {name: fact_type for name, fact_type in types.items() if name not in features}


def fact_names(features: Features) -> list[str]:
    return list(fact_types(features))


def sure_fact_names(features: Features) -> list[str]:
    """Return the facts without those of a field of mixed types, which may hold only numbers. Its `bytes` stays."""
    return [
        name
        for name in fact_names(features)
        if features[name.rpartition(".")[0]]["type"] != "mixed" or name.endswith(f".{BYTES}")
    ]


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
