"""A prefix in a bucket as a target. It is laid out as a folder is, with the store's own copies in place of links."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from nra_reader.errors import NraError, PublishError, StorageError, TransientError
from nra_reader.storage import volume_folder
from nra_reader.storage.addresses import S3Address
from nra_reader.storage.base import PREVIOUS
from nra_reader.storage.retry import RetryableError, RetryPolicy, with_retries
from nra_reader.storage.s3.errors import S3Error
from nra_writer.net import bucket, uploads, web
from nra_writer.net.bucket import ABSENT, STATE_FOLDER, Listed
from nra_writer.publish.targets.base import CATALOGUE, Change, OldCopies, Repo, Snapshot, Upload, Writable
from nra_writer.publish.targets.bucket_journal import JOURNAL, Copy, Journal, Text, Writes
from nra_writer.publish.targets.bucket_versions import old_versions
from nra_writer.publish.targets.subfolder import Subfolder

_VOLUME = re.compile(r"(.+/)?[^/]+\.volumes/[0-9a-f]{32}\.nra")
_ARCHIVE_FILE = re.compile(r"(\w[\w.-]*/){0,2}\w[\w.-]*\.nra")
# As on the Hub, an upload that no commit names is collected after two days.
_UNFINISHED_SECONDS = 2 * 86400
# Each lost race is another publisher's commit, so this many means a very busy target.
_COMMIT_RETRIES = 30
# A commit gives up when its writes have found the files changed this many times, as by edits that bypass the journal.
_MAX_FAILED_COMMITS = 4


class BucketSnapshot:
    """The files under a prefix in a bucket. Each folder is listed once, when it is first asked about."""

    commit: str | None = None
    repo: Repo | None = None

    def __init__(self, top: S3Address, *, shows_archives: bool = False) -> None:
        """View the files under `top`. `shows_archives` says that a probe object was readable with no credentials."""
        self._top = top
        self._shows_archives = shows_archives
        self._folders: dict[str, dict[str, Listed]] = {}
        self._etags_read: dict[str, str] = {}

    def sizes(self, folder: str = "") -> dict[str, int]:
        return {name: listed.size for name, listed in self._files(folder).items()}

    def sha256(self, path: str) -> str:
        """Return the SHA-256 that our upload put in the object's metadata, or else download the object and hash it.

        The recorded hash can be trusted because the store checked the upload.
        """

        def download_and_hash() -> str:
            hasher = hashlib.sha256()
            with web.request("GET", self.address(path)) as response:
                for piece in response.body:
                    hasher.update(piece)
            return hasher.hexdigest()

        recorded_sha256 = self._stored(path, bucket.head).sha256
        if recorded_sha256:
            return recorded_sha256
        return web.fetch_with_retries(download_and_hash, self.address(path))

    def read(self, path: str) -> bytes:
        """Return a small file's bytes, and remember its ETag for a later conditional write over it."""
        stored = self._stored(path, bucket.get)
        self._etags_read.setdefault(path, stored.etag)
        return stored.content

    def address(self, path: str) -> str:
        return str(self._top.child(path))

    def is_public(self, file: str) -> bool:
        """Return whether the bucket would serve an archive of this name to a request with no credentials.

        Only an object that exists can be tried. So this tries the archive, or else the catalogue, or else the journal.
        """
        if self._shows_archives:
            return True
        existing_path = next((path for path in (file, CATALOGUE) if self.etag(path)), JOURNAL)
        with _as_publish_errors():
            return bucket.is_open_to_anyone(self._top.child(existing_path))

    def etag(self, path: str) -> str:
        """Return the file's ETag as this snapshot first read it, or else listed it, or ABSENT (empty) if it is missing.

        A change is worked out from that version, so a conditional write must name that ETag.
        """
        folder, _, name = path.rpartition("/")
        if path in self._etags_read:
            return self._etags_read[path]
        listed = self._files(folder).get(name)
        return listed.etag if listed else ABSENT

    def _files(self, folder: str) -> dict[str, Listed]:
        """Return the files directly in a folder, by name, without hidden ones. The listing is cached."""
        if folder not in self._folders:
            with _as_publish_errors():
                files, _ = bucket.list_folder(self._top.child(folder))
            self._folders[folder] = {name: listed for name, listed in files.items() if not name.startswith(".")}
        return self._folders[folder]

    def _stored(self, path: str, request: Callable[[S3Address], bucket.Stored | None]) -> bucket.Stored:
        """Return the reply to `request`, a GET or a HEAD, for a file that was listed. Raise if the file has gone."""
        with _as_publish_errors():
            stored = request(self._top.child(path))
            if stored is None:
                raise TransientError(f"{self.address(path)} was removed meanwhile. Run it again.")
        return stored


