"""Lets `write` take an archive, a view or a mixture with its splits and its label."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from nra_reader.format.records import KEY_FIELD
from nra_reader.reading.archive import Archive
from nra_reader.reading.columns import SPLIT
from nra_reader.reading.samples import Samples
from nra_reader.training.mixture import Mixture


class Rekeyed:
    """A view in which some samples have another key."""

    def __init__(self, view: Samples, new_keys: dict[int, tuple[str, str]]) -> None:
        """`new_keys` has a sample's old key and its new key, by its position."""
        self.view = view
        self.features = view.features
        self._new_keys = new_keys

    def __len__(self) -> int:
        return len(self.view)

    def __getitem__(self, position: int) -> Any:
        sample = self.view[position]
        if position in self._new_keys and isinstance(sample, dict):
            old_key, new_key = self._new_keys[position]
            # The view's own transform may have chosen a key.
            if sample.get(KEY_FIELD) == old_key:
                return sample | {KEY_FIELD: new_key}
        return sample


def by_split(samples: Samples, only_split: str | None) -> dict[str | None, Any]:
    """Return a view of each split, in the order in which the splits first appear. `only_split` takes every sample."""
    positions: dict[str | None, list[int]] = defaultdict(list)
    splits = [only_split] * len(samples) if only_split else samples.column(SPLIT)
    for position, split in enumerate(splits):
        positions[split].append(position)
    new_keys = _keys_for_repeats(samples.column(KEY_FIELD))
    views: dict[str | None, Any] = {}
    for split, split_positions in positions.items():
        view = samples.select(split_positions) if len(positions) > 1 else samples
        renamed = {place: new_keys[position] for place, position in enumerate(split_positions) if position in new_keys}
        views[split] = Rekeyed(view, renamed) if renamed else view
    return views


def label_field_of(parts: Iterable[Any]) -> str | None:
    """Return the field that the first archive among these holds its class in, if that field is being written."""
    for part in parts:
        samples = part.view if isinstance(part, Rekeyed) else part
        if isinstance(samples, Archive):
            name = samples.index.label_field
        elif isinstance(samples, Mixture):
            name = label_field_of(samples.sources)
        else:
            continue
        if name is not None and name in samples.features:
            return name
    return None


def _keys_for_repeats(keys: list[str]) -> dict[int, tuple[str, str]]:
    """Return the old key and a new key, `KEY-N`, by position, for each sample whose key an earlier sample has.

    Keys repeat in a mixture.
    """
    taken = set(keys)
    repeats = dict.fromkeys(keys, -1)
    new_keys = {}
    for position, key in enumerate(keys):
        repeats[key] += 1
        if repeats[key] > 0:
            while f"{key}-{repeats[key]}" in taken:
                repeats[key] += 1
            new_keys[position] = key, f"{key}-{repeats[key]}"
    return new_keys
