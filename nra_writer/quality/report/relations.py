"""How the members of groups differ from each other."""

from collections.abc import Iterator, Sequence

import numpy as np

from nra_writer.quality.duplicates import similarity
from nra_writer.quality.duplicates.groups import Groups
from nra_writer.quality.duplicates.matches import MatchKind, Pair
from nra_writer.quality.duplicates.stats_table import Positions

_BOTH = MatchKind.MIRRORED | MatchKind.TURNED
# The kind of match for each of the eight orientations in which one image may fit another.
_BY_ORIENTATION = [
    MatchKind.RE_ENCODED,
    MatchKind.MIRRORED,
    MatchKind.MIRRORED,
    MatchKind.TURNED,
    _BOTH,
    MatchKind.TURNED,
    MatchKind.TURNED,
    _BOTH,
]
# A symmetric picture fits its mirror image too, and is then not called mirrored.
_UPRIGHT_BONUS = 0.02
# An upright copy that is less similar than this is called retouched, and not just re-encoded.
_UNTOUCHED = 0.95
_AT_ONCE = 256


class Relations:
    """Says how any two members of a group of duplicates differ. Making one joins `groups` by the thorough pairs."""

    def __init__(self, groups: Groups, thorough_pairs: Sequence[Pair]) -> None:
        self.groups = groups
        self.thorough_pairs = thorough_pairs
        groups.join((one, other) for one, other, _ in thorough_pairs)
        group_of = groups.fingerprint_firsts.item
        # What the thorough search found for two samples holds for the two fingerprint groups that they are in.
        self._thorough_changes = {
            frozenset((group_of(one), group_of(other))): change for one, other, change in thorough_pairs
        }

    def near_pairs(self) -> list[Pair]:
        """Return enough pairs to connect each near-duplicate group, taking exact copies as connected already.

        Each image is paired with the first of its fingerprint group, and the thorough search's pairs are added.
        """
        exact_firsts = self.groups.exact_firsts
        firsts = self.groups.fingerprint_firsts
        later_members = np.unique(exact_firsts[exact_firsts != firsts])
        ends = list(zip(firsts[later_members].tolist(), later_members.tolist(), strict=True))
        return sorted([*self.pairs(ends), *self.thorough_pairs])

    def pairs(self, positions: Sequence[tuple[int, int]]) -> list[Pair]:
        """Return a Pair that says how they differ for each two positions, which must be members of one group."""
        exact_first_of = self.groups.exact_firsts.item
        group_of = self.groups.fingerprint_firsts.item
        changes = []
        # The pairs whose fingerprints match: each one's index in `changes`, and its two images.
        fingerprint_pairs = []
        for number, (one, other) in enumerate(positions):
            if exact_first_of(one) == exact_first_of(other):
                changes.append(MatchKind.EXACT)
                continue
            both_groups = frozenset((group_of(one), group_of(other)))
            changes.append(self._thorough_changes.get(both_groups, MatchKind.INDIRECT))
            if group_of(one) == group_of(other):
                fingerprint_pairs.append((number, exact_first_of(one), exact_first_of(other)))
        for start in range(0, len(fingerprint_pairs), _AT_ONCE):
            numbers, ones, others = np.array(fingerprint_pairs[start : start + _AT_ONCE]).T
            for number, change in zip(numbers, self._image_changes(ones, others), strict=True):
                changes[number] = change
        return [Pair(one, other, change) for (one, other), change in zip(positions, changes, strict=True)]

    def kinds(self, shown: Sequence[int]) -> list[str]:
        """Return, for each shown member of a group but the first, the words for how it differs from another.

        That other is the first shown member that it matches directly. If there is none, the word is "indirect".
        """
        words = []
        for member in shown[1:]:
            pairs = self.pairs([(other, member) for other in shown if other != member])
            direct_changes = (pair.change for pair in pairs if pair.change != MatchKind.INDIRECT)
            words.append(next(direct_changes, MatchKind.INDIRECT).words)
        return words

    def _image_changes(self, ones: Positions, others: Positions) -> Iterator[MatchKind]:
        """Yield how each two images with matching fingerprints differ, by the orientation in which they fit best."""
        table = self.groups.table
        scores = similarity.in_each_orientation(table.fingerprints_at(ones), table.fingerprints_at(others))
        retouched = scores[0] < _UNTOUCHED
        scores[0] += _UPRIGHT_BONUS
        for orientation, is_retouched in zip(scores.argmax(axis=0), retouched, strict=True):
            if orientation == 0 and is_retouched:
                yield MatchKind.RETOUCHED
            else:
                yield _BY_ORIENTATION[orientation]
