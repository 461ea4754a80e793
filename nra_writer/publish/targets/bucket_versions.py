"""The old object versions that a bucket with versioning keeps of an archive's files."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from nra_reader.storage.addresses import S3Address
from nra_reader.storage.s3.errors import S3Error
from nra_writer.net import bucket
from nra_writer.publish.targets.base import OldCopies, is_file_of
from nra_writer.publish.targets.bucket_journal import JOURNAL

_NOT_IMPLEMENTED = 501


class _ObjectVersion(NamedTuple):
    address: S3Address
    id: str

    def __str__(self) -> str:
        return f"{self.address}, version {self.id}"


def old_versions(top: S3Address, roots: Sequence[str], *, erase: bool) -> OldCopies:
    """Find the old object versions of the archives `roots` under `top`, and with `erase` delete them for good."""
    is_versioned = _is_versioned(top)
    # None means that the bucket would not say, so its versions are listed all the same.
    if is_versioned is False:
        return OldCopies()
    try:
        versions = list(_versions_of(top, roots))
    except S3Error as error:
        if error.status == _NOT_IMPLEMENTED:
            return OldCopies()
        return OldCopies(are_kept=True, remaining=[f"Old object versions under {top} cannot be listed. {error}"])
    copies = OldCopies(are_kept=bool(is_versioned or versions))
    failures = bucket.side_by_side(_delete, versions) if erase else [None] * len(versions)
    for version, failure in zip(versions, failures, strict=True):
        if failure:
            copies.remaining.append(failure)
        else:
            copies.erasable.append(str(version))
    return copies


def _is_versioned(top: S3Address) -> bool | None:
    """Return whether the bucket has ever had versioning, or None if the store does not say."""
    with suppress(S3Error):
        return "Status" in bucket.request(top, "get_bucket_versioning")
    # The reply about an object has a version's id only in a bucket with versioning.
    with suppress(S3Error):
        return "VersionId" in bucket.request(top, "head_object", Key=top.child(JOURNAL).key)
    return None


def _versions_of(top: S3Address, roots: Sequence[str]) -> Iterator[_ObjectVersion]:
    """Yield each object version, other than the latest, of these archives' files and of the journal.

    The journal is included because a report, which shows samples, passes through it.
    """
    prefix = top.child("").key
    versions = [(version["Key"].removeprefix(prefix), version) for version in _list_object_versions(top)]
    # A target inside this one is no part of it.
    inner_targets = tuple(path.removesuffix(JOURNAL) for path, _ in versions if path.endswith(f"/{JOURNAL}"))
    for path, version in versions:
        is_ours = path == JOURNAL or (is_file_of(path, roots) and not path.startswith(inner_targets))
        if is_ours and not version["IsLatest"]:
            yield _ObjectVersion(top.child(path), version["VersionId"])


def _list_object_versions(top: S3Address) -> Iterator[Any]:
    """Yield the store's record of every object version under `top`, page by page."""
    markers: dict[str, str] = {}
    while True:
        page = bucket.request(top, "list_object_versions", Prefix=top.child("").key, **markers)
        yield from page.get("Versions", [])
        if not page.get("IsTruncated"):
            return
        markers = {name: page[f"Next{name}"] for name in ("KeyMarker", "VersionIdMarker") if page.get(f"Next{name}")}


def _delete(version: _ObjectVersion) -> str | None:
    """Delete an object version for good. Return None, or the cause if the store refuses.

    The store refuses under an object lock, or without the permission s3:DeleteObjectVersion.
    """
    try:
        with bucket.unless_missing():
            bucket.request(version.address, "delete_object", Key=version.address.key, VersionId=version.id)
    except S3Error as error:
        refusal = f"{error.status} {error.code}"
        return f"{version}: the store refused to delete it ({refusal}). It takes s3:DeleteObjectVersion, and no lock."
    return None
