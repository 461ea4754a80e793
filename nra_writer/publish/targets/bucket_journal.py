"""The write-ahead journal that makes several writes to a bucket one commit.

A bucket has no lock and no rename. So a commit first lists its writes in the journal, with a conditional write that
succeeds only if nobody has committed since the publisher looked. Whoever finds writes listed there replays them, which
finishes a killed commit.

Several processes may replay a commit at once, or late. So the writes are fenced: each names the ETag or the upload that
it was meant for, and fails if that has changed.
"""

import os
from typing import Annotated

import msgspec
from msgspec import Struct, field

from nra_reader.errors import PublishError
from nra_reader.storage.addresses import S3Address
from nra_writer.net import bucket, uploads
from nra_writer.net.bucket import ABSENT, STATE_FOLDER
from nra_writer.net.uploads import Parts

JOURNAL = f"{STATE_FOLDER}/journal"
# Paths must have this form, so that no journal can name an object outside its target.
_Inside = Annotated[str, msgspec.Meta(pattern=r"^(\w[\w.-]*/){0,2}\w[\w.-]*\Z")]


class Copy(Struct):
    """A copy within the store from `source` to `path`, which is made only while the source has this `etag`."""

    source: _Inside
    etag: str
    path: _Inside


class Text(Struct):
    """A conditional write of a small file."""

    path: _Inside
    content: bytes
    # The ETag of the object that it replaces, or ABSENT if there must be none.
    over: str


class Writes(Struct, forbid_unknown_fields=True):
    """The writes of one commit. They are made in the order of these fields."""

    # Each item has the copies of an archive's volumes, and then the copy of its root file.
    copies: list[tuple[list[Copy], Copy]] = field(default_factory=list)
    # The multipart uploads to complete, by path.
    completions: dict[_Inside, Parts] = field(default_factory=dict)
    texts: list[Text] = field(default_factory=list)
    removals: list[_Inside] = field(default_factory=list)
    # The paths and ids of uploads that nobody will complete.
    abandoned: list[tuple[_Inside, str]] = field(default_factory=list)


class _Record(Struct):
    """The journal's content. `writes` is None while no commit is under way."""

    # An ETag is a hash of the content. This random value keeps any two states of the journal from sharing an ETag.
    nonce: bytes
    writes: Writes | None


class Journal:
    """The journal object of one target. Its ETag serves as the version of the whole target."""

    def __init__(self, top: S3Address) -> None:
        self._top = top
        self._address = top.child(JOURNAL)

    def settle(self) -> str:
        """Replay any commit that the journal lists, until it lists none. Return its ETag, or ABSENT if it is missing.

        Every commit changes that ETag.
        """
        while stored := bucket.get(self._address):
            try:
                writes = msgspec.msgpack.decode(stored.content, type=_Record).writes
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise PublishError(
                    f"{self._address} is damaged, or from a later version ({error}). "
                    "Upgrade nra-pipeline, or delete it and run the audit."
                ) from None
            if writes is None:
                return stored.etag
            self.finish(writes, stored.etag)
        return ABSENT

    def is_at(self, etag: str) -> bool:
        """Return whether the journal still has this ETag, which means that nobody has begun or ended a commit since."""
        stored = bucket.head(self._address)
        current_etag = stored.etag if stored else ABSENT
        return current_etag == etag

    def begin(self, writes: Writes | None, after: str) -> str | None:
        """Put `writes` in the journal by a conditional write, and return the journal's new ETag.

        Return None if the journal's ETag is no longer `after`, because someone else has committed. With `writes` of
        None, the journal says that no commit is under way.
        """
        return bucket.put(self._address, msgspec.msgpack.encode(_Record(os.urandom(16), writes)), over=after)

    def finish(self, writes: Writes, etag: str) -> bool:
        """Make the writes that the journal lists under `etag`, and then clear the journal.

        Return False if an object was not as the writes expect, as after an edit by hand. The publisher then works out
        its change again.
        """
        succeeded = self._write(writes)
        # A removal cannot be made conditional. So it is fenced by checking, at the last moment, that the journal still
        # lists this commit.
        if succeeded and (writes.removals or writes.abandoned) and self.is_at(etag):
            bucket.delete(map(self._top.child, writes.removals))
            for path, upload_id in writes.abandoned:
                uploads.abort(self._top.child(path), upload_id)
        self.begin(None, etag)
        return succeeded

    def _write(self, writes: Writes) -> bool:
        """Make a commit's copies, complete its uploads and write its texts. Return False at the first that fails.

        It is safe to replay: a write that has landed already counts as made.
        """
        address_of = self._top.child
        # A lifecycle rule of the bucket may have deleted an upload's parts while a killed commit lay in the journal.
        for path, parts in writes.completions.items():
            if not (uploads.is_waiting(address_of(path), parts) or uploads.has_landed(address_of(path), parts)):
                return False
        for volumes, root in writes.copies:
            is_copied = all(bucket.side_by_side(self._copy, volumes)) and self._copy(root)
            # If this commit replaces the root, another process may have replayed it this far: it then made the copy
            # first, and the source's ETag has changed since. That is no failure.
            if not is_copied and root.source not in writes.completions:
                return False
        for path, parts in writes.completions.items():
            if not uploads.complete(address_of(path), parts):
                return False
        return all(bucket.put(address_of(text.path), text.content, over=text.over) for text in writes.texts)

    def _copy(self, copy: Copy) -> bool:
        """Make one copy within the store. Return False if its source no longer has the expected ETag."""
        return uploads.copy(self._top.child(copy.source), copy.etag, self._top.child(copy.path))
