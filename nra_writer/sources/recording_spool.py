"""Reading the segments of an archive as a source: each recording is taken out once, for all its segments in a row."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from nra_reader.format.records import Entry, Extent
from nra_reader.reading.content import Content


def has_segments(entry: Entry) -> bool:
    return any(file.segment for file in entry.files)


def recordings_of(entry: Entry) -> list[list[Extent]]:
    """Return where each recording lies that the entry has a segment of. Equal results mean the same recordings."""
    return [file.extents for file in entry.files if file.segment]


class RecordingSpool(ExitStack):
    """Temporary copies of the latest entry's recordings, which last until an entry has others or the block ends."""

    def __init__(self, content: Content) -> None:
        super().__init__()
        self._content = content
        self._recordings: list[list[Extent]] = []
        self._paths: list[Path] = []

    def contents_of(self, entry: Entry) -> list[bytes | Path]:
        """Return the content of each of an entry's files. For a segment, that is the path of its whole recording."""
        recordings = recordings_of(entry)
        if recordings != self._recordings:
            self.close()
            folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            self._recordings = recordings
            self._paths = [folder / str(number) for number in range(len(recordings))]
            for path, extents in zip(self._paths, recordings, strict=True):
                with path.open("wb") as spool:
                    spool.writelines(self._content.stream(extents))
        paths = iter(self._paths)
        return [next(paths) if file.segment else b"".join(self._content.read(file.extents)) for file in entry.files]
