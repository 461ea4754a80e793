"""Where `pack` puts an archive whose output is in a bucket."""

from collections.abc import Mapping
from pathlib import Path

from nra_reader.storage import volume_folder
from nra_reader.storage.addresses import S3Address
from nra_writer.net import bucket, uploads
from nra_writer.pipeline.local_store import OutputStore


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

    def keep_only(self, names: set[str]) -> None:
        """Delete the noted volumes that are not in `names`, and abort this archive's unfinished uploads."""
        bucket.delete(map(self._folder.child, self._noted() - names))
        volume_uploads = uploads.unfinished(self._folder.child(""))
        root_uploads = [upload for upload in uploads.unfinished(self._address) if upload.address == self._address]
        for upload in volume_uploads + root_uploads:
            uploads.abort(upload.address, upload.id)
