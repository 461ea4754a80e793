"""The versions that a folder or a bucket keeps in `previous/`, so that a new version does not end a training run.

Each kept version has a root file that is named by its identity, where its readers look for it. The latest kept version
also has the archive's own name there, and under that name it does not expire. The Hub has its history in place of all
this.
"""

from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

from msgspec.structs import replace

from nra_reader.errors import ArchiveError
from nra_reader.format.head import Head
from nra_reader.reading.opening import read_head
from nra_reader.storage import open_storage
from nra_reader.storage.base import PREVIOUS, kept_name
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.catalogue.provenance import recorded_conversion
from nra_writer.publish.catalogue.schema import Catalogue, KeptVersion
from nra_writer.publish.catalogue.texts import texts_with
from nra_writer.publish.targets.base import Change, Snapshot, Target, VersionToKeep
from nra_writer.publish.targets.subfolder import Subfolder, SubfolderSnapshot
from nra_writer.publish.volumes import remove_unused_volumes, roots_in, volumes_needed


def keep_replaced(
    change: Change, snapshot: Snapshot, catalogue: Catalogue, file: str, key_fingerprint: str | None, seconds: float
) -> list[KeptVersion]:
    """Add to `change` that the version now at `file` is kept in `previous/` for `seconds`.

    Return the archive's new list of kept versions, for the catalogue. Nothing is kept on the Hub, which has a history,
    or if the old version is not under the new archive's key, `key_fingerprint`.
    """
    versions = catalogue.kept.get(file, [])
    if snapshot.repo or not seconds:
        return versions
    head = _head_at(snapshot, file)
    if _has_another_key(head, key_fingerprint):
        return versions
    volume_names = sorted(path.partition("/")[2] for path in volumes_needed(snapshot, file))
    if head is None:
        # A file without a readable head has no identity, so it is kept under the archive's own name alone.
        change.replaced.append(VersionToKeep(file, volume_names, [file]))
        return versions
    identity = head.identity.hex()
    now = datetime.now(UTC)
    change.replaced.append(VersionToKeep(file, volume_names, [kept_name(file, identity), file]))
    old = catalogue.archives.get(file)
    conversion = recorded_conversion(old.build) if old and old.build else None
    other_versions = [version for version in versions if version.identity != identity]
    return [*other_versions, KeptVersion(identity, now, now + timedelta(seconds=seconds), conversion)]


def expire_versions(target: Target, file: str, seconds: float) -> None:
    """Remove the archive's kept versions that were replaced over `seconds` ago, or that are under another key.

    The volumes in `previous/` that no remaining version needs are removed too. The Hub has no kept versions.
    """
    snapshot = target.snapshot()
    if snapshot.repo:
        return
    expiry_change = partial(_expiry_change, file, seconds)
    if expiry_change(snapshot):
        target.commit(expiry_change)
    remove_unused_volumes(Subfolder(target, PREVIOUS), file)


def _expiry_change(file: str, seconds: float, snapshot: Snapshot) -> Change:
    """Return the change that takes an archive's expired versions out of `previous/` and out of the catalogue.

    A version expires `seconds` after it was replaced, or at once if it is not under the current archive's key.
    """
    catalogue = read_catalogue(snapshot)
    entry = catalogue.archives.get(file)
    if entry is None:
        return Change("")
    previous = SubfolderSnapshot(snapshot, PREVIOUS)
    roots = roots_in(previous, file)
    same_key_roots = {root for root in roots if not _has_another_key(_head_at(previous, root), entry.key_fingerprint)}
    recorded_versions = catalogue.kept.get(file, [])
    staying_versions = []
    for version in recorded_versions:
        # The setting may have changed since the version was kept, so its end is worked out again.
        until = version.replaced + timedelta(seconds=seconds)
        if until > datetime.now(UTC) and kept_name(file, version.identity) in same_key_roots:
            staying_versions.append(replace(version, until=until))
    staying_roots = {kept_name(file, version.identity) for version in staying_versions}
    # The latest kept version does not expire under the archive's own name.
    if seconds and file in same_key_roots:
        staying_roots.add(file)
    change = Change(f"Remove old versions of {file}")
    if staying_versions != recorded_versions:
        change.texts = texts_with(snapshot, {}, kept={file: staying_versions})
    change.removals = [f"{PREVIOUS}/{root}" for root in roots if root not in staying_roots]
    return change


def _head_at(snapshot: Snapshot, root: str) -> Head | None:
    """Return the head of the root file `root`, or None if the file is damaged or is not one of our archives."""
    try:
        with closing(open_storage(snapshot.address(root))) as storage:
            head, _ = read_head(storage)
    except ArchiveError:
        return None
    return head if isinstance(head, Head) else None


def _has_another_key(head: Head | None, key_fingerprint: str | None) -> bool:
    """Return whether the head is readable and states another encryption key than `key_fingerprint`.

    A key is replaced to shut its holders out, so no version that the old key opens may be kept.
    """
    return head is not None and head.key_fingerprint != key_fingerprint
