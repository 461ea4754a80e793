"""Finding copies of a photo without comparing all pairs.

Each round sorts the images by 32 bits of their sketches, drawn afresh. Copies share most bits, so in some round they
land side by side. An image proposes its closest neighbour, and the finer check decides. A round costs one sort and
at most one check an image, however many images look alike.

The first rounds take the images as they are. The later ones put each in a standard orientation, by one rule after
another, and so find mirrored and turned copies.
"""

import random
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nra_writer.quality.duplicates import similarity
from nra_writer.quality.duplicates.orientation import standardized
from nra_writer.quality.duplicates.stats_table import Fingerprints, Mask, Positions, StatsTable

ROUNDS = 48
# After those rounds, each of this many rules for a standard orientation gets a few more.
_RULES = 6
_ROUNDS_A_RULE = 4
# Each image is compared with this many of the images that follow it in a round's order.
_NEIGHBOURS = 16
# The most bits, out of 128, by which a proposed pair differs. Unrelated photos differ by 64, give or take 7.
_REACH = 32
# Work is cut into pieces that stay in the processor's cache.
_STRETCH = 1 << 15
_PAIRS_AT_ONCE = 1 << 10
_PAIRS_A_READ = 1 << 17


def near_firsts(table: StatsTable, exact_firsts: Positions) -> Positions:
    """Return, for each sample, the position of the first sample that shows the same photo or holds the same bytes."""
    search = _Search(table, exact_firsts)
    for number in range(ROUNDS):
        search.run_round(number)
    for rule in range(_RULES):
        search.orient_by(rule)
        for number in range(_ROUNDS_A_RULE):
            search.run_round(ROUNDS + rule * _ROUNDS_A_RULE + number)
    leaders = search.leaders()
    del search
    # A leader is any member of its group, so each is replaced with the group's lowest position.
    firsts = exact_firsts.copy()
    for span, _ in table:
        np.minimum.at(firsts, leaders[span], exact_firsts[span])
    for span, _ in table:
        leaders[span] = firsts[leaders[span]]
    return leaders


