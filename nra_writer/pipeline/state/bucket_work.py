"""A work folder in a bucket. The bucket holds what counts, and every machine's files are copies of it."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from nra_reader.files import PARTIAL_SUFFIX, write_whole, written_aside
from nra_reader.format.crypto import FailedCheck
from nra_reader.storage.addresses import S3Address
from nra_writer.held_keys import find_key
from nra_writer.net import bucket, uploads
from nra_writer.pipeline.state import sealing
from nra_writer.pipeline.state.lease import LEASE_FILE, Lease
from nra_writer.pipeline.state.work import STATS, WorkFolder
from nra_writer.sources.base import Download
from nra_writer.sources.download import fetch

# Files with these endings may be larger than memory.
_STREAMED = (".blocks", ".nra", f".{STATS}")
# This object holds the fingerprint of the key that all the work in the folder is sealed with.
_SEALED_WITH = f"{bucket.STATE_FOLDER}/sealed-with"


class BucketWorkFolder(WorkFolder, frozen=True):
    """A work folder in a bucket, of which `path` is this machine's mirror.

    With a key's fingerprint, every file is sealed as it is uploaded. Removing files takes no key.
    The folder is pickled into steps, so it only names the key, and each machine finds that for itself.
    """

    address: S3Address
    key_fingerprint: str | None = None
    # The key's name or file, if the manifest gives one.
    key_name: str | None = None
    # The lease that the coordinator holds on the folder.
    lease: Lease | None = None

    has_limited_room: ClassVar[bool] = False

    def sizes(self, folder: Path) -> dict[Path, int]:
        """Return the size of each file that the bucket has in `folder`, as it is when unsealed."""
        objects, _ = bucket.list_folder(self._object(folder))
        if self.key_fingerprint:
            return {folder / name: sealing.content_size(listed.size) for name, listed in objects.items()}
        return {folder / name: listed.size for name, listed in objects.items()}

    def local_copies(self, paths: Iterable[Path]) -> list[Path]:
        """Download these files from the bucket into the mirror, and return their paths."""
        paths = list(paths)
        bucket.side_by_side(self._refresh, paths)
        return paths

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        """Upload the file at `path` once the block has written it."""
        yield
        self.upload([path])

    def upload(self, paths: Iterable[Path]) -> None:
        """Make the bucket hold these files of the mirror, in this order. A missing file's object is deleted."""
        for path in paths:
            if not path.exists():
                self._delete([self._object(path)])
            elif self.key_fingerprint:
                key = find_key(self.key_fingerprint, self.key_name)
                with _temporary_beside(path) as sealed:
                    with path.open("rb") as content, sealed.open("wb") as output:
                        sealing.seal(content, output, key, self.name_of(path))
                    self._upload(sealed, self._object(path))
            else:
                self._upload(path, self._object(path))

    def remove(self, paths: Iterable[Path]) -> None:
        """Delete these files from the mirror and from the bucket."""
        paths = list(paths)
        super().remove(paths)
        self._delete([self._object(path) for path in paths])

    def clear(self, folder: Path) -> None:
        """Remove all that is in `folder`, but for a lease, without which another build could start there."""
        super().clear(folder)
        prefix = self._object(folder).child("")
        keys = [key for key, _ in bucket.list_prefix(prefix) if not key.endswith(f"/{LEASE_FILE}")]
        self._delete([prefix._replace(key=key) for key in keys])

    def remove_leftovers(self) -> None:
        """Delete the mirror's files, the uploads of killed workers, and work that is not sealed with this key."""
        super().remove_leftovers()
        for folder in (self.parts, self.first_pass, self.volumes):
            # Another machine may have worked in the bucket since these copies were made.
            shutil.rmtree(folder, ignore_errors=True)
            # A bucket charges for the parts of an unfinished upload.
            for upload in uploads.unfinished(self._object(folder).child("")):
                self.require_lease()
                uploads.abort(upload.address, upload.id)
        self._remove_unsealed()

    def why_unseen(self) -> str:
        """Return why a worker does not see the coordinator's probe file, as the end of a sentence."""
        return "sees another work bucket of the same name. Give it the coordinator's AWS_ENDPOINT_URL."

    def require_lease(self) -> None:
        """Raise if another build has taken the folder over."""
        if self.lease:
            self.lease.require()

    def _remove_unsealed(self) -> None:
        """Empty the folder unless all its work is sealed with this build's key, and record that key."""
        key_record = self.address.child(_SEALED_WITH)
        if self.key_fingerprint is None:
            # This build is about to leave work in clear, which the next encrypted one must remove.
            self._delete([key_record])
            return
        stored = bucket.get(key_record)
        if stored and stored.content == self.key_fingerprint.encode():
            return
        for folder in (self.parts, self.first_pass, self.volumes):
            self.clear(folder)
        self.remove([self.pinned_commit])
        self.require_lease()
        bucket.put(key_record, self.key_fingerprint.encode())

    def _refresh(self, path: Path) -> None:
        """Replace the mirror's file with the bucket's, unsealed, or delete the file if the bucket has none."""
        path.unlink(missing_ok=True)
        if self.key_fingerprint is None:
            _download(self._object(path), path)
            return
        with _temporary_beside(path) as sealed:
            _download(self._object(path), sealed)
            # A file that does not open counts as missing, and its work is done again.
            if sealed.exists() and sealing.is_sealed_with(sealed, self.key_fingerprint):
                key = find_key(self.key_fingerprint, self.key_name)
                with suppress(FailedCheck), sealed.open("rb") as stored, written_aside(path) as content:
                    sealing.unseal(stored, content, key, self.name_of(path))

    def _upload(self, file: Path, address: S3Address) -> None:
        """Upload a file, unless another build has taken the folder over."""
        self.require_lease()
        uploads.upload(address, file)

    def _delete(self, addresses: list[S3Address]) -> None:
        """Delete these objects, unless another build has taken the folder over."""
        self.require_lease()
        bucket.delete(addresses)

    def _object(self, path: Path) -> S3Address:
        """Return the address in the bucket of a path in the mirror."""
        return self.address if path == self.path else self.address.child(self.name_of(path))


def _download(address: S3Address, path: Path) -> None:
    """Copy the object to `path`, if it exists."""
    if address.key.endswith(_STREAMED):
        stored = bucket.head(address)
        if stored:
            fetch(Download(str(address), stored.size, validator=stored.etag), path)
    else:
        stored = bucket.get(address)
        if stored:
            write_whole(path, stored.content)


@contextmanager
def _temporary_beside(path: Path) -> Iterator[Path]:
    """Yield an unused path in the same folder as `path`, and delete its file afterwards."""
    temporary = path.with_name(f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)
