"""One list of features for several datasets, whose label numbers may stand for different names."""

from collections.abc import Sequence
from typing import Any

from nra_reader.errors import BadValue, UsageError
from nra_reader.field_types import type_of
from nra_reader.reading.columns import Features
from nra_reader.reading.samples import Samples


def merge_features(sources: Sequence[Samples], labels: str) -> tuple[Features, list[dict[str, list[int]]]]:
    """Merge the sources' features into one list. `labels` is as in `mix`, and says what to do where label names differ.

    Return the features, and for each source the fields that it must renumber, each with the new number of every label.
    """
    if labels not in ("same", "union", "keep"):
        raise UsageError(f'labels is {labels!r}. It must be "same", "union" or "keep".')
    merged: Features = {}
    new_numbers: list[dict[str, list[int]]] = [{} for _ in sources]
    for field in dict.fromkeys(name for source in sources for name in source.features):
        by_source = _descriptions_of(field, sources)
        (first_source, first), *others = by_source.items()
        kind = first["type"] if all(other["type"] == first["type"] for _, other in others) else "mixed"
        # An annotation that spells its classes out, as VOC's does, has no numbers to compare.
        if any("names" in feature for feature in by_source.values()):
            by_source = {number: feature for number, feature in by_source.items() if not _has_no_numbers(feature)}
            (first_source, first), *others = by_source.items()
        differing = [number for number, other in others if other.get("names") != first.get("names")]
        unnamed = [number for number, feature in by_source.items() if "names" not in feature]
        if not differing:
            merged[field] = first | {"type": kind}
        elif labels == "keep":
            # Without its names, a label is only a number.
            plain_kind = "int" if kind == "label" else kind
            merged[field] = {"type": plain_kind}
        elif labels == "union" and not unnamed:
            names = list(dict.fromkeys(name for feature in by_source.values() for name in feature["names"]))
            merged[field] = first | {"type": kind, "names": names}
            number_of = {name: number for number, name in enumerate(names)}
            for source_number, feature in by_source.items():
                new_numbers[source_number][field] = [number_of[name] for name in feature["names"]]
        else:
            # A source without names is the one to point to, since it rules a union out.
            other_source = unnamed[0] if unnamed and unnamed[0] != first_source else differing[0]
            raise _names_differ(field, sources[first_source], sources[other_source], union_would_work=not unnamed)
    return merged, new_numbers


def renumber(sample: dict[str, Any], source: Samples, new_numbers: dict[str, list[int]]) -> None:
    """Give each class number in a source's sample its new number, in place. Raise if a field's cannot be found."""
    for field, numbers in new_numbers.items():
        if field not in sample:
            continue
        try:
            sample[field] = type_of(source.features[field]).renumbered(sample[field], numbers)
        except BadValue as error:
            raise UsageError(
                f"The classes in {field!r} of {source.access.name} cannot be renumbered: {error}. Leave the field out "
                'with `fields`, or pass labels="keep".'
            ) from None


def _has_no_numbers(feature: dict[str, Any]) -> bool:
    return feature.get("role") == "annotation" and "names" not in feature


def _descriptions_of(field: str, sources: Sequence[Samples]) -> dict[int, dict[str, Any]]:
    """Return a field's feature in each source that has it, by the source's number.

    Sources in which the field is always null are left out, unless it is so in all.
    """
    features = {number: source.features[field] for number, source in enumerate(sources) if field in source.features}
    with_values = {number: feature for number, feature in features.items() if feature["type"] != "null"}
    return with_values or features


def _names_differ(field: str, first: Samples, second: Samples, union_would_work: bool) -> UsageError:
    """Return the error for two sources whose label names differ. It shows the first number at which they do."""
    first_names = first.features[field].get("names") or []
    second_names = second.features[field].get("names") or []
    number = 0
    while number < min(len(first_names), len(second_names)) and first_names[number] == second_names[number]:
        number += 1
    in_first = repr(first_names[number]) if number < len(first_names) else "unnamed"
    in_second = repr(second_names[number]) if number < len(second_names) else "unnamed"
    union = 'labels="union" to number them by name in one list, or ' if union_would_work else ""
    return UsageError(
        f"The label names of {field!r} differ: {number} is {in_first} in {first.access.name}, and {in_second} in "
        f'{second.access.name}. Pass {union}labels="keep" to leave the numbers as they are.'
    )