class BucketTarget:
    """A prefix in a bucket as a `Target`. Its commits go through the journal that `bucket_journal` describes."""

    remote = True
    commit_interval = 0.0

    def __init__(self, top: S3Address) -> None:
        self._top = top._replace(key=top.key.rstrip("/"))
        self._journal = Journal(self._top)
        # The multipart uploads whose parts are sent, and which a commit will complete.
        self._open_uploads: dict[Upload, uploads.Parts] = {}
        self._is_prepared = False
        self._shows_archives = False
        self.address = str(self._top)

    def check_access(self, *, create: bool) -> None:
        """Raise unless the prefix and its unfinished uploads can be listed. With `create`, also prepare it for commits.

        Preparing tests that the store honours conditional writes, probes whether it is public, and starts the journal.
        A bucket is never made: its region, its rules and who may read it are its owner's to choose.
        """
        with _as_publish_errors():
            bucket.list_folder(self._top)
            uploads.unfinished(self._top.child(""))
            if create and not self._is_prepared:
                bucket.require_conditional_puts(self._top)
                self._shows_archives = bucket.shows_archives_to_anyone(self._top)
                # The journal also tells a source around this target to pass it over.
                if self._journal.settle() == ABSENT:
                    self._journal.begin(None, ABSENT)
                self._is_prepared = True

    def snapshot(self) -> BucketSnapshot:
        """Finish any commit that the journal lists, and return a view of the latest files."""
        with _as_publish_errors():
            try:
                self._journal.settle()
            except S3Error as error:
                # A user who may only read cannot finish a commit, and sees the files as they are. Each file is whole.
                if error.status != 403:
                    raise
        return self._snapshot()

    def upload(self, upload: Upload) -> None:
        """Send a file ahead of its commit: a volume to its final place, any other as an open multipart upload."""
        with _as_publish_errors():
            if _VOLUME.fullmatch(upload.path):
                # Nothing refers to the volume yet, and its name is its hash, so it can take its place at once.
                uploads.upload(self._top.child(upload.path), upload.file, upload.sha256)
            else:
                self._parts_of(upload)

    def commit(self, decide: Callable[[Snapshot], Change]) -> BucketSnapshot:
        """Make the change that `decide` works out, through the journal, and return the files after it."""

        def writes(snapshot: BucketSnapshot) -> Writes | None:
            change = decide(snapshot)
            return self._writes_of(change, snapshot) if change else None

        self._commit(writes)
        return self._snapshot()

    def tags(self) -> list[str]:
        """Return the sorted names of the subfolders that are tags, which are those with a catalogue of their own."""

        def is_tag(folder: str) -> bool:
            files, folders = bucket.list_folder(self._top.child(folder))
            # A target inside this one is not a tag of it.
            return CATALOGUE in files and STATE_FOLDER not in folders

        self.snapshot()
        with _as_publish_errors():
            _, folders = bucket.list_folder(self._top)
            names = [name for name in folders if not name.endswith(".volumes")]
            verdicts = bucket.side_by_side(is_tag, names)
            return sorted(name for name, is_a_tag in zip(names, verdicts, strict=True) if is_a_tag)

    def tagged(self, tag: str) -> BucketSnapshot | None:
        """Finish any begun commit, and return the files in the tag's folder, or None if that folder is empty."""
        self.snapshot()
        with _as_publish_errors():
            return BucketSnapshot(self._top.child(tag)) if self._holds_anything(tag) else None

    def tag(self, tag: str, snapshot: Snapshot, files: Mapping[str, str], texts: Mapping[str, bytes]) -> None:
        """Make the tag's folder in one commit, with the store's own copies of `files` and with the new `texts`.

        `files` has each path's SHA-256, so that a file which another publisher has replaced is not tagged.
        """

        def writes(latest: BucketSnapshot) -> Writes | None:
            """Return the writes that make the tag, or None if an earlier try has made it with these same texts."""
            if self._holds_anything(tag):
                tagged = BucketSnapshot(self._top.child(tag))
                if all(tagged.etag(path) and tagged.read(path) == text for path, text in texts.items()):
                    return None
                raise PublishError(f"{latest.address(tag)} was made meanwhile, and a tag never moves. Choose another.")
            for path, sha256 in files.items():
                if not latest.etag(path) or latest.sha256(path) != sha256:
                    raise TransientError(f"{latest.address(path)} was replaced before it was tagged. Release it again.")
            copies = []
            for root in files:
                if not _VOLUME.fullmatch(root):
                    volumes = [path for path in files if path.startswith(f"{volume_folder(root)}/")]
                    copies.append(_copies(latest, root, volumes, tag))
            return Writes(copies, texts=[Text(f"{tag}/{path}", text, ABSENT) for path, text in texts.items()])

        self._commit(writes)

    def editing(self, tag: str) -> AbstractContextManager[Writable]:
        return nullcontext(Subfolder(self, tag))

    def recover(self) -> None:
        """Finish a commit that was killed, which taking a snapshot does."""
        self.snapshot()

    def discard_uploads(self, roots: Sequence[str]) -> None:
        """Abort every unfinished multipart upload of these archives' root files and volumes."""
        top = self._top.child("")
        names = {*roots, *map(volume_folder, roots)}
        with _as_publish_errors():
            for upload in uploads.unfinished(top):
                path = upload.address.key.removeprefix(top.key)
                if _ARCHIVE_FILE.fullmatch(path) and names.intersection(path.split("/")):
                    uploads.abort(upload.address, upload.id)

    def old_copies(self, roots: Sequence[str], *, erase: bool = False) -> OldCopies:
        with _as_publish_errors():
            return old_versions(self._top, roots, erase=erase)

    def _snapshot(self) -> BucketSnapshot:
        """Return a fresh view of the files, without looking at the journal first."""
        return BucketSnapshot(self._top, shows_archives=self._shows_archives)

    def _commit(self, decide: Callable[[BucketSnapshot], Writes | None]) -> None:
        """Make the writes that `decide` works out as one commit, and retry whenever another publisher commits first.

        This is optimistic concurrency: the journal's ETag is noted before `decide` looks at the files, and the writes
        enter the journal by a conditional write on that ETag. `decide` returns None if there is nothing to do.
        """
        lost_race = RetryableError("keeps taking other publishers' commits first")
        failed_commits = 0

        def attempt() -> None:
            nonlocal failed_commits
            etag_before = self._journal.settle()
            try:
                writes = decide(self._snapshot())
            except NraError:
                # If the journal has moved on, `decide` may have failed only because it saw half of another commit.
                if self._journal.is_at(etag_before):
                    raise
                raise lost_race from None
            if writes is None:
                if not self._journal.is_at(etag_before):
                    raise lost_race
                return
            etag_of_commit = self._journal.begin(writes, etag_before)
            if etag_of_commit is None:
                raise lost_race
            if not self._journal.finish(writes, etag_of_commit):
                failed_commits += 1
                if failed_commits == _MAX_FAILED_COMMITS:
                    raise TransientError(f"{self.address}: its files keep changing during a commit. Run it again.")
                raise lost_race

        if not self._is_prepared:
            self.check_access(create=True)
        with _as_publish_errors():
            with_retries(attempt, RetryPolicy(self.address, _COMMIT_RETRIES, contacted=True))

    def _writes_of(self, change: Change, snapshot: BucketSnapshot) -> Writes:
        """Return the journal's writes for a change, and send the parts of any upload that has not been sent yet.

        Each text and each copy is tied to the ETag that `snapshot` saw.
        """
        writes = Writes(removals=list(change.removals))
        writes.completions = {upload.path: self._parts_of(upload) for upload in change.uploads}
        writes.texts = [Text(path, text, snapshot.etag(path)) for path, text in change.texts.items()]
        for version in change.replaced:
            folder = volume_folder(version.root)
            missing_names = [name for name in version.volumes if name not in snapshot.sizes(f"{PREVIOUS}/{folder}")]
            volumes, root = _copies(snapshot, version.root, [f"{folder}/{name}" for name in missing_names], PREVIOUS)
            for name in version.names:
                writes.copies.append((volumes, Copy(root.source, root.etag, f"{PREVIOUS}/{name}")))
                # The volumes are copied once, ahead of the root file's first name.
                volumes = []
        writes.copies += [([], Copy(path, snapshot.etag(path), second_path)) for path, second_path in change.copies]
        writes.abandoned = list(self._abandoned_uploads(writes))
        return writes

    def _abandoned_uploads(self, writes: Writes) -> Iterator[tuple[str, str]]:
        """Yield the path and id of each multipart upload that a killed run left, and that this commit should abort.

        Those are the other uploads of the archives that this commit replaces, and the uploads of any archive that are
        older than `_UNFINISHED_SECONDS`.
        """
        top = self._top.child("")
        our_upload_ids = {parts.id for parts in writes.completions.values()}
        folders = {volume_folder(path) for path in writes.completions}
        for upload in uploads.unfinished(top):
            path = upload.address.key.removeprefix(top.key)
            is_superseded = path in writes.completions or path.rpartition("/")[0] in folders
            is_candidate = upload.id not in our_upload_ids and _ARCHIVE_FILE.fullmatch(path)
            if is_candidate and (is_superseded or uploads.age(upload) > _UNFINISHED_SECONDS):
                yield path, upload.id

    def _parts_of(self, upload: Upload) -> uploads.Parts:
        """Return the file's open multipart upload, and send its parts first unless the store has them waiting."""
        address = self._top.child(upload.path)
        if upload not in self._open_uploads or not uploads.is_waiting(address, self._open_uploads[upload]):
            self._open_uploads[upload] = uploads.send_parts(address, upload.file, upload.sha256)
        return self._open_uploads[upload]

    def _holds_anything(self, folder: str) -> bool:
        return next(bucket.list_prefix(self._top.child(f"{folder}/")), None) is not None


def _copies(snapshot: BucketSnapshot, root: str, volumes: list[str], folder: str) -> tuple[list[Copy], Copy]:
    """Return the copies that put an archive into `folder`: those of its volumes that exist, and that of its root."""

    def copy(path: str) -> Copy:
        return Copy(path, snapshot.etag(path), f"{folder}/{path}")

    return [copy(path) for path in volumes if snapshot.etag(path)], copy(root)


@contextmanager
def _as_publish_errors() -> Iterator[None]:
    """Turn a lasting StorageError in the block into a PublishError. A TransientError passes, so that it is retried."""
    try:
        yield
    except TransientError:
        raise
    except StorageError as error:
        raise PublishError(str(error), cause=error.cause, advice=error.advice) from None
