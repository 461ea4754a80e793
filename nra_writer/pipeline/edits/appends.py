"""Appending samples, as a layer that the usual build makes from any source."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from nra_reader.errors import NraError, UsageError
from nra_reader.field_types.base import Feature
from nra_reader.format.records import Contents, Entry
from nra_reader.reading.columns import Features
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.reading.samples import Samples
from nra_reader.units import counted
from nra_writer.edit_record import RECORD, record_in
from nra_writer.manifest.normalize import Check
from nra_writer.pipeline.edits.stack import SAMPLES_A_READ, Stack, bare
from nra_writer.pipeline.fitting import Fit
from nra_writer.pipeline.interfaces import Summary
from nra_writer.pipeline.pack import manifest_of, paths_of
from nra_writer.pipeline.plan import Plan, Previous, lasting_class_names
from nra_writer.pipeline.planning import plan_build
from nra_writer.pipeline.signatures import signature_of
from nra_writer.pipeline.write import list_given
from nra_writer.sources.base import some_of

# The name of the layer's work folder.
STEP = "append"


class AppendOptions(NamedTuple):
    """How the appended source is read. These are the options of `pack` and `write`."""

    source: dict[str, Any]
    check: Check
    max_rejected: int | str | None
    reading: int | None
    transform: Callable[[Any], Any] | str | None
    depends_on: list[str] | None


def plan_append(stack: Stack, given: Any, options: AppendOptions, own_paths: Sequence[Path | str]) -> Plan:
    """List the paths or the samples that are appended, and return their layer's plan. Raise if they cannot join."""
    label_field = stack.descriptor.naming.label_field
    splits = list(stack.contents.splits)
    # Detection finds a label that has the usual name.
    defaults: dict[str, Any] = {} if label_field == "label" else {"label": label_field or False}
    plan_with = partial(_plan, stack, given, options, own_paths)
    if not _is_paths(given):
        has_own_splits = isinstance(given, Mapping | Samples)
        plan = plan_with(defaults | ({"split": splits[0]} if len(splits) == 1 and not has_own_splits else {}))
    else:
        plan = plan_with(defaults)
        if _is_a_class_folder_in_a_tar(stack, plan):
            defaults["kind"] = "folder"
            plan = plan_with(defaults)
        if splits and any(shard.split is None for shard in plan.listing.shards) and not options.transform:
            if len(splits) > 1:
                raise _needs_split(splits)
            defaults["split"] = splits[0]
            plan = plan_with(defaults)
        if label_field and not plan.listing.label_field and "label" not in options.source:
            _require_no_lone_class(partial(plan_with, defaults | {"label": label_field}), label_field)
    if label_field and plan.listing.label_field not in (None, label_field) and not options.transform:
        raise UsageError(
            f"Nothing was changed: the source has its label in {plan.listing.label_field!r}, and the archive has its "
            f"own in {label_field!r}. Give the source's that name, with `rename`."
        )
    return plan


def _is_a_class_folder_in_a_tar(stack: Stack, plan: Plan) -> bool:
    """Tell whether the source was read as WebDataset shards with no labels, though folders give the archive's.

    A tar with only one folder could be either, so the archive decides.
    """
    naming = stack.descriptor.naming
    is_webdataset = any(shard.kind == "webdataset" for shard in plan.listing.shards)
    return is_webdataset and naming.label_in_ids and bool(naming.label_field) and not plan.listing.label_field


def _is_paths(given: Any) -> bool:
    """Return whether what is appended is a source for `pack`, and not samples."""
    paths = given if isinstance(given, list | tuple) else [given]
    return bool(paths) and all(isinstance(path, str | os.PathLike) for path in paths)


def _plan(
    stack: Stack, given: Any, options: AppendOptions, own_paths: Sequence[Path | str], defaults: dict[str, Any]
) -> Plan:
    """Return the plan of the source's build, with `defaults` for the settings that the user has not given."""
    source = defaults | {name: value for name, value in options.source.items() if value is not None}
    if _is_paths(given):
        source["path"] = paths_of(given)
    stated = manifest_of(source, False, None, options.check, options.max_rejected, None, "8GB")
    manifest = replace(bare(stack.manifest), source=stated.source, normalize=stated.normalize)
    manifest = replace(manifest, max_rejected=stated.max_rejected, depends_on=options.depends_on)
    work = stack.work.edits / STEP
    listing = None
    if not _is_paths(given):
        listing = list_given(given, manifest, work / "source", is_transformed=options.transform is not None)
    classes = lasting_class_names(stack.descriptor.features, stack.descriptor.naming.label_field)
    return plan_build(
        manifest,
        work,
        stack.crypto.key,
        exclude=own_paths,
        listing=listing,
        transform=options.transform,
        previous=Previous(label_names=classes),
        reading=options.reading,
    )


def _require_no_lone_class(plan_with_labels: Callable[[], Plan], label_field: str) -> None:
    """Raise if a source that was read with no labels can also be read as one folder of a new class."""
    try:
        names = plan_with_labels().listing.features.get(label_field, {}).get("names")
    except NraError:
        return
    if names:
        raise UsageError(
            f"Nothing was changed: the folder {names[-1]!r} may be a new class, or its samples may have no label. "
            f"Set `label` to {label_field!r} for the first, or to false for the second."
        )


