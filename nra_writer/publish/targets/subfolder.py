"""A tag's folder or `previous/`, written to through the commits of the target around it."""

import re
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from nra_reader.errors import PublishError
from nra_writer.publish.targets.base import Change, Snapshot, Upload, Writable


class SubfolderSnapshot:
    """A view of one folder of a snapshot, with paths relative to that folder."""

    def __init__(self, parent: Snapshot, folder: str) -> None:
        self.commit = parent.commit
        self.repo = parent.repo
        self._parent = parent
        self._folder = folder

    def sizes(self, folder: str = "") -> Mapping[str, int]:
        return self._parent.sizes(f"{self._folder}/{folder}".rstrip("/"))

    def sha256(self, path: str) -> str:
        return self._parent.sha256(f"{self._folder}/{path}")

    def read(self, path: str) -> bytes:
        return self._parent.read(f"{self._folder}/{path}")

    def address(self, path: str) -> str:
        return self._parent.address(f"{self._folder}/{path}")

    def is_public(self, file: str) -> bool:
        return self._parent.is_public(f"{self._folder}/{file}")


class Subfolder:
    """One folder of a target as a `Writable`. A version that is replaced in it is not kept in `previous/`."""

    def __init__(self, parent: Writable, folder: str) -> None:
        self.commit_interval = parent.commit_interval
        self._parent = parent
        self._folder = folder

    def snapshot(self) -> SubfolderSnapshot:
        return SubfolderSnapshot(self._parent.snapshot(), self._folder)

    def upload(self, upload: Upload) -> None:
        self._parent.upload(self._upload_for_parent(upload))

    def commit(self, decide: Callable[[Snapshot], Change]) -> SubfolderSnapshot:
        """Commit through the parent target a change that `decide` works out with paths relative to this folder."""
        if not re.fullmatch(r"\w[\w.-]*", self._folder):
            # A journal accepts only plain names in its paths, so it could not list this folder's files.
            where = self.snapshot().address("")
            raise PublishError(f"{where} cannot be changed. Rename it with letters, digits, dots and dashes alone.")

        def decide_for_parent(snapshot: Snapshot) -> Change:
            change = decide(SubfolderSnapshot(snapshot, self._folder))
            texts = {f"{self._folder}/{path}": text for path, text in change.texts.items()}
            removals = [f"{self._folder}/{path}" for path in change.removals]
            return Change(change.title, list(map(self._upload_for_parent, change.uploads)), texts, removals)

        return SubfolderSnapshot(self._parent.commit(decide_for_parent), self._folder)

    def _upload_for_parent(self, upload: Upload) -> Upload:
        """Return the upload with its path as the parent target sees it."""
        return replace(upload, path=f"{self._folder}/{upload.path}")
