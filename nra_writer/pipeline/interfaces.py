"""What a build needs from whoever starts it, and what it hands back."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TypeVar

from msgspec import Struct, convert, field
from msgspec.structs import asdict

from nra_reader.format.records import Contents
from nra_reader.units import counted, format_duration, format_size
from nra_writer.pipeline.state.receipts import RecordCounts, ShortReceipt
from nra_writer.quality.duplicates.counts import describe_duplicates

T = TypeVar("T")


class Executor(Protocol):
    """Runs steps. A step is a module-level function of small, picklable arguments, and is safe to repeat."""

    @property
    def workers(self) -> int:
        """Return how many computing steps can run at once. On a cluster that number changes."""

    @property
    def is_local(self) -> bool:
        """Return whether every step runs on this machine, and so can use the coordinator's memory."""

    def compute(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        """Start a step that keeps a core busy: convert, assemble, verify."""

    def transfer(self, label: str, step: Callable[..., T], *arguments: Any) -> Future[T]:
        """Start a step that mostly waits for the network: fetch, upload, commit."""


class VolumeStore(Protocol):
    """The folder of volumes beside a root file, at the place where the archive will live.

    It is pickled into steps, so it holds no token. A name is a hash of the content, so no file is ever overwritten.
    """

    # The least time between two commits, in seconds.
    commit_interval: float

    def held(self) -> dict[str, int]:
        """Return the size of each committed volume, by name."""

    def upload(self, name: str, path: Path) -> None:
        """Send one volume's bytes. `path` stays as it is."""

    def commit(self, volumes: Mapping[str, Path]) -> None:
        """Make uploaded volumes last. The build deletes its own copies afterwards."""


class VolumeFile(Struct, frozen=True):
    """A volume that has been committed to a store."""

    name: str
    size: int
    sha256: str
    # The receipt lets a later build keep this volume.
    receipt: ShortReceipt | None = None


class Summary(Struct):
    """The source's records and `added` sum to `samples`, `rejected`, `skipped` and `dropped`."""

    samples: int = 0
    rejected: int = 0
    skipped: int = 0
    # Samples that the manifest asked to drop, as duplicates or leaks, and those that a transform dropped.
    dropped: int = 0
    # Files whose bytes were stored already. Their samples are kept.
    duplicates: int = 0
    files: int = 0
    source_bytes: int = 0
    archive_bytes: int = 0
    # The stored files' sizes, before and after deduplication.
    file_bytes: int = 0
    unique_bytes: int = 0
    volumes: int = 1
    splits: dict[str, int] = field(default_factory=dict)
    skipped_by_rule: dict[str, int] = field(default_factory=dict)
    notices: dict[str, int] = field(default_factory=dict)
    # How many samples lack each field that some have.
    missing: dict[str, int] = field(default_factory=dict)
    # The headline counts of duplicate groups, leaks and label conflicts.
    quality: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    # Samples that a transform or tokenizing made, beyond the records that they were made from.
    added: int = 0
    # How the source was read.
    read_as: list[str] = field(default_factory=list)
    # The classes that the archive before this one lacked, with their numbers.
    new_labels: dict[str, int] = field(default_factory=dict)
    # Volumes that an earlier run had made, whose shards were not read again.
    kept_volumes: int = 0
    # Whether grouped rows could hold these samples, in half the size or less.
    would_gain_from_groups: bool = False
    # Lines that name the classes, one sample, the private files and the links out of the source. None is published.
    source_notes: list[str] = field(default_factory=list)
    # An archive that has no edits, or that is compacted, has no layers.
    layers: int = 0

    @classmethod
    def of(cls, contents: Contents, records: RecordCounts, **rest: Any) -> "Summary":
        """Return a summary of an archive's contents and of its source's record counts. `rest` sets other fields."""
        counts = asdict(records) | asdict(contents.totals) | {"splits": contents.splits, "missing": contents.missing}
        return convert(counts | {"skipped": sum(records.skipped_by_rule.values())} | rest, cls)

    def __str__(self) -> str:
        splits = ", ".join(f"{name} {count:,}" for name, count in self.splits.items())
        volumes = f" in {counted(self.volumes, 'volume')}" if self.volumes > 1 else ""
        volumes += f" ({self.kept_volumes:,} kept)" if self.kept_volumes else ""
        added = f"{self.added:,} added, " if self.added else ""
        by_split = f" ({splits})" if splits else ""
        lines = [
            *self.read_as,
            *self.source_notes,
            f"{counted(self.samples, 'sample')}{by_split}: {self.rejected:,} rejected, "
            f"{self.skipped:,} skipped, {self.dropped:,} dropped, {added}{counted(self.duplicates, 'duplicate file')}",
            f"{format_size(self.source_bytes)} of source became {format_size(self.archive_bytes)}{volumes}, "
            f"in {format_duration(self.seconds)}",
        ]
        if self.new_labels:
            shown = ", ".join(f"{name} is {number}" for name, number in islice(self.new_labels.items(), 10))
            more = ", ..." if len(self.new_labels) > 10 else ""
            lines.append(f"The list of labels grew by {len(self.new_labels):,}: {shown}{more}")
        for title, counts in (
            ("Skipped", self.skipped_by_rule),
            ("Noticed", self.notices),
            ("Samples without a field", self.missing),
        ):
            if counts:
                lines.append(f"{title}: " + "; ".join(f"{name}: {count:,}" for name, count in counts.items()))
        if self.quality:
            lines.append(f"Found {describe_duplicates(self.quality)}")
        return "\n".join(lines)


class Built(Struct):
    """A finished, verified archive."""

    # The root file's path in the work folder. With no `volumes`, that file is the whole archive.
    root: Path
    # These volumes are committed to the VolumeStore already.
    volumes: list[VolumeFile]
    summary: Summary
    # The list of records that were rejected, skipped, dropped or found odd, if any were. It is never published.
    remarks: Path | None
