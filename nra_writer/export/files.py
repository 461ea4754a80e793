"""An archive's files, written under one folder and never outside it."""

import errno
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import islice, tee
from pathlib import Path
from urllib.parse import quote

from blake3 import blake3
from msgspec import Struct, field
from msgspec.structs import replace

from nra_reader.errors import explain_os_error
from nra_reader.files import PARTIAL_SUFFIX
from nra_reader.format.records import Entry, File
from nra_reader.progress import OnProgress, Progress, ignore_progress
from nra_reader.reading.archive import Archive, stored_entries
from nra_reader.reading.recordings import as_cut_out

RENAMED_FOLDER = "renamed-files"
FEATURES_FILE = "features.json"
_LONGEST_NAME = 255
# These errors mean that an id cannot be a path: a file is in the place of a folder or the reverse, a folder is a link,
# or this file system cannot spell the name.
_NOT_A_USABLE_PATH = (errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)


class Extracted(Struct):
    """How much `extract_files` wrote."""

    samples: int = 0
    files: int = 0
    bytes: int = 0
    # Where each file went whose id could not be its path.
    renamed: dict[str, str] = field(default_factory=dict)


def extract_files(archive: Archive, folder: Path, on_progress: OnProgress = ignore_progress) -> Extracted:
    """Write each of an archive's files under `folder`, with its id as its path, and return what was written.

    A file whose id cannot be its path goes to RENAMED_FOLDER. A file that is there already is replaced, once its
    successor is whole.
    """
    result = Extracted(samples=len(archive))
    info = archive.info
    # For a split or a view, the total is an estimate from its share of the samples.
    total = info.file_bytes * len(archive) // max(info.samples, 1)

    def files() -> Iterator[tuple[str, File, bool]]:
        """Yield each file's id, its record, and whether that id belongs to another file too, which keeps it.

        A segment has the id of the file that is cut out for it.
        """
        for entry in stored_entries(archive):
            for file in entry.files:
                file_id = file.id(entry.key)
                if file.segment:
                    cut_id = as_cut_out(file).id(entry.key)
                    yield cut_id, file, cut_id != file_id and archive.index.find_file(cut_id) is not None
                    continue
                # Only the stock writer lets an id repeat.
                id_owner = None if info.layout == "indexed" else archive.index.find_file(file_id)
                yield file_id, file, id_owner is not None and id_owner[1] is not file

    def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Pass the chunks on, while adding up their bytes and reporting the progress five times a second."""
        started = reported = time.monotonic()
        for chunk in chunks:
            result.bytes += len(chunk)
            now = time.monotonic()
            if now - reported > 0.2:
                reported = now
                on_progress(Progress("extracting", result.bytes, total, result.bytes / (now - started)))
            yield chunk

    to_write, to_read = tee(files())
    # All files are read as one stream of chunks, one for each extent, and each file takes its own from the front.
    extents = (extent for _, file, _ in to_read if not file.segment for extent in file.extents)
    chunks = counted(archive.index.content.stream(extents))
    file_id = ""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with closing(_Folder(folder)) as output:
            for file_id, file, is_repeat in to_write:
                # A name with `..` in it is never used as a path, so a repeat is renamed, and its number is unique.
                name = f"{file_id}/../{result.files}" if is_repeat else file_id
                if file.segment:
                    whole_file = replace(file, name=file_id, follows_key=False)
                    ((_, contents),) = archive.fetch_entries([Entry(file_id, None, [whole_file])])
                    path = output.write(name, counted(iter(contents)))
                else:
                    path = output.write(name, islice(chunks, len(file.extents)))
                if path != file_id:
                    result.renamed[file_id] = path
                result.files += 1
            # A class folder spells its label, but nothing else would name the numbers in a field such as `objects`.
            if any("names" in feature and name != info.label_field for name, feature in archive.features.items()):
                file_id = FEATURES_FILE
                is_taken = archive.index.find_file(FEATURES_FILE) is not None
                name = f"{FEATURES_FILE}/../features" if is_taken else FEATURES_FILE
                output.write(name, [json.dumps(archive.features, indent=1).encode()])
    except OSError as error:
        error.filename = f"{folder}/{file_id}"
        raise explain_os_error(error) from None
    return result


class _Folder:
    """A folder that files are written into. No path can lead outside it.

    Each step down is taken from an open descriptor, and follows no link.
    """

    def __init__(self, path: Path) -> None:
        self._top = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        # The folder of the last file stays open, since the next file most likely goes there too.
        self._current_steps: list[str] = []
        self._current_folder = os.dup(self._top)
        self._aside = f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}"

    def write(self, file_id: str, chunks: Iterable[bytes]) -> str:
        """Write a file whole, and return the relative path that it got.

        That is its id if the id is a safe and usable path, and otherwise a name in RENAMED_FOLDER.
        """
        descriptor = os.open(self._aside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=self._top)
        with open(descriptor, "wb") as file:
            file.writelines(chunks)
        steps = file_id.split("/")
        is_safe = "\0" not in file_id and not {"", ".", ".."}.intersection(steps)
        if is_safe and steps[0] != RENAMED_FOLDER:
            try:
                return self._move_to(steps)
            except OSError as error:
                if error.errno not in _NOT_A_USABLE_PATH:
                    raise
        # The hash keeps apart the ids that are cut to the same ending.
        prefix = f"{blake3(file_id.encode()).hexdigest(8)}-"
        ending = quote(file_id, safe="")[-(_LONGEST_NAME - len(prefix)) :]
        return self._move_to([RENAMED_FOLDER, prefix + ending])

    def close(self) -> None:
        """Delete any half-written file, and close the open folders."""
        with suppress(FileNotFoundError):
            os.unlink(self._aside, dir_fd=self._top)
        os.close(self._current_folder)
        os.close(self._top)

    def _move_to(self, steps: list[str]) -> str:
        """Rename the temporary file to the path that has these steps, and return that path."""
        *folder_steps, name = steps
        if folder_steps != self._current_steps:
            folder = self._enter(folder_steps)
            os.close(self._current_folder)
            self._current_steps = folder_steps
            self._current_folder = folder
        os.rename(self._aside, name, src_dir_fd=self._top, dst_dir_fd=self._current_folder)
        return "/".join(steps)

    def _enter(self, names: list[str]) -> int:
        """Return a new descriptor of the folder that these names lead to from the top. Missing folders are made.

        A link on the way raises OSError.
        """
        descriptor = os.dup(self._top)
        for name in names:
            with ExitStack() as leaving:
                leaving.callback(os.close, descriptor)
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
                descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
        return descriptor
