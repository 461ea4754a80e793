"""Chooses which samples of each group of duplicates are dropped.

A held-out sample is kept before a training one, so that benchmarks keep their meaning.
"""

import numpy as np

from nra_reader.errors import BuildError
from nra_writer.manifest.quality import QualitySettings
from nra_writer.quality.duplicates.groups import Groups
from nra_writer.quality.duplicates.stats_table import Mask, Positions, StatsTable


def choose_drops(groups: Groups, settings: QualitySettings) -> list[dict[int, str]]:
    """Return, for each stats file, the rows that the settings drop, each with a reason that names the copy that stays.

    `leaks: drop` removes a training sample that has a held-out copy. `near_duplicates: drop` removes every
    fingerprinted image but the keeper of its group.
    """
    table = groups.table
    _require_usable_rules(groups, settings)
    training, held_out = _training_and_held_out(table, settings.train_split)
    keepers = _keepers(groups, held_out)
    leaked = training & held_out[keepers]
    dropped = leaked.copy() if settings.leaks == "drop" else np.zeros_like(leaked)
    if settings.near_duplicates == "drop":
        dropped |= _fingerprinted(table) & (keepers != np.arange(table.samples, dtype=keepers.dtype))

    positions = np.flatnonzero(dropped)
    distinct_keepers, keeper_numbers = np.unique(keepers[positions], return_inverse=True)
    keeper_keys = table.keys_at(distinct_keepers)
    exact = groups.exact_firsts[positions] == groups.exact_firsts[keepers[positions]]
    file_numbers = np.searchsorted(table.starts, positions, side="right") - 1
    reasons_by_file: list[dict[int, str]] = [{} for _ in table.all_stats]
    drops = zip(positions.tolist(), file_numbers, keeper_numbers, exact, strict=True)
    for position, file_number, keeper_number, is_exact in drops:
        kind = "exact" if is_exact else "near"
        reason = f"{kind} duplicate of {keeper_keys[keeper_number]}"
        if leaked[position]:
            reason = f"leak: {reason}"
        reasons_by_file[file_number][position - table.starts[file_number]] = reason
    return reasons_by_file


def _require_usable_rules(groups: Groups, settings: QualitySettings) -> None:
    """Raise if a `drop` rule cannot act on these samples, since it would pass for a rule that found nothing."""
    table = groups.table
    has_images = any(stats.images for stats in table.all_stats)
    if settings.near_duplicates == "drop" and has_images and not table.fingerprinted:
        raise BuildError(
            "quality.near_duplicates is `drop`, but no image has a fingerprint. Set normalize.check to `decode`."
        )
    if settings.leaks == "drop" and settings.train_split not in table.split_names and groups.leaks.any():
        raise BuildError(
            f"quality.leaks is `drop`, but there is no split {settings.train_split!r} to drop them from. "
            f"Set quality.train_split to one of: {', '.join(filter(None, table.split_names))}."
        )


def _training_and_held_out(table: StatsTable, train_split: str) -> tuple[Mask, Mask]:
    """Return two masks: the samples in the training split, and those in another.

    A sample without a split is in neither.
    """
    training, held_out = np.zeros((2, table.samples), bool)
    is_train_split = np.array([name == train_split for name in table.split_names])
    for span, codes in table.splits():
        training[span] = is_train_split[codes]
        held_out[span] = ~is_train_split[codes] & (codes != 0)
    return training, held_out


def _keepers(groups: Groups, held_out: Mask) -> Positions:
    """Return, for each sample, the position of its group's keeper: the first held-out member, or else the first."""
    keepers = np.arange(groups.table.samples, dtype=np.uint32)
    for span, _ in groups.table:
        positions = np.flatnonzero(held_out[span]) + span.start
        firsts, earliest = np.unique(groups.firsts[positions], return_index=True)
        lacks_held_out_keeper = ~held_out[keepers[firsts]]
        keepers[firsts[lacks_held_out_keeper]] = positions[earliest[lacks_held_out_keeper]]
    return keepers[groups.firsts]


def _fingerprinted(table: StatsTable) -> Mask:
    """Return a mask of the samples that have a fingerprint. A missing one is all zeros, its version byte included."""
    has_fingerprint = np.zeros(table.samples, bool)
    for first, fingerprints in table.fingerprints():
        has_fingerprint[first : first + len(fingerprints)] = fingerprints[:, 0] != 0
    return has_fingerprint
