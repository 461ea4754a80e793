"""The features of a table's samples, read from its files as they are needed."""

from collections.abc import Iterator

import numpy as np

from nra_reader.batching import batched_by_size
from nra_writer.quality.duplicates.stats_table import Positions, StatsTable

_BATCH_BYTES = 4 << 20


class Corpus:
    """The features of the images, or of the texts, within a span of a table's positions.

    Of exact copies within the span, only the first is included. `kind` is the byte that starts the features.
    """

    def __init__(self, table: StatsTable, exact_firsts: Positions, kind: bytes, span: range) -> None:
        self._table = table
        of_kind = [np.flatnonzero(kinds == kind[0]) + file_span.start for file_span, kinds in table.feature_kinds()]
        positions = np.concatenate([np.empty(0, np.int64), *of_kind])
        positions = positions[(span.start <= positions) & (positions < span.stop)]
        in_span = (stats for file_span, stats in table if file_span.start in span and "features" in stats.places)
        # The bytes of all the features in the span, by which progress is measured.
        self.size = sum(stats.places["features"][1] for stats in in_span)
        # The number of samples before exact copies are left out.
        self.with_copies = len(positions)
        self.positions = np.sort(positions[np.unique(exact_firsts[positions], return_index=True)[1]])

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, position: int) -> bytes:
        """Return the features of the sample at a position of the table, without the byte that gives their kind."""
        return self._table.features_at(position)[1:]

    def batches(self) -> Iterator[tuple[Positions, list[bytes]]]:
        """Yield the samples in batches of a few megabytes: their positions, and their features less the kind byte."""
        samples = ((position, features[1:]) for position, features in self._table.features(self.positions))
        for batch in batched_by_size(samples, lambda sample: len(sample[1]), _BATCH_BYTES, 8192):
            yield np.array([position for position, _ in batch], np.uint32), [features for _, features in batch]
