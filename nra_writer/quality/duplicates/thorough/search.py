"""The thorough search over a table whose stats hold features: within one archive, or across two."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from nra_reader.progress import OnProgress, Progress, ignore_progress
from nra_writer.quality.duplicates.groups import Groups
from nra_writer.quality.duplicates.matches import Components, MatchKind, Pair
from nra_writer.quality.duplicates.stats_table import Positions
from nra_writer.quality.duplicates.thorough import containment, texts
from nra_writer.quality.duplicates.thorough.corpus import Corpus
from nra_writer.quality.duplicates.thorough.features import IMAGE, TEXT
from nra_writer.quality.duplicates.thorough.libraries import require_libraries


class ThoroughSearch:
    """The search for cropped images and edited or quoted text, among samples whose stats hold features.

    `second` is the position where another archive's samples start. With it, only pairs across the two archives are
    found.
    """

    def __init__(self, groups: Groups, second: int | None = None, on_progress: OnProgress = ignore_progress) -> None:
        self._groups = groups
        self._second = second
        self._on_progress = on_progress
        end = groups.table.samples
        spans = [range(end)] if second is None else [range(second), range(second, end)]
        # Each list has a corpus for each archive. A kind is searched only if every archive has some of it.
        self._images = [Corpus(groups.table, groups.exact_firsts, IMAGE, span) for span in spans]
        self._texts = [Corpus(groups.table, groups.exact_firsts, TEXT, span) for span in spans]

    def counts(self) -> dict[str, int]:
        """Return how many images and how many texts the search compares. A kind that an archive lacks is left out."""
        kinds = {"crop_searched": self._images, "text_searched": self._texts}
        return {name: sum(corpus.with_copies for corpus in corpora) for name, corpora in kinds.items() if all(corpora)}

    def copies(self) -> list[Pair]:
        """Return enough pairs of matching images and texts to connect each group of copies.

        Pairs that already share a group are left out.
        """
        require_libraries()
        from nra_writer.quality.duplicates.thorough import geometry, images

        pairs: list[Pair] = []
        if all(self._images):
            advance = self._meter("matching images", self._images)
            pairs += self._confirmed(images.candidates(self._images, advance), self._images[0], geometry.compare)
        if all(self._texts):
            boilerplate = texts.boilerplate_of(self._texts)
            proposed = texts.candidates(self._texts, boilerplate, self._meter("matching texts", self._texts))
            pairs += self._confirmed(proposed, self._texts[0], partial(texts.compare, boilerplate=boilerplate))
        return pairs

    def passages(self) -> Iterator[Pair]:
        """Yield pairs of a sample and a sample of the other archive that holds a passage of it, in both directions."""
        if all(self._texts):
            advance = self._meter("looking for passages", self._texts)
            for items, documents in (self._texts, self._texts[::-1]):
                yield from containment.contained(items, documents, lambda share: advance(share / 2))

    def _confirmed(
        self,
        proposed: Iterable[Positions],
        corpus: Corpus,
        compare: Callable[[bytes, bytes], MatchKind | None],
    ) -> Iterator[Pair]:
        """Yield the proposed pairs whose features `compare` finds to match.

        A pair is not compared if its samples are already connected, by their groups or by earlier pairs.
        """
        components = Components()
        group_of = self._groups.firsts.item
        for pairs in proposed:
            # One more word on a form is less than a watermark, so pixels cannot tell lookalikes apart either.
            are_lookalikes = np.isin(self._groups.exact_firsts[pairs], self._groups.lookalikes).all(axis=1)
            for one, other in pairs[~are_lookalikes].tolist():
                if self._second is not None and not one < self._second <= other:
                    continue
                if components.first(group_of(one)) == components.first(group_of(other)):
                    continue
                change = compare(corpus[one], corpus[other])
                if change:
                    components.join(group_of(one), group_of(other))
                    yield Pair(one, other, change)

    def _meter(self, stage: str, corpora: Sequence[Corpus]) -> Callable[[float], None]:
        """Return a function that takes each finished share of a stage's work, and reports it as bytes of features."""
        started = time.monotonic()
        total = sum(corpus.size for corpus in corpora)
        done = 0.0

        def advance(share: float) -> None:
            nonlocal done
            done += share * total
            self._on_progress(Progress(stage, round(done), total, done / (time.monotonic() - started + 1e-9)))

        return advance
