"""What a reader asks of an archive's index, whoever wrote it."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from nra_writer.archive.content import Content
from nra_writer.archive.described import Described, Info
from nra_writer.archive.records import Contents, Entry, File, Rejected


class Index(Protocol):
    """Positions count through the whole archive."""

    contents: Contents
    label_field: str | None
    features: dict[str, dict[str, Any]]
    identity: str

    @property
    def content(self) -> Content: ...

    def entries(self, positions: Sequence[int]) -> list[Entry]: ...

    def scan(self, start: int, end: int) -> Iterator[Entry]: ...

    def find_key(self, key: str) -> int | None: ...

    def find_file(self, file_id: str) -> tuple[int, File] | None: ...

    def describe(self) -> Iterator[Described]: ...

    def rejects(self) -> Iterator[Rejected]: ...

    def info(self) -> Info: ...