class _Search:
    """The state of the search for near-duplicates: each image's 128-bit sketch, and the groups found so far."""

    def __init__(self, table: StatsTable, exact_firsts: Positions) -> None:
        self.table = table
        # In this union-find forest each sample points towards its group's leader, whose rank grows with the group.
        self.parents = exact_firsts.copy()
        self.ranks = bytearray(table.samples)
        self.sketches = np.zeros((table.samples, 2), np.uint64)
        # Only distinctive images are searched, and only the first of their exact copies.
        self.searched: Mask = np.zeros(table.samples, bool)
        # After a pair fails, its proposer only proposes closer ones. That bounds the checks among look-alikes.
        self.reach = np.full(table.samples, _REACH, np.int8)
        # The rule that gives each image its standard orientation, or None while images are taken as they are.
        self.rule: int | None = None
        for span, fingerprints in self._pieces(_PAIRS_AT_ONCE):
            self.sketches[span] = similarity.sketches(fingerprints)
            is_first_copy = exact_firsts[span] == np.arange(span.start, span.stop)
            self.searched[span] = similarity.distinctive(fingerprints) & is_first_copy

    def orient_by(self, rule: int) -> None:
        """Make the sketches anew with each image in its standard orientation by `rule`, for the rounds that follow."""
        self.rule = rule
        self.reach[:] = _REACH
        for span, fingerprints in self._pieces(4 * _PAIRS_AT_ONCE):
            self.sketches[span] = similarity.sketches(standardized(fingerprints, rule))

    def run_round(self, number: int) -> None:
        """Run one round: sort the images, propose close neighbours as pairs, and merge the pairs that pass the check.

        Proposals are gathered into large batches, because each check reads fingerprints from disk.
        """
        waiting: list[Positions] = []
        for proposals in self._proposals(self._ordered(number)):
            waiting.append(proposals)
            if sum(map(len, waiting)) >= _PAIRS_A_READ:
                self._check(np.concatenate(waiting))
                waiting.clear()
        if waiting:
            self._check(np.concatenate(waiting))

    def leaders(self) -> Positions:
        """Return the leader of every sample's group."""
        for start in range(0, len(self.parents), _STRETCH):
            self._leaders(np.arange(start, min(start + _STRETCH, len(self.parents))))
        return self.parents

    def _pieces(self, size: int) -> Iterator[tuple[slice, Fingerprints]]:
        """Yield all the fingerprints, at most `size` at a time, each batch with the positions that it covers."""
        for first, fingerprints in self.table.fingerprints():
            for row in range(0, len(fingerprints), size):
                piece = fingerprints[row : row + size]
                yield slice(first + row, first + row + len(piece)), piece

    def _same_photo(self, pairs: Fingerprints) -> Mask:
        """Return which pairs of fingerprints show the same photo, once both are oriented by the current rule."""
        ones = pairs[:, 0]
        others = pairs[:, 1]
        if self.rule is not None:
            ones = standardized(ones, self.rule)
            others = standardized(others, self.rule)
        return similarity.same_photo(ones, others)

    def _ordered(self, number: int) -> NDArray[np.uint64]:
        """Return a sort key for each searched image, sorted, so that images with like sketches are neighbours.

        A key's high 32 bits are the sketch bits that round `number` draws, and its low 32 bits are the image's
        position.
        """
        tables = bit_tables(number)
        sort_keys = np.empty(np.count_nonzero(self.searched), np.uint64)
        filled = 0
        for start in range(0, len(self.searched), _STRETCH):
            positions = np.flatnonzero(self.searched[start : start + _STRETCH]) + start
            octets = self.sketches.take(positions, axis=0).view(np.uint8)
            stretch_keys = sort_keys[filled : filled + len(positions)]
            stretch_keys[:] = positions
            for place, table in enumerate(tables):
                stretch_keys |= table.take(octets[:, place])
            filled += len(positions)
        sort_keys.sort()
        return sort_keys

    def _proposals(self, ordered: NDArray[np.uint64]) -> Iterator[Positions]:
        """Yield the pairs that are worth checking, from the sort keys of `_ordered`.

        Each row holds an image's position, the position of its closest following neighbour from another group, and the
        number of bits by which their sketches differ. A pair is left out if that number is beyond the image's reach.
        """
        for start in range(0, len(ordered), _STRETCH):
            positions = (ordered[start : start + _STRETCH + _NEIGHBOURS] & 0xFFFF_FFFF).astype(np.int64)
            low, high = self.sketches.take(positions, axis=0).T.copy()
            groups = self._leaders(positions)
            # The high byte is the distance and the low byte the step to the neighbour, so one minimum keeps both.
            best = np.full(len(positions), 0xFFFF, np.uint16)
            for step in range(1, min(_NEIGHBOURS + 1, len(positions))):
                distance = np.bitwise_count(low[:-step] ^ low[step:]) + np.bitwise_count(high[:-step] ^ high[step:])
                distance[groups[:-step] == groups[step:]] = 0xFF
                np.minimum(best[:-step], distance.astype(np.uint16) << 8 | step, out=best[:-step])
            near = np.flatnonzero(best[:_STRETCH] >> 8 <= _REACH)
            near = near[best[near] >> 8 <= self.reach[positions[near]]]
            if len(near):
                yield np.stack([positions[near], positions[near + (best[near] & 0xFF)], best[near] >> 8], axis=1)

    def _check(self, proposals: Positions) -> None:
        """Compare the full fingerprints of the proposed pairs, and merge the groups of those that match, closest first.

        When a pair fails, its proposer's reach shrinks, so that it only proposes closer images afterwards.
        """
        ones, _, distances = proposals.T
        # The earlier image is always compared against the later, so a pair gets one answer whichever proposed it.
        pairs = np.sort(proposals[:, :2], axis=1)
        fingerprints = self.table.fingerprints_at(pairs.ravel()).reshape(len(pairs), 2, -1)
        pieces = (fingerprints[start : start + _PAIRS_AT_ONCE] for start in range(0, len(pairs), _PAIRS_AT_ONCE))
        same = np.concatenate([self._same_photo(piece) for piece in pieces])
        self.reach[ones[~same]] = distances[~same] - 1
        closest_first = proposals[same][np.argsort(distances[same], kind="stable")]
        for one, other, distance in closest_first.tolist():
            if not self._join(one, other):
                self.reach[one] = distance - 1

    def _join(self, one: int, other: int) -> bool:
        """Merge two images' groups if their leaders' sketches are close too, and return whether they share a group.

        Without that condition, the frames of a slow camera pan would chain into one group.
        """
        one = self._leader(one)
        other = self._leader(other)
        if one == other:
            return True
        word = self.sketches.item
        distance = (word(one, 0) ^ word(other, 0)).bit_count() + (word(one, 1) ^ word(other, 1)).bit_count()
        if distance > _REACH:
            return False
        if self.ranks[one] < self.ranks[other]:
            one, other = other, one
        self.parents[other] = one
        if self.ranks[one] == self.ranks[other]:
            self.ranks[one] += 1
        return True

    def _leader(self, position: int) -> int:
        """Return the leader of a sample's group, by following its parents to the root."""
        while (parent := self.parents.item(position)) != position:
            position = parent
        return position

    def _leaders(self, positions: Positions) -> Positions:
        """Return the group leader of each position, and point the position straight at it to speed up look-ups."""
        ancestors = self.parents[positions]
        while not np.array_equal(further := self.parents[ancestors], ancestors):
            self.parents[positions] = ancestors = further
        return ancestors


def bit_tables(number: int) -> NDArray[np.uint64]:
    """Return look-up tables that gather 32 of a word's 64 bits, drawn at random for round `number`, into a sort key.

    There is a table for each of the word's 8 bytes. It maps the byte's value to its drawn bits, placed in the key's
    high half.
    """
    # Python promises the same numbers from `random()` in every version, so every machine finds the same groups.
    draw = random.Random(number).random
    drawn_bits = sorted(range(64), key=lambda _: draw())[:32]
    tables = np.zeros((8, 256), np.uint64)
    for place, bit in enumerate(drawn_bits):
        tables[bit // 8] |= (np.arange(256, dtype=np.uint64) >> bit % 8 & 1) << 63 - place
    return tables
