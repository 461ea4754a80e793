"""Opening and locking a work folder, on a disk or in a bucket. This is where the two kinds are told apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nra_writer.pipeline.state.folder_lock import locked_on_disk
from nra_writer.pipeline.state.mirror import bucket_of
from nra_writer.pipeline.state.work import WorkFolder


def work_at(path: Path, key_fingerprint: str | None = None, key_name: str | None = None) -> WorkFolder:
    """Return the work folder at `path`. If `path` mirrors a bucket, its files are sealed with the key that is named."""
    address = bucket_of(path)
    if address is None:
        return WorkFolder(path)
    from nra_writer.pipeline.state.bucket_work import BucketWorkFolder
    from nra_writer.pipeline.state.lease import lease_over

    return BucketWorkFolder(path, address, key_fingerprint, key_name, lease_over(address))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the work folder against other builds: by a file lock, and for a folder in a bucket by a lease as well."""
    with locked_on_disk(folder):
        address = bucket_of(folder)
        if address is None:
            yield
            return
        from nra_writer.pipeline.state.lease import leased

        with leased(address, folder):
            yield
