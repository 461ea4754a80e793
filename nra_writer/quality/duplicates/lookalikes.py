"""Keeps digits, forms and the like out of the groups of near-duplicates.

At a fingerprint's 16 by 16 cells, distinct ones look as alike as copies do.
"""

import numpy as np

from nra_writer.quality.duplicates import similarity
from nra_writer.quality.duplicates.stats_table import Fingerprints, Positions, StatsTable

# Two handwritten digits are seldom this similar, and nearly every copy of one is.
_SAME_DRAWING = 0.98
# The same holds for two forms at this similarity.
_SAME_PAGE = 0.955
# More one-coloured images than this in a group are a template that many have filled in.
_MOST_COPIES = 16
_AT_ONCE = 1 << 13


def separate_lookalikes(table: StatsTable, exact_firsts: Positions, firsts: Positions) -> Positions:
    """Split up the near-duplicate groups whose images may only look alike, by changing `firsts` in place.

    A large group of one-coloured images is dissolved, and the positions of those images are returned. A smaller group
    of drawings is regrouped by a stricter similarity. Exact copies always stay together.
    """
    members = _distinct_members(table, exact_firsts, firsts)
    if not len(members):
        return members
    traits = []
    for batch in np.array_split(members, -(-len(members) // _AT_ONCE)):
        fingerprints = table.fingerprints_at(batch)
        traits.append(np.stack([similarity.monochrome(fingerprints), similarity.drawn(fingerprints)], axis=1))
    starts = np.flatnonzero(firsts[members] == members)
    sizes = np.diff(starts, append=len(members))
    # A group is monochrome, or drawn, if more than half of its members are.
    members_with_trait = np.add.reduceat(np.concatenate(traits).astype(np.int64), starts)
    monochrome, drawn = (2 * members_with_trait > sizes[:, None]).T
    crowded = monochrome & (sizes > _MOST_COPIES)
    lookalikes = members[np.repeat(crowded, sizes)]
    firsts[lookalikes] = lookalikes
    for number in np.flatnonzero(drawn & ~crowded).tolist():
        group = members[starts[number] : starts[number] + sizes[number]]
        firsts[group] = group[_closest_firsts(table.fingerprints_at(group))]
    # Each exact copy follows its original into that one's new group.
    for span, _ in table:
        firsts[span] = firsts[exact_firsts[span]]
    return np.asarray(lookalikes)


def _distinct_members(table: StatsTable, exact_firsts: Positions, firsts: Positions) -> Positions:
    """Return the positions of the near-duplicate groups' members, group by group, without their exact copies."""
    pieces = []
    for span, _ in table:
        positions = np.arange(span.start, span.stop)
        later = positions[(exact_firsts[span] == positions) & (firsts[span] != positions)]
        pieces += [later, firsts[later]]
    # A mask removes the repeats, because the imports of a first `np.unique` take as long as a small search.
    is_member = np.zeros(table.samples, bool)
    is_member[np.concatenate(pieces)] = True
    members = np.flatnonzero(is_member)
    return members[np.argsort(firsts[members], kind="stable")]


def _closest_firsts(fingerprints: Fingerprints) -> Positions:
    """Return, for each image of a small group, the index of the first image that is all but identical to it."""
    ones, others = np.triu_indices(len(fingerprints), 1)
    threshold = _SAME_PAGE if similarity.finely_marked(fingerprints).all() else _SAME_DRAWING
    same = similarity.in_each_orientation(fingerprints[ones], fingerprints[others]).max(axis=0) >= threshold
    firsts = np.arange(len(fingerprints))
    for one, other in zip(ones[same], others[same], strict=True):
        firsts[other] = min(firsts[other], firsts[one])
    return firsts
