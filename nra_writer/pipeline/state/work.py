"""The work folder, in which a build keeps its downloads, parts, volumes and receipts."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import ClassVar, TypeVar

from msgspec import Struct

from nra_reader.files import PARTIAL_SUFFIX
from nra_reader.threads import map_ahead, usable_threads
from nra_writer.pipeline.signatures import signature_of
from nra_writer.pipeline.state import receipts
from nra_writer.sources.base import Download

T = TypeVar("T")

# The extensions of a `SampleStats` file and of a volume's share of the `DedupIndex`. Stored receipts name them.
STATS = "survey"
DEDUP_INDEX = "ledger"


class WorkFolder(Struct, frozen=True):
    """A work folder on a disk.

    A step always gets one of these, with its declared inputs in place, and reads and writes plain files. The
    coordinator's folder may be a subclass that keeps its files elsewhere. So the coordinator reads through `load` or
    `local_copies`, and writes through `save` or `writing`.
    """

    path: Path

    # Whether the folder can fill up, so that a build needs a disk budget even if the user states none.
    has_limited_room: ClassVar[bool] = True

    @property
    def downloads(self) -> Path:
        return self.path / "downloads"

    @property
    def parts(self) -> Path:
        return self.path / "parts"

    @property
    def first_pass(self) -> Path:
        return self.path / "first-pass"

    @property
    def volumes(self) -> Path:
        return self.path / "volumes"

    @property
    def edits(self) -> Path:
        """The folder in which each layer of an edit has a work folder of its own."""
        return self.path / "edits"

    @property
    def edited_root(self) -> Path:
        return self.edits / "root.nra"

    @property
    def committing(self) -> Path:
        return self.path / "committing"

    @property
    def root(self) -> Path:
        return self.volumes / "root.nra"

    @property
    def shared_blocks(self) -> Path:
        return self.volumes / "root.shared"

    @property
    def remarks(self) -> Path:
        return self.path / "remarks.jsonl"

    @property
    def pinned_commit(self) -> Path:
        return self.path / "unfinished"

    @property
    def run_record(self) -> Path:
        return self.path / "run"

    def download_file(self, download: Download) -> Path:
        return self.downloads / download_name(download)

    def part_file(self, signature: str, extension: str) -> Path:
        return self.parts / f"{signature}.{extension}"

    def part_files(self, signatures: Iterable[str]) -> list[Path]:
        """Return the file of blocks and then the receipt of each of these parts."""
        return [self.part_file(signature, extension) for signature in signatures for extension in ("blocks", "receipt")]

    def volume_file(self, number: int, extension: str) -> Path:
        return self.volumes / f"{number:05}.{extension}"

    def name_of(self, path: Path) -> str:
        """Return a file's path within the folder, which is the same in every machine's copy of the folder."""
        return path.relative_to(self.path).as_posix()

    def sizes(self, folder: Path) -> dict[Path, int]:
        """Return the size of each file that lies directly in `folder`."""
        sizes = {}
        for path in folder.glob("*"):
            with suppress(FileNotFoundError):
                if not path.is_dir():
                    sizes[path] = path.stat().st_size
        return sizes

    def has_several_volumes(self) -> bool:
        # Only the volumes under a root have a file of names, from which the root's table of sample keys is made.
        return any(path.suffix == ".names" for path in self.sizes(self.volumes))

    def local_copies(self, paths: Iterable[Path]) -> list[Path]:
        """Return the paths, once each holds on this machine what was last written to it. A missing file stays so."""
        return list(paths)

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        """Enclose the writing of a file, which the workers and later runs can read afterwards."""
        yield

    def load(self, path: Path, record_type: type[T]) -> T | None:
        """Return the record that was saved at `path`, or None if it is missing or damaged."""
        (copy,) = self.local_copies([path])
        return receipts.load(copy, record_type)

    def save(self, path: Path, record: Struct) -> None:
        with self.writing(path):
            receipts.save(path, record)

    def remove(self, paths: Iterable[Path]) -> None:
        """Delete these files. Threads share the work, since the kernel takes a while to free gigabytes."""
        paths = list(paths)
        list(map_ahead(partial(Path.unlink, missing_ok=True), paths, usable_threads(), len(paths)))

    def clear(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def remove_leftovers(self) -> None:
        """Delete the half-written files of a killed run. Half-done downloads stay, to be resumed."""
        for folder in (self.path, self.parts, self.first_pass, self.volumes):
            for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
                path.unlink(missing_ok=True)

    def why_unseen(self) -> str:
        """Return what is wrong with a worker that cannot see the coordinator's files, as the rest of a sentence."""
        return (
            f"does not see the work folder {self.path}. Mount it there on every worker, under the same path, "
            "and run them as its owner. Or keep the work in a bucket with --work s3://BUCKET/PATH."
        )


def download_name(download: Download) -> str:
    """Return the name of a download's local file. The name changes whenever the remote file does."""
    return signature_of(download.address, download.size, download.checksum, download.validator)


def bytes_in(folder: Path, ending: str = "") -> int:
    """Return the total size of the files in a local folder whose names have this ending."""
    total = 0
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(ending):
                with suppress(FileNotFoundError):
                    total += entry.stat().st_size
    return total
