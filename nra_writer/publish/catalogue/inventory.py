"""Reading a snapshot's catalogue, and comparing the snapshot's files with the sizes and hashes that it lists."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from nra_reader.errors import PublishError
from nra_reader.limits import MAX_CATALOGUE_BYTES
from nra_reader.units import format_size
from nra_writer.publish.catalogue.schema import Catalogue, parse
from nra_writer.publish.targets.base import CATALOGUE, Snapshot

_HASHING_THREADS = 4


def read_text(snapshot: Snapshot, path: str) -> bytes | None:
    """Return the bytes of the catalogue or the card, or None if it is missing. Raise if it is too large to read."""
    size = snapshot.sizes().get(path)
    if size is None:
        return None
    if size > MAX_CATALOGUE_BYTES:
        raise PublishError(f"{snapshot.address(path)} is over {format_size(MAX_CATALOGUE_BYTES)}. Move it away.")
    return snapshot.read(path)


def read_catalogue(snapshot: Snapshot) -> Catalogue:
    """Return the snapshot's catalogue, or an empty one if it has none."""
    content = read_text(snapshot, CATALOGUE)
    return Catalogue() if content is None else parse(content, snapshot.address(CATALOGUE))


def has_file(snapshot: Snapshot, path: str, size: int, sha256: str) -> bool:
    """Return whether the snapshot has a file at `path` with this size and SHA-256."""
    return not file_mismatches(snapshot, {path: (size, sha256)})


def file_mismatches(snapshot: Snapshot, files: Mapping[str, tuple[int, str]], *, hashes: bool = True) -> dict[str, str]:
    """Return, by path, what is wrong with each file that is missing or has another size or hash than expected.

    `files` has the expected size and SHA-256 of each path. With `hashes=False`, only the sizes are compared.
    """
    mismatches = dict(_wrong_sizes(snapshot, files))
    paths = [path for path in files if path not in mismatches]
    if hashes and paths:
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            for path, actual_sha256 in zip(paths, threads.map(snapshot.sha256, paths), strict=True):
                _, expected_sha256 = files[path]
                if actual_sha256 != expected_sha256:
                    mismatches[path] = f"has the SHA-256 {actual_sha256}, not {expected_sha256}"
    return mismatches


def _wrong_sizes(snapshot: Snapshot, files: Mapping[str, tuple[int, str]]) -> Iterator[tuple[str, str]]:
    """Yield the path of each file that is missing or has the wrong size, with words for what is wrong."""
    folders = {path.rpartition("/")[0] for path in files}
    sizes_by_folder = {folder: snapshot.sizes(folder) for folder in folders}
    for path, (expected_size, _) in files.items():
        folder, _, name = path.rpartition("/")
        actual_size = sizes_by_folder[folder].get(name)
        if actual_size is None:
            yield path, "is missing"
        elif actual_size != expected_size:
            yield path, f"has {actual_size:,} bytes, not {expected_size:,}"
