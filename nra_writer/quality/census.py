"""Many surveys as one table, whose columns are read a survey at a time. A position counts samples across them all."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nra_writer.quality.identity import FINGERPRINT_SIZE
from nra_writer.quality.survey_file import Survey

Positions = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Fingerprints = NDArray[np.uint8]
# A stretch of positions and a number for each, where 0 stands for none.
Codes = Iterator[tuple[slice, NDArray[np.uint32]]]

_DIGEST = np.dtype([("high", "<u8"), ("low", "<u4")])


class Census:
    def __init__(self, surveys: Sequence[Survey]) -> None:
        self.surveys = surveys
        self.starts = [0, *accumulate(survey.samples for survey in surveys)]
        self.samples = self.starts[-1]
        self.fingerprinted = sum(survey.fingerprinted for survey in surveys)
        named = {split for survey in surveys for split in survey.splits if split is not None}
        self.split_names = [None, *sorted(named)]

    def __iter__(self) -> Iterator[tuple[slice, Survey]]:
        for start, survey in zip(self.starts, self.surveys, strict=False):
            if survey.samples:
                yield slice(start, start + survey.samples), survey

    def digests(self) -> Iterator[tuple[slice, NDArray[np.void]]]:
        for span, survey in self:
            yield span, np.frombuffer(survey.column("digest"), _DIGEST)

    def splits(self) -> Codes:
        """Indexes into `split_names`."""
        numbers = {name: number for number, name in enumerate(self.split_names)}
        for span, survey in self:
            yield span, _looked_up(survey, "split", [numbers[name] for name in survey.splits])

    def labels(self) -> Codes:
        for span, survey in self:
            yield span, _looked_up(survey, "label", survey.labels)

    def fingerprints(self) -> Iterator[tuple[int, Fingerprints]]:
        """The first position and the fingerprints of each survey that has any. A missing one is all zeros."""
        for span, survey in self:
            if survey.fingerprinted:
                yield span.start, _mapped_fingerprints(survey)

    def fingerprints_at(self, positions: Positions) -> Fingerprints:
        found = np.empty((len(positions), FINGERPRINT_SIZE), np.uint8)
        for survey, places, rows in self._located(positions):
            found[places] = _mapped_fingerprints(survey)[rows]
        return found

    def keys_at(self, positions: Positions) -> list[str]:
        found = [""] * len(positions)
        for survey, places, rows in self._located(positions):
            keys = survey.keys()
            for place, row in zip(places.tolist(), rows.tolist(), strict=True):
                found[place] = keys[row]
        return found

    def _located(self, positions: Positions) -> Iterator[tuple[Survey, Positions, Positions]]:
        order = np.argsort(positions)
        bounds = np.searchsorted(positions[order], self.starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            places = order[bounds[number] : bounds[number + 1]]
            yield self.surveys[number], places, positions[places] - self.starts[number]


def _looked_up(survey: Survey, name: str, table: Sequence[int]) -> NDArray[np.uint32]:
    column = survey.column(name)
    return np.array(table, np.uint32).take(np.frombuffer(column, f"u{len(column) // survey.samples}"))


def _mapped_fingerprints(survey: Survey) -> Fingerprints:
    start, length = survey.places["fingerprint"]
    return np.asarray(np.memmap(survey.path, np.uint8, "r", start, (length // FINGERPRINT_SIZE, FINGERPRINT_SIZE)))
