"""Checking that a volume's groups hold the rows that its index says."""

from nra_reader.format import names
from nra_reader.format.crypto import FailedCheck
from nra_reader.reading.grouped_index import GroupedIndex


def check_layout(index: GroupedIndex) -> None:
    """Raise FailedCheck unless the index of one volume has exactly one group for each file. A root has no groups."""
    if index.head.volumes:
        return
    totals = index.contents.totals
    groups_in_series = sum(place.series.groups for place in index.series_of(index.members))
    groups_in_entries = sum(map(len, index.windows(0, totals.samples)))
    if not groups_in_series == groups_in_entries == totals.files:
        raise FailedCheck("its groups do not match its files")


def check_rows(index: GroupedIndex) -> None:
    """Read every group of one volume, and raise unless its rows match the index and the table of names.

    This reads every block, so call it only after the blocks have passed their own checks.
    """
    samples = index.contents.totals.samples
    name_rows = []
    if any(place.series.stem is None for place in index.series_of(index.members)):
        keys = (entry.key for entry in index.scan(0, samples))
        name_rows = sorted(index.crypto.name_hash(key) + row.to_bytes(4, "big") for row, key in enumerate(keys))
    else:
        # Computed keys are not in the table of names. Reading the lines still checks how many each group has.
        for groups in index.windows(0, samples):
            index.open_groups(groups)
    if list(index.buckets()) != list(names.buckets_of_rows(b"".join(name_rows))):
        raise FailedCheck("its table of keys does not match its samples")
