"""Checking that a volume's groups hold the rows that its index says."""

from nra_reader.format import names
from nra_reader.format.crypto import FailedCheck
from nra_reader.reading.grouped_index import GroupedIndex


def check_layout(index: GroupedIndex) -> None:
    """`index` is one volume's own. Raises FailedCheck."""
    if index.head.volumes:
        return
    totals = index.contents.totals
    listed = sum(place.series.groups for place in index.series_of(index.members))
    if not listed == sum(map(len, index.windows(0, totals.samples))) == totals.files:
        raise FailedCheck("its groups do not match its files")


def check_rows(index: GroupedIndex) -> None:
    """It reads every block, so those have passed their own checks."""
    samples = index.contents.totals.samples
    name_rows = []
    if any(place.series.stem is None for place in index.series_of(index.members)):
        keys = (entry.key for entry in index.scan(0, samples))
        name_rows = sorted(index.crypto.name_hash(key) + row.to_bytes(4, "big") for row, key in enumerate(keys))
    else:
        for window in index.windows(0, samples):
            index.lines_of(window)
    if list(index.buckets()) != list(names.buckets_of_rows(b"".join(name_rows))):
        raise FailedCheck("its table of keys does not match its samples")