def append(stack: Stack, plan: Plan) -> Summary:
    """Build the planned source as a layer of the stack, and return the summary of that build."""
    old_contents = copy.deepcopy(stack.contents)
    segment_times = [*stack.record.segment_times, *record_in(plan.listing.features).segment_times]
    stack.record.segment_times = list(dict.fromkeys(segment_times))
    plan = _fitted(stack, plan)
    built = stack.build(plan, stack.store)
    with stack.opened() as before:
        layer = stack.add_samples(built)
        _require_like_fields(stack, old_contents, layer.descriptor.contents)
        if old_contents.splits and any(split is None for split, _ in layer.descriptor.contents.runs):
            raise _needs_split(list(old_contents.splits))
        with stack.opened() as after:
            _require_new_keys(before, after.layers[-1].index.scan(0, built.summary.samples))
    stack.descriptor.features |= plan.listing.features
    return built.summary


def _needs_split(splits: Sequence[str]) -> UsageError:
    return UsageError(
        f"Nothing was changed: the archive has the splits {', '.join(splits)}, and the source does not say which its "
        "samples join. Name one with `split`."
    )


def _fitted(stack: Stack, plan: Plan) -> Plan:
    """Return the plan with its samples fitted to the archive, and with the features that the two have together."""
    ours = stack.descriptor.features
    theirs = {name: feature for name, feature in plan.listing.features.items() if name != RECORD}
    label_field = stack.descriptor.naming.label_field
    our_classes = ours.get(label_field or "", {}).get("names")
    their_classes = theirs.get(label_field or "", {}).get("names")
    spelt_classes = None
    if label_field and their_classes and not our_classes:
        spelt_classes = list(map(str, theirs.pop(label_field)["names"]))
    features, new_numbers = _merged_features(ours, theirs)
    renumbered: dict[str, tuple[Feature, list[int]]] = {
        name: (stack.features.get(name, {}) | features[name], numbers) for name, numbers in new_numbers.items()
    }
    fit = Fit(
        # The digits let a purge tell that the key is still a position.
        key_suffix=f"-{int(stack.staged().version, 16) % 10**9:09d}",
        renumbered=renumbered,
        label_field=label_field,
        spelt_classes=spelt_classes,
        numbered_classes=list(map(str, our_classes)) if our_classes and not their_classes else None,
    )
    # The files' ids tell a label only if the source has put it there.
    label_in_ids = plan.listing.label_in_ids and plan.listing.label_field == label_field
    listing = replace(plan.listing, features=features, label_field=label_field, label_in_ids=label_in_ids)
    naming = replace(plan.context.naming, label_field=label_field, label_in_ids=label_in_ids)
    # The values are checked as the source gives them, and so by its own classes where it has any.
    rules = {name: feature for name, feature in ours.items() if name not in (label_field, RECORD)}
    context = replace(plan.context, naming=naming, fit=fit, features=rules | plan.listing.features)
    signature = signature_of(fit, naming, rules)
    tasks = [replace(task, cache_key=signature_of(task.cache_key, signature)) for task in plan.tasks]
    return replace(plan, listing=listing, context=context, tasks=tasks)


def _merged_features(ours: Features, theirs: Features) -> tuple[Features, dict[str, list[int]]]:
    """Return the source's features with the archive's classes first, and the new numbers where those differ."""
    features = {}
    renumbered = {}
    for name, feature in theirs.items():
        features[name] = feature | ours.get(name, {})
        if "names" in feature and "names" in ours.get(name, {}):
            names = _joined_classes(ours[name]["names"], feature["names"])
            features[name]["names"] = names
            if names[: len(feature["names"])] != feature["names"]:
                renumbered[name] = [names.index(class_name) for class_name in feature["names"]]
    return features, renumbered


def _joined_classes(ours: list[str], theirs: list[str]) -> list[str]:
    """Return the archive's classes, followed by those that only the source has."""
    if theirs[: len(ours)] == ours:
        return theirs
    return [*ours, *dict.fromkeys(name for name in theirs if name not in ours)]


def _require_like_fields(stack: Stack, old: Contents, new: Contents) -> None:
    """Raise if the new samples have a field of another type than the archive's, or seem to name their fields anew."""
    label_field = stack.descriptor.naming.label_field
    for name, (kind, _) in new.fields.items():
        old_kind, _ = old.fields.get(name, ("null", 0))
        if old_kind not in (kind, "null", "mixed") and kind != "null":
            raise UsageError(
                f"Nothing was changed: the source's {name!r} is of the type {kind}, and the archive's of {old_kind}. "
                "Give it that type, with `types` or a transform."
            )
    for name in stack.record.columns:
        if new.fields.get(name, ("null", 0))[1]:
            raise UsageError(
                f"Nothing was changed: the source has {name!r}, a column that the archive's code computes."
            )
    usual = [name for name, (_, count) in old.fields.items() if count == old.totals.samples]
    lacking = [name for name in usual if name not in (*new.fields, *stack.record.columns)]
    unknown = [name for name in new.fields if name not in old.fields]
    if lacking and (unknown or new.fields.keys() <= {label_field}):
        raise UsageError(
            f"Nothing was changed: the source has the fields {', '.join(new.fields)}, and the archive has "
            f"{', '.join(old.fields)}. Give the source's the archive's names, with `rename` or a transform."
        )


def _require_new_keys(index: LayeredIndex, entries: Iterator[Entry]) -> None:
    """Raise if the archive has a sample with the key of any of these entries."""
    taken = []
    while keys := [entry.key for entry in islice(entries, SAMPLES_A_READ)]:
        taken += [key for key, position in zip(keys, index.find_keys(keys), strict=True) if position is not None]
    if taken:
        raise UsageError(
            f"Nothing was changed: the archive has {counted(len(taken), 'key')} of the source already: "
            f"{some_of([repr(key) for key in taken])}. Leave those files out or rename them. To replace the samples, "
            "drop them in the same edit."
        )


def version_of_source(plan: Plan) -> str:
    """Return a hash that changes whenever the samples of the planned source could."""
    return signature_of([shard.version for shard in plan.listing.shards])
