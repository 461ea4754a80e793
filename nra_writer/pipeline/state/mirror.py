"""The mirror: this machine's copy of a work folder in a bucket. Its path in the cache says which bucket it copies."""

import os
from contextlib import suppress
from pathlib import Path

from nra_reader.errors import UsageError
from nra_reader.files import make_private_folder, user_path
from nra_reader.storage.addresses import S3Address, is_s3, parse_s3_address


def cache_folder() -> Path:
    """Return this user's cache folder, which is made here and closed to other users."""
    folder = _cache_path()
    # A read-only home folder is an error only for the callers that go on to write there.
    with suppress(OSError):
        make_private_folder(folder)
    return folder


def has_cache_folder() -> bool:
    """Tell whether this user has a cache folder, without creating it."""
    return os.path.isdir(_cache_path())


def _cache_path() -> Path:
    """Return the path of this user's cache folder, without creating it."""
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").absolute() / "nra-pipeline"


def work_path(work: str) -> Path:
    """Return the local path of a work folder. For s3://BUCKET/PATH, that is its mirror in the cache."""
    if not is_s3(work):
        return user_path(work).absolute()
    address = parse_s3_address(work)
    parts = address.key.rstrip("/").split("/") if address.key else []
    if not {"", ".", ".."}.isdisjoint(parts):
        raise UsageError(f"{address} cannot be a work folder. Give a path with no // or . or .. in it.")
    return cache_folder().joinpath("buckets", address.bucket, *parts)


def bucket_of(path: Path) -> S3Address | None:
    """Return the address in a bucket that `path` mirrors, or None if it is an ordinary local path."""
    top = _cache_path() / "buckets"
    parts = path.relative_to(top).parts if path.is_relative_to(top) else ()
    return S3Address(parts[0], "/".join(parts[1:])) if parts else None
