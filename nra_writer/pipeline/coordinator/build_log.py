"""What became of a build's records: their counts, and the list of remarks."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.state import receipts
from nra_writer.pipeline.state.receipts import PartReceipt, RecordCounts, VolumeReceipt
from nra_writer.pipeline.state.record_log import write_list


class BuildLog:
    """Adds up the counts and the remarks of the listing, the volumes and the parts that are in no volume yet."""

    def __init__(self, plan: Plan) -> None:
        self._work = plan.context.work
        self._listing = plan.listing_log()
        self._read = RecordCounts()
        self.count(self._listing.counts)

    def count(self, counts: RecordCounts) -> None:
        """Add the records of a shard that was converted, or of a volume that was reused."""
        self._read.add(counts)

    def counts_so_far(self, volumes_ahead: Iterable[VolumeReceipt]) -> RecordCounts:
        """Return how many records are known to be good and how many rejected, with those of these earlier volumes."""
        total = RecordCounts()
        for counts in (self._read, *(receipt.counts for receipt in volumes_ahead)):
            total.samples += counts.samples + counts.dropped
            total.rejected += counts.rejected
        return total

    def final_counts(self, volumes: Iterable[VolumeReceipt]) -> RecordCounts:
        """Return the counts of an archive that is made of these volumes."""
        total = RecordCounts()
        total.add(self._listing.counts)
        for receipt in volumes:
            total.add(receipt.counts)
        return total

    def write_remarks(self, volumes: Sequence[VolumeReceipt], part_signatures: Sequence[str]) -> Path | None:
        """Write the remarks of the listing, the volumes and the parts to one file. Return None if there are none."""
        work = self._work
        volume_remarks = work.local_copies(work.volume_file(receipt.number, "remarks") for receipt in volumes)
        part_receipts = work.local_copies(work.part_file(signature, "receipt") for signature in part_signatures)

        def pieces() -> Iterator[bytes]:
            yield bytes(self._listing.lines)
            for path in volume_remarks:
                yield path.read_bytes()
            for path in part_receipts:
                receipt = receipts.load(path, PartReceipt)
                if receipt:
                    yield receipt.remarks

        return write_list(work.remarks, pieces())
