"""A sample's duplicates and leaks, by the report's search. It runs once, decodes no media, and writes nothing."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from itertools import islice

import numpy as np
from msgspec import Struct

from nra_reader.format.described import Described
from nra_reader.reading.archive import Archive
from nra_writer.quality.duplicates.counts import describe_search
from nra_writer.quality.duplicates.edited import comparable
from nra_writer.quality.duplicates.groups import Groups
from nra_writer.quality.duplicates.sample_stats import HeldStats
from nra_writer.quality.report.relations import Relations
from nra_writer.viewer.finding import PAGE_SAMPLES, SampleFinder, SampleHeading

_SAMPLES_A_PART = 50_000
# A request waits this long for the search, and then answers with its progress.
_WAIT_SECONDS = 1


class FoundCopy(Struct):
    """A sample that repeats another: how the two differ, and whether they lie in different splits."""

    sample: SampleHeading
    kind: str
    is_leak: bool


class FoundCopies(Struct):
    """Up to a page of a sample's copies, leaks first. Until the search is done, it has only the samples read so far."""

    is_done: bool
    samples_read: int
    total: int = 0
    copies: list[FoundCopy] = []
    looked_for: str = ""


class CopySearch:
    """The search for duplicates, which starts when a sample's copies are first asked for."""

    def __init__(self, archive: Archive, finder: SampleFinder) -> None:
        self._archive = archive
        self._finder = finder
        self._lock = threading.Lock()
        self._result: Future[tuple[Relations, str]] | None = None
        self._samples_read = 0

    def copies_of(self, position: int) -> FoundCopies:
        with self._lock:
            if self._result is None:
                self._result = Future()
                threading.Thread(target=self._search, args=(self._result,), daemon=True).start()
            result = self._result
        if not wait([result], _WAIT_SECONDS).done:
            return FoundCopies(False, self._samples_read)
        if result.exception():
            # The next request searches again, since the fault may have been the network's.
            self._result = None
        relations, looked_for = result.result()
        firsts = relations.groups.firsts
        others = [other for other in np.flatnonzero(firsts == firsts[position]).tolist() if other != position]
        shown = sorted(others, key=lambda other: not self._is_leak(position, other))[:PAGE_SAMPLES]
        pairs = relations.pairs([(position, other) for other in shown])
        copies = [
            FoundCopy(heading, pair.change.words, self._is_leak(position, heading.position))
            for heading, pair in zip(self._finder.headings(shown), pairs, strict=True)
        ]
        return FoundCopies(True, self._samples_read, len(others), copies, looked_for)

    def _is_leak(self, position: int, other: int) -> bool:
        splits = {self._finder.split_at(position), self._finder.split_at(other)}
        return len(splits - {None}) == 2

    def _search(self, result: "Future[tuple[Relations, str]]") -> None:
        try:
            self._samples_read = 0
            samples = self._counted(comparable(self._archive.index, self._archive.describe()))
            parts = range(0, len(self._archive), _SAMPLES_A_PART)
            groups = Groups([HeldStats(islice(samples, _SAMPLES_A_PART)) for _ in parts])
            result.set_result((Relations(groups, []), describe_search(groups.counts())))
        except Exception as error:
            result.set_exception(error)

    def _counted(self, samples: Iterator[Described]) -> Iterator[Described]:
        for sample in samples:
            self._samples_read += 1
            yield sample
