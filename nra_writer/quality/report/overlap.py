"""What one archive shares with another. Their stats make one table, in which the second's positions follow."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nra_reader.progress import OnProgress
from nra_writer.quality.duplicates.groups import Groups
from nra_writer.quality.duplicates.matches import MatchKind, Pair
from nra_writer.quality.duplicates.thorough.search import ThoroughSearch
from nra_writer.quality.report.relations import Relations
from nra_writer.quality.report.scan import Scan


class Comparison:
    """The samples that two archives share: as exact copies, as near-duplicates, or as quoted passages."""

    def __init__(self, one: Scan, other: Scan, *, thorough: bool, on_progress: OnProgress) -> None:
        self.groups = Groups([*one.all_stats, *other.all_stats])
        # The position of the second archive's first sample.
        self.second = one.distributions.samples
        search = ThoroughSearch(self.groups, self.second, on_progress)
        thorough_pairs = search.copies() if thorough else []
        relations = Relations(self.groups, thorough_pairs)
        copies = relations.pairs(sorted(set(self._partners(relations))))
        pairs_by_ends = {(pair.one, pair.other): pair for pair in copies}
        for pair in self._with_copies(list(search.passages())):
            if self.groups.firsts[pair.one] != self.groups.firsts[pair.other]:
                pairs_by_ends.setdefault((pair.one, pair.other), pair)
        # Each shared sample of either archive is in at least one pair. A pair's `one` is in the first archive.
        self.pairs = sorted(pairs_by_ends.values())

        # How many samples were compared in each way, from which the report says what was looked for.
        self.counts = search.counts()
        text_count = self.counts.get("text_searched")
        if text_count:
            self.counts["passage_searched"] = text_count
        if not thorough:
            # The texts were searched for passages only, and not for edited copies.
            self.counts.pop("text_searched", None)
        if all(any(stats.fingerprinted for stats in scan.all_stats) for scan in (one, other)):
            self.counts |= dict.fromkeys(("fingerprinted", "mirror_searched"), self.groups.table.fingerprinted)
        self.counts["lookalikes"] = len(self.groups.lookalikes)

    def _partners(self, relations: Relations) -> Iterator[tuple[int, int]]:
        """Pair each member of a group that spans both archives with its closest relation in the other archive.

        Yield the two positions, the lower first. A member that is already another's partner gets no pair of its own.
        """
        groups = self.groups
        spanning_groups = np.intersect1d(groups.firsts[: self.second], groups.firsts[self.second :])
        members = np.flatnonzero(np.isin(groups.firsts, spanning_groups)).tolist()
        # Each bond groups the samples in its own way. They are listed from the closest to the loosest.
        firsts_by_bond = {
            "same bytes": groups.exact_firsts,
            "same fingerprint": groups.fingerprint_firsts,
            "thorough match": groups.fingerprint_firsts,
            "same group": groups.firsts,
        }
        # The partner on offer for a bond, a group under that bond, and whether it is to be in the second archive.
        offers: dict[tuple[str, int, bool], int] = {}
        for member in members:
            for bond in ("same bytes", "same fingerprint", "same group"):
                offers.setdefault((bond, firsts_by_bond[bond].item(member), member >= self.second), member)
        for one, other, _ in relations.thorough_pairs:
            offers.setdefault(("thorough match", groups.fingerprint_firsts.item(one), True), other)
            offers.setdefault(("thorough match", groups.fingerprint_firsts.item(other), False), one)
        partners = set()
        for member in members:
            if member in partners:
                continue
            wishes = ((bond, firsts.item(member), member < self.second) for bond, firsts in firsts_by_bond.items())
            partner = next(offers[wish] for wish in wishes if wish in offers)
            partners.add(partner)
            yield min(member, partner), max(member, partner)

    def _with_copies(self, passages: list[Pair]) -> Iterator[Pair]:
        """Yield each pair of the passage search for every exact copy of its two samples, first archive first.

        The search reads only one of an archive's exact copies, but the others hold the same passages.
        """
        exact_firsts = self.groups.exact_firsts
        matched_groups = [exact_firsts[end] for pair in passages for end in (pair.one, pair.other)]
        # The positions in each group of exact copies, apart for the second archive (True) and the first (False).
        copies = defaultdict(list)
        for position in np.flatnonzero(np.isin(exact_firsts, matched_groups)).tolist():
            copies[exact_firsts.item(position), position >= self.second].append(position)
        for one, other, change in passages:
            if one > other:
                one, other = other, one
                if change == MatchKind.CONTAINED:
                    change = MatchKind.CONTAINS
            yield from (Pair(copy, other, change) for copy in copies[exact_firsts.item(one), False])
            yield from (Pair(one, copy, change) for copy in copies[exact_firsts.item(other), True])
