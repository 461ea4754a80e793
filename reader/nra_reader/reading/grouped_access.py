"""From places in an archive with grouped rows to samples, straight from their groups and a batch at a time."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from nra_reader.batching import batched_by_size
from nra_reader.format.records import KEY_FIELD
from nra_reader.reading.access import Adjust
from nra_reader.reading.archive_access import BATCH_BYTES, BATCH_SAMPLES, ArchiveAccess
from nra_reader.reading.group_rows import MALFORMED, GroupRow
from nra_reader.reading.grouped_index import GroupedIndex


class GroupedAccess(ArchiveAccess):
    """The samples of an archive with grouped rows and no layers. It makes no entry for a row that it fetches."""

    index: GroupedIndex

    def sizes(self, places: Sequence[int]) -> list[int]:
        """Return for each row its group's mean size, since its own size takes a read."""
        return self.index.mean_sizes(self.stored_positions(places))

    def fetch(self, places: Sequence[int]) -> list[GroupRow]:
        return self.index.rows_at(self.stored_positions(places))

    def fetch_in_order(self) -> Iterator[list[GroupRow]]:
        for places in self.place_batches():
            sized_places = zip(places, self.sizes(places), strict=True)
            for batch in batched_by_size(sized_places, itemgetter(1), BATCH_BYTES, BATCH_SAMPLES):
                yield self.fetch(list(map(itemgetter(0), batch)))

    def parse(self, fetched: GroupRow, adjust: Adjust | None) -> dict[str, Any]:
        (sample,) = self.parse_all([fetched])
        if adjust:
            adjust(sample)
        return sample

    def parse_all(self, fetched: Sequence[GroupRow]) -> list[dict[str, Any]]:
        samples = self.index.samples_of(fetched, self.blank_sample)
        if self.fields is not None:
            names = list(self.blank_sample)
            samples = [{name: sample[name] for name in names} for sample in samples]
        if self.loaded_types:
            for sample in samples:
                try:
                    self.load_values(sample)
                except MALFORMED as error:
                    raise self.not_valid(sample[KEY_FIELD], "json", error) from error
        return samples
