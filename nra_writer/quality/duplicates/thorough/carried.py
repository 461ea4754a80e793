"""Carrying what a first pass matched over to the finished archive, where dropped samples have shifted the positions."""

import numpy as np

from nra_writer.quality.duplicates.groups import Groups
from nra_writer.quality.duplicates.matches import Pair, ThoroughMatches
from nra_writer.quality.duplicates.stats_table import StatsTable


def by_key(groups: Groups, pairs: list[Pair], counts: dict[str, int]) -> ThoroughMatches:
    """Return a first pass's matched pairs by sample key, which stays valid when dropped samples shift positions."""
    ends = [(groups.exact_firsts.item(one), groups.exact_firsts.item(other)) for one, other, _ in pairs]
    # Any exact copy of either end may be the one that stays.
    positions = np.flatnonzero(np.isin(groups.exact_firsts, ends))
    numbers_by_key = dict(zip(groups.table.keys_at(positions), groups.exact_firsts[positions].tolist(), strict=True))
    return ThoroughMatches(numbers_by_key, ends, counts)


def by_position(table: StatsTable, matches: ThoroughMatches) -> list[tuple[int, int]]:
    """Return a first pass's matches as pairs of positions in `table`, without those of which an end was dropped."""
    if not matches.pairs:
        return []
    # Exact copies share a number, and the first that is still there stands for them all.
    positions: dict[int, int] = {}
    for span, stats in table:
        for position, key in enumerate(stats.keys(), span.start):
            if key in matches.keys:
                positions.setdefault(matches.keys[key], position)
    return [
        (positions[one], positions[other]) for one, other in matches.pairs if one in positions and other in positions
    ]
