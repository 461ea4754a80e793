"""Where `pack` puts an archive whose output is in a bucket."""

from collections.abc import Mapping
from pathlib import Path

from nra_reader.files import sha256_of
from nra_reader.limits import MiB
from nra_reader.storage import volume_folder
from nra_reader.storage.addresses import S3Address
from nra_writer.net import bucket, uploads
from nra_writer.pipeline.local_store import OutputStore

_LARGEST_CONDITIONAL_PUT = 64 * MiB


class BucketVolumeStore(OutputStore):
    """The volumes of an archive whose root file is in a bucket. They lie in a folder beside that file."""

    def __init__(self, root: S3Address, volume_list: Path) -> None:
        self._address = root
        self._folder = root._replace(key=volume_folder(root.key))
        super().__init__(str(root), volume_list)

    def check_access(self) -> None:
        """Raise unless the bucket accepts uploads, so that a refusal comes before hours of work.

        The test is an upload with no parts, which costs nothing and replaces nothing.
        """
        uploads.listed(self._address)
        uploads.abort(self._address, uploads.begin(self._address, ""))

    def held(self) -> dict[str, int]:
        """Return the size of each volume in the bucket, by name."""
        objects, _ = bucket.list_folder(self._folder)
        return {name: listed.size for name, listed in objects.items()}

    def upload(self, name: str, path: Path) -> None:
        """Upload a volume, unless the bucket has it at the same size. A new volume is noted as ours to delete."""
        stored = bucket.head(self._folder.child(name))
        if stored is None:
            self.note([name])
        if stored is None or stored.size != path.stat().st_size:
            uploads.upload(self._folder.child(name), path)

    def commit(self, volumes: Mapping[str, Path]) -> None:
        """Do nothing, since an uploaded volume is in its place already."""

    def put_root(self, path: Path) -> None:
        """Upload the root file, which replaces any earlier archive, and delete the local copy."""
        uploads.upload(self._address, path)
        path.unlink()

    def version_of_root(self) -> str:
        """Return the root file's ETag, which is empty while there is none."""
        stored = bucket.head(self._address)
        return stored.etag if stored else ""

    def replace_root(self, path: Path, version: str, old_name: str) -> bool:
        """Put a root file in the place of the one of this `version`, or return False if another is there by now.

        With an `old_name`, the store first copies the old root file among the volumes, under that name.
        """
        if old_name and not uploads.copy(self._address, version, self._folder.child(old_name)):
            return False
        if path.stat().st_size <= _LARGEST_CONDITIONAL_PUT:
            return bucket.put(self._address, path.read_bytes(), over=version, sha256=sha256_of(path)) is not None
        # An upload in parts cannot be conditional everywhere, so the version is looked at just before it completes.
        parts = uploads.send_parts(self._address, path, None)
        if self.version_of_root() != version:
            uploads.abort(self._address, parts.id)
            return False
        return uploads.complete(self._address, parts)

    def keep_only(self, names: set[str]) -> None:
        """Delete the noted volumes that are not in `names`, and abort this archive's unfinished uploads."""
        bucket.delete(map(self._folder.child, self._noted() - names))
        volume_uploads = uploads.unfinished(self._folder.child(""))
        root_uploads = [upload for upload in uploads.unfinished(self._address) if upload.address == self._address]
        for upload in volume_uploads + root_uploads:
            uploads.abort(upload.address, upload.id)
