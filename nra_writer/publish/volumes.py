"""The folder of volumes beside a root file at a target."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from nra_reader.errors import ArchiveError
from nra_reader.storage import volume_folder
from nra_reader.storage.base import root_name
from nra_reader.units import counted
from nra_writer.pipeline.local_store import volumes_of
from nra_writer.publish.catalogue.inventory import file_mismatches, read_catalogue
from nra_writer.publish.guards import Guards
from nra_writer.publish.targets.base import MAX_FILES_A_COMMIT, Change, Snapshot, Upload, Writable

# Any other file in a folder of volumes is not ours.
_VOLUME_NAME = re.compile(r"[0-9a-f]{32}\.nra")


class TargetVolumes:
    """The VolumeStore that puts one archive's volumes at a target. No reader sees them until the root file's commit."""

    def __init__(self, target: Writable, guards: Guards) -> None:
        self._target = target
        self._guards = guards
        self._folder = volume_folder(guards.file)
        self.commit_interval = target.commit_interval

    def address(self) -> str:
        """Return the root file's address. On the Hub it names the latest commit."""
        return self._target.snapshot().address(self._guards.file)

    def held(self) -> dict[str, int]:
        """Return the size of each file in the archive's folder of volumes, by name."""
        return dict(self._target.snapshot().sizes(self._folder))

    def upload(self, name: str, path: Path) -> None:
        """Send a volume that a build has finished, ahead of its commit."""
        self.send(self._upload_of(name, path))

    def commit(self, volumes: Mapping[str, Path]) -> None:
        """Commit volumes that a build has finished, given as local paths by name."""
        self.commit_uploads([self._upload_of(name, path) for name, path in volumes.items()])

    def send(self, upload: Upload) -> None:
        """Send a volume's bytes ahead of their commit, unless the target has that volume."""
        if self._missing_uploads(self._target.snapshot(), [upload]):
            self._target.upload(upload)

    def commit_uploads(self, uploads: Sequence[Upload]) -> None:
        """Commit those of the volumes that the target lacks, in as many commits as their number takes."""
        for start in range(0, len(uploads), MAX_FILES_A_COMMIT):
            self._target.commit(partial(self._change_adding, uploads[start : start + MAX_FILES_A_COMMIT]))

    def _upload_of(self, name: str, path: Path) -> Upload:
        """Return the upload of a volume that a build made. A build never rewrites one, so it may be hard-linked."""
        return Upload(f"{self._folder}/{name}", path, may_link=True)

    def _change_adding(self, uploads: Sequence[Upload], snapshot: Snapshot) -> Change:
        """Return the change that adds those of the volumes that the snapshot lacks."""
        lacking = self._missing_uploads(snapshot, uploads)
        return Change(f"Add {counted(len(lacking), 'volume')} for {self._guards.file}", lacking)

    def _missing_uploads(self, snapshot: Snapshot, uploads: Sequence[Upload]) -> list[Upload]:
        """Return the uploads whose volume is missing or damaged in the snapshot, after running the guards again.

        A volume's name is a hash of its content, so a volume of the right size counts as present. Its SHA-256 is
        compared only if every upload states one.
        """
        # A repo may be made public in the middle of a build of many days.
        self._guards.check_audience(snapshot)
        files = {upload.path: (upload.file.stat().st_size, upload.sha256 or "") for upload in uploads}
        mismatches = file_mismatches(snapshot, files, hashes=all(upload.sha256 for upload in uploads))
        # A build that a newer one has overtaken stops here, before it sends more volumes.
        if mismatches and self._guards.listed:
            self._guards.check_order(snapshot, read_catalogue(snapshot).archives.get(self._guards.file))
        return [upload for upload in uploads if upload.path in mismatches]


def roots_in(snapshot: Snapshot, file: str) -> list[str]:
    """Return the root files that share `file`'s folder of volumes: `file`, and in `previous/` its kept versions."""
    return sorted(name for name in snapshot.sizes() if root_name(name) == file)


def volumes_in(snapshot: Snapshot, file: str) -> dict[str, int]:
    """Return the size of each volume in a root file's folder of volumes, by path, whether or not a root needs it."""
    folder = volume_folder(file)
    return {f"{folder}/{name}": size for name, size in snapshot.sizes(folder).items() if _VOLUME_NAME.fullmatch(name)}


def volumes_needed(snapshot: Snapshot, root: str) -> set[str]:
    """Return the paths of the volumes that a root file lists. A file that is not an archive needs none."""
    with suppress(ArchiveError):
        return {f"{volume_folder(root)}/{name}" for name in volumes_of(snapshot.address(root))}
    return set()


def unused_volumes(snapshot: Snapshot, file: str) -> list[str]:
    """Return the paths of the volumes in `file`'s folder that neither the catalogue nor any root file needs.

    Such volumes are left by a build that was killed or refused, and by a kept version that has expired.
    """
    unused = set(volumes_in(snapshot, file))
    if not unused:
        return []
    entry = read_catalogue(snapshot).archives.get(file)
    if entry:
        unused -= entry.files(file).keys()
    for root in roots_in(snapshot, file):
        if unused:
            unused -= volumes_needed(snapshot, root)
    return sorted(unused)


def remove_unused_volumes(place: Writable, file: str) -> None:
    """Remove the volumes of `file` that nothing needs, in as many commits as their number takes."""

    def change(paths: list[str], snapshot: Snapshot) -> Change:
        # Another publisher may have come to need a volume since it was listed, so each commit checks again.
        still_unused = set(paths).intersection(unused_volumes(snapshot, file))
        return Change(f"Remove unused volumes of {file}", removals=sorted(still_unused))

    unused = unused_volumes(place.snapshot(), file)
    for start in range(0, len(unused), MAX_FILES_A_COMMIT):
        place.commit(partial(change, unused[start : start + MAX_FILES_A_COMMIT]))
