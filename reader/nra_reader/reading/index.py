"""What a reader asks of an archive's index, whoever wrote it."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

from nra_reader.format.described import Described, Info
from nra_reader.format.records import Contents, Entry, Facts, File, Rejected
from nra_reader.reading.content import Content


class Index(Protocol):
    """The list of an archive's samples. Its positions count through the whole archive, whatever the split."""

    contents: Contents
    label_field: str | None
    features: dict[str, dict[str, Any]]
    identity: str

    @property
    def content(self) -> Content:
        """The reader of the blocks that the entries point to."""

    def for_fields(self, fields: Collection[str]) -> "Index":
        """Return an index whose entries are right for these fields, and may cost fewer requests than this one's."""

    def entries(self, positions: Sequence[int]) -> list[Entry]:
        """Return the entry at each position."""

    def scan(self, start: int, end: int) -> Iterator[Entry]:
        """Return the entries from position `start` up to `end`, in order."""

    def facts_at(self, positions: Sequence[int]) -> list[list[Facts]]:
        """Return, for each position, the recorded facts of each of its files. Files past a list's end have none."""

    def find_keys(self, keys: Sequence[str]) -> list[int | None]:
        """Return the position of each sample key, or None where no sample has it."""

    def find_file(self, file_id: str) -> tuple[int, File] | None:
        """Return the position of the sample that owns this file, and the file. Return None if there is no such file."""

    def describe(self) -> Iterator[Described]:
        """Return every sample in order, with the size, digest and facts of each of its files."""

    def rejects(self) -> Iterator[Rejected]:
        """Return the records that the build set aside."""

    def info(self) -> Info:
        """Return the archive's counts, sizes and settings."""
